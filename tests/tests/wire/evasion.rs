//! Ways round a limit or a rule that the protocol itself offers.

use std::io::{Read, Write};
use std::net::TcpStream;

use guard_tests::operator::add_grant;
use guard_tests::operator::{self, ASKING};
use guard_tests::wire::Transport::{Sse, Stdio, Streamable};
use guard_tests::wire::{
    self, ALLOW_ALL, Pairing, Reply, Rig, call, modern, notification, refusing_rule, request,
    succeeded, text,
};
use guard_tests::{Lab, PATIENCE, wait_for};
use serde_json::{Value, json};

const LIMITED: &str = r#"{"version": "1", "default": "allow", "tools": {
  "capped": {"rate_limit": "1/hour"}, "brief": {"deadline": "1s"},
  "single": {"limits": [{"concurrent": 1}]}}}"#;

fn cancel(id: u64) -> Value {
    notification("notifications/cancelled", json!({"requestId": id}))
}

fn listening(lab: Lab) -> Rig {
    Pairing::new(Streamable, Stdio).start(lab, ALLOW_ALL, &[], &[])
}

/// Sends all of a stateless call but its last byte, `}`, once the guard has accepted its head.
fn half_sent(rig: &Rig, token: &str, padding: usize) -> TcpStream {
    let body = modern(call(1, "half", json!({"padding": "x".repeat(padding)}))).to_string();
    let mut stream = TcpStream::connect(rig.http().address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let head = format!(
        "POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n\
         authorization: Bearer {token}\r\nmcp-protocol-version: {}\r\nmcp-method: tools/call\r\n\
         mcp-name: half\r\nexpect: 100-continue\r\ncontent-length: {}\r\n\r\n",
        wire::MODERN,
        body.len()
    );
    stream.write_all(head.as_bytes()).unwrap();
    let mut go_on = [0; 25];
    stream.read_exact(&mut go_on).unwrap();
    assert_eq!(&go_on, b"HTTP/1.1 100 Continue\r\n\r\n");
    let most = body.strip_suffix('}').unwrap();
    stream.write_all(most.as_bytes()).unwrap();
    stream
}

#[test]
fn a_cancelled_or_expired_id_is_reserved_until_its_answer_comes() {
    Pairing::each(|pairing| {
        let Rig { client, lab, .. } = &mut pairing.session(LIMITED);
        let failing = json!({"wait_for": lab.path("go"), "fail": "rpc"});
        client.send(&call(1, "slow", failing.clone()));
        wire::arrival(lab, |message| message["id"] == 1);
        client.send(&cancel(1));
        assert!(text(&client.exchange(&call(2, "brief", failing))).contains("deadline"));
        for id in [1, 2] {
            let reused = client.exchange(&call(id, "capped", json!({})));
            assert_eq!(reused["error"]["code"], -32600, "{reused}");
        }
        lab.write("go", "");
        if pairing.server != Streamable {
            wait_for("the id to be free", || {
                succeeded(&client.exchange(&call(1, "echo", json!({})))).then_some(())
            });
        }
        assert!(!wire::called(lab).contains(&"capped".into()));
    });
}

#[test]
fn an_error_that_could_be_another_requests_earns_no_refund() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, LIMITED, &[]);
    for id in [1, 1_u64 << 53] {
        let failed = client.exchange(&call(id, "capped", json!({"fail": "rpc"})));
        assert_eq!(text(&failed), "scripted failure");
    }
    assert!(refusing_rule(&client.call("capped", json!({}))).is_some());
}

#[test]
fn a_cancelled_call_keeps_its_concurrent_slot_while_the_server_works() {
    Pairing::among(&[Stdio, Streamable, Sse], &[Stdio, Sse], |pairing| {
        let Rig { client, lab, .. } = &mut pairing.session(LIMITED);
        client.send(&call(1, "single", json!({"wait_for": lab.path("go")})));
        wire::arrival(lab, |message| message["id"] == 1);
        client.send(&cancel(1));
        wire::arrival(lab, |message| *message == cancel(1));
        assert!(refusing_rule(&client.call("single", json!({}))).is_some());
        lab.write("go", "");
        operator::logged(lab, "result", |result| result["outcome"] == "cancelled");
        assert!(succeeded(&client.call("single", json!({}))));
    });
}

