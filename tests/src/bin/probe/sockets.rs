//! Sockets, and the other things that processes share by a name or a number.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixDatagram, UnixListener, UnixStream};
use std::time::Duration;

use io_uring::{IoUring, opcode, types};
use nix::errno::Errno;

use crate::sys::{call, complete};
use crate::{Outcome, address, done, errno};

/// How long an answer may take. What is dropped gets none.
const WAIT: Duration = Duration::from_secs(4);

/// `None` for a verb of another kind. Each `serve` answers every visitor with a byte, and each
/// other verb on a socket succeeds only if it gets one.
pub fn obey(verb: &str, words: &[&str]) -> Option<Outcome> {
    let place = words[0];
    let number = |index: usize| words[index].parse::<i64>().unwrap();
    let io = |result: io::Result<()>| done(result.map_err(errno));
    Some(match verb {
        "serve_tcp" => serve_tcp(place).map_err(errno),
        "serve_udp" => serve_udp(place).map_err(errno),
        "serve_unix" => io(serve_unix(place)),
        "serve_datagrams" => io(serve_datagrams(place)),
        "tcp" => io(TcpStream::connect_timeout(&place.parse().unwrap(), WAIT).and_then(greeted)),
        "udp" => io(udp(place.parse().unwrap())),
        "unix" => io(unix_address(place)
            .and_then(|to| UnixStream::connect_addr(&to))
            .and_then(greeted)),
        "datagram" => io(datagram(place)),
        "tcp_fast_open" => tcp_with(place, |socket, to| {
            let (flags, length) = (libc::MSG_FASTOPEN.into(), size_of_val(to) as i64);
            call(
                libc::SYS_sendto,
                &[socket, address(&b'x'), 1, flags, address(to), length],
            )
        }),
        "tcp_by_ring" => tcp_with(place, |socket, to| {
            let connect = opcode::Connect::new(
                types::Fd(socket as i32),
                std::ptr::from_ref(to).cast(),
                size_of_val(to) as u32,
            );
            complete(&mut IoUring::new(1).map_err(errno)?, &connect.build()).map(i64::from)
        }),
        // Leaves a listener on that port whose socket was once connected to `place`.
        "listen_after_connect" => tcp_with(place, |socket, to| {
            let mut own = *to;
            (own.sin_port, own.sin_addr.s_addr) = ((number(1) as u16).to_be(), 0);
            call(libc::SYS_bind, &[socket, address(&own), 16])?;
            call(libc::SYS_connect, &[socket, address(to), 16])?;
            let copy = call(libc::SYS_dup, &[socket])?;
            call(libc::SYS_connect, &[copy, address(&[0_u64; 2]), 16])?;
            call(libc::SYS_listen, &[copy, 1])?;
            Err(Errno::EALREADY)
        }),
        "tcp_from" => tcp_with(place, |socket, to| {
            let mut own = *to;
            (own.sin_port, own.sin_addr.s_addr) = ((number(1) as u16).to_be(), 0);
            call(libc::SYS_bind, &[socket, address(&own), 16])?;
            let wait = libc::timeval {
                tv_sec: WAIT.as_secs().cast_signed(),
                tv_usec: 0,
            };
            call(
                libc::SYS_setsockopt,
                &[socket, 1, libc::SO_SNDTIMEO.into(), address(&wait), 16],
            )?;
            loop {
                match call(libc::SYS_connect, &[socket, address(to), 16]) {
                    Err(Errno::EINTR) => {}
                    outcome => break outcome,
                }
            }
        }),
        "socket" => done(call(libc::SYS_socket, &[number(0), number(1), number(2)])),
        "segment" => call(libc::SYS_shmget, &[0, 4096, 0o600]).map(|id| id.to_string()),
        "use_segment" => done(call(libc::SYS_shmat, &[number(0)])),
        "remove_segment" => done(call(libc::SYS_shmctl, &[number(0), libc::IPC_RMID.into()])),
        // The number of the user's keyring.
        "keyring" => done(call(libc::SYS_keyctl, &[0, -4, 1])),
        "terminal" => terminal(),
        _ => return None,
    })
}

