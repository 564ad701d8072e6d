//! Revocation and expiry end access that is open already.

use guard_tests::confine::{Probe, is_alive, status_of};
use guard_tests::{operator, wait_for};

use crate::guest::Domain;

fn is_traced(process: &Probe) -> bool {
    status_of(process.pid, "TracerPid").unwrap() != "0"
}

#[test]
fn a_held_mem_descriptor_stops_working() {
    let (mut domain, mut control, mut target) =
        (Domain::start(), Probe::unguarded(), Probe::unguarded());
    domain.allow(target.pid, &[]);
    for holder in [&mut domain.backend, &mut control] {
        assert_eq!(holder.aim("hold /proc/PID/task/PID/mem rw", &target), "ok");
        assert_eq!(holder.aim("held_read ADDRESS", &target), "ok");
    }
    let before = target.state();
    domain.allow(target.pid, &["--rights", "read"]);
    assert_eq!(domain.aim("held_read ADDRESS", &target), "ok");
    assert_eq!(domain.aim("held_write ADDRESS", &target), "EPERM");

    assert!(domain.revoke(target.pid).contains("no trace was open"));
    assert_eq!(domain.aim("held_read ADDRESS", &target), "EPERM");
    assert_eq!(domain.aim("held_write ADDRESS", &target), "EPERM");
    assert_eq!(target.state(), before);
    domain.denial("proc_mem_io", target.pid);
    assert_eq!(control.aim("held_write ADDRESS", &target), "ok");
    assert_ne!(target.state(), before);
}

#[test]
fn expiry_needs_no_daemon() {
    let (mut domain, target) = (Domain::start(), Probe::unguarded());
    domain.allow(target.pid, &["--rights", "read"]);
    assert_eq!(domain.aim("hold /proc/PID/mem r", &target), "ok");
    domain.allow(target.pid, &["--rights", "read", "--for", "3s"]);
    crate::guest::stop_daemon(nix::sys::signal::Signal::SIGKILL);
    wait_for("the entry to expire", || {
        (domain.aim("held_read ADDRESS", &target) == "EPERM").then_some(())
    });
    assert_eq!(domain.aim("vm_read PID ADDRESS", &target), "EPERM");
    crate::guest::daemon();
}

/// Has a child of the backend trace `target`, so that ending the tracer leaves the domain.
fn trace_from_a_child(domain: &mut Domain, target: &Probe, preparation: &str, options: i32) {
    let probe = guard_tests::confine::probe();
    let script = format!(
        "(printf '{preparation}trace PID {options}\\n'; sleep 300) | {} >/dev/null",
        probe.display()
    );
    assert_eq!(
        domain.aim(&format!("sh ({script}) >/dev/null 2>&1 &"), target),
        "ok"
    );
    wait_for("the trace", || is_traced(target).then_some(()));
}

#[test]
fn a_live_trace_is_ended_and_the_target_runs_on() {
    let (mut domain, mut target) = (Domain::start(), Probe::unguarded());
    let before = target.state();
    for (preparation, how) in [
        ("", "was ended"),
        ("ignore_sigterm\\n", "was killed"),
        ("odd_name\\n", "was ended"),
    ] {
        domain.allow(target.pid, &[]);
        trace_from_a_child(&mut domain, &target, preparation, 0);
        let outcome = domain.revoke(target.pid);
        assert!(
            outcome.contains(how) && outcome.contains("the target runs on"),
            "{outcome}"
        );
        assert_eq!(target.state(), before);
        operator::logged(&domain.lab, "target_closed", |record| {
            record["outcome"].as_str().unwrap().contains(how)
        });
    }
}

#[test]
fn expiry_ends_a_trace_but_not_the_operators_own() {
    let (mut domain, mut operator) = (Domain::start(), Probe::unguarded());
    let (ours, theirs) = (Probe::unguarded(), Probe::unguarded());
    for target in [&ours, &theirs] {
        domain.allow(target.pid, &[]);
        assert_eq!(domain.aim("attach PID", target), "ok");
    }
    trace_from_a_child(&mut domain, &ours, "", 0);
    assert_eq!(operator.aim("trace PID", &theirs), "ok");
    for target in [&ours, &theirs] {
        domain.allow(target.pid, &["--for", "1s"]);
    }
    wait_for("both to close", || {
        (operator::events(&domain.lab, "target_closed").len() == 2).then_some(())
    });
    assert!(!is_traced(&ours) && is_traced(&theirs));
    assert!(is_alive(ours.pid) && is_alive(operator.pid));
}

#[test]
fn the_log_says_when_the_target_did_not_survive() {
    let (mut domain, target) = (Domain::start(), Probe::unguarded());
    domain.allow(target.pid, &[]);
    trace_from_a_child(&mut domain, &target, "", libc::PTRACE_O_EXITKILL);
    assert!(domain.revoke(target.pid).contains("did not survive"));
    assert!(!is_alive(target.pid));
}
