//! Reads conditions and their operators.

use std::ops::RangeInclusive;

use super::Reader;
use super::keys::{self, OPERATORS};
use super::values::Fields;
use crate::condition::{
    ArgumentPath, CommandSet, Comparison, Condition, Debugger, Folder, HostPattern, Literal,
    Measure, Number, PatternError, Size, Test,
};
use crate::diagnostic::{Finding, Span};
use crate::document::{Content, Node};
use guard_types::address::AddressRange;

const KEYS_OF_A_TEST: [&str; 6] = ["path", "op", "value", "relative_to", "size_from", "measure"];

impl Reader {
    pub(super) fn conditions(&self, list: &Node) -> Option<Vec<Condition>> {
        self.each(list, |item| self.condition(item))
    }

    pub(super) fn condition(&self, node: &Node) -> Option<Condition> {
        let fields = self.fields(node, &keys::CONDITION)?;
        self.refuse_beside(&fields, "any_of", &["all_of", "not"]);
        self.refuse_beside(&fields, "all_of", &["not"]);
        for joint in ["any_of", "all_of", "not"] {
            self.refuse_beside(&fields, joint, &KEYS_OF_A_TEST);
        }
        let parts = |list: &Node| match self.conditions(list)? {
            parts if parts.is_empty() => {
                self.fail(&list.span, "the list is empty", "add a condition")
            }
            parts => Some(parts),
        };
        if let Some(list) = fields.get("any_of") {
            return parts(list).map(Condition::Any);
        }
        if let Some(list) = fields.get("all_of") {
            return parts(list).map(Condition::All);
        }
        if let Some(inner) = fields.get("not") {
            return Some(Condition::Not(Box::new(self.condition(inner)?)));
        }
        let path = self.part(&fields, "path").and_then(|node| self.path(node));
        let test = self.operator_and_value(&fields);
        Some(Condition::Test {
            path: path?,
            test: test?,
            optional: false,
        })
    }

    pub(super) fn operator_and_value(&self, fields: &Fields<'_>) -> Option<Test> {
        let names: Vec<_> = OPERATORS.iter().map(|(name, ..)| *name).collect();
        let operator = self
            .part(fields, "op")
            .and_then(|node| self.choice(node, &names));
        let value = self.part(fields, "value");
        let operator = *names.get(operator?)?;
        self.refuse_stray_options(fields, |name| name == operator);
        self.test(operator, value?, fields)
    }

    /// Reports the keys that go with an operator which `is_used` does not know.
    pub(super) fn refuse_stray_options(&self, fields: &Fields<'_>, is_used: impl Fn(&str) -> bool) {
        if !is_used("under") {
            self.refuse(fields, &["relative_to"], "without `under`");
        }
        if !is_used("in_range") {
            self.refuse(fields, &["size_from"], "without `in_range`");
        }
        if fields.get("size_from").is_none() {
            self.refuse(fields, &["measure"], "without `size_from`");
        }
    }

