//! The builder's tabs that try the draft: on one call, and on the recorded ones.

use anyhow::{Context, Result, ensure};
use maud::{Markup, html};
use serde_json::Value;

use super::{Console, tool_rules};
use crate::catalog::Listing;
use crate::console::replay::{self, Findings};
use crate::console::{Filter, counted};
use crate::ui::draft::Draft;
use crate::ui::form::{Done, Form};
use crate::ui::widgets::{Tone, call_link, code, note, options, verdict};
use guard_audit::{Reader, clip};
use guard_policy::engine::{self, Kind, Request};
use guard_types::text::printable;

/// As much of the log's end as can be replayed in a moment.
const RECENT_BYTES: u64 = 16 << 20;
const MAX_CHANGES: usize = 200;
const MAX_SUGGESTED: usize = 500;

/// An answer stays on the page only for as long as the draft is the one that gave it.
fn output_id(draft: &Draft) -> String {
    format!("answer-{}", draft.revision())
}

pub(super) fn call_form(draft: &Draft, listing: &Listing) -> Markup {
    html! {
        div.card {
            h2 { "Try a call against the draft" }
            p.faint { "Nothing is sent to a server, and nothing is counted." }
            form.stack data-do="try" data-output=(output_id(draft)) data-stay autocomplete="off" {
                label { "Tool" input name="tool" list="known-tools" required; }
                datalist #known-tools {
                    @for tool in listing.tools.iter().filter(|it| !it.rating.name.contains(guard_types::text::is_active)).take(MAX_SUGGESTED) {
                        option value=(tool.rating.name) data-example=(tool_rules::example(&tool.definition)) {}
                    }
                }
                label { "Arguments, as JSON" textarea name="arguments" rows="4" spellcheck="false" placeholder="{}" {} }
                div { button.primary { "Try it" } }
            }
            output id=(output_id(draft)) {}
        }
    }
}

pub(super) fn try_call(console: &Console, form: &Form) -> Result<Done> {
    let policy = console.with_draft(|draft| draft.loaded())?;
    let advice = "the arguments must be a JSON object, such as {\"pid\": 4242}";
    let arguments: Value =
        serde_json::from_str(form.filled("arguments").unwrap_or("{}")).context(advice)?;
    ensure!(arguments.is_object(), advice);
    let request = Request {
        kind: Kind::Tool,
        name: form.get("tool").trim(),
        arguments: &arguments,
    };
    let commands = engine::grounds(&policy, &request).commands;
    let commands = commands
        .iter()
        .take(20)
        .map(|it| format!("The command {} {}.", it.name, it.meaning()));
    let mut facts: Vec<_> = commands.collect();
    let (tone, title, rule, message) = match engine::decide(&policy, &request) {
        Err(refusal) => (
            Tone::Bad,
            "Refused",
            Some(refusal.rule),
            Some(refusal.message),
        ),
        Ok(clearance) => {
            facts.extend(clearance.pids.iter().map(|it| {
                format!(
                    "PID {} must be in the domain, or a target with {}.",
                    it.pid, it.rights
                )
            }));
            let sessions = clearance.owned_sessions.iter();
            facts.extend(
                sessions.map(|it| format!("Debug session {} must be the grant's own.", it.id)),
            );
            facts.extend(clearance.bill().charges.iter().map(|it| {
                let (limit, counter) = (
                    tool_rules::limit_in_words(&it.limit),
                    &it.limit.counter.name,
                );
                format!(
                    "It costs {} of {limit}, on the counter {counter}.",
                    it.amount
                )
            }));
            match clearance.approval {
                Some(approval) => (
                    Tone::Info,
                    "Waits for approval",
                    Some(approval.rule),
                    approval.reason,
                ),
                None => (Tone::Good, "Allowed", None, None),
            }
        }
    };
    Ok(Done::showing(note(
        tone,
        html! {
            p { b { (title) } @if let Some(rule) = rule { " by the rule " (code(&rule)) } }
            @for text in message.iter().chain(&facts) { p { (printable(text)) } }
        },
    )))
}

pub(super) fn replay_form(draft: &Draft) -> Markup {
    html! {
        div.card {
            h2 { "Replay what really happened" }
            p.faint { "The recorded calls are judged again by the draft, limits included. Nothing is sent to a server." }
            form.fields data-do="replay" data-output=(output_id(draft)) data-stay autocomplete="off" {
                label {
                    "Calls"
                    select name="span" { (options([("", "the latest 16 MiB of the log"), ("all", "the whole log, which may take a while")], "")) }
                }
                label { "Domain" input name="domain" size="10" placeholder="any"; }
                button.primary { "Replay" }
            }
            output id=(output_id(draft)) {}
        }
    }
}

pub(super) fn replay(console: &Console, form: &Form) -> Result<Done> {
    let policy = console.with_draft(|draft| draft.loaded())?;
    let filter = Filter {
        domain: form.filled("domain").map(str::to_owned),
        ..Filter::default()
    };
    let bytes = if form.get("span") == "all" {
        u64::MAX
    } else {
        RECENT_BYTES
    };
    let mut reader = Reader::open_tail(&console.state, bytes)?;
    let findings = replay::replay(&policy, &mut reader, &filter, MAX_CHANGES)?;
    Ok(Done::showing(report(&findings)))
}

fn report(findings: &Findings) -> Markup {
    let is_same = findings.changes == 0 && findings.unjudged.is_empty();
    html! {
        (note(if is_same { Tone::Good } else { Tone::Info }, html! { b { (findings.headline()) } }))
        @if findings.changes > 0 {
            h4 {
                "Another verdict"
                @if findings.changes > MAX_CHANGES as u64 { ": the first " (MAX_CHANGES) }
            }
            ul.changes {
                @for change in &findings.changed {
                    li {
                        span { (verdict(change.was)) " → " (verdict(change.now)) }
                        span {
                            a href=(call_link(&change.writer, change.seq)) { (code(&clip(&change.summary, 200))) }
                            @if let Some(text) = change.message.as_ref().or(change.rule.as_ref()) {
                                small.faint { (printable(text)) }
                            }
                        }
                    }
                }
            }
        }
        @if !findings.unjudged.is_empty() {
            h4 { "Cannot be judged" }
            ul {
                @for group in &findings.unjudged {
                    li { (counted(group.calls, "call")) " of " (code(&group.name)) ": " (printable(&group.why)) "." }
                }
            }
            p.faint.hint { "To judge later calls, tick “Log its value” beside the argument." }
        }
    }
}
