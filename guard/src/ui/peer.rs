//! Finds out which process is at the other end of a connection on loopback.
//!
//! A link's secrecy is not enough. A click on it puts it on a command line, where a backend can read
//! it before the browser has started. So a code counts only from a process that is seen to be the
//! operator's and outside every domain. One that hides its descriptors is not seen, and is refused.

use std::collections::HashSet;
use std::net::SocketAddr;

use procfs::process::{FDTarget, all_processes};

use guard_gate::control::ask_daemon;
use guard_os::process::{Process, proc_entry};
use guard_os::state::StateDir;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0} is inside a domain, and a backend may never use the console")]
    InDomain(Process),
    #[error(
        "the process that connects is another user's, or cannot be seen from here, so a backend \
         may have taken the link. Paste the next link instead of clicking it. Only if your browser \
         is on another machine, start `guard ui` with --forwarded"
    )]
    Unseen,
    #[error("the process that connects cannot be checked: {0}")]
    Unchecked(String),
}

/// Checks the process that has connected from `peer` to `own`.
pub async fn check(state: &StateDir, peer: SocketAddr, own: SocketAddr) -> Result<(), Refusal> {
    let unchecked = |cause: &dyn std::error::Error| Refusal::Unchecked(cause.to_string());
    let holders = tokio::task::spawn_blocking(move || holders(peer, own)).await;
    let holders = holders.map_err(|cause| unchecked(&cause))?;
    // An adopted domain has no keeper. Its members are listed after the holders, which are then
    // shown to be alive, so none has joined in between.
    let domains = ask_daemon(guard_host::host_domains()).await;
    let domains = domains.map_err(|cause| unchecked(&cause))?;
    let members = domains.iter().flat_map(|domain| &domain.members);
    let members: HashSet<_> = members.map(|member| member.process.pid).collect();
    let sudoer = std::env::var("SUDO_UID")
        .ok()
        .and_then(|uid| uid.parse().ok());
    let own_uid = nix::unistd::geteuid().as_raw();
    let operators = [
        Some(0),
        Some(own_uid),
        state.user(),
        sudoer.filter(|_| own_uid == 0),
    ];
    let mut verdict = if holders.is_empty() {
        Err(Refusal::Unseen)
    } else {
        Ok(())
    };
    for holder in holders {
        match is_in_a_domain(holder.pid, &members) {
            Some(true) => return Err(Refusal::InDomain(holder)),
            Some(false) if operators.contains(&Some(holder.uid)) => {}
            _ => verdict = Err(Refusal::Unseen),
        }
    }
    verdict
}

/// The processes that hold the other end of the connection, among those that can be looked at.
fn holders(peer: SocketAddr, own: SocketAddr) -> Vec<Process> {
    let is = |found: SocketAddr, wanted: SocketAddr| {
        (found.ip().to_canonical(), found.port()) == (wanted.ip(), wanted.port())
    };
    let tables = [procfs::net::tcp(), procfs::net::tcp6()];
    let mut sockets = tables.into_iter().flatten().flatten();
    let Some(socket) = sockets.find(|it| is(it.local_address, peer) && is(it.remote_address, own))
    else {
        return Vec::new();
    };
    let holds = |process: &procfs::process::Process| {
        let mut descriptors = process.fd().into_iter().flatten().flatten();
        descriptors.any(|it| matches!(it.target, FDTarget::Socket(inode) if inode == socket.inode))
    };
    let holders = all_processes()
        .into_iter()
        .flatten()
        .flatten()
        .filter(holds);
    (holders.filter_map(|process| Process::with_pid(process.pid.cast_unsigned()))).collect()
}

/// A keeper inherits every orphan of its backend, so it stays an ancestor of each. `None` if a
/// process on the way has ended, or its cgroup cannot be read.
fn is_in_a_domain(mut pid: u32, members: &HashSet<u32>) -> Option<bool> {
    let is_enclosed = guard_host::ebpf::enclosures::has_process(pid).ok();
    if is_enclosed == Some(true) {
        return is_enclosed;
    }
    while pid > 1 {
        if members.contains(&pid) || guard_host::is_keeper(pid)? {
            return Some(true);
        }
        pid = proc_entry(pid)?.stat().ok()?.ppid.cast_unsigned();
    }
    is_enclosed
}
