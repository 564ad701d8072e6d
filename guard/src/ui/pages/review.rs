//! Saving: the difference, an edit that was made meanwhile, and putting the policy in force.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use maud::{Markup, html};
use similar::{ChangeTag, TextDiff};

use super::Console;
use crate::console::{Overview, counted};
use crate::ui::draft::{Draft, advice};
use crate::ui::form::{Done, Form};
use crate::ui::widgets::{Tone, code, empty, hidden, lines, message, note};
use guard_gate::control::ask_each;
use guard_policy::Source;
use guard_store::grants::Grant;
use guard_types::text::printable;

/// After this a difference is still right, but may be longer than it need be.
const DIFF_TIME: Duration = Duration::from_millis(300);
const CONTEXT_LINES: usize = 3;

pub(super) async fn page(console: &Arc<Console>) -> Result<Markup> {
    let overview = console.overview().await?;
    let page = move |console: &Console, _: &Form| {
        let grants = console.grants()?.unwrap_or_default();
        console.with_draft(|draft| review(draft, &overview, &grants))
    };
    console.off_thread(Form::default(), page).await
}

fn review(draft: &mut Draft, overview: &Overview, grants: &[Grant]) -> Result<Markup> {
    draft.follow()?;
    let (stored, meanwhile) = (
        draft.stored_text().unwrap_or_default(),
        draft.changed_meanwhile()?,
    );
    let name = draft.file.to_string_lossy();
    let on_disk = guard_policy::parse(&name, stored.as_bytes()).ok();
    let is_this_file = |file: &Path| {
        file.canonicalize()
            .is_ok_and(|it| draft.file.canonicalize().ok() == Some(it))
    };
    let proxies = overview
        .guards
        .iter()
        .filter_map(|guard| Some((&guard.name, guard.proxy.as_ref()?)));
    let mut behind = proxies.filter(|(_, proxy)| {
        proxy.policy_file.as_deref().is_some_and(is_this_file)
            && on_disk
                .as_ref()
                .is_none_or(|policy| policy.digest() != proxy.policy_digest)
    });
    let behind = behind.next();
    // A guard does not say which text it enforces for a grant, and one may not have answered.
    let is_a_grants =
        |grant: &Grant| matches!(&grant.policy, Some(Source::File(file)) if is_this_file(file));
    let may_be_unaccepted =
        behind.is_some() || !overview.faults.is_empty() || grants.iter().any(is_a_grants);
    Ok(html! {
        a.back href="#/builder" { "Builder" }
        header.title.line {
            h1 { "Review and save" }
            span.faint data-file=(name) { (code(&name)) }
            form.end #save data-do="save" data-output={ "saved-" (draft.revision()) } {
                (hidden(&[("revision", &draft.revision())]))
                button.primary disabled[!draft.loads() || meanwhile.is_some()] { "Save and put in force" }
            }
        }
        output id={ "saved-" (draft.revision()) } {}
        div.stack #findings {
            @if !draft.diagnostics().is_empty() {
                (note(if draft.loads() { Tone::Warn } else { Tone::Bad }, html! {
                    b { @if draft.loads() { "The draft has warnings" } @else { "The draft has errors, so it cannot be saved" } }
                    ul {
                        @for found in draft.diagnostics().iter().take(super::MAX_DIAGNOSTICS) {
                            li { @if let Some(line) = found.line { "Line " (line) ": " } (message(&advice(found))) }
                        }
                    }
                }))
            }
            @if let Some((guard, _)) = behind.filter(|_| meanwhile.is_none()) {
                (note(Tone::Warn, html! {
                    "The file on disk is not the policy that " b { (printable(guard)) } " enforces: it was edited, and "
                    "that edit was not accepted. Saving vouches for the whole text, so read all of it below."
                }))
            }
            @if let Some(theirs) = &meanwhile {
                (note(Tone::Bad, html! {
                    p { b { "The file has been changed since you opened it." } " Nothing is saved until you take that change in." }
                    div.actions {
                        form data-do="merge" { button.primary { "Merge it into the draft" } }
                        form data-do="discard" data-confirm="Discard your changes, and read the file again?" {
                            button { "Discard the draft" }
                        }
                    }
                }))
                h2 { "Changed in the file" }
                (difference(stored, theirs))
            }
        }
        h2 { "Your changes" }
        (difference(stored, draft.text()))
        @if may_be_unaccepted {
            h2 { "The whole text" }
            (note(Tone::Warn, html! {
                "The file may hold an edit that no guard has accepted, such as one by the backend. Saving vouches for all of this."
            }))
            pre.card { (lines(draft.text())) }
        }
    })
}

fn difference(old: &str, new: &str) -> Markup {
    let diff = TextDiff::configure()
        .timeout(DIFF_TIME)
        .diff_lines(old, new);
    let groups = diff.grouped_ops(CONTEXT_LINES);
    html! {
        @if groups.is_empty() { (empty("The draft is the same as the file.")) } @else {
            div.card.flush.diff {
                table {
                    @for group in &groups {
                        tbody {
                            @for change in group.iter().flat_map(|op| diff.iter_changes(op)) {
                                @let (class, sign) = match change.tag() {
                                    ChangeTag::Insert => ("good", "+"),
                                    ChangeTag::Delete => ("bad", "−"),
                                    ChangeTag::Equal => ("same", ""),
                                };
                                tr class=(class) {
                                    @for index in [change.old_index(), change.new_index()] {
                                        td.number { @if let Some(index) = index { (index + 1) } }
                                    }
                                    td { (sign) }
                                    td.text { (lines(change.value().trim_end_matches('\n'))) }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}

pub(super) fn merge(console: &Console, _: &Form) -> Result<Done> {
    Ok(Done::saying(match console.with_draft(Draft::merge)? {
        0 => "The draft now holds both changes.".to_owned(),
        count => format!(
            "Settle {} in the builder's text.",
            counted(count as u64, "marked conflict")
        ),
    }))
}

pub(super) async fn save(console: &Arc<Console>, form: Form) -> Result<Done> {
    let save = |console: &Console, form: &Form| {
        console.with_draft(|draft| {
            ensure!(
                draft.revision() == form.get("revision"),
                "the draft has been changed on another page; look at it again"
            );
            Ok((draft.save()?, draft.file.clone(), draft.loaded()?))
        })
    };
    let (was_written, file, policy) = console.off_thread(form, save).await?;
    let answers = ask_each(&console.state, async |guard| {
        guard.accept(&file, policy.digest()).await
    })
    .await;
    let mut outcomes = Vec::new();
    for (guard, answer) in
        answers.map_err(|why| anyhow::anyhow!("the file is saved, but: {why}"))?
    {
        match answer {
            Err(why) => outcomes.push((
                Tone::Bad,
                format!("It may not be in force at {guard}: {why}. Try `guard reload`."),
            )),
            Ok(sources) => outcomes.extend(sources.into_iter().map(|source| match source.error {
                Some(why) => (
                    Tone::Bad,
                    format!("The old policy stays in force at {guard}: {why}"),
                ),
                None => (Tone::Good, format!("It is in force at {guard}.")),
            })),
        }
    }
    Ok(Done::showing(html! {
        div.stack {
            (note(Tone::Good, html! { b { @if was_written { "Saved." } @else { "The file needed no change." } } }))
            @for (tone, text) in &outcomes { (note(*tone, lines(text))) }
            @if outcomes.is_empty() {
                (note(Tone::Info, html! {
                    "No running guard uses this file. Start one with "
                    (code(&format!("guard run -c {} -- SERVER", file.display()))) "."
                }))
            }
        }
    }))
}
