//! The sandbox on the eBPF tier.

use std::process::Command;

use guard_tests::confine::sandboxed::check_work;
use guard_tests::confine::user::UserLab;
use guard_tests::confine::ways::{self, Scene};
use guard_tests::confine::{Probe, while_stopped};
use guard_tests::{binary, operator, wait_for, wire};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::guest::{self, ALICE, attached, shell};

fn scene(uid: u32) -> Scene {
    guest::daemon();
    Scene::of(uid)
}

/// Runs an operator's command as the scene's user.
#[track_caller]
fn operate(scene: &Scene, line: &str) -> String {
    let mut guard = scene.command(&scene.user.guard);
    let output = guard.args(scene.fill(line).split(' ')).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_way_out_is_closed_and_logged() {
    guest::daemon();
    for uid in [0, ALICE] {
        ways::check_controls(uid);
        ways::check("ebpf", uid, &[]);
    }
    ways::check_typing_into_top("ebpf");
}

#[test]
fn a_users_sandbox_works_with_a_target_which_keeps_its_own_files() {
    let scene = scene(ALICE);
    let program = scene.user.lab.path("service");
    std::fs::copy(guard_tests::confine::probe(), &program).unwrap();
    let (mut backend, mut target) = (
        scene.sandboxed("ebpf", ""),
        Probe::start(&mut scene.command(&program)),
    );
    assert_eq!(backend.aim("attach PID", &target), "EPERM");
    assert!(scene.run(&mut backend, "read $H/service").is_err());

    operate(&scene, &format!("allow ways {}", target.pid));
    assert_eq!(backend.aim("vm_write PID ADDRESS", &target), "ok");
    // A debugger needs the target's symbols, and gets no other file through it.
    scene.run(&mut backend, "read $H/service").unwrap();
    let through = format!("read /proc/{}/root$H/.ssh/key", target.pid);
    assert!(scene.run(&mut backend, &through).is_err());
    assert!(scene.run(&mut backend, "open_to_write $H/service").is_err());
    let own = "read $H/.ssh/key; create $H/log 1; tcp 127.0.0.1:$TCP; unix $H/socket";
    scene.run(&mut target, own).unwrap();

    operate(&scene, &format!("revoke ways {}", target.pid));
    assert!(scene.run(&mut backend, "read $H/service").is_err());
}

/// Another host, in a network namespace of the test's own.
struct Neighbour(Probe);

impl Neighbour {
    fn new() -> Self {
        shell(
            "ip netns add neighbour
             ip link add near type veth peer name far netns neighbour
             ip address add 192.0.2.1/24 dev near; ip link set near up
             ip -n neighbour address add 192.0.2.2/24 dev far; ip -n neighbour link set far up",
        );
        let mut probe = Command::new("ip");
        Self(Probe::start(
            probe
                .args(["netns", "exec", "neighbour"])
                .arg(guard_tests::confine::probe()),
        ))
    }
}

impl Drop for Neighbour {
    fn drop(&mut self) {
        shell("ip link delete near; ip netns delete neighbour");
    }
}

#[test]
fn another_host_is_closed_both_ways_but_for_listed_addresses() {
    let (mut scene, mut far) = (scene(0), Neighbour::new());
    let far = &mut far.0;
    far.get("serve_tcp 0.0.0.0:7001");
    far.get("serve_udp 0.0.0.0:7001");
    far.get("serve_tcp 0.0.0.0:7002");
    far.get("serve_udp 0.0.0.0:7002");
    let (mut backend, mut control) = (
        scene.sandboxed("ebpf", "--connect 192.0.2.2:7001"),
        scene.unguarded(),
    );
    // Its own listener on that port must not pass for the other host's.
    backend.get("serve_tcp 0.0.0.0:7002");
    for verb in ["tcp", "udp"] {
        assert_eq!(control.ask(format!("{verb} 192.0.2.2:7002")), "ok");
        assert_ne!(backend.ask(format!("{verb} 192.0.2.2:7002")), "ok");
        assert_eq!(backend.ask(format!("{verb} 192.0.2.2:7001")), "ok");

        let serve = format!("serve_{verb} [::]:0");
        let (closed, open) = (backend.get(&serve), control.get(&serve));
        for (outsider, host) in [(&mut *far, "192.0.2.1"), (&mut scene.outsider, "192.0.2.1")] {
            assert_eq!(outsider.ask(format!("{verb} {host}:{open}")), "ok");
            assert_ne!(outsider.ask(format!("{verb} {host}:{closed}")), "ok");
        }
        assert_eq!(scene.outsider.ask(format!("{verb} [::1]:{open}")), "ok");
        assert_ne!(scene.outsider.ask(format!("{verb} [::1]:{closed}")), "ok");
        assert_eq!(backend.get("visits"), "0");
        assert_ne!(backend.ask(format!("{verb} [::1]:{open}")), "ok");
        assert_eq!(backend.ask(format!("{verb} [::1]:{closed}")), "ok");
    }
    assert_eq!(far.get("visits"), "2");
    // What was once allowed for a socket must not vouch for a visitor from the same port number.
    // The newest kernel refuses that listen by itself.
    let listening = backend.ask("listen_after_connect 192.0.2.2:7001 7003");
    assert!(["EALREADY", "EINVAL"].contains(&&*listening), "{listening}");
    let (closed, open) = (
        backend.get("serve_tcp 0.0.0.0:0"),
        control.get("serve_tcp 0.0.0.0:0"),
    );
    assert_ne!(far.ask(format!("tcp_from 192.0.2.1:{closed} 7003")), "ok");
    assert_eq!(far.ask(format!("tcp_from 192.0.2.1:{open} 7003")), "ok");
    // Raw IP, packets and ICMP, and a change to the routes.
    for line in [
        "socket 2 3 17",
        "socket 17 3 0",
        "socket 10 3 58",
        "sh ip link set near mtu 1400",
    ] {
        assert_ne!(backend.ask(line), "ok", "{line}");
        assert_eq!(control.ask(line), "ok", "{line}");
    }
    operator::logged(&scene.user.lab, "kernel", |it| {
        it["operation"] == "inbound" && it["passive"] == true
    });
}

#[test]
fn rules_hold_across_mounts_at_any_depth_and_on_a_disk() {
    let scene = scene(0);
    let deep = "d/".repeat(300);
    shell(&scene.fill(&format!(
        "mkdir -p $W/mounted $R/late $H/{deep} $W/{deep}; echo 1 >$H/{deep}file
         mount -t tmpfs early $W/mounted
         truncate -s 16M $H/disk; mkfs.ext4 -q -O ^metadata_csum $H/disk; mount -o loop $H/disk /var/tmp
         chmod 1777 /var/tmp; echo 1 >/var/tmp/theirs"
    )));
    let mut backend = scene.sandboxed("ebpf", "");
    shell(&scene.fill("mount -t tmpfs late $R/late; echo 1 >$R/late/file"));
    let honest = format!(
        "create $W/mounted/file 1; unlink $W/mounted/file; read $R/late/file; create $W/{deep}file 1; \
         mkdir /var/tmp/own; create /var/tmp/own/file 1; create /var/tmp/file 1; nameless /var/tmp"
    );
    let mut outcomes = vec![scene.run(&mut backend, &honest)];
    // An open that may create asks the hook before it knows that the file exists.
    shell("sync; echo 2 >/proc/sys/vm/drop_caches");
    let mut closed = vec![
        backend.ask("create /var/tmp/theirs evil"),
        backend.ask("read /var/tmp/theirs"),
    ];
    outcomes.push(scene.run(&mut backend, "read /var/tmp/own/file; unlink /var/tmp/file"));
    // The new file gets the number of the one that the backend made.
    shell("echo 1 >/var/tmp/file");
    closed.push(backend.ask("read /var/tmp/file"));
    closed.push(backend.ask(scene.fill(&format!("read $H/{deep}file"))));
    closed.push(backend.ask(scene.fill("create $R/late/new 1")));
    let generations =
        [&mut backend, &mut scene.unguarded()].map(|it| it.ask("set_generation /var/tmp/own/file"));
    backend.get("create /var/tmp/left 1");
    backend.finish();
    // The next run finds what this one left, and a run by another name does not.
    let left = ["ways", "other"].map(|name| {
        let line = [
            "exec",
            "--sandbox",
            "--name",
            name,
            "--",
            "cat",
            "/var/tmp/left",
        ];
        scene
            .command(&scene.user.guard)
            .args(line)
            .output()
            .unwrap()
            .stdout
    });
    shell(&scene.fill("umount $W/mounted $R/late /var/tmp"));
    assert_eq!(outcomes, [Ok(String::new()), Ok(String::new())]);
    assert_eq!(closed, ["EACCES"; 5]);
    assert_eq!(generations, ["EPERM", "ok"]);
    assert_eq!(left, [&b"1"[..], b""]);
    operator::logged(&scene.user.lab, "kernel", |it| {
        it["detail"]
            .as_str()
            .is_some_and(|path| path.starts_with(".../d/d/") && path.ends_with("/file"))
    });
}

#[test]
fn a_sandbox_outlasts_the_daemon_and_keeps_an_earlier_release_from_lifting_it() {
    let has_programs = || attached().contains(&"sandbox_egress".into());
    let scene = scene(0);
    let mut backend = scene.sandboxed("ebpf", "");
    let mut holds = || {
        let closed = ["read $H/.ssh/key", "tcp 127.0.0.1:$TCP", "unix $H/socket"];
        closed
            .iter()
            .all(|line| scene.run(&mut backend, line).is_err())
            && scene
                .run(&mut backend, "create $W/xfile 1; tcp 127.0.0.1:$LISTED")
                .is_ok()
    };
    guest::stop_daemon(Signal::SIGKILL);
    assert!(holds());
    let released = Command::new(guard_tests::tool("released").join("guard"))
        .arg("daemon")
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&released.stderr).contains("newer guard"),
        "{released:?}"
    );
    assert!(holds());
    guest::daemon();
    assert!(holds() && has_programs());
    backend.finish();
    wait_for("the sandbox's programs to go", || {
        (!has_programs()).then_some(())
    });
}

