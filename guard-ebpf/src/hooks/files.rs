//! Files that lead out of a domain: the kernel's controls, other processes', and the guard's own.
//!
//! Uid 0 needs no capability for most of these. They are matched by filesystem and
//! inode, never by path.

use guard_common::lookup::has_seal;
use guard_common::{DomainId, EntryKey, Field, FileId, Operation, Rights, seal};

use super::{hook, pointer};
use crate::actor::Actor;
use crate::maps::{FOLLOWING, Pinned};
use crate::objects::{BTRFS, Dentry, File, Inode, Mount, Task, UnixSocket};
use crate::ranges::{self, Verdict};
use crate::sandbox::Sandboxed;
use crate::sandbox::files::{Use, note_new_file};
use crate::seals::is_sealed;
use crate::sys::Address;
use crate::targets::{entry_for_writing, still_reaches};
use crate::verdict::{Denial, NO_MEMORY};

const PROC: u64 = 0x9fa0;
const MAY_WRITE: u32 = 2;
const KIND: u16 = 0o170_000;
const CHARACTER: u16 = 0o020_000;

#[inline(always)]
fn is_closed(filesystem: u64) -> bool {
    const BPF: u64 = 0xcafe_4a11;
    const DEBUG: u64 = 0x6462_6720;
    const TRACE: u64 = 0x7472_6163;
    matches!(filesystem, BPF | DEBUG | TRACE)
}

#[inline(always)]
fn is_read_only(filesystem: u64) -> bool {
    const BINFMT_MISC: u64 = 0x4249_4e4d;
    const CGROUP: u64 = 0x0027_e0eb;
    const CGROUP2: u64 = 0x6367_7270;
    const CONFIG: u64 = 0x6265_6570;
    const EFI_VARIABLES: u64 = 0xde5e_81e4;
    const FUSE_CONTROL: u64 = 0x6573_5543;
    const SECURITY: u64 = 0x7363_6673;
    const SELINUX: u64 = 0xf97c_ff8c;
    const SYS: u64 = 0x6265_6572;
    matches!(
        filesystem,
        BINFMT_MISC
            | CGROUP
            | CGROUP2
            | CONFIG
            | EFI_VARIABLES
            | FUSE_CONTROL
            | SECURITY
            | SELINUX
            | SYS
    ) || is_closed(filesystem)
}

/// Disks, raw or through SCSI commands, and the devices that make up keystrokes.
#[inline(always)]
fn is_forbidden_device(domain: DomainId, inode: Inode) -> bool {
    const BLOCK: u16 = 0o060_000;
    const UINPUT: (u32, u32) = (10, 223);
    const UHID: (u32, u32) = (10, 239);
    match inode.mode() & KIND {
        BLOCK => true,
        CHARACTER => match inode.device() {
            UINPUT | UHID => true,
            (major, _) => {
                let devices = FileId::character_devices(major);
                has_seal(&Pinned, domain, devices, seal::HIDDEN, || CHARACTER.into())
            }
        },
        _ => false,
    }
}

hook! {
    file_open(context) {
        let actor = Actor::current()?.hidden();
        let file = File(pointer(context, 0));
        let (filesystem, writes) = (file.filesystem(), file.is_open_for_writing() || file.is_to_be_truncated());
        if filesystem == PROC {
            return writes.then(|| write_proc(actor, file)).flatten();
        }
        let wanted = if writes { seal::HIDDEN | seal::READ_ONLY } else { seal::HIDDEN };
        let operation = if is_closed(filesystem) || writes && is_read_only(filesystem) {
            Operation::KernelFile
        } else if is_forbidden_device(actor.domain, file.inode()) {
            Operation::Device
        } else if is_sealed(actor.domain, file.dentry(), 0, wanted) {
            Operation::GuardFile
        } else {
            let sandboxed = Sandboxed::of(actor)?;
            if file.is_new_and_nameless() && file.dentry().is_in_sticky_folder() {
                note_new_file(file.dentry(), file.inode());
            }
            // A container could clone a mount of one file, where the search would then end.
            let mount = if sandboxed.is_container() { Mount::NONE } else { file.mount() };
            let wanted = if writes { Use::Write } else { Use::Read };
            return sandboxed.judge_file(file.dentry(), mount, wanted);
        };
        Some(Denial::new(actor.domain, operation).file(file.dentry()).refuse())
    }
}

