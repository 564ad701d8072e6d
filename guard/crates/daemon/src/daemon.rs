//! Who may ask what, the answers, and the daemon's own chores.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use guard_common::{DomainId, FileFacts, TargetEntry, seal};
use serde::Serialize;
use serde_json::Value;
use tokio::sync::oneshot;

use crate::adoptions::Adoptions;
use crate::cgroup_parents;
use crate::closings::Closings;
use crate::domains;
use crate::events::{Events, Outbox, Watcher};
use crate::images;
use crate::kept_ptrace;
use crate::kernel::{Control, Kernel, Outcome, Peer};
use crate::ranges::{Holder, Limit, Resolved};
use crate::record::{Labelling, Record, expiry, random_id, terms};
use crate::rules::Rules;
use crate::sandbox::{self, Sandbox};
use crate::seals::{self, HostSeals};
use crate::state::State;
use crate::targets::{self, Targets, is_open};
use guard_audit::Action as Logged;
use guard_host::ebpf::protocol::{Action, Cause, Leased, Request};
use guard_host::{DomainReport, default_name};
use guard_types::sandbox::Limits;
use guard_types::scope::{Scope, Selector};

const SWEEP_PERIOD_NS: u64 = 1_000_000_000;
const COMPARE_PERIOD_NS: u64 = 60_000_000_000;
/// How long a request may wait for a filesystem, or for processes to freeze.
const MAX_WAIT_NS: u64 = 10_000_000_000;

/// One request, from its first attempt to its answer.
pub(crate) struct Call {
    peer: Arc<Peer>,
    outbox: Outbox,
    request: Arc<Request>,
    began_ns: Option<u64>,
    /// The id of the domain that it makes.
    new_id: Option<DomainId>,
    /// That domain has been put in force, and must not be made again after a release.
    is_committed: bool,
    /// The domains whose release it has begun, and will finish once their targets are clean. A
    /// domain's guard may end it meanwhile.
    releasing: BTreeMap<DomainId, String>,
}

impl Call {
    pub fn new(peer: Arc<Peer>, outbox: Outbox, request: Request) -> Self {
        Self {
            peer,
            outbox,
            request: Arc::new(request),
            began_ns: None,
            new_id: None,
            is_committed: false,
            releasing: BTreeMap::new(),
        }
    }
}

pub(crate) enum Answer {
    Now(Value, Option<OwnedFd>),
    /// What became of a revoked target's traces.
    Later(oneshot::Receiver<String>),
    /// The call has to be made again in a moment.
    NotYet,
}

fn now(answer: impl Serialize) -> Outcome<Answer> {
    let answer = serde_json::to_value(answer).map_err(|error| Cause::Invalid.with(error))?;
    Ok(Answer::Now(answer, None))
}

/// The daemon's logic, with no socket, thread or clock of its own.
///
/// A request or a tick changes the wanted [`State`], which is then reconciled with the [`Kernel`].
/// Neither ever waits, so that a revocation is never held up: a request that needs time is answered
/// [`Answer::NotYet`], and work that must be finished is in the state, where each tick finds it.
pub(crate) struct Daemon {
    kernel: Box<dyn Kernel>,
    state: State,
    events: Events,
    closings: Closings,
    adoptions: Adoptions,
    host_seals: HostSeals,
    swept_ns: u64,
    next_sweep_ns: u64,
    compared_ns: u64,
}

impl Daemon {
    pub fn recover(kernel: Box<dyn Kernel>, events: Events) -> std::io::Result<Self> {
        let (closings, adoptions, host_seals, swept_ns) = Default::default();
        let (state, compared_ns) = (State::recover(&*kernel)?, kernel.now_ns());
        Ok(Self {
            kernel,
            state,
            events,
            closings,
            adoptions,
            host_seals,
            swept_ns,
            next_sweep_ns: 0,
            compared_ns,
        })
    }

    pub fn domain_count(&self) -> usize {
        self.state.records().count()
    }

    /// False where more are waiting.
    pub fn read_denials(&mut self) -> bool {
        self.events.read(&*self.kernel, &self.state)
    }

    pub fn flush_denials(&mut self) {
        self.events.report(&*self.kernel, &self.state, |_| true);
    }

