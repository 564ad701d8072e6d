//! The command line: one folder a group of commands, one file a command.

mod discover;
mod flags;
mod host;
mod install;
#[cfg(test)]
mod manual;
mod operator;
mod policy;
mod proxy;

use std::io::{ErrorKind, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Args, Parser, Subcommand};

use guard_os::state::{self, StateDir};

/// The exit code of a command that ran and whose answer is no.
const NEGATIVE_VERDICT: u8 = 1;
/// The exit code for bad usage or configuration.
const BAD_USAGE: u8 = 2;

/// Lets an AI agent drive a debugger without handing it the machine.
#[derive(Parser)]
#[command(name = "guard", version)]
struct Cli {
    #[command(flatten)]
    globals: Globals,
    #[command(subcommand)]
    command: Command,
}

#[derive(Args)]
struct Globals {
    /// Folder for counters, grants and the log [default: $XDG_STATE_HOME/guard; for root, /var/lib/guard]
    #[arg(long, global = true, env = "GUARD_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

impl Globals {
    fn state(&self) -> Result<StateDir, state::Error> {
        StateDir::open(self.state_dir.as_deref())
    }
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Proxy(proxy::Command),
    #[command(flatten)]
    Host(host::Command),
    #[command(flatten)]
    Policy(policy::Command),
    #[command(flatten)]
    Discover(discover::Command),
    #[command(flatten)]
    Operator(operator::Command),
    #[command(flatten)]
    Install(install::Command),
}

/// Runs the `guard` command with the process's arguments.
pub fn main() -> ExitCode {
    guard_os::stderr::init();
    if let Some(code) = guard_host::run_helper() {
        return code;
    }
    let Cli { globals, command } = Cli::parse_from(proxy::with_implied_run(std::env::args_os()));
    let outcome = match command {
        Command::Proxy(command) => command.run(&globals),
        Command::Host(command) => command.run(&globals),
        Command::Policy(command) => command.run(&globals),
        Command::Discover(command) => command.run(&globals),
        Command::Operator(command) => command.run(&globals),
        Command::Install(command) => command.run(&globals),
    };
    let code = outcome.unwrap_or_else(|error| {
        log::error!("{error:#}");
        ExitCode::from(BAD_USAGE)
    });
    log::logger().flush();
    code
}

/// Writes one line of a report. A reader that has left, as `head` does, is no error.
fn print(line: impl std::fmt::Display) -> std::io::Result<()> {
    match writeln!(std::io::stdout(), "{line}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

fn print_json(report: &impl serde::Serialize) -> anyhow::Result<()> {
    let pretty = serde_json::to_string_pretty(report)?;
    Ok(pretty
        .lines()
        .map(guard_audit::inert_json)
        .try_for_each(print)?)
}

/// `default` is for an empty line. With no terminal the answer is no.
fn ask(question: &str, default: bool) -> std::io::Result<bool> {
    if !std::io::stdin().is_terminal() {
        return Ok(false);
    }
    write!(std::io::stderr(), "{question} ")?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(match answer.trim().to_lowercase().as_str() {
        "" => default && !answer.is_empty(),
        word => matches!(word, "y" | "yes"),
    })
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let mut outcome = None;
    guard_proxy::block_on(Box::pin(async { outcome = Some(work.await) }))?;
    outcome.context("the runtime ended early")?
}

fn verdict(positive: bool) -> ExitCode {
    match positive {
        true => ExitCode::SUCCESS,
        false => ExitCode::from(NEGATIVE_VERDICT),
    }
}
