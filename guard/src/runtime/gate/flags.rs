//! The flags for the log and for monitoring, which `run` and `exec` share.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::audit::Retention;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Log and monitoring")]
pub struct GateFlags {
    /// Delete log files that were closed longer ago than this [default: 90d]
    #[arg(long, env = "GUARD_LOG_MAX_AGE", value_name = "TIME", value_parser = humantime::parse_duration)]
    log_max_age: Option<Duration>,
    /// Delete the oldest closed log files beyond so many MiB in all [default: 4096]
    #[arg(long, env = "GUARD_LOG_MAX_MIB", value_name = "MIB")]
    log_max_mib: Option<u64>,
    /// Also send each record to journald
    #[arg(long, value_name = "SOCKET", require_equals = true, num_args = 0..=1,
          default_missing_value = "/run/systemd/journal/socket")]
    pub(super) log_journald: Option<PathBuf>,
    /// Also send each record to this OTLP/HTTP endpoint, such as http://127.0.0.1:4318/v1/logs
    #[arg(long, value_name = "URL")]
    pub(super) log_otlp: Option<String>,
    /// Serve /metrics and /health on this address, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDR")]
    pub(super) metrics: Option<SocketAddr>,
}

impl GateFlags {
    pub(super) fn retention(&self) -> Retention {
        let bytes = self.log_max_mib.map(|mib| mib.saturating_mul(1 << 20));
        Retention {
            age: self.log_max_age.unwrap_or(Retention::DEFAULT.age),
            bytes: bytes.unwrap_or(Retention::DEFAULT.bytes),
        }
    }
}
