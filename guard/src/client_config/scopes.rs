//! Where each client looks for servers on Linux.

use std::path::{Path, PathBuf};

use guard_os::state::xdg_dir;

use super::Client;

/// One table of servers that a client may read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    pub path: PathBuf,
    /// The keys that lead to the table.
    pub keys: Vec<String>,
    /// Whether a server here always hides those of the same name in later scopes. For most scopes
    /// that depends on trust, approval or a profile, which can change at the next launch.
    pub is_decisive: bool,
}

impl Scope {
    pub(super) fn new(path: PathBuf, keys: &[&str], is_decisive: bool) -> Self {
        Self {
            path,
            keys: keys.iter().map(|key| (*key).to_owned()).collect(),
            is_decisive,
        }
    }
}

/// Collects the scopes of one client, each after those that take precedence over it.
struct Search<'a> {
    client: Client,
    /// Where the client is started.
    folder: &'a Path,
    repository: Option<&'a Path>,
    scopes: Vec<Scope>,
}

impl<'a> Search<'a> {
    fn table(&mut self, path: Option<PathBuf>, keys: &[&str], is_decisive: bool) {
        (self.scopes).extend(path.map(|path| Scope::new(path, keys, is_decisive)));
    }

    /// A file whose servers the client may pass over for those of a later one.
    fn possible(&mut self, path: impl Into<Option<PathBuf>>) {
        self.file(path.into(), false);
    }

    fn decisive(&mut self, path: impl Into<Option<PathBuf>>) {
        self.file(path.into(), true);
    }

    fn file(&mut self, path: Option<PathBuf>, is_decisive: bool) {
        for keys in self.client.tables() {
            self.table(path.clone(), keys, is_decisive);
        }
    }

