//! Says what an LLDB command would do, without running it.
//!
//! It has the classes of [`crate::gdb`], and works by allow-list as that does: a command gets a
//! harmless class only if its name, its options and its arguments are all understood.

mod commands;
mod expression;
mod interpreter;
mod options;
mod shorthand;
#[cfg(test)]
mod tests;
mod words;

use crate::gdb::{Command, MAX_LENGTH, Unclassified, is_control};

/// Everything that LLDB would do on being handed `text` as one command.
///
/// LLDB does not cut such a text into lines, and its parsers differ on whether a line break is a
/// blank. So a text with one gets no verdict.
pub fn classify(text: &str) -> Result<Vec<Command>, Unclassified> {
    if text.len() > MAX_LENGTH {
        return Err(Unclassified::TooLong);
    }
    if text.contains(is_control) {
        return Err(Unclassified::ControlCharacter);
    }
    interpreter::read(text)
}
