//! `guard scan`: rates a live server's tools, and drafts a policy for it.

use std::collections::HashSet;
use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use serde::Serialize;
use serde_json::Value;

use super::draft::{Destination, Draft, argument_key};
use super::offered::Offered;
use crate::catalog::risk::{self, Rating, Tool};
use crate::catalog::scans;
use crate::cli::host::SandboxFlags;
use crate::cli::proxy::UpstreamFlags;
use crate::cli::{Globals, block_on, print};
use guard_gate::{Monitoring, watch_domain};
use guard_host::{self as confine, Domain, Enforce, Plan};
use guard_proxy::{Lifetime, Offer, Server, list_offer};
use guard_types::scope::Scope;
use guard_types::text::printable;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// How long the server has to start and to list its tools
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = guard_types::duration::parse)]
    timeout: Duration,
    #[command(flatten)]
    destination: Destination,
    #[command(flatten)]
    confinement: crate::cli::host::ConfineFlags,
    /// The server's command line. It speaks stdio or, with --upstream, HTTP
    #[arg(
        last = true,
        value_name = "COMMAND",
        required_unless_present = "upstream"
    )]
    command: Vec<OsString>,
    #[command(flatten)]
    sandbox: SandboxFlags,
    #[command(flatten)]
    upstream: UpstreamFlags,
}

#[derive(Serialize)]
struct Report {
    /// The preset that knows the server.
    preset: Option<&'static str>,
    tools: Vec<Rating>,
    #[serde(flatten)]
    offered: Offered,
}

pub(super) fn run(arguments: &Arguments, globals: &Globals) -> anyhow::Result<ExitCode> {
    let destination = &arguments.destination;
    destination.check()?;
    let offer = block_on(offer(arguments, globals))?;
    if let Err(error) = keep(arguments, globals, &offer.tools) {
        log::warn!("`guard ui` will not list these tools: {error:#}");
    }
    let mut names = HashSet::new();
    let tools: Vec<_> = offer
        .tools
        .iter()
        .filter_map(Tool::new)
        .filter(|tool| names.insert(tool.name))
        .collect();
    let (preset, policy) = risk::recognise(&tools)?.unzip();
    let report = Report {
        preset,
        tools: tools
            .iter()
            .map(|tool| tool.rate(policy.as_ref()))
            .collect(),
        offered: Offered::of(&offer),
    };
    // On standard output the policy's comments are the listing.
    if destination.is_file() && !destination.json {
        for tool in &report.tools {
            print(printable(&format!("{:<28} {}", tool.name, verdict(tool))))?;
        }
        for (name, kind) in report.offered.names() {
            print(printable(&format!("{name:<28} {kind}")))?;
        }
    }
    destination.deliver(&report.draft(arguments), &report)?;
    Ok(ExitCode::SUCCESS)
}

/// Under the name that the server's domain has, or would have.
fn keep(arguments: &Arguments, globals: &Globals, definitions: &[Value]) -> anyhow::Result<()> {
    let name = match (&arguments.confinement.name, &arguments.command[..]) {
        (Some(name), _) => name.clone(),
        (None, []) => "upstream".to_owned(),
        (None, command) => confine::default_name(command),
    };
    scans::keep(&globals.state()?, &name, definitions)
}

async fn offer(arguments: &Arguments, globals: &Globals) -> anyhow::Result<Offer> {
    let Arguments {
        timeout,
        confinement,
        command,
        ..
    } = arguments;
    ensure!(
        !command.is_empty() || arguments.sandbox.asked().is_none(),
        "a server that is running already cannot be put in a sandbox; give its command after --"
    );
    let (mut domain, mut services) = (None, None);
    if !command.is_empty() {
        let plan = Plan {
            name: confinement
                .name
                .clone()
                .unwrap_or_else(|| confine::default_name(command)),
            enforce: confinement.enforce,
            observe: false,
            state: globals.state()?,
            sealed: Vec::new(),
            scope: Scope::default(),
            sandbox: arguments.sandbox.asked(),
            keep_ptrace: false,
        };
        let state = plan.state.clone();
        let created = domain.insert(Domain::create(plan, command).await?);
        // The name proxy is among these, and it logs.
        if created.sandbox().is_some() {
            let flags = Monitoring {
                retention: guard_audit::Retention::FOREVER,
                ..Monitoring::default()
            };
            services = Some(watch_domain(&state, created.clone(), None, false, &flags)?);
        }
    }
    let listed = tokio::select! {
        listed = list(arguments, domain.clone()) => listed,
        () = tokio::time::sleep(*timeout) => {
            Err(anyhow!("it took more than {}; raise --timeout", humantime::format_duration(*timeout)))
        }
        Ok(()) = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    };
    if let Some(domain) = domain {
        domain.end().await;
    }
    if let Some(services) = services {
        services.close(None).await;
    }
    listed.context("cannot list the server's tools")
}

async fn list(arguments: &Arguments, domain: Option<Arc<Domain>>) -> anyhow::Result<Offer> {
    Ok(
        match (arguments.upstream.remote_of(domain.is_some())?, domain) {
            (Some(remote), Some(domain)) => {
                let mut lifetime = Lifetime::begin()?;
                if let Some(ending) = lifetime.launch(&domain, &remote, arguments.timeout).await? {
                    bail!(ending.reason);
                }
                list_offer(&arguments.upstream.server(remote)).await?
            }
            (Some(remote), None) => list_offer(&arguments.upstream.server(remote)).await?,
            (None, domain) => {
                list_offer(&Server::Command(domain.context("name a server")?)).await?
            }
        },
    )
}

impl Report {
    fn draft(&self, arguments: &Arguments) -> Draft {
        let mut draft = Draft::default();
        draft.comment(0, "Drafted by guard scan. A guess rests on a tool's name, description, schema and annotations: check each one.");
        draft.line(0, "version: \"1\"");
        if let Some(preset) = self.preset {
            draft.comment(
                0,
                &format!("An empty entry keeps the preset's rules; see `guard presets {preset}`."),
            );
            draft.line(0, &format!("extends: {preset}"));
        }
        draft.line(0, "default: deny");
        if !arguments.command.is_empty() && arguments.confinement.enforce != Enforce::None {
            draft.sandbox(&arguments.sandbox.asked().unwrap_or_default());
        }
        draft.section(
            "tools",
            self.tools
                .iter()
                .map(|tool| (tool.name.as_str(), verdict(tool), settings(tool))),
        );
        self.offered.draft(&mut draft);
        draft
    }
}

fn verdict(tool: &Rating) -> String {
    let risk = format!("{:?}", tool.risk).to_lowercase();
    let mark = if tool.guessed { " (a guess)" } else { "" };
    format!("{risk}{mark}: {}", tool.reason)
}

/// The recommended rule. The preset has its own for the tools that it knows.
fn settings(tool: &Rating) -> Vec<String> {
    if !tool.guessed {
        return Vec::new();
    }
    let rule = tool.rule().map(|(key, value)| format!("{key}: {value}"));
    let right = tool.pid_right();
    let pids: Vec<_> = tool
        .pids
        .iter()
        .filter_map(|name| Some(format!("{}: {{pid: {right}}}", argument_key(name)?)))
        .collect();
    let arguments = (!pids.is_empty()).then(|| format!("arguments: {{{}}}", pids.join(", ")));
    rule.into_iter().chain(arguments).collect()
}
