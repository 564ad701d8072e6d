//! The proxy and the kernel as one.

use guard_tests::backends::Session;
use guard_tests::confine::{Probe, is_alive, probe};
use guard_tests::wire::{self, Client};
use guard_tests::{Lab, operator, tool};
use serde_json::{Value, json};

use crate::debugging::Waiting;
use crate::guest;

#[test]
fn an_attach_is_refused_approved_used_and_refused_again() {
    let (lab, target) = (guest::lab(), Waiting::start());
    let pid = target.process.id();
    // The server gives an attach ten seconds, and libc's symbols are slow to read under emulation.
    lab.write(".gdbinit", "set auto-solib-add off\n");
    let mut agent = Session::open(
        &lab,
        "gdb-mcp",
        "ebpf",
        &[tool("gdb-mcp").join("venv/bin/gdb-mcp")],
    );
    let attach = json!({ "pid": pid });
    let refusal = wire::text(&agent.0.call("attach_to_pid", attach.clone()));
    assert!(
        refusal.contains(&format!("debuggee (PID {pid})"))
            && refusal.contains("guard approvals approve"),
        "{refusal}"
    );

    operator::decide(&lab, "approve", &[]);
    let session = agent.json("attach_to_pid", &attach)["session_id"].clone();
    let mut typed = |command| {
        agent.passes(
            "gdb_command",
            &json!({"session_id": session, "command": command, "timeout_seconds": 80}),
        )
    };
    assert!(typed("print secret").contains("= 7"));
    typed("set var *(char *)&__dso_handle = 1");
    assert!(typed("print/d *(char *)&__dso_handle").contains("= 1"));
    typed("detach");
    operator::logged(&lab, "target_closed", |_| true);
    agent.refused("attach_to_pid", &attach);
    assert!(is_alive(pid));

    let word = |record: &Value| match record["event"].as_str().unwrap() {
        "call" if record["kind"] == "tool" => {
            Some(format!("{} {}", record["decision"], record["name"]).replace('"', ""))
        }
        event @ ("approval" | "target_opened" | "target_closed") => Some(event.to_owned()),
        _ => None,
    };
    let mut story: Vec<_> = operator::records(&lab).iter().filter_map(word).collect();
    story.dedup();
    let expected = [
        "deny attach_to_pid",
        "approval",
        "target_opened",
        "allow attach_to_pid",
        "allow gdb_command",
        "target_closed",
        "deny attach_to_pid",
    ];
    assert_eq!(story, expected);
    operator::output(&lab, &["log", "verify"]);
}

#[test]
fn a_question_expires_once_its_process_is_a_target() {
    let (lab, allowed, other) = (guest::lab(), Probe::unguarded(), Probe::unguarded());
    let mut client = session(
        &lab,
        "tools: {attach: {effect: attach, arguments: {pid: {pid: control}}}}",
    );
    let mut passes =
        |target: &Probe| wire::succeeded(&client.call("attach", json!({"pid": target.pid})));
    assert!(!passes(&allowed) && !passes(&other));
    let asked = operator::pending(&lab, 2);

    let pid = allowed.pid.to_string();
    operator::output(&lab, &["allow", &guest::name_of(&lab), &pid]);
    assert!(passes(&allowed));
    let left = operator::pending(&lab, 1);
    assert_eq!(left[0]["arguments"]["pid"], other.pid);
    let verdict = operator::logged(&lab, "approval", |_| true);
    assert_eq!(verdict["id"], asked[0]["id"]);
    assert_eq!(verdict["verdict"], "expired");
}

pub fn session(lab: &Lab, keys: &str) -> Client {
    lab.write(
        "policy.yaml",
        format!("version: \"1\"\ndefault: allow\n{keys}\n"),
    );
    let mut run = lab.guard();
    run.args([
        "run",
        "--enforce",
        "ebpf",
        "--name",
        &guest::name_of(lab),
        "-c",
        "policy.yaml",
        "--",
    ]);
    let mut client = Client::spawn(run.args(wire::server(lab)));
    client.initialize();
    client
}

pub fn attempt(line: &str, victim: &Probe) -> String {
    format!("{} {line} {}", probe().display(), victim.pid)
}

#[test]
fn a_reload_changes_the_targets() {
    let (lab, target) = (guest::lab(), Probe::unguarded());
    let mut client = session(&lab, "");
    let mut attaches = || {
        wire::text(&client.call("work", json!({"shell": attempt("attach", &target)})))
            .contains("ok")
    };
    assert!(!attaches());
    for (keys, expected) in [
        (format!("targets: [{{pid: {}}}]", target.pid), true),
        (String::new(), false),
    ] {
        lab.write(
            "policy.yaml",
            format!("version: \"1\"\ndefault: allow\n{keys}\n"),
        );
        operator::output(&lab, &["reload"]);
        assert_eq!(attaches(), expected);
    }
}