    /// Does the chores that are due. A failure in one keeps none of the others waiting.
    pub fn tick(&mut self) -> Outcome<()> {
        let now = self.kernel.now_ns();
        let is_sweep = now >= self.next_sweep_ns;
        let mut outcome = Ok(());
        if is_sweep {
            self.swept_ns = now;
        }
        self.kernel.forget_cgroups();
        self.events.report(&*self.kernel, &self.state, |_| false);
        self.state.close_expired(now);
        for id in self
            .state
            .records()
            .map(|record| record.id)
            .collect::<Vec<_>>()
        {
            outcome = outcome.and(self.tend(id, is_sweep));
        }
        let (kernel, state) = (&*self.kernel, &mut self.state);
        let mut steps = Vec::new();
        if state.records().next().is_some() {
            steps.push(
                self.host_seals
                    .refresh(kernel, state, self.swept_ns)
                    .map(drop),
            );
            if now >= self.compared_ns + COMPARE_PERIOD_NS {
                self.compared_ns = now;
                steps.push(state.compare(kernel));
            }
        }
        if is_sweep {
            self.events.report_skips(kernel, state);
            steps.push(self.closings.close_vacant(kernel, state));
        }
        steps.push(self.closings.advance(kernel, state, &self.events));
        steps.push(state.reconcile(kernel));
        if is_sweep {
            // Counted from its end, so that a slow sweep leaves time for requests.
            self.next_sweep_ns = kernel.now_ns() + SWEEP_PERIOD_NS;
        }
        outcome.and(steps.into_iter().try_for_each(|step| Ok(step?)))
    }

    fn tend(&mut self, id: DomainId, is_sweep: bool) -> Outcome<()> {
        let (kernel, state) = (&*self.kernel, &mut self.state);
        let mut outcome = Ok(());
        if is_sweep {
            let now = kernel.now_ns();
            if (state.record(id)?.sandbox.as_ref()).is_some_and(|it| it.has_expired_openings(now)) {
                state.change_sandbox(id, |sandbox| sandbox.forget_expired_openings(now))?;
            }
            let record = state.record(id)?;
            if !record.rules.is_empty() {
                outcome = Rules::in_force(kernel, record).follow(state);
            }
            outcome = outcome
                .and(images::follow(kernel, state, &self.events, id).map(drop))
                .and(self.events.report_losses(kernel, state, id))
                .and(self.adoptions.follow(kernel, state, &self.events, id));
        }
        outcome = outcome.and(
            self.adoptions
                .label(kernel, state, &self.events, id)
                .map(drop),
        );
        if is_sweep || state.record(id)?.ending {
            outcome = outcome.and(self.remove_if_deserted(id));
        }
        outcome
    }

    /// A launched domain whose guard has gone stays in force for as long as it has a process.
    fn remove_if_deserted(&mut self, id: DomainId) -> Outcome<()> {
        let has_guard = domains::check_guard(&*self.kernel, &mut self.state, id)?;
        let record = self.state.record(id)?;
        if record.adopted.is_some() || has_guard && !record.ending {
            return Ok(());
        }
        // Containers are no keeper's descendants, so the daemon ends them with their guard.
        let is_ending = record.ending || record.containers.is_some();
        cgroup_parents::close(&*self.kernel, record)?;
        if !domains::has_processes(&*self.kernel, record)? {
            self.report_all(id)?;
            if (self.closings).close_domain(&*self.kernel, &self.state, &self.events, id)? {
                self.events.forget(id, false);
                self.state.remove_domain(id);
            }
        } else if is_ending {
            self.kill(id)?;
        }
        Ok(())
    }

    /// Its targets are stopped first, so that none runs into a breakpoint that is left behind.
    fn kill(&mut self, id: DomainId) -> Outcome<()> {
        // The rest must die even if the traces cannot be found.
        let _ = (self.closings).kill_tracers(&*self.kernel, &mut self.state, id);
        Ok(domains::kill(&*self.kernel, self.state.record(id)?)?)
    }

