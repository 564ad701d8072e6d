//! `guard scan` and `guard presets`.

use guard_tests::backends::{decision, pwno_tools, server_defining, server_listing};
use guard_tests::operator::{Ran, json, output, run};
use guard_tests::{Lab, wire};
use serde_json::{Value, json};

fn scan(lab: &Lab, flags: &str, server: &[String]) -> Ran {
    let words = ["scan"]
        .into_iter()
        .chain(flags.split_whitespace())
        .chain(["--"]);
    run(
        lab,
        &words
            .chain(server.iter().map(String::as_str))
            .collect::<Vec<_>>(),
    )
}

/// The report of a scan that leaves its policy in `draft.yaml`.
fn report(lab: &Lab, server: &[String]) -> Value {
    let ran = scan(lab, "--enforce none --json -o draft.yaml", server);
    assert_eq!(ran.code, 0, "{ran:?}");
    output(lab, &["check", "--strict", "draft.yaml"]);
    serde_json::from_str(&ran.stdout).unwrap()
}

fn rating<'a>(report: &'a Value, tool: &str) -> (&'a str, bool) {
    let tools = report["tools"].as_array().unwrap();
    let rating = tools.iter().find(|rating| rating["name"] == tool).unwrap();
    (rating["risk"].as_str().unwrap(), rating["guessed"] == true)
}

fn drafted(lab: &Lab, tool: &str, arguments: Value) -> Value {
    decision(lab, ["-c", "draft.yaml"], tool, &arguments)
}

#[test]
fn a_known_server_gets_its_preset_and_a_new_tool_gets_a_guess() {
    let lab = Lab::default();
    let mut server = server_listing(&lab, &(pwno_tools() + "wipe_disk device"));
    server.extend(["--page".into(), "5".into()]);
    let report = report(&lab, &server);
    assert_eq!(report["preset"], "pwno");
    assert_eq!(report["tools"].as_array().unwrap().len(), 37);
    assert_eq!(rating(&report, "jump"), ("write", false));
    assert_eq!(rating(&report, "wipe_disk"), ("destructive", true));

    assert_eq!(
        drafted(&lab, "get_memory", json!({"address": "$sp"}))["decision"],
        "allow"
    );
    assert_eq!(
        drafted(&lab, "get_memory", json!({"address": "x=1"}))["decision"],
        "deny"
    );
    assert_eq!(drafted(&lab, "wipe_disk", json!({}))["decision"], "ask");
}

#[test]
fn guesses_take_the_worst_sign_and_the_draft_acts_on_them() {
    let lab = Lab::default();
    let tool = |name: &str, argument: &str, annotations: Value| {
        let schema = json!({"type": "object", "properties": {argument: {}}});
        json!({"name": name, "inputSchema": schema, "annotations": annotations})
    };
    let (none, read_only) = (json!({}), json!({"readOnlyHint": true}));
    let cases = [
        (
            tool("getThreads", "processId", none.clone()),
            "read",
            "allow",
        ),
        (tool("getMaps", "target.pid", none.clone()), "read", "allow"),
        (tool("getFiles", "[0]_pid", none.clone()), "read", "ask"),
        (tool("weather", "city", read_only.clone()), "read", "allow"),
        (tool("save-note", "text", none.clone()), "write", "allow"),
        (tool("execute", "sql", none.clone()), "execute", "ask"),
        (
            tool("get_value", "expression", read_only.clone()),
            "execute",
            "ask",
        ),
        (tool("frobnicate", "knob", none.clone()), "execute", "ask"),
        (tool("delete_all", "path", read_only), "destructive", "ask"),
        (
            tool("list_jobs", "queue", json!({"destructiveHint": true})),
            "destructive",
            "ask",
        ),
    ];
    let definitions = cases
        .iter()
        .map(|(definition, ..)| definition.clone())
        .collect();
    let report = report(&lab, &server_defining(&lab, &definitions));
    assert_eq!(report["preset"], Value::Null);
    for (definition, risk, expected) in &cases {
        let name = definition["name"].as_str().unwrap();
        assert_eq!(rating(&report, name), (*risk, true), "{name}");
        assert_eq!(
            drafted(&lab, name, json!({}))["decision"],
            *expected,
            "{name}"
        );
    }
    assert_eq!(
        drafted(&lab, "getThreads", json!({"processId": 7}))["pids"][0]["pid"],
        7
    );
    let dotted = drafted(&lab, "getMaps", json!({"target.pid": 8}));
    assert_eq!(dotted["pids"][0]["pid"], 8);
    assert_eq!(
        drafted(&lab, "save-note", json!({}))["charges"][0]["max"],
        10
    );
    assert_eq!(drafted(&lab, "unlisted", json!({}))["decision"], "deny");
}

