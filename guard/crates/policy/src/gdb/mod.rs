//! Says what a piece of GDB input would do, without running it.
//!
//! It works by allow-list: a command gets a harmless class only if its name and
//! its arguments are both understood, and the rest is [`Class::Unknown`].

pub(crate) mod arguments;
mod class;
mod commands;
mod console;
pub(crate) mod expression;
mod location;
mod machine;
mod pwndbg;
#[cfg(test)]
mod tests;
pub(crate) mod words;
mod writes;

pub use class::Class;
pub use writes::Writes;

/// The longest text that is read, in bytes. Reading takes some tens of times as much memory.
pub(crate) const MAX_LENGTH: usize = 1 << 20;
pub(crate) const MAX_DEPTH: usize = 8;
pub(crate) const MAX_COMMANDS: usize = 4096;

/// One effect of one command. A command with several effects is reported once for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Command {
    /// The full name, however it was abbreviated.
    pub name: &'static str,
    pub class: Class,
    /// The process, for every command of [`Class::Attach`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(skip_serializing_if = "Writes::has_no_range")]
    pub writes: Writes,
    /// It changes what later commands see or show, as by selecting another frame.
    #[serde(skip)]
    selects: bool,
}

impl Command {
    /// A command of which only the class is known, so it may also change what others see.
    pub(crate) fn of(name: &'static str, class: Class) -> Self {
        Self {
            name,
            class,
            pid: None,
            writes: Writes::of(class),
            selects: true,
        }
    }

    pub(crate) fn attach(name: &'static str, pid: u32) -> Self {
        Self {
            pid: Some(pid),
            ..Self::of(name, Class::Attach)
        }
    }

    /// Completes the sentence "The command …", with the bytes that it writes where they are known.
    pub fn meaning(&self) -> String {
        let place = self.writes.range().map(|range| format!(" at {range}"));
        format!("{}{}", self.class.meaning(), place.unwrap_or_default())
    }

    /// Whether someone who shares the debug session would find it changed.
    pub fn changes_session(&self) -> bool {
        self.selects || self.class != Class::Inspect
    }
}

/// Why a text gets no verdict, or is not pure. The messages quote none of the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unclassified {
    #[error("it is longer than {} MiB; put a long script in a file", MAX_LENGTH >> 20)]
    TooLong,
    #[error("it holds a line break or another control character")]
    ControlCharacter,
    #[error("a line ends in a backslash, which joins it to the next; write it as one line")]
    Continuation,
    #[error("its commands are nested more than {} deep", MAX_DEPTH)]
    TooDeep,
    #[error("it holds more than {} commands; send fewer at a time", MAX_COMMANDS)]
    TooMany,
    #[error("it attaches to something other than a plain PID; give the PID as a number")]
    NoPid,
    #[error("it holds a double quote or a backslash, which a server may pass on unescaped")]
    Quoting,
    #[error("it is empty or starts with `!`, which repeats an earlier command; write that out")]
    Repeat,
    #[error("the command's name holds a quote, a backtick or a backslash; write it plainly")]
    QuotedName,
    #[error("a quote is left open, which could hide a command; close it")]
    OpenQuote,
    #[error("it {}", .0.meaning())]
    Impure(Class),
}

/// Everything that GDB would do on reading `text`, at its console or as GDB/MI.
pub fn classify(text: &str) -> Result<Vec<Command>, Unclassified> {
    if text.len() > MAX_LENGTH {
        return Err(Unclassified::TooLong);
    }
    console::read(text)
}

/// Checks that an expression or a location only reads, even if a server pastes it into a command.
pub fn expression_is_pure(text: &str) -> Result<(), Unclassified> {
    if text.len() > MAX_LENGTH {
        return Err(Unclassified::TooLong);
    }
    if text.contains(is_control) {
        return Err(Unclassified::ControlCharacter);
    }
    if text.contains('\\') || !expression::has_only_plain_strings(text) {
        return Err(Unclassified::Quoting);
    }
    if location::is_file_and_line(text) {
        return Ok(());
    }
    match expression::effects(text, expression::Syntax::Pasted).first() {
        Some(&effect) => Err(Unclassified::Impure(effect)),
        None => Ok(()),
    }
}

pub(crate) fn is_control(character: char) -> bool {
    character.is_control() && character != '\t'
}
