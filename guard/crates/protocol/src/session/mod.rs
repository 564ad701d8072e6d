//! One client's conversation with the server, as a state machine.

mod action;
mod driver;
mod grant;
mod lane;
mod requests;
mod router;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use guard_types::outcome::Outcome;
use guard_types::results::ResultRules;

pub use action::{Action, Admitted, Answer, Candidate, Forward, Incident, Inspection};
pub use driver::{Driver, Ticket};
pub use grant::{Grant, Share};
pub use stream::{Delivery, ReplyTo, Resume, Stream, Via};

use self::action::Body;
use self::grant::Task;
use self::lane::Lane;
use self::requests::{CANCELLATION_GRACE, Request, Requests};
use self::router::Router;
use crate::elicitation::{self, Prompt};
use crate::refusal::{Form, Refusal};
use crate::reply;
use crate::results;
use crate::{
    BATCHING_REVISION, Edits, Field, Id, IdRecovery, Malformed, Message, Method, Packet, Peer,
    Recovered, Role,
};

/// The least that a waiting message counts as.
const SMALL_MESSAGE: usize = 4 << 10;
/// A client is read on while less than this is queued, so that its cancellations are seen.
const MAX_QUEUED_BYTES: usize = 1 << 20;
/// So many of the guard's dialogs are remembered, in order to close them.
const MAX_DIALOGS: usize = 32;
/// How long a task that states no lifetime keeps its place under a limit on concurrent calls.
const MAX_TASK_LIFETIME: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenancy {
    /// One client, from its `initialize` until it leaves.
    Private,
    /// All the stateless requests of one grant, on one server. Their ids are replaced.
    Shared,
    /// One stateless HTTP request, passed on to an HTTP server.
    Passing,
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// Names the session in the log and in counters.
    pub label: Arc<str>,
    pub tenancy: Tenancy,
    /// Whether each request reaches the server as an HTTP request of its own.
    pub is_streamable: bool,
    pub max_pending: u32,
    /// How much of one grant's messages may wait for a decision.
    pub max_waiting_bytes: usize,
}

/// Decides what becomes of each message between one client and the server, on any transport.
///
/// It does no I/O and reads no clock. The driver reports what happened through the methods, with
/// the time where that matters, and after each call drains [`Self::poll_action`]. Messages for the
/// client go straight into its [`Stream`]s.
///
/// Whatever the order of those reports:
///
/// - Messages are forwarded in the order in which the client sent them, and delivered in the
///   order in which the server sent them. Only one that waits for a person is passed, and only a
///   cancellation passes.
/// - A message reaches the server only as a permit that the driver brought back from the gate,
///   and never after it was cancelled or the session began to end.
/// - Each request gets one answer, unless the client withdraws it.
/// - Each admission is settled once.
pub struct Session<D: Driver> {
    driver: D,
    settings: Settings,
    grant: Arc<Grant<D::Admission>>,
    requests: Requests<D>,
    router: Router<D>,
    to_server: Lane<Candidate<D>>,
    to_client: Lane<(Message, Option<Via<D::Stream>>)>,
    /// The messages that wait for a person and are not in `requests`.
    awaiting_person: BTreeSet<Ticket>,
    /// Whether the client said in `initialize` that it can ask its person.
    can_elicit: bool,
    /// The secrets of the guard's questions that the client shows, newest first.
    dialogs: VecDeque<String>,
    /// Follows an answer that the server spread over several lines.
    recovery: IdRecovery,
    actions: VecDeque<Action<D>>,
    /// The streams that were full when they were last written.
    congested: Vec<D::Stream>,
    /// What the server chose in its answer to `initialize`.
    revision: Option<Arc<str>>,
    tickets: u64,
    answered: u64,
    /// How many inspections and answers the driver has yet to bring back.
    outstanding: usize,
    close_reason: Option<String>,
    has_ended: bool,
}

impl<D: Driver> Session<D> {
    /// `side` is the stream for messages that answer no request, if the client has one already.
    pub fn new(
        driver: D,
        settings: Settings,
        grant: Arc<Grant<D::Admission>>,
        side: Option<D::Stream>,
    ) -> Self {
        Self {
            driver,
            settings,
            grant,
            requests: Requests::new(),
            router: Router::new(side),
            to_server: Lane::new(),
            to_client: Lane::new(),
            awaiting_person: BTreeSet::new(),
            can_elicit: false,
            dialogs: VecDeque::new(),
            recovery: IdRecovery::default(),
            actions: VecDeque::with_capacity(2),
            congested: Vec::new(),
            revision: None,
            tickets: 0,
            answered: 0,
            outstanding: 0,
            close_reason: None,
            has_ended: false,
        }
    }

