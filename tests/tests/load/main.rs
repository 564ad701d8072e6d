//! Long runs and faults under load. `cargo xtask load` runs the ignored, full-size forms.

#[cfg(feature = "tools")]
mod disk;
mod endurance;
mod kills;
#[cfg(feature = "tools")]
mod network_folder;

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Command;

use guard_tests::load::{Running, policy};
use guard_tests::{Lab, binary, operator};
use serde_json::Value;

/// `guard run` with `limit` on every call, short of its server.
fn guard(lab: &Lab, limit: &str) -> Command {
    let mut guard = lab.guard();
    let file = lab.write("policy.yaml", policy(limit));
    guard.args(["run", "--enforce", "none", "-c"]).arg(file);
    guard
}

/// The same in front of `bench-echo`, which notes in `tally` each call that reaches it.
fn guard_on_pipes(lab: &Lab, limit: &str, tally: &Path) -> Command {
    let mut guard = guard(lab, limit);
    guard.arg("--").arg(binary("bench-echo"));
    guard.arg("--tally").arg(tally);
    guard
}

fn forwarded(tally: &Path) -> Vec<u64> {
    let text = std::fs::read_to_string(tally).unwrap();
    let mut numbers: Vec<_> = text.lines().map(|line| line.parse().unwrap()).collect();
    numbers.sort_unstable();
    numbers
}

/// The numbers of the allowed calls in a log that verifies, in ascending order.
fn allowed_in_log(lab: &Lab) -> Vec<u64> {
    let verification = operator::json(lab, &["log", "verify"]);
    assert_eq!(verification["intact"], true, "{verification}");
    let mut log = Running::start(lab.guard().args(["log", "--json", "--event", "call"]));
    let number = |line: std::io::Result<String>| {
        let record: Value = line.unwrap().parse().unwrap();
        let number = record["arguments"]["values"]["number"].as_u64();
        number.filter(|_| record["decision"] == "allow")
    };
    let lines = BufReader::new(log.child.stdout.take().unwrap()).lines();
    let mut numbers: Vec<_> = lines.filter_map(number).collect();
    assert!(log.child.wait().unwrap().success());
    numbers.sort_unstable();
    numbers
}
