//! `guard classify`: how the GDB rule or the LLDB rule reads a command.

use std::process::ExitCode;

use serde::Serialize;

use crate::cli::{print, print_json};
use guard_policy::{Debugger, gdb};
use guard_types::text::printable;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// Check expressions for side effects, as `gdb_expression: pure` does
    #[arg(long)]
    expression: bool,
    /// Read LLDB's commands instead of GDB's
    #[arg(long, conflicts_with = "expression")]
    lldb: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// The debugger's input; each argument is read on its own
    #[arg(required = true, allow_hyphen_values = true, value_name = "TEXT")]
    texts: Vec<String>,
}

#[derive(Serialize)]
struct Reading<'a> {
    text: &'a str,
    commands: Vec<gdb::Command>,
    /// Why the rule refuses the text, whichever classes it allows.
    refused: Option<String>,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let texts = arguments.texts.iter();
    let readings: Vec<_> = texts.map(|text| read(text, arguments)).collect();
    if arguments.json {
        print_json(&readings)?;
    } else {
        readings.iter().try_for_each(show)?;
    }
    let refused = readings.iter().any(|reading| reading.refused.is_some());
    Ok(crate::cli::verdict(!refused))
}

fn read<'a>(text: &'a str, arguments: &Arguments) -> Reading<'a> {
    let verdict = if arguments.expression {
        gdb::expression_is_pure(text).map(|()| Vec::new())
    } else if arguments.lldb {
        Debugger::Lldb.classify(text)
    } else {
        gdb::classify(text)
    };
    Reading {
        text,
        refused: verdict.as_ref().err().map(ToString::to_string),
        commands: verdict.unwrap_or_default(),
    }
}

fn show(reading: &Reading) -> std::io::Result<()> {
    print(printable(reading.text))?;
    match &reading.refused {
        Some(reason) => print(format_args!("  refused: {reason}")),
        None if reading.commands.is_empty() => print("  no side effects"),
        None => reading.commands.iter().try_for_each(|command| {
            let gdb::Command {
                name, class, pid, ..
            } = command;
            let pid = pid.map(|pid| format!(" (PID {pid})")).unwrap_or_default();
            print(format_args!(
                "  {class:<10}  {name} {}{pid}",
                command.meaning()
            ))
        }),
    }
}
