//! The clients that spell an entry, or place a file, in a way of their own.

use guard_tests::Lab;
use serde_json::{Value, json};

use super::{JSON, guard_program, place, read, setup, setup_with, states, succeed};

const OPENCODE: &str = r#"{"mcp": {"dbg": {"type": "local", "command": [
  "gdb-mcp", // the standard one
  "-v"
]}}}"#;
const GOOSE: &str = "\
GOOSE_MODEL: m # stays
extensions:
  developer: {type: builtin, name: developer}
  dbg:
    type: stdio
    cmd: gdb-mcp # the standard one
    args:
    # loud
    - '-v'
    envs: {}
";
const URL: &str = "http://127.0.0.1:1/mcp?key=hunter2";

fn sample(client: &str) -> String {
    match client {
        "opencode" => OPENCODE.to_owned(),
        "goose" => GOOSE.to_owned(),
        "zed" => JSON.replace("SERVERS", "context_servers"),
        _ => JSON.replace("SERVERS", "mcpServers"),
    }
}

/// A file whose one server is `entry`. Goose's is YAML in flow style.
fn file_with(client: &str, entry: &Value) -> String {
    match client {
        "opencode" => json!({"mcp": {"dbg": entry}}).to_string(),
        "goose" => format!("extensions:\n  dbg: {entry}\n"),
        "zed" => json!({"context_servers": {"dbg": entry}}).to_string(),
        _ => json!({"mcpServers": {"dbg": entry}}).to_string(),
    }
}

#[test]
fn each_file_is_found_wrapped_and_restored() {
    let extension = "home/.config/Code/User/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json";
    #[rustfmt::skip]
    let places = [
        ("gemini", ".gemini/settings.json", None),
        ("gemini", "home/.gemini/settings.json", None),
        ("gemini", "moved/.gemini/settings.json", Some(("GEMINI_CLI_HOME", "moved"))),
        ("gemini", "moved/system-defaults.json", Some(("GEMINI_CLI_SYSTEM_SETTINGS_PATH", "moved/a"))),
        ("opencode", "opencode.jsonc", None),
        ("opencode", ".opencode/opencode.json", None),
        ("opencode", "home/.config/opencode/opencode.json", None),
        ("opencode", "moved", Some(("OPENCODE_CONFIG", "moved"))),
        ("opencode", "moved/opencode.json", Some(("OPENCODE_CONFIG_DIR", "moved"))),
        ("copilot", ".mcp.json", None),
        ("copilot", ".github/mcp.json", None),
        ("copilot", "moved/mcp-config.json", Some(("COPILOT_HOME", "moved"))),
        ("windsurf", "home/.codeium/windsurf/mcp_config.json", None),
        ("windsurf", "home/.config/devin/mcp_config.json", None),
        ("windsurf", ".devin/mcp_config.json", None),
        ("zed", ".zed/settings.json", None),
        ("zed", "moved/zed/settings.json", Some(("XDG_CONFIG_HOME", "moved"))),
        ("cline", "home/.cline/data/settings/cline_mcp_settings.json", None),
        ("cline", extension, None),
        ("cline", "moved", Some(("CLINE_MCP_SETTINGS_PATH", "moved"))),
        ("goose", "home/.config/goose/config.yaml", None),
        ("goose", "moved/config/config.yaml", Some(("GOOSE_PATH_ROOT", "moved"))),
        ("goose", "moved", Some(("GOOSE_ADDITIONAL_CONFIG_FILES", "moved"))),
    ];
    for (client, file, variable) in places {
        let (lab, text) = (Lab::default(), sample(client));
        let path = place(&lab, file, &text);
        let moved = variable.map(|(name, value)| (name, lab.path(value).display().to_string()));
        let variables = Vec::from_iter(moved.iter().map(|(name, value)| (*name, &**value)));
        let run = |flags: &str| {
            let output = setup_with(&lab, &format!("{client} {flags}"), &variables);
            assert!(output.status.success(), "{file}: {output:?}");
            output.stdout
        };
        run("dbg --preset gdb-mcp --yes");
        let listed: Vec<Value> = serde_json::from_slice(&run("--json")).unwrap();
        let listed = Vec::from_iter(listed.iter().filter(|row| row["server"] != "keep"));
        let row = json!({"client": client, "file": path, "server": "dbg", "guarded": true});
        assert_eq!(listed, [&row]);
        assert!(read(&path).contains("the standard one"));
        run("dbg --undo --yes");
        assert_eq!(read(&path), text, "{file}");
    }
}

