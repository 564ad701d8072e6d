//! What the log keeps, and `guard log`.

use std::os::unix::fs::MetadataExt;

use guard_tests::Lab;
use guard_tests::operator::{self, ASKING, log_files};
use guard_tests::wire::{self, Client};
use serde_json::{Value, json};

fn run_calls(lab: &Lab, name: &str, tools: &[&str]) {
    let mut client = wire::session(lab, ASKING, &["--name", name]);
    for tool in tools {
        client.call(tool, json!({}));
    }
    client.close();
}

#[test]
fn keeps_names_and_digests_and_only_the_values_asked_for() {
    let lab = Lab::default();
    let policy = format!("{ASKING}  echo: {{log_arguments: [command, api_key]}}");
    let mut client = wire::session(&lab, &policy, &[]);
    let arguments = json!({"command": "set env TOKEN=hush1", "api_key": "hush2", "data": "hush3"});
    client.call("echo", arguments.clone());
    client.call("shell", arguments);
    client.call("echo", json!({"fail": "tool"}));
    client.request("resources/read", json!({"uri": "db://me:hush4@host/x"}));
    client.close();

    let calls = operator::tool_calls(&lab);
    let [first, denied, other] = [0, 1, 2].map(|index| &calls[index]["arguments"]);
    assert_eq!(first["names"], json!(["command", "api_key", "data"]));
    let kept = json!({"command": "set env TOKEN=[redacted]", "api_key": "[redacted]"});
    assert_eq!((&first["values"], &denied["values"]), (&kept, &Value::Null));
    assert!(first["digest"] == denied["digest"] && first["digest"] != other["digest"]);
    let result = operator::logged(&lab, "result", |result| result["call"] == calls[2]["seq"]);
    assert_eq!(result["outcome"], "tool_error");

    let file = &log_files(&lab)[0];
    assert!(!std::fs::read_to_string(file).unwrap().contains("hush"));
    assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);
    let records = operator::records(&lab);
    assert_eq!(records[0]["event"], "start");
    assert_eq!(records.last().unwrap()["event"], "stop");
}

#[test]
fn filters() {
    let lab = Lab::default();
    run_calls(&lab, "one", &["echo", "shell"]);
    run_calls(&lab, "two", &["read_memory", "echo"]);
    let picked = |flags: &[&str]| {
        let lines = operator::output(&lab, &[&["log", "--json"], flags].concat());
        let records = lines
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap());
        let tools = records.filter(|record| record["kind"] == "tool");
        let words =
            |record: Value| format!("{}:{}", record["domain"], record["name"]).replace('"', "");
        tools.map(words).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(
        picked(&["--since", "1h"]),
        "one:echo one:shell two:read_memory two:echo"
    );
    assert_eq!(picked(&["--denied"]), "one:shell");
    assert_eq!(picked(&["--tool", "echo"]), "one:echo two:echo");
    assert_eq!(
        picked(&["--domain", "one", "--event", "call", "-n", "1"]),
        "one:shell"
    );
    for nothing in [
        ["--until", "2001-01-01"],
        ["--grant", "nobody"],
        ["--event", "stop"],
        ["-n", "0"],
    ] {
        assert_eq!(picked(&nothing), "");
    }
    assert_eq!(operator::run(&lab, &["log", "--event", "cal"]).code, 2);
    assert!(!operator::output(&lab, &["log"]).contains("initialize"));
    assert!(operator::output(&lab, &["log", "--all"]).contains("initialize"));
}

#[test]
fn follows_guards_that_start_later() {
    let lab = Lab::default();
    run_calls(&lab, "one", &["echo"]);
    let mut follower = Client::spawn(lab.guard().args(["log", "-f", "--json", "--tool", "echo"]));
    assert_eq!(follower.receive()["domain"], "one");
    run_calls(&lab, "two", &["shell", "echo"]);
    assert_eq!(follower.receive()["domain"], "two");
}

#[test]
fn verify_names_the_edited_line_among_several_writers() {
    let lab = Lab::default();
    let mut clients = [(); 3].map(|()| wire::session(&lab, ASKING, &[]));
    for round in 0..30 {
        clients[round % 3].call("shell", json!({}));
    }
    assert_eq!(
        operator::json(&lab, &["log", "verify"])["findings"],
        json!([])
    );
    drop(clients);
    assert_eq!(operator::tool_calls(&lab).len(), 30);
    assert!(operator::output(&lab, &["log", "verify"]).contains("The log is intact"));

    let file = &log_files(&lab)[1];
    let text = std::fs::read_to_string(file).unwrap();
    let line = text
        .lines()
        .position(|line| line.contains("\"deny\""))
        .unwrap()
        + 1;
    std::fs::write(file, text.replacen("\"deny\"", "\"allow\"", 1)).unwrap();
    let ran = operator::run(&lab, &["log", "verify"]);
    let place = format!("TAMPERED: {}:{line}:", file.file_name().unwrap().display());
    assert!(ran.code == 1 && ran.stdout.starts_with(&place), "{ran:?}");
    assert!(operator::output(&lab, &["report"]).contains("The log was altered"));
}

#[test]
fn retention_leaves_a_log_that_verifies() {
    let lab = Lab::default();
    run_calls(&lab, "old", &["echo"]);
    wire::session(&lab, ASKING, &["--log-max-mib", "0"]).close();
    assert!(operator::tool_calls(&lab).is_empty());
    assert!(operator::output(&lab, &["log"]).contains("retention deleted 1"));
    operator::output(&lab, &["log", "verify"]);
}
