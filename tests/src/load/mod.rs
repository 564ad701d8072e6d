//! What the benchmark and the load runs share: a lean client, and the processes that it talks to.

mod client;

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub use client::{Answer, Client, between, read_http};

/// The size of the answer to the tool `dump`.
pub const LARGE: usize = 16 << 20;
/// A process that is still there by then is killed, which fails whatever waits on it.
const LONGEST_LIFE: Duration = Duration::from_secs(20 * 60);

/// A policy for `bench-echo` with an argument rule on each tool, and `limit` on all of them.
pub fn policy(limit: &str) -> String {
    format!(
        "version: 1
default: deny
all_tools:
  limits: [{limit}]
tools:
  echo: &tool
    arguments:
      number: {{gte: 0, exists: true}}
      text: {{max_bytes: 256}}
    log_arguments: [number]
  dump: *tool
"
    )
}

/// A child that is ended when this is dropped.
pub struct Running {
    pub child: Child,
    _watchdog: mpsc::Sender<()>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let child = spawned.unwrap_or_else(|error| panic!("starting {command:?}: {error}"));
        let (pid, (_watchdog, dropped)) = (pid_of(&child), mpsc::channel());
        std::thread::spawn(move || {
            if dropped.recv_timeout(LONGEST_LIFE) == Err(RecvTimeoutError::Timeout) {
                let _ = kill(pid, Signal::SIGKILL);
            }
        });
        Self { child, _watchdog }
    }

    /// `bench-echo` on HTTP, and its address.
    pub fn echo(program: &Path) -> (Self, SocketAddr) {
        let mut echo = Self::start(Command::new(program).arg("--http"));
        let mut lines = BufReader::new(echo.child.stdout.take().unwrap()).lines();
        (echo, lines.next().unwrap().unwrap().parse().unwrap())
    }

    /// A guard that was told `--listen 0`, and its address. Its standard error goes to `said`.
    pub fn listener(guard: &mut Command, said: &Path) -> (Self, SocketAddr) {
        let mut guard = Self::start(guard.stderr(std::fs::File::create(said).unwrap()));
        let address = crate::wait_for("the guard to listen", || {
            let has_ended = guard.child.try_wait().unwrap().is_some();
            let said = std::fs::read_to_string(said).unwrap();
            assert!(!has_ended, "{said}");
            between(&said, "listening on http://", '/')?.parse().ok()
        });
        (guard, address)
    }

    /// A figure of `/proc/PID/status` that is in kB, in bytes.
    pub fn memory(&self, field: &str) -> u64 {
        memory_of(self.child.id(), field)
    }

    pub fn descriptors(&self) -> usize {
        let folder = format!("/proc/{}/fd", self.child.id());
        std::fs::read_dir(folder).unwrap().count()
    }

    pub fn stop(&mut self) -> ExitStatus {
        if self.child.try_wait().unwrap().is_none() {
            kill(pid_of(&self.child), Signal::SIGTERM).unwrap();
        }
        self.child.wait().unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop();
    }
}

fn pid_of(child: &Child) -> Pid {
    Pid::from_raw(child.id().try_into().unwrap())
}

pub fn memory_of(pid: u32, field: &str) -> u64 {
    let figure = crate::confine::status_of(pid, field).unwrap();
    figure.trim_end_matches(" kB").parse::<u64>().unwrap() << 10
}

pub fn allow_many_descriptors() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most.min(65_536), most).unwrap();
}
