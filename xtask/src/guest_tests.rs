//! Which tests run in which guest, and how many guests run at once.

use std::io::Write;
use std::sync::Mutex;

use anyhow::{Context, Result};

use crate::guest_build::GuestBuild;
use crate::kernels::{self, Kernel, WITH_ASLR};
use crate::shell::workspace;
use crate::vm::{self, quoted};
use crate::{apt, ubuntu};

/// Debian's own container runtime, unpacked only: the host may have another installed.
const DOCKER: [&str; 4] = ["docker.io", "containerd", "runc", "tini"];

/// Podman, with the libraries and the setuid programs that its rootless mode needs.
#[rustfmt::skip]
const PODMAN: [&str; 11] = [
    "podman", "conmon", "crun", "uidmap", "catatonit", "golang-github-containers-common",
    "libassuan0", "libdevmapper1.02.1", "libgpgme11", "libsubid4", "libyajl2",
];

/// Slow tests, each with the one kernel on which the whole run has it. That is 6.1 for those that
/// load the programs anew, since its verifier is several times as quick.
const ON_ONE_KERNEL: &[(&str, &str)] = &[
    ("adoption::a_unit_is", "newest"),
    ("adoption::a_users_console", "newest"),
    ("adoption::what_must_stay", "6.12"),
    ("attach_cap::its_window", "newest"),
    ("attach_cap::the_default", "6.12"),
    ("containers::docker", "6.1"),
    ("containers::podman", "newest"),
    ("debugging::revoking", "newest"),
    ("debugging::unchanged::", "6.12"),
    ("ebpf_sandbox::a_sandbox_outlasts", "6.12"),
    ("ebpf_sandbox::an_adopted", "6.1"),
    ("ebpf_sandbox::honest_work", "newest"),
    ("ebpf_sandbox::limits_take", "6.12"),
    ("ebpf_sandbox::on_btrfs", "6.12"),
    ("ebpf_sandbox::only_its_guard", "newest"),
    ("ebpf_sandbox::probing", "6.12"),
    ("ebpf_sandbox::slow_honest", "newest"),
    ("ebpf_sandbox::the_operator", "6.12"),
    ("grants::", "newest"),
    ("idle::", "newest"),
    ("kernel::", "newest"),
    ("landlock::a_replaced", "6.12"),
    ("landlock_sandbox::the_guards_files", "newest"),
    ("landlock_sandbox::without_user", "6.12"),
    ("lapses::", "6.1"),
    ("limits::", "6.12"),
    ("log_loss::", "6.12"),
    ("names::", "newest"),
    ("ownership::", "newest"),
    ("package::", "6.1"),
    ("patches::a_thousand", "newest"),
    ("patches::a_tracer", "6.12"),
    ("patches::what_lldb", "6.12"),
    ("patches::writes_that_find", "6.12"),
    ("preemption::", "6.1"),
    ("ranges::a_debuggers", "newest"),
    ("ranges::a_thread", "newest"),
    ("ranges::a_write_that_the_journal", "6.1"),
    ("restarts::a_domain_holds", "6.1"),
    ("restarts::state_of", "newest"),
    ("restarts::twenty_kills", "6.12"),
    ("revocation::expiry_ends", "6.12"),
    ("revocation::the_log_says", "newest"),
    ("sandbox_reports::", "6.12"),
    ("selectors::a_target_that", "6.12"),
    ("selectors::by_unit", "newest"),
    ("self_protection::account::", "6.1"),
    ("self_protection::replaced::", "6.12"),
    ("stopped::", "6.12"),
    ("story::", "newest"),
    ("upgrade::", "6.1"),
    ("users::a_user_manages", "newest"),
    ("web_console::", "6.12"),
];

/// All that the guest with ASLR runs. No other can.
const NEED_ASLR: &str = "debugging::aslr::";

/// These take minutes under emulation, so the whole run leaves them out.
const ONLY_BY_NAME: [&str; 3] = ["scale::", "containers::twenty", "debugging::aslr::gdbs_own"];

/// Each test's time is printed, to show what makes a run long. libtest counts that as unstable.
const TIMED: &str = "--test-threads=1 -Zunstable-options --report-time";

