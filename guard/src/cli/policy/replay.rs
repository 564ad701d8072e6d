//! `guard replay`: the recorded calls, judged again by another policy.

use std::process::ExitCode;

use crate::cli::flags::{PeriodFlags, PolicyFlags};
use crate::cli::{print, print_json};
use crate::console::replay::{Findings, replay};
use crate::console::{Filter, counted};
use guard_audit::Reader;
use guard_os::state::StateDir;
use guard_types::text::printable;

const MAX_LISTED: usize = 10_000;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    period: PeriodFlags,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(arguments: Arguments, state: &StateDir) -> anyhow::Result<ExitCode> {
    let policy = guard_policy::load(&arguments.policy.source()?)?;
    let filter = Filter::from(arguments.period);
    let mut reader = Reader::open(state)?;
    let findings = replay(&policy, &mut reader, &filter, MAX_LISTED)?;
    if reader.unreadable() > 0 {
        let lines = counted(reader.unreadable(), "line");
        log::error!("passed over {lines} that cannot be read; run `guard log verify`");
    }
    match arguments.json {
        true => print_json(&findings)?,
        false => show(&findings)?,
    }
    Ok(crate::cli::verdict(findings.changes == 0))
}

fn show(findings: &Findings) -> std::io::Result<()> {
    for change in &findings.changed {
        let rule = change.rule.as_ref().map(|rule| format!(" by rule {rule}"));
        print(printable(&format!(
            "{} {} {} -> {}{}: {}",
            change.time,
            change.domain,
            change.was,
            change.now,
            rule.unwrap_or_default(),
            change.summary
        )))?;
    }
    if let more @ 1.. = findings.changes - findings.changed.len() as u64 {
        print(format_args!(
            "and {more} more; narrow it with --since or --domain"
        ))?;
    }
    for group in &findings.unjudged {
        let (calls, why) = (counted(group.calls, "call"), &group.why);
        print(printable(&format!(
            "cannot judge {calls} of {:?}: {why}",
            group.name
        )))?;
    }
    print(findings.headline())
}
