//! What the log and `doctor` make of the kernel's events.

use guard_tests::confine::Probe;
use guard_tests::operator;

use crate::guest::{self, Domain};

#[test]
fn observing_logs_what_would_be_denied_and_denies_nothing() {
    let (mut domain, mut victim) = (
        Domain::with(guest::lab(), &["--observe"]),
        Probe::unguarded(),
    );
    let before = victim.state();
    for line in [
        "attach PID",
        "mem_write PID ADDRESS",
        "kill PID",
        "read /proc/PID/environ",
        "bpf",
    ] {
        assert_eq!(domain.aim(line, &victim), "ok", "`{line}`");
    }
    assert_ne!(victim.state(), before);
    let denials = domain.finish();
    assert!(denials.iter().all(|denial| denial["enforced"] == false));
    for operation in ["ptrace", "proc_mem_open", "signal", "proc_inspect", "bpf"] {
        assert!(
            denials
                .iter()
                .any(|denial| denial["operation"] == operation),
            "{operation}"
        );
    }
}

#[test]
fn scans_of_proc_are_folded() {
    let mut domain = Domain::start();
    domain.backend.get(
        "sh for round in 1 2 3; do ps axe; ls -l /proc/[0-9]*/exe; done >/dev/null 2>&1; true",
    );
    let denials = domain.finish();
    let looks: u64 = denials
        .iter()
        .map(|denial| denial["count"].as_u64().unwrap())
        .sum();
    assert!(
        denials.iter().all(|denial| denial["passive"] == true),
        "{denials:#?}"
    );
    assert!(
        looks > 100 && looks > 8 * denials.len() as u64,
        "{denials:#?}"
    );
}

#[test]
fn a_storm_of_denials_is_counted_in_few_records() {
    let (mut domain, mut victim) = (Domain::start(), Probe::unguarded());
    let (before, began) = (victim.state(), std::time::Instant::now());
    assert_eq!(domain.aim("repeat 50000 kill PID", &victim), "ok 0");
    let (denials, lost) = (domain.finish(), operator::events(&domain.lab, "lost"));
    let signals: Vec<_> = denials
        .iter()
        .filter(|denial| denial["operation"] == "signal")
        .collect();
    let counted: u64 = signals
        .iter()
        .copied()
        .chain(&lost)
        .map(|record| record["count"].as_u64().unwrap())
        .sum();
    assert_eq!(counted, 50_000);
    assert!(
        signals.len() as u64 <= began.elapsed().as_secs() + 3,
        "{} records",
        signals.len()
    );
    assert_eq!(victim.state(), before);
}

#[test]
fn doctor_proves_both_tiers_and_warns_of_a_root_backend() {
    let (root, user) = (Domain::start(), Domain::of_user(guest::ALICE));
    let report = operator::json(&root.lab, &["doctor"]);
    assert_eq!(report["auto"], "ebpf");
    assert!(
        report["tiers"]
            .as_array()
            .unwrap()
            .iter()
            .all(|tier| tier["proven"] == true),
        "{report}"
    );
    let warning = |name: &str| {
        report["warnings"]
            .as_array()
            .unwrap()
            .iter()
            .find(|warning| warning["domain"] == name)
    };
    assert!(
        warning(&root.name).unwrap()["unprotected"][0]
            .as_str()
            .unwrap()
            .contains("root on the host's files")
    );
    assert!(warning(&user.name).is_none());
}
