//! The frida-mcp presets, with the real server and real Frida, in a sandbox.

use std::process::Command;

use guard_tests::backends::{
    CAP, Session, assert_admits_only, assert_guessed, assert_lists_exactly, decision, guesses,
    in_sandbox, subject,
};
use guard_tests::{Bystander, Lab, operator, tool, wire};
use serde_json::{Value, json};

const LISTINGS: &str = "enumerate_devices enumerate_processes get_device get_process_by_name \
                        get_usb_device list_processes";

fn server() -> [std::path::PathBuf; 1] {
    [tool("frida-mcp").join("venv/bin/frida-mcp")]
}

#[test]
fn a_program_is_instrumented_and_attaches_are_checked_and_capped() {
    let lab = Lab::default();
    let program = subject(&lab);
    let mut bystander = Bystander::start(Command::new(&program).arg("wait"));
    let mut session = Session::sandboxed(&lab, Some("frida-mcp"), &server());
    assert_lists_exactly(&lab, "frida-mcp", &session.0.tools());

    let spawn = json!({"program": program, "device_id": "local"});
    let pid = session.json("spawn_process", &spawn)["pid"].take();
    let opened = session.json("create_interactive_session", &json!({"process_id": pid}));
    let script = json!({"session_id": opened["session_id"], "javascript_code": "Process.id"});
    let ran = session.json("execute_in_session", &script);
    assert_eq!(ran["result"], pid.to_string());

    for (tool, argument) in [
        ("attach_to_process", "pid"),
        ("create_simple_hook", "pid"),
        ("create_interactive_session", "process_id"),
        ("resume_process", "pid"),
        ("kill_process", "pid"),
    ] {
        let refusal = session.refused(tool, &json!({argument: bystander.pid()}));
        assert!(refusal.contains("(targets)"), "{refusal}");
        // To Frida, 0 is the server's own process.
        session.refused(tool, &json!({argument: 0}));
    }
    assert!(bystander.is_alive());

    // The server turns this kind of hook down, inside a successful result. It counts all the same.
    let hook = json!({"pid": pid, "hook_type": "none"});
    session.assert_capped("attach", CAP - 1, "create_simple_hook", &hook);
    session.assert_capped("attach", 0, "attach_to_process", &json!({"pid": pid}));
    operator::logged(&lab, "result", |record| record["failed"] == true);
    assert_eq!(
        session.json("kill_process", &json!({"pid": pid}))["success"],
        true
    );
}

#[test]
fn only_the_local_device_is_used() {
    let lab = Lab::default();
    for tool in ["spawn_process", "resume_process", "kill_process"] {
        for (device, expected) in [
            (Value::Null, "allow"),
            ("local".into(), "allow"),
            ("socket".into(), "deny"),
        ] {
            let arguments = json!({"program": "a", "pid": 7, "device_id": device});
            let report = decision(&lab, ["--preset", "frida-mcp"], tool, &arguments);
            assert_eq!(report["decision"], expected, "{tool} {device}");
        }
    }
}

#[test]
fn the_read_only_preset_lists_and_a_scan_finds_the_same() {
    let lab = Lab::default();
    let mut session = Session::sandboxed(&lab, Some("frida-mcp-readonly"), &server());
    assert_admits_only(&lab, "frida-mcp-readonly", &session.0.tools(), LISTINGS);
    assert!(
        session
            .passes("list_processes", &json!({}))
            .contains("\"pid\"")
    );
    session.refused("spawn_process", &json!({"program": "/bin/true"}));
    let version = session
        .0
        .request("resources/read", json!({"uri": "frida://version"}));
    assert!(wire::succeeded(&version), "{version}");

    let guesses = guesses(&mut session);
    assert_guessed(&guesses, "read", LISTINGS);
    let injecting =
        "attach_to_process create_interactive_session create_simple_hook execute_in_session";
    assert_guessed(&guesses, "execute", injecting);

    let mut scan = in_sandbox(&lab, "scan");
    let output = scan.args(["--json", "--"]).args(server()).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["preset"], "frida-mcp");
    for (kind, member, count) in [("resource", "resources", 4), ("prompt", "prompts", 3)] {
        let names = report[member].as_array().unwrap();
        assert_eq!(names.len(), count);
        for name in names.iter().map(|name| name.as_str().unwrap()) {
            operator::output(
                &lab,
                &["explain", "--preset", "frida-mcp", "--kind", kind, name],
            );
        }
    }
}
