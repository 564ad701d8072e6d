//! The latest edits to counters, in a file that guards append to without a lock.
//!
//! The file is a row of 32-byte records, so none straddles a page, and a full disk or a killed
//! writer tears none. In little-endian order:
//!
//! | bytes | field |
//! |---|---|
//! | 4 | CRC-32 of the rest |
//! | 2 | the position at which the writer expected the record |
//! | 2 | the counter's number, or [`HEADER`] or [`SEAL`] |
//! | 8 each | expiry, amount and holder (0 for none); a header has the journal's id as its amount |

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::counter_store::Change;
use crate::database::{is_at, report_loss};
use crate::error::Error;
use crate::tallies::Tallies;
use guard_policy::limits::{Amount, Now, Tally};

const RECORD: usize = 32;
const HEADER: u16 = u16::MAX;
/// Ends the journal, wherever it lands. Whatever follows is void.
const SEAL: u16 = u16::MAX - 1;

/// A journal with this many records, 1 MiB, takes no more.
const MAX_RECORDS: usize = 1 << 15;
/// How many records of other guards the runtime's thread reads for one call.
const MAX_BACKLOG: usize = 1024;
/// How many races in a row the runtime's thread may lose before it leaves a call to the worker.
const MAX_RACES: usize = 4;

/// An open journal, and its counters as of the last record read.
///
/// An update is a compare-and-swap. A guard reads to the end, decides, and appends its edits,
/// each marked with the position that it should get. The kernel puts appends in one order, and a
/// record that another guard has displaced is void to every reader, so the writer starts again.
/// Nobody holds a lock, so a stopped guard delays no other. The edits are in the page cache
/// before the call is forwarded, so they outlive the guard. Nothing is mapped, so a full disk or
/// a truncated file is an error and not a signal.
pub struct Journal {
    pub id: u64,
    file: File,
    path: PathBuf,
    /// How many records have been read.
    position: usize,
    /// Each key's index in `tallies`.
    numbers: HashMap<Arc<str>, u16>,
    tallies: Tallies,
    /// Kept between updates, to spare allocations.
    scratch: (Vec<u16>, Vec<Tally>, Vec<u8>),
}

