//! Edits to the text of an entry in JSON or TOML, which leave all else as it was written.
//!
//! Each gives `None` for a layout that it does not fit. The caller parses the result again.

use std::ops::Range;

use super::clients::Variable;
use super::entry::{Edit, Launch, Layout, Member, ServerEntry, common_end};

/// Replaces a range of the text.
type Splice = (Range<usize>, String);

pub(super) fn edited(text: &str, entry: &ServerEntry, edit: Edit) -> Option<String> {
    match edit {
        Edit::Launch { wanted, url_key } => set_launch(text, entry, wanted, url_key),
        Edit::Add(variable) => add_variable(text, entry, variable),
        Edit::Remove(variable) => remove_variable(text, entry, variable),
    }
}

fn set_launch(text: &str, entry: &ServerEntry, wanted: &Launch, url_key: &str) -> Option<String> {
    let (key, kind, words) = entry.dialect.spell(wanted, url_key);
    let ((first, arguments), lead) = (words.split_first()?, entry.lead()?);
    let mut splices = Vec::new();
    if lead.key != key {
        splices.push((lead.key_at.clone(), written_key(entry.layout, key)));
        let types = entry.among(entry.dialect.types);
        splices.extend(types.map(|member| (member.value_at.clone(), quoted(kind))));
    }
    let Some(args) = entry.dialect.args else {
        splices.push(match (wanted, entry.list(&lead.key)) {
            (Launch::Url(_), _) => (lead.value_at.clone(), quoted(first)),
            (_, Ok(old)) => list_change(text, lead, old, words)?,
            (_, Err(_)) => (lead.value_at.clone(), format!("[{}]", listed(words))),
        });
        return apply(text, splices);
    };
    splices.push((lead.value_at.clone(), quoted(first)));
    match (entry.member(args), wanted) {
        (Some(list), Launch::Url(_)) => {
            splices.push((removal(text, entry.layout, list)?, String::new()))
        }
        (Some(list), _) => {
            splices.push(list_change(text, list, entry.list(args).ok()?, arguments)?)
        }
        (None, _) if arguments.is_empty() => {}
        (None, _) => {
            let list = format!("[{}]", listed(arguments));
            splices.push(member_after(text, entry.layout, lead, args, &list)?)
        }
    }
    apply(text, splices)
}

/// Puts `variable` first in `env` or `env_vars`, which is made if need be.
fn add_variable(text: &str, entry: &ServerEntry, variable: &Variable) -> Option<String> {
    let name = &variable.name;
    let (key, [open, close], item) = match &variable.value {
        Some(value) => (
            entry.environment_key(),
            ['{', '}'],
            assignment(entry.layout, name, &quoted(value)),
        ),
        None => ("env_vars", ['[', ']'], quoted(name)),
    };
    let Some(holder) = entry.member(key) else {
        let (lead, value) = (entry.lead()?, format!("{open}{item}{close}"));
        return apply(
            text,
            vec![member_after(text, entry.layout, lead, key, &value)?],
        );
    };
    text.get(holder.value_at.clone())?.strip_prefix(open)?;
    let is_empty = !entry
        .variables()
        .any(|other| other.value.is_some() == variable.value.is_some());
    let inside = holder.value_at.start + 1;
    apply(
        text,
        vec![(inside..inside, if is_empty { item } else { item + ", " })],
    )
}

/// Takes `env` or `env_vars` away too, if nothing else is in it.
fn remove_variable(text: &str, entry: &ServerEntry, variable: &Variable) -> Option<String> {
    let (key, items): (_, Vec<_>) = match variable.value {
        Some(_) => {
            let members = entry.environment().iter();
            (
                entry.environment_key(),
                members
                    .map(|member| (&member.key, member.key_at.start..member.value_at.end))
                    .collect(),
            )
        }
        None => {
            let names = entry.list("env_vars").ok()?.iter();
            (
                "env_vars",
                names.map(|(name, at)| (name, at.clone())).collect(),
            )
        }
    };
    let (holder, (_, at)) = (
        entry.member(key)?,
        items.iter().find(|(name, _)| **name == variable.name)?,
    );
    let range = if items.len() == 1 {
        removal(text, entry.layout, holder)?
    } else if text.get(holder.value_at.clone())?.starts_with('{') || variable.value.is_none() {
        item_removal(text, at)?
    } else {
        line_start(text, at.start)?..at.end
    };
    apply(text, vec![(range, String::new())])
}

