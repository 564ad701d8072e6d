//! The splices that wrap an entry in `guard run`, and those that unwrap it.

use std::ops::Range;
use std::path::Path;

use super::Problem;
use super::entry::{Entry, Launch, Layout, Member, Value};

/// Keys with which a client authenticates to a server at a URL.
const CREDENTIAL_KEYS: [&str; 7] = [
    "auth",
    "bearer_token_env_var",
    "env_http_headers",
    "headers",
    "headersHelper",
    "http_headers",
    "oauth",
];

/// The guard's part of a wrapped entry's command line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wrapper {
    pub program: String,
    /// What stands between `run` and the server.
    pub flags: Vec<String>,
}

impl Wrapper {
    pub(super) fn around(&self, server: &Launch) -> Launch {
        let mut words = vec![self.program.clone(), "run".to_owned()];
        words.extend_from_slice(&self.flags);
        match server {
            Launch::Command(command) => {
                words.extend(["--".to_owned()].iter().chain(command).cloned())
            }
            Launch::Url(url) => words.extend(["--upstream".to_owned(), url.clone()]),
        }
        Launch::Command(words)
    }

    /// The inverse of [`Self::around`]. `None` where `launch` does not run the guard.
    pub fn split(launch: &Launch) -> Option<(Self, Launch)> {
        let Launch::Command(words) = launch else {
            return None;
        };
        let [program, run, rest @ ..] = words.as_slice() else {
            return None;
        };
        let is_this_program = std::env::current_exe().is_ok_and(|this| this == Path::new(program));
        if run != "run" || !(Path::new(program).ends_with("guard") || is_this_program) {
            return None;
        }
        let (flags, server) = match (rest.iter().position(|word| word == "--"), rest) {
            (Some(end), _) => (
                rest.get(..end)?,
                Launch::Command(rest.get(end + 1..)?.to_vec()),
            ),
            (None, [flags @ .., flag, url]) if flag == "--upstream" => {
                (flags, Launch::Url(url.clone()))
            }
            _ => return None,
        };
        Some((
            Self {
                program: program.clone(),
                flags: flags.to_vec(),
            },
            server,
        ))
    }
}

/// Replaces a range of the text.
type Splice = (Range<usize>, String);

/// Says why the guard cannot stand in for the client on this entry.
pub(super) fn check_wrappable(entry: &Entry) -> Result<(), Problem> {
    if let Some(program) = entry.text("command") {
        let is_line =
            program.contains(' ') && !program.contains("${") && !Path::new(program).is_file();
        return if is_line {
            Err(Problem::CommandLine)
        } else {
            Ok(())
        };
    }
    if entry.text("type") == Some("sse") {
        return Err(Problem::Sse);
    }
    let holds_credentials = |member: &&Member| {
        CREDENTIAL_KEYS.contains(&member.key.as_str()) && !matches!(member.value, Value::Empty)
    };
    match entry.members.iter().find(holds_credentials) {
        Some(member) => Err(Problem::Credentials(member.key.clone())),
        None => Ok(()),
    }
}

/// `text` with `entry` changed to `wanted`. `None` for a layout that the splices do not fit.
pub(super) fn rewrite(text: &str, entry: &Entry, wanted: &Launch) -> Option<String> {
    let (key, kind, first, arguments) = match wanted {
        Launch::Command(words) => ("command", "stdio", words.first()?, words.get(1..)?),
        Launch::Url(url) => ("url", "http", url, &[][..]),
    };
    let lead = entry.member("command").or(entry.member("url"))?;
    let mut splices = vec![(lead.value_at.clone(), quoted(first))];
    if lead.key != key {
        splices.push((lead.key_at.clone(), written_key(entry.layout, key)));
        splices.extend(
            entry
                .member("type")
                .map(|member| (member.value_at.clone(), quoted(kind))),
        );
    }
    match (entry.member("args"), wanted) {
        (Some(list), Launch::Url(_)) => {
            splices.push((removal(text, entry.layout, list)?, String::new()))
        }
        (Some(list), _) => {
            splices.push(list_change(text, list, entry.arguments().ok()?, arguments)?)
        }
        (None, _) if arguments.is_empty() => {}
        (None, _) => splices.push(list_after(text, entry.layout, lead, arguments)?),
    }
    splices.sort_by_key(|(range, _)| std::cmp::Reverse(range.start));
    let mut text = text.to_owned();
    for (range, replacement) in splices {
        text.get(range.clone())?;
        text.replace_range(range, &replacement);
    }
    Some(text)
}

/// Rewrites the start of the list. The arguments at its end that stay keep their comments.
fn list_change(
    text: &str,
    list: &Member,
    old: &[(String, Range<usize>)],
    new: &[String],
) -> Option<Splice> {
    let same = |((old, _), new): &(&(String, _), &String)| old == *new;
    let kept = old
        .iter()
        .rev()
        .zip(new.iter().rev())
        .take_while(same)
        .count();
    let added = listed(new.get(..new.len() - kept)?);
    let (Some((_, first)), Some((_, last))) = (old.first(), old.last()) else {
        let inside = list.value_at.start + 1;
        return Some((inside..inside, added));
    };
    Some(match old.get(old.len() - kept) {
        Some((_, first_kept)) if added.is_empty() => (first.start..first_kept.start, added),
        Some((_, first_kept)) => (first.start..first_kept.start, added + ", "),
        None => (first.start..with_comma(text, last.end)?, added),
    })
}

/// Adds `args` after `lead`.
fn list_after(text: &str, layout: Layout, lead: &Member, arguments: &[String]) -> Option<Splice> {
    let key = written_key(layout, "args");
    let assign = if layout == Layout::Json { ": " } else { " = " };
    let member = format!("{key}{assign}[{}]", listed(arguments));
    let end = lead.value_at.end;
    if layout != Layout::Table {
        return Some((end..end, format!(", {member}")));
    }
    // What precedes the key on its line is indentation, or the start of a dotted key.
    let indent = text.get(line_start(text, lead.key_at.start)?..lead.key_at.start)?;
    let end = text
        .get(end..)?
        .find(['\r', '\n'])
        .map_or(text.len(), |length| end + length);
    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    Some((end..end, format!("{newline}{indent}{member}")))
}

/// A member with what separates it from its neighbour.
fn removal(text: &str, layout: Layout, member: &Member) -> Option<Range<usize>> {
    let (start, end) = (member.key_at.start, member.value_at.end);
    if layout == Layout::Table {
        return Some(line_start(text, start)?..end);
    }
    match with_comma(text, end)? {
        after_comma if after_comma > end => Some(start..after_comma),
        _ => Some(text.get(..start)?.trim_end().strip_suffix(',')?.len()..end),
    }
}

/// `end`, or the position after the comma that follows it.
fn with_comma(text: &str, end: usize) -> Option<usize> {
    let rest = text.get(end..)?.trim_start().strip_prefix(',');
    Some(rest.map_or(end, |rest| text.len() - rest.len()))
}

fn line_start(text: &str, position: usize) -> Option<usize> {
    Some(
        text.get(..position)?
            .rfind('\n')
            .map_or(0, |newline| newline + 1),
    )
}

fn written_key(layout: Layout, key: &str) -> String {
    if layout == Layout::Json {
        quoted(key)
    } else {
        key.to_owned()
    }
}

fn listed(words: &[String]) -> String {
    words
        .iter()
        .map(|word| quoted(word))
        .collect::<Vec<_>>()
        .join(", ")
}

/// JSON's escapes are TOML's too.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
