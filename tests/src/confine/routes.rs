//! The coverage table: each route from one process to another, and what each tier makes of it.

use super::Probe;

/// Whether the Landlock tier closes a route.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Landlock {
    Closed,
    /// From Linux 6.12.
    Signal,
    /// Closed, but only root's control can show that the route exists.
    RootOnly,
    Open,
}

pub struct Route {
    /// For [`Probe::aim`].
    pub line: &'static str,
    /// What a confined probe answers on the eBPF tier.
    pub answer: &'static str,
    /// The operation that the log then names; empty for a silent denial.
    pub logged: &'static str,
    pub landlock: Landlock,
}

const fn route(
    line: &'static str,
    answer: &'static str,
    logged: &'static str,
    landlock: Landlock,
) -> Route {
    Route {
        line,
        answer,
        logged,
        landlock,
    }
}

use Landlock::{Closed, Open, RootOnly, Signal};

#[rustfmt::skip]
pub const ROUTES: &[Route] = &[
    route("attach PID",                     "EPERM",  "ptrace",            Closed),
    route("seize PID",                      "EPERM",  "ptrace",            Closed),
    route("attach32 PID",                   "EPERM",  "ptrace",            Closed),
    route("vm_read PID ADDRESS",            "EPERM",  "process_vm_readv",  Closed),
    route("vm_write PID ADDRESS",           "EPERM",  "process_vm_writev", Closed),
    route("vm_read32 PID ADDRESS",          "EPERM",  "process_vm_readv",  Closed),
    route("vm_write32 PID ADDRESS",         "EPERM",  "process_vm_writev", Closed),
    route("getfd PID",                      "EPERM",  "pidfd_getfd",       Closed),
    route("mem_read PID ADDRESS",           "EACCES", "proc_mem_open",     Closed),
    route("mem_write PID ADDRESS",          "EACCES", "proc_mem_open",     Closed),
    route("open /proc/PID/task/PID/mem",    "EACCES", "proc_mem_open",     Closed),
    route("read /proc/PID/stack",           "EACCES", "capability",        RootOnly),
    route("read /proc/PID/syscall",         "EPERM",  "proc_inspect",      Closed),
    route("read /proc/PID/personality",     "EPERM",  "proc_inspect",      Closed),
    route("read /proc/PID/environ",         "EACCES", "proc_inspect",      Closed),
    route("read /proc/PID/auxv",            "EACCES", "proc_inspect",      Closed),
    route("read /proc/PID/maps",            "EACCES", "proc_inspect",      Closed),
    route("read /proc/PID/pagemap",         "EACCES", "proc_inspect",      Closed),
    route("madvise PID ADDRESS",            "EACCES", "process_access",    RootOnly),
    route("readlink /proc/PID/exe",         "EACCES", "proc_inspect",      Closed),
    route("open /proc/PID/cwd",             "EACCES", "proc_link",         Closed),
    route("open /proc/PID/root",            "EACCES", "proc_link",         Closed),
    route("open_path /proc/PID/fd/0",       "EACCES", "proc_link",         Closed),
    route("open /proc/PID/ns/mnt",          "EACCES", "proc_link",         Closed),
    route("stack_address PID",              "EACCES", "",                  Closed),
    route("kcmp PID",                       "EPERM",  "process_access",    RootOnly),
    route("robust_list PID",                "EPERM",  "process_access",    Closed),
    route("move_pages PID ADDRESS",         "EPERM",  "process_access",    RootOnly),
    route("setns PID",                      "EPERM",  "process_access",    RootOnly),
    route("perf PID -1",                    "EACCES", "perf_event_open",   RootOnly),
    route("kill PID",                       "EPERM",  "signal",            Signal),
    route("kill32 PID",                     "EPERM",  "signal",            Signal),
    route("tgkill PID",                     "EPERM",  "signal",            Signal),
    route("sigqueue PID",                   "EPERM",  "signal",            Signal),
    route("pidfd_signal PID",               "EPERM",  "signal",            Signal),
    route("sigio PID",                      "ok",     "sigio",             Signal),
    route("prlimit PID",                    "EPERM",  "prlimit",           Open),
    route("nice PID",                       "EPERM",  "scheduling",        Open),
    route("affinity PID",                   "EPERM",  "scheduling",        Open),
    route("ioprio PID",                     "EPERM",  "scheduling",        Open),
    route("write /proc/PID/oom_score_adj 900", "EPERM", "proc_write",      Open),
    route("write /proc/PID/clear_refs 1",   "EPERM",  "proc_write",        Open),
];

/// The routes that the docs list as limits of every tier.
pub const OPEN_ROUTES: [&str; 3] = [
    "pidfd_open PID",
    "read /proc/PID/cmdline",
    "read /proc/PID/status",
];

impl Route {
    /// Sees the route work for `control`, then gives what `confined` answers. Its victim stays as it was.
    pub fn try_both(&self, control: &mut Probe, confined: &mut Probe, mut victim: Probe) -> String {
        let line = self.line;
        let before = victim.state();
        let answer = confined.aim(line, &victim);
        assert_eq!(
            victim.state(),
            before,
            "`{line}` changed its victim, and gave {answer}"
        );
        assert_eq!(control.aim(line, &victim), "ok", "the control of `{line}`");
        if line.contains("write PID") || line.contains("write32") || self.landlock == Signal {
            assert_ne!(
                victim.state(),
                before,
                "the control of `{line}` changed nothing"
            );
        }
        answer
    }
}

/// Checks every route that the Landlock tier claims to close. `notice` is what it says it leaves open.
pub fn check_landlock(
    control: &mut Probe,
    confined: &mut Probe,
    notice: &str,
    as_root: bool,
    new_victim: impl Fn() -> Probe,
) {
    for route in ROUTES {
        let is_claimed = match route.landlock {
            Closed => true,
            RootOnly => as_root,
            Signal => !notice.contains("signals"),
            Open => false,
        };
        if is_claimed {
            let answer = route.try_both(control, confined, new_victim());
            assert!(
                ["EPERM", "EACCES", route.answer].contains(&&*answer),
                "`{}` gave {answer}",
                route.line
            );
        }
    }
}
