//! The flags that bound the guard's own memory, descriptors and processes.

use std::time::Duration;

use clap::value_parser;

use guard_proxy::Limits;

#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Limits")]
#[group(id = "proxy_limits")]
pub(super) struct LimitFlags {
    /// The largest message, in either direction: bytes, or a number with KiB, MiB or GiB
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = parse_size)]
    max_message_size: usize,
    /// Requests that one session may have unanswered
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..))]
    max_pending: u32,
    /// Connections that the listener keeps open
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = value_parser!(u32).range(1..1 << 20))]
    max_connections: u32,
    /// Sessions that the listener keeps
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = value_parser!(u32).range(1..1 << 20))]
    max_sessions: u32,
    /// Copies of a stdio server that may run at once, one for each session
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = value_parser!(u32).range(1..1 << 20))]
    max_children: u32,
    /// How long a session of the listener lasts with no request and no open stream
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = guard_types::duration::parse)]
    idle_timeout: Duration,
}

impl From<LimitFlags> for Limits {
    fn from(flags: LimitFlags) -> Self {
        Self {
            max_message_size: flags.max_message_size,
            max_pending: flags.max_pending,
            max_connections: flags.max_connections,
            max_sessions: flags.max_sessions,
            max_children: flags.max_children,
            idle_timeout: flags.idle_timeout,
        }
    }
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    let units = [
        ("KiB", 1 << 10),
        ("MiB", 1 << 20),
        ("GiB", 1 << 30),
        ("", 1),
    ];
    let size = units.into_iter().find_map(|(unit, scale)| {
        let count: usize = text.strip_suffix(unit)?.trim().parse().ok()?;
        count.checked_mul(scale).filter(|size| *size > 0)
    });
    size.ok_or("write a size such as 65536, 512KiB or 64MiB")
}
