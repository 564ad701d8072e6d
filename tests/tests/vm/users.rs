//! The daemon's users, and its socket.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Output;

use guard_tests::Lab;
use guard_tests::confine::{Probe, exec, status_of};
use serde_json::json;

use crate::guest::{
    self, ALICE, BOB, Domain, SOCKET, as_user, ask_daemon, cgroup_with, lab_of, probe_of,
};

fn run_as(uid: u32, lab: &Lab, arguments: &[&str]) -> (Option<i32>, String) {
    let Output {
        status,
        stdout,
        stderr,
    } = as_user(lab.guard().args(arguments), uid).output().unwrap();
    (
        status.code(),
        String::from_utf8([stdout, stderr].concat()).unwrap(),
    )
}

#[test]
fn a_user_without_root_gets_the_ebpf_tier_and_targets_of_their_own() {
    let (mut domain, own) = (Domain::of_user(ALICE), probe_of(ALICE));
    assert_eq!(probe_of(ALICE).aim("attach PID", &own), "ok");
    assert_eq!(domain.aim("attach PID", &own), "EPERM");
    domain.denial("ptrace", own.pid);

    let allow = |pid: u32| {
        run_as(
            ALICE,
            &domain.lab,
            &["allow", &domain.name, &pid.to_string()],
        )
    };
    for foreign in [probe_of(BOB), Probe::unguarded()] {
        let (code, text) = allow(foreign.pid);
        assert!(
            code == Some(1) && text.contains("could not trace"),
            "{text}"
        );
    }
    assert_eq!(allow(own.pid).0, Some(0));
    assert_eq!(domain.aim("attach PID", &own), "ok");
}

#[test]
fn a_user_manages_only_their_own_domains() {
    let (mut domain, bobs_lab, bobs) = (Domain::of_user(ALICE), lab_of(BOB), probe_of(BOB));
    let (pid, long_name) = (bobs.pid.to_string(), format!("{ALICE}/{}", domain.name));
    for arguments in [
        &["allow", &domain.name, &pid][..],
        &["revoke", &domain.name, &pid],
        &["release", &domain.name],
        &["release", &long_name],
    ] {
        let (code, text) = run_as(BOB, &bobs_lab, arguments);
        assert!(
            code == Some(1) && text.contains("you have no domain"),
            "{arguments:?}: {text}"
        );
    }
    assert!(
        run_as(BOB, &bobs_lab, &["release", "--all"])
            .1
            .contains("no domain")
    );
    assert!(!run_as(BOB, &bobs_lab, &["status"]).1.contains(&domain.name));
    let roots = Probe::unguarded();
    let cgroup = cgroup_with("roots", &[&roots]);
    assert!(
        run_as(
            BOB,
            &bobs_lab,
            &["adopt", "--cgroup", cgroup.to_str().unwrap()]
        )
        .1
        .contains("only root")
    );

    let victim = probe_of(ALICE);
    assert_eq!(domain.aim("attach PID", &victim), "EPERM");
    assert_eq!(
        run_as(ALICE, &domain.lab, &["release", &domain.name]).0,
        Some(0)
    );
    assert_eq!(domain.aim("attach PID", &victim), "ok");
}

#[test]
fn a_users_policy_cannot_select_what_is_not_theirs() {
    let (lab, roots) = (lab_of(ALICE), Probe::unguarded());
    cgroup_with("roots", &[&roots]);
    for target in [
        format!("pid: {}", roots.pid),
        "cgroup: /roots".into(),
        "executable: /bin/sh, user: root".into(),
    ] {
        lab.write(
            "policy.yaml",
            format!("version: \"1\"\ndefault: deny\ntargets: [{{{target}}}]\n"),
        );
        let output = as_user(
            exec(&lab, "ebpf", &["-c", "policy.yaml"]).arg("true"),
            ALICE,
        )
        .output()
        .unwrap();
        assert!(
            String::from_utf8_lossy(&output.stderr).contains("could not trace"),
            "{target}: {output:?}"
        );
    }
}

#[test]
fn bad_requests_are_refused_and_the_daemon_lives_on() {
    guest::daemon();
    let stream = UnixStream::connect(SOCKET).unwrap();
    for (request, cause) in [
        (json!("nonsense"), "invalid type"),
        (
            json!({"version": 2, "request": "list"}),
            "protocol version 1",
        ),
        (
            json!({"version": 1, "request": "reboot"}),
            "unknown variant",
        ),
        (
            json!({"version": 1, "request": "create", "name": "../x"}),
            "cannot name a domain",
        ),
        (
            json!({"version": 1, "request": "on", "domain": 7, "action": {"do": "join"}}),
            "has ended",
        ),
    ] {
        let answer = ask_daemon(&stream, &request);
        assert!(
            answer["refusal"].as_str().unwrap().contains(cause),
            "{answer}"
        );
    }
    let mut flood = UnixStream::connect(SOCKET).unwrap();
    flood.write_all(&vec![b' '; 1 << 20]).unwrap();
    let mut refusal = String::new();
    flood.read_to_string(&mut refusal).unwrap();
    assert!(refusal.contains("at most 1048576 bytes"), "{refusal}");
    assert!(ask_daemon(&stream, &json!({"version": 1, "request": "list"}))["answer"].is_array());
}

#[test]
fn a_users_domain_never_holds_a_setuid_program() {
    let (mut domain, mut target) = (Domain::of_user(ALICE), probe_of(ALICE));
    let setuid = format!(
        "exec {}",
        guest::probe_copy(&domain.lab, "setuid", 0o4755).display()
    );
    let is_root = |process: &Probe| status_of(process.pid, "Uid").unwrap().ends_with("\t0");
    domain.backend.become_another(&setuid);
    assert!(!is_root(&domain.backend));

    domain.allow(target.pid, &[]);
    assert_eq!(domain.aim("attach PID", &target), "ok");
    assert_eq!(target.ask(&setuid), "EPERM");
    domain.revoke(target.pid);
    target.become_another(&setuid);
    assert!(is_root(&target));
}