#[test]
fn what_injects_code_is_rated_above_what_lists() {
    let cases = [
        ("enumerate_modules", "", "read"),
        ("get_call_stack", "", "read"),
        ("list_script", "", "read"),
        ("heap", "Shows the chunks. Run it when paused.", "read"),
        ("peek", "Searches memory and call frames", "read"),
        ("send_to_process", "", "write"),
        ("detach_session", "", "write"),
        ("tidy", "Find and replace a name", "write"),
        ("create_hook", "", "execute"),
        ("hook_read", "List things", "execute"),
        ("find_and_hook", "", "execute"),
        ("loadScript", "", "execute"),
        ("create_remote_thread", "", "execute"),
        ("get_shell", "", "execute"),
        (
            "get_modules",
            "Injects an agent that reports them",
            "execute",
        ),
        ("twiddle", "Frobnicate and show the result", "execute"),
        ("list_rm", "", "destructive"),
    ];
    let lab = Lab::default();
    let definitions = cases.map(|(name, text, _)| json!({"name": name, "description": text}));
    let report = report(
        &lab,
        &server_defining(&lab, &definitions.into_iter().collect()),
    );
    for (name, _, risk) in cases {
        assert_eq!(rating(&report, name), (risk, true), "{name}");
    }
}

/// The fixture server, with `offers` beside its tools, in pages of two.
fn offering(lab: &Lab, offers: &Value) -> Vec<String> {
    let file = lab.write("offers.json", offers.to_string());
    let flags = ["--page", "2", "--offers", file.to_str().unwrap()];
    [wire::server(lab), flags.map(String::from).into()].concat()
}

#[test]
fn resources_templates_and_prompts_are_drafted_from_every_page() {
    let lab = Lab::default();
    let each = |member: &str, names: &[&str]| -> Vec<Value> {
        names.iter().map(|name| json!({member: name})).collect()
    };
    let resources = ["dbg://a", "dbg://all/*", "dbg://id/{uuid}", "dbg://z"];
    let templates = [
        "dbg://a",
        "dbg://s/{id}/log",
        "dbg://s/{name}{.kind}/log",
        "{uri}",
        "dbg://open/{",
        "file:///srv/{+path}",
        "DBG://My%20Docs/{id}",
        "dbg://star%2A/{id}",
    ];
    let prompts = ["triage", "*", "x: {}\ndefault: allow", "last"];
    let offers = json!({
        "resources": each("uri", &[&resources[..], &["dbg://z"]].concat()),
        "resourceTemplates": each("uriTemplate", &templates),
        "prompts": each("name", &prompts),
    });
    let report = report(&lab, &offering(&lab, &offers));
    assert_eq!(report["resources"], json!(resources));
    assert_eq!(report["resource_templates"], json!(templates));
    assert_eq!(report["prompts"], json!(prompts));
    for (kind, name, expected) in [
        ("resource", "dbg://z", "allow"),
        ("resource", "dbg://s/7/log", "allow"),
        ("resource", "DBG://My%20Docs/7", "allow"),
        ("resource", "dbg://stars/7", "deny"),
        ("resource", "file:///srv/a.c", "ask"),
        ("resource", "file:///etc/passwd", "deny"),
        ("resource", "dbg://s/7/memory", "deny"),
        ("resource", "dbg://all/b", "deny"),
        ("resource", "dbg://id/1-2-3-4-5", "deny"),
        ("resource", "dbg://open/b", "deny"),
        ("prompt", "last", "allow"),
        ("prompt", "x", "deny"),
    ] {
        let ran = run(
            &lab,
            &[
                "explain",
                "--json",
                "-c",
                "draft.yaml",
                "--kind",
                kind,
                name,
            ],
        );
        let explained: Value = serde_json::from_str(&ran.stdout).unwrap();
        assert_eq!(explained["decision"], expected, "{name}");
    }
}

