//! Decides one request: rules, PIDs, approval, limits, and last the log.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use guard_audit::{self as audit, Call, CallKind, Decision, Event, Verdict};
use guard_policy::engine::{
    self, Approval, Clearance, Kind, Refusal, Request, SessionOwners, Trail,
};
use guard_policy::{Pinning, Policy, Source};
use guard_protocol::{Field, Message};
use guard_store::{Counters, Identity, Pin, Pins};
use guard_types::outcome::Outcome;
use guard_types::sync::lock;
use guard_types::text::printable;
use serde_json::Value;

use crate::admission::{Admission, FROZEN, Holdings};
use crate::approvals::{self, Approvals, Claim, Subject};
use crate::pids::{self, Outsider};
use crate::policies::Policies;
use crate::supervisor::Supervisor;
use crate::targets::Targets;
use crate::waiting::{Asked, Waiting};

/// Of a tool, prompt or URI, in a record.
const MAX_NAME_LENGTH: usize = 256;
/// So many changed tools are remembered for `status`.
const MAX_CHANGED_TOOLS: usize = 1024;
/// A larger response is not searched for a report of failure, since that means parsing it.
const MAX_SEARCHED_BYTES: usize = 1 << 20;

/// Who makes a request.
#[derive(Clone, Debug)]
pub struct Caller {
    pub grant: Arc<str>,
    /// The grant's own policy, which takes the place of the guard's.
    pub policy: Option<Source>,
    pub session: Arc<str>,
}

/// Everything that a decision rests on.
///
/// The checks that use nothing up come first, so a refused call costs no quota and no approval.
/// The record comes last: a call that cannot be logged is refused and refunded.
pub(crate) struct Judge {
    pub supervisor: Arc<Supervisor>,
    pub policies: Arc<Policies>,
    pub counters: Counters,
    pub approvals: Arc<Approvals>,
    pub targets: Arc<Targets>,
    /// The name that was asked for, which counts go by. The domain's may have a suffix.
    pub server: String,
    /// Whether calls arrive on many connections.
    has_connections: bool,
    pins: Pins,
    /// It outlives a reload, as the debug sessions do.
    debug_sessions: Mutex<SessionOwners>,
    changed_tools: Mutex<BTreeSet<String>>,
    /// The latest caller of each grant, whose gauges `status` shows.
    callers: Mutex<BTreeMap<Arc<str>, Caller>>,
}

/// One request on its way through the checks.
struct Case<'a> {
    caller: &'a Caller,
    request: Request<'a>,
    record: Call,
    waiting: &'a Waiting,
    /// The approval that it uses, which goes back unless the call is logged.
    claim: Option<Claim>,
}

impl Judge {
    pub fn new(
        supervisor: Arc<Supervisor>,
        policies: Arc<Policies>,
        counters: Counters,
        pins: Pins,
        server: String,
        has_connections: bool,
    ) -> Self {
        Self {
            approvals: Approvals::new(
                supervisor.name.clone(),
                supervisor.domain.clone(),
                supervisor.journal.clone(),
            ),
            targets: Targets::new(supervisor.clone()),
            supervisor,
            policies,
            counters,
            server,
            has_connections,
            pins,
            debug_sessions: Mutex::default(),
            changed_tools: Mutex::default(),
            callers: Mutex::default(),
        }
    }

    pub async fn judge(
        &self,
        caller: &Caller,
        request: Request<'_>,
        is_later_round: bool,
        waiting: &Waiting,
    ) -> Result<Box<Admission>, Refusal> {
        let Supervisor {
            journal, observe, ..
        } = &*self.supervisor;
        self.remember(caller);
        let policy = self.policy(caller);
        // A grant's own policy adds to what the guard's logs, and takes nothing away.
        let guards = caller.policy.as_ref().map(|_| self.policies.main());
        let policies = policy.as_deref().into_iter().chain(guards.as_deref());
        let trail = Trail::of(policies, request.kind, request.name);
        let failure_signs = trail.failure_signs();
        let mut case = Case {
            caller,
            request,
            record: self.record_of(caller, request, &trail, is_later_round),
            waiting,
            claim: None,
        };
        let checked = match policy {
            Ok(policy) => self.check(&mut case, policy).await,
            Err(refusal) => Err(refusal),
        };
        let mut holdings = match checked {
            Ok(holdings) => holdings,
            Err(refusal) if *observe => {
                case.note(Decision::Observe, &refusal);
                Holdings::default()
            }
            Err(refusal) => {
                case.note(Decision::Deny, &refusal);
                journal.record(&Event::Call(case.record));
                return Err(refusal);
            }
        };
        holdings.failure_signs = failure_signs;
        let staged = journal.stage(&Event::Call(case.record));
        // The other connections that are ready stage their calls, and one write serves them all.
        // A call that has waited for a person can be withdrawn at any await, so it goes alone.
        if self.has_connections && case.claim.is_none() {
            guard_transport::let_others_run().await;
        }
        let logged = staged.and_then(|call| journal.commit_through(call).map(|()| call));
        let call = logged.map_err(|error| {
            holdings.settle(Outcome::Unsent);
            unlogged(&error)
        })?;
        case.claim.into_iter().for_each(Claim::spend);
        // Other requests, a subscription for one, can stay open without driving a debugger.
        let drives_backend = !matches!(request.kind, Kind::Method | Kind::Reverse);
        let supervisor = self.supervisor.clone();
        Ok(Admission::new(supervisor, call, drives_backend, holdings))
    }

