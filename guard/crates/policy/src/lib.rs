//! One policy model, and the reader that lowers every dialect and preset into it.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod condition;
mod diagnostic;
mod document;
pub mod edit;
pub mod engine;
mod entry;
pub mod gdb;
mod limit;
pub mod limits;
mod lint;
pub mod lldb;
mod model;
pub mod presets;
mod read;
mod schema;
mod section;
#[cfg(test)]
mod tests;
mod wildcard;

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use condition::{Call, Debugger, Number, Unjudged};
pub use diagnostic::{Diagnostic, LoadError, Severity};
pub use entry::{Effect, Entry, Risk, Rule, Verdict};
pub use limit::{CountRule, Counter, CounterScope, Limit, Period, Refund, Step};
pub use model::{Kind, Pinning, Policy, Webhook};
pub use read::check_name;
pub use schema::schema;
pub use wildcard::matches as fits_wildcard;

/// Far above any real policy; keeps a wrong path, such as a device, from filling memory.
const MAX_FILE_SIZE: u64 = 16 << 20;

/// Where a policy comes from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    File(PathBuf),
    Preset(String),
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(formatter, "{}", path.display()),
            Self::Preset(name) => write!(formatter, "preset {name}"),
        }
    }
}

pub fn load(source: &Source) -> Result<Policy, LoadError> {
    let name = source.to_string();
    match source {
        Source::File(path) => {
            let unreadable = |cause| LoadError::about(&name, format!("cannot be read: {cause}"));
            let bytes = read_file(path).map_err(unreadable)?;
            let absolute = std::path::absolute(path).map_err(unreadable)?;
            let mut policy = read::policy(&name, &absolute.to_string_lossy(), &bytes)?;
            policy.files.push(absolute);
            Ok(policy)
        }
        Source::Preset(preset) => match presets::text(preset) {
            Some(text) => parse(&name, text.as_bytes()),
            None => {
                let hint = diagnostic::suggest(preset, presets::NAMES.iter().copied());
                Err(LoadError::about(&name, format!("does not exist; {hint}")))
            }
        },
    }
}

/// Reads a policy from memory. `name` appears in diagnostics.
pub fn parse(name: &str, bytes: &[u8]) -> Result<Policy, LoadError> {
    read::policy(name, name, bytes)
}

/// The bytes of a policy's file, which may be no larger than a policy can be.
pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut file = File::open(path)?.take(MAX_FILE_SIZE + 1);
    file.read_to_end(&mut bytes)?;
    if file.limit() == 0 {
        return Err(io::Error::other("it is larger than 16 MiB"));
    }
    Ok(bytes)
}
