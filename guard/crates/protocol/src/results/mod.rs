//! Applies a policy's rules to a result: redaction first, then the cap on its size.
//!
//! The work is done on JSON text, so whatever needs no change keeps its bytes.

mod content;
mod cut;
mod object;
mod redact;
#[cfg(test)]
mod tests;

use guard_types::results::ResultRules;
use guard_types::secrets::REDACTED;
use serde_json::json;

use self::content::BLOCKS;
use self::object::Object;
use crate::json::{self, decode_string_lossily};
use crate::reply::SIGNATURE;
use crate::{Edits, Field, Message, Peer};

/// The members by which a tool's result is known.
const OF_TOOLS: [&str; 3] = ["content", "structuredContent", "toolResult"];
/// What the notes below take at most, as JSON.
const NOTE_BYTES: usize = 400;

/// Why a result cannot be passed on.
#[derive(Debug, thiserror::Error)]
pub enum Withheld {
    #[error("cannot be searched for secrets or cut, because of its JSON ({0})")]
    Unreadable(#[from] json::Error),
    #[error("has {size} bytes, and cannot be cut to the policy's max_result_size of {max}")]
    TooLarge { size: usize, max: usize },
}

/// What is known of a body before it is read.
#[derive(Clone, Copy, PartialEq)]
enum Body {
    Error,
    OfACall,
    Unknown,
}

/// An answer, or a notification of a task's state, as `rules` have it. `None` if that is the same.
pub fn filter(
    message: &Message,
    answers_a_call: bool,
    rules: ResultRules,
) -> Result<Option<Message>, Withheld> {
    if rules.is_empty() {
        return Ok(None);
    }
    let mut fields = [Field::Result, Field::Error, Field::Params].into_iter();
    let Some(field) = fields.find(|field| message.has(*field)) else {
        return Ok(None);
    };
    let body = message.token(field).unwrap_or_default();
    let is_unfinished = [Field::TaskId, Field::InputRequests, Field::RequestState];
    let kind = match field {
        Field::Error => Body::Error,
        _ if answers_a_call && !is_unfinished.iter().any(|it| message.has(*it)) => Body::OfACall,
        _ => Body::Unknown,
    };
    let Some(body) = filter_body(body, kind, rules)? else {
        return Ok(None);
    };
    let edited = Edits::of(message).replace(field, body).finish();
    let parsed = Message::parse(edited, Peer::Server);
    Ok(Some(parsed.map_err(|_| json::Error::Syntax(0))?))
}

fn filter_body(body: &str, kind: Body, rules: ResultRules) -> Result<Option<String>, Withheld> {
    let max = rules.max_size.map_or(usize::MAX, |max| max as usize);
    if !rules.redacts && body.len() <= max {
        return Ok(None);
    }
    let mut object = Object::read(body)?;
    let is_of_a_tool = kind != Body::Unknown || OF_TOOLS.iter().any(|key| object.has(key));
    if !is_of_a_tool && !BLOCKS.iter().any(|key| object.has(key)) {
        return match object.has("taskId") {
            true => filter_task_state(object, rules),
            false => Ok(None),
        };
    }

    let mut notes = Vec::new();
    if rules.redacts && redact::result(&mut object)? {
        notes.push(format!(
            "The policy has replaced what looks like a secret in this result with {REDACTED}."
        ));
    }
    let room = max - NOTE_BYTES;
    let fits = match notes.is_empty() {
        true => body.len() <= max,
        false => object.size() <= room,
    };
    if is_of_a_tool && !fits {
        let size = body.len();
        cut::result(&mut object, room).ok_or(Withheld::TooLarge { size, max })?;
        notes.push(format!(
            "This result had {size} bytes, and was cut to the policy's max_result_size of {max}. \
             Long texts and lists lack their ends, and images may be left out. Ask for less at a \
             time to see the rest."
        ));
    }
    if notes.is_empty() {
        return Ok(None);
    }
    if is_of_a_tool {
        add_note(&mut object, kind == Body::Error, &notes.join(" "));
    }
    Ok(Some(object.to_string()))
}

/// The stateless revision puts a task's result or error inside its state.
fn filter_task_state(mut state: Object, rules: ResultRules) -> Result<Option<String>, Withheld> {
    let mut has_changed = false;
    for (key, value) in &mut state.members {
        let filtered = match key.as_str() {
            _ if value == "null" => None,
            "result" => filter_body(value, Body::OfACall, rules)?,
            "error" => filter_body(value, Body::Error, rules)?,
            "statusMessage" if rules.redacts => redact::plain(value)?,
            _ => None,
        };
        if let Some(filtered) = filtered {
            (*value, has_changed) = (filtered.into(), true);
        }
    }
    Ok(has_changed.then(|| state.to_string()))
}

fn add_note(object: &mut Object, is_error: bool, note: &str) {
    let note = format!("{SIGNATURE} {note}");
    if is_error {
        let message = object.get("message").and_then(decode_string_lossily);
        let message = json!(format!("{}\n{note}", message.unwrap_or_default()));
        return object.set("message", message.to_string());
    }
    let block = json!({"type": "text", "text": note});
    let blocks = (object.get("content")).and_then(|it| it.strip_prefix('[')?.strip_suffix(']'));
    let content = match blocks.filter(|blocks| !blocks.trim().is_empty()) {
        Some(blocks) => format!("[{blocks},{block}]"),
        None => format!("[{block}]"),
    };
    object.set("content", content);
}
