//! Tools: a server's list, and the page of one tool.

use anyhow::{Context, Result};
use maud::{Markup, html};
use serde_json::Value;

use super::{Console, history, tool_rules};
use crate::catalog::{Catalog, Listing, Origin, Tool};
use crate::ui::draft::Draft;
use crate::ui::form::{Done, Form, link};
use crate::ui::rules::{self, Stance};
use crate::ui::widgets::{
    self, Tone, badge, code, empty, hidden, lines, note, paged, records, verdict,
};
use guard_audit::clip;
use guard_policy::Risk;
use guard_policy::edit::Editor;
use guard_types::text::printable;

const MAX_DESCRIPTION_BYTES: usize = 8 << 10;

/// The tools that the field `server` names, and every server that it could.
pub(super) fn listing(console: &Console, form: &Form) -> Result<(Listing, Vec<Origin>)> {
    let catalog = Catalog::read(&console.state)?;
    let origins = catalog.origins();
    Ok((catalog.listing(form.get("server"))?, origins))
}

/// The fields `server` and `q`.
pub(super) fn filters(listing: &Listing, origins: &[Origin], form: &Form) -> Markup {
    let origins: Vec<_> = origins.iter().map(|it| (it.key(), it.label())).collect();
    html! {
        select name="server" aria-label="Server" {
            (widgets::options(origins.iter().map(|(key, label)| (&**key, &**label)), &listing.origin.key()))
        }
        input type="search" name="q" value=(form.get("q")) placeholder="Find a tool" aria-label="Find a tool";
    }
}

pub(super) fn list(console: &Console, form: &Form) -> Result<Markup> {
    let (listing, origins) = self::listing(console, form)?;
    let (wanted, server) = (form.get("q").trim().to_lowercase(), listing.origin.key());
    let mut tools: Vec<_> = listing.tools.iter().collect();
    tools.retain(|tool| tool.rating.name.to_lowercase().contains(&wanted));
    let (shown, pager) = paged(&tools, "tools", form);
    let policy = console
        .with_draft(|draft| draft.follow().map(|()| draft.policy().clone()))
        .ok();
    Ok(html! {
        header.title {
            h1 { "Tools" }
            p { "What each tool does, why it is risky, and what your draft does with it." }
        }
        form.toolbar #filters data-go="tools" role="search" autocomplete="off" { (filters(&listing, &origins, form)) }
        @if shown.is_empty() { (empty("No tool has such a name.")) } @else {
            div.card.flush {
                table.rows {
                    thead { tr { th { "Tool" } th { "Risk" } th { "Why" } th { "In the draft" } } }
                    tbody {
                        @for Tool { rating, has_changed, .. } in shown {
                            tr {
                                td.name {
                                    a href=(link("tool", &[("server", &server), ("name", &rating.name)])) {
                                        (code(&clip(&rating.name, 200)))
                                    }
                                }
                                td { (widgets::risk(rating.risk)) }
                                td.wide {
                                    (printable(&clip(&rating.reason, 300)))
                                    @if rating.guessed { span.faint { " (a guess)" } }
                                    @if *has_changed { " " (badge(Tone::Bad, "changed")) }
                                }
                                td data-label="In the draft" {
                                    @if let Some(policy) = &policy { (verdict(Stance::of(policy, &rating.name).word())) }
                                }
                            }
                        }
                    }
                }
            }
        }
        (pager)
        p.faint.hint {
            "A guarded server is listed once a client has asked for its tools, unless its policy turns pinning off. "
            code { "guard scan" } " adds any other."
        }
    })
}

fn find<'a>(listing: &'a Listing, name: &str) -> Result<&'a Tool> {
    let tool = listing.tools.iter().find(|tool| tool.rating.name == name);
    tool.with_context(|| format!("this server has no tool {name:?}"))
}

