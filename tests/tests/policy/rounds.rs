//! A call of several rounds is charged once, but each round runs.

use guard_tests::Lab;
use guard_tests::wire::{self, Client, call, modern, refusing_rule};
use serde_json::json;

#[test]
fn a_later_round_needs_a_concurrency_slot() {
    let lab = Lab::default();
    let policy = r#"{"version": "1", "default": "allow", "tools": {"work": {"limits": [{"concurrent": 1}]}}}"#;
    let mut client = Client::spawn(wire::run(&lab, policy).arg("--").args(wire::server(&lab)));
    let asks = json!({"first_result": {"resultType": "input_required", "requestState": "s"}});
    let round = |id: u64, state: Option<&str>| {
        let mut request = modern(call(id, "work", asks.clone()));
        if let Some(state) = state {
            request["params"]["requestState"] = state.into();
        }
        request
    };
    for id in [1, 2] {
        assert_eq!(
            client.exchange(&round(id, None))["result"]["resultType"],
            "input_required"
        );
    }
    assert_eq!(
        wire::text(&client.exchange(&round(3, Some("s")))),
        "ran work"
    );

    client.send(&modern(call(4, "work", json!({"hang": true}))));
    wire::arrival(&lab, |message| {
        message["params"]["arguments"]["hang"] == true
    });
    assert!(refusing_rule(&client.exchange(&round(5, Some("s")))).is_some());
}