    /// The next thing for the driver to do.
    pub fn poll_action(&mut self, now: Instant) -> Option<Action<D>> {
        while self.actions.is_empty() {
            if let Some(candidate) = self.to_server.pop() {
                self.offer(candidate, now);
            } else if let Some((message, via)) = self.to_client.pop() {
                self.examine(message, via, now);
            } else if self.is_closing() && self.outstanding == 0 && !self.has_ended {
                self.has_ended = true;
                self.router.side.take().iter().for_each(Stream::close);
                return Some(Action::Ended);
            } else {
                break;
            }
        }
        self.actions.pop_front()
    }

    // What the driver may ask.

    pub fn is_closing(&self) -> bool {
        self.close_reason.is_some()
    }

    pub fn close_reason(&self) -> Option<&str> {
        self.close_reason.as_deref()
    }

    pub fn revision(&self) -> Option<Arc<str>> {
        self.revision.clone()
    }

    pub fn side(&self) -> Option<D::Stream> {
        self.router.side.clone()
    }

    /// How many requests await an answer. It is not zero while any message awaits its turn.
    pub fn pending(&self) -> usize {
        let undecided = usize::from(!self.to_server.is_idle());
        (self.requests.len() + self.outstanding).max(undecided)
    }

    /// How many requests the server has answered.
    pub fn answered(&self) -> u64 {
        self.answered
    }

    /// True for a pending request, and for any other message while it waits for a person.
    /// [`Action::Over`] says when that ends.
    pub fn is_awaited(&self, ticket: Ticket) -> bool {
        self.requests.contains(ticket) || self.awaiting_person.contains(&ticket)
    }

    /// The driver checks the revision of a request that has no session.
    pub fn takes_batches(&self) -> bool {
        self.settings.tenancy == Tenancy::Passing
            || self.revision.as_deref() == Some(BATCHING_REVISION)
    }

    /// While false, the driver reads no more from `peer`. That bounds the session's memory, and
    /// keeps a stream open until the message that is meant for it has been delivered.
    pub fn has_room_for(&self, peer: Peer) -> bool {
        match peer {
            Peer::Client => self.to_server.weight() < MAX_QUEUED_BYTES,
            Peer::Server => self.to_client.is_idle(),
        }
    }

    /// A stream that the server's messages have filled. The driver waits for each before it reads on.
    pub fn congested(&self) -> Option<D::Stream> {
        self.congested.iter().find(|it| !it.has_room()).cloned()
    }

    // From the client to the server.

    pub fn client_sent(
        &mut self,
        packet: Result<Packet, Malformed>,
        reply_to: ReplyTo<D::Stream>,
        headers: D::Headers,
        now: Instant,
    ) {
        match packet {
            Ok(Packet::Single(message)) => self.accept(message, reply_to, headers, now),
            Ok(Packet::Batch(members)) if self.takes_batches() => {
                for (member, reply_to) in members.into_iter().zip(reply_to.split()) {
                    match member.and_then(Message::in_batch) {
                        Ok(message) => self.accept(message, reply_to, Default::default(), now),
                        Err(malformed) => self.turn_down(&malformed, reply_to),
                    }
                }
            }
            Ok(Packet::Batch(_)) => self.turn_down(&Malformed::stray_batch(), reply_to),
            Err(malformed) => self.turn_down(&malformed, reply_to),
        }
    }

    /// Logs a client's bad input. If that was an answer, the server stops waiting for it.
    pub fn client_sent_malformed(&mut self, malformed: &Malformed) {
        let reason = &malformed.reason;
        self.log(Incident::Malformed(Peer::Client, reason.clone()));
        if let Recovered::Response(id) = &malformed.recovered {
            let text = format!("The client's answer was not forwarded: {reason}.");
            self.tell(reply::error(Some(id), reply::INTERNAL_ERROR, &text));
        }
    }

    fn turn_down(&mut self, malformed: &Malformed, reply_to: ReplyTo<D::Stream>) {
        self.client_sent_malformed(malformed);
        if let Some(answer) = malformed.answer() {
            reply_to.answer(answer);
        }
    }

    fn accept(
        &mut self,
        message: Message,
        reply_to: ReplyTo<D::Stream>,
        headers: D::Headers,
        now: Instant,
    ) {
        let (choice, rest) = elicitation::take_choice(message);
        if let Some(choice) = choice {
            self.dialogs.retain(|secret| *secret != choice.secret);
            self.actions.push_back(Action::Elicited(choice));
        }
        let Some(message) = rest else { return };
        let (ticket, stream) = (self.next_ticket(), reply_to.stream().clone());
        let reply_to = if let Some(id) = message.request_id() {
            let server_id = match self.settings.tenancy {
                Tenancy::Shared => Id::Number(ticket.0.into()),
                Tenancy::Private | Tenancy::Passing => id.clone(),
            };
            let objection = match &self.close_reason {
                Some(reason) => Some((reply::INTERNAL_ERROR, reason.clone())),
                None => (self.requests).objection(&server_id, self.settings.max_pending),
            };
            if let Some((code, text)) = objection {
                self.notice(format!("a request was turned away: {text}"));
                return reply_to.answer(reply::error(Some(id), code, &text));
            }
            let ids = [id.clone(), server_id];
            let mut request = Request::new(ticket, &message, ids, reply_to);
            if request.method == Method::Initialize {
                self.can_elicit = elicitation::is_offered(&message);
            } else if request.is_modern && request.method.has_rounds() {
                request.can_elicit = self.driver.elicits() && elicitation::is_offered(&message);
            }
            self.requests.insert(request);
            None
        } else if message.method() == Method::Cancelled
            // With ids replaced, an unmatched one would name another client's request.
            && (self.cancel(&message, now) || self.settings.tenancy == Tenancy::Shared)
        {
            return;
        } else {
            Some(reply_to)
        };
        let length = message.bytes().len();
        let candidate = Candidate {
            ticket,
            message,
            headers,
            stream,
            reply_to,
            is_later_round: false,
            share: None,
        };
        self.to_server.push(candidate, length);
    }

