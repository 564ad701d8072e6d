//! The tiers, their self-test, and launching and supervising a domain.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod account;
pub mod cgroup;
mod command;
mod container;
mod domain;
pub mod ebpf;
mod facts;
pub mod guarded_files;
mod helper;
mod landlock;
mod launch;
mod lldb_mcp;
pub mod memory;
pub mod mounts;
mod namespaces;
mod pre_exec;
pub mod sandbox;
pub mod services;
mod supervisor;
pub mod sys;
pub mod tracer;

use std::io;
use std::path::PathBuf;

use guard_os::state::StateDir;
use guard_types::sandbox::Sandbox;
use guard_types::scope::Scope;

pub use account::{Account, StartupRights};
pub use command::{check_name, default_name};
pub use container::check_not_delegated;
pub use domain::Domain;
pub use ebpf::{end_host_domain, host_domains, resume_host_domain};
pub use facts::{DomainReport, Enforce, KernelEvent, Member, Seal, Standing, Target, Tier};
pub use helper::{is_keeper, run_helper};
pub use launch::{Backend, Confinement, Job, Streams, exit_code, exit_like, json_line, rehearse};
pub use namespaces::Dialer;

pub use guard_audit::KernelDenial;

/// What a [`Domain`] is to be.
pub struct Plan {
    pub name: String,
    pub enforce: Enforce,
    /// Log what the kernel would deny, and deny nothing.
    pub observe: bool,
    pub state: StateDir,
    /// Policy files, which the backend must not change.
    pub sealed: Vec<PathBuf>,
    pub scope: Scope,
    pub sandbox: Option<Sandbox>,
    /// The backend will hold CAP_SYS_PTRACE without being root. Only the eBPF tier can bound that.
    pub keep_ptrace: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no command to run; put it after `--`")]
    NoCommand,
    #[error("cannot run {0:?}: no such executable file; check the name and PATH")]
    NotFound(String),
    #[error("{0:?} cannot name a domain; use 1 to 64 letters, digits, `.`, `_`, `@` or `-`")]
    BadName(String),
    #[error(
        "`{0}` has a service start the real backend, which would not be confined. Use `docker run` \
         or `podman run`, or start the backend on its own and confine it with `guard adopt`, or pass `--enforce none` to run \
         with no confinement"
    )]
    Delegated(String),
    #[error(
        "the state folder {state} is hidden from the backend, but holds {needed}; \
         give --state-dir a folder of its own"
    )]
    StateInTheWay { state: PathBuf, needed: PathBuf },
    #[error("the {tier} tier is not available: {reason}")]
    Unavailable { tier: Tier, reason: Unproven },
    #[error(
        "no tier can confine the backend here, so nothing was launched.\n  ebpf: {ebpf}\n  \
         landlock: {landlock}\nPass `--enforce none` to run with no confinement"
    )]
    NoTier { ebpf: Unproven, landlock: Unproven },
    #[error("{feature} needs the ebpf tier, and this domain's tier is {tier}; see `guard doctor`")]
    NeedsEbpf { feature: &'static str, tier: Tier },
    #[error("cannot confine the backend: {0}")]
    Shortage(Unproven),
    #[error(
        "the state folder {0} was moved, removed or replaced, and a running backend cannot be kept \
         from a new one; start the guard again"
    )]
    StateReplaced(PathBuf),
    #[error("cannot run as {user:?}: {reason}")]
    Account { user: String, reason: String },
    #[error("cannot confine the container: {0}")]
    Container(String),
    #[error("sandbox: {0}")]
    Sandbox(String),
    #[error("cannot launch the backend: {0}")]
    Launch(String),
    #[error("cannot protect {path}: {cause}")]
    Seal { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Daemon(#[from] ebpf::DaemonError),
}

/// Why a tier did not prove itself, and what the operator can do.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, thiserror::Error)]
#[error("{cause}. {remedy}")]
pub struct Unproven {
    pub cause: String,
    pub remedy: String,
}

/// How errors read that say nothing of what a host can do, and their remedies. They come from
/// other processes and from libraries, as text.
const SHORTAGES: [(&str, &str); 4] = [
    (
        "Too many open files in system",
        "Raise the sysctl fs.file-max",
    ),
    (
        "Too many open files",
        "Raise the limit on open files (`ulimit -n`, or LimitNOFILE=)",
    ),
    (
        "Resource temporarily unavailable",
        "Raise the limit on processes (`ulimit -u`, or TasksMax=)",
    ),
    (
        "Cannot allocate memory",
        "Free some memory, or raise its limit (`ulimit -v`, or MemoryMax=)",
    ),
];

impl Unproven {
    /// `remedy` is for a missing feature. A shortage of resources gets its own.
    pub fn new(cause: impl ToString, remedy: impl ToString) -> Self {
        let cause = cause.to_string();
        let shortage = SHORTAGES.iter().find(|(error, _)| cause.contains(error));
        let remedy = shortage.map_or_else(|| remedy.to_string(), |(_, own)| own.to_string());
        Self { cause, remedy }
    }

    fn is_shortage(&self) -> bool {
        SHORTAGES.iter().any(|(_, remedy)| self.remedy == *remedy)
    }
}

/// What no tier closes for a backend that runs as root on the host's files.
pub const ROOT_ON_THE_HOST: &str = "the backend is root on the host's files, so cron, units or SSH keys can start unguarded \
     processes for it. Run it as another user, as `--user NAME` does";
