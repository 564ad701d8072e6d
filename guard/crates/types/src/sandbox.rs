//! What a policy or a command line asks of a sandbox.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// What is opened beyond a sandbox's defaults, and its limits. The default value is `--sandbox`.
///
/// Paths are as written: they may start with `~`, or be relative to the working folder.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sandbox {
    /// A policy's `write`. `None` is the working folder.
    pub workspace: Option<Vec<PathBuf>>,
    pub read: Vec<PathBuf>,
    /// Writable beside the workspace.
    pub write: Vec<PathBuf>,
    pub connect: Vec<Destination>,
    /// What a preset says that its server needs. A path that does not exist is left out.
    pub needs: Vec<Opening>,
    /// Programs that the server starts, whose installations it needs too. `$NAME` is a variable
    /// that may name one.
    pub programs: Vec<String>,
    pub limits: Limits,
}

impl Sandbox {
    /// Opens what `later` opens too, and takes the limits that it sets.
    pub fn extend(&mut self, later: Self) {
        if let Some(more) = later.workspace {
            self.workspace.get_or_insert_default().extend(more);
        }
        self.read.extend(later.read);
        self.write.extend(later.write);
        self.connect.extend(later.connect);
        self.needs.extend(later.needs);
        self.programs.extend(later.programs);
        self.limits = Limits {
            memory_bytes: later.limits.memory_bytes.or(self.limits.memory_bytes),
            processes: later.limits.processes.or(self.limits.processes),
            millicpus: later.limits.millicpus.or(self.limits.millicpus),
        };
    }
}

/// One thing that a sandbox would otherwise keep closed. It displays as the flag that opens it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Opening {
    Read(PathBuf),
    Write(PathBuf),
    Connect(Destination),
}

impl Opening {
    /// The key under `sandbox:`, which also names the flag.
    pub fn key(&self) -> &'static str {
        match self {
            Self::Read(_) => "read",
            Self::Write(_) => "write",
            Self::Connect(_) => "connect",
        }
    }

    pub fn path(&self) -> Option<&std::path::Path> {
        match self {
            Self::Read(path) | Self::Write(path) | Self::Connect(Destination::Socket(path)) => {
                Some(path)
            }
            Self::Connect(_) => None,
        }
    }

    pub fn value(&self) -> String {
        match self {
            Self::Read(path) | Self::Write(path) => path.display().to_string(),
            Self::Connect(destination) => destination.to_string(),
        }
    }
}

impl fmt::Display for Opening {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "--{} {}", self.key(), self.value())
    }
}

/// One item of `connect`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Destination {
    /// Over TCP and UDP.
    Address(SocketAddr),
    /// A host name in lower case, which may have wildcards. It is reached through the guard's
    /// name proxy.
    Name { pattern: String, port: u16 },
    /// A Unix socket.
    Socket(PathBuf),
}

impl FromStr for Destination {
    type Err = &'static str;

    /// The error says what to write.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMS: &str = "write HOST:PORT, such as pypi.org:443, *.example.org:443, \
                             127.0.0.1:1234 or [::1]:1234, or the path of a Unix socket";
        if text.contains("://") {
            return Err("write HOST:PORT with no scheme, such as pypi.org:443");
        }
        if text.starts_with('@') {
            return Err("an abstract socket cannot be opened; give the service a path");
        }
        if ["/", "./", "../", "~/"].iter().any(|s| text.starts_with(s)) {
            return Ok(Self::Socket(text.into()));
        }
        let (host, port) = text.rsplit_once(':').ok_or(FORMS)?;
        let port = port.parse().ok().filter(|port| *port != 0).ok_or(FORMS)?;
        if let Ok(address) = text.parse::<SocketAddr>() {
            return match address.ip().to_canonical() {
                ip if ip.is_unspecified() => Err("name one address, such as 127.0.0.1"),
                ip => Ok(Self::Address(SocketAddr::new(ip, port))),
            };
        }
        let pattern = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
        if pattern == "localhost" {
            return Ok(Self::Address((IpAddr::from([127, 0, 0, 1]), port).into()));
        }
        let is_label = |label: &str| {
            let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_*".contains(&byte);
            (1..=63).contains(&label.len()) && label.bytes().all(plain)
        };
        // Resolvers read `127.1` and `0x7f000001` as addresses.
        let last = pattern.rsplit('.').next().unwrap_or_default();
        let numeric = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
        match pattern.len() <= 253 && pattern.split('.').all(is_label) && !numeric {
            true => Ok(Self::Name { pattern, port }),
            false => Err(FORMS),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => write!(formatter, "{address}"),
            Self::Name { pattern, port } => write!(formatter, "{pattern}:{port}"),
            Self::Socket(path) => write!(formatter, "{}", path.display()),
        }
    }
}

