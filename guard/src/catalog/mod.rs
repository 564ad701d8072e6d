//! What is known of servers' tools: from the presets, from scans, and from what guards have seen.

mod guess;
pub mod risk;
pub mod scans;

use std::collections::BTreeSet;

use anyhow::Context;
use serde_json::{Map, Value, json};

use self::risk::Rating;
use guard_os::state::StateDir;
use guard_policy::{self as policy, Source, presets};
use guard_store::{PinnedTool, Pins};

/// Whether a key can stand for just this tool.
pub fn can_name(tool: &str) -> bool {
    policy::check_name(tool).is_ok() && !tool.contains('*')
}

/// The key under `arguments` for a top-level argument, if it can have one.
pub fn argument_path(name: &str) -> Option<String> {
    (can_name(name) && !name.contains(['[', ']', '\\'])).then(|| name.replace('.', r"\."))
}

/// Where a list of tools comes from.
#[derive(Clone)]
pub enum Origin {
    /// What clients have listed through the guards of this name.
    Guard(String),
    Scan(String),
    Preset(&'static str),
}

impl Origin {
    pub fn key(&self) -> String {
        match self {
            Self::Guard(name) => format!("guard:{name}"),
            Self::Scan(name) => format!("scan:{name}"),
            Self::Preset(name) => format!("preset:{name}"),
        }
    }

    pub fn label(&self) -> String {
        match self {
            Self::Guard(name) => format!("{name} (guarded)"),
            Self::Scan(name) => format!("{name} (scanned)"),
            Self::Preset(name) => format!("{name} (preset)"),
        }
    }
}

pub struct Catalog {
    state: StateDir,
    pins: Vec<PinnedTool>,
    scans: Vec<String>,
}

/// One server's tools.
pub struct Listing {
    pub origin: Origin,
    /// The preset that knows the server.
    pub preset: Option<&'static str>,
    pub tools: Vec<Tool>,
}

pub struct Tool {
    pub rating: Rating,
    /// As the server gave it. A preset knows only the arguments that it has rules for.
    pub definition: Value,
    /// It differs from its pinned definition.
    pub has_changed: bool,
}

impl Catalog {
    pub fn read(state: &StateDir) -> anyhow::Result<Self> {
        Ok(Self {
            state: state.clone(),
            pins: Pins::list(state)?,
            scans: scans::names(state).context("cannot list the scans")?,
        })
    }

    /// Real servers come first. A read-only preset has the tools of its full one, and is left out.
    pub fn origins(&self) -> Vec<Origin> {
        let guarded: BTreeSet<_> = self.pins.iter().map(|pin| &pin.server).collect();
        let presets = presets::NAMES
            .iter()
            .filter(|name| !name.ends_with("-readonly"));
        (guarded.into_iter().cloned().map(Origin::Guard))
            .chain(self.scans.iter().cloned().map(Origin::Scan))
            .chain(presets.copied().map(Origin::Preset))
            .collect()
    }

    /// The tools of the origin with this key, or with an empty key, of the first.
    pub fn listing(self, key: &str) -> anyhow::Result<Listing> {
        let origin = self
            .origins()
            .into_iter()
            .find(|it| key.is_empty() || it.key() == key);
        let origin = origin.with_context(|| format!("no server is known as {key:?}"))?;
        let mut known = None;
        let (definitions, changed): (Vec<_>, Vec<_>) = match &origin {
            Origin::Guard(name) => (self.pins.into_iter().filter(|pin| pin.server == *name))
                .map(|pin| pin.changed.map_or((pin.pinned, false), |it| (it, true)))
                .unzip(),
            Origin::Scan(name) => {
                let definitions = scans::read(&self.state, name)?.into_iter();
                definitions.map(|it| (it, false)).unzip()
            }
            Origin::Preset(name) => {
                let (_, preset) =
                    known.insert((*name, policy::load(&Source::Preset((*name).into()))?));
                let entries = preset.tools.iter().filter(|(name, _)| !name.contains('*'));
                let defined = entries.map(|(name, entry)| {
                    let properties: Map<_, _> = entry
                        .arguments
                        .iter()
                        .map(|it| (it.clone(), json!({})))
                        .collect();
                    (
                        json!({"name": name, "inputSchema": {"properties": properties}}),
                        false,
                    )
                });
                defined.unzip()
            }
        };
        if known.is_none() {
            known = risk::recognise(
                &definitions
                    .iter()
                    .filter_map(risk::Tool::new)
                    .collect::<Vec<_>>(),
            )?;
        }
        let (preset, policy) = known.unzip();
        let tools = definitions
            .into_iter()
            .zip(changed)
            .filter_map(|(definition, has_changed)| {
                let rating = risk::Tool::new(&definition)?.rate(policy.as_ref());
                Some(Tool {
                    rating,
                    definition,
                    has_changed,
                })
            });
        Ok(Listing {
            origin,
            preset,
            tools: tools.collect(),
        })
    }
}
