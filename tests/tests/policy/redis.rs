//! Guards on separate hosts with one Redis, and its faults.

mod failover;
mod tls;

use guard_tests::Lab;
use guard_tests::policy::Redis;
use guard_tests::wire::{self, Client};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{policy, successes};

const KEY: &str = "guard:global:0::sliding:86400000:c";

fn limited() -> String {
    policy("t: {limits: [{counter: c, max: 10, window: day, scope: global}]}, free: {}")
}

fn host(redis: &Redis, flags: &[&str]) -> (Client, Lab) {
    host_at(&redis.dsn(), flags)
}

fn host_at(dsn: &str, flags: &[&str]) -> (Client, Lab) {
    let lab = Lab::default();
    let client = wire::session(&lab, &limited(), &[&["--state-dsn", dsn], flags].concat());
    (client, lab)
}

fn tls_flags<'a>(ca: &'a str, cert: &'a str, key: &'a str) -> [&'a str; 6] {
    ["--state-ca", ca, "--state-cert", cert, "--state-key", key]
}

/// The message of a guard that launches nothing even in the open mode, and repeats no password.
#[track_caller]
fn refusal_to_start(dsn: &str, flags: &[&str]) -> String {
    let lab = Lab::default();
    let mut command = wire::run(&lab, &limited());
    command.args(["--state-dsn", dsn, "--state-fail-mode", "open"]);
    let command = command.args(flags).arg("--").args(wire::server(&lab));
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(2), "{message}");
    assert!(!message.contains("hunter2") && !message.contains(Redis::PASSWORD));
    assert!(!wire::record(&lab).exists());
    message
}

/// The message of a call that the store keeps from passing.
#[track_caller]
fn store_refusal(client: &mut Client) -> String {
    let refusal = client.call("t", json!({}));
    assert_eq!(wire::refusing_rule(&refusal), Some("(store)"), "{refusal}");
    wire::text(&refusal)
}

#[test]
fn two_hosts_admit_exactly_max_across_a_restart() {
    let mut redis = Redis::start();
    let [(mut one, one_lab), (mut other, other_lab)] = [(); 2].map(|()| host(&redis, &[]));
    assert_eq!(
        [successes(&mut one, "t", 3), successes(&mut other, "t", 3)],
        [3, 3]
    );
    redis.crash();
    let message = store_refusal(&mut one);
    assert_eq!(successes(&mut one, "free", 1), 1);
    redis.revive();
    assert_eq!(
        [successes(&mut other, "t", 2), successes(&mut one, "t", 9)],
        [2, 2]
    );
    one.stderr_line("counts are kept in redis://127.");
    assert_eq!(
        wire::called(&one_lab).len() + wire::called(&other_lab).len(),
        10 + 1
    );
    assert!(redis.command(&["TTL", KEY]).parse::<i64>().unwrap() > 0);

    let reports = ["status", "log"].map(|command| crate::guard(&one_lab, &[command, "--json"]).1);
    assert!(
        ![message, one.stderr(), reports.concat()]
            .concat()
            .contains(Redis::PASSWORD)
    );
}

#[test]
fn a_server_that_hangs_times_out_and_holds_up_no_other_call() {
    let redis = Redis::start();
    let (mut client, _lab) = host(&redis, &[]);
    assert_eq!(successes(&mut client, "t", 1), 1);
    redis.signal(Signal::SIGSTOP);
    let waiting = client.start_call("t", json!({}));
    assert_eq!(successes(&mut client, "free", 1), 1);
    assert!(wire::text(&client.response(waiting)).contains("did not answer in time"));
    redis.signal(Signal::SIGCONT);
    assert_eq!(successes(&mut client, "t", 10), 9);
}

#[test]
fn suspending_a_guard_makes_no_outage() {
    let redis = Redis::start();
    let (mut client, _lab) = host(&redis, &["--state-fail-mode", "open"]);
    assert_eq!(successes(&mut client, "t", 1), 1);
    redis.signal(Signal::SIGSTOP);
    let waiting = client.start_call("t", json!({}));
    for signal in [Signal::SIGSTOP, Signal::SIGCONT].repeat(10) {
        std::thread::sleep(std::time::Duration::from_millis(100));
        client.signal(signal);
    }
    let answer = wire::text(&client.response(waiting));
    assert!(answer.contains("the guard was suspended"), "{answer}");
    redis.signal(Signal::SIGCONT);
    assert_eq!(successes(&mut client, "t", 10), 9);
}

#[test]
fn a_guard_starts_without_its_server_and_fails_open_only_if_told_to() {
    let mut redis = Redis::start();
    redis.crash();
    let (mut closed, _lab) = host(&redis, &[]);
    let (mut open, _lab) = host(&redis, &["--state-fail-mode", "open"]);
    open.stderr_line("Limits are not enforced");
    assert_eq!(
        [
            successes(&mut closed, "t", 1),
            successes(&mut open, "t", 11)
        ],
        [0, 11]
    );
    redis.revive();
    assert_eq!(
        [
            successes(&mut closed, "t", 4),
            successes(&mut open, "t", 11)
        ],
        [4, 6]
    );
}

