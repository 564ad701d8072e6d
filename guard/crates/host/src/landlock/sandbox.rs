//! A sandbox on the Landlock tier: what this host can keep of it, and how a backend enters it.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use landlock::{AccessFs, RulesetAttr};
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;

use super::{WITHHELD, drop_capabilities, rules, strict};
use crate::Unproven;
use crate::guarded_files::GuardedFiles;
use crate::launch::Confinement;
use crate::namespaces::Dialer;
use crate::sandbox::Rules;
use crate::supervisor::{self, Denials, Setup};

const REMEDY: &str = "A sandbox needs seccomp, a kernel.yama.ptrace_scope below 2, and no other \
    seccomp supervisor around the guard";

/// How this host keeps a sandbox, and the guard's lines to its keepers. Each launch proves it.
pub(crate) struct Sandbox {
    /// Why it has no namespaces, if it has none.
    pub without_namespaces: Option<String>,
    writes_cores: bool,
    has_unix_datagrams: bool,
    /// The guard's state folder lies in a folder that the backend reads.
    state_is_readable: bool,
    pub denials: Arc<Denials>,
    dialer: Arc<Dialer>,
}

impl Sandbox {
    pub fn new(
        files: &GuardedFiles,
        rules: &Rules,
        without_namespaces: Option<String>,
    ) -> Result<Self, Unproven> {
        if !cfg!(target_arch = "x86_64") {
            return Err(Unproven::new(
                "its sandbox needs x86-64",
                "Leave the sandbox out",
            ));
        }
        let unproven = |cause: io::Error| Unproven::new(cause, "Let the guard make Unix sockets");
        let is_open = |path: &PathBuf| {
            (rules.readable.iter().chain(&rules.writable)).any(|root| path.starts_with(root))
        };
        Ok(Self {
            writes_cores: without_namespaces.is_none() && dumps_into_working_folder(),
            without_namespaces,
            has_unix_datagrams: strict().handle_access(AccessFs::ResolveUnix).is_ok(),
            state_is_readable: files.hidden.iter().any(is_open),
            denials: Denials::new().map_err(unproven)?,
            dialer: Arc::new(Dialer::new().map_err(unproven)?),
        })
    }

    pub fn confinement(&self, files: GuardedFiles) -> Confinement {
        Confinement::Sandboxed(Setup {
            files,
            is_isolated: self.without_namespaces.is_none(),
            writes_cores: self.writes_cores,
            has_unix_datagrams: self.has_unix_datagrams,
            lines: [&self.denials.keepers_end, &self.dialer.keepers_end].map(AsRawFd::as_raw_fd),
        })
    }

    pub fn dialer(&self) -> Option<Arc<Dialer>> {
        self.without_namespaces
            .is_none()
            .then(|| self.dialer.clone())
    }

    /// What this host leaves open of the sandbox, the largest first.
    pub fn unprotected(&self) -> Vec<String> {
        let Some(reason) = &self.without_namespaces else {
            let replaced = "a protected file, in the instant in which you replace or create it. Do \
                 that while the backend is stopped, or give up core dumps, which need this gap, by \
                 starting the guard under `ulimit -c 0`";
            return Vec::from_iter(self.writes_cores.then(|| replaced.into()));
        };
        let remedy = "Allow user namespaces, or use the ebpf tier";
        let mut open = vec![format!(
            "the backend's ports, which other processes can reach, this user's other terminals, \
             and System V IPC ({reason}). {remedy}"
        )];
        if self.state_is_readable {
            open.push(
                "the guard's log, keys and counters, which the backend can read. Move --state-dir \
                 out of the folders that the sandbox opens"
                    .into(),
            );
        }
        open
    }
}

/// Whether a crash can leave a core file in the folder where it happens.
fn dumps_into_working_folder() -> bool {
    let pattern = std::fs::read("/proc/sys/kernel/core_pattern").unwrap_or_default();
    // The others name a program, a socket or a fixed folder.
    !matches!(pattern.first(), Some(b'|' | b'@' | b'/'))
        && getrlimit(Resource::Core).maximum != Some(0)
}

/// Confines this process, which must have one thread, and hands it to the supervisor on `line`.
pub(crate) fn enter(setup: &Setup, rules: &Rules, line: &UnixStream) -> io::Result<()> {
    // With these root could reach the host's network from inside a namespace.
    drop_capabilities(WITHHELD | CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW)?;
    // The shared self-test's files may be hidden by a mount, which shows nothing of Landlock.
    let root = PathBuf::from("/");
    let is_closed = !rules.readable.contains(&root) && !rules.writable.contains(&root);
    let may_list = || is_closed && root.read_dir().is_ok();
    // A rename onto itself changes nothing, and leaves nothing behind if it is let through.
    let name = rules.protected.first();
    let is_protected = || {
        name.is_some_and(|name| {
            std::fs::rename(name, name)
                .is_err_and(|cause| cause.kind() == io::ErrorKind::PermissionDenied)
        })
    };
    let (could_list, was_protected) = (may_list(), is_protected());

    rules::restrict(setup, rules)
        .map_err(|error| io::Error::other(format!("Landlock: {error}")))?;
    let with_remedy = |cause: io::Error| io::Error::other(Unproven::new(cause, REMEDY));
    supervisor::submit(line).map_err(with_remedy)?;
    // A supervisor that can read this process's memory finds that the folder exists.
    if let Err(cause) = std::fs::create_dir(&root)
        && cause.kind() != io::ErrorKind::AlreadyExists
    {
        let cause = format!("the supervisor cannot read the backend's calls: {cause}");
        return Err(with_remedy(io::Error::other(cause)));
    }
    if could_list && may_list() {
        return Err(io::Error::other(
            "Landlock let a read of a closed folder through",
        ));
    }
    if name.is_some() && !was_protected && !is_protected() {
        return Err(io::Error::other(
            "the sandbox let a change of a protected name through",
        ));
    }
    Ok(())
}
