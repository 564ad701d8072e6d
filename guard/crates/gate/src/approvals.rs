//! The queue of calls that wait for the operator, and the approvals that stand.

use std::cell::LazyCell;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use guard_audit::{Call, CallKind, Event, Verdict, inert_json};
use guard_host::Domain;
use guard_host::tracer::Tracer;
use guard_policy::Policy;
use guard_policy::engine::{Approval, Refusal};
use guard_protocol::elicitation::{Choice, Prompt};
use guard_types::sync::lock;
use guard_types::text::printable;
use serde_json::Value;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::control::Pending;
use crate::error::Error;
use crate::journal::Journal;
use crate::pids::Outsider;
use crate::webhook;

pub(super) const RULE: &str = "(approval)";
const MAX_PENDING: usize = 256;
/// So that one grant cannot fill the queue for the others.
const MAX_PENDING_OF_A_GRANT: usize = 32;
/// Nobody can review more, and the queue must stay small.
const MAX_REVIEWED_BYTES: usize = 256 << 10;
/// A client's dialog may cut a longer call short, so only the operator is asked about one.
const MAX_ELICITED_BYTES: usize = 4 << 10;
const GRACE: Duration = Duration::from_secs(1);
/// Keeps `Instant` arithmetic in range.
const MAX_TIME: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// All that an approval is bound to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Subject {
    pub grant: Arc<str>,
    pub kind: CallKind,
    pub name: String,
    /// Of the arguments.
    pub digest: String,
    pub outsiders: Vec<Outsider>,
    /// The person at the MCP client may answer too.
    pub elicit: bool,
}

impl Subject {
    /// The backend's processes are looked at only if there is an outsider.
    fn obstacles(&self, tracer: &impl std::ops::Deref<Target = Option<Tracer>>) -> Vec<String> {
        let outsiders = self.outsiders.iter();
        outsiders
            .filter_map(|it| it.obstacle(tracer.as_ref()?))
            .collect()
    }
}

/// A question stays in the queue until it is answered or its time passes, whether or not a call
/// still waits for it. Clients give up on a call sooner than people answer, and so the retry finds
/// the same question, or its verdict.
pub(super) struct Approvals {
    domain: String,
    /// `None` where no backend runs here.
    backend: Option<Arc<Domain>>,
    journal: Arc<Journal>,
    queue: Mutex<Vec<Question>>,
    granted: Mutex<Vec<Kept>>,
    /// The denials that no call was there to hear, oldest first.
    unheard: Mutex<Vec<Kept>>,
}

struct Question {
    subject: Subject,
    shown: Pending,
    deadline: Instant,
    /// How long an approval for one call waits for that call.
    keep: Duration,
    waiters: Vec<oneshot::Sender<Verdict>>,
    /// What an answer from the client must name. Unlike the id, no agent or server is told it.
    secret: Option<String>,
    /// A client shows one dialog for a question, however often the call is retried.
    is_prompted: bool,
}

impl Question {
    fn is_awaited(&self) -> bool {
        self.waiters.iter().any(|waiter| !waiter.is_closed())
    }
}

/// Who gives a verdict.
#[derive(Clone, Copy)]
enum Decider {
    Operator(u32),
    Client,
    Nobody,
}

/// A verdict that waits for a call.
#[derive(Clone)]
struct Kept {
    id: String,
    subject: Subject,
    until: Instant,
    once: bool,
}

/// An approval that a call has taken. Unless it is spent, it goes back when dropped.
pub(super) struct Claim {
    pub id: String,
    unspent: Option<(Arc<Approvals>, Kept)>,
}

impl Claim {
    pub fn spend(mut self) {
        self.unspent = None;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some((approvals, granted)) = self.unspent.take() {
            lock(&approvals.granted).push(granted);
        }
    }
}

fn after(time: Duration) -> Instant {
    Instant::now() + time.min(MAX_TIME)
}

impl Approvals {
    pub fn new(domain: String, backend: Option<Arc<Domain>>, journal: Arc<Journal>) -> Arc<Self> {
        Arc::new(Self {
            domain,
            backend,
            journal,
            queue: Mutex::default(),
            granted: Mutex::default(),
            unheard: Mutex::default(),
        })
    }

    pub fn claim(self: &Arc<Self>, subject: &Subject) -> Option<Claim> {
        let mut granted = lock(&self.granted);
        granted.retain(|approval| approval.until > Instant::now());
        let mut approvals = granted.iter().enumerate();
        let (index, approval) = approvals.find(|(_, approval)| approval.subject == *subject)?;
        let (id, once) = (approval.id.clone(), approval.once);
        let unspent = once.then(|| (self.clone(), granted.swap_remove(index)));
        Some(Claim { id, unspent })
    }

