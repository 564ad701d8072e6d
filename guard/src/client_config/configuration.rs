//! All that one client reads from one folder, and which of its entries the client may launch.

use std::path::Path;

use super::scopes::Scope;
use super::{Client, ConfigFile, Error, Problem, wrap};

/// A client's scopes that exist, in order of precedence.
///
/// Several scopes may define one name. Which of them the client launches can depend on what the
/// user trusts or approves later, so every entry down to the first decisive one is a candidate,
/// and a server counts as guarded only if all its candidates are.
pub struct Configuration {
    client: Client,
    pub files: Vec<ConfigFile>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protection {
    Guarded,
    /// This entry runs the guard, but the client may launch another that does not.
    Partly,
    Direct,
    /// Another entry always takes its place.
    Unused,
}

impl Configuration {
    /// A `named` file that is none of the client's usual ones is read in their place.
    pub fn read(client: Client, folder: &Path, named: Option<&Path>) -> Result<Self, Error> {
        let mut scopes = client.scopes(folder);
        scopes.retain_mut(|scope| {
            scope
                .path
                .canonicalize()
                .map(|real| scope.path = real)
                .is_ok()
        });
        if let Some(path) = named.filter(|path| scopes.iter().all(|scope| scope.path != *path)) {
            let scope = |keys: &&[&str]| Scope::new(path.to_owned(), keys, false);
            scopes = client.tables().iter().map(scope).collect();
        }
        let mut files: Vec<ConfigFile> = Vec::new();
        for scope in scopes {
            // In the home folder, the project's file is the user's.
            files.retain(|file| (file.path(), file.keys()) != (&scope.path, &scope.keys));
            files.push(ConfigFile::read(client, scope)?);
        }
        Ok(Self { client, files })
    }

    pub fn defining(&self, server: &str) -> impl Iterator<Item = &ConfigFile> {
        let defines = move |file: &&ConfigFile| file.servers().any(|name| name == server);
        self.files.iter().filter(defines)
    }

    pub fn candidates(&self, server: &str) -> Vec<&ConfigFile> {
        let mut candidates = Vec::new();
        for file in self
            .defining(server)
            .filter(|file| !file.only_amends(server))
        {
            candidates.push(file);
            if file.is_decisive() {
                break;
            }
        }
        candidates
    }

    pub fn protection(&self, file: &ConfigFile, server: &str) -> Protection {
        let candidates = self.candidates(server);
        if !candidates.iter().any(|other| std::ptr::eq(*other, file)) {
            Protection::Unused
        } else if !file.is_guarded(server) {
            Protection::Direct
        } else if candidates.iter().all(|other| other.is_guarded(server)) {
            Protection::Guarded
        } else {
            Protection::Partly
        }
    }

    /// Applies `edit` to each of `chosen`, and returns each file before and after.
    pub fn change<'a>(
        &self,
        server: &str,
        chosen: &[&'a ConfigFile],
        mut edit: impl FnMut(&ConfigFile) -> anyhow::Result<ConfigFile>,
    ) -> anyhow::Result<Vec<(&'a ConfigFile, ConfigFile)>> {
        let mut changes: Vec<(&ConfigFile, ConfigFile)> = Vec::new();
        self.check_merge(server, &changes)?;
        for &file in chosen {
            match changes
                .iter_mut()
                .find(|(old, _)| old.path() == file.path())
            {
                Some((_, new)) => *new = edit(&file.with_text(new.text().to_owned())?)?,
                None => changes.push((file, edit(file)?)),
            }
        }
        self.check_merge(server, &changes)?;
        Ok(changes)
    }

    /// Some clients merge the entries of one name key by key, so an edit to one can change another.
    fn check_merge(
        &self,
        server: &str,
        changes: &[(&ConfigFile, ConfigFile)],
    ) -> Result<(), Error> {
        let files = self
            .defining(server)
            .filter(|_| self.client.merges_entries());
        let files: Vec<_> = files
            .map(|file| {
                let change = changes.iter().find(|(old, _)| old.path() == file.path());
                change.map_or(file, |(_, new)| new)
            })
            .collect();
        for (index, upper) in files.iter().enumerate() {
            for lower in files.iter().skip(index + 1) {
                if wrap::depend_on_each_other(upper.entry(server)?, lower.entry(server)?) {
                    return Err(upper.refusal(server, Problem::Split(lower.path().into())));
                }
            }
        }
        Ok(())
    }
}
