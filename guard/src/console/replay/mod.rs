//! Judges recorded calls again, by another policy.

mod counts;

use std::collections::{BTreeMap, VecDeque};

use serde::Serialize;
use serde_json::Value;

use self::counts::Counts;
use super::filter::Filter;
use super::words::counted;
use guard_audit::{self as audit, Call, CallKind, Decision, Event, Reader, Record, is_whole_text};
use guard_policy::Policy;
use guard_policy::engine::{self, Kind, Outcome, Refusal, Request};
use guard_policy::limits::Identity;

/// The calls that cannot be judged are counted under so many names, and the rest together.
const MAX_GROUPS: usize = 1000;
/// So many questions to the operator are remembered. A guard has far fewer open.
const MAX_QUESTIONS: usize = 1024;
/// The rules that rest on the host's state at the time, and not on the policy's text.
const RULES_OF_THE_HOST: [&str; 6] = [
    "(targets)",
    "(tripwire)",
    "(changed definition)",
    "(store)",
    "(policy)",
    "(log)",
];

#[derive(Default, Serialize)]
pub struct Findings {
    pub calls: u64,
    pub changes: u64,
    /// The first of them.
    pub changed: Vec<Change>,
    pub unjudged: Vec<UnjudgedCalls>,
}

#[derive(Serialize)]
pub struct Change {
    pub time: String,
    pub domain: String,
    pub writer: String,
    pub seq: u64,
    pub kind: CallKind,
    pub name: String,
    pub grant: String,
    pub was: &'static str,
    pub now: &'static str,
    /// The rule that would refuse the call or ask for approval, and what it would say.
    pub rule: Option<String>,
    pub message: Option<String>,
    #[serde(skip)]
    pub summary: String,
}

#[derive(Serialize)]
pub struct UnjudgedCalls {
    pub name: String,
    pub why: String,
    pub calls: u64,
}

impl Findings {
    pub fn headline(&self) -> String {
        let unjudged: u64 = self.unjudged.iter().map(|group| group.calls).sum();
        format!(
            "Replayed {}: {} would get another verdict, and {unjudged} cannot be judged.",
            counted(self.calls, "call"),
            self.changes
        )
    }
}

/// Reports on the calls that `filter` picks, and lists at most `max_listed` changes. The other
/// calls of the period are charged too, since they may share a limit.
pub fn replay(
    policy: &Policy,
    reader: &mut Reader,
    filter: &Filter,
    max_listed: usize,
) -> Result<Findings, audit::Error> {
    let mut replay = Replay {
        policy,
        filter,
        max_listed,
        counts: Counts::default(),
        questions: VecDeque::new(),
        findings: Findings::default(),
        unjudged: BTreeMap::new(),
    };
    let period = Filter {
        since: filter.since,
        until: filter.until,
        ..Filter::default()
    };
    for stored in reader {
        let record = stored?.record;
        match &record.event {
            Event::Call(call) if period.picks(&record) => replay.take(&record, call),
            Event::Result { call, outcome, .. } => {
                replay.counts.settle(&record, *call, outcome_of(*outcome));
            }
            Event::Stop => replay.counts.wind_up(&record),
            _ => {}
        }
    }
    for question in std::mem::take(&mut replay.questions) {
        replay.give_up(question);
    }
    let group = |((name, why), calls)| UnjudgedCalls { name, why, calls };
    replay.findings.unjudged = replay.unjudged.into_iter().map(group).collect();
    Ok(replay.findings)
}

struct Replay<'a> {
    policy: &'a Policy,
    filter: &'a Filter,
    max_listed: usize,
    counts: Counts,
    /// Oldest first.
    questions: VecDeque<Question>,
    findings: Findings,
    unjudged: BTreeMap<(String, String), u64>,
}

/// A call that waits has two records, and is judged at the second, when it is charged.
struct Question {
    id: Option<String>,
    /// The rule that asked.
    rule: Option<String>,
    /// The latest call that has only its first record so far.
    waiting: Option<Record>,
}

