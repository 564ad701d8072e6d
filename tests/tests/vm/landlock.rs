//! The Landlock tier on each kernel's own ABI, and its self-protection.

use std::path::Path;

use guard_tests::confine::routes::check_landlock;
use guard_tests::confine::{Probe, exec, probe, status_of};
use guard_tests::{Lab, binary, operator, wait_for};

use crate::guest::{self, ALICE, Domain, SOCKET, as_user, cgroup_with, lab_of, probe_of, shell};
use crate::self_protection::check_untouchable;

/// The backend, and what the guard said at its start.
fn start(lab: &Lab, uid: u32) -> (Probe, String) {
    let policy = lab.write("policy.yaml", "version: \"1\"\ndefault: deny\n");
    std::os::unix::fs::chown(policy, Some(uid), None).unwrap();
    let mut guard = exec(lab, "landlock", &["-c", "policy.yaml"]);
    guard
        .arg(probe())
        .stderr(std::fs::File::create(lab.path("notice")).unwrap());
    (
        Probe::start(as_user(&mut guard, uid)),
        std::fs::read_to_string(lab.path("notice")).unwrap(),
    )
}

#[test]
fn the_routes_that_it_claims_are_closed() {
    for uid in [0, ALICE] {
        let lab = lab_of(uid);
        let (mut backend, notice) = start(&lab, uid);
        assert_eq!(
            notice.contains("signals"),
            shell("uname -r").starts_with("6.1."),
            "{notice}"
        );
        check_landlock(&mut probe_of(uid), &mut backend, &notice, uid == 0, || {
            probe_of(uid)
        });
    }
}

#[test]
fn traceme_reaches_only_the_keeper_which_lets_go() {
    let lab = lab_of(ALICE);
    let (mut backend, _) = start(&lab, ALICE);
    let tracer = |pid| status_of(pid, "TracerPid").unwrap();
    assert_eq!(backend.ask("traceme"), "ok");
    let keeper = tracer(backend.pid).parse().unwrap();
    assert_eq!(status_of(keeper, "Name").unwrap(), "guard-keeper");
    assert_eq!(backend.ask(format!("attach {keeper}")), "EPERM");

    assert_eq!(backend.ask(format!("kill {}", backend.pid)), "ok");
    assert!(backend.state().contains("signals=1 "));
    assert_eq!(tracer(backend.pid), "0");
}

#[test]
fn a_backend_with_the_operators_uid_cannot_change_the_guards_files() {
    for uid in [0, ALICE] {
        let lab = lab_of(uid);
        let (mut backend, notice) = start(&lab, uid);
        assert!(!notice.contains("policy, counters and log"), "{notice}");
        // The folder above belongs to root, so that is the one to rename in.
        shell("chmod 777 /mnt/lab");
        for file in [lab.path("policy.yaml"), operator::log_files(&lab).remove(0)] {
            check_untouchable(&mut backend, &lab, &file);
        }
        let socket = shell(&format!("find {} -type s", lab.state().display()));
        for socket in [&socket, SOCKET, "/run/dbus/system_bus_socket"] {
            assert_ne!(backend.ask(format!("connect {socket}")), "ok", "{socket}");
            assert_eq!(
                probe_of(uid).ask(format!("connect {socket}")),
                "ok",
                "the control of {socket}"
            );
        }
        assert_eq!(backend.ask("umount state"), "EPERM");
        // A namespace of its own gives back the capability, but the kernel locks inherited mounts.
        let in_a_namespace = format!(
            "unshare -Um --keep-caps --propagation unchanged {} umount",
            probe().display()
        );
        assert_eq!(backend.get(format!("sh {in_a_namespace} state")), "EINVAL");
        let own_mount = format!(
            "mount -t tmpfs own /home && {} umount /home",
            probe().display()
        );
        assert_eq!(
            probe_of(uid).get(format!("sh unshare -Urm sh -c '{own_mount}'")),
            "ok"
        );
    }
}

#[test]
fn a_root_backend_cannot_write_the_kernels_controls() {
    let (lab, victim) = (guest::lab(), Probe::unguarded());
    let (mut backend, _) = start(&lab, 0);
    let kill = cgroup_with("bystanders", &[&victim]).join("cgroup.kill");
    for file in [
        &kill,
        Path::new("/proc/sys/kernel/core_pattern"),
        Path::new("/proc/sysrq-trigger"),
    ] {
        let line = format!("open_to_write {}", file.display());
        assert_eq!(
            (backend.ask(&line), Probe::unguarded().ask(&line)),
            ("EROFS".into(), "ok".into()),
            "`{line}`"
        );
    }
}

#[test]
fn a_replaced_policy_is_sealed_again() {
    for tier in ["landlock", "ebpf"] {
        let lab = lab_of(ALICE);
        let write_policy = |name: &str| {
            let path = lab.write(name, "version: \"1\"\ndefault: allow\n");
            std::os::unix::fs::chown(&path, Some(ALICE), None).unwrap();
            path
        };
        let policy = write_policy("policy.yaml");
        let mut run = lab.guard();
        run.args(["run", "--enforce", tier, "-c", "policy.yaml", "--"])
            .args(guard_tests::wire::server(&lab));
        let mut client = guard_tests::wire::Client::spawn(as_user(&mut run, ALICE));
        client.initialize();
        std::fs::rename(write_policy("next.yaml"), &policy).unwrap();
        let line = format!("{} open_to_write {}", probe().display(), policy.display());
        wait_for("the new file to be sealed", || {
            let text =
                guard_tests::wire::text(&client.call("work", serde_json::json!({ "shell": line })));
            (text.contains("EROFS") || text.contains("EPERM")).then_some(())
        });
        assert_eq!(
            probe_of(ALICE).ask(format!("open_to_write {}", policy.display())),
            "ok"
        );
    }
}

#[test]
fn without_user_namespaces_the_exposed_files_are_named_and_the_daemon_still_refuses() {
    let (domain, lab) = (Domain::of_user(ALICE), lab_of(ALICE));
    let setting = "/proc/sys/user/max_user_namespaces";
    let usual = std::fs::read_to_string(setting).unwrap();
    std::fs::write(setting, "0").unwrap();
    let (mut backend, notice) = start(&lab, ALICE);
    std::fs::write(setting, usual).unwrap();
    assert!(notice.contains("policy, counters and log"), "{notice}");
    let status = as_user(lab.guard().arg("status"), ALICE).output().unwrap();
    assert!(
        String::from_utf8_lossy(&status.stdout).contains("policy, counters and log"),
        "{status:?}"
    );
    assert_eq!(backend.aim("attach PID", &probe_of(ALICE)), "EPERM");

    let release = format!(
        "sh {} release {} 2>&1 || true",
        binary("guard-under-test").display(),
        domain.name
    );
    assert!(backend.get(&release).contains("no_new_privs"));
    assert!(probe_of(ALICE).get(&release).contains("released"));
}
