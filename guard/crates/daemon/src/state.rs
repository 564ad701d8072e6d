//! What should be in force, and the order in which the kernel is brought to it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Bound;

use guard_common::lookup::Tables;
use guard_common::patches::{Image, LimitKey, MAX_LIMITS_PER_DOMAIN, WriteLimit};
use guard_common::sandbox::{Rule, RuleKey, Sandbox};
use guard_common::{Domain, DomainId, EntryKey, MAX_ENTRIES, Rights, SealKey, TargetEntry, seal};

use crate::identity::Identity;
use crate::kernel::{Change, Hooks, Kernel, Outcome};
use crate::ranges::Limit;
use crate::record::{FileSeal, Record};
use crate::table::Table;
use guard_host::ebpf::protocol::{Cause, Refusal};

const MAX_ENTRIES_PER_USER: usize = 4096;
/// How many of a domain's targets can have ranges or a cap.
const MAX_LIMITED_TARGETS: usize = 16;
/// How long the programs stay attached for a domain that is about to be made, or for the next.
const LINGER_NS: u64 = 2_000_000_000;

/// The wanted state of every domain, and the only writer of the maps, links and records.
///
/// Callers change records and entries, and the other maps follow from those. Nothing reaches the
/// kernel until [`Self::reconcile`], which leaves each step that fails pending for the next call.
/// A change that takes access away is simply made, and so is tried until it holds. A change that
/// gives access goes through [`Self::transaction`], and so holds whole or not at all.
pub(crate) struct State {
    records: Table<DomainId, Record>,
    domains: Table<DomainId, Domain>,
    cgroups: Table<u64, DomainId>,
    entries: Table<EntryKey, TargetEntry>,
    seals: Table<SealKey, u32>,
    sandboxes: Table<DomainId, Sandbox>,
    rules: Table<RuleKey, Rule>,
    limits: Table<LimitKey, WriteLimit>,
    journals: Table<DomainId, u32>,
    host_seals: BTreeSet<FileSeal>,
    /// The seals, the limits and the heirs' entries have to be worked out again.
    is_stale: bool,
    /// Released domains whose files are still kept from signalling.
    released: BTreeSet<DomainId>,
    /// What is attached at least and at most. They differ after a step that failed half-way.
    attached: (Hooks, Hooks),
    linger_until_ns: u64,
    /// No open entry expires earlier.
    next_expiry_ns: u64,
    /// Entries that have lost control, with the cause, until their traces are being ended.
    withdrawals: Vec<(EntryKey, &'static str)>,
    /// What the transaction under way has replaced.
    undo: Option<Undo>,
}

#[derive(Default)]
struct Undo {
    records: BTreeMap<DomainId, Option<Record>>,
    entries: BTreeMap<EntryKey, Option<TargetEntry>>,
}

impl State {
    /// Picks up whatever an earlier daemon left. Every program that it used must be attached.
    ///
    /// A domain without a record cannot be managed, and is left in force.
    pub fn recover(kernel: &dyn Kernel) -> io::Result<Self> {
        let found = kernel.read()?;
        let against_all = found
            .seals
            .iter()
            .filter(|(key, _)| key.domain == EntryKey::ANY_DOMAIN);
        let mut state = Self {
            host_seals: against_all
                .map(|(key, bits)| FileSeal::new(key.file, *bits, true))
                .collect(),
            records: Table::new(found.records.clone()),
            domains: Table::new(found.domains),
            cgroups: Table::new(found.cgroups),
            entries: Table::new(found.entries),
            seals: Table::new(found.seals),
            sandboxes: Table::new(found.sandboxes),
            rules: Table::new(found.rules),
            limits: Table::new(found.limits),
            journals: Table::new(found.journals),
            is_stale: true,
            released: BTreeSet::new(),
            attached: (Hooks::BASIC | Hooks::READS, Hooks::all()),
            linger_until_ns: kernel.now_ns() + LINGER_NS,
            next_expiry_ns: 0,
            withdrawals: Vec::new(),
            undo: None,
        };
        // A record is written before the kernel hears of its domain, and deleted after.
        for (id, record) in found.records {
            match state.domains.contains_key(&id) {
                true => state.put_record(record),
                false => state.remove_domain(id),
            }
        }
        Ok(state)
    }

