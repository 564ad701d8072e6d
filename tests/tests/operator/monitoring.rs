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
        let length = wait_for("an entry", || journald.recv(&mut buffer).ok());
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

fn missed_by_sinks(address: &str) -> u64 {
    let metrics = get(address, "/metrics").1;
    let line = metrics.lines().find(|line| line.contains(r#"what="sink""#));
    line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
}

fn session_with(lab: &Lab, collector: &Receiver) -> Client {
    let mut command = wire::run(lab, ASKING);
    command.env("GUARD_OTLP_HEADERS", "authorization=Bearer%20a%2Cb");
    command.args([
        "--metrics",
        "127.0.0.1:0",
        "--log-otlp",
        &collector.url,
        "--",
    ]);
    Client::spawn(command.args(wire::server(lab)))
}

#[test]
fn what_the_collector_rejects_is_counted_and_not_sent_again() {
    for answer in [
        (
            "200 ",
            r#"{"partialSuccess":{"rejectedLogRecords":"1","errorMessage":"too old"}}"#,
        ),
        (
            "200 ",
            r#"{"partialSuccess":{"rejectedLogRecords":1,"errorMessage":"too old"}}"#,
        ),
        ("400 ", r#"{"message":"too old"}"#),
        ("500 ", r#"{"message":"too old"}"#),
    ] {
        let (lab, collector) = (Lab::default(), Receiver::answering(&[answer]));
        let mut client = session_with(&lab, &collector);
        let first = collector.next_post();
        client.initialize();
        let second = collector.next_post();
        assert!(first.body.contains("start") && !second.body.contains("start"));
        assert_eq!(missed_by_sinks(&operator::metrics_address(&client)), 1);
        assert!(client.stderr_line("do not reach OTLP").contains("too old"));
        operator::logged(&lab, "notice", |notice| {
            notice["text"] == "up to 1 records did not reach OTLP"
        });
    }
}

#[test]
fn a_throttled_post_is_sent_again_no_sooner_than_asked() {
    let collector = Receiver::answering(&[("429 \r\nretry-after: 2", "")]);
    let lab = Lab::default();
    let client = session_with(&lab, &collector);
    let (first, second) = (collector.next_post(), collector.next_post());
    assert_eq!(first.body, second.body);
    assert!((second.arrived - first.arrived).as_secs() >= 2);
    assert_eq!(missed_by_sinks(&operator::metrics_address(&client)), 0);
}

#[test]
fn otlp_headers_are_percent_decoded() {
    let (lab, collector) = (Lab::default(), Receiver::start(0));
    let _client = session_with(&lab, &collector);
    assert!(
        collector
            .next_post()
            .head
            .contains("authorization: bearer a,b")
    );
}

#[test]
#[ignore = "runs in the VM"]
fn the_real_journald_keeps_each_record_with_its_fields() {
    let lab = Lab::default();
    let name = format!("journal-{}", std::process::id());
    let mut client = wire::session(&lab, ASKING, &["--name", &name, "--log-journald"]);
    client.call("shell", json!({"é\nPRIORITY=0": 1}));
    client.close();
    let stored = stored_lines(&lab);
    let entries = wait_for("journald to show the records", || {
        let mut journalctl = std::process::Command::new("journalctl");
        journalctl.args(["--all", "--output=json", "SYSLOG_IDENTIFIER=guard"]);
        let output = journalctl.arg(format!("GUARD_DOMAIN={name}")).output();
        let text = String::from_utf8(output.unwrap().stdout).unwrap();
        let entries = text.lines().map(|line| serde_json::from_str(line).unwrap());
        Some(entries.collect::<Vec<Value>>()).filter(|entries| entries.len() >= stored.len())
    });
    for (entry, line) in entries.iter().zip(&stored) {
        let record: Value = serde_json::from_str(line).unwrap();
        assert_eq!(entry["MESSAGE"], **line);
        assert_eq!(entry["GUARD_EVENT"], record["event"]);
        assert_eq!(entry["PRIORITY"] == "4", record["decision"] == "deny");
    }
}

#[test]
fn a_sink_that_stalls_holds_up_no_call() {
    // With their results, more records than the sink's queue and the socket hold together.
    const CALLS: usize = 5000;
    let lab = Lab::default();
    let _never_read = UnixDatagram::bind(lab.path("journal")).unwrap();
    let flags = ["--log-journald=journal", "--metrics", "127.0.0.1:0"];
    let mut client = wire::session(&lab, ASKING, &flags);
    for _ in 0..CALLS {
        assert!(wire::succeeded(&client.call("echo", json!({}))));
    }
    let missed = missed_by_sinks(&operator::metrics_address(&client));
    assert!(missed > 0, "the queue never filled");
    client.close();
    client.stderr_line("a sink did not take the last records");
    assert_eq!(operator::tool_calls(&lab).len(), CALLS);
}

#[test]
fn a_tier_that_reports_no_kernel_denials_never_claims_that_there_were_none() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ASKING, &["--name", "lab", "--metrics", "127.0.0.1:0"]);
    client.call("echo", json!({}));
    // The second leaves the guard's start out.
    for filter in [&[][..], &["--tool", "echo"]] {
        let report = [&["report"], filter].concat();
        let page = operator::output(&lab, &report);
        assert!(page.contains("not recorded</b> kernel denials"), "{page}");
        assert!(!page.contains("0</b> kernel denials"));
        let totals = &operator::json(&lab, &report)["totals"];
        assert_eq!(totals["kernel_denials_recorded"], false);
    }
    assert!(operator::output(&lab, &["status"]).contains("denials are not recorded"));
    let metrics = get(&operator::metrics_address(&client), "/metrics").1;
    assert!(metrics.contains(r#"guard_kernel_denials_recorded{domain="lab"} 0"#));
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
