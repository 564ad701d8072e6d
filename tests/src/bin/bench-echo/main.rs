//! An MCP server that does as little as it can, so that a proxy's own cost shows.
//!
//! `bench-echo [--http] [--tally FILE]`. It understands only what `guard_tests::load::Client` writes.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSlice, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use guard_tests::load::{self, LARGE, between, read_http};
use guard_tests::wire::LEGACY;
use nix::sys::socket::{Backlog, listen};

/// A debugger's memory dump, as the inside of a JSON string.
static DUMP: LazyLock<String> = LazyLock::new(|| {
    let line = r"0x7ffff7a00000:\t0x00007ffff7dd18e0\t0x0000000000401136\t0x00007fffffffe3f8\n";
    line.repeat(LARGE.div_ceil(line.len()))
});

fn main() -> io::Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let tally = arguments
        .iter()
        .skip_while(|word| *word != "--tally")
        .nth(1);
    let tally = tally.map(|path| File::options().append(true).create(true).open(path));
    let tally = tally.transpose()?;
    if !arguments.iter().any(|word| word == "--http") {
        return serve_lines(tally.as_ref());
    }
    load::allow_many_descriptors();
    let listener = TcpListener::bind("127.0.0.1:0")?;
    listen(&listener, Backlog::MAXCONN)?;
    println!("{}", listener.local_addr()?);
    std::thread::scope(|scope| {
        for stream in listener.incoming() {
            scope.spawn(|| serve_http(stream?, tally.as_ref()));
        }
    });
    Ok(())
}

/// The parts of the answer, if the message is a request. `tally` gets each call's number.
fn answer<'a>(request: &'a str, tally: Option<&File>) -> Option<[&'a str; 5]> {
    const TEXT: &str = r#","result":{"content":[{"type":"text","text":""#;
    const GREETING: &str = r#","result":{"capabilities":{"tools":{}},"serverInfo":{"name":"echo","version":"1"},"protocolVersion":""#;
    let (start, id) = (
        r#"{"jsonrpc":"2.0","id":"#,
        between(request, r#""id":"#, ',')?,
    );
    if let Some((mut tally, number)) = tally.zip(between(request, r#""number":"#, ',')) {
        tally.write_all(format!("{number}\n").as_bytes()).unwrap();
    }
    Some(match between(request, r#""name":""#, '"')? {
        "echo" => [
            start,
            id,
            TEXT,
            between(request, r#""text":""#, '"')?,
            r#""}]}}"#,
        ],
        "dump" => [start, id, TEXT, &DUMP, r#""}]}}"#],
        _ => [start, id, GREETING, LEGACY, r#""}}"#],
    })
}

fn serve_lines(tally: Option<&File>) -> io::Result<()> {
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (mut input, mut line) = (io::stdin().lock(), String::new());
    while input.read_line(&mut line)? > 0 {
        if let Some(parts) = answer(&line, tally) {
            write(&mut output, "", parts, "\n")?;
        }
        line.clear();
    }
    Ok(())
}

fn serve_http(stream: TcpStream, tally: Option<&File>) -> io::Result<()> {
    static SESSIONS: AtomicU64 = AtomicU64::new(0);
    stream.set_nodelay(true)?;
    let (mut input, mut head, mut body) = (BufReader::new(&stream), String::new(), Vec::new());
    loop {
        read_http(&mut input, &mut head, &mut body)?;
        let parts = answer(str::from_utf8(&body).map_err(io::Error::other)?, tally);
        let status = match parts {
            Some([.., LEGACY, _]) => {
                let session = SESSIONS.fetch_add(1, Ordering::Relaxed);
                &format!("200 OK\r\nmcp-session-id: {session}")
            }
            None if head.starts_with("POST") => "202 Accepted",
            _ => "200 OK",
        };
        let parts = parts.unwrap_or_default();
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let head = format!(
            "HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n"
        );
        write(&mut &stream, &head, parts, "")?;
    }
}

/// With one system call, where the receiver has room.
fn write(output: &mut impl Write, head: &str, parts: [&str; 5], tail: &str) -> io::Result<()> {
    let [a, b, c, d, e] = parts;
    let mut slices = [head, a, b, c, d, e, tail].map(|part| IoSlice::new(part.as_bytes()));
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        let written = output.write_vectored(rest)?;
        IoSlice::advance_slices(&mut rest, written);
    }
    Ok(())
}
