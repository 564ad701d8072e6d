//! The daemon's socket. Only its I/O runs on the runtime's thread.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, mpsc};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use crate::daemon::{Answer, Call, Daemon};
use crate::kernel::{Outcome, Peer};
use guard_host::ebpf::protocol::{
    Action, Cause, Envelope, MAX_REQUEST_BYTES, Message, Refusal, Request, Which, parse,
};
use guard_host::json_line;

const TICK: Duration = Duration::from_millis(200);
/// Between the attempts at a request that has to wait.
const RETRY_PAUSE: Duration = Duration::from_millis(2);
/// How long a daemon that was started on demand waits for more work.
const IDLE_TIME: Duration = Duration::from_secs(2);
const MAX_CONNECTIONS_PER_USER: usize = 320;
/// A client that reads nothing for so long is dropped.
const READER_DEADLINE: Duration = Duration::from_secs(30);
/// How long a client that is turned away has to send its request.
const REQUEST_DEADLINE: Duration = Duration::from_secs(2);
/// How often a failure that lasts is reported.
const REMINDER_PERIOD: Duration = Duration::from_secs(60);
const MAX_QUEUED_EVENTS: usize = 1024;

/// Finds out who has connected. It reads /proc, so it is called off the runtime's thread.
pub(crate) type Identify = Arc<dyn Fn(tokio::net::unix::UCred) -> Outcome<Peer> + Send + Sync>;

/// Lets connections and the clock take turns with the [`Daemon`], in the order of their asking.
#[derive(Clone)]
pub(crate) struct Server {
    daemon: Arc<Mutex<Daemon>>,
    identify: Identify,
}

impl Server {
    pub fn new(daemon: Daemon, identify: Identify) -> Self {
        let daemon = Arc::new(Mutex::new(daemon));
        Self { daemon, identify }
    }

    /// Runs `work` on a thread that may block. It fails only if that panics.
    async fn turn<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Daemon) -> T + Send + 'static,
    ) -> io::Result<T> {
        let mut daemon = self.daemon.clone().lock_owned().await;
        Ok(spawn_blocking(move || work(&mut daemon)).await?)
    }

    /// Serves until SIGTERM or SIGINT or, `on_demand`, until there is nothing to do.
    /// `ring` is readable while denials wait.
    pub async fn run(
        self,
        listener: UnixListener,
        ring: OwnedFd,
        on_demand: bool,
        mut each_tick: impl FnMut(),
    ) -> io::Result<()> {
        let ring = guard_host::sys::watch(ring, Interest::READABLE)?;
        let (mut terminate, mut interrupt) = (
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        );
        let mut clock = tokio::time::interval(TICK);
        let (mut connections, mut per_user) = (JoinSet::new(), HashMap::<u32, Arc<()>>::new());
        let (mut last_busy, mut last_failure) = (Instant::now(), None::<(Refusal, Instant)>);
        loop {
            tokio::select! {
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
                Some(ended) = connections.join_next() => ended?,
                accepted = listener.accept() => match accepted.and_then(|(stream, _)| Ok((stream.peer_cred()?, stream))) {
                    Ok((caller, stream)) => {
                        let place = per_user.entry(caller.uid()).or_default().clone();
                        let open = if caller.uid() == 0 { 0 } else { Arc::strong_count(&place) - 1 };
                        if open <= 2 * MAX_CONNECTIONS_PER_USER {
                            let server = self.clone();
                            connections.spawn(async move {
                                // A client that has left is no fault of the daemon's.
                                let _ = server.converse(stream, open).await;
                                drop(place);
                            });
                        }
                    }
                    // Out of descriptors, most likely; some will be closed.
                    Err(_) => sleep(TICK).await,
                },
                ready = ring.readable() => {
                    if self.turn(Daemon::read_denials).await? {
                        ready?.clear_ready();
                    }
                }
                _ = clock.tick() => {
                    each_tick();
                    let (failure, domains) = self.turn(|daemon| (daemon.tick().err(), daemon.domain_count())).await?;
                    // After a slow tick the next would be due at once, and each request would wait for one.
                    clock.reset();
                    if let Some(failure) = failure.filter(|new| last_failure.as_ref().is_none_or(|(old, at)| old != new || at.elapsed() > REMINDER_PERIOD)) {
                        log::error!("{failure}; the daemon keeps trying");
                        last_failure = Some((failure, Instant::now()));
                    }
                    if domains > 0 || !connections.is_empty() {
                        last_busy = Instant::now();
                    } else if on_demand && last_busy.elapsed() >= IDLE_TIME {
                        break;
                    }
                }
            }
        }
        // With the connections gone, what is left goes into the daemon's own log.
        connections.shutdown().await;
        self.turn(Daemon::flush_denials).await
    }

    /// `open` counts the user's connections, with this one.
    async fn converse(&self, mut stream: UnixStream, open: usize) -> io::Result<()> {
        let (caller, identify) = (stream.peer_cred()?, self.identify.clone());
        let peer = match open <= MAX_CONNECTIONS_PER_USER {
            true => self.turn(move |_| identify(caller)).await?.map(Arc::new),
            false => Err(Cause::Limit.with(format_args!(
                "you have a user's most connections, {MAX_CONNECTIONS_PER_USER}"
            ))),
        };
        let (input, output) = stream.split();
        let (outbox, events) = mpsc::channel(MAX_QUEUED_EVENTS);
        let (mut input, mut output) = (BufReader::new(input), Output { output, events });
        let mut is_first = true;
        loop {
            let line = match peer {
                Ok(_) => {
                    output
                        .forward_events_during(read_line(&mut input))
                        .await??
                }
                Err(_) => timeout(REQUEST_DEADLINE, read_line(&mut input))
                    .await
                    .unwrap_or(Ok(vec![b'\n']))?,
            };
            let envelope = match line.last() {
                None => return Ok(()),
                Some(b'\n') => parse(&line),
                Some(_) => Err(Cause::Limit.with(format_args!(
                    "a request is one line of at most {MAX_REQUEST_BYTES} bytes"
                ))),
            };
            let is_typed = envelope.as_ref().is_ok_and(|envelope| envelope.typed);
            let is_return =
                std::mem::take(&mut is_first) && envelope.as_ref().is_ok_and(is_a_guards_return);
            let answer = match peer
                .clone()
                .and_then(|peer| Ok(Call::new(peer, outbox.clone(), envelope?.request)))
            {
                Ok(call) => output.forward_events_during(self.answer(call)).await??,
                Err(refusal) => Err(refusal),
            };
            match answer {
                Ok((answer, descriptor)) => {
                    output.answer(Message::Answer(answer), descriptor).await?
                }
                Err(refusal) if is_typed => output.answer(Message::Error(refusal), None).await?,
                // A guard of the first release takes any refusal of its return for a release,
                // but tries again after a hang-up.
                Err(refusal) if is_return && refusal.cause != Cause::NoSuchDomain => return Ok(()),
                Err(refusal) => {
                    output
                        .answer(Message::Refusal(refusal.message), None)
                        .await?
                }
            }
            if peer.is_err() || !line.ends_with(b"\n") {
                return Ok(());
            }
        }
    }

    async fn answer(
        &self,
        mut call: Call,
    ) -> io::Result<Outcome<(serde_json::Value, Option<OwnedFd>)>> {
        loop {
            let answer;
            (answer, call) = self
                .turn(move |daemon| (daemon.answer(&mut call), call))
                .await?;
            return Ok(match answer {
                Ok(Answer::Now(answer, descriptor)) => Ok((answer, descriptor)),
                Ok(Answer::Later(outcome)) => {
                    Ok((outcome.await.unwrap_or("revoked".into()).into(), None))
                }
                Ok(Answer::NotYet) => {
                    sleep(RETRY_PAUSE).await;
                    continue;
                }
                Err(refusal) => Err(refusal),
            });
        }
    }
}

