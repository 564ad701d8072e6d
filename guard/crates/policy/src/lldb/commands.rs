//! The table of LLDB's commands, and the way in which LLDB finds one from its abbreviation.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::options::Flag;
use crate::gdb::words::{abbreviates, first_word};
use crate::gdb::{Class, Unclassified};

/// What a command makes of the text after its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arguments {
    /// Options, and words that are only looked up.
    Names,
    /// Options, and words that are each evaluated.
    Expressions,
    /// Options, one word that is evaluated, and data.
    Address,
    /// Options, and a program's arguments, which a shell may read.
    Program,
    /// One expression, with any options and `--` before it.
    Raw,
    /// Text that LLDB pastes into another command.
    Shorthand,
    /// Text that cannot add to the command's class.
    Text,
}

#[derive(Debug)]
pub(super) struct Definition {
    pub name: &'static str,
    pub class: Class,
    pub arguments: Arguments,
    pub flags: Vec<Flag>,
}

/// What one word of a command's name leads to.
enum Node {
    Command(Definition),
    Group(Level),
    Alias(&'static str),
}

type Level = BTreeMap<&'static str, Node>;

pub(super) const TABLE: &str = include_str!("commands.txt");

static TOP: LazyLock<Level> = LazyLock::new(|| {
    let mut top = Level::new();
    for row in TABLE.lines().filter(|row| !row.starts_with('#')) {
        if let Some((alias, text)) = row.split_once(" = ") {
            top.insert(alias, Node::Alias(text));
        } else if let Some(definition) = definition(row) {
            insert(&mut top, definition.name, definition);
        }
    }
    top
});

pub(super) fn definition(row: &'static str) -> Option<Definition> {
    let (name, rest) = row.split_once(" | ")?;
    let mut words = rest.split(' ');
    let class = Class::named(words.next()?)?;
    let arguments = match words.next()? {
        "names" => Arguments::Names,
        "expressions" => Arguments::Expressions,
        "address" => Arguments::Address,
        "program" => Arguments::Program,
        "raw" => Arguments::Raw,
        "shorthand" => Arguments::Shorthand,
        "text" => Arguments::Text,
        _ => return None,
    };
    let members = |word| match TABLE.lines().map(first_word).find(|row| row.0 == word) {
        Some((group, members)) if group.starts_with('@') => members.split(' '),
        _ => str::split(word, ' '),
    };
    let flags = words.flat_map(members).map(Flag::parse);
    Some(Definition {
        name,
        class,
        arguments,
        flags: flags.collect::<Option<_>>()?,
    })
}

fn insert(level: &mut Level, path: &'static str, definition: Definition) {
    match first_word(path) {
        (word, "") => drop(level.insert(word, Node::Command(definition))),
        (word, rest) => {
            if let Node::Group(inner) = level.entry(word).or_insert(Node::Group(Level::new())) {
                insert(inner, rest, definition);
            }
        }
    }
}

/// What the words at the start of a line stand for.
pub(super) enum Meaning {
    Command(&'static Definition),
    Alias(&'static str),
    Unknown,
}

pub(super) struct Resolved<'a> {
    pub meaning: Meaning,
    /// The name ended in a format, as in `x/4gx`.
    pub has_format: bool,
    pub rest: &'a str,
}

pub(super) fn resolve(mut line: &str) -> Result<Resolved<'_>, Unclassified> {
    let mut level = &*TOP;
    loop {
        let (word, rest) = first_word(line);
        // LLDB has two parsers for such a word, and tries the second if the first finds nothing.
        if word.contains(['"', '\'', '`', '\\']) {
            return Err(Unclassified::QuotedName);
        }
        let (name, format) = word.split_once('/').unwrap_or((word, ""));
        let has_format = name != word;
        let meaning = match find(level, name) {
            _ if !format.chars().all(|c| c.is_ascii_alphanumeric()) => Meaning::Unknown,
            Some(Node::Group(inner)) if !has_format => {
                (level, line) = (inner, rest);
                continue;
            }
            Some(Node::Command(definition)) => Meaning::Command(definition),
            Some(Node::Alias(text)) => Meaning::Alias(text),
            Some(Node::Group(_)) | None => Meaning::Unknown,
        };
        return Ok(Resolved {
            meaning,
            has_format,
            rest,
        });
    }
}

/// The exact name wins, then the only name that starts so, then the only alias that does.
fn find<'a>(level: &'a Level, word: &str) -> Option<&'a Node> {
    let longer = level.iter().filter(|(name, _)| abbreviates(word, name));
    let longer = longer.map(|(_, node)| node);
    let aliases = (longer.clone()).filter(|node| matches!(node, Node::Alias(_)));
    (level.get(word))
        .or_else(|| super::options::only(longer))
        .or_else(|| super::options::only(aliases))
}
