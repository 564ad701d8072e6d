//! Metrics, the health route and the copies of the log that leave the box.

use std::os::unix::net::UnixDatagram;

use guard_tests::operator::{self, ASKING, Receiver, get};
use guard_tests::wire::{self, Client};
use guard_tests::{Lab, PATIENCE, wait_for};
use serde_json::{Value, json};

fn stored_lines(lab: &Lab) -> Vec<String> {
    let text = std::fs::read_to_string(&operator::log_files(lab)[0]).unwrap();
    text.lines().map(str::to_owned).collect()
}

#[test]
fn metrics_count_what_happened_and_back_every_example_alert() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ASKING, &["--name", "lab", "--metrics", "127.0.0.1:0"]);
    let address = operator::metrics_address(&client);
    for tool in ["echo", "shell", "shell"] {
        client.call(tool, json!({}));
    }
    client.start_call("echo", json!({"hang": true}));
    let metrics = wait_for("the last call to be in flight", || {
        let (_, metrics) = get(&address, "/metrics");
        metrics
            .contains("guard_calls_in_flight{domain=\"lab\"} 1")
            .then_some(metrics)
    });
    for series in [
        r#"guard_decisions_total{domain="lab",decision="deny"} 2"#,
        r#"guard_kernel_denials_total{domain="lab",link="no_call"} 0"#,
        r#"guard_lost_events_total{domain="lab",what="kernel"} 0"#,
        r#"guard_domain_info{domain="lab",tier="none",observe="false""#,
        r#"guard_call_duration_seconds_count{domain="lab"}"#,
    ] {
        assert!(metrics.contains(series), "no {series} in:\n{metrics}");
    }
    let alerts = include_str!("../../../packaging/alerts.yml");
    let words = alerts.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let used: Vec<_> = words.filter(|word| word.starts_with("guard_")).collect();
    assert!(used.len() >= 5);
    for name in used {
        assert!(
            metrics.contains(&format!("\n{name}{{")),
            "an alert uses {name}"
        );
    }
    assert_eq!(get(&address, "/health"), (200, "ok\n".to_owned()));
    assert_eq!(get(&address, "/other").0, 404);
}

#[test]
fn journald_gets_every_record() {
    let lab = Lab::default();
    let journald = UnixDatagram::bind(lab.path("journal")).unwrap();
    journald.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut client = wire::session(&lab, ASKING, &["--log-journald=journal"]);
    client.call("shell", json!({"\nPRIORITY=0": 1}));
    client.close_stdin();
    let mut entries = Vec::<String>::new();
    while entries
        .last()
        .is_none_or(|entry| !entry.contains("GUARD_EVENT=stop"))
    {
        let mut buffer = [0; 4096];
        let length = journald.recv(&mut buffer).unwrap();
        entries.push(String::from_utf8(buffer[..length].to_vec()).unwrap());
    }
    let messages = entries.iter().flat_map(|entry| entry.lines());
    let messages: Vec<_> = messages
        .filter_map(|line| line.strip_prefix("MESSAGE="))
        .collect();
    assert_eq!(messages, stored_lines(&lab));
    let denial = entries.iter().find(|entry| entry.contains("deny")).unwrap();
    assert!(denial.contains("\nPRIORITY=4\n") && !denial.contains("\nPRIORITY=0"));
}

#[test]
fn the_head_that_otlp_keeps_exposes_a_rolled_back_log() {
    let (lab, collector) = (Lab::default(), Receiver::start(1));
    let mut command = wire::run(&lab, ASKING);
    command.env("GUARD_OTLP_HEADERS", "x-team=lab");
    command
        .args(["--log-otlp", &collector.url, "--"])
        .args(wire::server(&lab));
    let mut client = Client::spawn(&mut command);
    client.initialize();
    client.call("shell", json!({}));
    let mut copies = Vec::<String>::new();
    while copies.last().is_none_or(|line| !line.contains("deny")) {
        let post = collector.next_post();
        assert!(post.head.contains("x-team: lab") && post.head.contains("application/json"));
        let body: Value = serde_json::from_str(&post.body).unwrap();
        let records = body["resourceLogs"][0]["scopeLogs"][0]["logRecords"].as_array();
        let line = |record: &Value| record["body"]["stringValue"].as_str().unwrap().to_owned();
        copies.extend(records.unwrap().iter().map(line));
    }
    assert_eq!(copies, stored_lines(&lab));
    client.close();

    let head: Value = serde_json::from_str(copies.last().unwrap()).unwrap();
    let verify = ["log", "verify", "--anchor", head["hash"].as_str().unwrap()];
    operator::output(&lab, &verify);
    std::fs::remove_dir_all(lab.state()).unwrap();
    wire::session(&lab, ASKING, &[]).close();
    operator::output(&lab, &verify[..2]);
    assert_eq!(operator::run(&lab, &verify).code, 1);
}

#[test]
fn a_sink_that_stalls_holds_up_no_call() {
    let lab = Lab::default();
    let _never_read = UnixDatagram::bind(lab.path("journal")).unwrap();
    let mut client = wire::session(&lab, ASKING, &["--log-journald=journal"]);
    for _ in 0..600 {
        assert!(wire::succeeded(&client.call("echo", json!({}))));
    }
    client.close();
    client.stderr_line("a sink did not take the last records");
    assert_eq!(operator::tool_calls(&lab).len(), 600);
}

#[test]
fn a_sink_or_an_address_that_cannot_work_stops_the_start() {
    let (lab, taken) = (Lab::default(), Receiver::start(0));
    let metrics = format!("--metrics={}", taken.url.split('/').nth(2).unwrap());
    for (flag, complaint) in [
        ("--log-journald=absent", "journald is not at absent"),
        ("--log-otlp=nonsense", "http://"),
        (&metrics, "cannot serve metrics"),
    ] {
        let mut command = wire::run(&lab, ASKING);
        let mut client = Client::spawn(command.args([flag, "--"]).args(wire::server(&lab)));
        assert_eq!(client.wait().code(), Some(2));
        client.stderr_line(complaint);
        assert!(!wire::record(&lab).exists());
    }
}
