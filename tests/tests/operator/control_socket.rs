//! The control socket under bad input, crowds, deep folders and crashes.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use guard_tests::operator::{self, ASKING, pending};
use guard_tests::{Lab, wire};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

pub fn sockets(lab: &Lab) -> Vec<PathBuf> {
    let entries = lab.state().join("run").read_dir().unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn an_unsigned_or_malformed_request_is_refused_and_logged() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ASKING, &[]);
    client.start_call("write_memory", json!({}));
    let request = json!({"ask": "approve", "id": pending(&lab, 1)[0]["id"]});
    for (line, complaint) in [
        (
            json!({"v": 1, "proof": "", "request": request}),
            "not signed",
        ),
        (
            json!({"v": 2, "proof": "", "request": request}),
            "control protocol 2",
        ),
        (request.clone(), "malformed"),
    ] {
        let mut stream = UnixStream::connect(&sockets(&lab)[0]).unwrap();
        stream.write_all(format!("{line}\n").as_bytes()).unwrap();
        let reply = BufReader::new(stream).lines().nth(1).unwrap().unwrap();
        let reply: Value = serde_json::from_str(&reply).unwrap();
        assert!(
            reply["refused"].as_str().unwrap().contains(complaint),
            "{reply}"
        );
    }
    pending(&lab, 1);
    assert_eq!(operator::events(&lab, "notice").len(), 3);
}

#[test]
fn idle_connections_do_not_lock_the_operator_out() {
    let lab = Lab::default();
    let _client = wire::session(&lab, ASKING, &[]);
    let connect = |_| UnixStream::connect(&sockets(&lab)[0]).unwrap();
    let _idle: Vec<_> = (0..100).map(connect).collect();
    assert!(operator::json(&lab, &["status"])["guards"][0].is_object());
}

#[test]
fn works_under_a_deep_state_folder() {
    let lab = Lab::default();
    let deep = format!("{0}/{0}", "d".repeat(100));
    let _client = wire::session(&lab, ASKING, &["--state-dir", &deep]);
    assert!(operator::json(&lab, &["status", "--state-dir", &deep])["guards"][0].is_object());
}

#[test]
fn the_socket_of_a_killed_guard_is_swept_away() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ASKING, &[]);
    client.signal(Signal::SIGKILL);
    client.wait();
    assert_eq!(sockets(&lab).len(), 1);
    assert!(operator::output(&lab, &["status"]).starts_with("No guard is running"));
    assert!(sockets(&lab).is_empty());
}