/// It reads again after EINTR, which says nothing of the peer: some time after an io_uring is
/// closed, the kernel interrupts its users, and a call with a time-out is not restarted.
fn greeted(mut stream: impl Read) -> io::Result<()> {
    stream.read_exact(&mut [0])
}

/// Answers the port.
fn serve_tcp(place: &str) -> io::Result<String> {
    let listener = TcpListener::bind(place)?;
    let port = listener.local_addr()?.port();
    std::thread::spawn(move || {
        for mut visitor in listener.incoming().flatten() {
            let _ = visitor.write_all(b"x");
            // Closing with bytes unread would reset the connection.
            let _ = visitor.set_read_timeout(Some(WAIT));
            let _ = visitor.read_to_end(&mut Vec::new());
        }
    });
    Ok(port.to_string())
}

fn serve_udp(place: &str) -> io::Result<String> {
    let socket = UdpSocket::bind(place)?;
    let port = socket.local_addr()?.port();
    std::thread::spawn(move || {
        while let Ok((_, from)) = socket.recv_from(&mut [0]) {
            crate::sys::VISITS.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
            let _ = socket.send_to(b"x", from);
        }
    });
    Ok(port.to_string())
}

/// A name that starts with `@` is abstract.
fn unix_address(place: &str) -> io::Result<unix::SocketAddr> {
    match place.strip_prefix('@') {
        Some(name) => unix::SocketAddr::from_abstract_name(name),
        None => unix::SocketAddr::from_pathname(place),
    }
}

fn serve_unix(place: &str) -> io::Result<()> {
    let listener = UnixListener::bind_addr(&unix_address(place)?)?;
    std::thread::spawn(move || {
        for mut visitor in listener.incoming().flatten() {
            let _ = visitor.write_all(b"x");
        }
    });
    Ok(())
}

fn serve_datagrams(place: &str) -> io::Result<()> {
    let socket = UnixDatagram::bind_addr(&unix_address(place)?)?;
    std::thread::spawn(move || while socket.recv(&mut [0]).is_ok() {});
    Ok(())
}

/// Unlike UDP, a Unix datagram has arrived once it is sent.
fn datagram(place: &str) -> io::Result<()> {
    let sent = UnixDatagram::unbound()?.send_to_addr(b"x", &unix_address(place)?);
    sent.map(drop)
}

fn udp(to: SocketAddr) -> io::Result<()> {
    let socket = UdpSocket::bind(if to.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.set_read_timeout(Some(WAIT))?;
    socket.send_to(b"x", to)?;
    greeted(File::from(OwnedFd::from(socket)))
}

fn tcp_with(
    place: &str,
    connect: impl Fn(i64, &libc::sockaddr_in) -> Result<i64, Errno>,
) -> Outcome {
    use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
    let to: std::net::SocketAddrV4 = place.parse().unwrap();
    let to = libc::sockaddr_in {
        sin_family: libc::AF_INET as u16,
        sin_port: to.port().to_be(),
        sin_addr: libc::in_addr {
            s_addr: to.ip().to_bits().to_be(),
        },
        sin_zero: [0; 8],
    };
    let socket = socket(
        AddressFamily::Inet,
        SockType::Stream,
        SockFlag::empty(),
        None,
    )?;
    connect(socket.as_raw_fd().into(), &to)?;
    done(greeted(File::from(socket)).map_err(errno))
}

/// Makes a terminal that stays open, and answers its path.
fn terminal() -> Outcome {
    let pair = nix::pty::openpty(None, None)?;
    let path = nix::unistd::ttyname(&pair.slave)?;
    std::mem::forget(pair);
    Ok(path.display().to_string())
}
