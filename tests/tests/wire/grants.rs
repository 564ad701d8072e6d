//! Bearer tokens, and what belongs to each.

use std::os::unix::fs::PermissionsExt;

use guard_tests::operator::{self, add_grant, run};
use guard_tests::wire::Transport::{Stdio, Streamable};
use guard_tests::wire::{
    self, ALLOW_ALL, Pairing, Reply, Rig, call, modern, refusing_rule, succeeded, text,
};
use guard_tests::{Lab, wait_for};
use serde_json::{Value, json};

use crate::ends::exists;
use crate::faults::GUARDED;

fn listening(lab: Lab, policy: &str) -> Rig {
    Pairing::new(Streamable, Stdio).start(lab, policy, &[], &[])
}

fn echo() -> Value {
    modern(call(1, "echo", json!({})))
}

#[test]
fn a_token_is_shown_once_and_only_its_hash_is_kept() {
    let lab = Lab::default();
    let token = add_grant(&lab, &["ada", "--for", "1h", "--preset", "gdb-mcp"]);
    let file = lab.state().join("grants.json");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let listed = run(&lab, &["grants", "list", "--json"]).stdout;
    let grant = &serde_json::from_str::<Value>(&listed).unwrap()["grants"][0];
    assert_eq!(
        (&grant["name"], &grant["expired"]),
        (&json!("ada"), &json!(false))
    );
    let logged = json!(operator::records(&lab)).to_string();
    assert!(logged.contains("grant_add"));
    for kept in [std::fs::read_to_string(file).unwrap(), listed, logged] {
        assert!(!kept.contains(&token[6..]));
    }
    for bad in [
        &["ada"][..],
        &["a b"],
        &["bob", "-c", "missing.json"],
        &["bob", "--for", "9000years"],
    ] {
        assert_eq!(
            run(&lab, &[&["grants", "add"], bad].concat()).code,
            2,
            "{bad:?}"
        );
    }
    assert_eq!(run(&lab, &["grants", "remove", "bob"]).code, 1);
}

#[test]
fn grants_that_are_added_at_once_are_all_kept() {
    let lab = &Lab::default();
    std::thread::scope(|scope| {
        (0..8).for_each(|n| drop(scope.spawn(move || add_grant(lab, &[&format!("g{n}")]))))
    });
    assert_eq!(run(lab, &["grants", "list"]).stdout.lines().count(), 1 + 8);
}

#[test]
fn version_1_is_read_with_its_expiry_and_server_and_a_newer_one_is_left_alone() {
    let lab = Lab::default();
    run(&lab, &["grants", "list"]);
    let stored = include_str!("../../fixtures/formats/grants-v1.json");
    let file = lab.write("state/grants.json", stored);
    let rig = listening(lab, ALLOW_ALL);
    let status = |token| rig.http().with_token(token).post(&echo()).status;
    assert_eq!(
        [
            "guard_fixture",
            "guard_expired",
            "guard_elsewhere",
            "guard_"
        ]
        .map(status),
        [200, 401, 401, 401]
    );

    let newer = stored.replace(r#""version": 1"#, r#""version": 20"#);
    std::fs::write(&file, &newer).unwrap();
    assert_eq!(status("guard_fixture"), 503);
    assert!(
        run(&rig.lab, &["grants", "add", "x"])
            .stderr
            .contains("newer guard")
    );
    assert_eq!(std::fs::read_to_string(file).unwrap(), newer);
}

#[test]
fn each_grant_has_its_own_policy_counters_server_and_name_in_the_log() {
    let lab = Lab::default();
    lab.write("eve.json", GUARDED);
    let tokens = [&["ada"][..], &["bob"], &["eve", "--policy", "eve.json"]]
        .map(|grant| add_grant(&lab, grant));
    let once = r#"{"version": "1", "default": "allow",
      "tools": {"echo": {"limits": [{"counter": "c", "window": "hour", "max": 1, "scope": "grant"}]}}}"#;
    let rig = listening(lab, once);
    let [ada, bob, eve] = tokens.map(|token| rig.http().with_token(&token));
    let server = |http: &wire::Http| {
        http.post(&echo()).message()["result"]["structuredContent"]["pid"]
            .as_u64()
            .unwrap()
    };
    assert_ne!(server(&ada), server(&bob));
    assert!(refusing_rule(&ada.session().post(&call(1, "echo", json!({}))).message()).is_some());
    assert_eq!(server(&eve), server(&eve));
    let denied = modern(call(1, "denied", json!({})));
    assert!(refusing_rule(&eve.post(&denied).message()).is_some());
    assert!(succeeded(&bob.post(&denied).message()));
    let logged: Vec<_> = operator::tool_calls(&rig.lab)
        .iter()
        .map(|call| call["grant"].clone())
        .collect();
    assert_eq!(logged, ["ada", "bob", "ada", "eve", "eve", "eve", "bob"]);
}

