//! The maps. All but `LENT_COPIES` are pinned, and every generation of the programs shares them.

// The attribute exports each map under its name.
#![allow(unsafe_code)]

use aya_ebpf::btf_maps::RingBuf;
use aya_ebpf::macros::btf_map;
use guard_common::{
    Domain, DomainId, Entry, EntryKey, Event, FileFacts, Hold, Ledger, MOST_DOMAINS, MOST_ENTRIES,
    MOST_SEALS, Marks, SealKey,
};

use crate::sys::{Cache, Table, TaskStorage};

/// The domain that a process belongs to. Like marks and holds, it is kept on the first thread.
#[btf_map]
pub static LABELS: TaskStorage<DomainId> = TaskStorage::new();
#[btf_map]
pub static MARKS: TaskStorage<Marks> = TaskStorage::new();
#[btf_map]
pub static HOLDS: TaskStorage<Hold> = TaskStorage::new();
/// Non-zero from when a thread follows a link in /proc until the ptrace check of that link.
#[btf_map]
pub static FOLLOWING: TaskStorage<u64> = TaskStorage::new();
/// Where the daemon gets its answer to `IDENTIFY_FILE`. No other process has a slot.
#[btf_map]
pub static ANSWERS: TaskStorage<FileFacts> = TaskStorage::new();

/// A label counts only while its domain is here.
#[btf_map]
pub static DOMAINS: Table<DomainId, Domain, MOST_DOMAINS> = Table::new();
#[btf_map]
pub static LEDGERS: Table<DomainId, Ledger, MOST_DOMAINS> = Table::new();
#[btf_map]
pub static CGROUPS: Table<u64, DomainId, MOST_DOMAINS> = Table::new();
#[btf_map]
pub static ENTRIES: Table<EntryKey, Entry, MOST_ENTRIES> = Table::new();
#[btf_map]
pub static SEALS: Table<SealKey, u32, MOST_SEALS> = Table::new();

/// A right that a domain has used on a process.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Reach {
    pub domain: DomainId,
    pub started: u64,
    pub pid: u32,
    pub rights: u32,
}

/// The entry that gave it, for checking open descriptors again. What is forgotten is refused.
#[btf_map]
pub static REACHES: Cache<Reach, EntryKey, MOST_ENTRIES> = Cache::new();
/// By its address, each open file whose signals a domain has arranged.
#[btf_map]
pub static SIGNAL_OWNERS: Table<u64, DomainId, 65_536> = Table::new();
/// Credentials that an overlay copied from its mounter's. The value repeats the address, as a
/// full cache can give a slot to another key while it is being read.
#[btf_map]
pub static LENT_COPIES: Cache<u64, u64, 4096> = Cache::new();

#[btf_map]
pub static EVENTS: RingBuf<Event, { 1 << 20 }> = RingBuf::new();