    /// Hands the next message to the gate, unless it was withdrawn while it stood in the queue.
    fn offer(&mut self, mut candidate: Candidate<D>, now: Instant) {
        let (ticket, message) = (candidate.ticket, &candidate.message);
        let is_request = message.request_id().is_some();
        if self.is_closing() || (is_request && !self.requests.contains(ticket)) {
            return;
        }
        // `max_pending` bounds the small requests, so a full budget cannot keep out an interrupt.
        let needs_share = match message.role() {
            Role::Request(_) => message.bytes().len() > SMALL_MESSAGE,
            Role::Notification => self.driver.judges(Peer::Client, message),
            Role::Response(_) => false,
        };
        let share = needs_share.then(|| self.share(message)).transpose();
        candidate.share = match share.and_then(|share| self.check_tasks(message).map(|()| share)) {
            Ok(share) => share,
            Err(refusal) => return self.refused(ticket, &refusal),
        };
        if let Some(request) = self.requests.get_mut(ticket)
            && request.is_modern
            && request.method.has_rounds()
        {
            let round = self.grant.begin_round(message, now);
            (request.round, candidate.is_later_round) = (Some(round), !round.is_first());
        }
        self.to_server.hold(ticket);
        self.actions.push_back(Action::Admit(candidate));
    }

    /// Counts `message` against its grant's budget for as long as it waits for the gate.
    fn share(&mut self, message: &Message) -> Result<Share, Refusal> {
        let limit = self.settings.max_waiting_bytes;
        let size = message.bytes().len().max(SMALL_MESSAGE);
        self.grant.share(size, limit).ok_or_else(|| {
            let reason =
                format!("the messages that wait for a decision would exceed {limit} bytes");
            self.notice(match message.role() {
                Role::Notification => format!("a notification was dropped: {reason}"),
                _ => format!("a request was turned away: {reason}"),
            });
            Refusal::Crowded(reason)
        })
    }

    /// Another grant's task looks like one that does not exist.
    fn check_tasks(&mut self, request: &Message) -> Result<(), Refusal> {
        let named = match request.method() {
            Method::Task | Method::TaskResult => request.subject().map(|id| vec![id.into_owned()]),
            Method::Listen => request.texts(Field::TaskIds),
            _ => None,
        };
        let mut named = named.into_iter().flatten();
        let Some(name) = named.find(|task| !self.grant.owns_task(task)) else {
            return Ok(());
        };
        self.notice(format!(
            "{} asked for a task that is not its own",
            self.grant.name
        ));
        Err(Refusal::Unknown { what: "task", name })
    }

    /// The gate has put the message to a person, so those behind it may pass.
    pub fn waits_for_person(&mut self, ticket: Ticket, is_clients_request: bool) {
        self.to_server.release(ticket);
        self.to_client.release(ticket);
        if !is_clients_request && !self.is_closing() {
            self.awaiting_person.insert(ticket);
        }
    }

    /// Tells the client, if it asked for progress, that its request waits for this approval.
    pub fn report_waiting(&mut self, ticket: Ticket, approval: &str) {
        let request = self.requests.get_mut(ticket);
        let Some(request) = request.filter(|it| it.progress.is_some() && it.stream().is_open())
        else {
            return;
        };
        request.reports += 1;
        if let Some((token, progress)) = request.progress.as_ref().zip(request.own_progress()) {
            let text = format!("Waiting for approval {approval}.");
            (request.stream()).send(reply::progress(token, progress, &text).into());
        }
    }

    /// Puts the question about a waiting request to the person at the client, if the client can.
    /// That answers a stateless request, which the client then sends again with the choice.
    pub fn elicit(&mut self, ticket: Ticket, prompt: &Prompt) {
        let Some(request) = self.requests.get_mut(ticket) else {
            return;
        };
        if !request.is_modern && self.can_elicit {
            request.stream().send(prompt.request().into());
            self.dialogs.truncate(MAX_DIALOGS - 1);
            self.dialogs.push_front(prompt.secret.clone());
        } else if request.can_elicit
            && let Some(request) = self.take(ticket)
        {
            let answer = prompt.input_required(&request.client_id);
            request.reply_to.answer(answer);
        }
    }

