//! `guard explain`: the engine's decision on one call, with no server and no counts.

use std::process::ExitCode;

use anyhow::{Context, ensure};
use serde::Serialize;
use serde_json::Value;

use crate::cli::flags::PolicyFlags;
use crate::cli::{print, print_json};
use guard_policy::engine::{self, Charge, Clearance, Kind, Request};
use guard_policy::gdb;
use guard_types::text::printable;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    #[command(flatten)]
    policy: PolicyFlags,
    /// What NAME names
    #[arg(long, value_enum, default_value = "tool")]
    kind: KindFlag,
    /// The tool, or with --kind, the prompt, URI or method
    name: String,
    /// The call's arguments, as a JSON object
    #[arg(value_name = "JSON", default_value = "{}")]
    arguments: String,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum KindFlag {
    Tool,
    Prompt,
    Resource,
    /// Any other request from the client
    Method,
    /// A request from the server to the client
    ServerRequest,
}

#[derive(Default, Serialize)]
struct Report {
    /// `allow`, `ask` or `deny`.
    decision: &'static str,
    rule: Option<String>,
    message: Option<String>,
    /// The entries that apply.
    entries: Vec<String>,
    /// The rules that the call has passed.
    passed: Vec<String>,
    commands: Vec<gdb::Command>,
    pids: Vec<Pid>,
    attaches: bool,
    detaches: bool,
    charges: Vec<Cost>,
    /// The counters that must be in some state.
    reads: Vec<String>,
    /// The debug sessions that the caller's grant must have opened.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    owns: Vec<String>,
}

#[derive(Serialize)]
struct Pid {
    pid: u32,
    rights: Vec<&'static str>,
}

#[derive(Serialize)]
struct Cost {
    rule: String,
    counter: String,
    scope: &'static str,
    amount: u64,
    max: u64,
    period: String,
}

pub(super) fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let policy = guard_policy::load(&arguments.policy.source()?)?;
    let advice = "the arguments must be a JSON object, such as '{\"pid\": 4242}'";
    let values: Value = serde_json::from_str(&arguments.arguments).context(advice)?;
    ensure!(values.is_object(), advice);
    let request = Request {
        kind: match arguments.kind {
            KindFlag::Tool => Kind::Tool,
            KindFlag::Prompt => Kind::Prompt,
            KindFlag::Resource => Kind::Resource,
            KindFlag::Method => Kind::Method,
            KindFlag::ServerRequest => Kind::Reverse,
        },
        name: &arguments.name,
        arguments: &values,
    };
    let grounds = engine::grounds(&policy, &request);
    let mut report = Report {
        entries: grounds.entries,
        commands: grounds.commands,
        ..Report::default()
    };
    match engine::decide(&policy, &request) {
        Ok(clearance) => report.cleared(clearance, grounds.rules),
        Err(denial) => {
            (report.decision, report.rule, report.message) =
                ("deny", Some(denial.rule), Some(denial.message))
        }
    }
    if arguments.json {
        print_json(&report)?;
    } else {
        (report.lines().iter()).try_for_each(|line| print(printable(line)))?;
    }
    Ok(crate::cli::verdict(report.decision != "deny"))
}

impl Report {
    fn cleared(&mut self, clearance: Clearance, rules: Vec<String>) {
        let cost = |Charge { limit, amount, .. }: &Charge| Cost {
            rule: limit.id.clone(),
            counter: limit.counter.name.clone(),
            scope: limit.counter.scope.name(),
            amount: *amount,
            max: limit.max,
            period: limit.counter.period.to_string(),
        };
        self.charges = clearance.bill().charges.iter().map(cost).collect();
        self.reads = clearance
            .bill()
            .checks
            .iter()
            .map(|check| check.counter.name.clone())
            .collect();
        let pids = clearance.pids.iter().map(|used| Pid {
            pid: used.pid,
            rights: used.rights.names().collect(),
        });
        self.pids = pids.collect();
        (self.attaches, self.detaches) = (clearance.attaches, clearance.detaches);
        self.owns = (clearance.owned_sessions.iter())
            .map(|session| session.id.clone())
            .collect();
        self.decision = "allow";
        if let Some(approval) = clearance.approval {
            (self.decision, self.rule, self.message) =
                ("ask", Some(approval.rule), approval.reason);
        }
        self.passed = rules;
    }

    fn lines(&self) -> Vec<String> {
        let rule = self.rule.as_deref().unwrap_or_default();
        let mut lines = vec![match self.decision {
            "deny" => format!("refused by rule {rule}"),
            "ask" => format!("waits for approval, by rule {rule}"),
            _ if self.entries.is_empty() => {
                "allowed: no entry applies, and it needs none".to_owned()
            }
            _ => "allowed".to_owned(),
        }];
        let mut add = |label: &str, text: String| lines.push(format!("  {label:<8} {text}"));
        self.message
            .iter()
            .for_each(|message| add("because", message.clone()));
        self.entries
            .iter()
            .for_each(|entry| add("entry", entry.clone()));
        for command @ gdb::Command { name, class, .. } in &self.commands {
            add(
                "command",
                format!("{name} ({class}): {}", command.meaning()),
            );
        }
        self.passed
            .iter()
            .for_each(|rule| add("passes", rule.clone()));
        for Pid { pid, rights } in &self.pids {
            add(
                "needs",
                format!(
                    "PID {pid} in the domain, or as a target with {}",
                    rights.join(", ")
                ),
            );
        }
        for id in &self.owns {
            add("needs", format!("debug session {id} to be the grant's own"));
        }
        for Cost {
            counter,
            scope,
            amount,
            max,
            period,
            ..
        } in &self.charges
        {
            add(
                "costs",
                format!("{amount} of {max} {period} (counter {counter}, scope {scope})"),
            );
        }
        self.reads
            .iter()
            .for_each(|counter| add("depends", format!("on the count of state.{counter}")));
        lines
    }
}
