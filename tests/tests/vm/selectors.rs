//! The policy's `targets`.

use std::process::Command;

use guard_tests::confine::{Probe, exec};
use guard_tests::wait_for;

use crate::guest::{self, ALICE, BOB, Domain, as_user, cgroup_with, probe_copy, probe_in_unit};

const READ: &str = "vm_read PID ADDRESS";

#[test]
fn by_pid() {
    let (target, other) = (Probe::unguarded(), Probe::unguarded());
    let mut domain = Domain::with_policy(&format!(
        "targets: [{{pid: {}, rights: [read]}}]",
        target.pid
    ));
    assert_eq!(domain.aim(READ, &target), "ok");
    assert_eq!(domain.aim("attach PID", &target), "EPERM");
    assert_eq!(domain.aim(READ, &other), "EPERM");
}

#[test]
fn by_cgroup_with_what_lies_beneath_it_but_no_setuid_program() {
    let (mut target, deeper, other) = (
        guest::probe_of(ALICE),
        Probe::unguarded(),
        Probe::unguarded(),
    );
    cgroup_with("chosen", &[&target]);
    cgroup_with("chosen/deeper", &[&deeper]);
    let mut domain = Domain::with_policy("targets: [{cgroup: /chosen, rights: [read]}]");
    assert_eq!(
        [&target, &deeper, &other].map(|process| domain.aim(READ, process)),
        ["ok", "ok", "EPERM"]
    );
    target.become_another(&format!(
        "exec {}",
        probe_copy(&domain.lab, "setuid", 0o4755).display()
    ));
    assert_eq!(domain.aim(READ, &target), "EPERM");
}

#[test]
fn by_unit_also_after_its_restart() {
    let mut domain = Domain::with_policy("targets: [{unit: chosen.service}]");
    let other = probe_in_unit("unchosen");
    for _ in 0..2 {
        let mut target = probe_in_unit("chosen");
        wait_for("the unit to become a target", || {
            (domain.aim(READ, &target) == "ok").then_some(())
        });
        assert_eq!(domain.aim(READ, &other), "EPERM");
        target.finish();
    }
}

#[test]
fn by_executable_only_together_with_its_user() {
    let programs = guest::lab();
    let program = probe_copy(&programs, "server", 0o755);
    let run_by = |uid| Probe::start(as_user(&mut Command::new(&program), uid));
    let rule = format!("executable: {}, user: \"{ALICE}\"", program.display());
    let mut plain = Domain::with_policy(&format!("targets: [{{{rule}}}]"));
    let mut with_children = Domain::with_policy(&format!("targets: [{{{rule}, children: true}}]"));

    let (mut target, other_user, other_program) =
        (run_by(ALICE), run_by(BOB), guest::probe_of(ALICE));
    assert_eq!(
        [&target, &other_user, &other_program].map(|process| plain.aim(READ, process)),
        ["ok", "EPERM", "EPERM"]
    );

    let child = target.get("sh sleep 60 >/dev/null & echo $!");
    let look = format!("read /proc/{child}/maps");
    assert_eq!(with_children.backend.ask(&look), "ok");
    assert_eq!(plain.backend.ask(&look), "EACCES");
}

#[test]
fn a_target_that_cannot_be_honoured_launches_nothing() {
    let lab = guest::lab();
    for (target, cause) in [
        ("pid: 2", "kernel thread"),
        ("executable: /no/such, user: root", "/no/such"),
        ("cgroup: /", "levels below"),
    ] {
        lab.write(
            "policy.yaml",
            format!("version: \"1\"\ndefault: deny\ntargets: [{{{target}}}]\n"),
        );
        let output = exec(&lab, "auto", &["-c", "policy.yaml"])
            .args(["touch", "launched"])
            .output()
            .unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && error.contains(cause),
            "{target}: {error}"
        );
        assert!(!lab.path("launched").exists());
    }
}
