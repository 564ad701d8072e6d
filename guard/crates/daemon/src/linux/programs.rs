//! Loading the eBPF programs, and pinning them so that they outlive the daemon.
//!
//! An LSM link cannot be swapped. A new generation is attached beside the old one,
//! on the same maps, and the old one is unpinned only when the new one is whole.
//!
//! A generation's folder holds the links of what is attached. Its `programs` stay loaded
//! while they are detached, and its `maps` are those that no other generation shares.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::{
    CgroupAttachMode, CgroupSkb, CgroupSkbAttachType, CgroupSockAddr, CgroupSockAddrAttachType,
    FExit, KProbe, Lsm, ProbeKind, Program, ProgramError,
};
use aya::{Btf, Ebpf, EbpfLoader, VerifierLogLevel};
use guard_common::MAPS_VERSION;
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use sha2::{Digest, Sha256};

use super::btf::KernelTypes;
use crate::kernel::Hooks;
use guard_host::Unproven;
use guard_host::ebpf::PINS;
use guard_host::ebpf::cgroup::Cgroup;
use guard_host::sys::bpf::LayoutData;
use guard_os::state::create_private_dir;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../programs.bpf.o");

const BPF_FILESYSTEM: &str = "/sys/fs/bpf";
/// Hooks that a kernel may lack, because another does their work there or it has no keyrings.
const OPTIONAL_HOOKS: [&str; 5] = [
    "file_ioctl_compat",
    "inode_set_acl",
    "inode_remove_acl",
    "key_alloc",
    "key_permission",
];
/// How the names of the programs start that only a sandbox needs.
const FOR_A_SANDBOX: &str = "sandbox_";
/// The journal's programs, each with the function whose return it sees. A kernel may lack any.
const JOURNAL_EXITS: [(&str, &str); 5] = [
    ("journal_mem", "access_remote_vm"),
    ("journal_ptrace", "arch_ptrace"),
    ("journal_ptrace32", "compat_arch_ptrace"),
    ("journal_writev", "__x64_sys_process_vm_writev"),
    ("journal_writev32", "__ia32_sys_process_vm_writev"),
];
const FOR_THE_JOURNAL: &str = "journal_";
/// A kprobe, since the compiler gives its function a suffix, which leaves it out of BTF.
const VECTORS_PROBE: &str = "journal_vectors";
const VECTORS_FUNCTION: &str = "process_vm_rw_core";
const SUFFIXES: [&str; 4] = [".constprop.0", "", ".isra.0", ".constprop.0.isra.0"];
/// Only the programs that keep these up to date can rely on them.
const UNSHARED_MAPS: [&str; 3] = ["LENT_COPIES", "REPORTED", "VECTORS"];
/// How long the verifier may take over one program.
const PROGRAM_DEADLINE_US: u32 = 180_000_000;
/// How long the kernel may take to let go of a program's last link.
const DETACH_DEADLINE: Duration = Duration::from_secs(2);

/// Where the pinned map `name` is.
pub(crate) fn map_pin(name: &str) -> PathBuf {
    match UNSHARED_MAPS.contains(&name) {
        true => links_folder().join("maps").join(name),
        false => maps_folder().join(name),
    }
}

fn maps_folder() -> PathBuf {
    Path::new(PINS).join(format!("maps-v{MAPS_VERSION}"))
}

/// Exists while a sandbox may be in force. A release that knows no sandbox would retire its
/// programs, but takes this for maps of a newer format, and does not start.
fn sandbox_marker() -> PathBuf {
    Path::new(PINS).join(format!("maps-v{MAPS_VERSION}-with-sandboxes"))
}

fn links_folder() -> PathBuf {
    static DIGEST: LazyLock<String> = LazyLock::new(|| hex::encode(Sha256::digest(OBJECT)));
    Path::new(PINS).join(format!("links-{:.16}", *DIGEST))
}

/// This release's programs. Holding a link keeps it attached even if its pin is removed.
pub(crate) struct Generation(Vec<Hook>);

struct Hook {
    program: Program,
    among: Hooks,
    link: Option<FdLink>,
    link_pin: PathBuf,
}

