//! Reads what a policy says about one tool, resource, prompt or method.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::Reader;
use super::keys;
use super::values::Fields;
use crate::condition::{ArgumentPath, Condition, Debugger, Test};
use crate::diagnostic::Finding;
use crate::document::{Member, Node};
use crate::entry::{Action, Entry, FailureSign, Rule, Verdict};

/// What `log_bytes` may be. The log keeps the least of it unasked.
const LOG_BYTES: RangeInclusive<usize> = 1024..=1 << 20;

impl Reader {
    /// Whether the entry discards what an extended preset says under its name.
    pub(super) fn replaces(&self, entry: &Member) -> bool {
        let replace = entry.value.get("replace");
        replace.and_then(|node| self.word(node, keys::BOOLEANS)) == Some(true)
    }

    /// `all_tools` shares `entry` with the same layer's `star`, and lifts nothing that this refuses.
    pub(super) fn all_tools(&self, member: &Member, star: Option<&Member>, entry: &mut Entry) {
        let both_have = |key| {
            [Some(member), star]
                .map(|it| it?.value.get(key))
                .iter()
                .all(Option::is_some)
        };
        if both_have("action") {
            entry.rules.extend(entry.action.take());
        }
        let refuses_others = both_have("other_arguments") && entry.refuses_other_arguments;
        self.entry(member, "/all_tools", entry);
        entry.refuses_other_arguments |= refuses_others;
    }

    /// Adds to `entry`, which may hold what an extended preset says.
    pub(super) fn entry(&self, member: &Member, id: &str, entry: &mut Entry) {
        let fields = match member.value.is_null() {
            true => None,
            false => self.fields(&member.value, &keys::ENTRY),
        };
        id.clone_into(&mut entry.id);
        entry.span = self.own(&member.key_span);
        let Some(fields) = fields else { return };

        self.action(&fields, entry);
        self.notes(&fields, entry);
        self.result_rules(&fields, entry);
        if entry.effect.is_none() {
            self.refuse(&fields, &["effect_when", "effect_as"], "without `effect`");
        }
        for argument in fields
            .get("arguments")
            .and_then(|node| self.members(node))
            .unwrap_or_default()
        {
            self.argument(argument, entry);
        }
        if let Some(node) = fields.get("other_arguments") {
            entry.refuses_other_arguments = self.word(node, keys::DEFAULTS) == Some(false);
        }
        for key in ["require", "deny_if", "approve_if"] {
            let rules = fields
                .get(key)
                .and_then(|list| self.each(list, |item| self.predicate(item, id, key)));
            entry.rules.extend(rules.into_iter().flatten());
        }
        self.limits(&fields, id, entry);
        if let Some(rules) = fields.get("rules").filter(|node| !node.is_null()) {
            self.intercept_rules(rules, id, entry);
        }
        entry.gdb_commands = command_paths(entry, Debugger::Gdb);
        entry.lldb_commands = command_paths(entry, Debugger::Lldb);
    }

    fn action(&self, fields: &Fields<'_>, entry: &mut Entry) {
        let Some(node) = fields.get("action") else {
            return self.refuse(
                fields,
                &["on_deny", "reason", "approval_timeout", "elicit"],
                "without `action`",
            );
        };
        let verdict = self
            .word(node, keys::ACTIONS)
            .and_then(|action| self.verdict(action, fields));
        entry.action = verdict.map(|verdict| Rule {
            id: format!("{}/action", entry.id),
            condition: Condition::ALWAYS,
            verdict,
            message: self.message(fields),
            span: self.own(&node.span),
        });
    }

    /// `None` for `allow`, which needs no rule.
    pub(super) fn verdict(&self, action: Action, fields: &Fields<'_>) -> Option<Verdict> {
        if action == Action::RequireApproval {
            let timeout = fields
                .get("approval_timeout")
                .and_then(|node| self.duration(node));
            let elicit = fields.get("elicit");
            let elicit = elicit.and_then(|node| self.word(node, keys::BOOLEANS)) == Some(true);
            self.elicits.set(self.elicits.get() || elicit);
            return Some(Verdict::ApproveIf { timeout, elicit });
        }
        self.refuse(
            fields,
            &["approval_timeout", "elicit"],
            "where no approval is asked for",
        );
        (action == Action::Deny).then_some(Verdict::DenyIf)
    }

    /// The keys that refuse nothing themselves.
    fn notes(&self, fields: &Fields<'_>, entry: &mut Entry) {
        for Member { key, value, .. } in fields.members {
            match key.as_str() {
                "description" if !value.is_null() => self
                    .text(value)
                    .unwrap_or_default()
                    .clone_into(&mut entry.description),
                "risk" => entry.risk = self.word(value, keys::RISKS),
                "effect" => {
                    entry.effect = self.word(value, keys::EFFECTS);
                    entry
                        .effect_when
                        .take_if(|_| fields.get("effect_when").is_none());
                }
                "effect_when" => entry.effect_when = self.conditions(value).map(Condition::All),
                "effect_as" => entry.effect_as = self.text(value).map(str::to_owned),
                "opens_session" => {
                    let path = self.text(value);
                    entry.opens_session =
                        path.and_then(|path| self.argument_path(path, &value.span));
                }
                "connects" => entry.connects = self.destinations(Some(value)),
                "deadline" => {
                    entry.deadline = self.duration(value);
                    if !entry.is_for_tools() {
                        let message = "this can never fire: only a tool call has a deadline";
                        self.report(Finding::warning(&value.span, message, "remove it"));
                    }
                }
                "log_arguments" => {
                    let names = self.each(value, |item| {
                        let name = self.name(self.text(item)?, &item.span)?;
                        let name = name.strip_prefix("args.").unwrap_or(name);
                        if let Some((outer, _)) = name.split_once('.') {
                            let message = "this logs nothing nested: it names a top-level argument";
                            let suggestion =
                                format!("write `{outer}`, or `*` in place of a dot in a name");
                            self.report(Finding::warning(&item.span, message, suggestion));
                        }
                        Some(name.to_owned())
                    });
                    entry.logged.extend(names.into_iter().flatten());
                }
                "log_bytes" => entry.log_bytes = self.log_bytes(value).unwrap_or_default(),
                "failed_if" => {
                    let members = self.members(value).unwrap_or_default();
                    let signs = members.iter().filter_map(|it| self.failure_sign(it));
                    entry.failure_signs.extend(signs.map(Arc::new));
                }
                _ => {}
            }
        }
    }

