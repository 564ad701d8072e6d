//! Sessions behind a preset, and a program to debug in them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Map, Value, json};

use crate::Lab;
use crate::wire::{self, Client};

/// How many attaches, detaches, pauses, debug sessions or memory writes a preset allows a minute.
pub const CAP: usize = 10;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("fixtures/backends")
        .join(name)
}

/// Builds `subject.c` in the lab, and returns the program's path.
pub fn subject(lab: &Lab) -> String {
    let program = lab.path("subject");
    let mut gcc = Command::new("gcc");
    gcc.args(["-g", "-O0", "-fno-builtin", "-o"])
        .arg(&program)
        .arg(fixture("subject.c"));
    assert!(gcc.status().unwrap().success());
    program.to_str().unwrap().to_owned()
}

/// The fixture server, listing `tools`: lines of a tool's name and its arguments' names.
pub fn server_listing(lab: &Lab, tools: &str) -> Vec<String> {
    let definition = |line: &str| {
        let mut words = line.split_whitespace();
        let name = words.next();
        let properties: Map<_, _> = words.map(|argument| (argument.into(), json!({}))).collect();
        json!({"name": name, "inputSchema": {"type": "object", "properties": properties}})
    };
    server_defining(
        lab,
        &tools
            .lines()
            .filter(|line| !line.starts_with('#'))
            .map(definition)
            .collect(),
    )
}

/// The fixture server, listing these definitions.
pub fn server_defining(lab: &Lab, definitions: &Value) -> Vec<String> {
    let file = lab.write("tools.json", definitions.to_string());
    [
        wire::server(lab),
        vec!["--tools".into(), file.to_str().unwrap().into()],
    ]
    .concat()
}

pub fn pwno_tools() -> String {
    std::fs::read_to_string(fixture("pwno-tools.txt")).unwrap()
}

/// A client of `server` behind a preset.
pub struct Session(pub Client);

impl Session {
    pub fn open(lab: &Lab, preset: &str, tier: &str, server: &[impl AsRef<OsStr>]) -> Self {
        let mut guard = lab.guard();
        guard.env("HOME", lab.path("")).env("TMPDIR", lab.path(""));
        guard
            .args(["run", "--preset", preset, "--enforce", tier, "--"])
            .args(server);
        Self::of(&mut guard)
    }

    /// In a sandbox on the Landlock tier, whose workspace is the lab. With no preset every call
    /// is forwarded, which makes the control for a refusal.
    pub fn sandboxed(lab: &Lab, preset: Option<&str>, server: &[impl AsRef<OsStr>]) -> Self {
        lab.write("open.json", wire::ALLOW_ALL);
        let policy = preset.map_or(["-c", "open.json"], |preset| ["--preset", preset]);
        Self::of(in_sandbox(lab, "run").args(policy).arg("--").args(server))
    }

    /// A client of the guard that this command starts.
    pub fn of(guard: &mut Command) -> Self {
        let mut client = Client::spawn(guard);
        client.initialize();
        Self(client)
    }

    /// The server's answer to a call that the guard must forward.
    #[track_caller]
    pub fn passes(&mut self, tool: &str, arguments: &Value) -> String {
        let response = self.0.call(tool, arguments.clone());
        assert_eq!(
            wire::refusing_rule(&response),
            None,
            "{tool} {arguments}: {response}"
        );
        wire::text(&response)
    }

    /// Like [`Self::passes`], for an answer in JSON.
    #[track_caller]
    pub fn json(&mut self, tool: &str, arguments: &Value) -> Value {
        let text = self.passes(tool, arguments);
        serde_json::from_str(&text).unwrap_or_else(|_| panic!("{tool} answered {text}"))
    }

    /// The guard's answer to a call that it must refuse.
    #[track_caller]
    pub fn refused(&mut self, tool: &str, arguments: &Value) -> String {
        let response = self.0.call(tool, arguments.clone());
        assert!(
            wire::refusing_rule(&response).is_some(),
            "{tool} {arguments}: {response}"
        );
        wire::text(&response)
    }