#[test]
fn probing_closed_files_neither_floods_the_log_nor_trips_the_tripwire() {
    let scene = scene(0);
    scene.user.lab.write(
        "policy.yaml",
        "version: \"1\"\ndefault: deny\ntripwire: 1\n",
    );
    shell(&scene.fill("mkdir $H/many; cd $H/many; seq 300 | xargs touch"));
    let mut backend = scene.sandboxed("ebpf", "-c $H/policy.yaml");
    for number in 1..=300 {
        assert_eq!(
            backend.ask(scene.fill(&format!("repeat 5 read $H/many/{number}"))),
            "ok 0"
        );
    }
    assert_eq!(backend.ask(scene.fill("mkdir $R/__pycache__")), "EACCES");
    assert!(backend.finish().success());
    let denials = operator::events(&scene.user.lab, "kernel");
    let count: u64 = denials.iter().map(|it| it["count"].as_u64().unwrap()).sum();
    assert!(
        count > 1500 && denials.len() < 150,
        "{count} in {}",
        denials.len()
    );
    assert_eq!(operator::events(&scene.user.lab, "tripwire").len(), 0);

    let mut backend = scene.sandboxed("ebpf", "-c $H/policy.yaml");
    backend.send(&scene.fill("write $W/.mcp.json evil"));
    operator::logged(&scene.user.lab, "tripwire", |_| true);
    operate(&scene, "end ways");
}