    /// Has the client close its dialogs about the questions that were settled elsewhere. The
    /// request `ticket` has just stopped waiting, and is not answered yet.
    pub fn close_dialogs(&mut self, ticket: Ticket, is_asking: impl Fn(&str) -> bool) {
        let Some(request) = self.requests.get_mut(ticket) else {
            return;
        };
        self.dialogs.retain(|secret| {
            let stays = is_asking(secret);
            if !stays {
                request
                    .stream()
                    .send(elicitation::withdrawal(secret).into());
            }
            stays
        });
    }

    pub fn admitted(&mut self, ticket: Ticket, admitted: Admitted<D>, now: Instant) {
        let Admitted {
            permit,
            admission,
            deadline,
            result_rules,
        } = admitted;
        self.decided(ticket);
        let request = match (admission, self.requests.get_mut(ticket)) {
            (Some(admission), Some(request)) => {
                request.admission = Some(admission);
                request.result_rules = result_rules;
                request.deadline = deadline.and_then(|time| Some((now.checked_add(time)?, time)));
                self.router.flush_backlog(request.stream());
                let due = request.deadline.map(|(due, _)| Action::WakeAt(due));
                self.actions.extend(due);
                Some((ticket, request.server_id.clone()))
            }
            (Some(admission), None) => return self.settle(Some(admission), Outcome::Unsent),
            (None, _) if self.close_reason.is_some() => return,
            (None, _) => None,
        };
        (self.actions).push_back(Action::Forward(Forward { permit, request }));
    }

    /// A refused notification has no id to answer, so it is only dropped.
    pub fn refused(&mut self, ticket: Ticket, refusal: &Refusal) {
        self.decided(ticket);
        if let Some(request) = self.take(ticket) {
            let answer = refusal.answer(request.form, &request.client_id);
            request.reply_to.answer(answer);
        }
    }

    /// The driver has stopped waiting for a person, since nobody is left to hear the verdict.
    pub fn abandoned(&mut self, ticket: Ticket) {
        self.decided(ticket);
        self.take(ticket);
    }

    fn decided(&mut self, ticket: Ticket) {
        self.to_server.release(ticket);
        if self.awaiting_person.remove(&ticket) {
            self.actions.push_back(Action::Over(ticket));
        }
    }

    // From the server to the client.

    /// `raw` is the text that `packet` was parsed from, if it was not too large to keep.
    pub fn server_sent(
        &mut self,
        packet: Result<Packet, Malformed>,
        raw: &Bytes,
        via: Option<Via<D::Stream>>,
    ) {
        match packet {
            Ok(Packet::Single(message)) => self.hear(message, via),
            Ok(Packet::Batch(members)) if members.iter().any(Result::is_ok) => {
                for member in members {
                    match member {
                        Ok(message) => self.hear(message, via.clone()),
                        Err(malformed) => self.hear_malformed(malformed, &Bytes::new()),
                    }
                }
            }
            Ok(Packet::Batch(members)) => {
                if let Some(malformed) = members.into_iter().find_map(Result::err) {
                    self.hear_malformed(malformed, raw);
                }
            }
            Err(malformed) => self.hear_malformed(malformed, raw),
        }
    }

    fn hear(&mut self, message: Message, via: Option<Via<D::Stream>>) {
        self.recovery.reset();
        let length = message.bytes().len();
        self.to_client.push((message, via), length);
    }

    /// Whoever waits for what could not be read gets an error in its place.
    fn hear_malformed(&mut self, malformed: Malformed, raw: &Bytes) {
        let found = match raw.is_empty() {
            true => vec![malformed.recovered],
            false => self.recovery.read_line(raw),
        };
        let reason = malformed.reason;
        self.log(match found.is_empty() {
            true => Incident::Noise(raw.clone()),
            false => Incident::Malformed(Peer::Server, reason.clone()),
        });
        for recovered in found {
            match recovered {
                Recovered::Response(id) => {
                    let text = format!("The server's answer was not delivered: {reason}.");
                    self.give_up_on(&id, &text);
                }
                Recovered::Request(id) => {
                    let text = format!("The request was not delivered: {reason}.");
                    self.tell(reply::error(Some(&id), malformed.code, &text));
                }
                Recovered::Notification | Recovered::Unknown => {}
            }
        }
    }

