//! One named, confined backend, as the guard that launched it sees it.

mod container;
mod sandbox;
mod seals;

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::unistd::{AccessFlags, access, geteuid};
use rustix::process::Signal;
use tokio::sync::{RwLock, mpsc};

use self::seals::{Moves, Seals};
use super::container::{Container, RunLine, check_not_delegated};
use super::ebpf::{DaemonError, DomainLease};
use super::guarded_files::GuardedFiles;
use super::launch::{Confinement, rehearse};
use super::sandbox::{Rules, RunningSandbox, Site};
use super::tracer::Tracer;
use super::{
    Backend, Dialer, Enforce, Error, KernelEvent, Member, Plan, ROOT_ON_THE_HOST, Seal, Standing,
    Streams, Target, Tier, Unproven, command, landlock,
};
use guard_os::process::{Handle, Process, descendants};
use guard_types::scope::{Rights, Scope};
use guard_types::sync::lock;
use guard_types::text::printable;

/// A file or a process can vanish while it is being sealed, so one failure proves nothing.
const MAX_SEAL_FAILURES: u32 = 8;

/// Each confining variant holds what only a passed self-test makes.
enum Enforcer {
    Ebpf(DomainLease),
    Landlock(landlock::Proof),
    None,
}

/// A tier that has proven itself, and the backends that this guard launched under it.
///
/// Every backend is confined before its first instruction, and ends with the guard. The guard's
/// files are sealed against it from the start, and stay so for as long as the owner polls
/// [`Domain::watch_files`]. Targets, freezing and kernel events need the eBPF tier; on another,
/// asking for them is an error.
pub struct Domain {
    name: String,
    /// Empty for an adopted domain.
    command: Vec<OsString>,
    /// Where `command` is only the client of a container engine.
    container: Option<Container>,
    enforcer: Enforcer,
    sandbox: Option<RunningSandbox>,
    /// What the operator asked for.
    enforce: Enforce,
    seals: Mutex<Seals>,
    /// Shared by launches, so that a new seal misses no backend that is just starting.
    sealing: RwLock<()>,
    keepers: Mutex<Vec<Handle>>,
}

impl Domain {
    /// Proves a tier for `command` and tells the operator which. Launches nothing.
    pub async fn create(plan: Plan, command: &[OsString]) -> Result<Arc<Self>, Error> {
        let domain = Self::create_quietly(plan, command).await?;
        domain.announce();
        Ok(domain)
    }

    pub async fn create_quietly(plan: Plan, command: &[OsString]) -> Result<Arc<Self>, Error> {
        command::check_name(&plan.name)?;
        let program = command::find_program(command)?;
        let (seals, files) = Seals::new(&plan.state, &plan.sealed)?;
        if plan.enforce != Enforce::None {
            check_not_delegated(command, plan.enforce)?;
            if let Some(line) = RunLine::parse(command)? {
                return Self::for_container(plan, line, (seals, files)).await;
            }
            let needed = [std::env::current_dir(), program.canonicalize()];
            if let Some(needed) = needed.into_iter().flatten().find(|path| files.hides(path)) {
                let state = plan.state.path().to_owned();
                return Err(Error::StateInTheWay { state, needed });
            }
        }
        let prepare = |asked| {
            RunningSandbox::new(
                asked,
                Site::here(command)?,
                &plan.name,
                plan.observe,
                &files,
            )
        };
        let mut sandbox = plan.sandbox.as_ref().map(prepare).transpose()?;
        if let Some(sandbox) = &mut sandbox {
            sandbox.note_targets(&plan.scope);
        }
        let rules = sandbox.as_ref().map(|sandbox| &sandbox.layout.rules);
        let enforcer = choose(&plan, &files, rules).await?;
        if let (Some(sandbox), Enforcer::Landlock(_)) = (&mut sandbox, &enforcer) {
            sandbox.keep_limits()?;
        }
        Self::assemble(plan, command, enforcer, sandbox, seals, None)
    }