#[test]
fn goose_keeps_its_comments_and_line_ends_with_or_without_a_backup() {
    let added = [
        "run",
        "\"--preset\"",
        "pwno",
        "\"--name\"",
        "dbg",
        "\"--\"",
        "gdb-mcp",
    ];
    let added = added.map(|word| format!("    - {word}\n")).concat();
    for line_end in ["\n", "\r\n"] {
        let (lab, text) = (Lab::default(), GOOSE.replace('\n', line_end));
        let path = lab.write("file", &text);
        succeed(
            &lab,
            "goose dbg --file file --yes --preset gdb-mcp --sandbox",
        );
        succeed(&lab, "goose dbg --file file --yes --preset pwno");
        let expected = GOOSE
            .replace("gdb-mcp", guard_program().trim_matches('"'))
            .replace("    # loud", &format!("{added}    # loud"));
        assert_eq!(read(&path), expected.replace('\n', line_end));

        lab.write("file", read(&path) + "# later");
        succeed(&lab, "goose dbg --file file --yes --undo");
        assert_eq!(read(&path), text + "# later");
    }
}

#[test]
fn a_url_becomes_a_command_in_each_dialect_and_a_url_again() {
    let program: Value = serde_json::from_str(&guard_program()).unwrap();
    let words = "run --preset pwno --name dbg --upstream env:GUARD_UPSTREAM_URL".split(' ');
    let args = Vec::from_iter(words.map(Value::from));
    let env = json!({"GUARD_UPSTREAM_URL": URL});
    let plain = json!({"command": program, "args": args, "env": env});
    let typed = json!({"type": "stdio", "command": program, "args": args, "env": env});
    let line = [vec![program.clone()], args.clone()].concat();
    for (client, before, after) in [
        ("gemini", json!({"httpUrl": URL}), plain.clone()),
        ("gemini", json!({"type": "http", "url": URL}), typed.clone()),
        ("windsurf", json!({"serverUrl": URL}), plain.clone()),
        ("windsurf", json!({"url": URL}), plain.clone()),
        ("zed", json!({"url": URL}), plain),
        (
            "copilot",
            json!({"type": "http", "url": URL}),
            typed.clone(),
        ),
        (
            "cline",
            json!({"type": "streamableHttp", "url": URL}),
            typed.clone(),
        ),
        (
            "cline",
            json!({"transport": {"type": "streamableHttp", "url": URL}}),
            json!({"transport": typed}),
        ),
        (
            "opencode",
            json!({"type": "remote", "url": URL, "oauth": false}),
            json!({"type": "local", "command": line, "environment": env, "oauth": false}),
        ),
    ] {
        let lab = Lab::default();
        let path = lab.write("file", file_with(client, &before));
        let parsed = |text: String| serde_json::from_str::<Value>(&text).unwrap();
        succeed(
            &lab,
            &format!("{client} dbg --file file --yes --preset pwno"),
        );
        assert_eq!(parsed(read(&path)), parsed(file_with(client, &after)));

        // The client has written the file again, so no backup fits.
        lab.write("file", format!("{:#}", parsed(read(&path))));
        succeed(&lab, &format!("{client} dbg --file file --yes --undo"));
        assert_eq!(parsed(read(&path)), parsed(file_with(client, &before)));
    }
}

#[test]
fn a_goose_url_moves_to_its_variables_and_back() {
    let lab = Lab::default();
    let entry = |lines: &str| format!("extensions:\n  dbg:\n    headers: {{}}\n{lines}");
    let text = entry(&format!(
        "    type: streamable_http\n    uri: \"{URL}\" # lab\n    envs: {{}}\n"
    ));
    let path = lab.write("file", &text);
    succeed(&lab, "goose dbg --file file --yes --preset pwno");
    let expected = format!(
        "    type: stdio\n    cmd: {} # lab\n    envs:\n      GUARD_UPSTREAM_URL: \"{URL}\"\n    \
         args: [run, \"--preset\", pwno, \"--name\", dbg, \"--upstream\", \"env:GUARD_UPSTREAM_URL\"]\n",
        guard_program().trim_matches('"')
    );
    assert_eq!(read(&path), entry(&expected));
    lab.write("file", read(&path) + "# later");
    succeed(&lab, "goose dbg --file file --yes --undo");
    assert_eq!(read(&path), text + "# later");
}

