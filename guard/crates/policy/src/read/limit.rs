//! Reads `limits`, `counters` and `rate_limit`.

use std::sync::Arc;
use std::time::Duration;

use super::Reader;
use super::keys;
use super::values::{Fields, parse_duration};
use crate::condition::Condition;
use crate::diagnostic::{Finding, nearest, suggest};
use crate::document::{Content, Member, Node};
use crate::entry::Entry;
use crate::limit::{Counter, CounterScope, Limit, Period, Step};

impl Reader {
    /// A counter that a lower layer has defined keeps whatever this layer does not say.
    pub(super) fn define_counters(&mut self, counters: Option<&Node>) {
        for member in counters
            .and_then(|node| self.members(node))
            .unwrap_or_default()
        {
            let limit = self.fields(&member.value, &keys::LIMIT).and_then(|fields| {
                self.refuse(
                    &fields,
                    &["counter"],
                    "under `counters`, where the key is the name",
                );
                let name = self.name(&member.key, &member.key_span)?;
                self.limit(&fields, name, |key| format!("counters.{name}.{key}"))
            });
            // After an error a stand-in keeps every use of the name from being reported too.
            let stand_in = || {
                Limit::new(
                    String::new(),
                    grant_counter(&member.key, Period::Concurrent),
                    1,
                )
            };
            self.counters
                .insert(member.key.clone(), limit.unwrap_or_else(stand_in));
        }
    }

    /// An unused counter is likely a misspelt one, whose limit would silently not apply.
    pub(super) fn refuse_unused_counters(&self, counters: Option<&Node>) {
        let used = self.used_counters.borrow();
        for Member { key, key_span, .. } in counters.into_iter().flat_map(Node::members) {
            if !used.contains(key) {
                let suggestion = match nearest(key, used.iter().map(String::as_str)) {
                    Some(name) => format!("did you mean `{name}`?"),
                    None => format!("add `limits: [{key}]` to a tool, or remove it"),
                };
                self.report(Finding::error(
                    key_span,
                    format!("no limit uses `{key}`"),
                    suggestion,
                ));
            }
        }
    }

    pub(super) fn limits(&self, fields: &Fields<'_>, id: &str, entry: &mut Entry) {
        let short = fields
            .get("rate_limit")
            .and_then(|node| self.rate_limit(node, id));
        let listed = (fields.get("limits"))
            .and_then(|list| self.each(list, |item| self.listed_limit(item, id)));
        let limits = short.into_iter().chain(listed.into_iter().flatten());
        let limits = limits.filter(|limit| !limit.is_lifted);
        entry.limits.extend(limits.map(Arc::new));
    }

    fn listed_limit(&self, node: &Node, entry_id: &str) -> Option<Limit> {
        let mut limit = if let Some(name) = node.text() {
            self.used_counters.borrow_mut().insert(name.to_owned());
            let defined = self.counters.get(name).cloned().or_else(|| {
                let suggestion = match self.counters.is_empty() {
                    true => "define it there, or write `{max: 10, window: minute}` here".to_owned(),
                    false => suggest(name, self.counters.keys().map(String::as_str)),
                };
                self.fail(
                    &node.span,
                    format!("`counters` has no `{name}`"),
                    suggestion,
                )
            })?;
            Limit {
                span: self.own(&node.span),
                ..defined
            }
        } else {
            let fields = self.fields(node, &keys::LIMIT)?;
            let name = match fields.get("counter") {
                Some(node) => self.name(self.text(node)?, &node.span)?,
                None => entry_id,
            };
            self.used_counters.borrow_mut().insert(name.to_owned());
            // It would look as if it lifted the counter's other uses, and it would not.
            let maxima = ["max", "concurrent"].map(|key| fields.get(key));
            if let Some(node) = maxima.into_iter().flatten().find(|node| is_unlimited(node)) {
                let suggestion = "write `counters: {NAME: {max: unlimited}}`, or remove this limit";
                return self.fail(&node.span, "only a named counter can be lifted", suggestion);
            }
            self.limit(&fields, name, |_| setting_of(entry_id, "limits"))?
        };
        limit.id = match &limit.counter.name {
            name if name == entry_id => format!("{entry_id}/limits"),
            name => format!("{entry_id}/limits/{name}"),
        };
        Some(limit)
    }

