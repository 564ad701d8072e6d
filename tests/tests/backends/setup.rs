//! `guard setup`, on configurations in a scratch home folder.

mod dialects;
mod offers;
#[cfg(feature = "tools")]
mod readme;
#[cfg(feature = "tools")]
mod real_clients;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Output};

use guard_tests::{Lab, binary, wire};
use serde_json::{Value, json};

const JSON: &str = r#"{
  // Ünïcode, and a number that no float holds.
  "other": [9007199254740993, 1.0],
  "SERVERS": {
    "keep": {"command": "true"},
    "dbg": {
      "command": "gdb-mcp", /* the standard one */
      "args": [
        "-v", // loud
        "--",
      ],
      "env": {"KEY": "secret"}
    }
  }
}"#;
const TOML: &str = "model = 'x' # stays\n\n[mcp_servers.dbg]\ncommand = 'gdb-mcp' # the standard one\n\
    args = [\n  '-v', # loud\n  '--',\n]\n\n[mcp_servers.dbg.env]\nKEY = 'secret'\n";

fn place(lab: &Lab, file: &str, text: &str) -> PathBuf {
    fs::create_dir_all(lab.path(file).parent().unwrap()).unwrap();
    lab.write(file, text)
}

fn setup(lab: &Lab, arguments: &str) -> Output {
    setup_with(lab, arguments, &[])
}

fn command(lab: &Lab, arguments: &str) -> Command {
    let mut guard = lab.guard();
    guard.env_clear().env("HOME", lab.path("home")).arg("setup");
    guard.args(arguments.split_whitespace());
    guard
}

fn setup_with(lab: &Lab, arguments: &str, variables: &[(&str, &str)]) -> Output {
    let mut guard = command(lab, arguments);
    guard.envs(variables.iter().copied()).output().unwrap()
}

/// Runs on a terminal, at which `answers` are typed.
fn answer(lab: &Lab, arguments: &str, answers: &str) -> Output {
    let terminal = nix::pty::openpty(None, None).unwrap();
    nix::unistd::write(&terminal.master, answers.as_bytes()).unwrap();
    let mut guard = command(lab, arguments);
    guard.stdin(terminal.slave).output().unwrap()
}

#[track_caller]
fn succeed(lab: &Lab, arguments: &str) -> String {
    let output = setup(lab, arguments);
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

fn read(path: &PathBuf) -> String {
    fs::read_to_string(path).unwrap()
}

fn guard_program() -> String {
    json!(binary("guard-under-test")).to_string()
}

#[test]
fn every_client_is_wrapped_in_place_and_restored() {
    for (client, file, text) in [
        ("claude-code", ".mcp.json", JSON),
        ("claude-code", "home/.claude.json", JSON),
        (
            "claude-desktop",
            "home/.config/Claude/claude_desktop_config.json",
            JSON,
        ),
        ("cursor", ".cursor/mcp.json", JSON),
        ("cursor", "home/.cursor/mcp.json", JSON),
        ("vscode", ".vscode/mcp.json", JSON),
        ("vscode", "home/.config/Code/User/mcp.json", JSON),
        ("codex", ".codex/config.toml", TOML),
        ("codex", "home/.codex/config.toml", TOML),
    ] {
        let lab = Lab::default();
        let text = text.replace(
            "SERVERS",
            if client == "vscode" {
                "servers"
            } else {
                "mcpServers"
            },
        );
        let path = place(&lab, file, &text);
        fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();

        let shown = succeed(&lab, &format!("{client} dbg --preset gdb-mcp --yes"));
        assert!(
            shown
                .lines()
                .any(|line| line.starts_with('+') && line.contains("--preset")),
            "{shown}"
        );
        let quote = if client == "codex" { '\'' } else { '"' };
        let added = r#""run", "--preset", "gdb-mcp", "--name", "dbg", "--", "gdb-mcp", "#;
        let expected = text
            .replace(&format!("{quote}gdb-mcp{quote}"), &guard_program())
            .replace(&format!("{quote}-v"), &format!("{added}{quote}-v"));
        assert_eq!(read(&path), expected, "{file}");
        let backup = path.with_added_extension("guard-backup-1");
        assert_eq!(read(&backup), text);
        for file in [&path, &backup] {
            assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o640);
        }
        let listed: Value = serde_json::from_str(&succeed(&lab, "--json")).unwrap();
        let guarded: Vec<_> = listed
            .as_array()
            .unwrap()
            .iter()
            .filter(|entry| entry["guarded"] == true)
            .collect();
        assert_eq!(
            guarded,
            [&json!({"client": client, "file": path, "server": "dbg", "guarded": true})]
        );

        succeed(&lab, &format!("{client} dbg --undo --yes"));
        assert_eq!(read(&path), text, "{file}");
    }
}