/// Judges the ioctls that change a file or a folder through a read-only descriptor, past every
/// other hook.
#[inline(always)]
pub fn control(file: File, command: u32) -> Option<i32> {
    // Without the size of its argument, which differs for a 32-bit call.
    let domain = match command & 0xc000_ffff {
        // A new generation would part a file from its seals and rules.
        0x4000_7602 | 0x4000_6604 => Actor::current()?.domain,
        // These make and remove subvolumes, under any name.
        0x4000_9401 | 0x4000_940e | 0x4000_940f | 0x4000_9417 | 0x4000_9418 | 0x4000_943f
            if file.filesystem() == BTRFS =>
        {
            Sandboxed::current()?.domain
        }
        _ => return None,
    };
    Some(
        Denial::new(domain, Operation::KernelFile)
            .file(file.dentry())
            .refuse(),
    )
}

/// A domain may write only its own processes' files. The ptrace check judges `mem`.
#[inline(always)]
fn write_proc(actor: Actor, file: File) -> Option<i32> {
    let task = file.inode().proc_task();
    let operation = match task {
        Task::NONE => Operation::KernelFile,
        _ if actor.encloses(task) || file.dentry().is_named(b"mem") => return None,
        _ => Operation::ProcWrite,
    };
    Some(
        Denial::new(actor.domain, operation)
            .on(task)
            .file(file.dentry())
            .refuse(),
    )
}

hook! {
    /// Judges descriptors that are open already. Every read and write on the host passes here,
    /// so the daemon attaches it only while a descriptor can have outlived its right.
    file_permission(context) {
        let file = File(pointer(context, 0));
        let (filesystem, writes) = (file.filesystem(), context.arg::<u32>(1) & MAY_WRITE != 0);
        if filesystem == PROC {
            return use_proc(file, writes);
        }
        if !(writes && is_read_only(filesystem)) {
            return None;
        }
        Some(Denial::new(Actor::current()?.domain, Operation::KernelFile).file(file.dentry()).refuse())
    }
}

#[inline(always)]
fn use_proc(file: File, writes: bool) -> Option<i32> {
    let needs = match (file.dentry().is_named(b"mem"), writes) {
        (true, true) => Rights::PATCH,
        (true, false) => Rights::READ,
        (false, true) => return write_proc(Actor::current()?, file),
        (false, false) if file.dentry().is_named(b"environ") => Rights::INSPECT,
        (false, false) => return None,
    };
    // The descriptor outlives the thread whose folder it came from, so ask the memory.
    let owner = file.memory_owner();
    // A tracer can poke in any case, and needs the descriptor to take its breakpoints out.
    if owner == Task::NONE || owner.is_traced_by(Task::current()) {
        return None;
    }
    let (actor, mut entry) = (Actor::current()?.hidden(), EntryKey::default());
    if actor.encloses(owner) || !writes && still_reaches(actor.domain, owner, needs) {
        return None;
    }
    let operation = match writes && entry_for_writing(actor.domain, owner, &mut entry) {
        false => Operation::UseMem,
        true if !ranges::is_limited(&entry) => return None,
        true => match ranges::judge_mem(&entry, owner) {
            Verdict::Allowed => return None,
            verdict => verdict.operation(),
        },
    };
    Some(
        Denial::new(actor.domain, operation)
            .on(owner)
            .file(file.dentry())
            .refuse(),
    )
}

