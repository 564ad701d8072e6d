//! Which sockets a sandboxed backend may make, and the connections that are made for it.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use libc::{
    AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, IPPROTO_TCP, IPPROTO_UDP, SOCK_CLOEXEC, SOCK_DGRAM,
    SOCK_NONBLOCK, SOCK_SEQPACKET, SOCK_STREAM,
};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, getsockopt, socketpair, sockopt};
use rustix::fs::{Mode, OFlags};

use super::access::Access;
use super::caller::Caller;
use super::reply::{Failure, Outcome, Reply};
use super::request::{Addressed, NewSocket};
use super::walk::{Location, Walk, by_descriptor, is_same, path_of};
use crate::guarded_files::open_in_place;
use crate::sandbox::Rules;
use crate::sys::socket;
use guard_common::Operation;
use guard_os::process::descendants;

pub(super) struct Sockets {
    addresses: Vec<SocketAddr>,
    /// Each listed socket, and its folder on the host, which the backend may not even see.
    named: Vec<(PathBuf, File)>,
    /// The domain has a network namespace, so the loopback and the abstract names are its own.
    is_isolated: bool,
    /// Landlock judges where a Unix datagram goes. The supervisor never sees that.
    has_unix_datagrams: bool,
}

#[derive(PartialEq)]
enum Address<'a> {
    Ip(SocketAddr),
    Path(&'a Path),
    Abstract(&'a [u8]),
    /// It leads nowhere: it is malformed, it undoes a connection, or it is the kernel's.
    Other,
}

impl<'a> Address<'a> {
    fn parse(bytes: &'a [u8]) -> Self {
        let Some((family, rest)) = bytes.split_first_chunk() else {
            return Self::Other;
        };
        let ip = |ip: Option<IpAddr>| match (ip, rest.first_chunk()) {
            (Some(ip), Some(port)) => {
                Self::Ip((ip.to_canonical(), u16::from_be_bytes(*port)).into())
            }
            _ => Self::Other,
        };
        let after = |offset: usize| rest.get(offset..).unwrap_or_default();
        match (u16::from_ne_bytes(*family).into(), rest) {
            (AF_INET, _) => ip(after(2).first_chunk::<4>().map(|it| IpAddr::from(*it))),
            (AF_INET6, _) => ip(after(6).first_chunk::<16>().map(|it| IpAddr::from(*it))),
            (AF_UNIX, [0, name @ ..]) => Self::Abstract(name),
            (AF_UNIX, [_, ..]) => {
                let path = rest.split(|byte| *byte == 0).next().unwrap_or_default();
                Self::Path(OsStr::from_bytes(path).as_ref())
            }
            _ => Self::Other,
        }
    }
}

/// The kernel takes an unspecified address for one of the loopback's, and the socket's own address
/// decides which. So it is given one that leaves it no choice.
fn specified(mut bytes: Vec<u8>) -> Vec<u8> {
    if let Address::Ip(address) = Address::parse(&bytes)
        && address.ip().is_unspecified()
    {
        let end = if i32::from(bytes[0]) == AF_INET {
            8
        } else {
            24
        };
        bytes[end - 1] = 1;
        if address.is_ipv4() {
            bytes[end - 4] = 127;
        }
    }
    bytes
}

fn unix_address(path: &[u8]) -> Vec<u8> {
    [&(AF_UNIX as u16).to_ne_bytes()[..], path].concat()
}

impl Sockets {
    /// Call it before any mount hides the folders of the listed sockets.
    pub fn new(rules: &Rules, is_isolated: bool, has_unix_datagrams: bool) -> io::Result<Self> {
        let with_folder =
            |path: &PathBuf| Ok((path.clone(), open_in_place(path.parent().unwrap_or(path))?));
        let canonical = |address: &SocketAddr| {
            let ip = match address.ip().to_canonical() {
                IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
                IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
                ip => ip,
            };
            SocketAddr::new(ip, address.port())
        };
        Ok(Self {
            addresses: rules.addresses.iter().map(canonical).collect(),
            named: rules
                .sockets
                .iter()
                .map(with_folder)
                .collect::<io::Result<_>>()?,
            is_isolated,
            has_unix_datagrams,
        })
    }

    pub fn create(&self, new: NewSocket) -> Outcome {
        let (flags, family) = (new.kind & (SOCK_CLOEXEC | SOCK_NONBLOCK), new.family);
        let (kind, close_on_exec) = (new.kind & !flags, flags & SOCK_CLOEXEC != 0);
        let is_open = match (family, kind, new.protocol) {
            (AF_UNIX, SOCK_STREAM | SOCK_SEQPACKET, _) => true,
            (AF_UNIX, SOCK_DGRAM, _) => self.has_unix_datagrams,
            (AF_INET | AF_INET6, SOCK_STREAM, 0 | IPPROTO_TCP) => true,
            (AF_INET | AF_INET6, SOCK_DGRAM, 0 | IPPROTO_UDP) => self.is_isolated,
            // The C library and `ss` list interfaces and sockets with these.
            (AF_NETLINK, _, libc::NETLINK_ROUTE | libc::NETLINK_SOCK_DIAG) => true,
            _ => false,
        };
        if is_open && new.is_fixed {
            return Ok(Reply::Resume);
        }
        let Some((memory, address)) = new.pair else {
            if !is_open {
                return Err(Failure::denied(
                    Operation::SocketFamily,
                    describe(family, kind),
                ));
            }
            let file = socket::open(family, new.kind, new.protocol)?;
            return Ok(Reply::Descriptor {
                file,
                close_on_exec,
            });
        };
        let kind = match (family, kind) {
            (AF_UNIX, SOCK_STREAM) => SockType::Stream,
            (AF_UNIX, SOCK_DGRAM) if is_open => SockType::Datagram,
            // It keeps messages apart as a datagram pair does, but can send only to its other end.
            (AF_UNIX, SOCK_DGRAM | SOCK_SEQPACKET) => SockType::SeqPacket,
            _ => return Err(Errno::EOPNOTSUPP.into()),
        };
        let flags = SockFlag::from_bits_truncate(flags | SOCK_CLOEXEC);
        let files = socketpair(AddressFamily::Unix, kind, None, flags)?.into();
        Ok(Reply::Pair {
            files,
            close_on_exec,
            memory: memory?,
            address,
        })
    }

    /// A send whose flags the caller can still change, and so make it connect.
    pub fn send(&self) -> Outcome {
        match self.is_isolated {
            true => Ok(Reply::Resume),
            false => Err(Failure::denied(
                Operation::SocketFamily,
                "sendto or sendmsg through socketcall",
            )),
        }
    }

    pub fn bind(&self, access: &mut Access, caller: &Caller, call: Addressed) -> Outcome {
        // Landlock lets the caller itself make no socket file.
        let Address::Path(path) = Address::parse(&call.address) else {
            return Ok(Reply::Resume);
        };
        let (start, path) = (
            call.working_folder.try_clone()?,
            path.as_os_str().as_bytes().into(),
        );
        let mut walk = Walk::new(caller);
        let entry = walk.entry(Location { start, path })?;
        if entry.open().is_ok() {
            return Err(Errno::EADDRINUSE.into());
        }
        access.check_name(&entry)?;
        // A socket's peers learn its path as it was bound. The backend can change no name on the
        // way meanwhile, since every such change passes through this thread.
        let is_plain =
            !walk.is_personal && is_same(&caller.root.metadata()?, &Path::new("/").metadata()?);
        let (folder, address) = match is_plain {
            true => (&call.working_folder, call.address),
            false => (&entry.folder, unix_address(&entry.name())),
        };
        rustix::process::fchdir(folder)?;
        socket::bind(call.socket.as_fd(), &address)?;
        access.claim(&entry.open()?.metadata()?);
        Ok(Reply::Done)
    }

    pub fn connect(&self, access: &Access, caller: &Caller, call: Addressed) -> Outcome {
        let Addressed {
            socket,
            address,
            working_folder,
        } = call;
        let address = specified(address);
        // `held` keeps the destination the same until the connection is made.
        let (address, held) = match Address::parse(&address) {
            Address::Ip(ip) if self.addresses.contains(&ip) => (address, None),
            Address::Ip(ip) if !ip.ip().is_loopback() => {
                return Err(Failure::denied(Operation::Network, ip));
            }
            local @ (Address::Ip(_) | Address::Abstract(_)) if !self.is_isolated => {
                let listener = own_listener(&socket, &local).ok_or(Errno::ECONNREFUSED)?;
                (address, Some(listener))
            }
            Address::Path(path) => {
                let file = self.named(access, caller, working_folder, path)?;
                (
                    unix_address(by_descriptor(&file).as_os_str().as_bytes()),
                    Some(file),
                )
            }
            _ => (address, None),
        };
        let blocks = !rustix::fs::fcntl_getfl(&socket)?.contains(OFlags::NONBLOCK);
        let connect = move || -> Outcome {
            let _held = held;
            socket::connect(socket.as_fd(), &address)?;
            Ok(Reply::Done)
        };
        match blocks {
            true => Ok(Reply::Later(Box::new(move |_| connect()))),
            false => connect(),
        }
    }

    /// The socket at `path`, if it is listed or the domain's own.
    fn named(
        &self,
        access: &Access,
        caller: &Caller,
        start: File,
        path: &Path,
    ) -> Result<File, Failure> {
        let listed = |path: &Path| {
            let (_, folder) = self.named.iter().find(|(listed, _)| listed == path)?;
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            Some(rustix::fs::openat(
                folder,
                path.file_name()?,
                flags,
                Mode::empty(),
            ))
        };
        if let Some(file) = listed(path) {
            return Ok(file?.into());
        }
        let path = path.as_os_str().as_bytes().into();
        let file = Walk::new(caller)
            .find(Location { start, path }, true)?
            .file()?;
        let (metadata, path) = (file.metadata()?, path_of(&file)?);
        match metadata.file_type().is_socket() {
            false => Err(Errno::ECONNREFUSED.into()),
            true if access.is_own(&metadata) || listed(&path).is_some() => Ok(file),
            // Programs take this error as leave to replace what an earlier run left.
            true if is_stale(&file) => Err(Errno::ECONNREFUSED.into()),
            true => Err(Failure::denied(Operation::UnixSocket, path.display())),
        }
    }
}

/// Whether no socket is bound to this file. Connecting a datagram socket tells, and reaches no server.
fn is_stale(file: &File) -> bool {
    let tried = UnixDatagram::unbound().and_then(|probe| probe.connect(by_descriptor(file)));
    tried.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

/// The domain's socket that a connection from `from` to `address` would reach on the host's network.
fn own_listener(from: &File, address: &Address<'_>) -> Option<File> {
    let kind = getsockopt(from, sockopt::SockType).ok()?;
    let takes_it = |socket: &File| {
        let bound = socket::local_address(socket.as_fd()).ok()?;
        let is_there = match (Address::parse(&bound), address) {
            (Address::Ip(bound), Address::Ip(to)) => {
                let is_dual = || socket::is_dual_stack(socket.as_fd());
                bound.port() == to.port()
                    && match bound.ip() {
                        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => to.is_ipv4(),
                        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => to.is_ipv6() || is_dual(),
                        ip => ip == to.ip(),
                    }
            }
            (bound, _) => bound == *address,
        };
        let listens = kind == SockType::Datagram || getsockopt(socket, sockopt::AcceptConn).ok()?;
        Some(is_there && listens && getsockopt(socket, sockopt::SockType) == Ok(kind))
    };
    descendants(&[std::process::id()])
        .into_iter()
        .find_map(|stat| {
            let member = Caller::of(stat.pid.cast_unsigned()).ok()?;
            let entries = std::fs::read_dir(format!("/proc/{}/fd", stat.pid))
                .ok()?
                .flatten();
            let is_socket = |link: PathBuf| link.as_os_str().as_bytes().starts_with(b"socket:");
            entries
                .filter(|entry| entry.path().read_link().is_ok_and(is_socket))
                .filter_map(|entry| {
                    member
                        .descriptor(entry.file_name().to_str()?.parse().ok()?)
                        .ok()
                })
                .find(|socket| takes_it(socket) == Some(true))
        })
}

fn describe(family: i32, kind: i32) -> String {
    match (family, kind) {
        (AF_UNIX, _) => "Unix datagrams".into(),
        (AF_INET | AF_INET6, SOCK_DGRAM) => "UDP or ICMP".into(),
        _ => format!("family {family}, type {kind}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_read_as_the_kernel_reads_it() {
        let mapped = Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped().octets();
        let six = [&[10, 0, 0, 80, 0, 0, 0, 0][..], &mapped].concat();
        let expected = Address::Ip("192.0.2.1:80".parse().unwrap());
        assert!(Address::parse(&six) == expected);
        assert!(Address::parse(&[2, 0, 0, 80, 192, 0, 2, 1]) == expected);
        assert!(Address::parse(b"\x01\0/a\0junk") == Address::Path("/a".as_ref()));
        assert!(Address::parse(b"\x01\0\0a\0") == Address::Abstract(b"a\0"));
        for short in [&six[..23], &[2, 0, 0], &[1, 0], &[1], &[]] {
            assert!(Address::parse(short) == Address::Other);
        }
    }
}
