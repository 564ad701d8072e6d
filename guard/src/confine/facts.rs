//! What a domain tells the rest of the guard about itself.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::process::Process;
use crate::scope::{Rights, rights_by_name};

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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Enforce {
    /// The strongest tier that proves itself here
    #[default]
    Auto,
    /// eBPF LSM programs; needs root or the daemon
    Ebpf,
    /// Landlock; needs no privilege
    Landlock,
    /// No confinement
    None,
}

/// A process of the domain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    #[serde(flatten)]
    pub process: Process,
    pub parent: u32,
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
    /// A target's time ran out or it was revoked; `outcome` says what became of open access.
    TargetClosed {
        target: String,
        outcome: String,
    },
    /// Enforcement goes on, but something about it changed, such as the daemon going away.
    Notice(String),
}

/// One or more equal operations that the kernel refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelDenial {
    pub actor: Process,
    /// A fixed word, such as `ptrace`, `process_vm_writev` or `signal`.
    pub operation: String,
    pub target: Option<Process>,
    /// The signal's number, the file's name or the like.
    pub detail: Option<String>,
    pub count: u64,
    /// Only a look at another process, as `ps` takes: no sign of a bypass.
    pub passive: bool,
    /// False under `--observe`, where the operation went through.
    pub enforced: bool,
    /// When the first of them happened, in microseconds since the Unix epoch.
    pub time_us: u64,
}