#[test]
fn what_would_change_its_meaning_is_refused() {
    let http = "streamable_http";
    #[rustfmt::skip]
    let refused = [
        ("gemini", json!({"httpUrl": URL, "url": URL}), "one `url` or `httpUrl`"),
        ("gemini", json!({"httpUrl": URL, "authProviderType": "a"}), "`authProviderType`"),
        ("opencode", json!({"type": "local", "command": "s"}), "list of strings as `command`"),
        ("opencode", json!({"type": "local", "command": ["s -v"]}), "holds arguments"),
        ("opencode", json!({"type": "remote", "url": URL, "oauth": {"scope": "a"}}), "`oauth`"),
        ("windsurf", json!({"url": URL, "transport": "sse"}), "SSE"),
        ("zed", json!({"settings": {}}), "needs either"),
        ("cline", json!({"url": URL}), "SSE"),
        ("cline", json!({"transport": {"type": "streamableHttp", "url": URL}, "oauth": {"a": 1}}), "`oauth`"),
        ("cline", json!({"transport": {"command": "s"}, "command": "t"}), "appears twice"),
        ("goose", json!({"type": http, "uri": URL, "socket": "/run/s"}), "neither a command"),
        ("goose", json!({"type": http, "uri": URL, "client_id": "a"}), "`client_id`"),
        ("goose", json!({"type": http, "uri": "http://a/${KEY}"}), "write the URL out"),
    ];
    let refused = refused.map(|(client, entry, cause)| (client, file_with(client, &entry), cause));
    let alias = "shared: &a [x]\nextensions:\n  dbg: {cmd: s, args: *a}\n";
    for (client, text, cause) in refused.into_iter().chain([
        ("goose", alias.to_owned(), "edit it by hand"),
        (
            "goose",
            format!("{GOOSE}    cmd: t\n"),
            "line 11: `cmd` is given twice",
        ),
    ]) {
        let lab = Lab::default();
        let path = lab.write("file", &text);
        let output = setup(
            &lab,
            &format!("{client} dbg --file file --yes --preset pwno"),
        );
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(said.contains(cause), "{text}: {said}");
        assert_eq!((output.status.code(), read(&path)), (Some(2), text));
    }
}

#[test]
fn a_shared_file_is_listed_for_the_client_that_leaves_it_open() {
    let lab = Lab::default();
    let servers = json!({"mcpServers": {"dbg": {"command": "s"}}});
    let project = lab.path("").canonicalize().unwrap();
    let own = json!({"projects": {project.to_str().unwrap(): servers}});
    place(&lab, "home/.claude.json", &own.to_string());
    succeed(&lab, "claude-code dbg --preset pwno --yes");
    lab.write(".mcp.json", servers.to_string());
    assert!(succeed(&lab, "claude-code").contains("unused"));
    let all = succeed(&lab, "");
    assert!(all.contains("direct") && !all.contains("unused"), "{all}");
}

#[test]
fn the_less_usual_tables_of_servers_are_guarded_too() {
    let lab = Lab::default();
    let nested = json!({"dbg": {"type": "local", "command": ["s"]}});
    let nested = json!({"mcp": {"servers": nested, "timeout": {"startup": 1}}});
    place(
        &lab,
        "home/.config/opencode/config.json",
        &nested.to_string(),
    );
    lab.write("opencode.json", r#"{"mcp": {"dbg": {"enabled": true}}}"#);
    succeed(&lab, "opencode dbg --preset pwno --yes");
    assert_eq!(states(&lab, "opencode"), ["unused", "guarded"]);
    assert_eq!(succeed(&lab, "opencode").lines().count(), 2);

    lab.write(".mcp.json", r#"{"dbg": {"command": "s"}}"#);
    place(&lab, "home/.copilot/mcp-config.json", &sample("copilot"));
    succeed(&lab, "copilot dbg --preset pwno --yes");
    assert_eq!(states(&lab, "copilot"), ["guarded", "guarded"]);
}

#[test]
fn one_broken_file_does_not_hide_the_other_clients() {
    let lab = Lab::default();
    place(&lab, ".zed/settings.json", "{");
    place(&lab, "home/.config/goose/config.yaml", GOOSE);
    let output = setup(&lab, "");
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stdout).starts_with("goose "));
    assert!(String::from_utf8_lossy(&output.stderr).contains("settings.json does not parse"));
}
