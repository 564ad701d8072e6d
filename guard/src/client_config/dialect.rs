//! How each client spells a server's entry.

use super::Client;
use super::entry::{Dialect, Member, ServerEntry, Value};

const USUAL: Dialect = Dialect {
    command: "command",
    args: Some("args"),
    urls: &["url"],
    environments: &["env"],
    types: &["type"],
    stdio_type: "stdio",
    http_type: "http",
    default_type: "http",
};

impl Client {
    pub(super) fn dialect(self) -> &'static Dialect {
        match self {
            Self::Gemini => &Dialect {
                urls: &["url", "httpUrl"],
                ..USUAL
            },
            Self::Opencode => &Dialect {
                args: None,
                environments: &["environment"],
                stdio_type: "local",
                http_type: "remote",
                ..USUAL
            },
            Self::Windsurf => &Dialect {
                urls: &["serverUrl", "url"],
                types: &["type", "transport"],
                ..USUAL
            },
            Self::Cline => &Dialect {
                types: &["type", "transportType"],
                http_type: "streamableHttp",
                default_type: "sse",
                ..USUAL
            },
            Self::Goose => &Dialect {
                command: "cmd",
                urls: &["uri"],
                environments: &["envs", "env"],
                http_type: "streamable_http",
                ..USUAL
            },
            _ => &USUAL,
        }
    }

    /// Takes a member of a table of servers as the client does. `None` if it is no server.
    pub(super) fn server(self, mut entry: ServerEntry) -> Option<ServerEntry> {
        let is_server = match self {
            // Cline's CLI nests the launch, and keeps what it knows of OAuth outside.
            Self::Cline => {
                let unnest = |member: Member| match member.value {
                    Value::Table(inner) if member.key == "transport" => inner,
                    _ => vec![member],
                };
                entry.members = entry.members.into_iter().flat_map(unnest).collect();
                true
            }
            // The top of a project's file is a table of servers too.
            Self::Copilot => entry.text("command").or(entry.url()).is_some(),
            Self::Opencode => {
                !matches!(&*entry.name, "servers" | "timeout") || entry.text("type").is_some()
            }
            Self::Goose => !matches!(
                entry.text("type"),
                Some("builtin" | "platform" | "frontend")
            ),
            _ => true,
        };
        is_server.then_some(entry)
    }

    /// Whether the client merges the entries of one name key by key, rather than choosing one.
    pub(super) fn merges_entries(self) -> bool {
        matches!(self, Self::Codex | Self::Opencode | Self::Goose)
    }

    /// Whether the client speaks Streamable HTTP to a URL whatever its ending, unless told otherwise.
    pub fn never_guesses_sse(self) -> bool {
        use Client::*;
        matches!(self, ClaudeCode | Codex | Copilot | Zed | Cline | Goose)
    }
}
