//! The requests that await an answer, and the cancelled ones that a server may answer still.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use guard_types::results::ResultRules;

use super::stream::{ReplyTo, Stream};
use super::{Driver, Ticket};
use crate::refusal::Form;
use crate::reply;
use crate::rounds::Round;
use crate::{Field, Id, Message, Method};

/// A server that honours a cancellation never answers, so neither ids nor slots are kept for good.
const MAX_RESERVED: usize = 1024;
pub(super) const CANCELLATION_GRACE: Duration = Duration::from_secs(30);
/// While so many cancelled calls are within their grace, no request is taken.
const MAX_RUNNING: usize = 1024;

pub(super) struct Request<D: Driver> {
    pub ticket: Ticket,
    pub client_id: Id,
    /// Differs from the client's on a server that clients share.
    pub server_id: Id,
    pub method: Method,
    pub form: Form,
    pub is_modern: bool,
    /// The answer that bears its id could be that of another request.
    pub is_ambiguous: bool,
    /// The client's own progress token.
    pub progress: Option<Id>,
    /// How often the guard has reported progress under that token while the request waited.
    pub reports: u32,
    /// For a stateless request: its answer may ask the person at the client.
    pub can_elicit: bool,
    pub hears_logs: bool,
    pub hears_list_changes: bool,
    /// The task that the request is about.
    pub task: Option<String>,
    pub round: Option<Round>,
    /// Set when the request is forwarded.
    pub admission: Option<D::Admission>,
    pub deadline: Option<(Instant, Duration)>,
    pub result_rules: ResultRules,
    pub reply_to: ReplyTo<D::Stream>,
}

impl<D: Driver> Request<D> {
    pub fn new(
        ticket: Ticket,
        message: &Message,
        [client_id, server_id]: [Id; 2],
        reply_to: ReplyTo<D::Stream>,
    ) -> Box<Self> {
        let is_modern = message.is_modern();
        Box::new(Self {
            ticket,
            client_id,
            server_id,
            method: message.method(),
            form: Form::of(message),
            is_modern,
            is_ambiguous: false,
            progress: message.id_in(Field::ProgressToken),
            reports: 0,
            can_elicit: false,
            hears_logs: !is_modern || message.has(Field::LogLevel),
            hears_list_changes: false,
            task: message.text(Field::TaskId).map(Into::into),
            round: None,
            admission: None,
            deadline: None,
            result_rules: ResultRules::default(),
            reply_to,
        })
    }

    pub fn stream(&self) -> &D::Stream {
        self.reply_to.stream()
    }

    /// The last progress that the guard has reported. Progress must rise, so it stays just above
    /// zero and leaves the scale to the server.
    pub fn own_progress(&self) -> Option<f64> {
        Some(f64::from(self.reports.checked_sub(1)?) / 1e6)
    }

    pub fn is_forwarded(&self) -> bool {
        self.admission.is_some()
    }
}

/// Decides which request an answer belongs to.
///
/// A client must not get one request's error taken for another's, since an error can earn a
/// refund. So an id is not used again while an answer with it may come, and where that cannot be
/// known the request is marked as ambiguous.
pub(super) struct Requests<D: Driver> {
    /// Oldest first.
    pending: BTreeMap<Ticket, Box<Request<D>>>,
    by_server_id: BTreeMap<Id, Ticket>,
    /// The ids of cancelled requests whose answer may yet come.
    reserved: HashMap<Id, Ticket>,
    /// Cancelled calls that keep their place under a limit on concurrent calls, and until when.
    running: HashMap<Id, (D::Admission, Instant)>,
    /// What is known of the ids that `reserved` had no room for.
    highest_forgotten: Option<i128>,
    forgot_text: bool,
}

impl<D: Driver> Requests<D> {
    pub fn new() -> Self {
        Self {
            pending: BTreeMap::new(),
            by_server_id: BTreeMap::new(),
            reserved: HashMap::new(),
            running: HashMap::new(),
            highest_forgotten: None,
            forgot_text: false,
        }
    }

    /// The error code and text, if no request can be taken under this id.
    pub fn objection(&self, id: &Id, limit: u32) -> Option<(i32, String)> {
        if self.by_server_id.contains_key(id) {
            let text = "A request with this id is still pending; use another id.";
            Some((reply::INVALID_REQUEST, text.to_owned()))
        } else if self.is_cancelled(id) {
            let text = "A cancelled request with this id may still be answered; use another id.";
            Some((reply::INVALID_REQUEST, text.to_owned()))
        } else if self.running.len() >= MAX_RUNNING {
            let text = format!("{MAX_RUNNING} cancelled requests may still be running; wait.");
            Some((reply::INTERNAL_ERROR, text))
        } else if self.pending.len() >= limit as usize {
            let text = format!("{limit} requests are pending, which is the limit (--max-pending).");
            Some((reply::INTERNAL_ERROR, text))
        } else {
            None
        }
    }

