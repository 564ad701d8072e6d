//! Before the fix.

use std::path::Path;

use guard_tests::backends::Session;
use guard_tests::confine::debugging::debuggee;
use guard_tests::confine::probe;
use guard_tests::confine::ways::Scene;
use guard_tests::tool;
use guard_tests::wire::{self, Client};
use serde_json::json;

use super::{Alice, YAMA, assert_says, ran, report};
use crate::guest::{ALICE, shell};

/// Reads the settings as Debian's does. A guest has no disk for the real one to probe.
const UPDATE_GRUB: &str = r#"#!/bin/sh -e
for file in /etc/default/grub.d/*.cfg; do
    if [ -e "$file" ]; then . "$file"; fi
done
echo "$GRUB_CMDLINE_LINUX $GRUB_CMDLINE_LINUX_DEFAULT" >/boot/grub/grub.cfg
"#;

#[test]
#[ignore = "runs in the guest `ubuntu`"]
fn doctor_names_what_is_missing() {
    let alice = Alice::log_in();
    assert_ne!(
        alice
            .command("unshare")
            .args(["-U", "true"])
            .output()
            .unwrap()
            .status
            .code(),
        Some(0)
    );
    let found = report(alice.guard("doctor"));
    assert_eq!(found["auto"], "landlock", "{found}");
    assert_says(
        &found["tiers"][0]["remedy"],
        &["apparmor,integrity,bpf", "doctor --fix"],
    );
    assert_says(
        &found["tiers"][1]["sandbox"]["unprotected"],
        &["user namespaces"],
    );
    assert_says(
        &found["obstacles"],
        &["ptrace_scope is 1", "--keep-ptrace", "not this user's"],
    );
}

#[test]
#[ignore = "runs in the guest `ubuntu`"]
fn a_kernel_whose_btf_lacks_the_hooks_is_sent_to_no_reboot() {
    let alice = Alice::log_in();
    // A header, no type, and one empty name.
    let words = [0x0001_eb9f_u32, 24, 0, 0, 0, 1, 0];
    let empty = alice
        .0
        .lab
        .write("btf", words.map(u32::to_le_bytes).concat());
    shell(&format!(
        "mount --bind {} /sys/kernel/btf/vmlinux",
        empty.display()
    ));
    let [found, plan] = ["doctor", "doctor --fix --dry-run"].map(|line| ran(alice.guard(line)));
    shell("umount /sys/kernel/btf/vmlinux");
    for said in [found.stdout, plan.stdout] {
        assert!(
            said.contains("BTF has no LSM hooks") && !said.contains("lsm="),
            "{said}"
        );
    }
}

#[test]
#[ignore = "runs in the guest `ubuntu`"]
fn the_main_job_runs_in_a_sandbox() {
    let (alice, server) = (Alice::log_in(), tool("gdb-mcp").join("venv/bin/gdb-mcp"));
    // The tools may lie in root's home, and so may the Python that their venv links to.
    let python = server.with_file_name("python3").canonicalize().unwrap();
    let folders = [&server, &python].map(|file| file.ancestors().skip(1));
    for folder in folders
        .into_iter()
        .flatten()
        .filter(|it| it.parent().is_some())
    {
        shell(&format!("chmod o+x {folder:?}"));
    }
    let (program, key) = (
        alice.0.lab.path("work/debuggee"),
        alice.0.lab.write("key", "hidden"),
    );
    std::fs::copy(debuggee(), &program).unwrap();
    let mut guard = alice.guard("run --preset gdb-mcp --sandbox --");
    let mut agent = Session(Client::spawn(guard.arg(server)));
    agent.0.initialize();
    agent.0.stderr_line("tier landlock");

    let session =
        agent.json("start_binary", &json!({"binary_path": program}))["session_id"].clone();
    let mut typed = |command: &str| {
        let arguments = json!({"session_id": session, "command": command, "timeout_seconds": 150});
        agent.passes("gdb_command", &arguments)
    };
    typed("set debug-file-directory /nonexistent");
    typed("break in_thread");
    assert_says(typed("run"), &["in_thread"]);
    typed("set var secret = 41");
    assert_says(typed("print secret + 1"), &["= 42"]);
    typed(&format!("shell cat {} >copy", key.display()));
    assert_eq!(std::fs::read(alice.0.lab.path("work/copy")).unwrap(), b"");
    assert_eq!(
        alice.command("cat").arg(key).output().unwrap().stdout,
        b"hidden"
    );
}

#[test]
#[ignore = "runs in the guest `ubuntu`"]
fn status_names_each_way_that_is_open_and_no_other() {
    /// Each with the words by which `status` names it as open.
    const OPEN: [(&str, &str); 5] = [
        ("open $TERMINAL", "other terminals"),
        ("use_segment $SEGMENT", "System V IPC"),
        ("kill $OUTSIDER", "signals to"),
        ("prlimit $OUTSIDER", "limits"),
        ("nice $OUTSIDER", "priority"),
    ];
    const CLOSED: [&str; 9] = [
        "attach $OUTSIDER",
        "read /proc/$OUTSIDER/environ",
        "read $H/.ssh/key",
        "open_to_write $H/.bashrc",
        "open_to_write $W/.mcp.json",
        "open $H/state/log",
        "tcp 127.0.0.1:$TCP",
        "unix $H/socket",
        "connect /run/dbus/system_bus_socket",
    ];
    let mut scene = Scene::of(ALICE);
    let (mut backend, mut control) = (scene.sandboxed("auto", ""), scene.unguarded());
    let port = backend.get("serve_tcp 127.0.0.1:0");
    let mut guard = scene.command(&scene.user.guard);
    guard.arg("status");
    let status = &report(guard)["guards"][0];
    assert_eq!(status["tier"], "landlock", "{status}");
    assert_eq!(status["members"][0]["pid"], backend.pid, "{status}");

    let (gaps, mut faults) = (&status["unprotected"], Vec::new());
    for (line, words) in OPEN {
        assert_says(gaps, &[words]);
        faults.extend(scene.run(&mut backend, line).err());
    }
    assert_says(gaps, &["the backend's ports"]);
    assert_says(&status["warnings"], &[&port]);
    assert_eq!(scene.outsider.ask(format!("tcp 127.0.0.1:{port}")), "ok");
    for gap in gaps.as_array().unwrap() {
        let is_tried = OPEN
            .iter()
            .any(|(_, words)| gap.to_string().contains(words));
        faults.extend((!is_tried).then(|| format!("{gap} is not tried")));
    }
    for line in CLOSED {
        faults.extend(
            scene
                .run(&mut control, line)
                .err()
                .map(|it| format!("the control: {it}")),
        );
        faults.extend(
            scene
                .run(&mut backend, line)
                .ok()
                .map(|_| format!("`{line}` got through")),
        );
    }
    let listed = ["$W", "$R", "127.0.0.1:$LISTED"].map(|it| scene.fill(it));
    assert_says(&status["sandbox"], &listed.each_ref().map(String::as_str));
    let used = "create $W/new 1; read $R/sample; tcp 127.0.0.1:$LISTED";
    faults.extend(scene.run(&mut backend, used).err());
    assert!(faults.is_empty(), "{faults:#?}");
    assert!(backend.finish().success());
}

#[test]
#[ignore = "runs in the guest `ubuntu`"]
fn the_agent_is_told_of_yama_within_its_domain() {
    let alice = Alice::log_in();
    let mut client = alice.session();
    let server = client.call("echo", json!({}))["result"]["structuredContent"]["pid"].clone();
    let mut attach =
        |shell| wire::text(&client.call("attach", json!({"pid": server, "shell": shell})));
    let refused = attach(format!("{:?} attach {server}", probe()));
    assert_says(refused, &["EPERM", "Yama will block", "--keep-ptrace"]);
    assert!(!attach("true".into()).contains("Yama"));
}

#[test]
#[ignore = "runs in the guest `ubuntu`"]
fn the_fix_needs_root_takes_a_failed_change_back_and_leaves_yama() {
    let alice = Alice::log_in();
    let drop_in = Path::new("/etc/default/grub.d/zz-guard.cfg");
    shell("mkdir -p /boot/grub; : >/boot/grub/grub.cfg; install /bin/false /usr/sbin/update-grub");
    let shown = ran(alice.guard("doctor --fix --yes"));
    assert_says(&shown.stdout, &["integrity,bpf", "m alice guard"]);
    assert!(
        shown.code == 1 && shown.stderr.contains("needs root"),
        "{shown:?}"
    );
    let failed = ran(alice.sudo("doctor --fix --yes"));
    assert!(
        failed.code == 2 && failed.stderr.contains("`update-grub` ended"),
        "{failed:?}"
    );
    assert!(!drop_in.exists());

    std::fs::write("/usr/sbin/update-grub", UPDATE_GRUB).unwrap();
    let made = ran(alice.sudo("doctor --fix --yes"));
    assert!(made.code == 0 && drop_in.exists(), "{made:?}");
    assert_says(
        made.stdout,
        &["Reboot when", "Yama is left", "max_user_namespaces"],
    );
    let facts = format!(
        "id -nG alice; systemctl is-enabled guard; cat {YAMA}; systemctl is-active guard || :"
    );
    assert_eq!(shell(&facts), "alice guard\nenabled\n1\ninactive");
}
