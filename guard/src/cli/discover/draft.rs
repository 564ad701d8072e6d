//! A policy in the making, written so that no name from a server or an agent can change its meaning.

use std::fs::OpenOptions;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use serde::Serialize;

use crate::catalog::{argument_path, can_name};
use crate::cli::{print, print_json};
use guard_policy as policy;
use guard_types::sandbox::{Opening, Sandbox};
use guard_types::text::{is_active, printable};

/// Well under the length at which YAML stops reading a key as one.
const MAX_KEY_LENGTH: usize = 400;

/// In a resource's URI, it stands for an id that differs from run to run.
pub(super) const ANY_ID: &str = "{uuid}";

/// Where a drafted policy goes.
#[derive(clap::Args)]
pub(super) struct Destination {
    /// Write the policy to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace the file if it exists
    #[arg(long, requires = "output")]
    force: bool,
    /// Print the report, with the policy in it, as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Default)]
pub(super) struct Draft(String);

impl Draft {
    /// A line of the guard's own words. Other names in it must have passed [`key`].
    pub fn line(&mut self, depth: usize, text: &str) {
        self.0.extend(["  ".repeat(depth).as_str(), text, "\n"]);
    }

    pub fn comment(&mut self, depth: usize, text: &str) {
        let text = printable(text).replace(is_noncharacter, "?");
        self.line(depth, &format!("# {text}"));
    }

    /// An item that cannot be written becomes a comment.
    pub fn sandbox(&mut self, sandbox: &Sandbox) {
        self.line(0, "");
        self.comment(
            0,
            "Closes the home folder, the network and local sockets to the backend.",
        );
        if *sandbox == Sandbox::default() {
            return self.line(0, "sandbox: {}");
        }
        // A policy's `write` replaces the working folder, where the flag adds to it.
        let default = (!sandbox.write.is_empty()).then(|| vec![".".into()]);
        let workspace = sandbox.workspace.clone().or(default);
        let written = workspace.iter().flatten().chain(&sandbox.write);
        let openings = (written.cloned().map(Opening::Write))
            .chain(sandbox.read.iter().cloned().map(Opening::Read))
            .chain(sandbox.connect.iter().cloned().map(Opening::Connect));
        let (plain, odd): (Vec<_>, Vec<_>) = openings.partition(can_be_written);
        for opening in odd {
            self.comment(
                0,
                &format!("Left out, as a policy cannot name it exactly: {opening}"),
            );
        }
        let mut lines = Vec::new();
        for key in ["write", "read", "connect"] {
            let items = plain.iter().filter(|opening| opening.key() == key);
            let items: String = items
                .map(|item| format!("\n    - {}", serde_json::Value::from(item.value())))
                .collect();
            if !items.is_empty() {
                lines.push(format!("{key}:{items}"));
            } else if key == "write" && workspace.is_some() {
                lines.push("write: []".into());
            }
        }
        let limits = sandbox.limits.written().into_iter();
        lines.extend(limits.map(|(key, value)| format!("{key}: {value}")));
        self.line(
            0,
            if lines.is_empty() {
                "sandbox: {}"
            } else {
                "sandbox:"
            },
        );
        lines.iter().for_each(|line| self.line(1, line));
    }

    /// Entries, each a name, a note and its settings. A name that cannot be written becomes a comment.
    pub fn section<'a>(
        &mut self,
        title: &str,
        entries: impl Iterator<Item = (&'a str, String, Vec<String>)>,
    ) {
        let keyed = entries.map(|(name, note, settings)| {
            let mut key = key(name).ok_or(name);
            if title == "resources" && name.contains("://") {
                key = key.map(|key| key.replace(ANY_ID, "*-*-*-*-*"));
            }
            (key, note, settings)
        });
        self.keyed_section(title, keyed);
    }

    /// Like [`Self::section`], with each entry's key, or else the name that has none.
    pub fn keyed_section<'a>(
        &mut self,
        title: &str,
        entries: impl Iterator<Item = (Result<String, &'a str>, String, Vec<String>)>,
    ) {
        let mut heading = Some(format!("\n{title}:"));
        for (key, note, settings) in entries {
            let key = match key {
                Ok(key) => key,
                Err(name) => {
                    self.comment(
                        1,
                        &format!("Left out, as a policy cannot name it exactly: {name}"),
                    );
                    continue;
                }
            };
            if let Some(heading) = heading.take() {
                self.line(0, &heading);
            }
            self.comment(1, &note);
            self.line(
                1,
                &format!("{key}:{}", if settings.is_empty() { " {}" } else { "" }),
            );
            settings.iter().for_each(|setting| self.line(2, setting));
        }
    }
}

fn can_be_written(opening: &Opening) -> bool {
    let value = opening.value();
    let is_path = !matches!(opening, Opening::Connect(_));
    let is_odd = |c| is_active(c) || is_noncharacter(c) || c == '\u{fffd}' || is_path && c == '*';
    !value.contains(is_odd) && value.trim() == value && !value.starts_with('$')
}

/// `name` as a YAML key that matches nothing else. `None` if it has a wildcard or hidden text.
pub(super) fn key(name: &str) -> Option<String> {
    if name.len() > MAX_KEY_LENGTH || name.contains(is_noncharacter) || !can_name(name) {
        return None;
    }
    let is_word = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-')
        && !["true", "false", "null"].contains(&name.to_lowercase().as_str());
    Some(if is_word {
        name.to_owned()
    } else {
        serde_json::Value::from(name).to_string()
    })
}

/// Like [`key`], for an argument, whose name is read as a path.
pub(super) fn argument_key(name: &str) -> Option<String> {
    key(&argument_path(name)?)
}

/// YAML allows these nowhere.
fn is_noncharacter(character: char) -> bool {
    matches!(character, '\u{fffe}' | '\u{ffff}')
}

#[derive(Serialize)]
struct WithPolicy<'a, Report> {
    #[serde(flatten)]
    report: &'a Report,
    policy: &'a str,
}

impl Destination {
    pub fn is_file(&self) -> bool {
        self.output.is_some()
    }

    /// Fails early where [`Self::deliver`] would refuse.
    pub fn check(&self) -> anyhow::Result<()> {
        if let Some(path) = &self.output {
            ensure!(
                self.force || !path.exists(),
                "{} exists; pass --force to replace it",
                path.display()
            );
        }
        Ok(())
    }

    pub fn deliver(&self, Draft(policy): &Draft, report: &impl Serialize) -> anyhow::Result<()> {
        policy::parse("the drafted policy", policy.as_bytes())?;
        if let Some(path) = &self.output {
            let mut options = OpenOptions::new();
            options
                .write(true)
                .create(true)
                .truncate(true)
                .create_new(!self.force);
            let written = options
                .open(path)
                .and_then(|mut file| file.write_all(policy.as_bytes()));
            written.with_context(|| format!("cannot write {}", path.display()))?;
            log::info!("wrote {}; review it before you use it", path.display());
        }
        if self.json {
            print_json(&WithPolicy { report, policy })?;
        } else if !self.is_file() {
            print(policy.trim_end())?;
        }
        Ok(())
    }
}
