//! Ending the traces that were made through an entry which gives no control any more.
//!
//! No hook sees the ptrace requests after an attach, and only a tracer can detach.
//! So the tracer gets SIGTERM, on which debuggers take their breakpoints out and
//! detach, and SIGKILL if it stays. The target is then stopped until the daemon has taken them
//! out, since it would die of the first that it met.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use guard_common::{DomainId, EntryKey, Hold, Rights};
use rustix::process::Signal;
use tokio::sync::oneshot;

use crate::events::Events;
use crate::identity::Identity;
use crate::kernel::{Kernel, Process, Stored};
use crate::leftovers::{Cleanup, Leftovers};
use crate::state::State;
use crate::targets::{Targets, acts_for, is_open};
use guard_host::KernelEvent;

const DETACH_GRACE_NS: u64 = 5_000_000_000;
const KILL_GRACE_NS: u64 = 5_000_000_000;
const TOO_SLOW: &str = "that took too long";
/// How long a closing waits for a target's memory and files.
const CLEANUP_NS: u64 = 10_000_000_000;
const MAX_ENTRIES_PER_SWEEP: usize = 32;

/// The entries whose traces are being ended.
///
/// A closed entry leaves the kernel only when two rounds in a row have found no trace through it,
/// so its tracees keep the domain's limits until then. A round that fails counts for nothing.
#[derive(Default)]
pub(crate) struct Closings {
    under_way: BTreeMap<EntryKey, Closing>,
    /// The domains whose processes have ended, with the time at which that was seen.
    ending: BTreeMap<DomainId, u64>,
    /// What an earlier daemon began has been picked up.
    has_resumed: bool,
    /// The last entry whose process was looked for.
    checked_up_to: EntryKey,
}

#[derive(Default)]
struct Closing {
    target: String,
    cause: &'static str,
    began_ns: u64,
    waiter: Option<oneshot::Sender<String>>,
    /// Those that have had SIGTERM, by PID, with their names.
    tracers: BTreeMap<u32, String>,
    tracees: BTreeSet<Identity>,
    killed: bool,
    cleanup_began_ns: Option<u64>,
    left: Option<Leftovers>,
    /// It has been reported that a tracer outlasts SIGKILL.
    is_overdue: bool,
    /// It takes two: an attach may be under way, and a killed tracer may take its tracee along.
    quiet_rounds: u8,
}

/// A trace by a domain, and the entry that it came through.
struct Trace {
    key: EntryKey,
    tracer: Box<dyn Process>,
    tracee: Identity,
}

impl Closings {
    /// Gives what became of the traces through `key`, once that is known.
    pub fn outcome(
        &mut self,
        kernel: &dyn Kernel,
        state: &mut State,
        key: EntryKey,
    ) -> oneshot::Receiver<String> {
        self.begin_withdrawn(kernel, state);
        let (waiter, outcome) = oneshot::channel();
        if let Some(closing) = self.under_way.get_mut(&key) {
            closing.waiter = Some(waiter);
        }
        outcome
    }

    fn begin_withdrawn(&mut self, kernel: &dyn Kernel, state: &mut State) {
        for (key, cause) in state.take_withdrawals() {
            self.begin(kernel, state, key, cause);
        }
    }

    fn begin(&mut self, kernel: &dyn Kernel, state: &State, key: EntryKey, cause: &'static str) {
        if let Some(entry) = state.entry(&key) {
            self.under_way.entry(key).or_insert_with(|| Closing {
                target: Targets::of(kernel, state, key.domain)
                    .describe(entry)
                    .selects,
                cause,
                began_ns: kernel.now_ns(),
                ..Closing::default()
            });
        }
    }

