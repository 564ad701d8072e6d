//! The log or the whole state folder is removed, moved or rotated.

use std::process::Command;

use guard_tests::operator::{self, get, logged, metrics_address, session_on};
use guard_tests::wire::{self, ALLOW_ALL, Client};
use guard_tests::{Lab, confine, wait_for};
use serde_json::json;

const MONITORED: [&str; 4] = ["--name", "lab", "--metrics", "127.0.0.1:0"];

fn shell(lab: &Lab, line: &str) {
    // A guard may put a new file into a folder that `rm` has just emptied.
    let line = &match line.strip_prefix("rm -r ") {
        Some(paths) => format!("{line} || rm -rf {paths}"),
        None => line.to_owned(),
    };
    let mut shell = Command::new("sh");
    let status = shell.args(["-ec", line]).current_dir(lab.path("")).status();
    assert!(status.unwrap().success(), "{line}");
}

#[track_caller]
fn verdict(lab: &Lab) -> i32 {
    operator::run(lab, &["log", "verify"]).code
}

#[track_caller]
fn assert_shows_until_acknowledged(lab: &Lab) {
    assert_eq!(verdict(lab), 1);
    wire::session(lab, ALLOW_ALL, &["--log-max-mib", "0"]).close();
    assert_eq!(verdict(lab), 1, "a later start hid the loss");
    assert!(operator::output(lab, &["log", "acknowledge"]).starts_with("Acknowledged: "));
    assert_eq!(verdict(lab), 0);
    let uid = nix::unistd::getuid().as_raw();
    assert_eq!(operator::events(lab, "acknowledged")[0]["uid"], uid);
}

fn is_logged(lab: &Lab, tool: &str) -> bool {
    let calls = operator::tool_calls(lab);
    calls.iter().any(|call| call["name"] == tool)
}

/// The guard goes on in a new file, says so, and stays within the operator's reach.
fn survives(damage: &str) {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ALLOW_ALL, &MONITORED);
    let address = metrics_address(&client);
    client.call("before", json!({}));
    shell(&lab, damage);
    assert!(
        wire::succeeded(&client.call("after", json!({}))),
        "{damage}"
    );
    assert!(is_logged(&lab, "after"), "{damage}");
    logged(&lab, "notice", |notice| {
        notice["text"].as_str().unwrap().contains("while in use")
    });
    assert_eq!(get(&address, "/health").0, 200);
    let lost = r#"guard_lost_events_total{domain="lab",what="file"} 1"#;
    assert!(get(&address, "/metrics").1.contains(lost));
    assert_eq!(verdict(&lab), 1, "{damage}");
    operator::output(&lab, &["end", "lab"]);
    client.wait();
    assert_shows_until_acknowledged(&lab);
}

#[test]
fn a_call_after_the_file_is_removed_moved_or_cut_goes_into_a_new_one() {
    for damage in [
        "rm state/log/*.jsonl",
        "rm -r state/log",
        "mv state/log elsewhere",
        "rm -r state/*",
        "truncate -s 0 state/log/*.jsonl",
    ] {
        survives(damage);
    }
}

#[cfg(feature = "tools")]
#[test]
fn a_call_after_logrotate_goes_into_a_new_file() {
    for way in ["create", "nocreate", "copytruncate"] {
        survives(&format!(
            r#"printf '%s/state/log/*.jsonl {{\n{way}\nrotate 1\n}}\n' "$PWD" >rotate.conf
            chmod 600 rotate.conf; /usr/sbin/logrotate --force --state rotate.state rotate.conf"#
        ));
    }
}

#[test]
fn without_its_state_folder_a_guard_refuses_calls_and_writes_no_key() {
    for damage in ["rm -r state", "mv state elsewhere"] {
        let lab = Lab::default();
        let mut client = wire::session(&lab, ALLOW_ALL, &MONITORED);
        let address = metrics_address(&client);
        shell(&lab, damage);
        let refused = client.call("during", json!({}));
        assert_eq!(wire::refusing_rule(&refused), Some("(log)"));
        assert_eq!(get(&address, "/health").0, 503);
        let status = operator::output(&lab, &["status"]);
        assert!(
            status.contains("calls are refused: the state folder"),
            "{status}"
        );
        assert!(!lab.path("state/log.key").exists());

        assert_shows_until_acknowledged(&lab);
        assert!(wire::succeeded(&client.call("after", json!({}))));
        assert!(is_logged(&lab, "after"));
        assert_eq!(get(&address, "/health").0, 200);
        operator::output(&lab, &["end", "lab"]);
        client.wait();
        assert_eq!(wire::called(&lab), ["after"]);
        assert_eq!(verdict(&lab), 0);
    }
}

