//! How a domain stands towards a process, and entries for single processes.

use std::io;
use std::time::Duration;

use guard_common::lookup::{self, OUTSIDE, Subject, Tie};
use guard_common::{
    DomainId, EntryKey, FileFacts, Hold, MAX_LINEAGES, Marks, Rights, TargetEntry, seal,
};

use crate::identity::Identity;
use crate::kernel::{Kernel, Outcome, Peer, Process, Stored};
use crate::record::random_id;
use crate::state::State;
use guard_host::ebpf::protocol::Cause;
use guard_host::{Standing, Target};
use guard_types::scope::Selector;

/// What the programs would read of a process.
pub(crate) struct Ties {
    label: Option<DomainId>,
    hold: Option<Hold>,
    marks: Marks,
    cgroups: Vec<u64>,
}

impl Ties {
    pub fn of(process: &dyn Process) -> io::Result<Self> {
        Ok(Self {
            label: process.label()?,
            hold: process.hold()?,
            marks: process.marks()?,
            cgroups: process.cgroup_ids()?,
        })
    }
}

impl Subject for Ties {
    fn label(&self) -> Option<DomainId> {
        self.label
    }

    fn hold(&self) -> Option<Hold> {
        self.hold
    }

    fn any_token(&self, wanted: impl FnMut(u64) -> bool) -> bool {
        self.marks.tokens().any(wanted)
    }

    fn cgroup_at(&self, level: u32) -> u64 {
        self.cgroups.get(level as usize - 1).copied().unwrap_or(0)
    }
}

pub(crate) fn is_open(entry: &TargetEntry, now_ns: u64) -> bool {
    entry.rights != Rights::NONE && now_ns < entry.expires_ns
}

/// Answers questions about one domain's targets, as the programs would. It changes nothing.
#[derive(Clone, Copy)]
pub(crate) struct Targets<'a> {
    kernel: &'a dyn Kernel,
    state: &'a State,
    domain: DomainId,
}

impl<'a> Targets<'a> {
    pub fn of(kernel: &'a dyn Kernel, state: &'a State, domain: DomainId) -> Self {
        Self {
            kernel,
            state,
            domain,
        }
    }

    pub fn has_seal(self, file: FileFacts, wanted: u32) -> bool {
        lookup::has_seal(self.state, self.domain, file.id, wanted, || file.mode)
    }