    fn log_bytes(&self, node: &Node) -> Option<usize> {
        let bytes = self.count(node, 0)?;
        if !LOG_BYTES.contains(&bytes) {
            let (least, most) = LOG_BYTES.into_inner();
            let suggestion = format!("write a number of bytes from {least} to {most}");
            return self.fail(
                &node.span,
                format!("`{bytes}` is out of range here"),
                suggestion,
            );
        }
        Some(bytes)
    }

    fn failure_sign(&self, member: &Member) -> Option<FailureSign> {
        Some(FailureSign {
            path: self.argument_path(&member.key, &member.key_span)?,
            value: self.literal(&member.value)?,
        })
    }

    fn argument(&self, member: &Member, entry: &mut Entry) -> Option<()> {
        // Read as a nested name, it would never be present, and so never be judged.
        if let Some(name) = member
            .key
            .strip_prefix("args.")
            .filter(|name| !name.starts_with(['*', '0']))
        {
            let suggestion = format!("did you mean `{name}`?");
            return self.fail(
                &member.key_span,
                "names under `arguments` have no `args.`",
                suggestion,
            );
        }
        let path = self.argument_path(&member.key, &member.key_span)?;
        entry.arguments.extend(path.argument().map(str::to_owned));
        if member.value.is_null() {
            return Some(());
        }
        let fields = self.fields(&member.value, &keys::ARGUMENT)?;
        if let Some(rights) = fields.get("pid").and_then(|node| self.rights(node)) {
            entry.pids.push((path.clone(), rights));
        }
        if let Some(node) = fields.get("session") {
            let access = self.word(node, keys::SESSION_ACCESS);
            entry.sessions.retain(|(known, _)| *known != path);
            entry
                .sessions
                .extend(access.map(|access| (path.clone(), access)));
        }
        self.refuse_stray_options(&fields, |operator| fields.get(operator).is_some());
        let tests = fields
            .members
            .iter()
            .filter_map(|Member { key, value, .. }| {
                Some(Condition::Test {
                    path: path.clone(),
                    test: self.test(key, value, &fields)?,
                    optional: true,
                })
            });
        let rule = Rule {
            id: format!("{}/arguments/{}", entry.id, member.key),
            condition: Condition::All(tests.collect()),
            verdict: Verdict::Require,
            message: self.message(&fields),
            span: self.own(&member.key_span),
        };
        if !rule.condition.is_always() {
            entry.rules.push(rule);
        }
        Some(())
    }

    /// An item of `require`, `deny_if` or `approve_if`.
    fn predicate(&self, node: &Node, entry_id: &str, list: &str) -> Option<Rule> {
        let fields = self.fields(node, &keys::PREDICATE)?;
        let action = if list == "approve_if" {
            Action::RequireApproval
        } else {
            Action::Deny
        };
        let verdict = self.verdict(action, &fields)?;
        let conditions = fields
            .get("conditions")
            .map_or(Some(Vec::new()), |list| self.conditions(list))?;
        if list == "require" && conditions.is_empty() {
            let suggestion = "add `conditions`; to refuse every call, use `action: deny`";
            self.report(Finding::error(
                &fields.span,
                "this requires nothing",
                suggestion,
            ));
        }
        Some(Rule {
            id: self.rule_id(&fields, &format!("{entry_id}/{list}")),
            condition: Condition::All(conditions),
            verdict: if list == "require" {
                Verdict::Require
            } else {
                verdict
            },
            message: self.message(&fields),
            span: self.own(&fields.span),
        })
    }

    /// The rule's `name`, or else `list` and its first condition, as in `…/deny_if/args.pid-lt`.
    pub(super) fn rule_id(&self, fields: &Fields<'_>, list: &str) -> String {
        let name = fields.get("name").and_then(|node| self.text(node));
        if let Some(name) = name.filter(|name| !name.trim().is_empty()) {
            return name.to_owned();
        }
        let first = fields
            .get("conditions")
            .and_then(|list| list.items().first());
        let part = |key| Some(first?.get(key)?.text()?.trim());
        match (part("path"), part("op")) {
            (Some(path), Some(operator)) => format!("{list}/{path}-{}", operator.to_lowercase()),
            _ => list.to_owned(),
        }
    }
}

fn command_paths(entry: &Entry, debugger: Debugger) -> Vec<ArgumentPath> {
    let mut paths = Vec::new();
    let rules = entry.rules.iter().map(|rule| &rule.condition);
    let limits = entry.limits.iter().filter_map(|limit| limit.when.as_ref());
    for condition in rules.chain(limits).chain(&entry.effect_when) {
        condition.each_test(&mut |path, test: &Test| {
            if test.debugger() == Some(debugger) && !paths.contains(path) {
                paths.push(path.clone());
            }
        });
    }
    paths
}
