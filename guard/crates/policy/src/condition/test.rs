//! The operators.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde_json::Value;

use super::literal::joined;
use super::{
    ArgumentPath, Call, CommandSet, Debugger, Folder, HostPattern, Judgement, Literal, Measure,
    Number, Pattern, Size, Unjudged, any, folder, host, range, text,
};
use crate::gdb;
use guard_types::address::AddressRange;

#[derive(Clone, Debug)]
pub enum Test {
    Exists(bool),
    /// `eq` and `in`, or with `false`, `neq` and `not_in`.
    Among(Vec<Literal>, bool),
    Compare(Comparison, Number),
    /// `regex`, or with `false`, `not_regex`.
    Matches(Arc<Pattern>, bool),
    Contains(Literal),
    /// With the argument that says how wide the access is.
    InRange(Vec<AddressRange>, Option<Size>),
    NoLongerThan(u64, Measure),
    /// With the folder that a relative path starts from.
    Under(Vec<Folder>, Option<Folder>),
    HostIn(Vec<HostPattern>),
    PortIn(Vec<RangeInclusive<u16>>),
    /// `gdb_commands` and `lldb_commands`.
    Commands(Debugger, CommandSet),
    /// `gdb_runs` and `lldb_runs`.
    Runs(Debugger, CommandSet),
    GdbWrites(Vec<AddressRange>),
    PureExpression,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Below,
    AtMost,
    Above,
    AtLeast,
}

impl Comparison {
    pub fn holds(self, given: Number, bound: Number) -> bool {
        let order = given.compare(bound);
        match self {
            Self::Below => order.is_lt(),
            Self::AtMost => order.is_le(),
            Self::Above => order.is_gt(),
            Self::AtLeast => order.is_ge(),
        }
    }
}

impl Test {
    pub fn holds(&self, value: &Value, call: &Call<'_>) -> Judgement {
        let commands = |debugger: Debugger| {
            (call.commands_in(value, debugger))
                .ok_or_else(|| Unjudged::expected(debugger.a_command(), value))
        };
        Ok(match self {
            Self::Exists(wanted) => value.is_null() != *wanted,
            Self::Among(choices, wanted) => {
                any(choices.iter().map(|choice| choice.equals(value)))? == *wanted
            }
            Self::Compare(comparison, bound) => comparison.holds(Number::of(value)?, *bound),
            Self::Matches(pattern, wanted) => pattern.is_match(text(value)?) == *wanted,
            Self::Contains(part) => match (value, part) {
                (Value::Array(items), _) => any(items.iter().map(|item| part.equals(item)))?,
                (Value::String(text), Literal::Text(part)) => text.contains(part),
                (_, Literal::Text(_)) => return Err(Unjudged::expected("text or a list", value)),
                _ => return Err(Unjudged::expected("a list", value)),
            },
            Self::InRange(ranges, size) => {
                range::holds_access(ranges, value, size.as_ref(), call.arguments)?
            }
            Self::NoLongerThan(most, measure) => measure.of(value)? <= *most,
            Self::Under(folders, base) => folder::is_under(text(value)?, base.as_ref(), folders)?,
            Self::HostIn(patterns) => host::is_among(text(value)?, patterns)?,
            Self::PortIn(ranges) => {
                let port = Number::of(value)?.whole();
                let port = port.ok_or_else(|| Unjudged::expected("a port", value))?;
                ranges.iter().any(|range| range.contains(&port))
            }
            Self::Commands(of, set) => commands(*of)?.iter().all(|one| set.contains(one)),
            Self::Runs(of, set) => commands(*of)?.iter().any(|one| set.contains(one)),
            Self::GdbWrites(ranges) => range::holds_writes(ranges, commands(Debugger::Gdb)?)?,
            Self::PureExpression if value.is_number() => true,
            // What is not provably pure is not provably impure either, so there is no `false`.
            Self::PureExpression => gdb::expression_is_pure(text(value)?)
                .map(|()| true)
                .map_err(|why| {
                    Unjudged(format!("must be an expression with no side effects: {why}"))
                })?,
        })
    }

    /// The debugger whose commands it takes the value for.
    pub fn debugger(&self) -> Option<Debugger> {
        match self {
            Self::Commands(debugger, _) | Self::Runs(debugger, _) => Some(*debugger),
            Self::GdbWrites(_) => Some(Debugger::Gdb),
            _ => None,
        }
    }

    /// A second argument that it reads.
    pub fn other_path(&self) -> Option<&ArgumentPath> {
        match self {
            Self::InRange(_, Some(size)) => Some(&size.path),
            _ => None,
        }
    }
}

/// Continues a sentence that starts with the argument's path.
impl fmt::Display for Test {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let not = |wanted: &bool| if *wanted { "" } else { "not " };
        let phrase = match self {
            Self::Exists(wanted) => format!("is {}given", not(wanted)),
            Self::Among(choices, wanted) => {
                let several = if choices.len() == 1 { "" } else { "one of " };
                format!("is {}{several}{}", not(wanted), joined(choices))
            }
            Self::Compare(Comparison::Below, bound) => format!("is below {bound}"),
            Self::Compare(Comparison::AtMost, bound) => format!("is at most {bound}"),
            Self::Compare(Comparison::Above, bound) => format!("is above {bound}"),
            Self::Compare(Comparison::AtLeast, bound) => format!("is at least {bound}"),
            Self::Matches(pattern, true) => format!("matches /{}/", pattern.written),
            Self::Matches(pattern, false) => format!("does not match /{}/", pattern.written),
            Self::Contains(part) => format!("contains {part}"),
            Self::InRange(ranges, size) => {
                let ranges = ranges
                    .iter()
                    .map(|range| format!("{:#x}-{:#x}", range.first(), range.last()));
                let width = size
                    .as_ref()
                    .map(|size| format!(", with {size} from there on"));
                format!("is in {}{}", joined(ranges), width.unwrap_or_default())
            }
            Self::NoLongerThan(most, _) => format!("holds at most {most} bytes"),
            Self::Under(folders, _) => format!("is under {}", joined(folders)),
            Self::HostIn(patterns) => format!("is a host in {}", joined(patterns)),
            Self::PortIn(ranges) => {
                let ranges = ranges
                    .iter()
                    .map(|range| format!("{}-{}", range.start(), range.end()));
                format!("is a port in {}", joined(ranges))
            }
            Self::Commands(of, set) => format!("runs only {of} commands of these classes: {set}"),
            Self::Runs(of, set) => format!("runs {} of these classes: {set}", of.a_command()),
            Self::GdbWrites(ranges) if ranges.is_empty() => "writes to no memory".to_owned(),
            Self::GdbWrites(ranges) => format!("writes only within {}", joined(ranges)),
            Self::PureExpression => "is an expression with no side effects".to_owned(),
        };
        formatter.write_str(&phrase)
    }
}
