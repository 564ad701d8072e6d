//! Signals: sent outright, raised by a descriptor, or typed into a terminal.

use guard_common::{EntryKey, Operation, Rights};

use super::{hook, is_null, pointer};
use crate::actor::{Actor, label};
use crate::maps::{ADDRESSES, ANSWERS, SIGNAL_OWNERS};
use crate::objects::{BTRFS, File, Task};
use crate::targets::find_entry;
use crate::verdict::{Denial, NO_MEMORY};

const F_GETFD: u32 = 1;
const F_SETFL: u32 = 4;
const F_SETOWN: u32 = 8;
const F_SETSIG: u32 = 10;
const F_SETOWN_EX: u32 = 15;
const F_SETLEASE: u32 = 1024;
const F_NOTIFY: u32 = 1026;
const O_ASYNC: u64 = 0o20_000;

const TIOCSTI: u32 = 0x5412;
const TIOCLINUX: u32 = 0x541c;
const FIOASYNC: u32 = 0x5452;
const FIOSETOWN: u32 = 0x8901;
const SIOCSPGRP: u32 = 0x8902;

hook! {
    task_kill(context) {
        let (target, signal) = (Task(pointer(context, 0)), context.arg::<u32>(2));
        // Signal 0 only asks whether a process exists. With credentials, the kernel
        // delivers a USB completion, and the current task has nothing to do with it.
        if signal == 0 || !is_null(context, 3) {
            return None;
        }
        let actor = Actor::current()?;
        // A tracer must be able to stop its tracee in order to detach.
        if actor.owns(target)
            || target.is_traced_by(Task::current())
            || find_entry(actor.domain, target, Rights::SIGNAL, &mut EntryKey::default())
        {
            return None;
        }
        Some(Denial::new(actor.domain, Operation::Signal).on(target).number(signal).refuse())
    }
}

hook! {
    /// Runs in whatever task made the descriptor ready, so the domain comes from the file.
    /// A file that outlives its domain signals nobody.
    file_send_sigiotask(context) {
        let target = Task(pointer(context, 0));
        let domain = SIGNAL_OWNERS.find(&File::of_owner(pointer(context, 1)).0.0)?.get();

        if label(target) == domain
            || find_entry(domain, target, Rights::SIGNAL, &mut EntryKey::default())
        {
            return None;
        }
        let denial = Denial::new(domain, Operation::Sigio).by(Task::NONE).on(target);
        Some(denial.number(context.arg(2)).refuse())
    }
}

hook! {
    file_fcntl(context) {
        let (file, argument) = (File(pointer(context, 0)), context.arg::<u64>(2));
        match context.arg::<u32>(1) {
            F_SETOWN | F_SETOWN_EX => note_signal_owner(file, true),
            F_SETSIG | F_SETLEASE | F_NOTIFY => note_signal_owner(file, false),
            F_SETFL if argument & O_ASYNC != 0 => note_signal_owner(file, false),
            F_GETFD if argument == guard_common::IDENTIFY_FILE => identify(file),
            _ => None,
        }
    }
}

hook!(file_ioctl(context) { control(File(pointer(context, 0)), context.arg(1)) });
hook! {
    /// Older kernels pass 32-bit calls to `file_ioctl`.
    file_ioctl_compat(context) { control(File(pointer(context, 0)), context.arg(1)) }
}

#[inline(always)]
fn control(file: File, command: u32) -> Option<i32> {
    match command {
        FIOSETOWN | SIOCSPGRP => note_signal_owner(file, true),
        FIOASYNC => note_signal_owner(file, false),
        TIOCSTI | TIOCLINUX => {
            Some(Denial::new(Actor::current()?.domain, Operation::TerminalInput).refuse())
        }
        _ => super::files::control(file, command),
    }
}

/// Every way to aim a file's signals passes here. `file_set_fowner` would not do: it cannot
/// refuse when the map is full. An outsider that `replaces` the owner takes the file back.
#[inline(always)]
fn note_signal_owner(file: File, replaces: bool) -> Option<i32> {
    match Actor::current() {
        Some(actor) => {
            crate::sys::expect_signal_owners();
            (!SIGNAL_OWNERS.put(&file.0.0, &actor.domain)).then_some(NO_MEMORY)
        }
        None if replaces => forget_signal_owner(file),
        None => None,
    }
}

hook!(file_free_security(context) { forget_signal_owner(File(pointer(context, 0))) });

#[inline(always)]
fn forget_signal_owner(file: File) -> Option<i32> {
    crate::sys::may_have_signal_owners().then_some(())?;
    // A look-up takes no lock, and nearly every file has no record.
    SIGNAL_OWNERS.find(&file.0.0)?;
    SIGNAL_OWNERS.remove(&file.0.0);
    None
}

#[inline(always)]
fn identify(file: File) -> Option<i32> {
    let (answer, inode) = (ANSWERS.of(Task::current().leader())?, file.inode());
    answer.set(guard_common::FileFacts {
        id: inode.id(),
        owner: inode.owner(),
        mode: inode.mode().into(),
    });
    let address = if file.filesystem() == BTRFS {
        inode.0.0
    } else {
        0
    };
    ADDRESSES.of(Task::current().leader())?.set(address);
    None
}
