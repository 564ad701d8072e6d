//! The preset that `guard setup` offers for a server that it recognises.

use guard_tests::Lab;
use serde_json::{Value, json};

use super::{answer, place, read, setup, succeed};

const KNOWN: &str = r#"{"mcpServers": {"dbg": {"command": "uvx", "args": ["gdb-mcp==1.0.1"]}}}"#;

#[test]
fn one_command_guards_a_recognised_server() {
    let lab = Lab::default();
    let path = lab.write(".mcp.json", KNOWN);
    let listed: Value = serde_json::from_str(&succeed(&lab, "--json")).unwrap();
    assert_eq!(listed[0]["preset"], "gdb-mcp");
    let hint = String::from_utf8(setup(&lab, "").stderr).unwrap();
    assert!(hint.contains("run: guard setup claude-code dbg"), "{hint}");

    let output = answer(&lab, "claude-code dbg", "\n\ny\n");
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(said.contains("--preset gdb-mcp-readonly"), "{said}");
    assert!(said.contains("downloads the server"), "{said}");
    let after: Value = serde_json::from_str(&read(&path)).unwrap();
    let words = "run --preset gdb-mcp --name dbg --sandbox -- uvx gdb-mcp==1.0.1";
    let words: Vec<_> = words.split(' ').collect();
    assert_eq!(after["mcpServers"]["dbg"]["args"], json!(words));
}

#[test]
fn no_preset_is_applied_without_an_answer() {
    let lab = Lab::default();
    let path = lab.write(".mcp.json", KNOWN);
    for output in [
        setup(&lab, "claude-code dbg"),
        setup(&lab, "claude-code dbg --yes"),
        answer(&lab, "claude-code dbg --yes", "y\ny\ny\n"),
        answer(&lab, "claude-code dbg", "n\ny\ny\n"),
    ] {
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(said.contains("`--preset gdb-mcp --sandbox`"), "{said}");
        assert_eq!(read(&path), KNOWN);
    }
}

#[test]
fn nothing_is_offered_over_a_policy_or_for_entries_that_disagree() {
    let guarded = r#""guard", "args": ["run", "-c", "own.yaml", "--", "uvx", "#;
    for user in [
        KNOWN.replace(r#""uvx", "args": ["#, guarded),
        KNOWN.replace("gdb-mcp", "other"),
    ] {
        let lab = Lab::default();
        lab.write(".mcp.json", KNOWN);
        let path = place(&lab, "home/.claude.json", &user);
        let output = answer(&lab, "claude-code dbg", "y\ny\ny\n");
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(
            said.contains("name a policy") && !said.contains("fit"),
            "{said}"
        );
        assert_eq!(read(&path), user);
    }
}
