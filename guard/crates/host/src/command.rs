//! What can be told from a backend's command line before it runs.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::Error;

const MAX_NAME_LENGTH: usize = 64;

/// Clients that only ask a service to start the real process, which is then not their descendant.
const DELEGATING_CLIENTS: [&str; 11] = [
    "docker",
    "docker-compose",
    "podman",
    "podman-compose",
    "nerdctl",
    "ctr",
    "kubectl",
    "systemd-run",
    "machinectl",
    "incus",
    "lxc",
];

/// Programs that run the rest of their command line.
pub(crate) const WRAPPERS: [&str; 6] = ["env", "sudo", "doas", "nice", "nohup", "timeout"];

/// A domain name made from the program's name.
pub fn default_name(command: &[OsString]) -> String {
    let program = command.first().map(|program| base_name(program));
    let name: String = program
        .unwrap_or_default()
        .chars()
        .map(|c| if is_name_character(c) { c } else { '_' })
        .take(MAX_NAME_LENGTH)
        .collect();
    if name.is_empty() {
        "backend".into()
    } else {
        name
    }
}

pub fn check_name(name: &str) -> Result<(), Error> {
    if (1..=MAX_NAME_LENGTH).contains(&name.len()) && name.chars().all(is_name_character) {
        Ok(())
    } else {
        Err(Error::BadName(name.to_owned()))
    }
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "._@-".contains(character)
}

pub(crate) fn base_name(program: &OsStr) -> String {
    let name = Path::new(program).file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

/// The file that exec would run for `command`.
pub(super) fn find_program(command: &[OsString]) -> Result<PathBuf, Error> {
    let program = command.first().ok_or(Error::NoCommand)?;
    let candidates = if program.as_bytes().contains(&b'/') {
        vec![PathBuf::from(program)]
    } else {
        let search = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
        let folders = std::env::split_paths(&search);
        folders.map(|folder| folder.join(program)).collect()
    };
    candidates
        .into_iter()
        .find(|path| path.is_file() && access(path, AccessFlags::X_OK).is_ok())
        .ok_or_else(|| Error::NotFound(program.to_string_lossy().into_owned()))
}

/// The place and name of a program that would have the real work happen outside the domain.
pub(crate) fn delegating_client(command: &[OsString]) -> Option<(usize, String)> {
    let mut names = command.iter().map(|word| base_name(word)).peekable();
    let wrapped = names.peek().is_some_and(|name| WRAPPERS.contains(&&**name));
    let mut programs = names.take(if wrapped { usize::MAX } else { 1 }).enumerate();
    programs.find(|(_, name)| DELEGATING_CLIENTS.contains(&&**name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(OsString::from).collect()
    }

    #[test]
    fn a_default_name_is_always_a_valid_one() {
        assert_eq!(default_name(&words("/opt/bin/gdb-mcp -v")), "gdb-mcp");
        for odd in ["", "/", "a\x1b[2J/é\n", &"x".repeat(300)] {
            check_name(&default_name(&[odd.into()])).unwrap();
        }
    }

    #[test]
    fn container_clients_are_recognised_behind_wrappers() {
        for line in ["docker run -i x", "sudo -n /usr/bin/podman run x"] {
            assert!(delegating_client(&words(line)).is_some(), "{line}");
        }
        assert_eq!(delegating_client(&words("gdb /usr/bin/docker")), None);
    }
}