hook! {
    /// Tells the ptrace check that comes next that it is for a link, which it cannot see itself.
    inode_follow_link(context) {
        let link = Dentry(pointer(context, 0));
        if link.filesystem() != PROC {
            return None;
        }
        let (actor, task) = (Actor::current()?, link.inode().proc_task());
        if task == Task::NONE || actor.encloses(task) || link.is_named(b"exe") {
            return None;
        }
        (!FOLLOWING.store(Task::current().0, 1)).then_some(NO_MEMORY)
    }
}

hook! {
    unix_stream_connect(context) {
        let actor = Actor::current()?;
        let socket = UnixSocket(pointer(context, 1)).file();
        is_sealed(actor.domain, socket, 0, seal::HIDDEN)
            .then(|| Denial::new(actor.domain, Operation::Connect).file(socket).refuse())
    }
}

hook!(inode_create(context) { change(pointer(context, 1), Change::Add) });
hook!(inode_mkdir(context) { change(pointer(context, 1), Change::Add) });
hook!(inode_mknod(context) { change(pointer(context, 1), Change::Add) });
hook!(inode_symlink(context) { change(pointer(context, 1), Change::Add) });
hook!(inode_unlink(context) { change(pointer(context, 1), Change::Remove) });
hook!(inode_rmdir(context) { change(pointer(context, 1), Change::Remove) });
hook!(inode_setxattr(context) { change(pointer(context, 1), Change::Attributes) });
hook!(inode_set_acl(context) { change(pointer(context, 1), Change::Attributes) });
hook!(inode_setattr_2(context) { change(pointer(context, 0), Change::of(pointer(context, 1))) });
hook!(inode_setattr_3(context) { change(pointer(context, 1), Change::of(pointer(context, 2))) });
hook! {
    inode_link(context) {
        change(pointer(context, 0), Change::Add).or_else(|| change(pointer(context, 2), Change::Add))
    }
}
hook! {
    inode_rename(context) {
        let (from, to) = (Dentry(pointer(context, 1)), Dentry(pointer(context, 3)));
        let refusal = change(from.0, Change::Remove).or_else(|| change(to.0, Change::Remove));
        // What a sandbox moves into a shared folder stays its own.
        if refusal.is_none() && to.is_in_sticky_folder() && Sandboxed::current().is_some() {
            note_new_file(to, from.inode());
        }
        refusal
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Change {
    /// A new name, or the file that is to have one more.
    Add,
    Remove,
    Attributes,
    /// Truncating through a descriptor, which a sandbox has judged when it was opened.
    Resize,
}

impl Change {
    #[inline(always)]
    fn of(attributes: Address) -> Self {
        const THROUGH_A_DESCRIPTOR: u32 = 1 << 13;
        match attributes.field::<u32>(Field::AttributesValid) & THROUGH_A_DESCRIPTOR {
            0 => Self::Attributes,
            _ => Self::Resize,
        }
    }
}

/// Judges a change to a name or to a file's attributes. These hooks are given no mount.
#[inline(always)]
fn change(file: Address, change: Change) -> Option<i32> {
    let (actor, file) = (Actor::current()?.hidden(), Dentry(file));
    let own = u32::from(change == Change::Remove) * seal::ANCHORED;
    let operation = if is_read_only(file.filesystem()) {
        Operation::KernelFile
    } else if is_sealed(actor.domain, file, own, seal::HIDDEN | seal::READ_ONLY) {
        Operation::GuardFile
    } else {
        let sandboxed = Sandboxed::of(actor)?;
        let wanted = match change {
            Change::Resize => return None,
            // An open that may create comes here before its look-up, and /proc makes no file.
            Change::Add if file.filesystem() == PROC => return None,
            // The right to write to /dev/null is none to change its mode.
            Change::Attributes if file.inode().mode() & KIND != CHARACTER => Use::Write,
            _ => Use::Name,
        };
        return sandboxed.judge_file(file, Mount::NONE, wanted);
    };
    Some(Denial::new(actor.domain, operation).file(file).refuse())
}