    pub fn record(&self, id: DomainId) -> Outcome<&Record> {
        self.records.get(&id).ok_or_else(Refusal::ended)
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }

    pub fn put_record(&mut self, record: Record) {
        self.set_record(record.id, Some(record));
    }

    pub fn update(&mut self, id: DomainId, change: impl FnOnce(&mut Record)) -> Outcome<()> {
        let mut record = self.record(id)?.clone();
        change(&mut record);
        self.put_record(record);
        Ok(())
    }

    pub fn change_sandbox<T>(
        &mut self,
        id: DomainId,
        change: impl FnOnce(&mut crate::sandbox::Sandbox) -> T,
    ) -> Outcome<T> {
        let mut record = self.record(id)?.clone();
        let sandbox = record.sandbox.as_mut();
        let value =
            change(sandbox.ok_or_else(|| Cause::Invalid.with("the domain has no sandbox"))?);
        self.put_record(record);
        Ok(value)
    }

    pub fn set_limit(&mut self, id: DomainId, limit: Limit) -> Outcome<()> {
        self.update(id, |record| record.set_limit(limit))?;
        match self.record(id)?.limits.len() <= MAX_LIMITED_TARGETS {
            true => Ok(()),
            false => Err(Cause::Limit.with(format_args!(
                "at most {MAX_LIMITED_TARGETS} targets of a domain can have ranges or a cap; revoke one"
            ))),
        }
    }

    pub fn remove_domain(&mut self, id: DomainId) {
        self.set_record(id, None);
        let keys = self.entries_of(id).map(|(key, _)| *key).collect();
        self.entries.replace(keys, BTreeMap::new());
    }

    /// As [`Self::remove_domain`], for a domain whose processes run on.
    pub fn release(&mut self, id: DomainId) {
        self.remove_domain(id);
        self.released.insert(id);
    }

    fn set_record(&mut self, id: DomainId, record: Option<Record>) {
        self.domains
            .set(id, record.as_ref().map(Record::for_the_kernel));
        let old = self.cgroups.iter().filter(|(_, domain)| **domain == id);
        let new = record.iter().map(|record| (record.cgroup_id, id));
        self.cgroups
            .replace(old.map(|(cgroup, _)| *cgroup).collect(), new.collect());
        self.set_sandbox(id, record.as_ref());
        (self.journals).set(id, record.as_ref().and_then(|it| it.journal.then_some(1)));
        let old = self.records.set(id, record);
        self.is_stale |= old.as_ref().map(|old| (&old.seals, &old.limits))
            != self.records.get(&id).map(|new| (&new.seals, &new.limits));
        if let Some(undo) = &mut self.undo {
            undo.records.entry(id).or_insert(old);
        }
    }

    fn set_sandbox(&mut self, id: DomainId, record: Option<&Record>) {
        let sandbox = record.and_then(|record| record.sandbox.as_ref());
        let settings = record.zip(sandbox).map(|(record, sandbox)| Sandbox {
            is_container: match (sandbox.is_container, &record.adopted) {
                (false, _) => 0,
                (true, Some(_)) => Sandbox::ADOPTED_CONTAINER,
                (true, None) => Sandbox::LAUNCHED_CONTAINER,
            },
            maker: record.lineage(),
        });
        self.sandboxes.set(id, settings);
        let mut rules = BTreeMap::new();
        if let Some((record, sandbox)) = record.zip(sandbox) {
            sandbox.lower(id, &mut rules);
            let (key, bits) = (|it: Identity| RuleKey::guard(it.pid, it.started), id);
            rules.extend(record.guard.map(|guard| {
                (
                    key(guard),
                    Rule {
                        bits,
                        ..Rule::default()
                    },
                )
            }));
        }
        let of = |domain| {
            let later = self
                .rules
                .range(RuleKey::new(domain, 0, Default::default())..);
            later.take_while(move |(key, _)| key.domain == domain)
        };
        let guards = of(EntryKey::ANY_DOMAIN).filter(|(_, rule)| rule.bits == id);
        let old = of(id).chain(guards).map(|(key, _)| *key).collect();
        self.rules.replace(old, rules);
    }

