//! How a stdio session starts and ends.

use std::fs::File;
use std::path::Path;

use guard_tests::operator::events;
use guard_tests::wire::{self, ALLOW_ALL, Client, succeeded, text};
use guard_tests::{Lab, wait_for};
use nix::sys::signal::Signal;
use serde_json::json;

/// A session whose server ignores the end of its input and has a detached grandchild.
fn stubborn(lab: &Lab) -> (Client, [String; 2]) {
    let mut command = wire::run(lab, ALLOW_ALL);
    let mut client = Client::spawn(command.arg("--").args(wire::server(lab)).arg("--linger"));
    let detach = json!({"shell": "setsid sleep 100 >/dev/null 2>&1 & echo $!"});
    let response = client.call("echo", detach);
    let server = response["result"]["structuredContent"]["pid"].to_string();
    let pids = [server, text(&response).trim().to_owned()];
    assert!(pids.iter().all(|pid| exists(pid)));
    (client, pids)
}

pub fn exists(pid: &str) -> bool {
    Path::new("/proc").join(pid).exists()
}

#[test]
fn the_whole_backend_ends_when_the_client_leaves() {
    let lab = Lab::default();
    let (mut client, pids) = stubborn(&lab);
    assert_eq!(client.close().code(), Some(0));
    assert!(!pids.iter().any(|pid| exists(pid)));
}

#[test]
fn a_signal_answers_pending_calls_and_ends_the_whole_backend() {
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP] {
        let lab = Lab::default();
        let (mut client, pids) = stubborn(&lab);
        let id = client.start_call("slow", json!({"hang": true}));
        wire::arrival(&lab, |message| message["id"] == id);
        client.signal(signal);
        assert!(text(&client.response(id)).contains("stopping"));
        assert_eq!(client.wait().code(), Some(128 + signal as i32));
        assert!(!pids.iter().any(|pid| exists(pid)));
    }
}

#[test]
fn a_dying_server_fails_its_pending_calls_and_its_status_is_passed_on() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ALLOW_ALL, &[]);
    let hanging = client.start_call("slow", json!({"hang": true}));
    let answered = client.start_call("echo", json!({}));
    let fatal = client.start_call("crash", json!({"exit": 7}));
    assert!(succeeded(&client.response(answered)));
    for id in [hanging, fatal] {
        let response = client.response(id);
        assert_eq!(response["error"]["code"], -32603);
        assert!(
            text(&response).contains("exited with status 7"),
            "{response}"
        );
    }
    assert_eq!(client.wait().code(), Some(7));
}

#[test]
fn stdout_noise_goes_to_the_log_and_the_handshake_succeeds() {
    let lab = Lab::default();
    let mut command = wire::run(&lab, ALLOW_ALL);
    command
        .arg("--")
        .args(wire::server(&lab))
        .args(["--banner", "debugger ready"]);
    let mut client = Client::spawn(&mut command);
    client.initialize();
    let noise = json!(["[INFO] hello", "[1]", r#"{"id":1001,"error":"a log line"}"#]);
    assert!(succeeded(&client.call("echo", json!({"emit": noise}))));
    assert!(client.skipped().is_empty());
    client.close();
    let logged = events(&lab, "noise");
    assert_eq!(logged.len(), 4);
    assert!(logged[0].to_string().contains("debugger ready"));
}

#[test]
fn requests_from_a_file_are_answered_into_a_file() {
    let lab = Lab::default();
    let input = lab.write(
        "in",
        wire::call(1, "echo", json!({"sleep_ms": 20})).to_string(),
    );
    let mut command = wire::run(&lab, ALLOW_ALL);
    command
        .arg("--")
        .args(wire::server(&lab))
        .stdin(File::open(input).unwrap());
    let output = command
        .stdout(File::create(lab.path("out")).unwrap())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let answer: serde_json::Value =
        serde_json::from_slice(&std::fs::read(lab.path("out")).unwrap()).unwrap();
    assert_eq!(answer["id"], 1);
}

#[test]
fn bad_configuration_is_one_error_and_launches_nothing() {
    let lab = Lab::default();
    let launch = ["--", "touch", "launched"];
    let cases: [(&str, &[&str], &str); 3] = [
        (r#"{"version": "1", "defualt": "deny"}"#, &launch, "defualt"),
        (ALLOW_ALL, &["--", "no-such-server"], "no-such-server"),
        (ALLOW_ALL, &[], "COMMAND"),
    ];
    for (policy, arguments, cause) in cases {
        let output = wire::run(&lab, policy).args(arguments).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{stderr}");
        assert!(
            stderr.contains(cause) && output.stdout.is_empty(),
            "{stderr}"
        );
    }
    assert!(!lab.path("launched").exists());
    wire::run(&lab, ALLOW_ALL).args(launch).output().unwrap();
    wait_for("the control to launch", || {
        lab.path("launched").exists().then_some(())
    });
}

#[test]
fn intercepts_command_line_works_without_run() {
    let lab = Lab::default();
    lab.write(
        "policy.yaml",
        "version: \"1\"\nhide: [write_memory]\ntools: {}\n",
    );
    let mut command = lab.guard();
    command.args([
        "--config",
        "policy.yaml",
        "--log-level",
        "warn",
        "--state-prefix",
        "p",
    ]);
    let mut client = Client::spawn(
        command
            .args(["--enforce", "none", "--"])
            .args(wire::server(&lab)),
    );
    client.initialize();
    assert_eq!(client.tools(), ["echo", "read_memory"]);
}
