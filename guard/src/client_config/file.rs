//! A client's configuration file: reading it, changing an entry, and saving with a backup.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use super::clients::Variable;
use super::entry::{Edit, Launch, Layout, ServerEntry};
use super::scopes::Scope;
use super::{Client, Error, Problem, Wrapper, json, recognise, splice, toml, wrap, yaml};

const BYTE_ORDER_MARK: &str = "\u{feff}";

/// One scope of a client's configuration, with the whole text of its file.
///
/// An edit gives a new value and writes nothing. Its text is parsed again, and is refused unless
/// it holds exactly what was asked for. Only [`Self::save`] touches the disk.
pub struct ConfigFile {
    client: Client,
    /// Its path has links resolved, so that a linked file stays linked.
    scope: Scope,
    mark: &'static str,
    text: String,
    entries: Vec<ServerEntry>,
}

impl ConfigFile {
    pub(super) fn read(client: Client, scope: Scope) -> Result<Self, Error> {
        let text = fs::read_to_string(&scope.path).map_err(failed("read", &scope.path))?;
        match text.strip_prefix(BYTE_ORDER_MARK) {
            Some(text) => Self::parse(client, scope, BYTE_ORDER_MARK, text.to_owned()),
            None => Self::parse(client, scope, "", text),
        }
    }

    fn parse(
        client: Client,
        scope: Scope,
        mark: &'static str,
        text: String,
    ) -> Result<Self, Error> {
        let find = match client {
            Client::Codex => toml::entries,
            Client::Goose => yaml::entries,
            _ => json::entries,
        };
        let entries = find(&text, &scope.keys, client.dialect());
        let path = scope.path.clone();
        let entries = entries.map_err(|cause| Error::Syntax { path, cause })?;
        let entries = entries.into_iter().filter_map(|entry| client.server(entry));
        Ok(Self {
            client,
            scope,
            mark,
            text,
            entries: entries.collect(),
        })
    }

    pub fn path(&self) -> &Path {
        &self.scope.path
    }

    pub fn keys(&self) -> &[String] {
        &self.scope.keys
    }

    pub(super) fn is_decisive(&self) -> bool {
        self.scope.is_decisive
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn servers(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|entry| entry.name.as_str())
    }

    /// How the client reaches `server`, and the guard in between, if there is one.
    pub fn launch(&self, server: &str) -> Result<(Option<Wrapper>, Launch), Error> {
        let entry = self.entry(server)?;
        Ok(match Wrapper::split(entry) {
            Some((wrapper, inner)) => (Some(wrapper), inner),
            None => (
                None,
                entry.launch().map_err(|why| self.refusal(server, why))?,
            ),
        })
    }

    pub fn is_guarded(&self, server: &str) -> bool {
        matches!(self.launch(server), Ok((Some(_), _)))
    }