    fn report_all(&mut self, id: DomainId) -> Outcome<()> {
        self.events
            .report(&*self.kernel, &self.state, |other| other == id);
        self.events.report_patches(&self.state, id, usize::MAX);
        self.events
            .report_losses(&*self.kernel, &mut self.state, id)
    }

    pub fn answer(&mut self, call: &mut Call) -> Outcome<Answer> {
        let (kernel, peer, request) = (&*self.kernel, call.peer.clone(), call.request.clone());
        if *request == Request::Flush {
            let own = self.events.watched_through(&call.outbox);
            self.events
                .report(kernel, &self.state, |id| own.contains(&id));
            self.events.end_self_test(peer.process.identity().pid);
            return now(());
        }
        // The kernel refuses a domain the socket too, but not under --observe.
        if targets::acts_for(&self.state, &*peer.process)?.is_some() {
            return Err(Cause::Forbidden.with("a process in a domain cannot use the daemon"));
        }
        kernel.forget_cgroups();
        call.began_ns.get_or_insert(kernel.now_ns());
        let own = |state| {
            domains::of(state, &peer)
                .map(|record| record.id)
                .collect::<Vec<_>>()
                .into_iter()
        };
        match &*request {
            Request::Flush => now(()),
            Request::Create {
                name,
                limits,
                keeps_ptrace,
            } => self.create(call, name, limits.as_ref(), *keeps_ptrace),
            Request::Adopt {
                name,
                selector,
                scope,
                observe,
            } => self.adopt(call, name.as_deref(), selector, scope, *observe),
            Request::CreateForContainers { name, runtime } => {
                let Some(mut record) = self.draft(call, name)? else {
                    return self.wait(call, FILES);
                };
                let id = record.id;
                record.guard = Some(peer.process.identity());
                cgroup_parents::create(&*self.kernel, &mut self.state, record, *runtime)?;
                now(self.leased(id)?)
            }
            Request::List => now(own(&self.state)
                .map(|id| self.report(id))
                .collect::<Outcome<Vec<_>>>()?),
            Request::ReleaseAll => {
                check_operator(&peer)?;
                let own = own(&self.state);
                let delayed = own.clone().filter(|id| self.delays_release(*id, call));
                if delayed.count() > 0 {
                    return Ok(Answer::NotYet);
                }
                let released: Vec<_> = own.map(|id| self.release(id, call)).collect();
                released.into_iter().collect::<Outcome<Vec<_>>>()?;
                now(call.releasing.values().collect::<Vec<_>>())
            }
            Request::On { domain, action } => {
                // Its name may be another domain's by now.
                let id = match call.releasing.first_key_value() {
                    Some((id, name)) if self.state.record(*id).is_err() => return now(name),
                    Some((id, _)) => *id,
                    None => domains::find(&self.state, &peer, domain)?,
                };
                self.act(id, call, action)
            }
        }
    }

    /// Has the call made again, unless it has waited too long for `what`.
    fn wait(&self, call: &Call, what: &str) -> Outcome<Answer> {
        match has_time(&*self.kernel, call, MAX_WAIT_NS) {
            true => Ok(Answer::NotYet),
            false => {
                Err(Cause::Failed.with(format_args!("the daemon has waited too long for {what}")))
            }
        }
    }

    /// A record for the domain that `call` makes, once the programs are attached and the host's
    /// files have been looked for.
    fn draft(&mut self, call: &mut Call, name: &str) -> Outcome<Option<Record>> {
        let name = domains::free_name(&self.state, call.peer.uid, name)?;
        self.state.attach(&*self.kernel)?;
        if !self
            .host_seals
            .refresh(&*self.kernel, &mut self.state, call.began_ns.unwrap_or(0))?
        {
            return Ok(None);
        }
        let id = *call.new_id.insert(call.new_id.map_or_else(random_id, Ok)?);
        // It lies beneath the caller's own, so that its resource limits go on applying.
        let cgroup = call.peer.process.cgroup()?.child(&format!("guard-{id:x}"));
        let mut record = Record::new(id, name, call.peer.uid, cgroup);
        (record.seals, record.groups) = (self.host_seals.own(), call.peer.groups.clone());
        Ok(Some(record))
    }

