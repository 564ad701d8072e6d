//! Protection does not lapse when something restarts, fails half-way or is replaced.

use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use guard_tests::confine::{Probe, exec, while_stopped};
use guard_tests::{Lab, binary, operator, wait_for, wire};
use nix::sys::signal::Signal::{SIGKILL, SIGTERM};
use serde_json::{Value, json};

use crate::guest::{
    self, ALICE, Domain, SOCKET, as_user, ask_daemon, cgroup_with, probe_copy, report, shell,
};
use crate::story::session;

/// Long enough for the daemon to have swept.
pub const SWEEPS: Duration = Duration::from_secs(3);

#[test]
fn a_restarted_unit_is_confined_whatever_its_program_is_called() {
    let (lab, victim, mut backend) = (
        guest::lab(),
        Probe::unguarded(),
        guest::probe_in_unit("renamed"),
    );
    operator::output(&lab, &["adopt", "--unit", "renamed"]);
    backend.finish();
    let mut backend = Probe::start(guest::unit("renamed").arg(probe_copy(&lab, "guard", 0o755)));
    wait_for("the unit to be confined again", || {
        (backend.aim("attach PID", &victim) == "EPERM").then_some(())
    });
    assert!(
        !report("renamed.service").unwrap()["unprotected"]
            .to_string()
            .contains("not running")
    );
    operator::output(&lab, &["release", "renamed.service"]);
    assert_eq!(backend.aim("attach PID", &victim), "ok");
}

/// Has an approval open `target` for one call, which lasts all through `meanwhile`.
fn during_an_approved_call(lab: &Lab, target: &Probe, meanwhile: impl FnOnce()) -> wire::Client {
    let mut client = session(
        lab,
        "tools: {attach: {effect: attach, arguments: {pid: {pid: control}}}, detach: {effect: detach}}",
    );
    let attach =
        json!({"pid": target.pid, "shell": "touch began; until [ -e go ]; do sleep 0.1; done"});
    client.call("attach", attach.clone());
    operator::decide(lab, "approve", &[]);
    let call = client.start_call("attach", attach);
    wait_for("the call", || lab.path("began").exists().then_some(()));
    assert_eq!(targets_of(lab)[0]["process"]["pid"], target.pid);
    meanwhile();
    lab.write("go", "");
    client.response(call);
    // It reports that the attach which the call promised will not come.
    client.call("detach", json!({}));
    client
}

fn targets_of(lab: &Lab) -> Value {
    report(&guest::name_of(lab)).unwrap()["targets"].clone()
}

#[test]
fn an_approved_target_closes_though_the_daemon_was_away() {
    let (lab, target) = (guest::lab(), Probe::unguarded());
    let _client = during_an_approved_call(&lab, &target, || guest::stop_daemon(SIGKILL));
    operator::logged(&lab, "notice", |notice| {
        notice["text"].as_str().unwrap().starts_with("closing")
    });
    guest::daemon();
    wait_for("the target to close", || {
        (targets_of(&lab) == json!([])).then_some(())
    });
}

#[test]
fn the_end_of_an_approved_call_leaves_the_operators_entry() {
    let (lab, target) = (guest::lab(), Probe::unguarded());
    let allow = || {
        drop(operator::output(
            &lab,
            &["allow", &guest::name_of(&lab), &target.pid.to_string()],
        ))
    };
    let _client = during_an_approved_call(&lab, &target, allow);
    std::thread::sleep(SWEEPS);
    assert_eq!(targets_of(&lab)[0]["process"]["pid"], target.pid);
}

/// Takes all of Alice's connections to the daemon, until it is dropped.
pub fn crowd() -> Probe {
    const SCRIPT: &str = r#"
import socket, sys
crowd = [socket.socket(socket.AF_UNIX) for _ in range(321)]
for connection in crowd:
    connection.connect(sys.argv[1])
assert b"most connections" in crowd[-1].recv(1000)
print("ok 0 0", flush=True)
sys.stdin.read()
"#;
    Probe::start(as_user(
        Command::new("/usr/bin/python3").args(["-Ic", SCRIPT, SOCKET]),
        ALICE,
    ))
}

/// Has the daemon turn away the guard of Alice's `domain` after `restart`, all through `meanwhile`.
pub fn refuse_the_guards_return(
    domain: &mut Domain,
    restart: impl FnOnce(),
    meanwhile: impl FnOnce(&Lab),
) {
    let victim = guest::probe_of(ALICE);
    let crowd = while_stopped(&[domain.backend.launcher()], || {
        restart();
        crowd()
    });
    meanwhile(&domain.lab);
    drop(crowd);
    let notice = operator::logged(&domain.lab, "notice", |notice| {
        ["the daemon is back", "released"]
            .iter()
            .any(|words| notice["text"].as_str().unwrap().contains(words))
    });
    assert_eq!(notice["text"], "the daemon is back");
    assert_eq!(domain.aim("attach PID", &victim), "EPERM");
    domain.denial("ptrace", victim.pid);
}

