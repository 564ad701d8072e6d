//! Real Redis servers and Sentinels of the test's own, with a password and persistence.

use std::net::{IpAddr, SocketAddr};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::Signal;

use crate::{Lab, wait_for};

pub struct Redis {
    folder: Lab,
    pub address: SocketAddr,
    is_sentinel: bool,
    has_tls: bool,
    server: Option<Child>,
}

impl Redis {
    pub const PASSWORD: &str = "correct-horse";
    /// The name under which Sentinels know the master.
    pub const MASTER: &str = "lab";

    pub fn start() -> Self {
        Self::master(None)
    }

    /// With an `authority` it speaks only TLS, and asks for a client certificate.
    pub fn master(authority: Option<&Authority>) -> Self {
        Self::launch(authority, false, |_| String::new())
    }

    /// Use [`Self::await_replicas`] on the master before relying on it.
    pub fn replica(&self, authority: Option<&Authority>) -> Self {
        let (ip, port) = (self.address.ip(), self.address.port());
        Self::launch(authority, false, |_| format!("replicaof {ip} {port}"))
    }

    /// A Sentinel for this master. Its quorum is out of reach until the test lowers it, so that a
    /// busy machine causes no failover.
    pub fn sentinel(&self, authority: Option<&Authority>) -> Self {
        let (ip, port) = (self.address.ip(), self.address.port());
        let (name, password) = (Self::MASTER, Self::PASSWORD);
        Self::launch(authority, true, |own| {
            format!(
                "sentinel monitor {name} {ip} {port} 9\n\
                 sentinel auth-pass {name} {password}\n\
                 sentinel down-after-milliseconds {name} 1500\n\
                 sentinel failover-timeout {name} 10000\n\
                 sentinel announce-ip {own}"
            )
        })
    }

    fn launch(
        authority: Option<&Authority>,
        is_sentinel: bool,
        role: impl FnOnce(IpAddr) -> String,
    ) -> Self {
        let (folder, address) = (Lab::default(), crate::wire::unused_address());
        let (ip, port, password) = (address.ip(), address.port(), Self::PASSWORD);
        let mut settings = format!("bind {ip}\nrequirepass {password}\n{}\n", role(ip));
        if !is_sentinel {
            // Without fsync the log still outlives the process, and a busy disk cannot slow the test.
            settings += &format!(
                "save \"\"\nappendonly yes\nappendfsync no\nmasterauth {password}\n\
                 replica-announce-ip {ip}\nrepl-diskless-sync-delay 0\n"
            );
        }
        settings += &match authority {
            Some(authority) => {
                authority.issue(&folder, ip);
                format!(
                    "port 0\ntls-port {port}\ntls-replication yes\ntls-cert-file own.pem\n\
                     tls-key-file own.key\ntls-ca-cert-file {}\n",
                    authority.certificate()
                )
            }
            None => format!("port {port}\n"),
        };
        folder.write("redis.conf", settings);
        let mut redis = Self {
            folder,
            address,
            is_sentinel,
            has_tls: authority.is_some(),
            server: None,
        };
        redis.revive();
        redis
    }

    pub fn dsn(&self) -> String {
        let scheme = if self.has_tls { "rediss" } else { "redis" };
        format!("{scheme}://:{}@{}/0", Self::PASSWORD, self.address)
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
        if self.has_tls {
            client.args("--tls --insecure --cert own.pem --key own.key".split(' '));
        }
        client.current_dir(self.folder.path(""));
        let output = client.args(words).output().expect("redis-cli is installed");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    /// Waits until so many replicas follow this master.
    pub fn await_replicas(&self, count: usize) {
        wait_for("replicas to follow", || {
            let report = self.command(&["INFO", "replication"]);
            (report.matches("state=online").count() == count).then_some(())
        });
        // A replica that is online may still be loading its data.
        wait_for("replicas to catch up", || {
            self.command(&["PUBLISH", "test", "anything"]);
            let report = self.command(&["INFO", "replication"]);
            (!report.contains(",offset=0,")).then_some(())
        });
    }

    /// Restarts the server with a certificate for `ip`.
    pub fn certify_as(&mut self, authority: &Authority, ip: IpAddr) {
        self.crash();
        authority.issue(&self.folder, ip);
        self.revive();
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
        // `redis-sentinel` is the same program. Its Debian package is not used, because installing
        // that starts a Sentinel with no password on every interface.
        let mut server = Command::new("redis-server");
        server.arg(self.folder.path("redis.conf"));
        server.args(self.is_sentinel.then_some("--sentinel"));
        server.current_dir(self.folder.path(""));
        server.stdout(Stdio::null());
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

/// A lab's certificate authority, with one client certificate that it has signed.
pub struct Authority(Lab);

impl Default for Authority {
    fn default() -> Self {
        let authority = Self(Lab::default());
        new_certificate(&authority.0, "-subj /CN=ca -out ca.pem -keyout ca.key");
        authority.issue(&authority.0, [127, 0, 0, 1].into());
        authority
    }
}

impl Authority {
    pub fn certificate(&self) -> String {
        self.file("ca.pem")
    }

    /// The files of the client certificate and of its key.
    pub fn client(&self) -> [String; 2] {
        ["own.pem", "own.key"].map(|name| self.file(name))
    }

    fn file(&self, name: &str) -> String {
        self.0.path(name).display().to_string()
    }

    /// Writes `own.pem` and `own.key`.
    fn issue(&self, folder: &Lab, ip: IpAddr) {
        let (certificate, key) = (self.certificate(), self.file("ca.key"));
        let flags = format!(
            "-subj /CN=own -CA {certificate} -CAkey {key} -addext subjectAltName=IP:{ip} \
             -addext basicConstraints=CA:FALSE -out own.pem -keyout own.key"
        );
        new_certificate(folder, &flags);
    }
}

fn new_certificate(folder: &Lab, flags: &str) {
    let mut openssl = Command::new("openssl");
    openssl.args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes".split(' '));
    let made = openssl.args(flags.split(' ')).current_dir(folder.path(""));
    let made = made.output().expect("openssl is installed");
    assert!(made.status.success(), "{made:?}");
}