    fn create(
        &mut self,
        call: &mut Call,
        name: &str,
        limits: Option<&Limits>,
        keeps_ptrace: bool,
    ) -> Outcome<Answer> {
        let Some(mut record) = self.draft(call, name)? else {
            return self.wait(call, FILES);
        };
        if keeps_ptrace {
            record.keep_ptrace();
        }
        let (id, guard) = (record.id, Some(call.peer.process.identity()));
        domains::create(
            &*self.kernel,
            &mut self.state,
            Record { guard, ..record },
            limits,
        )?;
        now(self.leased(id)?)
    }

    fn adopt(
        &mut self,
        call: &mut Call,
        name: Option<&str>,
        selector: &Selector,
        scope: &Scope,
        observe: bool,
    ) -> Outcome<Answer> {
        let peer = call.peer.clone();
        check_operator(&peer)?;
        if !peer.is_root() {
            return Err(Cause::Forbidden.with("only root can adopt; run it with sudo"));
        }
        if let Some(id) = call.new_id.filter(|_| call.is_committed) {
            self.state.record(id)?;
            // The domain is in force by now, and the ticks go on with what fails here.
            return match self.adoptions.label(&*self.kernel, &mut self.state, &self.events, id) {
                Ok(true) => now(self.report(id)?),
                _ => self.wait(call, "its processes to halt. They are confined, and stay frozen until they have halted or you run `guard release`"),
            };
        }
        cgroup_parents::provide(&*self.kernel, selector)?;
        let cgroup = self.kernel.find_cgroup(selector, peer.uid)?;
        let cgroup =
            cgroup.ok_or_else(|| Cause::Invalid.with(format_args!("{selector} is not running")))?;
        let name = match (name, selector) {
            (Some(name), _) => name.to_owned(),
            (None, Selector::Container(id) | Selector::NamedContainer { id, .. }) => {
                format!("{id:.12}")
            }
            (None, _) => default_name(&[cgroup.folder().into()]),
        };
        let Some(record) = self.draft(call, &name)? else {
            return self.wait(call, FILES);
        };
        if record.name != name {
            return Err(Cause::Invalid.with(format_args!(
                "you have a domain {name} already; choose another with --name"
            )));
        }
        let (kernel, adopted) = (&*self.kernel, Some(selector.clone()));
        let Some(rules) = Rules::prepare(kernel, &record, scope)? else {
            return self.wait(call, FILES);
        };
        let record = Adoptions::moved_to(
            kernel,
            Record {
                adopted,
                observe,
                ..record
            },
            cgroup,
        )?;
        Adoptions::check(kernel, &self.state, &record)?;
        self.state.transaction(kernel, |state| {
            state.put_record(record.clone());
            rules.replace(state, &peer, scope)
        })?;
        self.events
            .emit_action(&record, &peer, Logged::Adopt, selector);
        call.is_committed = true;
        Ok(Answer::NotYet)
    }

