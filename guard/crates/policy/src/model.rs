//! The policy that every dialect lowers into.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::diagnostic::Diagnostic;
use super::entry::{Entry, Risk};
use super::limit::{Counter, Limit};
use super::section::Section;
use super::wildcard::{Wildcards, matches};
use guard_types::results::ResultRules;
use guard_types::sandbox::{Destination, Sandbox};
use guard_types::scope::Scope;

/// The kinds of request that a policy has a section for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Tool,
    Prompt,
    Resource,
    /// Any other request from the client.
    Method,
    /// A request from the server to the client.
    Reverse,
}

/// A policy that has loaded without an error, with the presets that it extends merged in.
///
/// It never changes and holds no counts, so one value serves every session, and a reload replaces
/// it whole. Patterns are compiled and names are indexed at load, so a call pays for neither.
#[derive(Debug, Default)]
pub struct Policy {
    /// Whether a name with no entry passes.
    pub allows_unlisted: bool,
    /// `all_tools` is the entry for `*`.
    pub tools: Section,
    pub resources: Section,
    pub prompts: Section,
    pub methods: Section,
    pub server_requests: Section,
    /// The counters that a [`crate::CountRule`] reads, by name.
    pub watched: HashMap<String, Counter>,
    pub(super) hidden_names: HashSet<String>,
    pub(super) hidden_patterns: Wildcards,
    pub(super) hides_denied: bool,
    /// All that any entry asks of a result.
    pub(super) strictest_result_rules: ResultRules,
    pub(super) scope: Scope,
    pub(super) sandbox: Option<Sandbox>,
    pub(super) sandbox_needs: Sandbox,
    pub(super) tripwire: Option<u32>,
    pub(super) pinning: Pinning,
    pub(super) approvals: ApprovalSettings,
    pub(super) digest: String,
    pub(super) files: Vec<PathBuf>,
    pub(super) warnings: Vec<Diagnostic>,
}

impl Policy {
    /// SHA-256, in hex, of the policy's text and that of the presets it extends.
    pub fn digest(&self) -> &str {
        &self.digest
    }

    /// The files it was read from, by absolute path.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Whether `hide` covers `tool`, which is then answered as if it did not exist.
    pub fn hides(&self, tool: &str) -> bool {
        self.hidden_names.contains(tool) || !self.hidden_patterns.matching(tool).is_empty()
    }

    /// Whether `tool` stays in the server's list. A denied one does, unless `hide_denied` is set.
    pub fn lists_tool(&self, tool: &str) -> bool {
        let is_denied = || {
            let (listed, mut entries) = self.tools.find(tool);
            !(listed || self.allows_unlisted) || entries.any(Entry::always_refuses)
        };
        !(self.hides(tool) || self.hides_denied && is_denied())
    }

    /// For a result whose request is not known.
    pub fn strictest_result_rules(&self) -> ResultRules {
        self.strictest_result_rules
    }

    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// The sandbox that this policy and the command line's `flags` ask for together, if either does.
    pub fn sandbox(&self, flags: Option<Sandbox>) -> Option<Sandbox> {
        let mut asked = self.sandbox.clone().into_iter().chain(flags);
        let mut sandbox = asked.next()?;
        asked.for_each(|more| sandbox.extend(more));
        sandbox.extend(self.sandbox_needs.clone());
        Some(sandbox)
    }

    /// Where `tool` is known to connect.
    pub fn connects(&self, tool: &str) -> impl Iterator<Item = &Destination> {
        self.tools.find(tool).1.flat_map(|entry| &entry.connects)
    }

    /// The deadline of the most specific entry that has one.
    pub fn deadline(&self, tool: &str) -> Option<Duration> {
        self.tools.find(tool).1.find_map(|entry| entry.deadline)
    }

    pub fn tripwire(&self) -> Option<u32> {
        self.tripwire
    }

    pub fn pinning(&self) -> Pinning {
        self.pinning
    }

    pub fn approvals(&self) -> &ApprovalSettings {
        &self.approvals
    }

    /// Whether the log keeps the value of the top-level `argument`.
    pub fn logs_argument(&self, kind: Kind, name: &str, argument: &str) -> bool {
        let (_, entries) = self.section(kind).find(name);
        (entries.flat_map(|entry| &entry.logged)).any(|pattern| matches(pattern, argument))
    }

    /// The risk class that the policy gives a tool, and its description.
    pub fn risk(&self, tool: &str) -> Option<(Risk, &str)> {
        (self.tools.find(tool).1).find_map(|entry| Some((entry.risk?, entry.description.as_str())))
    }

    /// Each displays as one line.
    pub fn warnings(&self) -> impl Iterator<Item = &Diagnostic> {
        self.warnings.iter()
    }

    pub fn section(&self, kind: Kind) -> &Section {
        match kind {
            Kind::Tool => &self.tools,
            Kind::Prompt => &self.prompts,
            Kind::Resource => &self.resources,
            Kind::Method => &self.methods,
            Kind::Reverse => &self.server_requests,
        }
    }

    pub fn sections(&self) -> [&Section; 5] {
        [
            &self.tools,
            &self.resources,
            &self.prompts,
            &self.methods,
            &self.server_requests,
        ]
    }

    pub fn limits(&self) -> impl Iterator<Item = &Arc<Limit>> {
        let entries = self.sections().into_iter().flat_map(Section::iter);
        entries.flat_map(|(_, entry)| &entry.limits)
    }
}

/// What happens when a tool's definition differs from the pinned one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pinning {
    Off,
    #[default]
    Report,
    Refuse,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApprovalSettings {
    /// How long a call waits, unless its rule says otherwise.
    pub timeout: Duration,
    /// How long one request is held. It is then told to retry, and its question stays.
    pub hold: Duration,
    /// Whether any rule has `elicit`.
    pub elicits: bool,
    /// How long an approval waits for the client to retry.
    pub dedupe_window: Duration,
    /// How long a process stays a target after an approved attach.
    pub target_lifetime: Duration,
    pub webhook: Option<Webhook>,
}

impl Default for ApprovalSettings {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(120),
            // The official clients give up on a request after 60 s.
            hold: Duration::from_secs(50),
            elicits: false,
            dedupe_window: Duration::from_secs(600),
            target_lifetime: Duration::from_secs(600),
            webhook: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Webhook {
    pub url: String,
    /// The environment variable that holds the signing secret.
    pub secret_env: Option<String>,
}
