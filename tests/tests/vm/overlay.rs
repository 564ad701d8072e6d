//! overlayfs, which holds a container's files and does its work with the mounter's capabilities.

use guard_tests::confine::Probe;

use crate::guest::{self, Domain, shell};

/// An overlay in `folder` whose upper layer has replaced the lower one's folder `replaced`.
fn mount(folder: &str) {
    let mount = "mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work layers merged";
    shell(&format!(
        "mkdir {folder}; cd {folder}; mkdir -p lower/replaced lower/build upper work merged
         touch lower/replaced/stale lower/build/old; echo first > lower/file
         {mount}; rm -r merged/replaced; mkdir merged/replaced; umount merged; {mount}"
    ));
}

#[test]
fn file_work_is_unchanged_and_logs_nothing() {
    let mut domain = Domain::start();
    let folders = ["guarded", "control"].map(|name| domain.lab.path(name).display().to_string());
    let work = |probe: &mut Probe, folder: &str| {
        mount(folder);
        probe.get(format!(
            "sh cd {folder}/merged; rm -r build && mkdir build && echo second >> file && cat file && find . | sort"
        ))
    };
    let expected = "first second . ./build ./file ./replaced";
    assert_eq!(work(&mut Probe::unguarded(), &folders[1]), expected);
    assert_eq!(work(&mut domain.backend, &folders[0]), expected);
    assert_eq!(domain.finish(), [] as [serde_json::Value; 0]);
    shell(&format!("umount {}/merged", folders.join("/merged ")));
}

#[test]
fn the_mounters_capabilities_are_not_the_domains() {
    let (mut domain, mut control) = (Domain::start(), Probe::unguarded());
    let folder = domain.lab.path("layers").display().to_string();
    mount(&folder);
    for verb in ["trusted_attribute", "trusted_attribute_as_before", "mknod"] {
        let name = if verb == "mknod" { "disk" } else { "file" };
        let line = format!("{verb} {folder}/merged/{name}");
        assert_eq!(domain.backend.ask(&line), "EPERM", "`{line}`");
        assert_eq!(control.ask(&line), "ok", "the control of `{line}`");
    }
    shell(&format!("umount {folder}/merged"));
}

/// Over two filesystems an overlay numbers its folders itself, and its files as their layers do.
#[test]
fn a_file_with_the_number_of_a_hidden_folder_stays_usable() {
    let lab = guest::lab();
    let folder = lab.path("layers").display().to_string();
    shell(&format!(
        "mkdir {folder}; cd {folder}; mkdir lower top merged
         mount -t tmpfs lower lower; mount -t tmpfs top top; mkdir top/upper top/work
         for number in $(seq 20); do echo > lower/file-$number; done
         mount -t overlay -o lowerdir=lower,upperdir=top/upper,workdir=top/work,xino=off layers merged"
    ));
    let state = format!("{folder}/merged/state");
    let mut backend = Probe::confined(&lab, "ebpf", &["--state-dir", &state]);
    let twin = shell(&format!(
        "find {folder}/lower -type f -inum $(stat -c %i {state}) -printf %f"
    ));
    assert!(twin.starts_with("file-"), "no file has the folder's number");
    assert_eq!(backend.ask(format!("read {folder}/merged/{twin}")), "ok");
    let read_key = format!("read {state}/log.key");
    assert_eq!(backend.ask(&read_key), "EPERM");
    assert_eq!(Probe::unguarded().ask(&read_key), "ok");
    assert!(backend.finish().success());
    shell(&format!("cd {folder}; umount -l merged lower top"));
}
