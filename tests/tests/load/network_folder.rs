//! A state folder on NFS. Mounting one needs a server and root, so `strace` stands in for it: it
//! rewrites the magic in the kernel's answer about that one folder.

use std::process::{Command, Stdio};

use guard_tests::load::policy;
use guard_tests::{Lab, binary};

/// `0x6969`, as the first bytes of a little-endian `struct statfs`.
const AS_NFS: &str = "--inject=fstatfs:poke_exit=@arg2=69690000";

/// The exit code, the standard output and the standard error of `guard ARGUMENTS`.
fn guard(lab: &Lab, is_on_nfs: bool, arguments: &str) -> (Option<i32>, String, String) {
    let mut strace = Command::new("strace");
    strace.args(["--output=/dev/null", "--trace=fstatfs"]);
    strace.args(is_on_nfs.then_some(AS_NFS));
    strace.arg("--trace-path").arg(lab.state());
    strace.arg(binary("guard-under-test"));
    strace.args(arguments.split(' ')).stdin(Stdio::null());
    strace.env("GUARD_STATE_DIR", lab.state());
    let output = strace.current_dir(lab.path("")).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code(), out, err)
}

#[test]
fn a_state_folder_on_nfs_is_warned_of_and_still_used() {
    let lab = Lab::default();
    lab.write("policy.yaml", policy("{max: 1, window: day}"));
    let warns = |text: &str| text.contains("is on NFS") && text.contains("--state-dir");
    for is_on_nfs in [false, true] {
        for command in ["run --enforce none -c policy.yaml -- cat", "status"] {
            let (code, _, err) = guard(&lab, is_on_nfs, command);
            assert_eq!((code, warns(&err)), (Some(0), is_on_nfs), "{err}");
        }
        let (_, out, _) = guard(&lab, is_on_nfs, "doctor");
        assert_eq!(warns(&out), is_on_nfs, "{out}");
        let (_, out, _) = guard(&lab, is_on_nfs, "doctor --json");
        let report: serde_json::Value = out.parse().unwrap();
        assert_eq!(report.get("state_folder").is_some(), is_on_nfs, "{out}");
    }
}
