//! Finds the entries in JSON, with or without comments.

use std::ops::Range;

use jsonc_parser::common::Ranged;
use jsonc_parser::{ParseOptions, ast, parse_to_ast};

use super::entry::{Entry, Layout, Member, Value};

pub(super) fn entries(text: &str, servers_key: &str) -> Result<Vec<Entry>, String> {
    let options = ParseOptions {
        allow_loose_object_property_names: false,
        allow_missing_commas: false,
        allow_single_quoted_strings: false,
        ..ParseOptions::default()
    };
    let parsed =
        parse_to_ast(text, &Default::default(), &options).map_err(|error| error.to_string())?;
    let servers = parsed
        .value
        .iter()
        .flat_map(properties)
        .filter(|property| property.name.as_str() == servers_key);
    let entry = |server: &ast::ObjectProp| Entry {
        name: server.name.as_str().to_owned(),
        layout: Layout::Json,
        members: properties(&server.value).iter().map(member).collect(),
    };
    Ok(servers
        .flat_map(|servers| properties(&servers.value))
        .map(entry)
        .collect())
}

fn properties<'a, 'text>(value: &'a ast::Value<'text>) -> &'a [ast::ObjectProp<'text>] {
    value.as_object().map_or(&[], |object| &object.properties)
}

fn member(property: &ast::ObjectProp) -> Member {
    let located = |item: &ast::Value| Some((item.as_string_lit()?.value.to_string(), place(item)));
    let value = match &property.value {
        ast::Value::StringLit(text) => Value::Text(text.value.to_string()),
        ast::Value::Array(list) => list
            .elements
            .iter()
            .map(located)
            .collect::<Option<_>>()
            .map_or(Value::Other, Value::Texts),
        ast::Value::Object(object) if object.properties.is_empty() => Value::Empty,
        _ => Value::Other,
    };
    Member {
        key: property.name.as_str().to_owned(),
        key_at: place(&property.name),
        value,
        value_at: place(&property.value),
    }
}

fn place(node: &impl Ranged) -> Range<usize> {
    node.start()..node.end()
}
