//! Flags that commands of several groups share.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Context;
use guard_policy::Source;

use crate::console::{Filter, parse_time};

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub(super) struct PolicyFlags {
    /// The policy file
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A built-in policy
    #[arg(long, value_name = "NAME")]
    preset: Option<String>,
}

impl PolicyFlags {
    pub fn source(self) -> anyhow::Result<Source> {
        let source = (self.config.map(Source::File)).or(self.preset.map(Source::Preset));
        source.context("name a policy with -c FILE or --preset NAME")
    }
}

#[derive(Clone, clap::Args)]
pub(super) struct PeriodFlags {
    /// From this time on: a span back from now, such as 2h, or a UTC date or time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<SystemTime>,
    /// Only this domain
    #[arg(long, value_name = "NAME")]
    domain: Option<String>,
    /// Only this grant's calls
    #[arg(long, value_name = "NAME")]
    grant: Option<String>,
}

impl From<PeriodFlags> for Filter {
    fn from(flags: PeriodFlags) -> Self {
        Self {
            since: flags.since,
            until: flags.until,
            domain: flags.domain,
            grant: flags.grant,
            ..Self::default()
        }
    }
}
