//! The `--state-*` flags, apart from `--state-dir`.

use std::path::PathBuf;

use guard_store::{FailMode, StoreOptions};

#[derive(clap::Args)]
pub(super) struct StoreFlags {
    /// Keep counts in Redis or Valkey, to share them between hosts: redis://[USER:PASSWORD@]HOST[:PORT][/DB],
    /// rediss://… for TLS, or redis[s]+sentinel://[USER:PASSWORD@]HOST[:PORT],…/MASTER[/DB]
    #[arg(
        long,
        env = "GUARD_STATE_DSN",
        hide_env_values = true,
        value_name = "URL"
    )]
    state_dsn: Option<String>,
    /// Trust these certificates for Redis, in PEM, in place of the system's
    #[arg(
        long,
        env = "GUARD_STATE_CA",
        value_name = "FILE",
        requires = "state_dsn"
    )]
    state_ca: Option<PathBuf>,
    /// Show Redis this client certificate chain, in PEM
    #[arg(long, env = "GUARD_STATE_CERT", value_name = "FILE", requires_all = ["state_dsn", "state_key"])]
    state_cert: Option<PathBuf>,
    /// The client certificate's private key, in PEM
    #[arg(
        long,
        env = "GUARD_STATE_KEY",
        value_name = "FILE",
        requires = "state_cert"
    )]
    state_key: Option<PathBuf>,
    /// How many Redis replicas must have a count before its call is forwarded [default: 1 with Sentinel, else 0]
    #[arg(
        long,
        env = "GUARD_STATE_REPLICAS",
        value_name = "N",
        requires = "state_dsn"
    )]
    state_replicas: Option<u16>,
    /// Put this before every counter's key, to keep deployments apart in one store
    #[arg(long, value_name = "TEXT")]
    state_prefix: Option<String>,
    /// What happens to a limited call while Redis cannot be reached
    #[arg(long, value_enum, default_value = "closed", value_name = "MODE")]
    state_fail_mode: Mode,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Mode {
    /// It is refused
    Closed,
    /// It is forwarded uncounted
    Open,
}

impl From<StoreFlags> for StoreOptions {
    fn from(flags: StoreFlags) -> Self {
        Self {
            state_dsn: flags.state_dsn,
            state_ca: flags.state_ca,
            state_identity: flags.state_cert.zip(flags.state_key),
            state_replicas: flags.state_replicas,
            state_prefix: flags.state_prefix,
            state_fail_mode: match flags.state_fail_mode {
                Mode::Closed => FailMode::Closed,
                Mode::Open => FailMode::Open,
            },
        }
    }
}
