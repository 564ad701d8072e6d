//! A client that sends exactly the bytes it is given.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::sync::{Arc, Mutex};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{LEGACY, call, initialize, notification, request};
use crate::{PATIENCE, wait_for};

pub(super) type Poster = Box<dyn FnMut(&[u8]) + Send>;

/// A running server or guard, which ends when this is dropped.
pub struct Client {
    child: Child,
    stdin: Option<ChildStdin>,
    /// Takes the place of `stdin` for a guard that listens.
    post: Option<Poster>,
    lines: Receiver<String>,
    /// Lines that arrived while another was awaited.
    skipped: VecDeque<String>,
    stderr: Arc<Mutex<Vec<u8>>>,
    last_id: u64,
}

impl Client {
    pub fn spawn(command: &mut Command) -> Self {
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = piped.stderr(Stdio::piped()).spawn().unwrap();

        let (sender, lines) = channel();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        std::thread::spawn(move || {
            let mut lines = stdout.lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        });

        let stderr = Arc::new(Mutex::new(Vec::new()));
        let (mut pipe, collected) = (child.stderr.take().unwrap(), stderr.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = pipe.read(&mut buffer) {
                collected.lock().unwrap().extend(&buffer[..length]);
            }
        });

        Self {
            stdin: child.stdin.take(),
            post: None,
            child,
            lines,
            skipped: VecDeque::new(),
            stderr,
            last_id: 1000,
        }
    }

    /// Talks through `post` and `lines` from now on.
    pub(super) fn divert(&mut self, post: Poster, lines: Receiver<String>) {
        (self.post, self.lines) = (Some(post), lines);
    }

    /// The address that the process says it listens on.
    #[track_caller]
    pub fn address(&self) -> std::net::SocketAddr {
        let line = self.stderr_line("listening on http");
        line.split('/').nth(2).unwrap().parse().unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Opens a session, and returns the response to `initialize`.
    #[track_caller]
    pub fn initialize(&mut self) -> Value {
        self.initialize_as(LEGACY)
    }

    #[track_caller]
    pub fn initialize_as(&mut self, revision: &str) -> Value {
        let response = self.exchange(&initialize(revision));
        assert!(response["result"].is_object(), "{response}");
        self.send(&notification("notifications/initialized", json!({})));
        response
    }

    /// Calls a tool, and returns the whole response.
    #[track_caller]
    pub fn call(&mut self, tool: &str, arguments: Value) -> Value {
        let id = self.start_call(tool, arguments);
        self.response(id)
    }

    /// Sends a call without waiting, and returns the id to give to [`Self::response`].
    #[track_caller]
    pub fn start_call(&mut self, tool: &str, arguments: Value) -> u64 {
        self.last_id += 1;
        self.send(&call(self.last_id, tool, arguments));
        self.last_id
    }

    #[track_caller]
    pub fn request(&mut self, method: &str, params: Value) -> Value {
        self.last_id += 1;
        self.exchange(&request(self.last_id, method, params))
    }

    /// Sends `request`, and returns the response with its id.
    #[track_caller]
    pub fn exchange(&mut self, request: &Value) -> Value {
        self.send(request);
        self.response(request["id"].clone())
    }

    /// The names on the first page of `tools/list`.
    #[track_caller]
    pub fn tools(&mut self) -> Vec<String> {
        let response = self.request("tools/list", json!({}));
        let tools = response["result"]["tools"].as_array();
        let tools = tools.unwrap_or_else(|| panic!("no list in {response}"));
        let name = |tool: &Value| tool["name"].as_str().unwrap().to_owned();
        tools.iter().map(name).collect()
    }

    #[track_caller]
    pub fn send(&mut self, message: &Value) {
        self.send_line(message.to_string());
    }

    /// Sends `line` and a line feed.
    #[track_caller]
    pub fn send_line(&mut self, line: impl AsRef<[u8]>) {
        if let Some(post) = &mut self.post {
            return post(line.as_ref());
        }
        let stdin = self.stdin.as_mut().expect("stdin is closed");
        if let Err(error) = stdin.write_all(&[line.as_ref(), b"\n"].concat()) {
            panic!("cannot send: {error}; stderr:\n{}", self.stderr());
        }
    }

    #[track_caller]
    pub fn response(&mut self, id: impl Into<Value>) -> Value {
        let id = id.into();
        self.receive_where(|message| message["id"] == id && message.get("method").is_none())
    }

    /// The next notification or request with this method.
    #[track_caller]
    pub fn notified(&mut self, method: &str) -> Value {
        self.receive_where(|message| message["method"] == method)
    }

    #[track_caller]
    pub fn receive(&mut self) -> Value {
        self.receive_where(|_| true)
    }

    /// The first message that `wanted` picks. The others stay for later.
    #[track_caller]
    pub fn receive_where(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        for index in 0.. {
            if index == self.skipped.len() {
                let line = self.next_line();
                self.skipped.push_back(line);
            }
            let line = &self.skipped[index];
            let message = serde_json::from_str(line)
                .unwrap_or_else(|error| panic!("stdout is not JSON ({error}): {line}"));
            if wanted(&message) {
                self.skipped.remove(index);
                return message;
            }
        }
        unreachable!()
    }

    /// The next line, exactly as it was written.
    #[track_caller]
    pub fn receive_line(&mut self) -> String {
        match self.skipped.pop_front() {
            Some(line) => line,
            None => self.next_line(),
        }
    }

    /// The messages that were passed over while waiting for others.
    pub fn skipped(&self) -> Vec<Value> {
        let parse = |line: &String| serde_json::from_str(line).unwrap();
        self.skipped.iter().map(parse).collect()
    }

    #[track_caller]
    fn next_line(&mut self) -> String {
        let why = match self.lines.recv_timeout(PATIENCE) {
            Ok(line) => return line,
            Err(RecvTimeoutError::Timeout) => "no message came",
            Err(RecvTimeoutError::Disconnected) => "stdout ended",
        };
        panic!(
            "{why}; skipped {:?}; stderr:\n{}",
            self.skipped,
            self.stderr()
        );
    }

    /// Standard error so far.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.stderr.lock().unwrap()).into_owned()
    }

    /// Waits for a whole line of standard error that holds `text`, and returns it.
    #[track_caller]
    pub fn stderr_line(&self, text: &str) -> String {
        let deadline = std::time::Instant::now() + PATIENCE;
        loop {
            let stderr = self.stderr();
            let mut lines = stderr.split_inclusive('\n');
            if let Some(line) = lines.find(|line| line.contains(text) && line.ends_with('\n')) {
                return line.trim_end().to_owned();
            }
            let patient = std::time::Instant::now() < deadline;
            assert!(patient, "no {text:?} on stderr:\n{stderr}");
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    }

    pub fn signal(&self, signal: Signal) {
        crate::confine::signal(self.pid(), signal);
    }

    /// Leaves as a client does, by closing standard input, and waits for the exit.
    #[track_caller]
    pub fn close(&mut self) -> ExitStatus {
        self.close_stdin();
        self.wait()
    }

    /// Leaves, and returns every message that has not been received yet.
    #[track_caller]
    pub fn close_and_drain(&mut self) -> Vec<Value> {
        self.close();
        self.skipped.extend(self.lines.iter());
        self.skipped()
    }

    pub fn close_stdin(&mut self) {
        self.stdin = None;
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the process to exit", || self.child.try_wait().unwrap())
    }
}

impl Drop for Client {
    /// SIGTERM comes first, so that a guard ends its backend.
    fn drop(&mut self) {
        self.close_stdin();
        if matches!(self.child.try_wait(), Ok(None)) {
            self.signal(Signal::SIGTERM);
        }
        for _ in 0..2000 {
            if !matches!(self.child.try_wait(), Ok(None)) {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
