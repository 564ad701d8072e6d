//! `guard run`: the proxy.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

use crate::cli::{Globals, block_on};
use crate::confine::{self, Domain, Plan};
use crate::policy::Source;
use crate::runtime::gate::{self, Endpoints, Gate, GateFlags};
use crate::runtime::proxy::{Limits, LogLevel, Proxy, Server, Settings, Stop};
use crate::store::StoreOptions;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("policy").args(["config", "preset"]).required(true))]
pub(in crate::cli) struct Run {
    /// The policy file
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A built-in policy
    #[arg(long, value_name = "NAME")]
    preset: Option<String>,
    /// Log what the policy and the kernel would refuse, and refuse nothing
    #[arg(long)]
    observe: bool,
    #[command(flatten)]
    confine: confine::Flags,
    /// How much to say on standard error
    #[arg(long, value_enum, default_value_t, value_name = "LEVEL")]
    log_level: LogLevel,
    /// The server's command line
    #[arg(last = true, value_name = "COMMAND", required = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    store: StoreOptions,
    #[command(flatten)]
    gate: GateFlags,
    #[command(flatten)]
    limits: Limits,
}

impl Run {
    pub(super) fn run(self, globals: &Globals) -> anyhow::Result<ExitCode> {
        block_on(self.serve(globals)).map(ExitCode::from)
    }

    async fn serve(self, globals: &Globals) -> anyhow::Result<u8> {
        let mut stop = Stop::catch()?;
        let state = globals.state()?;
        let name = self
            .confine
            .name
            .unwrap_or_else(|| confine::default_name(&self.command));
        let source = self
            .config
            .map(Source::File)
            .or(self.preset.map(Source::Preset));
        let prepared = Gate::prepare(gate::Options {
            state: state.clone(),
            name: name.clone(),
            source: source.context("name a policy with -c FILE or --preset NAME")?,
            observe: self.observe,
            store: self.store,
            flags: self.gate,
            grant_policies: Vec::new(),
        })?;
        let plan = Plan {
            name: name.clone(),
            enforce: self.confine.enforce,
            observe: self.observe,
            state,
            sealed: prepared.policy_files(),
            scope: prepared.scope(),
        };
        let domain = Domain::create(plan, &self.command).await?;
        let gate = prepared.start(Some(domain.clone()), Endpoints::default())?;
        let settings = Settings {
            server: Server::Command(domain.clone()),
            limits: self.limits,
            log_level: self.log_level,
        };
        let status = Proxy::new(gate.clone(), settings)
            .serve_stdio(&local_grant(&name), &mut stop)
            .await;
        domain.end().await;
        gate.close().await;
        Ok(status?)
    }
}

/// The identity of a client that shows no token: the user, and the domain's name.
fn local_grant(name: &str) -> String {
    let uid = nix::unistd::geteuid();
    let user = nix::unistd::User::from_uid(uid).ok().flatten();
    format!(
        "{}@{name}",
        user.map_or_else(|| uid.to_string(), |user| user.name)
    )
}
