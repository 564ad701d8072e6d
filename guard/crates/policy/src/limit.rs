//! Limits as a policy states them.

use std::fmt;
use std::time::Duration;

use super::condition::{ArgumentPath, CommandSet, Condition, Measure, Test};
use super::diagnostic::Span;

/// What a limit counts in. Limits with equal counters share one count.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Counter {
    pub name: String,
    pub scope: CounterScope,
    pub period: Period,
}

/// Who shares a count.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CounterScope {
    Grant,
    Session,
    Server,
    /// Every user of the policy with this path or preset name.
    Policy(String),
    Global,
}

impl CounterScope {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Grant => "grant",
            Self::Session => "session",
            Self::Server => "server",
            Self::Policy(_) => "policy",
            Self::Global => "global",
        }
    }
}

/// How long a charge counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Period {
    /// For this long after the call.
    Sliding(Duration),
    /// Until the next multiple of this since the Unix epoch.
    Fixed(Duration),
    /// Until the call ends.
    Concurrent,
}

impl Period {
    pub fn window(self) -> Option<Duration> {
        match self {
            Self::Sliding(window) | Self::Fixed(window) => Some(window),
            Self::Concurrent => None,
        }
    }
}

/// The windows that have names, in seconds.
pub const NAMED_WINDOWS: [(&str, u64); 5] = [
    ("second", 1),
    ("minute", 60),
    ("hour", 3600),
    ("day", 86_400),
    ("week", 604_800),
];

/// "per minute", "per 1m 30s" or "at a time".
impl fmt::Display for Period {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(window) = self.window() else {
            return formatter.write_str("at a time");
        };
        match (NAMED_WINDOWS.iter()).find(|(_, seconds)| Duration::from_secs(*seconds) == window) {
            Some((name, _)) => write!(formatter, "per {name}"),
            None => write!(formatter, "per {}", humantime::format_duration(window)),
        }
    }
}

/// What one call costs.
#[derive(Clone, Debug)]
pub enum Step {
    Constant(u64),
    Argument(ArgumentPath, Measure),
    /// One for each GDB or LLDB command of these classes in the call.
    PerCommand(CommandSet),
}

/// Which failures of a forwarded call give its charge back. Each includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refund {
    Never,
    RpcError,
    AnyError,
}

#[derive(Clone, Debug)]
pub struct Limit {
    pub id: String,
    pub counter: Counter,
    pub max: u64,
    pub step: Step,
    pub when: Option<Condition>,
    pub refund: Refund,
    pub message: Option<String>,
    /// The key that holds `max`, such as `counters.attach.max`.
    pub(super) setting: Option<String>,
    /// Its counter says `unlimited`, so no entry holds it.
    pub(super) is_lifted: bool,
    pub(super) span: Option<Span>,
}

impl Limit {
    /// Charges one for each call, and refunds it after a JSON-RPC error.
    pub fn new(id: String, counter: Counter, max: u64) -> Self {
        Self {
            id,
            counter,
            max,
            step: Step::Constant(1),
            when: None,
            refund: Refund::RpcError,
            message: None,
            setting: None,
            is_lifted: false,
            span: None,
        }
    }
}

/// An Intercept condition on `state.`: the count before the call must pass `test`.
#[derive(Clone, Debug)]
pub struct CountRule {
    pub id: String,
    pub counter: String,
    pub test: Test,
    pub message: Option<String>,
}