    /// From the folder up to the repository's root or, outside a repository, up to `otherwise`.
    fn upwards(&self, otherwise: &'a Path) -> Vec<&'a Path> {
        let top = self.repository.unwrap_or(otherwise);
        (self.folder.ancestors().take_while(|up| up.starts_with(top))).collect()
    }

    /// The path in a variable, which may be relative.
    fn named(&self, variable: &str) -> Option<PathBuf> {
        let path = std::env::var_os(variable).filter(|path| !path.is_empty())?;
        Some(self.folder.join(path))
    }

    fn claude_code(&mut self) {
        let user = under("CLAUDE_CONFIG_DIR", "", ".claude.json");
        let project = self
            .repository
            .map_or(self.folder.to_owned(), main_worktree);
        self.decisive(PathBuf::from("/etc/claude-code/managed-mcp.json"));
        // `claude mcp add` files a server under the repository, if there is one.
        for key in [self.folder, &project] {
            let keys = ["projects", &key.to_string_lossy(), "mcpServers"];
            self.table(user.clone(), &keys, key == project);
        }
        for up in self.folder.ancestors() {
            self.possible(up.join(".mcp.json"));
        }
        self.decisive(user);
    }

    fn cursor(&mut self) {
        self.possible(self.folder.join(".cursor/mcp.json"));
        self.decisive(home(".cursor/mcp.json"));
    }

    fn vscode(&mut self) {
        self.possible(self.folder.join(".vscode/mcp.json"));
        self.table(Some(self.folder.join(".mcp.json")), &["mcpServers"], false);
        self.possible(config("Code/User/mcp.json"));
        let profiles = config("Code/User/profiles").and_then(|all| all.read_dir().ok());
        for profile in profiles.into_iter().flatten().flatten() {
            self.possible(profile.path().join("mcp.json"));
        }
        self.table(copilot_user(), &["mcpServers"], false);
    }

    fn codex(&mut self) {
        self.decisive(PathBuf::from("/etc/codex/managed_config.toml"));
        for up in self.upwards(self.folder) {
            self.possible(up.join(".codex/config.toml"));
        }
        self.decisive(under("CODEX_HOME", ".codex", "config.toml"));
        self.decisive(PathBuf::from("/etc/codex/config.toml"));
    }

    fn gemini(&mut self) {
        let system = self.named("GEMINI_CLI_SYSTEM_SETTINGS_PATH");
        let system = system.unwrap_or_else(|| "/etc/gemini-cli/settings.json".into());
        let defaults = self.named("GEMINI_CLI_SYSTEM_DEFAULTS_PATH");
        let defaults = defaults.unwrap_or_else(|| system.with_file_name("system-defaults.json"));
        self.decisive(system);
        self.possible(self.folder.join(".gemini/settings.json"));
        self.decisive(under("GEMINI_CLI_HOME", "", ".gemini/settings.json"));
        self.decisive(defaults);
    }

    fn opencode(&mut self) {
        let project = self.upwards(Path::new("/"));
        let mut folders = vec![PathBuf::from("/etc/opencode")];
        folders.extend(self.named("OPENCODE_CONFIG_DIR"));
        folders.extend(home(".opencode"));
        folders.extend(project.iter().rev().map(|up| up.join(".opencode")));
        folders.extend(project.iter().map(PathBuf::from));
        for folder in folders {
            self.possible(folder.join("opencode.jsonc"));
            self.possible(folder.join("opencode.json"));
        }
        self.possible(self.named("OPENCODE_CONFIG"));
        for file in ["opencode.jsonc", "opencode.json", "config.json"] {
            self.possible(config(&format!("opencode/{file}")));
        }
    }

    fn copilot(&mut self) {
        for up in self.upwards(self.folder) {
            self.possible(up.join(".mcp.json"));
            self.possible(up.join(".github/mcp.json"));
        }
        self.table(copilot_user(), &["mcpServers"], true);
    }

    /// Windsurf's later releases are called Devin Desktop, and its editor plugins have their own file.
    fn windsurf(&mut self) {
        for up in self.upwards(self.folder) {
            for file in ["mcp_config.local", "mcp_config", "config.local", "config"] {
                self.possible(up.join(format!(".devin/{file}.json")));
            }
        }
        self.possible(config("devin/mcp_config.json"));
        self.possible(config("devin/config.json"));
        self.possible(home(".codeium/windsurf/mcp_config.json"));
        self.possible(home(".codeium/mcp_config.json"));
    }

    fn zed(&mut self) {
        self.possible(self.folder.join(".zed/settings.json"));
        self.possible(config("zed/settings.json"));
        self.possible(config("zed/global_settings.json"));
    }

    fn cline(&mut self) {
        const FILE: &str = "settings/cline_mcp_settings.json";
        let data = (self.named("CLINE_DATA_DIR")).or_else(|| under("CLINE_DIR", ".cline", "data"));
        let named = self.named("CLINE_MCP_SETTINGS_PATH");
        self.possible(named.or(data.map(|data| data.join(FILE))));
        let extension = config("Code/User/globalStorage/saoudrizwan.claude-dev");
        self.possible(extension.map(|extension| extension.join(FILE)));
    }

    fn goose(&mut self) {
        let root = self.named("GOOSE_PATH_ROOT");
        let moved = root.map(|root| root.join("config/config.yaml"));
        self.decisive(moved.or_else(|| config("goose/config.yaml")));
        let added = std::env::var_os("GOOSE_ADDITIONAL_CONFIG_FILES").unwrap_or_default();
        let added: Vec<_> = std::env::split_paths(&added).collect();
        for file in added.iter().rev().filter(|file| file.is_file()) {
            self.decisive(self.folder.join(file));
        }
        self.decisive(PathBuf::from("/etc/goose/config.yaml"));
    }
}

fn under(variable: &str, default: &str, file: &str) -> Option<PathBuf> {
    Some(xdg_dir(variable, default)?.join(file))
}

fn home(file: &str) -> Option<PathBuf> {
    under("HOME", "", file)
}

fn config(file: &str) -> Option<PathBuf> {
    under("XDG_CONFIG_HOME", ".config", file)
}

fn copilot_user() -> Option<PathBuf> {
    under("COPILOT_HOME", ".copilot", "mcp-config.json")
}

impl Client {
    /// The scopes of a client that is started in `folder`, in order of precedence.
    pub fn scopes(self, folder: &Path) -> Vec<Scope> {
        let mut search = Search {
            client: self,
            folder,
            repository: folder.ancestors().find(|up| up.join(".git").exists()),
            scopes: Vec::new(),
        };
        match self {
            Self::ClaudeCode => search.claude_code(),
            Self::ClaudeDesktop => search.decisive(config("Claude/claude_desktop_config.json")),
            Self::Cursor => search.cursor(),
            Self::Vscode => search.vscode(),
            Self::Codex => search.codex(),
            Self::Gemini => search.gemini(),
            Self::Opencode => search.opencode(),
            Self::Copilot => search.copilot(),
            Self::Windsurf => search.windsurf(),
            Self::Zed => search.zed(),
            Self::Cline => search.cline(),
            Self::Goose => search.goose(),
        }
        search.scopes
    }
}

/// The `.git` of a linked worktree is a file: `gitdir: MAIN/.git/worktrees/NAME`.
fn main_worktree(repository: &Path) -> PathBuf {
    let link = std::fs::read_to_string(repository.join(".git")).unwrap_or_default();
    let main = link.strip_prefix("gitdir: ").and_then(|target| {
        let (main, _) = target.rsplit_once("/.git/worktrees/")?;
        repository.join(main).canonicalize().ok()
    });
    main.unwrap_or_else(|| repository.to_owned())
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    /// Otherwise a sandboxed backend could take the guard out of its own next launch.
    #[test]
    fn the_sandbox_protects_every_file_that_a_client_reads_from_a_project() {
        let project = tempfile::tempdir().unwrap();
        let project = project.path().canonicalize().unwrap();
        let protected = guard_host::sandbox::protected_names(&project);
        let scopes = Client::value_variants()
            .iter()
            .flat_map(|client| client.scopes(&project));
        let inside: Vec<_> = scopes
            .filter(|scope| scope.path.starts_with(&project))
            .collect();
        assert!(!inside.is_empty());
        for Scope { path, .. } in inside {
            assert!(
                protected.iter().any(|name| path.starts_with(name)),
                "{path:?}"
            );
        }
    }
}
