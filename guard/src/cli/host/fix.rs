//! `guard doctor --fix` and `--undo`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use nix::unistd::{User, geteuid};

use crate::cli::{ask, print, print_json, verdict};
use crate::host_setup::{Plan, Root, plan_fix, plan_undo};
use guard_types::text::printable;

#[derive(clap::Args)]
#[command(next_help_heading = "Changing the host")]
pub(super) struct FixFlags {
    /// Show the changes that the ebpf tier and the sandbox need, ask, and make them
    #[arg(long, group = "change")]
    fix: bool,
    /// Show what --fix has changed, ask, and take it back
    #[arg(long, group = "change")]
    undo: bool,
    /// Who is to use the daemon [default: who ran sudo]
    #[arg(
        long,
        value_name = "NAME",
        requires = "change",
        conflicts_with = "undo"
    )]
    user: Option<String>,
    /// Make the changes without asking
    #[arg(short, long, requires = "change")]
    yes: bool,
    /// Only show the changes
    #[arg(long, requires = "change", conflicts_with = "yes")]
    dry_run: bool,
    /// Read and change the files of the system in this folder, and run no command
    #[arg(long, value_name = "DIR", requires = "change")]
    root: Option<PathBuf>,
}

#[derive(serde::Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    plan: &'a Plan,
    made: bool,
}

impl FixFlags {
    pub fn are_given(&self) -> bool {
        self.fix || self.undo
    }

    /// The answer is no while a change is not made, or a step is left to the operator.
    pub fn run(&self, json: bool) -> anyhow::Result<ExitCode> {
        let folder = self.root.as_deref().unwrap_or(Path::new("/"));
        let root = Root::at(folder)
            .with_context(|| format!("{} is not the root of a system", folder.display()))?;
        let (program, user) = (std::env::current_exe()?, self.user(&root)?);
        let plan = || match self.undo {
            true => Ok(plan_undo(&root)),
            false => plan_fix(&root, &program, user.as_deref()),
        };
        let shown = plan()?;
        if !json {
            show(&shown)?;
        }
        let made = self.is_to_be_made(&shown, &root, &program)?;
        let mut is_done = shown.changes.is_empty() || self.dry_run;
        if made {
            shown.changes.iter().try_for_each(|it| it.make(&root))?;
            let left = match root.is_live() {
                true => plan()?.changes,
                false => Vec::new(),
            };
            for change in &left {
                log::error!(
                    "its steps were taken, but this is still needed: {}",
                    change.purpose
                );
            }
            is_done = left.is_empty();
            match (root.is_live(), self.undo) {
                (false, _) => log::info!("changed the files; run the commands in that system"),
                (true, false) => log::info!("changed; `guard doctor --undo` takes it back"),
                (true, true) => log::info!("changed"),
            }
        }
        if json {
            print_json(&Report { plan: &shown, made })?;
        }
        Ok(verdict(is_done && shown.by_hand.is_empty()))
    }

    fn user(&self, root: &Root) -> anyhow::Result<Option<String>> {
        if let Some(name) = &self.user {
            ensure!(
                root.has_user(name),
                "there is no user {name:?}; name one that exists"
            );
            return Ok(Some(name.clone()));
        }
        let caller = match geteuid().is_root() {
            true => std::env::var("SUDO_USER").ok(),
            false => User::from_uid(geteuid())?.map(|user| user.name),
        };
        Ok(caller.filter(|name| name != "root" && root.has_user(name)))
    }

    /// Says why not.
    fn is_to_be_made(&self, plan: &Plan, root: &Root, program: &Path) -> anyhow::Result<bool> {
        if plan.changes.is_empty() {
            log::info!("nothing to change");
        } else if self.dry_run {
            log::info!("nothing was changed");
        } else if root.is_live() && !geteuid().is_root() {
            // sudo has a PATH of its own, which lacks the folder that cargo installs to.
            let (program, flag) = (program.display(), if self.undo { "undo" } else { "fix" });
            let user = self.user.as_ref().map(|name| format!(" --user {name}"));
            let line = format!("{program} doctor --{flag}{}", user.unwrap_or_default());
            log::warn!("nothing was changed; this needs root: `sudo {line}`");
        } else if self.yes || ask("Make these changes? [y/N]", false)? {
            return Ok(true);
        } else {
            log::warn!("nothing was changed; pass --yes to make the changes");
        }
        Ok(false)
    }
}

fn show(plan: &Plan) -> std::io::Result<()> {
    let changes = (plan.changes.iter()).flat_map(|it| [it.lines(), vec![String::new()]].concat());
    let by_hand = plan.by_hand.iter().map(|step| format!("by hand: {step}"));
    let notes = plan.notes.iter().map(|note| format!("note: {note}"));
    (changes.chain(by_hand).chain(notes)).try_for_each(|line| print(printable(&line)))
}