    /// Delivers the next message, after the gate has seen it if it needs to.
    fn examine(&mut self, message: Message, via: Option<Via<D::Stream>>, now: Instant) {
        let (request, is_judged) = match message.role() {
            Role::Response(id) => (id.as_ref().and_then(|id| self.take_answered(id)), false),
            Role::Request(_) => (None, true),
            Role::Notification => (None, self.driver.judges(Peer::Server, &message)),
        };
        let may_be_list = (request.as_ref()).is_none_or(|it| it.method == Method::ListTools);
        let tools = if may_be_list {
            message.tools()
        } else {
            Vec::new()
        };
        for (name, definition) in &tools {
            self.grant.saw_tool(name, definition);
        }
        let may_wait = is_judged || message.has(Field::InputRequests);
        let needs_gate = may_wait || !tools.is_empty();
        let share = elicitation::refuse_impostor(&message)
            .and_then(|()| may_wait.then(|| self.share(&message)).transpose());
        let (share, verdict) = match share {
            Ok(share) => (share, Ok(())),
            Err(refusal) => (None, Err(refusal)),
        };
        let inspection = Inspection {
            ticket: self.next_ticket(),
            message,
            tools,
            via,
            request,
            _share: share,
        };
        self.to_client.hold(inspection.ticket);
        self.outstanding += 1;
        match needs_gate && verdict.is_ok() {
            true => self.actions.push_back(Action::Inspect(inspection)),
            false => self.inspected(inspection, verdict, now),
        }
    }

    pub fn inspected(
        &mut self,
        inspection: Inspection<D>,
        verdict: Result<(), Refusal>,
        now: Instant,
    ) {
        let Inspection {
            ticket,
            message,
            via,
            request,
            ..
        } = inspection;
        self.outstanding -= 1;
        self.decided(ticket);
        if let Some(request) = request {
            return self.conclude(request, ticket, message, via, verdict, now);
        }
        self.to_client.release(ticket);
        let stream = match (message.role(), verdict) {
            (Role::Request(id), Err(refusal)) => return self.tell(refusal.answer(Form::Error, id)),
            (_, Err(_)) => return,
            (Role::Response(id), Ok(())) => self.deliver_stray(id.as_ref(), &message, via),
            (_, Ok(())) if self.is_stale_progress(&message) => return,
            (_, Ok(())) => {
                self.observe(&message);
                let Some(message) = self.filter_task_status(message) else {
                    return;
                };
                let message = match elicitation::needs_label(&message, || self.driver.elicits()) {
                    true => elicitation::labelled(message),
                    false => message,
                };
                match (via, self.settings.tenancy) {
                    (Some(via), _) => Some(via.send(message.into_bytes())),
                    (None, Tenancy::Shared) => {
                        router::route_among_clients(&self.requests, &message)
                    }
                    (None, _) => self.router.route(&self.requests, message),
                }
            }
        };
        self.wrote_to(stream);
    }

    /// Whether the server's progress would not rise above what the guard reported for the request.
    fn is_stale_progress(&self, message: &Message) -> bool {
        if message.method() != Method::Progress {
            return false;
        }
        let token = message.id_in(Field::Progressing);
        let request = match self.settings.tenancy {
            Tenancy::Shared => token.and_then(|id| self.requests.named(&id)),
            _ => self.requests.newest(|request| request.progress == token),
        };
        request.and_then(Request::own_progress).is_some_and(|own| {
            let params = message.value(Field::Params).unwrap_or_default();
            params["progress"].as_f64().is_some_and(|next| next <= own)
        })
    }

    /// Notes what a server's notification says of tasks and subscriptions.
    fn observe(&mut self, notification: &Message) {
        match notification.method() {
            Method::TaskStatus => {
                if let Some(task) = notification.text(Field::TaskId) {
                    self.end_task(&task, notification.task_outcome());
                }
            }
            Method::Acknowledged if notification.token(Field::ToolsListChanged) == Some("true") => {
                let id = notification.id_in(Field::SubscriptionId);
                let ticket = id.and_then(|id| Some(self.requests.named(&id)?.ticket));
                if let Some(request) = ticket.and_then(|ticket| self.requests.get_mut(ticket))
                    && !std::mem::replace(&mut request.hears_list_changes, true)
                {
                    (self.actions).push_back(Action::Subscribed(request.stream().clone()));
                }
            }
            _ => {}
        }
    }

    /// An answer that nothing waits for is late, and is dropped, unless the server is repeating
    /// it on a resumed stream or could not tell which request it was refusing.
    fn deliver_stray(
        &mut self,
        id: Option<&Id>,
        response: &Message,
        via: Option<Via<D::Stream>>,
    ) -> Option<D::Stream> {
        // The client would take it for the answer to a request that the server has not seen.
        if id.is_some_and(|id| self.requests.named(&self.requests.meant_by(id)).is_some()) {
            return None;
        }
        let filtered = self.filter_result(response, false, self.driver.strictest_result_rules());
        let filtered = filtered.ok()?;
        let response = filtered.as_ref().unwrap_or(response);
        let mut edits = Edits::of(response);
        self.filter_lists(&mut edits, true);
        if elicitation::needs_label(response, || self.driver.elicits()) {
            elicitation::label(&mut edits);
        }
        match via {
            Some(via) => Some(via.send(edits.finish())),
            None if id.is_none() && self.settings.tenancy == Tenancy::Private => {
                (self.router).send_aside(&self.requests, edits.finish(), false)
            }
            None => None,
        }
    }

