//! The builder: controls on one side, and the policy's text on the other.

use std::collections::HashSet;

use anyhow::Result;
use maud::{Markup, html};
use serde_json::Value;

use super::{Console, host, tool_rules, tools, trial};
use crate::catalog::{Listing, Origin, Tool, can_name};
use crate::console::counted;
use crate::ui::draft::{Draft, advice};
use crate::ui::form::{Form, link};
use crate::ui::widgets::{self, Tone, badge, code, hidden, lines, message, note, options, paged};
use guard_audit::clip;
use guard_policy::{Diagnostic, Severity, presets};

const TABS: [(&str, &str); 5] = [
    ("", "Tools"),
    ("targets", "Targets"),
    ("sandbox", "Sandbox"),
    ("try", "Try a call"),
    ("replay", "Replay"),
];

pub(super) fn page(console: &Console, form: &Form) -> Result<Markup> {
    let (tab, files) = (form.get("tab"), console.files());
    let (listing, origins) = tools::listing(console, form)?;
    let files: Vec<_> = files.iter().map(|file| file.to_string_lossy()).collect();
    let chooser = |current: &str| {
        html! {
            form data-do="open" data-auto {
                select name="file" aria-label="Policy file" {
                    @if current.is_empty() { option value="" { "Open another file" } }
                    (options(files.iter().map(|file| (&**file, &**file)), current))
                }
            }
        }
    };
    let page = console.with_draft(|draft| {
        draft.follow()?;
        let file = draft.file.to_string_lossy();
        Ok(html! {
            header.title.line {
                h1 { "Builder" }
                @if files.len() > 1 { (chooser(&file)) } @else { span.faint { (code(&file)) } }
                (status(draft))
            }
            div.builder {
                div {
                    nav.tabs aria-label="Parts of the policy" {
                        @for (name, label) in TABS {
                            a href=(link("builder", &[("tab", name), ("server", form.get("server"))]))
                                aria-current=[(name == tab).then_some("page")] { (label) }
                        }
                    }
                    fieldset.bare id={ "tab-" (tab) } disabled[!draft.loads()] {
                        @match tab {
                            "targets" => (host::targets(draft)),
                            "sandbox" => (host::sandbox(draft)),
                            "try" => (trial::call_form(draft, &listing)),
                            "replay" => (trial::replay_form(draft)),
                            _ => { (basics(draft)) (tool_list(draft, &listing, &origins, form)) }
                        }
                    }
                }
                (text(draft))
            }
        })
    });
    Ok(page.unwrap_or_else(|why| {
        html! {
            header.title.line { h1 { "Builder" } (chooser("")) }
            (note(Tone::Bad, lines(&format!("{why:#}"))))
        }
    }))
}

fn status(draft: &Draft) -> Markup {
    html! {
        div.actions.end #status {
            @match (draft.stored_text(), draft.is_edited()) {
                (None, _) => (badge(Tone::Info, "new file")),
                (Some(_), true) => (badge(Tone::Warn, "not saved")),
                (Some(_), false) => (badge(Tone::Plain, "as on disk")),
            }
            form data-do="discard" data-confirm="Discard your changes, and read the file again?" {
                button disabled[!draft.is_edited()] { "Discard" }
            }
            a.button.primary href="#/review" { "Review and save" }
        }
    }
}

fn basics(draft: &Draft) -> Markup {
    let extends = draft.editor().get(&["extends"]);
    let default = if draft.policy().allows_unlisted {
        "allow"
    } else {
        "deny"
    };
    let presets = presets::NAMES.iter().map(|name| (*name, *name));
    html! {
        div.card.fields {
            form data-do="edit" data-auto {
                (hidden(&[("change", "extends")]))
                label {
                    "Build on a preset"
                    select name="value" { (options([("", "none")].into_iter().chain(presets), extends.as_str().unwrap_or_default())) }
                }
            }
            form data-do="edit" data-auto {
                (hidden(&[("change", "default")]))
                label {
                    "Tools with no entry"
                    select name="value" { (options([("deny", "are denied"), ("allow", "are allowed")], default)) }
                }
            }
        }
    }
}

