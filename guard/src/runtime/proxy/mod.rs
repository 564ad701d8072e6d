//! Carries messages between clients and a server, and puts each request before the gate.
//!
//! A *front* speaks to clients, a *link* speaks to the server, and a [`session::Session`] joins
//! one to the other. Only the session judges, so every pairing of transports gets the same checks.

mod front;
mod limits;
mod link;
mod principal;
mod session;

use std::io;
use std::sync::Arc;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Semaphore, watch};

pub use limits::Limits;

use super::gate::Gate;
use crate::confine::{self, Domain};
use crate::text::{printable, tell};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Domain(#[from] confine::Error),
    #[error("cannot use the standard streams or the signals: {0}")]
    Io(#[from] io::Error),
    #[error("{0} servers are running already, which is the limit (--max-children)")]
    TooManyChildren(u32),
}

/// The server that the guard stands in front of.
pub enum Server {
    /// A command that speaks stdio, launched once for each session.
    Command(Arc<Domain>),
}

/// How much the proxy tells the operator on standard error. The audit log is not affected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum LogLevel {
    /// Also each session's start and end
    Debug,
    /// Also the address that is served
    #[default]
    Info,
    /// Also trouble with the server
    Warn,
    /// Only the tier, and what needs the operator
    Error,
}

pub struct Settings {
    pub server: Server,
    pub limits: Limits,
    pub log_level: LogLevel,
}

/// What all sessions share.
pub struct Proxy {
    gate: Arc<Gate>,
    server: Server,
    limits: Limits,
    log_level: LogLevel,
    children: Arc<Semaphore>,
    /// Each task that must finish before the guard exits holds a receiver.
    chores: watch::Sender<()>,
}

impl Proxy {
    pub fn new(gate: Arc<Gate>, settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            gate,
            server: settings.server,
            children: Arc::new(Semaphore::new(settings.limits.max_children as usize)),
            limits: settings.limits,
            log_level: settings.log_level,
            chores: watch::Sender::new(()),
        })
    }

    /// Serves the client on the standard streams until it, the server or `stop` ends the session.
    /// Returns the exit status.
    pub async fn serve_stdio(self: &Arc<Self>, grant: &str, stop: &mut Stop) -> Result<u8, Error> {
        front::stdio::serve(self, grant, stop).await
    }

    /// Runs `chore` in the background. The guard does not exit before it is done.
    fn spawn_chore(&self, chore: impl Future<Output = ()> + Send + 'static) {
        let ticket = self.chores.subscribe();
        tokio::spawn(async move {
            chore.await;
            drop(ticket);
        });
    }

    fn say(&self, level: LogLevel, text: impl std::fmt::Display) {
        if level >= self.log_level {
            tell(printable(&text.to_string()));
        }
    }
}

/// The signals that end the guard. They are caught from the moment that this is made.
pub struct Stop([(Signal, u8); 3]);

impl Stop {
    pub fn catch() -> io::Result<Self> {
        let catch = |kind: SignalKind| {
            let status = u8::try_from(128 + kind.as_raw_value()).unwrap_or(u8::MAX);
            signal(kind).map(|signal| (signal, status))
        };
        Ok(Self([
            catch(SignalKind::terminate())?,
            catch(SignalKind::interrupt())?,
            catch(SignalKind::hangup())?,
        ]))
    }

    /// Waits for one of them, and returns the status that a shell would report for it.
    async fn requested(&mut self) -> u8 {
        std::future::poll_fn(|context| {
            let mut signals = self.0.iter_mut();
            let caught = signals.find_map(|(signal, status)| {
                signal.poll_recv(context).is_ready().then_some(*status)
            });
            caught.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
        })
        .await
    }
}

/// What a pending request is told when the server has gone.
fn exited(status: u8) -> String {
    format!("The server exited with status {status}, and its debugging state is lost.")
}
