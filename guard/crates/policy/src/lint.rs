//! Finds rules that load but can never fire, or never pass.

use serde_json::Value;

use super::condition::{ArgumentPath, Call, Comparison, Condition, Literal, Number, Test};
use super::diagnostic::{Finding, Span};
use super::entry::{Entry, Verdict};
use super::gdb::Class;
use super::limit::{Limit, Period, Step};
use super::model::Policy;
use super::section::Section;

/// Bounds the work of comparing each rule with the others that apply.
const MAX_COMPARED: usize = 64;

pub fn warnings(policy: &Policy) -> Vec<Finding> {
    let mut found = Vec::new();
    let mut warn = |span: &Option<Span>, message: &str, suggestion: &str| {
        found.extend(
            span.iter()
                .map(|span| Finding::warning(span, message, suggestion)),
        );
    };
    for (name, entry) in policy.tools.iter() {
        if name != "*" && policy.hides(name) {
            warn(
                &entry.span,
                "this entry can never apply: the tool is hidden",
                "remove it, or take the tool out of `hide`",
            );
        }
        if name == "*" && !policy.allows_unlisted && policy.tools.iter().nth(1).is_none() {
            let suggestion = "list the tools, or set `default: allow`";
            warn(
                &entry.span,
                "this entry can never apply: it lists no tool, and none other is listed",
                suggestion,
            );
        }
    }
    for section in policy.sections() {
        for (name, entry) in section.iter() {
            check_entry(section, name, entry, &mut warn);
        }
    }
    found
}

fn check_entry(
    section: &Section,
    name: &str,
    entry: &Entry,
    warn: &mut impl FnMut(&Option<Span>, &str, &str),
) {
    // A pattern is found by its own text, along with the wider patterns that cover it.
    let (_, applying) = section.find(name);
    let mut rules = applying
        .clone()
        .flat_map(|entry| entry.action.iter().chain(&entry.rules));
    if let Some(block) =
        rules.find(|rule| rule.verdict == Verdict::DenyIf && rule.condition.is_always())
    {
        let message = format!("this can never fire: `{}` refuses every call", block.id);
        let suggestion = "remove one of them; `action: allow` lifts a preset's `action: deny`";
        let own = || entry.action.iter().chain(&entry.rules);
        let others = own()
            .filter(|rule| !std::ptr::eq(*rule, block))
            .map(|rule| &rule.span);
        let spans: Vec<_> = others
            .chain(entry.limits.iter().map(|limit| &limit.span))
            .collect();
        spans
            .iter()
            .for_each(|span| warn(span, &message, suggestion));
        if spans.iter().all(|span| span.is_none()) && own().all(|rule| rule.span.is_none()) {
            warn(
                &entry.span,
                &format!("this allows nothing: `{}` refuses every call", block.id),
                suggestion,
            );
        }
        return;
    }
    if let Some(other) = (entry.effect_as.as_ref()).filter(|other| section.named(other).is_none()) {
        let message = format!("`effect_as` can never apply: there is no entry for `{other}`");
        warn(
            &entry.span,
            &message,
            "name a tool in full, as it is listed",
        );
    }
    // What every call that passes must meet.
    let required = (applying.clone().flat_map(|entry| &entry.rules))
        .filter(|rule| rule.verdict == Verdict::Require)
        .take(MAX_COMPARED);
    let is_closed = applying.clone().any(|entry| entry.refuses_other_arguments);
    let is_refused = |argument: &str| {
        let lists = |entry: &Entry| entry.arguments.iter().any(|name| name == argument);
        is_closed && !name.contains('*') && !applying.clone().any(lists)
    };
    for rule in &entry.rules {
        let must_hold = rule.verdict == Verdict::Require;
        let others = (required.clone()).filter(|other| must_hold && !std::ptr::eq(*other, rule));
        let beside: Vec<_> = others.flat_map(|other| parts(&other.condition)).collect();
        let never = if must_hold { "pass" } else { "fire" };
        let needs_refused =
            |part: &Part<'_>| part.needs_value() && part.path.argument().is_some_and(is_refused);
        if let Some(path) = contradiction(&rule.condition, must_hold, &beside) {
            warn(
                &rule.span,
                &format!("this can never {never}: no value of {path} meets all its tests"),
                "tests on one argument must all hold; use `any_of` for alternatives",
            );
        } else if let Some(Part { path, .. }) = parts(&rule.condition).find(needs_refused)
            && rule.verdict != Verdict::DenyIf
        {
            warn(
                &rule.span,
                &format!("this can never {never}: `other_arguments` refuses {path}"),
                "list the argument under `arguments`",
            );
        }
    }
    let reads_commands =
        name.contains('*') || applying.clone().any(|entry| entry.typed().next().is_some());
    for limit in &entry.limits {
        let mut others = applying.clone().flat_map(|entry| &entry.limits);
        if matches!(limit.step, Step::PerCommand(_)) && !reads_commands {
            warn(
                &limit.span,
                "this can never fire: no argument is read as a GDB command or an LLDB command",
                "give the argument a `gdb_commands` or `lldb_commands` test",
            );
        } else if matches!(limit.step, Step::Constant(step) if step > limit.max) {
            warn(
                &limit.span,
                "this can never pass: one call costs more than `max`",
                "raise `max`, or use `action: deny`",
            );
        } else if let Some(path) = limit
            .when
            .as_ref()
            .and_then(|when| contradiction(when, false, &[]))
        {
            warn(
                &limit.span,
                &format!("this can never fire: no value of {path} meets `when`"),
                "use `any_of` for alternatives",
            );
        } else if let Some(other) = others.find(|other| shadows(other, limit, entry)) {
            warn(
                &limit.span,
                &format!(
                    "this can never fire: `{}` is always reached first",
                    other.id
                ),
                "remove it, or change the stricter limit",
            );
        }
    }
}

