//! A policy loads or says where it is wrong; one that loads means the same however it was saved,
//! and refuses what it says it refuses. JSON in a comment on the last line is a call's arguments.

use serde_json::Value;

use super::decide;
use guard_policy::{Diagnostic, Policy, Severity, Verdict, parse};
use guard_types::text::is_active;

const NAME: &str = "policy.yaml";

pub fn policies(input: &[u8]) -> bool {
    let policy = match parse(NAME, input) {
        Ok(policy) => policy,
        Err(error) => {
            let mut found = error.diagnostics.iter();
            assert!(found.any(|diagnostic| diagnostic.severity == Severity::Error));
            (error.diagnostics.iter()).for_each(|error| is_placed_and_inert(error, input));
            return false;
        }
    };
    (policy.warnings()).for_each(|warning| is_placed_and_inert(warning, input));
    let Some(text) = str::from_utf8(input).ok().filter(|t| !t.contains('\0')) else {
        return true;
    };
    let last = text.lines().next_back().unwrap_or_default();
    let arguments = last.trim_start_matches(['#', '/']).parse().ok();
    let arguments = arguments.filter(Value::is_object).unwrap_or_default();

    let windows = text.replace("\r\n", "\n").replace('\n', "\r\n");
    let units = [0xfeff].into_iter().chain(windows.encode_utf16());
    let saved: Vec<u8> = units.flat_map(u16::to_le_bytes).collect();
    let saved = parse(NAME, &saved).unwrap_or_else(|error| panic!("{error}"));
    let names = policy.tools.iter().map(|(name, _)| name);
    for name in names.chain(["unlisted", "secret"]) {
        let verdict = |policy| format!("{:?}", refusal(policy, name, &arguments));
        assert_eq!(verdict(&policy), verdict(&saved));
    }
    true
}

/// The rule that refuses the call, and what it says.
fn refusal(policy: &Policy, name: &str, arguments: &Value) -> Option<(String, String)> {
    let (listed, mut entries) = policy.tools.find(name);
    match decide(policy, name, arguments) {
        Ok(clearance) => {
            assert!(policy.lists_tool(name) && (listed || policy.allows_unlisted));
            let actions: Vec<_> = (entries.by_ref())
                .filter_map(|entry| Some(entry.action.as_ref()?.verdict))
                .collect();
            assert!(!actions.contains(&Verdict::DenyIf));
            assert!(actions.is_empty() || clearance.approval.is_some());
            assert!((clearance.pids.iter()).all(|named| (1..1 << 31).contains(&named.pid)));
            None
        }
        Err(denial) => {
            assert_eq!(denial.hidden, policy.allows_unlisted && policy.hides(name));
            assert!(!denial.rule.is_empty() && !denial.message.is_empty());
            Some((denial.rule, denial.message))
        }
    }
}

fn is_placed_and_inert(diagnostic: &Diagnostic, input: &[u8]) {
    let line_ends = input.iter().filter(|byte| b"\r\n".contains(byte)).count();
    assert!((1..=line_ends + 1).contains(&diagnostic.line.unwrap()));
    assert!(!diagnostic.render().contains(|c| c != '\n' && is_active(c)));
}
