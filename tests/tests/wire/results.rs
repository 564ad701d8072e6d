//! Caps on results, redaction, and leaving refused tools out of the list.

use guard_tests::Lab;
use guard_tests::wire::Transport::{Stdio, Streamable};
use guard_tests::wire::{
    self, ALLOW_ALL, Pairing, call, modern, notification, refusing_rule, request, succeeded, text,
};
use serde_json::{Value, json};

const POLICY: &str = r#"{"version": "1", "default": "allow",
  "tools": {"capped": {"max_result_size": "2KiB", "redact_results": true}},
  "resources": {"*": {"redact_results": true}}}"#;

fn leaky() -> Value {
    let text = format!("API_KEY=hush\n{}", "a line of the stack\n".repeat(500));
    json!({"content": [{"type": "text", "text": text}]})
}

#[track_caller]
fn assert_filtered(result: &Value) {
    let whole = result.to_string();
    assert!(whole.len() <= 2048 && !whole.contains("hush"), "{whole}");
    assert!(whole.contains("API_KEY=[redacted]") && whole.contains("max_result_size of 2048"));
}

#[test]
fn only_the_named_tool_is_cut_and_redacted() {
    Pairing::each(|pairing| {
        let client = &mut pairing.session(POLICY).client;
        let script = json!({"result": leaky()});
        let filtered = client.call("capped", script.clone());
        assert!(succeeded(&filtered));
        assert_filtered(&filtered["result"]);
        assert_eq!(client.call("other", script)["result"], leaky());
    });
}

#[test]
fn results_are_untouched_by_default_and_while_observing() {
    for (policy, flags) in [(ALLOW_ALL, &[][..]), (POLICY, &["--observe"])] {
        let lab = Lab::default();
        let mut client = wire::session(&lab, policy, flags);
        let answer = client.call("capped", json!({"result": leaky()}));
        assert_eq!(answer["result"], leaky());
    }
}

#[test]
fn a_result_of_no_known_form_is_redacted_all_the_same() {
    let lab = Lab::default();
    let script = json!({"result": {"output": "API_KEY=hush"}});
    let answer = wire::session(&lab, POLICY, &[]).call("capped", script);
    assert_eq!(answer["result"]["output"], "API_KEY=[redacted]");
}

#[test]
fn a_resource_is_redacted() {
    let lab = Lab::default();
    let contents = |text| json!({"contents": [{"uri": "file:///.env", "text": text}]});
    let params = json!({"uri": "file:///.env", "result": contents("TOKEN=hush")});
    let answer = wire::session(&lab, POLICY, &[]).request("resources/read", params);
    assert_eq!(answer["result"], contents("TOKEN=[redacted]"));
}

#[test]
fn a_task_is_no_way_round() {
    Pairing::among(&[Stdio, Streamable], &[Stdio, Streamable], |pairing| {
        let client = &mut pairing.session(POLICY).client;
        for tool in ["capped", "other"] {
            let created = json!({"task": {"taskId": tool, "status": "working", "ttl": null}});
            client.call(tool, json!({"result": created}));
        }
        let mut fetch = |task: &str| {
            let params = json!({"taskId": task, "result": leaky()});
            client.request("tasks/result", params)["result"].take()
        };
        assert_filtered(&fetch("capped"));
        assert_filtered(&fetch("from before the guard started"));
        assert_eq!(fetch("other"), leaky());

        let state = json!({"taskId": "capped", "status": "completed", "result": leaky()});
        let poll = json!({"taskId": "capped", "result": state});
        let polled = client.exchange(&modern(request(9, "tasks/get", poll)));
        assert_filtered(&polled["result"]["result"]);
        let pushed = json!({"emit": [notification("notifications/tasks", state)]});
        client.send(&call(10, "other", pushed));
        assert_filtered(&client.notified("notifications/tasks")["params"]["result"]);
    });
}

#[test]
fn a_result_that_cannot_be_cut_is_withheld_and_the_agent_knows_that_the_call_ran() {
    let lab = Lab::default();
    let symbols: Value = (0..999).map(|n| (format!("symbol{n}"), n)).collect();
    let script = json!({"result": {"content": [], "structuredContent": symbols}});
    let answer = wire::session(&lab, POLICY, &[]).call("capped", script);
    assert_eq!(refusing_rule(&answer), Some("(result)"));
    assert!(text(&answer).contains("The call was made"));
}

#[test]
fn a_tool_that_leaves_the_list_is_still_refused_with_its_reason() {
    let policy = r#"{"version": "1", "default": "deny", "hide_denied": true,
      "tools": {"read_memory": {}, "write_memory": {"action": "deny", "reason": "Only look."}}}"#;
    let lab = Lab::default();
    let mut client = wire::session(&lab, policy, &[]);
    assert_eq!(client.tools(), ["read_memory"]);
    assert!(text(&client.call("write_memory", json!({}))).contains("Only look."));
    let mut control = wire::session(&lab, &policy.replace("true", "false"), &[]);
    assert_eq!(control.tools(), ["echo", "read_memory", "write_memory"]);
}
