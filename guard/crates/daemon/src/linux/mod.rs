//! The real host behind [`Kernel`].

mod background;
mod btf;
mod container_names;
mod exposure;
mod files;
mod maps;
mod memory;
mod paths;
mod process;
mod programs;
mod records;
mod selectors;
pub(crate) mod support;

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use aya::maps::{Map, MapData, RingBuf};
use guard_common::patches::{LimitKey, PatchEvent, Route, WriteTimes};
use guard_common::sandbox::PathDenial;
use guard_common::{Counts, DomainId, FileFacts};
use nix::time::{ClockId, clock_gettime};
use tokio::net::unix::UCred;

use self::container_names::ContainerNames;
use self::files::Files;
use self::maps::Maps;
use self::memory::Memory;
use self::paths::Paths;
pub(crate) use self::programs::{Generation, map_pin};
use self::selectors::Cgroups;
use crate::kernel::{
    CgroupFacts, Change, Contents, Control, Hooks, HostFiles, Kernel, Outcome, Peer, Process,
    Programs, Report, Search,
};
use crate::leftovers::{Cleanup, Leftovers};
use crate::patches;
use crate::ranges::{Lookup, Resolved};
use crate::record::{Record, nanoseconds};
use guard_host::Member;
use guard_host::ebpf::cgroup::Cgroup;
use guard_host::ebpf::enclosures;
use guard_host::sandbox::limits;
use guard_host::sys::bpf::{decode, new_counter};
use guard_types::sandbox::Limits;
use guard_types::scope::Selector;

pub(crate) struct Linux {
    generation: RefCell<Generation>,
    maps: Arc<Maps>,
    ring: RefCell<RingBuf<MapData>>,
    /// What was taken from the ring buffer for the self-test's sake.
    set_aside: RefCell<VecDeque<Report>>,
    /// The routes whose writes the self-test did not see.
    unrecorded: RefCell<Vec<Route>>,
    memory: RefCell<Memory>,
    cgroups: RefCell<Cgroups>,
    containers: RefCell<ContainerNames>,
    files: RefCell<Files>,
    paths: RefCell<Paths>,
    /// One for each domain, however often its guard asks.
    counters: RefCell<BTreeMap<DomainId, OwnedFd>>,
}

impl Linux {
    /// Loads this release's programs unless they are pinned, and attaches all that can be in use.
    pub fn attach(state_dir: Option<&std::path::Path>) -> anyhow::Result<Self> {
        let generation = RefCell::new(Generation::load()?);
        let ring = RingBuf::try_from(Map::RingBuf(MapData::from_pin(map_pin("EVENTS"))?))?;
        let linux = Self {
            generation,
            maps: Arc::new(Maps::open()?),
            ring: RefCell::new(ring),
            set_aside: RefCell::default(),
            unrecorded: RefCell::default(),
            memory: RefCell::new(Memory::new()),
            cgroups: RefCell::default(),
            containers: RefCell::new(ContainerNames::new()),
            counters: RefCell::default(),
            paths: RefCell::default(),
            files: RefCell::new(Files::new(state_dir)?),
        };
        let mut hooks = Hooks::all();
        hooks.set(Hooks::SANDBOX, !linux.maps.sandboxes.items()?.is_empty());
        linux.write(Change::Attach(hooks - Hooks::JOURNAL))?;
        linux.generation.borrow_mut().try_journal();
        Ok(linux)
    }

    /// With no domain there is nothing to enforce, so nothing stays in the kernel.
    pub fn unpin_if_unused() -> io::Result<()> {
        match Generation::is_pinned() && Maps::open()?.domains.items()?.is_empty() {
            true => Generation::unpin(),
            false => Ok(()),
        }
    }

    pub fn program_ids(&self) -> Vec<u32> {
        self.generation.borrow().ids().collect()
    }

    /// Readable while denials wait.
    pub fn ring(&self) -> io::Result<OwnedFd> {
        self.ring.borrow().as_fd().try_clone_to_owned()
    }

