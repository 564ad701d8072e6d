//! What a domain tells the rest of the guard about itself.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use guard_audit::{Action, Event, KernelDenial, Link, Loss, Patch};
use guard_os::process::{Process, proc_entry};
use guard_types::ranges::WriteLimits;
use guard_types::scope::{Rights, rights_by_name};
use guard_types::text::printable;

/// What enforces a domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tier {
    Ebpf,
    Landlock,
    None,
}

impl fmt::Display for Tier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Ebpf => "ebpf",
            Self::Landlock => "landlock",
            Self::None => "none",
        })
    }
}

/// The tier that the operator asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Enforce {
    /// The strongest that proves itself here.
    Auto,
    Ebpf,
    Landlock,
    None,
}

impl Enforce {
    /// As `--enforce` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Ebpf => "ebpf",
            Self::Landlock => "landlock",
            Self::None => "none",
        }
    }
}

/// A process of the domain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    #[serde(flatten)]
    pub process: Process,
    pub parent: u32,
}

impl Member {
    pub(super) fn with_pid(pid: u32) -> Option<Self> {
        Some(Self {
            process: Process::with_pid(pid)?,
            parent: proc_entry(pid)?.stat().ok()?.ppid.cast_unsigned(),
        })
    }
}

/// An item of the domain's target list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    /// What it selects, in words: `sleep (PID 7)` or `unit web.service`.
    pub selects: String,
    /// Set where it selects one process.
    pub process: Option<Process>,
    #[serde(with = "rights_by_name")]
    pub rights: Rights,
    pub children: bool,
    pub seconds_left: Option<u64>,
    #[serde(flatten)]
    pub writes: WriteLimits,
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let children = if self.children {
            " and its children"
        } else {
            ""
        };
        write!(
            formatter,
            "{}{children}: {}{}",
            printable(&self.selects),
            self.rights,
            self.writes
        )?;
        self.seconds_left
            .map_or(Ok(()), |left| write!(formatter, ", for {left} s"))
    }
}

/// How a domain stands towards a process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Member(Process),
    Target {
        process: Process,
        #[serde(with = "rights_by_name")]
        rights: Rights,
        /// No approval's entry covers it. An older daemon never says so.
        #[serde(default)]
        lasting: bool,
    },
    /// Could become a target. `started` tells it from a later process with its PID.
    Outside {
        process: Process,
        started: u64,
    },
    /// Can never be a target, for the given reason.
    Protected {
        process: Process,
        reason: String,
    },
    Missing,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KernelEvent {
    Denial(KernelDenial),
    /// So many denials were enforced but could not be reported.
    Lost(u64),
    /// Only for a guard that has asked for patches, as is the next.
    Patch(Box<Patch>),
    /// So many writes may be missing from the patches.
    PatchesLost {
        count: u64,
        /// They are the domain's own, and it has ranges that are only watched.
        watched: bool,
    },
    /// An operator acted on the domain through the daemon.
    Operator {
        action: Action,
        uid: u32,
        subject: String,
    },
    /// A target's time ran out or it was revoked; `outcome` says what became of open access.
    TargetClosed {
        target: String,
        outcome: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        changed_bytes: Option<u64>,
    },
    /// Enforcement goes on, but something about it changed, such as the daemon going away.
    Notice(String),
}

impl KernelEvent {
    pub fn is_about_patches(&self) -> bool {
        matches!(self, Self::Patch(_) | Self::PatchesLost { .. })
    }

    /// The record for a writer that sees no calls.
    pub fn into_record(self) -> Event {
        match self {
            Self::Denial(denial) => Event::Kernel {
                denial,
                link: Link::NoProxy,
                calls: Vec::new(),
            },
            Self::Lost(count) => Event::Lost {
                what: Loss::Kernel,
                count,
            },
            Self::Patch(patch) => Event::Patch {
                patch,
                link: Link::NoProxy,
                calls: Vec::new(),
            },
            Self::PatchesLost { count, .. } => Event::Lost {
                what: Loss::Patches,
                count,
            },
            Self::Operator {
                action,
                uid,
                subject,
            } => Event::operator(action, uid, subject),
            Self::TargetClosed {
                target,
                outcome,
                changed_bytes,
            } => Event::TargetClosed {
                target,
                outcome,
                changed_bytes,
            },
            Self::Notice(text) => Event::notice(text),
        }
    }
}

/// One of the daemon's domains.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DomainReport {
    pub name: String,
    pub owner: u32,
    /// What was adopted, in words; `None` for a launched domain.
    pub adopted: Option<String>,
    /// The PID of the `guard run` or `guard exec` that receives its events.
    pub guard: Option<u32>,
    pub cgroup: PathBuf,
    pub observe: bool,
    #[serde(default)]
    pub sandboxed: bool,
    pub frozen: bool,
    pub members: Vec<Member>,
    pub targets: Vec<Target>,
    /// Denials that were enforced but could not be reported.
    pub lost_events: u64,
    /// Ways out of this domain that the kernel tier does not close.
    pub unprotected: Vec<String>,
}

/// Whether the backend can have had a hand in a policy file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Seal {
    /// It cannot.
    Held,
    /// The file is new to the domain. It is sealed now, but was open to the backend before.
    Fresh,
    /// The backend can write to it, for the given reason.
    Unprotected(String),
}
