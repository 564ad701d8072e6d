//! Conditions on a call's arguments. Each holds, fails, or cannot be judged.

mod commands;
mod folder;
mod host;
mod literal;
mod measure;
mod number;
mod path;
mod pattern;
mod range;
mod re2;
mod test;

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;

pub use commands::{CommandSet, Debugger};
pub use folder::Folder;
pub use host::HostPattern;
pub use literal::Literal;
pub use measure::Measure;
pub use number::Number;
pub use path::ArgumentPath;
pub use pattern::{Pattern, PatternError, Patterns};
pub use range::Size;
pub use test::{Comparison, Test};

use crate::gdb;

/// How many typed commands one call may hold, in all its arguments together.
const MAX_CALL_COMMANDS: usize = 65_536;

/// Why a value cannot be judged. It continues a sentence that starts with the argument's path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unjudged(pub String);

impl Unjudged {
    pub fn expected(wanted: &str, found: &Value) -> Self {
        let found = match found {
            Value::Null => "null",
            Value::Bool(_) => "a boolean",
            Value::Number(_) => "this number",
            Value::String(_) => "this text",
            Value::Array(_) => "a list",
            Value::Object(_) => "an object",
        };
        Self(format!("must be {wanted}, not {found}"))
    }

    /// Makes it a whole sentence.
    pub fn at(self, path: &ArgumentPath) -> Self {
        Self(format!("{path} {}", self.0))
    }
}

pub type Judgement = Result<bool, Unjudged>;

fn text(value: &Value) -> Result<&str, Unjudged> {
    value
        .as_str()
        .ok_or_else(|| Unjudged::expected("text", value))
}

/// Tests on arguments, joined by "and", "or" and "not".
///
/// The logic has three values. A value that a server could read in another way than the guard does
/// is [`Unjudged`], which `Not` does not turn into a pass, and for which the engine refuses the call.
#[derive(Clone, Debug)]
pub enum Condition {
    Test {
        path: ArgumentPath,
        test: Test,
        /// Absent and null values pass, as under `arguments`.
        optional: bool,
    },
    All(Vec<Condition>),
    Any(Vec<Condition>),
    Not(Box<Condition>),
}

/// The arguments of one call, and the debugger commands found in them.
pub struct Call<'a> {
    pub arguments: &'a Value,
    /// By the address of the value, which is its identity while `arguments` is borrowed.
    classified: BTreeMap<(*const Value, Debugger), Vec<gdb::Command>>,
    command_count: usize,
}

impl<'a> Call<'a> {
    pub fn new(arguments: &'a Value) -> Self {
        Self {
            arguments,
            classified: BTreeMap::new(),
            command_count: 0,
        }
    }

    /// Takes the values at `path` for commands to `debugger`. Each is classified once.
    pub fn classify(&mut self, path: &ArgumentPath, debugger: Debugger) -> Result<(), Unjudged> {
        path.each(self.arguments, |value| {
            if self.commands_in(value, debugger).is_none() {
                let commands = debugger.classify(text(value)?).map_err(|why| {
                    let wanted = debugger.a_command();
Unjudged(format!("is not {wanted} that can be judged: {why}"))
                })?;
                self.command_count += commands.len().max(1);
                if self.command_count > MAX_CALL_COMMANDS {
                    return Err(Unjudged(format!(
                        "holds more than {MAX_CALL_COMMANDS} {debugger} commands; send fewer at a time"
                    )));
                }
                self.classified.insert((value, debugger), commands);
            }
            Ok(())
        })
    }

    pub fn commands(&self) -> impl Iterator<Item = &gdb::Command> {
        self.classified.values().flatten()
    }

    fn commands_in(&self, value: &Value, debugger: Debugger) -> Option<&[gdb::Command]> {
        Some(
            self.classified
                .get(&(std::ptr::from_ref(value), debugger))?,
        )
    }
}

impl Condition {
    pub const ALWAYS: Self = Self::All(Vec::new());

