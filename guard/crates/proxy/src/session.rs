//! Drives a session's state machine: gives it the time, and carries out its actions.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use guard_audit::Event;
use guard_gate::{Admission, Asked, Caller, Gate, Permit, Waiting};
use guard_protocol::Refusal;
use guard_protocol::session::{
    self as machine, Action, Admitted, Candidate, Driver, Forward, Incident, Inspection, ReplyTo,
    Settings, Stream, Tenancy, Ticket,
};
use guard_protocol::{Id, Message, Peer};
use guard_transport::{Frame, SendQueue};
use guard_types::results::ResultRules;
use guard_types::sync::lock;
use http::HeaderMap;
use tokio::sync::{Notify, SetOnce};

use super::error::Error;
use super::jobs::{Alarm, Jobs};
use super::principal::Principal;
use super::shared::{Proxy, Server};

/// How long one client that does not read may hold up a server that others share.
const MAX_STALL: Duration = Duration::from_secs(30);
/// How often a request that waits for a person reports progress.
const PROGRESS_PERIOD: Duration = Duration::from_secs(5);

pub type Machine = machine::Session<Live>;
pub type Via = machine::Via<SendQueue>;

/// A session's connection to the server. Nothing is sent on it but what a permit holds.
pub trait Link: Send + Sync {
    /// Queues the message, or adds to `jobs` what sends it. It must not call into the session.
    fn send(self: Arc<Self>, session: &Arc<Session>, outbound: Outbound, jobs: &mut Jobs);

    /// Passes on a client's GET or DELETE, where the server speaks Streamable HTTP.
    fn relay(self: Arc<Self>, _: &Arc<Session>, _: http::Method, _: Relay) {}

    /// Completes when the server can take more. `None` if it can now.
    fn room(&self) -> Option<BoxFuture<'_, ()>>;

    /// Whether the client's later requests will belong to this session.
    fn keeps_sessions(&self) -> bool {
        true
    }
}

pub struct Outbound {
    pub permit: Permit,
    /// For a request, with the id that the server must see.
    pub request: Option<(Ticket, Id)>,
    pub relay: Option<Relay>,
    /// The guard wrote it, and drops it if the server lags far behind.
    pub is_own: bool,
}

/// A client's HTTP request that becomes one request to the server, with the same response.
pub struct Relay {
    pub headers: HeaderMap,
    pub stream: SendQueue,
    /// Keeps the response open where no pending request does.
    pub _reply_to: Option<ReplyTo<SendQueue>>,
}

/// A [`Machine`] with the gate, the link and the clock around it.
///
/// It has no task of its own. Whichever task has news for the machine calls [`Self::step`], which
/// holds the lock while it carries out the actions that follow, so they keep their order. An action
/// that may have to wait becomes a job, and reports back with another step.
pub struct Session {
    pub proxy: Arc<Proxy>,
    pub principal: Arc<Principal>,
    pub tenancy: Tenancy,
    pub link: Arc<dyn Link>,
    caller: Caller,
    state: Mutex<State>,
    alarm: Alarm,
    /// Fires after each step.
    stepped: Notify,
    ended: SetOnce<()>,
    released: SetOnce<()>,
    /// The exit status of the server, if this session launched it and it has gone.
    pub exit_status: OnceLock<u8>,
}

struct State {
    machine: Machine,
    /// The jobs that wait for a message to be over.
    watchers: BTreeMap<Ticket, Waker>,
}

/// The machine's view of the running guard.
pub struct Live {
    gate: Arc<Gate>,
    caller: Caller,
    link: Arc<dyn Link>,
}

impl Driver for Live {
    type Stream = SendQueue;
    /// Those to pass on, where both sides speak Streamable HTTP.
    type Headers = Option<HeaderMap>;
    type Permit = (Permit, Option<Relay>);
    type Admission = Box<Admission>;

    fn judges(&self, from: Peer, notification: &Message) -> bool {
        self.gate.judges(&self.caller, from, notification)
    }

    fn lists_tool(&self, name: &str) -> bool {
        self.gate.lists_tool(&self.caller, name)
    }