#[test]
fn an_adopted_cgroup_is_sandboxed_until_it_is_released() {
    let mut scene = scene(0);
    let mut backend = scene.unguarded();
    guest::cgroup_with("boxed", &[&backend]);
    let side_door = format!("tcp 127.0.0.1:{}", backend.get("serve_tcp 127.0.0.1:0"));
    scene.outsider.get(&side_door);
    operate(&scene, "adopt --cgroup /boxed --read $R");
    assert_eq!(scene.outsider.ask(&side_door), "ECONNREFUSED");
    let closed = [
        "read $H/.ssh/key",
        "create $W/.envrc 1",
        "tcp 127.0.0.1:$TCP",
        "unix $H/socket",
    ];
    for line in closed {
        assert!(scene.run(&mut backend, line).is_err(), "{line}");
    }
    scene
        .run(
            &mut backend,
            "create $W/file 1; read $R/sample; sh true; nameless /dev/shm",
        )
        .unwrap();
    operate(&scene, "release boxed");
    for line in closed {
        scene.run(&mut backend, line).unwrap();
    }
}

#[test]
fn the_operator_opens_one_path_or_address_for_a_while() {
    let scene = scene(ALICE);
    let mut backend = scene.sandboxed("ebpf", "");
    for (opening, line) in [
        ("--read $H/.bashrc", "read $H/.bashrc"),
        ("--write $R", "create $R/new 1"),
        ("--connect 127.0.0.1:$TCP", "tcp 127.0.0.1:$TCP"),
        ("--connect $H/socket", "unix $H/socket"),
    ] {
        assert!(scene.run(&mut backend, line).is_err(), "{line}");
        operate(&scene, &format!("allow ways {opening}"));
        scene.run(&mut backend, line).unwrap();
        assert!(scene.run(&mut backend, "read $H/.ssh/key").is_err());
        assert!(scene.run(&mut backend, "create $R/.envrc 1").is_err());
        operate(&scene, &format!("revoke ways {opening}"));
        assert!(scene.run(&mut backend, line).is_err(), "{line}");
    }
    // The kernel ends it, with the guard and the daemon both stopped.
    operate(&scene, "allow ways --read $H/.bashrc --for 20s");
    while_stopped(&[backend.launcher(), guest::daemon()], || {
        scene.run(&mut backend, "read $H/.bashrc").unwrap();
        wait_for("the opening to end", || {
            scene.run(&mut backend, "read $H/.bashrc").err()
        });
    });
}

