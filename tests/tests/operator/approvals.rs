//! A call that needs approval waits for the operator, and for nobody else.

use guard_tests::operator::{self, ASKING, decide, pending};
use guard_tests::wire::{self, Client};
use guard_tests::{Lab, wait_for};
use serde_json::{Value, json};

fn patch() -> Value {
    json!({"address": "0x401000", "data": "90"})
}

/// Starts the patch, has the operator give `verdict`, and returns the response.
fn answered(lab: &Lab, client: &mut Client, verdict: &str, flags: &[&str]) -> Value {
    let call = client.start_call("write_memory", patch());
    decide(lab, verdict, flags);
    client.response(call)
}

#[test]
fn waits_without_blocking_others_and_passes_once() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ASKING, &[]);
    let call = client.start_call("write_memory", patch());
    let waiting = &pending(&lab, 1)[0];
    assert_eq!(waiting["arguments"], patch());
    assert_eq!(waiting["reason"], "It changes the program.");
    assert!(wire::succeeded(&client.call("echo", json!({}))));
    assert_eq!(wire::called(&lab), ["echo"]);

    let id = decide(&lab, "approve", &[]);
    assert!(wire::succeeded(&client.response(call)));
    let denied = answered(&lab, &mut client, "deny", &[]);
    assert!(wire::text(&denied).contains("The operator denied this call."));
    assert_eq!(wire::called(&lab), ["echo", "write_memory"]);

    let of_the_first = |record: &Value| record["approval"] == *id || record["id"] == *id;
    let story: Vec<_> = operator::records(&lab)
        .into_iter()
        .filter(of_the_first)
        .collect();
    assert_eq!(story[0]["decision"], "ask");
    assert_eq!(story[1]["verdict"], "approved");
    assert_eq!(story[1]["uid"], nix::unistd::geteuid().as_raw());
    assert_eq!(story[2]["decision"], "allow");
    assert_eq!(operator::run(&lab, &["approvals", "approve", &id]).code, 2);
}

#[test]
fn a_time_out_denies() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, &format!("{ASKING}approvals: {{timeout: 1s}}"), &[]);
    let refused = client.call("write_memory", patch());
    assert!(
        wire::text(&refused).contains("none came within 1s"),
        "{refused}"
    );
    assert!(wire::called(&lab).is_empty());
    assert_eq!(operator::events(&lab, "approval")[0]["verdict"], "expired");
    pending(&lab, 0);
}

#[test]
fn an_approval_for_a_period_covers_equal_calls_only() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ASKING, &[]);
    assert!(wire::succeeded(&answered(
        &lab,
        &mut client,
        "approve",
        &["--for", "1h"]
    )));
    let reordered = json!({"data": "90", "address": "0x401000"});
    assert!(wire::succeeded(&client.call("write_memory", reordered)));
    client.start_call("write_memory", json!({"address": "0x401000", "data": "cc"}));
    assert_eq!(pending(&lab, 1)[0]["arguments"]["data"], "cc");
    assert_eq!(wire::called(&lab).len(), 2);
}

#[test]
fn an_approval_for_a_period_runs_out() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ASKING, &[]);
    answered(&lab, &mut client, "approve", &["--for", "1s"]);
    std::thread::sleep(std::time::Duration::from_millis(1100));
    client.start_call("write_memory", patch());
    pending(&lab, 1);
}

#[test]
fn a_client_that_gave_up_can_retry_once() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ASKING, &[]);
    let call = client.start_call("write_memory", patch());
    assert_eq!(pending(&lab, 1)[0]["waiting"], true);
    client.send(&wire::notification(
        "notifications/cancelled",
        json!({"requestId": call}),
    ));
    wait_for("the call to be withdrawn", || {
        (pending(&lab, 1)[0]["waiting"] == false).then_some(())
    });
    decide(&lab, "approve", &[]);
    client.request("ping", json!({}));
    assert!(wire::called(&lab).is_empty());

    assert!(wire::succeeded(&client.call("write_memory", patch())));
    assert!(!wire::succeeded(&answered(&lab, &mut client, "deny", &[])));
    assert_eq!(wire::called(&lab), ["write_memory"]);
}

#[test]
fn of_two_equal_calls_the_retry_gets_the_one_approval() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ASKING, &[]);
    let calls = [(); 2].map(|()| client.start_call("write_memory", patch()));
    wait_for("both to wait", || {
        (operator::tool_calls(&lab).len() == 2).then_some(())
    });
    decide(&lab, "approve", &[]);
    let passed = calls.map(|call| wire::succeeded(&client.response(call)));
    assert_eq!(passed, [false, true]);
    assert_eq!(wire::called(&lab), ["write_memory"]);
}

#[test]
fn a_policy_that_changed_meanwhile_has_the_last_word() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ASKING, &[]);
    let call = client.start_call("write_memory", patch());
    pending(&lab, 1);
    lab.write("policy.json", ASKING.replace("require_approval", "deny"));
    operator::output(&lab, &["reload"]);
    decide(&lab, "approve", &[]);
    assert!(wire::refusing_rule(&client.response(call)).is_some());
    assert!(wire::called(&lab).is_empty());
}

#[test]
fn an_approval_lifts_no_limit() {
    let lab = Lab::default();
    let policy = format!("{ASKING}all_tools: {{rate_limit: 1/hour}}");
    let mut client = wire::session(&lab, &policy, &[]);
    assert!(wire::succeeded(&client.call("echo", json!({}))));
    let refused = answered(&lab, &mut client, "approve", &[]);
    assert!(wire::text(&refused).contains("Retry in"), "{refused}");
    assert_eq!(wire::called(&lab), ["echo"]);
}

#[test]
fn the_queue_is_bounded_in_length_and_size() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ASKING, &[]);
    let huge = client.call("write_memory", json!({"data": "9".repeat(300_000)}));
    assert!(wire::text(&huge).contains("too large"));
    for address in 0..32 {
        client.start_call("write_memory", json!({"address": address}));
    }
    pending(&lab, 32);
    assert!(wire::text(&client.call("write_memory", patch())).contains("too many"));
}

#[test]
fn observing_forwards_and_logs_what_it_would_stop() {
    let lab = Lab::default();
    let policy = format!("{ASKING}  echo: {{rate_limit: 1/hour}}");
    let mut client = wire::session(&lab, &policy, &["--observe"]);
    let tools = ["write_memory", "shell", "echo", "echo"];
    for tool in tools {
        assert!(wire::succeeded(&client.call(tool, json!({}))));
    }
    assert_eq!(wire::called(&lab), tools);
    let calls = operator::tool_calls(&lab);
    let decisions: Vec<_> = calls.iter().map(|call| &call["decision"]).collect();
    assert_eq!(decisions, ["observe", "observe", "allow", "observe"]);
    assert!(operator::output(&lab, &["status"]).contains("observing only"));
}
