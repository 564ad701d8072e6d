//! How a process is named in messages, status and the log.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::printable;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Process {
    /// As the guard's PID namespace numbers it.
    pub pid: u32,
    /// The kernel's short name, which the process chooses itself.
    pub name: String,
    pub uid: u32,
}

impl fmt::Display for Process {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} (PID {})", printable(&self.name), self.pid)
    }
}
