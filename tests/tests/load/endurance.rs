//! Memory and descriptors stay flat, and every call is in the log.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Instant;

use guard_tests::load::{Answer, Client, Running, allow_many_descriptors};
use guard_tests::{Lab, binary, wait_for};

use crate::{allowed_in_log, guard};

const LIMITS: &str =
    "{max: 1000000000, window: day}, {max: 1000000000, window: hour, scope: session}";
/// SQLite's page cache alone may grow by 2 MB. In a full run, 5 bytes lost a call exceed this.
const SLACK: u64 = 4 << 20;

/// Runs `work` on each tenth of `calls`, and compares the guard after the second and the last.
fn endure(
    lab: &Lab,
    mut guard: Running,
    clients: usize,
    calls: u64,
    mut work: impl FnMut(Range<u64>),
) {
    let (start, mut usage) = (Instant::now(), Vec::new());
    for tenth in 0..10 {
        work(1 + tenth * calls / 10..1 + (tenth + 1) * calls / 10);
        usage.push((guard.memory("RssAnon") >> 10, guard.descriptors()));
    }
    let time = start.elapsed();
    println!("{calls} calls in {time:.1?}; private KiB and descriptors by tenths: {usage:?}");
    let ((early, descriptors), (late, _)) = (usage[1], usage[9]);
    assert!(late <= early + (SLACK >> 10), "{usage:?}");
    // Each client may come to have a connection to the server kept for it.
    wait_for("descriptors to be closed", || {
        (guard.descriptors() <= descriptors + clients + 3).then_some(())
    });
    guard.stop();
    assert!(allowed_in_log(lab).into_iter().eq(1..=calls));
}

fn one_session(calls: u64) {
    const IN_FLIGHT: usize = 50;
    let lab = Lab::default();
    let mut guard = Running::start(guard(&lab, LIMITS).arg("--").arg(binary("bench-echo")));
    let mut client = Client::on_pipes(&mut guard.child).unwrap();
    endure(&lab, guard, 1, calls, |numbers| {
        for burst in numbers.collect::<Vec<_>>().chunks(IN_FLIGHT) {
            (burst.iter()).for_each(|&number| client.send("echo", number).unwrap());
            // A call that waits long for the store is overtaken.
            let answers: Vec<_> = burst.iter().map(|_| client.receive().unwrap()).collect();
            let is_served = |&number| answers.contains(&Answer::Served(number));
            assert!(burst.iter().all(is_served), "{answers:?}");
        }
    });
}

/// In front of a server on HTTP, or else of a process for each session.
fn listener(lab: &Lab, upstream: Option<SocketAddr>) -> (Running, SocketAddr) {
    let mut guard = guard(lab, LIMITS);
    guard.args(["--listen", "0"]);
    match upstream {
        Some(address) => guard.arg(format!("--upstream=http://{address}/mcp")),
        None => guard.arg("--").arg(binary("bench-echo")),
    };
    Running::listener(&mut guard, &lab.path("said"))
}

/// Every session has a call in flight all the time.
fn many_sessions(sessions: usize, calls: u64) {
    allow_many_descriptors();
    let lab = Lab::default();
    let (_echo, upstream) = Running::echo(&binary("bench-echo"));
    let (guard, address) = listener(&lab, Some(upstream));
    let connect = |_| Client::on_http(address).unwrap();
    let mut clients: Vec<_> = (0..sessions).map(connect).collect();
    endure(&lab, guard, sessions, calls, |numbers| {
        Client::call_on_all(&mut clients, numbers);
    });
}

/// Each session makes one call and leaves.
fn passing_sessions(sessions: u64, upstream: Option<SocketAddr>) {
    let lab = Lab::default();
    let (guard, address) = listener(&lab, upstream);
    endure(&lab, guard, 1, sessions, |numbers| {
        for number in numbers {
            let mut client = Client::on_http(address).unwrap();
            client.call("echo", number);
            client.leave();
        }
    });
}

fn passing_sessions_of_both_kinds(on_http: u64, with_a_process: u64) {
    let (_echo, upstream) = Running::echo(&binary("bench-echo"));
    passing_sessions(on_http, Some(upstream));
    passing_sessions(with_a_process, None);
}

#[test]
fn calls_in_one_session() {
    one_session(5_000);
}

#[test]
fn concurrent_sessions() {
    many_sessions(200, 4_000);
}

#[test]
fn sessions_that_come_and_go() {
    passing_sessions_of_both_kinds(200, 20);
}

#[test]
#[ignore = "full size"]
fn a_million_calls_in_one_session() {
    one_session(1_000_000);
}

#[test]
#[ignore = "full size"]
fn a_million_calls_in_a_thousand_concurrent_sessions() {
    many_sessions(1_000, 1_000_000);
}

#[test]
#[ignore = "full size"]
fn twenty_thousand_sessions_that_come_and_go() {
    passing_sessions_of_both_kinds(20_000, 500);
}
