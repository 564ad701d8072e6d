//! Decides on a request. It reads no clock and no count: what a call costs is left to the store.

mod charges;
mod housekeeping;
mod partial;
mod refunds;
mod sessions;
#[cfg(test)]
mod tests;
mod trail;
mod uri;

use std::borrow::Cow;
use std::time::Duration;

use serde_json::Value;

pub use crate::model::Kind;
pub use charges::{Bill, Charge, CountCheck};
pub use guard_types::outcome::Outcome;
pub use housekeeping::is_housekeeping;
pub use partial::{Undecided, decide_partly};
pub use sessions::{OwnedSession, SessionOpener, SessionOwners};
pub use trail::{FailureSigns, Trail};
pub use uri::plain as plain_uri;

use crate::condition::{Call, Number, Unjudged};
use crate::entry::{Effect, Entry, Rule, SessionAccess, Verdict};
use crate::gdb::{Class, Command};
use crate::model::Policy;
use guard_types::results::ResultRules;
use guard_types::scope::Rights;

/// How much of a name that the agent chose is repeated in a message, in characters.
const MAX_ECHOED: usize = 200;

#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub kind: Kind,
    /// The tool, prompt, URI or method.
    pub name: &'a str,
    /// Null if there are none.
    pub arguments: &'a Value,
}

pub type Decision = Result<Clearance, Refusal>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub rule: String,
    pub message: String,
    /// The caller must not learn that the tool exists.
    pub hidden: bool,
    pub retry_after: Option<Duration>,
}

/// A request that the rules let through, and what must still happen before it is forwarded.
///
/// It is no permission to forward. The gate must still get the approval, check the PIDs and the
/// debug sessions, and have the store charge the bill; any of these can refuse the request.
#[derive(Debug, Default)]
pub struct Clearance {
    pub approval: Option<Approval>,
    pub pids: Vec<PidUse>,
    pub attaches: bool,
    pub detaches: bool,
    /// For [`SessionOwners::check`].
    pub owned_sessions: Vec<OwnedSession>,
    /// For [`SessionOwners::record`], once the result is in.
    pub opens_session: Option<SessionOpener>,
    bill: Bill,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Approval {
    pub rule: String,
    pub reason: Option<String>,
    pub timeout: Duration,
    /// Every rule that asks for this approval lets the person at the MCP client give it.
    pub elicit: bool,
}

/// A process that the call names, as the backend numbers it, and the rights it needs on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PidUse {
    pub pid: u32,
    pub rights: Rights,
}

impl Refusal {
    pub fn new(rule: impl Into<String>, message: impl Into<String>) -> Self {
        Self {
            rule: rule.into(),
            message: message.into(),
            hidden: false,
            retry_after: None,
        }
    }

    fn unjudged(rule: impl Into<String>, message: Option<&str>, Unjudged(why): Unjudged) -> Self {
        match message {
            Some(message) => Self::new(rule, format!("{message} ({why})")),
            None => Self::new(rule, format!("The call cannot be judged: {why}.")),
        }
    }
}

impl Clearance {
    pub fn bill(&self) -> &Bill {
        &self.bill
    }

    fn needs(&mut self, pid: u32, rights: Rights) {
        match self.pids.iter_mut().find(|known| known.pid == pid) {
            Some(known) => known.rights = known.rights | rights,
            None => self.pids.push(PidUse { pid, rights }),
        }
    }
}

/// More than any honest call names, and few enough to look each one up.
const MAX_PIDS: usize = 256;

pub fn decide(policy: &Policy, request: &Request<'_>) -> Decision {
    let entries = entries_for(policy, request)?;
    let mut call = Call::new(request.arguments);
    for entry in entries.clone() {
        if let Some(action) = entry
            .action
            .as_ref()
            .filter(|rule| rule.verdict == Verdict::DenyIf)
        {
            return Err(denial_by(action, &call));
        }
        for (path, debugger) in entry.typed() {
            let rule = || format!("{}/{}", entry.id, debugger.key());
            (call.classify(path, debugger)).map_err(|why| Refusal::unjudged(rule(), None, why))?;
        }
    }
    let mut clearance = Clearance::default();
    for entry in entries.clone() {
        if entry.refuses_other_arguments {
            refuse_other_arguments(entry, entries.clone(), request.arguments)?;
        }
        for rule in entry.action.iter().chain(&entry.rules) {
            apply(rule, &call, policy, &mut clearance)?;
        }
        let effect = effect_of(entry, &call)?;
        let like = (entry.effect_as.as_ref()).filter(|_| effect.is_some());
        if let Some(action) =
            like.and_then(|name| policy.section(request.kind).named(name)?.action.as_ref())
        {
            apply(action, &call, policy, &mut clearance)?;
        }
        note_processes(entry, effect, &call, &mut clearance)?;
        note_sessions(entry, &call, &mut clearance)?;
    }
    for entry in entries {
        clearance.bill.add(entry, &call, policy)?;
    }
    Ok(clearance)
}

