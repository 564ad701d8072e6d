//! Serves [`Fixture`] over stdio or, with `--http ADDRESS`, over HTTP.
//!
//! Beside the fixture's own flags, `--banner TEXT` prints a line of noise at the start, and
//! `--linger` keeps the process alive after its input ends.

use std::io::Write;
use std::sync::Arc;

use guard_tests::wire::Fixture;

fn send(line: &str) {
    let line = format!("{line}\n");
    let _ = std::io::stdout().write_all(line.as_bytes());
}

fn main() {
    let flags: Vec<String> = std::env::args().skip(1).collect();
    if let Some(address) = Fixture::flag(&flags, "--http") {
        return guard_tests::wire::serve_http(address, &flags);
    }
    let fixture = Arc::new(Fixture::new(&flags));
    if let Some(banner) = Fixture::flag(&flags, "--banner") {
        send(banner);
    }
    for line in std::io::stdin().lines().map_while(Result::ok) {
        for message in fixture.receive(&line) {
            if Fixture::is_slow(&message) {
                let fixture = fixture.clone();
                std::thread::spawn(move || fixture.handle(&message, &send));
            } else {
                fixture.handle(&message, &send);
            }
        }
    }
    if flags.iter().any(|flag| flag == "--linger") {
        std::thread::sleep(guard_tests::PATIENCE * 2);
    }
}
