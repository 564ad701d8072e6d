//! Decides on a recorded request, some of whose values were not kept.

use super::{Clearance, Decision, Request, apply, decide, entries_for, refuse_other_arguments};
use crate::condition::{ArgumentPath, Call, Condition};
use crate::entry::{Entry, Verdict};
use crate::limit::{Counter, Step};
use crate::model::Policy;

/// A decision that rests on values that are not known.
#[derive(Debug, PartialEq, Eq)]
pub struct Undecided {
    /// Such as `args.command`.
    pub paths: Vec<String>,
    /// What the request may have been charged to.
    pub counters: Vec<Counter>,
}

/// As [`decide`], where `request` holds stand-ins for some values. `is_known` says whether a
/// top-level argument is as it was sent, or with `None`, whether all are.
pub fn decide_partly(
    policy: &Policy,
    request: &Request<'_>,
    is_known: impl Fn(Option<&str>) -> bool,
) -> Result<Decision, Undecided> {
    let entries = match entries_for(policy, request) {
        Ok(entries) => entries,
        Err(refusal) => return Ok(Err(refusal)),
    };
    let is_known = |path: &ArgumentPath| is_known(path.argument());
    let read = entries.clone().flat_map(paths_read);
    let mut paths: Vec<_> = read.filter(|path| !is_known(path)).collect();
    if paths.is_empty() {
        return Ok(decide(policy, request));
    }
    // One rule that refuses on what is known settles it, since no other can lift a refusal.
    let mut call = Call::new(request.arguments);
    for entry in entries.clone() {
        for (path, debugger) in entry.typed().filter(|(path, _)| is_known(path)) {
            if call.classify(path, debugger).is_err() {
                return Ok(decide(policy, request));
            }
        }
    }
    for entry in entries.clone() {
        let others = match entry.refuses_other_arguments {
            true => refuse_other_arguments(entry, entries.clone(), request.arguments),
            false => Ok(()),
        };
        let refused = others.and_then(|()| {
            (entry.action.iter().chain(&entry.rules))
                .filter(|rule| matches!(rule.verdict, Verdict::Require | Verdict::DenyIf))
                .filter(|rule| paths_in(&rule.condition).into_iter().all(is_known))
                .try_for_each(|rule| apply(rule, &call, policy, &mut Clearance::default()))
        });
        if let Err(refusal) = refused {
            return Ok(Err(refusal));
        }
    }
    paths.sort_by_key(|path| path.written());
    paths.dedup();
    let limits = entries.flat_map(|entry| &entry.limits);
    Err(Undecided {
        paths: paths.iter().map(ToString::to_string).collect(),
        counters: limits.map(|limit| limit.counter.clone()).collect(),
    })
}

/// The values on which the entry's verdict or cost rests.
fn paths_read(entry: &Entry) -> Vec<&ArgumentPath> {
    let conditions = (entry.rules.iter().map(|rule| &rule.condition))
        .chain(entry.limits.iter().filter_map(|limit| limit.when.as_ref()))
        .chain(&entry.effect_when);
    let costs = entry.limits.iter().filter_map(|limit| match &limit.step {
        Step::Argument(path, _) => Some(path),
        _ => None,
    });
    let pids = entry.pids.iter().map(|(path, _)| path);
    conditions
        .flat_map(paths_in)
        .chain(costs)
        .chain(pids)
        .collect()
}

fn paths_in(condition: &Condition) -> Vec<&ArgumentPath> {
    let mut paths = Vec::new();
    condition.each_test(&mut |path, test| {
        paths.push(path);
        paths.extend(test.other_path());
    });
    paths
}