    async fn check(&self, case: &mut Case<'_>, policy: Arc<Policy>) -> Result<Holdings, Refusal> {
        let (clearance, outsiders) = self.clear(case, &policy).await?;
        if outsiders.is_empty() && !clearance.pids.is_empty() {
            (self.approvals).expire_needless(&case.record, case.request.name);
        }
        if outsiders.is_empty() && (clearance.approval.is_none() || case.record.continued) {
            return self.charge(case, clearance).await;
        }
        // Boxed, so that the future of an ordinary call stays small.
        Box::pin(self.check_with_approval(case, policy, clearance, outsiders)).await
    }

    /// The checks that use nothing up.
    async fn clear(
        &self,
        case: &Case<'_>,
        policy: &Policy,
    ) -> Result<(Clearance, Vec<Outsider>), Refusal> {
        let clearance = engine::decide(policy, &case.request)?;
        if self.supervisor.has_tripped() {
            return Err(Refusal::new("(tripwire)", FROZEN));
        }
        if case.request.kind == Kind::Tool && policy.pinning() == Pinning::Refuse {
            self.pins.check(case.request.name).await?;
        }
        lock(&self.debug_sessions).check(&case.caller.grant, &clearance)?;
        let outsiders = match &self.supervisor.domain {
            Some(domain) if !clearance.pids.is_empty() => {
                let is_anothers = |pid| self.targets.is_anothers(pid, &case.caller.grant);
                Box::pin(pids::check(domain, &clearance.pids, is_anothers)).await?
            }
            _ => Vec::new(),
        };
        Ok((clearance, outsiders))
    }

    async fn charge(&self, case: &Case<'_>, clearance: Clearance) -> Result<Holdings, Refusal> {
        let clearance = match case.record.continued {
            true => clearance.for_a_later_round(),
            false => clearance,
        };
        let identity = self.identity(case.caller);
        Ok(Holdings {
            reservation: Some(self.counters.reserve(clearance.bill(), identity).await?),
            target: None,
            opens: (clearance.opens_session.clone()).map(|it| (case.caller.grant.clone(), it)),
            attaches: clearance.attaches,
            detaches: clearance.detaches,
            pids: clearance.pids,
            ..Holdings::default()
        })
    }

    /// For a request that needs the operator: a rule asks, or it names an outside process.
    async fn check_with_approval(
        &self,
        case: &mut Case<'_>,
        mut policy: Arc<Policy>,
        mut clearance: Clearance,
        outsiders: Vec<Outsider>,
    ) -> Result<Holdings, Refusal> {
        if self.supervisor.observe {
            let stopped = match (outsiders.first(), &clearance.approval) {
                (Some(outsider), _) => self.outside(outsider, None),
                (None, approval) => Refusal::new(approval.as_ref().map_or("", |a| &a.rule), ""),
            };
            case.note(Decision::Observe, &stopped);
            return self.charge(case, clearance).await;
        }
        let mut subject = Subject {
            grant: case.caller.grant.clone(),
            kind: case.record.kind,
            name: case.request.name.to_owned(),
            digest: case.record.arguments.digest.clone(),
            // Only an operator opens an outside process.
            elicit: outsiders.is_empty() && clearance.approval.as_ref().is_some_and(|it| it.elicit),
            outsiders,
        };
        let mut claim = self.approvals.claim(&subject);
        if claim.is_none() {
            self.obtain_approval(case, &policy, &clearance, &subject)
                .await?;
            // The policy, the files and the processes may all have changed meanwhile.
            policy = self.policy(case.caller)?;
            let approved = self.approvals.claim(&subject);
            let outsiders;
            (clearance, outsiders) = self.clear(case, &policy).await?;
            let needs_operator = clearance.approval.as_ref().is_some_and(|it| !it.elicit);
            claim = approved
                .filter(|_| outsiders.iter().all(|o| subject.outsiders.contains(o)))
                .filter(|_| !(subject.elicit && needs_operator));
            subject.outsiders = outsiders;
        }
        let claim = claim.ok_or_else(|| {
            let message = "The approval no longer fits: another call used it, its rule has \
                           changed, or a PID now names another process. Call again to ask again.";
            Refusal::new(approvals::RULE, message)
        })?;
        case.record.approval = Some(claim.id.clone());
        let mut holdings = self.charge(case, clearance).await?;
        let lifetime = policy.approvals().target_lifetime;
        let opening = (self.targets).open(&subject.outsiders, &subject.grant, lifetime, &claim.id);
        let opened = opening.await;
        holdings.target = opened.inspect_err(|_| holdings.settle(Outcome::Unsent))?;
        case.claim = Some(claim);
        Ok(holdings)
    }

