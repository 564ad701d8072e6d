//! The names in a workspace that other programs run or trust.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use super::paths::{children, is_within, name_of, outermost, resolve, text_of, values_of};

#[rustfmt::skip]
const NAMES: &[&str] = &[
    // MCP clients and agents
    ".mcp.json", ".agents", ".claude", ".cline", ".codex", ".continue", ".cursor", ".devin",
    ".gemini", ".github", ".goose", ".kiro", ".opencode", ".roo", ".windsurf", "opencode.json",
    "opencode.jsonc",
    // Their instructions
    ".clinerules", ".cursorrules", ".goosehints", ".rules", ".windsurfrules", "AGENTS.md",
    "CLAUDE.md", "GEMINI.md",
    // Gemini CLI gives these variables to the guard that it starts, LD_LIBRARY_PATH included.
    ".env",
    // Editors
    ".devcontainer", ".idea", ".vscode", ".zed",
    // Shells and debuggers
    ".envrc", ".gdbinit", ".lldbinit",
    // Git, beside its own folder
    ".githooks", ".gitmodules", ".husky", ".pre-commit-config.yaml",
];

/// In a repository's own folder. `commondir` would make git take all the others from elsewhere.
const GIT_NAMES: [&str; 4] = ["config", "config.worktree", "commondir", "hooks"];

/// Large, and nobody starts a shell or an editor in them.
const SKIPPED: [&str; 4] = ["node_modules", "__pycache__", "site-packages", "target"];

/// How far below a workspace's root a folder is searched.
const MAX_DEPTH: usize = 3;
/// These bound the time that a launch takes, and the rules that a tier must hold.
const MAX_ENTRIES: usize = 20_000;
const MAX_FOLDERS: usize = 500;
const MAX_NAMES: usize = 512;
const MAX_STEPS: usize = 2_000;

/// The protected names of the workspace folder `root`, which has no link in its path.
pub fn protected_names(root: &Path) -> Vec<PathBuf> {
    outermost(Search::of(root, &[root.to_owned()]).found)
}

/// The protected names of one workspace folder. A backend may have filled that to exhaust the
/// search, so the names at its top and those of its own repository are taken whatever it costs.
pub(super) struct Search<'a> {
    writable: &'a [PathBuf],
    pub found: BTreeSet<PathBuf>,
    /// The first folder that was too much to search.
    pub stopped_at: Option<PathBuf>,
    repositories: Vec<PathBuf>,
    steps: usize,
}

impl<'a> Search<'a> {
    /// It takes only what lies beneath the `writable` folders.
    pub fn of(root: &Path, writable: &'a [PathBuf]) -> Self {
        let mut search = Self {
            writable,
            found: BTreeSet::new(),
            stopped_at: None,
            repositories: Vec::new(),
            steps: 0,
        };
        search.workspace(root);
        search
    }

    /// Counts one step at `place`, and says whether it may be taken.
    fn may_go_on(&mut self, place: &Path) -> bool {
        self.steps += 1;
        let may = self.steps <= MAX_STEPS && self.found.len() <= MAX_NAMES;
        if !may {
            self.stopped_at.get_or_insert_with(|| place.to_owned());
        }
        may
    }

    /// Takes every name at `root`, and those that exist further down.
    fn workspace(&mut self, root: &Path) {
        for name in NAMES {
            self.protect_with_links(&root.join(name));
        }
        // With this, git would take the folder itself for a repository, and read its `config`.
        self.protect(&root.join("HEAD"));
        self.git(root);

        let (mut queue, mut folders, mut entries) = (VecDeque::from([(root.to_owned(), 0)]), 0, 0);
        while let Some((folder, depth)) = queue.pop_front() {
            folders += 1;
            for entry in folder.read_dir().into_iter().flatten().flatten() {
                entries += 1;
                if folders > MAX_FOLDERS || entries > MAX_ENTRIES || self.found.len() > MAX_NAMES {
                    self.stopped_at.get_or_insert(folder);
                    return;
                }
                let path = entry.path();
                match name_of(&path) {
                    ".git" if depth > 0 => self.git(&folder),
                    name if NAMES.contains(&name) && depth > 0 => self.protect_with_links(&path),
                    name if name.starts_with('.') || SKIPPED.contains(&name) => {}
                    _ if depth < MAX_DEPTH && entry.file_type().is_ok_and(|it| it.is_dir()) => {
                        queue.push_back((path, depth + 1));
                    }
                    _ => {}
                }
            }
        }
    }

    /// Takes `path`, each link on the way, and where it leads, which it returns if that exists.
    fn protect(&mut self, path: &Path) -> Option<PathBuf> {
        let resolved = resolve(path);
        for path in resolved.links.iter().chain([&resolved.real]) {
            self.take(path);
        }
        resolved.exists.then_some(resolved.real)
    }

    fn take(&mut self, path: &Path) {
        let is_root = self.writable.iter().any(|root| root == path);
        if is_within(path, self.writable) && !is_root {
            self.found.insert(path.to_owned());
        }
    }

    /// A hook is often a link to a script that lies elsewhere in the workspace.
    fn protect_with_links(&mut self, path: &Path) {
        let entries = self.protect(path).and_then(|real| real.read_dir().ok());
        for entry in entries.into_iter().flatten().flatten().take(MAX_NAMES) {
            if entry.file_type().is_ok_and(|kind| kind.is_symlink()) {
                if !self.may_go_on(path) {
                    return;
                }
                self.protect(&entry.path());
            }
        }
    }

    /// Git must still write its objects, refs and index, so only parts of its folder are taken.
    fn git(&mut self, tree: &Path) {
        let git = tree.join(".git");
        if git.is_dir() {
            return self.repository(&git, tree);
        }
        self.protect(&git);
        if let Some(elsewhere) = text_of(&git).strip_prefix("gitdir:") {
            self.repository(&tree.join(elsewhere.trim()), tree);
        }
    }

    fn repository(&mut self, folder: &Path, tree: &Path) {
        let resolved = resolve(folder);
        resolved.links.iter().for_each(|link| self.take(link));
        let folder = resolved.real;
        if !resolved.exists {
            return self.take(&folder);
        }
        // The top may be a worktree, whose common folder comes second.
        if self.repositories.len() >= 2 && !self.may_go_on(&folder) {
            return;
        }
        if self.repositories.contains(&folder) || !folder.is_dir() {
            return;
        }
        self.repositories.push(folder.clone());
        for name in GIT_NAMES {
            self.protect_with_links(&folder.join(name));
        }
        let config = text_of(&folder.join("config"));
        for hooks in values_of(&config, "hooksPath") {
            if self.may_go_on(tree) {
                self.protect_with_links(&tree.join(hooks));
            }
        }
        for included in values_of(&config, "path") {
            if self.may_go_on(tree) {
                self.protect(&folder.join(included));
            }
        }
        match text_of(&folder.join("commondir")).trim() {
            "" => {}
            common => self.repository(&folder.join(common), tree),
        }
        if is_within(&folder, self.writable) {
            self.repositories_in(&folder.join("modules"), MAX_DEPTH);
            self.repositories_in(&folder.join("worktrees"), 0);
        }
    }

    /// A submodule's name may have slashes.
    fn repositories_in(&mut self, folder: &Path, depth: usize) {
        for child in children(folder) {
            if !self.may_go_on(folder) {
                return;
            }
            if child.join("HEAD").exists() {
                self.repository(&child, &child);
            } else if depth > 0 && !child.is_symlink() {
                self.repositories_in(&child, depth - 1);
            }
        }
    }
}
