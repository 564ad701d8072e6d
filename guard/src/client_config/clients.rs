//! The clients, where a file of theirs holds its servers, and which variables they give them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    ClaudeCode,
    ClaudeDesktop,
    Cursor,
    Vscode,
    Codex,
    Gemini,
    Opencode,
    Copilot,
    Windsurf,
    Zed,
    Cline,
    Goose,
}

impl Client {
    /// The keys that lead to each table of servers in one of the client's files.
    pub(super) fn tables(self) -> &'static [&'static [&'static str]] {
        match self {
            Self::Vscode => &[&["servers"]],
            Self::Codex => &[&["mcp_servers"]],
            Self::Opencode => &[&["mcp"], &["mcp", "servers"]],
            Self::Copilot => &[&["mcpServers"], &[]],
            Self::Zed => &[&["context_servers"]],
            Self::Goose => &[&["extensions"]],
            _ => &[&["mcpServers"]],
        }
    }

    /// Whether a variable reaches a server only if the entry holds its value. Cline's extension
    /// drops variables, and its CLI, which may share the file, knows no references to them.
    pub(super) fn needs_values(self) -> bool {
        matches!(self, Self::ClaudeDesktop | Self::Cline)
    }

    /// What an entry must say for its server to get the variable `name`, which has `value` now.
    /// `None` for a client that passes on its whole environment.
    pub fn passing(self, name: String, value: String) -> Option<Variable> {
        let value = match self {
            Self::Codex => None,
            Self::Cursor | Self::Windsurf => Some(format!("${{env:{name}}}")),
            // It drops what looks like a secret.
            Self::Gemini => Some(format!("${{{name}}}")),
            _ if self.needs_values() => Some(value),
            _ => return None,
        };
        Some(Variable { name, value })
    }
}

/// A member of an entry's `env` or, without a value, a name in Codex's `env_vars`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    pub name: String,
    pub value: Option<String>,
}