    /// Whether the kernel has yet to hear of a change to the domain's settings or its cgroup.
    pub fn is_domain_pending(&self, id: DomainId) -> bool {
        let cgroup = self.domains.get(&id).map(|domain| domain.cgroup);
        self.domains.is_pending(&id)
            || cgroup.is_some_and(|cgroup| self.cgroups.is_pending(&cgroup))
    }

    pub fn set_host_seals(&mut self, seals: BTreeSet<FileSeal>) {
        self.is_stale |= self.host_seals != seals;
        self.host_seals = seals;
    }

    pub fn entry(&self, key: &EntryKey) -> Option<&TargetEntry> {
        self.entries.get(key)
    }

    pub fn is_entry_pending(&self, key: &EntryKey) -> bool {
        self.entries.is_pending(key)
    }

    /// Those of all domains that come after `key`.
    pub fn entries_after(&self, key: EntryKey) -> impl Iterator<Item = (&EntryKey, &TargetEntry)> {
        let later = self.entries.range((Bound::Excluded(key), Bound::Unbounded));
        later.filter(|(key, _)| key.domain != EntryKey::ANY_DOMAIN)
    }

    pub fn entries_of(&self, domain: DomainId) -> impl Iterator<Item = (&EntryKey, &TargetEntry)> {
        let from = EntryKey {
            domain,
            ..EntryKey::default()
        };
        self.entries
            .range(from..)
            .take_while(move |(key, _)| key.domain == domain)
    }

    /// Adds or replaces an entry, within the stated limits.
    pub fn open(&mut self, key: EntryKey, entry: TargetEntry) -> Outcome<()> {
        let owner = self.record(key.domain)?.owner;
        let owned = self
            .records()
            .filter(|record| owner != 0 && record.owner == owner);
        let owned = owned.flat_map(|record| self.entries_of(record.id));
        let (is_new, owned) = (self.entry(&key).is_none(), owned.count());
        match is_new {
            true if self.entries.len() >= MAX_ENTRIES => Err(Cause::Limit.with(format_args!(
                "the host has its most entries, {MAX_ENTRIES}; revoke some"
            ))),
            true if owned >= MAX_ENTRIES_PER_USER => Err(Cause::Limit.with(format_args!(
                "you have a user's most entries, {MAX_ENTRIES_PER_USER}; revoke some"
            ))),
            _ => Ok(()),
        }?;
        let controls = |entry: TargetEntry| entry.rights.contains(Rights::CONTROL);
        if self.put_entry(key, entry).is_some_and(controls) && !controls(entry) {
            self.withdrawals.push((key, "control withdrawn"));
        }
        Ok(())
    }

    /// Takes an entry's rights away. It stays, and keeps its tracees held, until its traces end.
    pub fn close(&mut self, key: EntryKey, cause: &'static str) {
        if let Some(entry) = self.entry(&key) {
            let rights = Rights::NONE;
            self.put_entry(key, TargetEntry { rights, ..*entry });
            self.withdrawals.push((key, cause));
        }
    }

    /// Closes the domain's entries that still have rights and that `picks` takes.
    pub fn close_where(
        &mut self,
        id: DomainId,
        cause: &'static str,
        picks: impl Fn(&EntryKey, &TargetEntry) -> bool,
    ) -> Vec<EntryKey> {
        let picked = self
            .entries_of(id)
            .filter(|(key, entry)| entry.rights != Rights::NONE && picks(key, entry));
        let keys: Vec<_> = picked.map(|(key, _)| *key).collect();
        keys.iter().for_each(|key| self.close(*key, cause));
        keys
    }