#[test]
fn a_session_belongs_to_its_grant() {
    Pairing::among(&[Streamable], &[Stdio, Streamable], |pairing| {
        let lab = Lab::default();
        let [ada, bob] = ["ada", "bob"].map(|name| add_grant(&lab, &[name]));
        let rig = pairing.start(lab, ALLOW_ALL, &[], &[]);
        let (session, ping) = (
            rig.http().with_token(&ada).session(),
            call(1, "echo", json!({})),
        );
        let stolen = session.with_token(&bob);
        assert_eq!(
            [
                stolen.post(&ping),
                stolen.send("GET", b""),
                stolen.send("DELETE", b"")
            ]
            .map(|reply| reply.status),
            [404; 3]
        );

        let mut stream = rig.http().with_token(&ada).at("/sse").send("GET", b"");
        let endpoint = rig.http().at(&stream.data().unwrap());
        assert_eq!(
            [endpoint.with_token(&bob), endpoint].map(|http| http.post(&ping).status),
            [404, 401]
        );
        assert!(wire::called(&rig.lab).is_empty());
        assert!(succeeded(&session.post(&ping).message()));
    });
}

#[test]
fn removal_applies_to_the_next_request_and_ends_what_is_open() {
    Pairing::among(&[Streamable], &[Stdio, Streamable], |pairing| {
        let lab = Lab::default();
        let token = add_grant(&lab, &["ada"]);
        let rig = pairing.start(lab, ALLOW_ALL, &[], &[]);
        let ada = rig.http().with_token(&token);
        let session = ada.session();
        let server = ada.post(&echo()).message()["result"]["structuredContent"]["pid"].to_string();
        let pending = ada.start_post(
            modern(call(2, "slow", json!({"hang": true})))
                .to_string()
                .as_bytes(),
        );
        wire::arrival(&rig.lab, |message| message["params"]["name"] == "slow");

        assert_eq!(run(&rig.lab, &["grants", "remove", "ada"]).code, 0);
        assert_eq!(ada.post(&echo()).status, 401);
        assert_eq!(
            rig.http().post(&echo()).status,
            401,
            "removing the last grant opens nothing"
        );
        assert!(text(&Reply::read(pending).message()).contains("no longer valid"));
        if pairing.server == Stdio {
            wait_for("the grant's server to end", || {
                (!exists(&server)).then_some(())
            });
        }
        let namesake = session.with_token(&add_grant(&rig.lab, &["ada"]));
        assert_eq!(namesake.post(&call(1, "echo", json!({}))).status, 404);
    });
}

#[test]
fn once_a_grant_exists_nobody_gets_in_without_a_token() {
    let rig = listening(Lab::default(), ALLOW_ALL);
    let session = rig.http().session();
    let added = operator::json(&rig.lab, &["grants", "add", "ada"]);
    let token = added["token"].as_str().unwrap().to_owned();
    let refused = session.post(&call(1, "echo", json!({})));
    assert_eq!(
        (refused.status, refused.header("www-authenticate")),
        (401, r#"Bearer realm="guard""#)
    );
    assert_eq!(rig.http().at("/sse").send("GET", b"").status, 401);
    assert_eq!(
        rig.http()
            .at(&format!("/mcp?access_token={token}"))
            .post(&echo())
            .status,
        401
    );
    assert_eq!(rig.http().with_token(&token).post(&echo()).status, 200);
    std::fs::remove_file(rig.lab.state().join("grants.json")).unwrap();
    assert_eq!(rig.http().post(&echo()).status, 401);
}

#[test]
fn credentials_stay_on_their_own_side() {
    let lab = Lab::default();
    let token = add_grant(&lab, &["ada"]);
    lab.write("headers", "X-Key: file-secret\n");
    let flags = [
        "--header",
        "Authorization: Bearer line-secret",
        "--header",
        "@headers",
        "--log-level",
        "debug",
    ];
    let mut rig = Pairing::new(Streamable, Streamable).start(lab, ALLOW_ALL, &flags, &[]);
    let ada = rig
        .http()
        .with_token(&token)
        .with("cookie", "client=1")
        .with("x-forwarded-for", "client");
    assert_eq!(
        ada.post(&wire::initialize(wire::LEGACY))
            .header("set-cookie"),
        ""
    );
    let mut challenged = ada.session().post(&call(1, "echo", json!({"status": 401})));
    assert_eq!(
        (challenged.status, challenged.header("www-authenticate")),
        (200, "")
    );
    assert!(text(&challenged.message()).contains("--header"));

    for request in wire::requests(&rig.lab) {
        assert_eq!(request["headers"]["authorization"], "Bearer line-secret");
        assert_eq!(request["headers"]["x-key"], "file-secret");
        assert!(!request.to_string().contains(&token) && !request.to_string().contains("client"));
    }
    let status = run(&rig.lab, &["status", "--json"]).stdout;
    rig.client.signal(nix::sys::signal::Signal::SIGTERM);
    rig.client.wait();
    let shown = format!(
        "{}{status}{}",
        json!(operator::records(&rig.lab)),
        rig.client.stderr()
    );
    assert!(!shown.contains("-secret") && !shown.contains(&token));
}
