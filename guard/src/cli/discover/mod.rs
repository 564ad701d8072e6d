//! Commands that help to write a policy.

mod classify;

use std::process::ExitCode;

use super::Globals;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show what the GDB rule makes of a command
    Classify(classify::Args),
}

impl Command {
    pub(super) fn run(self, _globals: &Globals) -> anyhow::Result<ExitCode> {
        match self {
            Self::Classify(args) => args.run(),
        }
    }
}