    /// Why `process` can never be a target.
    pub fn protection(self, process: &dyn Process) -> io::Result<Option<&'static str>> {
        // The name catches a guard from another file, which never spoke to this daemon.
        let is_guard = process.program().is_some_and(|program| {
            program.is_named_guard || self.has_seal(program.facts, seal::GUARD_PROGRAM)
        });
        Ok(match lookup::acts_for(self.state, &Ties::of(process)?) {
            _ if process.identity().pid == 1 => Some("it is init"),
            _ if process.is_kernel_thread() => Some("it is a kernel thread"),
            _ if is_guard => Some("it is part of the guard"),
            (_, Tie::Held) => None,
            (domain, _) if domain == self.domain => Some("it is in the domain already"),
            _ => Some("it belongs to another domain"),
        })
    }

    /// Opens `pid`, or the process of which it is a thread, if `peer` may make it a target.
    pub fn eligible(
        self,
        peer: &Peer,
        pid: u32,
        started: Option<u64>,
    ) -> Outcome<Box<dyn Process>> {
        let missing = || Cause::Invalid.with(format_args!("there is no process {pid} any more"));
        let named = self.kernel.name(pid).ok_or_else(missing)?;
        let process = self.kernel.process(named.pid)?.filter(|process| {
            !process.has_ended() && started.is_none_or(|time| time == process.identity().started)
        });
        let process = process.ok_or_else(missing)?;
        if let Some(reason) = self.protection(&*process)? {
            return Err(Cause::Forbidden.with(format_args!("{named} cannot be a target: {reason}")));
        }
        if !peer.is_root() && !process.is_traceable_by(peer.uid, peer.gid) {
            return Err(Cause::Forbidden.with(format_args!(
                "you could not trace {named} yourself, so you cannot allow it; ask root"
            )));
        }
        Ok(process)
    }

    /// The entries that were made for that very process, which has `marks`.
    pub fn entries_for(
        self,
        process: Identity,
        marks: Marks,
    ) -> impl Iterator<Item = (EntryKey, TargetEntry)> {
        let keys = marks
            .tokens()
            .map(move |token| EntryKey::token(self.domain, token));
        keys.filter_map(move |key| Some((key, *self.state.entry(&key)?)))
            .filter(move |(_, entry)| Identity::in_entry(entry) == process)
    }

    /// `pid` is as the domain's processes number it.
    pub fn standing(self, pid: u32) -> Outcome<Standing> {
        let record = self.state.record(self.domain)?;
        let pid = match record.adopted.is_some() || record.containers.is_some() {
            true => self.kernel.host_pid(&record.cgroup, pid)?,
            false => Some(pid),
        };
        let Some(process) = pid.and_then(|pid| self.kernel.name(pid)) else {
            return Ok(Standing::Missing);
        };
        let Some(handle) = self.kernel.process(process.pid)? else {
            return Ok(Standing::Missing);
        };
        let ties = Ties::of(&*handle)?;
        if matches!(lookup::acts_for(self.state, &ties), (domain, Tie::Member | Tie::Newcomer) if domain == self.domain)
        {
            return Ok(Standing::Member(process));
        }
        if let Some(reason) = self.protection(&*handle)?.map(str::to_owned) {
            return Ok(Standing::Protected { process, reason });
        }
        let (mut rights, mut lasting, now) = (Rights::NONE, true, self.kernel.now_ns());
        lookup::keys_for(
            self.domain,
            &ties,
            &handle.program().unwrap_or_default(),
            |key| {
                if let Some(entry) = self.state.entry(&key).filter(|entry| is_open(entry, now)) {
                    rights = rights | entry.rights;
                    lasting &= !entry.may_be_an_approval();
                }
                false
            },
        );
        let started = handle.identity().started;
        Ok(match rights {
            Rights::NONE => Standing::Outside { process, started },
            rights => Standing::Target {
                process,
                rights,
                lasting,
            },
        })
    }

    /// One item for each process with an entry of its own, and for each other rule in force.
    pub fn list(self) -> Outcome<Vec<Target>> {
        let now = self.kernel.now_ns();
        let entries = || self.state.entries_of(self.domain).map(|(_, entry)| entry);
        let open = || entries().filter(|entry| is_open(entry, now));
        let mut list: Vec<_> = open()
            .filter(|entry| entry.pid != 0)
            .map(|entry| self.describe(entry))
            .collect();
        for rule in &self.state.record(self.domain)?.rules {
            if is_open(&rule.entry(), now) && !matches!(rule.rule.selector, Selector::Pid(_)) {
                let mut target = self.describe(&rule.entry());
                if open().all(|entry| entry.rule != rule.number) {
                    target.selects += " (not there now)";
                }
                list.push(target);
            }
        }
        Ok(list)
    }

    pub fn describe(self, entry: &TargetEntry) -> Target {
        let is_there = matches!(self.kernel.open(Identity::in_entry(entry)), Ok(Some(_)));
        let process = self.kernel.name(entry.pid).filter(|_| is_there);
        let mut rules = self
            .state
            .record(self.domain)
            .into_iter()
            .flat_map(|record| &record.rules);
        let selects = match (
            &process,
            entry.pid,
            rules.find(|rule| rule.number == entry.rule),
        ) {
            (Some(process), ..) => process.to_string(),
            (None, 0, Some(rule)) => rule.rule.selector.to_string(),
            (None, 0, None) => "a target of the policy".into(),
            (None, pid, _) => format!("PID {pid} (ended)"),
        };
        let left = Duration::from_nanos(entry.expires_ns.saturating_sub(self.kernel.now_ns()));
        let limit = self
            .state
            .record(self.domain)
            .ok()
            .and_then(|it| it.limit_of(entry));
        Target {
            selects,
            process,
            rights: entry.rights,
            children: entry.children != 0,
            writes: limit.map(|limit| limit.writes.clone()).unwrap_or_default(),
            seconds_left: (entry.expires_ns != u64::MAX).then_some(left.as_secs()),
        }
    }
}

