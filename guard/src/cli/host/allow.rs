//! `guard allow`: one more target, or one more opening in a sandbox.

use std::process::ExitCode;
use std::time::Duration;

use super::opening::{OpeningFlags, order};
use crate::cli::{Globals, NEGATIVE_VERDICT};
use guard_gate::control::Request;
use guard_host::Target;
use guard_host::ebpf::act_on;
use guard_host::ebpf::protocol::Action;
use guard_types::ranges::{Range, WriteLimits};
use guard_types::scope::{Rights, parse_rights};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub(in crate::cli) struct Allow {
    /// The domain
    name: String,
    /// The process, as the host numbers it
    #[arg(group = "what")]
    pid: Option<u32>,
    #[command(flatten)]
    opening: OpeningFlags,
    /// Any of inspect, read, patch, control and signal, with commas between [default: all, or patch where writes are limited]
    #[arg(long, value_name = "LIST", conflicts_with = "OpeningFlags", value_parser = |list: &str| parse_rights(list.split(',')))]
    rights: Option<Rights>,
    /// Where it may be written: 0xSTART+LENGTH, MODULE, MODULE:SECTION or SYMBOL. Can be repeated
    #[arg(long = "range", value_name = "RANGE", conflicts_with = "OpeningFlags")]
    ranges: Vec<Range>,
    /// How often it may be written
    #[arg(long, value_name = "COUNT", conflicts_with = "OpeningFlags")]
    writes_per_minute: Option<u32>,
    /// For how long, such as 10m [default: until it is revoked]
    #[arg(long = "for", value_name = "TIME", value_parser = guard_types::duration::parse)]
    lifetime: Option<Duration>,
    /// Also its descendants, present and future
    #[arg(long, conflicts_with = "OpeningFlags")]
    children: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Allow {
    pub(super) async fn run(self, globals: &Globals) -> anyhow::Result<ExitCode> {
        let Self {
            name,
            pid,
            opening,
            rights,
            ranges,
            writes_per_minute,
            lifetime,
            children,
            json,
        } = self;
        let Some(pid) = pid else {
            let opening = opening.opening()?;
            let seconds = lifetime.map(|lifetime| lifetime.as_secs().max(1));
            let time = seconds.map_or(String::new(), |seconds| format!(", for {seconds} s"));
            let line = format!("domain {name} has {opening}{time}");
            let report = serde_json::json!({
                "setting": opening.key(), "value": opening.value(), "seconds_left": seconds,
            });
            if !order(globals, &name, &Request::Open { opening, seconds }).await? {
                return Ok(NEGATIVE_VERDICT.into());
            }
            return super::answer(json, &report, line);
        };
        let writes = WriteLimits {
            ranges,
            writes_per_minute,
        };
        let rights = writes.rights(rights).map_err(anyhow::Error::msg)?;
        if writes.are_set() && rights.contains(Rights::CONTROL) {
            log::warn!(
                "with `control` a debugger can attach, and then its writes are only watched; \
                 `--rights patch` has the kernel refuse them"
            );
        }
        let target: Target = act_on(
            &name,
            Action::Allow {
                pid,
                started: None,
                rights,
                children,
                lifetime,
                writes,
            },
        )
        .await?;
        super::answer(
            json,
            &super::obstacle::check(&name, &target).await,
            format_args!("domain {name} may touch {target}"),
        )
    }
}