/// What is to be done to the result. Each setting is that of the most specific entry that has it.
pub fn result_rules(policy: &Policy, request: &Request<'_>) -> ResultRules {
    let strictest = policy.strictest_result_rules();
    if strictest.is_empty() {
        return strictest;
    }
    entries_for(policy, request).map_or(strictest, |mut entries| ResultRules {
        max_size: entries.clone().find_map(|it| it.max_result_size).flatten(),
        redacts: entries.find_map(|it| it.redacts_results) == Some(true),
    })
}

/// What a decision rests on, for `guard explain`.
#[derive(Default)]
pub struct Grounds {
    pub entries: Vec<String>,
    /// Those that could refuse the call.
    pub rules: Vec<String>,
    pub commands: Vec<Command>,
}

pub fn grounds(policy: &Policy, request: &Request<'_>) -> Grounds {
    let mut grounds = Grounds::default();
    let mut call = Call::new(request.arguments);
    for entry in entries_for(policy, request).into_iter().flatten() {
        grounds.entries.push(entry.id.clone());
        let refusing = entry
            .rules
            .iter()
            .filter(|rule| matches!(rule.verdict, Verdict::Require | Verdict::DenyIf));
        grounds.rules.extend(refusing.map(|rule| rule.id.clone()));
        // What cannot be classified is in the decision's message.
        (entry.typed()).for_each(|(path, debugger)| drop(call.classify(path, debugger)));
    }
    grounds.commands = call.commands().copied().collect();
    grounds
}

/// The entries that apply, unless the name alone refuses the request.
fn entries_for<'a>(
    policy: &'a Policy,
    request: &Request<'_>,
) -> Result<impl Iterator<Item = &'a Entry> + Clone + use<'a>, Refusal> {
    let section = policy.section(request.kind);
    let noun = match request.kind {
        Kind::Tool => "Tool",
        Kind::Prompt => "Prompt",
        Kind::Resource => "Resource",
        Kind::Method => "Method",
        Kind::Reverse => "Server request",
    };
    let denial = |rule, what| {
        let name: String = request.name.chars().take(MAX_ECHOED).collect();
        Refusal::new(rule, format!("{noun} {name:?} {what}."))
    };
    let unlisted = || denial("(default deny)", "is not permitted by policy");
    if request.kind == Kind::Tool && policy.hides(request.name) {
        // It gets the answer that a tool which does not exist would get.
        if !policy.allows_unlisted {
            return Err(unlisted());
        }
        return Err(Refusal {
            hidden: true,
            ..denial("(hidden)", "is hidden by policy")
        });
    }
    let mut name = Cow::Borrowed(request.name);
    if request.kind == Kind::Resource
        && section.named(request.name).is_none()
        && section.iter().next().is_some()
    {
        name = uri::name_in(policy, request.name)
            .map(Cow::Owned)
            .ok_or_else(|| denial("(ambiguous URI)", "could name more than one resource"))?;
    }
    let (listed, entries) = section.find(&name);
    // Only an entry that gives its name in full applies to housekeeping, and it comes first.
    if is_housekeeping(request.kind, request.name) {
        return Ok(entries.take(section.named(&name).iter().len()));
    }
    if !listed && !policy.allows_unlisted {
        return Err(unlisted());
    }
    Ok(entries.take(usize::MAX))
}

fn refuse_other_arguments<'a>(
    entry: &Entry,
    applying: impl Iterator<Item = &'a Entry> + Clone,
    arguments: &Value,
) -> Result<(), Refusal> {
    let mut given = arguments
        .as_object()
        .into_iter()
        .flat_map(|members| members.keys());
    match given.find(|name| !applying.clone().any(|entry| entry.arguments.contains(name))) {
        Some(name) => {
            let name: String = name.chars().take(MAX_ECHOED).collect();
            let message = format!("The argument {name:?} is not permitted by policy.");
            Err(Refusal::new(
                format!("{}/other_arguments", entry.id),
                message,
            ))
        }
        None => Ok(()),
    }
}

fn apply(
    rule: &Rule,
    call: &Call<'_>,
    policy: &Policy,
    clearance: &mut Clearance,
) -> Result<(), Refusal> {
    let held = (rule.condition.holds(call, rule.verdict == Verdict::Require))
        .map_err(|why| Refusal::unjudged(&rule.id, rule.message.as_deref(), why))?;
    match (rule.verdict, held) {
        (Verdict::Require, false) | (Verdict::DenyIf, true) => return Err(denial_by(rule, call)),
        (Verdict::ApproveIf { timeout, elicit }, true) => {
            let approval = clearance.approval.get_or_insert_with(|| Approval {
                rule: rule.id.clone(),
                reason: rule.message.clone(),
                timeout: timeout.unwrap_or(policy.approvals().timeout),
                elicit,
            });
            approval.elicit &= elicit;
        }
        _ => {}
    }
    Ok(())
}

