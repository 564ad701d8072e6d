//! Works out which bytes of a policy's text an edit replaces, and with what.

use serde_json::Value;

use super::render::{Syntax, block};
use crate::diagnostic::Span;
use crate::document::{Content, Node};

/// Replacements that do not overlap, in the order of the text.
pub(super) type Splices = Vec<(Span, String)>;

/// A node, and how it hangs in the tree.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub node: &'a Node,
    /// `None` for the root.
    pub parent: Option<&'a Node>,
    /// `None` for the root and for an item of a list.
    pub key: Option<&'a Span>,
    pub depth: usize,
}

pub(super) struct Layout<'a> {
    pub text: &'a str,
    pub syntax: Syntax,
}

impl Layout<'_> {
    pub fn replace(&self, place: Place<'_>, value: &Value) -> Option<Splices> {
        let (written, end) = (self.syntax.flow(value), place.node.extent.end);
        Some(vec![
            match place.key.filter(|_| self.syntax == Syntax::Yaml) {
                Some(key) => {
                    let start = self.after_colon(key)?;
                    (start..end.max(start), format!(" {written}"))
                }
                None => (place.node.extent.clone(), written),
            },
        ])
    }

    /// Adds a last member to a map, or with no `key` a last item to a list. Null counts as empty.
    pub fn append(&self, place: Place<'_>, key: Option<&str>, value: &Value) -> Option<Splices> {
        let (node, depth) = (place.node, place.depth + 1);
        let children = self.children(node);
        let (Some(first), Some(last)) = (children.first(), children.last()) else {
            return self.fill(place, key, value);
        };
        if !self.is_flow(node) {
            let column = match key {
                Some(_) => self.column(first.start),
                None => self.column(self.dash_before(first.start)?),
            };
            let end = self.line_end(node.extent.end);
            return Some(vec![(
                end..end,
                block(key, value, &" ".repeat(column), depth),
            )]);
        }
        let member = self.syntax.member(key, value);
        let end = self.line_end(last.end);
        if !self.starts_line(last.start) || end >= node.extent.end {
            return Some(vec![(last.end..last.end, format!(", {member}"))]);
        }
        // On a line of its own, after any comment on the last one.
        let indent = self.text.get(self.line_start(last.start)..last.start)?;
        Some(match self.comma_after(last.end) {
            Some(_) => vec![(end..end, format!("\n{indent}{member},"))],
            None => vec![
                (last.end..last.end, ",".to_owned()),
                (end..end, format!("\n{indent}{member}")),
            ],
        })
    }

    /// Adds a first item to a list that has some. A comment above the old first one stays with it.
    pub fn prepend(&self, place: Place<'_>, value: &Value) -> Option<Splices> {
        let first = self.children(place.node).first()?.start;
        if self.is_flow(place.node) {
            let item = format!("{}, ", self.syntax.flow(value));
            return Some(vec![(first..first, item)]);
        }
        let indent = " ".repeat(self.column(self.dash_before(first)?));
        let end = self.line_end(place.key?.end);
        Some(vec![(end..end, block(None, value, &indent, place.depth))])
    }

    /// Gives an empty map, an empty list or null its first member.
    fn fill(&self, place: Place<'_>, key: Option<&str>, value: &Value) -> Option<Splices> {
        let (extent, depth) = (&place.node.extent, place.depth + 1);
        let in_block =
            self.syntax == Syntax::Yaml && !place.parent.is_some_and(|it| self.is_flow(it));
        if in_block && place.parent.is_none() && place.node.is_null() {
            let end = self.text.trim_end().len();
            let lines = block(key, value, "", depth);
            let lines = if end == 0 { lines.trim_start() } else { &lines };
            return Some(vec![(end..self.text.len(), format!("{lines}\n"))]);
        }
        if let Some(own) = place
            .key
            .filter(|_| in_block && (key.is_some() || value.is_object()))
        {
            let start = self.after_colon(own)?;
            let (end, indent) = (
                extent.end.max(start),
                " ".repeat(self.column(own.start) + 2),
            );
            let line_end = self.line_end(end);
            return Some(vec![
                (start..end, String::new()),
                (line_end..line_end, block(key, value, &indent, depth)),
            ]);
        }
        if self.is_flow(place.node) {
            let inside = extent.start + 1;
            return Some(vec![(inside..inside, self.syntax.member(key, value))]);
        }
        let whole = match key {
            Some(key) => Value::from_iter([(key, value.clone())]),
            None => Value::from_iter([value.clone()]),
        };
        self.replace(place, &whole)
    }

    /// Removes the member or item at `place` from `parent`. A comment after it stays.
    pub fn remove(&self, parent: Place<'_>, place: Place<'_>) -> Option<Splices> {
        let children = self.children(parent.node);
        let start = place.key.map_or(place.node.extent.start, |key| key.start);
        let index = children.iter().position(|child| child.start == start)?;
        let own = children[index].clone();
        if self.is_flow(parent.node) {
            let before = index.checked_sub(1).map(|index| &children[index]);
            return Some(match (self.comma_after(own.end), before) {
                (Some(comma), _) => vec![self.cut(own.start..comma + 1)],
                (None, Some(before)) if !self.starts_line(own.start) => {
                    vec![(before.end..own.end, String::new())]
                }
                (None, Some(before)) => {
                    let comma = self.comma_after(before.end)?;
                    vec![(comma..comma + 1, String::new()), self.cut(own)]
                }
                (None, None) => vec![self.cut(own)],
            });
        }
        let (start, empty) = match place.key {
            Some(_) => (own.start, " {}"),
            None => (self.dash_before(own.start)?, " []"),
        };
        let mut splices = Splices::new();
        if children.len() == 1 && parent.node.members().len() <= 1 {
            let colon = self.after_colon(parent.key?)?;
            splices.push((colon..colon, empty.to_owned()));
        }
        splices.push(self.cut(start..own.end));
        Some(splices)
    }

    /// Takes `span` out with the blanks after it, and its line too if nothing else is left on that.
    fn cut(&self, span: Span) -> (Span, String) {
        let end = self.line_end(span.end);
        let rest = self
            .text
            .get(span.end..end)
            .unwrap_or_default()
            .trim_start();
        let span = match rest.is_empty() && self.starts_line(span.start) {
            true => self.line_start(span.start)..self.text.len().min(end + 1),
            false => span.start..end - rest.len(),
        };
        (span, String::new())
    }

    /// The text of each member or item that is written in `node` itself, and not merged into it.
    fn children(&self, node: &Node) -> Vec<Span> {
        let mut children: Vec<_> = match &node.content {
            Content::List(items) => items.iter().map(|item| item.extent.clone()).collect(),
            _ => (node.members().iter())
                .map(|member| {
                    let colon = self.after_colon(&member.key_span).unwrap_or_default();
                    member.key_span.start..member.value.extent.end.max(colon)
                })
                .collect(),
        };
        children.retain(|child| node.extent.contains(&child.start));
        children
    }

    fn is_flow(&self, node: &Node) -> bool {
        let written = self.text.get(node.extent.clone());
        written.is_some_and(|it| it.starts_with(['{', '[']))
    }

    fn after_colon(&self, key: &Span) -> Option<usize> {
        self.next(key.end, ':').map(|colon| colon + 1)
    }

    fn comma_after(&self, from: usize) -> Option<usize> {
        self.next(from, ',')
    }

    /// Where `mark` is, if only blanks lie between `from` and it.
    fn next(&self, from: usize, mark: char) -> Option<usize> {
        let rest = self.text.get(from..)?.trim_start();
        rest.starts_with(mark).then(|| self.text.len() - rest.len())
    }

    fn dash_before(&self, item: usize) -> Option<usize> {
        Some(self.text.get(..item)?.trim_end().strip_suffix('-')?.len())
    }

    fn line_start(&self, at: usize) -> usize {
        let before = self.text.get(..at).unwrap_or_default();
        before.rfind('\n').map_or(0, |end| end + 1)
    }

    fn line_end(&self, at: usize) -> usize {
        let found = self.text.get(at..).and_then(|rest| rest.find('\n'));
        found.map_or(self.text.len(), |length| at + length)
    }

    fn column(&self, at: usize) -> usize {
        at - self.line_start(at)
    }

    fn starts_line(&self, at: usize) -> bool {
        let before = self.text.get(self.line_start(at)..at);
        before.is_some_and(|it| it.trim().is_empty())
    }
}