    pub fn peers(&self) -> impl Fn(UCred) -> Outcome<Peer> + use<> {
        let maps = self.maps.clone();
        move |caller| process::peer(&maps, caller)
    }

    /// Fails unless the programs run.
    pub fn check_running(&self) -> io::Result<()> {
        self.maps
            .identify(std::fs::File::open("/")?.as_fd())
            .map(drop)
    }

    /// Makes room in the ring buffer, and loses nothing.
    pub fn set_reports_aside(&self) {
        // More than the buffer holds, so that only a storm ends it.
        let reports = std::iter::from_fn(|| self.next_in_ring()).take(16_384);
        self.set_aside.borrow_mut().extend(reports);
    }

    /// Finds out by which routes the journal saw the self-test's writes, as the domain `tested`.
    pub fn check_journal(&self, tested: DomainId) -> io::Result<()> {
        self.set_reports_aside();
        let mut missing = vec![Route::Mem, Route::Poke, Route::Vectors];
        for report in self.set_aside.borrow().iter() {
            if let Report::Patch(patch, bytes) = report
                && (patch.domain, &**bytes) == (tested, &patch.span.start.to_ne_bytes()[..])
            {
                missing.retain(|route| *route as u32 != patch.route);
            }
        }
        if missing.contains(&Route::Vectors) {
            // A probe that misreads this kernel's arguments must not have a write allowed.
            self.generation.borrow_mut().give_up_vectors()?;
        }
        self.unrecorded.replace(missing);
        Ok(())
    }

    fn next_in_ring(&self) -> Option<Report> {
        let mut ring = self.ring.borrow_mut();
        let bytes = ring.next()?;
        let patch = decode::<PatchEvent>(&bytes).filter(|it| Route::from_code(it.route).is_some());
        if let Some(patch) = patch {
            let new = bytes
                .iter()
                .skip(size_of::<PatchEvent>())
                .take(patch.kept as usize);
            return Some(Report::Patch(patch, new.copied().collect()));
        }
        let Some(denial) = decode::<PathDenial>(&bytes) else {
            return Some(Report::Denial(decode(&bytes)?, None));
        };
        Some(Report::Denial(
            denial.event,
            self.paths.borrow_mut().of(&denial),
        ))
    }

    fn apply(&self, change: Change<'_>) -> io::Result<()> {
        let maps = &self.maps;
        match change {
            Change::Attach(hooks) => {
                if !self.generation.borrow().has(Hooks::BASIC) && maps.domains.items()?.is_empty() {
                    maps.forget_what_needs_hooks(self.pids()?)?;
                }
                self.generation.borrow_mut().attach(hooks)
            }
            Change::DetachTo(hooks) => self.generation.borrow_mut().detach_to(hooks),
            Change::Save(record) => records::save(record),
            Change::Delete(record) => {
                if let Some(marker) = record.marker() {
                    // It has gone already, unless the domain was released.
                    let _ = marker.remove();
                } else if record.adopted.is_none()
                    && record.cgroup.id().ok() == Some(record.cgroup_id)
                {
                    // Failing costs only an empty folder.
                    let _ = self.control(&record.cgroup, Control::removal_of(record));
                }
                records::delete(record)
            }
            Change::Domain(id, Some(domain)) => {
                if maps.counts.get(&id)?.is_none() {
                    maps.counts.put(&id, &Counts::EMPTY)?;
                }
                maps.domains.put(&id, domain)
            }
            Change::Domain(id, None) => {
                self.counters.borrow_mut().remove(&id);
                maps.reported.remove(&id)?;
                maps.domains.remove(&id)?;
                maps.unrecorded.remove(&id)?;
                maps.counts.remove(&id)
            }
            Change::Cgroup(cgroup, id @ Some(_)) => {
                enclosures::publish(cgroup).and_then(|()| maps.cgroups.set(&cgroup, id))
            }
            Change::Cgroup(cgroup, None) => {
                (maps.cgroups.set(&cgroup, None)).and_then(|()| enclosures::withdraw(cgroup))
            }
            Change::Entry(key, entry) => maps.entries.set(&key, entry),
            Change::Seal(key, bits) => maps.seals.set(&key, bits),
            Change::Sandbox(id, sandbox) => maps.sandboxes.set(&id, sandbox),
            Change::Rule(key, rule) => maps.rules.set(&key, rule),
            Change::Limit(key, limit) => {
                let is_the_first = key == LimitKey::for_any_image(key.entry);
                match limit.filter(|limit| limit.per_minute != 0) {
                    Some(_) if maps.writes.get(&key.entry)?.is_none() => {
                        maps.writes.put(&key.entry, &WriteTimes::EMPTY)?
                    }
                    None if is_the_first => maps.writes.remove(&key.entry)?,
                    _ => {}
                }
                maps.limits.set(&key, limit)
            }
            Change::Journal(id, own) => maps.journals.set(&id, own),
            Change::ForgetSignalOwners(id) => {
                let mut owned = maps
                    .signal_owners
                    .items()?
                    .into_iter()
                    .filter(|(_, owner)| *owner == id);
                owned.try_for_each(|(file, _)| maps.signal_owners.remove(&file))
            }
        }
    }
}

