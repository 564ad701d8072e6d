//! Finds the entries in TOML.

use toml_edit::{Document, Item, TableLike};

use super::entry::{Dialect, Layout, Member, ServerEntry, Value};

pub(super) fn entries(
    text: &str,
    keys: &[String],
    dialect: &'static Dialect,
) -> Result<Vec<ServerEntry>, String> {
    let document = Document::parse(text).map_err(|error| error.to_string())?;
    let servers = keys
        .iter()
        .try_fold(document.as_item(), |table, key| table.get(key));
    let servers = servers.and_then(Item::as_table_like);
    let entry = |(name, server): (&str, &Item)| ServerEntry {
        name: name.to_owned(),
        dialect,
        layout: if server.is_inline_table() {
            Layout::Inline
        } else {
            Layout::Table
        },
        members: server.as_table_like().map(members).unwrap_or_default(),
    };
    Ok(servers
        .into_iter()
        .flat_map(TableLike::iter)
        .map(entry)
        .collect())
}

fn members(server: &dyn TableLike) -> Vec<Member> {
    let member = |(key, item): (&str, &Item)| Member {
        key: key.to_owned(),
        key_at: server
            .key(key)
            .and_then(toml_edit::Key::span)
            .unwrap_or_default(),
        value: value(item).unwrap_or(Value::Other),
        value_at: item.span().unwrap_or_default(),
    };
    server.iter().map(member).collect()
}

fn value(item: &Item) -> Option<Value> {
    if let Some(list) = item.as_array() {
        let located = |item: &toml_edit::Value| Some((item.as_str()?.to_owned(), item.span()?));
        return list
            .iter()
            .map(located)
            .collect::<Option<_>>()
            .map(Value::Texts);
    }
    if let Some(table) = item.as_table_like() {
        return Some(Value::Table(members(table)));
    }
    Some(Value::Text(item.as_str()?.to_owned()))
}
