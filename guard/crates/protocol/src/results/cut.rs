//! Cuts a result to a size, and keeps its shape.
//!
//! An object keeps every member, so that a tool's output schema still finds what it requires. Its
//! small members stay whole, and the large ones share the room that is left. A list keeps its first
//! items, and a text its first lines. Every function returns `None` for what it cannot make fit.

use std::borrow::Cow;

use serde_json::json;

use super::content::{BLOCKS, OF_THE_PROTOCOL, is_binary, is_json};
use super::object::Object;
use crate::json::{Reader, Rigor, decode_string_lossily};
use crate::reply::SIGNATURE;

/// Each level reads its part of the text once more, so this bounds the work.
const MAX_DEPTH: u8 = 12;
/// What the mark at the end of a cut text takes at most, as JSON.
const MARK_BYTES: usize = 48;
/// The least room in which a content block is of use.
const BLOCK_BYTES: usize = 256;

/// Where a value lies.
#[derive(Clone, Copy, Default)]
struct Place {
    depth: u8,
    in_blocks: bool,
    /// In JSON that is itself inside a string.
    is_embedded: bool,
}

pub fn result(object: &mut Object, room: usize) -> Option<()> {
    let is_fixed = |key: &str| OF_THE_PROTOCOL.contains(&key);
    members(object, room, is_fixed, |key, text, room| {
        match BLOCKS.contains(&key) && text.starts_with('[') {
            true => blocks(text, room),
            false => value(text, room, Place::default()),
        }
    })
}

fn value(text: &str, room: usize, place: Place) -> Option<String> {
    let inner = Place {
        depth: Some(place.depth + 1).filter(|depth| *depth <= MAX_DEPTH)?,
        ..place
    };
    match text.trim_start().as_bytes().first()? {
        b'"' => string(&decode_string_lossily(text)?, room, inner),
        b'[' => list(text, room, inner),
        b'{' => {
            let mut object = Object::read(text).ok()?;
            let is_fixed = |key: &str| place.in_blocks && is_binary(key);
            members(&mut object, room, is_fixed, |_, text, room| {
                value(text, room, inner)
            })?;
            Some(object.to_string())
        }
        _ => None,
    }
}

fn members(
    object: &mut Object,
    room: usize,
    is_fixed: impl Fn(&str) -> bool,
    cut: impl Fn(&str, &str, usize) -> Option<String>,
) -> Option<()> {
    let size = object.size();
    let free = (object.members.iter_mut()).filter(|(key, _)| !is_fixed(key));
    let free: Vec<_> = free.map(|(key, text)| (key.as_str(), text)).collect();
    let fixed = size - free.iter().map(|(_, text)| text.len()).sum::<usize>();
    share(free, room.checked_sub(fixed)?, cut)
}

/// Makes `parts` fit in `room` together. From the smallest up, each may have an equal share of
/// what is left.
fn share<K: Copy>(
    mut parts: Vec<(K, &mut Cow<str>)>,
    mut room: usize,
    cut: impl Fn(K, &str, usize) -> Option<String>,
) -> Option<()> {
    parts.sort_by_key(|(_, text)| text.len());
    for (left, (key, text)) in (1..=parts.len()).rev().zip(parts) {
        // One that cannot be cut takes its room from the larger ones.
        if text.len() > room / left
            && let Some(shorter) = cut(key, text, room / left)
        {
            *text = shorter.into();
        }
        room = room.checked_sub(text.len())?;
    }
    Some(())
}

/// Content blocks stand side by side, so they share the room. One that cannot be cut is left out.
fn blocks(text: &str, room: usize) -> Option<String> {
    let place = Place {
        in_blocks: true,
        ..Place::default()
    };
    let mut blocks = Vec::new();
    let read = Reader::new(text, Rigor::Lenient).array(|reader| {
        let block = reader.token()?;
        if blocks.len() <= room / BLOCK_BYTES {
            blocks.push(Cow::Borrowed(block));
        }
        Ok(())
    });
    if read.is_err() || blocks.len() > (room / BLOCK_BYTES).max(1) {
        return list(text, room, place);
    }
    let room = room.checked_sub(blocks.len() + 2)?;
    let parts = blocks.iter_mut().map(|block| ((), block)).collect();
    share(parts, room, |(), block, room| {
        Some(value(block, room, place).unwrap_or_default())
    })?;
    blocks.retain(|block| !block.is_empty());
    Some(format!("[{}]", blocks.join(",")))
}

fn list(text: &str, room: usize, place: Place) -> Option<String> {
    let (mut kept, mut left) = (Vec::new(), Some(room.checked_sub(2)?));
    let read = Reader::new(text, Rigor::Lenient).array(|reader| {
        let item = reader.token()?;
        if let Some(room) = left {
            left = room.checked_sub(item.len() + 1);
            kept.extend(match left {
                Some(_) => Some(Cow::Borrowed(item)),
                None => value(item, room, place).map(Cow::Owned),
            });
        }
        Ok(())
    });
    read.ok().map(|()| format!("[{}]", kept.join(",")))
}

/// A string that holds JSON still does afterwards, where that is possible.
fn string(text: &str, room: usize, place: Place) -> Option<String> {
    if !place.is_embedded && is_json(text) {
        let inner = Place {
            in_blocks: false,
            is_embedded: true,
            ..place
        };
        // Escaping makes it longer by a factor that depends on what is kept.
        let mut unescaped_room = room;
        for _ in 0..3 {
            let Some(cut) = value(text, unescaped_room, inner) else {
                break;
            };
            let token = json!(cut).to_string();
            if token.len() <= room {
                return Some(token);
            }
            unescaped_room = (cut.len().saturating_mul(room) / token.len()) * 15 / 16;
        }
    }
    let kept = first_lines(text, room.checked_sub(MARK_BYTES)?);
    let token = match text.len() - kept.len() {
        0 => json!(text),
        lost => json!(format!("{kept}\n{SIGNATURE} {lost} bytes were cut.")),
    };
    Some(token.to_string())
}

/// The start of `text` that takes at most `room` bytes in JSON. It ends with a whole line, or else
/// a whole word, unless that would give up half of it. A cut address would read as another one.
fn first_lines(text: &str, mut room: usize) -> &str {
    let too_far = text.char_indices().find(|(_, character)| {
        let size = match character {
            '"' | '\\' | '\n' | '\r' | '\t' => 2,
            ..' ' => 6,
            other => other.len_utf8(),
        };
        room.checked_sub(size).map(|left| room = left).is_none()
    });
    let Some(start) = too_far.and_then(|(end, _)| text.get(..end)) else {
        return text;
    };
    let ends = [start.rfind('\n'), start.rfind([' ', '\t', ','])];
    let end = ends
        .into_iter()
        .flatten()
        .find(|end| *end >= start.len() / 2);
    end.and_then(|end| start.get(..end)).unwrap_or(start)
}
