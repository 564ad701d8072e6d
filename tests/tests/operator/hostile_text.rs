//! Text from an agent or a backend stays text, wherever the operator meets it.

use guard_tests::operator::{self, HOSTILE, assert_inert, session_on};
use guard_tests::wire::{self, Client};
use guard_tests::{Bystander, Lab};
use serde_json::json;

const POLICY: &str = r#"
version: "1"
default: allow
all_tools: {log_arguments: [text]}
tools:
  "ask*": {action: require_approval}
  "deny*": {action: deny}
  attach: {effect: attach, arguments: {pid: {pid: control}}}
"#;

/// Puts hostile text in tool names, arguments, noise and process names. Two calls are left waiting.
pub fn hostile_session(lab: &Lab) -> (Client, Bystander) {
    let victim = Bystander::named("\x1b[2J\nFORGED<b>");
    let mut client = session_on(lab, "none", POLICY);
    let arguments = json!({"text": HOSTILE, HOSTILE: HOSTILE});
    for tool in ["", "deny"] {
        client.call(&format!("{tool}{HOSTILE}"), arguments.clone());
    }
    let rename = r#"name=$(printf '\033[2J\nFORGED<i>'); ln -s /bin/sleep "$name"
                    "./$name" 600 > /dev/null 2>&1 &"#;
    let noise = HOSTILE.replace('\n', "");
    assert!(wire::succeeded(
        &client.call("echo", json!({"shell": rename, "emit": [noise]}))
    ));
    client.start_call(&format!("ask{HOSTILE}"), arguments);
    operator::pending(lab, 1);
    client.call("attach", json!({"pid": victim.pid()}));
    (client, victim)
}

#[test]
fn no_command_passes_it_to_the_terminal() {
    let lab = Lab::default();
    let (client, _victim) = hostile_session(&lab);
    let waiting = operator::pending(&lab, 2);
    let ids = [0, 1].map(|index| waiting[index]["id"].as_str().unwrap());
    let commands: [&[&str]; 7] = [
        &["log"],
        &["status"],
        &["report"],
        &["approvals", "list"],
        &["approvals", "show", ids[0]],
        &["approvals", "show", ids[1]],
        &["log", "--denied"],
    ];
    for command in commands {
        for format in [&[][..], &["--json"]] {
            let printed = operator::output(&lab, &[command, format].concat());
            assert!(
                printed.contains("FORGED"),
                "{command:?} shows none of it: {printed}"
            );
            assert_inert(&printed);
        }
    }
    assert_inert(&operator::output(&lab, &["approvals", "deny", ids[0]]));
    client.stderr_line("FORGED");
    assert_inert(&client.stderr());
    assert_inert(&std::fs::read_to_string(&operator::log_files(&lab)[0]).unwrap());
    assert_eq!(operator::tool_calls(&lab)[0]["name"], HOSTILE);
    operator::output(&lab, &["log", "verify"]);

    let page = operator::output(&lab, &["report"]);
    assert!(!page.contains("<script") && !page.contains("<img"));
}
