//! Runs one test on every pairing of a client's transport with a server's.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::mpsc::{Sender, channel};

use serde_json::Value;

use super::client::Poster;
use super::{Client, Http, Reply, run, server};
use crate::Lab;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Stdio,
    Streamable,
    Sse,
}

#[derive(Clone, Copy, Debug)]
pub struct Pairing {
    pub client: Transport,
    pub server: Transport,
}

/// An address that nothing listens on. Its loopback IP is this call's alone, so it stays free.
pub fn unused_address() -> SocketAddr {
    static CALLS: AtomicU8 = AtomicU8::new(1);
    let [.., high, low] = std::process::id().to_be_bytes();
    let own = Ipv4Addr::new(127, CALLS.fetch_add(1, Ordering::Relaxed), high, low);
    TcpListener::bind((own, 0)).unwrap().local_addr().unwrap()
}

/// The fixture server on HTTP, which ends when this is dropped.
pub struct Upstream {
    pub address: SocketAddr,
    pub process: Client,
}

impl Upstream {
    pub fn start(lab: &Lab, flags: &[&str]) -> Self {
        Self::start_at(lab, "127.0.0.1:0".parse().unwrap(), flags)
    }

    pub fn start_at(lab: &Lab, address: SocketAddr, flags: &[&str]) -> Self {
        let mut command = crate::command(&server(lab));
        command.args(["--http", &address.to_string()]);
        let process = Client::spawn(command.args(flags));
        let address = process.address();
        Self { address, process }
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }
}

/// A client, a guard and the fixture server.
pub struct Rig {
    pub client: Client,
    pub upstream: Option<Upstream>,
    pub lab: Lab,
}

impl Rig {
    /// A raw client of the guard's listener.
    pub fn http(&self) -> Http {
        Http::new(self.client.address())
    }
}

impl Pairing {
    pub const fn new(client: Transport, server: Transport) -> Self {
        Self { client, server }
    }

    /// Runs `test` on all nine at once. A failure's thread is named after its pairing.
    pub fn each(test: impl Fn(Self) + Sync) {
        use Transport::{Sse, Stdio, Streamable};
        let all = [Stdio, Streamable, Sse];
        Self::among(&all, &all, test);
    }

    pub fn among(clients: &[Transport], servers: &[Transport], test: impl Fn(Self) + Sync) {
        let test = &test;
        std::thread::scope(|scope| {
            for &client in clients {
                for &server in servers {
                    let thread =
                        std::thread::Builder::new().name(format!("{client:?} to {server:?}"));
                    thread
                        .spawn_scoped(scope, move || test(Self { client, server }))
                        .unwrap();
                }
            }
        });
    }

    /// A rig whose session is initialised.
    pub fn session(self, policy: &str) -> Rig {
        let mut rig = self.start(Lab::default(), policy, &[], &[]);
        rig.client.initialize();
        rig
    }

    pub fn start(self, lab: Lab, policy: &str, guard_flags: &[&str], server_flags: &[&str]) -> Rig {
        let mut guard = run(&lab, policy);
        guard.args(guard_flags);
        if self.client != Transport::Stdio {
            guard.args(["--listen", "127.0.0.1:0"]);
        }
        let upstream =
            (self.server != Transport::Stdio).then(|| Upstream::start(&lab, server_flags));
        match (&upstream, self.server) {
            (Some(upstream), Transport::Sse) => guard.args(["--upstream", &upstream.url("/sse")]),
            (Some(upstream), _) => guard.args(["--upstream", &upstream.url("/mcp")]),
            (None, _) => guard.arg("--").args(server(&lab)).args(server_flags),
        };
        let mut client = Client::spawn(&mut guard);
        if self.client != Transport::Stdio {
            let (http, (sender, lines)) = (Http::new(client.address()), channel());
            let post = match self.client {
                Transport::Sse => sse_client(http, sender),
                _ => streamable_client(http, sender),
            };
            client.divert(post, lines);
        }
        Rig {
            client,
            upstream,
            lab,
        }
    }
}

fn collect(open: impl FnOnce() -> Option<Reply> + Send + 'static, lines: &Sender<String>) {
    let lines = lines.clone();
    std::thread::spawn(move || {
        let mut reply = open()?;
        std::iter::from_fn(|| reply.data())
            .try_for_each(|data| lines.send(data))
            .ok()
    });
}

fn sse_client(http: Http, lines: Sender<String>) -> Poster {
    let mut stream = http.at("/sse").send("GET", b"");
    let endpoint = http.at(&stream.data().unwrap());
    collect(|| Some(stream), &lines);
    Box::new(move |body| {
        let reply = endpoint.send("POST", body);
        if reply.status != 202 {
            collect(|| Some(reply), &lines);
        }
    })
}

fn streamable_client(mut http: Http, lines: Sender<String>) -> Poster {
    Box::new(move |body| {
        let message: Value = serde_json::from_slice(body).unwrap_or_default();
        let sent = http.start_post(body);
        if message["method"] != "initialize" && (message.get("id").is_some() || message.is_array())
        {
            return collect(|| Reply::try_read(sent), &lines);
        }
        let reply = Reply::read(sent);
        if message["method"] == "initialize" {
            http = http.with("mcp-session-id", reply.header("mcp-session-id"));
        } else if message["method"] == "notifications/initialized" {
            let side = http.send("GET", b"");
            collect(|| Some(side).filter(|side| side.status == 200), &lines);
        }
        collect(|| Some(reply), &lines);
    })
}
