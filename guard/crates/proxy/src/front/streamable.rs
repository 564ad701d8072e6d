//! Clients on Streamable HTTP, with a session or without.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use guard_audit::Event;
use guard_protocol::session::{Delivery, ReplyTo, Stream, Tenancy};
use guard_protocol::{
    self as mcp, BATCHING_REVISION, FIRST_MODERN_REVISION, Field, Malformed, Message, Packet, Peer,
    mcp_headers, reply,
};
use guard_transport::headers::{self, LAST_EVENT_ID, SESSION_ID};
use guard_transport::{Body, Head, QueueReader, SendQueue};
use http::{HeaderMap, Method, StatusCode};
use serde_json::json;
use tokio::sync::SemaphorePermit;
use tokio::time::timeout;

use super::replay::Replays;
use super::respond::{self, HttpError, Response};
use super::sessions::{InUse, Key, Sessions};
use crate::principal::Principal;
use crate::session::{Machine, Relay};
use crate::shared::Proxy;

/// A call that takes longer is answered on a stream, which can be resumed.
const RESUMABLE_AFTER: Duration = Duration::from_secs(1);

/// How a response begins.
enum Opening {
    Answer(Bytes),
    Stream(Option<Delivery>),
    /// It ended with no message.
    Nothing,
}

/// Serves `/mcp`. A POST is answered with one JSON message if the answer is the first thing to come
/// and comes soon, and otherwise with a stream.
pub struct Endpoint {
    pub proxy: Arc<Proxy>,
    pub sessions: Arc<Sessions>,
    pub replays: Arc<Replays>,
}

impl Endpoint {
    pub async fn post(
        &self,
        principal: &Arc<Principal>,
        head: HeaderMap,
        packet: Result<Packet, Malformed>,
        read_slot: Option<SemaphorePermit<'_>>,
    ) -> Result<Response, HttpError> {
        let request = &head;
        let packet = match packet {
            Ok(packet) => packet,
            Err(malformed) => return Ok(self.turn_down_in_session(principal, request, &malformed)),
        };
        let single = match &packet {
            Packet::Single(message) => Some(message),
            Packet::Batch(_) => None,
        };
        let id = single.and_then(Message::request_id);
        let found = self.session_for(principal, request, single).await;
        let (in_use, new_id) = found.map_err(|refusal| refusal.answering(id))?;
        let names_other_revision =
            || revision(request).is_some_and(|named| named != BATCHING_REVISION);
        if single.is_none()
            && (names_other_revision() || !in_use.session.ask(Machine::takes_batches))
        {
            return Ok(self.turn_down(&Malformed::stray_batch()));
        }
        let (expects_answer, is_modern) = (id.is_some(), single.is_some_and(Message::is_modern));

        let (stream, mut reader) = SendQueue::open();
        // Bound last and so dropped first, while the stream still shows whether it was finished.
        let mut in_use = in_use;
        let session = in_use.session.clone();
        in_use.cancels = (session.tenancy != Tenancy::Private).then(|| stream.clone());
        let passed_on = self.proxy.relays().then(|| headers::passed_on(request));
        let accepts_events = headers::accepts_events(request);
        // Its values are slices of an 8 KiB read buffer, which each call in flight would hold.
        drop(head);
        session.room().await;
        let reply_to = ReplyTo::dedicated(stream);
        let mut jobs =
            session.step(|machine, now| machine.client_sent(Ok(packet), reply_to, passed_on, now));
        drop(read_slot);
        let is_recorded = !self.proxy.relays() && session.ask(Machine::revision).is_some();
        let patience = if is_recorded {
            RESUMABLE_AFTER
        } else {
            Body::KEEP_ALIVE
        };
        let patience = accepts_events.then_some(patience);
        // The gate and the exchange with the server run here, on the connection's own task.
        let (head, opening) = jobs.alongside(pin!(open(&mut reader, patience))).await;
        drop(jobs);

        let is_open =
            matches!(opening, Opening::Stream(_)) || session.ask(Machine::revision).is_some();
        let new_id = new_id.filter(|_| is_open && session.link.keeps_sessions());
        in_use.keep |= new_id.is_some();
        let opening = match (opening, &head) {
            // It was cancelled. A request's response is JSON or a stream, so an empty stream.
            (Opening::Nothing, None) if expects_answer => Opening::Stream(None),
            (Opening::Stream(first), _) if is_recorded => {
                reader = self.replays.record(&session, first, reader);
                Opening::Stream(None)
            }
            (opening, _) => opening,
        };
        let own_status = match &opening {
            Opening::Answer(answer) if is_modern && head.is_none() => modern_status(answer),
            Opening::Nothing => StatusCode::ACCEPTED,
            _ => StatusCode::OK,
        };
        let mut response = compose(head, opening, own_status, reader, in_use);
        if let Some(Ok(id)) = new_id.map(|id| id.parse()) {
            response.headers_mut().insert(SESSION_ID, id);
        }
        Ok(response)
    }

