//! `guard run`: the proxy.

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::OptionFuture;
use nix::sys::signal::{Signal, raise};

use super::limits::LimitFlags;
use super::listen::ListenFlags;
use super::store::StoreFlags;
use super::upstream::UpstreamFlags;
use crate::cli::flags::PolicyFlags;
use crate::cli::host::{ConfineFlags, SandboxFlags, UserFlag};
use crate::cli::operator::MonitoringFlags;
use crate::cli::{Globals, block_on};
use guard_audit::Event;
use guard_gate::{self as gate, Endpoints, Prepared};
use guard_host::{self as confine, Domain, Enforce, Plan};
use guard_proxy::{self as proxy, Lifetime, Proxy, Server};
use guard_transport::Remote;

#[derive(clap::Args)]
pub(in crate::cli) struct Run {
    #[command(flatten)]
    policy: PolicyFlags,
    /// Log what the policy and the kernel would refuse, and refuse nothing
    #[arg(long)]
    observe: bool,
    #[command(flatten)]
    confine: ConfineFlags,
    #[command(flatten)]
    user: UserFlag,
    /// How much to say on standard error
    #[arg(long, value_enum, default_value_t, value_name = "LEVEL")]
    log_level: LogLevel,
    /// With --upstream and a command, how long the server has to start listening
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = guard_types::duration::parse)]
    ready_timeout: Duration,
    /// The server's command line. It speaks stdio or, with --upstream, HTTP
    #[arg(
        last = true,
        value_name = "COMMAND",
        required_unless_present = "upstream"
    )]
    command: Vec<OsString>,
    #[command(flatten)]
    sandbox: SandboxFlags,
    #[command(flatten, next_help_heading = "Counts")]
    store: StoreFlags,
    #[command(flatten)]
    gate: MonitoringFlags,
    #[command(flatten)]
    upstream: UpstreamFlags,
    #[command(flatten)]
    listen: ListenFlags,
    #[command(flatten)]
    limits: LimitFlags,
}

/// How much the guard tells the operator on standard error. The audit log is not affected.
#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum LogLevel {
    /// Also each session's start and end
    Debug,
    /// Also the address that is served, and each reload
    #[default]
    Info,
    /// Also trouble with the server, and warnings about the policy
    Warn,
    /// Only the tier, and what needs the operator
    Error,
}

impl Run {
    pub(super) fn run(self, globals: &Globals) -> anyhow::Result<ExitCode> {
        block_on(self.serve(globals)).map(ExitCode::from)
    }

    async fn serve(self, globals: &Globals) -> anyhow::Result<u8> {
        log::set_max_level(match self.log_level {
            LogLevel::Debug => log::LevelFilter::Debug,
            LogLevel::Info => log::LevelFilter::Info,
            LogLevel::Warn => log::LevelFilter::Warn,
            LogLevel::Error => log::LevelFilter::Error,
        });
        let mut lifetime = Lifetime::begin()?;
        let open = || {
            let (state, remote) = (
                globals.state()?,
                self.upstream.remote_of(!self.command.is_empty())?,
            );
            let name = self
                .confine
                .name
                .unwrap_or_else(|| default_name(&self.command, remote.as_deref()));
            let listening = self.listen.bind(&state, &name)?;
            anyhow::Ok((state, remote, name, listening))
        };
        let (opened, daemon) = self.user.switch(self.confine.enforce, open).await?;
        let (state, remote, name, listening) = opened?;
        ensure!(
            !self.command.is_empty()
                || !daemon
                    .as_ref()
                    .is_some_and(|daemon| daemon.has_adopted(&name)),
            "{name} was adopted, and only root's guard can watch an adopted domain; leave out --user"
        );
        guard_os::stderr::write_in_background()?;
        let prepared = Prepared::open(gate::Options {
            state: state.clone(),
            name: name.clone(),
            source: self.policy.source()?,
            observe: self.observe,
            store: self.store.into(),
            flags: self.gate.into(),
            grant_policies: listening
                .iter()
                .flat_map(|on| on.policies.clone())
                .collect(),
        })?;
        let plan = Plan {
            name: name.clone(),
            enforce: self.confine.enforce,
            observe: self.observe,
            state,
            sealed: prepared.policy_files(),
            scope: prepared.scope(),
            sandbox: self.sandbox.with(Some(&prepared.policy())),
            keep_ptrace: self.user.keep_ptrace,
        };
        let domain = domain(plan, &self.command).await?;
        drop(daemon);
        let endpoints = Endpoints {
            listen: listening.as_ref().map(|on| on.listener.address()),
            upstream: remote.as_deref().map(Remote::origin),
            upstream_port: remote.as_deref().map(Remote::port),
        };
        let gate = prepared.start(domain.clone(), endpoints)?;

        let serving = async {
            if let (Some(remote), Some(domain), false) = (&remote, &domain, self.command.is_empty())
                && let Some(ending) = lifetime.launch(domain, remote, self.ready_timeout).await?
            {
                log::error!("nothing listened at {}. {}", remote.origin(), ending.reason);
                return Ok(ending.status);
            }
            let on_http = remote.map(|remote| self.upstream.server(remote));
            let server = on_http.or(domain.clone().map(Server::Command));
            let server = server.context("name a server")?;
            let listener = listening.map(|on| (on.listener, on.settings));
            let proxy = Proxy::new(gate.clone(), server, self.limits.into());
            Ok(proxy::serve(&proxy, listener, &local_grant(&name), &mut lifetime).await?)
        };
        let status = {
            let mut serving = std::pin::pin!(serving);
            tokio::select! {
                biased;
                Some(lapse) = OptionFuture::from(domain.as_deref().map(Domain::watch_files)) => {
                    gate.record(Event::notice(&lapse));
                    // So that the calls in flight get their answers.
                    raise(Signal::SIGTERM)?;
                    serving.await.and(Err(lapse.into()))
                }
                status = &mut serving => status,
            }
        };
        lifetime.end(&gate).await;
        if let Some(domain) = domain {
            domain.end().await;
        }
        gate.close().await;
        status
    }
}

/// `None` for a server that the guard neither launches nor has adopted.
async fn domain(plan: Plan, command: &[OsString]) -> anyhow::Result<Option<Arc<Domain>>> {
    if !command.is_empty() {
        return Ok(Some(Domain::create(plan, command).await?));
    }
    let (name, enforce) = (plan.name.clone(), plan.enforce);
    let sandboxed = plan.sandbox.is_some();
    let adopted = match enforce {
        Enforce::Auto | Enforce::Ebpf => Domain::adopted(plan).await?,
        Enforce::Landlock | Enforce::None => None,
    };
    if adopted.is_none() {
        ensure!(
            !sandboxed,
            "a server that is running already cannot be put in a sandbox from here; give its \
             command after --, or see `guard adopt`"
        );
        ensure!(
            matches!(enforce, Enforce::Auto | Enforce::None),
            "--enforce cannot confine a server that is running already; give its command after --, \
             or see `guard adopt`"
        );
        log::error!(
            "{name}: proxy only; the guard did not launch this server, and it is NOT confined"
        );
    }
    Ok(adopted)
}

/// The program's name, or else the server's host and port.
fn default_name(command: &[OsString], remote: Option<&Remote>) -> String {
    match remote.filter(|_| command.is_empty()) {
        Some(remote) => {
            confine::default_name(&[format!("{}-{}", remote.host(), remote.port()).into()])
        }
        None => confine::default_name(command),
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
