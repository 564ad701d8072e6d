//! A real Redis server of the test's own, with a password and persistence.

use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::Signal;

use crate::wait_for;

pub struct Redis {
    folder: tempfile::TempDir,
    address: SocketAddr,
    server: Option<Child>,
}

impl Redis {
    pub const PASSWORD: &str = "correct-horse";

    pub fn start() -> Self {
        let mut redis = Self {
            folder: tempfile::tempdir().unwrap(),
            address: crate::wire::unused_address(),
            server: None,
        };
        redis.revive();
        redis
    }

    pub fn dsn(&self) -> String {
        format!("redis://:{}@{}/0", Self::PASSWORD, self.address)
    }

    /// What `redis-cli` prints for one command.
    pub fn command(&self, words: &[&str]) -> String {
        let mut client = Command::new("redis-cli");
        client.env("REDISCLI_AUTH", Self::PASSWORD);
        client.args([
            "-h",
            &self.address.ip().to_string(),
            "-p",
            &self.address.port().to_string(),
        ]);
        let output = client.args(words).output().expect("redis-cli is installed");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    pub fn signal(&self, signal: Signal) {
        crate::confine::signal(self.server.as_ref().unwrap().id(), signal);
    }

    /// Ends the server with SIGKILL.
    pub fn crash(&mut self) {
        if let Some(mut server) = self.server.take() {
            server.kill().unwrap();
            server.wait().unwrap();
        }
    }

    /// Starts the server on what it has stored.
    pub fn revive(&mut self) {
        let mut server = Command::new("redis-server");
        server.args([
            "--bind",
            &self.address.ip().to_string(),
            "--port",
            &self.address.port().to_string(),
        ]);
        server.args(["--requirepass", Self::PASSWORD, "--save", ""]);
        // Without fsync the log still outlives the process, and a busy disk cannot slow the test.
        server.args(["--appendonly", "yes", "--appendfsync", "no"]);
        server.current_dir(self.folder.path()).stdout(Stdio::null());
        self.server = Some(server.spawn().expect("redis-server is installed"));
        wait_for("Redis to answer", || {
            (self.command(&["PING"]) == "PONG").then_some(())
        });
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.crash();
    }
}
