//! The fixture server on Streamable HTTP at `/mcp`, and on HTTP+SSE at `/sse`.
//! `/mcp/` and `/moved` redirect to `/mcp`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

use super::Fixture;
use super::http::{Headers, read_head};
use super::script::script;

/// Serves until the process ends.
///
/// With `--json` it answers in JSON and not in a stream, with `--stateless` it gives out no
/// session, and with `--split-crlf` it ends lines with a CR and an LF that travel apart.
/// With `--no-get` it answers a GET with 404, as a router with no such route does.
/// These members script a request, beside the [`Fixture`]'s own:
///
/// | member | effect |
/// |---|---|
/// | `status: N` | answers with that status and a challenge |
/// | `via: "side"` | accepts the request, and answers on the session's GET stream |
/// | `via: "resume"` | ends the stream after a priming event, and answers when it is resumed |
/// | `has_side: true` | answers an error unless the session's GET stream is open |
/// | `keep_open: true` | does not end the stream |
/// | `forget: true` | first forgets every session |
/// | `needs_header: NAME` | answers error -32020 unless the request has that header |
pub fn serve_http(address: &str, flags: &[String]) {
    let record = Path::new(Fixture::flag(flags, "--record").unwrap()).with_extension("http");
    let server = Arc::new(Server {
        fixture: Fixture::new(flags),
        flags: flags.to_vec(),
        record: File::options()
            .create(true)
            .append(true)
            .open(record)
            .unwrap(),
        sessions: Mutex::default(),
        postponed: Mutex::default(),
        serial: AtomicU64::new(0),
    });
    let listener = TcpListener::bind(address).unwrap();
    eprintln!(
        "fixture listening on http://{}/mcp",
        listener.local_addr().unwrap()
    );
    for stream in listener.incoming().map_while(Result::ok) {
        let server = server.clone();
        std::thread::spawn(move || server.converse(stream));
    }
}

struct Server {
    fixture: Fixture,
    flags: Vec<String>,
    record: File,
    /// Each with its side stream.
    sessions: Mutex<HashMap<String, Option<Arc<Stream>>>>,
    /// Requests that are answered on a resumed stream, by event id.
    postponed: Mutex<HashMap<String, Value>>,
    serial: AtomicU64,
}

struct Stream {
    socket: Mutex<TcpStream>,
    split_crlf: bool,
}

impl Stream {
    fn write(&self, text: &str) {
        let _ = self.socket.lock().unwrap().write_all(text.as_bytes());
    }

    fn whole(&self, status: u64, headers: &str, body: &str) {
        let head = format!("HTTP/1.1 {status} X\r\n{headers}content-type: application/json\r\n");
        self.write(&format!(
            "{head}content-length: {}\r\n\r\n{body}",
            body.len()
        ));
    }

    fn error(&self, status: u64, code: i32, message: &str) {
        let error =
            json!({"jsonrpc": "2.0", "id": null, "error": {"code": code, "message": message}});
        self.whole(status, "", &error.to_string());
    }

    fn begin(&self, headers: &str) {
        let kind = "content-type: text/event-stream\r\ntransfer-encoding: chunked";
        self.write(&format!("HTTP/1.1 200 OK\r\n{headers}{kind}\r\n\r\n"));
    }

    /// An empty chunk ends the stream.
    fn chunk(&self, text: &str) {
        self.write(&format!("{:x}\r\n{text}\r\n", text.len()));
    }