    fn act(&mut self, id: DomainId, call: &mut Call, action: &Action) -> Outcome<Answer> {
        let (kernel, state, peer) = (&*self.kernel, &mut self.state, &*call.peer);
        let record = state.record(id)?;
        let is_its_guard = record.guard == Some(peer.process.identity());
        if !is_its_guard && !matches!(action, Action::Join | Action::Report) {
            check_operator(peer)?;
        }
        kept_ptrace::check(record, peer, action)?;
        match *action {
            Action::Watch {
                state: ref folder,
                patches,
            } => {
                let watcher = Watcher {
                    outbox: call.outbox.clone(),
                    state_dir: folder.clone(),
                    knows_patches: patches,
                };
                self.watch(id, peer, watcher)
            }
            Action::Join => {
                domains::join(kernel, record, peer)?;
                if record.sandbox.is_some() {
                    (self.events).begin_self_test(peer.process.identity().pid, kernel.now_ns());
                }
                now(())
            }
            Action::Sandbox { .. } if record.sandbox.is_some() => Err(Cause::Invalid
                .with("the domain has a sandbox already; release it, and adopt it again")),
            Action::Sandbox {
                ref rules,
                is_container,
            } => {
                let rules = sandbox::resolve(rules, |file| identify(record, peer, file))?;
                let is_container = is_container && record.adopted.is_some();
                let sandbox = Sandbox::new(rules, is_container || record.containers.is_some());
                now(state.transaction(kernel, |state| {
                    state.update(id, |record| record.set_sandbox(sandbox))
                })?)
            }
            Action::Open {
                ref name,
                ref rules,
                lifetime,
            } => {
                let rules = sandbox::resolve(rules, |file| identify(record, peer, file))?;
                let expires_ns = expiry(kernel.now_ns(), lifetime);
                now(state.transaction(kernel, |state| {
                    state.change_sandbox(id, |sandbox| sandbox.open(name, rules, expires_ns))?
                })?)
            }
            Action::Close { ref name } => {
                state.change_sandbox(id, |sandbox| sandbox.close(name))?;
                now(state.reconcile(kernel)?)
            }
            Action::Observe if !is_its_guard || record.adopted.is_some() => {
                Err(Cause::Forbidden.with("only a domain's own guard can have it observe"))
            }
            Action::Observe => now(state.transaction(kernel, |state| {
                state.update(id, |record| record.observe = true)
            })?),
            Action::Seal { ref files } => {
                now(state.transaction(kernel, |state| seals::add(state, id, peer, files))?)
            }
            Action::Report => now(self.report(id)?),
            Action::Standing { pid } => now(Targets::of(kernel, state, id).standing(pid)?),
            Action::Allow {
                pid,
                started,
                rights,
                children,
                lifetime,
                ref writes,
            } => {
                let process = Targets::of(kernel, state, id).eligible(peer, pid, started)?;
                let holder = Holder::Process(process.identity());
                let mut limit = Limit::new(holder, writes, rights, peer.uid)?;
                if let Some(image) = process.image().filter(|_| writes.has_names()) {
                    match images::resolve(kernel, record, &limit, (image, process.identity())) {
                        None => return self.wait(call, FILES),
                        Some(Resolved {
                            failure: Some(why), ..
                        }) => return Err(Cause::Invalid.with(why)),
                        Some(resolved) => limit.images.push(resolved),
                    }
                }
                // A guard logs its own just-in-time targets, with their approvals.
                let origin = match is_its_guard {
                    true => TargetEntry::BY_APPROVAL,
                    false => self.events.check_log().map(|()| TargetEntry::BY_OPERATOR)?,
                };
                let expires_ns = expiry(kernel.now_ns(), lifetime);
                let terms = terms(rights, writes, children, expires_ns, origin);
                let target = state.transaction(kernel, |state| {
                    // An approval leaves the operator's entry, and so its limit, as it is.
                    if !is_its_guard {
                        state.set_limit(id, limit)?;
                    }
                    targets::allow(kernel, state, id, peer, &*process, terms)
                })?;
                if !is_its_guard {
                    self.events
                        .emit_action(state.record(id)?, peer, Logged::Allow, &target);
                }
                now(target)
            }
            Action::Revoke { pid, wait } => self.revoke(id, peer, pid, wait, is_its_guard),
            Action::Rescope { ref scope } => match Rules::prepare(kernel, record, scope)? {
                Some(rules) => {
                    state.transaction(kernel, |state| rules.replace(state, peer, scope))?;
                    // The scope is in force. A range that is not found soon stays closed until it is.
                    let is_found = images::follow(kernel, state, &self.events, id);
                    let _ = state.reconcile(kernel);
                    match is_found == Ok(false) && has_time(kernel, call, MAX_WAIT_NS / 2) {
                        true => Ok(Answer::NotYet),
                        false => now(()),
                    }
                }
                None => self.wait(call, FILES),
            },
            Action::Freeze { .. } if !kernel.has_cgroup(record) => {
                Err(Cause::Invalid.with("the domain has no processes now"))
            }
            Action::Freeze { frozen: was_frozen } if record.labelling.is_some() => now(state
                .update(id, |record| {
                    record.labelling = Some(Labelling { was_frozen })
                })?),
            Action::Freeze { frozen } => {
                now(kernel.control(&record.cgroup, Control::Freeze(frozen))?)
            }
            Action::Kill => now(self.kill(id)?),
            Action::End if record.adopted.is_some() => {
                Err(Cause::Invalid.with("an adopted domain is released, not ended"))
            }
            Action::End => {
                state.update(id, |record| record.ending = true)?;
                self.remove_if_deserted(id)?;
                if self.closings.is_closing_domain(id) {
                    return Ok(Answer::NotYet);
                }
                now(self.state.reconcile(&*self.kernel)?)
            }
            Action::Release => match self.delays_release(id, call) {
                true => Ok(Answer::NotYet),
                false => now(self.release(id, call)?),
            },
        }
    }