/// What the policy of the time made of a call.
#[derive(Clone, Copy, PartialEq)]
enum Was {
    Allowed,
    Asked {
        approved: bool,
    },
    Denied,
    /// The rules let it through, and something on the host refused it.
    Stopped,
    /// It was forwarded, and would have been refused or have waited.
    Observed,
}

impl Was {
    fn word(self) -> &'static str {
        match self {
            Self::Allowed => "allow",
            Self::Asked { .. } => "ask",
            Self::Denied | Self::Stopped => "deny",
            Self::Observed => "observe",
        }
    }
}

/// What the policy under test makes of it.
enum Now {
    Allowed,
    Asks(engine::Approval),
    Denied(Refusal),
}

impl Replay<'_> {
    fn take(&mut self, record: &Record, call: &Call) {
        let is_meant = |question: &Question| question.id == call.approval;
        let index =
            (call.approval.as_ref()).and_then(|_| self.questions.iter().rposition(is_meant));
        let question = index.and_then(|index| self.questions.remove(index));
        if call.decision == Decision::Ask {
            let full = self.questions.len() >= MAX_QUESTIONS;
            let oldest = self.questions.pop_front_if(|_| full);
            question
                .into_iter()
                .chain(oldest)
                .for_each(|it| self.give_up(it));
            return self.questions.push_back(Question {
                id: call.approval.clone(),
                rule: call.rule.clone(),
                waiting: Some(record.clone()),
            });
        }
        let rule = call.rule.as_deref().unwrap_or_default();
        let is_the_hosts = RULES_OF_THE_HOST.contains(&rule) || rule.ends_with("/session");
        let was = match (call.decision, &question) {
            (Decision::Allow, Some(_)) => Was::Asked { approved: true },
            (Decision::Deny, Some(asked)) if asked.rule == call.rule => {
                Was::Asked { approved: false }
            }
            (Decision::Deny, _) if rule == "(approval)" => Was::Asked { approved: false },
            (Decision::Deny, _) if is_the_hosts => Was::Stopped,
            (Decision::Deny, _) => Was::Denied,
            (Decision::Observe, _) if !is_the_hosts => Was::Observed,
            _ => Was::Allowed,
        };
        // A retry, or a call under an approval that stands, names the question again.
        (self.questions).extend(question.map(|it| Question {
            waiting: None,
            ..it
        }));
        self.compare(record, call, was);
    }

    /// Judges a call that waited and never got a verdict.
    fn give_up(&mut self, question: Question) {
        if let Some(record) = &question.waiting
            && let Event::Call(call) = &record.event
        {
            self.compare(record, call, Was::Asked { approved: false });
        }
    }

    fn compare(&mut self, record: &Record, call: &Call, was: Was) {
        let judged = self.judge(record, call, was);
        if !self.filter.picks(record) {
            return;
        }
        self.findings.calls += 1;
        let (now, rule, message) = match (judged, was) {
            // Its question lies before the period, or was about a target.
            (Ok(Now::Asks(_)), Was::Allowed) if call.approval.is_some() => return,
            (Err(why), _) => return self.cannot_judge(call, why),
            (Ok(Now::Allowed), Was::Allowed)
            | (Ok(Now::Asks(_)), Was::Asked { .. } | Was::Observed)
            | (Ok(Now::Denied(_)), Was::Denied | Was::Stopped | Was::Observed) => return,
            (Ok(Now::Allowed), _) => ("allow", None, None),
            (Ok(Now::Asks(approval)), _) => ("ask", Some(approval.rule), approval.reason),
            (Ok(Now::Denied(refusal)), _) => ("deny", Some(refusal.rule), Some(refusal.message)),
        };
        self.findings.changes += 1;
        if self.findings.changed.len() < self.max_listed {
            self.findings.changed.push(Change {
                time: record.timestamp(),
                domain: record.domain.clone(),
                writer: record.writer.clone(),
                seq: record.seq,
                kind: call.kind,
                name: call.name.clone(),
                grant: call.grant.to_string(),
                was: was.word(),
                now,
                rule,
                message,
                summary: record.summary(),
            });
        }
    }

    /// The error says why the call cannot be judged.
    fn judge(&mut self, record: &Record, call: &Call, was: Was) -> Result<Now, String> {
        if !is_whole_text(&call.name) {
            return Err("the log did not keep its whole name".to_owned());
        }
        let kept = &call.arguments;
        let member = |name: &String| {
            let value = kept.whole(name).cloned();
            (name.clone(), value.unwrap_or_else(|| Value::from("")))
        };
        let arguments = kept.names.iter().map(member).collect();
        let request = Request {
            kind: kind_of(call.kind),
            name: &call.name,
            arguments: &Value::Object(arguments),
        };
        let is_known = |name: Option<&str>| {
            let is_meant = |given: &&String| name.is_none_or(|name| name == *given);
            let mut given = kept.names.iter().filter(is_meant);
            kept.count.is_none() && given.all(|name| kept.whole(name).is_some())
        };
        let who = Identity {
            grant: &call.grant,
            session: &call.session,
            server: &record.domain,
        };
        let mut clearance = match engine::decide_partly(self.policy, &request, is_known) {
            Ok(Ok(clearance)) if call.continued => clearance.for_a_later_round(),
            Ok(Ok(clearance)) => clearance,
            Ok(Err(refusal)) => return Ok(Now::Denied(refusal)),
            Err(undecided) => {
                self.counts.doubt(record, who, &undecided.counters);
                return Err(format!(
                    "the log did not keep {}",
                    undecided.paths.join(" and ")
                ));
            }
        };
        if was == Was::Stopped {
            let rule = call.rule.as_deref().unwrap_or_default();
            return Err(format!(
                "the rule {rule} rests on the host's state at the time"
            ));
        }
        let approval = clearance.approval.take().filter(|_| !call.continued);
        if approval.is_none() || was != (Was::Asked { approved: false }) {
            if let Err(refusal) = self.counts.charge(record, who, clearance.bill()) {
                return Ok(Now::Denied(refusal));
            }
            // No result will follow.
            if matches!(call.decision, Decision::Deny | Decision::Ask) {
                self.counts.settle(record, record.seq, Outcome::Ok);
            }
        }
        let mut limits = clearance
            .bill()
            .charges
            .iter()
            .map(|charge| &charge.limit.id);
        if limits.any(|limit| call.rule.as_ref() == Some(limit))
            && self.counts.is_doubtful(record, who, clearance.bill())
        {
            return Err("calls that cannot be judged may have filled its limit".to_owned());
        }
        Ok(approval.map_or(Now::Allowed, Now::Asks))
    }

    fn cannot_judge(&mut self, call: &Call, why: String) {
        let mut key = (call.name.clone(), why);
        if self.unjudged.len() >= MAX_GROUPS && !self.unjudged.contains_key(&key) {
            key = ("*".to_owned(), "various reasons".to_owned());
        }
        *self.unjudged.entry(key).or_default() += 1;
    }
}

fn kind_of(kind: CallKind) -> Kind {
    match kind {
        CallKind::Tool => Kind::Tool,
        CallKind::Prompt => Kind::Prompt,
        CallKind::Resource => Kind::Resource,
        CallKind::Method => Kind::Method,
        CallKind::Reverse => Kind::Reverse,
    }
}

fn outcome_of(outcome: audit::Outcome) -> Outcome {
    match outcome {
        audit::Outcome::Ok => Outcome::Ok,
        audit::Outcome::ToolError => Outcome::ToolError,
        audit::Outcome::RpcError => Outcome::RpcError,
        audit::Outcome::Cancelled => Outcome::Cancelled,
        audit::Outcome::Lost => Outcome::Lost,
    }
}
