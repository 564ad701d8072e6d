//! The controls for one tool, which its own page and the builder share.

use maud::{Markup, html};
use serde_json::Value;

use crate::catalog::argument_path;
use crate::ui::draft::Draft;
use crate::ui::rules::{Stance, own_limit};
use crate::ui::widgets::{Tone, badge, code, hidden, options};
use guard_audit::clip;
use guard_policy::edit::in_yaml;
use guard_policy::{Kind, Limit, Rule, Verdict};
use guard_types::text::{is_active, printable};

const MAX_ARGUMENTS: usize = 100;
const WINDOWS: [&str; 5] = ["second", "minute", "hour", "day", "week"];
const SCOPES: [(&str, &str); 5] = [
    ("grant", "for each grant"),
    ("session", "for each session"),
    ("server", "for the server"),
    ("policy", "for this policy"),
    ("global", "for all guards"),
];

/// An operator, its label, an example of its value, and the schema's types that it suits.
#[rustfmt::skip]
const TESTS: [(&str, &str, &str, &str); 18] = [
    ("lte", "is at most", "4096", "integer number"),
    ("gte", "is at least", "1", "integer number"),
    ("in", "is one of", "one, another", "integer number string"),
    ("not_in", "is none of", "one, another", "integer number string"),
    ("eq", "equals", "a value", "integer number string boolean"),
    ("regex", "matches", "^[a-z]+$", "string"),
    ("not_regex", "does not match", "^-", "string"),
    ("max_bytes", "has at most so many bytes", "256", "string"),
    ("max_hex_bytes", "is hex for at most so many bytes", "16", "string"),
    ("under", "is a path under", "/srv/samples, /tmp", "string"),
    ("host_in", "is a host among", "loopback, *.example.org", "string"),
    ("in_range", "is an address in", "0x400000+0x1000", "integer string"),
    ("gdb_commands", "has only GDB commands that", "inspect, step", "string"),
    ("lldb_commands", "has only LLDB commands that", "inspect, step", "string"),
    ("gdb_writes", "has GDB write only within", "0x404000+0x1000", "string"),
    ("gdb_expression", "is a GDB expression with no effect", "", "string"),
    ("pid", "is a PID, used with the rights", "read, control", "integer string"),
    ("exists", "is given", "true or false", "integer number string boolean object"),
];

/// The choice among allow, ask, deny and hide, and the one press that limits the tool.
pub(super) fn stance(draft: &Draft, tool: &str) -> Markup {
    let current = Stance::of(draft.policy(), tool);
    let label = |stance| match stance {
        Stance::Allow => ("Allow", "Calls pass, if its rules and limits let them"),
        Stance::Ask => ("Ask", "Each call waits for approval"),
        Stance::Deny => ("Deny", "The agent sees the tool, and each call is refused"),
        Stance::Hide => ("Hide", "The agent does not see the tool"),
    };
    html! {
        form.segments data-do="edit" role="group" aria-label={ "Calls of " (printable(tool)) } {
            (hidden(&[("change", "stance"), ("tool", tool)]))
            @for stance in Stance::ALL {
                button class=(stance.word()) name="stance" value=(stance.word()) title=(label(stance).1)
                    aria-pressed=(stance == current) { (label(stance).0) }
            }
        }
        @let limit = own_limit(draft.editor(), tool);
        form.segments.limit data-do="edit" {
            @match &limit {
                Some(path) => (removal(draft, &path.iter().map(String::as_str).collect::<Vec<_>>())),
                None => (hidden(&[("change", "limit"), ("tool", tool), ("max", "10"), ("window", "minute"), ("scope", "grant")])),
            }
            button aria-pressed=(limit.is_some()) aria-label={ "Rate-limit " (printable(tool)) }
                title=(if limit.is_some() { "Remove its rate limit" } else { "At most 10 calls a minute" }) { "Rate-limit" }
        }
    }
}

/// The hidden fields of a form that removes the value at `path`.
fn removal(draft: &Draft, path: &[&str]) -> Markup {
    html! {
        (hidden(&[("change", "remove"), ("was", &draft.editor().get(path).to_string())]))
        @for step in path { (hidden(&[("path", step)])) }
    }
}

/// The value at `path` in words, with a button that removes it.
pub(super) fn chip(draft: &Draft, path: &[&str], text: &str) -> Markup {
    html! {
        form.chip data-do="edit" {
            (removal(draft, path))
            (code(text))
            button aria-label={ "Remove " (printable(text)) } title="Remove" { "×" }
        }
    }
}

pub(super) fn limit_in_words(limit: &Limit) -> String {
    format!("{} {}", limit.max, limit.counter.period)
}

