//! The guest's daemon, and what most tests here begin with.

use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use guard_tests::confine::{Probe, exec, probe, signal, status_of};
use guard_tests::{Lab, binary, operator, wait_for};
use nix::sys::signal::Signal;
use serde_json::Value;

pub const SOCKET: &str = "/run/guard/daemon.sock";
pub const PINS: &str = "/sys/fs/bpf/guard";
pub const ALICE: u32 = 4001;
pub const BOB: u32 = 4002;

static DAEMON: Mutex<Option<Child>> = Mutex::new(None);

/// Starts the daemon unless it runs, and gives its PID.
pub fn daemon() -> u32 {
    daemon_as(&mut Command::new(binary("guard-under-test")))
}

/// The same, from the program and with the settings of `guard`.
pub fn daemon_as(guard: &mut Command) -> u32 {
    assert!(
        std::env::var_os("GUARD_TEST_GUEST").is_some(),
        "this suite changes the machine; run it with `cargo xtask vm`"
    );
    let mut slot = DAEMON
        .lock()
        .unwrap_or_else(|poisoned| poisoned.into_inner());
    if slot.is_none() {
        let mut daemon = guard.arg("daemon").spawn().unwrap();
        // Loading the programs takes long where three guests share two cores.
        for _ in 0..30_000 {
            assert!(
                daemon.try_wait().unwrap().is_none(),
                "the daemon did not start"
            );
            if daemon_pid() == Some(daemon.id()) {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        assert_eq!(
            daemon_pid(),
            Some(daemon.id()),
            "the daemon does not listen"
        );
        *slot = Some(daemon);
    }
    slot.as_ref().unwrap().id()
}

/// The PID of whichever daemon listens.
pub fn daemon_pid() -> Option<u32> {
    use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
    let stream = UnixStream::connect(SOCKET).ok()?;
    Some(
        getsockopt(&stream, PeerCredentials)
            .ok()?
            .pid()
            .cast_unsigned(),
    )
}

pub fn stop_daemon(with: Signal) {
    if let Some(mut daemon) = DAEMON
        .lock()
        .unwrap_or_else(|poisoned| poisoned.into_inner())
        .take()
    {
        signal(daemon.id(), with);
        daemon.wait().unwrap();
    }
}

/// A scratch folder, with the daemon running.
pub fn lab() -> Lab {
    daemon();
    Lab::default()
}

/// The same for a user without root.
pub fn lab_of(uid: u32) -> Lab {
    let lab = lab();
    std::os::unix::fs::chown(lab.path("."), Some(uid), Some(uid)).unwrap();
    lab
}

pub fn as_user(command: &mut Command, uid: u32) -> &mut Command {
    command.uid(uid).gid(uid).env("HOME", "/nonexistent")
}

pub fn probe_of(uid: u32) -> Probe {
    Probe::start(as_user(&mut Command::new(probe()), uid))
}

/// A domain on the eBPF tier whose backend is a probe.
pub struct Domain {
    pub backend: Probe,
    pub name: String,
    pub lab: Lab,
}

impl Domain {
    pub fn start() -> Self {
        Self::with(lab(), &[])
    }

    /// `keys` are those of a policy, in YAML.
    pub fn with_policy(keys: &str) -> Self {
        let lab = lab();
        lab.write(
            "policy.yaml",
            format!("version: \"1\"\ndefault: deny\n{keys}\n"),
        );
        Self::with(lab, &["-c", "policy.yaml"])
    }

    pub fn with(lab: Lab, flags: &[&str]) -> Self {
        let name = name_of(&lab);
        let backend = Probe::confined(&lab, "ebpf", &[flags, &["--name", &name]].concat());
        Self { backend, name, lab }
    }

    pub fn of_user(uid: u32) -> Self {
        let lab = lab_of(uid);
        let name = name_of(&lab);
        let backend = Probe::start(as_user(
            exec(&lab, "auto", &["--name", &name]).arg(probe()),
            uid,
        ));
        Self { backend, name, lab }
    }

    pub fn keeper(&self) -> u32 {
        let parent = status_of(self.backend.pid, "PPid");
        parent.unwrap().parse().unwrap()
    }

    #[track_caller]
    pub fn allow(&self, pid: u32, flags: &[&str]) {
        operator::output(
            &self.lab,
            &[&["allow", &self.name, &pid.to_string()], flags].concat(),
        );
    }

    /// Gives what the command says became of open access.
    #[track_caller]
    pub fn revoke(&self, pid: u32) -> String {
        operator::output(&self.lab, &["revoke", &self.name, &pid.to_string()])
    }

    #[track_caller]
    pub fn aim(&mut self, line: &str, victim: &Probe) -> String {
        self.backend.aim(line, victim)
    }

    /// Waits for the record of `operation` on `pid`.
    #[track_caller]
    pub fn denial(&self, operation: &str, pid: u32) -> Value {
        operator::logged(&self.lab, "kernel", |record| {
            record["operation"] == operation && record["target"]["pid"] == pid
        })
    }

    /// Ends the backend, and gives every denial that was logged.
    pub fn finish(&mut self) -> Vec<Value> {
        assert!(self.backend.finish().success());
        operator::events(&self.lab, "kernel")
    }
}

pub fn name_of(lab: &Lab) -> String {
    lab.path("")
        .file_name()
        .unwrap()
        .to_string_lossy()
        .replace('.', "")
}

/// One request to the daemon, and its whole answer.
pub fn ask_daemon(stream: &UnixStream, request: &Value) -> Value {
    use std::io::{BufRead, BufReader, Write};
    let mut stream = stream;
    stream.write_all(format!("{request}\n").as_bytes()).unwrap();
    let mut answer = String::new();
    BufReader::new(stream).read_line(&mut answer).unwrap();
    serde_json::from_str(&answer).unwrap()
}

/// Asks the daemon to do `action` to the domain `name`.
pub fn act(name: &str, action: Value) -> Value {
    let request =
        serde_json::json!({"version": 1, "request": "on", "domain": name, "action": action});
    ask_daemon(&UnixStream::connect(SOCKET).unwrap(), &request)
}

/// Leaves the daemon running, with no domain.
pub fn release_all() {
    operator::output(&lab(), &["release", "--all"]);
}

/// The programs that are attached.
pub fn attached() -> Vec<String> {
    let links = shell(&format!(
        "find {PINS}/links-* -maxdepth 1 -type f -printf '%f\\n'"
    ));
    links.lines().map(String::from).collect()
}

/// What the daemon says of the domain `name`.
pub fn report(name: &str) -> Option<Value> {
    act(name, serde_json::json!({"do": "report"}))
        .get("answer")
        .cloned()
}

/// The folder of the cgroup of the domain `name`.
pub fn cgroup_of(name: &str) -> String {
    report(name).unwrap()["cgroup"].as_str().unwrap().to_owned()
}

/// Waits for a record of the domain `name` in the daemon's own log.
#[track_caller]
pub fn daemon_logged(name: &str, wanted: impl Fn(&Value) -> bool) -> Value {
    wait_for("a record in the daemon's log", || {
        let files = Path::new("/var/lib/guard/log")
            .read_dir()
            .unwrap()
            .flatten();
        let texts: Vec<_> = files
            .filter_map(|file| std::fs::read_to_string(file.path()).ok())
            .collect();
        let lines = texts
            .iter()
            .flat_map(|text| text.lines())
            .filter(|line| line.contains(name));
        lines
            .filter_map(|line| serde_json::from_str(line).ok())
            .find(|record: &Value| record["domain"] == name && wanted(record))
    })
}

/// The output of a shell line that must succeed.
#[track_caller]
pub fn shell(line: &str) -> String {
    let output = Command::new("sh")
        .args(["-ec", line])
        .stdin(Stdio::null())
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    assert!(output.status.success(), "`{line}` failed");
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

/// Puts a copy of `folder` in its place, and the original at `old`. It is one step, because a
/// guard or a daemon that finds its state folder missing may make a new one first.
pub fn replace_with_a_copy(folder: &Path, old: &Path) {
    use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
    shell(&format!("cp -a {} {}", folder.display(), old.display()));
    renameat2(
        AT_FDCWD,
        folder,
        AT_FDCWD,
        old,
        RenameFlags::RENAME_EXCHANGE,
    )
    .unwrap();
}

/// A new cgroup that holds `processes`.
pub fn cgroup_with(name: &str, processes: &[&Probe]) -> PathBuf {
    let cgroup = Path::new("/sys/fs/cgroup").join(name);
    std::fs::create_dir_all(&cgroup).unwrap();
    for process in processes {
        std::fs::write(cgroup.join("cgroup.procs"), process.pid.to_string()).unwrap();
    }
    cgroup
}

/// Runs its arguments as the transient unit `name`, once systemd has forgotten any earlier one.
pub fn unit(name: &str) -> Command {
    wait_for("the unit's name to be free", || {
        (shell(&format!("systemctl show -P LoadState {name}")) == "not-found").then_some(())
    });
    let mut run = Command::new("systemd-run");
    run.args(["--quiet", "--pipe", "--collect", "--unit", name]);
    run
}

pub fn probe_in_unit(name: &str) -> Probe {
    Probe::start(unit(name).arg(probe()))
}

/// A copy of the probe, which is another executable to the kernel.
pub fn probe_copy(lab: &Lab, name: &str, mode: u32) -> PathBuf {
    use std::os::unix::fs::PermissionsExt;
    let copy = lab.path(name);
    std::fs::copy(probe(), &copy).unwrap();
    for (path, mode) in [(&copy, mode), (&lab.path("."), 0o755)] {
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode)).unwrap();
    }
    copy
}
