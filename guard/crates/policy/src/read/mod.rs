//! Lowers a document, and the presets it extends, into the model.
//!
//! A reading function that returns `None` has reported why. Reading goes on after an error, so
//! that one run finds them all, and a policy with any error is never returned.

mod condition;
mod entry;
mod intercept;
pub mod keys;
mod limit;
mod results;
mod sandbox;
mod settings;
mod values;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};

use sha2::{Digest, Sha256};

use self::values::Fields;
pub use self::values::check_name;
use super::condition::Patterns;
use super::diagnostic::{Diagnostic, Finding, LoadError, Severity, Span, nearest, suggest};
use super::document::{self, Node};
use super::entry::Entry;
use super::limit::Limit;
use super::lint;
use super::model::Policy;
use super::section::Section;
use super::wildcard::Wildcards;
use crate::presets;

/// Presets extend one another at most this deep; a longer chain is a loop.
const MAX_CHAIN: usize = 8;

/// What reading one layer needs beside its nodes.
#[derive(Default)]
struct Reader {
    /// Names the policy in counters with `scope: policy`.
    identity: String,
    /// Whether this layer is the policy itself, not a preset below it.
    on_top: bool,
    /// The `counters` of every layer, so that a preset's entries use the extending policy's values.
    counters: HashMap<String, Limit>,
    used_counters: RefCell<HashSet<String>>,
    state: RefCell<intercept::StateCounters>,
    hidden_patterns: RefCell<Vec<String>>,
    patterns: RefCell<Patterns>,
    elicits: Cell<bool>,
    findings: RefCell<Vec<Finding>>,
}

pub fn policy(name: &str, identity: &str, bytes: &[u8]) -> Result<Policy, LoadError> {
    let failure = |text: &str, findings| LoadError {
        diagnostics: Diagnostic::place(name, text, findings),
    };
    let text = document::decode(bytes).map_err(|(text, finding)| failure(&text, vec![finding]))?;
    match lower(name, identity, &text) {
        Ok((mut policy, warnings)) => {
            policy.warnings = Diagnostic::place(name, &text, warnings);
            Ok(policy)
        }
        Err(findings) => {
            let first = findings.first().map(|found| &found.message);
            // A parser reads a no-break space as a letter, and complains of something else further on.
            let is_cause = |(plain, _): &(String, Finding)| match lower(name, identity, plain) {
                Ok(_) => true,
                Err(left) => !left.iter().any(|found| Some(&found.message) == first),
            };
            let odd = document::without_odd_spaces(&text).filter(is_cause);
            Err(failure(&text, odd.map_or(findings, |(_, at)| vec![at])))
        }
    }
}

/// The policy with its warnings, or else the findings, the first of which is an error.
fn lower(name: &str, identity: &str, text: &str) -> Result<(Policy, Vec<Finding>), Vec<Finding>> {
    let root = document::parse(name, text).map_err(|finding| vec![finding])?;
    let mut reader = Reader {
        identity: identity.to_owned(),
        ..Reader::default()
    };
    let policy = reader.layers(root, text, name.starts_with("preset "));
    let mut findings = reader.findings.into_inner();
    let is_warning = |found: &Finding| found.severity == Severity::Warning;
    match policy {
        Some(policy) if findings.iter().all(is_warning) => {
            findings.extend(lint::warnings(&policy));
            Ok((policy, findings))
        }
        _ => {
            findings.sort_by_key(is_warning);
            Err(findings)
        }
    }
}

impl Reader {
    fn layers(&mut self, root: Node, text: &str, is_preset: bool) -> Option<Policy> {
        if root.is_null() {
            let suggestion = "start with `version: \"1\"` and `default: deny`";
            return self.fail(&(0..0), "the policy is empty", suggestion);
        }
        let mut digest = Sha256::new_with_prefix(text);
        let mut layers = vec![root];
        while let Some(base) = layers.last()?.get("extends") {
            let Some((text, preset)) = self.preset(base, layers.len()) else {
                break;
            };
            digest.update(text);
            layers.push(preset);
        }
        let mut policy = Policy {
            resources: Section::listed_by_star(),
            prompts: Section::listed_by_star(),
            methods: Section::listed_by_star(),
            server_requests: Section::listed_by_star(),
            digest: hex::encode(digest.finalize()),
            allows_unlisted: true,
            ..Policy::default()
        };
        for (depth, layer) in layers.iter().enumerate().rev() {
            self.on_top = depth == 0;
            self.define_counters(layer.get("counters"));
        }
        for (depth, layer) in layers.iter().enumerate().rev() {
            self.on_top = depth == 0;
            self.layer(layer, &mut policy);
        }
        // A preset may define counters for the one that extends it.
        if !is_preset {
            self.refuse_unused_counters(layers.first()?.get("counters"));
        }
        policy.hidden_patterns = Wildcards::new(self.hidden_patterns.take());
        policy.strictest_result_rules = results::strictest(&policy);
        policy.watched = self.watched_counters();
        policy.approvals.elicits = self.elicits.get();
        Some(policy)
    }