    /// The id of a denial of `subject` that came between a call and its retry. It is given once.
    pub fn take_denial(&self, subject: &Subject) -> Option<String> {
        let mut unheard = lock(&self.unheard);
        unheard.retain(|denial| denial.until > Instant::now());
        let index = unheard.iter().position(|it| it.subject == *subject)?;
        Some(unheard.remove(index).id)
    }

    /// Puts a call to the operator, unless an equal one is there, and returns the question's id.
    pub fn ask(
        self: &Arc<Self>,
        policy: &Policy,
        approval: &Approval,
        subject: &Subject,
        record: &Call,
        arguments: &Value,
    ) -> Result<String, Refusal> {
        let mut queue = lock(&self.queue);
        if let Some(equal) = queue.iter().find(|question| question.subject == *subject) {
            return Ok(equal.shown.id.clone());
        }
        let cannot = |why| Refusal::new(RULE, format!("This call needs approval, but {why}."));
        let of_grant = queue.iter().filter(|q| q.subject.grant == subject.grant);
        if queue.len() >= MAX_PENDING || of_grant.count() >= MAX_PENDING_OF_A_GRANT {
            return Err(cannot("too many calls wait for the operator already"));
        }
        let size = arguments.to_string().len() + subject.name.len();
        if size > MAX_REVIEWED_BYTES {
            return Err(cannot("it is too large for the operator to review"));
        }
        let mut random = [0; 20];
        getrandom::fill(&mut random).map_err(|_| cannot("no id could be made for it"))?;
        let (number, secret) = random.split_at(4);
        let id = format!("apr_{}", hex::encode(number));
        let shown = Pending {
            id: id.clone(),
            domain: self.domain.clone(),
            grant: subject.grant.to_string(),
            kind: subject.kind,
            name: subject.name.clone(),
            arguments: arguments.clone(),
            rule: approval.rule.clone(),
            reason: approval.reason.clone(),
            opens: (subject.outsiders.iter().map(|o| o.process.clone())).collect(),
            obstacles: subject.obstacles(&LazyCell::new(|| self.tracer())),
            seconds_left: approval.timeout.as_secs(),
            waiting: true,
        };
        let (name, settings) = (printable(&record.name), policy.approvals());
        log::error!("{name} needs approval: see `guard approvals show {id}`");
        if let Some(hook) = &settings.webhook {
            webhook::notify(hook, &shown, record, self.journal.clone());
        }
        let deadline = after(approval.timeout);
        queue.push(Question {
            subject: subject.clone(),
            shown,
            deadline,
            keep: settings.dedupe_window,
            waiters: Vec::new(),
            secret: (subject.elicit && size <= MAX_ELICITED_BYTES).then(|| hex::encode(secret)),
            is_prompted: false,
        });
        self.expire_at(deadline, id.clone());
        Ok(id)
    }

    fn expire_at(self: &Arc<Self>, deadline: Instant, id: String) {
        let approvals = Arc::downgrade(self);
        tokio::spawn(async move {
            tokio::time::sleep_until(deadline).await;
            let _ = approvals
                .upgrade()?
                .close(&id, Verdict::Expired, Decider::Nobody, None);
            Some(())
        });
    }

    /// The verdict on question `id`, or `None` if a later equal call took its one approval.
    pub fn verdict(&self, id: &str) -> impl Future<Output = Option<Verdict>> + use<> {
        let (waiter, answer) = oneshot::channel();
        if let Some(question) = lock(&self.queue).iter_mut().find(|q| q.shown.id == id) {
            question.waiters.retain(|waiter| !waiter.is_closed());
            question.waiters.push(waiter);
        }
        async { answer.await.ok() }
    }

    /// What to ask the person at the client about question `id`, the first time that it may be.
    pub fn take_prompt(&self, id: &str) -> Option<Prompt> {
        let mut queue = lock(&self.queue);
        let question = queue.iter_mut().find(|question| question.shown.id == id)?;
        let is_first = !std::mem::replace(&mut question.is_prompted, true);
        let secret = question.secret.clone().filter(|_| is_first)?;
        let call = &question.shown;
        let reason = call.reason.as_ref().map(|it| format!(" {}", printable(it)));
        // What the agent chose comes last, as JSON, so that it cannot pose as anything else.
        let text = format!(
            "The agent's call to {} needs your approval ({id}).{}\n\n{}: {}\narguments: {}",
            call.domain,
            reason.unwrap_or_default(),
            call.kind.word(),
            inert_json(&Value::from(call.name.as_str()).to_string()),
            inert_json(&call.arguments.to_string()),
        );
        Some(Prompt { secret, text })
    }