    /// Waits for the operator where a rule says so. An attach that only lacks a target is
    /// refused at once, but put to the operator all the same, so that a retry can pass.
    async fn obtain_approval(
        &self,
        case: &mut Case<'_>,
        policy: &Policy,
        clearance: &Clearance,
        subject: &Subject,
    ) -> Result<(), Refusal> {
        let mut ask = |approval: &Approval| {
            let (record, arguments) = (&case.record, case.request.arguments);
            let id = (self.approvals).ask(policy, approval, subject, record, arguments)?;
            case.record.approval = Some(id.clone());
            Ok::<_, Refusal>(id)
        };
        let approval = match (&clearance.approval, subject.outsiders.first()) {
            (Some(approval), _) => approval,
            (None, None) => return Ok(()),
            (None, Some(outsider)) => {
                let approval = Approval {
                    rule: pids::RULE.to_owned(),
                    reason: None,
                    timeout: policy.approvals().timeout,
                    elicit: false,
                };
                let asked = clearance.attaches.then(|| ask(&approval).ok());
                return Err(self.outside(outsider, asked.flatten().as_deref()));
            }
        };
        let verdict = match self.approvals.take_denial(subject) {
            Some(id) => {
                case.record.approval = Some(id);
                Some(Verdict::Denied)
            }
            None => {
                let id = ask(approval)?;
                let hold = policy.approvals().hold;
                self.await_verdict(case, approval, id, hold).await?
            }
        };
        let message = match verdict {
            Some(Verdict::Approved) => return Ok(()),
            Some(Verdict::Denied) if subject.elicit => "This call was not approved.".to_owned(),
            Some(Verdict::Denied) => "The operator denied this call.".to_owned(),
            Some(Verdict::Expired) => format!(
                "This call needs the operator's approval, and none came within {}.",
                humantime::format_duration(approval.timeout)
            ),
            None => "The approval was for one call, and a later equal call used it.".to_owned(),
        };
        let reason = approval.reason.as_ref().map(|reason| format!(" {reason}"));
        let message = message + &reason.unwrap_or_default();
        Err(Refusal::new(&approval.rule, message))
    }

    /// Logs that the call waits for question `id`, and waits. A client's request is told to retry
    /// after `hold`, before the client gives up on it.
    async fn await_verdict(
        &self,
        case: &Case<'_>,
        approval: &Approval,
        id: String,
        hold: Duration,
    ) -> Result<Option<Verdict>, Refusal> {
        let verdict = self.approvals.verdict(&id);
        let asking = Event::Call(Call {
            decision: Decision::Ask,
            rule: Some(approval.rule.clone()),
            ..case.record.clone()
        });
        let logged = self.supervisor.journal.append(&asking);
        logged.map_err(|error| unlogged(&error))?;
        let message = format!(
            "Still waiting for approval {id}. Retry with the same arguments to go on waiting."
        );
        let prompt = self.approvals.take_prompt(&id);
        case.waiting.begin(Asked { id, prompt });
        if !case.waiting.can_retry {
            return Ok(verdict.await);
        }
        let held = tokio::time::timeout(hold, verdict).await;
        held.map_err(|_| Refusal {
            retry_after: Some(Duration::from_secs(1)),
            ..Refusal::new(approvals::RULE, message)
        })
    }

    fn outside(&self, outsider: &Outsider, approval: Option<&str>) -> Refusal {
        let mut refusal = outsider.refusal(&self.supervisor.name, self.supervisor.tier(), approval);
        let tracer = self.supervisor.domain.as_ref().map(|it| it.tracer());
        if let Some(obstacle) = tracer.and_then(|it| outsider.obstacle(&it)) {
            refusal.message += &format!(" That may not be enough. {obstacle}");
        }
        refusal
    }

    fn policy(&self, caller: &Caller) -> Result<Arc<Policy>, Refusal> {
        let text =
            "This grant's policy is not loaded. The operator can load it with `guard reload`.";
        let policy = self.policies.of(caller.policy.as_ref());
        policy.ok_or_else(|| Refusal::new("(policy)", text))
    }

