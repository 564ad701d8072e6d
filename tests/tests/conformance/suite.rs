//! The official conformance suite passes through the guard every check that it passes directly.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use guard_tests::Lab;
use guard_tests::command;
use guard_tests::wire::{self, ALLOW_ALL, Client};
use serde_json::Value;

use crate::sdks::{installed, node};

/// How often each check of each scenario succeeded, and whether every required scenario did.
struct Verdicts {
    passed: BTreeMap<(String, String), usize>,
    conforms: bool,
    report: String,
}

fn run_suite(address: SocketAddr, revision: &str) -> Verdicts {
    let lab = Lab::default();
    let mut suite = command(&[
        installed("conda/bin/node"),
        installed("node_modules/.bin/conformance"),
    ]);
    suite.args([
        "server",
        "--url",
        &format!("http://{address}/mcp"),
        "--requirements",
        revision,
    ]);
    let output = suite
        .args(["--timeout", "90000", "-o"])
        .arg(lab.path("out"))
        .output()
        .unwrap();
    let mut passed = BTreeMap::new();
    for folder in lab.path("out").read_dir().unwrap().map(Result::unwrap) {
        let name = folder.file_name().into_string().unwrap();
        let scenario = &name[..name.len() - "-2026-01-01T00-00-00-000Z".len()];
        let checks = std::fs::read(folder.path().join("checks.json")).unwrap();
        for check in serde_json::from_slice::<Vec<Value>>(&checks).unwrap() {
            if check["status"] == "SUCCESS" {
                *passed
                    .entry((scenario.to_owned(), check["id"].to_string()))
                    .or_default() += 1;
            }
        }
    }
    let report = String::from_utf8_lossy(&output.stdout);
    Verdicts {
        passed,
        conforms: output.status.success(),
        report: report
            .lines()
            .filter(|line| line.contains('✗'))
            .collect::<Vec<_>>()
            .join("\n"),
    }
}

/// `also_stdio` adds a run in which the guard is the HTTP server for the same fixture on stdio.
fn compare(revision: &str, also_stdio: bool) {
    let lab = Lab::default();
    let server = Client::spawn(&mut command(&node(&lab, "server.mjs", &[])));
    let direct = run_suite(server.address(), revision);
    assert!(
        direct.conforms,
        "the fixture itself fails:\n{}",
        direct.report
    );

    let over_http = vec![
        "--upstream".to_owned(),
        format!("http://{}/mcp", server.address()),
    ];
    let over_stdio = [
        vec!["--".to_owned()],
        node(&lab, "server.mjs", &["--stdio"]),
    ]
    .concat();
    for backend in std::iter::once(over_http).chain(also_stdio.then_some(over_stdio)) {
        let guard = Client::spawn(
            wire::run(&lab, ALLOW_ALL)
                .args(["--listen", "0"])
                .args(&backend),
        );
        let guarded = run_suite(guard.address(), revision);
        let is_lost = |(check, count): &(_, &usize)| guarded.passed.get(*check) < Some(*count);
        let lost: Vec<_> = direct.passed.iter().filter(is_lost).collect();
        assert!(
            lost.is_empty() && guarded.conforms,
            "{backend:?} loses {lost:#?}\n{}",
            guarded.report
        );
    }
    println!(
        "{revision}: {} checks pass",
        direct.passed.values().sum::<usize>()
    );
}

#[test]
fn on_2025_11_25() {
    compare(wire::LEGACY, false);
}

#[test]
fn on_2026_07_28() {
    compare(wire::MODERN, true);
}