    fn part<'a>(&self, fields: &Fields<'a>, key: &str) -> Option<&'a Node> {
        fields.get(key).or_else(|| {
            let suggestion = "a condition reads `{path: args.size, op: lte, value: 4096}`";
            self.fail(&fields.span, format!("`{key}` is missing"), suggestion)
        })
    }

    /// A path that starts with `args.`.
    pub(super) fn path(&self, node: &Node) -> Option<ArgumentPath> {
        let written = self.text(node)?.trim();
        let Some(rest) = written.strip_prefix("args.") else {
            let suggestion = match written.starts_with("state.") {
                true => {
                    "`state.` can be read only directly in the `conditions` of an evaluated rule"
                        .to_owned()
                }
                false => format!(
                    "did you mean `args.{}`?",
                    written.split_once('.').map_or(written, |(_, rest)| rest)
                ),
            };
            return self.fail(&node.span, "a path starts with `args.`", suggestion);
        };
        self.argument_path(rest, &node.span)
    }

    pub(super) fn argument_path(&self, written: &str, span: &Span) -> Option<ArgumentPath> {
        ArgumentPath::parse(self.name(written, span)?).map_or_else(
            |advice| self.fail(span, format!("`{written}` is not a path"), advice),
            Some,
        )
    }

    /// `None` without a report when `operator` is not one.
    pub(super) fn test(&self, operator: &str, value: &Node, beside: &Fields<'_>) -> Option<Test> {
        let compare = |comparison| Some(Test::Compare(comparison, self.number(value)?));
        Some(match operator {
            "exists" => Test::Exists(self.word(value, keys::BOOLEANS)?),
            "eq" | "neq" if is_written_null(value) => Test::Exists(operator == "neq"),
            "eq" | "neq" => Test::Among(vec![self.literal(value)?], operator == "eq"),
            "in" | "not_in" => Test::Among(
                self.each(value, |item| self.literal(item))?,
                operator == "in",
            ),
            "lt" => compare(Comparison::Below)?,
            "lte" => compare(Comparison::AtMost)?,
            "gt" => compare(Comparison::Above)?,
            "gte" => compare(Comparison::AtLeast)?,
            "regex" | "not_regex" => self.pattern(value, operator == "regex")?,
            "contains" => Test::Contains(self.literal(value)?),
            "in_range" => {
                let size = beside
                    .get("size_from")
                    .and_then(|node| self.size(node, beside));
                Test::InRange(self.each(value, |item| self.address_range(item))?, size)
            }
            "max_bytes" => Test::NoLongerThan(self.count(value, 0)?, Measure::Bytes),
            "max_hex_bytes" => Test::NoLongerThan(self.count(value, 0)?, Measure::HexBytes),
            "under" => {
                let form = "an absolute path, such as /work or C:\\work";
                let base = (beside.get("relative_to"))
                    .and_then(|node| self.parsed_one(node, Folder::parse, form));
                Test::Under(self.parsed(value, Folder::parse, form)?, base)
            }
            "host_in" => Test::HostIn(self.parsed(
                value,
                HostPattern::parse,
                "a name, *.suffix, an address, a network or loopback",
            )?),
            "port_in" => Test::PortIn(self.parsed(
                value,
                port_range,
                "a port, or a range such as 9000-9100",
            )?),
            "gdb_commands" => Test::Commands(Debugger::Gdb, self.command_set(value)?),
            "gdb_runs" => Test::Runs(Debugger::Gdb, self.command_set(value)?),
            "lldb_commands" => Test::Commands(Debugger::Lldb, self.command_set(value)?),
            "lldb_runs" => Test::Runs(Debugger::Lldb, self.command_set(value)?),
            "gdb_writes" => Test::GdbWrites(self.each(value, |item| self.address_range(item))?),
            "gdb_expression" => self
                .choice(value, &["pure"])
                .map(|_| Test::PureExpression)?,
            _ => return None,
        })
    }

    pub(super) fn command_set(&self, node: &Node) -> Option<CommandSet> {
        let mut set = CommandSet::default();
        self.each_word(node, &CommandSet::words(), |word| set.add(word))?;
        Some(set)
    }

    pub(super) fn literal(&self, node: &Node) -> Option<Literal> {
        Some(match &node.content {
            Content::Null => {
                return self.fail(
                    &node.span,
                    "a value is missing",
                    "to test for null, use `exists`",
                );
            }
            Content::Scalar { text, quoted: true } => Literal::Text(text.clone()),
            Content::Scalar { text, .. } => match text.to_lowercase().parse() {
                Ok(truth) => Literal::Boolean(truth),
                Err(_) if looks_numeric(text) => Literal::Number(self.number(node)?),
                Err(_) => Literal::Text(self.name(text, &node.span)?.to_owned()),
            },
            Content::List(_) => Literal::List(self.each(node, |item| self.literal(item))?),
            Content::Map(members) => {
                let members = members
                    .iter()
                    .map(|member| Some((member.key.clone(), self.literal(&member.value)?)));
                Literal::Map(members.collect::<Option<_>>()?)
            }
        })
    }

    fn pattern(&self, node: &Node, wanted: bool) -> Option<Test> {
        let written = self.text(node)?;
        if written.contains('\u{8}') {
            let suggestion = r"inside double quotes, write a word boundary as `\\b`";
            return self.fail(&node.span, "the pattern holds a backspace", suggestion);
        }
        let quoted = matches!(node.content, Content::Scalar { quoted: true, .. });
        if !quoted && written.trim() != written {
            let message = "the pattern starts or ends with a no-break space, which it must match";
            let suggestion = "remove the space, or quote the pattern";
            self.report(Finding::warning(&node.span, message, suggestion));
        }
        let mut patterns = self.patterns.borrow_mut();
        let was_over_budget = patterns.is_over_budget();
        let error = match patterns.compile(written) {
            Ok(pattern) => return Some(Test::Matches(pattern, wanted)),
            // The pattern that used the budget up has been reported.
            Err(PatternError::OverBudget) if was_over_budget => return None,
            Err(error) => error,
        };
        let suggestion = match error {
            PatternError::Syntax(_) => {
                "use RE2 syntax, which has no look-around or back-references"
            }
            _ => "bound a length with `max_bytes`, and not with a count such as {1,1000}",
        };
        self.fail(&node.span, error.to_string(), suggestion)
    }

    fn address_range(&self, node: &Node) -> Option<AddressRange> {
        let range = match &node.content {
            Content::List(_) => match self.each(node, |end| self.count(end, 0))?[..] {
                [first, last] => AddressRange::between(first, last),
                _ => None,
            },
            Content::Scalar { text, .. } => AddressRange::parse(&text.replace('_', "")),
            _ => None,
        };
        range.or_else(|| {
            let suggestion = "write a list of 0xSTART+LENGTH, such as [0x401000+4096], \
                              or of [first, last] pairs";
            self.fail(&node.span, "this is not a range", suggestion)
        })
    }

    fn size(&self, node: &Node, beside: &Fields<'_>) -> Option<Size> {
        let (path, measure) = (self.path(node)?, self.measure(beside));
        if !path.names_one_value() {
            let suggestion = "name one argument, with no `*`";
            return self.fail(&node.span, "an access has one size", suggestion);
        }
        Some(Size { path, measure })
    }

    /// How the argument that `fields` name becomes an amount.
    pub(super) fn measure(&self, fields: &Fields<'_>) -> Measure {
        let given = fields.get("measure");
        (given.and_then(|node| self.word(node, keys::MEASURES))).unwrap_or(Measure::Value)
    }

    fn parsed<T>(&self, list: &Node, parse: fn(&str) -> Option<T>, form: &str) -> Option<Vec<T>> {
        self.each(list, |item| self.parsed_one(item, parse, form))
    }

    fn parsed_one<T>(&self, node: &Node, parse: fn(&str) -> Option<T>, form: &str) -> Option<T> {
        let text = self.name(self.text(node)?, &node.span)?;
        let message = || format!("`{text}` cannot be read");
        parse(text).or_else(|| self.fail(&node.span, message(), format!("write {form}")))
    }
}

/// `null` spelt out, as against a value that was left out.
fn is_written_null(node: &Node) -> bool {
    node.is_null() && node.span.len() == "null".len()
}

/// Whether YAML takes an unquoted scalar for a number, in a spelling that is refused or not.
fn looks_numeric(text: &str) -> bool {
    let plain = text.replace('_', "");
    let hex = (plain.strip_prefix("0x"))
        .is_some_and(|digits| !digits.is_empty() && digits.bytes().all(|c| c.is_ascii_hexdigit()));
    !text.starts_with('_')
        && (hex || Number::parse(&plain).is_some() || plain.parse().is_ok_and(f64::is_finite))
}

fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let port = |text| Number::parse(text)?.whole::<u16>();
    Some(port(first)?..=port(last)?).filter(|range| !range.is_empty())
}
