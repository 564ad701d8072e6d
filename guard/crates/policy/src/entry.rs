//! What a policy says about one tool, resource, prompt or method.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use crate::condition::{ArgumentPath, Condition, Debugger, Literal};
use crate::diagnostic::Span;
use crate::limit::{CountRule, Limit};
use guard_types::sandbox::Destination;
use guard_types::scope::Rights;

/// What a policy says about one name or pattern.
///
/// Several entries can apply to one request, and it must pass them all: no entry lifts what another
/// refuses. A policy that extends a preset adds to the preset's entry of the same name.
#[derive(Debug, Default)]
pub struct Entry {
    /// What `action` lowers to. It is apart from `rules` so that an extending policy can replace it.
    pub action: Option<Rule>,
    pub rules: Vec<Rule>,
    pub count_rules: Vec<Arc<CountRule>>,
    pub limits: Vec<Arc<Limit>>,
    /// The arguments that are PIDs, with the rights that the call needs on them.
    pub pids: Vec<(ArgumentPath, Rights)>,
    /// The arguments that are GDB commands.
    pub gdb_commands: Vec<ArgumentPath>,
    /// The arguments that are LLDB commands.
    pub lldb_commands: Vec<ArgumentPath>,
    pub effect: Option<Effect>,
    /// The calls that have the effect, if not all do.
    pub(super) effect_when: Option<Condition>,
    /// The entry whose `action` applies to those calls too.
    pub(super) effect_as: Option<String>,
    /// The arguments that name a debug session.
    pub(super) sessions: Vec<(ArgumentPath, SessionAccess)>,
    /// Where the result names the debug session that the call opens.
    pub(super) opens_session: Option<ArgumentPath>,
    /// The top-level names under `arguments`.
    pub arguments: Vec<String>,
    pub refuses_other_arguments: bool,
    /// Such as `/tools/attach`.
    pub id: String,
    pub(super) deadline: Option<Duration>,
    /// `Some(None)` lifts the cap of a less specific entry.
    pub(super) max_result_size: Option<Option<u32>>,
    pub(super) redacts_results: Option<bool>,
    pub(super) connects: Vec<Destination>,
    pub(super) logged: Vec<String>,
    /// The size up to which a logged value stays whole. Zero leaves it to the log.
    pub(super) log_bytes: usize,
    pub(super) failure_signs: Vec<Arc<FailureSign>>,
    pub(super) risk: Option<Risk>,
    pub(super) description: String,
    /// Where its key is, unless only an extended preset has it.
    pub(super) span: Option<Span>,
}

impl Entry {
    pub(super) fn is_for_tools(&self) -> bool {
        self.id.starts_with("/tools/") || self.id == "/all_tools"
    }

    /// Whether it refuses a request whatever the arguments are.
    pub(super) fn always_refuses(&self) -> bool {
        let mut rules = self.action.iter().chain(&self.rules);
        rules.any(|rule| rule.verdict == Verdict::DenyIf && rule.condition.is_always())
    }

    /// The arguments that are commands, each with the debugger that reads it.
    pub fn typed(&self) -> impl Iterator<Item = (&ArgumentPath, Debugger)> {
        let gdb = self.gdb_commands.iter().map(|path| (path, Debugger::Gdb));
        gdb.chain(self.lldb_commands.iter().map(|path| (path, Debugger::Lldb)))
    }
}

/// A value in a successful result, by which the server says that the call has failed.
#[derive(Debug)]
pub struct FailureSign {
    pub path: ArgumentPath,
    pub value: Literal,
}

#[derive(Clone, Debug)]
pub struct Rule {
    /// Its name, or else a path such as `/tools/attach/deny_if/args.pid-lt`.
    pub id: String,
    pub condition: Condition,
    pub verdict: Verdict,
    pub message: Option<String>,
    pub(super) span: Option<Span>,
}

/// What a rule does with its condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Require,
    DenyIf,
    ApproveIf {
        timeout: Option<Duration>,
        /// The person at the MCP client may answer too.
        elicit: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Allow,
    Deny,
    RequireApproval,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Attach,
    Detach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Risk {
    Read,
    Write,
    Execute,
    Destructive,
}

/// Whose debug session a call may name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionAccess {
    /// Only one that the caller's grant opened.
    Own,
    /// Anyone's, unless a typed command in the call may change it.
    Shared,
    /// Anyone's. It lifts a preset's mark.
    Any,
}
