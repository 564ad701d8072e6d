//! The pwndbg-mcp presets, with the real server in a sandbox. No registry has pwndbg, so the
//! server drives plain GDB, in which pwndbg's own commands are errors.

use std::process::Command;

use guard_tests::backends::{
    CAP, Session, assert_admits_only, assert_guessed, assert_lists_exactly, guesses, in_sandbox,
    subject,
};
use guard_tests::{Bystander, Lab, tool, wait_for, wire};
use serde_json::{Value, json};

/// `--d2dname` adds the server's one optional tool, and connects to nothing.
fn server(flags: &[&str]) -> Vec<String> {
    let program = tool("pwndbg-mcp").join("venv/bin/pwndbg-mcp");
    let line = [
        "env",
        "FASTMCP_CHECK_FOR_UPDATES=off",
        program.to_str().unwrap(),
        "--d2dname",
        "a",
    ];
    line.iter().chain(flags).map(|&word| word.into()).collect()
}

fn over_stdio(lab: &Lab, preset: Option<&str>) -> Session {
    Session::sandboxed(lab, preset, &server(&["--transport", "stdio"]))
}

fn typed(command: &str) -> Value {
    json!({"command": command})
}

#[test]
fn a_program_is_debugged_over_http_and_the_caps_fire() {
    let lab = Lab::default();
    let bystander = Bystander::start(Command::new(subject(&lab)).arg("wait"));
    let address = wire::unused_address();
    let mut guard = in_sandbox(&lab, "run");
    guard.args([
        "--preset",
        "pwndbg-mcp",
        "--upstream",
        &format!("http://{address}/mcp"),
        "--",
    ]);
    guard.args(server(&[
        "--host",
        &address.ip().to_string(),
        "--port",
        &address.port().to_string(),
    ]));
    let mut session = Session::of(&mut guard);
    assert_lists_exactly(&lab, "pwndbg-mcp", &session.0.tools());

    session.passes("load_executable", &json!({"executable_path": "subject"}));
    session.passes("execute_command", &typed("break f"));
    session.passes("debug_control", &json!({"action": "r"}));
    session.shows("execute_command", &typed("backtrace"), "f (argument=5)");
    session.passes("execute_command", &typed(&["p x++"; CAP - 1].join("\n")));
    session.assert_capped("memory_write", 1, "execute_command", &typed("p x++"));
    session.shows("execute_command", &typed("p x"), "= 15");

    let attach = typed(&format!("attach {}", bystander.pid()));
    assert!(
        session
            .refused("execute_command", &attach)
            .contains("(targets)")
    );
    // The server knows no such key, so these fail at once, and count all the same.
    session.assert_capped("pause", CAP, "interrupt_process", &json!({"ctrl": "none"}));
    session.assert_capped("pause", 0, "execute_command", &typed("interrupt"));
    // A call with an argument that the tool lacks fails likewise.
    session.assert_capped(
        "debug_session",
        CAP,
        "pwndbg_hard_reset",
        &json!({"none": 1}),
    );
    let own = session.passes("execute_command", &typed("info inferiors"));
    let own = own
        .split_whitespace()
        .skip_while(|word| *word != "process")
        .nth(1)
        .unwrap();
    for (counter, command) in [("attach", &*format!("attach {own}")), ("detach", "detach")] {
        session.assert_capped(
            counter,
            CAP,
            "execute_command",
            &json!({"command": command, "none": 1}),
        );
    }

    let guesses = guesses(&mut session);
    assert_guessed(
        &guesses,
        "read",
        "backtrace bins context heap list_pwndbg_commands procinfo vmmap",
    );
    assert_guessed(
        &guesses,
        "execute",
        "debug_control eval_to_send_to_process execute_command",
    );
}

#[test]
fn the_read_only_preset_reads_a_file_and_runs_nothing() {
    let lab = Lab::default();
    subject(&lab);
    // Each leaves a file with its number.
    let touch = |number: u8| format!("a\nshell touch {number} #");
    let harmful = [
        ("telescope", json!({"statement": touch(0)})),
        ("xinfo", json!({"statement": touch(1)})),
        ("vmmap", json!({"pattern": touch(2)})),
        ("context", json!({"subsection": touch(3)})),
        ("load_executable", json!({"executable_path": touch(4)})),
        (
            "load_executable",
            json!({"executable_path": "subject", "args": [touch(5)]}),
        ),
        ("execute_command", typed("shell touch 6")),
        (
            "eval_to_send_to_process",
            json!({"statement": "open('7', 'w').close()"}),
        ),
    ];

    let mut session = over_stdio(&lab, Some("pwndbg-mcp-readonly"));
    let admitted = "backtrace bins context execute_command heap list_pwndbg_commands \
                    load_executable procinfo pwndbg_status telescope vmmap xinfo";
    assert_admits_only(&lab, "pwndbg-mcp-readonly", &session.0.tools(), admitted);
    session.passes(
        "load_executable",
        &json!({"executable_path": "subject", "args": []}),
    );
    session.shows("execute_command", &typed("p cells"), "{1, 2, 3, 4}");
    for (tool, arguments) in &harmful {
        session.refused(tool, arguments);
    }
    session.refused("telescope", &json!({"statement": "x++"}));
    drop(session);

    let mut control = over_stdio(&lab, None);
    for (number, (tool, arguments)) in harmful.iter().enumerate() {
        let mark = lab.path(&number.to_string());
        assert!(!mark.exists());
        control.passes(tool, arguments);
        wait_for(tool, || mark.exists().then_some(()));
    }
}
