//! A PID in a call is checked against the domain before the kernel has to.

use guard_tests::operator::{self, decide, session_on};
use guard_tests::wire::{self, Client};
use guard_tests::{Bystander, Lab};
use serde_json::{Value, json};

const POLICY: &str = r#"
version: "1"
default: allow
tools:
  attach: {effect: attach, arguments: {pid: {pid: control}}}
  output_of: {arguments: {pid: {pid: inspect}}}
  execute: {arguments: {command: {gdb_commands: [attach]}}}
"#;
/// Above the kernel's largest PID.
const NOBODY: u32 = 5_000_000;

fn server_pid(client: &mut Client) -> Value {
    client.call("echo", json!({}))["result"]["structuredContent"]["pid"].clone()
}

#[test]
fn an_outside_process_is_refused_by_name_in_every_spelling() {
    let (lab, victim) = (Lab::default(), Bystander::named("payroll"));
    let mut client = session_on(&lab, "landlock", POLICY);
    let pid = victim.pid();
    for (tool, arguments) in [
        ("attach", json!({"pid": pid})),
        ("attach", json!({"pid": format!(" {pid} ")})),
        ("attach", json!({"pid": f64::from(pid)})),
        ("execute", json!({"command": format!("attach {pid}")})),
    ] {
        let refused = client.call(tool, arguments);
        assert_eq!(
            wire::refusing_rule(&refused),
            Some("(targets)"),
            "{refused}"
        );
        let text = wire::text(&refused);
        assert!(text.contains(&format!("payroll (PID {pid}) is outside the domain lab")));
        assert!(text.contains("guard doctor"), "{text}");
    }
    assert!(wire::called(&lab).is_empty());
    operator::pending(&lab, 0);
    assert!(operator::output(&lab, &["log", "--denied"]).contains("payroll"));

    let own = server_pid(&mut client);
    assert!(wire::succeeded(&client.call("attach", json!({"pid": own}))));
    let guard = client.pid();
    assert!(!wire::succeeded(
        &client.call("attach", json!({"pid": guard}))
    ));
}

#[test]
fn a_pid_that_names_nothing_may_only_be_looked_at() {
    let lab = Lab::default();
    let mut client = session_on(&lab, "landlock", POLICY);
    let refused = client.call("attach", json!({"pid": NOBODY}));
    assert!(wire::text(&refused).contains("no process with PID 5000000"));
    assert!(wire::succeeded(
        &client.call("output_of", json!({"pid": NOBODY}))
    ));
}

#[test]
fn a_refused_attach_can_be_approved_for_one_retry() {
    let (lab, victim) = (Lab::default(), Bystander::named("payroll"));
    let mut client = session_on(&lab, "none", POLICY);
    let mut attach = || client.call("attach", json!({"pid": victim.pid()}));
    let refused = wire::text(&attach());
    assert_eq!(operator::pending(&lab, 1)[0]["opens"][0]["name"], "payroll");
    let id = decide(&lab, "approve", &[]);
    assert!(
        refused.contains(&format!("`guard approvals approve {id}`")),
        "{refused}"
    );
    assert!(wire::succeeded(&attach()));
    assert!(!wire::succeeded(&attach()));
    assert_eq!(wire::called(&lab), ["attach"]);
}

#[test]
fn an_approval_does_not_outlive_its_process() {
    let (lab, victim) = (Lab::default(), Bystander::named("payroll"));
    let policy = POLICY.replace("effect: attach", "effect: attach, action: require_approval");
    let mut client = session_on(&lab, "none", &policy);
    let call = client.start_call("attach", json!({"pid": victim.pid()}));
    operator::pending(&lab, 1);
    drop(victim);
    decide(&lab, "approve", &[]);
    assert!(!wire::succeeded(&client.response(call)));
    assert!(wire::called(&lab).is_empty());
}

#[test]
fn a_tripwire_that_could_never_trip_is_refused() {
    let lab = Lab::default();
    let mut command = wire::run(&lab, &format!("{POLICY}tripwire: 3"));
    let mut client = Client::spawn(command.arg("--").args(wire::server(&lab)));
    assert_eq!(client.wait().code(), Some(2));
    client.stderr_line("only the ebpf tier");
    assert!(!wire::record(&lab).exists());
}

#[test]
fn a_process_that_has_ended_is_not_called_an_outsider() {
    let lab = Lab::default();
    let mut client = session_on(&lab, "landlock", POLICY);
    let mut zombie = std::process::Command::new("true").spawn().unwrap();
    guard_tests::wait_for("it to have ended", || {
        let refused = client.call("attach", json!({"pid": zombie.id()}));
        wire::text(&refused).contains("no process").then_some(())
    });
    zombie.wait().unwrap();
}