    /// Repeats a call until its answer has `text`, for a server that answers before its GDB has.
    #[track_caller]
    pub fn shows(&mut self, tool: &str, arguments: &Value, text: &str) {
        let mut answer = String::new();
        for _ in 0..100 {
            answer = self.passes(tool, arguments);
            if answer.contains(text) {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
        panic!("{tool} {arguments} never showed {text}: {answer}");
    }

    /// Checks that `left` more such calls pass, and that the next one meets the cap on `counter`.
    #[track_caller]
    pub fn assert_capped(&mut self, counter: &str, left: usize, tool: &str, arguments: &Value) {
        for _ in 0..left {
            self.passes(tool, arguments);
        }
        let refusal = self.refused(tool, arguments);
        assert!(
            refusal.contains(counter) && refusal.contains("Retry"),
            "{refusal}"
        );
    }
}

/// `guard VERB` with a sandbox on the Landlock tier, whose workspace is the lab.
pub fn in_sandbox(lab: &Lab, verb: &str) -> Command {
    let mut guard = lab.guard();
    // A folder that holds the home folder does not become the workspace.
    guard.env("HOME", "/nonexistent");
    guard.args([verb, "--enforce", "landlock", "--sandbox"]);
    // Root's private place goes by the domain's name, and tests run side by side.
    let test = BuildHasherDefault::<DefaultHasher>::new().hash_one(std::thread::current().name());
    guard.args(["--name", &format!("test-{test:x}")]);
    guard
}

/// Checks that the entries of the full `preset` are exactly `tools`, and that none is refused.
#[track_caller]
pub fn assert_lists_exactly(lab: &Lab, preset: &str, tools: &[String]) {
    let text = crate::operator::output(lab, &["presets", preset]);
    let (_, section) = text.split_once("\ntools:\n").unwrap();
    let entries = section.lines().filter_map(|line| {
        let (name, _) = line.strip_prefix("  ")?.split_once(':')?;
        (!name.starts_with([' ', '#'])).then_some(name)
    });
    let served: BTreeSet<_> = tools.iter().map(String::as_str).collect();
    assert_eq!(entries.collect::<BTreeSet<_>>(), served);
    assert_eq!(always_refused(lab, preset, tools), [""; 0]);
}

/// The classes that `guard scan` guesses for the tools of `session`'s server, by their names.
/// Each is listed under a prefix, so that no preset knows it.
pub fn guesses(session: &mut Session) -> BTreeMap<String, String> {
    const PREFIX: &str = "x_";
    let mut tools = session.0.request("tools/list", json!({}))["result"]["tools"].take();
    for tool in tools.as_array_mut().unwrap() {
        tool["name"] = format!("{PREFIX}{}", tool["name"].as_str().unwrap()).into();
    }
    let lab = Lab::default();
    let mut scan = lab.guard();
    scan.args(["scan", "--json", "--enforce", "none", "--"]);
    let output = scan.args(server_defining(&lab, &tools)).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["preset"], Value::Null);
    let guess = |rating: &Value| {
        let [name, risk] = ["name", "risk"].map(|member| rating[member].as_str().unwrap());
        (name[PREFIX.len()..].to_owned(), risk.to_owned())
    };
    report["tools"]
        .as_array()
        .unwrap()
        .iter()
        .map(guess)
        .collect()
}

/// Checks that each of the `tools` has the class `risk` in `guesses`.
#[track_caller]
pub fn assert_guessed(guesses: &BTreeMap<String, String>, risk: &str, tools: &str) {
    for tool in tools.split_whitespace() {
        assert_eq!(guesses[tool], risk, "{tool} in {guesses:#?}");
    }
}

/// The decision of `guard explain` on a call.
pub fn decision(lab: &Lab, policy: [&str; 2], tool: &str, arguments: &Value) -> Value {
    let mut guard = lab.guard();
    guard
        .args(["explain", "--json"])
        .args(policy)
        .arg(tool)
        .arg(arguments.to_string());
    serde_json::from_slice(&guard.output().unwrap().stdout).unwrap()
}

/// The tools that `preset` refuses whatever their arguments. It must have an entry for each tool.
#[track_caller]
pub fn always_refused(lab: &Lab, preset: &str, tools: &[String]) -> Vec<String> {
    let is_refused = |tool: &&String| {
        let report = decision(lab, ["--preset", preset], tool, &json!({"pid": 1}));
        assert_ne!(
            report["rule"], "(default deny)",
            "{preset} does not cover {tool}"
        );
        report["rule"]
            .as_str()
            .is_some_and(|rule| rule.ends_with("/action"))
    };
    let mut refused: Vec<_> = tools.iter().filter(is_refused).cloned().collect();
    refused.sort();
    refused
}

/// Checks that a read-only preset admits exactly the tools in `expected`.
#[track_caller]
pub fn assert_admits_only(lab: &Lab, preset: &str, tools: &[String], expected: &str) {
    let refused = always_refused(lab, preset, tools);
    let mut admitted: Vec<_> = tools
        .iter()
        .filter(|tool| !refused.contains(tool))
        .collect();
    admitted.sort();
    assert_eq!(admitted, expected.split_whitespace().collect::<Vec<_>>());
}

/// The guard's reading of each text.
pub fn classify(lab: &Lab, flags: &[&str], texts: &[String]) -> Vec<Value> {
    let read = |texts: &[String]| {
        let mut guard = lab.guard();
        let output = guard
            .args(["classify", "--json"])
            .args(flags)
            .arg("--")
            .args(texts)
            .output()
            .unwrap();
        serde_json::from_slice::<Vec<Value>>(&output.stdout).unwrap()
    };
    texts.chunks(4000).flat_map(read).collect()
}

pub fn fields<'a>(reading: &'a Value, field: &str) -> Vec<&'a str> {
    let commands = reading["commands"].as_array().unwrap();
    commands
        .iter()
        .map(|command| command[field].as_str().unwrap())
        .collect()
}

pub fn classes(reading: &Value) -> Vec<&str> {
    fields(reading, "class")
}
