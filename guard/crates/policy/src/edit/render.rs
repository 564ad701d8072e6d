//! Writes a value as YAML or as JSON.

use serde_json::Value;

/// In YAML, a map that lies no deeper than this gets a line for each key. That suits a tool's
/// `arguments`, and leaves the tests of one argument on one line.
const MAX_BLOCK_DEPTH: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Syntax {
    Yaml,
    Json,
}

impl Syntax {
    pub fn text(self, text: &str) -> String {
        let is_plain = self == Self::Yaml
            && text.starts_with(|c: char| c.is_ascii_alphanumeric() || "/_".contains(c))
            && (text.chars()).all(|c| c.is_ascii_alphanumeric() || "/_-. ".contains(c))
            && !text.ends_with(' ')
            // Whatever a reader could take for a number or a keyword.
            && text.parse::<f64>().is_err()
            && !["0x", "0o", "0b"].iter().any(|base| text.starts_with(base))
            && !["true", "false", "null", "yes", "no"].contains(&&*text.to_lowercase());
        match is_plain {
            true => text.to_owned(),
            false => Value::from(text).to_string(),
        }
    }

    /// On one line.
    pub fn flow(self, value: &Value) -> String {
        let joined = |parts: Vec<String>| parts.join(", ");
        match value {
            Value::String(text) => self.text(text),
            Value::Array(items) => {
                format!(
                    "[{}]",
                    joined(items.iter().map(|it| self.flow(it)).collect())
                )
            }
            Value::Object(members) => {
                let members = members.iter().map(|(key, it)| self.member(Some(key), it));
                format!("{{{}}}", joined(members.collect()))
            }
            other => other.to_string(),
        }
    }

    /// A member of a map, or with no key an item of a list, on one line.
    pub fn member(self, key: Option<&str>, value: &Value) -> String {
        let key = key.map(|key| format!("{}: ", self.text(key)));
        key.unwrap_or_default() + &self.flow(value)
    }
}

/// A member or an item of a YAML block, `depth` keys below the top. Each line starts with a line
/// feed and `indent`.
pub(super) fn block(key: Option<&str>, value: &Value, indent: &str, depth: usize) -> String {
    let Some(key) = key else {
        return format!("\n{indent}- {}", Syntax::Yaml.flow(value));
    };
    let inner = |key, value| block(key, value, &format!("{indent}  "), depth + 1);
    let below: String = match value {
        Value::Object(members) if depth <= MAX_BLOCK_DEPTH => members
            .iter()
            .map(|(key, it)| inner(Some(key), it))
            .collect(),
        Value::Array(items) if items.iter().any(Value::is_object) => {
            items.iter().map(|it| inner(None, it)).collect()
        }
        _ => String::new(),
    };
    match below.is_empty() {
        true => format!("\n{indent}{}", Syntax::Yaml.member(Some(key), value)),
        false => format!("\n{indent}{}:{below}", Syntax::Yaml.text(key)),
    }
}
