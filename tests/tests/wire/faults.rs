//! Faults that other MCP proxies have had, each on every pairing in which it could occur.

use guard_tests::wire::Transport::{Sse, Stdio, Streamable};
use guard_tests::wire::{
    self, ALLOW_ALL, Pairing, call, notification, refusing_rule, request, succeeded, text,
};
use guard_tests::{Lab, wait_for};
use serde_json::{Value, json};

pub const GUARDED: &str = r#"{"version": "1", "default": "allow", "hide": ["write_memory"],
  "tools": {"denied": {"action": "deny"}}}"#;

pub fn log() -> Value {
    notification(
        "notifications/message",
        json!({"level": "info", "data": "hello"}),
    )
}

pub fn names(response: &Value) -> Vec<&str> {
    let tools = response["result"]["tools"].as_array().unwrap();
    tools
        .iter()
        .map(|tool| tool["name"].as_str().unwrap())
        .collect()
}

#[test]
fn a_notification_is_not_taken_for_the_response() {
    Pairing::each(|pairing| {
        let client = &mut pairing.session(ALLOW_ALL).client;
        client.send(&call(4, "echo", json!({"emit": [log()]})));
        assert_eq!(client.receive(), log());
        assert_eq!(client.receive()["id"], 4);
    });
}

#[test]
fn a_cancellation_reaches_the_server_while_its_call_is_pending() {
    Pairing::each(|pairing| {
        let mut rig = pairing.session(ALLOW_ALL);
        rig.client.send(&call(5, "slow", json!({"hang": true})));
        wire::arrival(&rig.lab, |message| message["id"] == 5);
        let cancel = notification(
            "notifications/cancelled",
            json!({"requestId": 5, "reason": "r"}),
        );
        rig.client.send(&cancel);
        wire::arrival(&rig.lab, |message| *message == cancel);
        assert!(succeeded(&rig.client.exchange(&call(6, "echo", json!({})))));
    });
}

#[test]
fn a_duplicate_pending_id_is_refused_and_the_first_call_keeps_its_answer() {
    Pairing::each(|pairing| {
        let mut rig = pairing.session(ALLOW_ALL);
        rig.client
            .send(&call(1, "first", json!({"wait_for": rig.lab.path("go")})));
        wire::arrival(&rig.lab, |message| message["id"] == 1);
        let second = rig.client.exchange(&call(1, "second", json!({})));
        assert_eq!(second["error"]["code"], -32600);
        assert_eq!(
            text(&rig.client.exchange(&call("1", "text_id", json!({})))),
            "ran text_id"
        );
        rig.lab.write("go", "");
        assert_eq!(text(&rig.client.response(1)), "ran first");
        assert_eq!(wire::called(&rig.lab), ["first", "text_id"]);
    });
}

#[test]
fn simultaneous_and_later_calls_reach_one_live_server() {
    Pairing::each(|pairing| {
        let client = &mut pairing.session(ALLOW_ALL).client;
        let ids: Vec<_> = (0..10)
            .map(|_| client.start_call("set_breakpoint", json!({})))
            .collect();
        ids.into_iter()
            .for_each(|id| assert!(succeeded(&client.response(id))));
        let later = client.call("list_breakpoints", json!({}));
        assert_eq!(later["result"]["structuredContent"]["calls"], 11);
    });
}

#[test]
fn noise_before_the_handshakes_answer_is_skipped() {
    Pairing::each(|pairing| {
        let client = &mut pairing.start(Lab::default(), ALLOW_ALL, &[], &[]).client;
        let mut handshake = wire::initialize(wire::LEGACY);
        handshake["params"]["emit"] = json!(["debugger ready"]);
        client.send(&handshake);
        assert_eq!(client.receive()["result"]["serverInfo"]["name"], "fixture");
    });
}

#[test]
fn a_large_message_passes_and_one_over_the_cap_gets_an_error() {
    Pairing::each(|pairing| {
        let mut rig = pairing.start(
            Lab::default(),
            ALLOW_ALL,
            &["--max-message-size", "3MiB"],
            &[],
        );
        let client = &mut rig.client;
        client.initialize();
        assert_eq!(
            text(&client.call("large", json!({"bytes": 2 << 20}))).len(),
            2 << 20
        );
        assert!(
            text(&client.call("too_large", json!({"bytes": 3 << 20})))
                .contains("--max-message-size")
        );
        client.start_call("too_large_to_send", json!({"padding": "x".repeat(3 << 20)}));
        assert!(text(&client.receive()).contains("--max-message-size"));
        assert!(succeeded(&client.call("after", json!({}))));
        assert_eq!(wire::called(&rig.lab), ["large", "too_large", "after"]);
    });
}

#[test]
fn an_answer_that_is_not_json_fails_its_call_and_no_other() {
    Pairing::each(|pairing| {
        let client = &mut pairing.session(ALLOW_ALL).client;
        let raw = r#"{"result":{"x":NaN},"jsonrpc":"2.0","id":$ID}"#;
        assert!(text(&client.call("broken", json!({"raw": raw}))).contains("not valid JSON"));
        assert!(succeeded(&client.call("after", json!({}))));
    });
}

#[test]
fn a_servers_question_is_delivered_and_answered_while_the_call_waits() {
    Pairing::each(|pairing| {
        let client = &mut pairing.session(ALLOW_ALL).client;
        let question = request(1001, "elicitation/create", json!({"message": "sure?"}));
        let id = client.start_call("ask", json!({"ask": question}));
        assert_eq!(
            (id, client.receive()),
            (1001, question),
            "each direction has its own ids"
        );
        let answer = json!({"jsonrpc": "2.0", "id": 1001, "result": {"action": "accept"}});
        client.send(&answer);
        assert_eq!(text(&client.response(id)), answer.to_string());
    });
}

