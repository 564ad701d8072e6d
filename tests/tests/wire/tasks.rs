//! Calls that go on as tasks.

use guard_tests::operator::add_grant;
use guard_tests::wire::Transport::{Stdio, Streamable};
use guard_tests::wire::{
    self, ALLOW_ALL, Pairing, call, modern, refusing_rule, request, succeeded,
};
use guard_tests::{Lab, wait_for};
use serde_json::{Value, json};

const ONE_AT_A_TIME: &str = r#"{"version": "1", "default": "allow",
  "tools": {"trace": {"limits": [{"counter": "traces", "concurrent": 1}]}}}"#;

#[test]
fn a_task_holds_its_place_until_it_ends() {
    let legacy = json!({"task": {"taskId": "t", "status": "working", "ttl": null}});
    let stateless = json!({"resultType": "task", "taskId": "t", "status": "working"});
    for (created, form) in [
        (legacy, std::convert::identity as fn(Value) -> Value),
        (stateless, modern),
    ] {
        Pairing::among(&[Stdio, Streamable], &[Stdio, Streamable], |pairing| {
            let client = &mut pairing.session(ONE_AT_A_TIME).client;
            let trace = form(call(1, "trace", json!({"result": created})));
            let poll = |status| {
                form(request(
                    2,
                    "tasks/get",
                    json!({"taskId": "t", "result": {"taskId": "t", "status": status}}),
                ))
            };
            assert_eq!(client.exchange(&trace)["result"], created);
            assert!(succeeded(&client.exchange(&poll("working"))));
            assert!(refusing_rule(&client.exchange(&trace)).is_some());
            assert!(succeeded(&client.exchange(&poll("completed"))));
            wait_for("the place to be free", || {
                succeeded(&client.exchange(&trace)).then_some(())
            });
        });
    }
}

#[test]
fn a_task_gives_up_its_place_when_its_lifetime_is_over() {
    let lab = Lab::default();
    let mut client = wire::session(&lab, ONE_AT_A_TIME, &[]);
    let created = json!({"result": {"task": {"taskId": "t", "status": "working", "ttl": 100}}});
    assert!(succeeded(&client.call("trace", created)));
    wait_for("the place to be free", || {
        succeeded(&client.call("trace", json!({}))).then_some(())
    });
}

#[test]
fn a_task_belongs_to_the_grant_that_created_it() {
    let lab = Lab::default();
    let tokens = ["ada", "bob"].map(|name| add_grant(&lab, &[name]));
    let rig = Pairing::new(Streamable, Streamable).start(lab, ALLOW_ALL, &[], &[]);
    let [ada, bob] = tokens.map(|token| rig.http().with_token(&token));
    let created = json!({"resultType": "task", "taskId": "t", "status": "working"});
    ada.post(&modern(call(1, "trace", json!({"result": created}))))
        .message();

    let listen = json!({"notifications": {"taskIds": ["t"]}, "result": {}});
    let about = |method| modern(request(2, method, json!({"taskId": "t", "result": {}})));
    let requests = ["tasks/get", "tasks/update", "tasks/cancel"].map(about);
    for request in requests
        .iter()
        .chain([&modern(request(2, "subscriptions/listen", listen))])
    {
        let before = wire::received(&rig.lab).len();
        assert_eq!(
            bob.post(request).message()["error"]["message"],
            "Unknown task: t"
        );
        assert_eq!(wire::received(&rig.lab).len(), before);
        assert!(succeeded(&ada.post(request).message()));
    }
    let list = request(
        3,
        "tasks/list",
        json!({"result": {"tasks": [{"taskId": "t"}]}}),
    );
    assert_eq!(
        bob.session().post(&list).message()["result"]["tasks"],
        json!([])
    );
    assert_eq!(
        ada.session().post(&list).message()["result"]["tasks"],
        json!([{"taskId": "t"}])
    );
}
