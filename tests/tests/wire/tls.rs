//! TLS on both sides, as one guard in front of another. The keys are made afresh.
#![cfg(feature = "tools")]

use std::process::Command;

use guard_tests::Lab;
use guard_tests::wire::Transport::{Stdio, Streamable};
use guard_tests::wire::{self, ALLOW_ALL, Client, Pairing, succeeded, text};
use serde_json::json;

/// Writes `NAME.pem` and `NAME.key`, for 127.0.0.1.
fn self_signed(lab: &Lab, name: &str) {
    let line = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE \
         -out {name}.pem -keyout {name}.key"
    );
    let made = Command::new("openssl")
        .args(line.split(' '))
        .current_dir(lab.path(""))
        .output();
    assert!(made.unwrap().status.success());
}

#[test]
fn a_call_crosses_tls_only_to_a_trusted_server_of_the_right_name() {
    let lab = Lab::default();
    self_signed(&lab, "own");
    self_signed(&lab, "other");
    let identity = ["--tls-cert", "own.pem", "--tls-key", "own.key"];
    let rig = Pairing::new(Streamable, Stdio).start(lab, ALLOW_ALL, &identity, &[]);
    let connect = |host: &str, authority: Option<&str>| {
        let lab = Lab::default();
        let mut command = wire::run(&lab, ALLOW_ALL);
        command.args([
            "--upstream",
            &format!("https://{host}:{}/mcp", rig.http().address.port()),
        ]);
        if let Some(file) = authority {
            command.arg("--upstream-ca").arg(rig.lab.path(file));
        }
        (Client::spawn(&mut command), lab)
    };
    for (host, authority) in [
        ("127.0.0.1", None),
        ("127.0.0.1", Some("other.pem")),
        ("localhost", Some("own.pem")),
    ] {
        let (mut client, _lab) = connect(host, authority);
        let refusal = client.exchange(&wire::initialize(wire::LEGACY));
        assert!(text(&refusal).contains("certificate"), "{refusal}");
    }
    assert!(wire::received(&rig.lab).is_empty());

    let (mut client, _lab) = connect("127.0.0.1", Some("own.pem"));
    client.initialize();
    let large = client.call("echo", json!({"bytes": 1 << 20}));
    assert!(succeeded(&large) && text(&large).len() == 1 << 20);
}
