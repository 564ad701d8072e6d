//! Carries TCP and UDP from an address inside a network namespace to the same address on the host.

use std::collections::HashMap;
use std::io;
use std::net::{
    IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket,
};
use std::sync::{Arc, Weak};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};

/// For each address and protocol. A connection takes two threads.
const MAX_PEERS: usize = 256;
/// A UDP peer is forgotten once the host has sent it nothing for so long.
const UDP_IDLE: Duration = Duration::from_secs(60);
const MAX_DATAGRAM: usize = 65536;
const PAUSE: Duration = Duration::from_millis(2);
const MAX_BIND_TRIES: usize = 500;

pub(super) struct Relay {
    address: SocketAddr,
    tcp: TcpListener,
    udp: UdpSocket,
}

impl Relay {
    /// Call it inside the namespace.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let mut tcp = TcpListener::bind(address);
        // A new IPv6 address is tentative for a moment.
        for _ in 0..MAX_BIND_TRIES {
            if tcp
                .as_ref()
                .is_err_and(|cause| cause.kind() == io::ErrorKind::AddrNotAvailable)
            {
                std::thread::sleep(PAUSE);
                tcp = TcpListener::bind(address);
            }
        }
        Ok(Self {
            address,
            tcp: tcp?,
            udp: UdpSocket::bind(address)?,
        })
    }

    /// Call it on the host's network.
    pub fn start(self) {
        let Self { address, tcp, udp } = self;
        spawn(move || accept(&tcp, address));
        spawn(move || forward_datagrams(&Arc::new(udp), address));
    }
}

/// Where no thread can be had, the sockets in `work` close, and the backend sees that.
fn spawn(work: impl FnOnce() -> io::Result<()> + Send + 'static) {
    let _ = std::thread::Builder::new().spawn(work);
}

fn accept(listener: &TcpListener, address: SocketAddr) -> io::Result<()> {
    let peers = Arc::new(());
    loop {
        let Ok((inside, _)) = listener.accept() else {
            std::thread::sleep(PAUSE);
            continue;
        };
        if Arc::strong_count(&peers) > MAX_PEERS {
            continue;
        }
        let place = peers.clone();
        spawn(move || {
            let _place = place;
            let Ok(outside) = TcpStream::connect(address) else {
                // Too late to refuse the connection, so it is reset.
                let at_once = libc::linger {
                    l_onoff: 1,
                    l_linger: 0,
                };
                return Ok(setsockopt(&inside, sockopt::Linger, &at_once)?);
            };
            std::thread::scope(|scope| {
                std::thread::Builder::new().spawn_scoped(scope, || copy(&outside, &inside))?;
                copy(&inside, &outside)
            })
        });
    }
}

fn copy(mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
    // A debugger's packets are small, and each waits for an answer.
    let copied = to
        .set_nodelay(true)
        .and_then(|()| io::copy(&mut from, &mut to));
    to.shutdown(if copied.is_ok() {
        Shutdown::Write
    } else {
        Shutdown::Both
    })
}

fn forward_datagrams(inside: &Arc<UdpSocket>, address: SocketAddr) -> io::Result<()> {
    let mut peers: HashMap<SocketAddr, Weak<UdpSocket>> = HashMap::new();
    let mut datagram = vec![0; MAX_DATAGRAM];
    loop {
        let (length, peer) = inside.recv_from(&mut datagram)?;
        peers.retain(|_, outside| outside.strong_count() > 0);
        let outside = match peers.get(&peer).and_then(Weak::upgrade) {
            None if peers.len() < MAX_PEERS => open_for(inside.clone(), peer, address).ok(),
            known => known,
        };
        if let Some(outside) = outside {
            peers.insert(peer, Arc::downgrade(&outside));
            // A datagram may be lost.
            let _ = outside.send(&datagram[..length]);
        }
    }
}

/// A socket on the host whose answers go back to `peer`.
fn open_for(
    inside: Arc<UdpSocket>,
    peer: SocketAddr,
    address: SocketAddr,
) -> io::Result<Arc<UdpSocket>> {
    let any: IpAddr = match address {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let outside = Arc::new(UdpSocket::bind((any, 0))?);
    outside.connect(address)?;
    outside.set_read_timeout(Some(UDP_IDLE))?;
    let answers = outside.clone();
    spawn(move || {
        let mut datagram = vec![0; MAX_DATAGRAM];
        loop {
            let length = match answers.recv(&mut datagram) {
                // A read with a time-out is not restarted after a signal, or after a stop.
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                received => received?,
            };
            inside.send_to(&datagram[..length], peer)?;
        }
    });
    Ok(outside)
}
