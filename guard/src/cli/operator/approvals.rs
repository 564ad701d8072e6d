//! `guard approvals`

use std::time::Duration;

use crate::cli::{print, print_json};
use crate::console::{describe_pending, pending_line, waiting_call, waiting_calls};
use guard_gate::control::{Pending, Request};
use guard_os::state::StateDir;
use guard_types::text::printable;

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the calls that wait (the default)
    List,
    /// Show a call with all of its arguments
    Show { id: String },
    /// Let a call through, once
    Approve {
        id: String,
        /// Let every equal call of the same grant through for this long, such as 10m
        #[arg(long = "for", value_name = "TIME", value_parser = parse_period)]
        period: Option<Duration>,
    },
    /// Refuse a call
    Deny { id: String },
}

fn parse_period(text: &str) -> Result<Duration, &'static str> {
    let period = guard_types::duration::parse(text).ok();
    period
        .filter(|period| period.as_secs() > 0)
        .ok_or("give a second or more, such as 90s or 10m")
}

impl Args {
    pub(super) async fn run(self, state: &StateDir) -> anyhow::Result<()> {
        let (id, order) = match self.command.unwrap_or(Command::List) {
            Command::List => return list(state, self.json).await,
            Command::Show { id } => (id, None),
            Command::Approve { id, period } => {
                let seconds = period.map(|period| period.as_secs());
                (
                    id.clone(),
                    Some(("Approved", Request::Approve { id, seconds })),
                )
            }
            Command::Deny { id } => (id.clone(), Some(("Denied", Request::Deny { id }))),
        };
        let (peer, call) = waiting_call(state, &id).await?;
        if let Some((_, request)) = &order {
            peer.order(request).await?;
        }
        if !matches!(order, Some((_, Request::Deny { .. }))) {
            warn_of_obstacles(&call);
        }
        match order {
            _ if self.json => print_json(&call),
            Some((done, _)) => Ok(print(format_args!("{done} {}", pending_line(&call)))?),
            None => Ok(print(describe_pending(&call).join("\n"))?),
        }
    }
}

async fn list(state: &StateDir, json: bool) -> anyhow::Result<()> {
    let calls: Vec<_> = waiting_calls(state)
        .await?
        .into_iter()
        .map(|(_, call)| call)
        .collect();
    if json {
        return print_json(&calls);
    }
    if calls.is_empty() {
        print("No call waits for approval.")?;
    }
    for call in &calls {
        print(pending_line(call))?;
        warn_of_obstacles(call);
    }
    Ok(())
}

fn warn_of_obstacles(call: &Pending) {
    for obstacle in &call.obstacles {
        log::warn!("{}: {}", printable(&call.id), printable(obstacle));
    }
}
