//! The audit log: its records, its writer, its reader and its verifier.
//!
//! Each process writes a hash chain of its own, so a record costs one `write`
//! and no lock. The chains are cut into segment files, and a signed manifest
//! lists the segments, so that a missing one is noticed.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod acknowledge;
mod arguments;
mod batch;
mod describe;
mod encode;
mod event;
mod folder;
mod key;
mod line;
mod manifest;
mod patch;
mod reader;
mod redact;
mod retention;
mod search;
mod segment;
mod verify;
mod writer;

use std::io;
use std::path::{Path, PathBuf};

pub use acknowledge::acknowledge;
pub use arguments::Arguments;
pub use describe::Concern;
pub use event::{
    Action, Call, CallKind, Decision, Event, KernelDenial, Link, Loss, Outcome, Record, Verdict,
};
pub use line::{inert_json, now};
pub use patch::{Address, Bytes, Patch, Place, Route};
pub use reader::{Reader, StoredRecord};
pub use redact::{clip, is_whole_text, redact_text};
pub use retention::Retention;
pub use search::{Found, Position, Query, search};
pub use verify::{Finding, Verification, verify};
pub use writer::{Log, Losses};

use guard_os::state::StateDir;

/// The version of the records and of the manifest.
const VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {operation} {path}: {cause}")]
    Io {
        operation: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error("{path} has format version {version}, and this guard knows {VERSION}; upgrade guard")]
    Newer { path: PathBuf, version: u32 },
    #[error(
        "{0} is damaged or was altered; run `guard log verify`, then `guard log acknowledge`, \
         or move the log folder aside"
    )]
    Damaged(PathBuf),
    #[error("the log's key {0} is damaged; restore it, or run `guard log acknowledge`")]
    BadKey(PathBuf),
    #[error("the log's key {0} is missing; restore it, or run `guard log acknowledge`")]
    NoKey(PathBuf),
    #[error(
        "the state folder {0} was removed or replaced; restore it, or run \
         `guard log acknowledge` to start a new log"
    )]
    StateGone(PathBuf),
    #[error("the write that held its record failed")]
    Unwritten,
    #[error("another process keeps {0} locked; end it or try again")]
    Locked(PathBuf),
    #[error("the log is closed")]
    Closed,
}

impl Error {
    /// For `map_err`.
    fn io(operation: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io {
            operation,
            path: path.to_owned(),
            cause,
        }
    }
}

/// Logs one operator action from a command that has no log open, such as `guard grants add`.
pub fn record_once(state: &StateDir, domain: &str, event: &Event) -> Result<(), Error> {
    record_all(state, domain, std::slice::from_ref(event))
}

/// As [`record_once`], with all of `events` in one file.
pub fn record_all(state: &StateDir, domain: &str, events: &[Event]) -> Result<(), Error> {
    let log = Log::open(state, domain, Retention::FOREVER)?;
    for event in events {
        log.append(event)?;
    }
    log.close()
}

#[cfg(test)]
mod tests;