fn rule_in_words(rule: &Rule) -> String {
    let verb = match rule.verdict {
        Verdict::Require => "requires that",
        Verdict::DenyIf => "denies if",
        Verdict::ApproveIf { .. } => "asks if",
    };
    clip(&format!("{verb} {}", rule.condition), 400)
}

/// The tool's limit and its arguments. `definition` is null for a tool that no server lists.
pub(super) fn details(draft: &Draft, tool: &str, definition: &Value) -> Markup {
    let (_, entries) = draft.policy().tools.find(tool);
    let own = draft.editor().get(&["tools", tool]);
    let rules = entries.clone().flat_map(|entry| &entry.rules);
    let rules = rules
        .filter(|rule| !rule.condition.is_always())
        .map(rule_in_words);
    let limits = entries.flat_map(|entry| &entry.limits).map(|limit| {
        let counter = &limit.counter;
        format!(
            "limits {} to {}, by {}",
            counter.name,
            limit_in_words(limit),
            counter.scope.name()
        )
    });
    let in_effect: Vec<_> = rules.chain(limits).collect();
    html! {
        div.details {
            div {
                @if own["action"] == "require_approval" {
                    form data-do="edit" data-auto {
                        (hidden(&[("change", "elicit"), ("tool", tool)]))
                        label.tick {
                            input type="checkbox" name="on" checked[own["elicit"] == true];
                            "Also ask the person at the MCP client, who may then approve"
                        }
                    }
                }
            }
            h4 { "Rate limit" }
            (limit(draft, tool))
            h4 { "Arguments" }
            (arguments(draft, tool, definition, &own))
            @if !in_effect.is_empty() {
                h4 { "All that applies to it" }
                ul.effects { @for text in &in_effect { li { (code(text)) } } }
            }
        }
    }
}

fn limit(draft: &Draft, tool: &str) -> Markup {
    let path = own_limit(draft.editor(), tool).unwrap_or_default();
    let path: Vec<_> = path.iter().map(String::as_str).collect();
    let own = if path.is_empty() {
        Value::Null
    } else {
        draft.editor().get(&path)
    };
    let short = own.as_str().and_then(|rate| rate.split_once('/'));
    let field = |key, default: &str| match &own[key] {
        Value::Null => default.trim().to_owned(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let (max, window) = short.unwrap_or(("10", "minute"));
    let (max, window, scope) = (
        field("max", max),
        field("window", window),
        field("scope", "grant"),
    );
    let other = Some(&*window).filter(|window| !WINDOWS.contains(window));
    html! {
        form.sentence data-do="edit" autocomplete="off" {
            (hidden(&[("change", "limit"), ("tool", tool)]))
            "At most" input name="max" value=(max) inputmode="numeric" size="5" aria-label="Most calls" required;
            "per" select name="window" aria-label="Window" { (options(WINDOWS.into_iter().chain(other).map(|it| (it, it)), &window)) }
            select name="scope" aria-label="Who shares the count" { (options(SCOPES, &scope)) }
            button { @if path.is_empty() { "Add the limit" } @else { "Change the limit" } }
        }
    }
}

fn arguments(draft: &Draft, tool: &str, definition: &Value, own: &Value) -> Markup {
    let schema = &definition["inputSchema"];
    let defined = schema["properties"].as_object().into_iter().flatten();
    let mut all: Vec<_> = defined
        .map(|(name, schema)| Argument::new(name, schema))
        .collect();
    for key in own["arguments"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, _)| key)
    {
        if all.iter().all(|known| known.key.as_ref() != Some(key)) {
            all.push(Argument {
                key: Some(key.clone()),
                ..Argument::new(key, &Value::Null)
            });
        }
    }
    let is_required = |name| {
        schema["required"]
            .as_array()
            .is_some_and(|all| all.iter().any(|it| it == name))
    };
    html! {
        div.arguments {
            @for argument in all.iter().take(MAX_ARGUMENTS) {
                (argument.row(draft, tool, own, is_required(argument.name)))
            }
        }
        @if all.len() > MAX_ARGUMENTS { p.faint { "Edit the text for " (all.len() - MAX_ARGUMENTS) " more." } }
        @if schema.get("type").is_none() {
            details.argument {
                summary { "A rule for another argument" }
                form.sentence data-do="edit" autocomplete="off" {
                    (hidden(&[("change", "test"), ("tool", tool)]))
                    input name="argument" size="12" placeholder="its name" aria-label="Argument" required;
                    (test_fields("", None))
                }
            }
        } @else if all.is_empty() {
            p.faint { "It takes none." }
        }
    }
}

struct Argument<'a> {
    name: &'a str,
    /// Under `arguments`. For a list it stands for each item.
    key: Option<String>,
    /// Of the value, or of each item of a list. Empty if the schema does not say.
    kind: &'a str,
    is_list: bool,
    schema: &'a Value,
}