    /// Takes one round.
    pub fn advance(
        &mut self,
        kernel: &dyn Kernel,
        state: &mut State,
        events: &Events,
    ) -> io::Result<()> {
        self.begin_withdrawn(kernel, state);
        if self.under_way.is_empty() && self.has_resumed {
            return Ok(());
        }
        let held = held_processes(kernel)?;
        let traces = traces(kernel, state, &held)?;
        if !std::mem::replace(&mut self.has_resumed, true) {
            for (key, entry) in state.entries_after(EntryKey::default()) {
                if entry.rights == Rights::NONE {
                    self.begin(kernel, state, *key, "revoked");
                } else if !entry.rights.contains(Rights::CONTROL)
                    && traces.iter().any(|trace| trace.key == *key)
                {
                    self.begin(kernel, state, *key, "control withdrawn");
                }
            }
        }
        self.under_way.retain(|key, closing| {
            let entry = state
                .entry(key)
                .filter(|entry| !entry.gives(Rights::CONTROL, kernel.now_ns()));
            let (Some(entry), Ok(record)) = (entry, state.record(key.domain)) else {
                return closing.killed && closing.wake_tracees(kernel).is_err();
            };
            let live: Vec<_> = traces.iter().filter(|trace| trace.key == *key).collect();
            let is_quiet = live.is_empty();
            closing.signal(kernel, &live);
            // While the kernel has the old rights, a new trace can begin.
            closing.quiet_rounds = match is_quiet && !state.is_entry_pending(key) {
                true => closing.quiet_rounds.saturating_add(1),
                false => 0,
            };
            if closing.quiet_rounds >= 2 && closing.left.is_none() {
                // A trace may have moved to an entry that has replaced this one.
                let is_its_own = |(process, hold): &&Held| {
                    hold.entry == *key
                        && matches!(process.hold(), Ok(Some(now)) if now.entry == *key)
                };
                let began_ns = *closing.cleanup_began_ns.get_or_insert(kernel.now_ns());
                let job = cleanup(
                    events,
                    key.domain,
                    held.iter().filter(is_its_own),
                    closing.killed,
                );
                closing.left = clean_up_in_time(kernel, &job, began_ns);
                if closing.left.is_none() {
                    return true;
                }
            }
            let Some(outcome) = closing.conclude(kernel, is_quiet) else {
                return true;
            };
            let left = closing.left.take().unwrap_or_default();
            let outcome = outcome + &left.describe(&record.name);
            if let Some(waiter) = closing.waiter.take() {
                // The operator may have stopped waiting; the log has it too.
                let _ = waiter.send(outcome.clone());
            }
            events.emit(record, closed(closing.target.clone(), outcome, &left));
            if is_quiet && entry.rights == Rights::NONE {
                state.remove_entry(*key);
            }
            !is_quiet
        });
        Ok(())
    }

    /// For a domain that is about to be killed: closes each entry through which it traces, and
    /// kills those tracers as one that ignores SIGTERM is killed.
    pub fn kill_tracers(
        &mut self,
        kernel: &dyn Kernel,
        state: &mut State,
        id: DomainId,
    ) -> io::Result<()> {
        let traces = traces(kernel, state, &held_processes(kernel)?)?;
        let own: Vec<_> = traces
            .iter()
            .filter(|trace| trace.key.domain == id)
            .collect();
        // One tracer can have several targets, and all must have stopped before it dies.
        stop_tracees(kernel, &own);
        own.iter()
            .for_each(|trace| state.close(trace.key, "its domain was killed"));
        self.begin_withdrawn(kernel, state);
        for trace in own {
            if let Some(closing) = self.under_way.get_mut(&trace.key) {
                closing.kill(kernel, &[trace]);
            }
        }
        Ok(())
    }

