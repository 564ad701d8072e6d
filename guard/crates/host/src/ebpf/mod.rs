//! The eBPF tier. The daemon owns the programs; guards reach them through its socket.

mod adopted;

mod client;
mod containers;
pub mod enclosures;
mod lease;
pub mod protocol;
pub mod requirements;
mod sandbox;

pub use crate::cgroup;
pub use adopted::{check_adoptable, sandbox_adopted, sandbox_cgroup_parent};
pub(super) use client::Joined;
pub use client::{Client, DaemonError, act_on, end_host_domain, host_domains, resume_host_domain};
pub use containers::{by_container_id, with_container_ids};
pub(super) use lease::DomainLease;
pub use lease::seal_policies;

pub use crate::services::RUN_DIR;

pub const SOCKET: &str = "/run/guard/daemon.sock";
/// Holds the pinned maps and links.
pub const PINS: &str = "/sys/fs/bpf/guard";

/// Whether any of guard's programs may be in the kernel. Only root can tell.
pub fn has_pins() -> bool {
    std::path::Path::new(PINS).exists()
}
