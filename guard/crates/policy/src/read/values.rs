//! Reads maps, lists and scalars, in every spelling that can mean only one thing.

use std::time::Duration;

use super::Reader;
use super::keys::{self, Object, Words};
use crate::condition::Number;
use crate::diagnostic::{Finding, Span, nearest, suggest};
use crate::document::{Content, Member, Node};
use crate::limit::NAMED_WINDOWS;
use guard_types::scope::Rights;
use guard_types::text::is_active;

/// Keeps every sum of a time and a duration far from overflow.
const MAX_DURATION: Duration = Duration::from_secs(3660 * 86_400);

/// A map whose keys have been checked.
pub struct Fields<'a> {
    pub members: &'a [Member],
    pub span: Span,
}

impl<'a> Fields<'a> {
    pub fn member(&self, key: &str) -> Option<&'a Member> {
        self.members.iter().find(|member| member.key == key)
    }

    pub fn get(&self, key: &str) -> Option<&'a Node> {
        self.member(key).map(|member| &member.value)
    }
}

impl Reader {
    pub(super) fn fields<'a>(&self, node: &'a Node, object: &Object) -> Option<Fields<'a>> {
        let members = self.members(node)?;
        let known = || object.all_keys().map(|(name, ..)| *name);
        let mut meant = Vec::new();
        for Member { key, key_span, .. } in members {
            if known().any(|name| name == key) {
                meant.push(key.as_str());
                continue;
            }
            meant.extend(nearest(key, known()));
            let is_entry_key = keys::ENTRY.all_keys().any(|(name, ..)| name == key);
            let suggestion = match object.name == keys::POLICY.name && is_entry_key {
                true => "this belongs to one tool: put it under `tools`, below the tool's name"
                    .to_owned(),
                false => suggest(key, known()),
            };
            self.report(Finding::error(
                key_span,
                format!("unknown key `{key}`"),
                suggestion,
            ));
        }
        let span = members
            .first()
            .map_or(&node.span, |first| &first.key_span)
            .clone();
        for missing in object.required.iter().filter(|name| !meant.contains(name)) {
            let help = object.all_keys().find(|(name, ..)| name == missing);
            let suggestion = format!("add it: {}", help.map_or("", |(.., help)| help));
            self.report(Finding::error(
                &span,
                format!("`{missing}` is missing"),
                suggestion,
            ));
        }
        Some(Fields { members, span })
    }

    pub(super) fn members<'a>(&self, node: &'a Node) -> Option<&'a [Member]> {
        match &node.content {
            Content::Map(members) => Some(members),
            _ => self.mismatch(node, "a map", "write `key: value` pairs, or `{}` for none"),
        }
    }

    pub(super) fn members_or_none<'a>(&self, node: &'a Node) -> &'a [Member] {
        match node.content {
            Content::Null => &[],
            _ => self.members(node).unwrap_or_default(),
        }
    }

    /// Reads every item of a list, even after one has failed.
    pub(super) fn each<'a, T>(
        &self,
        node: &'a Node,
        read: impl FnMut(&'a Node) -> Option<T>,
    ) -> Option<Vec<T>> {
        let Content::List(items) = &node.content else {
            return self.mismatch(node, "a list", "write `[one, two]`, or `[]` for none");
        };
        items
            .iter()
            .map(read)
            .collect::<Vec<_>>()
            .into_iter()
            .collect()
    }

    /// Like [`Self::each`], for a list of known words, where a single one needs no brackets.
    pub(super) fn each_or_one<T>(
        &self,
        node: &Node,
        mut read: impl FnMut(&Node) -> Option<T>,
    ) -> Option<Vec<T>> {
        match &node.content {
            Content::Scalar { .. } => Some(vec![read(node)?]),
            Content::List(items) if items.is_empty() => {
                self.fail(&node.span, "the list is empty", "name at least one")
            }
            _ => self.each(node, read),
        }
    }

    /// Gives each word of a list to `add`, which says whether it knows the word.
    pub(super) fn each_word(
        &self,
        node: &Node,
        choices: &[&str],
        mut add: impl FnMut(&str) -> bool,
    ) -> Option<()> {
        let words = self.each_or_one(node, |item| {
            let word = self.text(item)?.trim();
            match add(word) {
                true => Some(()),
                false => self.unknown_word(item, word, choices),
            }
        });
        words.map(drop)
    }

    pub(super) fn text<'a>(&self, node: &'a Node) -> Option<&'a str> {
        (node.text()).or_else(|| {
            self.mismatch(
                node,
                "a single value",
                "write it after the colon, quoted if it is text",
            )
        })
    }

    /// A name that is compared exactly, so that what cannot be seen in it would keep it from matching.
    pub(super) fn name<'a>(&self, name: &'a str, span: &Span) -> Option<&'a str> {
        let error = match check_name(name) {
            Ok(()) => return Some(name),
            Err(error) => error,
        };
        let (message, suggestion) = match error {
            NameError::Blank => ("the name is blank".to_owned(), "write a name, or remove it"),
            NameError::Stray => (
                format!("{name:?} has stray spaces, curly quotes or invisible characters"),
                "type the name again",
            ),
            NameError::Several => (
                format!("`{name}` looks like several names"),
                "give each its own list item, indented alike",
            ),
        };
        self.fail(span, message, suggestion)
    }

    pub(super) fn word<T: Copy>(&self, node: &Node, words: Words<T>) -> Option<T> {
        let position = self.choice(node, &keys::spellings(words))?;
        words.get(position).map(|(_, meaning)| *meaning)
    }

    /// Which of `choices` the node spells, in any case.
    pub(super) fn choice(&self, node: &Node, choices: &[&str]) -> Option<usize> {
        let word = self.text(node)?.trim();
        (choices
            .iter()
            .position(|choice| choice.eq_ignore_ascii_case(word)))
        .or_else(|| self.unknown_word(node, word, choices))
    }

    pub(super) fn number(&self, node: &Node) -> Option<Number> {
        let text = self.text(node)?;
        Number::parse(&text.replace('_', "")).or_else(|| {
            let suggestion = "write decimal digits or 0x hex, within 64 bits, with no leading zero, comma or unit";
            self.fail(&node.span, format!("`{text}` is not a number"), suggestion)
        })
    }

    /// A whole number from `least` up.
    pub(super) fn count<T: TryFrom<i128>>(&self, node: &Node, least: u8) -> Option<T> {
        let number = self.number(node)?;
        // "1.000" is a thousand in much of the world.
        let grouped =
            (node.text()?.split_once('.')).is_some_and(|(_, decimals)| decimals.trim().len() == 3);
        let large_enough = number.compare(Number::Integer(least.into())).is_ge();
        number
            .whole()
            .filter(|_| large_enough && !grouped)
            .or_else(|| {
                let suggestion =
                    format!("write a whole number of {least} or more, with no separators");
                self.fail(
                    &node.span,
                    format!("`{}` is out of range here", node.text()?),
                    suggestion,
                )
            })
    }

    pub(super) fn duration(&self, node: &Node) -> Option<Duration> {
        let text = self.text(node)?;
        parse_duration(text).or_else(|| {
            let suggestion = match nearest(text, NAMED_WINDOWS.map(|(name, _)| name)) {
                Some(name) => format!("did you mean `{name}`?"),
                None => {
                    "write minute, hour, day, or a time such as 90s or 5m, from 1ms to 10 years"
                        .to_owned()
                }
            };
            self.fail(
                &node.span,
                format!("`{text}` is not a duration"),
                suggestion,
            )
        })
    }

    pub(super) fn rights(&self, node: &Node) -> Option<Rights> {
        let mut rights = Rights::NONE;
        self.each_word(node, &keys::rights(), |word| {
            (Rights::named(&word.to_lowercase()))
                .map(|right| rights = rights | right)
                .is_some()
        })?;
        Some(rights)
    }

    /// `on_deny`, or its other spelling.
    pub(super) fn message(&self, fields: &Fields<'_>) -> Option<String> {
        self.refuse_beside(fields, "on_deny", &["reason"]);
        let node = fields.get("on_deny").or(fields.get("reason"))?;
        Some(self.text(node)?.trim().to_owned()).filter(|message| !message.is_empty())
    }

    /// Reports each of `others` that stands beside `key`.
    pub(super) fn refuse_beside(&self, fields: &Fields<'_>, key: &str, others: &[&str]) {
        if fields.get(key).is_some() {
            self.refuse(fields, others, &format!("beside `{key}`"));
        }
    }

    /// Reports each of `keys` that is there, since it would have no effect.
    pub(super) fn refuse(&self, fields: &Fields<'_>, keys: &[&str], place: &str) {
        for Member { key, key_span, .. } in keys.iter().filter_map(|key| fields.member(key)) {
            let message = format!("`{key}` has no meaning {place}");
            self.report(Finding::error(
                key_span,
                message,
                "remove it, or give it a rule of its own",
            ));
        }
    }

    fn unknown_word<T>(&self, node: &Node, word: &str, choices: &[&str]) -> Option<T> {
        let suggestion = suggest(word, choices.iter().copied());
        self.fail(
            &node.span,
            format!("`{word}` is not known here"),
            suggestion,
        )
    }

    fn mismatch<T>(&self, node: &Node, wanted: &str, suggestion: &str) -> Option<T> {
        let found = match node.content {
            Content::Null => "nothing",
            Content::Scalar { .. } => "a single value",
            Content::List(_) => "a list",
            Content::Map(_) => "a map",
        };
        self.fail(
            &node.span,
            format!("expected {wanted}, found {found}"),
            suggestion,
        )
    }

    /// The error of `parse` is the suggestion.
    pub(super) fn setting<T>(
        &self,
        node: &Node,
        parse: fn(&str) -> Result<T, &'static str>,
    ) -> Option<T> {
        let text = self.text(node)?.trim();
        match parse(text) {
            Ok(value) => Some(value),
            Err(remedy) => self.fail(&node.span, format!("{text:?} cannot be used here"), remedy),
        }
    }
}

