//! The daemon's unit.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};

use super::change::{Change, Plan};
use super::root::{Root, plain};

const PACKAGED_TEXT: &str = include_str!("../../../packaging/guard.service");
const PACKAGED_START: &str = "ExecStart=/usr/bin/guard ";
const PACKAGED: [&str; 3] = [
    "/usr/lib/systemd/system/guard.service",
    "/usr/local/lib/systemd/system/guard.service",
    "/lib/systemd/system/guard.service",
];
const UNIT: &str = "/etc/systemd/system/guard.service";
/// Says that a unit which is not ours was enabled by us.
const ENABLED_NOTE: &str = "/etc/systemd/system/guard.service.d/doctor.conf";
const ENABLED: &str = "/etc/systemd/system/multi-user.target.wants/guard.service";
/// Root must not run at each boot what a user, and so a backend, can replace.
const COPY: &str = "/usr/local/lib/guard/guard";
const RELOAD: &[&str] = &["systemctl", "daemon-reload"];

/// Whether a package or the operator has provided a unit.
pub(super) fn is_installed(root: &Root) -> bool {
    root.is_foreign(UNIT) || PACKAGED.iter().any(|unit| root.has(unit))
}

/// The daemon is started only if `bpf` `is_active`, and otherwise by the next boot.
pub(super) fn fix(root: &Root, program: &Path, is_active: bool, plan: &mut Plan) -> Result<()> {
    let mut change = Change::new("Run the daemon at each boot, which gives users the ebpf tier.");
    let is_enabled = root.has(ENABLED);
    if !is_installed(root) || root.own(UNIT).is_some() {
        let in_place = plain(program).filter(|_| root.is_live() && is_the_systems(program));
        let unread = || format!("cannot read {}", program.display());
        if in_place.is_none()
            && root.bytes(COPY).ok() != Some(std::fs::read(program).with_context(unread)?)
        {
            if root.has(COPY) && root.own(UNIT).is_none() && plan.is_kept_from(root, COPY) {
                return Ok(());
            }
            change.copy(COPY, program.to_owned());
        }
        let folders = Path::new(COPY).ancestors().filter(|it| it.exists());
        let mut open = folders.filter(|it| in_place.is_none() && root.is_live() && !is_roots(it));
        if let Some(folder) = open.next() {
            plan.by_hand.push(format!(
                "Root would run the daemon from beneath {0}, which others can change. Install the \
                 package, or run `sudo chown root: {0}` and `sudo chmod go-w {0}`, and run this again.",
                folder.display()
            ));
            return Ok(());
        }
        let start = format!("ExecStart=\"{}\" ", in_place.unwrap_or(COPY));
        change.write(root, UNIT, &PACKAGED_TEXT.replace(PACKAGED_START, &start));
    } else if !is_enabled && !plan.is_kept_from(root, ENABLED_NOTE) {
        change.write(root, ENABLED_NOTE, "# That command enabled this unit.\n");
    }
    let has_changed = !change.is_empty();
    if has_changed {
        change.run(RELOAD);
        change.recover_by(RELOAD);
    }
    if is_active && (has_changed || !root.has(guard_host::ebpf::SOCKET)) {
        change.run(&["systemctl", "restart", "guard.service"]);
        if !is_enabled {
            // It would otherwise be started again and again.
            change.recover_by(&["systemctl", "stop", "guard.service"]);
        }
    }
    if !is_enabled {
        change.run(&["systemctl", "enable", "guard.service"]);
    }
    plan.add(change);
    Ok(())
}

pub(super) fn undo(root: &Root, plan: &mut Plan) {
    let [has_unit, has_note] = [UNIT, ENABLED_NOTE].map(|file| root.own(file).is_some());
    if !has_unit && !has_note {
        return;
    }
    let mut change = Change::new("Take the daemon away. Domains that run stay confined.");
    change.run(&["systemctl", "disable", "--now", "guard.service"]);
    let has_copy = has_unit && root.has(COPY);
    for (file, is_there) in [(UNIT, has_unit), (COPY, has_copy), (ENABLED_NOTE, has_note)] {
        if is_there {
            change.remove(file);
        }
    }
    change.run(RELOAD);
    plan.add(change);
}

/// Whether it is there early in a boot, and only root can replace it.
fn is_the_systems(program: &Path) -> bool {
    program.starts_with("/usr") && program.ancestors().all(is_roots)
}

fn is_roots(path: &Path) -> bool {
    (path.metadata()).is_ok_and(|it| it.uid() == 0 && it.mode() & 0o022 == 0)
}