#[test]
fn a_refused_return_is_no_release() {
    let mut domain = Domain::of_user(ALICE);
    let restart = || {
        guest::stop_daemon(SIGKILL);
        guest::daemon();
    };
    refuse_the_guards_return(&mut domain, restart, |lab| {
        operator::logged(lab, "notice", |notice| {
            notice["text"]
                .as_str()
                .unwrap()
                .contains("most connections")
        });
        std::thread::sleep(SWEEPS);
    });
}

#[test]
fn new_targets_that_fail_half_way_are_not_installed() {
    let (mut domain, crowded, target) = (Domain::start(), Probe::unguarded(), Probe::unguarded());
    let socket = UnixStream::connect(SOCKET).unwrap();
    let others = ["other-a", "other-b", "other-c", "other-d"];
    for name in others {
        ask_daemon(
            &socket,
            &json!({"version": 1, "request": "create", "name": name}),
        );
        let allow =
            json!({"do": "allow", "pid": crowded.pid, "rights": ["read"], "children": true});
        assert!(guest::act(name, allow)["answer"].is_object());
    }
    let rule = |selector| json!({"selector": selector, "rights": ["read"], "children": true});
    let rules = [
        rule(json!({"cgroup": cgroup_with("half-way", &[&target])})),
        rule(json!({"pid": crowded.pid})),
    ];
    let rescope = json!({"do": "rescope", "scope": {"targets": rules}});
    let refusal = guest::act(&domain.name, rescope.clone());
    assert!(
        refusal["refusal"]
            .as_str()
            .unwrap()
            .contains("under 4 entries")
    );
    std::thread::sleep(SWEEPS);
    assert_eq!(domain.aim("vm_read PID ADDRESS", &target), "EPERM");

    for name in others {
        guest::act(name, json!({"do": "release"}));
    }
    assert_eq!(guest::act(&domain.name, rescope), json!({"answer": null}));
    assert_eq!(domain.aim("vm_read PID ADDRESS", &target), "ok");
}

#[test]
fn a_users_executables_are_looked_for_with_that_users_rights() {
    let (lab, closed) = (guest::lab_of(ALICE), guest::lab());
    probe_copy(&closed, "there", 0o755);
    let launch = |mode: &str, name| {
        shell(&format!(
            "chown 0:{ALICE} {0}; chmod {mode} {0}",
            closed.path("").display()
        ));
        let target = format!(
            "executable: {}, user: \"{ALICE}\"",
            closed.path(name).display()
        );
        lab.write(
            "policy.yaml",
            format!("version: \"1\"\ndefault: deny\ntargets: [{{{target}}}]\n"),
        );
        as_user(
            exec(&lab, "ebpf", &["-c", "policy.yaml"]).arg("true"),
            ALICE,
        )
        .output()
        .unwrap()
    };
    for name in ["there", "absent"] {
        let output = launch("700", name);
        assert!(
            String::from_utf8_lossy(&output.stderr).contains("Permission denied"),
            "{output:?}"
        );
    }
    assert!(launch("710", "there").status.success());
}

#[test]
fn the_daemons_files_stay_sealed_when_they_are_replaced() {
    let home = guest::lab();
    guest::stop_daemon(SIGTERM);
    let [program, state, old, moved] =
        ["daemon", "state", "old", "moved"].map(|name| home.path(name).display().to_string());
    std::fs::copy(binary("guard-under-test"), &program).unwrap();
    guest::daemon_as(Command::new(&program).env("GUARD_STATE_DIR", &state));
    let mut domain = Domain::start();
    let mut answers = Vec::new();
    let mut try_after_sweeps = |attempts: &[String]| {
        std::thread::sleep(SWEEPS);
        for line in attempts {
            answers.push([domain.backend.ask(line), Probe::unguarded().ask(line)]);
        }
    };
    guest::replace_with_a_copy(state.as_ref(), old.as_ref());
    shell(&format!("rm {program}; echo >{program}"));
    try_after_sweeps(&[
        format!("read {old}/log.key"),
        format!("read {state}/log.key"),
        format!("open_to_write {program}"),
    ]);

    // The daemon makes a missing folder again.
    shell(&format!("mv {state} {moved}"));
    wait_for("a new state folder", || {
        std::fs::write(format!("{state}/new"), "").ok()
    });
    try_after_sweeps(&[format!("read {moved}/log.key"), format!("read {state}/new")]);
    guest::stop_daemon(SIGTERM);
    guest::daemon();
    // Checked last, so that a failure leaves the usual daemon to the other tests.
    assert_eq!(answers, [["EPERM", "ok"]; 5]);
}