    /// Notes what the server's answer starts or ends, and has the call settled.
    fn conclude(
        &mut self,
        mut request: Box<Request<D>>,
        ticket: Ticket,
        response: Message,
        via: Option<Via<D::Stream>>,
        verdict: Result<(), Refusal>,
        now: Instant,
    ) {
        if let Some(round) = request.round.filter(|_| verdict.is_ok()) {
            self.grant.end_round(round, &response, now);
        }
        let has_result = response.has(Field::Result);
        match (request.method, &request.task) {
            (Method::Initialize, _) if has_result => {
                self.revision = response.text(Field::OfferedRevision).map(Into::into);
            }
            (Method::TaskResult, Some(task)) if has_result => {
                self.end_task(task, Some(response.outcome()));
            }
            (Method::Task, Some(task)) => self.end_task(task, response.task_outcome()),
            _ => {
                if let Some(task) = response.created_task() {
                    self.begin_task(&task, &response, &mut request, now);
                }
            }
        }
        // On a resumed stream, a server may repeat its answer to an earlier use of the id.
        let is_elsewhere = (via.as_ref()).is_some_and(|via| !via.stream.is(request.stream()));
        request.is_ambiguous |= is_elsewhere;
        let outcome = match response.outcome() {
            Outcome::RpcError | Outcome::ToolError if request.is_ambiguous => Outcome::Lost,
            outcome => outcome,
        };
        let body = Body::Server {
            ticket,
            response,
            via,
            verdict,
        };
        self.settle_then_answer(request, outcome, body);
    }

    fn begin_task(&mut self, id: &str, created: &Message, call: &mut Request<D>, now: Instant) {
        let lifetime = created.number(Field::Ttl).map(Duration::from_millis);
        let expires = now + lifetime.unwrap_or(Duration::MAX).min(MAX_TASK_LIFETIME);
        let task = Task {
            created: now,
            expires,
            session: self.settings.label.clone(),
            result_rules: self.result_rules_for(call),
            admission: call.admission.take(),
        };
        let displaced = self.grant.adopt_task(id, task);
        self.settle(displaced, Outcome::Lost);
        self.actions.push_back(Action::WakeGrantAt(expires));
        let unseen = self.is_closing().then_some(Outcome::Lost);
        self.end_task(id, created.task_outcome().or(unseen));
    }

    fn end_task(&mut self, id: &str, outcome: Option<Outcome>) {
        if let Some(outcome) = outcome {
            self.settle(self.grant.end_task(id), outcome);
        }
    }

    fn settle_then_answer(
        &mut self,
        mut request: Box<Request<D>>,
        outcome: Outcome,
        body: Body<D>,
    ) {
        self.outstanding += 1;
        let admission = request.admission.take();
        let answer = Answer { request, body };
        match admission {
            Some(call) => (self.actions).push_back(Action::Settle(call, outcome, Some(answer))),
            None => self.settled(answer, None),
        }
    }

    /// Sends the answer. `note` is what the agent should know about the call besides.
    pub fn settled(&mut self, Answer { request, body }: Answer<D>, note: Option<String>) {
        self.outstanding -= 1;
        let stream = request.stream().clone();
        let (response, via, verdict) = match body {
            Body::Server {
                ticket,
                response,
                via,
                verdict,
            } => {
                self.to_client.release(ticket);
                (response, via, verdict)
            }
            Body::Failure(reason) => {
                let text = note.map_or(reason.clone(), |note| format!("{reason} {note}"));
                let error = reply::error(Some(&request.client_id), reply::INTERNAL_ERROR, &text);
                if stream.is_open() {
                    request.reply_to.answer(error);
                } else if self.settings.tenancy == Tenancy::Private {
                    self.router.send_aside(&self.requests, error, false);
                }
                return;
            }
        };
        let rules = self.result_rules_for(&request);
        let is_call = matches!(request.method, Method::CallTool | Method::TaskResult);
        let answer = match verdict.and_then(|()| self.filter_result(&response, is_call, rules)) {
            Ok(filtered) => self.edited(&request, filtered.as_ref().unwrap_or(&response), note),
            Err(refusal) => refusal.answer(request.form, &request.client_id),
        };
        let mut used = stream.clone();
        match via {
            Some(via) if via.stream.is(&stream) => {
                request.reply_to.answer_resumably(answer, via.resume);
            }
            Some(via) if !stream.is_open() => used = via.send(answer),
            _ => request.reply_to.answer(answer),
        }
        self.wrote_to(Some(used));
    }

    /// The server's answer as the client gets it.
    fn edited(&self, request: &Request<D>, response: &Message, note: Option<String>) -> Bytes {
        let mut edits = Edits::of(response);
        self.filter_lists(&mut edits, request.method == Method::ListTools);
        if request.method == Method::Initialize && self.driver.keeps_sessions() {
            edits.advertise_list_changes();
        }
        if elicitation::needs_label(response, || self.driver.elicits()) {
            elicitation::label(&mut edits);
        }
        if let Some(note) = note {
            edits.add_note(&note);
        }
        // Not every client takes 7.0 or "7" for 7, and each must agree on what was answered.
        if response.token(Field::Id).and_then(Id::parse).as_ref() != Some(&request.client_id) {
            edits.replace(Field::Id, &request.client_id);
        }
        if self.settings.tenancy == Tenancy::Shared {
            edits.replace(Field::SubscriptionId, &request.client_id);
        }
        edits.finish()
    }

