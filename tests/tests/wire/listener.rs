//! The HTTP listener: its safe defaults, its sessions and its limits.

use std::net::TcpStream;

use guard_tests::wire::Transport::{Sse, Stdio, Streamable};
use guard_tests::wire::{
    self, ALLOW_ALL, Client, Http, Pairing, Reply, Rig, Upstream, call, succeeded, text,
};
use guard_tests::{Lab, operator, wait_for};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::ends::exists;
use crate::faults::log;

fn listening(flags: &[&str]) -> Rig {
    Pairing::new(Streamable, Stdio).start(Lab::default(), ALLOW_ALL, flags, &[])
}

fn server_of(session: &Http) -> String {
    let answer = session.post(&call(1, "echo", json!({}))).message();
    answer["result"]["structuredContent"]["pid"]
        .as_u64()
        .unwrap()
        .to_string()
}

#[test]
fn foreign_hosts_and_origins_are_refused() {
    let rig = listening(&[
        "--allow-host",
        "lab.test",
        "--allow-origin",
        "https://app.test",
    ]);
    let probe = wire::modern(call(1, "echo", json!({})));
    for (name, value, status) in [
        ("host", "evil.test", 403),
        ("host", "", 403),
        ("origin", "https://evil.test", 403),
        ("origin", "null", 403),
        ("host", "lab.test:1", 200),
        ("origin", "https://app.test", 200),
        ("origin", "http://localhost:6274", 200),
    ] {
        assert_eq!(
            rig.http().with(name, value).post(&probe).status,
            status,
            "{name}: {value}"
        );
    }
    assert_eq!(
        rig.http()
            .at("/sse")
            .with("origin", "https://evil.test")
            .send("GET", b"")
            .status,
        403
    );
    assert_eq!(wire::called(&rig.lab).len(), 3);
}

#[test]
fn it_will_not_listen_beyond_loopback_without_a_grant() {
    let lab = Lab::default();
    // A documentation address, which could not be bound even if the check failed.
    let output = wire::run(&lab, ALLOW_ALL)
        .args(["--listen", "192.0.2.1:0", "--", "true"])
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("guard grants add"));
}

#[test]
fn intercepts_http_command_line_serves_both_transports_on_loopback() {
    let lab = Lab::default();
    let upstream = Upstream::start(&lab, &[]);
    lab.write("policy.json", ALLOW_ALL);
    for (transport, path) in [("http", "/mcp"), ("sse", "/sse")] {
        let mut command = lab.guard();
        command.args(["-c", "policy.json", "--transport", transport, "--port", "0"]);
        let guard = Client::spawn(command.args(["--upstream", &upstream.url(path)]));
        assert!(guard.address().ip().is_loopback());
        assert!(guard.stderr().contains("NOT confined"));
        server_of(&Http::new(guard.address()).session());
        let mut stream = Http::new(guard.address()).at("/sse").send("GET", b"");
        assert!(stream.data().unwrap().starts_with("/message?sessionId="));
    }
}

#[test]
fn each_session_has_a_server_that_ends_with_it() {
    let rig = listening(&["--max-children", "1"]);
    assert_eq!(rig.http().post(&call(1, "echo", json!({}))).status, 400);
    for _ in 0..20 {
        let session = rig.http().session();
        let server = server_of(&session);
        let mut refused = rig.http().post(&wire::initialize(wire::LEGACY));
        assert_eq!(refused.status, 503);
        assert!(text(&refused.message()).contains("--max-children"));
        assert_eq!(session.send("DELETE", b"").status, 200);
        assert!(!exists(&server));
        assert_eq!(session.post(&call(1, "echo", json!({}))).status, 404);
    }
}

#[test]
fn a_vanished_clients_server_is_reaped_and_a_listening_clients_is_not() {
    let rig = listening(&["--idle-timeout", "3s"]);
    let attentive = rig.http().session();
    let _side = attentive.send("GET", b"");
    let vanished = server_of(&rig.http().session());
    wait_for("the idle server to end", || {
        (!exists(&vanished)).then_some(())
    });
    assert!(exists(&server_of(&attentive)));
}

#[test]
fn an_sse_clients_server_ends_with_its_stream() {
    let rig = listening(&[]);
    let mut stream = rig.http().at("/sse").send("GET", b"");
    let endpoint = rig.http().at(&stream.data().unwrap());
    assert_eq!(endpoint.post(&call(1, "echo", json!({}))).status, 202);
    let server = stream.message()["result"]["structuredContent"]["pid"].to_string();
    assert!(exists(&server));
    drop(stream);
    wait_for("the server to end", || (!exists(&server)).then_some(()));
}

