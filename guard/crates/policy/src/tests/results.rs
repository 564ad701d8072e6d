//! What a policy does to results and to the list of tools.

use serde_json::Value;

use super::{RESULT_KEYS, errors, loaded, with_header, with_tool};
use crate::Policy;
use crate::engine::{Kind, Request, result_rules};

fn rules(policy: &Policy, kind: Kind, name: &str) -> (Option<u32>, bool) {
    let arguments = &Value::Null;
    let request = Request {
        kind,
        name,
        arguments,
    };
    let rules = result_rules(policy, &request);
    (rules.max_size, rules.redacts)
}

#[test]
fn the_most_specific_entry_decides() {
    let policy = loaded(RESULT_KEYS);
    for (kind, name, expected) in [
        (Kind::Tool, "step_in", (Some(32 << 10), true)),
        (Kind::Tool, "get_context", (Some(4096), true)),
        (Kind::Tool, "get_memory", (None, false)),
        (Kind::Resource, "file:/%77ork/.env", (None, true)),
        (Kind::Method, "tools/list", (None, false)),
    ] {
        assert_eq!(rules(&policy, kind, name), expected, "{name}");
    }
    assert_eq!(policy.strictest_result_rules().max_size, Some(4096));
}

#[test]
fn no_preset_changes_results() {
    for name in crate::presets::NAMES {
        let policy = loaded(&format!("version: 1\nextends: {name}"));
        assert!(policy.strictest_result_rules().is_empty(), "{name}");
    }
}

#[test]
fn a_size_is_read_as_people_write_it() {
    for (written, meant) in [("16 KiB", 16384), ("16k", 16384), ("20_000", 20_000)] {
        let policy = loaded(&with_tool(&format!("{{max_result_size: {written}}}")));
        assert_eq!(rules(&policy, Kind::Tool, "t"), (Some(meant), false));
    }
    for written in ["32", "1.024", "'2,000'", "4GiB", "big", "-1", "[]"] {
        let found = errors(with_tool(&format!("{{max_result_size: {written}}}")));
        assert_eq!(found.len(), 1, "{written}");
    }
    for misplaced in [
        "resources: {a: {max_result_size: 4KiB}}",
        "methods: {a: {redact_results: true}}",
    ] {
        let found = errors(with_header(misplaced));
        assert!(found[0].to_string().contains("has no meaning"));
    }
}

#[test]
fn only_tools_that_can_never_pass_leave_the_list() {
    let tools = ["attach", "kill", "step_back", "step_in", "unlisted"];
    let listed = |text: &str| tools.map(|tool| loaded(text).lists_tool(tool));
    assert_eq!(listed(RESULT_KEYS), [true, false, false, true, false]);
    let allowing = RESULT_KEYS.replace("default: deny", "default: allow");
    assert_eq!(listed(&allowing), [true, false, false, true, true]);
    let control = RESULT_KEYS.replace("hide_denied: true", "");
    assert_eq!(listed(&control), [true; 5]);
}
