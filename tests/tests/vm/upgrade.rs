//! This release beside the first: its daemon, its guards, its records and its pinned maps.

use std::path::Path;
use std::process::Command;

use guard_tests::confine::{Probe, probe};
use guard_tests::{Lab, operator, tool, wire};
use nix::sys::signal::Signal::SIGTERM;
use serde_json::json;

use crate::guest::{self, ALICE, Domain, PINS, as_user, cgroup_with, report, shell};
use crate::lapses::{SWEEPS, refuse_the_guards_return};
use crate::restarts::attach_throughout;
use crate::story::{attempt, session};

/// Alice's domain under the guard `released`.
fn released_domain(released: &Path, policy: &str) -> Domain {
    let lab = guest::lab_of(ALICE);
    let (name, mut exec) = (guest::name_of(&lab), Command::new(released));
    exec.current_dir(lab.path(""))
        .env("GUARD_STATE_DIR", lab.state());
    exec.args(["exec", "--enforce", "ebpf", "--name", &name, "-c"]);
    exec.arg(lab.write(
        "policy.yaml",
        format!("version: \"1\"\ndefault: deny\n{policy}\n"),
    ));
    let backend = Probe::start(as_user(exec.arg("--").arg(probe()), ALICE));
    Domain { backend, name, lab }
}

#[test]
fn the_released_daemon_is_replaced_with_no_unguarded_moment_and_either_guard_talks_to_either() {
    guest::release_all();
    guest::stop_daemon(SIGTERM);
    assert!(!Path::new(PINS).exists());
    let programs = Lab::default();
    let released = programs.path("guard");
    shell(&format!(
        "cp {} {}; chmod 755 {}",
        tool("released").join("guard").display(),
        released.display(),
        programs.path("").display()
    ));
    guest::daemon_as(&mut Command::new(&released));

    let [mut victim, by_policy, by_hand, patched] = [(); 4].map(|()| guest::probe_of(ALICE));
    let rule = format!("targets: [{{pid: {}, rights: [read]}}]", by_policy.pid);
    let mut old = released_domain(&released, &rule);
    old.allow(by_hand.pid, &["--rights", "read"]);
    assert_eq!(old.aim("hold /proc/PID/mem r", &by_hand), "ok");
    old.allow(patched.pid, &[]);
    let mut adopted = Probe::unguarded();
    let cgroup = cgroup_with("upgraded", &[&adopted]);
    shell(&format!(
        "{} adopt --cgroup {}",
        released.display(),
        cgroup.display()
    ));
    let lab = guest::lab();
    let mut new = session(&lab, "");
    let denied = json!({"shell": attempt("attach", &victim)});
    let mut is_told =
        || wire::text(&new.call("work", denied.clone())).contains("the kernel denied");
    assert!(is_told());
    // The released daemon knows no ranges, so it must not give the rest.
    let pid = victim.pid.to_string();
    let narrow = [
        "allow", &old.name, &pid, "--rights", "all", "--range", "0x10+1",
    ];
    assert_eq!(operator::run(&old.lab, &narrow).code, 1);

    let generations = || shell(&format!("ls -d {PINS}/links-*"));
    let (before, generation, targets) = (
        victim.state(),
        generations(),
        report(&old.name).unwrap()["targets"].clone(),
    );
    let (mut tries, mut successes) = (0, 0);
    let stop = lab.path("stop");
    let upgrade = || {
        (tries, successes) = attach_throughout(&mut adopted, &victim, &stop, || {
            guest::stop_daemon(SIGTERM);
            guest::daemon();
        });
    };
    refuse_the_guards_return(&mut old, upgrade, |_| std::thread::sleep(SWEEPS));
    operator::logged(&lab, "notice", |notice| {
        notice["text"] == "the daemon is back"
    });
    assert!(tries > 20 && successes == 0);
    assert_eq!(victim.state(), before);
    assert!(generations() != generation && generations().lines().count() == 1);
    assert_eq!(report(&old.name).unwrap()["targets"], targets);
    assert_eq!(old.aim("vm_read PID ADDRESS", &by_policy), "ok");
    assert!(is_told());

    // The released guard cannot log a patch, so the daemon does.
    assert_eq!(old.aim("vm_write PID ADDRESS", &patched), "ok");
    guest::daemon_logged(&old.name, |record| {
        record["event"] == "patch" && record["target"]["pid"] == patched.pid
    });

    assert_eq!(old.aim("held_read ADDRESS", &by_hand), "ok");
    shell(&format!(
        "{} revoke {} {}",
        released.display(),
        old.name,
        by_hand.pid
    ));
    assert_eq!(old.aim("held_read ADDRESS", &by_hand), "EPERM");
    assert_eq!(
        released_domain(&released, "").aim("attach PID", &victim),
        "EPERM"
    );
    shell(&format!("{} release upgraded", released.display()));
    assert_eq!(adopted.aim("attach PID", &victim), "ok");
}
