//! Tells any user which cgroups are domains', without the daemon.
//!
//! The daemon's list shows a user only their own domains, and only while it runs. So it also keeps
//! an empty file for each domain's cgroup, named by the cgroup's id. Domains cannot reach those.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::cgroup::Cgroup;
use crate::services::RUN_DIR;

fn folder() -> PathBuf {
    Path::new(RUN_DIR).join("cgroups")
}

/// For the daemon, before the kernel hears of the cgroup.
pub fn publish(cgroup: u64) -> io::Result<()> {
    std::fs::create_dir_all(folder())?;
    std::fs::set_permissions(folder(), Permissions::from_mode(0o711))?;
    File::create(folder().join(cgroup.to_string())).map(drop)
}

pub fn withdraw(cgroup: u64) -> io::Result<()> {
    guard_os::state::remove_if_there(&folder().join(cgroup.to_string()))
}

/// Whether `pid` is in or beneath the cgroup of some user's domain.
pub fn has_process(pid: u32) -> io::Result<bool> {
    if !folder().try_exists()? {
        return Ok(false);
    }
    for cgroup in Cgroup::of_process(pid)?.lineage_ids() {
        if folder().join(cgroup.to_string()).try_exists()? {
            return Ok(true);
        }
    }
    Ok(false)
}
