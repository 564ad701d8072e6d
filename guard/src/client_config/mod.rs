//! Puts the guard in front of a server in an MCP client's configuration, and takes it out again.
//!
//! A change splices the file's text, so comments, order and spacing stay as they were.

mod clients;
mod configuration;
mod dialect;
mod entry;
mod file;
mod json;
mod recognise;
mod scopes;
mod splice;
mod toml;
mod wrap;
mod yaml;

use std::io;
use std::path::PathBuf;

pub use clients::Client;
pub use configuration::{Configuration, Protection};
pub use entry::Launch;
pub use file::ConfigFile;
pub use wrap::{Wrapper, is_read_by_guard};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {operation} {path}: {cause}")]
    Io {
        operation: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error("{path} does not parse, so it was left alone: {cause}")]
    Syntax { path: PathBuf, cause: String },
    #[error("{0} was changed by another program meanwhile; run the command again")]
    Raced(PathBuf),
    #[error("cannot change the server {server:?} in {path}: {problem}")]
    Entry {
        server: String,
        path: PathBuf,
        problem: Problem,
    },
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("it is not in the file")]
    Missing,
    #[error("it or one of its keys appears twice; remove one")]
    Repeated,
    #[error("it needs either {0}")]
    Shape(String),
    #[error("its program's name holds arguments; move them to `{0}`, as one string each")]
    CommandLine(&'static str),
    #[error("its URL holds a variable that Goose would no longer fill in; write the URL out")]
    Unexpanded,
    #[error("it uses the older SSE transport; point it at the server's Streamable HTTP address")]
    Sse,
    #[error("it is reached by neither a command nor HTTP, which are what the guard speaks")]
    Transport,
    #[error("its guard has flags for reaching the server, which would be lost; edit it by hand")]
    Handwritten,
    #[error("Codex does not allow its `{0}` on the other kind of server; remove that key first")]
    Misplaced(String),
    #[error(
        "the client merges it with the entry in {0}; define the server whole in one of the two"
    )]
    Split(PathBuf),
    #[error("it would hold the value of {0}, and others can read the file; run chmod 600 on it")]
    Readable(String),
    #[error(
        "its `{0}` would have to move to the guard's command line, which other users can read; \
         write the entry by hand, as `guard run --upstream URL --header @FILE`"
    )]
    Credentials(String),
    #[error("its layout is one that cannot be edited safely; edit it by hand")]
    Layout,
}