impl Generation {
    /// Takes over the generation where it is pinned, and loads it otherwise.
    pub(super) fn load() -> Result<Self> {
        refuse_other_formats()?;
        if !Self::is_pinned() {
            pin(load()?)?;
        }
        let mut hooks = Vec::new();
        for entry in links_folder().join("programs").read_dir()? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let link_pin = links_folder().join(&name);
            let link = link_pin
                .exists()
                .then(|| PinnedLink::from_pin(&link_pin))
                .transpose()?;
            hooks.push(Hook {
                program: from_pin(&name)?,
                among: match &*name {
                    "file_permission" => Hooks::READS,
                    name if name.starts_with(FOR_A_SANDBOX) => Hooks::SANDBOX,
                    name if name.starts_with(FOR_THE_JOURNAL) => Hooks::JOURNAL,
                    _ => Hooks::BASIC,
                },
                link: link.map(FdLink::from),
                link_pin,
            });
        }
        Ok(Self(hooks))
    }

    pub(super) fn is_pinned() -> bool {
        links_folder().exists()
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = u32> {
        self.0
            .iter()
            .filter_map(|hook| Some(hook.program.info().ok()?.id()))
    }

    pub(super) fn has(&self, hooks: Hooks) -> bool {
        self.0
            .iter()
            .all(|hook| !hooks.contains(hook.among) || hook.link.is_some())
    }

    pub(super) fn attach(&mut self, hooks: Hooks) -> io::Result<()> {
        if hooks.contains(Hooks::SANDBOX) {
            create_private_dir(&sandbox_marker())?;
        }
        let mut wanted = self.0.iter_mut().filter(|hook| hooks.contains(hook.among));
        wanted.try_for_each(Hook::attach)
    }

    /// Attaches those of the journal's programs that this kernel takes, and forgets the others.
    pub(super) fn try_journal(&mut self) {
        self.0.retain_mut(|hook| {
            let warn = |error: &_| log::warn!("the patch journal lacks a program: {error}");
            hook.among != Hooks::JOURNAL || hook.attach().inspect_err(warn).is_ok()
        });
    }

    pub(super) fn give_up_vectors(&mut self) -> io::Result<()> {
        let mut probe = self
            .0
            .extract_if(.., |hook| hook.link_pin.ends_with(VECTORS_PROBE));
        probe.try_for_each(|mut hook| hook.detach())
    }

    /// A skipped kprobe is left out, since the end of its call counts it.
    pub(super) fn journal_skips(&self) -> u64 {
        let skips = |hook: &Hook| {
            let descriptor = hook.program.fd().ok()?.as_fd().as_raw_fd();
            let facts = std::fs::read_to_string(format!("/proc/self/fdinfo/{descriptor}")).ok()?;
            let count = facts
                .lines()
                .find_map(|line| line.strip_prefix("recursion_misses:"));
            count?.trim().parse::<u64>().ok()
        };
        let exits = self
            .0
            .iter()
            .filter(|hook| matches!(hook.program, Program::FExit(_)));
        exits.filter_map(skips).sum()
    }

    pub(super) fn detach_to(&mut self, hooks: Hooks) -> io::Result<()> {
        let mut unwanted = self.0.iter_mut().filter(|hook| !hooks.contains(hook.among));
        unwanted.try_for_each(Hook::detach)?;
        if !hooks.contains(Hooks::SANDBOX) && sandbox_marker().exists() {
            std::fs::remove_dir(sandbox_marker())?;
        }
        Ok(())
    }

    pub fn retire_older() -> io::Result<()> {
        let kept = [maps_folder(), links_folder(), sandbox_marker()];
        let mut older = entries(Path::new(PINS)).filter(|folder| !kept.contains(folder));
        older.try_for_each(std::fs::remove_dir_all)
    }

    /// Ends all enforcement. Links go first, so that no half of a generation is taken for whole.
    pub(super) fn unpin() -> io::Result<()> {
        std::fs::rename(links_folder(), unfinished("links"))?;
        std::fs::rename(maps_folder(), unfinished("maps"))?;
        std::fs::remove_dir_all(PINS)
    }
}

impl Hook {
    fn attach(&mut self) -> io::Result<()> {
        if self.link.is_some() {
            return Ok(());
        }
        let deadline = Instant::now() + DETACH_DEADLINE;
        // The kernel frees an unpinned link some time later, and refuses a second until then.
        let link = loop {
            match attach(&mut self.program) {
                Err(ProgramError::SyscallError(error))
                    if matches!(
                        error.io_error.raw_os_error(),
                        Some(libc::EBUSY | libc::EEXIST)
                    ) && Instant::now() < deadline =>
                {
                    std::thread::sleep(Duration::from_millis(5));
                }
                attached => break attached,
            }
        };
        let pinned = link
            .map_err(anyhow::Error::from)
            .and_then(|link| Ok(link.pin(&self.link_pin)?));
        let failed = |error| io::Error::other(format!("{}: {error:#}", self.link_pin.display()));
        self.link = Some(pinned.map_err(failed)?.into());
        Ok(())
    }