    fn event(&self, data: &str) {
        let text = format!("event: message\ndata: {data}\n\n");
        if !self.split_crlf {
            return self.chunk(&text);
        }
        for piece in text.replace('\n', "\r\n").split_inclusive('\r') {
            self.chunk(piece);
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Server {
    fn has_flag(&self, name: &str) -> bool {
        self.flags.iter().any(|flag| flag == name)
    }

    fn note(&self, request: &Value) {
        (&self.record)
            .write_all(format!("{request}\n").as_bytes())
            .unwrap();
    }

    fn new_id(&self) -> String {
        format!(
            "{}-{}",
            std::process::id(),
            self.serial.fetch_add(1, Ordering::Relaxed)
        )
    }

    fn converse(self: Arc<Self>, socket: TcpStream) -> Option<()> {
        socket.set_nodelay(true).ok()?;
        let connection = self.new_id();
        let mut reader = BufReader::new(socket.try_clone().ok()?);
        let stream = Arc::new(Stream {
            socket: socket.into(),
            split_crlf: self.has_flag("--split-crlf"),
        });
        loop {
            let (first, headers) = read_head(&mut reader)?;
            let mut body = vec![
                0;
                headers
                    .get("content-length")
                    .map_or(0, |n| n.parse().unwrap())
            ];
            reader.read_exact(&mut body).ok()?;
            let [method, path, _] = first.split(' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            let mut request = json!({"method": method, "path": path, "headers": headers, "connection": connection});
            self.note(&request);
            let message = (method == "POST").then(|| String::from_utf8(body).unwrap());
            let message = message
                .and_then(|body| self.fixture.receive(&body).pop())
                .unwrap_or_default();
            match path.split_once('=') {
                _ if ["/mcp/", "/moved"].contains(&path) => {
                    stream.whole(307, "location: /mcp\r\n", "")
                }
                _ if path == "/sse" => self.open_sse(&stream),
                Some(("/message?session", session)) => {
                    self.post_sse(session, message.clone(), &stream)
                }
                _ => self.streamable(method, &headers, &message, &stream),
            }
            if script(&message)["hang"] == true && !path.starts_with("/message") {
                let _ = reader.read(&mut [0]);
                request["hung_up"] = true.into();
                self.note(&request);
            }
        }
    }

    fn open_sse(&self, stream: &Arc<Stream>) {
        let (session, mut sessions) = (self.new_id(), self.sessions.lock().unwrap());
        stream.begin("");
        stream.chunk(&format!(
            "event: endpoint\ndata: /message?session={session}\n\n"
        ));
        sessions.insert(session, Some(stream.clone()));
    }

    fn post_sse(self: &Arc<Self>, session: &str, message: Value, stream: &Stream) {
        let Some(Some(side)) = self.sessions.lock().unwrap().get(session).cloned() else {
            return stream.whole(404, "", "");
        };
        stream.whole(202, "", "");
        let server = self.clone();
        std::thread::spawn(move || server.fixture.handle(&message, &|line| side.event(line)));
    }

    fn streamable(&self, method: &str, headers: &Headers, message: &Value, stream: &Arc<Stream>) {
        let script = script(message);
        let mut sessions = self.sessions.lock().unwrap();
        if script["forget"] == true {
            sessions.clear();
        }
        let mut own = String::new();
        let is_modern = headers
            .get("mcp-protocol-version")
            .is_some_and(|named| named == super::MODERN);
        let session = headers.get("mcp-session-id");
        match session {
            Some(session) if !sessions.contains_key(session) => {
                return stream.error(404, -32001, "Session not found");
            }
            Some(_) => {}
            None if is_modern || self.has_flag("--stateless") => {}
            None if message["method"] == "initialize" => {
                let session = self.new_id();
                own = format!("mcp-session-id: {session}\r\nset-cookie: upstream=1\r\n");
                sessions.insert(session, None);
            }
            None => return stream.error(400, -32000, "Missing session ID"),
        }
        let side = session.and_then(|session| sessions[session].clone());
        let resumed = headers
            .get("last-event-id")
            .and_then(|id| self.postponed.lock().unwrap().remove(id));
        match (method, session, &resumed) {
            ("POST", ..) | ("GET", _, Some(_)) => drop(sessions),
            ("GET", ..) if self.has_flag("--no-get") => return stream.whole(404, "", ""),
            ("GET", Some(session), None) => {
                sessions.insert(session.clone(), Some(stream.clone()));
                return stream.begin("");
            }
            ("DELETE", Some(session), _) => {
                sessions.remove(session);
                return stream.whole(200, "", "");
            }
            _ => return stream.whole(405, "allow: POST\r\n", ""),
        }
        let message = resumed.as_ref().unwrap_or(message);
        let answer = |send: super::Outlet| self.fixture.handle(message, send);
        if let Some(status) = script["status"].as_u64() {
            stream.whole(
                status,
                "www-authenticate: Bearer realm=\"upstream\"\r\n",
                "",
            );
        } else if script["has_side"] == true && side.is_none() {
            stream.error(400, -32000, "No side stream");
        } else if script["needs_header"]
            .as_str()
            .is_some_and(|name| !headers.contains_key(name))
        {
            stream.error(400, -32020, "Header mismatch");
        } else if script["via"] == "side"
            || message.get("id").is_none()
            || message.get("method").is_none()
        {
            stream.whole(202, "", "");
            answer(&|line| side.as_ref().unwrap().event(line));
        } else if script["via"] == "resume" {
            let event = self.new_id();
            self.postponed
                .lock()
                .unwrap()
                .insert(event.clone(), message.clone());
            stream.begin("");
            stream.chunk(&format!("id: {event}\nretry: 50\ndata:\n\n"));
            stream.chunk("");
        } else if self.has_flag("--json") {
            answer(&|line| stream.whole(200, &own, line));
        } else {
            stream.begin(&own);
            answer(&|line| stream.event(line));
            if script["hang"] != true && script["keep_open"] != true {
                stream.chunk("");
            }
        }
    }
}
