//! `guard doctor`: what this host can enforce.

use std::process::ExitCode;

use serde::Serialize;

use super::fix::FixFlags;
use crate::cli::{Globals, print, print_json};
use guard_host::tracer::{Tracer, yama_advice, yama_scope};
use guard_host::{self as confine, Domain, DomainReport, Enforce, Plan, Streams, Tier, Unproven};
use guard_os::state::{NETWORK_REMEDY, StateDir};
use guard_types::sandbox::Sandbox;

#[derive(clap::Args)]
pub(in crate::cli) struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    fix: FixFlags,
}

#[derive(Serialize)]
struct Report {
    /// The tier that `--enforce auto` takes.
    auto: Option<Tier>,
    tiers: [Finding; 2],
    /// Running domains that have a way out.
    warnings: Vec<Warning>,
    /// What will block a target even on the eBPF tier, each with its remedies.
    obstacles: Vec<String>,
    /// Why the state folder is unsafe where it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    state_folder: Option<Unproven>,
}

#[derive(Serialize)]
struct Finding {
    tier: Tier,
    proven: bool,
    unprotected: Vec<String>,
    #[serde(flatten)]
    missing: Option<Unproven>,
    /// The same for the tier with `--sandbox`, where it works without.
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox: Option<Box<Finding>>,
    /// Why a sandbox's limits would be refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    no_limits: Option<String>,
}

#[derive(Serialize)]
struct Warning {
    domain: String,
    unprotected: Vec<String>,
}

impl Doctor {
    pub(super) async fn run(self, globals: &Globals) -> anyhow::Result<ExitCode> {
        if self.fix.are_given() {
            return self.fix.run(self.json);
        }
        let state = globals.state()?;
        let tiers = [
            examine(Tier::Ebpf, Enforce::Ebpf, &state).await?,
            examine(Tier::Landlock, Enforce::Landlock, &state).await?,
        ];
        let domains = confine::host_domains().await;
        let obstacles = obstacles(&domains);
        let exposed = domains
            .into_iter()
            .filter(|domain| !domain.unprotected.is_empty());
        let report = Report {
            auto: tiers
                .iter()
                .find(|finding| finding.proven)
                .map(|finding| finding.tier),
            tiers,
            warnings: exposed
                .map(|domain| Warning {
                    domain: domain.name,
                    unprotected: domain.unprotected,
                })
                .collect(),
            obstacles,
            state_folder: (state.network_danger()).map(|it| Unproven::new(it, NETWORK_REMEDY)),
        };
        match self.json {
            true => print_json(&report)?,
            false => show(&report)?,
        }
        Ok(crate::cli::verdict(report.auto.is_some()))
    }
}

fn obstacles(domains: &[DomainReport]) -> Vec<String> {
    let mut found = Vec::from_iter(yama_advice(yama_scope()));
    if !nix::unistd::geteuid().is_root() {
        found.push(
            "The kernel will block a target that is not this user's. Have root start the guard \
             with `--user` and the target's user."
                .into(),
        );
    }
    for domain in domains.iter().filter(|domain| !domain.targets.is_empty()) {
        let blocked = Tracer::of_report(domain).obstacles_to(&domain.targets);
        found.extend(blocked.iter().map(|it| format!("{}: {it}", domain.name)));
    }
    found
}

async fn examine(tier: Tier, enforce: Enforce, state: &StateDir) -> anyhow::Result<Finding> {
    let mut finding = prove(tier, enforce, state, None).await?;
    // No daemon or boot parameter would help such a kernel.
    if tier == Tier::Ebpf && !finding.proven {
        finding.missing = guard_daemon::check_kernel().err().or(finding.missing);
    }
    if finding.proven {
        let sandbox = Sandbox {
            workspace: Some(Vec::new()),
            ..Sandbox::default()
        };
        let mut sandboxed = prove(tier, enforce, state, Some(sandbox)).await?;
        sandboxed.no_limits = confine::sandbox::limits::obstacle(tier == Tier::Ebpf);
        finding.sandbox = Some(Box::new(sandboxed));
    }
    Ok(finding)
}

/// Makes a domain as `run` would, which has a process confine itself and see a denial.
async fn prove(
    tier: Tier,
    enforce: Enforce,
    state: &StateDir,
    sandbox: Option<Sandbox>,
) -> anyhow::Result<Finding> {
    let is_sandboxed = sandbox.is_some();
    let plan = Plan {
        name: "doctor".into(),
        enforce,
        observe: false,
        state: state.clone(),
        sealed: Vec::new(),
        scope: Default::default(),
        sandbox,
        keep_ptrace: false,
    };
    let command = match is_sandboxed {
        true => vec!["/bin/sh".into(), "-c".into(), ":".into()],
        false => vec!["/proc/self/exe".into()],
    };
    let attempt = async {
        let domain = Domain::create_quietly(plan, &command).await?;
        let mut outcome = Ok(domain.unprotected());
        // A sandbox is proven at each launch.
        if is_sandboxed {
            match domain.launch(Streams::Quiet).await {
                Ok(mut backend) => drop(backend.wait().await),
                Err(error) => outcome = Err(error),
            }
        }
        domain.end().await;
        outcome
    };
    let (unprotected, missing) = match attempt.await {
        Ok(unprotected) => (unprotected, None),
        Err(confine::Error::Unavailable { reason, .. }) => (Vec::new(), Some(reason)),
        Err(confine::Error::Daemon(refusal)) => (
            Vec::new(),
            Some(Unproven::new(refusal, "See the daemon's own messages")),
        ),
        Err(other) if is_sandboxed => {
            let remedy = "Put that right, or run without a sandbox";
            (Vec::new(), Some(Unproven::new(other, remedy)))
        }
        Err(other) => return Err(other.into()),
    };
    Ok(Finding {
        tier,
        proven: missing.is_none(),
        unprotected,
        missing,
        sandbox: None,
        no_limits: None,
    })
}

fn show(report: &Report) -> std::io::Result<()> {
    let not_protected = |open: &[String]| {
        open.iter()
            .try_for_each(|item| print(format_args!("{:10}not protected: {item}", "")))
    };
    let verdict = |label: &str, finding: &Finding, proof: &str| {
        match &finding.missing {
            None => print(format_args!("{label:10}works: {proof}"))?,
            Some(Unproven { cause, remedy }) => print(format_args!(
                "{label:10}missing: {cause}\n{:10}remedy: {remedy}",
                ""
            ))?,
        }
        not_protected(&finding.unprotected)?;
        let mut no_limits = finding.no_limits.iter();
        no_limits.try_for_each(|why| print(format_args!("{:10}limits are refused: {why}", "")))
    };
    for finding in &report.tiers {
        let proof = "the kernel refused a confined process what it had just allowed";
        verdict(&finding.tier.to_string(), finding, proof)?;
        if let Some(sandbox) = &finding.sandbox {
            let proof = "with --sandbox it also refused files and sockets";
            verdict(" sandbox", sandbox, proof)?;
        }
    }
    for Warning {
        domain,
        unprotected,
    } in &report.warnings
    {
        print(format_args!("warning   the running domain {domain}"))?;
        not_protected(unprotected)?;
    }
    if let Some(Unproven { cause, remedy }) = &report.state_folder {
        print(format_args!("warning   {cause}\n{:10}remedy: {remedy}", ""))?;
    }
    for obstacle in &report.obstacles {
        print(format_args!("targets   {obstacle}"))?;
    }
    match report.auto {
        Some(tier) => print(format_args!("`--enforce auto` takes the {tier} tier.")),
        None => {
            print("No tier works here, so `guard run` launches nothing without `--enforce none`.")
        }
    }
}
