//! `rediss://`. A fault in TLS is no outage, so each is tried in the open fail mode.

use guard_tests::policy::{Authority, Redis};
use guard_tests::{Lab, wire};

use super::{host, host_at, limited, refusal_to_start, store_refusal, tls_flags};
use crate::successes;

#[test]
fn a_guard_starts_only_if_each_side_trusts_the_other() {
    let (authority, stranger) = (Authority::default(), Authority::default());
    let redis = Redis::master(Some(&authority));
    let (ca, other_ca) = (authority.certificate(), stranger.certificate());
    let ([cert, key], [other_cert, other_key]) = (authority.client(), stranger.client());
    let (dsn, good) = (redis.dsn(), tls_flags(&ca, &cert, &key));
    for (flags, wanted) in [
        (&tls_flags(&other_ca, &cert, &key)[..], "a CA in --state-ca"),
        (&good[2..], "a CA in --state-ca"),
        (&good[..2], "--state-cert"),
        (&tls_flags(&ca, &other_cert, &other_key), "--state-cert"),
        (
            &tls_flags(&ca, &cert, &other_key),
            "the key of --state-cert",
        ),
        (&tls_flags(&key, &cert, &key), "no PEM certificate"),
        (&tls_flags(&ca, &cert, &cert), "no PEM private key"),
    ] {
        let message = refusal_to_start(&dsn, flags);
        assert!(message.contains(wanted), "{flags:?}: {message}");
    }
    for (dsn, wanted) in [
        (format!("{dsn}#insecure"), "always verifies"),
        (dsn.replace("rediss:", "redis:"), "are for TLS"),
        (dsn.replace(Redis::PASSWORD, "hunter2"), "the password"),
    ] {
        let message = refusal_to_start(&dsn, &good);
        assert!(message.contains(wanted), "{message}");
    }
    let (mut client, _lab) = host(&redis, &good);
    assert_eq!(successes(&mut client, "t", 11), 10);
}

#[test]
fn a_certificate_for_another_name_refuses_calls_until_it_is_put_right() {
    let authority = Authority::default();
    let mut redis = Redis::master(Some(&authority));
    let (ca, [cert, key]) = (authority.certificate(), authority.client());
    let flags = tls_flags(&ca, &cert, &key);
    let (mut client, _lab) = host(
        &redis,
        &[&flags[..], &["--state-fail-mode", "open"]].concat(),
    );
    assert_eq!(successes(&mut client, "t", 4), 4);
    redis.certify_as(&authority, [127, 0, 0, 1].into());
    let message = store_refusal(&mut client);
    assert!(message.contains("not valid for name"), "{message}");
    redis.certify_as(&authority, redis.address.ip());
    assert_eq!(successes(&mut client, "t", 7), 6);
}

#[test]
fn a_port_without_tls_and_a_missing_system_store_each_get_their_remedy() {
    let (authority, plain) = (Authority::default(), Redis::start());
    let (dsn, ca) = (
        plain.dsn().replace("redis:", "rediss:"),
        authority.certificate(),
    );
    let (client, _lab) = host_at(&dsn, &["--state-ca", &ca]);
    client.stderr_line("check that this is its TLS port");

    let lab = Lab::default();
    let mut command = wire::run(&lab, &limited());
    command.args(["--state-dsn", &dsn, "--state-ca", &ca, "--"]);
    command.env("SSL_CERT_FILE", lab.path("missing.pem"));
    let output = command.args(wire::server(&lab)).output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(2), "{message}");
    assert!(message.contains("set SSL_CERT_FILE"), "{message}");
}
