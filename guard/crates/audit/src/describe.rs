//! Records in words: the one rendering behind `log`, `status`, the console and the report.

use std::fmt::{self, Display, Formatter};

use super::{Call, CallKind, Decision, Event, Link, Loss, Outcome, Record, Verdict};
use guard_types::text::printable;

/// How much a record should catch the eye.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Concern {
    Routine,
    Notable,
    /// The proxy stopped a call.
    Refusal,
    /// The kernel had to step in, or something went unrecorded.
    Alarm,
}

impl Event {
    /// Every value that `word` gives.
    pub const WORDS: [&str; 22] = [
        "start",
        "stop",
        "call",
        "result",
        "approval",
        "kernel",
        "patch",
        "connection",
        "limit",
        "target_opened",
        "target_closed",
        "tripwire",
        "operator",
        "reload",
        "tool_changed",
        "malformed",
        "noise",
        "backend_exit",
        "lost",
        "notice",
        "acknowledged",
        "unknown",
    ];

    /// The record's `event`.
    pub fn word(&self) -> &'static str {
        match self {
            Self::Start { .. } => "start",
            Self::Stop => "stop",
            Self::Call(_) => "call",
            Self::Result { .. } => "result",
            Self::Approval { .. } => "approval",
            Self::Kernel { .. } => "kernel",
            Self::Patch { .. } => "patch",
            Self::Connection { .. } => "connection",
            Self::Limit { .. } => "limit",
            Self::TargetOpened { .. } => "target_opened",
            Self::TargetClosed { .. } => "target_closed",
            Self::Tripwire { .. } => "tripwire",
            Self::Operator { .. } => "operator",
            Self::Reload { .. } => "reload",
            Self::ToolChanged { .. } => "tool_changed",
            Self::Malformed { .. } => "malformed",
            Self::Noise { .. } => "noise",
            Self::BackendExit { .. } => "backend_exit",
            Self::Lost { .. } => "lost",
            Self::Notice { .. } => "notice",
            Self::Acknowledged { .. } => "acknowledged",
            Self::Unknown => "unknown",
        }
    }

    /// As `word`, but a call goes by its decision.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Call(call) => call.decision.word(),
            other => other.word(),
        }
    }

    pub fn concern(&self) -> Concern {
        match self {
            Self::Call(call) => match call.decision {
                Decision::Allow if call.approval.is_none() => Concern::Routine,
                Decision::Allow | Decision::Ask => Concern::Notable,
                Decision::Deny | Decision::Observe => Concern::Refusal,
            },
            Self::Connection {
                decision: Decision::Allow,
                ..
            } => Concern::Routine,
            Self::Malformed { .. } | Self::Connection { .. } => Concern::Refusal,
            Self::Kernel { denial, .. } if denial.passive => Concern::Routine,
            Self::Kernel { .. } | Self::Tripwire { .. } | Self::ToolChanged { .. } => {
                Concern::Alarm
            }
            Self::Patch { patch, .. } if patch.outside => Concern::Alarm,
            Self::Patch { patch, .. } if patch.is_routine() => Concern::Routine,
            Self::Acknowledged { .. } => Concern::Alarm,
            Self::Lost { what, .. } if *what != Loss::Flood => Concern::Alarm,
            Self::Result { .. } | Self::Noise { .. } | Self::Unknown => Concern::Routine,
            _ => Concern::Notable,
        }
    }

    /// A call that the proxy stopped or an operation that the kernel did, or would have.
    pub fn is_denial(&self) -> bool {
        self.concern() == Concern::Refusal || matches!(self, Self::Kernel { .. })
    }

    /// The bulk of a healthy log, which a person's view leaves out.
    pub fn is_chatter(&self) -> bool {
        match self {
            Self::Result {
                outcome, failed, ..
            } => *outcome == Outcome::Ok && !failed,
            Self::Call(call) => call.kind == CallKind::Method && call.decision == Decision::Allow,
            Self::Patch { patch, .. } => patch.is_routine(),
            _ => false,
        }
    }
}

impl Record {
    /// What happened, as one line that is safe to show.
    pub fn summary(&self) -> String {
        printable(&Summary(self).to_string()).into_owned()
    }

    /// In UTC, as `2030-01-02T03:04:05Z`.
    pub fn timestamp(&self) -> String {
        humantime::format_rfc3339_seconds(self.time).to_string()
    }
}

impl Display for Record {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let (time, domain) = (self.timestamp(), printable(&self.domain));
        write!(
            out,
            "{time} {domain} {:<8} {}",
            self.event.label(),
            self.summary()
        )
    }
}

/// Holds text from agents and backends as it came.
struct Summary<'a>(&'a Record);