    fn detach(&mut self) -> io::Result<()> {
        if self.link_pin.exists() {
            std::fs::remove_file(&self.link_pin)?;
        }
        self.link = None;
        Ok(())
    }
}

fn from_pin(name: &str) -> Result<Program, ProgramError> {
    let pin = links_folder().join("programs").join(name);
    let on_connect = |kind| CgroupSockAddr::from_pin(&pin, kind).map(Program::CgroupSockAddr);
    let on_packets = |kind| CgroupSkb::from_pin(&pin, kind).map(Program::CgroupSkb);
    match name.strip_prefix(FOR_A_SANDBOX) {
        Some("connect4") => on_connect(CgroupSockAddrAttachType::Connect4),
        Some("connect6") => on_connect(CgroupSockAddrAttachType::Connect6),
        Some("ingress") => on_packets(CgroupSkbAttachType::Ingress),
        Some("egress") => on_packets(CgroupSkbAttachType::Egress),
        _ if name == VECTORS_PROBE => KProbe::from_pin(&pin, ProbeKind::Entry).map(Program::KProbe),
        _ if name.starts_with(FOR_THE_JOURNAL) => FExit::from_pin(&pin).map(Program::FExit),
        _ => Lsm::from_pin(&pin).map(Program::Lsm),
    }
}

/// A link to a cgroup takes no flag, and always runs beside other programs.
fn attach(program: &mut Program) -> Result<FdLink, ProgramError> {
    let root = || std::fs::File::open(Cgroup::root()?.folder());
    let unknown = || ProgramError::UnexpectedProgramType;
    match program {
        Program::Lsm(program) => {
            let link = program.attach()?;
            Ok(program.take_link(link)?.into())
        }
        Program::FExit(program) => {
            let link = program.attach()?;
            Ok(program.take_link(link)?.into())
        }
        Program::KProbe(program) => {
            let mut link = Err(unknown());
            for suffix in SUFFIXES {
                link = link.or_else(|_| program.attach(format!("{VECTORS_FUNCTION}{suffix}"), 0));
            }
            program.take_link(link?)?.try_into().map_err(|_| unknown())
        }
        Program::CgroupSockAddr(program) => {
            let link = program.attach(root()?, CgroupAttachMode::Single)?;
            program.take_link(link)?.try_into().map_err(|_| unknown())
        }
        Program::CgroupSkb(program) => {
            let direction = program.expected_attach_type().ok_or_else(unknown)?;
            let link = program.attach(root()?, direction, CgroupAttachMode::Single)?;
            program.take_link(link)?.try_into().map_err(|_| unknown())
        }
        _ => Err(unknown()),
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

/// A folder gets its real name only once it is whole. bpffs allows no dot in a name.
fn unfinished(kind: &str) -> PathBuf {
    Path::new(PINS).join(format!("unfinished-{kind}-{}", std::process::id()))
}

fn refuse_other_formats() -> Result<()> {
    let is_maps = |folder: &PathBuf| {
        folder
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"maps-v"))
    };
    let known = [maps_folder(), sandbox_marker()];
    match entries(Path::new(PINS)).find(|folder| is_maps(folder) && !known.contains(folder)) {
        None => Ok(()),
        Some(newer) => Err(anyhow!(Unproven::new(
            format_args!(
                "{} was pinned by a newer guard, and stays in force",
                newer.display()
            ),
            "Upgrade guard, or run `guard release --all` with the newer one",
        ))),
    }
}

