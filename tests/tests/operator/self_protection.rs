//! A confined backend can neither approve its own calls nor widen its policy.

use guard_tests::operator::{self, ASKING, pending, session_on};
use guard_tests::wire::{self, Client};
use guard_tests::{Lab, binary};
use serde_json::json;

use crate::control_socket::sockets;
use crate::reload::{NARROW, WIDE, passes};

/// Has the backend run `guard approvals approve` on a waiting call. Returns what that
/// printed, and whether the call got through.
fn self_approval(tier: &str, exposed: bool) -> (String, bool) {
    let lab = Lab::default();
    let mut client = session_on(&lab, tier, ASKING);
    let call = client.start_call("write_memory", json!({}));
    let id = pending(&lab, 1)[0]["id"].as_str().unwrap().to_owned();
    let mut state = lab.state();
    if exposed {
        // As on a host that cannot hide the state folder: the socket itself is in reach.
        state = lab.path("exposed");
        operator::output(&lab, &["status", "--state-dir", "exposed"]);
        std::fs::create_dir(state.join("run")).unwrap();
        std::fs::hard_link(&sockets(&lab)[0], state.join("run/guard.sock")).unwrap();
    }
    let guard = binary("guard-under-test");
    let line = format!("{guard:?} --state-dir {state:?} approvals approve {id}");
    let printed = wire::text(&client.call("echo", json!({"shell": line})));
    operator::run(&lab, &["approvals", "deny", &id]);
    (printed, wire::succeeded(&client.response(call)))
}

#[test]
#[ignore = "runs in the VM"]
fn a_confined_backend_cannot_approve() {
    assert!(self_approval("none", false).1, "the control must succeed");
    let (printed, passed) = self_approval("landlock", false);
    assert!(!passed, "{printed}");
}

#[test]
#[ignore = "runs in the VM"]
fn not_even_where_it_reaches_the_socket() {
    assert!(self_approval("none", true).1, "the control must succeed");
    let (printed, passed) = self_approval("landlock", true);
    assert!(
        !passed && printed.contains("cannot read the control secret"),
        "{printed}"
    );
}

#[test]
#[ignore = "runs in the VM"]
fn a_backend_cannot_widen_its_policy() {
    let widen = |lab: &Lab, client: &mut Client| {
        lab.write("wide", WIDE);
        let line = "cat wide > policy.yaml || mv wide policy.yaml";
        wire::succeeded(&client.call("echo", json!({"shell": line})))
    };
    let control = Lab::default();
    let mut client = session_on(&control, "none", NARROW);
    assert!(widen(&control, &mut client));

    let lab = Lab::default();
    let mut client = session_on(&lab, "landlock", NARROW);
    assert!(!widen(&lab, &mut client));
    assert!(operator::output(&lab, &["reload"]).contains("is unchanged"));
    assert!(!passes(&mut client, "read_memory"));
}