pub fn in_every_guest() -> Result<()> {
    // The short ones come last, and so use the cores that the long ones leave idle.
    let short = [ubuntu::NAME, WITH_ASLR].map(String::from);
    in_guests(&[kernels::names(), short.into()].concat(), &[])
}

/// Runs the tests that need a kernel of their own; only those that match `filters`, if any are given.
pub fn in_guests(guests: &[String], filters: &[String]) -> Result<()> {
    let suite = Suite::build(filters)?;
    if let [guest] = guests {
        return suite.run(guest, &[], &mut std::io::stdout());
    }
    // Fetched first, so that no two guests fetch the same one at once.
    for kernel in kernels::names() {
        Kernel::fetch(&kernel)?;
    }
    side_by_side(guests, |guest| {
        let elsewhere = ON_ONE_KERNEL.iter().filter(|(_, home)| *home != guest);
        let skipped = elsewhere.map(|(tests, _)| *tests).chain(ONLY_BY_NAME);
        let skipped: Vec<_> = skipped.filter(|_| filters.is_empty()).collect();
        let mut output = Vec::new();
        let verdict = suite.run(guest, &skipped, &mut output);
        println!("== guest {guest}\n{}", String::from_utf8_lossy(&output));
        verdict
    })
}

/// Runs every guest, in order, even after one has failed.
///
/// A guest waits for about a third of its time, so three keep two cores busy. More would only slow
/// one another, since a guest's clocks and polling go by real time.
fn side_by_side(guests: &[String], run: impl Fn(&str) -> Result<()> + Sync) -> Result<()> {
    let at_once = std::thread::available_parallelism()?.get() * 3 / 2;
    let waiting = Mutex::new(guests.iter());
    let work = || {
        let turns = std::iter::from_fn(|| waiting.lock().ok()?.next());
        turns.map(|guest| run(guest)).fold(Ok(()), Result::and)
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..at_once).map(|_| scope.spawn(work)).collect();
        let mut verdicts = threads.into_iter().map(|thread| thread.join());
        verdicts.try_for_each(|verdict| verdict.ok().context("a guest's thread panicked")?)
    })
}

/// The tests, built for a guest.
struct Suite {
    build: GuestBuild,
    /// Shell lines that set a guest up for them.
    preamble: String,
    /// As words of a shell line.
    filters: String,
}

impl Suite {
    fn build(filters: &[String]) -> Result<Self> {
        crate::gdb_suite::fetch()?;
        let build = GuestBuild::new()?;
        let package =
            crate::dist::package(&build.guard()?, &workspace().join("target/vm/package"))?;
        let preamble = format!(
            "{}export GUARD_TEST_DOCKER={} GUARD_TEST_PODMAN={} GUARD_TEST_PACKAGE={}\n",
            build.preamble(&["vm", "operator"])?,
            quoted(apt::unpacked("docker", "bookworm", &DOCKER)?),
            quoted(apt::unpacked("podman", "bookworm", &PODMAN)?),
            quoted(package),
        );
        let filters = filters.iter().map(quoted).collect::<Vec<_>>().join(" ");
        Ok(Self {
            build,
            preamble,
            filters,
        })
    }

    fn run(&self, guest: &str, skipped: &[&str], output: &mut dyn Write) -> Result<()> {
        if guest == ubuntu::NAME {
            return ubuntu::run(&self.build, output);
        }
        let (preamble, has_aslr) = (&self.preamble, guest == WITH_ASLR);
        let filters = match has_aslr && self.filters.is_empty() {
            true => NEED_ASLR,
            false => &self.filters,
        };
        let skipped = skipped.iter().chain((!has_aslr).then_some(&NEED_ASLR));
        let skips: String = skipped.flat_map(|tests| [" --skip ", tests]).collect();
        let script = format!(
            "{preamble}{{ bin/deps/vm --list {filters}; bin/deps/operator --list --ignored {filters}; }} \
                 | grep ': test$' >/dev/null || {{ echo 'no test has such a name'; exit 1; }}\n\
             export RUSTC_BOOTSTRAP=1\n\
             bin/deps/vm {TIMED} {skips} {filters} || failed=1\n\
             bin/deps/operator {TIMED} --ignored {skips} {filters}\n\
             test -z \"$failed\"\n"
        );
        vm::run(guest, &script, output)
    }
}
