use std::time::Duration;

use super::{EVERY_KEY, loaded, with_header};
use crate::model::ApprovalSettings;
use crate::{Pinning, Risk, Source, Webhook, load};
use guard_types::scope::{AttachCap, Rights, Selector, TargetRule};

fn minutes(count: u64) -> Duration {
    Duration::from_secs(60 * count)
}

#[test]
fn targets_and_the_attach_cap_lower_into_the_scope() {
    let policy = loaded(EVERY_KEY);
    let plain = |selector| TargetRule {
        selector,
        rights: Rights::ALL,
        children: false,
        lifetime: None,
        writes: Default::default(),
    };
    let expected = [
        TargetRule {
            rights: Rights::READ | Rights::SIGNAL,
            children: true,
            lifetime: Some(minutes(10)),
            ..plain(Selector::Pid(4242))
        },
        plain(Selector::Unit("web.service".into())),
        plain(Selector::Cgroup("/lab.slice".into())),
        plain(Selector::Container("web".into())),
        plain(Selector::Executable {
            path: "/usr/bin/python3".into(),
            user: "web".into(),
        }),
    ];
    assert_eq!(policy.scope().targets, expected);
    let cap = AttachCap {
        max: 5,
        window: minutes(60),
    };
    assert_eq!(policy.scope().attach_cap, Some(cap));
}

#[test]
fn settings_are_read() {
    let policy = loaded(EVERY_KEY);
    assert_eq!(
        (policy.tripwire(), policy.pinning()),
        (Some(5), Pinning::Refuse)
    );
    let approvals = ApprovalSettings {
        hold: Duration::from_secs(50),
        elicits: false,
        timeout: minutes(3),
        dedupe_window: minutes(4),
        target_lifetime: minutes(5),
        webhook: Some(Webhook {
            url: "https://example.com/hook".into(),
            secret_env: Some("GUARD_HOOK_SECRET".into()),
        }),
    };
    assert_eq!(*policy.approvals(), approvals);
    assert_eq!(
        policy.risk("seize"),
        Some((Risk::Execute, "takes a process"))
    );
    let logs = |tool, argument| policy.logs_argument(crate::engine::Kind::Tool, tool, argument);
    assert!(logs("seize", "pid") && !logs("seize", "other") && !logs("peek", "pid"));
    assert!(!policy.lists_tool("shell") && !policy.lists_tool("debug_x") && policy.lists_tool("x"));
}

#[test]
fn the_most_specific_deadline_applies() {
    let rest = "tools: {'*': {deadline: 9m}, 'step_*': {deadline: 2m}, step_in: {deadline: 1m}, step_out: {}}";
    let policy = loaded(&with_header(rest));
    let deadlines = ["step_in", "step_out", "step_x", "other"].map(|tool| policy.deadline(tool));
    assert_eq!(deadlines, [1, 2, 2, 9].map(|count| Some(minutes(count))));
    assert_eq!(loaded(&with_header("")).deadline("other"), None);
}

#[test]
fn the_digest_follows_the_text_and_a_file_names_itself() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("p.yaml");
    std::fs::write(&path, with_header("").replace('\n', "\r\n")).unwrap();
    let policy = load(&Source::File(path.clone())).unwrap();
    assert_eq!(policy.files(), [path]);
    assert_eq!(policy.digest(), loaded(&with_header("")).digest());
    assert_ne!(policy.digest(), loaded(&with_header("hide: [a]")).digest());
}

#[test]
fn a_target_with_ranges_or_a_cap_has_the_right_patch_unless_it_names_another() {
    let policy = loaded(super::PATCH_KEYS);
    let shown = |it: &TargetRule| format!("{}{}", it.rights, it.writes);
    assert_eq!(
        policy.scope().targets.iter().map(shown).collect::<Vec<_>>(),
        [
            "patch, within 0x404000+64 and libc.so.6:.data, at most 20 writes a minute",
            "inspect,read,patch,control,signal, within table"
        ]
    );
    assert!(policy.scope().journal);
}

#[test]
fn all_tools_lifts_nothing_that_the_star_beside_it_refuses() {
    use crate::engine::{Kind, Request, decide};
    let arguments = &serde_json::json!({"a": 1});
    let (kind, name) = (Kind::Tool, "t");
    let request = Request {
        kind,
        name,
        arguments,
    };
    for (star, all, passes) in [
        ("{action: deny}", "{action: allow}", false),
        ("{action: deny}", "{action: require_approval}", false),
        ("{action: deny}", "{replace: true}", false),
        ("{other_arguments: deny}", "{other_arguments: allow}", false),
        ("{action: allow}", "{action: allow}", true),
    ] {
        let text = format!("version: 1\ndefault: allow\ntools: {{'*': {star}}}\nall_tools: {all}");
        assert_eq!(decide(&loaded(&text), &request).is_ok(), passes, "{text}");
    }
}