/// The domain whose limits `process` has, if any.
pub(crate) fn acts_for(state: &State, process: &dyn Process) -> io::Result<Option<DomainId>> {
    let (domain, _) = lookup::acts_for(state, &Ties::of(process)?);
    Ok((domain != OUTSIDE).then_some(domain))
}

/// Makes `process` a target on `terms`, in place of any earlier entry for it. An approval replaces
/// only another approval, since its entry is revoked when its call is over.
///
/// The marks are written at once. They give nothing until the kernel has the entry.
pub(crate) fn allow(
    kernel: &dyn Kernel,
    state: &mut State,
    domain: DomainId,
    peer: &Peer,
    process: &dyn Process,
    terms: TargetEntry,
) -> Outcome<Target> {
    if terms.rights == Rights::NONE {
        return Err(Cause::Invalid.with("a target needs at least one right"));
    }
    let (targets, marks) = (Targets::of(kernel, state, domain), process.marks()?);
    let Identity { pid, started } = process.identity();
    let entry = TargetEntry {
        pid,
        started,
        ..terms
    };
    let earlier: Vec<_> = targets.entries_for(process.identity(), marks).collect();
    let lasting = earlier
        .iter()
        .find(|(_, old)| !old.may_be_an_approval() && is_open(old, kernel.now_ns()));
    if let Some((_, old)) = lasting.filter(|_| entry.rule == TargetEntry::BY_APPROVAL) {
        let target = targets.describe(old);
        return match old.rights.contains(entry.rights) {
            true => Ok(target),
            false => Err(Cause::Invalid.with(format_args!(
                "it is a target with fewer rights already ({target}); widen them with `guard allow`"
            ))),
        };
    }

    let lineage = earlier
        .iter()
        .map(|(key, _)| key.number)
        .find(|token| *token != marks.own);
    let token = match (entry.children != 0, lineage, marks.own) {
        (true, Some(token), _) | (false, _, token @ 1..) => token,
        _ => random_id()?,
    };
    if entry.children == 0 {
        process.store(Stored::Marks(Marks {
            own: token,
            ..marks
        }))?;
    } else {
        mark_lineage(state, process, token)?;
        for Identity { pid, started } in process.descendants() {
            match targets.eligible(peer, pid, Some(started)) {
                Ok(child) => mark_lineage(state, &*child, token)
                    .or_else(|error| child.has_ended().then_some(()).ok_or(error))?,
                Err(refusal) if refusal.cause == Cause::Failed => return Err(refusal),
                // Those that the caller may not allow are left out, as are those that have ended.
                Err(_) => {}
            }
        }
    }
    let (key, target) = (EntryKey::token(domain, token), targets.describe(&entry));
    state.open(key, entry)?;
    for (old, _) in earlier.into_iter().filter(|(old, _)| *old != key) {
        state.close(old, "replaced");
    }
    Ok(target)
}

fn mark_lineage(state: &State, process: &dyn Process, token: u64) -> Outcome<()> {
    let mut marks = process.marks()?;
    if marks.lineages.contains(&token) {
        return Ok(());
    }
    let in_use = |token| {
        state
            .records()
            .any(|record| state.entry(&EntryKey::token(record.id, token)).is_some())
    };
    let free = marks.lineages.iter_mut().find(|slot| !in_use(**slot));
    *free.ok_or_else(|| {
        Cause::Limit.with(format_args!(
            "PID {} is under {MAX_LINEAGES} entries that cover children, which is the most; revoke one",
            process.identity().pid
        ))
    })? = token;
    Ok(process.store(Stored::Marks(marks))?)
}