    fn preset(&self, name: &Node, depth: usize) -> Option<(&'static str, Node)> {
        let written = self.text(name)?;
        let Some(text) =
            presets::text(&written.trim().to_lowercase()).filter(|_| depth < MAX_CHAIN)
        else {
            let suggestion = suggest(written, presets::NAMES.iter().copied());
            return self.fail(
                &name.span,
                format!("there is no preset `{written}`"),
                suggestion,
            );
        };
        match document::parse(written, text) {
            Ok(root) => Some((text, root)),
            Err(finding) => self.fail(
                &name.span,
                finding.message,
                "report this as a bug in the preset",
            ),
        }
    }

    fn layer(&self, root: &Node, policy: &mut Policy) -> Option<()> {
        let fields = self.fields(root, &keys::POLICY)?;
        if let Some(version) = fields.get("version")
            && !matches!(self.text(version).map(str::trim), None | Some("1" | "1.0"))
        {
            let suggestion = "write \"1\", or upgrade guard for a newer policy";
            self.report(Finding::error(
                &version.span,
                "this version is not known",
                suggestion,
            ));
        }
        self.unlisted(&fields, policy);
        self.hide(&fields, policy);
        self.settings(&fields, policy);
        let inherited: Vec<_> = policy
            .tools
            .iter()
            .map(|(name, _)| name.to_owned())
            .filter(|name| name != "*")
            .collect();
        self.warn_of_near_misses(fields.get("tools"), &inherited);
        for (key, section) in [
            ("tools", &mut policy.tools),
            ("resources", &mut policy.resources),
            ("prompts", &mut policy.prompts),
            ("methods", &mut policy.methods),
            ("server_requests", &mut policy.server_requests),
        ] {
            let members = (fields.get(key)).map_or(&[][..], |node| self.members_or_none(node));
            let all_tools = fields.member("all_tools").filter(|_| key == "tools");
            // It discards only what a preset says, and not this layer's own `*`.
            if all_tools.is_some_and(|member| self.replaces(member)) {
                *section.entry_mut("*") = Entry::default();
            }
            for member in members {
                if self.name(&member.key, &member.key_span).is_some() {
                    let entry = section.entry_mut(&member.key);
                    if self.replaces(member) {
                        *entry = Entry::default();
                    }
                    self.entry(member, &format!("/{key}/{}", member.key), entry);
                }
            }
            if let Some(member) = all_tools {
                let star = members.iter().find(|member| member.key == "*");
                self.all_tools(member, star, section.entry_mut("*"));
            }
            section.index();
        }
        Some(())
    }

    /// Only Intercept's files, and those that extend a preset, may leave `default` out.
    fn unlisted(&self, fields: &Fields<'_>, policy: &mut Policy) {
        if let Some(node) = fields.get("default") {
            policy.allows_unlisted = self.word(node, keys::DEFAULTS).unwrap_or_default();
        } else if fields.get("extends").is_none() {
            let suggestion = "add `default: deny`, or `default: allow`";
            let span = fields
                .member("version")
                .map_or(&fields.span, |member| &member.key_span);
            self.report(match intercept::is_dialect_of(fields) {
                true => Finding::warning(
                    span,
                    "with no `default`, unlisted tools are allowed",
                    suggestion,
                ),
                false => Finding::error(span, "`default` is missing", suggestion),
            });
        }
    }

    fn hide(&self, fields: &Fields<'_>, policy: &mut Policy) {
        let Some(list) = fields.get("hide").filter(|node| !node.is_null()) else {
            return;
        };
        let mut seen = HashSet::new();
        self.each(list, |item| {
            let name = self.name(self.text(item)?, &item.span)?;
            if !seen.insert(name) {
                return self.fail(
                    &item.span,
                    format!("`{name}` is hidden twice"),
                    "remove one",
                );
            }
            if name.contains('*') {
                self.hidden_patterns.borrow_mut().push(name.to_owned());
            } else {
                policy.hidden_names.insert(name.to_owned());
            }
            Some(())
        });
    }

    /// A misspelt name adds a tool that does not exist, and leaves the real one as the preset has it.
    fn warn_of_near_misses(&self, tools: Option<&Node>, inherited: &[String]) {
        for member in tools
            .into_iter()
            .flat_map(Node::members)
            .filter(|member| !inherited.contains(&member.key))
        {
            if let Some(name) = nearest(&member.key, inherited.iter().map(String::as_str))
                && !member.key.contains('*')
            {
                let message = format!("the preset has no tool `{}`", member.key);
                self.report(Finding::warning(
                    &member.key_span,
                    message,
                    format!("did you mean `{name}`?"),
                ));
            }
        }
    }

    /// A position in the policy's own text; one in a preset below it is of no use to the author.
    fn own(&self, span: &Span) -> Option<Span> {
        self.on_top.then(|| span.clone())
    }

    fn report(&self, finding: Finding) {
        if self.on_top || finding.severity == Severity::Error {
            self.findings.borrow_mut().push(finding);
        }
    }

    fn fail<T>(
        &self,
        span: &Span,
        message: impl Into<String>,
        suggestion: impl Into<String>,
    ) -> Option<T> {
        self.report(Finding::error(span, message, suggestion));
        None
    }
}
