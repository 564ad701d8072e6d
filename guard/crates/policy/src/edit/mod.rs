//! Changes one value in a policy's text, and keeps every other byte: comments, order, quoting and
//! the keys that the caller knows nothing of.

mod layout;
mod render;
#[cfg(test)]
mod tests;

use serde_json::Value;

use self::layout::{Layout, Place, Splices};
use self::render::Syntax;
use crate::diagnostic::Finding;
use crate::document::{self, Content, Node};

pub use crate::document::encode_like;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the text cannot be read: {0}")]
    Unreadable(String),
    #[error(
        "`{0}` is written in a way that cannot be changed by itself, as with a YAML anchor or \
         alias; edit the text there"
    )]
    Entangled(String),
}

/// A file's text, with `\n` line ends.
pub fn decode(bytes: &[u8]) -> Result<String, Error> {
    document::decode(bytes).map_err(|(text, finding)| unreadable(&text, &finding))
}

fn unreadable(text: &str, finding: &Finding) -> Error {
    let before = text.bytes().take(finding.span.start);
    let line = 1 + before.filter(|byte| *byte == b'\n').count();
    let (cause, remedy) = (&finding.message, &finding.suggestion);
    Error::Unreadable(format!("line {line}: {cause}; {remedy}"))
}

/// A policy's text, in YAML or JSON, which need not load as a policy.
///
/// A path is a list of keys, and of indexes in digits. After each edit the text is parsed again. The
/// edit is refused, and the text stays, unless the result differs in just the value that was meant.
#[derive(Clone)]
pub struct Editor {
    name: String,
    text: String,
    root: Node,
}

impl Editor {
    /// `name` is the file's, which says what a leading brace opens.
    pub fn open(name: &str, text: String) -> Result<Self, Error> {
        let root = document::parse(name, &text).map_err(|it| unreadable(&text, &it))?;
        let name = name.to_owned();
        Ok(Self { name, text, root })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Null where there is nothing.
    pub fn get(&self, path: &[&str]) -> Value {
        let place = self.find(path);
        place.map_or(Value::Null, |place| value_of(place.node))
    }

    pub fn has(&self, path: &[&str]) -> bool {
        self.descend(path).len() > path.len()
    }

    /// It makes the maps on the way that are missing.
    pub fn set(&mut self, path: &[&str], value: impl Into<Value>) -> Result<(), Error> {
        let value = value.into();
        if self.has(path) && self.get(path) == value {
            return Ok(());
        }
        let splices = self.descend(path).pop().and_then(|place| {
            let Some((key, rest)) = path[place.depth..].split_first() else {
                return self.layout().replace(place, &value);
            };
            let nest = |inner, key: &&str| Value::from_iter([(*key, inner)]);
            let nested = rest.iter().rev().fold(value.clone(), nest);
            self.layout().append(place, Some(key), &nested)
        });
        self.commit(path, splices, |root| {
            *slot(root, path)? = value;
            Some(())
        })
    }

    /// Adds `item` to the end of the list at `path`, which it makes if need be.
    pub fn push(&mut self, path: &[&str], item: impl Into<Value>) -> Result<(), Error> {
        let item = item.into();
        let Some(place) = self.find(path) else {
            return self.set(path, vec![item]);
        };
        let splices = self.layout().append(place, None, &item);
        self.commit(path, splices, |root| {
            match slot(root, path)? {
                Value::Array(items) => items.push(item),
                empty @ Value::Null => *empty = vec![item].into(),
                _ => return None,
            }
            Some(())
        })
    }

    /// Adds `item` to the start of the list at `path`, which it makes if need be.
    pub fn prepend(&mut self, path: &[&str], item: impl Into<Value>) -> Result<(), Error> {
        let item = item.into();
        let Some(place) = self.find(path).filter(|it| !it.node.items().is_empty()) else {
            return self.push(path, item);
        };
        let splices = self.layout().prepend(place, &item);
        self.commit(path, splices, |root| {
            slot(root, path)?.as_array_mut()?.insert(0, item);
            Some(())
        })
    }

    /// Gives the member at `path` another key, where it stands. What is not there stays so.
    pub fn rename(&mut self, path: &[&str], key: &str) -> Result<(), Error> {
        let (Some((old, above)), Some(place)) = (path.split_last(), self.find(path)) else {
            return Ok(());
        };
        let written = self.layout().syntax.text(key);
        let splices = place.key.map(|span| vec![(span.clone(), written)]);
        self.commit(path, splices, |root| {
            let members = slot(root, above)?.as_object_mut()?;
            let value = members.remove(*old)?;
            members.insert(key.to_owned(), value);
            Some(())
        })
    }

    /// Removing what is not there does nothing.
    pub fn remove(&mut self, path: &[&str]) -> Result<(), Error> {
        let places = self.descend(path);
        let (Some((last, above)), [.., parent, place]) = (path.split_last(), &places[..]) else {
            return Ok(());
        };
        if place.depth < path.len() {
            return Ok(());
        }
        let splices = self.layout().remove(*parent, *place);
        self.commit(path, splices, |root| match slot(root, above)? {
            Value::Array(items) => last.parse().ok().map(|index| drop(items.remove(index))),
            other => other.as_object_mut()?.remove(*last).map(drop),
        })
    }

    fn find(&self, path: &[&str]) -> Option<Place<'_>> {
        self.descend(path).pop().filter(|it| it.depth == path.len())
    }