    fn strictest_result_rules(&self) -> ResultRules {
        self.gate.strictest_result_rules(&self.caller)
    }

    fn elicits(&self) -> bool {
        self.gate.elicits(&self.caller)
    }

    fn keeps_sessions(&self) -> bool {
        self.link.keeps_sessions()
    }
}

impl Session {
    /// `side` is the stream for messages that answer no request, if the client has one already.
    pub fn new(
        proxy: &Arc<Proxy>,
        principal: &Arc<Principal>,
        tenancy: Tenancy,
        link: Arc<dyn Link>,
        side: Option<SendQueue>,
    ) -> Result<Arc<Self>, Error> {
        let mut caller = principal.stateless.clone();
        if tenancy == Tenancy::Private {
            // Unique across restarts, and no secret.
            let random = getrandom::u64().map_err(std::io::Error::other)?;
            caller.session = format!("{random:016x}").into();
        }
        let settings = Settings {
            label: caller.session.clone(),
            tenancy,
            is_streamable: matches!(proxy.server, Server::Streamable(_)),
            max_pending: proxy.limits.max_pending,
            max_waiting_bytes: proxy.limits.max_waiting_bytes(),
        };
        let live = Live {
            gate: proxy.gate.clone(),
            caller: caller.clone(),
            link: link.clone(),
        };
        Ok(Arc::new(Self {
            proxy: proxy.clone(),
            principal: principal.clone(),
            tenancy,
            link,
            caller,
            state: Mutex::new(State {
                machine: Machine::new(live, settings, principal.grant.clone(), side),
                watchers: BTreeMap::new(),
            }),
            alarm: Alarm::default(),
            stepped: Notify::new(),
            ended: SetOnce::new(),
            released: SetOnce::new(),
            exit_status: OnceLock::new(),
        }))
    }

    /// Runs `link`, which returns when the session has ended and the server has been let go.
    pub fn run(self: &Arc<Self>, link: impl Future<Output = ()> + Send + 'static) {
        let session = self.clone();
        self.proxy.spawn_chore(async move {
            let Caller { grant, .. } = &session.caller;
            let label = &session.caller.session;
            log::debug!("session {label} of {grant} began");
            link.await;
            session.ended().await;
            let reason = session.ask(|machine| machine.close_reason().map(str::to_owned));
            log::debug!(
                "session {label} of {grant} ended. {}",
                reason.unwrap_or_default()
            );
            let _ = session.released.set(());
        });
        tokio::spawn(self.announce_reloads());
    }

    /// Gives the machine an input, and returns what is left to do about it.
    pub fn step(self: &Arc<Self>, input: impl FnOnce(&mut Machine, Instant)) -> Jobs {
        let (now, mut jobs) = (Instant::now(), Jobs::default());
        let State { machine, watchers } = &mut *lock(&self.state);
        input(machine, now);
        while let Some(action) = machine.poll_action(now) {
            self.perform(action, watchers, &mut jobs);
        }
        self.stepped.notify_waiters();
        jobs
    }

    /// A step whose jobs go on by themselves.
    pub fn apply(self: &Arc<Self>, input: impl FnOnce(&mut Machine, Instant)) {
        self.step(input).start();
    }

    pub fn ask<T>(&self, question: impl FnOnce(&Machine) -> T) -> T {
        question(&lock(&self.state).machine)
    }

