//! A call of several rounds is charged once, but each round runs.

use guard_tests::Lab;
use guard_tests::wire::{self, Client, call, modern, refusing_rule};
use serde_json::json;

#[test]
fn a_later_round_needs_a_concurrency_slot() {
    let lab = Lab::default();
    let policy = r#"{"version": "1", "default": "allow", "tools": {"work": {"limits": [{"concurrent": 1}, {"counter": "calls", "window": "day", "max": 3}]}}}"#;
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
    // The day's three calls are spent, so a first round is refused under another rule.
    let refusal = client.exchange(&round(5, Some("s")));
    let first = client.exchange(&round(6, None));
    assert_eq!(refusing_rule(&first), Some("/tools/work/limits/calls"));
    assert!(
        refusing_rule(&refusal).is_some_and(|rule| !rule.ends_with("calls")),
        "{refusal}"
    );
}
