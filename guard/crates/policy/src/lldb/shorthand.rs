//! Expands the commands that paste their text into another: `b`, `attach`, `parray` and their like.
//!
//! LLDB escapes nothing as it pastes, so a quote in the text can end the quotes around it and add
//! options. Such a text has no expansion here.

use crate::gdb::words::first_word;

const QUOTING: [char; 3] = ['"', '\'', '\\'];

/// A line with the same effects as the regular-expression command `name` has on `text`.
pub(super) fn of_command(name: &str, text: &str) -> Option<String> {
    let is_plain = !text.contains(QUOTING);
    let is_options = text.starts_with('-');
    Some(match name {
        "_regexp-attach" if is_options => format!("process attach {text}"),
        "_regexp-attach" if text.bytes().all(|c| c.is_ascii_digit()) => {
            format!("process attach --pid {text}")
        }
        "_regexp-break" | "_regexp-tbreak" => breakpoint(text)?,
        "_regexp-bt" => format!("thread backtrace {text}"),
        "_regexp-display" if is_plain => format!("expression -- {text}"),
        "_regexp-jump" if is_plain => match text.strip_prefix('*') {
            Some(address) => format!("thread jump --address {address}"),
            None if text.contains([' ', '\t']) => return None,
            None => "thread jump".to_owned(),
        },
        "_regexp-list" if is_plain => "source list".to_owned(),
        "_regexp-step" => format!("thread step-in {text}"),
        _ => return None,
    })
}

fn breakpoint(text: &str) -> Option<String> {
    // LLDB tries `FILE:LINE` and `-[CLASS METHOD]` before it takes a text for options.
    let before_line = text.trim_end_matches(|c: char| c.is_ascii_digit() || c.is_whitespace());
    let is_location = before_line.ends_with(':') || text.starts_with("-[");
    match text {
        "" => Some("breakpoint list".to_owned()),
        _ if text.starts_with('-') && !is_location => Some(format!("breakpoint set {text}")),
        _ if text.starts_with('-') || unwrapped(text).contains(QUOTING) => None,
        _ => Some("breakpoint set".to_owned()),
    }
}

/// `text` without a pair of quotes around all of it.
fn unwrapped(text: &str) -> &str {
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('\'').or_else(|| inside('"')).unwrap_or(text)
}

/// The line that an alias makes of its own `text` and of the `rest` that was typed after it.
pub(super) fn of_alias(text: &str, rest: &str) -> Option<String> {
    if !text.contains("%1") {
        return Some(format!("{text} {rest}"));
    }
    let (first, rest) = first_word(rest);
    // LLDB skips a first argument that is the alias's own name, so more may follow only a number.
    let is_last = rest.is_empty() || first.bytes().all(|c| c.is_ascii_digit());
    let is_plain = is_last && !first.is_empty() && !first.contains(QUOTING);
    is_plain.then(|| format!("{} {rest}", text.replace("%1", first)))
}