    /// For a domain whose processes have all ended: reports what it left in its targets, if
    /// anything. False while that is being found out.
    pub fn close_domain(
        &mut self,
        kernel: &dyn Kernel,
        state: &State,
        events: &Events,
        id: DomainId,
    ) -> io::Result<bool> {
        self.ending.retain(|other, _| state.record(*other).is_ok());
        let began_ns = self.ending.remove(&id).unwrap_or(kernel.now_ns());
        let Some(record) = state.record(id).ok().filter(|it| !it.never_had_target) else {
            return Ok(true);
        };
        if self.has_stopped_a_target(id) {
            self.ending.insert(id, began_ns);
            return Ok(false);
        }
        // A hold stays on a process after its entry has gone, and then means nothing.
        let holds =
            |(_, hold): &&Held| hold.entry.domain == id && state.entry(&hold.entry).is_some();
        let job = cleanup(
            events,
            id,
            held_processes(kernel)?.iter().filter(holds),
            false,
        );
        let Some(left) = clean_up_in_time(kernel, &job, began_ns) else {
            self.ending.insert(id, began_ns);
            return Ok(false);
        };
        let clauses = left.describe(&record.name);
        if !clauses.is_empty() {
            let names = job.processes.iter().filter_map(|it| kernel.name(it.pid));
            let names: Vec<_> = names.take(8).map(|name| name.to_string()).collect();
            let outcome = format!("its domain ended{clauses}");
            events.emit(record, closed(names.join(", "), outcome, &left));
        }
        Ok(true)
    }

    pub fn has_stopped_a_target(&self, id: DomainId) -> bool {
        (self.under_way.iter()).any(|(key, it)| key.domain == id && it.killed)
    }

    pub fn is_closing_domain(&self, id: DomainId) -> bool {
        self.ending.contains_key(&id)
    }

    /// Closes entries whose one process has ended, or lost its mark to a setuid exec.
    /// They give nothing any more, so each call looks at only a few.
    pub fn close_vacant(&mut self, kernel: &dyn Kernel, state: &mut State) -> io::Result<()> {
        let from = std::mem::take(&mut self.checked_up_to);
        let mut vacant = Vec::new();
        for (key, entry) in state.entries_after(from).take(MAX_ENTRIES_PER_SWEEP) {
            self.checked_up_to = *key;
            if entry.pid != 0 && entry.children == 0 && is_open(entry, kernel.now_ns()) {
                let process = kernel.open(Identity::in_entry(entry))?;
                let marks = process.map(|process| process.marks()).transpose()?;
                if marks
                    .unwrap_or_default()
                    .tokens()
                    .all(|token| token != key.number)
                {
                    vacant.push(*key);
                }
            }
        }
        if !vacant.is_empty() {
            // What it forked under control stays held, and may still be being debugged.
            let held = held_processes(kernel)?;
            vacant.retain(|key| held.iter().all(|(_, hold)| hold.entry != *key));
            vacant
                .into_iter()
                .for_each(|key| state.close(key, "it ended or ran a setuid program"));
        }
        Ok(())
    }
}

type Held = (Box<dyn Process>, Hold);

fn cleanup<'a>(
    events: &Events,
    domain: DomainId,
    held: impl Iterator<Item = &'a Held>,
    follows_a_kill: bool,
) -> Cleanup {
    Cleanup {
        domain,
        processes: held.map(|(process, _)| process.identity()).collect(),
        written: events.written(domain),
        follows_a_kill,
    }
}

/// `None` while it is under way and may go on.
fn clean_up_in_time(kernel: &dyn Kernel, job: &Cleanup, began_ns: u64) -> Option<Leftovers> {
    if job.processes.is_empty() {
        return Some(Leftovers::default());
    }
    let is_late = kernel.now_ns() >= began_ns + CLEANUP_NS;
    (kernel.clean_up(job)).or_else(|| is_late.then(|| Leftovers::unknown(TOO_SLOW)))
}

fn stop_tracees(kernel: &dyn Kernel, traces: &[&Trace]) {
    for tracee in traces.iter().filter_map(|it| kernel.open(it.tracee).ok()?) {
        // The kill must go ahead in any case.
        let _ = tracee.signal(Signal::STOP);
    }
}

fn closed(target: String, outcome: String, left: &Leftovers) -> KernelEvent {
    KernelEvent::TargetClosed {
        target,
        outcome,
        changed_bytes: Some(left.changed_bytes).filter(|count| *count > 0),
    }
}

fn held_processes(kernel: &dyn Kernel) -> io::Result<Vec<Held>> {
    let mut held = Vec::new();
    for process in kernel.open_all(kernel.pids()?) {
        let process = process?;
        held.extend(process.hold()?.map(|hold| (process, hold)));
    }
    Ok(held)
}

