//! Reads a command's options as `getopt_long_only` does for LLDB.

use crate::gdb::Class;
use crate::gdb::words::abbreviates;

/// What follows an option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Value {
    Nothing,
    Name,
    /// A name that counts only if it is in the same word as the option.
    OptionalName,
    Expression,
    Command,
    Pid,
}

/// One option of a command.
#[derive(Clone, Copy, Debug)]
pub(super) struct Flag {
    short: Option<char>,
    pub long: &'static str,
    pub value: Value,
    /// What giving it adds to the command's own class.
    pub class: Option<Class>,
}

impl Flag {
    /// From its spelling in `commands.txt`.
    pub fn parse(text: &'static str) -> Option<Self> {
        let (text, class) = match text.split_once('!') {
            Some((text, class)) => (text, Some(Class::named(class)?)),
            None => (text, None),
        };
        let (short, marked) = text.split_once('/')?;
        let long = marked.trim_end_matches([':', '?', '=', '>', '#']);
        let value = match marked.strip_prefix(long)? {
            "" => Value::Nothing,
            ":" => Value::Name,
            "?" => Value::OptionalName,
            "=" => Value::Expression,
            ">" => Value::Command,
            "#" => Value::Pid,
            _ => return None,
        };
        Some(Self {
            short: short.chars().next(),
            long,
            value,
            class,
        })
    }
}

#[derive(Default)]
pub(super) struct Parsed<'a> {
    /// Each with its value, which is empty if it has none.
    pub options: Vec<(Flag, &'a str)>,
    pub operands: Vec<&'a str>,
}

/// `None` if an option is not among `flags`, is ambiguous or lacks its value.
pub(super) fn parse<'a>(flags: &[Flag], words: &'a [String]) -> Option<Parsed<'a>> {
    let mut parsed = Parsed::default();
    let mut words = words.iter().map(String::as_str);
    while let Some(word) = words.next() {
        match word.strip_prefix('-') {
            Some("-") => parsed.operands.extend(words.by_ref()),
            None | Some("") => parsed.operands.push(word),
            Some(text) => {
                for (flag, attached) in options_in(flags, text)? {
                    let value = match (flag.value, attached) {
                        (_, Some(value)) => value,
                        (Value::Nothing | Value::OptionalName, None) => "",
                        (_, None) => words.next()?,
                    };
                    parsed.options.push((flag, value));
                }
            }
        }
    }
    Some(parsed)
}

/// The options in one word, less its first dash, each with the value that the word gives it.
///
/// A long option may have one dash, so `-co` is `--count` before it is `-c o`.
fn options_in<'a>(flags: &[Flag], text: &'a str) -> Option<Vec<(Flag, Option<&'a str>)>> {
    let short = |letter| flags.iter().find(|flag| flag.short == Some(letter));
    let long = text.strip_prefix('-').unwrap_or(text);
    let (name, value) =
        (long.split_once('=')).map_or((long, None), |(it, value)| (it, Some(value)));
    let longer = flags.iter().filter(|flag| abbreviates(name, flag.long));
    let is_one_short = text.len() == 1 && text.chars().all(|letter| short(letter).is_some());
    if text.starts_with('-') || (!is_one_short && longer.clone().next().is_some()) {
        let exact = flags.iter().find(|flag| flag.long == name);
        return Some(vec![(*exact.or_else(|| only(longer))?, value)]);
    }
    let mut found = Vec::new();
    let mut letters = text.chars();
    while let Some(letter) = letters.next() {
        let flag = *short(letter)?;
        if flag.value != Value::Nothing {
            found.push((flag, Some(letters.as_str()).filter(|rest| !rest.is_empty())));
            break;
        }
        found.push((flag, None));
    }
    Some(found)
}

pub(super) fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}
