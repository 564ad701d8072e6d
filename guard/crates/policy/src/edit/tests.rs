use serde_json::{Value, json};

use super::*;
use crate::presets;

fn edited(text: &str, edit: impl FnOnce(&mut Editor) -> Result<(), Error>) -> String {
    let mut editor = Editor::open("policy", text.to_owned()).unwrap();
    edit(&mut editor).unwrap_or_else(|error| panic!("{error}\n{text}"));
    editor.text
}

#[test]
fn a_value_is_written_in_the_style_of_its_surroundings() {
    for (before, after) in [
        ("", "tools:\n  t:\n    action: deny\n"),
        ("# top\n", "# top\ntools:\n  t:\n    action: deny\n"),
        (
            "tools: {} # none\nx: 1",
            "tools: # none\n  t:\n    action: deny\nx: 1",
        ),
        (
            "tools:\n    t:   # it\n    u: {}\n",
            "tools:\n    t:   # it\n      action: deny\n    u: {}\n",
        ),
        (
            "tools:\n  t:\n    action: 'allow'  # why\n",
            "tools:\n  t:\n    action: deny  # why\n",
        ),
        (
            "tools:\n  t: {risk: read} # it\n",
            "tools:\n  t: {risk: read, action: deny} # it\n",
        ),
        (
            "tools:\n  t:\n    description: |\n      a\n\n  # next\n  u:\n",
            "tools:\n  t:\n    description: |\n      a\n    action: deny\n\n  # next\n  u:\n",
        ),
        (
            r#"{"tools": {"t": null}}"#,
            r#"{"tools": {"t": {"action": "deny"}}}"#,
        ),
        (
            "{\n  \"tools\": {\n    \"u\": {} // it\n  }\n}",
            "{\n  \"tools\": {\n    \"u\": {}, // it\n    \"t\": {\"action\": \"deny\"}\n  }\n}",
        ),
    ] {
        assert_eq!(
            edited(before, |it| it.set(&["tools", "t", "action"], "deny")),
            after
        );
    }
}

#[test]
fn a_first_item_and_a_new_key_leave_the_rest_as_written() {
    for (before, after) in [
        ("old: [b] # it\nz: 1", "new: [a, b] # it\nz: 1"),
        ("'old': []", "new: [a]"),
        ("old: # all\n# b\n- b\n", "new: # all\n- a\n# b\n- b\n"),
        ("old:\n    - 'b' # it", "new:\n    - a\n    - 'b' # it"),
        (r#"{"old": ["b"]}"#, r#"{"new": ["a", "b"]}"#),
    ] {
        let edit = |it: &mut Editor| {
            it.prepend(&["old"], "a")?;
            it.rename(&["old"], "new")
        };
        assert_eq!(edited(before, edit), after);
    }
}

#[test]
fn a_removal_leaves_the_comments() {
    for (before, after) in [
        ("hide: [a, b, c]", "hide: [a, c]"),
        ("hide: [a, b] # two", "hide: [a] # two"),
        (
            "hide:\n- a\n# about b\n- b # it\n- c\n",
            "hide:\n- a\n# about b\n# it\n- c\n",
        ),
        (
            "{\"hide\": [\n  \"a\", // one\n  \"b\"\n]}",
            "{\"hide\": [\n  \"a\" // one\n]}",
        ),
    ] {
        assert_eq!(edited(before, |it| it.remove(&["hide", "1"])), after);
    }
    let last = edited("t: # it\n  a: 1\nu: 2\n", |it| it.remove(&["t", "a"]));
    assert_eq!(last, "t: {} # it\nu: 2\n");
}

#[test]
fn an_edit_that_would_reach_further_is_refused() {
    let text = "tools:\n  a: &shared {action: allow}\n  b: *shared\n  c:\n    <<: *shared\n    risk: read\n";
    for tool in ["a", "b", "c"] {
        let mut editor = Editor::open("policy", text.to_owned()).unwrap();
        let refused = editor.set(&["tools", tool, "action"], "deny");
        assert!(matches!(refused, Err(Error::Entangled(_))), "{tool}");
        assert_eq!(editor.text(), text);
    }
    edited(text, |it| it.set(&["tools", "c", "deadline"], "5s"));
}

#[test]
fn no_text_can_change_the_structure() {
    for text in [
        "a: b", "x #y", "*z", "- a", "1", "0x10", "no", "~", "", "a\nb: c", "é\"\\", "[a]",
    ] {
        for start in ["tools: {}", "tools: {t: 1}", r#"{"tools": {}}"#] {
            let mut editor = Editor::open("policy", start.to_owned()).unwrap();
            editor.set(&["tools", text], text).unwrap();
            assert_eq!(editor.get(&["tools"])[text], text);
        }
    }
}

/// The path of every value below `value`.
fn paths(value: &Value, above: &[String]) -> Vec<Vec<String>> {
    let children: Vec<_> = match value {
        Value::Array(items) => (0..)
            .map(|index: u32| index.to_string())
            .zip(items)
            .collect(),
        Value::Object(members) => members.iter().map(|(key, it)| (key.clone(), it)).collect(),
        _ => Vec::new(),
    };
    let below = children.into_iter().flat_map(|(step, child)| {
        let path = [above, &[step]].concat();
        [paths(child, &path), vec![path]].concat()
    });
    below.collect()
}

#[test]
fn every_value_of_a_preset_can_be_changed_and_removed_in_yaml_and_in_json() {
    for name in ["gdb-mcp", "gdb-mcp-readonly"] {
        let yaml = presets::text(name).unwrap();
        let tree = Editor::open(name, yaml.to_owned()).unwrap().get(&[]);
        let comments = |text: &str| text.matches("# ").count();
        for text in [yaml, &format!("{tree:#}")] {
            for path in paths(&tree, &[]) {
                let path: Vec<_> = path.iter().map(String::as_str).collect();
                edited(text, |it| it.remove(&path));
                let changed = edited(text, |it| match it.get(&path) {
                    Value::Array(_) => it.push(&path, json!({"new": [1]})),
                    Value::Object(_) => it.set(&[&path[..], &["new", "key"]].concat(), true),
                    _ => it.set(&path, "new"),
                });
                assert_eq!(comments(&changed), comments(text), "{path:?}");
            }
        }
    }
}

#[test]
fn a_file_keeps_its_encoding_and_its_line_ends() {
    let wide = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let encodings: [fn(&str) -> Vec<u8>; 2] = [|text| text.into(), wide];
    for encode in encodings {
        let original = encode("\u{feff}a: é\r\nb: 2\r\n");
        let text = decode(&original).unwrap().replace('2', "3");
        assert_eq!(
            encode_like(&original, &text),
            encode("\u{feff}a: é\r\nb: 3\r\n")
        );
    }
}