    fn result_rules_for(&self, request: &Request<D>) -> ResultRules {
        match (request.method, &request.task) {
            _ if request.is_ambiguous => self.driver.strictest_result_rules(),
            (Method::Task | Method::TaskResult, task) => self.result_rules_of(task.as_deref()),
            _ => request.result_rules,
        }
    }

    fn result_rules_of(&self, task: Option<&str>) -> ResultRules {
        let known = task.and_then(|task| self.grant.result_rules_of(task));
        known.unwrap_or_else(|| self.driver.strictest_result_rules())
    }

    /// The message as `rules` have it, if that differs.
    fn filter_result(
        &mut self,
        message: &Message,
        answers_a_call: bool,
        rules: ResultRules,
    ) -> Result<Option<Message>, Refusal> {
        results::filter(message, answers_a_call, rules).map_err(|why| {
            self.notice(format!("a result was withheld: it {why}"));
            Refusal::Rule {
                rule: "(result)".to_owned(),
                message: format!("The call was made, but its result is withheld: it {why}."),
                retry_after: None,
            }
        })
    }

    /// A notification of a task's state can hold its result. `None` if that is withheld.
    fn filter_task_status(&mut self, message: Message) -> Option<Message> {
        if message.method() != Method::TaskStatus {
            return Some(message);
        }
        let rules = self.result_rules_of(message.text(Field::TaskId).as_deref());
        Some(
            self.filter_result(&message, false, rules)
                .ok()?
                .unwrap_or(message),
        )
    }

    /// An answer may be taken for that of another request, so a list is looked for in every result.
    fn filter_lists(&self, edits: &mut Edits, may_be_tool_list: bool) {
        let message = edits.message();
        let holds_list = |field| message.token(field).is_some_and(|it| it.starts_with('['));
        if holds_list(Field::Tools) && may_be_tool_list {
            edits.filter_tools(|name| self.driver.lists_tool(name));
        } else if holds_list(Field::Tools) {
            edits.drop_tools(|name| !self.driver.lists_tool(name));
        }
        if holds_list(Field::Tasks) {
            edits.filter_tasks(|task| self.grant.owns_task(task));
        }
    }

    /// Makes `stream` the side stream, and returns the one that it replaces.
    pub fn attach(&mut self, stream: D::Stream) -> Option<D::Stream> {
        if self.is_closing() {
            return Some(stream);
        }
        self.router.flush_backlog(&stream);
        self.router.side.replace(stream)
    }

    /// Tells each client that listens for it that the tool list may have changed.
    pub fn policy_changed(&mut self) {
        for request in self.requests.iter().filter(|r| r.hears_list_changes) {
            let notification = reply::tools_changed(Some(&request.client_id));
            request.stream().send(notification.into());
        }
        if self.revision.is_some() {
            (self.router).send_aside(&self.requests, reply::tools_changed(None), false);
        }
    }

    // Every way in which a request ends without the server's answer.

    /// Answers with an error, because the server will not answer.
    pub fn give_up(&mut self, ticket: Ticket, outcome: Outcome, reason: &str) {
        if let Some(request) = self.take(ticket) {
            self.settle_then_answer(request, outcome, Body::Failure(reason.to_owned()));
        }
    }

    /// Likewise, for the forwarded request that the server knows by `id`.
    pub fn give_up_on(&mut self, id: &Id, reason: &str) {
        if let Some(request) = self.take_answered(id) {
            self.settle_then_answer(request, Outcome::Lost, Body::Failure(reason.to_owned()));
        }
    }

    /// Carries out the client's `notifications/cancelled`, if it names a request.
    fn cancel(&mut self, notification: &Message, now: Instant) -> bool {
        let wanted = notification.id_in(Field::RequestId);
        let named = self.tickets_where(|request| Some(&request.client_id) == wanted.as_ref());
        // Two clients of one grant may use the same id, and then neither is cancelled.
        let [ticket] = named[..] else { return false };
        let is_shared = self.settings.tenancy == Tenancy::Shared;
        self.withdraw(ticket, now, |id| match is_shared {
            true => (Edits::of(notification).replace(Field::RequestId, id)).finish(),
            false => notification.bytes().clone(),
        });
        true
    }

    /// Cancels the stateless requests whose client has hung up.
    pub fn cancel_abandoned(&mut self, now: Instant) {
        for ticket in self.tickets_where(|request| !request.stream().is_open()) {
            self.withdraw(ticket, now, |id| {
                reply::cancelled(id, "The client disconnected.")
            });
        }
    }

