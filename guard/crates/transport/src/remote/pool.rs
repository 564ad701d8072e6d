//! HTTP/1.1 connections to one server, and those that wait to be used again.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use guard_types::sync::lock;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use nix::sys::resource::{Resource, getrlimit};

use crate::Stream;

/// Node and uvicorn close an idle connection after 5 s. A request sent just then would be lost.
const MAX_IDLE_TIME: Duration = Duration::from_secs(4);
/// Some servers close one sooner: gunicorn after 2 s.
const SAFE_IDLE_TIME: Duration = Duration::from_secs(1);
/// Idle connections hold at most one in so many of the descriptors that the guard may open.
const IDLE_SHARE: u64 = 8;

/// The idle connections, each with the time when it was put back.
///
/// The oldest that is safe is used first, so that a load which comes in waves keeps its
/// connections. Otherwise each trough would close some for the next peak to open again, which
/// fragments the heap. If none is safe, the newest is used.
#[derive(Default)]
pub(super) struct Pool(Mutex<VecDeque<(Connection, Instant)>>);

impl Pool {
    pub fn take(&self) -> Option<Connection> {
        let (mut idle, now) = (lock(&self.0), Instant::now());
        loop {
            let safe = idle.partition_point(|(_, since)| now - *since >= SAFE_IDLE_TIME);
            let (mut connection, since) = idle.remove(safe).or_else(|| idle.pop_back())?;
            // This notices a server that has closed the connection.
            connection.poll(&mut Context::from_waker(Waker::noop()));
            if now - since < MAX_IDLE_TIME
                && connection.driver.is_some()
                && connection.sender.is_ready()
            {
                return Some(connection);
            }
        }
    }

    pub fn keep(&self, connection: Connection) {
        let (mut idle, now) = (lock(&self.0), Instant::now());
        let is_stale = |(_, since): &(Connection, Instant)| now - *since >= MAX_IDLE_TIME;
        while idle.front().is_some_and(is_stale) || idle.len() as u64 > connection.max_idle {
            idle.pop_front();
        }
        idle.push_back((connection, now));
    }
}

type Driver = http1::Connection<TokioIo<Box<dyn Stream>>, Full<Bytes>>;

/// It has no task of its own: whoever uses it drives it.
pub(super) struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    driver: Option<Pin<Box<Driver>>>,
    /// How many others may wait in the pool beside it.
    max_idle: u64,
}

impl Connection {
    pub async fn over(stream: Box<dyn Stream>) -> hyper::Result<Self> {
        // Small embedded servers write such headers. No header is passed on as it was written.
        let (sender, driver) = http1::Builder::new()
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true)
            .handshake(TokioIo::new(stream))
            .await?;
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
        Ok(Self {
            sender,
            driver: Some(Box::pin(driver)),
            max_idle: descriptors / IDLE_SHARE,
        })
    }

    /// Queues the request. Its response comes only while the connection is driven.
    pub fn send(
        &mut self,
        request: http::Request<Full<Bytes>>,
    ) -> impl Future<Output = hyper::Result<http::Response<Incoming>>> + use<> {
        self.sender.send_request(request)
    }

    /// Does the connection's I/O until `work` is done.
    pub fn drive<T>(
        &mut self,
        mut work: impl Future<Output = T> + Unpin,
    ) -> impl Future<Output = T> {
        std::future::poll_fn(move |context| {
            // This takes the task's waker from `work`, so the connection cannot wake it for nothing.
            if let Some(done) = (&mut work).now_or_never() {
                return Poll::Ready(done);
            }
            self.poll(context);
            work.poll_unpin(context)
        })
    }

    /// Once it ends, dropping it fails the request or body that waits on it.
    fn poll(&mut self, context: &mut Context) {
        self.driver
            .take_if(|driver| driver.as_mut().poll(context).is_ready());
    }
}
