//! How a domain starts and ends.

use std::process::Command;

use guard_tests::confine::{Probe, exec, is_alive, probe, signal};
use guard_tests::{Lab, binary, operator, wait_for};
use nix::sys::signal::Signal;

/// A grandchild in a session of its own, whose parent has gone, and which ignores SIGTERM.
const DETACH: &str = "sh setsid sh -c 'trap \"\" TERM; exec sleep 300' >/dev/null 2>&1 & echo $!";

#[test]
fn the_whole_domain_ends_however_its_guard_does() {
    for (tier, end) in [
        ("landlock", None),
        ("landlock", Some(Signal::SIGTERM)),
        ("landlock", Some(Signal::SIGKILL)),
        ("none", None),
    ] {
        let lab = Lab::default();
        let mut backend = Probe::confined(&lab, tier, &[]);
        let detached = backend.number(DETACH);
        assert!(is_alive(detached));
        match end {
            Some(with) => signal(backend.launcher(), with),
            None => assert!(backend.finish().success()),
        }
        backend.wait();
        if end == Some(Signal::SIGKILL) {
            wait_for("the keeper to end the domain", || {
                (!is_alive(detached)).then_some(())
            });
        }
        assert!(
            !is_alive(detached) && !is_alive(backend.pid),
            "{tier}, {end:?}"
        );
    }

    let mut control = Probe::unguarded();
    let detached = control.number(DETACH);
    control.finish();
    assert!(is_alive(detached));
    signal(detached, Signal::SIGKILL);
}

#[test]
fn the_commands_status_is_passed_on() {
    let lab = Lab::default();
    for (script, code) in [("exit 0", 0), ("exit 7", 7), ("kill -9 $$", 137)] {
        let status = exec(&lab, "landlock", &[])
            .args(["sh", "-c", script])
            .output()
            .unwrap()
            .status;
        assert_eq!(status.code(), Some(code));
    }
}

#[test]
fn a_backend_starts_with_no_descriptor_signal_mask_or_setting_of_the_guards() {
    let lab = Lab::default();
    let report = "ls /proc/$$/fd; grep SigBlk /proc/self/status; env | grep -c ^GUARD_; true";
    let mut shell = Command::new("sh");
    shell
        .args(["-c", "exec \"$@\" 7</dev/null", "-"])
        .arg(binary("guard-under-test"));
    shell
        .args(["exec", "--enforce", "landlock", "--", "sh", "-c", report])
        .env("GUARD_STATE_DIR", lab.state());
    let output = String::from_utf8(shell.output().unwrap().stdout).unwrap();
    assert_eq!(output, "0\n1\n2\nSigBlk:\t0000000000000000\n0\n");
}

#[test]
fn a_command_that_cannot_be_confined_gives_one_error_and_exit_2() {
    let lab = Lab::default();
    let docker = lab.path("docker");
    std::os::unix::fs::symlink("/usr/bin/touch", &docker).unwrap();
    for (arguments, cause) in [
        (&["--", "no-such-server"][..], "no such executable file"),
        (&["--", "./docker", "launched"], "would not be confined"),
        (
            &["--name", "a b", "--", "touch", "launched"],
            "cannot name a domain",
        ),
        (
            &["--state-dir", ".", "--", "touch", "launched"],
            "a folder of its own",
        ),
        (
            &["-c", "missing.json", "--", "touch", "launched"],
            "missing.json",
        ),
    ] {
        let ran = operator::run(&lab, &[&["exec"], arguments].concat());
        assert!(ran.code == 2 && ran.stderr.contains(cause), "{ran:?}");
        assert_eq!(ran.stderr.matches("guard: ").count(), 1, "{ran:?}");
        assert!(!lab.path("launched").exists());
    }
    let ran = operator::run(
        &lab,
        &["exec", "--enforce", "none", "--", "./docker", "launched"],
    );
    assert!(
        ran.stderr.contains("NOT confined") && lab.path("launched").exists(),
        "{ran:?}"
    );
}

#[test]
fn a_host_with_no_tier_launches_nothing() {
    let lab = Lab::default();
    let guard = binary("guard-under-test");
    let without_tiers = |arguments: &[&str]| {
        let mut command = Command::new(probe());
        command
            .arg("without_tiers")
            .arg(&guard)
            .args(arguments)
            .current_dir(lab.path("."));
        command
            .env("GUARD_STATE_DIR", lab.state())
            .output()
            .unwrap()
    };
    let refusal = without_tiers(&["exec", "--", "touch", "launched"]);
    let error = String::from_utf8_lossy(&refusal.stderr);
    assert!(
        refusal.status.code() == Some(2) && error.contains("no tier can confine"),
        "{error}"
    );
    assert!(
        error.contains("lsm=") && error.contains("--enforce none"),
        "{error}"
    );
    assert!(!lab.path("launched").exists());
    assert_eq!(without_tiers(&["doctor"]).status.code(), Some(1));
}