#[test]
fn a_method_is_judged_without_an_id_too() {
    let entries = json!({"vendor/ok": {}, "vendor/kill": {"action": "deny"},
        "notifications/kill": {"action": "deny"}});
    let policy = json!({"version": "1", "default": "deny", "tools": {"echo": {}},
        "methods": entries, "server_requests": entries});
    let denied = ["vendor/kill", "notifications/kill", "vendor/unlisted"];
    let allowed = ["notifications/other", "vendor/ok"];
    let notices = denied.iter().chain(&allowed);
    let notices: Vec<_> = notices.map(|name| notification(name, json!({}))).collect();
    // A server's unlisted event still reaches the client.
    for (policy, up, down) in [(&*policy.to_string(), 3, 2), (ALLOW_ALL, 0, 0)] {
        let lab = Lab::default();
        let mut client = wire::session(&lab, policy, &[]);
        notices.iter().for_each(|notice| client.send(notice));
        assert!(succeeded(&client.call("echo", json!({"emit": notices}))));
        let received = wire::received(&lab);
        assert_eq!(&received[2..received.len() - 1], &notices[up..]);
        assert_eq!(client.skipped(), &notices[down..]);
        client.close();
        let mut refused = operator::events(&lab, "call");
        refused.retain(|call| call["decision"] == "deny");
        assert_eq!(refused.len(), up + down);
    }
}

#[test]
fn one_grants_unfinished_bodies_do_not_hold_up_another() {
    let lab = Lab::default();
    let [ada, bob] = ["ada", "bob"].map(|name| add_grant(&lab, &[name]));
    let rig = listening(lab);
    let _unfinished = [(); 8].map(|()| half_sent(&rig, &ada, 300_000));
    let bob = rig.http().with_token(&bob).session();
    let large = call(1, "echo", json!({"padding": "x".repeat(300_000)}));
    assert!(succeeded(&bob.post(&large).message()));
}

#[test]
fn large_calls_that_run_long_do_not_hold_up_the_next() {
    let rig = listening(Lab::default());
    let session = rig.http().session().with("accept", "application/json");
    let large = json!({"hang": true, "padding": "x".repeat(300_000)});
    let start = |id| session.start_post(call(id, "slow", large.clone()).to_string().as_bytes());
    let running: Vec<_> = (0..9).map(start).collect();
    wait_for("every call", || {
        (wire::called(&rig.lab).len() == running.len()).then_some(())
    });
}

#[test]
fn calls_that_wait_for_approval_have_a_budget_in_bytes() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ASKING, &["--max-message-size", "2MiB"]);
    let params = json!({"name": "write_memory", "arguments": {"address": "0x1", "data": "90"},
        "_meta": {"padding": "x".repeat(1_500_000)}});
    let padded = |id: u64| request(id, "tools/call", params.clone());
    (1..=3).for_each(|id| client.send(&padded(id)));
    assert!(text(&client.response(3)).contains("wait for a decision"));
    assert!(succeeded(&client.call("echo", json!({}))));
    (1..=2).for_each(|id| client.send(&cancel(id)));
    let large = json!({"result": {}, "padding": "x".repeat(1_500_000)});
    wait_for("the budget to be given back", || {
        succeeded(&client.call("echo", large.clone())).then_some(())
    });
}

#[test]
fn a_request_that_is_finished_after_its_grant_was_removed_is_refused() {
    let lab = Lab::default();
    let tokens = ["ada", "bob"].map(|name| add_grant(&lab, &[name]));
    let rig = listening(lab);
    let streams = tokens.map(|token| half_sent(&rig, &token, 0));
    operator::output(&rig.lab, &["grants", "remove", "ada"]);
    let statuses = streams.map(|mut stream| {
        stream.write_all(b"}").unwrap();
        Reply::read(stream).status
    });
    assert_eq!(statuses, [401, 200]);
    assert_eq!(wire::called(&rig.lab), ["half"]);
}
