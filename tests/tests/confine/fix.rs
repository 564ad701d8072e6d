//! `guard doctor --fix` on a scratch root. The guest `ubuntu` runs it for real.

use std::collections::BTreeMap;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use guard_tests::operator::{self, Ran};
use guard_tests::{Lab, binary};
use serde_json::Value;

const PARAMETER: &str = "lsm=lockdown,capability,landlock,yama,apparmor,integrity,bpf";
const GRUB: &str = "etc/default/grub.d/zz-guard.cfg";
const PROFILE: &str = "etc/apparmor.d/guard";
const UNIT: &str = "etc/systemd/system/guard.service";
const GROUP: &str = "etc/sysusers.d/guard-doctor.conf";
const COPY: &str = "usr/local/lib/guard/guard";

/// The files that `--fix` reads, as Ubuntu 24.04 has them.
struct Scratch(Lab);

impl Scratch {
    fn ubuntu() -> Self {
        let scratch = Self(Lab::default());
        for (file, text) in [
            ("boot/grub/grub.cfg", ""),
            ("etc/debian_version", "trixie/sid\n"),
            ("etc/group", "ann:x:1000:\n"),
            ("etc/passwd", "ann:x:1000:1000::/:\nbob:x:1001:1001::/:\n"),
            (
                "proc/sys/kernel/apparmor_restrict_unprivileged_userns",
                "1\n",
            ),
            ("proc/sys/kernel/osrelease", "6.8.0-45-generic\n"),
            ("proc/sys/kernel/yama/ptrace_scope", "1\n"),
            ("run/systemd/system/any", ""),
            (
                "sys/kernel/security/lsm",
                "lockdown,capability,landlock,yama,apparmor",
            ),
            ("usr/sbin/update-grub", ""),
        ] {
            scratch.write(file, text);
        }
        scratch
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path("root").join(file)
    }

    fn write(&self, file: &str, text: &str) {
        std::fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        std::fs::write(self.path(file), text).unwrap();
    }

    fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.path(file)).unwrap()
    }

    /// Each file, with its length.
    fn files(&self) -> BTreeMap<PathBuf, u64> {
        let (mut found, mut folders) = (BTreeMap::new(), vec![self.path("")]);
        while let Some(folder) = folders.pop() {
            for entry in folder.read_dir().unwrap().map(Result::unwrap) {
                match entry.metadata().unwrap() {
                    facts if facts.is_dir() => folders.push(entry.path()),
                    facts => drop(found.insert(entry.path(), facts.len())),
                }
            }
        }
        found
    }

    fn doctor(&self, flags: &str) -> Ran {
        let line = format!("doctor --root root {flags}");
        operator::run(&self.0, &line.split(' ').collect::<Vec<_>>())
    }

    fn report(&self, flags: &str) -> Value {
        serde_json::from_str(&self.doctor(&format!("{flags} --json")).stdout).unwrap()
    }
}

fn commands(report: &Value) -> Vec<String> {
    let changes = report["changes"].as_array().unwrap().iter();
    let steps = changes.flat_map(|change| change["steps"].as_array().unwrap());
    let words = steps.filter_map(|it| serde_json::from_value(it["command"].clone()).ok());
    words.map(|words: Vec<String>| words.join(" ")).collect()
}

#[test]
fn it_shows_asks_makes_and_undoes_each_change() {
    let root = Scratch::ubuntu();
    let before = root.files();
    for (flags, code) in [("--fix --user ann", 1), ("--fix --user ann --dry-run", 0)] {
        let ran = root.doctor(flags);
        let shown = [
            GRUB,
            PARAMETER,
            PROFILE,
            UNIT,
            "m ann guard",
            "Yama is left",
        ];
        assert!(shown.iter().all(|it| ran.stdout.contains(it)), "{ran:?}");
        assert_eq!((ran.code, root.files()), (code, before.clone()));
    }

    let made = root.report("--fix --user ann --yes");
    assert_eq!(made["made"], true);
    let expected = [
        "apparmor_parser --replace /etc/apparmor.d/guard",
        "update-grub",
        "systemd-sysusers /etc/sysusers.d/guard-doctor.conf",
        "systemctl daemon-reload",
        "systemctl enable guard.service",
    ];
    assert_eq!(commands(&made), expected);
    let mut added = root.files();
    added.retain(|file, length| before.get(file) != Some(length));
    assert!(
        added
            .into_keys()
            .eq([PROFILE, GRUB, UNIT, GROUP, COPY].map(|it| root.path(it)))
    );
    let real = binary("guard-under-test").canonicalize().unwrap();
    assert!(
        root.read(PROFILE)
            .contains(&format!("guard {real:?} flags"))
    );
    assert!(
        root.read(UNIT)
            .contains(&format!("ExecStart=\"/{COPY}\" daemon --group guard"))
    );
    for (file, mode) in [(COPY, 0o755), (UNIT, 0o644)] {
        assert_eq!(
            root.path(file).metadata().unwrap().permissions().mode() & 0o777,
            mode
        );
    }

    // What the commands would have done.
    let effects = [
        ("boot/grub/grub.cfg", PARAMETER),
        ("etc/group", "guard:x:990:ann\n"),
        (
            "etc/systemd/system/multi-user.target.wants/guard.service",
            "",
        ),
        (
            "sys/kernel/security/apparmor/profiles",
            "guard (unconfined)\n",
        ),
    ];
    for (file, text) in effects {
        root.write(file, text);
    }
    let again = root.doctor("--fix --user ann");
    assert!(
        again.code == 0 && again.stderr.contains("nothing to change"),
        "{again:?}"
    );

    let expected = [
        "systemctl disable --now guard.service",
        "systemctl daemon-reload",
        "gpasswd --delete ann guard",
        "groupdel guard",
        "update-grub",
        "apparmor_parser --remove /etc/apparmor.d/guard",
    ];
    assert_eq!(commands(&root.report("--undo --yes")), expected);
    let mut left = root.files();
    left.retain(|file, _| !before.contains_key(file));
    assert!(
        left.into_keys()
            .eq(effects[2..].iter().map(|(file, _)| root.path(file)))
    );
    assert!(root.doctor("--undo").stderr.contains("nothing to change"));
}

