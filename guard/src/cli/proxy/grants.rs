//! `guard grants`: the tokens of HTTP clients.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde_json::json;

use crate::cli::{Globals, print, print_json};
use crate::console::grants;
use guard_audit::Action;
use guard_os::state::StateDir;
use guard_policy::Source;
use guard_store::grants::{Grant, Moment, Registry};

#[derive(clap::Subcommand)]
pub(in crate::cli) enum Command {
    /// Issue a token. It is printed once, and only its hash is kept
    Add(Add),
    /// Show the grants
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove a grant. Its next request is refused, and its sessions end
    Remove {
        /// The grant's name
        name: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub(in crate::cli) struct Add {
    /// The client's name in counters and in the log
    name: String,
    /// The grant's own policy file, in place of the guard's
    #[arg(
        short = 'c',
        long,
        alias = "config",
        value_name = "FILE",
        conflicts_with = "preset"
    )]
    policy: Option<PathBuf>,
    /// A built-in policy, in place of the guard's
    #[arg(long, value_name = "NAME")]
    preset: Option<String>,
    /// Let the token expire after this long, such as 8h or 30d
    #[arg(long = "for", alias = "expires", value_name = "TIME", value_parser = guard_types::duration::parse)]
    lifetime: Option<Duration>,
    /// Accept the token only at the guard with this --name
    #[arg(long, value_name = "NAME")]
    server: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    name: &'a str,
    created: Moment,
    expires: Option<Moment>,
    expired: bool,
    policy: Option<&'a Source>,
    server: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token: Option<&'a str>,
}

impl<'a> Report<'a> {
    fn of(grant: &'a Grant, token: Option<&'a str>) -> Self {
        Self {
            name: &grant.name,
            created: grant.created,
            expires: grant.expires,
            expired: grant.has_expired(SystemTime::now()),
            policy: grant.policy.as_ref(),
            server: grant.server.as_deref(),
            token,
        }
    }
}

impl Command {
    pub(super) fn run(self, globals: &Globals) -> anyhow::Result<ExitCode> {
        let state = globals.state()?;
        match self {
            Self::Add(add) => add.run(&state)?,
            Self::List { json } => list(&state, json)?,
            Self::Remove { name, json } => return remove(&state, &name, json),
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Add {
    fn run(self, state: &StateDir) -> anyhow::Result<()> {
        let file = self.policy.map(std::path::absolute).transpose()?;
        let policy = file.map(Source::File).or(self.preset.map(Source::Preset));
        let (grant, token) = grants::issue(state, &self.name, self.lifetime, self.server, policy)?;
        log(state, Action::GrantAdd, &grant.name);
        if matches!(grant.policy, Some(Source::File(_))) {
            log::warn!("a guard that is running accepts this grant's policy after `guard reload`");
        }
        if self.json {
            return print_json(&Report::of(&grant, Some(&token)));
        }
        log::warn!(
            "this token is not shown again; clients send it as \"Authorization: Bearer TOKEN\""
        );
        Ok(print(token)?)
    }
}

fn list(state: &StateDir, json: bool) -> anyhow::Result<()> {
    let mut registry = Registry::new(state);
    let grants = registry.current()?.map(|grants| &grants[..]);
    let reports: Vec<_> = grants
        .into_iter()
        .flatten()
        .map(|grant| Report::of(grant, None))
        .collect();
    if json {
        return print_json(&json!({"tokens_required": grants.is_some(), "grants": reports}));
    }
    match grants {
        None => print("No grants. A listener on loopback needs no token.")?,
        Some([]) => print("No grants are left. A listener refuses every request.")?,
        Some(_) => print(format_args!(
            "{:20} {:20} {:16} POLICY",
            "NAME", "EXPIRES", "SERVER"
        ))?,
    }
    for report in reports {
        let expires = match report.expires {
            _ if report.expired => "expired".into(),
            expires => expires.map_or("never".into(), String::from),
        };
        let policy = report
            .policy
            .map_or("the guard's".into(), Source::to_string);
        let (name, server) = (report.name, report.server.unwrap_or("any"));
        print(format_args!("{name:20} {expires:20} {server:16} {policy}"))?;
    }
    Ok(())
}

fn remove(state: &StateDir, name: &str, json: bool) -> anyhow::Result<ExitCode> {
    let removed = grants::remove(state, name)?;
    match removed {
        true => log(state, Action::GrantRemove, name),
        false => log::error!("there is no grant {name}; see `guard grants list`"),
    }
    if json {
        print_json(&json!({"name": name, "removed": removed}))?;
    }
    Ok(crate::cli::verdict(removed))
}

fn log(state: &StateDir, action: Action, name: &str) {
    if let Err(error) = grants::log(state, action, name) {
        log::error!("{error:#}");
    }
}
