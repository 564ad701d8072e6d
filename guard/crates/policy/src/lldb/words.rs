//! Cuts a command's arguments into words, as LLDB's `Args` does.

use crate::gdb::words::split_quoted;

/// The words with their quotes removed. `None` for an open quote.
pub(super) fn unquoted(text: &str) -> Option<Vec<String>> {
    split_quoted(text, |rest, quote| {
        let special = match quote {
            None => "\\\"' \t`",
            Some('"') => "\\\"",
            Some(_) => "",
        };
        // Before any other character a backslash stands for itself.
        Some(rest.next_if(|next| special.contains(*next)).unwrap_or('\\'))
    })
}