fn apply(text: &str, mut splices: Vec<Splice>) -> Option<String> {
    splices.sort_by_key(|(range, _)| std::cmp::Reverse(range.start));
    let mut text = text.to_owned();
    for (range, replacement) in splices {
        text.get(range.clone())?;
        text.replace_range(range, &replacement);
    }
    Some(text)
}

/// Rewrites the start of the list. The arguments at its end that stay keep their comments.
fn list_change(
    text: &str,
    list: &Member,
    old: &[(String, Range<usize>)],
    new: &[String],
) -> Option<Splice> {
    let kept = common_end(old, new);
    let added = listed(new.get(..new.len() - kept)?);
    let (Some((_, first)), Some((_, last))) = (old.first(), old.last()) else {
        let inside = list.value_at.start + 1;
        return Some((inside..inside, added));
    };
    Some(match old.get(old.len() - kept) {
        Some((_, first_kept)) if added.is_empty() => (first.start..first_kept.start, added),
        Some((_, first_kept)) => (first.start..first_kept.start, added + ", "),
        None => (first.start..with_comma(text, last.end)?, added),
    })
}

fn member_after(
    text: &str,
    layout: Layout,
    lead: &Member,
    key: &str,
    value: &str,
) -> Option<Splice> {
    let member = assignment(layout, key, value);
    let end = lead.value_at.end;
    if layout != Layout::Table {
        return Some((end..end, format!(", {member}")));
    }
    // What precedes the key on its line is indentation, or the start of a dotted key.
    let indent = text.get(line_start(text, lead.key_at.start)?..lead.key_at.start)?;
    let end = text
        .get(end..)?
        .find(['\r', '\n'])
        .map_or(text.len(), |length| end + length);
    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    Some((end..end, format!("{newline}{indent}{member}")))
}

/// A member with what separates it from its neighbour.
fn removal(text: &str, layout: Layout, member: &Member) -> Option<Range<usize>> {
    let (start, end) = (member.key_at.start, member.value_at.end);
    if layout == Layout::Table {
        return Some(line_start(text, start)?..end);
    }
    item_removal(text, &(start..end))
}

fn item_removal(text: &str, &Range { start, end }: &Range<usize>) -> Option<Range<usize>> {
    match with_comma(text, end)? {
        after_comma if after_comma > end => Some(start..after_comma),
        _ => Some(text.get(..start)?.trim_end().strip_suffix(',')?.len()..end),
    }
}

/// `end`, or the position after the comma that follows it.
fn with_comma(text: &str, end: usize) -> Option<usize> {
    let rest = text.get(end..)?.trim_start().strip_prefix(',');
    Some(rest.map_or(end, |rest| text.len() - rest.len()))
}

fn line_start(text: &str, position: usize) -> Option<usize> {
    Some(
        text.get(..position)?
            .rfind('\n')
            .map_or(0, |newline| newline + 1),
    )
}

fn assignment(layout: Layout, key: &str, value: &str) -> String {
    let sign = if layout == Layout::Json { ": " } else { " = " };
    format!("{}{sign}{value}", written_key(layout, key))
}

fn written_key(layout: Layout, key: &str) -> String {
    if layout == Layout::Json {
        quoted(key)
    } else {
        key.to_owned()
    }
}

fn listed(words: &[String]) -> String {
    words
        .iter()
        .map(|word| quoted(word))
        .collect::<Vec<_>>()
        .join(", ")
}

/// JSON's escapes are TOML's too.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
