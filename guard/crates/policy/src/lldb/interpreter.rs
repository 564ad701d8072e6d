//! Follows LLDB through one command: its backticks, its aliases, its options and what those hold.

use super::commands::{self, Arguments, Definition, Meaning};
use super::expression::{corrected_effects, effects, unread};
use super::options::{self, Value};
use super::shorthand;
use super::words::unquoted;
use crate::gdb::arguments::needs_shell;
use crate::gdb::words::{self, BLANKS};
use crate::gdb::{Class, Command, MAX_COMMANDS, MAX_DEPTH, Unclassified};

const UNKNOWN: &str = "(unknown)";

/// The commands that leave an expression as it is typed: the first two if the setting
/// `target.auto-apply-fixits` is off, and the rest because they use no compiler.
const AS_TYPED: [&str; 5] = [
    "dwim-print",
    "expression",
    "frame variable",
    "target variable",
    "watchpoint set variable",
];

type Effects = fn(&str) -> Vec<Class>;
type Reading = Result<(), Unclassified>;

/// What one command does, and after it the commands that its options hold.
#[derive(Default)]
struct Reader {
    name: Option<&'static str>,
    classes: Vec<Class>,
    pids: Vec<u32>,
    held: Vec<String>,
    /// What it holds is Python or Lua.
    holds_script: bool,
}

pub(super) fn read(text: &str) -> Result<Vec<Command>, Unclassified> {
    let mut found = Vec::new();
    read_into(&mut found, text, 0)?;
    Ok(found)
}

fn read_into(found: &mut Vec<Command>, text: &str, depth: usize) -> Reading {
    let line = text.trim_matches(BLANKS);
    if depth > MAX_DEPTH {
        return Err(Unclassified::TooDeep);
    } else if line.is_empty() || line.starts_with('!') {
        return Err(Unclassified::Repeat);
    } else if line.starts_with('#') {
        return Ok(());
    }
    let mut reader = Reader::default();
    reader.line(line, false)?;
    found.extend(reader.commands());
    if found.len() > MAX_COMMANDS {
        return Err(Unclassified::TooMany);
    }
    for text in &reader.held {
        match read_into(found, text, depth + 1) {
            Err(Unclassified::QuotedName) if reader.holds_script => {
                found.push(Command::of(UNKNOWN, Class::Unknown));
            }
            other => other?,
        }
    }
    Ok(())
}

impl Reader {
    /// One for each class, and one for each attach. What does more than read is not `inspect`.
    fn commands(&mut self) -> impl Iterator<Item = Command> {
        let name = self.name.unwrap_or(UNKNOWN);
        self.classes.sort_unstable();
        self.classes.dedup();
        if self.classes.len() > 1 {
            self.classes.retain(|&class| class != Class::Inspect);
        }
        let attaches = self.pids.iter().map(move |&pid| Command::attach(name, pid));
        let others = self.classes.iter().filter(|&&class| class != Class::Attach);
        attaches.chain(others.map(move |&class| Command::of(name, class)))
    }

    /// No alias or shorthand in the table expands to itself, so this ends.
    fn line(&mut self, line: &str, had_format: bool) -> Reading {
        let resolved = commands::resolve(line)?;
        let (rest, has_format) = (resolved.rest, had_format || resolved.has_format);
        match resolved.meaning {
            Meaning::Unknown => self.classes.push(Class::Unknown),
            Meaning::Alias(text) => match shorthand::of_alias(text, rest) {
                // A format brings a `--` of its own only where the alias has none.
                Some(line) => self.line(line.trim_end(), has_format && !text.ends_with("--"))?,
                None => self.classes.extend(unread(rest)),
            },
            Meaning::Command(definition) => {
                self.name = Some(definition.name);
                if definition.class == Class::Attach && rest.contains('`') {
                    return Err(Unclassified::NoPid);
                }
                let rest = self.without_backticks(rest);
                self.command(definition, &rest, has_format)?;
                if definition.class == Class::Attach && self.pids.is_empty() {
                    return Err(Unclassified::NoPid);
                }
            }
        }
        Ok(())
    }

