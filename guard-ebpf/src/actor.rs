//! Whether a process acts for a domain.

use guard_common::{DEEPEST_CGROUP, DomainId, EntryKey};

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

impl Actor {
    #[inline(always)]
    pub fn current() -> Option<Self> {
        Self::find(Task::current(), sys::current_cgroup_at)
    }

    /// `task` must have its type.
    #[inline(always)]
    pub fn of(task: Task) -> Option<Self> {
        let cgroup = task.cgroup();
        Self::find(task, |level| cgroup.id_at(level))
    }

    #[inline(always)]
    fn find(task: Task, cgroup_at: impl Fn(u32) -> u64) -> Option<Self> {
        let tied = |domain, tie| Some(Self { domain, tie });
        if let Some(domain) = label(task) {
            return tied(domain, Tie::Member);
        }
        for level in 1..=DEEPEST_CGROUP {
            let cgroup = cgroup_at(level);
            if cgroup == 0 {
                break;
            }
            if let Some(domain) = CGROUPS.find(&cgroup) {
                return tied(domain.get(), Tie::Newcomer);
            }
        }
        tied(holding_entry(task)?.domain, Tie::Held)
    }

    /// Whether `other`, which must have its type, is the caller's to touch without an entry.
    ///
    /// A cgroup does not count here: root outside the domain could move a victim in.
    #[inline(always)]
    pub fn owns(self, other: Task) -> bool {
        if label(other) == Some(self.domain) || other.pid() == Task::current().pid() {
            return true;
        }
        self.tie == Tie::Held
            && holding_entry(other)
                .is_some_and(|theirs| holding_entry(Task::current()) == Some(theirs))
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

#[inline(always)]
pub fn label(task: Task) -> Option<DomainId> {
    let domain = LABELS.of(task.leader())?.get();
    DOMAINS.find(&domain).map(|_| domain)
}

/// A hold outlasts its entry's expiry: a trace can go on until the daemon has ended it.
#[inline(always)]
pub fn holding_entry(task: Task) -> Option<EntryKey> {
    let entry = HOLDS.of(task.leader())?.get().entry;
    ENTRIES.find(&entry).map(|_| entry)
}
