//! Replaces the secrets in a result. Only strings change, so every value keeps its type.

use std::borrow::Cow;

use guard_types::secrets::{self, REDACTED, Variables};
use serde_json::json;

use super::content::{BLOCKS, OF_THE_PROTOCOL, is_binary, is_json};
use super::object::Object;
use crate::json::{Error, Reader, Rigor, decode_string_lossily};

/// How often JSON inside a string is read as JSON. Below that it is searched as text.
const MAX_EMBEDDING: u8 = 2;

/// Where a value lies.
#[derive(Clone, Copy, Default)]
struct Place {
    in_blocks: bool,
    under_secret_name: bool,
    embedding: u8,
}

/// Returns whether anything was replaced.
pub fn result(object: &mut Object) -> Result<bool, Error> {
    let mut has_changed = false;
    for (key, value) in &mut object.members {
        if OF_THE_PROTOCOL.contains(&key.as_str()) {
            continue;
        }
        let place = Place {
            in_blocks: BLOCKS.contains(&key.as_str()),
            ..Place::default()
        };
        if let Some(redacted) = redacted(value, place)? {
            (*value, has_changed) = (redacted.into(), true);
        }
    }
    Ok(has_changed)
}

/// The JSON text `value` without its secrets, if it has any.
pub fn plain(value: &str) -> Result<Option<String>, Error> {
    redacted(value, Place::default())
}

fn redacted(source: &str, place: Place) -> Result<Option<String>, Error> {
    let mut copy = Redaction {
        source,
        output: String::new(),
        copied: 0,
    };
    copy.value(&mut Reader::new(source, Rigor::Lenient), place)?;
    let rest = source.get(copy.copied..).unwrap_or_default();
    Ok((copy.copied > 0).then(|| copy.output + rest))
}

/// `output` is `source` up to `copied`, with the replacements so far.
struct Redaction<'a> {
    source: &'a str,
    output: String,
    copied: usize,
}

impl<'a> Redaction<'a> {
    /// Consumes one value. Returns its text if it is a string.
    fn value(&mut self, reader: &mut Reader, place: Place) -> Result<Option<Cow<'a, str>>, Error> {
        match reader.peek() {
            Some(b'{') => self.object(reader, place)?,
            Some(b'[') => reader.array(|reader| self.value(reader, place).map(drop))?,
            Some(b'"') => {
                let span = reader.spanned(Reader::skip)?;
                let token = self.source.get(span.start..span.end);
                let text = token.and_then(decode_string_lossily);
                let text = text.ok_or(Error::Syntax(span.start))?;
                if let Some(redacted) = string(&text, place) {
                    self.output += self.source.get(self.copied..span.start).unwrap_or_default();
                    self.output += &json!(redacted).to_string();
                    self.copied = span.end;
                }
                return Ok(Some(text));
            }
            _ => reader.skip()?,
        }
        Ok(None)
    }

    fn object(&mut self, reader: &mut Reader, place: Place) -> Result<(), Error> {
        // Debuggers list a variable as `{"name": "password", "value": "…"}`.
        let mut names_a_secret = false;
        reader.object(|reader, key| {
            if place.in_blocks && is_binary(key) {
                return reader.skip();
            }
            let under_secret_name =
                secrets::is_secret_name(key) || names_a_secret && key == "value";
            let inner = Place {
                under_secret_name,
                ..place
            };
            let text = self.value(reader, inner)?;
            names_a_secret |= key == "name" && text.is_some_and(|it| secrets::is_secret_name(&it));
            Ok(())
        })
    }
}

fn string(text: &str, place: Place) -> Option<String> {
    if place.under_secret_name {
        let stays = text.is_empty() || secrets::is_word(text);
        return (!stays).then(|| REDACTED.to_owned());
    }
    if place.embedding < MAX_EMBEDDING && is_json(text) {
        let inner = Place {
            embedding: place.embedding + 1,
            ..Place::default()
        };
        if let Ok(redacted) = redacted(text, inner) {
            return redacted;
        }
    }
    match secrets::redact(text, Variables::Kept) {
        Cow::Borrowed(_) => None,
        Cow::Owned(redacted) => Some(redacted),
    }
}