/// Every attach puts a hold on its target first, so only held processes can be traced.
fn traces(kernel: &dyn Kernel, state: &State, held: &[Held]) -> io::Result<Vec<Trace>> {
    let mut traces = Vec::new();
    for (process, hold) in held {
        let (key, tracee) = (hold.entry, process.identity());
        let Some(old) = state.entry(&key) else {
            continue;
        };
        // A trace goes on under an entry that has replaced its own, if that allows it.
        let mut own = Targets::of(kernel, state, key.domain).entries_for(tracee, process.marks()?);
        if old.rights == Rights::NONE
            && let Some((entry, _)) = own.find(|(key, new)| {
                new.gives(Rights::CONTROL, kernel.now_ns()) && !state.is_entry_pending(key)
            })
        {
            process.store(Stored::Hold(Hold { entry, ..*hold }))?;
            continue;
        }
        for tracer in kernel.open_all(process.tracers()?) {
            let tracer = tracer?;
            // The operator's own debugger is not ours to end.
            if acts_for(state, &*tracer)? == Some(key.domain) {
                traces.push(Trace {
                    key,
                    tracer,
                    tracee,
                });
            }
        }
    }
    Ok(traces)
}

impl Closing {
    /// Takes the next step against the `live` traces.
    fn signal(&mut self, kernel: &dyn Kernel, live: &[&Trace]) {
        for Trace { tracer, tracee, .. } in live {
            self.tracees.insert(*tracee);
            if let Some(named) = kernel.name(tracer.identity().pid)
                && !self.tracers.contains_key(&named.pid)
                && tracer.signal(Signal::TERM).is_ok()
            {
                // One that stays stopped gets SIGKILL later.
                let _ = tracer.signal(Signal::CONT);
                self.tracers.insert(named.pid, named.to_string());
            }
        }
        if kernel.now_ns() >= self.began_ns + DETACH_GRACE_NS {
            self.kill(kernel, live);
        }
    }

    fn kill(&mut self, kernel: &dyn Kernel, traces: &[&Trace]) {
        self.tracees.extend(traces.iter().map(|trace| trace.tracee));
        stop_tracees(kernel, traces);
        for Trace { tracer, .. } in traces {
            let name = kernel.name(tracer.identity().pid);
            (self.tracers).extend(name.map(|name| (name.pid, name.to_string())));
            // One that is killed through another entry can have ended already.
            self.killed |= tracer.signal(Signal::KILL).is_ok() || tracer.has_ended();
        }
        // A tracer can have swallowed the first.
        stop_tracees(kernel, traces);
    }

    /// What there is to report, if anything.
    fn conclude(&mut self, kernel: &dyn Kernel, is_quiet: bool) -> Option<String> {
        let is_late = kernel.now_ns() >= self.began_ns + DETACH_GRACE_NS + KILL_GRACE_NS;
        let tracers = self
            .tracers
            .values()
            .cloned()
            .collect::<Vec<_>>()
            .join(", ");
        let outcome = if !is_quiet && is_late && !std::mem::replace(&mut self.is_overdue, true) {
            format!(
                "the trace could not be ended: {tracers} has outlasted SIGKILL. The target stays under the domain's limits"
            )
        } else if self.quiet_rounds < 2 {
            return None;
        } else if self.tracers.is_empty() {
            "no trace was open".into()
        } else {
            let how = match self.killed {
                true => "did not leave and was killed",
                false => "was ended",
            };
            format!(
                "its tracer {tracers} {how}; {}",
                self.wake_tracees(kernel).ok()?
            )
        };
        Some(format!("{}; {outcome}", self.cause))
    }

    fn wake_tracees(&self, kernel: &dyn Kernel) -> io::Result<&'static str> {
        let mut outcome = "the target runs on";
        for tracee in &self.tracees {
            match kernel.open(*tracee)? {
                Some(tracee) if self.killed || tracee.is_stopped() => {
                    tracee.signal(Signal::CONT)?
                }
                Some(_) => {}
                None => {
                    outcome =
                        "the target did not survive, as when a tracer has set PTRACE_O_EXITKILL"
                }
            }
        }
        Ok(outcome)
    }
}
