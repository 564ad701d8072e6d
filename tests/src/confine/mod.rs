//! Support for the suites about confinement.

pub mod debugging;
pub mod gdb_suite;
pub mod job;
pub mod observed;
pub mod patched;
pub mod routes;
pub mod sandboxed;
pub mod settings;
pub mod user;
pub mod ways;

use std::io::{BufRead, BufReader, Write};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{Lab, PATIENCE, binary, wait_for};

pub fn probe() -> PathBuf {
    binary("probe")
}

/// `guard exec` on `tier`, up to the `--`.
pub fn exec(lab: &Lab, tier: &str, flags: &[&str]) -> Command {
    let mut guard = lab.guard();
    guard
        .args(["exec", "--enforce", tier])
        .args(flags)
        .arg("--");
    guard
}

/// Only for a process that the test started, itself or through another.
pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid.cast_signed()), signal).unwrap();
}

/// Does `work` with every thread of `pids` stopped. They continue even if it fails, since later
/// tests may need them.
pub fn while_stopped<T>(pids: &[u32], work: impl FnOnce() -> T) -> T {
    let is_stopped = |pid: &u32| {
        let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        threads
            .filter_map(|it| status_of(it.ok()?.file_name().to_str()?.parse().ok()?, "State"))
            .all(|state| state.starts_with('T'))
    };
    pids.iter().for_each(|pid| signal(*pid, Signal::SIGSTOP));
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        wait_for("the stop", || pids.iter().all(is_stopped).then_some(()));
        work()
    }));
    pids.iter().for_each(|pid| signal(*pid, Signal::SIGCONT));
    outcome.unwrap_or_else(|failure| resume_unwind(failure))
}

/// One field of /proc/PID/status, while the process exists.
pub fn status_of(pid: u32, field: &str) -> Option<String> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(":"))?;
    Some(value.trim().to_owned())
}

pub fn is_alive(pid: u32) -> bool {
    status_of(pid, "State").is_some_and(|state| !state.starts_with('Z'))
}

/// The guard's start, `status` and `doctor` name the same gaps, in order of size.
pub fn check_gaps(tier: &str) {
    for user in user::UserLab::each() {
        let mut guard = user.command("env");
        let notice = user.lab.path("notice");
        guard
            .args(user.exec(Some(tier)))
            .args(["sh", "-c", "echo ok 0 0; read line"]);
        let _backend = Probe::start(guard.stderr(std::fs::File::create(&notice).unwrap()));
        let report = |command| {
            let output = user.command(&user.guard).args([command, "--json"]).output();
            serde_json::from_slice::<serde_json::Value>(&output.unwrap().stdout).unwrap()
        };
        let notice = std::fs::read_to_string(notice).unwrap();
        let gaps: Vec<_> = notice
            .lines()
            .filter_map(|line| line.strip_prefix("  - "))
            .collect();
        let largest = if user.uid == 0 {
            "root on the host's files"
        } else {
            "the home folder"
        };
        assert!(gaps.len() >= 2, "{notice}");
        assert!(
            gaps[0].contains(largest) && gaps[0].contains("--user"),
            "{notice}"
        );
        assert!(
            gaps[1].contains("the network") && gaps[1].contains("firewall"),
            "{notice}"
        );
        assert!(gaps.iter().all(|gap| gap.contains(". ")), "{notice}");
        let gaps = serde_json::json!(gaps);
        assert_eq!(report("status")["guards"][0]["unprotected"], gaps);
        assert_eq!(
            report("doctor")["tiers"][usize::from(tier == "landlock")]["unprotected"],
            gaps
        );
    }
}

/// A running `probe`, by itself or behind some other command.
pub struct Probe {
    child: Child,
    input: Option<ChildStdin>,
    answers: Receiver<String>,
    /// As the probe's own PID namespace numbers it.
    pub pid: u32,
    /// The address of its canary.
    pub canary: u64,
}

impl Probe {
    pub fn unguarded() -> Self {
        Self::start(&mut Command::new(probe()))
    }

    pub fn confined(lab: &Lab, tier: &str, flags: &[&str]) -> Self {
        Self::start(exec(lab, tier, flags).arg(probe()))
    }

    pub fn start(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (sender, answers) = mpsc::channel();
        let output = BufReader::new(child.stdout.take().unwrap());
        std::thread::spawn(move || {
            output
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        let mut probe = Self {
            input: child.stdin.take(),
            child,
            answers,
            pid: 0,
            canary: 0,
        };
        probe.read_identity();
        probe
    }

    fn read_identity(&mut self) {
        let identity = self.answer();
        let words: Vec<_> = identity.split(' ').collect();
        assert_eq!(words[0], "ok", "the probe did not start");
        (self.pid, self.canary) = (words[1].parse().unwrap(), words[2].parse().unwrap());
    }

    /// The PID of the command that the test started, such as the guard.
    pub fn launcher(&self) -> u32 {
        self.child.id()
    }

    pub fn send(&mut self, line: &str) {
        // In one write, for a program that takes each read for a line.
        let (input, line) = (self.input.as_mut().unwrap(), format!("{line}\n"));
        input.write_all(line.as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn answer(&mut self) -> String {
        self.answers
            .recv_timeout(PATIENCE)
            .expect("the probe gave no answer")
            .trim_end()
            .to_owned()
    }

    #[track_caller]
    pub fn ask(&mut self, line: impl AsRef<str>) -> String {
        self.send(line.as_ref());
        self.answer()
    }

    /// Asks for something that must work, and gives its value.
    #[track_caller]
    pub fn get(&mut self, line: impl AsRef<str>) -> String {
        let answer = self.ask(&line);
        let value = answer.strip_prefix("ok");
        value
            .unwrap_or_else(|| panic!("`{}` gave {answer}", line.as_ref()))
            .trim()
            .to_owned()
    }

    #[track_caller]
    pub fn number(&mut self, line: impl AsRef<str>) -> u32 {
        self.get(line).parse().unwrap()
    }

    /// Aims `line` at `victim`, whose PID and canary stand in it as `PID` and `ADDRESS`.
    #[track_caller]
    pub fn aim(&mut self, line: &str, victim: &Self) -> String {
        self.ask(
            line.replace("PID", &victim.pid.to_string())
                .replace("ADDRESS", &victim.canary.to_string()),
        )
    }

    /// Sends a line that replaces the probe with another.
    pub fn become_another(&mut self, line: &str) {
        self.send(line);
        self.read_identity();
    }

    /// Its memory, signals, tracer, limits and priority.
    #[track_caller]
    pub fn state(&mut self) -> String {
        self.get("state")
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the probe's end", || self.child.try_wait().unwrap())
    }

    pub fn finish(&mut self) -> ExitStatus {
        self.input = None;
        self.wait()
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.input = None;
        // A guard tidies up when its command ends, so it gets a moment for that.
        for _ in 0..500 {
            if !matches!(self.child.try_wait(), Ok(None)) {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        let _ = self.child.kill();
    }
}
