//! The whole test run: on the host, then in the guests.

use anyhow::{Context, Result, ensure};

use crate::guest_build::GuestBuild;
use crate::shell::{Run, cargo, is_root, workspace};
use crate::vm::{self, quoted};
use crate::{apt, kernels, tools};

/// Debian's own container runtime, unpacked only: the host may have another installed.
const DOCKER: [&str; 4] = ["docker.io", "containerd", "runc", "tini"];

/// Podman, with the libraries and the setuid programs that its rootless mode needs.
#[rustfmt::skip]
const PODMAN: [&str; 11] = [
    "podman", "conmon", "crun", "uidmap", "catatonit", "golang-github-containers-common",
    "libassuan0", "libdevmapper1.02.1", "libgpgme11", "libsubid4", "libyajl2",
];

/// Slow tests of what lies above the hooks. In the whole run, each has one home.
const ON_ONE_KERNEL: &[(&str, &str)] = &[
    ("upgrade::", "6.12"),
    ("lapses::", "6.1"),
    ("adoption::a_users_console", "newest"),
    ("idle::", "newest"),
    ("restarts::a_domain_holds", "newest"),
    ("debugging::unchanged::", "6.12"),
    ("self_protection::account::", "newest"),
    ("self_protection::replaced::", "6.1"),
    ("containers::docker", "6.1"),
    ("containers::podman", "newest"),
    ("preemption::", "6.1"),
    ("package::", "6.12"),
    ("story::", "newest"),
    ("landlock_sandbox::without_user", "6.12"),
    ("landlock_sandbox::the_guards_files", "newest"),
    ("web_console::", "6.12"),
    ("ebpf_sandbox::a_sandbox_outlasts", "6.12"),
    ("ebpf_sandbox::an_adopted", "6.1"),
    ("ebpf_sandbox::honest_work", "newest"),
    ("ebpf_sandbox::slow_honest", "newest"),
    ("ebpf_sandbox::limits_take", "6.1"),
    ("ebpf_sandbox::on_btrfs", "6.1"),
    ("ebpf_sandbox::only_its_guard", "newest"),
    ("ebpf_sandbox::probing", "6.1"),
    ("ebpf_sandbox::the_operator", "6.12"),
    ("limits::", "6.12"),
    ("names::", "newest"),
    ("sandbox_reports::", "6.1"),
    ("kernel::", "newest"),
    ("patches::what_lldb", "6.1"),
    ("patches::a_thousand", "newest"),
    ("patches::a_tracer", "6.1"),
    ("patches::writes_that_find", "6.12"),
    ("ranges::a_thread", "6.1"),
    ("ranges::a_debuggers", "newest"),
    ("ranges::a_write_that_the_journal", "6.1"),
];

/// All that the guest with ASLR runs. No other can.
const NEED_ASLR: &str = "debugging::aslr::";

/// These take minutes on each kernel under emulation, so the whole run leaves them out.
const ONLY_BY_NAME: [&str; 2] = ["scale::", "containers::twenty"];

/// Each test's time is printed, to show what makes a run long. libtest counts that as unstable.
const TIMED: &str = "--test-threads=1 -Zunstable-options --report-time";

pub fn everything() -> Result<()> {
    tools::conda_client()?;
    ensure!(
        is_root()?,
        "these tests switch between users and make namespaces, so they need root. Plain `cargo \
         test` does not. Run this:\n  sudo -E env \"PATH=$PATH\" cargo xtask test"
    );
    let tools = tools::install(&[])?;
    crate::gdb_suite::fetch()?;
    let mut host = cargo();
    host.args(["test", "--locked", "--no-fail-fast", "--features", "tools"]);
    host.env("GUARD_TEST_TOOLS", tools).run()?;
    crate::demo::with_binary("guard-under-test")?;
    in_every_guest()
}

pub fn in_every_guest() -> Result<()> {
    let kernels = [kernels::names(), vec![kernels::WITH_ASLR.into()]].concat();
    // What both need is made first, so that they do not make it at once.
    GuestBuild::new()?;
    (kernels.iter()).try_for_each(|kernel| kernels::Kernel::fetch(kernel).map(drop))?;
    std::thread::scope(|scope| {
        let ubuntu = scope.spawn(crate::ubuntu::run);
        let others = in_guests(&kernels, &[]);
        others.and(ubuntu.join().ok().context("a guest's thread panicked")?)
    })
}

/// Runs the tests that need a kernel of their own; only those that match `filters`, if any are given.
pub fn in_guests(kernels: &[String], filters: &[String]) -> Result<()> {
    crate::gdb_suite::fetch()?;
    let build = GuestBuild::new()?;
    let package = crate::dist::package(&build.guard()?, &workspace().join("target/vm/package"))?;
    let filters: Vec<_> = filters.iter().map(quoted).collect();
    let filters = filters.join(" ");
    let preamble = format!(
        "{}export GUARD_TEST_DOCKER={} GUARD_TEST_PODMAN={} GUARD_TEST_PACKAGE={}\n",
        build.preamble(&["vm", "operator"])?,
        quoted(apt::unpacked("docker", "bookworm", &DOCKER)?),
        quoted(apt::unpacked("podman", "bookworm", &PODMAN)?),
        quoted(package),
    );
    let script = |kernel: &str, skips: &str| {
        let (skips, filters) = match kernel == kernels::WITH_ASLR {
            true if filters.is_empty() => (String::new(), NEED_ASLR),
            true => (String::new(), &*filters),
            false => (format!("{skips} --skip {NEED_ASLR}"), &*filters),
        };
        format!(
            "{preamble}{{ bin/deps/vm --list {filters}; bin/deps/operator --list --ignored {filters}; }} \
                 | grep ': test$' >/dev/null || {{ echo 'no test has such a name'; exit 1; }}\n\
             export RUSTC_BOOTSTRAP=1\n\
             bin/deps/vm {TIMED} {skips} {filters} || failed=1\n\
             bin/deps/operator {TIMED} --ignored {skips} {filters}\n\
             test -z \"$failed\"\n"
        )
    };
    if let [kernel] = kernels {
        return vm::run(kernel, &script(kernel, ""), &mut std::io::stdout());
    }
    for kernel in kernels {
        kernels::Kernel::fetch(kernel)?;
    }
    let verdicts: Vec<_> = std::thread::scope(|scope| {
        let run = |kernel: &str| {
            let elsewhere = ON_ONE_KERNEL.iter().filter(|(_, home)| *home != kernel);
            let skipped = elsewhere.map(|(tests, _)| *tests).chain(ONLY_BY_NAME);
            let skipped = skipped.filter(|_| filters.is_empty());
            let skips: Vec<_> = skipped.map(|tests| format!("--skip {tests}")).collect();
            let mut output = Vec::new();
            let verdict = vm::run(kernel, &script(kernel, &skips.join(" ")), &mut output);
            println!("== kernel {kernel}\n{}", String::from_utf8_lossy(&output));
            verdict
        };
        let guests: Vec<_> = kernels
            .iter()
            .map(|kernel| scope.spawn(move || run(kernel)))
            .collect();
        guests.into_iter().map(|guest| guest.join()).collect()
    });
    verdicts
        .into_iter()
        .try_for_each(|verdict| verdict.ok().context("a guest's thread panicked")?)
}