/// Why a policy cannot hold a name.
#[derive(Clone, Copy, Debug)]
pub enum NameError {
    Blank,
    Stray,
    Several,
}

/// Whether a policy can hold `name`, as that of a tool, an argument or the like.
pub fn check_name(name: &str) -> Result<(), NameError> {
    let stray = |c: char| is_active(c) || (c.is_whitespace() && c != ' ') || "“”„‘’".contains(c);
    if name.trim().is_empty() {
        Err(NameError::Blank)
    } else if name.trim() != name || name.contains(stray) {
        Err(NameError::Stray)
    // YAML joins an item that is indented too far to the one above it.
    } else if name.contains(" - ") || name.contains(", ") {
        Err(NameError::Several)
    } else {
        Ok(())
    }
}

pub fn parse_duration(text: &str) -> Option<Duration> {
    let lower = text.trim().to_lowercase();
    let duration = if let Some(number) = Number::parse(text) {
        Duration::try_from_secs_f64(number.to_string().parse().ok()?).ok()?
    } else if text.trim().ends_with('M') {
        // Minutes to some, months to others.
        return None;
    } else if lower.starts_with(|c: char| c.is_ascii_digit()) {
        guard_types::duration::parse(&lower).ok()?
    } else {
        guard_types::duration::parse(&format!("1{lower}")).ok()?
    };
    (Duration::from_millis(1)..=MAX_DURATION)
        .contains(&duration)
        .then_some(duration)
}