impl Journal {
    /// Puts an empty journal in the place of whatever is at `path`.
    pub fn create(path: &Path, id: u64) -> io::Result<()> {
        // A failure shows in the next line.
        drop(std::fs::remove_file(path));
        let mut options = File::options();
        let mut file = options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)?;
        file.write_all(&marker(HEADER, id))
    }

    /// `None` if the journal `id` is no longer at `path`. One without a header is damaged, unless
    /// the machine has `rebooted`: a power cut can come before the header is on the disk.
    pub fn open(path: &Path, id: u64, rebooted: bool) -> Result<Option<Self>, Error> {
        let headless = || match rebooted {
            true => Ok(None),
            false => Err(Error::damaged(path.display(), "it has no header")),
        };
        let mut header = [0; RECORD];
        let opened = File::options().read(true).append(true).open(path);
        let file = match opened.and_then(|file| file.read_exact_at(&mut header, 0).map(|()| file)) {
            Ok(file) => file,
            Err(error) => match error.kind() {
                io::ErrorKind::NotFound => return Ok(None),
                io::ErrorKind::UnexpectedEof => return headless(),
                _ => return Err(Error::unavailable(path.display(), error)),
            },
        };
        if decode(&header, path)?.is_none() {
            return headless();
        }
        Ok((header == marker(HEADER, id)).then(|| Self {
            id,
            file,
            path: path.to_owned(),
            position: 1,
            numbers: HashMap::new(),
            tallies: Tallies::default(),
            scratch: Default::default(),
        }))
    }

    /// How many counters it has, which is also the next one's number.
    pub fn counters(&self) -> usize {
        self.tallies.len()
    }

    pub fn has(&self, key: &str) -> bool {
        self.numbers.contains_key(key)
    }

    /// Adds the next counter, as it was before its first record. Only one with a `key` can be
    /// updated: the others belong to another `--state-prefix`.
    pub fn add(&mut self, key: Option<&str>, tally: Tally) {
        let number = u16::try_from(self.tallies.len()).ok().filter(|n| *n < SEAL);
        self.numbers.extend(key.map(Arc::from).zip(number));
        self.tallies.push(tally);
    }

    pub fn is_in_place(&self) -> bool {
        is_at(&self.file, &self.path)
    }

    /// Applies `change`, unless that needs the database or others keep winning the race.
    pub fn try_update(
        &mut self,
        keys: &[Arc<str>],
        now: impl Fn() -> Now,
        change: &mut Change<'_>,
    ) -> Result<bool, Error> {
        for _ in 0..MAX_RACES {
            if !keys.iter().all(|key| self.has(key)) || !self.catch_up(MAX_BACKLOG)? {
                break;
            }
            if self.swap(keys, now(), change)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Reads the new records, if there are at most `backlog`. Says whether the journal can then
    /// be appended to: it is not sealed, full or cut short, and names no counter that is not added.
    pub fn catch_up(&mut self, backlog: usize) -> Result<bool, Error> {
        let length = self.file.seek(SeekFrom::End(0));
        let length = length.map_err(|cause| self.unavailable(cause))? as usize;
        let start = self.position * RECORD;
        let unread = length.checked_sub(start);
        let Some(unread) = unread.filter(|bytes| bytes / RECORD <= backlog) else {
            return Ok(false);
        };
        // Those who raced to fill it leave a few records more. Far more can only be damage.
        let mut bytes = vec![0; unread.min(2 * MAX_RECORDS * RECORD)];
        (self.file.read_exact_at(&mut bytes, start as u64))
            .map_err(|cause| self.unavailable(cause))?;
        let (records, torn) = bytes.as_chunks::<RECORD>();
        for record in records {
            match decode(record, &self.path)? {
                Some((_, SEAL, _)) => return Ok(false),
                Some((position, number, edit)) if usize::from(position) == self.position => {
                    let is_added = self.tallies.replay(number.into(), edit);
                    if !is_added {
                        return Ok(false);
                    }
                }
                _ => {}
            }
            self.position += 1;
        }
        match torn {
            [] => Ok(self.position < MAX_RECORDS),
            _ => Err(Error::damaged(self.path.display(), "it ends in mid-record")),
        }
    }

    /// Ends the journal for every guard. Returns its final tallies.
    pub fn seal(mut self) -> Result<Tallies, Error> {
        let length = self.file.seek(SeekFrom::End(0));
        if length.is_ok_and(|length| (length as usize) < self.position * RECORD) {
            discard(&self.path);
            return Ok(self.tallies);
        }
        // Damage is found before anything is written, so that the file is left as it is.
        self.catch_up(usize::MAX)?;
        (self.file.write_all(&marker(SEAL, 0))).map_err(|cause| self.unavailable(cause))?;
        self.catch_up(usize::MAX)?;
        Ok(self.tallies)
    }

    /// Runs `change` and appends its edits. Says whether they count.
    fn swap(
        &mut self,
        keys: &[Arc<str>],
        now: Now,
        change: &mut Change<'_>,
    ) -> Result<bool, Error> {
        let (numbers, tallies, bytes) = &mut self.scratch;
        numbers.extend(keys.iter().filter_map(|key| self.numbers.get(key)));
        let taken = |number: &u16| self.tallies.take(usize::from(*number));
        tallies.extend(numbers.iter().map(taken));
        change(now, tallies);
        bytes.clear();
        for (number, tally) in numbers.iter().zip(&*tallies) {
            for edit in tally.edits() {
                let position = self.position + bytes.len() / RECORD;
                bytes.extend(encode(position as u16, *number, edit));
            }
        }
        let end = self.position * RECORD + bytes.len();
        let won = append(&mut self.file, bytes, end as u64);
        for (number, mut tally) in numbers.drain(..).zip(tallies.drain(..)) {
            match won {
                Ok(true) => tally.commit(),
                _ => tally.roll_back(),
            }
            self.tallies.put_back(number.into(), tally);
        }
        self.tallies.trim();
        if matches!(won, Ok(true)) {
            self.position = end / RECORD;
        }
        won.map_err(|cause| self.unavailable(cause))
    }

    fn unavailable(&self, cause: io::Error) -> Error {
        Error::unavailable(self.path.display(), cause)
    }
}

/// Gives up a journal that cannot be sealed. Guards that have it open stop when it is gone.
pub fn discard(path: &Path) {
    report_loss(path);
    drop(std::fs::remove_file(path));
}

/// Says whether `bytes` came to end at `end`. It is one `write`, so that nothing gets in between.
fn append(file: &mut File, bytes: &[u8], end: u64) -> io::Result<bool> {
    if bytes.is_empty() {
        return Ok(true);
    }
    if file.write(bytes)? < bytes.len() {
        return Err(io::ErrorKind::StorageFull.into());
    }
    Ok(file.stream_position()? == end)
}

fn marker(kind: u16, amount: u64) -> [u8; RECORD] {
    let fields = Amount {
        expires: 0,
        amount,
        holder: None,
    };
    encode(0, kind, fields)
}

fn encode(position: u16, number: u16, edit: Amount) -> [u8; RECORD] {
    let mut record = [0; RECORD];
    record[4..6].copy_from_slice(&position.to_le_bytes());
    record[6..8].copy_from_slice(&number.to_le_bytes());
    let words = [edit.expires, edit.amount, edit.holder.unwrap_or(0)];
    record[8..].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    let checksum = crc32fast::hash(&record[4..]);
    record[..4].copy_from_slice(&checksum.to_le_bytes());
    record
}

/// `None` for zeros, which is what a power cut leaves of a page that was not written.
fn decode(record: &[u8; RECORD], path: &Path) -> Result<Option<(u16, u16, Amount)>, Error> {
    if *record == [0; RECORD] {
        return Ok(None);
    }
    if record[..4] != crc32fast::hash(&record[4..]).to_le_bytes() {
        return Err(Error::damaged(path.display(), "a checksum is wrong"));
    }
    let half = |at: usize| u16::from_le_bytes([record[at], record[at + 1]]);
    let word = |index: usize| u64::from_le_bytes(record.as_chunks().0[index]);
    let edit = Amount {
        expires: word(1),
        amount: word(2),
        holder: Some(word(3)).filter(|holder| *holder != 0),
    };
    Ok(Some((half(4), half(6), edit)))
}
