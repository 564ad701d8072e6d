//! A domain's target list.

use core::mem::offset_of;

use guard_common::{
    DEEPEST_CGROUP, DomainId, EntryKey, FileId, Hold, Ledger, MOST_ATTACHES, Marks, Rights,
    SealKey, seal,
};

use crate::actor::{Actor, OUTSIDE, Tie, holding_entry};
use crate::maps::{DOMAINS, ENTRIES, HOLDS, LEDGERS, MARKS, REACHES, Reach, SEALS};
use crate::objects::Task;
use crate::sys::now_ns;

/// Threads of one process that are attached to within this time count as one attach.
const ONE_ATTACH_NS: u64 = 1_000_000_000;

/// Finds the entry that gives `domain` the rights it `needs` on `target`, which must have its type.
#[inline(never)]
pub fn find_entry(domain: DomainId, target: Task, needs: Rights, key: &mut EntryKey) -> bool {
    let program = target.executable();
    let file = program.id();
    if target.is_init_or_kernel_thread()
        || seals(domain, &file) & seal::GUARD_PROGRAM != 0
        || Actor::of(target).tie != Tie::Held
    {
        return false;
    }
    let mut gives = |candidate| {
        *key = candidate;
        permits(key, needs)
    };
    if let Some(hold) = HOLDS.of(target.leader()) {
        let Hold { entry, covered } = hold.get();
        if covered != 0 && entry.domain == domain && gives(entry) {
            return true;
        }
    }
    if let Some(marks) = MARKS.of(target.leader()) {
        for slot in 0..size_of::<Marks>() / 8 {
            if gives(EntryKey::token(domain, marks.part(slot * 8).get())) {
                return true;
            }
        }
    }
    // Only an entry made for that very process reaches a setuid program.
    if program.is_setuid_or_setgid() {
        return false;
    }
    if target
        .only_uid()
        .is_some_and(|uid| gives(EntryKey::executable(domain, file, uid)))
    {
        return true;
    }
    let cgroup = target.cgroup();
    for level in 1..=DEEPEST_CGROUP {
        match cgroup.id_at(level) {
            0 => break,
            id if gives(EntryKey::cgroup(domain, id)) => return true,
            _ => {}
        }
    }
    false
}

#[inline(always)]
fn permits(key: &EntryKey, needs: Rights) -> bool {
    ENTRIES.find(key).is_some_and(|entry| {
        let entry = entry.get();
        entry.rights.contains(needs) && now_ns() < entry.expires_ns
    })
}

/// The seals on `file` that hold against `domain`.
#[inline(always)]
pub fn seals(domain: DomainId, file: &FileId) -> u32 {
    let against = |domain| {
        SEALS
            .find(&SealKey {
                domain,
                file: *file,
            })
            .map_or(0, |bits| bits.get())
    };
    against(EntryKey::ANY_DOMAIN) | against(domain)
}

/// Puts `target` under the domain's limits. False if it is under another domain's.
#[inline(always)]
pub fn hold(target: Task, key: &EntryKey) -> bool {
    match holding_entry(target) {
        held if held == *key => true,
        held if held.domain != OUTSIDE && held.domain != key.domain => false,
        _ => HOLDS.store(
            target.leader(),
            Hold {
                entry: *key,
                covered: 0,
            },
        ),
    }
}

#[inline(always)]
fn reach(domain: DomainId, target: Task, rights: Rights) -> Reach {
    Reach {
        domain,
        started: target.started(),
        pid: target.pid(),
        rights: rights.bits(),
    }
}

#[inline(always)]
pub fn remember_reach(target: Task, used: Rights, key: &EntryKey) {
    REACHES.put(&reach(key.domain, target, used), key);
}

/// Whether the entry through which `domain` opened `target`'s memory still gives what it `needs`.
#[inline(always)]
pub fn still_reaches(domain: DomainId, target: Task, needs: Rights) -> bool {
    let through = |used| {
        REACHES
            .find(&reach(domain, target, used))
            .is_some_and(|key| permits(&key.get(), needs))
    };
    through(needs) || through(Rights::CONTROL)
}

/// Counts an attach to `target`'s process. False where the cap is used up.
#[inline(never)]
pub fn charge_attach(domain: DomainId, target: Task) -> bool {
    // Debuggers attach to the first thread, then to the others.
    if Task(target.leader()).is_traced_by(Task::current()) {
        return true;
    }
    let (Some(settings), Some(ledger)) = (DOMAINS.find(&domain), LEDGERS.find(&domain)) else {
        return false;
    };
    let (settings, now) = (settings.get(), now_ns());
    let last_time = ledger.part::<u64>(offset_of!(Ledger, last_attach_ns));
    let last_process = ledger.part::<u32>(offset_of!(Ledger, last_process));
    let last_thread = ledger.part::<u32>(offset_of!(Ledger, last_thread));
    if last_process.get() == target.pid()
        && last_thread.get() != target.thread()
        && now.wrapping_sub(last_time.get()) < ONE_ATTACH_NS
    {
        return true;
    }
    for index in 0..MOST_ATTACHES {
        if index >= settings.attach_max as usize {
            break;
        }
        let slot = ledger.part::<u64>(offset_of!(Ledger, attaches) + index * 8);
        let used = slot.get();
        let is_free = used == 0 || now.saturating_sub(used) >= settings.attach_window_ns;
        if is_free && slot.replace_if(used, now) {
            last_time.set(now);
            last_process.set(target.pid());
            last_thread.set(target.thread());
            return true;
        }
    }
    false
}