/// Whether `strict` refuses every call before `loose`, which only `entry` charges, could.
fn shadows(strict: &Limit, loose: &Limit, entry: &Entry) -> bool {
    let is_plain = |limit: &Limit| matches!(limit.step, Step::Constant(1)) && limit.when.is_none();
    let (Period::Sliding(long), Period::Sliding(short)) =
        (strict.counter.period, loose.counter.period)
    else {
        return false;
    };
    loose.counter.name == entry.id
        && is_plain(strict)
        && is_plain(loose)
        && strict.counter.scope == loose.counter.scope
        && strict.refund <= loose.refund
        && strict.max < loose.max
        && long >= short
}

/// One test among those that must all hold.
#[derive(Clone, Copy)]
struct Part<'a> {
    path: &'a ArgumentPath,
    test: &'a Test,
    optional: bool,
}

impl Part<'_> {
    fn needs_value(&self) -> bool {
        match self.test {
            Test::Exists(wanted) => *wanted,
            _ => !self.optional,
        }
    }
}

fn parts(condition: &Condition) -> impl Iterator<Item = Part<'_>> + Clone {
    let parts = match condition {
        Condition::All(parts) => &parts[..],
        _ => &[],
    };
    parts.iter().filter_map(|part| match *part {
        Condition::Test {
            ref path,
            ref test,
            optional,
        } => Some(Part {
            path,
            test,
            optional,
        }),
        _ => None,
    })
}

/// An argument on which the condition asks the impossible, alone or with the tests `beside` it.
/// Tests on `*` clash only if they are `required`; otherwise each may find a member of its own.
fn contradiction<'a>(
    condition: &'a Condition,
    required: bool,
    beside: &[Part<'a>],
) -> Option<&'a ArgumentPath> {
    let mut own = parts(condition).filter(|part| required || part.path.names_one_value());
    let all = own.clone().chain(beside.iter().copied());
    let clashes = |one: &Part<'_>| {
        let mut others = all.clone().filter(|other| other.path == one.path);
        others.any(|other| excludes(one, &other) || excludes(&other, one))
    };
    own.find(clashes).map(|part| part.path)
}

/// Whether no value passes both. A test that nothing passes excludes itself.
fn excludes(one: &Part<'_>, other: &Part<'_>) -> bool {
    use Comparison::{Above, AtLeast, AtMost, Below};
    use Test::*;
    let fails = |value: Value| other.test.holds(&value, &Call::new(&value)) != Ok(true);
    // To a debugger, a number or an absolute path is no command.
    let needs_known_command = match other.test {
        Commands(_, set) | Runs(_, set) => !set.has(Class::Unknown),
        GdbWrites(_) => true,
        _ => false,
    };
    match (one.test, other.test) {
        (Exists(false), _) => other.needs_value(),
        (Under(folders, _), _) if folders.is_empty() => true,
        (HostIn(hosts), _) if hosts.is_empty() => true,
        (Compare(upper @ (Below | AtMost), high), Compare(lower @ (Above | AtLeast), low)) => {
            !(upper.holds(*low, *high) && lower.holds(*high, *low))
        }
        (Among(these, true), Among(those, wanted)) => {
            these.iter().all(|choice| those.contains(choice) != *wanted)
        }
        (Among(choices, true), Compare(..)) => choices.iter().all(|choice| match choice {
            Literal::Number(number) => fails(number.to_string().into()),
            Literal::Text(text) => Number::parse(text).is_none(),
            _ => true,
        }),
        (Among(choices, true), Matches(..) | NoLongerThan(..) | HostIn(_)) => {
            let fails = |choice: &Literal| matches!(choice, Literal::Text(text) if fails(text.as_str().into()));
            choices.iter().all(fails)
        }
        (InRange(ranges, _), Compare(..)) => {
            (ranges.iter()).all(|range| fails(range.first().into()) && fails(range.last().into()))
        }
        (InRange(these, _), InRange(those, _)) => !these
            .iter()
            .any(|one| (those.iter()).any(|other| one.overlaps(*other))),
        (PortIn(ranges), _) if ranges.is_empty() => true,
        (Matches(one, true), Matches(other, false)) => one.written == other.written,
        (Commands(one, allowed), Commands(other, wanted) | Runs(other, wanted)) if one == other => {
            !(Class::ALL.iter()).any(|&class| allowed.has(class) && wanted.has(class))
        }
        (Compare(..) | InRange(..) | PortIn(_), HostIn(_) | Under(_, None))
        | (HostIn(_), Under(_, None)) => true,
        (Compare(..) | InRange(..) | PortIn(_) | Under(_, None), _) => needs_known_command,
        _ => false,
    }
}
