//! Finds the entries in JSON, with or without comments.

use std::ops::Range;

use jsonc_parser::common::Ranged;
use jsonc_parser::{ParseOptions, ast, parse_to_ast};

use super::entry::{Dialect, Layout, Member, ServerEntry, Value};

pub(super) fn entries(
    text: &str,
    keys: &[String],
    dialect: &'static Dialect,
) -> Result<Vec<ServerEntry>, String> {
    let options = ParseOptions {
        allow_loose_object_property_names: false,
        allow_missing_commas: false,
        allow_single_quoted_strings: false,
        ..ParseOptions::default()
    };
    let parsed =
        parse_to_ast(text, &Default::default(), &options).map_err(|error| error.to_string())?;
    let mut tables: Vec<_> = parsed.value.iter().collect();
    for key in keys {
        let members = tables.into_iter().flat_map(properties);
        let named = members.filter(|property| property.name.as_str() == key);
        tables = named.map(|property| &property.value).collect();
    }
    let entry = |server: &ast::ObjectProp| ServerEntry {
        name: server.name.as_str().to_owned(),
        dialect,
        layout: Layout::Json,
        members: properties(&server.value).iter().map(member).collect(),
    };
    Ok(tables.into_iter().flat_map(properties).map(entry).collect())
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
        ast::Value::Object(object) => Value::Table(object.properties.iter().map(member).collect()),
        ast::Value::NullKeyword(_) => Value::Off,
        ast::Value::BooleanLit(flag) if !flag.value => Value::Off,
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
