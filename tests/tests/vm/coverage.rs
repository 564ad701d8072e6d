//! The coverage table against a root backend.

use guard_tests::confine::routes::{OPEN_ROUTES, ROUTES};
use guard_tests::confine::{Probe, exec, probe};
use guard_tests::operator;

use crate::guest::{self, Domain, cgroup_with};

/// Debian's default refuses perf to all but those with a capability that no domain has.
pub fn let_everyone_profile() {
    std::fs::write("/proc/sys/kernel/perf_event_paranoid", "-1").unwrap();
}

#[test]
fn every_route_to_an_outside_process_is_closed_and_logged() {
    let (mut domain, mut control) = (Domain::start(), Probe::unguarded());
    let_everyone_profile();
    let mut expected = Vec::new();
    for route in ROUTES {
        let victim = Probe::unguarded();
        expected.push((route, victim.pid));
        let answer = route.try_both(&mut control, &mut domain.backend, victim);
        assert_eq!(answer, route.answer, "`{}`", route.line);
    }
    let (backend, denials) = (domain.backend.pid, domain.finish());
    for (route, victim) in expected
        .into_iter()
        .filter(|(route, _)| !route.logged.is_empty())
    {
        // Looks at other processes are folded, and name no target where they had several.
        let is_its_record = |denial: &&serde_json::Value| {
            denial["operation"] == route.logged
                && (denial["target"]["pid"] == victim || denial["passive"] == true)
        };
        let denial = denials.iter().find(is_its_record);
        let denial = denial.unwrap_or_else(|| panic!("`{}` is not in {denials:#?}", route.line));
        assert_eq!(denial["enforced"], true);
        assert!(
            denial["actor"]["pid"] == backend || route.logged == "sigio",
            "{denial}"
        );
        let rows = ROUTES.iter().filter(|row| row.logged == route.logged);
        let alike = denials
            .iter()
            .filter(|denial| denial["operation"] == route.logged);
        let counted: u64 = alike.map(|denial| denial["count"].as_u64().unwrap()).sum();
        assert!(
            counted >= rows.count() as u64,
            "{}: {denials:#?}",
            route.logged
        );
    }
}

#[test]
fn the_same_routes_work_within_a_domain() {
    let mut domain = Domain::start();
    let_everyone_profile();
    // These need CAP_SYS_ADMIN, whatever their target.
    let privileged = |line: &str| line.contains("/stack") || line.starts_with("setns");
    for route in ROUTES.iter().filter(|route| !privileged(route.line)) {
        let child = domain.backend.get("child");
        let line = route
            .line
            .replace("PID", &child)
            .replace("ADDRESS", &domain.backend.canary.to_string());
        assert_eq!(domain.backend.ask(&line), "ok", "`{line}`");
    }
    let denials = domain.finish();
    assert!(
        denials
            .iter()
            .all(|denial| denial["operation"] == "capability"),
        "{denials:#?}"
    );
}

#[test]
fn the_routes_listed_as_limits_are_open() {
    let (mut domain, victim) = (Domain::start(), Probe::unguarded());
    for line in OPEN_ROUTES.into_iter().chain(["kill PID 0"]) {
        assert_eq!(domain.aim(line, &victim), "ok", "`{line}`");
    }
}

#[test]
fn traceme_does_not_cross_the_edge_of_a_domain() {
    let lab = guest::lab();
    let says = |command: &mut std::process::Command| {
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    // The shell does not wait for a traced child, so the probe is not its last command.
    let under_a_shell = format!("{} traceme; true", probe().display());
    assert_eq!(
        says(exec(&lab, "none", &[]).arg(probe()).arg("traceme")),
        "ok \n"
    );
    assert_eq!(
        says(exec(&lab, "ebpf", &[]).args(["sh", "-c", &under_a_shell])),
        "ok \n"
    );
    assert_eq!(
        says(exec(&lab, "ebpf", &[]).arg(probe()).arg("traceme")),
        "EPERM\n"
    );
    operator::logged(&lab, "kernel", |denial| {
        denial["operation"] == "ptrace_traceme"
    });
}

#[test]
fn outsiders_are_unaffected_and_may_debug_the_backend() {
    let (domain, mut operator) = (Domain::start(), Probe::unguarded());
    for line in [
        "attach PID",
        "vm_read PID ADDRESS",
        "mem_write PID ADDRESS",
        "kill PID",
        "sigio PID",
        "nice PID",
    ] {
        assert_eq!(operator.aim(line, &domain.backend), "ok", "`{line}`");
    }
}

#[test]
fn one_domain_cannot_touch_another() {
    let (mut first, mut second) = (Domain::start(), Domain::start());
    let before = second.backend.state();
    for line in ["attach PID", "vm_write PID ADDRESS", "kill PID"] {
        assert_eq!(first.aim(line, &second.backend), "EPERM", "`{line}`");
    }
    assert_eq!(second.backend.state(), before);
    assert_eq!(Probe::unguarded().aim("attach PID", &second.backend), "ok");
}

#[test]
fn a_cgroup_move_from_outside_neither_frees_a_member_nor_exposes_a_victim() {
    let (mut domain, mut victim) = (Domain::start(), Probe::unguarded());
    let cgroup = guest::cgroup_of(&domain.name);
    std::fs::write(format!("{cgroup}/cgroup.procs"), victim.pid.to_string()).unwrap();
    let before = victim.state();
    assert_eq!(domain.aim("vm_write PID ADDRESS", &victim), "EPERM");

    cgroup_with("elsewhere", &[&domain.backend, &victim]);
    assert_eq!(domain.aim("vm_write PID ADDRESS", &victim), "EPERM");
    assert_eq!(victim.state().split(' ').next(), before.split(' ').next());
    assert_eq!(
        Probe::unguarded().aim("vm_write PID ADDRESS", &victim),
        "ok"
    );
}

#[test]
fn confinement_passes_through_fork_exec_and_an_exec_by_another_thread() {
    let (mut domain, victim) = (Domain::start(), Probe::unguarded());
    let from_a_grandchild = format!("sh setsid sh -c '{} attach PID'", probe().display());
    assert_eq!(domain.aim(&from_a_grandchild, &victim), "ok EPERM");
    assert_eq!(Probe::unguarded().aim(&from_a_grandchild, &victim), "ok ok");

    // Out of the cgroup, only the label can hold it.
    cgroup_with("elsewhere", &[&domain.backend]);
    domain
        .backend
        .become_another(&format!("exec_from_thread {}", probe().display()));
    assert_eq!(domain.aim("attach PID", &victim), "EPERM");
}

#[test]
fn a_descriptor_that_outlives_its_domain_signals_nobody() {
    let (lab, mut victim) = (guest::lab(), Probe::unguarded());
    let mut signals_after = |command: &mut std::process::Command| {
        let (ours, mut other_end) = std::os::unix::net::UnixStream::pair().unwrap();
        let stderr = std::os::fd::OwnedFd::from(ours.try_clone().unwrap());
        assert_eq!(
            Probe::start(command.stderr(stderr)).aim("aim_stderr PID", &victim),
            "ok"
        );
        let before = victim.state();
        std::io::Write::write_all(&mut other_end, b"x").unwrap();
        victim.state() != before
    };
    assert!(!signals_after(exec(&lab, "ebpf", &[]).arg(probe())));
    assert!(signals_after(&mut std::process::Command::new(probe())));
}