/// Whether honest programs try to write or connect to `path` in passing, and do without it.
pub fn is_routine_probe(path: &str) -> bool {
    const SERVICES: [&str; 4] = ["/run/nscd/", "/run/systemd/", "/var/lib/sss/", "/dev/log"];
    path.contains("/__pycache__")
        || SERVICES.iter().any(|service| path.starts_with(service)) && !path.ends_with("/private")
}

/// What the whole domain may use. `None` sets no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: Option<u64>,
    /// Threads count too.
    pub processes: Option<u32>,
    /// In thousandths of a CPU.
    pub millicpus: Option<u32>,
}

impl Limits {
    pub fn are_set(&self) -> bool {
        *self != Self::default()
    }

    /// Each limit that is set, as a policy's key and value.
    pub fn written(&self) -> Vec<(&'static str, String)> {
        let memory = self.memory_bytes.map(|bytes| match bytes.trailing_zeros() {
            30.. => format!("{}GiB", bytes >> 30),
            20.. => format!("{}MiB", bytes >> 20),
            _ => format!("{bytes}B"),
        });
        let processes = self.processes.map(|count| count.to_string());
        let cpus = (self.millicpus).map(|share| (f64::from(share) / 1000.0).to_string());
        let all = [("memory", memory), ("processes", processes), ("cpus", cpus)];
        let set = all.into_iter().map(|(key, value)| Some((key, value?)));
        set.flatten().collect()
    }
}

/// A sandbox's settings as they lie on the host, for the log and for `status`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    /// Set where it is the workspace by default.
    pub working_folder: Option<String>,
    pub write: Vec<String>,
    pub read: Vec<String>,
    pub connect: Vec<String>,
    /// As in [`Sandbox`].
    pub programs: Vec<String>,
    /// What was found to be the backend's own, outside the system's folders and the workspace.
    pub installation: Vec<String>,
    pub private: String,
    #[serde(flatten)]
    pub limits: Limits,
}

/// Reads an amount of memory.
pub fn parse_memory(text: &str) -> Result<u64, &'static str> {
    (crate::size::parse(text).filter(|bytes| *bytes >= 1 << 20))
        .ok_or("write a size of 1MiB or more with its unit, such as 512MiB or 4GiB")
}

/// Reads a number of CPUs, and gives thousandths. The kernel's least share is a hundredth.
pub fn parse_cpus(text: &str) -> Result<u32, &'static str> {
    let cpus = text.trim().parse::<f64>().ok();
    let cpus = cpus.filter(|cpus| (0.01..=100_000.0).contains(cpus));
    cpus.map(|cpus| (cpus * 1000.0).round() as u32)
        .ok_or("write a number of CPUs from 0.01 up, such as 2 or 0.5")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_has_one_spelling() {
        for (written, meant) in [
            ("PyPI.org.:443", "pypi.org:443"),
            ("*.example.org:80", "*.example.org:80"),
            ("localhost:1234", "127.0.0.1:1234"),
            ("[::ffff:10.0.0.1]:22", "10.0.0.1:22"),
            ("[::1]:22", "[::1]:22"),
            ("/run/a:1", "/run/a:1"),
        ] {
            assert_eq!(written.parse::<Destination>().unwrap().to_string(), meant);
        }
        for bad in [
            "",
            "pypi.org",
            "https://pypi.org:443",
            "a.org:0",
            "a.org:65536",
            "127.1:80",
            "0x7f000001:80",
            "0.0.0.0:80",
            "::1:80",
            "a..org:80",
            "a b:80",
            "@bus",
        ] {
            assert!(bad.parse::<Destination>().is_err(), "{bad}");
        }
    }

    #[test]
    fn amounts_are_read_with_their_units() {
        assert_eq!(parse_memory("4GiB"), Ok(4 << 30));
        assert_eq!(parse_memory("1.5 g"), Ok(3 << 29));
        assert_eq!(parse_memory("2GB"), Ok(2_000_000_000));
        for bad in ["512", "-1G", "nan", "inf", "4 gigs", "1e30", "", "é"] {
            assert!(parse_memory(bad).is_err(), "{bad}");
        }
        assert_eq!(parse_cpus("0.5"), Ok(500));
        assert!(parse_cpus("0").is_err() && parse_cpus("nan").is_err());
    }
}