pub(super) fn page(console: &Console, form: &Form) -> Result<Markup> {
    let ((listing, _), name) = (self::listing(console, form)?, form.get("name"));
    let (tool, server) = (find(&listing, name)?, listing.origin.key());
    let Tool {
        rating, definition, ..
    } = tool;
    let recent = history::recent_calls(&console.state, name)?;
    let in_draft = console.with_draft(|draft| {
        draft.follow()?;
        Ok(in_draft(draft, tool))
    });
    Ok(html! {
        a.back href=(link("tools", &[("server", &server)])) { (printable(&listing.origin.label())) }
        header.title {
            h1 { (code(name)) " " (widgets::risk(rating.risk)) }
        }
        @if tool.has_changed {
            (note(Tone::Bad, html! { "Its definition differs from the pinned one. See " code { "guard pins list" } "." }))
        }
        div.columns.cards {
            section.card {
                h2 { "What it does" }
                @match definition["description"].as_str() {
                    Some(text) => {
                        blockquote { (lines(&clip(text.trim(), MAX_DESCRIPTION_BYTES))) }
                        p.faint { "These are the server's own words." }
                    }
                    None if rating.guessed => p.faint { "The server does not say." },
                    None => p { "It " (printable(&rating.reason)) "." },
                }
                h2 { "Why it is rated so" }
                p {
                    @match listing.preset.filter(|_| !rating.guessed) {
                        Some(preset) => { "The preset " (preset) " knows that it " (printable(&rating.reason)) ". " }
                        None => { "This is a guess, because " (printable(&rating.reason)) ". " }
                    }
                    (danger(rating.risk))
                }
            }
            section.card {
                h2 { "Recommended rule" }
                @match recommendation(&listing, tool) {
                    Ok(text) => {
                        pre.snippet { (lines(text.trim_end())) }
                        form data-do="recommend" {
                            (hidden(&[("server", &server), ("tool", name)]))
                            button.primary { "Apply to the draft" }
                        }
                    }
                    Err(why) => p.faint { (lines(&why.to_string())) },
                }
            }
        }
        section.card #draft {
            (in_draft.unwrap_or_else(|why| note(Tone::Bad, lines(&format!("{why:#}")))))
        }
        section {
            header.line {
                h2 { "Recent use" }
                a href=(link("history", &[("tool", name)])) { "All of its calls" }
            }
            @match (recent.records.is_empty(), recent.rest) {
                (true, None) => (empty("The log holds no call of it.")),
                (true, Some(_)) => (empty("The latest part of the log holds no call of it.")),
                (false, _) => div.card.flush { (records(recent.records.iter().map(|it| &it.record))) },
            }
        }
    })
}

fn in_draft(draft: &Draft, tool: &Tool) -> Markup {
    let name = &tool.rating.name;
    html! {
        header {
            h2 { "In the draft" }
            span.faint data-file=(draft.file.display()) { (code(&draft.file.to_string_lossy())) }
            @if draft.is_edited() { a.button.primary.end href="#/review" { "Review and save" } }
        }
        @if !draft.loads() {
            (note(Tone::Bad, html! { "The draft has errors. " a href="#/builder" { "Correct them in the builder." } }))
        }
        fieldset.bare #controls disabled[!draft.loads()] {
            div.line { (tool_rules::stance(draft, name)) }
            (tool_rules::details(draft, name, &tool.definition))
        }
    }
}

fn danger(risk: Risk) -> &'static str {
    match risk {
        Risk::Read => "A tool that reads changes nothing, but what it reads reaches the agent.",
        Risk::Write => {
            "A tool that writes changes a program or its session, and an agent in a loop can do so faster than you can follow."
        }
        Risk::Execute => {
            "A tool that executes can run code of the agent's choosing, which no rule on calls can see into."
        }
        Risk::Destructive => {
            "A destructive tool ends or removes something, and that cannot be undone."
        }
    }
}

fn recommendation(listing: &Listing, tool: &Tool) -> Result<String> {
    anyhow::ensure!(
        crate::catalog::can_name(&tool.rating.name),
        "A policy cannot name this tool exactly, so leave it to `default: deny`."
    );
    let mut editor = Editor::open("", String::new())?;
    for (key, value) in rules::recommended(listing, tool)?
        .as_object()
        .into_iter()
        .flatten()
    {
        editor.set(&[key], Value::clone(value))?;
    }
    Ok(editor.text().to_owned())
}

pub(super) fn recommend(console: &Console, form: &Form) -> Result<Done> {
    let (listing, _) = self::listing(console, form)?;
    let tool = find(&listing, form.get("tool"))?;
    console.with_draft(|draft| {
        let before = draft.revision();
        rules::recommend(draft, &listing, tool)?;
        Ok(Done::saying(match draft.revision() == before {
            true => "The draft has this rule already, or values of its own for it.",
            false => {
                "The rule is in the draft, whose own values were kept. Save it to put it in force."
            }
        }))
    })
}