#[test]
fn its_parameter_is_the_last_whatever_grub_had() {
    let root = Scratch::ubuntu();
    assert_eq!(root.doctor("--fix --yes").code, 0);
    for (always, usually) in [("", "quiet"), ("lsm=yama", "quiet"), ("quiet", "lsm=yama")] {
        let script = ". \"$0\"; echo $GRUB_CMDLINE_LINUX $GRUB_CMDLINE_LINUX_DEFAULT";
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).arg(root.path(GRUB));
        shell
            .env("GRUB_CMDLINE_LINUX", always)
            .env("GRUB_CMDLINE_LINUX_DEFAULT", usually);
        let line = String::from_utf8(shell.output().unwrap().stdout).unwrap();
        let last = line
            .split_whitespace()
            .rfind(|word| word.starts_with("lsm="));
        assert!(last == Some(PARAMETER) && line.contains("quiet"), "{line}");
    }
}

#[test]
fn another_way_of_booting_gets_its_steps_and_no_file() {
    for (file, text, steps) in [
        (
            "proc/sys/kernel/osrelease",
            "6.6.87.2-microsoft-standard-WSL2",
            "kernelCommandLine = ",
        ),
        ("usr/sbin/grubby", "", "grubby --update-kernel=ALL --args="),
        ("etc/kernel/cmdline", "quiet", "/etc/kernel/cmdline"),
        ("etc/hostname", "", "boot loader"),
    ] {
        let root = Scratch::ubuntu();
        root.write(file, text);
        if !text.contains("WSL") {
            std::fs::remove_file(root.path("usr/sbin/update-grub")).unwrap();
        }
        let ran = root.doctor("--fix --yes");
        let line = ran.stdout.lines().find(|line| line.starts_with("by hand"));
        assert!(
            line.is_some_and(|it| it.contains(steps) && it.contains(PARAMETER)),
            "{ran:?}"
        );
        assert!(ran.code == 1 && !root.path(GRUB).exists() && root.path(UNIT).exists());
    }
}

#[test]
fn what_was_there_before_is_neither_replaced_nor_undone() {
    let root = Scratch::ubuntu();
    root.write("sys/kernel/security/lsm", "capability,bpf");
    root.write("usr/lib/systemd/system/guard.service", "");
    root.write("etc/group", "guard:x:990:bob\n");
    root.write(PROFILE, "profile guard /opt/guard {}\n");
    let made = root.report("--fix --user ann --yes");
    assert!(
        made["by_hand"][0].as_str().unwrap().contains(PROFILE),
        "{made}"
    );
    assert!(commands(&made).contains(&"systemctl restart guard.service".into()));
    assert!(
        [GRUB, UNIT, COPY]
            .iter()
            .all(|file| !root.path(file).exists())
    );

    root.write("etc/group", "guard:x:990:bob,ann\n");
    let expected = [
        "systemctl disable --now guard.service",
        "systemctl daemon-reload",
        "gpasswd --delete ann guard",
    ];
    assert_eq!(commands(&root.report("--undo --yes")), expected);
    assert_eq!(root.read(PROFILE), "profile guard /opt/guard {}\n");
}

#[test]
fn bad_input_is_named_and_changes_nothing() {
    let root = Scratch::ubuntu();
    std::fs::create_dir(root.0.path("outside")).unwrap();
    symlink(root.0.path("outside"), root.path("etc/apparmor.d")).unwrap();
    let before = root.files();
    for (flags, cause) in [
        ("--fix --yes --user carl", "no user \"carl\""),
        ("--fix --yes", "leads out of the root"),
        ("--fix --undo", "cannot be used with"),
        ("--yes", "--fix"),
    ] {
        let ran = root.doctor(flags);
        assert!(ran.code == 2 && ran.stderr.contains(cause), "{ran:?}");
        assert_eq!(root.files(), before);
    }
    let ran = operator::run(&root.0, &["doctor", "--fix", "--yes", "--root", "outside"]);
    assert!(
        ran.code == 2 && ran.stderr.contains("not the root of a system"),
        "{ran:?}"
    );
    assert_eq!(root.0.path("outside").read_dir().unwrap().count(), 0);

    root.write("sys/kernel/security/lsm", "yama\"; reboot; \"");
    let ran = root.doctor("--fix --dry-run");
    assert!(ran.code == 1 && !ran.stdout.contains(GRUB), "{ran:?}");
}

#[test]
fn a_link_in_the_programs_place_is_neither_read_nor_replaced() {
    let root = Scratch::ubuntu();
    root.report("--fix --user ann --yes");
    std::fs::remove_file(root.path(COPY)).unwrap();
    symlink(root.0.write("secret", "hush"), root.path(COPY)).unwrap();
    let ran = root.doctor("--fix --user ann --yes");
    assert!(
        ran.code == 2 && ran.stderr.contains("no regular file"),
        "{ran:?}"
    );

    std::fs::remove_file(root.path(UNIT)).unwrap();
    let made = root.report("--fix --user ann --yes");
    assert!(made["by_hand"].to_string().contains(COPY), "{made}");
    assert!(root.path(COPY).is_symlink());
}