    fn perform(
        self: &Arc<Self>,
        action: Action<Live>,
        watchers: &mut BTreeMap<Ticket, Waker>,
        jobs: &mut Jobs,
    ) {
        let mut send = |permit, request, relay, is_own| {
            let outbound = Outbound {
                permit,
                request,
                relay,
                is_own,
            };
            self.link.clone().send(self, outbound, jobs);
        };
        match action {
            Action::Forward(Forward { permit, request }) => {
                send(permit.0, request, permit.1, false)
            }
            Action::Tell(message) => {
                if let Some(permit) = Permit::for_housekeeping(message) {
                    send(permit, None, None, true);
                }
            }
            Action::Admit(candidate) => jobs.push(self.clone().admit(candidate)),
            Action::Inspect(inspection) => jobs.push(self.clone().inspect(inspection)),
            Action::Settle(admission, outcome, answer) => {
                let session = self.clone();
                jobs.push(async move {
                    let response = answer.as_ref().and_then(|answer| answer.response());
                    let gate = &session.proxy.gate;
                    let note = gate.finish(admission, outcome, response).await;
                    answer.map_or_else(Jobs::default, |answer| {
                        session.step(|machine, _| machine.settled(answer, note))
                    })
                });
            }
            Action::Elicited(choice) => self.proxy.gate.elicited(&self.caller, &choice),
            Action::Over(ticket) => watchers.remove(&ticket).into_iter().for_each(Waker::wake),
            Action::Log(incident) => self.proxy.gate.record(match incident {
                Incident::Malformed(Peer::Client, reason) => Event::malformed("client", &reason),
                Incident::Malformed(Peer::Server, reason) => Event::malformed("server", &reason),
                Incident::Noise(text) => Event::noise(&text),
                Incident::Notice(text) => Event::notice(text),
            }),
            Action::WakeAt(due) => {
                let session = Arc::downgrade(self);
                self.alarm.set(due, move || {
                    if let Some(session) = session.upgrade() {
                        session.alarm.clear();
                        session.apply(Machine::expire);
                    }
                });
            }
            Action::WakeGrantAt(due) => self.principal.expire_tasks_at(due),
            // Other sessions watch for reloads from their start.
            Action::Subscribed(stream) if self.tenancy == Tenancy::Passing => {
                let announcing = self.announce_reloads();
                tokio::spawn(async move {
                    tokio::select! {
                        () = announcing => {}
                        () = stream.closed() => {}
                    }
                });
            }
            Action::Subscribed(_) => {}
            Action::Ended => drop(self.ended.set(())),
        }
    }

    async fn admit(self: Arc<Self>, candidate: Candidate<Live>) -> Jobs {
        let (ticket, stream) = (candidate.ticket, candidate.stream);
        let is_request = candidate.reply_to.is_none();
        let waiting = Waiting::new(is_request);
        let (message, is_later_round) = (candidate.message, candidate.is_later_round);
        // Pinned first, because `select!` would move it twice.
        let verdict = {
            let gate = &self.proxy.gate;
            let deciding = pin!(gate.admit(&self.caller, message, is_later_round, &waiting));
            tokio::select! {
                biased;
                verdict = deciding => Some(verdict),
                () = self.unwanted(ticket, &waiting, is_request.then_some(&stream)) => None,
            }
        };
        drop(candidate.share);
        if waiting.has_begun() {
            let is_asking = |secret: &str| self.proxy.gate.is_asking(secret);
            drop(self.step(|machine, _| machine.close_dialogs(ticket, is_asking)));
        }
        self.step(|machine, now| match verdict {
            None => machine.abandoned(ticket),
            Some(Err(refusal)) => machine.refused(ticket, &refusal),
            Some(Ok(admitted)) => {
                let relay = candidate.headers.map(|headers| Relay {
                    headers,
                    stream,
                    _reply_to: candidate.reply_to,
                });
                let admitted = Admitted {
                    permit: (admitted.permit, relay),
                    admission: admitted.admission,
                    deadline: admitted.deadline,
                    result_rules: admitted.result_rules,
                };
                machine.admitted(ticket, admitted, now);
            }
        })
    }

    async fn inspect(self: Arc<Self>, mut inspection: Inspection<Live>) -> Jobs {
        let tools = std::mem::take(&mut inspection.tools);
        self.proxy.gate.saw_tools(&self.caller, tools).await;
        let waiting = Waiting::new(false);
        let verdict = tokio::select! {
            biased;
            verdict = self.proxy.gate.inspect(&self.caller, &inspection.message, &waiting) => verdict,
            () = self.unwanted(inspection.ticket, &waiting, None) => Err(Refusal::Rule {
                rule: "(approval)".to_owned(),
                message: "The session ended before the operator answered.".to_owned(),
                retry_after: None,
            }),
        };
        self.step(|machine, now| machine.inspected(inspection, verdict, now))
    }