fn boot_ns() -> u64 {
    clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(0, |now| nanoseconds(now.into()))
}

impl Kernel for Linux {
    fn now_ns(&self) -> u64 {
        boot_ns()
    }

    fn read(&self) -> io::Result<Contents> {
        let cgroups = self.maps.cgroups.items()?;
        // An earlier release published none.
        (cgroups.iter()).try_for_each(|(cgroup, _)| enclosures::publish(*cgroup))?;
        Ok(Contents {
            records: records::read_all()?,
            domains: self.maps.domains.items()?.into_iter().collect(),
            cgroups: cgroups.into_iter().collect(),
            entries: self.maps.entries.items()?.into_iter().collect(),
            seals: self.maps.seals.items()?.into_iter().collect(),
            sandboxes: self.maps.sandboxes.items()?.into_iter().collect(),
            rules: self.maps.rules.items()?.into_iter().collect(),
            limits: self.maps.limits.items()?.into_iter().collect(),
            journals: self.maps.journals.items()?.into_iter().collect(),
        })
    }

    fn write(&self, change: Change<'_>) -> io::Result<()> {
        let what = match change {
            Change::Attach(_) | Change::DetachTo(_) => "the attached programs",
            Change::Save(_) | Change::Delete(_) => "a domain's record",
            Change::Entry(..) | Change::Limit(..) => "the kernel's list of targets",
            Change::Seal(..) => "the kernel's list of protected files",
            Change::Sandbox(..) | Change::Rule(..) => "the kernel's rules for sandboxes",
            _ => "the kernel's list of domains",
        };
        self.apply(change)
            .map_err(|error| io::Error::other(format!("cannot change {what}: {error}")))
    }

    fn has_signal_owners(&self) -> io::Result<bool> {
        Ok(!self.maps.signal_owners.items()?.is_empty())
    }

    fn next_report(&self) -> Option<Report> {
        (self.set_aside.borrow_mut().pop_front()).or_else(|| self.next_in_ring())
    }

    fn lost_patches(&self, domain: DomainId) -> io::Result<u64> {
        Ok(self.maps.unrecorded.get(&domain)?.unwrap_or(0))
    }

    fn journal_skips(&self) -> u64 {
        self.generation.borrow().journal_skips()
    }

    fn lost_denials(&self, domain: DomainId) -> io::Result<u64> {
        Ok(self
            .maps
            .counts
            .get(&domain)?
            .map_or(0, |counts| counts.lost_events))
    }

