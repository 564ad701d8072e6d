//! `guard top` in a real terminal.

use guard_tests::operator::{self, ASKING, Terminal, install_log_v1, pending, session_on};
use guard_tests::{Lab, wire};
use serde_json::json;

use crate::hostile_text::hostile_session;

const ARMED: &str = "y once";

#[test]
fn shows_the_domain_its_gauges_and_the_feed_and_answers_calls() {
    let lab = Lab::default();
    let terminal = Terminal::top(&lab, 120, 36);
    terminal.shows(&["No guard is running"]);
    let policy = format!("{ASKING}  echo: {{rate_limit: 2/hour}}");
    let mut client = session_on(&lab, "landlock", &policy);
    client.call("echo", json!({}));
    client.call("shell", json!({}));
    terminal.shows(&[
        "lab: tier landlock",
        "fixture-server (PID",
        "█████░░░░░",
        "1/2 in 1h",
        "shell()",
    ]);

    for (key, passes, address) in [
        ("y", true, "0x10"),
        ("n", false, "0x20"),
        ("p", true, "0x30"),
    ] {
        terminal.shows(&["Awaiting approval: 0"]);
        let call = client.start_call("write_memory", json!({"address": address}));
        terminal.shows(&["Awaiting approval: 1"]);
        terminal.press(&["Enter"]);
        terminal.shows(&[ARMED, "It changes the program.", address]);
        terminal.press(&[key]);
        assert_eq!(wire::succeeded(&client.response(call)), passes);
    }
    assert!(wire::succeeded(
        &client.call("write_memory", json!({"address": "0x30"}))
    ));
    terminal.press(&["q"]);
    let restored = terminal.shows(&["ended with 0"]);
    assert!(!restored.contains("Domains"));
}

#[test]
fn keys_typed_before_a_prompt_never_answer_it() {
    let lab = Lab::default();
    let mut client = session_on(&lab, "none", ASKING);
    let terminal = Terminal::top(&lab, 100, 30);
    terminal.shows(&["Awaiting approval: 0"]);
    terminal.press(&["y", "Enter", "y", "p"]);
    terminal.shows(&["No call waits."]);
    let call = client.start_call("write_memory", json!({}));
    terminal.shows(&["Awaiting approval: 1"]);

    terminal.press(&["Enter", "y", "p", "y", "n"]);
    terminal.shows(&[ARMED]);
    assert!(operator::events(&lab, "approval").is_empty());
    terminal.press(&["y"]);
    assert!(wire::succeeded(&client.response(call)));
}

#[test]
fn an_answer_never_moves_on_to_the_next_call() {
    let lab = Lab::default();
    let mut client = session_on(&lab, "none", ASKING);
    client.start_call("write_memory", json!({"address": 1}));
    let first = pending(&lab, 1)[0]["id"].as_str().unwrap().to_owned();
    client.start_call("write_memory", json!({"address": 2}));
    let terminal = Terminal::top(&lab, 100, 30);
    terminal.shows(&["Awaiting approval: 2"]);
    terminal.press(&["Enter"]);
    terminal.shows(&[ARMED]);
    operator::output(&lab, &["approvals", "deny", &first]);
    terminal.shows(&["no longer waits"]);
    terminal.press(&["y", "q"]);
    terminal.shows(&["ended with 0"]);
    assert_eq!(pending(&lab, 1)[0]["arguments"]["address"], 2);
}

#[test]
fn long_arguments_must_be_read_to_their_end() {
    let lab = Lab::default();
    let mut client = session_on(&lab, "none", ASKING);
    let data = format!("{} THE-CATCH", "9".repeat(2000));
    let call = client.start_call("write_memory", json!({"data": data}));
    let terminal = Terminal::top(&lab, 80, 24);
    terminal.shows(&["Awaiting approval: 1"]);
    terminal.press(&["Enter"]);
    terminal.shows(&["more lines first"]);
    terminal.press(&["y", "NPage", "NPage", "NPage"]);
    terminal.shows(&[ARMED, "THE-CATCH"]);
    terminal.press(&["n"]);
    assert!(!wire::succeeded(&client.response(call)));
}

#[test]
fn hostile_text_stays_text_at_any_size() {
    let lab = Lab::default();
    install_log_v1(&lab);
    let _scene = hostile_session(&lab);
    let terminal = Terminal::top(&lab, 200, 60);
    terminal.shows(&["Awaiting approval: 2", r"\u{1b}[2J\nFORGED<i> (PID"]);
    terminal.press(&["Enter"]);
    let screen = terminal.shows(&[ARMED, r"askx\u{1b}[2J\u{1b}]0;owned"]);
    let framed = |line: &str| line.starts_with(['│', '┌', '└']) && line.ends_with(['│', '┐', '┘']);
    assert!(screen.lines().take(59).all(framed), "{screen}");
    assert!(
        !terminal
            .tmux(&["display", "-p", "#{pane_title}"])
            .contains("owned")
    );

    terminal.tmux(&["resize-window", "-x", "12", "-y", "3"]);
    terminal.shows(&["┌ Approve"]);
    terminal.tmux(&["resize-window", "-x", "80", "-y", "24"]);
    terminal.press(&["C-c"]);
    terminal.shows(&["ended with 0"]);
}