#[test]
fn a_restored_copy_is_written_on_and_what_it_lacks_shows() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ALLOW_ALL, &MONITORED);
    shell(&lab, "cp -a state copy");
    client.call("missing", json!({}));
    shell(&lab, "mv state old; mv -T copy state");
    assert!(wire::succeeded(&client.call("after", json!({}))));
    assert!(is_logged(&lab, "after"));
    assert_eq!(verdict(&lab), 1);
    operator::output(&lab, &["end", "lab"]);
}

#[test]
fn a_replacement_that_others_can_write_to_gets_no_records() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ALLOW_ALL, &[]);
    shell(
        &lab,
        "cp -a state copy; chmod 777 copy; mv state old; mv -T copy state",
    );
    let refused = client.call("during", json!({}));
    assert_eq!(wire::refusing_rule(&refused), Some("(log)"));
}

#[test]
fn a_confined_backend_cannot_read_the_log_that_comes_back() {
    let lab = Lab::default();
    let peek = json!({"shell": "cat state/log.key state/log/manifest.json"});
    for (tier, sees) in [("none", true), ("landlock", false)] {
        let mut client = session_on(&lab, tier, ALLOW_ALL);
        shell(&lab, "rm -r state/log state/log.key");
        let seen = wire::text(&client.call("echo", peek.clone()));
        let key = std::fs::read_to_string(lab.path("state/log.key")).unwrap();
        assert_eq!(seen.contains(key.trim()), sees, "{tier}: {seen}");
        client.close();
    }
}

#[test]
fn exec_notices_a_removed_log_by_itself_and_can_still_be_ended() {
    let lab = Lab::default();
    let mut exec = confine::exec(&lab, "landlock", &["--name", "lab"]);
    let mut guard = Client::spawn(exec.arg("cat"));
    logged(&lab, "start", |_| true);
    shell(&lab, "rm -r state/log state/run");
    wait_for("the loss to be logged", || {
        operator::events(&lab, "notice").pop()
    });
    operator::output(&lab, &["end", "lab"]);
    guard.wait();
    logged(&lab, "operator", |action| action["action"] == "end");
    assert_shows_until_acknowledged(&lab);
}

#[test]
fn a_log_removed_between_runs_shows_until_it_is_acknowledged() {
    for (damage, start_first) in [("rm state/log/*", false), ("rm -r state/log", true)] {
        let lab = Lab::default();
        wire::session(&lab, ALLOW_ALL, &[]).close();
        assert_eq!(verdict(&lab), 0);
        shell(&lab, damage);
        if start_first {
            wire::session(&lab, ALLOW_ALL, &[]).close();
        }
        assert_shows_until_acknowledged(&lab);
    }
}

#[test]
fn a_missing_key_is_named_and_not_replaced() {
    let lab = Lab::default();
    wire::session(&lab, ALLOW_ALL, &[]).close();
    shell(&lab, "mv state/log.key key");
    let mut command = wire::run(&lab, ALLOW_ALL);
    let mut client = Client::spawn(command.arg("--").args(wire::server(&lab)));
    assert_eq!(client.wait().code(), Some(2));
    assert!(
        client
            .stderr_line("guard log")
            .contains("log.key is missing")
    );
    shell(&lab, "test ! -e state/log.key; mv key state/log.key");
    assert_eq!(verdict(&lab), 0);
}

#[test]
#[ignore = "runs in the VM"]
fn the_daemon_goes_on_in_a_new_file_and_holds_up_nothing_while_stopped() {
    use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

    let in_guest = std::env::var_os("GUARD_TEST_GUEST").is_some();
    assert!(in_guest, "this removes the machine's log");
    let (lab, victim) = (Lab::default(), guard_tests::Bystander::named("payroll"));
    let mut client = session_on(&lab, "ebpf", ALLOW_ALL);
    let daemons =
        |words: &[&str]| operator::run(&lab, &[&["--state-dir", "/var/lib/guard"], words].concat());
    shell(&lab, "rm -r /var/lib/guard/log state/log state/run");
    operator::output(&lab, &["allow", "lab", &victim.pid().to_string()]);
    wait_for("the daemon to log the action", || {
        let shown = daemons(&["log", "--event", "operator"]).stdout;
        shown.contains("payroll").then_some(())
    });
    assert!(wire::succeeded(&client.call("after", json!({}))));
    assert!(is_logged(&lab, "after"));
    assert_eq!((daemons(&["log", "verify"]).code, verdict(&lab)), (1, 1));
    assert_eq!(daemons(&["log", "acknowledge"]).code, 0);
    assert_eq!(daemons(&["log", "verify"]).code, 0);

    let socket = std::os::unix::net::UnixStream::connect("/run/guard/daemon.sock").unwrap();
    let daemon = getsockopt(&socket, PeerCredentials).unwrap().pid();
    let status = confine::while_stopped(&[daemon.cast_unsigned()], || {
        operator::run(&lab, &["status"]).stdout
    });
    assert!(status.contains("the daemon is stopped"), "{status}");
    assert!(status.contains("lab: tier ebpf"), "{status}");
    operator::output(&lab, &["end", "lab"]);
}