    /// The adopted domain that `plan` names, if there is one: its backend is not ours to launch.
    pub async fn adopted(plan: Plan) -> Result<Option<Arc<Self>>, Error> {
        let (seals, files) = Seals::new(&plan.state, &plan.sealed)?;
        let Some(lease) = DomainLease::on_adopted(&plan, &files).await? else {
            return Ok(None);
        };
        let domain = Self::assemble(plan, &[], Enforcer::Ebpf(lease), None, seals, None)?;
        domain.announce();
        Ok(Some(domain))
    }

    fn assemble(
        plan: Plan,
        command: &[OsString],
        enforcer: Enforcer,
        sandbox: Option<RunningSandbox>,
        seals: Seals,
        container: Option<Container>,
    ) -> Result<Arc<Self>, Error> {
        // A container's command line is its engine's, and is already complete.
        let native_sandbox = sandbox.as_ref().filter(|_| container.is_none());
        let domain = Self {
            name: match &enforcer {
                Enforcer::Ebpf(lease) => lease.name().to_owned(),
                _ => plan.name,
            },
            command: (native_sandbox.map_or(command, |it| &it.layout.command)).to_vec(),
            container,
            enforcer,
            sandbox,
            enforce: plan.enforce,
            seals: Mutex::new(seals),
            sealing: RwLock::default(),
            keepers: Mutex::default(),
        };
        domain.check_scope(&plan.scope)?;
        // No backend has run yet, so these are as the operator left them.
        for policy in plan.sealed.iter().filter(|policy| policy.is_file()) {
            let by_path = domain.tier() == Tier::Landlock;
            lock(&domain.seals).note(policy, seals::open(policy)?, Seal::Held, by_path)?;
        }
        Ok(Arc::new(domain))
    }

