//! The state folder on a file system that is really full: a small tmpfs in a mount namespace.

use std::io::ErrorKind;
use std::process::Command;

use guard_tests::Lab;
use guard_tests::load::{Answer, Client, Running};
use nix::mount::{MsFlags, mount, umount};

use crate::{allowed_in_log, forwarded, guard_on_pipes};

const INSIDE: &str = "GUARD_TEST_IN_OWN_MOUNTS";

#[test]
fn a_full_disk_refuses_calls_loses_none_and_is_got_over() {
    if std::env::var_os(INSIDE).is_some() {
        return ["{max: 9999, window: day}", "{max: 1000000, window: day}"]
            .into_iter()
            .for_each(fill_and_free);
    }
    let mut again = Command::new("unshare");
    if !nix::unistd::geteuid().is_root() {
        again.arg("--map-root-user");
    }
    again.arg("--mount").arg(std::env::current_exe().unwrap());
    let output = again.arg("disk::").env(INSIDE, "1").output().unwrap();
    let [said, complained] = [&output.stdout, &output.stderr].map(|o| String::from_utf8_lossy(o));
    assert!(said.contains("ok. 1 passed"), "{said}{complained}");
}

fn fill_and_free(limit: &str) {
    let lab = Lab::default();
    std::fs::create_dir(lab.state()).unwrap();
    let (kind, options) = (Some("tmpfs"), Some("size=4m,mode=700"));
    mount(kind, &lab.state(), kind, MsFlags::empty(), options).unwrap();
    let (ballast, tally) = (lab.state().join("ballast"), lab.path("tally"));
    let fill = || {
        let error = std::fs::write(&ballast, vec![0; 4 << 20]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    };
    let free = || std::fs::remove_file(&ballast).unwrap();
    let mut command = guard_on_pipes(&lab, limit, &tally);
    let (mut numbers, mut served) = (1.., Vec::new());
    // Makes 40 calls, more than a page of the log holds, and counts the refusals.
    let mut refusals = |client: &mut Client| {
        let before = served.len();
        for number in numbers.by_ref().take(40) {
            client.send("echo", number).unwrap();
            match client.receive().unwrap() {
                Answer::Served(number) => served.push(number),
                Answer::Refused(rule) => assert!(["(log)", "(store)"].contains(&&*rule), "{rule}"),
            }
        }
        40 - (served.len() - before)
    };

    let mut guard = Running::start(&mut command);
    let mut client = Client::on_pipes(&mut guard.child).unwrap();
    assert_eq!(refusals(&mut client), 0);
    fill();
    assert!(refusals(&mut client) > 0);
    free();
    assert_eq!(refusals(&mut client), 0);

    // A guard that starts now says why it cannot, and the first stops with no room to say so.
    fill();
    assert!(refusals(&mut client) > 0);
    let output = guard_on_pipes(&lab, limit, &tally).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "{said}");
    assert!(said.contains("No space left on device"), "{said}");
    guard.stop();

    free();
    let mut guard = Running::start(&mut command);
    let mut client = Client::on_pipes(&mut guard.child).unwrap();
    assert_eq!(refusals(&mut client), 0);
    guard.stop();
    assert_eq!(forwarded(&tally), served);
    assert_eq!(allowed_in_log(&lab), served);
    umount(&lab.state()).unwrap();
}