/// The server's tools, and then those that only the policy names.
fn tool_list(draft: &Draft, listing: &Listing, origins: &[Origin], form: &Form) -> Markup {
    let (typed, hidden_names) = (form.get("q").trim(), draft.editor().get(&["hide"]));
    let listed = listing
        .tools
        .iter()
        .map(|tool| (&*tool.rating.name, Some(tool)));
    let named = draft.policy().tools.iter().map(|(name, _)| name);
    let named = named.chain(
        hidden_names
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str),
    );
    let mut rows: Vec<_> = listed
        .chain(named.filter(|name| can_name(name)).map(|name| (name, None)))
        .collect();
    let (mut seen, wanted) = (HashSet::new(), typed.to_lowercase());
    rows.retain(|(name, _)| name.to_lowercase().contains(&wanted) && seen.insert(*name));
    // So that a tool can be given rules before any server has listed it.
    if rows.is_empty() || (can_name(typed) && !seen.contains(typed)) {
        rows.extend(Some((typed, None)).filter(|_| can_name(typed)));
    }
    let (shown, pager) = paged(&rows, "builder", form);
    html! {
        form.toolbar #filters data-go="builder" role="search" autocomplete="off" { (tools::filters(listing, origins, form)) }
        div.card.flush {
            @for (name, tool) in shown { (row(draft, name, *tool, form)) }
            @if shown.is_empty() { p.empty { "Type a tool's name to give it a rule." } }
        }
        (pager)
    }
}

fn row(draft: &Draft, name: &str, tool: Option<&Tool>, form: &Form) -> Markup {
    let (is_open, (_, entries)) = (form.get("open") == name, draft.policy().tools.find(name));
    let rules = entries.clone().flat_map(|entry| &entry.rules);
    let rules = rules.filter(|rule| !rule.condition.is_always()).count() as u64;
    let limits = entries
        .flat_map(|entry| &entry.limits)
        .map(|it| tool_rules::limit_in_words(it));
    let mut facts: Vec<_> = limits.collect();
    if facts.len() > 1 {
        facts = vec![counted(facts.len() as u64, "limit")];
    }
    facts.extend((rules > 0).then(|| counted(rules, "rule")));
    facts.extend(
        tool.is_none()
            .then(|| "not listed by this server".to_owned()),
    );
    html! {
        div.tool id={ "tool-" (name) } {
            div.line {
                a.disclosure href=(form.link("builder", &[("open", if is_open { "" } else { name })]))
                    aria-expanded=(is_open) data-replace {
                    (code(&clip(name, 200)))
                    small.faint {
                        @if let Some(tool) = tool { (widgets::risk(tool.rating.risk)) " " }
                        (facts.join(" · "))
                    }
                }
                @if can_name(name) { (tool_rules::stance(draft, name)) }
                @else { span.faint { "A policy cannot name it exactly." } }
            }
            @if is_open && can_name(name) {
                (tool_rules::details(draft, name, tool.map_or(&Value::Null, |tool| &tool.definition)))
            }
        }
    }
}

fn text(draft: &Draft) -> Markup {
    let shown = || draft.diagnostics().iter().take(super::MAX_DIAGNOSTICS);
    let tone = |found: &Diagnostic| match found.severity {
        Severity::Error => Tone::Bad.class(),
        Severity::Warning => Tone::Warn.class(),
    };
    html! {
        section.card.flush.source #source aria-label="The policy's text" {
            div #diagnostics aria-live="polite" {
                @for found in shown() {
                    button class=(tone(found)) type="button" data-line=[found.line] data-column=[found.column] {
                        @if let Some(line) = found.line { b { "Line " (line) } " " }
                        (message(&advice(found)))
                    }
                }
                @if draft.diagnostics().is_empty() { p.good { "The policy is valid." } }
            }
            div.editor {
                div.sheet {
                    div.marks aria-hidden="true" {
                        @for found in shown() {
                            @if let Some(line) = found.line { div class=(tone(found)) data-line=(line) {} }
                        }
                    }
                    pre #numbers aria-hidden="true" data-keep {}
                    // A parser drops one line feed at the start of a textarea.
                    textarea #text data-file=(draft.file.display()) aria-label="The policy's text" wrap="off"
                        spellcheck="false" autocomplete="off" autocapitalize="off" aria-invalid=(!draft.loads())
                        aria-describedby="diagnostics" { "\n" (draft.text()) }
                }
            }
        }
    }
}
