//! A session's connection to the server.

mod child;

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;

use super::session::{ReplyTo, Session, Ticket};
use super::{Error, Proxy, Server};
use crate::mcp::Message;
use crate::transport::Outlet;

/// The guard's own messages are dropped when the server has left this many unread.
const MAX_UNREAD: usize = 4096;

/// A message that has been allowed to reach the server.
pub struct Outbound {
    pub message: Message,
    /// What is sent: the message, with its ids replaced if the server is shared.
    pub bytes: Bytes,
    /// For a request.
    pub ticket: Option<Ticket>,
    pub relay: Option<Relay>,
}

/// A client's HTTP request that becomes one request to the server, with the same response.
pub struct Relay {
    headers: HeaderMap,
    outlet: Outlet,
    /// Keeps the response open where no pending request does.
    _reply_to: Option<ReplyTo>,
}

impl Relay {
    pub fn new(headers: HeaderMap, outlet: Outlet, reply_to: Option<ReplyTo>) -> Self {
        Self {
            headers,
            outlet,
            _reply_to: reply_to,
        }
    }
}

pub enum Link {
    /// Messages go out in order, and come back on one stream.
    Duplex(Outlet),
}

/// The half of a link that needs its session.
pub enum Driver {
    Child(Box<child::Child>),
}

impl Link {
    pub async fn open(proxy: &Proxy) -> Result<(Self, Driver), Error> {
        let (outlet, inbox) = Outlet::open();
        let driver = match &proxy.server {
            Server::Command(domain) => {
                Driver::Child(child::Child::launch(proxy, domain, inbox).await?.into())
            }
        };
        Ok((Self::Duplex(outlet), driver))
    }

    pub fn send(&self, _session: &Arc<Session>, outbound: Outbound) {
        match self {
            Self::Duplex(outlet) => outlet.send(outbound.bytes),
        }
    }

    /// Sends a notification or an answer that the guard wrote.
    pub fn send_own(&self, _session: &Arc<Session>, message: Bytes) {
        match self {
            Self::Duplex(outlet) if outlet.backlog() < MAX_UNREAD => outlet.send(message),
            Self::Duplex(_) => {}
        }
    }

    pub async fn room(&self) {
        match self {
            Self::Duplex(outlet) => outlet.room().await,
        }
    }

    /// Whether a stateless request is cancelled by closing its connection.
    pub fn cancels_by_hanging_up(&self) -> bool {
        false
    }

    /// Whether the client's later requests will belong to this session.
    pub fn keeps_sessions(&self) -> bool {
        true
    }
}

impl Driver {
    pub fn start(self, session: &Arc<Session>) {
        match self {
            Self::Child(child) => session.proxy.spawn_chore(child.drive(session.clone())),
        }
    }
}