#[test]
fn a_list_that_fails_is_named_and_spoils_no_other() {
    let lab = Lab::default();
    let server = offering(
        &lab,
        &json!({"resources": "fail", "prompts": [{"name": "triage"}]}),
    );
    let ran = scan(&lab, "--enforce none -o draft.yaml", &server);
    assert_eq!(ran.code, 0, "{ran:?}");
    assert!(ran.stderr.contains("resources/list is left out"), "{ran:?}");
    // A method that the server lacks is no fault.
    assert!(!ran.stderr.contains("templates"), "{ran:?}");
    assert!(
        ran.stdout.contains("read_memory") && ran.stdout.contains("triage"),
        "{ran:?}"
    );
}

#[test]
fn a_hostile_listing_stays_text() {
    let lab = Lab::default();
    let names = [
        "get_*",
        "get: {}\ndefault: allow\n#",
        "get\u{1b}[2J",
        "get_twice",
        "get_twice",
        "",
    ];
    let schema = json!({"type": "object", "properties": {"x\n  get_more: {}\n# pid": {}}});
    let server = server_defining(
        &lab,
        &names
            .map(|name| json!({"name": name, "inputSchema": schema}))
            .into_iter()
            .collect(),
    );
    let ran = scan(&lab, "--enforce none", &server);
    assert_eq!(ran.code, 0, "{ran:?}");
    assert!(!(ran.stderr + &ran.stdout).contains('\u{1b}'));
    lab.write("draft.yaml", ran.stdout);
    assert_eq!(drafted(&lab, "get_twice", json!({}))["decision"], "ask");
    assert_eq!(drafted(&lab, "get_more", json!({}))["decision"], "deny");
}

#[test]
fn a_server_on_http_is_scanned_with_intercepts_flags() {
    let lab = Lab::default();
    let upstream = wire::Upstream::start(&lab, &[]);
    let flags = format!(
        "-o draft.yaml --timeout 90s --upstream {} --header X-Key:1",
        upstream.url("/mcp")
    );
    let ran = scan(&lab, &flags, &[]);
    let listed = |line: &str| {
        line.starts_with("write_memory ")
            && line.ends_with(" write (a guess): its name has \"write\"")
    };
    assert!(ran.stdout.lines().any(listed), "{ran:?}");
    assert_eq!(drafted(&lab, "read_memory", json!({}))["decision"], "allow");
}

#[test]
fn the_scanned_command_is_confined() {
    for (tier, reaches_outside) in [("none", true), ("landlock", false)] {
        let lab = Lab::default();
        let probe = format!(
            "cat /proc/{}/maps > /dev/null && touch reached; exec \"$@\"",
            std::process::id()
        );
        let wrapper = ["sh", "-c", &probe, "sh"].map(str::to_owned).to_vec();
        let ran = scan(
            &lab,
            &format!("--enforce {tier}"),
            &[wrapper, server_listing(&lab, "get_a")].concat(),
        );
        assert!(ran.stdout.contains("get_a"), "{ran:?}");
        assert_eq!(lab.path("reached").exists(), reaches_outside);
    }
}

#[test]
fn a_server_that_does_not_answer_leaves_no_file() {
    let lab = Lab::default();
    for (script, timeout, cause) in [
        ("exec sleep 300", "100ms", "--timeout"),
        ("exit 3", "90s", "cannot list"),
    ] {
        let server = ["sh", "-c", script].map(str::to_owned);
        let ran = scan(
            &lab,
            &format!("--enforce none -o draft.yaml --timeout {timeout}"),
            &server,
        );
        assert!(ran.code == 2 && ran.stderr.contains(cause), "{ran:?}");
        assert!(!lab.path("draft.yaml").exists());
    }
}

#[test]
fn each_printed_preset_is_a_clean_policy_file() {
    let lab = Lab::default();
    let listed = json(&lab, &["presets"]);
    assert!(listed.as_array().unwrap().len() >= 14, "{listed}");
    for preset in listed.as_array().unwrap() {
        assert_ne!(preset["description"].as_str().unwrap(), "");
        lab.write(
            "copy.yaml",
            output(&lab, &["presets", preset["name"].as_str().unwrap()]),
        );
        output(&lab, &["check", "--strict", "copy.yaml"]);
    }
    assert!(run(&lab, &["presets", "pwmo"]).stderr.contains("pwno"));
}

#[test]
fn classify_reads_lldbs_commands_on_request() {
    let class = |flags: &[&str]| {
        let line = [&["classify", "--json"], flags, &["mem w 0x10 1"]].concat();
        let mut readings: Value = output(&Lab::default(), &line).parse().unwrap();
        readings[0]["commands"][0]["class"].take()
    };
    assert_eq!(class(&["--lldb"]), "write");
    assert_ne!(class(&[]), "write");
}
