//! What is not needed costs nothing: programs are detached, and calls do not wait for the daemon.

use std::process::Command;
use std::time::{Duration, Instant};

use guard_tests::confine::{Probe, signal, while_stopped};
use guard_tests::{wait_for, wire};
use serde_json::json;

use crate::guest::{self, ALICE, Domain, SOCKET, as_user, attached, probe_copy};
use crate::story::{attempt, session};

fn wait_until_detached() {
    wait_for("the programs to be detached", || {
        attached().is_empty().then_some(())
    });
}

#[test]
fn programs_are_attached_only_while_they_can_matter() {
    let checks_reads = || attached().contains(&"file_permission".into());
    guest::release_all();
    wait_until_detached();
    let (mut plain, target) = (Domain::start(), Probe::unguarded());
    assert_eq!(plain.aim("attach PID", &target), "EPERM");
    assert!(!checks_reads());

    for _ in 0..2 {
        let mut domain = Domain::start();
        domain.allow(target.pid, &["--rights", "read"]);
        assert_eq!(domain.aim("hold /proc/PID/mem r", &target), "ok");
        domain.revoke(target.pid);
        guest::stop_daemon(nix::sys::signal::Signal::SIGKILL);
        guest::daemon();
        assert!(guest::report(&domain.name).is_some() && checks_reads());
        assert_eq!(domain.aim("held_read ADDRESS", &target), "EPERM");
        domain.finish();
        // It could have handed the descriptor to the other domain.
        wait_for("the domain to go", || {
            guest::report(&domain.name).is_none().then_some(())
        });
        assert!(checks_reads());
    }
    plain.finish();
    wait_until_detached();
}

#[test]
fn a_setuid_exec_while_the_programs_are_detached_still_ends_a_mark() {
    let programs = guest::lab();
    let (server, setuid) = (
        probe_copy(&programs, "server", 0o755),
        programs.path("setuid"),
    );
    std::fs::copy("/bin/sleep", &setuid).unwrap();
    guest::shell(&format!(
        "chmod 4755 {0}; mkfifo -m 666 {0}.go",
        setuid.display()
    ));
    let rule = format!(
        "targets: [{{executable: {}, user: \"{ALICE}\", children: true}}]",
        server.display()
    );
    let mut first = Domain::with_policy(&rule);
    let mut parent = Probe::start(as_user(&mut Command::new(&server), ALICE));
    let child = parent.number(format!(
        "sh (read _ <{0}.go; exec {0} 600) >/dev/null & echo $!",
        setuid.display()
    ));
    let look = format!("read /proc/{child}/maps");
    assert_eq!(first.backend.ask(&look), "ok");
    first.finish();
    guest::release_all();
    wait_until_detached();

    programs.write("setuid.go", "\n");
    let program = || std::fs::read_link(format!("/proc/{child}/exe")).unwrap();
    wait_for("the exec", || (program() == setuid).then_some(()));
    assert_eq!(Domain::with_policy(&rule).backend.ask(&look), "EACCES");
    assert_eq!(Probe::unguarded().ask(&look), "ok");
    signal(child, nix::sys::signal::Signal::SIGKILL);
}

#[test]
fn a_result_waits_for_the_daemon_only_after_a_denial() {
    let (lab, victim) = (guest::lab(), Probe::unguarded());
    let mut client = session(&lab, "");
    let denied = json!({"shell": attempt("attach", &victim)});
    for _ in 0..2 {
        assert!(wire::text(&client.call("work", denied.clone())).contains("the kernel denied"));
        while_stopped(&[guest::daemon()], || {
            for _ in 0..4 {
                let began = Instant::now();
                assert!(wire::succeeded(&client.call("work", json!({}))));
                // A result that waits for a stopped daemon takes five seconds.
                assert!(began.elapsed() < Duration::from_secs(5));
            }
        });
    }
}

#[test]
fn a_guards_counter_is_read_only_and_shows_no_other_domain() {
    const SCRIPT: &str = r#"
import json, mmap, socket, sys
daemon = socket.socket(socket.AF_UNIX)
daemon.connect(sys.argv[1])
for request in [{"request": "create", "name": "counted"},
                {"request": "on", "domain": "counted", "action": {"do": "watch", "state": "/"}}]:
    daemon.sendall(json.dumps({"version": 1, **request}).encode() + b"\n")
    _, descriptors, _, _ = socket.recv_fds(daemon, 65536, 1)
page = mmap.mmap(descriptors[0], 4096, prot=mmap.PROT_READ)
print("ok 0 0", flush=True)
input()
try:
    mmap.mmap(descriptors[0], 4096)
except PermissionError:
    print("ok", sum(page[:]), flush=True)
"#;
    let (mut other, victim) = (Domain::start(), Probe::unguarded());
    let mut python = Command::new("/usr/bin/python3");
    let mut guard = Probe::start(as_user(python.args(["-Ic", SCRIPT, SOCKET]), ALICE));
    assert_eq!(other.aim("attach PID", &victim), "EPERM");
    assert_eq!(guard.get("go"), "0");
}
