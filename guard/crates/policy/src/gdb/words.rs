//! The ways in which GDB cuts a line into pieces.

use std::iter::Peekable;
use std::str::Chars;

pub(crate) const BLANKS: [char; 2] = [' ', '\t'];

/// The command's name at the start of `line`, and the rest.
pub(super) fn command_word(line: &str) -> (&str, &str) {
    let line = line.trim_start_matches(BLANKS);
    let length = if line.starts_with(['!', '|']) {
        1
    } else {
        line.find(|c: char| !c.is_ascii_alphanumeric() && !"-_.+<>$".contains(c))
            .unwrap_or(line.len())
    };
    let (word, rest) = line.split_at(length);
    (word, rest.trim_matches(BLANKS))
}

/// The text up to the first blank, and the rest.
pub(crate) fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(BLANKS).unwrap_or((text, ""));
    (word, rest.trim_start_matches(BLANKS))
}

pub(crate) fn abbreviates(word: &str, name: &str) -> bool {
    !word.is_empty() && name.starts_with(word)
}

/// Words with their quotes removed, as console commands read them.
///
/// `None` for an open quote, and for the backslashes that GDB's releases read differently.
pub(super) fn unquoted(text: &str) -> Option<Vec<String>> {
    split_quoted(text, |rest, quote| {
        rest.next_if(|next| quote != Some('\'') && matches!(next, '"' | '\\'))
    })
}

/// Cuts `text` at the blanks outside quotes. `escape` gets what follows a backslash and the open
/// quote, and gives the character that is meant. `None` for an open quote, or if `escape` gives none.
pub(crate) fn split_quoted(
    text: &str,
    escape: impl Fn(&mut Peekable<Chars<'_>>, Option<char>) -> Option<char>,
) -> Option<Vec<String>> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        match (character, quote) {
            ('\\', _) => {
                let escaped = escape(&mut characters, quote)?;
                word.get_or_insert_default().push(escaped);
            }
            (' ' | '\t', None) => words.extend(word.take()),
            ('"' | '\'', None) => {
                quote = Some(character);
                word.get_or_insert_default();
            }
            _ if quote == Some(character) => quote = None,
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    quote.is_none().then_some(words)
}

/// The value of the C string that starts `text`, and the rest. `None` for a rare escape.
pub(super) fn c_string(text: &str) -> Option<(String, &str)> {
    let mut characters = text.strip_prefix('"')?.chars();
    let mut value = String::new();
    loop {
        value.push(match characters.next()? {
            '"' => return Some((value, characters.as_str())),
            '\\' => match characters.next()? {
                'n' => '\n',
                't' => '\t',
                escaped @ ('"' | '\\') => escaped,
                _ => return None,
            },
            character => character,
        });
    }
}

/// A PID as `strtoul` reads it in base 0: decimal, `0x` hexadecimal or `0` octal.
pub(crate) fn pid(text: &str) -> Option<u32> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (digits, radix) = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => (digits, 16),
        None if text.starts_with('0') => (text, 8),
        None => (text, 10),
    };
    if digits.starts_with('+') {
        return None;
    }
    u32::try_from(i32::from_str_radix(digits, radix).ok()?)
        .ok()
        .filter(|&pid| pid != 0)
}
