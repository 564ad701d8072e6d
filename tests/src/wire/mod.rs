//! A scriptable MCP server, and clients that send exactly what a test writes.

mod client;
mod http;
mod http_server;
mod pairing;
mod script;

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

pub use client::Client;
pub use http::{Http, Reply};
pub use http_server::serve_http;
pub use pairing::{Pairing, Rig, Transport, Upstream, unused_address};
pub use script::{Fixture, Outlet};

use crate::{Lab, binary, wait_for};

/// The last revision that opens with `initialize`.
pub const LEGACY: &str = "2025-11-25";
/// The stateless revision.
pub const MODERN: &str = "2026-07-28";

/// A policy that lets everything through.
pub const ALLOW_ALL: &str = r#"{"version": "1", "default": "allow"}"#;

/// The file in which the lab's fixture server records each message that reaches it.
pub fn record(lab: &Lab) -> PathBuf {
    lab.path("received.jsonl")
}

/// The fixture server's command line. See [`Fixture`] for what it can be told to do.
pub fn server(lab: &Lab) -> Vec<String> {
    let text = |path: PathBuf| path.to_str().unwrap().to_owned();
    let program = text(binary("fixture-server"));
    vec![program, "--record".into(), text(record(lab))]
}

/// `guard run` with `policy` as `policy.json`, unconfined. Add flags, then `--` and a server.
pub fn run(lab: &Lab, policy: &str) -> Command {
    lab.write("policy.json", policy);
    let mut command = lab.guard();
    command.args(["run", "-c", "policy.json", "--enforce", "none"]);
    command
}

/// An initialised session with the fixture server behind `guard run FLAGS`.
pub fn session(lab: &Lab, policy: &str, flags: &[&str]) -> Client {
    let mut client = Client::spawn(run(lab, policy).args(flags).arg("--").args(server(lab)));
    client.initialize();
    client
}

/// Every message that has reached the fixture server. A line that is not JSON becomes a string.
pub fn received(lab: &Lab) -> Vec<Value> {
    json_lines(&record(lab))
}

/// The HTTP requests that have reached it, as `{method, path, headers, connection}`.
/// A request whose client hung up before the answer appears again, with `hung_up`.
pub fn requests(lab: &Lab) -> Vec<Value> {
    json_lines(&record(lab).with_extension("http"))
}

fn json_lines(path: &std::path::Path) -> Vec<Value> {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    text.split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
        .map(|line| serde_json::from_str(line).unwrap_or_else(|_| line.into()))
        .collect()
}

/// The names of the tools whose calls have reached the fixture server, in order.
pub fn called(lab: &Lab) -> Vec<String> {
    received(lab)
        .iter()
        .filter(|message| message["method"] == "tools/call")
        .filter_map(|call| Some(call["params"]["name"].as_str()?.to_owned()))
        .collect()
}

/// Waits until a message that `wanted` picks has reached the fixture server.
#[track_caller]
pub fn arrival(lab: &Lab, wanted: impl Fn(&Value) -> bool) -> Value {
    wait_for("a message to reach the server", || {
        received(lab).into_iter().find(&wanted)
    })
}

pub fn request(id: impl Into<Value>, method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": id.into(), "method": method, "params": params})
}

pub fn notification(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "method": method, "params": params})
}

pub fn call(id: impl Into<Value>, tool: &str, arguments: Value) -> Value {
    request(
        id,
        "tools/call",
        json!({"name": tool, "arguments": arguments}),
    )
}

pub fn initialize(revision: &str) -> Value {
    let client = json!({"name": "test", "version": "1"});
    let params = json!({"protocolVersion": revision, "capabilities": {}, "clientInfo": client});
    request("initialize", "initialize", params)
}

/// `request` with the `_meta` that makes it a request of the stateless revision.
pub fn modern(mut request: Value) -> Value {
    let meta = &mut request["params"]["_meta"];
    meta["io.modelcontextprotocol/protocolVersion"] = MODERN.into();
    meta["io.modelcontextprotocol/clientCapabilities"] = json!({});
    request
}

/// All the text of a response: its content blocks, or its error message.
pub fn text(response: &Value) -> String {
    let blocks = response["result"]["content"].as_array();
    let texts = blocks.into_iter().flatten().map(|block| &block["text"]);
    let texts = texts.chain([&response["error"]["message"]]);
    texts
        .filter_map(Value::as_str)
        .collect::<Vec<_>>()
        .join("\n")
}

/// The rule that the guard names in `response`, if that is a refusal.
pub fn refusing_rule(response: &Value) -> Option<&str> {
    let in_result = response["result"]["_meta"]["guard/refusal"]["rule"].as_str();
    in_result.or(response["error"]["data"]["rule"].as_str())
}

/// Whether `response` is a result that reports no error.
pub fn succeeded(response: &Value) -> bool {
    response["result"].is_object() && response["result"]["isError"] != true
}
