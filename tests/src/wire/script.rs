//! What the fixture server does, on any transport.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use serde_json::{Value, json};

use super::{LEGACY, MODERN};
use crate::{PATIENCE, wait_for};

/// Sends one line to the client.
pub type Outlet<'a> = &'a dyn Fn(&str);

/// An MCP server that accepts any tool, and answers `ran TOOL` with
/// `structuredContent: {tool, arguments, pid, calls}`.
///
/// These arguments of a call, or members of any request's `params`, script it, in this order:
///
/// | member | effect |
/// |---|---|
/// | `progress: true` | reports progress under the request's token |
/// | `emit: [X…]` | first sends each X: a string as it is, anything else as JSON |
/// | `flood: N` | sends N log notifications of a kilobyte each |
/// | `ask: REQUEST` | sends REQUEST, and answers with the client's response as text |
/// | `sleep_ms: N`, `wait_for: PATH` | waits that long, or until the file exists |
/// | `exit: N` | exits with status N |
/// | `hang: true` | never answers |
/// | `shell: LINE` | answers with the output of `sh -c LINE`, as an error if that fails |
/// | `bytes: N` | answers with N bytes of text |
/// | `fail: "tool"` or `"rpc"` | answers with `isError`, or with a JSON-RPC error |
/// | `result: X` | answers with X as the whole result |
/// | `first_result: X` | likewise, unless the request carries a `requestState` |
/// | `raw: TEXT` | answers with TEXT, in which `$ID` is the request's id |
pub struct Fixture {
    record: Option<Mutex<File>>,
    /// A file of tool definitions or a list of names, as `--tools` gave it.
    tools: String,
    /// The members `resources`, `resourceTemplates` and `prompts` of the file that `--offers` named.
    offers: Value,
    page: usize,
    calls: AtomicU64,
    questions: Mutex<HashMap<String, Sender<Value>>>,
}

/// The members that make a request wait, so that it needs a thread of its own.
const SLOW: [&str; 5] = ["flood", "ask", "sleep_ms", "wait_for", "shell"];

impl Fixture {
    /// Reads `--record FILE`, `--tools FILE|NAME,NAME…`, `--offers FILE` and `--page SIZE` from `flags`.
    pub fn new(flags: &[String]) -> Self {
        let open = |path| File::options().create(true).append(true).open(path);
        let tools = Self::flag(flags, "--tools").unwrap_or("echo,read_memory,write_memory");
        Self {
            record: Self::flag(flags, "--record").map(|path| open(path).unwrap().into()),
            tools: tools.to_owned(),
            offers: Self::flag(flags, "--offers").map_or(Value::Null, |path| {
                serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
            }),
            page: Self::flag(flags, "--page").map_or(1 << 20, |size| size.parse().unwrap()),
            calls: AtomicU64::new(0),
            questions: Mutex::default(),
        }
    }

