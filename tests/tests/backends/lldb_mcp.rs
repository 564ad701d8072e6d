//! The lldb-mcp presets, with the real server and real LLDB.

use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::Command;

use guard_tests::backends::{CAP, Session, always_refused, subject};
use guard_tests::confine::user::UserLab;
use guard_tests::wire::Client;
use guard_tests::{Bystander, Lab, operator, wait_for};
use serde_json::{Value, json};

use crate::real_lldb::{installation, python_path};

fn server() -> PathBuf {
    installation().join("bin/lldb-mcp")
}

fn open(lab: &Lab, preset: &str, tier: &str) -> Session {
    let python = format!("PYTHONPATH={}", python_path().display());
    let line = ["env", &python, server().to_str().unwrap()].map(String::from);
    Session::open(lab, preset, tier, &line)
}

fn typed(command: &str) -> Value {
    json!({"command": command})
}

fn run(session: &mut Session, command: &str) -> String {
    session.passes("command", &typed(command))
}

/// Such a command returns before the program stops, and LLDB 22 can deadlock if the next one comes
/// while it prints the stop. So this waits for that print.
fn resume(session: &mut Session, command: &str) {
    let stops = |session: &Session| session.0.stderr().matches("stop reason").count();
    let before = stops(session);
    run(session, command);
    wait_for("a stop", || (stops(session) > before).then_some(()));
}

fn run_to_f(session: &mut Session) {
    run(session, "file subject");
    run(session, "b f");
    resume(session, "run");
    assert!(run(session, "bt 1").contains("f(argument=5)"));
}

#[test]
fn a_program_is_debugged_in_a_sandbox_by_root_and_by_a_plain_user() {
    for user in UserLab::each() {
        // The tools may lie in a folder that this user cannot enter.
        let (lab, mut copy) = (&user.lab, Command::new("cp"));
        copy.arg("-R").arg(installation().join("bin"));
        assert!(copy.arg(lab.path("llvm")).status().unwrap().success());
        assert!(
            user.command("mkdir")
                .arg("work")
                .status()
                .unwrap()
                .success()
        );
        std::fs::rename(subject(lab), lab.path("work/subject")).unwrap();
        lab.write("secret", "closed to it");

        let mut guard = user.command(&user.guard);
        guard.current_dir(lab.path("work"));
        guard.args(["run", "--preset", "lldb-mcp", "--enforce", "landlock"]);
        guard.args(["--sandbox", "--read", "../llvm", "--", "../llvm/lldb-mcp"]);
        let mut session = Session(Client::spawn(&mut guard));
        session.0.initialize();
        run_to_f(&mut session);
        assert!(run(&mut session, "p x = 41 + 1").contains("42"));
        run(&mut session, "shell touch mark");
        assert!(lab.path("work/mark").exists());
        assert!(!run(&mut session, "shell cat ../secret").contains("closed to it"));
        let control = user.command("cat").arg("secret").output().unwrap();
        assert_eq!(control.stdout, b"closed to it");
    }
}

#[test]
fn what_is_typed_is_charged_and_logged_with_its_classes() {
    let lab = Lab::default();
    subject(&lab);
    let mut session = open(&lab, "lldb-mcp", "landlock");
    assert!(always_refused(&lab, "lldb-mcp", &session.0.tools()).is_empty());
    run_to_f(&mut session);
    assert!(run(&mut session, "script print(6 * 7)").contains("42"));
    let target = json!({"uri": "lldb://debugger/1/target/0"});
    let described = session.0.request("resources/read", target);
    assert!(described["result"].to_string().contains("subject"));

    run(&mut session, "me w -s 4 &x 64");
    session.assert_capped("memory_write", CAP - 1, "command", &typed("help `x++`"));
    // Each of these would repeat the last command, uncharged.
    for again in [typed(""), typed("!!"), json!({})] {
        session.refused("command", &again);
    }
    assert!(run(&mut session, "p x").contains("109"));
    for _ in 0..=CAP {
        resume(&mut session, "si");
    }
    session.assert_capped("pause", CAP, "command", &typed("proc int"));
    session.assert_capped("detach", CAP, "command", &typed("det"));
    let call = operator::logged(&lab, "call", |it| it.to_string().contains("me w -s 4"));
    assert_eq!(call["classes"], json!(["write"]));
}

#[test]
fn attaches_are_checked_and_capped() {
    let lab = Lab::default();
    let bystander = Bystander::start(Command::new(subject(&lab)).arg("wait"));
    let mut session = open(&lab, "lldb-mcp", "landlock");
    let named = format!("subject (PID {})", bystander.pid());
    for spelling in ["at ", "proc at -p", "platform process attach --pid="] {
        let attach = typed(&format!("{spelling}{}", bystander.pid()));
        assert!(session.refused("command", &attach).contains(&named));
    }
    let by_name = session.refused("command", &typed("attach subject"));
    assert!(by_name.contains("plain PID"), "{by_name}");

    lab.write("start", "./subject wait >/dev/null 2>&1 & echo $! > pid");
    run(&mut session, "shell sh start");
    let pid = std::fs::read_to_string(lab.path("pid")).unwrap();
    let attach = format!("attach {}", pid.trim());
    let attached = run(&mut session, &attach);
    assert!(attached.contains("stopped"), "{attached}");
    // A hook is charged for what it holds.
    let hook = typed(&format!("target stop-hook add -o '{attach}'"));
    session.assert_capped("attach", CAP - 1, "command", &hook);
}

/// Unconfined, so that it is the policy alone that leaves the process as it was.
#[test]
fn the_read_only_preset_reads_a_process_and_changes_nothing() {
    let lab = Lab::default();
    let mut bystander = Bystander::start(Command::new(subject(&lab)).arg("wait"));
    let attach = format!("attach {}", bystander.pid());
    let attached = |preset| {
        let mut session = open(&lab, preset, "none");
        session.refused("command", &typed(&attach));
        operator::decide(&lab, "approve", &[]);
        run(&mut session, &attach);
        session
    };
    let harmful = ["x `x = 9`", "p f(1)", "shell touch mark"];
    let state = "p x * 10 + (calls > 0)";

    let mut session = attached("lldb-mcp-readonly");
    let others = ["kill", "c", "run", "re w pc 0", "script 1", "gdb-remote 1"];
    for command in harmful.into_iter().chain(others) {
        session.refused("command", &typed(command));
    }
    assert_eq!(run(&mut session, state).trim(), "(int) 50");
    run(&mut session, "detach");
    drop(session);
    assert!(!lab.path("mark").exists());

    let mut control = attached("lldb-mcp");
    for command in harmful {
        run(&mut control, command);
    }
    assert_eq!(run(&mut control, state).trim(), "(int) 91");
    assert!(lab.path("mark").exists() && bystander.is_alive());
}

#[test]
fn an_lldb_that_waits_outside_the_domain_is_not_reached() {
    let lab = Lab::default();
    let outside = UnixListener::bind(lab.path("outside")).unwrap();
    outside.set_nonblocking(true).unwrap();
    std::fs::create_dir(lab.path(".lldb")).unwrap();
    let uri = format!("unix-connect://{}", lab.path("outside").display());
    lab.write(
        ".lldb/lldb-mcp-1.json",
        json!({"connection_uri": uri}).to_string(),
    );

    let mut session = open(&lab, "lldb-mcp", "landlock");
    assert!(run(&mut session, "version").contains("lldb version 22"));
    assert!(outside.accept().is_err());

    let _control = Client::spawn(Command::new(server()).env("HOME", lab.path("")));
    wait_for("the unguarded server to connect", || outside.accept().ok());
}
