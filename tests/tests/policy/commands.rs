//! `check`, `validate`, `explain` and `schema`.

use guard_tests::Lab;
use serde_json::{Value, json};

use crate::{guard, policy};

fn lab() -> Lab {
    let lab = Lab::default();
    lab.write(
        "good.yaml",
        policy("t: {arguments: {n: {lte: 4}}, rate_limit: 3/hour}, u: {action: require_approval}"),
    );
    lab.write("bad.yaml", policy("t: {limts: []}, u: {action: dney}"));
    lab.write("odd.yaml", policy("t: {action: deny, rate_limit: 1/day}"));
    lab
}

#[test]
fn check_and_validate_exit_0_or_1() {
    let lab = lab();
    for (arguments, code) in [
        (&["check", "good.yaml"][..], 0),
        (&["check", "odd.yaml"], 0),
        (&["check", "--strict", "odd.yaml"], 1),
        (&["check", "--strict", "--preset", "pwno"], 0),
        (&["check", "good.yaml", "bad.yaml"], 1),
        (&["check", "absent.yaml"], 1),
        (&["check"], 2),
        (&["validate", "-c", "good.yaml"], 0),
        (&["validate", "--config", "bad.yaml"], 1),
    ] {
        assert_eq!(guard(&lab, arguments).0, code, "{arguments:?}");
    }
    assert!(!lab.state().exists(), "checking needs no state");
}

#[test]
fn check_reports_every_error() {
    let lab = lab();
    let (_, text) = guard(&lab, &["check", "bad.yaml"]);
    for wanted in [
        "error: bad.yaml:3:13: unknown key `limts`",
        "help: did you mean `deny`?",
        "bad.yaml: not valid, 2 errors",
    ] {
        assert!(text.contains(wanted), "{text}");
    }
    let reports: Value = guard(&lab, &["check", "--json", "good.yaml", "bad.yaml"])
        .1
        .parse()
        .unwrap();
    assert_eq!(
        reports[0],
        json!({"file": "good.yaml", "valid": true, "diagnostics": []})
    );
    let first = json!({
        "severity": "error", "file": "bad.yaml", "line": 3, "column": 13,
        "message": "unknown key `limts`", "suggestion": "did you mean `limits`?",
    });
    assert_eq!(reports[1]["diagnostics"][0], first);
}

#[test]
fn explain_says_why() {
    let lab = lab();
    for (call, code, wanted) in [
        (
            &["t", r#"{"n": 4}"#][..],
            0,
            "costs    1 of 3 per hour (counter /tools/t, scope grant)",
        ),
        (
            &["t", r#"{"n": 5}"#],
            1,
            "because  The policy requires that args.n is at most 4.",
        ),
        (&["u"], 0, "waits for approval, by rule /tools/u/action"),
        (&["\u{1b}[2J"], 1, r#"Tool "\u{1b}[2J" is not permitted"#),
        (&["--kind", "method", "ping"], 0, "allowed"),
        (
            &["--kind", "server-request", "sampling/createMessage"],
            1,
            "refused by rule (default deny)",
        ),
        (&["t", "[]"], 2, ""),
        (&["t", "{"], 2, ""),
    ] {
        let (status, text) = guard(&lab, &[&["explain", "-c", "good.yaml"], call].concat());
        assert!(
            status == code && text.contains(wanted),
            "{call:?}: {status} {text}"
        );
    }
    assert_eq!(guard(&lab, &["explain", "-c", "bad.yaml", "t"]).0, 2);
}

#[test]
fn explain_shows_what_a_typed_command_does() {
    let arguments = [
        "explain",
        "--json",
        "--preset",
        "pwno",
        "execute",
        r#"{"command": "att 42"}"#,
    ];
    let report: Value = guard(&Lab::default(), &arguments).1.parse().unwrap();
    assert_eq!(report["decision"], "allow");
    assert_eq!(
        report["commands"],
        json!([{"name": "attach", "class": "attach", "pid": 42}])
    );
    assert_eq!(report["pids"], json!([{"pid": 42, "rights": ["control"]}]));
    assert_eq!(report["charges"][0]["counter"], "attach");
}

#[test]
fn schema_prints_the_published_one() {
    let published = include_str!("../../../docs/policy.schema.json");
    assert_eq!(
        guard(&Lab::default(), &["schema"]),
        (0, published.to_owned())
    );
}