    /// Checks the headers against the message, and finds or opens its session.
    async fn session_for(
        &self,
        principal: &Arc<Principal>,
        request: &HeaderMap,
        message: Option<&Message>,
    ) -> Result<(InUse, Option<String>), HttpError> {
        let is_modern = message.is_some_and(Message::is_modern);
        if let Some(message) = message {
            let tool = message
                .subject()
                .filter(|_| is_modern && message.method() == mcp::Method::CallTool);
            let marks = tool
                .and_then(|tool| self.visible_marks(principal, &tool))
                .unwrap_or_default();
            mcp_headers::check(message, &marks, request)
                .map_err(|reason| HttpError::bad_request(reply::HEADER_MISMATCH, reason))?;
        }
        if !is_modern && message.is_some_and(|message| message.method() == mcp::Method::Initialize)
        {
            let (in_use, id) =
                Box::pin(self.sessions.open(principal, Key::Streamable, None)).await?;
            return Ok((in_use, Some(id)));
        }
        if let Some(key) = session_key(request).filter(|_| !is_modern) {
            let in_use = self.sessions.find(principal, key)?;
            if let Some(claimed) = revision(request).filter(|it| mcp::is_modern(it))
                && Some(claimed) != in_use.session.ask(Machine::revision).as_deref()
            {
                return Err(HttpError::bad_request(
                    reply::INVALID_REQUEST,
                    "This session has another MCP-Protocol-Version.",
                ));
            }
            return Ok((in_use, None));
        }
        if !self.proxy.relays() {
            check_stateless(request, message)?;
        }
        Ok((self.sessions.stateless(principal).await?, None))
    }

    /// A hidden tool has none, or a complaint about its headers would show that it exists.
    fn visible_marks(&self, principal: &Principal, tool: &str) -> Option<Vec<mcp_headers::Mark>> {
        let marks = principal.grant.marks(tool).filter(|it| !it.is_empty())?;
        (self.proxy.gate.lists_tool(&principal.stateless, tool)).then_some(marks)
    }

    /// Answers a malformed message that belongs to no session.
    fn turn_down(&self, malformed: &Malformed) -> Response {
        (self.proxy.gate).record(Event::malformed("client", &malformed.reason));
        respond::malformed(malformed)
    }

    fn turn_down_in_session(
        &self,
        principal: &Arc<Principal>,
        request: &HeaderMap,
        malformed: &Malformed,
    ) -> Response {
        match session_key(request).map(|key| self.sessions.find(principal, key)) {
            Some(Ok(in_use)) => {
                in_use
                    .session
                    .apply(|machine, _| machine.client_sent_malformed(malformed));
                respond::malformed(malformed)
            }
            _ => self.turn_down(malformed),
        }
    }

    pub async fn get_or_delete(
        &self,
        principal: &Arc<Principal>,
        method: Method,
        request: &HeaderMap,
    ) -> Result<Response, HttpError> {
        let mut in_use = match session_key(request) {
            Some(key) => self.sessions.find(principal, key)?,
            None if self.proxy.relays() => self.sessions.stateless(principal).await?,
            None => {
                return Err(HttpError::new(
                    StatusCode::METHOD_NOT_ALLOWED,
                    "Without a session, only POST is used.",
                ));
            }
        };
        let session = in_use.session.clone();
        if method == Method::DELETE && session.tenancy == Tenancy::Private {
            in_use.keep = false;
            session.close("The client ended the session.");
            session.released().await;
            return Ok(respond::empty(StatusCode::OK));
        }
        let (stream, mut reader) = SendQueue::open();
        if !self.proxy.relays() {
            if let Some(last_seen) = headers::text(request, &LAST_EVENT_ID) {
                let rest = self.replays.resume(&session, last_seen).ok_or_else(|| {
                    HttpError::bad_request(reply::INVALID_REQUEST, "That stream is no longer kept.")
                })?;
                return Ok(respond::events(Body::events(rest, in_use)));
            }
            // The older stream may be one whose client vanished without closing it.
            let replace =
                |machine: &mut Machine, _| machine.attach(stream).iter().for_each(Stream::close);
            session.apply(replace);
            return Ok(respond::events(Body::events(reader, in_use)));
        }
        let relay = Relay {
            headers: headers::passed_on(request),
            _reply_to: Some(ReplyTo::dedicated(stream.clone())),
            stream,
        };
        session.link.clone().relay(&session, method, relay);
        let (head, opening) = open(&mut reader, Some(Body::KEEP_ALIVE)).await;
        Ok(compose(head, opening, StatusCode::OK, reader, in_use))
    }
}