    /// The limit that `fields` give, on top of what `counters` says of `name`. `setting` says
    /// where a key of `fields` is.
    fn limit(
        &self,
        fields: &Fields<'_>,
        name: &str,
        setting: impl Fn(&str) -> String,
    ) -> Option<Limit> {
        let defined = self.counters.get(name);
        let blank = || Limit::new(String::new(), grant_counter(name, Period::Concurrent), 0);
        let mut limit = defined.cloned().unwrap_or_else(blank);
        self.refuse_beside(fields, "concurrent", &["max", "window", "refund"]);
        for Member { key, value, .. } in fields.members {
            match key.as_str() {
                "max" | "concurrent" => {
                    limit.is_lifted = is_unlimited(value);
                    if !limit.is_lifted {
                        limit.max = self.count(value, 1).unwrap_or(1);
                    }
                    limit.setting = Some(setting(key));
                    if key == "concurrent" {
                        limit.counter.period = Period::Concurrent;
                    }
                }
                "window" => {
                    limit.counter.period = Period::Sliding(self.duration(value).unwrap_or_default())
                }
                "scope" => limit.counter.scope = self.scope(value).unwrap_or(CounterScope::Grant),
                "refund" => limit.refund = self.word(value, keys::REFUNDS).unwrap_or(limit.refund),
                "when" => limit.when = self.conditions(value).map(Condition::All),
                _ => {}
            }
        }
        limit.step = self.step(fields, 1).unwrap_or(limit.step);
        limit.message = self.message(fields).or(limit.message);
        limit.span = self.own(&fields.span);
        let has = |key| fields.get(key).is_some();
        if defined.is_none() && !has("concurrent") && !(has("max") && has("window")) {
            let suggestion = match nearest(name, self.counters.keys().map(String::as_str)) {
                Some(name) => format!("did you mean the counter `{name}`?"),
                None => "write `max: 10` and `window: minute`, or `concurrent: 4`".to_owned(),
            };
            return self.fail(&fields.span, "a limit needs `max` and `window`", suggestion);
        }
        Some(limit)
    }

    /// What `fields` say that a call costs, if anything.
    pub(super) fn step(&self, fields: &Fields<'_>, least_increment: u8) -> Option<Step> {
        self.refuse_beside(fields, "per_command", &["increment", "increment_from"]);
        if let Some(node) = fields.get("increment_from") {
            // Intercept's files give both.
            if let Some(unused) = fields.member("increment").filter(|_| least_increment > 0) {
                let message = "`increment` is ignored beside `increment_from`";
                self.report(Finding::warning(&unused.key_span, message, "remove one"));
            }
            let measure = self.measure(fields);
            return Some(Step::Argument(self.path(node)?, measure));
        }
        self.refuse(fields, &["measure"], "without `increment_from`");
        if let Some(node) = fields.get("per_command") {
            return self.command_set(node).map(Step::PerCommand);
        }
        let increment: u64 = self.count(fields.get("increment")?, least_increment)?;
        Some(Step::Constant(increment.max(1)))
    }

    /// `10/minute` or `{max: 10, window: 60}`, as a sliding limit.
    pub(super) fn rate_limit(&self, node: &Node, entry_id: &str) -> Option<Limit> {
        let (max, window, scope) = if let Content::Map(_) = node.content {
            let fields = self.fields(node, &keys::RATE_LIMIT)?;
            let scope = fields
                .get("scope")
                .map_or(Some(CounterScope::Grant), |node| self.scope(node));
            let (max, window) = self.max_and_window(&fields)?;
            (max, window, scope?)
        } else {
            let text = self.text(node)?;
            let (max, window) = parse_rate(text).or_else(|| {
                let suggestion = "write it as 10/minute, 100/hour or 5/30s";
                self.fail(&node.span, format!("`{text}` is not a rate"), suggestion)
            })?;
            (max, window, CounterScope::Grant)
        };
        let counter = Counter {
            scope,
            ..grant_counter(entry_id, Period::Sliding(window))
        };
        Some(Limit {
            span: self.own(&node.span),
            setting: Some(setting_of(entry_id, "rate_limit")),
            ..Limit::new(format!("{entry_id}/rate_limit"), counter, max)
        })
    }

    pub(super) fn max_and_window(&self, fields: &Fields<'_>) -> Option<(u64, Duration)> {
        let max = fields.get("max").and_then(|node| self.count(node, 1));
        let window = fields.get("window").and_then(|node| self.duration(node));
        max.zip(window)
    }

    fn scope(&self, node: &Node) -> Option<CounterScope> {
        let word = keys::SCOPES.get(self.choice(node, &keys::SCOPES)?)?;
        let policy = CounterScope::Policy(self.identity.clone());
        let scopes = [
            CounterScope::Grant,
            CounterScope::Session,
            CounterScope::Server,
            policy,
            CounterScope::Global,
        ];
        scopes.into_iter().find(|scope| scope.name() == *word)
    }
}

/// Where `key` of the entry with this id is, as in `tools.attach.limits`.
pub(super) fn setting_of(entry_id: &str, key: &str) -> String {
    let entry = entry_id.trim_start_matches('/').replacen('/', ".", 1);
    format!("{entry}.{key}")
}

pub(super) fn is_unlimited(node: &Node) -> bool {
    (node.text()).is_some_and(|text| text.trim().eq_ignore_ascii_case(keys::UNLIMITED))
}

fn grant_counter(name: &str, period: Period) -> Counter {
    Counter {
        name: name.to_owned(),
        scope: CounterScope::Grant,
        period,
    }
}

fn parse_rate(text: &str) -> Option<(u64, Duration)> {
    let (max, window) = text.split_once('/')?;
    let max = max.trim().parse().ok().filter(|&max| max > 0)?;
    Some((max, parse_duration(window)?))
}
