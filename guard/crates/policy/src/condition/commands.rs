//! The debuggers whose commands are read, and sets of command classes.

use std::fmt;

use super::literal::joined;
use crate::gdb::{self, Class, Command};
use crate::lldb;

/// Whose command language an argument is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Debugger {
    Gdb,
    Lldb,
}

impl Debugger {
    pub fn classify(self, text: &str) -> Result<Vec<Command>, gdb::Unclassified> {
        match self {
            Self::Gdb => gdb::classify(text),
            Self::Lldb => lldb::classify(text),
        }
    }

    /// As the names of its operators and rules spell it.
    pub fn key(self) -> &'static str {
        match self {
            Self::Gdb => "gdb",
            Self::Lldb => "lldb",
        }
    }

    pub(super) fn a_command(self) -> &'static str {
        match self {
            Self::Gdb => "a GDB command",
            Self::Lldb => "an LLDB command",
        }
    }
}

impl fmt::Display for Debugger {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.key().to_uppercase())
    }
}

#[derive(Clone, Debug, Default)]
pub struct CommandSet(Vec<Class>);

impl CommandSet {
    /// What [`Self::add`] knows.
    pub fn words() -> Vec<&'static str> {
        Class::ALL
            .iter()
            .map(|class| class.name())
            .chain(["any"])
            .collect()
    }

    /// Adds a class, or with `any`, all of them. False if `word` is neither.
    pub fn add(&mut self, word: &str) -> bool {
        match word.to_lowercase().as_str() {
            "any" => self.0.extend(Class::ALL),
            name if let Some(class) = Class::named(name) => self.0.push(class),
            _ => return false,
        }
        true
    }

    pub fn contains(&self, command: &Command) -> bool {
        self.has(command.class)
    }

    pub fn has(&self, class: Class) -> bool {
        self.0.contains(&class)
    }
}

impl fmt::Display for CommandSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&joined(&self.0))
    }
}
