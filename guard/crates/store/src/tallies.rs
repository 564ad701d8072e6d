//! A journal's tallies in memory, packed while they are not in use.

use std::collections::VecDeque;

use guard_policy::limits::{Amount, Tally};

/// How many tallies stay ready for an update.
const MAX_UNPACKED: usize = 64;

/// Tallies by number.
///
/// A limit with the scope `session` has a tally for each session, and a full one takes about 9 KB
/// as a tree. So all but the last few to be unpacked are kept as bytes, at a tenth of that.
#[derive(Default)]
pub struct Tallies {
    slots: Vec<Slot>,
    /// The numbers of those that are unpacked, oldest first.
    unpacked: VecDeque<usize>,
}

enum Slot {
    Unpacked(Tally),
    Packed(Packed),
}

impl Tallies {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn push(&mut self, tally: Tally) {
        self.slots.push(Slot::Packed(tally.into()));
    }

    /// Makes an edit that is stored already, and unpacks nothing. False if there is no such tally.
    pub fn replay(&mut self, number: usize, edit: Amount) -> bool {
        match self.slots.get_mut(number) {
            Some(Slot::Unpacked(tally)) => drop(tally.replay(edit)),
            Some(Slot::Packed(packed)) => packed.push(edit),
            None => return false,
        }
        true
    }

    /// Lends out a tally, which must be given to [`Self::put_back`] before [`Self::trim`].
    pub fn take(&mut self, number: usize) -> Tally {
        let slot = std::mem::replace(&mut self.slots[number], Slot::Unpacked(Tally::default()));
        if matches!(slot, Slot::Packed(_)) {
            self.unpacked.push_back(number);
        }
        slot.into_tally()
    }

    /// `tally` has been committed or rolled back.
    pub fn put_back(&mut self, number: usize, tally: Tally) {
        self.slots[number] = Slot::Unpacked(tally);
    }

    /// Packs those beyond [`MAX_UNPACKED`].
    pub fn trim(&mut self) {
        while self.unpacked.len() > MAX_UNPACKED
            && let Some(oldest) = self.unpacked.pop_front()
        {
            self.slots[oldest] = Slot::Packed(self.take(oldest).into());
        }
    }

    /// All of them by number, unpacked one at a time.
    pub fn unpack(self) -> impl Iterator<Item = Tally> {
        self.slots.into_iter().map(Slot::into_tally)
    }
}

impl Slot {
    fn into_tally(self) -> Tally {
        match self {
            Self::Unpacked(tally) => tally,
            Self::Packed(packed) => packed.unpack(),
        }
    }
}

/// The edits that make a tally from an empty one. Each is three LEB128 numbers: the step from the
/// last expiry, the amount, and the holder, or 0 for none as in the journal.
#[derive(Default)]
struct Packed {
    bytes: Vec<u8>,
    last_expiry: u64,
}

impl Packed {
    fn push(&mut self, edit: Amount) {
        let step = edit.expires.wrapping_sub(self.last_expiry);
        self.last_expiry = edit.expires;
        for mut number in [step, edit.amount, edit.holder.unwrap_or(0)] {
            while number >= 0x80 {
                self.bytes.push(number as u8 | 0x80);
                number >>= 7;
            }
            self.bytes.push(number as u8);
        }
    }

    fn unpack(&self) -> Tally {
        let mut numbers = self
            .bytes
            .split_inclusive(|byte| *byte < 0x80)
            .map(|bytes| {
                (bytes.iter().rev()).fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f))
            });
        let (mut tally, mut expires) = (Tally::default(), 0_u64);
        while let (Some(step), Some(amount), Some(holder)) =
            (numbers.next(), numbers.next(), numbers.next())
        {
            expires = expires.wrapping_add(step);
            tally.replay(Amount {
                expires,
                amount,
                holder: (holder != 0).then_some(holder),
            });
        }
        tally
    }
}

impl From<Tally> for Packed {
    fn from(tally: Tally) -> Self {
        let mut packed = Self::default();
        for amount in Vec::from(tally) {
            packed.push(amount);
        }
        packed.bytes.shrink_to_fit();
        packed
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn edits() -> impl Strategy<Value = (usize, bool, Amount)> {
        let word = || prop_oneof![0..3_u64, 126..130_u64, Just(u64::MAX), any::<u64>()];
        let amount = (word(), word(), word()).prop_map(|(expires, amount, holder)| Amount {
            expires,
            amount,
            holder: (holder != 0).then_some(holder),
        });
        (0..2 * MAX_UNPACKED, any::<bool>(), amount)
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]

        #[test]
        fn packing_changes_no_tally(history in prop::collection::vec(edits(), 1000)) {
            let mut plain = vec![Tally::default(); 2 * MAX_UNPACKED];
            let mut tallies = Tallies::default();
            plain.iter().for_each(|tally| tallies.push(tally.clone()));
            for (number, is_own, edit) in history {
                plain[number].replay(edit);
                if is_own {
                    let mut tally = tallies.take(number);
                    tally.replay(edit);
                    tallies.put_back(number, tally);
                    tallies.trim();
                } else {
                    prop_assert!(tallies.replay(number, edit));
                }
            }
            let unpacked = tallies.slots.iter().filter(|slot| matches!(slot, Slot::Unpacked(_)));
            prop_assert_eq!(unpacked.count(), MAX_UNPACKED);
            let found: Vec<_> = tallies.unpack().collect();
            prop_assert_eq!(format!("{found:?}"), format!("{plain:?}"));
        }
    }
}