    /// Gives up a request on `stream` that still waits for approval, now that its client has left.
    pub fn withdraw_unsent(&mut self, stream: &D::Stream) {
        let reason = "The connection closed before the request was approved, so it was not sent.";
        for ticket in self.tickets_where(|r| !r.is_forwarded() && r.stream().is(stream)) {
            self.give_up(ticket, Outcome::Unsent, reason);
        }
    }

    fn withdraw(&mut self, ticket: Ticket, now: Instant, notification: impl Fn(&Id) -> Bytes) {
        let Some(mut request) = self.take(ticket) else {
            return;
        };
        self.tell_server_to_stop(&request, notification(&request.server_id));
        // On Streamable HTTP the request's stream is closed now, so its end would go unseen.
        let may_run_on = !self.settings.is_streamable && request.method != Method::Listen;
        match request.admission.take() {
            Some(admission) if may_run_on => {
                let until = now + CANCELLATION_GRACE;
                (self.requests).presume_running(request.server_id.clone(), admission, until);
                self.actions.push_back(Action::WakeAt(until));
            }
            admission => self.settle(admission, Outcome::Cancelled),
        }
    }

    fn tell_server_to_stop(&mut self, request: &Request<D>, notification: Bytes) {
        let is_private = self.settings.tenancy == Tenancy::Private;
        // Over HTTP, closing its connection is what cancels a stateless request.
        let hangs_up = self.settings.is_streamable && (request.is_modern || !is_private);
        if request.is_forwarded() && !hangs_up {
            if is_private {
                self.requests.reserve(request);
            }
            self.tell(notification);
        }
    }

    /// Cancels the calls that are past their deadline, and stops counting cancelled ones as running.
    pub fn expire(&mut self, now: Instant) {
        for ticket in self.tickets_where(|r| r.deadline.is_some_and(|(due, _)| due <= now)) {
            let Some(request) = self.take(ticket) else {
                continue;
            };
            let allowed = request.deadline.map_or(Duration::ZERO, |(_, time)| time);
            let reason = format!(
                "The server did not answer within the policy's deadline of {}, so the call was \
                 cancelled. It may have had an effect.",
                humantime::format_duration(allowed)
            );
            self.tell_server_to_stop(&request, reply::cancelled(&request.server_id, &reason));
            self.settle_then_answer(request, Outcome::Lost, Body::Failure(reason));
        }
        let over = self.requests.take_running(|until| until <= now);
        self.settle(over, Outcome::Cancelled);
        (self.actions).extend(self.requests.next_expiry().map(Action::WakeAt));
    }

    /// Answers every pending request with `reason`. [`Action::Ended`] follows the last answer.
    pub fn close(&mut self, reason: &str) {
        if self.is_closing() {
            return;
        }
        self.close_reason = Some(reason.to_owned());
        for ticket in self.tickets_where(|_| true) {
            self.give_up(ticket, Outcome::Lost, reason);
        }
        let cancelled = self.requests.take_running(|_| true);
        self.settle(cancelled, Outcome::Cancelled);
        let tasks = (self.grant).end_tasks(|task| task.session == self.settings.label);
        self.settle(tasks, Outcome::Lost);
        let waiting = std::mem::take(&mut self.awaiting_person);
        self.actions.extend(waiting.into_iter().map(Action::Over));
    }

    // Helpers.

    fn wrote_to(&mut self, stream: Option<D::Stream>) {
        if let Some(full) = stream.filter(|stream| !stream.has_room()) {
            self.congested.retain(|it| !it.has_room() && !it.is(&full));
            self.congested.push(full);
        }
    }

    fn next_ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }

    fn tickets_where(&self, wanted: impl Fn(&Request<D>) -> bool) -> Vec<Ticket> {
        let chosen = self.requests.iter().filter(|request| wanted(request));
        chosen.map(|request| request.ticket).collect()
    }

    fn take(&mut self, ticket: Ticket) -> Option<Box<Request<D>>> {
        let request = self.requests.remove(ticket)?;
        self.actions.push_back(Action::Over(ticket));
        Some(request)
    }

    /// The request that the server answers by `id`. A cancelled one is settled here.
    fn take_answered(&mut self, id: &Id) -> Option<Box<Request<D>>> {
        let Some(request) = self.requests.take_answered(id) else {
            let cancelled = self.requests.answered_late(id);
            self.settle(cancelled, Outcome::Cancelled);
            return None;
        };
        self.answered += 1;
        self.actions.push_back(Action::Over(request.ticket));
        Some(request)
    }

    fn settle(&mut self, calls: impl IntoIterator<Item = D::Admission>, outcome: Outcome) {
        let settle = |admission| Action::Settle(admission, outcome, None);
        self.actions.extend(calls.into_iter().map(settle));
    }

    fn tell(&mut self, message: Bytes) {
        self.actions.push_back(Action::Tell(message));
    }

    fn notice(&mut self, text: String) {
        self.log(Incident::Notice(text));
    }

    fn log(&mut self, incident: Incident) {
        self.actions.push_back(Action::Log(incident));
    }
}