/// Entries as people write them, each with what an undo leaves once the backup no longer fits.
const LAYOUTS: [(&str, &str, &str); 9] = [
    (
        "cursor",
        r#"{"command":"s"}"#,
        r#"{"command":"s", "args": []}"#,
    ),
    (
        "cursor",
        r#"{"args": [ ], "command": "s"}"#,
        r#"{"args": [ ], "command": "s"}"#,
    ),
    (
        "cursor",
        r#"{"command": "s", "args": ["s"]}"#,
        r#"{"command": "s", "args": ["s"]}"#,
    ),
    (
        "cursor",
        r#"{"type": "http", "url": "http://127.0.0.1:1/mcp"}"#,
        r#"{"type": "http", "url": "http://127.0.0.1:1/mcp"}"#,
    ),
    (
        "cursor",
        r#"{"url": "http://127.0.0.1:1/", "headers": {}}"#,
        r#"{"url": "http://127.0.0.1:1/",  "headers": {}}"#,
    ),
    (
        "codex",
        "[mcp_servers.dbg]\r\ncommand = \"s\" # c\r\n",
        "[mcp_servers.dbg]\r\ncommand = \"s\" # c\r\nargs = []\r\n",
    ),
    (
        "codex",
        "mcp_servers.dbg.command = \"s\"\n",
        "mcp_servers.dbg.command = \"s\"\nmcp_servers.dbg.args = []\n",
    ),
    (
        "codex",
        "[mcp_servers]\ndbg = { command = \"s\" }\n",
        "[mcp_servers]\ndbg = { command = \"s\", args = [] }\n",
    ),
    (
        "codex",
        "[mcp_servers.dbg]\nurl = \"http://127.0.0.1:1/\"\n",
        "[mcp_servers.dbg]\nurl = \"http://127.0.0.1:1/\"\n\n",
    ),
];

#[test]
fn undo_restores_every_layout_and_keeps_later_edits() {
    for (client, entry, after_edit) in LAYOUTS {
        let (whole, edit): (fn(&str) -> String, _) = match client {
            "codex" => (str::to_owned, "# later"),
            _ => (
                |entry| format!("\u{feff}{{\"mcpServers\": {{\"dbg\": {entry}}}}}"),
                "// later",
            ),
        };
        let lab = Lab::default();
        let path = lab.write("file", whole(entry));
        let change = |flags| succeed(&lab, &format!("{client} dbg --file file --yes {flags}"));

        change("--preset pwno");
        assert!(read(&path).contains(&guard_program()), "{entry}");
        change("--undo");
        assert_eq!(read(&path), whole(entry));

        change("--preset pwno");
        lab.write("file", read(&path) + edit);
        change("--undo");
        assert_eq!(read(&path), whole(after_edit) + edit);
    }
}

#[test]
fn wrapping_again_replaces_the_policy_and_keeps_a_link_a_link() {
    let lab = Lab::default();
    let path = lab.write(
        "real.json",
        r#"{"mcpServers": {"dbg": {"command": "s", "args": ["a"]}}}"#,
    );
    std::os::unix::fs::symlink(&path, lab.path(".mcp.json")).unwrap();
    succeed(&lab, "claude-code dbg --preset pwno --yes");
    assert_eq!(succeed(&lab, "claude-code dbg --preset pwno --yes"), "");
    succeed(
        &lab,
        "claude-code dbg --preset pwno-readonly --name other --yes",
    );

    let config: Value = serde_json::from_str(&read(&path)).unwrap();
    let expected = json!([
        "run",
        "--preset",
        "pwno-readonly",
        "--name",
        "other",
        "--",
        "s",
        "a"
    ]);
    assert_eq!(config["mcpServers"]["dbg"]["args"], expected);
    assert!(lab.path(".mcp.json").is_symlink());
    assert!(!read(&lab.path("real.json.guard-backup-1")).contains("pwno"));
}