    pub fn close_expired(&mut self, now_ns: u64) {
        if now_ns >= self.next_expiry_ns {
            for id in self.records.keys().copied().collect::<Vec<_>>() {
                self.close_where(id, "expired", |_, entry| entry.expires_ns <= now_ns);
            }
            let expiries = self.entries.values().map(|entry| entry.expires_ns);
            self.next_expiry_ns = expiries
                .filter(|expiry| *expiry > now_ns)
                .min()
                .unwrap_or(u64::MAX);
        }
    }

    /// Removes a closed entry.
    pub fn remove_entry(&mut self, key: EntryKey) {
        let old = self.entries.set(key, None);
        self.is_stale |= key.kind == EntryKey::EXECUTABLE
            || old.is_some_and(|entry| entry.rights.contains(Rights::LIMITED));
    }

    pub fn take_withdrawals(&mut self) -> Vec<(EntryKey, &'static str)> {
        std::mem::take(&mut self.withdrawals)
    }

    fn put_entry(&mut self, key: EntryKey, entry: TargetEntry) -> Option<TargetEntry> {
        if let Some(record) = self
            .records
            .get(&key.domain)
            .filter(|record| record.never_had_target)
        {
            self.put_record(Record {
                never_had_target: false,
                ..record.clone()
            });
        }
        self.is_stale |= key.kind == EntryKey::EXECUTABLE;
        self.next_expiry_ns = self.next_expiry_ns.min(entry.expires_ns);
        let old = self.entries.set(key, Some(entry));
        let is_limited = |entry: TargetEntry| entry.rights.contains(Rights::LIMITED);
        self.is_stale |= is_limited(entry) || old.is_some_and(is_limited);
        if let Some(undo) = &mut self.undo {
            undo.entries.entry(key).or_insert(old);
        }
        old
    }

