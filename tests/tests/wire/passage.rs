//! Allowed traffic passes as if the guard were not there.

use guard_tests::wire::{self, ALLOW_ALL, Pairing, call, notification, request, succeeded, text};
use guard_tests::{Lab, operator};
use serde_json::json;

use crate::faults::{GUARDED, names};

#[test]
fn bytes_pass_unchanged_in_both_directions() {
    Pairing::each(|pairing| {
        let mut rig = pairing.session(ALLOW_ALL);
        let answer = r#"{ "result":{"z":1.50,"a":18446744073709551616,"s":"\u00e9\ud800"},"x":[],"id":"\u0061","jsonrpc":"2.0"}"#;
        let event = r#"{"jsonrpc":"2.0","method":"x64dbg/stateChange","params":{"Name":1e2}}"#;
        let sent = format!(
            r#"{{"vendor":{{"k":1.0}},"params":{{"name":"e\u0063ho","arguments":{{"raw":{},"emit":[{}]}}}}, "method":"tools/call","id":"\u0061","jsonrpc":"2.0"}}"#,
            json!(answer),
            json!(event)
        );
        rig.client.send_line(&sent);
        let mut lines = [rig.client.receive_line(), rig.client.receive_line()];
        // A notification that names no request may take the side stream, and arrive second.
        lines.sort();
        assert_eq!(lines, [answer, event]);
        rig.client.send_line(event);
        wire::arrival(&rig.lab, |message| {
            message["method"] == "x64dbg/stateChange"
        });
        let reached = std::fs::read_to_string(wire::record(&rig.lab)).unwrap();
        assert_eq!(reached.lines().skip(2).collect::<Vec<_>>(), [&sent, event]);
    });
}

#[test]
fn every_legacy_revision_is_negotiated_and_reads_a_refusal() {
    Pairing::each(|pairing| {
        for revision in ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"] {
            let client = &mut pairing.start(Lab::default(), GUARDED, &[], &[]).client;
            assert_eq!(
                client.initialize_as(revision)["result"]["protocolVersion"],
                revision
            );
            assert_eq!(client.call("denied", json!({}))["result"]["isError"], true);
            assert!(succeeded(&client.call("echo", json!({}))));
        }
    });
}

#[test]
fn progress_arrives_before_its_answer() {
    Pairing::each(|pairing| {
        let client = &mut pairing.session(ALLOW_ALL).client;
        let progress = notification(
            "notifications/progress",
            json!({"progressToken": "t", "progress": 1}),
        );
        let mut request = call(1, "echo", json!({"emit": [progress]}));
        request["params"]["_meta"] = json!({"progressToken": "t"});
        client.send(&request);
        assert_eq!(client.receive(), progress);
        assert!(succeeded(&client.receive()));
    });
}

#[test]
fn a_page_that_filtering_empties_keeps_its_cursor() {
    Pairing::each(|pairing| {
        let pages = ["--tools", "write_memory,denied", "--page", "1"];
        let client = &mut pairing.start(Lab::default(), GUARDED, &[], &pages).client;
        client.initialize();
        let first = client.request("tools/list", json!({}));
        assert_eq!(first["result"], json!({"tools": [], "nextCursor": "1"}));
        assert_eq!(
            names(&client.request("tools/list", json!({"cursor": "1"}))),
            ["denied"]
        );
    });
}

#[test]
fn a_reload_is_announced_as_the_handshake_promised() {
    Pairing::each(|pairing| {
        let mut rig = pairing.start(Lab::default(), ALLOW_ALL, &[], &[]);
        let capabilities = &rig.client.initialize()["result"]["capabilities"];
        assert_eq!(capabilities["tools"], json!({"listChanged": true}));
        assert_eq!(rig.client.tools().len(), 3);
        rig.lab.write("policy.json", GUARDED);
        assert_eq!(operator::run(&rig.lab, &["reload"]).code, 0);
        rig.client.notified("notifications/tools/list_changed");
        assert_eq!(rig.client.tools(), ["echo", "read_memory"]);
    });
}

#[test]
fn a_servers_request_that_the_policy_refuses_never_reaches_the_client() {
    let policy = r#"{"version": "1", "default": "deny", "tools": {"ask": {}}}"#;
    Pairing::each(|pairing| {
        let client = &mut pairing.session(policy).client;
        let question = request("q", "sampling/createMessage", json!({}));
        let disguised = notification("sampling/createMessage", json!({}));
        client.start_call("ask", json!({"ask": question, "emit": [disguised]}));
        assert!(text(&client.receive()).contains("Refused by rule (default deny)"));
    });
}

#[test]
fn a_malformed_answer_to_a_servers_request_does_not_leave_it_waiting() {
    Pairing::each(|pairing| {
        let client = &mut pairing.session(ALLOW_ALL).client;
        let id = client.start_call("ask", json!({"ask": request("q", "roots/list", json!({}))}));
        client.notified("roots/list");
        client.send_line(r#"{"jsonrpc":"2.0","id":"q","result":{"a":1,"a":2}}"#);
        assert!(text(&client.response(id)).contains("answer was not forwarded"));
    });
}

#[test]
fn observing_forwards_and_lists_everything() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, GUARDED, &["--observe"]);
    assert_eq!(client.tools().len(), 3);
    assert!(succeeded(&client.call("denied", json!({}))));
}

#[test]
fn a_vendors_result_keeps_members_that_only_look_like_lists() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, GUARDED, &[]);
    let result = json!({"tools": ["gdb", {"version": 1}], "tasks": [1], "cacheScope": "public"});
    assert_eq!(
        client.request("vendor/info", json!({"result": result}))["result"],
        result
    );
}

#[test]
fn a_list_is_filtered_even_as_the_answer_to_another_request() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, GUARDED, &[]);
    let list = json!({"tools": [{"name": "echo"}, {"name": "write_memory"}]});
    assert_eq!(
        names(&client.request("ping", json!({"result": list}))),
        ["echo"]
    );
}
