//! Keeps the ranges that have names looked up, as their targets start, exec and load modules.

use std::collections::BTreeMap;

use guard_common::patches::{Image, MAX_LIMITS_PER_DOMAIN};
use guard_common::{DomainId, lookup};

use crate::events::Events;
use crate::identity::Identity;
use crate::kernel::{Kernel, Outcome, Process};
use crate::ranges::{Holder, Limit, Lookup, Resolved};
use crate::record::Record;
use crate::state::State;
use crate::targets::Ties;
use guard_host::KernelEvent;

const MAX_IMAGES: usize = 16;

/// `None` while it is being looked up.
pub(crate) fn resolve(
    kernel: &dyn Kernel,
    record: &Record,
    limit: &Limit,
    (image, process): (Image, Identity),
) -> Option<Resolved> {
    kernel.find_ranges(&Lookup {
        domain: record.id,
        uid: limit.by,
        groups: record.groups.clone(),
        process,
        image,
        ranges: limit.writes.ranges.clone(),
    })
}

/// Drops the limits that no entry can use, and brings the others in line with the processes that
/// run now. False while some image has yet to be looked up for the first time.
pub(crate) fn follow(
    kernel: &dyn Kernel,
    state: &mut State,
    events: &Events,
    id: DomainId,
) -> Outcome<bool> {
    let record = state.record(id)?;
    let (mut limits, mut is_done) = (record.limits.clone(), true);
    limits.retain(|limit| match limit.holder {
        Holder::Rule(number) => record.rules.iter().any(|rule| rule.number == number),
        holder => (state.entries_of(id)).any(|(_, entry)| Holder::of(entry) == Some(holder)),
    });
    // In the kernel each entry takes one place, and one more for each image.
    let holders = || state.entries_of(id).filter_map(|(_, it)| Holder::of(it));
    let entries_of = |limit: &Limit| holders().filter(|it| *it == limit.holder).count().max(1);
    let taken = limits.iter().map(|it| it.images.len() * entries_of(it));
    let mut taken = taken.sum::<usize>() + holders().count();
    for limit in limits.iter_mut().filter(|limit| limit.writes.has_names()) {
        let entries = entries_of(limit);
        taken -= limit.images.len() * entries;
        let most = MAX_IMAGES.min(MAX_LIMITS_PER_DOMAIN.saturating_sub(taken) / entries);
        let mut samples = Vec::from_iter(images_under(kernel, state, id, limit.holder)?);
        let is_crowded = samples.len() > most;
        if is_crowded && !limit.is_crowded {
            let text = format!(
                "named ranges stay closed in some of a target's {} programs, since there is room \
                 to find them in {most}; give addresses, or allow fewer processes",
                samples.len()
            );
            events.emit(record, KernelEvent::Notice(text));
        }
        limit.is_crowded = is_crowded;
        // A program that starts later takes no place from one that has it.
        samples.sort_by_key(|(image, _)| limit.images.iter().all(|it| it.image() != *image));
        samples.truncate(most);
        taken += samples.len() * entries;
        let mut images = Vec::new();
        for sample in samples {
            let known = limit.images.iter().find(|it| it.image() == sample.0);
            let is_whole = known.is_some_and(|it| it.failure.is_none());
            let found = (!is_whole)
                .then(|| resolve(kernel, record, limit, sample))
                .flatten();
            if let (None, Some(why)) = (known, found.as_ref().and_then(|it| it.failure.as_ref())) {
                events.emit(
                    record,
                    KernelEvent::Notice(format!("a range stays closed: {why}")),
                );
            }
            is_done &= known.is_some() || found.is_some();
            images.extend(found.or(known.cloned()));
        }
        limit.images = images;
    }
    if limits != record.limits {
        state.update(id, |record| record.limits = limits)?;
    }
    Ok(is_done)
}

/// One process for each image among those that the entries of `holder` cover.
fn images_under(
    kernel: &dyn Kernel,
    state: &State,
    id: DomainId,
    holder: Holder,
) -> Outcome<BTreeMap<Image, Identity>> {
    let mut entries = state.entries_of(id).map(|(_, entry)| entry);
    let pids = match entries.find(|entry| Holder::of(entry) == Some(holder)) {
        Some(entry) if entry.pid != 0 && entry.children == 0 => vec![entry.pid],
        Some(_) => kernel.pids()?,
        None => Vec::new(),
    };
    let is_covered = |process: &dyn Process| {
        let (ties, program) = (Ties::of(process).ok()?, process.program()?);
        let is_meant = |key| state.entry(&key).and_then(Holder::of) == Some(holder);
        lookup::keys_for(id, &ties, &program, is_meant).then_some(())
    };
    let mut images = BTreeMap::new();
    for process in kernel.open_all(pids) {
        let process = process?;
        if let Some(image) = is_covered(&*process).and_then(|()| process.image()) {
            images.entry(image).or_insert(process.identity());
        }
    }
    Ok(images)
}
