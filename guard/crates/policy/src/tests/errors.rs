use proptest::prelude::*;

use super::{EVERY_KEY, errors, with_header, with_tool};
use crate::document::{self, Node};
use crate::{Source, load, parse};

#[track_caller]
fn assert_error(text: &str, wanted: &str) {
    let found = errors(text);
    let shown: Vec<_> = found.iter().map(ToString::to_string).collect();
    assert!(
        shown.iter().any(|line| line.contains(wanted)),
        "{text}\n{shown:#?}"
    );
    for error in found {
        assert!(error.line.is_some() && error.column.is_some(), "{error}");
        assert!(
            error
                .suggestion
                .as_ref()
                .is_some_and(|text| !text.is_empty()),
            "{error}"
        );
    }
}

#[test]
fn every_error_is_reported_with_its_place_and_a_suggestion() {
    let text = "version: \"1\"\ndefault: dney\ntools:\n  größe: {limts: []}\n  b:\n    limits: [{max: ten, window: minuet}]\n";
    let found: Vec<_> = errors(text).iter().map(ToString::to_string).collect();
    assert_eq!(found.len(), 4, "{found:#?}");
    assert_eq!(
        found[0],
        "test:2:10: `dney` is not known here; did you mean `deny`?"
    );
    assert_eq!(
        found[1],
        "test:4:11: unknown key `limts`; did you mean `limits`?"
    );
    assert!(found[2].starts_with("test:6:20: `ten` is not a number"));
    assert_eq!(
        found[3],
        "test:6:33: `minuet` is not a duration; did you mean `minute`?"
    );
}

#[test]
fn an_error_underlines_its_text_and_shows_no_escape_sequence() {
    let text = "{\"version\": \"1\",\n \"default\": \"deny\", \"tols\": {}} // \u{1b}[2J";
    let rendered = errors(text)[0].render();
    assert!(
        rendered.starts_with("error: test:2:21: unknown key `tols`"),
        "{rendered}"
    );
    assert!(
        rendered.contains(&format!("|{}^^^^^^\n", " ".repeat(21))),
        "{rendered}"
    );
    assert!(!rendered.contains('\u{1b}'));
}

