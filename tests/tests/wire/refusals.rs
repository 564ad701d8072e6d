//! What a refused or malformed request gets, and that it never reaches the server.

use guard_tests::Lab;
use guard_tests::operator::events;
use guard_tests::wire::{
    self, Pairing, Rig, Transport, call, modern, refusing_rule, request, succeeded, text,
};
use serde_json::{Value, json};

const POLICY: &str = r#"{
  "version": "1", "default": "deny", "hide": ["secret"],
  "tools": {
    "echo": {},
    "write_memory": {"limits": [{"counter": "writes", "window": "minute", "max": 10, "scope": "grant"}]}
  }
}"#;

#[test]
fn the_eleventh_call_is_refused_and_a_restart_does_not_reset_the_count() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, POLICY, &[]);
    for _ in 0..10 {
        assert!(succeeded(&client.call("write_memory", json!({}))));
    }
    let refusal = client.call("write_memory", json!({}));
    assert_eq!(refusal["result"]["isError"], true);
    let rule = refusing_rule(&refusal).unwrap();
    assert!(rule.contains("writes") && text(&refusal).contains(rule));
    assert!(text(&refusal).contains("Retry in "), "{refusal}");
    let wait = refusal["result"]["_meta"]["guard/refusal"]["retryAfterMs"].as_u64();
    assert!(wait.is_some_and(|wait| wait > 0), "{refusal}");
    assert!(client.close().success());

    let mut client = wire::session(&lab, POLICY, &[]);
    assert_eq!(
        refusing_rule(&client.call("write_memory", json!({}))),
        Some(rule)
    );
    assert_eq!(wire::called(&lab).len(), 10);
}

#[test]
fn a_refusal_has_the_form_that_its_request_calls_for() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, POLICY, &[]);

    let legacy = client.call("unlisted", json!({}));
    assert_eq!(refusing_rule(&legacy), Some("(default deny)"));
    assert_eq!(legacy["result"].get("resultType"), None);
    assert_eq!(legacy["result"].get("structuredContent"), None);

    let stateless = client.exchange(&modern(call(1, "unlisted", json!({}))));
    assert_eq!(stateless["result"]["resultType"], "complete");
    assert_eq!(stateless["result"]["isError"], true);

    let task = client.request("tools/call", json!({"name": "unlisted", "task": {}}));
    let resource = client.request("resources/read", json!({"uri": "file:///etc/passwd"}));
    let prompt = client.request("prompts/get", json!({"name": "p"}));
    let vendor = client.request("vendor/attach", json!({}));
    let uris = json!({"notifications": {"resourceSubscriptions": ["file:///a"]}});
    let listen = client.exchange(&modern(request(2, "subscriptions/listen", uris)));
    for refusal in [task, resource, prompt, vendor, listen] {
        assert_eq!(refusal["error"]["code"], -31001, "{refusal}");
        assert_eq!(refusing_rule(&refusal), Some("(default deny)"));
    }

    let hidden = client.call("secret", json!({}))["result"].to_string();
    assert_eq!(
        hidden.replace("secret", "unlisted"),
        legacy["result"].to_string()
    );

    assert!(succeeded(&client.call("echo", json!({}))));
    assert_eq!(wire::received(&lab).len(), 3, "the handshake and one call");
}

#[test]
fn under_default_allow_a_hidden_tool_is_answered_as_unknown() {
    let lab = Lab::default();
    let policy = r#"{"version": "1", "default": "allow", "hide": ["secret"]}"#;
    assert_eq!(
        wire::session(&lab, policy, &[]).call("secret", json!({}))["error"],
        json!({"code": -32602, "message": "Unknown tool: secret"})
    );
}

#[test]
fn a_malformed_message_is_answered_logged_and_not_forwarded() {
    Pairing::each(send_malformed_messages);
}

fn send_malformed_messages(pairing: Pairing) {
    let Rig { client, lab, .. } = &mut pairing.session(wire::ALLOW_ALL);
    let with = |params: &str| {
        format!(r#"{{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{params}}}"#)
    };
    let arguments = |arguments: &str| with(&format!(r#"{{"name":"a","arguments":{arguments}}}"#));
    let deep = format!(r#"{{"a":{}{}}}"#, "[".repeat(200), "]".repeat(200));
    let cases = [
        ("not json".to_owned(), -32700, Value::Null),
        (arguments(r#"{"a":NaN}"#), -32700, Value::Null),
        (arguments("{}") + &arguments("{}"), -32700, Value::Null),
        ("[]".to_owned(), -32600, Value::Null),
        (format!("[{}]", arguments("{}")), -32600, Value::Null),
        (arguments("[]"), -32602, json!(7)),
        (arguments(r#"{"a":1e999}"#), -32600, json!(7)),
        (arguments(r#"{"a":{"b":1,"\u0062":2}}"#), -32600, json!(7)),
        (
            arguments(r#"{"pid":{"$serde_json::private::RawValue":"1"}}"#),
            -32600,
            json!(7),
        ),
        (arguments(&deep), -32600, json!(7)),
        (with(r#"{"name":"a","Name":"b"}"#), -32600, json!(7)),
        (with(r#"{"name":"a"},"Method":"ping""#), -32600, json!(7)),
        (
            with(r#"{"name":"a","arguments":{},"arguments":{}}"#),
            -32600,
            json!(7),
        ),
    ];
    for (line, code, id) in &cases {
        client.send_line(line);
        let answer = client.receive();
        assert_eq!(
            (&answer["error"]["code"], &answer["id"]),
            (&json!(code), id),
            "{line}"
        );
    }
    client.send_line(b"\"\xff\"");
    assert_eq!(client.receive()["error"]["code"], -32700);
    client.send(&wire::notification("tools/call", json!({"name": "no_id"})));
    if pairing.client == Transport::Streamable {
        assert!(text(&client.receive()).contains("needs an id"));
    }

    assert!(succeeded(&client.call("echo", json!({}))));
    assert_eq!(
        client.skipped(),
        [] as [Value; 0],
        "a notification gets no answer"
    );
    assert_eq!(wire::received(lab).len(), 3, "the handshake and one call");
    assert_eq!(events(lab, "malformed").len(), cases.len() + 2);
}

#[test]
fn a_carriage_return_cannot_hide_a_second_call_in_a_line() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, POLICY, &[]);
    let hidden = call(2, "unlisted", json!({}));
    client.send_line(format!(
        "{{\"x\":\r{hidden}\r,\"jsonrpc\":\"2.0\",\"id\":1,\"method\":\"ping\"}}\r"
    ));
    assert!(succeeded(&client.response(1)));
    assert!(!std::fs::read(wire::record(&lab)).unwrap().contains(&b'\r'));
}
