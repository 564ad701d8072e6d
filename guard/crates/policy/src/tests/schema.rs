//! The JSON Schema against the reader.

use std::collections::HashSet;

use serde_json::Value;

use super::WRITE_KEYS;
use super::{APPROVAL_KEYS, EVERY_KEY, LATER_KEYS, SANDBOX_KEYS, loaded, with_header, with_tool};
use crate::document::{self, Content, Node};
use crate::presets;
use crate::read::keys::OBJECTS;
use crate::{parse, schema};

/// The document as an editor sees it.
fn as_json(text: &str) -> Value {
    fn convert(node: &Node) -> Value {
        match &node.content {
            Content::Null => Value::Null,
            Content::Scalar { text, quoted: true } => text.as_str().into(),
            Content::Scalar { text, .. } => text.parse().unwrap_or_else(|_| text.as_str().into()),
            Content::List(items) => items.iter().map(convert).collect(),
            Content::Map(members) => (members.iter())
                .map(|member| (&member.key, convert(&member.value)))
                .collect(),
        }
    }
    convert(&document::parse("test", text).unwrap())
}

#[test]
fn the_published_schema_is_current() {
    let published: Value = include_str!("../../../../../docs/policy.schema.json")
        .parse()
        .unwrap();
    assert!(
        published == schema(),
        "run `guard schema > docs/policy.schema.json`"
    );
}

#[test]
fn it_accepts_what_the_reader_does() {
    let validator = jsonschema::validator_for(&schema()).unwrap();
    let presets = presets::NAMES
        .iter()
        .map(|name| presets::text(name).unwrap());
    for text in presets.chain([EVERY_KEY, SANDBOX_KEYS, super::RESULT_KEYS]) {
        let document = as_json(text);
        let errors: Vec<_> = validator
            .iter_errors(&document)
            .map(|error| error.to_string())
            .collect();
        assert_eq!(errors, [""; 0]);
    }
    loaded(EVERY_KEY);
}

#[test]
fn both_accept_the_keys_for_writes_and_the_trail() {
    let validator = jsonschema::validator_for(&schema()).unwrap();
    assert!(validator.is_valid(&as_json(super::LLDB_KEYS)));
    assert_eq!(loaded(super::LLDB_KEYS).warnings().count(), 0);
    assert!(validator.is_valid(&as_json(WRITE_KEYS)));
    assert_eq!(loaded(WRITE_KEYS).warnings().count(), 0);
}

#[test]
fn it_refuses_what_the_reader_does() {
    let validator = jsonschema::validator_for(&schema()).unwrap();
    for text in [
        "default: deny".to_owned(),
        "version: 1\ndefault: maybe".to_owned(),
        with_header("tols: {}"),
        with_header("hide: shell"),
        with_header("extends: nothing"),
        with_header("targets: [{pid: 7, rights: [own]}]"),
        with_header("attach_cap: {max: 3}"),
        with_tool("{limits: [{max: ten, window: minute}]}"),
        with_tool("{limits: [{max: 10, window: minute, scope: world}]}"),
        with_tool("{arguments: {a: {below: 3}}}"),
        with_tool("{arguments: {a: {gdb_commands: [harmless]}}}"),
        with_tool("{deny_if: [{conditions: [{not: {path: args.a, op: is, value: 1}}]}]}"),
        with_tool("{rules: [{action: deny, when: never}]}"),
    ] {
        assert!(parse("test", text.as_bytes()).is_err(), "{text}");
        assert!(!validator.is_valid(&as_json(&text)), "{text}");
    }
}

#[test]
fn the_fixture_and_the_manual_have_every_key() {
    let words =
        |text: &'static str| text.split(|c: char| !c.is_alphanumeric() && !"_$".contains(c));
    let manual = [
        include_str!("../../../../../docs/policy.md"),
        include_str!("../../../../../docs/policy-conditions.md"),
        include_str!("../../../../../docs/policy-limits.md"),
        include_str!("../../../../../docs/migrating.md"),
    ];
    let in_manual: HashSet<_> = manual.into_iter().flat_map(words).collect();
    let in_fixture: HashSet<_> = [
        EVERY_KEY,
        LATER_KEYS,
        SANDBOX_KEYS,
        APPROVAL_KEYS,
        super::LLDB_KEYS,
        WRITE_KEYS,
        super::PATCH_KEYS,
        super::RESULT_KEYS,
    ]
    .into_iter()
    .flat_map(words)
    .collect();
    for (key, ..) in OBJECTS.iter().flat_map(|object| object.all_keys()) {
        assert!(in_fixture.contains(key), "{key} is not in the fixture");
        assert!(in_manual.contains(key), "{key} is not in the manual");
    }
}
