//! `guard resume`

use crate::cli::print;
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
        anyhow::ensure!(
            !guards.is_empty(),
            "no guard runs the domain {name}; see `guard status`"
        );
        for (peer, _) in guards {
            peer.order(&Request::Resume)?;
        }
        Ok(print(format_args!("{name} runs again."))?)
    }
}