impl Display for Summary<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match &self.0.event {
            Event::Start {
                pid,
                tier,
                observe,
                sandbox,
                ..
            } => {
                let mode = if *observe { ", observing only" } else { "" };
                let sandbox = sandbox.as_ref().map_or("", |_| ", sandbox");
                write!(out, "guard PID {pid}, tier {tier}{sandbox}{mode}")
            }
            Event::Stop => write!(out, "the guard ended"),
            Event::Call(call) => write!(out, "#{} {call}", self.0.seq),
            Event::Result {
                call,
                outcome,
                micros,
                failed,
            } => {
                let time = std::time::Duration::from_micros(*micros);
                let inside = if *failed {
                    ", but the server reports failure"
                } else {
                    ""
                };
                write!(out, "#{call} {} after {time:.1?}{inside}", outcome.word())
            }
            Event::Approval {
                id,
                verdict,
                uid,
                seconds,
                elicited,
            } => {
                write!(out, "{id} {}", verdict.word())?;
                out.write_str(if *elicited { " in the client" } else { "" })?;
                uid.map_or(Ok(()), |uid| write!(out, " by uid {uid}"))?;
                match (verdict, seconds) {
                    (Verdict::Approved, Some(seconds)) => write!(out, " for {seconds} s"),
                    (Verdict::Approved, None) => write!(out, ", once"),
                    _ => Ok(()),
                }
            }
            Event::Kernel {
                denial,
                link,
                calls,
            } => {
                let verb = if denial.enforced {
                    "denied"
                } else {
                    "would deny"
                };
                let calls: Vec<_> = calls.iter().map(|call| format!("#{call}")).collect();
                write!(out, "{verb} {denial}")?;
                match link {
                    Link::Call => write!(out, ", during {}", calls.join(" ")),
                    Link::Uncertain => {
                        write!(out, ", perhaps during {} (uncertain)", calls.join(" or "))
                    }
                    Link::NoCall if denial.passive => write!(out, ", with no call in flight"),
                    Link::NoCall => write!(out, ", with no call in flight: a possible bypass"),
                    Link::NoProxy => Ok(()),
                }
            }
            Event::Patch { patch, link, calls } => {
                let alone = if *link == Link::NoCall {
                    ", with no call in flight"
                } else {
                    ""
                };
                write!(out, "{patch}{}{alone}", During(calls))
            }
            Event::Connection {
                destination,
                address,
                decision,
                reason,
                calls,
                ..
            } => {
                let verb = match decision {
                    Decision::Allow => "to",
                    Decision::Observe => "would deny",
                    Decision::Deny | Decision::Ask => "denied",
                };
                write!(out, "{verb} {destination}")?;
                address.map_or(Ok(()), |address| write!(out, " at {}", address.ip()))?;
                write!(out, "{}", During(calls))?;
                reason.as_ref().map_or(Ok(()), |why| write!(out, ": {why}"))
            }
            Event::Limit {
                resource,
                count,
                calls,
                ..
            } => {
                write!(out, "{resource}, hit {count} times{}", During(calls))
            }
            Event::TargetOpened {
                target,
                rights,
                seconds,
                approval,
            } => write!(
                out,
                "{target} with {rights}, for at most {seconds} s, by {approval}"
            ),
            Event::TargetClosed {
                target, outcome, ..
            } => write!(out, "{target}: {outcome}"),
            Event::Tripwire { denials } => write!(out, "frozen after {denials} kernel denials"),
            Event::Operator {
                action,
                uid,
                subject,
            } => write!(out, "uid {uid}: {} {subject}", action.word()),
            Event::Reload { source, error, .. } => match error {
                None => write!(out, "{source} is in force"),
                Some(error) => write!(out, "{source} was refused: {error}"),
            },
            Event::ToolChanged { name } => {
                write!(out, "{name:?} differs from its pinned definition")
            }
            Event::Malformed { from, reason } => write!(out, "from the {from}: {reason}"),
            Event::Noise { text } => write!(out, "{text:?}"),
            Event::BackendExit { status } => write!(out, "status {status}"),
            Event::Lost { what, count } => match what {
                Loss::Kernel => write!(out, "{count} denials were enforced but not reported"),
                Loss::Records => write!(out, "{count} records could not be written"),
                Loss::Patches => {
                    write!(out, "{count} writes may be missing from the patch journal")
                }
                Loss::Flood => write!(
                    out,
                    "{count} lines of noise or malformed input were dropped"
                ),
            },
            Event::Notice { text } => write!(out, "{text}"),
            Event::Acknowledged { uid, file, finding } => {
                write!(out, "by uid {uid}: {file}: {finding}")
            }
            Event::Unknown => write!(out, "an event of a later release"),
        }
    }
}

/// The calls that were in flight.
struct During<'a>(&'a [u64]);

impl Display for During<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        for (index, call) in self.0.iter().enumerate() {
            write!(
                out,
                "{} #{call}",
                if index == 0 { ", during" } else { " or" }
            )?;
        }
        Ok(())
    }
}

/// Quoted unless it is a plain word, so that a name cannot pose as the rest of the line.
struct Name<'a>(&'a str);

impl Display for Name<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let plain = |c: char| c.is_ascii_alphanumeric() || "_-./:@".contains(c);
        if !self.0.is_empty() && self.0.chars().all(plain) {
            out.write_str(self.0)
        } else {
            write!(out, "{:?}", self.0)
        }
    }
}

/// Of one argument's value, on the one line that a call gets.
const MAX_SHOWN_BYTES: usize = 4096;

impl Display for Call {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        if self.kind != CallKind::Tool {
            write!(out, "{} ", self.kind.word())?;
        }
        write!(out, "{}(", Name(&self.name))?;
        for (index, name) in self.arguments.names.iter().enumerate() {
            write!(out, "{}{}", if index > 0 { ", " } else { "" }, Name(name))?;
            if let Some(value) = self.arguments.values.get(name) {
                write!(out, "={}", super::clip(&value.to_string(), MAX_SHOWN_BYTES))?;
            }
        }
        write!(out, ") by {}", Name(&self.grant))?;
        if !self.classes.is_empty() {
            write!(out, ", class {}", self.classes.join("+"))?;
        }
        if let Some(approval) = &self.approval {
            write!(out, ", {approval}")?;
        }
        if let Some(rule) = &self.rule {
            write!(out, ", rule {rule}")?;
        }
        self.reason
            .as_ref()
            .map_or(Ok(()), |reason| write!(out, ": {reason}"))
    }
}
