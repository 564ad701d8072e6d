//! Commands that draft a policy from a live server or a past run.

use std::process::ExitCode;

use super::Globals;

#[derive(clap::Subcommand)]
pub(super) enum Command {}

impl Command {
    pub(super) fn run(self, _globals: &Globals) -> anyhow::Result<ExitCode> {
        match self {}
    }
}
