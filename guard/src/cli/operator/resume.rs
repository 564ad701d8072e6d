//! `guard resume`

use anyhow::Context;

use crate::cli::{block_on, print};
use crate::confine;
use crate::console::guards_named;
use crate::control::Request;
use crate::state::StateDir;

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// The frozen domain
    name: String,
}

impl Args {
    pub(super) fn run(self, state: &StateDir) -> anyhow::Result<()> {
        let name = &self.name;
        let guards = guards_named(state, Some(name))?;
        if guards.is_empty() {
            block_on(async { Ok(confine::resume_host_domain(name).await?) })
                .with_context(|| format!("no guard runs {name}, so the daemon was asked"))?;
        }
        for (peer, _) in guards {
            peer.order(&Request::Resume)?;
        }
        Ok(print(format_args!("{name} runs again."))?)
    }
}