    /// The value that follows `name` in `flags`.
    pub fn flag<'a>(flags: &'a [String], name: &str) -> Option<&'a str> {
        let position = flags.iter().position(|flag| flag == name)?;
        Some(&flags[position + 1])
    }

    /// Records `text`, and returns the messages in it.
    pub fn receive(&self, text: &str) -> Vec<Value> {
        if let Some(record) = &self.record {
            let line = format!("{text}\n");
            record.lock().unwrap().write_all(line.as_bytes()).unwrap();
        }
        match serde_json::from_str(text) {
            Ok(Value::Array(batch)) => batch,
            parsed => parsed.into_iter().collect(),
        }
    }

    pub fn is_slow(message: &Value) -> bool {
        SLOW.iter().any(|key| script(message).get(key).is_some())
    }

    pub fn handle(&self, message: &Value, send: Outlet) {
        let Some(id) = message.get("id") else { return };
        if message.get("method").is_none() {
            if let Some(asker) = self.questions.lock().unwrap().remove(&id.to_string()) {
                let _ = asker.send(message.clone());
            }
            return;
        }
        let script = script(message);
        if script["progress"] == true {
            let token = &message["params"]["_meta"]["progressToken"];
            let params = json!({"progressToken": token, "progress": 1});
            send(&super::notification("notifications/progress", params).to_string());
        }
        let heard = self.prelude(script, send);
        if script["hang"] == true {
            return;
        }
        if let Some(raw) = script["raw"].as_str() {
            return send(&raw.replace("$ID", &id.to_string()));
        }
        let response = match self.result(message, heard) {
            Ok(result) => json!({"jsonrpc": "2.0", "id": id, "result": result}),
            Err((code, text)) => {
                json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": text}})
            }
        };
        send(&response.to_string());
    }

    /// Does what precedes the answer. Returns the client's response to `ask`.
    fn prelude(&self, script: &Value, send: Outlet) -> Option<Value> {
        for item in script["emit"].as_array().into_iter().flatten() {
            send(&item.as_str().map_or_else(|| item.to_string(), Into::into));
        }
        if let Some(count) = script["flood"].as_u64() {
            let params = json!({"level": "info", "data": "x".repeat(1000)});
            let log = super::notification("notifications/message", params).to_string();
            (0..count).for_each(|_| send(&log));
        }
        let heard = script.get("ask").and_then(|question| {
            let (asker, answer) = channel();
            let id = question["id"].to_string();
            self.questions.lock().unwrap().insert(id, asker);
            send(&question.to_string());
            answer.recv_timeout(PATIENCE).ok()
        });
        if let Some(pause) = script["sleep_ms"].as_u64() {
            std::thread::sleep(Duration::from_millis(pause));
        }
        if let Some(path) = script["wait_for"].as_str() {
            wait_for(path, || Path::new(path).exists().then_some(()));
        }
        if let Some(status) = script["exit"].as_i64() {
            std::process::exit(status.try_into().unwrap());
        }
        heard
    }

    fn result(&self, request: &Value, heard: Option<Value>) -> Result<Value, (i32, &str)> {
        let (params, script) = (&request["params"], script(request));
        if script["fail"] == "rpc" {
            return Err((-32603, "scripted failure"));
        }
        let first = script
            .get("first_result")
            .filter(|_| params.get("requestState").is_none());
        if let Some(result) = script.get("result").or(first) {
            return Ok(result.clone());
        }
        let capabilities = json!({"tools": {}, "resources": {}, "prompts": {}});
        let cursor = params["cursor"].as_str();
        let offered = |member| match &self.offers[member] {
            Value::Array(items) => Ok(self.page_of(member, items, cursor)),
            Value::Null => Err((-32601, "Method not found")),
            _ => Err((-32603, "scripted failure")),
        };
        let mut result = match request["method"].as_str().unwrap_or_default() {
            "initialize" => json!({
                "protocolVersion": params["protocolVersion"].as_str().min(Some(LEGACY)),
                "capabilities": capabilities,
                "serverInfo": {"name": "fixture", "version": "1"},
            }),
            "server/discover" => {
                json!({"supportedVersions": [MODERN], "capabilities": capabilities})
            }
            "tools/list" => self.list(cursor),
            "resources/list" => offered("resources")?,
            "resources/templates/list" => offered("resourceTemplates")?,
            "prompts/list" => offered("prompts")?,
            "tools/call" => self.call(params, heard),
            "resources/read" => json!({"contents": [{"uri": params["uri"], "text": "read"}]}),
            "prompts/get" => json!({"messages": []}),
            "ping" | "resources/subscribe" => json!({}),
            _ => return Err((-32601, "Method not found")),
        };
        if params["_meta"]["io.modelcontextprotocol/protocolVersion"] == MODERN {
            result["resultType"] = "complete".into();
            if request["method"] != "tools/call" {
                result["ttlMs"] = 3_600_000.into();
                result["cacheScope"] = "public".into();
            }
        }
        Ok(result)
    }

    /// A file is read anew each time, so a test can change a definition.
    fn list(&self, cursor: Option<&str>) -> Value {
        let named = |name| json!({"name": name, "inputSchema": {"type": "object"}});
        let tools: Vec<Value> = match std::fs::read(&self.tools) {
            Ok(file) => serde_json::from_slice(&file).unwrap(),
            Err(_) => self.tools.split(',').map(named).collect(),
        };
        self.page_of("tools", &tools, cursor)
    }

    fn page_of(&self, member: &str, items: &[Value], cursor: Option<&str>) -> Value {
        let start = cursor.map_or(0, |cursor| cursor.parse().unwrap());
        let end = items.len().min(start + self.page);
        let mut page = json!({member: items[start..end]});
        if end < items.len() {
            page["nextCursor"] = end.to_string().into();
        }
        page
    }

    fn call(&self, params: &Value, heard: Option<Value>) -> Value {
        let (tool, arguments) = (&params["name"], &params["arguments"]);
        let mut failed = arguments["fail"] == "tool";
        let text = if let Some(line) = arguments["shell"].as_str() {
            let mut shell = Command::new("sh");
            let output = shell.args(["-c", line]).stdin(Stdio::null()).output();
            let output = output.unwrap();
            failed |= !output.status.success();
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
        } else if let Some(length) = arguments["bytes"].as_u64() {
            "x".repeat(length.try_into().unwrap())
        } else if let Some(heard) = heard {
            heard.to_string()
        } else {
            format!("ran {}", tool.as_str().unwrap_or_default())
        };
        let calls = self.calls.fetch_add(1, Ordering::Relaxed) + 1;
        json!({
            "content": [{"type": "text", "text": text}],
            "structuredContent":
                {"tool": tool, "arguments": arguments, "pid": std::process::id(), "calls": calls},
            "isError": failed,
        })
    }
}

pub(super) fn script(request: &Value) -> &Value {
    let params = &request["params"];
    params.get("arguments").unwrap_or(params)
}
