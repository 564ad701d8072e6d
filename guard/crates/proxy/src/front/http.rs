//! The HTTP listener: connections, routes and request bodies.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::{HeaderMap, Method, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{MissedTickBehavior, interval, timeout};
use tokio_util::sync::CancellationToken;

use super::access::{Access, ListenerSettings};
use super::respond::{HttpError, Response};
use super::sessions::Sessions;
use super::{sse, streamable};
use crate::lifetime::Ending;
use crate::principal::Principal;
use crate::shared::Proxy;
use guard_audit::Event;
use guard_protocol::{Malformed, Packet, Peer};
use guard_transport::{Accepted, FrameBuffer, Listener, headers};

/// How long a connection may be silent between requests, or take over a request's head or body.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long a connection gets to finish when it is being refused or the guard is stopping.
const PARTING: Duration = Duration::from_secs(2);
const SWEEP_PERIOD: Duration = Duration::from_secs(1);
/// How many connections beyond the limit are told so at once. Others are just closed.
const MAX_TURNED_AWAY: usize = 64;
/// A body above this size holds one of its grant's read slots until it has been submitted.
const LARGE_BODY: usize = 256 << 10;

struct Front {
    proxy: Arc<Proxy>,
    mcp: streamable::Endpoint,
    access: Access,
    stopping: CancellationToken,
}

pub async fn serve(
    proxy: &Arc<Proxy>,
    listener: Listener,
    settings: ListenerSettings,
    local_grant: &str,
    ending: impl Future<Output = Ending>,
) -> u8 {
    let front = Arc::new(Front {
        proxy: proxy.clone(),
        mcp: streamable::Endpoint {
            proxy: proxy.clone(),
            sessions: Sessions::new(proxy),
            replays: Arc::default(),
        },
        access: Access::new(settings, local_grant),
        stopping: CancellationToken::new(),
    });
    raise_descriptor_limit(proxy.limits.max_connections);
    log::info!("listening on {}/mcp", listener.origin());
    let accepting = tokio::spawn(front.clone().accept(listener));
    let mut ending = pin!(ending);
    let mut sweeps = interval(SWEEP_PERIOD);
    sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let ending = loop {
        tokio::select! {
            ending = &mut ending => break ending,
            _ = sweeps.tick() => {}
        }
        (front.mcp.sessions).sweep(front.access.still_valid().as_deref());
        front.mcp.replays.sweep();
    };
    accepting.abort();
    front.mcp.sessions.end_all(&ending.reason).await;
    front.stopping.cancel();
    proxy.chores_done().await;
    ending.status
}

/// Each connection may need another to the server. The usual soft limit is 1,024 in all.
fn raise_descriptor_limit(connections: u32) {
    let needed = 2 * u64::from(connections) + 1024;
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(
            Resource::RLIMIT_NOFILE,
            needed.clamp(soft, hard.max(soft)),
            hard,
        );
    }
}

impl Front {
    async fn accept(self: Arc<Self>, listener: Listener) {
        let slots = Arc::new(Semaphore::new(self.proxy.limits.max_connections as usize));
        let turned_away = Arc::new(Semaphore::new(MAX_TURNED_AWAY));
        loop {
            let (connection, front) = (listener.accept().await, self.clone());
            if let Ok(slot) = slots.clone().try_acquire_owned() {
                self.proxy.spawn_chore(async move {
                    front.converse(connection).await;
                    drop(slot);
                });
            } else if let Ok(slot) = turned_away.clone().try_acquire_owned() {
                tokio::spawn(async move {
                    let _ = timeout(PARTING, front.turn_away(connection)).await;
                    drop(slot);
                });
            }
        }
    }

    async fn converse(self: Arc<Self>, connection: Accepted) {
        let Some(Ok(stream)) = self
            .stopping
            .run_until_cancelled(connection.establish())
            .await
        else {
            return;
        };
        let service = service_fn(|request| async {
            let response = self.route(request).await;
            Ok::<_, Infallible>(response.unwrap_or_else(|refusal| self.refuse(refusal)))
        });
        let mut builder = http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(PATIENCE);
        let mut conversation = pin!(builder.serve_connection(TokioIo::new(stream), service));
        if self
            .stopping
            .run_until_cancelled(conversation.as_mut())
            .await
            .is_none()
        {
            conversation.as_mut().graceful_shutdown();
            let _ = timeout(PARTING, conversation).await;
        }
    }