fn is_a_guards_return(envelope: &Envelope) -> bool {
    matches!(
        envelope.request,
        Request::On {
            domain: Which::Id(_),
            action: Action::Watch { .. }
        }
    )
}

/// Empty at the end of the input.
async fn read_line(input: &mut BufReader<ReadHalf<'_>>) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    input
        .take(MAX_REQUEST_BYTES as u64)
        .read_until(b'\n', &mut line)
        .await?;
    Ok(line)
}

/// A connection's sending side.
struct Output<'a> {
    output: WriteHalf<'a>,
    events: mpsc::Receiver<Message>,
}

impl Output<'_> {
    async fn forward_events_during<T>(&mut self, work: impl Future<Output = T>) -> io::Result<T> {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                done = &mut work => return Ok(done),
                Some(event) = self.events.recv() => self.send(event, None).await?,
            }
        }
    }

    /// The events that a request has caused go before its answer.
    async fn answer(&mut self, answer: Message, descriptor: Option<OwnedFd>) -> io::Result<()> {
        while let Ok(event) = self.events.try_recv() {
            self.send(event, None).await?;
        }
        self.send(answer, descriptor).await
    }

    async fn send(&mut self, message: Message, descriptor: Option<OwnedFd>) -> io::Result<()> {
        let line = json_line(&message)?;
        let send = async {
            let mut sent = 0;
            if let Some(descriptor) = descriptor {
                let (stream, numbers) = (self.output.as_ref(), [descriptor.as_raw_fd()]);
                let with_descriptor = || {
                    let (bytes, rights) =
                        ([IoSlice::new(&line)], [ControlMessage::ScmRights(&numbers)]);
                    Ok(sendmsg::<()>(
                        stream.as_raw_fd(),
                        &bytes,
                        &rights,
                        MsgFlags::MSG_NOSIGNAL,
                        None,
                    )?)
                };
                sent = stream.async_io(Interest::WRITABLE, with_descriptor).await?;
            }
            self.output.write_all(&line[sent..]).await
        };
        timeout(READER_DEADLINE, send).await?
    }
}
