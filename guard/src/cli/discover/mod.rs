//! Commands that help to write a policy.

mod classify;
mod draft;
mod learn;
mod needs;
mod offered;
mod presets;
mod scan;

use std::process::ExitCode;

use super::Globals;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the built-in policies, or print one
    Presets(presets::Arguments),
    /// Rate a live server's tools, and draft a policy for them, its resources and its prompts
    Scan(Box<scan::Arguments>),
    /// Draft the smallest policy that allows what `run --observe` saw
    Learn(learn::Arguments),
    /// Show what the GDB rule or the LLDB rule makes of a command
    Classify(classify::Arguments),
}

impl Command {
    pub(super) fn run(self, globals: &Globals) -> anyhow::Result<ExitCode> {
        match self {
            Self::Presets(arguments) => presets::run(&arguments),
            Self::Scan(arguments) => scan::run(&arguments, globals),
            Self::Learn(arguments) => learn::run(&arguments, &globals.state()?),
            Self::Classify(arguments) => classify::run(&arguments),
        }
    }
}