/// Waits until it is clear whether the response is one JSON message or a stream.
/// After `patience` it is a stream. With none, the client takes only JSON.
async fn open(reader: &mut QueueReader, patience: Option<Duration>) -> (Option<Head>, Opening) {
    let may_stream = patience.is_some();
    let first = std::future::poll_fn(|context| {
        loop {
            if may_stream && reader.is_streaming() {
                return Poll::Ready(Opening::Stream(None));
            }
            return Poll::Ready(match ready!(reader.poll_next(context)) {
                Some(answer) if answer.is_answer => Opening::Answer(answer.data),
                Some(_) if !may_stream => continue,
                Some(first) => Opening::Stream(Some(first)),
                None => Opening::Nothing,
            });
        }
    });
    let opening = match patience {
        // Clients give up on a response whose head is long in coming.
        Some(patience) => (timeout(patience, first).await).unwrap_or(Opening::Stream(None)),
        None => first.await,
    };
    (reader.take_head(), opening)
}

/// The server's status and headers, if it gave any, come before the guard's own.
fn compose(
    head: Option<Head>,
    opening: Opening,
    status: StatusCode,
    reader: QueueReader,
    in_use: InUse,
) -> Response {
    let status = head.as_ref().map_or(status, |head| head.status);
    let mut response = match opening {
        Opening::Answer(answer) => respond::json(status, answer),
        Opening::Nothing => respond::empty(status),
        Opening::Stream(first) => {
            let mut body = Body::events(reader, in_use);
            first.into_iter().for_each(|event| body.push(event));
            respond::events(body)
        }
    };
    if let Some(head) = head.filter(|head| !head.headers.is_empty()) {
        response.headers_mut().extend(head.headers);
    }
    response
}

/// The stateless revision gives some errors an HTTP status, which a stdio server cannot set.
fn modern_status(answer: &Bytes) -> StatusCode {
    const MAX_ERROR_BYTES: usize = 16 << 10;
    let may_be_error =
        answer.len() <= MAX_ERROR_BYTES && memchr::memmem::find(answer, b"\"error\"").is_some();
    let error = may_be_error.then(|| Message::parse(answer.clone(), Peer::Server).ok());
    match error.flatten().and_then(|error| error.number(Field::Code)) {
        Some(reply::METHOD_NOT_FOUND) => StatusCode::NOT_FOUND,
        Some(reply::HEADER_MISMATCH | reply::MISSING_CAPABILITY | reply::UNSUPPORTED_REVISION) => {
            StatusCode::BAD_REQUEST
        }
        _ => StatusCode::OK,
    }
}

fn revision(request: &HeaderMap) -> Option<&str> {
    headers::text(request, &mcp_headers::REVISION)
}

fn session_key(request: &HeaderMap) -> Option<Key> {
    headers::text(request, &SESSION_ID).map(|id| Key::Streamable(id.to_owned()))
}

/// The checks that an HTTP server makes itself, and a stdio server cannot.
fn check_stateless(request: &HeaderMap, message: Option<&Message>) -> Result<(), HttpError> {
    let Some(revision) = revision(request).filter(|revision| mcp::is_modern(revision)) else {
        let text = "This needs an Mcp-Session-Id; send initialize first.";
        return Err(HttpError::bad_request(reply::INVALID_REQUEST, text));
    };
    let is_incomplete =
        |message: &Message| !message.is_modern() || !message.has(Field::ClientCapabilities);
    if message.is_some_and(|message| message.request_id().is_some() && is_incomplete(message)) {
        let text = "A stateless request needs protocolVersion and clientCapabilities in _meta.";
        return Err(HttpError::bad_request(reply::INVALID_PARAMS, text));
    }
    if revision != FIRST_MODERN_REVISION {
        let mut refusal = HttpError::bad_request(
            reply::UNSUPPORTED_REVISION,
            "This revision is not supported.",
        );
        refusal.data = json!({"supported": [FIRST_MODERN_REVISION], "requested": revision}).into();
        return Err(refusal);
    }
    Ok(())
}