    fn is_cancelled(&self, id: &Id) -> bool {
        self.reserved.contains_key(id) || self.running.contains_key(id)
    }

    pub fn insert(&mut self, mut request: Box<Request<D>>) {
        let id = &request.server_id;
        request.is_ambiguous = match id {
            Id::Number(number) => Some(*number) <= self.highest_forgotten || id.is_inexact(),
            Id::Text(_) => self.forgot_text,
        };
        self.by_server_id.insert(id.clone(), request.ticket);
        self.pending.insert(request.ticket, request);
    }

    pub fn len(&self) -> usize {
        self.pending.len()
    }

    /// Oldest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Request<D>> {
        self.pending.values().map(|request| &**request)
    }

    pub fn contains(&self, ticket: Ticket) -> bool {
        self.pending.contains_key(&ticket)
    }

    pub fn get_mut(&mut self, ticket: Ticket) -> Option<&mut Request<D>> {
        self.pending.get_mut(&ticket).map(|request| &mut **request)
    }

    pub fn named(&self, server_id: &Id) -> Option<&Request<D>> {
        let request = self.pending.get(self.by_server_id.get(server_id)?);
        request.map(|request| &**request)
    }

    /// The forwarded request with the newest open stream, among those that are `wanted`.
    pub fn newest(&self, wanted: impl Fn(&Request<D>) -> bool) -> Option<&Request<D>> {
        let mut newest_first = self.iter().rev();
        newest_first
            .find(|request| request.is_forwarded() && wanted(request) && request.stream().is_open())
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<Box<Request<D>>> {
        let request = self.pending.remove(&ticket)?;
        self.by_server_id.remove(&request.server_id);
        Some(request)
    }

    /// The id that the server means by `id`. The official clients take `"7"` for an answer to 7.
    pub fn meant_by(&self, id: &Id) -> Id {
        let is_known = |id: &Id| self.by_server_id.contains_key(id) || self.is_cancelled(id);
        let number = id.as_number().filter(|_| !is_known(id));
        number.filter(is_known).unwrap_or_else(|| id.clone())
    }

    /// Takes the request that the server answers by `id`. It cannot answer one that it was never
    /// sent.
    pub fn take_answered(&mut self, id: &Id) -> Option<Box<Request<D>>> {
        let meant = self.meant_by(id);
        let ticket = self.named(&meant).filter(|r| r.is_forwarded())?.ticket;
        let mut request = self.remove(ticket)?;
        // A server that quotes numbers answers both 7 and "7" by "7".
        let has_twin = |twin| self.by_server_id.contains_key(&twin) || self.is_cancelled(&twin);
        request.is_ambiguous |= meant != *id || id.as_number().is_some_and(has_twin);
        Some(request)
    }

    /// Keeps the id of a cancelled request from being used again.
    pub fn reserve(&mut self, request: &Request<D>) {
        self.reserved
            .insert(request.server_id.clone(), request.ticket);
        if self.reserved.len() <= MAX_RESERVED {
            return;
        }
        let oldest = self.reserved.iter().min_by_key(|(_, ticket)| **ticket);
        if let Some(oldest) = oldest.map(|(id, _)| id.clone()) {
            self.reserved.remove(&oldest);
            match oldest {
                Id::Number(id) => self.highest_forgotten = self.highest_forgotten.max(Some(id)),
                Id::Text(_) => self.forgot_text = true,
            }
        }
    }

    pub fn presume_running(&mut self, id: Id, admission: D::Admission, until: Instant) {
        self.running.insert(id, (admission, until));
    }

    /// Takes note of an answer to a cancelled request. Returns the call, if it counted as running.
    pub fn answered_late(&mut self, id: &Id) -> Option<D::Admission> {
        let id = self.meant_by(id);
        self.reserved.remove(&id);
        Some(self.running.remove(&id)?.0)
    }

    /// Takes the cancelled calls whose grace `is_over`.
    pub fn take_running(&mut self, is_over: impl Fn(Instant) -> bool) -> Vec<D::Admission> {
        let over = self.running.extract_if(|_, (_, until)| is_over(*until));
        over.map(|(_, (admission, _))| admission).collect()
    }

    /// The next deadline, or end of a grace.
    pub fn next_expiry(&self) -> Option<Instant> {
        let deadlines = self.iter().filter_map(|request| Some(request.deadline?.0));
        deadlines
            .chain(self.running.values().map(|(_, until)| *until))
            .min()
    }
}