#[test]
fn nothing_changes_without_consent() {
    let lab = Lab::default();
    let text = JSON.replace("SERVERS", "mcpServers");
    let path = lab.write(".mcp.json", &text);
    for (flags, code) in [("", 1), ("--dry-run", 0)] {
        let output = setup(&lab, &format!("claude-code dbg --preset pwno {flags}"));
        assert_eq!(output.status.code(), Some(code));
        assert!(
            String::from_utf8_lossy(&output.stdout).contains("\n-      \"command\": \"gdb-mcp\"")
        );
        assert_eq!(read(&path), text);
    }
}

#[test]
fn what_cannot_be_wrapped_is_refused_with_the_cause_and_left_alone() {
    for (servers, policy, cause) in [
        (
            r#""dbg": {"command": "s"} "x": {}"#,
            "pwno",
            "does not parse",
        ),
        (r#""gdb": {"command": "s"}"#, "pwno", r#"has ["gdb"]"#),
        (
            r#""dbg": {"command": "s"}, "dbg": {"command": "t"}"#,
            "pwno",
            "appears twice",
        ),
        (
            r#""dbg": {"command": "s", "command": "t"}"#,
            "pwno",
            "appears twice",
        ),
        (
            r#""dbg": {"command": "s", "args": [1]}"#,
            "pwno",
            "list of strings",
        ),
        (
            r#""dbg": {"command": "npx -y s"}"#,
            "pwno",
            "move them to `args`",
        ),
        (
            r#""dbg": {"url": "http://127.0.0.1:1/", "headers": {"A": "b"}}"#,
            "pwno",
            "`headers`",
        ),
        (
            r#""dbg": {"type": "sse", "url": "http://127.0.0.1:1/"}"#,
            "pwno",
            "SSE",
        ),
        (
            r#""dbg": {"command": "docker", "args": ["exec", "-i", "s"]}"#,
            "pwno",
            "guard adopt",
        ),
        (
            r#""dbg": {"type": "ws", "url": "ws://127.0.0.1:1/"}"#,
            "pwno",
            "neither a command nor HTTP",
        ),
        (
            r#""dbg": {"url": "unix:///run/s"}"#,
            "pwno",
            "neither a command nor HTTP",
        ),
        (
            r#""dbg": {"command": "guard", "args": ["run", "--header", "@h", "--upstream", "http://127.0.0.1:1/"]}"#,
            "pwno",
            "would be lost",
        ),
        (r#""dbg": {"command": "s"}"#, "pwmo", "pwno"),
    ] {
        let lab = Lab::default();
        let text = format!("{{\"mcpServers\": {{{servers}}}}}");
        let path = lab.write(".mcp.json", &text);
        let output = setup(&lab, &format!("claude-code dbg --preset {policy} --yes"));
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && stderr.contains(cause),
            "{servers}: {stderr}"
        );
        assert_eq!(read(&path), text);
    }
}

#[test]
fn the_wrapped_entry_runs_the_server_behind_the_policy_from_any_folder() {
    let lab = Lab::default();
    let server = wire::server(&lab);
    let entry = json!({"command": server[0], "args": server[1..]});
    let path = lab.write(
        ".mcp.json",
        json!({"mcpServers": {"my server": entry}}).to_string(),
    );
    lab.write(
        "policy.yaml",
        "version: '1'\ndefault: deny\ntools: {echo: {}}\n",
    );
    let mut setup = lab.guard();
    setup
        .env("HOME", lab.path("home"))
        .args(["setup", "claude-code", "my server"]);
    assert!(
        setup
            .args(["-c", "policy.yaml", "--enforce", "none", "--yes"])
            .output()
            .unwrap()
            .status
            .success()
    );

    let config: Value = serde_json::from_str(&read(&path)).unwrap();
    let entry = &config["mcpServers"]["my server"];
    let arguments = entry["args"]
        .as_array()
        .unwrap()
        .iter()
        .map(|word| word.as_str().unwrap());
    let mut command = Command::new(entry["command"].as_str().unwrap());
    let mut client = wire::Client::spawn(command.args(arguments).env_clear().current_dir("/"));
    client.initialize();
    assert!(wire::succeeded(&client.call("echo", json!({}))));
    assert!(wire::refusing_rule(&client.call("other", json!({}))).is_some());
    assert_eq!(wire::called(&lab), ["echo"]);
}

/// The state of each `dbg` in the list, in order.
fn states(lab: &Lab, client: &str) -> Vec<String> {
    let listed = succeed(lab, client);
    let rows = listed.lines().filter(|row| row.contains(" dbg "));
    rows.filter_map(|row| Some(row.split_whitespace().nth(2)?.to_owned()))
        .collect()
}

#[test]
fn a_server_is_guarded_only_once_every_entry_that_may_be_launched_is() {
    let (usual, vscode) = (
        JSON.replace("SERVERS", "mcpServers"),
        JSON.replace("SERVERS", "servers"),
    );
    for (client, files) in [
        (
            "cursor",
            [
                (".cursor/mcp.json", &usual),
                ("home/.cursor/mcp.json", &usual),
            ],
        ),
        (
            "vscode",
            [(".vscode/mcp.json", &vscode), (".mcp.json", &usual)],
        ),
        (
            "vscode",
            [
                ("home/.config/Code/User/mcp.json", &vscode),
                ("home/.config/Code/User/profiles/1/mcp.json", &vscode),
            ],
        ),
        (
            "vscode",
            [
                (".vscode/mcp.json", &vscode),
                ("home/.copilot/mcp-config.json", &usual),
            ],
        ),
    ] {
        let lab = Lab::default();
        let paths = files.map(|(file, text)| place(&lab, file, text));
        let wrap = format!("{client} dbg --preset pwno --yes");
        let only_one = setup(&lab, &format!("{wrap} --file {}", files[0].0));
        assert!(String::from_utf8_lossy(&only_one.stderr).contains("NOT guarded"));
        assert_eq!(states(&lab, client), ["partly", "direct"]);
        assert!(!succeed(&lab, "--json").contains("true"));

        let report: Value =
            serde_json::from_str(&succeed(&lab, &format!("{wrap} --json"))).unwrap();
        assert_eq!(report["others"][0]["file"], json!(paths[1]));
        assert_eq!(states(&lab, client), ["guarded", "guarded"]);
        succeed(&lab, &format!("{client} dbg --undo --yes"));
        assert_eq!(
            paths.each_ref().map(read),
            files.map(|(_, text)| text.clone())
        );
    }
}

#[test]
fn a_url_that_may_hold_a_secret_stays_off_the_command_line_and_still_works() {
    let lab = Lab::default();
    let upstream = wire::Upstream::start(&lab, &[]);
    let address = upstream.address;
    for (url, works) in [
        (format!("http://{address}/mcp?api_key=hunter2"), true),
        (format!("http://me:hunter2@{address}/mcp"), true),
        (format!("http://{address}/s/hunter2/mcp"), false),
        ("${hunter2}".to_owned(), false),
    ] {
        let before = json!({"mcpServers": {"dbg": {"type": "http", "url": url}}});
        let path = lab.write(".mcp.json", before.to_string());
        succeed(&lab, "claude-code dbg --preset gdb-mcp --yes");
        succeed(
            &lab,
            "claude-code dbg --preset pwno --state-dir state --yes",
        );
        let after: Value = serde_json::from_str(&read(&path)).unwrap();
        let entry = &after["mcpServers"]["dbg"];
        assert!(!entry["args"].to_string().contains("hunter2"), "{entry}");
        assert_eq!(entry["env"], json!({"GUARD_UPSTREAM_URL": url}));
        if works {
            let mut launch = Command::new(entry["command"].as_str().unwrap());
            launch.args(
                entry["args"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .flat_map(Value::as_str),
            );
            let mut client =
                wire::Client::spawn(launch.env_clear().env("GUARD_UPSTREAM_URL", &url));
            assert!(wire::succeeded(
                &client.exchange(&wire::initialize(wire::LEGACY))
            ));
        }
        // The client has written the file again, so no backup fits.
        lab.write(".mcp.json", serde_json::to_string_pretty(&after).unwrap());
        succeed(&lab, "claude-code dbg --undo --yes");
        assert_eq!(serde_json::from_str::<Value>(&read(&path)).unwrap(), before);
    }
}

#[test]
fn the_guards_variables_reach_it_through_clients_that_drop_them() {
    let variables = [
        ("GUARD_WEBHOOK_SECRET", "hush"),
        ("https_proxy", "unneeded"),
        ("OTHER", "x"),
    ];
    for (client, expected) in [
        ("cursor", "${env:GUARD_WEBHOOK_SECRET}"),
        ("windsurf", "${env:GUARD_WEBHOOK_SECRET}"),
        ("gemini", "${GUARD_WEBHOOK_SECRET}"),
        ("claude-desktop", "hush"),
        ("cline", "hush"),
    ] {
        for env in [json!({}), json!({"KEY": "kept"})] {
            let lab = Lab::default();
            let before = json!({"mcpServers": {"dbg": {"command": "s", "env": env}}}).to_string();
            let path = lab.write("file", &before);
            let wrap = |mode| {
                fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
                let line = format!("{client} dbg --file file --preset pwno --yes");
                setup_with(&lab, &line, &variables).status.success()
            };
            assert_eq!(wrap(0o644), expected != "hush");
            assert!(wrap(0o600));
            let after: Value = serde_json::from_str(&read(&path)).unwrap();
            let mut wanted = env.clone();
            wanted["GUARD_WEBHOOK_SECRET"] = expected.into();
            assert_eq!(after["mcpServers"]["dbg"]["env"], wanted);
            succeed(&lab, &format!("{client} dbg --file file --undo --yes"));
            assert_eq!(read(&path), before);
        }
    }
}

#[test]
fn man_pages_and_completions_cover_the_commands() {
    let lab = Lab::default();
    for kind in ["man", "completions"] {
        assert!(
            lab.guard()
                .args(["generate", kind, "out"])
                .status()
                .unwrap()
                .success()
        );
    }
    assert!(read(&lab.path("out/guard-setup.1")).contains(r"\-\-undo"));
    assert!(!lab.path("out/guard-generate.1").exists());
    for file in ["guard.1", "guard.bash", "guard.fish", "_guard"] {
        assert!(
            read(&lab.path("out").join(file)).contains("setup"),
            "{file}"
        );
    }
    let script = "source out/guard.bash; COMP_WORDS=(guard setup cur); COMP_CWORD=2; _guard guard cur setup; echo $COMPREPLY";
    let completed = Command::new("bash")
        .args(["-c", script])
        .current_dir(lab.path(""))
        .output()
        .unwrap();
    assert_eq!(completed.stdout, b"cursor\n");
}

#[test]
fn a_sandbox_is_offered_and_its_flags_are_passed_on() {
    let lab = Lab::default();
    let path = place(
        &lab,
        ".mcp.json",
        r#"{"mcpServers": {"dbg": {"command": "gdb-mcp"}}}"#,
    );
    let line = "claude-code dbg --preset gdb-mcp";
    let unasked = setup(&lab, &format!("{line} --yes"));
    assert!(String::from_utf8_lossy(&unasked.stderr).contains("--sandbox closes them"));
    assert!(!read(&path).contains("--sandbox"));

    assert!(answer(&lab, line, "\ny\n").status.success());
    assert!(read(&path).contains("--sandbox"));

    succeed(
        &lab,
        &format!("{line} --yes --read samples --connect *.test:443 --memory 2G"),
    );
    let entry: Value = serde_json::from_str(&read(&path)).unwrap();
    let words = entry["mcpServers"]["dbg"]["args"]
        .as_array()
        .unwrap()
        .iter();
    let words: Vec<_> = words.map(|word| word.as_str().unwrap()).collect();
    let samples = lab.path("samples");
    let flags = format!(
        "--sandbox --read {} --connect *.test:443 --memory 2GiB",
        samples.display()
    );
    assert!(words.join(" ").contains(&flags), "{words:?}");
}
