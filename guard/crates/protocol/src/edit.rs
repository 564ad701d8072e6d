//! Changes parts of a message and keeps every other byte.

use std::fmt::Display;

use bytes::Bytes;

use super::json::{Reader, Rigor, Span};
use super::{Field, Message};

/// Changes to one message, whose places must not overlap. Values are JSON text.
pub struct Edits<'a> {
    message: &'a Message,
    changes: Vec<(Span, String)>,
}

impl<'a> Edits<'a> {
    pub fn of(message: &'a Message) -> Self {
        Self {
            message,
            changes: Vec::new(),
        }
    }

    pub fn message(&self) -> &'a Message {
        self.message
    }

    /// Replaces the member, if the message has it.
    pub fn replace(&mut self, field: Field, value: impl Display) -> &mut Self {
        if let Some(span) = self.message.span(field) {
            self.changes.push((span, value.to_string()));
        }
        self
    }

    /// Adds `item` at the end of an array, or `"key":value` at the end of an object.
    /// Returns false if the member is not what `close` closes.
    pub(super) fn append(&mut self, field: Field, close: u8, item: impl Display) -> bool {
        let Some(span) = self.message.span(field) else {
            return false;
        };
        let separator = match span.of(self.message.bytes()) {
            [_, inner @ .., last] if *last == close && inner.trim_ascii().is_empty() => "",
            [.., last] if *last == close => ",",
            _ => return false,
        };
        let (start, end) = (span.end - 1, span.end - 1);
        let text = format!("{separator}{item}");
        self.changes.push((Span { start, end }, text));
        true
    }

    /// Keeps the elements of an array that `keep` picks, by their JSON text.
    pub(super) fn retain(&mut self, field: Field, mut keep: impl FnMut(&str) -> bool) {
        let Some(array) = self.message.token(field) else {
            return;
        };
        let (mut kept, mut intact) = (Vec::new(), true);
        let read = Reader::new(array, Rigor::Lenient).array(|reader| {
            match Some(reader.token()?).filter(|text| keep(text)) {
                Some(element) => kept.push(element),
                None => intact = false,
            }
            Ok(())
        });
        if !intact || read.is_err() {
            self.replace(field, format_args!("[{}]", kept.join(",")));
        }
    }

    /// The edited message. With no changes, nothing is copied.
    pub fn finish(&mut self) -> Bytes {
        let original = self.message.bytes();
        if self.changes.is_empty() {
            return original.clone();
        }
        self.changes.sort_by_key(|(span, _)| span.start);
        let added: usize = self.changes.iter().map(|(_, text)| text.len()).sum();
        let mut edited = Vec::with_capacity(original.len() + added);
        let mut copied = 0;
        for (span, text) in &self.changes {
            edited.extend_from_slice(original.get(copied..span.start).unwrap_or_default());
            edited.extend_from_slice(text.as_bytes());
            copied = span.end;
        }
        edited.extend_from_slice(original.get(copied..).unwrap_or_default());
        edited.into()
    }
}
