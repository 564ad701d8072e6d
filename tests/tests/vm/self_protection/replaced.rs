//! The operator replaces one of the guard's files under a running backend.

use guard_tests::confine::user::UserLab;
use guard_tests::confine::{Probe, is_alive, probe};
use guard_tests::wait_for;
use guard_tests::wire::{self, Client};

use crate::guest::{self, ALICE};

const CASES: [(&str, u32); 4] = [
    ("ebpf", 0),
    ("ebpf", ALICE),
    ("landlock", 0),
    ("landlock", ALICE),
];

#[track_caller]
fn operate(user: &UserLab, script: &str) {
    assert!(
        user.command("sh")
            .args(["-ec", script])
            .status()
            .unwrap()
            .success(),
        "`{script}`"
    );
}

fn restore(user: &UserLab, folder: &str) {
    guest::replace_with_a_copy(&user.lab.path(folder), &user.lab.path("old"));
}

/// The state is in `var/state`, the policy in `etc`, and the program in `opt`.
fn lay_out(uid: u32) -> UserLab {
    guest::daemon();
    let user = UserLab::of(uid);
    operate(
        &user,
        r#"mkdir var etc opt; cp guard opt; echo '{"version": "1", "default": "allow"}' >etc/policy"#,
    );
    user
}

fn guard(user: &UserLab, command: &str, tier: &str) -> std::process::Command {
    let mut guard = user.command("opt/guard");
    guard.args([
        command,
        "--state-dir",
        "var/state",
        "-c",
        "etc/policy",
        "--enforce",
        tier,
        "--",
    ]);
    guard
}

#[test]
fn a_new_state_folder_ends_the_backend_with_the_reason() {
    let ways: [fn(&UserLab); 4] = [
        |user| restore(user, "var/state"),
        |user| restore(user, "var"),
        |user| operate(user, "rm -r var/state || rm -r var/state"),
        |user| operate(user, "mv var/state old"),
    ];
    for ((tier, uid), way) in CASES.into_iter().zip(ways) {
        let user = lay_out(uid);
        let said = std::fs::File::create(user.lab.path("said")).unwrap();
        let mut backend = Probe::start(guard(&user, "exec", tier).arg(probe()).stderr(said));
        backend.get("ignore_sigterm");
        // Changes within the folder are no reason.
        operate(
            &user,
            "mkdir var/state/a var/b; mv var/state/a var/state/c; rmdir var/state/c var/b",
        );
        assert_ne!(backend.ask("read var/state/log.key"), "ok");

        way(&user);
        assert_eq!(backend.wait().code(), Some(2), "{tier}, uid {uid}");
        let said = std::fs::read_to_string(user.lab.path("said")).unwrap();
        assert!(said.contains("was moved, removed or replaced"), "{said}");
        assert!(!is_alive(backend.pid));
    }
}

#[test]
fn so_it_does_behind_the_proxy_unless_nothing_was_hidden() {
    for tier in ["ebpf", "landlock", "none"] {
        let user = lay_out(ALICE);
        let mut client = Client::spawn(guard(&user, "run", tier).args(wire::server(&user.lab)));
        client.initialize();
        restore(&user, "var/state");
        if tier == "none" {
            let read = serde_json::json!({"shell": "wc -c var/state/log.key"});
            wait_for("a call to pass", || {
                wire::succeeded(&client.call("work", read.clone())).then_some(())
            });
        } else {
            assert_eq!(client.wait().code(), Some(2), "{tier}");
            client.stderr_line("was moved, removed or replaced");
        }
    }
}

#[test]
fn a_new_policy_program_or_folder_above_them_is_protected_again() {
    for (tier, uid) in CASES {
        let user = lay_out(uid);
        let mut backend = Probe::start(guard(&user, "exec", tier).arg(probe()));
        let mut control = Probe::start(&mut user.command(probe()));
        for (change, attempt) in [
            (
                "cp etc/policy new; mv new etc/policy",
                "open_to_write etc/policy",
            ),
            ("cp guard new; mv new opt/guard", "open_to_write opt/guard"),
            ("mv etc old; cp -a old etc", "open_to_write etc/policy"),
            ("mv opt older; cp -a older opt", "open_to_write opt/guard"),
            (
                "mkdir -p .config/guard; touch .config/guard/a",
                "open_to_write .config/guard/a",
            ),
            (
                "mkdir -p .local/state/guard; touch .local/state/guard/a",
                "read .local/state/guard/a",
            ),
        ] {
            operate(&user, change);
            wait_for(
                &format!("`{attempt}` to fail on {tier} as uid {uid}"),
                || (backend.ask(attempt) != "ok").then_some(()),
            );
            assert_eq!(control.ask(attempt), "ok", "the control of `{attempt}`");
        }
        for folder in ["etc", "opt", ".config"] {
            let rename = format!("rename {folder} {folder}.moved");
            assert_ne!(
                backend.ask(&rename),
                "ok",
                "`{rename}` on {tier} as uid {uid}"
            );
        }
        assert_ne!(backend.ask("read var/state/log.key"), "ok");
        backend.get("create etc/beside x");
        backend.get("rename etc/beside opt/beside");
        assert!(backend.finish().success());
        control.get("rename etc etc.moved");
    }
}
