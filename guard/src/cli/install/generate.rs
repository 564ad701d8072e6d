//! `guard generate`: man pages and shell completions, made from the command line's definition.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Cli;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    kind: Kind,
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    /// guard.1, and a page for each command
    Man,
    /// guard.bash, guard.fish and _guard
    Completions,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    write(arguments).with_context(|| format!("cannot write to {}", arguments.folder.display()))?;
    Ok(ExitCode::SUCCESS)
}

fn write(Arguments { kind, folder }: &Arguments) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    match kind {
        Kind::Man => clap_mangen::generate_to(Cli::command(), folder),
        Kind::Completions => [Shell::Bash, Shell::Fish, Shell::Zsh]
            .into_iter()
            .try_for_each(|shell| {
                clap_complete::generate_to(shell, &mut Cli::command(), "guard", folder).map(drop)
            }),
    }
}