    /// The preset that seems to fit `server`, unless it is guarded already.
    pub fn preset(&self, server: &str) -> Option<&'static str> {
        match self.launch(server) {
            Ok((None, launch)) => recognise::preset_for(&launch),
            _ => None,
        }
    }

    /// Whether the entry only adds settings to one in another of the client's files.
    pub(super) fn only_amends(&self, server: &str) -> bool {
        let launches = |entry: &ServerEntry| {
            entry.lead().is_some() || entry.member(entry.dialect.list()).is_some()
        };
        self.client.merges_entries() && self.entry(server).is_ok_and(|entry| !launches(entry))
    }

    /// The file with `server` behind `wrapper`, in place of any earlier one.
    /// A variable that the entry has already keeps its value.
    pub fn wrapped(&self, server: &str, wrapper: &Wrapper) -> Result<Self, Error> {
        let (earlier, launch) = self.launch(server)?;
        let verdict = match earlier {
            Some(earlier) => earlier.check_replaceable(&launch),
            None => wrap::check_wrappable(self.entry(server)?, &launch),
        };
        verdict.map_err(|why| self.refusal(server, why))?;
        let (command, variables) = wrapper.around(&launch);
        let mut file = self.with_launch(server, &command, None)?;
        for variable in variables.iter().rev() {
            if !file.has_variable(server, variable) {
                self.check_private(server, variable)?;
                file = file.edited(server, Edit::Add(variable))?;
            }
        }
        let is_whole = variables
            .iter()
            .all(|variable| file.has_variable(server, variable));
        match is_whole && file.launch(server)?.1 == launch {
            true => Ok(file),
            false => Err(self.refusal(server, Problem::Layout)),
        }
    }

    /// The file with `server` launched directly again. Edits made since the wrapping stay.
    pub fn unwrapped(&self, server: &str) -> Result<Self, Error> {
        let (Some(wrapper), launch) = self.launch(server)? else {
            return self.with_text(self.text.clone());
        };
        wrapper
            .check_replaceable(&launch)
            .map_err(|why| self.refusal(server, why))?;
        // A backup that differs by nothing but the wrapping has the entry's own spelling too.
        let restores = |backup: &Self| {
            let rewrapped = backup.wrapped(server, &wrapper);
            !backup.is_guarded(server) && rewrapped.is_ok_and(|file| file.text == self.text)
        };
        let backups = self.backup_paths().take_while(|path| path.exists());
        let read = |path| {
            Self::read(
                self.client,
                Scope {
                    path,
                    ..self.scope.clone()
                },
            )
            .ok()
        };
        let mut url_key = None;
        let mut restored = None;
        for backup in backups.filter_map(read) {
            // Where a client has two keys for a URL, they may differ in meaning.
            let entry = backup.entry(server).ok();
            let same = entry.filter(|entry| entry.launch().as_ref() == Ok(&launch));
            url_key = same
                .and_then(|entry| Some(entry.lead()?.key.clone()))
                .or(url_key);
            restored = Some(backup).filter(restores).or(restored);
        }
        if let Some(backup) = restored {
            return self.with_text(backup.text);
        }
        let mut file = self.with_launch(server, &launch, url_key.as_deref())?;
        // A launched server may need a variable that the guard reads too.
        let is_for_guard = |held: &Variable| match launch {
            Launch::Url(_) => wrap::is_read_by_guard(&held.name, true),
            Launch::Command(_) => held.name.starts_with("GUARD_"),
        };
        for variable in self.entry(server)?.variables().filter(is_for_guard) {
            file = file.edited(server, Edit::Remove(&variable))?;
        }
        wrap::check_unwrapped(file.entry(server)?).map_err(|why| self.refusal(server, why))?;
        Ok(file)
    }

    fn has_variable(&self, server: &str, wanted: &Variable) -> bool {
        let entry = self.entry(server);
        entry.is_ok_and(|entry| entry.variables().any(|held| held.name == wanted.name))
    }

    /// A client that has no way to refer to a variable gets the value in its file.
    fn check_private(&self, server: &str, variable: &Variable) -> Result<(), Error> {
        let is_shared = self
            .path()
            .metadata()
            .is_ok_and(|file| file.mode() & 0o044 != 0);
        let is_copied = std::env::var(&variable.name).ok() == variable.value;
        match self.client.needs_values() && is_copied && is_shared {
            true => Err(self.refusal(server, Problem::Readable(variable.name.clone()))),
            false => Ok(()),
        }
    }

    /// Replaces the file with `changed` in one step, and returns the path of the backup.
    pub fn save(&self, changed: &Self) -> Result<PathBuf, Error> {
        let (old, new) = (self.content(), changed.content());
        if fs::read_to_string(self.path()).map_err(failed("read", self.path()))? != old {
            return Err(Error::Raced(self.path().to_owned()));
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
            .and_then(|()| fs::rename(&staged, self.path()));
        if replaced.is_err() {
            let _ = fs::remove_file(&staged);
        }
        replaced
            .map(|()| backup)
            .map_err(failed("write", self.path()))
    }

    /// Creates a file with this one's owner and mode, as it may hold secrets.
    fn write_twin(&self, path: &Path, content: &str) -> io::Result<()> {
        let model = self.path().metadata()?;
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

    fn with_launch(
        &self,
        server: &str,
        wanted: &Launch,
        url_key: Option<&str>,
    ) -> Result<Self, Error> {
        let holds = |entry: &ServerEntry| entry.launch().as_ref() == Ok(wanted);
        let url_key = url_key.unwrap_or(self.client.dialect().urls[0]);
        let changed = match holds(self.entry(server)?) {
            true => self.with_text(self.text.clone())?,
            false => self.edited(server, Edit::Launch { wanted, url_key })?,
        };
        match changed.entry(server).is_ok_and(holds) {
            true => Ok(changed),
            false => Err(self.refusal(server, Problem::Layout)),
        }
    }

    fn edited(&self, server: &str, edit: Edit) -> Result<Self, Error> {
        let entry = self.entry(server)?;
        let text = match entry.layout {
            Layout::Yaml => yaml::edited(&self.text, self.keys(), entry, edit),
            _ => splice::edited(&self.text, entry, edit),
        };
        let changed = text.and_then(|text| self.with_text(text).ok());
        changed.ok_or_else(|| self.refusal(server, Problem::Layout))
    }

    pub(super) fn with_text(&self, text: String) -> Result<Self, Error> {
        Self::parse(self.client, self.scope.clone(), self.mark, text)
    }

    pub(super) fn entry(&self, server: &str) -> Result<&ServerEntry, Error> {
        let mut named = self.entries.iter().filter(|entry| entry.name == server);
        match (named.next(), named.next()) {
            (Some(entry), None) => Ok(entry),
            (None, _) => Err(self.refusal(server, Problem::Missing)),
            _ => Err(self.refusal(server, Problem::Repeated)),
        }
    }

    pub(super) fn refusal(&self, server: &str, problem: Problem) -> Error {
        let (server, path) = (server.to_owned(), self.path().to_owned());
        Error::Entry {
            server,
            path,
            problem,
        }
    }

    fn content(&self) -> String {
        [self.mark, &self.text].concat()
    }

    fn backup_paths(&self) -> impl Iterator<Item = PathBuf> {
        (1..u32::MAX).map(|number| self.sibling(&format!("guard-backup-{number}")))
    }

    fn sibling(&self, extension: &str) -> PathBuf {
        self.path().with_added_extension(extension)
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
