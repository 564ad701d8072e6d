//! The Landlock tier: no privilege, and no targets.

mod rules;
pub(crate) mod sandbox;

use std::io;

use landlock::{
    AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, Scope,
};
use rustix::thread::{
    CapabilitySet, capabilities, remove_capability_from_bounding_set, set_capabilities,
};

use self::sandbox::Sandbox;
use super::Unproven;
use super::guarded_files::GuardedFiles;
use super::launch::{Confinement, rehearse};
use super::namespaces::mounts;
use super::sandbox::Rules;

const WITHHELD: CapabilitySet =
    CapabilitySet::from_bits_retain(guard_common::WITHHELD_CAPABILITIES);

/// A passed self-test of this tier.
pub(super) struct Proof {
    /// Why the guard's files stay within the backend's reach, if they do.
    pub files_exposed: Option<String>,
    pub sandbox: Option<Sandbox>,
}

pub(super) async fn prove(files: &GuardedFiles, rules: Option<&Rules>) -> Result<Proof, Unproven> {
    let namespaces = match rules {
        Some(_) => Confinement::Namespaces(files.clone()),
        None => Confinement::Landlock(Some(files.clone())),
    };
    let files_exposed = prove_beside(namespaces).await?;
    let sandbox = rules.map(|rules| Sandbox::new(files, rules, files_exposed.clone()));
    let sandbox = sandbox.transpose()?;
    if let Ok(held) = capabilities(None)
        && nix::unistd::geteuid().is_root()
        && held.permitted.intersects(WITHHELD)
        && !held.effective.contains(CapabilitySet::SETPCAP)
    {
        log::warn!(
            "a debugger will not be able to turn ASLR off, because the guard is root without \
             CAP_SETPCAP; give it that capability, or pass --user"
        );
    }
    Ok(Proof {
        files_exposed,
        sandbox,
    })
}

/// Proves Landlock, and gives the reason why the host refuses `namespaces`, if it does.
async fn prove_beside(namespaces: Confinement) -> Result<Option<String>, Unproven> {
    // Apart, because a user namespace refuses the self-test's probe by itself.
    let (alone, with_mounts) =
        tokio::join!(rehearse(Confinement::Landlock(None)), rehearse(namespaces));
    let unproven = |cause: &String| {
        Unproven::new(
            cause,
            "Use Linux 5.19 or later with `landlock` in the boot parameter `lsm=`, and let \
             any seccomp profile pass the landlock_* system calls",
        )
    };
    alone.as_ref().map_err(unproven)?;
    // A shortage may pass, and is no reason to leave the files open for good.
    if let Some(shortage) = with_mounts
        .as_ref()
        .err()
        .map(unproven)
        .filter(Unproven::is_shortage)
    {
        return Err(shortage);
    }
    Ok(with_mounts.err())
}

impl Proof {
    /// What this tier leaves open on this host and the eBPF tier does not, the largest first.
    pub fn unprotected(&self) -> Vec<String> {
        let files = self.files_exposed.as_ref().map(|reason| {
            format!(
                "the guard's policy, counters and log, cgroup files, and the sockets of Docker, \
                 systemd and D-Bus ({reason}). Allow user namespaces, or use the ebpf tier"
            )
        });
        let signals = strict().scope(Scope::Signal).is_err().then_some(
            "signals to this user's other processes, the guard among them. Use Linux 6.12, or \
             the ebpf tier",
        );
        let (files, unlogged) = match &self.sandbox {
            Some(sandbox) => (sandbox.unprotected(), "reads and access to processes"),
            None => (Vec::from_iter(files), "operations"),
        };
        let rest = format!(
            "the limits, priority and OOM score of this user's other processes. Also, the \
             {unlogged} that the kernel denies are not logged. The ebpf tier closes both gaps; see \
             `guard doctor`"
        );
        files
            .into_iter()
            .chain(signals.map(String::from))
            .chain([rest])
            .collect()
    }

    /// What a backend does to itself, given the guard's files as they are now.
    pub fn confinement(&self, files: GuardedFiles) -> Confinement {
        match &self.sandbox {
            Some(sandbox) => sandbox.confinement(files),
            None => Confinement::Landlock(self.files_exposed.is_none().then_some(files)),
        }
    }
}

/// Confines this process, which must have one thread.
pub(super) fn enter(files: Option<&GuardedFiles>) -> io::Result<()> {
    if let Some(files) = files {
        mounts::enter(files)?;
    }
    drop_capabilities(WITHHELD)?;
    let everywhere = PathFd::new("/").map_err(io::Error::other)?;
    restrict(everywhere).map_err(|error| io::Error::other(format!("Landlock: {error}")))
}

fn strict() -> Ruleset {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement)
}

/// Any ruleset confines ptrace, and one with a file right also forbids mounting.
fn restrict(everywhere: PathFd) -> Result<(), RulesetError> {
    strict()
        // Unless REFER is handled and allowed, every rename across folders fails.
        .handle_access(AccessFs::Refer | AccessFs::MakeBlock)?
        .set_compatibility(CompatLevel::BestEffort)
        .scope(Scope::Signal)?
        .set_compatibility(CompatLevel::HardRequirement)
        .create()?
        .add_rule(PathBeneath::new(everywhere, AccessFs::Refer))?
        .restrict_self()
        .map(drop)
}

/// Under no_new_privs, which Landlock sets, exec cannot bring them back.
fn drop_capabilities(withheld: CapabilitySet) -> io::Result<()> {
    let mut held = capabilities(None)?;
    // Root's exec asks for the whole bounding set. The kernel takes a capability that is asked for
    // and not held as a gain of privilege, and clears the personality that turns ASLR off.
    if held.effective.contains(CapabilitySet::SETPCAP) {
        withheld
            .iter()
            .try_for_each(remove_capability_from_bounding_set)?;
    }
    for set in [
        &mut held.effective,
        &mut held.permitted,
        &mut held.inheritable,
    ] {
        set.remove(withheld);
    }
    Ok(set_capabilities(None, held)?)
}