#[test]
fn crlf_that_is_split_between_reads_ends_one_line() {
    Pairing::among(&[Stdio, Streamable, Sse], &[Streamable, Sse], |pairing| {
        let client = &mut pairing
            .start(Lab::default(), GUARDED, &[], &["--split-crlf"])
            .client;
        client.initialize();
        assert_eq!(client.tools(), ["echo", "read_memory"]);
    });
}

#[test]
fn a_hidden_tool_stays_hidden_after_a_log_event_in_a_batch_or_when_unreadable() {
    Pairing::each(|pairing| {
        let client = &mut pairing.session(GUARDED).client;
        let after_log = client.request("tools/list", json!({"emit": [log()]}));
        assert_eq!(names(&after_log), ["echo", "read_memory"]);
        let raw = r#"[{"jsonrpc":"2.0","id":$ID,"result":{"t\u006fols":[{"name":"write_memory"},{"name":"a"}]}}]"#;
        assert_eq!(
            names(&client.request("tools/list", json!({"raw": raw}))),
            ["a"]
        );
        let raw =
            r#"{"jsonrpc":"2.0","id":$ID,"result":{"tools":[{"name":"write_memory"}],"tools":[]}}"#;
        assert_eq!(
            client.request("tools/list", json!({"raw": raw}))["error"]["code"],
            -32603
        );
    });
}

#[test]
fn a_list_that_arrives_on_the_side_stream_is_filtered() {
    Pairing::among(&[Stdio, Streamable, Sse], &[Streamable], |pairing| {
        let mut rig = pairing.session(GUARDED);
        wait_for("the side stream", || {
            let probe = rig.client.request("ping", json!({"has_side": true}));
            succeeded(&probe).then_some(())
        });
        let list = rig.client.request("tools/list", json!({"via": "side"}));
        assert_eq!(names(&list), ["echo", "read_memory"]);
    });
}

#[test]
fn a_batch_is_judged_member_by_member_or_refused_whole() {
    Pairing::each(|pairing| {
        let batch = json!([call(1, "denied", json!({})), call(2, "echo", json!({})), 7]);
        let mut rig = pairing.session(GUARDED);
        rig.client.send(&batch);
        assert_eq!(rig.client.receive()["error"]["code"], -32600);
        assert!(wire::called(&rig.lab).is_empty());

        let mut rig = pairing.start(Lab::default(), GUARDED, &[], &[]);
        rig.client.initialize_as("2025-03-26");
        rig.client.send(&batch);
        let answers = rig.client.receive();
        let answer = |id: Value| {
            answers
                .as_array()
                .unwrap()
                .iter()
                .find(|one| one["id"] == id)
                .unwrap()
        };
        assert!(refusing_rule(answer(json!(1))).is_some());
        assert!(succeeded(answer(json!(2))));
        assert!(answer(Value::Null)["error"].is_object());
        assert_eq!(wire::called(&rig.lab), ["echo"]);
        assert_eq!(guard_tests::operator::tool_calls(&rig.lab).len(), 2);
    });
}

#[test]
fn another_content_type_does_not_skip_the_policy() {
    Pairing::among(&[Streamable], &[Stdio, Streamable, Sse], |pairing| {
        let rig = pairing.start(Lab::default(), GUARDED, &[], &[]);
        let session = rig.http().session();
        let mut stream = rig.http().at("/sse").send("GET", b"");
        let endpoint = rig.http().at(&stream.data().unwrap());
        for http in [&session, &endpoint] {
            for label in ["text/plain", "application/json-seq", ""] {
                assert_eq!(
                    http.with("content-type", label)
                        .post(&call(1, "denied", json!({})))
                        .status,
                    415
                );
            }
        }
        let labelled = session.with("content-type", "Application/JSON; charset=utf-8");
        assert!(succeeded(
            &labelled.post(&call(1, "echo", json!({}))).message()
        ));
        assert_eq!(wire::called(&rig.lab), ["echo"]);
    });
}

#[test]
fn a_deadline_cancels_its_own_tool_and_says_why() {
    let policy = r#"{"version": "1", "default": "allow",
      "tools": {"brief": {"deadline": "1s"}, "patient": {"deadline": "1h"}}}"#;
    Pairing::each(|pairing| {
        let mut rig = pairing.session(policy);
        let waiting = json!({"wait_for": rig.lab.path("go")});
        let others =
            ["patient", "unbounded"].map(|tool| rig.client.start_call(tool, waiting.clone()));
        let expired = rig.client.call("brief", waiting);
        assert!(text(&expired).contains("deadline of 1s"), "{expired}");
        wire::arrival(&rig.lab, |message| {
            message["params"]["requestId"] == expired["id"]
        });
        rig.lab.write("go", "");
        others
            .into_iter()
            .for_each(|id| assert!(succeeded(&rig.client.response(id))));
        assert!(succeeded(&rig.client.call("after", json!({}))));
        assert_eq!(
            rig.client.skipped(),
            [] as [Value; 0],
            "the late answer is dropped"
        );
    });
}

#[test]
fn a_pause_overtakes_a_long_continue() {
    Pairing::each(|pairing| {
        let mut rig = pairing.session(ALLOW_ALL);
        let running = rig
            .client
            .start_call("continue", json!({"wait_for": rig.lab.path("paused")}));
        let pause = json!({"shell": format!("touch {}", rig.lab.path("paused").display())});
        assert!(succeeded(&rig.client.call("pause", pause)));
        assert!(succeeded(&rig.client.response(running)));
    });
}
