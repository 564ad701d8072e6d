//! Totals over a stretch of the log, in bounded memory.

use std::collections::{BTreeMap, VecDeque};

use serde::Serialize;

use guard_audit::{Call, CallKind, Concern, Decision, Event, Link, Record};
use guard_host::Tier;

/// An agent chooses the names, so there can be any number of them.
const MAX_KEYS: usize = 1000;
const OTHERS: &str = "(others)";
const LATEST_DENIALS: usize = 10;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Counts {
    pub allowed: u64,
    pub denied: u64,
    /// Forwarded under `--observe`, though the policy would have stopped them.
    pub observed: u64,
}

#[derive(Debug, Default, Serialize)]
pub struct Totals {
    pub first: Option<String>,
    pub last: Option<String>,
    /// Allowed housekeeping, such as `ping` and `tools/list`, is left out.
    pub calls: Counts,
    /// Passive ones are left out.
    pub kernel_denials: u64,
    pub kernel_denials_with_no_call: u64,
    /// Guards that started on a tier which reports no denials, so that the counts above miss theirs.
    pub starts_without_kernel_events: u64,
    /// False if no record came from a guard that reports kernel denials, so that the counts above
    /// say nothing. Null if that is not known.
    pub kernel_denials_recorded: Option<bool>,
    /// Whether any record came from a guard that reports none.
    #[serde(skip)]
    pub misses_kernel_denials: bool,
    /// Whether each writer that has not stopped reports them.
    #[serde(skip)]
    reporting: BTreeMap<String, bool>,
    /// Breakpoints and register writes are left out.
    pub patches: u64,
    pub patches_outside_ranges: u64,
    pub lost_events: u64,
    pub by_tool: BTreeMap<String, Counts>,
    pub by_rule: BTreeMap<String, Counts>,
    pub by_operation: BTreeMap<String, Counts>,
    pub latest_denials: VecDeque<String>,
}

impl Counts {
    fn add(&mut self, decision: Decision, count: u64) {
        let counter = match decision {
            Decision::Allow => &mut self.allowed,
            Decision::Deny => &mut self.denied,
            Decision::Observe => &mut self.observed,
            Decision::Ask => return,
        };
        *counter = counter.saturating_add(count);
    }

    pub fn total(&self) -> u64 {
        self.allowed
            .saturating_add(self.denied)
            .saturating_add(self.observed)
    }
}

fn counts_of<'a>(table: &'a mut BTreeMap<String, Counts>, key: &str) -> &'a mut Counts {
    let has_room = table.len() < MAX_KEYS || table.contains_key(key);
    table
        .entry(if has_room { key } else { OTHERS }.to_owned())
        .or_default()
}

/// The rows of `table`, largest first.
pub fn ranked(table: &BTreeMap<String, Counts>) -> Vec<(&String, &Counts)> {
    let mut rows: Vec<_> = table.iter().collect();
    rows.sort_by_key(|(_, counts)| std::cmp::Reverse(counts.total()));
    rows
}

impl Totals {
    /// Call it for every record, even one that is not added: a guard's start may lie before the
    /// period that is counted.
    pub fn note_tier(&mut self, record: &Record) {
        match &record.event {
            Event::Start { tier, .. } => {
                let reports = *tier == Tier::Ebpf.to_string();
                self.reporting.insert(record.writer.clone(), reports);
            }
            Event::Stop => drop(self.reporting.remove(&record.writer)),
            _ => {}
        }
    }

    pub fn add(&mut self, record: &Record) {
        // A sandbox on the Landlock tier reports a few denials, and misses the rest.
        let is_denial = matches!(record.event, Event::Kernel { .. });
        let reports = (self.reporting.get(&record.writer).copied()).or(is_denial.then_some(true));
        self.kernel_denials_recorded = self.kernel_denials_recorded.max(reports);
        self.misses_kernel_denials |= reports == Some(false);
        let time = record.timestamp();
        self.first.get_or_insert_with(|| time.clone());
        self.last = Some(time);
        match &record.event {
            event if event.is_chatter() => {}
            Event::Call(call) if call.decision != Decision::Ask => self.add_call(call),
            Event::Kernel { denial, link, .. } if !denial.passive => {
                let decision = if denial.enforced {
                    Decision::Deny
                } else {
                    Decision::Observe
                };
                counts_of(&mut self.by_operation, &denial.operation).add(decision, denial.count);
                let enforced = if denial.enforced { denial.count } else { 0 };
                self.kernel_denials = self.kernel_denials.saturating_add(enforced);
                if *link == Link::NoCall {
                    let alone = &mut self.kernel_denials_with_no_call;
                    *alone = alone.saturating_add(enforced);
                }
            }
            Event::Patch { patch, .. } => {
                self.patches = self.patches.saturating_add(patch.count);
                let outside = &mut self.patches_outside_ranges;
                *outside = outside.saturating_add(patch.count * u64::from(patch.outside));
            }
            Event::Start { tier, .. } if *tier != Tier::Ebpf.to_string() => {
                self.starts_without_kernel_events += 1;
            }
            Event::Lost { count, .. } => self.lost_events = self.lost_events.saturating_add(*count),
            _ => {}
        }
        if record.event.is_denial() && record.event.concern() > Concern::Routine {
            if self.latest_denials.len() == LATEST_DENIALS {
                self.latest_denials.pop_front();
            }
            self.latest_denials.push_back(record.to_string());
        }
    }

    fn add_call(&mut self, call: &Call) {
        self.calls.add(call.decision, 1);
        let name = match call.kind {
            CallKind::Tool => &call.name,
            other => &format!("{} {}", other.word(), call.name),
        };
        counts_of(&mut self.by_tool, name).add(call.decision, 1);
        if let Some(rule) = &call.rule {
            counts_of(&mut self.by_rule, rule).add(call.decision, 1);
        }
    }
}
