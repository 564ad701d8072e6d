//! The guest that is set up like Ubuntu 24.04. It boots twice: before `guard doctor --fix`, and after.

use std::io::Write;

use anyhow::{Context, Result};

use crate::guest_build::GuestBuild;
use crate::vm::{self, Boot, quoted};

pub const NAME: &str = "ubuntu";
/// Like Ubuntu's 6.8, its Landlock does not confine signals.
const KERNEL: &str = "6.1";
/// Ubuntu's modules and Yama. The last sysctl stands in for AppArmor's restriction.
const STOCK: &str = "lsm=landlock,lockdown,yama,integrity,apparmor \
    sysctl.kernel.yama.ptrace_scope=1 sysctl.user.max_user_namespaces=0";
/// What the first boot changes. A guest has no disk, so this is carried over to the second.
const DISK: &str = "boot/grub etc/default/grub.d etc/group etc/gshadow etc/passwd etc/shadow \
    etc/systemd/system/guard.service etc/systemd/system/multi-user.target.wants etc/sysusers.d \
    usr/local/lib/guard usr/sbin/update-grub";

pub fn run(build: &GuestBuild, output: &mut dyn Write) -> Result<()> {
    let preamble = build.preamble(&["vm"])?;
    let tests = |stage: &str| {
        let suite = format!("bin/deps/vm --ignored ubuntu::{stage}::");
        format!(
            "{suite} --list | grep ': test$' >/dev/null\n\
             {suite} --test-threads=1 --nocapture || failed=1\n"
        )
    };
    let verdict = "test -z \"$failed\"\n";

    let first = Boot {
        job: "ubuntu-stock",
        kernel: KERNEL,
        parameters: STOCK,
    };
    let save = format!("tar -cf /mnt/job/disk.tar -C / {DISK}\ncp /boot/grub/grub.cfg /mnt/job\n");
    let script = [&preamble, &tests("stock"), &save, verdict].concat();
    let stock = vm::run_after(&first, &script, output);
    let written = match std::fs::read_to_string(first.folder().join("grub.cfg")) {
        Ok(written) => written,
        Err(cause) => return stock.and(Err(cause).context("the fix left no boot parameter")),
    };

    let parameters = &format!("{STOCK} {}", written.trim());
    let second = Boot {
        job: "ubuntu-fixed",
        kernel: KERNEL,
        parameters,
    };
    let restore = format!("tar -xf {} -C /\n", quoted(first.folder().join("disk.tar")));
    let script = [
        &preamble,
        &restore,
        &tests("fixed"),
        &tests("undone"),
        verdict,
    ]
    .concat();
    stock.and(vm::run_after(&second, &script, output))
}
