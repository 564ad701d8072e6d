//! What a session asks its driver to do.

use std::time::{Duration, Instant};

use bytes::Bytes;
use guard_types::outcome::Outcome;
use guard_types::results::ResultRules;
use serde_json::Value;

use super::driver::{Driver, Ticket};
use super::grant::Share;
use super::requests::Request;
use super::stream::{ReplyTo, Via};
use crate::Refusal;
use crate::elicitation::Choice;
use crate::{Id, Message, Peer};

/// To be carried out in the order given.
pub enum Action<D: Driver> {
    /// Put a client's message before the gate, then call [`Session::admitted`] or
    /// [`Session::refused`].
    ///
    /// [`Session::admitted`]: super::Session::admitted
    /// [`Session::refused`]: super::Session::refused
    Admit(Candidate<D>),
    /// Send an admitted message to the server.
    Forward(Forward<D>),
    /// Send the server a cancellation or an error, neither of which needs a decision.
    Tell(Bytes),
    /// Put a server's message before the gate, then call
    /// [`Session::inspected`](super::Session::inspected).
    Inspect(Inspection<D>),
    /// Tell the gate how a call ended. With an answer, then call
    /// [`Session::settled`](super::Session::settled).
    Settle(D::Admission, Outcome, Option<Answer<D>>),
    /// Give the gate the answer of the person at the client.
    Elicited(Choice),
    /// Nobody waits for this message any longer, so stop whatever still works on it.
    Over(Ticket),
    Log(Incident),
    /// Call [`Session::expire`](super::Session::expire) at this time, or sooner.
    WakeAt(Instant),
    /// Call [`Grant::expire`](super::Grant::expire) at this time, or sooner.
    WakeGrantAt(Instant),
    /// A subscription on this stream now wants to hear of policy reloads.
    Subscribed(D::Stream),
    /// Every request has its answer. Nothing is forwarded from here on.
    Ended,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Incident {
    Malformed(Peer, String),
    /// What the server printed that is no message.
    Noise(Bytes),
    Notice(String),
}

/// A client's message on its way to the gate.
pub struct Candidate<D: Driver> {
    pub ticket: Ticket,
    pub message: Message,
    pub headers: D::Headers,
    pub stream: D::Stream,
    /// Keeps the client's HTTP response open, for a message that is no request.
    pub reply_to: Option<ReplyTo<D::Stream>>,
    /// Whether it continues a call that was approved and charged already.
    pub is_later_round: bool,
    /// Drop it once the gate has decided.
    pub share: Option<Share>,
}

/// The gate's yes.
pub struct Admitted<D: Driver> {
    pub permit: D::Permit,
    /// Every request has one.
    pub admission: Option<D::Admission>,
    /// How long the server has to answer.
    pub deadline: Option<Duration>,
    pub result_rules: ResultRules,
}

pub struct Forward<D: Driver> {
    pub permit: D::Permit,
    /// For a request, with the id that the server must see.
    pub request: Option<(Ticket, Id)>,
}

/// A server's message that asks something of the client, or lists tools.
pub struct Inspection<D: Driver> {
    pub ticket: Ticket,
    pub message: Message,
    /// What it lists, by name and definition, to be compared with their pins.
    pub tools: Vec<(String, Value)>,
    pub(super) via: Option<Via<D::Stream>>,
    /// The request that the message answers.
    pub(super) request: Option<Box<Request<D>>>,
    pub(super) _share: Option<Share>,
}

/// An answer that waits for what the gate has to add to it.
pub struct Answer<D: Driver> {
    pub(super) request: Box<Request<D>>,
    pub(super) body: Body<D>,
}

pub(super) enum Body<D: Driver> {
    Server {
        /// Holds up what the server sent later.
        ticket: Ticket,
        response: Message,
        via: Option<Via<D::Stream>>,
        /// On the requests for input that the response holds.
        verdict: Result<(), Refusal>,
    },
    /// Why the server's answer will not come.
    Failure(String),
}

impl<D: Driver> Answer<D> {
    /// The server's answer, unless it could be that of another request.
    pub fn response(&self) -> Option<&Message> {
        match &self.body {
            Body::Server { response, .. } => Some(response).filter(|_| !self.request.is_ambiguous),
            Body::Failure(_) => None,
        }
    }
}