/// Has the verifier accept every program. Until that is done, nothing on the host is changed.
fn load() -> Result<(Ebpf, Vec<String>)> {
    let types = KernelTypes::read()?;
    let layout = LayoutData(super::support::layout(&types)?);
    let pins: Vec<_> = entries(&maps_folder()).collect();
    let inherits_maps = u64::from(!pins.is_empty());
    let mut loader = EbpfLoader::new();
    loader
        .allow_unsupported_maps()
        .verifier_log_level(VerifierLogLevel::default());
    loader.override_global("LAYOUT", &layout, true);
    loader.override_global("MAY_HAVE_SIGNAL_OWNERS", &inherits_maps, true);
    for pin in &pins {
        if let Some(name) = pin.file_name().and_then(|name| name.to_str()) {
            loader.map_pin_path(name, pin);
        }
    }
    let mut ebpf = loader.load(OBJECT).context("the kernel refuses the maps")?;

    let btf = Btf::from_sys_fs()?;
    let mut loaded = Vec::new();
    let mut variants = std::collections::HashMap::new();
    for (name, program) in ebpf.programs_mut() {
        // On a slow machine the verifier outlasts a unit's usual time to start.
        sd_notify::notify(&[sd_notify::NotifyState::ExtendTimeoutUsec(
            PROGRAM_DEADLINE_US,
        )])?;
        let loading = match program {
            Program::CgroupSockAddr(program) => program.load(),
            Program::CgroupSkb(program) => program.load(),
            Program::KProbe(program) => program.load(),
            Program::FExit(program) => {
                let function = JOURNAL_EXITS.iter().find(|(program, _)| *program == name);
                program.load(function.map_or(name, |(_, function)| function), &btf)
            }
            other => {
                let (hook, wanted) = hook_of(name);
                let fits = types
                    .hook_arguments(hook)
                    .is_some_and(|count| wanted.is_none_or(|n| n == count));
                *variants
                    .entry(hook.to_owned())
                    .or_insert(OPTIONAL_HOOKS.contains(&hook)) |= fits;
                if !fits {
                    continue;
                }
                <&mut Lsm>::try_from(other)?.load(hook, &btf)
            }
        };
        match loading.map_err(|error| refusal(name, error)) {
            Ok(()) => loaded.push(name.to_owned()),
            // The self-test finds the route that this leaves unrecorded.
            Err(error) if name.starts_with(FOR_THE_JOURNAL) && !error.is::<Unproven>() => {
                log::warn!("the patch journal lacks a program: {error:#}");
            }
            Err(error) => return Err(error),
        }
    }
    match variants.into_iter().find(|(_, covered)| !covered) {
        Some((hook, _)) => Err(anyhow!(
            "this kernel lacks the LSM hook {hook}, or has changed it"
        )),
        None => Ok((ebpf, loaded)),
    }
}

/// The LSM hook that a program is for, and the number of arguments that it expects, if it says.
fn hook_of(program: &str) -> (&str, Option<usize>) {
    let name = program.strip_prefix(FOR_A_SANDBOX).unwrap_or(program);
    match name
        .rsplit_once('_')
        .map(|(hook, count)| (hook, count.parse()))
    {
        Some((hook, Ok(count))) => (hook, Some(count)),
        _ => (name, None),
    }
}

fn refusal(program: &str, error: ProgramError) -> anyhow::Error {
    match error {
        ProgramError::LoadError {
            io_error,
            verifier_log,
        } => {
            let log = verifier_log.to_string();
            if log.trim().is_empty() && io_error.raw_os_error() == Some(libc::EPERM) {
                return anyhow!(Unproven::new(
                    "the kernel does not let even root load eBPF LSM programs",
                    "Whoever runs the host has to allow them; until then, use the landlock tier",
                ));
            }
            let tail: Vec<_> = log.lines().rev().take(25).collect();
            let tail: Vec<_> = tail.into_iter().rev().collect();
            anyhow!(
                "the kernel refuses the program {program}: {io_error}\n{}",
                tail.join("\n")
            )
        }
        other => anyhow!(other).context(format!("loading the program {program}")),
    }
}

fn pin((mut ebpf, loaded): (Ebpf, Vec<String>)) -> Result<()> {
    if statfs(BPF_FILESYSTEM)?.filesystem_type() != BPF_FS_MAGIC {
        mount(
            Some("bpf"),
            BPF_FILESYSTEM,
            Some("bpf"),
            MsFlags::empty(),
            Some("mode=700"),
        )
        .with_context(|| format!("mounting {BPF_FILESYSTEM}"))?;
    }
    let is_first = !maps_folder().exists();
    let maps = if is_first {
        unfinished("maps")
    } else {
        maps_folder()
    };
    create_private_dir(&maps)?;
    // The data sections, whose names start with a dot, belong to one generation.
    let is_shared = |name: &str| !name.starts_with('.') && !UNSHARED_MAPS.contains(&name);
    for (name, map) in ebpf.maps().filter(|(name, _)| is_shared(name)) {
        if !maps.join(name).exists() {
            map.pin(maps.join(name))?;
        }
    }
    if is_first {
        std::fs::rename(maps, maps_folder())?;
    }

    let links = unfinished("links");
    let (programs, own_maps) = (links.join("programs"), links.join("maps"));
    create_private_dir(&programs)?;
    create_private_dir(&own_maps)?;
    for (name, map) in ebpf.maps().filter(|(name, _)| UNSHARED_MAPS.contains(name)) {
        map.pin(own_maps.join(name))?;
    }
    for (name, program) in ebpf
        .programs_mut()
        .filter(|(name, _)| loaded.iter().any(|n| n == name))
    {
        program.pin(programs.join(name))?;
    }
    Ok(std::fs::rename(links, links_folder())?)
}