    /// Puts all that `change` does in force, or goes back to what was wanted before.
    pub fn transaction<T>(
        &mut self,
        kernel: &dyn Kernel,
        change: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Outcome<T> {
        self.undo = Some(Undo::default());
        let earlier_withdrawals = self.withdrawals.len();
        let outcome =
            change(self).and_then(|value| Ok(self.write_wanted(kernel).map(|()| value)?));
        let undo = self.undo.take().unwrap_or_default();
        if outcome.is_err() {
            self.withdrawals.truncate(earlier_withdrawals);
            self.roll_back(undo);
            // What fails here stays pending.
            let _ = self.reconcile(kernel);
        }
        outcome
    }

    fn roll_back(&mut self, undo: Undo) {
        for (id, record) in undo.records {
            match record {
                Some(record) => self.put_record(record),
                None => self.remove_domain(id),
            }
        }
        for (key, old) in undo.entries {
            // A debugger may have used what the kernel has been given.
            let given = self
                .entries
                .held(&key)
                .copied()
                .filter(|held| Some(*held) != old);
            match (old, given) {
                (None, None) => self.remove_entry(key),
                (None, Some(_)) => self.close(key, "the change that opened it failed"),
                (Some(old), given) => {
                    self.put_entry(key, old);
                    let controls = |entry: TargetEntry| entry.rights.contains(Rights::CONTROL);
                    if given.is_some_and(controls) && !controls(old) {
                        self.withdrawals.push((key, "control withdrawn"));
                    }
                }
            }
        }
    }

    /// Attaches the programs for a domain that is about to be made. They also identify files.
    pub fn attach(&mut self, kernel: &dyn Kernel) -> io::Result<()> {
        self.linger_until_ns = kernel.now_ns() + LINGER_NS;
        self.attach_at_least(kernel, Hooks::BASIC)
    }

    /// Reads the kernel again, so that the next [`Self::reconcile`] repairs any difference.
    pub fn compare(&mut self, kernel: &dyn Kernel) -> io::Result<()> {
        let actual = kernel.read()?;
        self.records.compare(actual.records);
        self.domains.compare(actual.domains);
        self.cgroups.compare(actual.cgroups);
        self.entries.compare(actual.entries);
        self.seals.compare(actual.seals);
        self.sandboxes.compare(actual.sandboxes);
        self.rules.compare(actual.rules);
        self.limits.compare(actual.limits);
        self.journals.compare(actual.journals);
        Ok(())
    }

    /// Takes every pending step that can be taken, and gives a failure if any is left.
    pub fn reconcile(&mut self, kernel: &dyn Kernel) -> io::Result<()> {
        self.write_wanted(kernel).and(self.remove_unwanted(kernel))
    }

    /// Closed entries wait for nothing. Each other step needs those before it: a domain must not
    /// be known before its seals, nor a right be given before the program that takes it back.
    fn write_wanted(&mut self, kernel: &dyn Kernel) -> io::Result<()> {
        // A domain can hand a descriptor to any other that runs beside it.
        if self.needed_hooks().contains(Hooks::READS) {
            let clean = self.records().filter(|record| record.never_had_target);
            for mut record in clean.cloned().collect::<Vec<_>>() {
                record.never_had_target = false;
                self.put_record(record);
            }
        }
        self.derive();
        let put_entry = |key, entry: &_| kernel.write(Change::Entry(key, Some(entry)));
        let closed = self
            .entries
            .put(|entry| entry.rights == Rights::NONE, put_entry);
        self.attach_at_least(kernel, self.needed_hooks())?;
        self.records
            .put(|_| true, |_, record| kernel.write(Change::Save(record)))?;
        self.seals.put(
            |_| true,
            |key, bits| kernel.write(Change::Seal(key, Some(bits))),
        )?;
        // A folder must not be writable before its names are protected.
        let put_rule = |key, rule: &_| kernel.write(Change::Rule(key, Some(rule)));
        self.rules.put(|rule| rule.writes_until_ns == 0, put_rule)?;
        self.rules.put(|_| true, put_rule)?;
        self.sandboxes.put(
            |_| true,
            |id, sandbox| kernel.write(Change::Sandbox(id, Some(sandbox))),
        )?;
        // A limited entry gives no write where its limit is missing, so the old ones can go first.
        (self.limits).prune(|key, _| kernel.write(Change::Limit(key, None)))?;
        let put_limit = |key, limit: &_| kernel.write(Change::Limit(key, Some(limit)));
        self.limits.put(|_| true, put_limit)?;
        let put_journal = |id, own: &_| kernel.write(Change::Journal(id, Some(own)));
        self.journals.put(|_| true, put_journal)?;
        self.domains.put(
            |_| true,
            |id, domain| kernel.write(Change::Domain(id, Some(domain))),
        )?;
        self.cgroups.put(
            |_| true,
            |cgroup, id| kernel.write(Change::Cgroup(cgroup, Some(id))),
        )?;
        closed.and(
            self.entries
                .put(|entry| entry.rights != Rights::NONE, put_entry),
        )
    }

    /// The same order, backwards.
    fn remove_unwanted(&mut self, kernel: &dyn Kernel) -> io::Result<()> {
        self.entries
            .prune(|key, _| kernel.write(Change::Entry(key, None)))?;
        self.cgroups
            .prune(|cgroup, _| kernel.write(Change::Cgroup(cgroup, None)))?;
        self.domains
            .prune(|id, _| kernel.write(Change::Domain(id, None)))?;
        while let Some(id) = self.released.first() {
            kernel.write(Change::ForgetSignalOwners(*id))?;
            self.released.pop_first();
        }
        (self.journals).prune(|id, _| kernel.write(Change::Journal(id, None)))?;
        self.sandboxes
            .prune(|id, _| kernel.write(Change::Sandbox(id, None)))?;
        self.rules
            .prune(|key, _| kernel.write(Change::Rule(key, None)))?;
        self.seals
            .prune(|key, _| kernel.write(Change::Seal(key, None)))?;
        self.records
            .prune(|_, record| kernel.write(Change::Delete(record)))?;

        let (now, mut needed) = (kernel.now_ns(), self.needed_hooks());
        if !needed.is_empty() {
            self.linger_until_ns = now + LINGER_NS;
        } else if !self.attached.1.is_empty()
            && (now < self.linger_until_ns || kernel.has_signal_owners()?)
        {
            // A file that outlives its domain must go on signalling nobody.
            needed = Hooks::BASIC;
        }
        if !needed.contains(self.attached.1) {
            self.attached.0 &= needed;
            kernel.write(Change::DetachTo(needed))?;
            self.attached.1 &= needed;
        }
        Ok(())
    }

    fn needed_hooks(&self) -> Hooks {
        let needs = |id| match self.records.get(id) {
            Some(record) if !record.may_hold_stale_descriptors() => Hooks::BASIC,
            _ => Hooks::BASIC | Hooks::READS | Hooks::JOURNAL,
        };
        let sandbox = self.sandboxes.keys().next().map(|_| Hooks::SANDBOX);
        let journal = self.journals.keys().next().map(|_| Hooks::JOURNAL);
        (self.domains.keys().map(needs))
            .chain(sandbox)
            .chain(journal)
            .collect()
    }

    fn attach_at_least(&mut self, kernel: &dyn Kernel, hooks: Hooks) -> io::Result<()> {
        if !self.attached.0.contains(hooks) {
            self.attached.1 |= hooks;
            kernel.write(Change::Attach(hooks))?;
            self.attached.0 |= hooks;
        }
        Ok(())
    }

    /// Works out the seals, the limits, and which executables' children inherit a token.
    fn derive(&mut self) {
        if !std::mem::take(&mut self.is_stale) {
            return;
        }
        let mut seals = BTreeMap::new();
        let of_domains = self
            .records()
            .flat_map(|record| record.seals.iter().map(|sealed| (record.id, sealed)));
        let of_host = self
            .host_seals
            .iter()
            .map(|sealed| (EntryKey::ANY_DOMAIN, sealed));
        for (id, sealed) in of_domains.chain(of_host) {
            *seals.entry(sealed.key(id)).or_default() |= seal::with_kinds(sealed.bits);
        }
        self.seals
            .replace(self.seals.keys().copied().collect(), seals);

        let limited = self.records().filter(|record| !record.limits.is_empty());
        let limits = limited.flat_map(|record| {
            let entries = self.entries_of(record.id);
            let each = entries.filter_map(|(key, entry)| Some(record.limit_of(entry)?.lower(*key)));
            let mut each: Vec<_> = each.flatten().collect();
            // No entry loses its plain addresses or its cap to another's images.
            each.sort_by_key(|(key, _)| key.image != Image::default());
            each.into_iter().take(MAX_LIMITS_PER_DOMAIN)
        });
        let limits = limits.collect();
        (self.limits).replace(self.limits.keys().copied().collect(), limits);

        let domain = EntryKey::ANY_DOMAIN;
        let with_rules = self.records().filter(|record| !record.rules.is_empty());
        let heirs = with_rules
            .flat_map(|record| self.entries_of(record.id))
            .filter(|(key, entry)| key.kind == EntryKey::EXECUTABLE && entry.children != 0)
            .map(|(key, _)| (EntryKey { domain, ..*key }, TargetEntry::default()))
            .collect();
        let old = self.entries_of(domain).map(|(key, _)| *key).collect();
        self.entries.replace(old, heirs);
    }
}

impl Tables for State {
    fn has_domain(&self, domain: DomainId) -> bool {
        self.domains.contains_key(&domain)
    }

    fn domain_of_cgroup(&self, cgroup: u64) -> Option<DomainId> {
        self.cgroups.get(&cgroup).copied()
    }

    fn has_entry(&self, key: &EntryKey) -> bool {
        self.entries.contains_key(key)
    }

    fn seal(&self, key: &SealKey) -> u32 {
        self.seals.get(key).copied().unwrap_or(0)
    }
}
