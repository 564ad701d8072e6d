//! The proxy and the eBPF tier as one: linked denials, just-in-time targets and the tripwire.

use guard_tests::confine::{is_alive, probe, status_of};
use guard_tests::operator::{self, decide, logged, session_on};
use guard_tests::wire::{self, Client};
use guard_tests::{Bystander, Lab, wait_for};
use serde_json::{Value, json};

const POLICY: &str = r#"
version: "1"
default: allow
tools:
  attach: {effect: attach, arguments: {pid: {pid: control}}}
  detach: {effect: detach}
"#;
const NOTE: &str = "During this call the kernel denied";

/// A shell line that attaches to `victim` and lets go.
fn touch(victim: &Bystander) -> String {
    format!("{:?} seize {} 0", probe(), victim.pid())
}

fn shell(client: &mut Client, line: &str) -> String {
    wire::text(&client.call("echo", json!({"shell": line})))
}

fn active_denial(lab: &Lab, link: &str) -> Value {
    logged(lab, "kernel", |denial| {
        denial["link"] == link && denial["passive"] == false
    })
}

#[test]
#[ignore = "runs in the VM"]
fn a_denial_is_tied_to_one_call_to_several_or_to_none() {
    let (lab, victim) = (Lab::default(), Bystander::named("payroll"));
    let control = shell(
        &mut session_on(&Lab::default(), "none", POLICY),
        &touch(&victim),
    );
    assert_eq!(control.trim(), "ok");

    let mut client = session_on(&lab, "ebpf", POLICY);
    let told = shell(&mut client, &touch(&victim));
    assert!(
        told.contains(NOTE) && told.contains("payroll") && !told.contains("uncertain"),
        "{told}"
    );
    let call = &operator::tool_calls(&lab)[0];
    assert_eq!(active_denial(&lab, "call")["calls"], json!([call["seq"]]));

    let later = format!(
        "(until [ -e go ]; do sleep 0.1; done; {}) >/dev/null 2>&1 &",
        touch(&victim)
    );
    assert!(!shell(&mut client, &later).contains(NOTE));
    lab.write("go", "");
    assert_eq!(
        active_denial(&lab, "no_call")["target"]["pid"],
        victim.pid()
    );

    client.start_call("echo", json!({"hang": true}));
    wire::arrival(&lab, |message| {
        message["params"]["arguments"]["hang"] == true
    });
    assert!(shell(&mut client, &touch(&victim)).contains("uncertain"));
    assert_eq!(
        active_denial(&lab, "uncertain")["calls"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[test]
#[ignore = "runs in the VM"]
fn an_approved_attach_opens_one_process_until_the_detach() {
    let lab = Lab::default();
    let [victim, neighbour] = ["payroll", "neighbour"].map(Bystander::named);
    let mut client = session_on(&lab, "ebpf", POLICY);
    let pid = victim.pid();
    let traced = format!("grep -q 'TracerPid:.[1-9]' /proc/{pid}/status");
    let tracer = format!(
        "(echo trace {pid} 0; until [ -e go ]; do sleep 0.1; done) | {:?}",
        probe()
    );
    let attach = format!("({tracer}) >/dev/null 2>&1 & until {traced}; do sleep 0.1; done");
    let attach = json!({"pid": pid, "shell": attach});
    let detach = json!({"shell": format!("touch go; while {traced}; do sleep 0.1; done")});

    assert!(wire::text(&client.call("attach", attach.clone())).contains("payroll"));
    decide(&lab, "approve", &[]);
    assert!(wire::succeeded(&client.call("attach", attach.clone())));
    assert_ne!(status_of(pid, "TracerPid").unwrap(), "0");
    let targets = &operator::json(&lab, &["status"])["guards"][0]["targets"];
    assert_eq!(targets[0]["process"]["pid"], pid);
    assert!(shell(&mut client, &touch(&neighbour)).contains(NOTE));

    assert!(wire::succeeded(&client.call("detach", detach)));
    logged(&lab, "target_closed", |_| true);
    assert_eq!(
        wire::refusing_rule(&client.call("attach", attach)),
        Some("(targets)")
    );
    assert!(shell(&mut client, &touch(&victim)).contains(NOTE));

    let step = |record: &Value| match record["event"].as_str()? {
        "call" if record["name"] == "attach" => Some(record["decision"].to_string()),
        "approval" | "target_opened" | "target_closed" => Some(record["event"].to_string()),
        _ => None,
    };
    let story: Vec<_> = operator::records(&lab).iter().filter_map(step).collect();
    let expected = "deny approval target_opened allow target_closed deny";
    assert_eq!(story.join(" ").replace('"', ""), expected);
}

#[test]
#[ignore = "runs in the VM"]
fn the_tripwire_freezes_until_the_operator_resumes_or_ends() {
    let (lab, victim) = (Lab::default(), Bystander::named("payroll"));
    let mut client = session_on(&lab, "ebpf", &format!("{POLICY}tripwire: 2"));
    let status = || operator::json(&lab, &["status"])["guards"][0].clone();
    let trip = |client: &mut Client, times| {
        assert!(shell(client, &touch(&victim)).contains(NOTE));
        assert_eq!(status()["frozen"], false);
        let call = client.start_call("echo", json!({"shell": touch(&victim)}));
        wait_for("the tripwire", || {
            (operator::events(&lab, "tripwire").len() == times).then_some(())
        });
        call
    };
    shell(
        &mut client,
        &format!(
            "for n in 1 2 3; do readlink /proc/{}/cwd; done",
            victim.pid()
        ),
    );
    logged(&lab, "kernel", |denial| denial["passive"] == true);

    let call = trip(&mut client, 1);
    assert_eq!(status()["frozen"], true);
    assert_eq!(
        wire::refusing_rule(&client.call("echo", json!({}))),
        Some("(tripwire)")
    );
    let name = status()["name"].as_str().unwrap().to_owned();
    operator::output(&lab, &["resume", &name]);
    assert!(wire::text(&client.response(call)).contains(NOTE));

    trip(&mut client, 2);
    let server = status()["members"][0]["pid"].as_u64().unwrap();
    operator::output(&lab, &["end", &name]);
    client.wait();
    assert!(!is_alive(server.try_into().unwrap()));
    let actions = operator::events(&lab, "operator");
    assert!(
        actions
            .iter()
            .map(|record| &record["action"])
            .eq(["resume", "end"])
    );
}