    pub fn is_asking(&self, secret: &str) -> bool {
        let queue = lock(&self.queue);
        queue.iter().any(|it| it.secret.as_deref() == Some(secret))
    }

    /// A dialog that was only dismissed leaves the question to the operator.
    pub fn elicited(&self, grant: &str, choice: &Choice) {
        let is_meant = |question: &&Question| {
            question.secret.as_ref() == Some(&choice.secret) && &*question.subject.grant == grant
        };
        let id = (lock(&self.queue).iter().find(is_meant)).map(|it| it.shown.id.clone());
        let verdict = match choice.approves {
            Some(true) => Verdict::Approved,
            Some(false) => Verdict::Denied,
            None => return,
        };
        // An approval that cannot be logged is not given, and the question stays.
        let _ = id.map(|id| self.close(&id, verdict, Decider::Client, None));
    }

    pub fn pending(&self) -> Vec<Pending> {
        let (now, tracer) = (Instant::now(), LazyCell::new(|| self.tracer()));
        let show = |question: &Question| Pending {
            obstacles: question.subject.obstacles(&tracer),
            seconds_left: question.deadline.saturating_duration_since(now).as_secs(),
            waiting: question.is_awaited(),
            ..question.shown.clone()
        };
        lock(&self.queue).iter().map(show).collect()
    }

    fn tracer(&self) -> Option<Tracer> {
        self.backend.as_deref().map(Domain::tracer)
    }

    pub fn count(&self) -> usize {
        lock(&self.queue).len()
    }

    /// `seconds` makes an approval stand for every equal call in that time.
    pub fn decide(
        &self,
        id: &str,
        verdict: Verdict,
        uid: u32,
        seconds: Option<u64>,
    ) -> Result<(), Error> {
        self.close(id, verdict, Decider::Operator(uid), seconds)
    }

    fn close(
        &self,
        id: &str,
        verdict: Verdict,
        decider: Decider,
        seconds: Option<u64>,
    ) -> Result<(), Error> {
        let mut queue = lock(&self.queue);
        let index = queue.iter().position(|question| question.shown.id == id);
        let index = index.ok_or_else(|| Error::NoSuchApproval(id.to_owned()))?;
        let id = id.to_owned();
        let logged = self.journal.append(&Event::Approval {
            id: id.clone(),
            verdict,
            uid: match decider {
                Decider::Operator(uid) => Some(uid),
                Decider::Client | Decider::Nobody => None,
            },
            seconds,
            elicited: matches!(decider, Decider::Client),
        });
        let approved = verdict == Verdict::Approved;
        if approved {
            logged?;
        }
        let question = queue.remove(index);
        let is_awaited = question.is_awaited();
        let once = approved && seconds.is_none();
        let lifetime = seconds.map_or(question.keep, Duration::from_secs);
        let kept = Kept {
            id,
            subject: question.subject,
            // Never so short that the waiting call itself comes too late.
            until: after(lifetime.max(GRACE)),
            once,
        };
        if approved {
            lock(&self.granted).push(kept);
        } else if verdict == Verdict::Denied && !is_awaited {
            let mut unheard = lock(&self.unheard);
            let excess = unheard.len().saturating_sub(MAX_PENDING);
            unheard.drain(..excess);
            unheard.push(kept);
        }
        // A client that retries has given up on its earlier call, whether or not it said so.
        for waiter in question.waiters.into_iter().rev() {
            if waiter.send(verdict).is_ok() && once {
                break;
            }
        }
        Ok(())
    }

    /// `call` names no outside process. If an equal call did, and asked the operator to make that a
    /// target, its question now expires, unless a call still waits for it.
    pub fn expire_needless(&self, call: &Call, name: &str) {
        let is_needless = |question: &&Question| {
            let asked = &question.subject;
            !asked.outsiders.is_empty()
                && (&asked.grant, asked.kind, &*asked.name) == (&call.grant, call.kind, name)
                && asked.digest == call.arguments.digest
                && !question.is_awaited()
        };
        let id = |question: &Question| question.shown.id.clone();
        let ids: Vec<_> = lock(&self.queue)
            .iter()
            .filter(is_needless)
            .map(id)
            .collect();
        for id in ids {
            let _ = self.close(&id, Verdict::Expired, Decider::Nobody, None);
        }
    }

    pub fn expire_all(&self) {
        for pending in self.pending() {
            let _ = self.close(&pending.id, Verdict::Expired, Decider::Nobody, None);
        }
    }
}
