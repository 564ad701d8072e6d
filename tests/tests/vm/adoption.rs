//! `guard adopt` on cgroups and units.

use guard_tests::confine::{Probe, user::UserLab};
use guard_tests::ui::Console;
use guard_tests::{operator, wait_for};

use crate::guest::{self, cgroup_with, daemon_logged, probe_in_unit};

#[test]
fn a_running_cgroup_is_confined_with_its_open_descriptors_until_released() {
    let (lab, mut victim) = (guest::lab(), Probe::unguarded());
    let (mut backend, sibling) = (Probe::unguarded(), Probe::unguarded());
    let cgroup = cgroup_with("adopted", &[&backend]);
    cgroup_with("adopted/deeper", &[&sibling]);
    assert_eq!(backend.aim("attach PID", &victim), "ok");
    assert_eq!(backend.aim("hold /proc/PID/mem rw", &victim), "ok");

    operator::output(&lab, &["adopt", "--cgroup", cgroup.to_str().unwrap()]);
    let before = victim.state();
    for line in ["attach PID", "held_write ADDRESS", "kill PID", "bpf"] {
        assert_eq!(backend.aim(line, &victim), "EPERM", "`{line}`");
    }
    assert_eq!(victim.state(), before);
    assert_eq!(backend.aim("attach PID", &sibling), "ok");
    daemon_logged("adopted", |record| {
        record["operation"] == "ptrace" && record["target"]["pid"] == victim.pid
    });
    assert!(
        operator::run(&lab, &["adopt", "--cgroup", "/adopted/deeper"])
            .stderr
            .contains("overlaps")
    );

    operator::output(&lab, &["release", "adopted"]);
    assert_eq!(backend.aim("held_write ADDRESS", &victim), "ok");
    daemon_logged("adopted", |record| record["action"] == "release");
}

#[test]
fn a_unit_is_confined_again_after_a_restart() {
    let (lab, victim, mut backend) = (guest::lab(), Probe::unguarded(), probe_in_unit("backend"));
    assert_eq!(backend.aim("attach PID", &victim), "ok");
    assert!(
        operator::output(&lab, &["adopt", "--unit", "backend"])
            .contains("first seconds after a restart")
    );
    assert_eq!(backend.aim("attach PID", &victim), "EPERM");

    backend.finish();
    let mut backend = probe_in_unit("backend");
    wait_for("the unit to be confined again", || {
        (backend.aim("attach PID", &victim) == "EPERM").then_some(())
    });
    daemon_logged("backend.service", |record| {
        record["text"]
            .as_str()
            .is_some_and(|text| text.contains("ran unconfined"))
    });
    operator::output(&lab, &["release", "backend.service"]);
}

#[test]
fn what_must_stay_free_cannot_be_adopted() {
    let lab = guest::lab();
    for (flag, what, cause) in [
        ("--cgroup", "/", "levels below"),
        ("--unit", "init.scope", "it is init"),
        ("--unit", "job.service", "part of the guard"),
        ("--unit", "absent", "not running"),
        ("--container", "absent", "no runtime knows"),
    ] {
        let ran = operator::run(&lab, &["adopt", flag, what]);
        assert!(
            ran.code == 1 && ran.stderr.contains(cause),
            "{what}: {ran:?}"
        );
    }
}

/// Only root's list has an adopted domain, and this user may not even ask the daemon.
#[test]
fn a_users_console_keeps_out_what_root_has_adopted() {
    let (lab, user) = (guest::lab(), UserLab::of(guest::ALICE));
    let mut console = Console::spawn(user.command(&user.guard).arg("ui"));
    let resident = Probe::unguarded();
    let cgroup = cgroup_with("visitor", &[&resident]);
    let mut present = || {
        let enter = format!("echo $$ >{}/cgroup.procs; exec \"$@\"", cgroup.display());
        let mut visitor = std::process::Command::new("sh");
        visitor.args(["-c", &enter, "sh", "setpriv", "--clear-groups"]);
        visitor.args(["reuid", "regid"].map(|id| format!("--{id}={}", guest::ALICE)));
        console.present_from(&mut visitor, false)
    };
    operator::output(&lab, &["adopt", "--cgroup", cgroup.to_str().unwrap()]);
    let refused = present();
    assert!(refused.contains("is inside a domain"), "{refused}");
    operator::output(&lab, &["release", "visitor"]);
    let control = present();
    assert!(control.contains("token"), "{control}");
}