    /// Completes once a message waits for a person and nobody is left to hear the verdict.
    /// `client` is the stream of a client's request.
    async fn unwanted(
        self: &Arc<Self>,
        ticket: Ticket,
        waiting: &Waiting,
        client: Option<&SendQueue>,
    ) {
        let asked = waiting.begun().await;
        // Its jobs are spawned. Run here, each message that waits would deepen the stack.
        drop(self.step(|machine, _| machine.waits_for_person(ticket, client.is_some())));
        match client {
            Some(client) => tokio::select! {
                () = self.over(ticket) => {}
                () = client.closed() => {}
                () = Box::pin(self.keep_client_informed(ticket, asked)) => {}
            },
            None => self.over(ticket).await,
        }
    }

    /// Asks the person at the client where a rule says so, and reports progress. It never completes.
    async fn keep_client_informed(self: &Arc<Self>, ticket: Ticket, asked: &Asked) {
        if let Some(prompt) = &asked.prompt {
            drop(self.step(|machine, _| machine.elicit(ticket, prompt)));
        }
        loop {
            drop(self.step(|machine, _| machine.report_waiting(ticket, &asked.id)));
            tokio::time::sleep(PROGRESS_PERIOD).await;
        }
    }

    /// Completes when the message has been answered, cancelled or given up.
    /// Only one job at a time may wait for a ticket.
    pub async fn over(&self, ticket: Ticket) {
        std::future::poll_fn(|context| {
            let State { machine, watchers } = &mut *lock(&self.state);
            if !machine.is_awaited(ticket) {
                return Poll::Ready(());
            }
            watchers.insert(ticket, context.waker().clone());
            Poll::Pending
        })
        .await;
    }

    /// Takes what the server sent. Returns when the client can take more.
    pub async fn hear(self: &Arc<Self>, frame: Frame, via: Option<Via>) {
        let own_stream = via.as_ref().map(|via| via.stream.clone());
        let raw = frame.bytes();
        let packet = frame.parse(Peer::Server);
        self.apply(move |machine, _| machine.server_sent(packet, &raw, via));
        self.until(|machine| machine.has_room_for(Peer::Server))
            .await;
        let congested = || match &own_stream {
            Some(own) => (!own.has_room()).then(|| own.clone()),
            None => self.ask(Machine::congested),
        };
        while let Some(stream) = congested().filter(|_| !self.ended.initialized()) {
            Box::pin(self.wait_for_client(&stream)).await;
        }
    }

    async fn wait_for_client(self: &Arc<Self>, stream: &SendQueue) {
        if self.tenancy != Tenancy::Shared {
            self.unless_ended(stream.room()).await;
        } else if (tokio::time::timeout(MAX_STALL, stream.room()).await).is_err() {
            stream.close();
            self.apply(Machine::cancel_abandoned);
        }
    }

    /// Waits until the session and the server can take more from the client.
    pub async fn room(&self) {
        self.until(|machine| machine.has_room_for(Peer::Client))
            .await;
        if let Some(room) = self.link.room() {
            room.await;
        }
    }

    pub async fn until(&self, ready: impl Fn(&Machine) -> bool) {
        while !self.ask(&ready) {
            let stepped = pin!(self.stepped.notified());
            if !self.ask(&ready) {
                stepped.await;
            }
        }
    }

    /// Answers every pending request with `reason`, and lets the server go.
    pub fn close(self: &Arc<Self>, reason: &str) {
        self.apply(|machine, _| machine.close(reason));
    }

    pub async fn ended(&self) {
        self.ended.wait().await;
    }

    pub async fn unless_ended<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.ended() => None,
            done = work => Some(done),
        }
    }

    /// Waits until the server has been ended, or told that the session is over.
    pub async fn released(&self) {
        self.released.wait().await;
    }

    fn announce_reloads(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        let (session, mut changes) = (self.clone(), self.proxy.gate.policy_changes());
        changes.mark_unchanged();
        async move {
            while let Some(Ok(())) = session.unless_ended(changes.changed()).await {
                session.apply(|machine, _| machine.policy_changed());
            }
        }
    }
}
