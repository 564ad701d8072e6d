//! `guard end`

use std::time::{Duration, Instant};

use anyhow::Context;

use crate::cli::{block_on, print};
use crate::confine;
use crate::console::guards_named;
use crate::control::Request;
use crate::state::StateDir;

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// The domain
    name: String,
}

impl Args {
    pub(super) fn run(self, state: &StateDir) -> anyhow::Result<()> {
        let name = &self.name;
        let guards = guards_named(state, Some(name))?;
        if guards.is_empty() {
            block_on(async { Ok(confine::end_host_domain(name).await?) })
                .with_context(|| format!("no guard runs {name}, so the daemon was asked"))?;
        }
        for (peer, _) in &guards {
            peer.order(&Request::End)?;
        }
        let asked = Instant::now();
        while guards.iter().any(|(peer, _)| peer.is_alive()) {
            anyhow::ensure!(
                asked.elapsed() < PATIENCE,
                "{name} has not ended yet; see `guard status`"
            );
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(print(format_args!("{name} has ended."))?)
    }
}
