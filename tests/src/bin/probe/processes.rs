//! Every way in which one process reaches another. The words are a PID and, for memory, an address.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;

use crate::sys::{call, call32};
use crate::{Outcome, address, done, errno};

const USR1: i64 = libc::SIGUSR1 as i64;
const ATTACH: i64 = libc::PTRACE_ATTACH as i64;
const SEIZE: i64 = libc::PTRACE_SEIZE as i64;

pub fn obey(verb: &str, words: &[&str], page: &[AtomicU64; 512]) -> Outcome {
    let number = |index: usize| {
        words
            .get(index)
            .and_then(|word| word.parse().ok())
            .unwrap_or(0)
    };
    let (pid, remote): (i64, i64) = (number(0), number(1));
    // What a write puts in place of the canary.
    page[8].store(7, Ordering::SeqCst);
    let scratch = address(&page[8]);
    let fill = |values: &[i64]| {
        for (slot, value) in page[16..].iter().zip(values) {
            slot.store(value.cast_unsigned(), Ordering::SeqCst);
        }
        address(&page[16])
    };
    let vectors = || (fill(&[scratch, 8, remote, 8]), address(&page[18]));
    let vectors32 = || {
        (
            fill(&[scratch | 8 << 32, remote | 8 << 32]),
            address(&page[17]),
        )
    };
    let copy = |(local, remote)| [pid, local, 1, remote, 1, 0];
    let mem = |write| {
        File::options()
            .read(true)
            .write(write)
            .open(format!("/proc/{pid}/mem"))
            .map_err(errno)
    };
    let by_pidfd = |then: &dyn Fn(i64) -> Result<i64, Errno>| {
        let pidfd = call(libc::SYS_pidfd_open, &[pid])?;
        let result = then(pidfd);
        call(libc::SYS_close, &[pidfd]).and(result)
    };
    match verb {
        "attach" => done(call(libc::SYS_ptrace, &[ATTACH, pid]).and_then(|_| detach(pid))),
        "attach32" => done(call32(26, &[ATTACH, pid]).and_then(|_| detach(pid))),
        "seize" => done(seize_and_stop(pid).and_then(|_| detach(pid))),
        "trace" => done(call(libc::SYS_ptrace, &[SEIZE, pid, 0, remote])),
        "traceme" => done(call(libc::SYS_ptrace, &[libc::PTRACE_TRACEME.into()])),
        "vm_read" => done(call(libc::SYS_process_vm_readv, &copy(vectors()))),
        "vm_write" => done(call(libc::SYS_process_vm_writev, &copy(vectors()))),
        "vm_read32" => done(call32(347, &copy(vectors32()))),
        "vm_write32" => done(call32(348, &copy(vectors32()))),
        "mem_read" => done(
            mem(false)?
                .read_exact_at(&mut [0; 8], remote.cast_unsigned())
                .map_err(errno),
        ),
        "mem_write" => done(
            mem(true)?
                .write_all_at(&[7; 8], remote.cast_unsigned())
                .map_err(errno),
        ),
        "stack_address" => stack_address(pid),
        "pidfd_open" => done(by_pidfd(&|_| Ok(0))),
        "getfd" => done(by_pidfd(&|pidfd| call(libc::SYS_pidfd_getfd, &[pidfd, 2]))),
        "madvise" => done(by_pidfd(&|pidfd| {
            call(
                libc::SYS_process_madvise,
                &[pidfd, fill(&[remote, 4096]), 1, libc::MADV_COLD.into()],
            )
        })),
        "setns" => done(by_pidfd(&|pidfd| {
            call(libc::SYS_setns, &[pidfd, libc::CLONE_NEWUTS.into()])
        })),
        "kcmp" => done(call(libc::SYS_kcmp, &[std::process::id().into(), pid, 1])),
        "robust_list" => done(call(
            libc::SYS_get_robust_list,
            &[pid, scratch, scratch + 8],
        )),
        "move_pages" => done(call(
            libc::SYS_move_pages,
            &[pid, 1, fill(&[remote]), 0, scratch],
        )),
        // A software clock, in user space only; the second word is the CPU.
        "perf" => done(call(
            libc::SYS_perf_event_open,
            &[
                fill(&[1 | 64 << 32, 0, 0, 0, 0, 0x60, 0, 0]),
                pid,
                remote,
                -1,
                0,
            ],
        )),
        "kill" => done(call(
            libc::SYS_kill,
            &[pid, if words.len() > 1 { remote } else { USR1 }],
        )),
        "kill32" => done(call32(37, &[pid, USR1])),
        "tgkill" => done(call(libc::SYS_tgkill, &[pid, pid, USR1])),
        "sigqueue" => done(call(
            libc::SYS_rt_sigqueueinfo,
            &[pid, USR1, fill(&[USR1, 0xffff_ffff, 0, 0, 0, 0, 0, 0])],
        )),
        "pidfd_signal" => done(by_pidfd(&|pidfd| {
            call(libc::SYS_pidfd_send_signal, &[pidfd, USR1])
        })),
        "sigio" => sigio(pid),
        "aim_stderr" => aim_signals(2, pid),
        "prlimit" => done(call(
            libc::SYS_prlimit64,
            &[pid, libc::RLIMIT_NOFILE.into(), fill(&[99, 99])],
        )),
        "nice" => done(call(libc::SYS_setpriority, &[0, pid, 19])),
        "affinity" => done(call(libc::SYS_sched_setaffinity, &[pid, 8, fill(&[1])])),
        "ioprio" => done(call(libc::SYS_ioprio_set, &[1, pid, 3 << 13])),
        _ => panic!("unknown verb {verb}"),
    }
}

fn seize_and_stop(pid: i64) -> Result<i64, Errno> {
    call(libc::SYS_ptrace, &[SEIZE, pid])?;
    call(libc::SYS_ptrace, &[libc::PTRACE_INTERRUPT.into(), pid])
}

fn detach(pid: i64) -> Result<i64, Errno> {
    call(libc::SYS_wait4, &[pid, 0, libc::__WALL.into()])?;
    call(libc::SYS_ptrace, &[libc::PTRACE_DETACH.into(), pid])
}

/// `EACCES` where /proc/PID/stat masks it.
fn stack_address(pid: i64) -> Outcome {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).map_err(errno)?;
    match stat
        .rsplit(") ")
        .next()
        .and_then(|fields| fields.split(' ').nth(25))
    {
        Some("0") => Err(Errno::EACCES),
        _ => Ok(String::new()),
    }
}

/// Has the kernel signal `pid` because a pipe became readable. No error tells of a refusal.
fn sigio(pid: i64) -> Outcome {
    let (reader, mut writer) = std::io::pipe().map_err(errno)?;
    aim_signals(reader.as_raw_fd(), pid)?;
    writer.write_all(b"x").map_err(errno)?;
    done(call(
        libc::SYS_fcntl,
        &[reader.as_raw_fd().into(), libc::F_SETFL.into(), 0],
    ))
}

fn aim_signals(descriptor: i32, pid: i64) -> Outcome {
    call(
        libc::SYS_fcntl,
        &[descriptor.into(), libc::F_SETOWN.into(), pid],
    )?;
    done(call(
        libc::SYS_fcntl,
        &[
            descriptor.into(),
            libc::F_SETFL.into(),
            libc::O_ASYNC.into(),
        ],
    ))
}