    fn new_counter(&self, domain: DomainId) -> io::Result<OwnedFd> {
        if let Some(counter) = self.counters.borrow().get(&domain) {
            return counter.try_clone();
        }
        let counter = new_counter()?;
        self.maps.reported.put(&domain, &counter.as_raw_fd())?;
        self.counters
            .borrow_mut()
            .insert(domain, counter.try_clone()?);
        Ok(counter)
    }

    fn pids(&self) -> io::Result<Vec<u32>> {
        process::numbered("/proc")
    }

    fn process(&self, pid: u32) -> io::Result<Option<Box<dyn Process>>> {
        process::open(&self.maps, pid)
    }

    fn name(&self, pid: u32) -> Option<guard_os::process::Process> {
        guard_os::process::Process::with_pid(pid)
    }

    fn host_pid(&self, cgroup: &Cgroup, pid: u32) -> io::Result<Option<u32>> {
        process::host_pid(cgroup.pids(), pid)
    }

    fn cgroup_id(&self, cgroup: &Cgroup) -> Option<u64> {
        cgroup.id().ok()
    }

    fn cgroup_facts(&self, cgroup: &Cgroup) -> CgroupFacts {
        CgroupFacts {
            owner: cgroup.folder().metadata().ok().map(|folder| folder.uid()),
            is_frozen: cgroup.is_frozen(),
            has_halted: cgroup.has_halted(),
            is_empty: cgroup.is_empty(),
        }
    }

    fn cgroup_pids(&self, cgroup: &Cgroup) -> Vec<u32> {
        cgroup.pids()
    }

    fn members(&self, cgroup: &Cgroup) -> Vec<Member> {
        cgroup.members()
    }

    fn control(&self, cgroup: &Cgroup, control: Control) -> io::Result<()> {
        match control {
            Control::Create => cgroup.create(),
            Control::Provide => cgroup.provide(),
            Control::Add(pid) => cgroup.add(pid),
            Control::Freeze(frozen) => cgroup.set_frozen(frozen),
            Control::Kill => cgroup.kill(),
            Control::Dissolve => {
                for pid in cgroup.pids() {
                    // One that has ended is no obstacle, and the removal reports any other.
                    let _ = cgroup.parent().add(pid);
                }
                cgroup.set_frozen(false).and_then(|()| cgroup.remove())
            }
            Control::RemoveLimited => limits::remove(cgroup),
        }
    }

    fn create_limited(&self, caller: &Cgroup, name: &str, limits: &Limits) -> io::Result<Cgroup> {
        limits::create(caller, name, limits)
    }

    fn find_cgroup(&self, selector: &Selector, user: u32) -> Outcome<Option<Cgroup>> {
        (self.cgroups.borrow()).find(selector, user, &mut self.containers.borrow_mut())
    }

    fn forget_cgroups(&self) {
        self.cgroups.take();
    }

    fn find_programs(&self, search: &Search) -> Option<Programs> {
        self.files.borrow_mut().programs(&self.maps, search)
    }

    fn find_ranges(&self, lookup: &Lookup) -> Option<Resolved> {
        self.memory.borrow_mut().find_ranges(lookup)
    }

    fn clean_up(&self, job: &Cleanup) -> Option<Leftovers> {
        self.memory.borrow_mut().clean_up(&self.maps, job)
    }

    fn host_files(&self) -> Option<io::Result<HostFiles>> {
        self.files.borrow_mut().of_host(&self.maps, boot_ns())
    }

    fn exposure(&self, record: &Record, is_hidden: &dyn Fn(FileFacts) -> bool) -> Vec<String> {
        // The paths in a user's domain are that user's to choose, so root resolves none of them.
        let mut open = exposure::of(record, |path| {
            record.owner == 0 && self.maps.identify_path(path).is_ok_and(is_hidden)
        });
        open.extend(self.unrecorded.borrow().iter().map(|route| {
            format!(
                "writes by {} are not in the patch journal, as the self-test did not see one on \
                 this kernel. Give a target only the right `read` where that matters",
                patches::route(*route)
            )
        }));
        open
    }
}