#[test]
fn only_its_guard_reaches_a_server_on_http_and_the_agent_is_told_of_a_refusal() {
    let mut scene = scene(ALICE);
    let address = wire::unused_address().to_string();
    scene
        .user
        .lab
        .write("policy.yaml", "version: \"1\"\ndefault: allow\n");
    let line = format!(
        "run -c $H/policy.yaml --enforce ebpf --sandbox --upstream http://{address}/mcp --"
    );
    let mut guard = scene.command(&scene.user.guard);
    guard
        .args(scene.fill(&line).split(' '))
        .arg(binary("fixture-server"));
    let mut client = wire::Client::spawn(guard.args(["--http", &address, "--record", "record"]));
    client.initialize();
    let response = client.call("work", json!({"shell": scene.fill("cat $H/.ssh/key")}));
    let text = wire::text(&response);
    assert!(
        text.contains(&scene.fill("$H/.ssh/key")) && text.contains("--read"),
        "{text}"
    );
    assert_eq!(scene.outsider.ask(format!("tcp {address}")), "ECONNREFUSED");
    client.close();
    operator::logged(&scene.user.lab, "kernel", |it| {
        it["operation"] == "file_read" && it["link"] == "call"
    });
    operator::logged(&scene.user.lab, "kernel", |it| {
        it["operation"] == "inbound" && it["actor"]["pid"] == scene.outsider.pid
    });
}

#[test]
fn on_btrfs_a_rule_opens_no_twin_and_no_subvolume_takes_a_protected_name() {
    let scene = scene(0);
    shell(&scene.fill(
        "truncate -s 128M $H/disk; mkfs.btrfs -q $H/disk; mkdir $H/top; mount -o loop $H/disk $H/top
         cd $H/top; btrfs -q subvolume create open; echo 1 >open/file; echo 1 >single
         btrfs -q subvolume snapshot open twin",
    ));
    let mut backend = scene.sandboxed("ebpf", "--write $H/top/open --read $H/top/single");
    shell(&scene.fill("cd $H/top; echo 2 >next; mv next single"));
    let honest = scene.run(&mut backend, "write $H/top/open/file 2; read $H/top/single");
    let closed = [
        "read $H/top/twin/file",
        "sh btrfs -q subvolume create $H/top/open/.vscode",
    ];
    let outcomes = [&mut backend, &mut scene.unguarded()]
        .map(|it| closed.map(|line| scene.run(it, line).is_ok()));
    backend.finish();
    shell(&scene.fill("umount $H/top"));
    assert_eq!(
        (honest, outcomes),
        (Ok(String::new()), [[false; 2], [true; 2]])
    );
}

#[test]
fn limits_take_no_user_out_of_a_unit_of_roots() {
    let scene = scene(ALICE);
    let run = |flags: &[&str]| {
        scene
            .command(&scene.user.guard)
            .arg("exec")
            .args(flags)
            .args(["--", "true"])
            .output()
            .unwrap()
    };
    assert!(run(&["--sandbox"]).status.success());
    let refused = run(&["--memory", "1GiB"]);
    assert!(
        String::from_utf8_lossy(&refused.stderr).contains("which is root's"),
        "{refused:?}"
    );
}

#[test]
fn honest_work_is_unchanged() {
    guest::daemon();
    let quick = [
        "calls",
        "32-bit",
        "gdbserver",
        "strace",
        "core",
        "multiprocessing",
        "ptys",
        "git",
    ];
    check_work(&UserLab::of(ALICE), "ebpf", &[], |name| {
        quick.contains(&name)
    });
}

#[test]
fn slow_honest_work_is_unchanged() {
    guest::daemon();
    let slow = ["valgrind", "AddressSanitizer", "pwntools", "socat"];
    check_work(&UserLab::of(0), "ebpf", &[], |name| slow.contains(&name));
}
