//! The ranges and caps on writes through a domain's entries.
//!
//! The kernel knows only addresses. A range with a name is looked up once for each image of the
//! processes that its entry covers, and gives nothing in a process until then.

use guard_common::patches::{Image, LimitKey, MAX_RANGES, Span, WriteLimit};
use guard_common::{DomainId, EntryKey, Rights, TargetEntry};
use serde::{Deserialize, Serialize};

use guard_host::ebpf::protocol::{Cause, Refusal};
use guard_types::ranges::{Range, WriteLimits};

use crate::identity::Identity;

/// Part of a domain's record, and so a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Limit {
    pub holder: Holder,
    pub writes: WriteLimits,
    /// The user who set it, with whose rights its names are looked up.
    pub by: u32,
    pub images: Vec<Resolved>,
    /// Its processes have more images than there is room for, and the log has been told.
    #[serde(default)]
    pub is_crowded: bool,
}

/// The entries that a limit is for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Holder {
    /// Those of the policy's rule with this number.
    Rule(u32),
    /// The one that the operator made for this process.
    Process(Identity),
}

impl Holder {
    /// `None` for an entry with no limit.
    pub fn of(entry: &TargetEntry) -> Option<Self> {
        entry
            .rights
            .contains(Rights::LIMITED)
            .then(|| match entry.is_from_the_policy() {
                true => Self::Rule(entry.rule),
                false => Self::Process(Identity::in_entry(entry)),
            })
    }
}

/// Where a limit's ranges lie in the processes with one image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Resolved {
    pub stack_start: u64,
    pub code_end: u64,
    /// The start and the length of each.
    pub spans: Vec<(u64, u64)>,
    /// Why a range was not found. It is looked for again, since its module may yet be loaded.
    pub failure: Option<String>,
}

impl Resolved {
    pub fn image(&self) -> Image {
        Image {
            stack_start: self.stack_start,
            code_end: self.code_end,
        }
    }
}

/// Some ranges to be found in one process, with a user's rights.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Lookup {
    pub domain: DomainId,
    pub uid: u32,
    pub groups: Vec<u32>,
    pub process: Identity,
    pub image: Image,
    pub ranges: Vec<Range>,
}

impl Limit {
    /// `rights` are those that `by` gives with it.
    pub fn new(
        holder: Holder,
        writes: &WriteLimits,
        rights: Rights,
        by: u32,
    ) -> Result<Self, Refusal> {
        (writes.rights(Some(rights))).map_err(|why| Cause::Invalid.with(why))?;
        Ok(Self {
            holder,
            writes: writes.clone(),
            by,
            images: Vec::new(),
            is_crowded: false,
        })
    }

    /// What the kernel should hold for `entry`, starting with the limit for any image.
    pub fn lower(&self, entry: EntryKey) -> impl Iterator<Item = (LimitKey, WriteLimit)> {
        let fixed = self.writes.ranges.iter().filter_map(|range| match range {
            Range::Addresses(span) => Some((span.start, span.length)),
            _ => None,
        });
        let everywhere = self.writes.ranges.is_empty().then_some((0, u64::MAX));
        let any = (Image::default(), fixed.chain(everywhere).collect());
        let each = self.images.iter().map(|it| (it.image(), it.spans.clone()));
        std::iter::once(any).chain(each).map(move |(image, spans)| {
            let limit = WriteLimit {
                per_minute: self.writes.writes_per_minute.unwrap_or(0).into(),
                spans: joined(spans),
            };
            (LimitKey { entry, image }, limit)
        })
    }
}

/// The kernel wants a write inside one span, so those that touch become one.
fn joined(mut spans: Vec<(u64, u64)>) -> [Span; MAX_RANGES] {
    spans.sort_unstable();
    spans.dedup_by(|(start, length), (earlier, earlier_length)| {
        let touches = *start - *earlier <= *earlier_length;
        if touches {
            *earlier_length = (*start - *earlier)
                .saturating_add(*length)
                .max(*earlier_length);
        }
        touches
    });
    let mut spans = spans
        .into_iter()
        .map(|(start, length)| Span { start, length });
    std::array::from_fn(|_| spans.next().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    #[test]
    fn ranges_that_touch_or_overlap_are_joined_and_no_others() {
        let spans = super::joined(vec![(41, 4), (16, 16), (32, 8), (18, 2)]);
        let spans = spans.map(|span| (span.start, span.length));
        assert_eq!(spans[..3], [(16, 24), (41, 4), (0, 0)]);
    }
}