    /// The root, and each node on the way to `path` as far as there are any.
    fn descend(&self, path: &[&str]) -> Vec<Place<'_>> {
        let root = Place {
            node: &self.root,
            parent: None,
            key: None,
            depth: 0,
        };
        let below = |above: &Place<'_>| -> Option<(usize, &str)> {
            Some((above.depth + 1, path.get(above.depth)?))
        };
        let mut places = vec![root];
        while let Some(&above) = places.last()
            && let Some((depth, step)) = below(&above)
        {
            let found = match &above.node.content {
                Content::List(items) => {
                    let item = step.parse().ok().and_then(|index: usize| items.get(index));
                    item.map(|item| (item, None))
                }
                _ => (above.node.members().iter())
                    .find(|member| member.key == step)
                    .map(|member| (&member.value, Some(&member.key_span))),
            };
            let Some((node, key)) = found else { break };
            let parent = Some(above.node);
            places.push(Place {
                node,
                parent,
                key,
                depth,
            });
        }
        places
    }

    fn layout(&self) -> Layout<'_> {
        let syntax = match document::starts_as_json(&self.text) {
            true => Syntax::Json,
            false => Syntax::Yaml,
        };
        let text = &self.text;
        Layout { text, syntax }
    }

    /// Makes the splices, if that has the effect that `change` has on the tree.
    fn commit(
        &mut self,
        path: &[&str],
        splices: Option<Splices>,
        change: impl FnOnce(&mut Value) -> Option<()>,
    ) -> Result<(), Error> {
        let edited = || {
            let (mut text, mut copied) = (String::new(), 0);
            for (span, new) in splices? {
                text.extend([self.text.get(copied..span.start)?, &new]);
                copied = span.end;
            }
            text.push_str(self.text.get(copied..)?);
            let mut expected = value_of(&self.root);
            change(&mut expected)?;
            let edited = Self::open(&self.name, text).ok()?;
            (value_of(&edited.root) == expected).then_some(edited)
        };
        *self = edited().ok_or_else(|| Error::Entangled(path.join(".")))?;
        Ok(())
    }
}

/// `value` on one line, as a YAML policy would have it.
pub fn in_yaml(value: &Value) -> String {
    Syntax::Yaml.flow(value)
}

fn value_of(node: &Node) -> Value {
    match &node.content {
        Content::Null => Value::Null,
        Content::Scalar { text, quoted } => {
            let is_literal = |it: &Value| (it.is_number() || it.is_boolean()) && !quoted;
            let could_be = text.starts_with(|c: char| c.is_ascii_digit() || "-tf".contains(c));
            let literal = could_be.then(|| text.parse().ok()).flatten();
            literal
                .filter(is_literal)
                .unwrap_or_else(|| text.as_str().into())
        }
        Content::List(items) => items.iter().map(value_of).collect(),
        Content::Map(members) => (members.iter())
            .map(|member| (member.key.as_str(), value_of(&member.value)))
            .collect(),
    }
}

/// The value at `path`, made null if it is missing.
fn slot<'a>(root: &'a mut Value, path: &[&str]) -> Option<&'a mut Value> {
    path.iter().try_fold(root, |value, step| match value {
        Value::Array(items) => items.get_mut(step.parse::<usize>().ok()?),
        Value::Null | Value::Object(_) => Some(&mut value[*step]),
        _ => None,
    })
}