    fn announce(&self) {
        let (name, tier) = (&self.name, self.tier());
        let open = self.unprotected().join("\n  - ");
        let sandbox = match &self.sandbox {
            Some(sandbox) => format!(", {}", printable(&sandbox.headline())),
            None if self.is_adopted() => String::new(),
            None if self.container.is_some() => String::new(),
            None => "; files and the network are open, and --sandbox closes them".into(),
        };
        match tier {
            Tier::None => log::error!("domain {name}: tier none; the backend is NOT confined"),
            _ if open.is_empty() => log::error!("domain {name}: tier {tier}{sandbox}"),
            _ => log::error!("domain {name}: tier {tier}{sandbox}; not protected:\n  - {open}"),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn tier(&self) -> Tier {
        match self.enforcer {
            Enforcer::Ebpf(_) => Tier::Ebpf,
            Enforcer::Landlock(_) => Tier::Landlock,
            Enforcer::None => Tier::None,
        }
    }

    /// What is left open on this host, the largest gap first, each with its remedy.
    pub fn unprotected(&self) -> Vec<String> {
        let root = geteuid().is_root();
        let (mut open, smaller) = match &self.enforcer {
            Enforcer::Ebpf(lease) => (lease.unprotected(), Vec::new()),
            Enforcer::Landlock(proof) => (
                Vec::from_iter((root && self.sandbox.is_none()).then(|| ROOT_ON_THE_HOST.into())),
                proof.unprotected(),
            ),
            Enforcer::None => {
                return vec!["every process and file that the backend's user can reach. See `guard doctor` for a tier".into()];
            }
        };
        if self.is_sandboxed() {
            let gaps = self.sandbox().map(|sandbox| sandbox.layout.gaps.clone());
            return [gaps.unwrap_or_default(), open, smaller].concat();
        }
        if let Some(container) = &self.container {
            open.extend(container.open_ports());
            open.push("the network, as far as the container reaches it. Pass --sandbox".into());
            return open;
        }
        let home = std::env::home_dir().filter(|home| access(home, AccessFlags::W_OK).is_ok());
        if let Some(home) = home.filter(|_| !root && !self.is_adopted()) {
            open.push(format!(
                "the home folder {}, whose keys the backend can read and whose start-up files it \
                 can change. Pass --sandbox, or give it an account that holds nothing else, with \
                 sudo and `--user NAME`",
                printable(&home.to_string_lossy())
            ));
        }
        open.push(
            "the network, and local sockets such as tmux's. Pass --sandbox, or give the backend \
             an account of its own, and filter that in the firewall (nftables: `meta skuid`)"
                .into(),
        );
        [open, smaller].concat()
    }

    fn is_adopted(&self) -> bool {
        self.command.is_empty()
    }

    pub async fn launch(&self, streams: Streams) -> Result<Backend, Error> {
        if self.is_adopted() {
            return Err(Error::NoCommand);
        }
        let _launching = self.sealing.read().await;
        self.check_state()?;
        let confinement = match &self.enforcer {
            Enforcer::Ebpf(_) if self.container.is_some() => Confinement::Unconfined,
            Enforcer::Ebpf(lease) => Confinement::Ebpf {
                domain: lease.id(),
                observe: lease.observes(),
            },
            Enforcer::Landlock(proof) => proof.confinement(lock(&self.seals).wanted()?),
            Enforcer::None => Confinement::Unconfined,
        };
        let rules = self.rules().filter(|_| self.container.is_none());
        let command = crate::lldb_mcp::with_its_own_lldb(&self.command);
        let backend = Backend::start(confinement, rules, &command, streams).await?;
        let keeper = backend.keeper_pid().map(|pid| Handle::open(pid, None));
        let keeper = keeper
            .transpose()
            .map_err(|cause| Error::Launch(cause.to_string()))?;
        let mut keepers = lock(&self.keepers);
        keepers.retain(|keeper| !keeper.has_ended());
        keepers.extend(keeper);
        Ok(backend)
    }

    /// Keeps the backend from the policy file at `path`, and says whether it ever could write it.
    pub async fn seal(&self, path: &Path) -> Result<Seal, Error> {
        if let Some(reason) = self.files_exposed() {
            return Ok(Seal::Unprotected(reason));
        }
        if let Some(known) = lock(&self.seals).recall(path) {
            return Ok(known);
        }
        let file = seals::open(path)?;
        lock(&self.seals).add_policy(path);
        self.seal_new_files().await?;
        let reachable =
            self.is_adopted() || !lock(&self.keepers).is_empty() && !is_out_of_reach(path);
        let seal = if reachable { Seal::Fresh } else { Seal::Held };
        lock(&self.seals).note(path, file, seal, self.tier() == Tier::Landlock)
    }

    /// The operator vouches for the file's present text: from now on it counts as held.
    pub fn accept(&self, path: &Path) {
        lock(&self.seals).accept(path);
    }

    fn files_exposed(&self) -> Option<String> {
        match &self.enforcer {
            Enforcer::Ebpf(lease) if lease.is_released() => Some("the domain was released".into()),
            Enforcer::Ebpf(lease) => lease.observes().then(|| "--observe denies nothing".into()),
            Enforcer::Landlock(proof) => proof.files_exposed.clone(),
            Enforcer::None => Some("the backend is not confined".into()),
        }
    }

    /// Seals whatever takes the place of one of the guard's files. Where that cannot be done, it
    /// kills the backend and returns why.
    pub async fn watch_files(&self) -> Error {
        let (mut moves, mut failures) = (Moves::new(), 0);
        while self.files_exposed().is_none() {
            moves.follow(&lock(&self.seals));
            let lapse = match async {
                self.check_state()?;
                self.seal_new_files().await
            }
            .await
            {
                Ok(()) => {
                    failures = 0;
                    None
                }
                // The daemon is away during an upgrade, which also replaces the program.
                Err(Error::Daemon(DaemonError::Unreachable(_))) => None,
                Err(error @ Error::StateReplaced(_)) => Some(error),
                Err(error) => {
                    failures += 1;
                    (failures == MAX_SEAL_FAILURES).then_some(error)
                }
            };
            match lapse {
                Some(lapse) if self.is_adopted() => log::error!("{lapse}"),
                Some(lapse) => {
                    self.kill();
                    return lapse;
                }
                None => {}
            }
            moves.next().await;
        }
        std::future::pending().await
    }

    /// A backend could open or even make the new folder before it is hidden. An adopted one is not
    /// the guard's to end, so there the folder is only sealed again.
    fn check_state(&self) -> Result<(), Error> {
        let state = &lock(&self.seals).state;
        match self.is_adopted() || self.files_exposed().is_some() || state.is_in_place() {
            true => Ok(()),
            false => Err(Error::StateReplaced(state.path().to_owned())),
        }
    }

    async fn seal_new_files(&self) -> Result<(), Error> {
        if lock(&self.seals).unsealed()?.0.each().next().is_none() {
            return Ok(());
        }
        let _sealing = self.sealing.write().await;
        let (files, snapshot) = lock(&self.seals).unsealed()?;
        let Some((first, _)) = files.each().next() else {
            return Ok(());
        };
        match self.ebpf() {
            Some(lease) => lease.seal(&files).await?,
            None => self
                .seal_in_namespaces(&files)
                .await
                .map_err(|cause| Error::Seal {
                    path: first.to_owned(),
                    cause: std::io::Error::other(cause),
                })?,
        }
        log::info!(
            "{} is new or has moved, and is now kept from the backend",
            first.display()
        );
        lock(&self.seals).sealed = snapshot;
        Ok(())
    }

    async fn seal_in_namespaces(&self, files: &GuardedFiles) -> Result<(), String> {
        let mut namespaces = HashMap::new();
        for member in self.members() {
            // A thread can have a namespace of its own, and a leader that has left has none.
            let threads = std::fs::read_dir(format!("/proc/{}/task", member.process.pid));
            for thread in threads.into_iter().flatten().flatten() {
                let id = thread.file_name().to_string_lossy().parse::<u32>();
                match (thread.path().join("ns/mnt").metadata(), id) {
                    (Ok(namespace), Ok(id)) => {
                        namespaces.entry(namespace.ino()).or_insert(id);
                    }
                    (Err(cause), _) if cause.kind() != std::io::ErrorKind::NotFound => {
                        return Err(format!("{}: {cause}", member.process));
                    }
                    _ => {}
                }
            }
        }
        for backend in namespaces.into_values() {
            let (files, state) = (files.clone(), lock(&self.seals).state.path().to_owned());
            rehearse(Confinement::Seal {
                backend,
                files,
                state,
            })
            .await?;
        }
        Ok(())
    }

    /// Leaves no time to act. Whatever is forked meanwhile, the keeper ends.
    fn kill(&self) {
        for member in self.members() {
            // It can only fail for a process that has ended, or is another user's.
            let _ = Handle::open(member.process.pid, None).and_then(|it| it.signal(Signal::KILL));
        }
    }

    pub fn members(&self) -> Vec<Member> {
        if let Enforcer::Ebpf(lease) = &self.enforcer {
            return lease.members();
        }
        let live = |keeper: &Handle| (!keeper.has_ended()).then_some(keeper.pid);
        let keepers: Vec<_> = lock(&self.keepers).iter().filter_map(live).collect();
        let found = descendants(&keepers).into_iter();
        found
            .filter_map(|stat| Member::with_pid(stat.pid.cast_unsigned()))
            .collect()
    }

    /// The backend's credentials. One that has not started yet will have the guard's.
    pub fn tracer(&self) -> Tracer {
        let (members, is_adopted) = (self.members(), self.is_adopted());
        let guard = (members.is_empty() && !is_adopted).then(std::process::id);
        let pids = members.iter().map(|member| member.process.pid);
        Tracer::of(pids.chain(guard), is_adopted)
    }

    fn lease(&self, feature: &'static str) -> Result<&DomainLease, Error> {
        match &self.enforcer {
            Enforcer::Ebpf(lease) => Ok(lease),
            _ => Err(Error::NeedsEbpf {
                feature,
                tier: self.tier(),
            }),
        }
    }

    fn ebpf(&self) -> Option<&DomainLease> {
        self.lease("this").ok()
    }

    fn landlock_sandbox(&self) -> Option<&landlock::sandbox::Sandbox> {
        match &self.enforcer {
            Enforcer::Landlock(proof) => proof.sandbox.as_ref(),
            _ => None,
        }
    }

    /// The only way to the backend's ports, where it has a network of its own.
    pub fn dialer(&self) -> Option<Arc<Dialer>> {
        self.landlock_sandbox()?.dialer()
    }

    /// The kernel's events, once. The Landlock tier has only a sandbox's refusals.
    pub fn take_events(&self) -> Option<mpsc::Receiver<KernelEvent>> {
        match self.landlock_sandbox() {
            Some(sandbox) => sandbox.denials.take(),
            None => self.ebpf()?.take_events(),
        }
    }

    /// Returns once every denial so far is in the channel, or the daemon is away.
    pub async fn flush_events(&self) {
        if let Some(lease) = self.ebpf() {
            lease.flush().await;
        } else if let Some(sandbox) = self.landlock_sandbox() {
            sandbox.denials.flush();
        }
    }

    /// `pid` is a process or a thread, as the backend numbers it.
    pub async fn standing(&self, pid: u32) -> Result<Standing, Error> {
        if let Some(lease) = self.ebpf() {
            return Ok(lease.standing(pid).await?);
        }
        let Some(process) = Process::with_pid(pid) else {
            return Ok(Standing::Missing);
        };
        if self
            .members()
            .iter()
            .any(|member| member.process.pid == process.pid)
        {
            return Ok(Standing::Member(process));
        }
        Ok(match Handle::open(process.pid, None) {
            // A zombie is no member any more, even if it was one.
            Ok(handle) if handle.has_ended() => Standing::Missing,
            Ok(Handle { started, .. }) => Standing::Outside { process, started },
            Err(_) => Standing::Missing,
        })
    }

    /// For a backend that others start, it also brings [`Self::unprotected`] up to date.
    pub async fn targets(&self) -> Result<Vec<Target>, Error> {
        let Some(lease) = self.ebpf() else {
            return Ok(Vec::new());
        };
        let report = lease.report().await?;
        if self.is_adopted() || self.container.is_some() {
            lease.take_note_of(&report);
        }
        Ok(report.targets)
    }

    pub async fn allow(
        &self,
        process: &Process,
        started: u64,
        rights: Rights,
        lifetime: Option<Duration>,
    ) -> Result<(), Error> {
        Ok(self
            .lease("a target")?
            .allow(process.pid, started, rights, lifetime)
            .await?)
    }

    /// A [`KernelEvent::TargetClosed`] follows.
    pub async fn revoke(&self, pid: u32) -> Result<(), Error> {
        Ok(self.lease("a target")?.revoke(pid).await?)
    }

    /// Replaces the targets and the attach cap that came from the policy.
    pub async fn rescope(&self, scope: Scope) -> Result<(), Error> {
        self.check_scope(&scope)?;
        match self.ebpf() {
            Some(lease) => Ok(lease.rescope(scope).await?),
            None => Ok(()),
        }
    }

    /// With no confinement there is nothing for targets to open.
    fn check_scope(&self, scope: &Scope) -> Result<(), Error> {
        match self.tier() == Tier::Landlock && !scope.targets.is_empty() {
            true => self.lease("the policy's `targets`").map(drop),
            false => Ok(()),
        }
    }

    pub async fn freeze(&self) -> Result<(), Error> {
        Ok(self.lease("freezing")?.set_frozen(true).await?)
    }

    pub async fn resume(&self) -> Result<(), Error> {
        Ok(self.lease("freezing")?.set_frozen(false).await?)
    }

    pub fn is_frozen(&self) -> bool {
        self.ebpf().is_some_and(DomainLease::is_frozen)
    }

    /// Ends every process that this guard launched, frozen or not, and gives the domain up.
    pub async fn end(&self) {
        // Frozen code must not get to run again, not even a signal handler.
        if let Some(lease) = self.ebpf().filter(|lease| lease.is_frozen()) {
            lease.kill().await;
        }
        let keepers = std::mem::take(&mut *lock(&self.keepers));
        for keeper in &keepers {
            // It can only fail for a keeper that has finished.
            let _ = keeper.signal(Signal::TERM);
        }
        while !keepers.iter().all(Handle::has_ended) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        if let Some(sandbox) = &self.sandbox {
            sandbox.end(self.hits());
        }
        if let Some(lease) = self.ebpf() {
            lease.give_up().await;
        }
    }
}

/// Whether ordinary permissions keep a backend with our uid from the file and its folders.
fn is_out_of_reach(path: &Path) -> bool {
    let foreign = |step: &Path| {
        step.metadata()
            .is_ok_and(|metadata| metadata.uid() != geteuid().as_raw())
            && access(step, AccessFlags::W_OK).is_err()
    };
    path.canonicalize()
        .is_ok_and(|real| real.ancestors().all(foreign))
}

/// The tier that `plan` asks for, or the strongest that proves itself.
async fn choose(
    plan: &Plan,
    files: &GuardedFiles,
    rules: Option<&Rules>,
) -> Result<Enforcer, Error> {
    let unavailable = |tier| {
        move |reason: Unproven| match reason.is_shortage() {
            true => Error::Shortage(reason),
            false => Error::Unavailable { tier, reason },
        }
    };
    let needs_ebpf = |tier| Error::NeedsEbpf {
        feature: "--keep-ptrace",
        tier,
    };
    let ebpf = match plan.enforce {
        Enforce::Landlock if plan.keep_ptrace => return Err(needs_ebpf(Tier::Landlock)),
        enforce if plan.keep_ptrace && (enforce == Enforce::None || plan.observe) => {
            return Err(needs_ebpf(Tier::None));
        }
        Enforce::None if rules.is_some() => {
            let why = "`--enforce none` confines nothing, so it cannot keep one; leave either out";
            return Err(Error::Sandbox(why.into()));
        }
        Enforce::None => return Ok(Enforcer::None),
        Enforce::Landlock if plan.observe => {
            return Err(Error::NeedsEbpf {
                feature: "--observe",
                tier: Tier::Landlock,
            });
        }
        Enforce::Landlock => {
            let proof = landlock::prove(files, rules).await;
            return proof
                .map(Enforcer::Landlock)
                .map_err(unavailable(Tier::Landlock));
        }
        Enforce::Auto | Enforce::Ebpf => {
            match DomainLease::create(plan, files, rules, None, async |domain| {
                rehearse(Confinement::Ebpf {
                    domain,
                    observe: false,
                })
                .await
            })
            .await?
            {
                Ok(lease) => return Ok(Enforcer::Ebpf(lease)),
                // A shortage is no reason to settle for a weaker tier.
                Err(reason)
                    if plan.enforce == Enforce::Ebpf
                        || plan.keep_ptrace
                        || reason.is_shortage() =>
                {
                    return Err(unavailable(Tier::Ebpf)(reason));
                }
                Err(reason) => reason,
            }
        }
    };
    if plan.observe {
        // Landlock cannot watch without denying, and --observe promises to deny nothing.
        return Ok(Enforcer::None);
    }
    match landlock::prove(files, rules).await {
        Ok(proof) => Ok(Enforcer::Landlock(proof)),
        Err(reason) if reason.is_shortage() => Err(Error::Shortage(reason)),
        Err(landlock) => Err(Error::NoTier { ebpf, landlock }),
    }
}