#[test]
fn bad_documents() {
    for (text, wanted) in [
        ("", "the policy is empty"),
        ("# nothing\n", "the policy is empty"),
        ("[]", "expected a map"),
        ("default: deny", "`version` is missing"),
        ("version: 2\ndefault: deny", "upgrade guard"),
        (
            "version: 1\ntools: {t: {limits: []}}",
            "`default` is missing",
        ),
        ("rate_limit: {max: 10, window: 60}", "put it under `tools`"),
        ("version: 1\nextends: pwnoo", "did you mean `pwno`?"),
        ("version: 1\ndefault: deny\ndefault: allow", "given twice"),
        (
            r#"{"version": "1", "default": "deny", "default": "allow"}"#,
            "given twice",
        ),
        (r#"{"version": "1" "default": "deny"}"#, "not JSON"),
        (r#"{"version": "1", "default": "deny""#, "not JSON"),
        (
            r#"{"version": "1", "default": "deny", "description": "\d"}"#,
            "not JSON",
        ),
        ("{“version”: “1”}", "curly quotes"),
        ("```yaml\nversion: 1\n```", "Markdown fence"),
        (
            "version: 1\ndefault:\u{a0}deny\ntools: {}",
            "no-break spaces",
        ),
        ("version: 1\ntools:\n\tt: {}", "not tabs"),
        (
            "version: 1\ndefault: allow\n---\nhide: [t]",
            "second YAML document",
        ),
        ("version: 1\ndefault: allow\n\0hide: [t]", "not UTF-8"),
        ("version: 1\ndefault: !env allow", "YAML tag"),
    ] {
        assert_error(text, wanted);
    }
}

#[test]
fn bad_settings() {
    for (rest, wanted) in [
        ("hide: a, b", "expected a list"),
        ("hide: ['a, b']", "several names"),
        ("hide:\n  - a\n    - b", "several names"),
        ("hide: [a, a]", "hidden twice"),
        ("hide: ['']", "blank"),
        ("hide: ['a ']", "stray spaces"),
        ("hide: [“a”]", "curly quotes"),
        ("hide: [\"a\\u200b\"]", "invisible"),
        ("hide: [*_memory]", "quote text"),
        ("description:\n  hide: [a]", "expected a single value"),
        ("tools:\n  t:\n  action: deny", "expected a map"),
        ("counters: {c: {max: 1, window: 1}}", "no limit uses `c`"),
        (
            "extends: pwno\ncounters: {atach: {max: 1, window: 60}}",
            "did you mean `attach`?",
        ),
        (
            "extends: pwno\ncounters: {atach: {max: 1}}",
            "did you mean the counter `attach`?",
        ),
        ("targets: [{pid: 1, unit: u}]", "exactly one of"),
        ("targets: [{pid: 0}]", "out of range"),
        ("targets: [{pid: 4294967297}]", "out of range"),
        ("targets: [{executable: /bin/sh}]", "needs a user"),
        (
            "targets: [{unit: u, user: web}]",
            "no meaning beside `unit`",
        ),
        ("targets: [{cgroup: a/b}]", "not absolute"),
        (
            "targets: [{pid: 7, rights: [raed]}]",
            "did you mean `read`?",
        ),
        ("targets: [{pid: 7, rights: []}]", "empty"),
        ("targets: [{pid: 7, for: 10M}]", "not a duration"),
        ("attach_cap: {max: 65, window: minute}", "at most 64"),
        ("tripwire: 0", "out of range"),
        (
            "approvals: {notify: {webhook: {url: example.com}}}",
            "not a web address",
        ),
    ] {
        assert_error(&with_header(rest), wanted);
    }
}

#[test]
fn bad_entries() {
    for (entry, wanted) in [
        ("{Action: deny}", "did you mean `action`?"),
        ("{reason: no}", "without `action`"),
        ("{deny_if: }", "expected a list"),
        ("{require: [{on_deny: x}]}", "requires nothing"),
        ("{require: [{conditions: [{any_of: []}]}]}", "empty"),
        (
            "{deny_if: [{conditions: [{path: pid, op: lt, value: 1}]}]}",
            "`args.pid`",
        ),
        (
            "{deny_if: [{conditions: [{path: args.pid, op: lt}]}]}",
            "`value` is missing",
        ),
        (
            "{deny_if: [{conditions: [{path: 'args.a[0]', op: eq, value: 1}]}]}",
            "`.0`",
        ),
        (
            "{deny_if: [{conditions: [{path: state.t.c, op: eq, value: 1}]}]}",
            "evaluated rule",
        ),
        ("{arguments: {args.pid: {gt: 1}}}", "did you mean `pid`?"),
        ("{arguments: {a: {eq: }}}", "a value is missing"),
        ("{arguments: {a: {lte: 010}}}", "no leading zero"),
        ("{arguments: {a: {not_in: [010]}}}", "no leading zero"),
        (
            "{arguments: {a: {lte: 0x10000000000000000}}}",
            "within 64 bits",
        ),
        ("{arguments: {a: {regex: '('}}}", "does not compile"),
        (r#"{arguments: {a: {not_regex: "\bshell"}}}"#, "backspace"),
        ("{arguments: {a: {in_range: [1, 2]}}}", "pairs"),
        ("{arguments: {a: {in_range: [[2, 1]]}}}", "not a range"),
        ("{arguments: {a: {in_range: [4096+16]}}}", "0xSTART+LENGTH"),
        ("{arguments: {a: {gdb_writes: [0x1000+0]}}}", "not a range"),
        (
            "{arguments: {a: {gdb_writes: [0xffffffffffffffff+2]}}}",
            "not a range",
        ),
        (
            "{arguments: {a: {size_from: args.n}}}",
            "without `in_range`",
        ),
        (
            "{arguments: {a: {in_range: [0x1+1], measure: bytes}}}",
            "without `size_from`",
        ),
        (
            "{arguments: {a: {in_range: [0x1+1], size_from: args.n.*}}}",
            "one size",
        ),
        ("{log_bytes: 1023}", "from 1024 to 1048576"),
        ("{failed_if: [success]}", "expected a map"),
        (
            "{limits: [{max: unlimited, window: 1}]}",
            "only a named counter",
        ),
        ("{arguments: {a: {under: [work]}}}", "absolute path"),
        (
            "{arguments: {a: {host_in: [10.0.0.0/33]}}}",
            "cannot be read",
        ),
        ("{arguments: {a: {port_in: [65536]}}}", "cannot be read"),
        (
            "{arguments: {a: {gdb_commands: [inspcet]}}}",
            "did you mean `inspect`?",
        ),
        ("{limits: [{max: 10}]}", "needs `max` and `window`"),
        ("{limits: [nowhere]}", "has no `nowhere`"),
        ("{limits: [{max: 0, window: 1}]}", "out of range"),
        ("{limits: [{max: -1, window: 1}]}", "out of range"),
        ("{limits: [{max: 1.5, window: 1}]}", "out of range"),
        ("{limits: [{max: 1.000, window: 1}]}", "no separators"),
        ("{limits: [{max: '1,000', window: 1}]}", "not a number"),
        ("{limits: [{max: 1, window: 0}]}", "not a duration"),
        (
            "{limits: [{max: 1, window: 1, increment: 0}]}",
            "out of range",
        ),
        (
            "{limits: [{max: 1, window: 1, scope: grnat}]}",
            "did you mean `grant`?",
        ),
        (
            "{limits: [{concurrent: 1, window: 1}]}",
            "beside `concurrent`",
        ),
        ("{rate_limit: 10}", "not a rate"),
    ] {
        assert_error(&with_tool(entry), wanted);
    }
}

#[test]
fn what_intercept_refuses_to_load() {
    let test = "conditions: [{path: args.a, op: eq, value: 1}]";
    let count = "conditions: [{path: state.t.c, op: lte, value: 1}]";
    for (rules, wanted) in [
        (format!("{{action: deny, {test}}}"), "takes no conditions"),
        (format!("{{action: allow, {test}}}"), "takes no conditions"),
        ("{name: a}".to_owned(), "says nothing"),
        ("{action: block}".to_owned(), "not known"),
        ("{rate_limit: 0/minute}".to_owned(), "not a rate"),
        (
            format!("{{rate_limit: 1/minute, {test}}}"),
            "beside `rate_limit`",
        ),
        (
            "{rate_limit: 1/minute, action: deny}".to_owned(),
            "beside `action: deny`",
        ),
        (
            "{rate_limit: 1/minute}, {rate_limit: 2/minute}".to_owned(),
            "declared twice",
        ),
        (format!("{{{count}}}"), "no rule declares `state.t.c`"),
        (
            format!("{{{count}, state: {{counter: '', window: hour}}}}"),
            "blank",
        ),
        (
            format!("{{{count}, state: {{counter: c}}}}"),
            "`window` is missing",
        ),
        (
            format!("{{{count}, state: {{counter: c, window: day, increment_from: n}}}}"),
            "`args.n`",
        ),
    ] {
        assert_error(&with_tool(&format!("{{rules: [{rules}]}}")), wanted);
    }
}

#[test]
fn a_slip_in_any_key_is_an_error() {
    /// Keys that the author chooses are one level below these.
    const OPEN: [&str; 7] = [
        "tools",
        "resources",
        "prompts",
        "methods",
        "server_requests",
        "counters",
        "arguments",
    ];
    fn key_ends(node: &Node, chosen: bool, ends: &mut Vec<usize>) {
        node.items()
            .iter()
            .for_each(|item| key_ends(item, false, ends));
        for member in node.members() {
            ends.extend((!chosen).then_some(member.key_span.end));
            key_ends(
                &member.value,
                !chosen && OPEN.contains(&member.key.as_str()),
                ends,
            );
        }
    }
    let mut ends = Vec::new();
    key_ends(
        &document::parse("test", EVERY_KEY).unwrap(),
        false,
        &mut ends,
    );
    assert!(ends.len() > 100);
    for end in ends {
        let (before, after) = EVERY_KEY.split_at(end);
        assert_error(&format!("{before}x{after}"), "unknown key");
    }
}

#[test]
fn nesting_and_aliases_are_bounded() {
    let deep = "[".repeat(100_000);
    assert!(!errors(format!("{{\"hide\": {deep}")).is_empty());
    assert!(!errors(format!("hide: {deep}")).is_empty());
    let mut laughs = "a0: &a0 [x, x, x, x, x, x, x, x]\n".to_owned();
    for level in 1..12 {
        laughs += &format!(
            "a{level}: &a{level} [{}]\n",
            format!("*a{},", level - 1).repeat(8)
        );
    }
    assert_error(&laughs, "expand too far");
}

#[test]
fn a_source_that_cannot_be_read_is_named() {
    let message = |source| load(&source).unwrap_err().to_string();
    assert!(message(Source::File("/nowhere.json".into())).contains("/nowhere.json cannot be read"));
    assert!(message(Source::File("/dev/zero".into())).contains("larger than 16 MiB"));
    assert!(message(Source::Preset("pwn".into())).contains("did you mean `pwno`?"));
}

proptest! {
    #![proptest_config(guard_types::testing::seeded(300))]

    #[test]
    fn a_mangled_policy_never_panics(
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..6usize, "[-{}\\[\\]:,*&\"'\n\t 0é#]{0,3}"), 1..4),
    ) {
        let mut bytes = EVERY_KEY.as_bytes().to_vec();
        for (place, removed, inserted) in edits {
            let start = place.index(bytes.len());
            bytes.splice(start..(start + removed).min(bytes.len()), inserted.bytes());
        }
        if let Err(error) = parse("test", &bytes) {
            prop_assert!(error.to_string().contains("error: test:"));
        }
    }
}

#[test]
fn a_no_break_space_is_named_wherever_the_parser_trips() {
    for (text, line) in [
        ("version:\u{a0}1\ndefault: deny\n", 1),
        ("version: 1\ndefault: deny\ntools:\u{a0}\n  t: {}\n", 3),
        ("version: 1\ndefault: deny\ntools\u{a0}:\n  t: {}\n", 3),
        (
            "version: 1 # a\u{a0}: b\ndefault: deny\ntools:\n\u{a0}\u{a0}t: {}\n",
            4,
        ),
        (
            "version: 1\ndefault: deny\ntools:\n  t:\n    action:\u{202f}deny\n",
            5,
        ),
        ("version: 1\ndefault: deny\nhide:\n  -\u{a0}t\n", 4),
    ] {
        let found = errors(text);
        assert!(found[0].message.contains("no-break"), "{text}: {found:?}");
        assert_eq!(found[0].line, Some(line), "{text}");
    }
    let innocent = errors("version: 1\ndescription: \"a\u{a0}: b\"\ndefault: dney\n");
    assert_eq!(innocent[0].line, Some(3));
}

#[test]
fn a_duration_at_the_edge_of_its_type_is_an_error() {
    let found = errors(with_tool("{deadline: 18446744073709551615s 1000ms}"));
    assert_eq!(found.len(), 1);
}