#[test]
fn a_dead_server_ends_its_own_session_only() {
    let rig = listening(&[]);
    let (doomed, other) = (rig.http().session(), rig.http().session());
    assert!(
        text(&doomed.post(&call(1, "crash", json!({"exit": 3}))).message()).contains("status 3")
    );
    assert_eq!(doomed.post(&call(2, "echo", json!({}))).status, 404);
    assert!(exists(&server_of(&other)));
}

#[test]
fn a_broken_stream_is_resumed_and_its_call_is_not_cancelled() {
    let rig = listening(&[]);
    let session = rig.http().session();
    let mut broken = session.post(&call(
        1,
        "continue",
        json!({"emit": [log()], "wait_for": rig.lab.path("go")}),
    ));
    assert_eq!(broken.message(), log());
    let last_seen = broken.last_event.clone();
    drop(broken);
    assert_eq!(
        rig.http()
            .session()
            .with("last-event-id", &last_seen)
            .send("GET", b"")
            .status,
        400
    );
    // Once while the call runs, and once after its end.
    for _ in 0..2 {
        let mut resumed = session.with("last-event-id", &last_seen).send("GET", b"");
        rig.lab.write("go", "");
        assert_eq!(text(&resumed.message()), "ran continue");
        assert_eq!(resumed.data(), None);
    }
    assert_eq!(wire::called(&rig.lab), ["continue"]);
}

#[test]
fn a_held_call_is_withdrawn_when_its_client_hangs_up() {
    let policy = r#"{"version": "1", "default": "allow", "tools": {"risky": {"action": "require_approval"}}}"#;
    Pairing::among(&[Streamable], &[Stdio, Streamable], |pairing| {
        let rig = pairing.start(Lab::default(), policy, &[], &[]);
        let is_waiting = || {
            let listed = operator::run(&rig.lab, &["approvals", "list", "--json"]).stdout;
            listed.contains(r#""waiting": true"#)
        };
        let connection = rig
            .http()
            .session()
            .start_post(call(1, "risky", json!({})).to_string().as_bytes());
        wait_for("the call to be held", || is_waiting().then_some(()));
        match pairing.server {
            // By now it is on a stream that could be resumed.
            Stdio => drop(Reply::read(connection)),
            _ => drop(connection),
        }
        wait_for("the call to be withdrawn", || (!is_waiting()).then_some(()));
        assert!(wire::called(&rig.lab).is_empty());
    });
}

#[test]
fn a_client_that_takes_only_json_gets_only_its_answer() {
    let rig = listening(&[]);
    let session = rig.http().session().with("accept", "application/json");
    let mut reply = session.post(&call(1, "echo", json!({"emit": [log()]})));
    assert_eq!(reply.header("content-type"), "application/json");
    assert!(succeeded(&reply.message()));
}

#[test]
fn sessions_and_connections_beyond_their_limits_are_refused_until_one_ends() {
    let rig = listening(&["--max-sessions", "1"]);
    let session = rig.http().session();
    assert!(
        text(&rig.http().post(&wire::initialize(wire::LEGACY)).message())
            .contains("--max-sessions")
    );
    session.send("DELETE", b"");
    rig.http().session();

    let rig = listening(&["--max-connections", "2"]);
    let held = [(); 2].map(|()| TcpStream::connect(rig.http().address).unwrap());
    let refusal = || {
        rig.http()
            .send("GET", b"")
            .text()
            .contains("--max-connections")
    };
    wait_for("the limit to be reached", || refusal().then_some(()));
    drop(held);
    wait_for("a connection to be free", || (!refusal()).then_some(()));
}

#[test]
fn a_signal_answers_the_pending_calls_of_every_kind_of_client() {
    Pairing::among(&[Streamable, Sse], &[Stdio, Streamable, Sse], |pairing| {
        let mut rig = pairing.session(ALLOW_ALL);
        rig.client.send(&call(1, "slow", json!({"hang": true})));
        rig.client
            .send(&wire::modern(call(2, "slow", json!({"hang": true}))));
        wait_for("both calls", || {
            (wire::called(&rig.lab).len() == 2).then_some(())
        });
        rig.client.signal(Signal::SIGTERM);
        for id in [1, 2] {
            assert!(text(&rig.client.response(id)).contains("stopping"));
        }
        assert_eq!(rig.client.wait().code(), Some(143));
    });
}
