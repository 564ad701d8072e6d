//! The Debian package under real systemd.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use guard_tests::confine::{Probe, probe};
use guard_tests::operator;
use nix::sys::signal::Signal;

use crate::guest::{self, ALICE, PINS, as_user, daemon_pid, lab_of, shell};
use crate::restarts::attach_throughout;

#[test]
fn it_installs_guards_upgrades_with_no_unguarded_moment_and_leaves_nothing_pinned() {
    let (lab, package) = (lab_of(ALICE), std::env::var("GUARD_TEST_PACKAGE").unwrap());
    operator::output(&guest::lab(), &["release", "--all"]);
    guest::stop_daemon(Signal::SIGTERM);
    assert!(!Path::new(PINS).exists());

    // The host's own list of packages would take minutes to read over 9p.
    let dpkg = format!(
        "dpkg --admindir={} --force-depends --log=/dev/null",
        lab.path("dpkg").display()
    );
    shell(&format!(
        "mkdir -p {0}/info {0}/updates; touch {0}/status; {dpkg} --install {package} 2>&1",
        lab.path("dpkg").display()
    ));
    assert_eq!(
        shell("systemctl is-active guard; systemctl is-enabled guard"),
        "active\nenabled"
    );
    assert!(Path::new("/usr/share/bash-completion/completions/guard").exists());

    let launch = |gid: u32| {
        let mut guard = Command::new("/usr/bin/guard");
        guard
            .args(["exec", "--enforce", "ebpf", "--state-dir"])
            .arg(lab.state())
            .arg("--")
            .arg(probe());
        as_user(&mut guard, ALICE).gid(gid);
        guard
    };
    let refusal = launch(ALICE).output().unwrap();
    assert!(
        String::from_utf8_lossy(&refusal.stderr).contains("usermod -aG guard"),
        "{refusal:?}"
    );
    let group = shell("getent group guard | cut -d: -f3").parse().unwrap();
    let mut backend = Probe::start(&mut launch(group));
    let mut victim = Probe::start(as_user(&mut Command::new(probe()), ALICE).gid(group));
    let status = as_user(lab.guard().arg("status"), ALICE)
        .gid(group)
        .output()
        .unwrap();
    let member = format!("probe (PID {})", backend.pid);
    assert!(
        String::from_utf8_lossy(&status.stdout).contains(&member),
        "{status:?}"
    );

    // As an earlier release would have left it: the same maps, under another generation of programs.
    let generation = shell(&format!("ls -d {PINS}/links-*"));
    shell(&format!("mv {generation} {PINS}/links-earlier"));
    let (before, old_daemon) = (victim.state(), daemon_pid());
    let (tries, successes) = attach_throughout(&mut backend, &victim, &lab.path("stop"), || {
        shell(&format!("{dpkg} --install {package} 2>&1"));
    });
    assert!(tries > 20 && successes == 0);
    assert_eq!(victim.state(), before);
    assert_ne!(daemon_pid(), old_daemon);
    assert_eq!(shell(&format!("ls -d {PINS}/links-*")), generation);
    shell(&format!(
        "guard allow probe {0} --rights read; guard revoke probe {0}",
        victim.pid
    ));

    shell(&format!("{dpkg} --purge guard 2>&1; groupdel guard"));
    assert!(!Path::new(PINS).exists() && daemon_pid().is_none());
    guard_tests::wait_for("the programs to go", || {
        (backend.aim("attach PID", &victim) == "ok").then_some(())
    });
}
