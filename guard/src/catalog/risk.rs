//! Rates a server's tools: from the preset that knows them, or else by a guess.

use serde::Serialize;
use serde_json::Value;

use super::guess::{guess, words};
use guard_policy::presets;
use guard_policy::{self as policy, Policy, Risk, Source};

#[derive(Serialize)]
pub struct Rating {
    pub name: String,
    pub risk: Risk,
    pub reason: String,
    /// False where the class comes from a preset.
    pub guessed: bool,
    /// The arguments that seem to be PIDs.
    #[serde(skip)]
    pub pids: Vec<String>,
}

impl Rating {
    /// The key and the value that are recommended for a tool of this class.
    pub fn rule(&self) -> Option<(&'static str, &'static str)> {
        // A PID in an argument that no path can name cannot be checked.
        let can_check = (self.pids.iter()).all(|name| super::argument_path(name).is_some());
        match self.risk {
            Risk::Read if can_check => None,
            Risk::Write if can_check => Some(("rate_limit", "10/minute")),
            _ => Some(("action", "require_approval")),
        }
    }

    /// The right that a tool of this class likely needs on a process that it names.
    pub fn pid_right(&self) -> &'static str {
        match self.risk {
            Risk::Read => "read",
            Risk::Write | Risk::Execute => "control",
            Risk::Destructive => "signal",
        }
    }
}

pub struct Tool<'a> {
    pub name: &'a str,
    definition: &'a Value,
}

impl<'a> Tool<'a> {
    pub fn new(definition: &'a Value) -> Option<Self> {
        Some(Self {
            name: definition["name"].as_str()?,
            definition,
        })
    }

    fn arguments(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let properties = self.definition["inputSchema"]["properties"].as_object();
        properties
            .into_iter()
            .flatten()
            .map(|(name, _)| name.as_str())
    }

    /// The preset's rating, unless the tool lacks an argument that the preset's rules rest on.
    fn known<'p>(&self, preset: &'p Policy) -> Option<(Risk, &'p str)> {
        let ruled = &preset.tools.named(self.name)?.arguments;
        let has = |ruled: &String| self.arguments().any(|argument| argument == ruled);
        let fits = self.arguments().next().is_none() || ruled.iter().all(has);
        preset.risk(self.name).filter(|_| fits)
    }

    pub fn rate(&self, preset: Option<&Policy>) -> Rating {
        let known = preset.and_then(|preset| self.known(preset));
        let (risk, reason) = known.map_or_else(
            || guess(self.definition, self.arguments()),
            |(risk, reason)| (risk, reason.to_owned()),
        );
        let is_pid = |name: &&str| {
            let words = words(name);
            words.last().is_some_and(|word| word == "pid")
                || words.ends_with(&["process".into(), "id".into()])
        };
        Rating {
            name: self.name.to_owned(),
            risk,
            reason,
            guessed: known.is_none(),
            pids: self.arguments().filter(is_pid).map(str::to_owned).collect(),
        }
    }
}

/// The preset that shares most of its tools with the server, and the server most of its own.
/// A few shared names prove nothing: many servers have a `read_memory`.
pub fn recognise(tools: &[Tool]) -> anyhow::Result<Option<(&'static str, Policy)>> {
    let mut best = None;
    let mut most = tools.len() / 2;
    for (name, preset) in full_presets()? {
        let known = tools
            .iter()
            .filter(|tool| tool.known(&preset).is_some())
            .count();
        let named = preset.tools.iter().filter(|(name, _)| *name != "*");
        if known > most && known > named.count() / 2 {
            (best, most) = (Some((name, preset)), known);
        }
    }
    Ok(best)
}

pub fn full_presets() -> anyhow::Result<Vec<(&'static str, Policy)>> {
    let names = (presets::NAMES.iter()).filter(|name| !name.ends_with("-readonly"));
    let load =
        |name: &&'static str| Ok((*name, policy::load(&Source::Preset((*name).to_owned()))?));
    names.map(load).collect()
}
