//! The flags for the log and for monitoring, which several commands share.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::cli::flags::PeriodFlags;
use crate::console::Filter;
use guard_audit::{Event, Retention};
use guard_gate::Monitoring;

#[derive(Clone, Copy, clap::Args)]
pub(in crate::cli) struct RetentionFlags {
    /// Delete log files that were closed longer ago than this [default: 90d]
    #[arg(long, env = "GUARD_LOG_MAX_AGE", value_name = "TIME", value_parser = guard_types::duration::parse)]
    log_max_age: Option<Duration>,
    /// Delete the oldest closed log files beyond so many MiB in all [default: 4096]
    #[arg(long, env = "GUARD_LOG_MAX_MIB", value_name = "MIB")]
    log_max_mib: Option<u64>,
}

impl From<RetentionFlags> for Retention {
    fn from(flags: RetentionFlags) -> Self {
        Self {
            log_max_age: flags.log_max_age,
            log_max_mib: flags.log_max_mib,
        }
    }
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Log and monitoring")]
pub(in crate::cli) struct MonitoringFlags {
    #[command(flatten)]
    retention: RetentionFlags,
    /// Also send each record to journald
    #[arg(long, value_name = "SOCKET", require_equals = true, num_args = 0..=1,
          default_missing_value = "/run/systemd/journal/socket")]
    log_journald: Option<PathBuf>,
    /// Also send each record to this OTLP/HTTP endpoint, such as http://127.0.0.1:4318/v1/logs
    #[arg(long, value_name = "URL")]
    log_otlp: Option<String>,
    /// Serve /metrics and /health on this address, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDR")]
    metrics: Option<SocketAddr>,
}

impl From<MonitoringFlags> for Monitoring {
    fn from(flags: MonitoringFlags) -> Self {
        Self {
            retention: flags.retention.into(),
            log_journald: flags.log_journald,
            log_otlp: flags.log_otlp,
            metrics: flags.metrics,
        }
    }
}

#[derive(Clone, clap::Args)]
pub(super) struct FilterFlags {
    #[command(flatten)]
    period: PeriodFlags,
    /// Only calls of this tool
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    /// Only these events
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = Event::WORDS)]
    event: Vec<String>,
    /// Only what the proxy or the kernel denied, or would have under --observe
    #[arg(long)]
    denied: bool,
}

impl From<FilterFlags> for Filter {
    fn from(flags: FilterFlags) -> Self {
        Self {
            tool: flags.tool,
            event: flags.event,
            denied: flags.denied,
            ..flags.period.into()
        }
    }
}
