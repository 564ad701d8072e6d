//! The eBPF tier. The daemon owns the programs; guards reach them through its socket.

mod cgroup;
mod client;
mod lease;
pub mod protocol;
mod requirements;

pub(super) use client::join;
pub use client::{Client, DaemonError, host_domains};
pub(super) use lease::Lease;

/// Holds the daemon's socket and its records. Like the pins, it lasts until the next boot.
pub const RUN_DIR: &str = "/run/guard";
const SOCKET: &str = "/run/guard/daemon.sock";