    async fn turn_away(&self, connection: Accepted) {
        let limit = self.proxy.limits.max_connections;
        let text = format!("{limit} connections are open, which is the limit (--max-connections).");
        let service = service_fn(|request: http::Request<Incoming>| async {
            discard(request.into_body()).await;
            Ok::<_, Infallible>(self.refuse(HttpError::new(StatusCode::SERVICE_UNAVAILABLE, &text)))
        });
        if let Ok(stream) = connection.establish().await {
            let mut builder = http1::Builder::new();
            let _ = builder
                .keep_alive(false)
                .serve_connection(TokioIo::new(stream), service)
                .await;
        }
    }

    fn refuse(&self, refusal: HttpError) -> Response {
        // Clients probe with these as a matter of course.
        if ![StatusCode::NOT_FOUND, StatusCode::METHOD_NOT_ALLOWED].contains(&refusal.status) {
            let notice = format!(
                "an HTTP request got {}: {}",
                refusal.status.as_u16(),
                refusal.text
            );
            self.proxy.gate.record(Event::notice(notice));
        }
        refusal.into_response()
    }

    async fn route(&self, request: http::Request<Incoming>) -> Result<Response, HttpError> {
        let (head, body) = request.into_parts();
        let principal = self.access.check(&head.headers)?;
        let mut slot = None;
        match (head.uri.path().trim_end_matches('/'), &head.method) {
            ("/mcp", &Method::POST) => {
                let packet = self
                    .read(&principal, &head.headers, body, &mut slot)
                    .await?;
                // Like the headers, it is a slice of the connection's read buffer.
                drop(head.uri);
                self.mcp.post(&principal, head.headers, packet, slot).await
            }
            ("/mcp", &Method::GET | &Method::DELETE) => {
                Box::pin(
                    self.mcp
                        .get_or_delete(&principal, head.method, &head.headers),
                )
                .await
            }
            ("/sse", &Method::GET) => {
                Box::pin(sse::open(&self.mcp.sessions, &principal, &head)).await
            }
            ("/message", &Method::POST) => {
                let packet = self
                    .read(&principal, &head.headers, body, &mut slot)
                    .await?;
                Box::pin(sse::post(&self.mcp.sessions, &principal, &head.uri, packet)).await
            }
            ("/mcp" | "/sse" | "/message", _) => Err(HttpError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "This HTTP method is not used here.",
            )),
            _ => Err(HttpError::new(
                StatusCode::NOT_FOUND,
                "MCP is served at /mcp, and HTTP+SSE at /sse.",
            )),
        }
    }

    /// A large body waits for one of its grant's read slots, and leaves it in `slot`.
    async fn read<'a>(
        &self,
        principal: &'a Arc<Principal>,
        head: &HeaderMap,
        mut body: Incoming,
        slot: &mut Option<SemaphorePermit<'a>>,
    ) -> Result<Result<Packet, Malformed>, HttpError> {
        if !headers::has_content_type(head, headers::JSON) {
            let text = "A message must have the Content-Type application/json.";
            return Err(HttpError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, text));
        }
        let limit = self.proxy.limits.max_message_size;
        let mut message = FrameBuffer::new(limit);
        let reading = async {
            let mut size = 0;
            while !message.is_too_large() && body.size_hint().lower() <= limit as u64 {
                let Some(frame) = body.frame().await else {
                    return Ok(true);
                };
                let piece = frame?.into_data().unwrap_or_default();
                message.push(&piece);
                size += piece.len();
                if size > LARGE_BODY && slot.is_none() {
                    *slot = principal.read_slots.acquire().await.ok();
                }
            }
            hyper::Result::Ok(false)
        };
        let outcome = {
            let mut reading = pin!(reading);
            match reading.as_mut().now_or_never() {
                Some(outcome) => Ok(outcome),
                None => {
                    let outcome = timeout(PATIENCE, reading).await;
                    // The grant may have been removed, or have expired, while the body came in.
                    self.access.check(head)?;
                    outcome
                }
            }
        };
        match outcome {
            Ok(Ok(true)) => Ok(message.take().parse(Peer::Client)),
            Ok(Ok(false)) => {
                // A client that is still writing would otherwise see a reset, not the refusal.
                tokio::spawn(timeout(PARTING, discard(body)));
                let text = format!(
                    "The message is larger than the limit of {limit} bytes (--max-message-size)."
                );
                Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, text))
            }
            _ => Err(HttpError::new(
                StatusCode::BAD_REQUEST,
                "The message did not arrive whole.",
            )),
        }
    }
}

async fn discard(mut body: Incoming) {
    while let Some(Ok(_)) = body.frame().await {}
}
