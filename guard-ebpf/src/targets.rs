//! A domain's target list.

use core::mem::offset_of;

use guard_common::lookup::{Executable, keys_for};
use guard_common::{Counts, DomainId, EntryKey, FileId, Hold, MAX_ATTACHES, Rights, SealKey, seal};

use crate::actor::{Actor, OUTSIDE, Tie, holding_entry, process};
use crate::maps::{DOMAINS, ENTRIES, HOLDS, LEDGERS, PROGRAMS, REACHES, Reach, SANDBOXES};
use crate::objects::{Inode, Task};
use crate::seals::has_own_seal;
use crate::sys::now_ns;

/// Threads of one process that are attached to within this time count as one attach.
const ONE_ATTACH_NS: u64 = 1_000_000_000;

struct Program(Task, Inode);

impl Executable for Program {
    #[inline(always)]
    fn file(&self) -> FileId {
        self.1.id()
    }

    #[inline(always)]
    fn is_setuid_or_setgid(&self) -> bool {
        self.1.is_setuid_or_setgid()
    }

    #[inline(always)]
    fn only_uid(&self) -> Option<u32> {
        self.0.only_uid()
    }
}

/// Finds the entry that gives `domain` the rights it `needs` on `target`, which must have its type.
#[inline(never)]
pub fn find_entry(domain: DomainId, target: Task, needs: Rights, key: &mut EntryKey) -> bool {
    let program = target.executable();
    if target.is_init_or_kernel_thread()
        || has_own_seal(domain, program, seal::GUARD_PROGRAM)
        || Actor::of(target).tie != Tie::Held
    {
        return false;
    }
    keys_for(
        domain,
        &process(target),
        &Program(target, program),
        |candidate| {
            *key = candidate;
            permits(key, needs)
        },
    )
}

#[inline(always)]
fn permits(key: &EntryKey, needs: Rights) -> bool {
    ENTRIES
        .find(key)
        .is_some_and(|entry| entry.get().gives(needs, now_ns()))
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
    if used != Rights::INSPECT && SANDBOXES.find(&key.domain).is_some() {
        let (domain, file) = (key.domain, target.executable().id());
        PROGRAMS.put(&SealKey { domain, file }, key);
    }
}

#[inline(never)]
pub fn remember_control(target: Task, key: &EntryKey) {
    REACHES.find_or_put(&reach(key.domain, target, Rights::CONTROL), key);
}

/// Whether `file` is the executable of a target whose memory `domain` may read, and has used.
#[inline(never)]
pub fn is_program_of_one(domain: DomainId, file: Inode) -> bool {
    let file = file.id();
    let entry = PROGRAMS.find(&SealKey { domain, file });
    entry.is_some_and(|key| permits(&key.get(), Rights::READ))
}

/// Whether the entry through which `domain` opened `target`'s memory still gives what it `needs`.
#[inline(always)]
pub fn still_reaches(domain: DomainId, target: Task, needs: Rights) -> bool {
    let through = |used| {
        REACHES
            .find(&reach(domain, target, used))
            .is_some_and(|key| permits(&key.get(), needs))
    };
    through(needs) || through(Rights::PATCH) || through(Rights::CONTROL)
}

/// Finds the entry through which `domain` came to write `target`'s memory, if that still holds.
#[inline(never)]
pub fn entry_for_writing(domain: DomainId, target: Task, key: &mut EntryKey) -> bool {
    let mut reach = reach(domain, target, Rights::NONE);
    [Rights::PATCH, Rights::CONTROL].into_iter().any(|used| {
        reach.rights = used.bits();
        REACHES.find(&reach).is_some_and(|found| {
            *key = found.get();
            permits(key, Rights::PATCH)
        })
    })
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
    let last_time = ledger.part::<u64>(offset_of!(Counts, last_attach_ns));
    let last_process = ledger.part::<u32>(offset_of!(Counts, last_process));
    let last_thread = ledger.part::<u32>(offset_of!(Counts, last_thread));
    if last_process.get() == target.pid()
        && last_thread.get() != target.thread()
        && now.wrapping_sub(last_time.get()) < ONE_ATTACH_NS
    {
        return true;
    }
    for index in 0..MAX_ATTACHES {
        if index >= settings.attach_max as usize {
            break;
        }
        let slot = ledger.part::<u64>(offset_of!(Counts, attaches) + index * 8);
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
