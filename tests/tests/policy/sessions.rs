//! Each dialect in front of a server, and the ways past Intercept's rules.

use guard_tests::{Lab, wire};
use serde_json::json;

use crate::{policy, successes};

const HOSTED: &str = r#"{
  "version": "1",
  "default": "deny",
  "tools": {
    "patch": {"limits": [{"counter": "patches", "window": "minute", "max": 10, "scope": "grant"}]}
  }
}"#;

#[test]
fn ten_calls_a_minute_pass_across_a_restart() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, HOSTED, &[]);
    assert_eq!(successes(&mut client, "patch", 6), 6);
    assert_eq!(
        wire::refusing_rule(&client.call("other", json!({}))),
        Some("(default deny)")
    );
    client.close();

    let mut client = wire::session(&lab, HOSTED, &[]);
    assert_eq!(successes(&mut client, "patch", 4), 4);
    let refusal = client.call("patch", json!({}));
    assert_eq!(
        wire::refusing_rule(&refusal),
        Some("/tools/patch/limits/patches")
    );
    assert!(wire::text(&refusal).contains("Retry in"), "{refusal}");
    assert_eq!(wire::called(&lab), ["patch"; 10]);
}

#[test]
fn what_slips_past_intercept_never_reaches_the_server() {
    let strict = policy(
        "'*': {rules: [{rate_limit: 99/day}]},
         kill: {rules: [{name: not init, conditions: [{path: args.pid, op: not_in, value: [1]}]}]},
         read: {rules: [{name: bytes, conditions: [{path: state.read.n, op: lte, value: 99}],
                         state: {counter: n, window: day, increment_from: args.size}}]},
         write: {deny_if: [{name: frozen, conditions: []}]}",
    );
    let requests = [
        (wire::call(1, "read", json!({"size": -100})), "bytes"),
        (wire::call(2, "read", json!({"size": 0.9})), "bytes"),
        (wire::call(3, "write", json!({})), "frozen"),
        (wire::call(4, "*", json!({})), "(default deny)"),
        (wire::call(5, "kill", json!({"pid": [1]})), "not init"),
        (wire::call(6, "kill", json!({"pid": "0x1"})), "not init"),
        (
            wire::request(7, "resources/read", json!({"uri": "file:///a"})),
            "(default deny)",
        ),
        (
            wire::request(8, "prompts/get", json!({"name": "p"})),
            "(default deny)",
        ),
    ];
    for (policy, refuses) in [(strict.as_str(), true), (wire::ALLOW_ALL, false)] {
        let lab = Lab::default();
        let mut client = wire::session(&lab, policy, &[]);
        for (request, rule) in &requests {
            let response = client.exchange(request);
            assert_eq!(
                wire::refusing_rule(&response),
                refuses.then_some(*rule),
                "{response}"
            );
            assert_eq!(wire::received(&lab).contains(request), !refuses);
        }
        assert!(wire::succeeded(&client.call("kill", json!({"pid": 2}))));
        assert!(client.request("ping", json!({}))["result"].is_object());
    }
}

#[test]
fn a_misspelt_key_launches_nothing() {
    let lab = Lab::default();
    let mut command = wire::run(&lab, &policy("t: {rulez: [{action: deny}]}"));
    let output = command.arg("--").args(wire::server(&lab)).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("did you mean `rules`?"));
    assert!(!wire::record(&lab).exists());
}

#[test]
fn a_damaged_counter_file_refuses_only_limited_calls_and_can_be_removed() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, &policy("t: {rate_limit: 2/day}, free: {}"), &[]);
    let file = lab.write("state/counters.db", "not a database ".repeat(100));
    let refusal = client.call("t", json!({}));
    assert_eq!(wire::refusing_rule(&refusal), Some("(store)"));
    client.stderr_line("counters.db is damaged");
    assert_eq!(successes(&mut client, "free", 1), 1);
    std::fs::remove_file(file).unwrap();
    assert_eq!(successes(&mut client, "t", 3), 2);
    assert_eq!(wire::called(&lab), ["free", "t", "t"]);
}
