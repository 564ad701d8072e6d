//! The folder that holds counters, grants, logs and control sockets.

use std::fs::{DirBuilder, File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

use nix::unistd::{Gid, Uid, User, geteuid, setfsgid, setfsuid};

use crate::file_system;

/// Where root's guards and the daemon keep their state.
pub const SYSTEM_STATE_DIR: &str = "/var/lib/guard";

/// What to do about a state folder on a network file system.
pub const NETWORK_REMEDY: &str = "name a folder on a local disk with --state-dir or \
                                  GUARD_STATE_DIR, and share counts through Redis with --state-dsn";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("neither XDG_STATE_HOME nor HOME is set; name a folder with --state-dir")]
    NoDefault,
    #[error("cannot use the state folder {path}: {cause}; name another with --state-dir")]
    Unusable { path: PathBuf, cause: io::Error },
    #[error(
        "other users can write to the state folder {0}; run `chmod go-w` on it, \
         or name another with --state-dir"
    )]
    Shared(PathBuf),
}

/// An existing state folder, by its canonical path, that only its owner can change.
///
/// Root may work on a user's folder. Everything that opens, creates, renames or removes a file
/// in it must then run inside [`Self::as_owner`]. What root creates there belongs to the user,
/// and a link that the user plants leads only to what the user could reach anyway.
#[derive(Clone, Debug)]
pub struct StateDir {
    path: PathBuf,
    /// Kept open, so that no later folder can have the same inode.
    opened: Arc<File>,
    /// Set where this process is root and the folder is a user's.
    owner: Option<Owner>,
}

impl StateDir {
    /// Opens `chosen`, or the user's default, creating it if needed. A folder that root creates
    /// below one of a user's is that user's, and root refuses one there that is not, since the
    /// user could swap it at any moment. One that holds root's log already opens with a warning.
    /// So does one on a network file system, where many users have their homes.
    pub fn open(chosen: Option<&Path>) -> Result<Self, Error> {
        let path = match chosen {
            Some(path) => path.to_owned(),
            None => default_path().ok_or(Error::NoDefault)?,
        };
        match std::path::absolute(&path).and_then(|path| Self::open_absolute(&path)) {
            Ok((state, mode)) if mode & 0o022 != 0 => Err(Error::Shared(state.path)),
            Ok((state, _)) => {
                if let Some(danger) = state.network_danger() {
                    // The daemon opens its folder at each sweep.
                    static WARNING: Once = Once::new();
                    WARNING.call_once(|| log::error!("warning: {danger}; {NETWORK_REMEDY}"));
                }
                Ok(state)
            }
            Err(cause) => Err(Error::Unusable { path, cause }),
        }
    }

    fn open_absolute(given: &Path) -> io::Result<(Self, u32)> {
        let controller = first_user_on(given);
        if !given.is_dir() {
            act_as(controller, || create_private_dir(given))?;
        }
        let path = given.canonicalize()?;
        let opened = File::open(&path)?;
        let folder = opened.metadata()?;
        if let Some(Owner { uid, .. }) = controller.or_else(|| first_user_on(&path))
            && uid.as_raw() != folder.uid()
        {
            let danger = format!(
                "uid {uid} controls a link or a folder on the way to {}, which is not that \
                 user's; name it by another path, move it, or `chown -hR` it to that user",
                path.display()
            );
            // Earlier releases made such folders, and what they stored must still open.
            let key = path.join("log.key").symlink_metadata();
            let holds_roots_log = key.is_ok_and(|key| key.is_file() && key.uid() == 0);
            if path != given || folder.uid() != 0 || !holds_roots_log {
                return Err(io::Error::other(danger));
            }
            log::error!("warning: {danger}");
        }
        let owner = Owner::of(&folder);
        if let Some(owner) = owner {
            owner.check(&path)?;
        }
        let opened = Arc::new(opened);
        let state = Self {
            path,
            opened,
            owner,
        };
        Ok((state, folder.mode()))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Why the folder is unsafe, if it is on a network file system. The journal and the log rely on
    /// atomic appends, and SQLite on locks and shared memory, which hold only within one kernel.
    pub fn network_danger(&self) -> Option<String> {
        let name = self.as_owner(|| file_system::network_name(&self.opened))?;
        Some(format!(
            "the state folder {} is on {name}, a network file system, where guards on two hosts \
             can exceed limits and damage the counts, the pins and the log",
            self.path.display()
        ))
    }

    /// The user on whose folder this process works as root.
    pub fn user(&self) -> Option<u32> {
        self.owner.map(|owner| owner.uid.as_raw())
    }

    /// Whether the path still names the folder that was opened.
    pub fn is_in_place(&self) -> bool {
        let both = self.opened.metadata().ok().zip(self.path.metadata().ok());
        both.is_some_and(|(opened, named)| is_same_file(&opened, &named))
    }

    /// Creates the folder `name` in the state folder, and that too if it was removed. It refuses
    /// a replacement that belongs to someone else, or that others can write to.
    pub fn create_subfolder(&self, name: &str) -> io::Result<PathBuf> {
        let path = self.path.join(name);
        self.as_owner(|| {
            create_private_dir(&self.path)?;
            let now = self.path.symlink_metadata()?;
            if !self.is_in_place()
                && (now.uid() != self.opened.metadata()?.uid() || now.mode() & 0o022 != 0)
            {
                let why = "the state folder was replaced by one that another user can change";
                return Err(io::Error::other(why));
            }
            create_private_dir(&path)
        })?;
        Ok(path)
    }

    /// Runs `work` with the file-system rights of the folder's owner. It changes only the calling
    /// thread, so `work` must start no thread and no process. Unless root works on a user's
    /// folder, it costs nothing.
    pub fn as_owner<T>(&self, work: impl FnOnce() -> T) -> T {
        act_as(self.owner, work)
    }
}

#[derive(Clone, Copy, Debug)]
struct Owner {
    uid: Uid,
    gid: Gid,
}

/// How the names start that an earlier release, run by root, may have left in a user's folder.
const ROOTS_LEFTOVERS: [&str; 5] = ["counters.", "grants.", "log", "pins.", "run"];

impl Owner {
    /// `None` unless this process is root and `file` is a user's.
    fn of(file: &Metadata) -> Option<Self> {
        let uid = Uid::from_raw(file.uid());
        (geteuid().is_root() && !uid.is_root()).then(|| {
            let user = User::from_uid(uid).ok().flatten();
            let gid = user.map_or(Gid::from_raw(file.gid()), |user| user.gid);
            Self { uid, gid }
        })
    }