    fn watch(&mut self, id: DomainId, peer: &Peer, watcher: Watcher) -> Outcome<Answer> {
        let kernel = &*self.kernel;
        let has_guard = domains::check_guard(kernel, &mut self.state, id)?;
        let (record, guard) = (self.state.record(id)?, Some(peer.process.identity()));
        if record.guard != guard && (has_guard || record.adopted.is_none()) {
            return Err(Cause::Forbidden.with(format_args!(
                "the domain {} has a guard already",
                record.name
            )));
        }
        let leased = now(self.leased(id)?)?;
        // A guard must be able to come back while a record cannot be written.
        self.state.update(id, |record| {
            record.guard = guard;
            if record.owner == peer.uid {
                record.groups.clone_from(&peer.groups);
            }
        })?;
        let _ = self.state.reconcile(kernel);
        self.events.watch(id, watcher);
        // Without a counter, the guard asks after each call.
        Ok(match leased {
            Answer::Now(leased, _) => Answer::Now(leased, kernel.new_counter(id).ok()),
            other => other,
        })
    }

    fn revoke(
        &mut self,
        id: DomainId,
        peer: &Peer,
        pid: u32,
        wait: bool,
        is_its_guard: bool,
    ) -> Outcome<Answer> {
        let (kernel, state) = (&*self.kernel, &mut self.state);
        let (named, time) = (kernel.name(pid), kernel.now_ns());
        let pid = named.as_ref().map_or(pid, |process| process.pid);
        let is_meant = |entry: &TargetEntry| {
            pid != 0 && entry.pid == pid && (entry.may_be_an_approval() || !is_its_guard)
        };
        let closed = state.close_where(id, "revoked", |_, entry| {
            is_meant(entry) && is_open(entry, time)
        });
        if !is_its_guard && !closed.is_empty() {
            let subject = named.map_or(format!("PID {pid}"), |process| process.to_string());
            self.events
                .emit_action(state.record(id)?, peer, Logged::Revoke, subject);
        }
        if let Err(error) = state.reconcile(kernel)
            && state
                .entries_of(id)
                .any(|(key, entry)| is_meant(entry) && state.is_entry_pending(key))
        {
            return Err(Cause::Failed.with(format_args!(
                "PID {pid} is not revoked yet, and the daemon keeps trying: {error}"
            )));
        }
        match closed.first() {
            Some(key) if wait => Ok(Answer::Later(self.closings.outcome(kernel, state, *key))),
            None if !is_its_guard => Err(Cause::Invalid.with(format_args!(
                "PID {pid} has no entry of its own in that domain; `guard status` lists the targets, \
                 and those of the policy go when you remove them there"
            ))),
            _ => now(()),
        }
    }

    /// Begins a release. True while the domain's targets are still being cleaned of a killed
    /// tracer's breakpoints, and `call` has time to wait for that.
    fn delays_release(&mut self, id: DomainId, call: &mut Call) -> bool {
        self.begin_release(id, call).is_ok()
            && self.closings.has_stopped_a_target(id)
            && has_time(&*self.kernel, call, MAX_WAIT_NS / 2)
    }

    /// Kills what must not outlast the domain and logs the release, once for each call.
    fn begin_release(&mut self, id: DomainId, call: &mut Call) -> Outcome<String> {
        if let Some(name) = call.releasing.get(&id) {
            return Ok(name.clone());
        }
        let record = self.state.record(id)?;
        kept_ptrace::check_manager(record, &call.peer)?;
        if record.keeps_ptrace {
            self.kill(id)?;
        }
        self.report_all(id)?;
        let (kernel, record) = (&*self.kernel, self.state.record(id)?);
        if kernel.has_cgroup(record) {
            kernel.control(&record.cgroup, Control::Freeze(false))?;
        }
        self.events
            .emit_action(record, &call.peer, Logged::Release, &record.name);
        call.releasing.insert(id, record.name.clone());
        Ok(record.name.clone())
    }