fn denial_by(rule: &Rule, call: &Call<'_>) -> Refusal {
    let message = rule.message.clone().unwrap_or_else(|| match rule.verdict {
        Verdict::Require => format!("The policy requires that {}.", rule.condition.unmet(call)),
        _ if rule.condition.is_always() => "The policy refuses every such call.".to_owned(),
        _ => format!("The policy refuses a call in which {}.", rule.condition),
    });
    let cause = match rule.verdict {
        Verdict::Require => rule.condition.unmet(call),
        _ => &rule.condition,
    };
    let message = match cause.offending_command(call) {
        Some(command @ Command { name, class, .. }) if rule.message.is_none() => {
            let meaning = command.meaning();
            format!("{message} The command {name} has the class {class}: it {meaning}.")
        }
        _ => message,
    };
    Refusal::new(&rule.id, message)
}

/// Notes the debug sessions that must be the caller's own, and whether the call opens one.
fn note_sessions(entry: &Entry, call: &Call<'_>, clearance: &mut Clearance) -> Result<(), Refusal> {
    if let Some(path) = &entry.opens_session {
        (clearance.opens_session).get_or_insert_with(|| SessionOpener(path.clone()));
    }
    for (path, access) in &entry.sessions {
        match access {
            SessionAccess::Own => {}
            SessionAccess::Shared if call.commands().any(Command::changes_session) => {}
            _ => continue,
        }
        let rule = format!("{}/session", entry.id);
        let noted = path.each(call.arguments, |value| {
            let id = value.as_str();
            let id = id.ok_or_else(|| Unjudged::expected("the id of a debug session", value))?;
            let (rule, id) = (rule.clone(), id.to_owned());
            clearance.owned_sessions.push(OwnedSession { rule, id });
            Ok(())
        });
        noted.map_err(|why| Refusal::unjudged(&rule, None, why))?;
    }
    Ok(())
}

fn effect_of(entry: &Entry, call: &Call<'_>) -> Result<Option<Effect>, Refusal> {
    let applies = (entry.effect_when.as_ref())
        .map_or(Ok(true), |condition| condition.holds(call, false))
        .map_err(|why| Refusal::unjudged(format!("{}/effect", entry.id), None, why))?;
    Ok(entry.effect.filter(|_| applies))
}

/// Notes the PIDs, attaches and detaches in the marked arguments and in typed commands.
fn note_processes(
    entry: &Entry,
    effect: Option<Effect>,
    call: &Call<'_>,
    clearance: &mut Clearance,
) -> Result<(), Refusal> {
    let unjudged = |why| Refusal::unjudged(format!("{}/pid", entry.id), None, why);
    let mut note = |pid, rights| {
        clearance.needs(pid, rights);
        match clearance.pids.len() > MAX_PIDS {
            true => Err(Unjudged(format!("names more than {MAX_PIDS} processes"))),
            false => Ok(()),
        }
    };
    for (path, rights) in &entry.pids {
        path.each(call.arguments, |value| note(pid_of(value)?, *rights))
            .map_err(unjudged)?;
    }
    for pid in call.commands().filter_map(|command| command.pid) {
        note(pid, Rights::CONTROL)
            .map_err(|Unjudged(why)| unjudged(Unjudged(format!("it {why}"))))?;
    }
    let typed = |class| call.commands().any(|command| command.class == class);
    clearance.attaches |= effect == Some(Effect::Attach) || typed(Class::Attach);
    clearance.detaches |= effect == Some(Effect::Detach) || typed(Class::Detach);
    Ok(())
}

/// Where a tool's result has its data: in `structuredContent`, or as JSON in its first text.
fn result_bodies(result: &Value) -> [Cow<'_, Value>; 2] {
    let text = result["content"][0]["text"].as_str();
    let parsed = text.and_then(|text| text.parse().ok()).unwrap_or_default();
    [
        Cow::Borrowed(&result["structuredContent"]),
        Cow::Owned(parsed),
    ]
}

/// Zero and negative numbers name groups of processes, and a server may cut a large one down.
fn pid_of(value: &Value) -> Result<u32, Unjudged> {
    // `parseInt(text, 10)` reads "0x10" as 0.
    let decimal = value.as_str().is_none_or(|text| !text.contains(['x', 'X']));
    let pid = Number::of(value).ok().and_then(Number::whole::<i32>);
    (pid.filter(|&pid| pid > 0 && decimal).map(i32::unsigned_abs))
        .ok_or_else(|| Unjudged::expected("a PID, in decimal and above zero", value))
}
