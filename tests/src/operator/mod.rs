//! Reads the log and runs the operator's commands, as a person at the box would.

mod receiver;
mod scene;
mod terminal;

use std::path::PathBuf;

use serde_json::Value;

pub use receiver::{Post, Receiver, get};
pub use scene::{ASKING, HOSTILE, assert_inert, install_log_v1, metrics_address, session_on};
pub use terminal::Terminal;

use crate::{Lab, wait_for};

/// The log's files, oldest first.
pub fn log_files(lab: &Lab) -> Vec<PathBuf> {
    let entries = lab.state().join("log").read_dir().into_iter().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|ending| ending == "jsonl"));
    paths.sort();
    paths
}

/// Every whole record so far, by time. A call's `result` may follow its response.
pub fn records(lab: &Lab) -> Vec<Value> {
    let mut records: Vec<Value> = Vec::new();
    for path in log_files(lab) {
        let text = std::fs::read(path).unwrap_or_default();
        let lines = text.split_inclusive(|&byte| byte == b'\n');
        let whole = lines.filter(|line| line.ends_with(b"\n"));
        records.extend(whole.map(|line| serde_json::from_slice(line).unwrap()));
    }
    records.sort_by(|a, b| a["time"].as_str().cmp(&b["time"].as_str()));
    records
}

/// The records whose `event` is `event`.
pub fn events(lab: &Lab, event: &str) -> Vec<Value> {
    let mut records = records(lab);
    records.retain(|record| record["event"] == event);
    records
}

/// The records of tool calls.
pub fn tool_calls(lab: &Lab) -> Vec<Value> {
    let mut calls = events(lab, "call");
    calls.retain(|call| call["kind"] == "tool");
    calls
}

/// Waits for a record of `event` that `wanted` picks.
#[track_caller]
pub fn logged(lab: &Lab, event: &str, wanted: impl Fn(&Value) -> bool) -> Value {
    wait_for(&format!("a {event} record"), || {
        events(lab, event).into_iter().find(&wanted)
    })
}

/// What a command left behind.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub fn run(lab: &Lab, arguments: &[&str]) -> Ran {
    let output = lab.guard().args(arguments).output().unwrap();
    Ran {
        code: output.status.code().unwrap(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

/// Returns the grant's token.
#[track_caller]
pub fn add_grant(lab: &Lab, arguments: &[&str]) -> String {
    let token = output(lab, &[&["grants", "add"], arguments].concat());
    token.trim().to_owned()
}

/// The output of a command that must succeed.
#[track_caller]
pub fn output(lab: &Lab, arguments: &[&str]) -> String {
    let ran = run(lab, arguments);
    assert_eq!(ran.code, 0, "guard {arguments:?}: {ran:?}");
    ran.stdout
}

#[track_caller]
pub fn json(lab: &Lab, arguments: &[&str]) -> Value {
    serde_json::from_str(&output(lab, &[arguments, &["--json"]].concat())).unwrap()
}

/// Waits until `count` calls wait for approval, and returns them.
#[track_caller]
pub fn pending(lab: &Lab, count: usize) -> Vec<Value> {
    wait_for("calls to wait for approval", || {
        let listed = json(lab, &["approvals", "list"]);
        Some(listed.as_array()?.clone()).filter(|pending| pending.len() == count)
    })
}

/// Gives `verdict` on the one call that waits, and returns its id.
#[track_caller]
pub fn decide(lab: &Lab, verdict: &str, flags: &[&str]) -> String {
    let id = pending(lab, 1)[0]["id"].as_str().unwrap().to_owned();
    output(lab, &[&["approvals", verdict, &id], flags].concat());
    id
}
