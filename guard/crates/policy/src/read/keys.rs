//! Every key and word of the language. The reader and the JSON Schema both work from these tables.

use crate::condition::{CommandSet, Measure};
use crate::entry::{Action, Effect, Risk, SessionAccess};
use crate::limit::Refund;
use crate::model::Pinning;
use guard_types::scope::Rights;

/// A kind of map with fixed keys.
pub struct Object {
    /// Its name in messages and in the schema.
    pub name: &'static str,
    pub keys: &'static [Key],
    pub required: &'static [&'static str],
}

/// A key's name, the shape of its value, and what it means.
pub type Key = (&'static str, Shape, &'static str);

pub enum Shape {
    Anything,
    Text,
    Boolean,
    Count,
    Number,
    Duration,
    Word(fn() -> Vec<&'static str>),
    /// An [`Object`], by name.
    Nested(&'static str),
    List(&'static Shape),
    /// Names of the author's choice, each with a value of this shape.
    Named(&'static Shape),
    Either(&'static Shape, &'static Shape),
    /// Also null, for nothing.
    Optional(&'static Shape),
}

use Shape::{
    Anything, Boolean, Count, Duration, Either, List, Named, Nested, Number, Optional, Text, Word,
};

pub type Words<T> = &'static [(&'static str, T)];

pub fn spellings<T>(words: Words<T>) -> Vec<&'static str> {
    words.iter().map(|(spelling, _)| *spelling).collect()
}

pub fn rights() -> Vec<&'static str> {
    (Rights::ALL | Rights::PATCH)
        .names()
        .chain(["all"])
        .collect()
}

pub const DEFAULTS: Words<bool> = &[("allow", true), ("deny", false)];
pub const BOOLEANS: Words<bool> = &[
    ("true", true),
    ("false", false),
    ("yes", true),
    ("no", false),
];
pub const ACTIONS: Words<Action> = &[
    ("allow", Action::Allow),
    ("deny", Action::Deny),
    ("require_approval", Action::RequireApproval),
];
/// `None` is `evaluate`.
pub const RULE_ACTIONS: Words<Option<Action>> = &[
    ("evaluate", None),
    ("allow", Some(Action::Allow)),
    ("deny", Some(Action::Deny)),
    ("require_approval", Some(Action::RequireApproval)),
];
pub const EFFECTS: Words<Effect> = &[("attach", Effect::Attach), ("detach", Effect::Detach)];
pub const SESSION_ACCESS: Words<SessionAccess> = &[
    ("own", SessionAccess::Own),
    ("shared", SessionAccess::Shared),
    ("any", SessionAccess::Any),
];
pub const RISKS: Words<Risk> = &[
    ("read", Risk::Read),
    ("write", Risk::Write),
    ("execute", Risk::Execute),
    ("destructive", Risk::Destructive),
];
pub const PINNINGS: Words<Pinning> = &[
    ("off", Pinning::Off),
    ("report", Pinning::Report),
    ("refuse", Pinning::Refuse),
];
pub const MEASURES: Words<Measure> = &[
    ("value", Measure::Value),
    ("bytes", Measure::Bytes),
    ("hex_bytes", Measure::HexBytes),
];
pub const REFUNDS: Words<Refund> = &[
    ("never", Refund::Never),
    ("rpc_error", Refund::RpcError),
    ("any_error", Refund::AnyError),
];
pub const UNLIMITED: &str = "unlimited";
pub const SCOPES: [&str; 5] = ["grant", "session", "server", "policy", "global"];

const ENTRIES: Shape = Optional(&Named(&Optional(&Nested("entry"))));
const CONDITIONS: Shape = List(&Nested("condition"));
const CLASS: Shape = Word(CommandSet::words);
const CLASSES: Shape = Either(&CLASS, &List(&CLASS));
const RIGHT: Shape = Word(rights);
const RIGHTS: Shape = Either(&RIGHT, &List(&RIGHT));
const MOST: Shape = Either(&Count, &Word(|| vec![UNLIMITED]));
const RATE: Shape = Either(&Text, &Nested("rate"));
const ON_DENY: Key = ("on_deny", Text, "What the agent is told.");
const REASON: Key = ("reason", Text, "Another spelling of on_deny.");
const RELATIVE_TO: Key = (
    "relative_to",
    Text,
    "With under: the folder that a relative path starts from.",
);
const RANGES: Shape = List(&Either(&Text, &List(&Number)));
const SIZE_FROM: Key = (
    "size_from",
    Text,
    "With in_range: the argument that says how many bytes must lie in the ranges, such as args.size.",
);
const SIZE_MEASURE: Key = (
    "measure",
    Word(|| spellings(MEASURES)),
    "How size_from becomes a number of bytes.",
);
const NAME: Key = ("name", Text, "Names the rule in refusals and in the log.");
const MAX: Key = ("max", Count, "The most that a window may hold.");
const WINDOW: Key = (
    "window",
    Duration,
    "second, minute, hour, day, week, a duration such as 90s, or seconds.",
);
const SCOPE: Key = (
    "scope",
    Word(|| SCOPES.to_vec()),
    "Who shares the count. The default is grant.",
);
const COUNTER: Key = (
    "counter",
    Text,
    "Limits with the same counter, scope and window share one count.",
);
const INCREMENT: Key = ("increment", Count, "What a call costs. The default is 1.");
const INCREMENT_FROM: Key = (
    "increment_from",
    Text,
    "The argument that a call costs, such as args.size.",
);
const APPROVAL_TIMEOUT: Key = (
    "approval_timeout",
    Duration,
    "How long the call waits for the operator.",
);
const ELICIT: Key = (
    "elicit",
    Boolean,
    "Also asks the person at the MCP client, who may then approve.",
);

#[rustfmt::skip]
pub const POLICY: Object = Object { name: "policy", required: &["version"], keys: &[
    ("$schema", Text, "For editors; ignored."),
    ("version", Count, "Always \"1\"."),
    ("description", Optional(&Text), "Free text."),
    ("extends", Word(|| crate::presets::NAMES.to_vec()), "A preset to build on."),
    ("default", Word(|| spellings(DEFAULTS)), "The fate of a name with no entry."),
    ("hide", Optional(&List(&Text)), "Tools that are left out of the list, and refused."),
    ("hide_denied", Boolean, "Leaves the tools that are always refused out of the list."),
    ("counters", Named(&Nested("limit")), "Limits that entries use by name."),
    ("all_tools", Nested("entry"), "Applies to every tool."),
    ("tools", ENTRIES, "Entries by tool name; * stands for any text."),
    ("resources", ENTRIES, "Entries by resource URI."),
    ("prompts", ENTRIES, "Entries by prompt name."),
    ("methods", ENTRIES, "Entries for the client's other methods."),
    ("server_requests", ENTRIES, "Entries for what the server asks of the client."),
    ("targets", List(&Nested("target")), "Outside processes that the backend may touch."),
    ("sandbox", Nested("sandbox"), "Closes files and sockets to the backend. {} is the same as --sandbox."),
    ("sandbox_needs", Nested("sandbox_needs"), "What the server needs if there is a sandbox. It turns none on."),
    ("attach_cap", Nested("attach_cap"), "The kernel's limit on attaches to targets."),
    ("journal", Boolean, "Also records the writes into the domain's own programs, on the ebpf tier."),
    ("tripwire", Count, "Freezes the domain after this many kernel denials."),
    ("pinning", Word(|| spellings(PINNINGS)), "What happens when a tool's definition changes."),
    ("approvals", Nested("approvals"), "How calls wait for the operator."),
] };

#[rustfmt::skip]
pub const ENTRY: Object = Object { name: "entry", required: &[], keys: &[
    ("description", Optional(&Text), "Free text."),
    ("risk", Word(|| spellings(RISKS)), "The class that guard scan reports."),
    ("replace", Boolean, "Discards what the extended preset says under this name."),
    ("action", Word(|| spellings(ACTIONS)), "Allows, refuses or holds every call."),
    ON_DENY, REASON, APPROVAL_TIMEOUT, ELICIT,
    ("arguments", Named(&Optional(&Nested("argument"))), "Tests on each argument that is given."),
    ("other_arguments", Word(|| spellings(DEFAULTS)), "The fate of a call with an argument that arguments does not name."),
    ("require", List(&Nested("predicate")), "Every one must hold."),
    ("deny_if", List(&Nested("predicate")), "Any one that holds refuses the call."),
    ("approve_if", List(&Nested("predicate")), "Any one that holds makes the call wait for the operator."),
    ("rate_limit", RATE, "A limit in short, such as 10/minute."),
    ("limits", List(&Either(&Text, &Nested("limit"))), "Limits, or names from counters."),
    ("rules", Optional(&List(&Nested("rule"))), "Intercept's rules."),
    ("effect", Word(|| spellings(EFFECTS)), "The call attaches to a process, or detaches."),
    ("effect_when", CONDITIONS, "Only calls for which these hold have the effect."),
    ("effect_as", Text, "A tool whose action also applies to the calls that have the effect."),
    ("opens_session", Text, "The call opens a debug session, whose id is at this path in its result."),
    ("deadline", Duration, "How long the server has to answer."),
    ("max_result_size", Either(&Text, &Count), "The size to which a tool's result is cut, such as 32KiB, or unlimited."),
    ("redact_results", Boolean, "Replaces the passwords, keys and tokens in a result."),
    ("connects", List(&Text), "The HOST:PORT pairs that the tool needs. In a sandbox the agent is told which are closed."),
    ("log_arguments", List(&Text), "Top-level arguments whose values the log keeps; * stands for any text."),
    ("log_bytes", Count, "The size up to which the log keeps each of those values whole, from 1024 to 1048576."),
    ("failed_if", Named(&Anything), "Paths in a successful result, each with the value by which the server reports failure."),
] };

#[rustfmt::skip]
pub const OPERATORS: &[Key] = &[
    ("exists", Boolean, "Is given and not null."),
    ("eq", Anything, "Equals this."),
    ("neq", Anything, "Differs from this."),
    ("in", List(&Anything), "Equals one of these."),
    ("not_in", List(&Anything), "Equals none of these."),
    ("lt", Number, "Is below this."),
    ("lte", Number, "Is at most this."),
    ("gt", Number, "Is above this."),
    ("gte", Number, "Is at least this."),
    ("regex", Text, "Matches somewhere; anchor with ^ and $."),
    ("not_regex", Text, "Matches nowhere."),
    ("contains", Anything, "Has this text inside it, or this member."),
    ("in_range", RANGES, "Is an address in these ranges, each 0xSTART+LENGTH or [first, last]."),
    ("max_bytes", Count, "Is text of at most so many bytes."),
    ("max_hex_bytes", Count, "Is hex text for at most so many bytes."),
    ("under", List(&Text), "Is a path in one of these folders."),
    ("host_in", List(&Text), "Is one of these hosts: names, *.suffix, networks or loopback."),
    ("port_in", List(&Either(&Count, &Text)), "Is one of these ports, or in a range such as 9000-9100."),
    ("gdb_commands", CLASSES, "Every GDB command in it has one of these classes."),
    ("gdb_runs", CLASSES, "Some GDB command in it has one of these classes."),
    ("gdb_writes", RANGES, "Every byte that its GDB commands write is in these ranges."),
    ("gdb_expression", Word(|| vec!["pure"]), "Is a GDB expression with no side effects."),
    ("lldb_commands", CLASSES, "Everything that this LLDB command does has one of these classes."),
    ("lldb_runs", CLASSES, "Something that this LLDB command does has one of these classes."),
];

/// An argument also takes every one of [`OPERATORS`].
#[rustfmt::skip]
pub const ARGUMENT: Object = Object { name: "argument", required: &[], keys: &[
    ("pid", RIGHTS, "Is a PID, on which the call needs these rights."),
    ("session", Word(|| spellings(SESSION_ACCESS)), "Is a debug session: the grant's own, shared for reading, or any."),
    RELATIVE_TO, SIZE_FROM, SIZE_MEASURE, ON_DENY, REASON,
] };

#[rustfmt::skip]
pub const PREDICATE: Object = Object { name: "predicate", required: &[], keys: &[
    NAME, ("conditions", CONDITIONS, "It holds when all of these do."), ON_DENY, REASON, APPROVAL_TIMEOUT, ELICIT,
] };

#[rustfmt::skip]
pub const CONDITION: Object = Object { name: "condition", required: &[], keys: &[
    ("path", Text, "An argument, such as args.size."),
    ("op", Word(|| OPERATORS.iter().map(|(name, ..)| *name).collect()), "The operator."),
    ("value", Anything, "What the operator compares with."),
    RELATIVE_TO, SIZE_FROM, SIZE_MEASURE,
    ("any_of", CONDITIONS, "Holds when one of these does."),
    ("all_of", CONDITIONS, "Holds when all of these do."),
    ("not", Nested("condition"), "Holds when this does not."),
] };

#[rustfmt::skip]
pub const LIMIT: Object = Object { name: "limit", required: &[], keys: &[
    COUNTER,
    ("max", MOST, "The most that a window may hold. Under counters, unlimited lifts the limit."),
    WINDOW, SCOPE, INCREMENT, INCREMENT_FROM, ON_DENY, REASON,
    ("concurrent", MOST, "The most calls in flight, in place of max and window."),
    ("measure", Word(|| spellings(MEASURES)), "How increment_from becomes an amount."),
    ("per_command", CLASSES, "Costs one for each GDB or LLDB command of these classes."),
    ("when", CONDITIONS, "Charges only calls for which these hold."),
    ("refund", Word(|| spellings(REFUNDS)), "Which failures give the charge back. The default is rpc_error."),
] };

pub const RATE_LIMIT: Object = Object {
    name: "rate",
    required: &["max", "window"],
    keys: &[MAX, WINDOW, SCOPE],
};

#[rustfmt::skip]
pub const RULE: Object = Object { name: "rule", required: &[], keys: &[
    NAME, ON_DENY, REASON, APPROVAL_TIMEOUT, ELICIT,
    ("action", Word(|| spellings(RULE_ACTIONS)), "The default is evaluate."),
    ("conditions", Optional(&CONDITIONS), "What must hold to pass, or for approval to be needed."),
    ("rate_limit", RATE, "Such as 10/minute, in fixed UTC windows."),
    ("state", Nested("state"), "A counter, which conditions read as state.TOOL.COUNTER."),
] };

#[rustfmt::skip]
pub const STATE: Object = Object { name: "state", required: &["counter", "window"], keys: &[
    COUNTER, WINDOW, INCREMENT, INCREMENT_FROM,
] };

#[rustfmt::skip]
pub const TARGET: Object = Object { name: "target", required: &[], keys: &[
    ("pid", Count, "One process."),
    ("cgroup", Text, "Every process in this cgroup, such as /system.slice/web.service."),
    ("unit", Text, "Every process of this systemd unit."),
    ("container", Text, "Every process of this container."),
    ("executable", Text, "Every process of user that runs this file."),
    ("user", Either(&Text, &Count), "Goes with executable."),
    ("rights", RIGHTS, "inspect, read, patch, control, signal or all. The default is all, or patch where writes are limited."),
    ("ranges", Either(&Text, &List(&Text)), "Where it may be written: 0xSTART+LENGTH, MODULE, MODULE:SECTION or SYMBOL."),
    ("writes_per_minute", Count, "How often it may be written."),
    ("children", Boolean, "Also what the target forks."),
    ("for", Duration, "How long it stays a target."),
] };

#[rustfmt::skip]
pub const SANDBOX: Object = Object { name: "sandbox", required: &[], keys: &[
    ("write", List(&Text), "The workspace. The default is the working folder."),
    ("read", List(&Text), "Readable, beyond the system's folders and the backend's own installation."),
    ("connect", List(&Text), "HOST:PORT, where a name may have wildcards, or the path of a Unix socket."),
    ("memory", Either(&Text, &Count), "The most memory that the domain may use, such as 4GiB."),
    ("processes", Count, "The most processes and threads that the domain may have."),
    ("cpus", Number, "How many CPUs' time the domain may use, such as 2 or 0.5."),
] };

#[rustfmt::skip]
pub const SANDBOX_NEEDS: Object = Object { name: "sandbox_needs", required: &[], keys: &[
    ("write", List(&Text), "Writable beside the workspace, where it exists."),
    ("read", List(&Text), "Readable, where it exists."),
    ("connect", List(&Text), "As in sandbox."),
    ("programs", List(&Text), "Programs that the server starts, by name or as $VARIABLE. Their installations are readable."),
] };

pub const ATTACH_CAP: Object = Object {
    name: "attach_cap",
    required: &["max", "window"],
    keys: &[MAX, WINDOW],
};

#[rustfmt::skip]
pub const APPROVALS: Object = Object { name: "approvals", required: &[], keys: &[
    ("timeout", Duration, "How long a call waits. The default is 2m."),
    ("hold", Duration, "How long one request is held before it is told to retry. The default is 50s."),
    ("dedupe_window", Duration, "How long an approval waits for a retry. The default is 10m."),
    ("target_lifetime", Duration, "How long an approved attach opens its target. The default is 10m."),
    ("notify", Nested("notify"), "Who hears of a waiting call."),
] };

#[rustfmt::skip]
pub const NOTIFY: Object = Object { name: "notify", required: &["webhook"], keys: &[
    ("webhook", Nested("webhook"), "Gets a POST for each waiting call."),
] };

#[rustfmt::skip]
pub const WEBHOOK: Object = Object { name: "webhook", required: &["url"], keys: &[
    ("url", Text, "An http or https URL."),
    ("secret_env", Text, "The environment variable that holds the signing secret."),
] };

#[rustfmt::skip]
pub const OBJECTS: [&Object; 16] = [
    &POLICY, &ENTRY, &ARGUMENT, &PREDICATE, &CONDITION, &LIMIT, &RATE_LIMIT, &RULE, &STATE, &TARGET,
    &ATTACH_CAP, &APPROVALS, &NOTIFY, &WEBHOOK, &SANDBOX, &SANDBOX_NEEDS,
];

impl Object {
    pub fn all_keys(&self) -> impl Iterator<Item = &'static Key> + Clone + use<> {
        let operators = if self.name == ARGUMENT.name {
            OPERATORS
        } else {
            &[]
        };
        operators.iter().chain(self.keys)
    }
}