impl<'a> Argument<'a> {
    fn new(name: &'a str, schema: &'a Value) -> Self {
        let own = typed(schema);
        let is_list = type_of(own) == "array";
        Self {
            name,
            key: argument_path(name).map(|key| if is_list { key + ".*" } else { key }),
            kind: type_of(if is_list { typed(&own["items"]) } else { own }),
            is_list,
            schema,
        }
    }

    fn row(&self, draft: &Draft, tool: &str, own: &Value, is_required: bool) -> Markup {
        let is_logged = draft.policy().logs_argument(Kind::Tool, tool, self.name);
        let is_own = own["log_arguments"]
            .as_array()
            .is_some_and(|all| all.iter().any(|it| it == self.name));
        let choices = typed(self.schema)["enum"].as_array().map(|choices| {
            let word = |it: &Value| it.as_str().map_or_else(|| it.to_string(), str::to_owned);
            let words = choices
                .iter()
                .map(word)
                .filter(|it| !it.contains(is_active));
            clip(&words.collect::<Vec<_>>().join(", "), 200)
        });
        html! {
            div.argument id={ "argument-" (tool) "-" (self.name) } {
                div.line {
                    b { (code(&clip(self.name, 200))) }
                    span.faint { @if self.is_list { "list of " } (printable(&clip(self.kind, 20))) }
                    @if is_required { (badge(Tone::Plain, "required")) }
                    @if self.key.is_some() {
                        form.end data-do="edit" data-auto {
                            (hidden(&[("change", "log"), ("tool", tool), ("argument", self.name)]))
                            label.tick.faint title="History shows the value, and a replay can judge it" {
                                input type="checkbox" name="on" checked[is_logged] disabled[is_logged && !is_own];
                                "Log its value"
                            }
                        }
                    }
                }
                @if let Some(text) = self.schema["description"].as_str() { p.faint { (printable(&clip(text, 500))) } }
                @if let Some(key) = &self.key {
                    div.chips {
                        @for (test, value) in own["arguments"][key].as_object().into_iter().flatten() {
                            (chip(draft, &["tools", tool, "arguments", key, test], &format!("{test}: {}", in_yaml(value))))
                        }
                    }
                    details {
                        summary { "Add a rule" }
                        form.sentence data-do="edit" autocomplete="off" {
                            (hidden(&[("change", "test"), ("tool", tool), ("argument", key), ("type", self.kind)]))
                            @if self.is_list { "Each item" } @else { "It" }
                            (test_fields(self.kind, choices.as_deref()))
                        }
                    }
                }
            }
        }
    }
}

/// The tests that suit a value of the type `kind`. `choices` are the values that the schema lists.
fn test_fields(kind: &str, choices: Option<&str>) -> Markup {
    let suits = |kinds: &str| kind.is_empty() || kinds.split(' ').any(|it| it == kind);
    let tests = TESTS
        .into_iter()
        .filter(|(test, .., kinds)| *test == "exists" || suits(kinds));
    let mut tests: Vec<_> = tests.collect();
    tests.sort_by_key(|(test, ..)| choices.is_none() || *test != "in");
    html! {
        select name="test" aria-label="Test" {
            @for (test, label, example, _) in &tests { option value=(test) data-example=(example) { (label) } }
        }
        input name="value" aria-label="Value" value=[choices] placeholder=[tests.first().map(|test| test.2)];
        button { "Add" }
    }
}

/// Of a schema that allows null beside one other type, the part for that type.
fn typed(schema: &Value) -> &Value {
    let mut choices = schema["anyOf"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|it| it["type"] != "null");
    choices
        .next()
        .filter(|_| choices.next().is_none())
        .unwrap_or(schema)
}

fn type_of(schema: &Value) -> &str {
    let listed = schema["type"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str);
    let mut types = schema["type"]
        .as_str()
        .into_iter()
        .chain(listed)
        .filter(|it| *it != "null");
    types
        .next()
        .filter(|_| types.next().is_none())
        .unwrap_or_default()
}

/// Arguments to start from when trying a call: an empty value for each that is required.
pub(super) fn example(definition: &Value) -> Value {
    let schema = &definition["inputSchema"];
    let required = schema["required"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .filter(|name| !name.contains(is_active));
    let member = |name| {
        let value = match type_of(typed(&schema["properties"][name])) {
            "integer" | "number" => 1.into(),
            "boolean" => false.into(),
            "array" => Value::Array(Vec::new()),
            "object" => Value::Object(Default::default()),
            _ => "".into(),
        };
        (name, value)
    };
    required.take(MAX_ARGUMENTS).map(member).collect()
}
