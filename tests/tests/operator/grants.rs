//! Approvals and reloads keep grants apart.

use guard_tests::operator::{self, ASKING, add_grant, decide, pending};
use guard_tests::wire::{self, Client, Http, Reply};
use guard_tests::{Bystander, Lab};
use serde_json::{Value, json};

use crate::reload::{NARROW, WIDE};

fn listening(lab: &Lab) -> (Client, Http) {
    listening_under(lab, ASKING, "landlock")
}

fn listening_under(lab: &Lab, policy: &str, tier: &str) -> (Client, Http) {
    lab.write("policy.yaml", policy);
    let mut command = lab.guard();
    command.args(["run", "-c", "policy.yaml", "--enforce", tier]);
    command.args(["--listen", "127.0.0.1:0", "--"]);
    let guard = Client::spawn(command.args(wire::server(lab)));
    let http = Http::new(guard.address());
    (guard, http)
}

fn call(session: &Http, tool: &str, arguments: Value) -> Value {
    let mut reply = session.post(&wire::call(1, tool, arguments));
    // A notification may come first on the stream.
    let response = std::iter::repeat_with(|| reply.message()).find(|message| message["id"] == 1);
    response.unwrap()
}

fn passes(session: &Http, tool: &str) -> bool {
    wire::succeeded(&call(session, tool, json!({})))
}

#[test]
fn an_approval_belongs_to_one_grant() {
    let lab = Lab::default();
    let tokens = ["ann", "bob"].map(|name| add_grant(&lab, &[name]));
    let (_guard, http) = listening(&lab);
    let [ann, bob] = tokens
        .each_ref()
        .map(|token| http.with_token(token).session());
    let call = wire::call(2, "write_memory", json!({})).to_string();
    let waiting = ann.start_post(call.as_bytes());
    decide(&lab, "approve", &["--for", "1h"]);
    assert!(wire::succeeded(&Reply::read(waiting).message()));
    assert!(passes(
        &http.with_token(&tokens[0]).session(),
        "write_memory"
    ));

    let _waiting = bob.start_post(call.as_bytes());
    assert_eq!(pending(&lab, 1)[0]["grant"], "bob");
    assert_eq!(wire::called(&lab).len(), 2);
}

#[test]
#[ignore = "runs in the VM"]
fn an_approved_target_is_refused_to_other_grants_until_it_is_allowed() {
    let (lab, target) = (Lab::default(), Bystander::named("payroll"));
    let tokens = ["ann", "bob"].map(|name| add_grant(&lab, &[name]));
    let policy = "version: 1\ndefault: allow\n\
        tools: {attach: {effect: attach, arguments: {pid: {pid: control}}}}";
    let (_guard, http) = listening_under(&lab, policy, "ebpf");
    let [ann, bob] = tokens.map(|token| http.with_token(&token).session());
    let attach = |session| call(session, "attach", json!({"pid": target.pid()}));

    // The approved call never ends, so the process stays a target.
    let endless = json!({"pid": target.pid(), "hang": true});
    call(&ann, "attach", endless.clone());
    decide(&lab, "approve", &[]);
    let _endless = ann.start_post(wire::call(2, "attach", endless).to_string().as_bytes());
    wire::arrival(&lab, |it| it["params"]["arguments"]["hang"] == true);
    assert!(wire::succeeded(&attach(&ann)));
    let refusal = wire::text(&attach(&bob));
    assert!(
        refusal.contains("another grant's approved call"),
        "{refusal}"
    );

    let status = operator::json(&lab, &["status"]);
    let name = status["guards"][0]["name"].as_str().unwrap();
    operator::output(&lab, &["allow", name, &target.pid().to_string()]);
    assert!(wire::succeeded(&attach(&bob)));
}

#[test]
fn a_grants_own_policy_is_reloaded_too() {
    let lab = Lab::default();
    lab.write("own.yaml", NARROW);
    let token = add_grant(&lab, &["ann", "-c", "own.yaml"]);
    let (guard, http) = listening(&lab);
    let ann = http.with_token(&token).session();
    assert!(!passes(&ann, "shell"));
    lab.write("own.yaml", WIDE);
    guard.stderr_line("reloaded");
    assert!(passes(&ann, "shell"));
}

#[test]
fn a_policy_named_after_the_launch_waits_for_the_operator() {
    let lab = Lab::default();
    let first = add_grant(&lab, &["first"]);
    let (_guard, http) = listening(&lab);
    http.with_token(&first).session();
    let [tried, untried] = ["ann", "bob"].map(|name| {
        lab.write(name, WIDE);
        http.with_token(&add_grant(&lab, &[name, "-c", name]))
    });
    let refused = tried.post(&wire::initialize(wire::LEGACY)).text();
    assert!(refused.contains("guard reload"), "{refused}");
    operator::output(&lab, &["reload"]);
    assert!(passes(&tried.session(), "shell") && passes(&untried.session(), "shell"));

    operator::output(&lab, &["grants", "remove", "bob"]);
    std::fs::remove_file(lab.path("bob")).unwrap();
    operator::output(&lab, &["reload"]);
}

#[test]
fn a_grants_own_policy_adds_to_the_log_and_takes_nothing_away() {
    let script = "bt\n".repeat(1000);
    let own = "version: 1\ndefault: allow\nall_tools: {log_arguments: [note], log_bytes: 1024}";
    let failure = json!({"content": [], "structuredContent": {"success": false}});
    let arguments = json!({"command": script, "note": "n", "result": failure});
    for (guards, asks) in [("version: 1\nextends: pwno", true), (ASKING, false)] {
        let lab = Lab::default();
        lab.write("own.yaml", own);
        let token = add_grant(&lab, &["ann", "-c", "own.yaml"]);
        let (_guard, http) = listening_under(&lab, guards, "landlock");
        let ann = http.with_token(&token).session();
        ann.post(&wire::call(1, "execute", arguments.clone()))
            .text();
        let call = &operator::tool_calls(&lab)[0];
        let result = operator::logged(&lab, "result", |it| it["call"] == call["seq"]);
        assert_eq!(call["arguments"]["values"]["note"], "n");
        assert_eq!(call["arguments"]["values"]["command"] == script, asks);
        assert_eq!(call["classes"] == json!(["inspect"]), asks);
        assert_eq!(result["failed"] == true, asks);
    }
}
