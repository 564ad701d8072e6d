//! The kernel's own cap on attaches, with no proxy in the way.

use guard_tests::confine::Probe;
use guard_tests::wait_for;

use crate::guest::Domain;

#[test]
fn the_default_is_ten_and_a_domains_own_processes_are_free() {
    let (mut domain, target) = (Domain::start(), Probe::unguarded());
    domain.allow(target.pid, &[]);
    assert_eq!(domain.aim("repeat 25 attach PID", &target), "ok 10");
    assert_eq!(domain.aim("attach32 PID", &target), "EPERM");
    domain.denial("attach_cap", target.pid);

    let own = domain.backend.get("child");
    assert_eq!(
        domain.backend.ask(format!("repeat 25 attach {own}")),
        "ok 25"
    );
    assert_eq!(
        Probe::unguarded().aim("repeat 25 attach PID", &target),
        "ok 25"
    );
}

#[test]
fn it_counts_processes_and_not_threads() {
    let mut domain = Domain::with_policy("attach_cap: {max: 2, window: hour}");
    let mut targets = [(); 3].map(|()| Probe::unguarded());
    let answers = targets.each_mut().map(|target| {
        domain.allow(target.pid, &[]);
        let threads: Vec<_> = [target.pid]
            .into_iter()
            .chain((0..5).map(|_| target.number("thread")))
            .collect();
        threads
            .iter()
            .filter(|thread| domain.backend.ask(format!("trace {thread}")) == "ok")
            .count()
    });
    assert_eq!(answers, [6, 6, 0]);
    domain.finish();
}

#[test]
fn its_window_slides() {
    let (mut domain, target) = (
        Domain::with_policy("attach_cap: {max: 1, window: 5s}"),
        Probe::unguarded(),
    );
    domain.allow(target.pid, &[]);
    let began = std::time::Instant::now();
    assert_eq!(domain.aim("attach PID", &target), "ok");
    wait_for("the window to pass", || {
        (domain.aim("attach PID", &target) == "ok").then_some(())
    });
    assert!(began.elapsed().as_secs() >= 5);
}