    /// `setfsuid` reports no failure, as for a uid that the user namespace does not map.
    fn can_be_assumed(self) -> bool {
        act_as(Some(self), || {
            (setfsuid(self.uid), setfsgid(self.gid)) == (self.uid, self.gid)
                && rustix::process::getgroups().is_ok_and(|groups| groups.is_empty())
        })
    }

    /// Whether root can work on this user's `folder`. It gives no file away itself, since the user
    /// can rename any file of root's that lies in a folder of theirs.
    fn check(self, folder: &Path) -> io::Result<()> {
        let (uid, gid) = (self.uid, self.gid);
        if !self.can_be_assumed() {
            let why = format!("this process may not act as its owner, uid {uid}");
            return Err(io::Error::other(why));
        }
        for entry in act_as(Some(self), || folder.read_dir())?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if ROOTS_LEFTOVERS.iter().any(|start| name.starts_with(start))
                && entry.metadata().is_ok_and(|file| file.uid() == 0)
            {
                return Err(io::Error::other(format!(
                    "it is uid {uid}'s, but {name:?} in it is root's; if a guard left that, \
                     `chown -hR {uid}:{gid}` the folder"
                )));
            }
        }
        Ok(())
    }
}

/// Leaving root's file-system uid also clears the capabilities that override file permissions.
fn act_as<T>(owner: Option<Owner>, work: impl FnOnce() -> T) -> T {
    struct Restore(Uid, Gid, Vec<rustix::process::Gid>);
    impl Drop for Restore {
        fn drop(&mut self) {
            setfsuid(self.0);
            setfsgid(self.1);
            let _ = rustix::thread::set_thread_groups(&self.2);
        }
    }
    let _restore = owner.map(|owner| {
        let groups = rustix::process::getgroups().unwrap_or_default();
        // `Owner::can_be_assumed` has seen these calls work.
        let _ = rustix::thread::set_thread_groups(&[]);
        Restore(setfsuid(owner.uid), setfsgid(owner.gid), groups)
    });
    work()
}

/// For root, the user who owns the first step of `path` that is not root's, and so controls where
/// the rest leads.
fn first_user_on(path: &Path) -> Option<Owner> {
    let steps: Vec<_> = path.ancestors().collect();
    let owner = |step: &Path| Owner::of(&step.symlink_metadata().ok()?);
    let mut owners = steps.into_iter().rev().filter_map(owner);
    owners.find(|owner| owner.can_be_assumed())
}

fn is_same_file(a: &Metadata, b: &Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

/// Creates `path` and its missing parents with mode 0700.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn remove_if_there(path: &Path) -> io::Result<()> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

fn default_path() -> Option<PathBuf> {
    if geteuid().is_root() {
        return Some(SYSTEM_STATE_DIR.into());
    }
    Some(xdg_dir("XDG_STATE_HOME", ".local/state")?.join("guard"))
}

/// The base folder that `variable` names. The XDG specification ignores relative values.
pub fn xdg_dir(variable: &str, under_home: &str) -> Option<PathBuf> {
    let absolute = |name| Some(PathBuf::from(std::env::var_os(name)?)).filter(|p| p.is_absolute());
    absolute(variable).or_else(|| Some(absolute("HOME")?.join(under_home)))
}
