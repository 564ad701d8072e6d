//! A change to the host: how it is shown, and how it is made or else taken back.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::root::{MARK, PATH, Root};

#[derive(Default, Serialize)]
pub struct Plan {
    pub changes: Vec<Change>,
    /// What is needed too, and only the operator can do.
    pub by_hand: Vec<String>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Change {
    pub purpose: String,
    steps: Vec<Step>,
    /// Runs after a failure, once the files are as they were.
    #[serde(skip)]
    recovery: Vec<Vec<String>>,
}

#[derive(Serialize)]
#[serde(tag = "do", rename_all = "snake_case")]
enum Step {
    Write { file: &'static str, text: String },
    Copy { file: &'static str, from: PathBuf },
    Remove { file: &'static str },
    Run { command: Vec<String> },
}

/// A file as it was, with its mode.
type Earlier = (&'static str, Option<Vec<u8>>, u32);

impl Plan {
    /// A change with no step is left out.
    pub(super) fn add(&mut self, change: Change) {
        self.changes
            .extend(Some(change).filter(|it| !it.is_empty()));
    }

    /// True, with a step for the operator, if `file` is in the way.
    pub(super) fn is_kept_from(&mut self, root: &Root, file: &str) -> bool {
        let step = format!("{file} is not the guard's own. Move it away, and run this again.");
        self.by_hand.extend(root.is_foreign(file).then_some(step));
        root.is_foreign(file)
    }
}

impl Change {
    pub(super) fn new(purpose: impl ToString) -> Self {
        Self {
            purpose: purpose.to_string(),
            steps: Vec::new(),
            recovery: Vec::new(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Unless the file has that text already.
    pub(super) fn write(&mut self, root: &Root, file: &'static str, text: &str) {
        if root.own(file).as_deref() != Some(text) {
            let text = format!("{MARK}{text}");
            self.steps.push(Step::Write { file, text });
        }
    }

    pub(super) fn copy(&mut self, file: &'static str, from: PathBuf) {
        self.steps.push(Step::Copy { file, from });
    }

    pub(super) fn remove(&mut self, file: &'static str) {
        self.steps.push(Step::Remove { file });
    }

    pub(super) fn run(&mut self, command: &[&str]) {
        let command = words(command);
        self.steps.push(Step::Run { command });
    }

    pub(super) fn recover_by(&mut self, command: &[&str]) {
        self.recovery.push(words(command));
    }

    pub fn lines(&self) -> Vec<String> {
        let mut lines = vec![self.purpose.clone()];
        for step in &self.steps {
            lines.push(match step {
                Step::Write { file, .. } => format!("  write {file}"),
                Step::Copy { file, from } => format!("  copy {} to {file}", from.display()),
                Step::Remove { file } => format!("  remove {file}"),
                Step::Run { command } => format!("  run {}", command.join(" ")),
            });
            if let Step::Write { text, .. } = step {
                lines.extend(text.lines().map(|line| format!("    | {line}")));
            }
        }
        lines
    }

    /// After a failure the files are as they were, so that the next plan has this change again.
    pub fn make(&self, root: &Root) -> Result<()> {
        let mut earlier = Vec::new();
        let made = (self.steps.iter()).try_for_each(|step| step.take(root, &mut earlier));
        let Err(failure) = made else { return Ok(()) };
        let mut outcome = "a change failed, and its files are as they were";
        for (file, content, mode) in earlier.into_iter().rev() {
            if let Err(cause) = root.replace(file, content.as_deref(), mode) {
                log::error!("cannot put {file} back: {cause}");
                outcome = "a change failed";
            }
        }
        for command in &self.recovery {
            run(root, command).unwrap_or_else(|cause| log::error!("{cause:#}"));
        }
        Err(failure.context(outcome))
    }
}

impl Step {
    fn take(&self, root: &Root, earlier: &mut Vec<Earlier>) -> Result<()> {
        let (file, content) = match self {
            Self::Run { command } => return run(root, command),
            Self::Write { file, text } => (*file, Some(text.clone().into_bytes())),
            Self::Copy { file, from } => {
                let unread = || format!("cannot read {}", from.display());
                // It is this program, whose path can have come to lead elsewhere during the prompt.
                (
                    *file,
                    Some(std::fs::read("/proc/self/exe").with_context(unread)?),
                )
            }
            Self::Remove { file } => (*file, None),
        };
        let failed = || format!("cannot change {file}");
        let old = root.replaced_bytes(file).with_context(failed)?;
        // The one file without the mark is the daemon's program.
        let is_text = |bytes: &Vec<u8>| bytes.starts_with(MARK.as_bytes());
        let mode = match content.as_ref().or(old.as_ref()).is_some_and(is_text) {
            true => 0o644,
            false => 0o755,
        };
        (root.replace(file, content.as_deref(), mode)).with_context(failed)?;
        earlier.push((file, old, mode));
        Ok(())
    }
}

fn words(command: &[&str]) -> Vec<String> {
    command.iter().map(ToString::to_string).collect()
}

fn run(root: &Root, command: &[String]) -> Result<()> {
    let ([program, arguments @ ..], true) = (command, root.is_live()) else {
        return Ok(());
    };
    let line = command.join(" ");
    let status = Command::new(program)
        .args(arguments)
        .env("PATH", PATH)
        .stdin(Stdio::null())
        .stdout(std::io::stderr())
        .status()
        .with_context(|| format!("cannot run `{line}`"))?;
    ensure!(
        status.success(),
        "`{line}` ended with {status}; put right what it said, and run this again"
    );
    Ok(())
}