    /// With `required`, a test on `*` must hold for every member; without, for any one.
    /// Either way it is the reading that lets fewer calls through.
    pub fn holds(&self, call: &Call<'_>, required: bool) -> Judgement {
        match self {
            Self::Test {
                path,
                test,
                optional,
            } => {
                let mut tally = Fold::until(!required);
                let walked = path.walk(call.arguments, &mut |found| {
                    tally.add(match (test, found) {
                        (Test::Exists(wanted), _) => {
                            Ok(found.is_some_and(|value| !value.is_null()) == *wanted)
                        }
                        (_, None | Some(Value::Null)) if *optional => Ok(true),
                        (_, None) => Ok(false),
                        (_, Some(value)) => test.holds(value, call),
                    });
                    Ok(())
                });
                walked.and(tally.result).map_err(|why| why.at(path))
            }
            Self::All(parts) => all(parts.iter().map(|part| part.holds(call, required))),
            Self::Any(parts) => any(parts.iter().map(|part| part.holds(call, required))),
            Self::Not(inner) => inner.holds(call, !required).map(|held| !held),
        }
    }

    /// The part that keeps a required condition from holding.
    pub fn unmet(&self, call: &Call<'_>) -> &Self {
        let Self::All(parts) = self else { return self };
        let failed = parts
            .iter()
            .find(|part| part.holds(call, true) == Ok(false));
        failed.map_or(self, |part| part.unmet(call))
    }

    /// A command in the call that one of its tests names, or does not allow.
    pub fn offending_command(&self, call: &Call<'_>) -> Option<gdb::Command> {
        let mut found = None;
        self.each_test(&mut |path, test| {
            let offends: &dyn Fn(&&gdb::Command) -> bool = match test {
                Test::Commands(_, set) => &|one| !set.contains(one),
                Test::Runs(_, set) => &|one| set.contains(one),
                Test::GdbWrites(ranges) => {
                    &|one| (one.writes.range()).is_some_and(|it| !it.is_covered_by(ranges))
                }
                _ => return,
            };
            // A path that cannot be walked has refused the call before this.
            drop(path.each(call.arguments, |value| {
                let commands = test.debugger().and_then(|of| call.commands_in(value, of));
                let mut commands = commands.into_iter().flatten();
                found = found.or(commands.find(offends).copied());
                Ok(())
            }));
        });
        found
    }

    pub fn is_always(&self) -> bool {
        matches!(self, Self::All(parts) if parts.is_empty())
    }

    /// Visits every test, however deep.
    pub fn each_test<'a>(&'a self, visit: &mut impl FnMut(&'a ArgumentPath, &'a Test)) {
        match self {
            Self::Test { path, test, .. } => visit(path, test),
            Self::All(parts) | Self::Any(parts) => {
                parts.iter().for_each(|part| part.each_test(visit))
            }
            Self::Not(inner) => inner.each_test(visit),
        }
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (parts, joint) = match self {
            Self::Test { path, test, .. } => return write!(formatter, "{path} {test}"),
            Self::Not(inner) => return write!(formatter, "not ({inner})"),
            Self::All(parts) => (parts, " and "),
            Self::Any(parts) => (parts, " or "),
        };
        let shown = parts.iter().map(|part| match part {
            Self::All(_) | Self::Any(_) if parts.len() > 1 => format!("({part})"),
            _ => part.to_string(),
        });
        formatter.write_str(&shown.collect::<Vec<_>>().join(joint))
    }
}

/// Three-valued "and" or "or": one decisive part settles it, even beside an unjudged one.
struct Fold {
    decisive: bool,
    result: Judgement,
}

impl Fold {
    fn until(decisive: bool) -> Self {
        Self {
            decisive,
            result: Ok(!decisive),
        }
    }

    /// Returns whether the result is settled.
    fn add(&mut self, part: Judgement) -> bool {
        if part == Ok(self.decisive) || self.result == Ok(!self.decisive) {
            self.result = part;
        }
        self.result == Ok(self.decisive)
    }

    fn over(mut self, mut parts: impl Iterator<Item = Judgement>) -> Judgement {
        parts.any(|part| self.add(part));
        self.result
    }
}

fn all(parts: impl Iterator<Item = Judgement>) -> Judgement {
    Fold::until(false).over(parts)
}

fn any(parts: impl Iterator<Item = Judgement>) -> Judgement {
    Fold::until(true).over(parts)
}