    /// The record of a request that is allowed.
    fn record_of(
        &self,
        caller: &Caller,
        request: Request<'_>,
        trail: &Trail<'_>,
        continued: bool,
    ) -> Call {
        let Request {
            kind,
            name,
            arguments,
        } = request;
        let log = &self.supervisor.journal.log;
        let classes = trail.classes(arguments);
        Call {
            kind: match kind {
                Kind::Tool => CallKind::Tool,
                Kind::Prompt => CallKind::Prompt,
                Kind::Resource => CallKind::Resource,
                Kind::Method => CallKind::Method,
                Kind::Reverse => CallKind::Reverse,
            },
            name: match kind {
                // A URI can hold credentials.
                Kind::Resource => audit::redact_text(name, MAX_NAME_LENGTH),
                _ => audit::clip(name, MAX_NAME_LENGTH),
            },
            grant: caller.grant.clone(),
            session: caller.session.clone(),
            decision: Decision::Allow,
            rule: None,
            reason: None,
            approval: None,
            continued,
            arguments: log.arguments_up_to(arguments, |it| trail.keeps(it), trail.whole_bytes()),
            classes: classes.iter().map(ToString::to_string).collect(),
        }
    }

    /// Notes a failure that a successful result reports, and the debug session that the call has
    /// opened, before the client can learn its id.
    pub fn saw_response(&self, admission: &mut Admission, response: &Message) {
        let holdings = &mut admission.holdings;
        let is_searched =
            !holdings.failure_signs.is_empty() && response.bytes().len() <= MAX_SEARCHED_BYTES;
        if (is_searched || holdings.opens.is_some())
            && let Ok(result) = response.value(Field::Result)
        {
            holdings.failed = is_searched && holdings.failure_signs.are_in(&result);
            if let Some((grant, opener)) = &holdings.opens {
                lock(&self.debug_sessions).record(grant, opener, &result);
            }
        }
    }

    pub async fn saw_tools(&self, policy: Option<&Policy>, tools: Vec<(String, Value)>) {
        if tools.is_empty() || policy.is_some_and(|policy| policy.pinning() == Pinning::Off) {
            return;
        }
        let journal = &self.supervisor.journal;
        let shown = |(name, _): &(String, _)| audit::clip(name, MAX_NAME_LENGTH);
        let names: Vec<_> = tools.iter().map(shown).collect();
        let pins = match self.pins.compare_all(tools).await {
            Ok(pins) => pins,
            Err(error) => return journal.record_unless_flooded(&Event::notice(error)),
        };
        let mut changed = lock(&self.changed_tools);
        for (name, pin) in names.into_iter().zip(pins) {
            if pin != Pin::Changed {
                changed.remove(&name);
            } else if changed.len() < MAX_CHANGED_TOOLS && changed.insert(name.clone()) {
                let shown = printable(&name);
                log::error!(
                    "the tool {shown} has changed since it was pinned; see `guard pins list`"
                );
                journal.record_unless_flooded(&Event::ToolChanged { name });
            }
        }
    }

    pub fn changed_tools(&self) -> Vec<String> {
        lock(&self.changed_tools).iter().cloned().collect()
    }

    pub fn callers(&self) -> Vec<Caller> {
        lock(&self.callers).values().cloned().collect()
    }

    fn remember(&self, caller: &Caller) {
        let mut callers = lock(&self.callers);
        match callers.get_mut(&caller.grant) {
            Some(known) if known.session == caller.session => {}
            Some(known) => known.clone_from(caller),
            None => drop(callers.insert(caller.grant.clone(), caller.clone())),
        }
    }

    pub fn identity<'a>(&'a self, caller: &'a Caller) -> Identity<'a> {
        Identity {
            grant: &caller.grant,
            session: &caller.session,
            server: &self.server,
        }
    }

    pub async fn close(&self) {
        self.approvals.expire_all();
        self.counters.close().await;
    }
}

impl Case<'_> {
    fn note(&mut self, decision: Decision, refusal: &Refusal) {
        self.record.decision = decision;
        self.record.rule = Some(refusal.rule.clone());
        // A rule's own message may quote an argument.
        let is_own = [pids::RULE, approvals::RULE].contains(&refusal.rule.as_str());
        self.record.reason = is_own.then(|| refusal.message.clone());
    }
}

fn unlogged(error: &audit::Error) -> Refusal {
    let cause = match error {
        audit::Error::Io { cause, .. } => cause.to_string(),
        other => other.to_string(),
    };
    let message = format!("The call could not be logged, so it was not forwarded: {cause}.");
    Refusal::new("(log)", message)
}
