//! Finds and edits the entries in YAML, through the policy editor.

use guard_policy::edit::{self, Editor};
use serde_json::Value as Json;

use super::entry::{Dialect, Edit, Launch, Layout, Member, ServerEntry, Value, common_end};

pub(super) fn entries(
    text: &str,
    keys: &[String],
    dialect: &'static Dialect,
) -> Result<Vec<ServerEntry>, String> {
    let editor = open(text).map_err(|error| error.to_string())?;
    let servers = editor.get(&keys.iter().map(String::as_str).collect::<Vec<_>>());
    let entry = |(name, server): (&String, &Json)| ServerEntry {
        name: name.clone(),
        dialect,
        layout: Layout::Yaml,
        members: members(server),
    };
    let servers = servers.as_object().into_iter().flatten();
    Ok(servers.map(entry).collect())
}

/// `text` after `edit` to `entry`, which lies under `keys`. `None` if an anchor is in the way.
pub(super) fn edited(
    text: &str,
    keys: &[String],
    entry: &ServerEntry,
    edit: Edit,
) -> Option<String> {
    let mut editor = open(text).ok()?;
    let place: Vec<_> = keys.iter().chain([&entry.name]).map(|key| &**key).collect();
    let variable = |name| [&place[..], &[entry.environment_key(), name]].concat();
    match edit {
        Edit::Launch { wanted, url_key } => set_launch(&mut editor, &place, entry, wanted, url_key),
        Edit::Add(added) => editor.set(&variable(&added.name), added.value.clone()).ok(),
        Edit::Remove(removed) => editor.remove(&variable(&removed.name)).ok(),
    }?;
    String::from_utf8(edit::encode_like(text.as_bytes(), editor.text())).ok()
}

fn open(text: &str) -> Result<Editor, edit::Error> {
    Editor::open("config.yaml", edit::decode(text.as_bytes())?)
}

/// Changes only the start of the list, so that the server's own arguments keep their comments.
fn set_launch(
    editor: &mut Editor,
    place: &[&str],
    entry: &ServerEntry,
    wanted: &Launch,
    url_key: &str,
) -> Option<()> {
    let dialect = entry.dialect;
    let at = |key| [place, &[key]].concat();
    let (lead, list) = (entry.lead()?, at(dialect.list()));
    let (key, kind, words) = dialect.spell(wanted, url_key);
    let (first, arguments) = words.split_first()?;
    if lead.key != key {
        editor.rename(&at(&lead.key), key).ok()?;
        editor.set(&at("type"), kind).ok()?;
    }
    editor.set(&at(key), first.as_str()).ok()?;
    if matches!(wanted, Launch::Url(_)) {
        return editor.remove(&list).ok();
    }
    let old = entry.list(dialect.list()).ok()?;
    let kept = common_end(old, arguments);
    for word in arguments.iter().rev().skip(kept) {
        editor.prepend(&list, word.as_str()).ok()?;
    }
    let stale = (arguments.len() - kept).to_string();
    (kept..old.len()).try_for_each(|_| editor.remove(&[&list[..], &[&stale]].concat()).ok())
}

/// The editor finds a part by its path, so no member has a place in the text.
fn members(map: &Json) -> Vec<Member> {
    let member = |(key, value): (&String, &Json)| Member {
        key: key.clone(),
        key_at: 0..0,
        value: match value {
            Json::String(text) => Value::Text(text.clone()),
            Json::Array(items) => (items.iter())
                .map(|item| Some((item.as_str()?.to_owned(), 0..0)))
                .collect::<Option<_>>()
                .map_or(Value::Other, Value::Texts),
            Json::Object(_) => Value::Table(members(value)),
            Json::Null | Json::Bool(false) => Value::Off,
            _ => Value::Other,
        },
        value_at: 0..0,
    };
    map.as_object().into_iter().flatten().map(member).collect()
}