    /// Notes what the expressions in backticks do, and puts a number in the place of each.
    ///
    /// Raw commands and others differ on a backtick that is quoted, escaped or inside a word. So
    /// only whole words in a text with no quotes are understood.
    fn without_backticks(&mut self, text: &str) -> String {
        let Some((_, after_first)) = text.split_once('`') else {
            return text.to_owned();
        };
        let pieces: Vec<_> = text.split('`').collect();
        let padded = format!(" {text} ");
        let outside: Vec<_> = padded.split('`').step_by(2).collect();
        let is_apart = |piece: &&str| piece.starts_with(BLANKS) && piece.ends_with(BLANKS);
        if pieces.len() % 2 == 0
            || text.contains(['"', '\'', '\\'])
            || !outside.iter().all(is_apart)
        {
            self.classes.extend(unread(after_first));
            return text.to_owned();
        }
        for &inside in pieces.iter().skip(1).step_by(2) {
            self.evaluate(inside, corrected_effects);
        }
        outside.join("0").trim_matches(BLANKS).to_owned()
    }

    fn command(&mut self, definition: &Definition, rest: &str, has_format: bool) -> Reading {
        match definition.arguments {
            Arguments::Text => {}
            Arguments::Shorthand => match shorthand::of_command(definition.name, rest) {
                Some(line) => return self.line(line.trim_end(), false),
                None => self.classes.extend(unread(rest)),
            },
            Arguments::Raw => {
                let cut = split_raw(rest).filter(|_| !has_format && !definition.flags.is_empty());
                let (options, expression) = cut.unwrap_or(("", rest));
                self.words(definition, options)?;
                if !(expression.is_empty() && definition.name == "thread return") {
                    self.evaluate(expression, effects_in(definition));
                }
            }
            _ => self.words(definition, rest)?,
        }
        self.classes.push(definition.class);
        Ok(())
    }

    /// With no text, `expression` waits for lines of it, and a pair of backticks vanishes.
    fn evaluate(&mut self, expression: &str, effects: Effects) {
        match expression.trim_matches(BLANKS) {
            "" => self.classes.push(Class::Unknown),
            text => self.classes.extend(effects(text)),
        }
    }

    fn words(&mut self, definition: &Definition, text: &str) -> Reading {
        let words = unquoted(text);
        // LLDB ends an open quote at the end of the line.
        if words.is_none() && definition.flags.iter().any(|it| it.value == Value::Command) {
            return Err(Unclassified::OpenQuote);
        }
        let parsed = (words.as_deref()).and_then(|it| options::parse(&definition.flags, it));
        let Some(parsed) = parsed else {
            self.classes.extend(unread(text));
            return Ok(());
        };
        for (flag, value) in parsed.options {
            self.classes.extend(flag.class);
            match flag.value {
                Value::Name if flag.long == "script-type" => {
                    self.holds_script = !words::abbreviates(&value.to_lowercase(), "command");
                }
                Value::Nothing | Value::Name | Value::OptionalName => {}
                // A breakpoint's condition is compiled just once, so nothing corrects it.
                Value::Expression
                    if flag.long == "condition" && definition.name.starts_with("breakpoint") =>
                {
                    self.classes.extend(effects(value));
                }
                Value::Expression => self.classes.extend(corrected_effects(value)),
                Value::Command => self.held.push(value.to_owned()),
                Value::Pid => self
                    .pids
                    .push(words::pid(value).ok_or(Unclassified::NoPid)?),
            }
        }
        let (operands, effects) = (parsed.operands.into_iter(), effects_in(definition));
        match definition.arguments {
            Arguments::Expressions => self.classes.extend(operands.flat_map(effects)),
            Arguments::Address => self.classes.extend(operands.take(1).flat_map(effects)),
            Arguments::Program if needs_shell(text) => self.classes.push(Class::Shell),
            Arguments::Raw if operands.len() > 0 => self.classes.extend(unread(text)),
            _ => {}
        }
        Ok(())
    }
}

fn effects_in(definition: &Definition) -> Effects {
    match AS_TYPED.contains(&definition.name) {
        true => effects,
        false => corrected_effects,
    }
}

/// The options of a raw command, and its expression. It has options only if it starts with a dash
/// and has `--` as a word.
fn split_raw(text: &str) -> Option<(&str, &str)> {
    let mut rest = Some(text).filter(|text| text.starts_with('-'))?;
    while !rest.is_empty() {
        let (word, after) = words::first_word(rest);
        if word == "--" {
            return Some((text.strip_suffix(rest)?, after));
        }
        rest = after;
    }
    None
}
