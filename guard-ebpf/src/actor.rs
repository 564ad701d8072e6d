//! Whether a process acts for a domain.

use guard_common::{DEEPEST_CGROUP, Domain, DomainId, EntryKey};

use crate::maps::{CGROUPS, DOMAINS, ENTRIES, HOLDS, LABELS};
use crate::objects::Task;
use crate::sys;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tie {
    /// It carries the domain's label.
    Member,
    /// It was put in the domain's cgroup from outside, as by `docker exec`, and has yet to
    /// exec. Linux 6.1 can also miss a label while its per-CPU lock is busy.
    Newcomer,
    /// It is a target that the domain has taken control of, or was forked by one.
    Held,
}

#[derive(Clone, Copy)]
pub struct Actor {
    pub domain: DomainId,
    pub tie: Tie,
}

/// In place of a domain, for a process that has none.
///
/// `None` would leave a register unset, which LLVM may still compare and the verifier refuses.
pub const OUTSIDE: DomainId = 0;

impl Actor {
    #[inline(always)]
    pub fn current() -> Option<Self> {
        let actor = Self::current_or_outside();
        (actor.domain != OUTSIDE).then_some(actor)
    }

    #[inline(always)]
    pub fn current_or_outside() -> Self {
        Self::find(Task::current(), sys::current_cgroup_at)
    }

    /// `task` must have its type.
    #[inline(always)]
    pub fn of(task: Task) -> Self {
        let cgroup = task.cgroup();
        Self::find(task, |level| cgroup.id_at(level))
    }

    #[inline(always)]
    fn find(task: Task, cgroup_at: impl Fn(u32) -> u64) -> Self {
        let domain = label(task);
        if domain != OUTSIDE {
            return Self {
                domain,
                tie: Tie::Member,
            };
        }
        for level in 1..=DEEPEST_CGROUP {
            let cgroup = cgroup_at(level);
            if cgroup == 0 {
                break;
            }
            if let Some(domain) = CGROUPS.find(&cgroup) {
                return Self {
                    domain: domain.get(),
                    tie: Tie::Newcomer,
                };
            }
        }
        Self {
            domain: holding_entry(task).domain,
            tie: Tie::Held,
        }
    }

    /// Whether `other`, which must have its type, is the caller's to touch without an entry.
    ///
    /// A cgroup does not count here: root outside the domain could move a victim in.
    #[inline(always)]
    pub fn owns(self, other: Task) -> bool {
        label(other) == self.domain
            || other.pid() == Task::current().pid()
            || self.tie == Tie::Held && share_a_hold(other)
    }

    /// All zero for a domain that has just been removed.
    #[inline(always)]
    pub fn settings(self) -> Domain {
        DOMAINS
            .find(&self.domain)
            .map(|domain| domain.get())
            .unwrap_or_default()
    }

    /// Whether the caller is a container runtime that has yet to enter the container.
    /// From runc 1.4, that starts in the cgroup, and forks and execs before it does.
    #[inline(always)]
    pub fn is_runtime(self) -> bool {
        let container = self.settings().mount_namespace;
        self.tie == Tie::Newcomer
            && container != 0
            && container != Task::current().mount_namespace()
    }

    /// The nearest to [`Self::owns`] for a task without its type, whose label cannot be read.
    #[inline(always)]
    pub fn encloses(self, other: Task) -> bool {
        let Some(domain) = DOMAINS.find(&self.domain) else {
            return false;
        };
        let domain = domain.get();
        other.cgroup().id_at(domain.cgroup_level) == domain.cgroup
            || other.pid() == Task::current().pid()
    }
}

#[inline(never)]
fn share_a_hold(other: Task) -> bool {
    let theirs = holding_entry(other);
    theirs.domain != OUTSIDE && theirs == holding_entry(Task::current())
}

#[inline(always)]
pub fn label(task: Task) -> DomainId {
    let Some(label) = LABELS.of(task.leader()) else {
        return OUTSIDE;
    };
    let domain = label.get();
    if DOMAINS.find(&domain).is_some() {
        domain
    } else {
        OUTSIDE
    }
}

/// All zero where there is no hold. A hold outlasts its entry's expiry, as a trace can go
/// on until the daemon has ended it.
#[inline(always)]
pub fn holding_entry(task: Task) -> EntryKey {
    let Some(hold) = HOLDS.of(task.leader()) else {
        return EntryKey::default();
    };
    let entry = hold.get().entry;
    if ENTRIES.find(&entry).is_some() {
        entry
    } else {
        EntryKey::default()
    }
}
