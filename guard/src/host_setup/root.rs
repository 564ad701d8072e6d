//! The files of the system that is being set up.

use std::fs::{DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use guard_os::state::remove_if_there;

/// Begins each file that is written. It is a stored format: later releases must know it too.
pub const MARK: &str = "# Written by `guard doctor --fix`, and removed by `guard doctor --undo`.\n";

/// Root runs nothing from the caller's own PATH.
pub(super) const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// The running system, or another below a folder. Paths are given as that system sees them.
pub struct Root(PathBuf);

impl Root {
    pub fn at(folder: &Path) -> io::Result<Self> {
        let real = folder.canonicalize()?;
        match real.join("etc").is_dir() {
            true => Ok(Self(real)),
            false => Err(io::Error::other("it has no folder etc")),
        }
    }

    /// Only the running system's commands can be run.
    pub fn is_live(&self) -> bool {
        self.0 == Path::new("/")
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.join(name.trim_start_matches('/'))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.path(name).symlink_metadata().is_ok()
    }

    pub(super) fn has_program(&self, name: &str) -> bool {
        (PATH.split(':')).any(|folder| self.has(&format!("{folder}/{name}")))
    }

    pub(super) fn bytes(&self, name: &str) -> io::Result<Vec<u8>> {
        std::fs::read(self.path(name))
    }

    /// The content that a change would replace. A link could lead out of the root, to a secret.
    pub(super) fn replaced_bytes(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        match self.path(name).symlink_metadata() {
            Ok(found) if found.is_file() => self.bytes(name).map(Some),
            Ok(_) => Err(io::Error::other("it is no regular file; move it away")),
            Err(_) => Ok(None),
        }
    }

    pub(super) fn read(&self, name: &str) -> Option<String> {
        Some(String::from_utf8_lossy(&self.bytes(name).ok()?).into_owned())
    }

    /// What follows the mark, if the file is one of ours.
    pub(super) fn own(&self, name: &str) -> Option<String> {
        self.read(name)?.strip_prefix(MARK).map(str::to_owned)
    }

    pub(super) fn is_foreign(&self, name: &str) -> bool {
        self.has(name) && self.own(name).is_none()
    }

    /// The fields of the line for `name` in a file such as /etc/group.
    pub(super) fn entry(&self, file: &str, name: &str) -> Option<Vec<String>> {
        let text = self.read(file)?;
        let line = text.lines().find(|it| it.split(':').next() == Some(name))?;
        Some(line.split(':').map(str::to_owned).collect())
    }

    pub fn has_user(&self, name: &str) -> bool {
        let is_known = || nix::unistd::User::from_name(name).is_ok_and(|user| user.is_some());
        let is_one_word = name
            .chars()
            .all(|c| c.is_alphanumeric() || "._-@".contains(c));
        is_one_word
            && !name.starts_with('-')
            && (self.entry("/etc/passwd", name).is_some() || self.is_live() && is_known())
    }

    /// Puts a whole file in place at once, or with no `content` removes it.
    pub(super) fn replace(&self, name: &str, content: Option<&[u8]>, mode: u32) -> io::Result<()> {
        let path = self.path(name);
        let folder = path.parent().unwrap_or(&self.0);
        let existing = folder.ancestors().find_map(|it| it.canonicalize().ok());
        if !existing.is_some_and(|real| real.starts_with(&self.0)) {
            return Err(io::Error::other("a link on the way leads out of the root"));
        }
        let Some(content) = content else {
            remove_if_there(&path)?;
            if (folder.file_name()).is_some_and(|it| it.as_encoded_bytes().starts_with(b"guard")) {
                // It stays if someone else has put a file there.
                let _ = std::fs::remove_dir(folder);
            }
            return Ok(());
        };
        DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(folder)?;
        let unfinished = folder.join(".guard-unfinished");
        remove_if_there(&unfinished)?;
        let mut file = File::create_new(&unfinished)?;
        let written = (file.set_permissions(Permissions::from_mode(mode)))
            .and_then(|()| file.write_all(content))
            .and_then(|()| file.sync_all())
            .and_then(|()| std::fs::rename(&unfinished, path));
        written.and(remove_if_there(&unfinished))
    }
}

/// The path as text, if it means the same in a unit and in an AppArmor profile as it does here.
pub(super) fn plain(path: &Path) -> Option<&str> {
    let is_plain = |c: char| c.is_alphanumeric() || "/._-+ ".contains(c);
    path.to_str().filter(|text| text.chars().all(is_plain))
}
