//! Containers that others start, restart and make anew.

use guard_tests::confine::{Probe, probe, while_stopped};
use guard_tests::{command, operator, wait_for, wire};
use serde_json::Value;

use super::{Docker, answer_of, run_line};
use crate::guest::{self, Domain, daemon_logged, shell};

fn says(record: &Value, words: &str) -> bool {
    record["text"].as_str().is_some_and(|it| it.contains(words))
}

pub fn beneath_a_cgroup_parent(rounds: usize) {
    // The daemon's log keeps what an earlier test's domain of the same name did.
    let slice = &format!("lab{rounds}.slice");
    let (lab, victim) = (guest::lab(), Probe::unguarded());
    let line = run_line(
        "docker",
        &format!(
            "--cgroup-parent={slice} --name kept --pid=host --network=none empty {} attach {}",
            probe().display(),
            victim.pid
        ),
    );
    let adopt = ["adopt", "--cgroup-parent", slice, "--sandbox"];
    operator::output(&lab, &adopt);
    for round in 0..rounds {
        shell("docker rm -f kept 2>&1");
        assert_eq!(answer_of(&mut command(&line)), "EPERM", "{round}");
        assert_eq!(shell("docker start -a kept"), "EPERM", "{round}");
    }
    daemon_logged(slice, |it| it["target"]["pid"] == victim.pid);

    shell(&format!("systemctl stop {slice}"));
    daemon_logged(slice, |it| says(it, "was removed"));
    daemon_logged(slice, |it| says(it, "is confined again"));
    // The kernel needs no daemon for it.
    let answer = while_stopped(&[guest::daemon()], || shell("docker start -a kept"));
    assert_eq!(answer, "EPERM");

    operator::output(&lab, &["release", slice]);
    assert_eq!(shell("docker start -a kept"), "ok", "the control");
    shell("docker rm kept");
}

pub fn by_name_and_label() {
    let (lab, victim) = (guest::lab(), Probe::unguarded());
    let start = || Docker::run("anew", &["--rm", "--pid=host", "--label=role=debugger"]);
    let remove = |mut container: Probe| assert!(container.finish().success());
    let container = start();
    let mut debugger = Domain::with_policy("targets: [{container: anew, rights: [read]}]");
    assert_eq!(debugger.aim("vm_read PID ADDRESS", &container), "ok");
    remove(container);
    let mut container = start();
    wait_for("the new container to be a target", || {
        (debugger.aim("vm_read PID ADDRESS", &container) == "ok").then_some(())
    });

    assert_eq!(container.aim("attach PID", &victim), "ok", "the control");
    operator::output(&lab, &["adopt", "--container", "role=debugger"]);
    let server = wire::Upstream::start(&lab, &[]);
    let url = server.url("/mcp");
    let run = [
        "run",
        "--preset",
        "pwno",
        "--name",
        "debugger",
        "--upstream",
        &url,
    ];
    let mut client = wire::Client::spawn(lab.guard().args(run));
    client.initialize();
    let shows_a_gap = || {
        let status = operator::json(&lab, &["status"]);
        status["guards"][0]["unprotected"]
            .to_string()
            .contains("NOT confined")
    };
    assert!(!shows_a_gap());
    remove(container);
    operator::logged(&lab, "notice", |it| says(it, "NOT confined"));
    assert!(shows_a_gap());
    let mut container = start();
    operator::logged(&lab, "notice", |it| says(it, "is confined again"));
    assert!(!shows_a_gap());
    client.close();
    assert_eq!(container.aim("attach PID", &victim), "EPERM");
    operator::output(&lab, &["release", "debugger"]);
    remove(container);
}
