//! Commands that serve MCP clients.

use std::process::ExitCode;

use super::Globals;

#[derive(clap::Subcommand)]
pub(super) enum Command {}

impl Command {
    pub(super) fn run(self, _globals: &Globals) -> anyhow::Result<ExitCode> {
        match self {}
    }
}

/// The arguments, with `run` put in where Intercept's command lines leave it out.
pub(super) fn with_implied_run(arguments: std::env::ArgsOs) -> Vec<std::ffi::OsString> {
    arguments.collect()
}
