//! A client's configuration file: reading it, changing an entry, and saving with a backup.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use super::entry::{Entry, Launch};
use super::{Client, Error, Problem, Wrapper, json, toml, wrap};

const BYTE_ORDER_MARK: &str = "\u{feff}";

pub struct ConfigFile {
    client: Client,
    /// With links resolved, so that a linked file stays linked.
    path: PathBuf,
    mark: &'static str,
    text: String,
    entries: Vec<Entry>,
}

impl ConfigFile {
    pub fn read(client: Client, path: &Path) -> Result<Self, Error> {
        let path = path.canonicalize().map_err(failed("read", path))?;
        let text = fs::read_to_string(&path).map_err(failed("read", &path))?;
        let (mark, text) = match text.strip_prefix(BYTE_ORDER_MARK) {
            Some(text) => (BYTE_ORDER_MARK, text.to_owned()),
            None => ("", text),
        };
        Self::parse(client, path, mark, text)
    }

    fn parse(
        client: Client,
        path: PathBuf,
        mark: &'static str,
        text: String,
    ) -> Result<Self, Error> {
        let entries = if client == Client::Codex {
            toml::entries
        } else {
            json::entries
        };
        match entries(&text, client.servers_key()) {
            Ok(entries) => Ok(Self {
                client,
                path,
                mark,
                text,
                entries,
            }),
            Err(cause) => Err(Error::Syntax { path, cause }),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn servers(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|entry| entry.name.as_str())
    }

    /// How the client reaches `server`, and the guard in between, if there is one.
    pub fn launch(&self, server: &str) -> Result<(Option<Wrapper>, Launch), Error> {
        let launch = self.entry(server)?.launch().map_err(about(server))?;
        Ok(match Wrapper::split(&launch) {
            Some((wrapper, inner)) => (Some(wrapper), inner),
            None => (None, launch),
        })
    }

    /// The file with `server` behind `wrapper`, in place of any earlier one.
    pub fn wrapped(&self, server: &str, wrapper: &Wrapper) -> Result<Self, Error> {
        let (earlier, launch) = self.launch(server)?;
        if earlier.is_none() {
            wrap::check_wrappable(self.entry(server)?).map_err(about(server))?;
        }
        self.with_launch(server, &wrapper.around(&launch))
    }

    /// The file with `server` launched directly again. Edits made since the wrapping stay.
    pub fn unwrapped(&self, server: &str) -> Result<Self, Error> {
        let (wrapper, launch) = self.launch(server)?;
        // A backup that differs by nothing but the wrapping has the entry's own spelling too.
        let restores = |backup: &Self| {
            let rewrapped = wrapper
                .as_ref()
                .and_then(|wrapper| backup.wrapped(server, wrapper).ok());
            matches!(backup.launch(server), Ok((None, _)))
                && rewrapped.is_some_and(|file| file.text == self.text)
        };
        let backups = self.backup_paths().take_while(|path| path.exists());
        let backup = backups
            .filter_map(|path| Self::read(self.client, &path).ok())
            .filter(restores)
            .last();
        match backup {
            Some(backup) => self.with_text(backup.text),
            None => self.with_launch(server, &launch),
        }
    }

    /// Replaces the file with `changed` in one step, and returns the path of the backup.
    pub fn save(&self, changed: &Self) -> Result<PathBuf, Error> {
        let (old, new) = (self.content(), changed.content());
        if fs::read_to_string(&self.path).map_err(failed("read", &self.path))? != old {
            return Err(Error::Raced(self.path.clone()));
        }
        let backup = self
            .backup_paths()
            .find(|path| path.symlink_metadata().is_err())
            .unwrap_or_default();
        self.write_twin(&backup, &old)
            .map_err(failed("write", &backup))?;
        let staged = self.sibling(&format!("guard-{}", std::process::id()));
        let replaced = self
            .write_twin(&staged, &new)
            .and_then(|()| fs::rename(&staged, &self.path));
        if replaced.is_err() {
            let _ = fs::remove_file(&staged);
        }
        replaced
            .map(|()| backup)
            .map_err(failed("write", &self.path))
    }

    /// Creates a file with this one's owner and mode, as it may hold secrets.
    fn write_twin(&self, path: &Path, content: &str) -> io::Result<()> {
        let model = self.path.metadata()?;
        let mut file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)?;
        fchown(&file, Some(model.uid()), Some(model.gid()))?;
        file.set_permissions(model.permissions())?;
        file.write_all(content.as_bytes())?;
        file.sync_all()
    }

    /// The result is parsed again, and must hold exactly what was asked for.
    fn with_launch(&self, server: &str, wanted: &Launch) -> Result<Self, Error> {
        let entry = self.entry(server)?;
        let holds = |entry: &Entry| entry.launch().as_ref() == Ok(wanted);
        let text = if holds(entry) {
            Some(self.text.clone())
        } else {
            wrap::rewrite(&self.text, entry, wanted)
        };
        text.and_then(|text| self.with_text(text).ok())
            .filter(|changed| changed.entry(server).is_ok_and(holds))
            .ok_or_else(|| about(server)(Problem::Layout))
    }

    fn with_text(&self, text: String) -> Result<Self, Error> {
        Self::parse(self.client, self.path.clone(), self.mark, text)
    }

    fn entry(&self, server: &str) -> Result<&Entry, Error> {
        let mut named = self.entries.iter().filter(|entry| entry.name == server);
        match (named.next(), named.next()) {
            (Some(entry), None) => Ok(entry),
            (None, _) => Err(about(server)(Problem::Missing)),
            _ => Err(about(server)(Problem::Repeated)),
        }
    }

    fn content(&self) -> String {
        [self.mark, &self.text].concat()
    }

    fn backup_paths(&self) -> impl Iterator<Item = PathBuf> {
        (1..u32::MAX).map(|number| self.sibling(&format!("guard-backup-{number}")))
    }

    fn sibling(&self, extension: &str) -> PathBuf {
        self.path.with_added_extension(extension)
    }
}

fn failed(operation: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error + use<> {
    let path = path.to_owned();
    move |cause| Error::Io {
        operation,
        path,
        cause,
    }
}

fn about(server: &str) -> impl FnOnce(Problem) -> Error {
    move |problem| Error::Entry {
        server: server.to_owned(),
        problem,
    }
}