#[test]
fn a_bad_address_or_password_launches_nothing_and_is_not_repeated() {
    let redis = Redis::start();
    for (dsn, wanted) in [
        (
            redis.dsn().replace(Redis::PASSWORD, "hunter2"),
            "refused the password",
        ),
        (
            redis.dsn().replace(&format!(":{}@", Redis::PASSWORD), ""),
            "refused the password",
        ),
        (
            "redis://:hunter2@127.0.0.1:port".to_owned(),
            "not of the form",
        ),
        ("hunter2".to_owned(), "not of the form"),
        (
            "redis+sentinel://:hunter2@127.0.0.1:1".to_owned(),
            "not of the form",
        ),
    ] {
        let message = refusal_to_start(&dsn, &[]);
        assert!(message.contains(wanted), "{message}");
    }
}

#[test]
fn version_1_is_read_and_a_newer_counter_is_left_untouched() {
    let redis = Redis::start();
    let (mut client, _lab) = host(&redis, &["--state-fail-mode", "open"]);
    redis.command(&[
        "SET",
        KEY,
        include_str!("../../fixtures/formats/redis-counter-v1.json"),
    ]);
    assert_eq!(successes(&mut client, "t", 10), 8);
    let newer = r#"{"version":2,"buckets":[]}"#;
    redis.command(&["SET", KEY, newer]);
    assert!(store_refusal(&mut client).contains("upgrade guard"));
    assert_eq!(redis.command(&["GET", KEY]), newer);
}

/// The words of one of the manual's ACL commands: 0 is for a server, and 1 for a Sentinel.
fn documented_acl(number: usize) -> Vec<&'static str> {
    let manual = include_str!("../../../docs/counts.md").lines();
    let mut commands = manual.filter(|line| line.starts_with("ACL SETUSER"));
    commands.nth(number).unwrap().split(' ').collect()
}

/// Sets up the user that the manual gives, with `more` rules. Returns its address, in database 3.
fn documented_user(redis: &Redis, more: &[&str]) -> String {
    let words = [&documented_acl(0), more].concat();
    assert_eq!(redis.command(&words), "OK");
    let dsn = redis.dsn().replace("/0", "/3");
    dsn.replace(&format!(":{}@", Redis::PASSWORD), "guard:PASSWORD@")
}

fn failing_open(lab: &Lab, dsn: &str) -> Client {
    let flags = ["--state-dsn", dsn, "--state-fail-mode", "open", "--"];
    Client::spawn(
        wire::run(lab, &limited())
            .args(flags)
            .args(wire::server(lab)),
    )
}

#[test]
fn the_documented_acl_is_enough_in_any_database() {
    let (redis, lab) = (Redis::start(), Lab::default());
    let mut client = failing_open(&lab, &documented_user(&redis, &[]));
    client.initialize();
    client.call("t", json!({"fail": "rpc"}));
    assert_eq!(successes(&mut client, "t", 11), 10);
    assert_eq!(redis.command(&["-n", "3", "KEYS", "*"]), KEY);
    assert_eq!(redis.command(&["ACL", "LOG"]), "");
}

#[test]
fn an_error_that_is_no_outage_refuses_even_in_the_open_mode() {
    let acl = |rules: &[&'static str]| [&["ACL", "SETUSER", "guard"], rules].concat();
    for (fault, cause) in [
        (acl(&["resetkeys", "~other:*"]), "permissions"),
        (acl(&["-eval"]), "permissions"),
        (acl(&["-set"]), "script"),
        (acl(&["-time"]), "script"),
        (vec!["-n", "3", "LPUSH", KEY, "x"], "WRONGTYPE"),
        (vec!["CONFIG", "SET", "maxmemory", "1"], "OOM"),
        (
            vec!["CONFIG", "SET", "min-replicas-to-write", "1"],
            "replicas",
        ),
    ] {
        let (redis, lab) = (Redis::start(), Lab::default());
        let mut client = failing_open(&lab, &documented_user(&redis, &[]));
        client.initialize();
        redis.command(&fault);
        let message = store_refusal(&mut client);
        assert!(message.contains("cannot be used"), "{message}");
        assert!(message.contains(cause), "{message}");
        assert_eq!(successes(&mut client, "free", 1), 1);
        assert_eq!(wire::called(&lab), ["free"]);
    }
}

#[test]
fn a_database_that_cannot_be_selected_launches_nothing_even_in_the_open_mode() {
    let redis = Redis::start();
    for dsn in [
        documented_user(&redis, &["-select"]),
        redis.dsn().replace("/0", "/99"),
    ] {
        let lab = Lab::default();
        let mut client = failing_open(&lab, &dsn);
        assert!(
            client
                .stderr_line("refused to switch database")
                .contains("cannot be used")
        );
        assert_eq!(client.wait().code(), Some(2));
        assert!(!wire::record(&lab).exists());
    }
}
