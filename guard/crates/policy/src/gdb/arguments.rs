//! Takes apart the arguments of particular commands.

use super::commands::Definition;
use super::words::{self, BLANKS, abbreviates, first_word};
use super::{Unclassified, machine};

pub(super) fn split(definition: Definition, rest: &str) -> Option<Vec<String>> {
    if definition.name.starts_with('-') {
        machine::words(rest)
    } else {
        words::unquoted(rest)
    }
}

pub(super) fn attached_pid(definition: Definition, rest: &str) -> Result<u32, Unclassified> {
    let number = rest.strip_suffix('&').unwrap_or(rest).trim_matches(BLANKS);
    // pwndbg reads a leading zero as decimal, and GDB as octal.
    let ambiguous = definition.name == "attachp" && !number.starts_with(|c| matches!(c, '1'..='9'));
    words::pid(number)
        .filter(|_| !ambiguous)
        .ok_or(Unclassified::NoPid)
}

/// Quotes protect nothing here: pwndbg removes them before the shell sees the line.
pub(crate) fn needs_shell(arguments: &str) -> bool {
    let arguments = arguments.strip_suffix('&').unwrap_or(arguments);
    !arguments
        .chars()
        .all(|c| c.is_alphanumeric() || " \t_-+=.,:/@%<'\"".contains(c))
}

/// What follows the `--` that ends the options of `print`.
pub(super) fn without_options<'a>(name: &str, text: &'a str) -> &'a str {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == ' ';
    match text.split_once(" -- ") {
        Some((options, rest))
            if name == "print"
                && options.starts_with('-')
                && !options.contains("--")
                && options.chars().all(is_plain) =>
        {
            rest.trim_start_matches(BLANKS)
        }
        _ => text,
    }
}

pub(super) fn without_format(text: &str) -> &str {
    match text.strip_prefix('/') {
        Some(format) => format
            .trim_start_matches(|c: char| c.is_ascii_digit())
            .trim_start_matches(|c: char| c.is_ascii_lowercase()),
        None => text,
    }
}

/// What follows the file's name in `dump [FORMAT] memory|value FILE …`.
pub(super) fn without_dump_file(text: &str) -> &str {
    let is_kind = |word| abbreviates(word, "memory") || abbreviates(word, "value");
    let (first, rest) = first_word(text);
    match first_word(rest) {
        (_, after) if is_kind(first) => after,
        (second, after) if is_kind(second) => first_word(after).1,
        _ => text,
    }
}

pub(super) fn without_topic(text: &str) -> &str {
    text.trim_start_matches(|c: char| c.is_ascii_lowercase())
}

/// What follows the threads or frames that `apply` names. `None` if it names none.
pub(super) fn without_selection(text: &str) -> Option<&str> {
    let is_id = |word: &str| {
        word.trim_start_matches('-')
            .starts_with(|c: char| c.is_ascii_digit())
            && word
                .chars()
                .all(|c| c.is_ascii_digit() || "-.*".contains(c))
    };
    let mut rest = match first_word(text) {
        (word, rest) if abbreviates(word, "all") => return Some(rest),
        (word, rest) if abbreviates(word, "level") => rest,
        _ => text,
    };
    let mut selection = None;
    while let (word, after) = first_word(rest)
        && is_id(word)
    {
        (rest, selection) = (after, Some(after));
    }
    selection
}

/// Flags that take a value are left in place, so that the command reads as unknown.
pub(super) fn without_flags(mut text: &str) -> &str {
    while let ("-q" | "-c" | "-s" | "-ascending" | "--", rest) = first_word(text) {
        text = rest;
    }
    text
}
