//! The operator's choice of a store for counts.

use std::path::PathBuf;

/// Where counts are kept. The fields are the `--state-*` flags of the same names.
#[derive(Clone, Default)]
pub struct StoreOptions {
    /// The address of a Redis server or of its Sentinels, which may hold passwords. `None` for the
    /// state folder.
    pub state_dsn: Option<String>,
    pub state_prefix: Option<String>,
    pub state_fail_mode: FailMode,
    pub state_ca: Option<PathBuf>,
    /// `--state-cert` and `--state-key`.
    pub state_identity: Option<(PathBuf, PathBuf)>,
    /// `None` means one with Sentinel, and none without.
    pub state_replicas: Option<u16>,
}

/// What happens to a limited call while Redis cannot be reached.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum FailMode {
    /// It is refused.
    #[default]
    Closed,
    /// It is forwarded uncounted.
    Open,
}