    fn release(&mut self, id: DomainId, call: &mut Call) -> Outcome<String> {
        let name = self.begin_release(id, call)?;
        self.report_all(id)?;
        self.events.forget(id, true);
        self.adoptions.forget(id);
        self.state.release(id);
        match self.state.reconcile(&*self.kernel) {
            Err(error) if self.state.is_domain_pending(id) => Err(Cause::Failed.with(
                format_args!("{name} is not released yet, and the daemon keeps trying: {error}"),
            )),
            _ => Ok(name),
        }
    }

    /// The ways out of a domain, largest first.
    fn unprotected(&self, record: &Record) -> Vec<String> {
        let (kernel, targets) = (
            &*self.kernel,
            Targets::of(&*self.kernel, &self.state, record.id),
        );
        let observing = record
            .observe
            .then(|| "everything: --observe denies nothing. Leave it out to enforce".to_owned());
        let mut open = kernel.exposure(record, &|file| targets.has_seal(file, seal::HIDDEN));
        let place = if kernel.has_cgroup(record) {
            open.len()
        } else {
            0
        };
        open.splice(place..place, self.adoptions.exposure(kernel, record));
        open.extend(record.keeps_ptrace.then(|| kept_ptrace::GAP.to_owned()));
        observing.into_iter().chain(open).collect()
    }

    fn leased(&self, id: DomainId) -> Outcome<Leased> {
        let record = self.state.record(id)?;
        Ok(Leased {
            id,
            name: record.name.clone(),
            cgroup: record.cgroup.folder().to_owned(),
            adopted: record.adopted.is_some(),
            observe: record.observe,
            sandboxed: record.sandbox.is_some(),
            journals: true,
            keeps_ptrace: record.keeps_ptrace,
            unprotected: self.unprotected(record),
        })
    }

    fn report(&self, id: DomainId) -> Outcome<DomainReport> {
        let (kernel, record) = (&*self.kernel, self.state.record(id)?);
        let guard = record
            .guard
            .filter(|guard| matches!(kernel.open(*guard), Ok(Some(_))));
        Ok(DomainReport {
            name: record.name.clone(),
            owner: record.owner,
            adopted: record.adopted.as_ref().map(ToString::to_string),
            guard: guard.map(|guard| guard.pid),
            cgroup: record.cgroup.folder().to_owned(),
            observe: record.observe,
            sandboxed: record.sandbox.is_some(),
            frozen: kernel.cgroup_facts(&record.cgroup).is_frozen,
            members: match kernel.has_cgroup(record) {
                true => kernel.members(&record.cgroup),
                false => Vec::new(),
            },
            targets: Targets::of(kernel, &self.state, id).list()?,
            lost_events: kernel.lost_denials(id)?,
            unprotected: self.unprotected(record),
        })
    }
}

fn has_time(kernel: &dyn Kernel, call: &Call, most_ns: u64) -> bool {
    (call.began_ns).is_none_or(|began| kernel.now_ns() < began + most_ns)
}

/// Nobody keeps an adopted domain's files open, so their addresses can change.
fn identify(record: &Record, peer: &Peer, descriptor: i32) -> std::io::Result<(FileFacts, u64)> {
    let (facts, address) = peer.process.file(descriptor)?;
    Ok((facts, if record.adopted.is_some() { 0 } else { address }))
}

const FILES: &str = "the files that it has to find; a filesystem may hang";

/// A backend on the Landlock tier has the operator's uid and no label, but cannot shed no_new_privs.
fn check_operator(peer: &Peer) -> Outcome<()> {
    match peer.is_sandboxed {
        false => Ok(()),
        true => Err(Cause::Forbidden.with(
            "this process runs under no_new_privs, as a confined backend does, so it cannot manage \
             domains; use an ordinary shell",
        )),
    }
}
