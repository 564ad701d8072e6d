//! Gives LLDB's `lldb-mcp` an LLDB of its own, inside the domain.
//!
//! `lldb-mcp` is only a relay. It connects to whichever LLDB has left its address in `~/.lldb`,
//! which may be the operator's own, outside every domain. If it finds none it starts one, but that
//! shares its standard input and so reads the client's messages as commands. The script starts the
//! LLDB first, on a Unix socket in a new home folder that only the two of them have.

use std::borrow::Cow;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use crate::command::{WRAPPERS, base_name, find_program};

const SCRIPT: &str = include_str!("lldb_mcp.sh");

/// `command`, with the script put in front of its program if that is LLDB's `lldb-mcp`.
pub(crate) fn with_its_own_lldb(command: &[OsString]) -> Cow<'_, [OsString]> {
    let is_program = |word: &OsString| {
        let text = word.to_string_lossy();
        let is_setting = text.starts_with(|c: char| c == '-' || c.is_ascii_digit());
        !is_setting && !text.contains('=') && !WRAPPERS.contains(&&*base_name(word))
    };
    let (wrappers, server) = command.split_at(command.iter().position(is_program).unwrap_or(0));
    let Some(lldb) = lldb_of(server) else {
        return Cow::Borrowed(command);
    };
    let shell = ["/bin/sh", "-c", SCRIPT, "lldb-mcp"].map(OsString::from);
    Cow::Owned([wrappers, &shell, &[lldb.into()], server].concat())
}

/// The LLDB that `server` would start. Other projects' servers of the same name are scripts.
fn lldb_of(server: &[OsString]) -> Option<PathBuf> {
    let program = find_program(server).ok()?.canonicalize().ok()?;
    let name = base_name(program.as_os_str());
    let version = name.strip_prefix("lldb-mcp")?;
    let mut magic = [0; 4];
    File::open(&program).ok()?.read_exact(&mut magic).ok()?;
    let is_version = version
        .chars()
        .all(|c| c.is_ascii_digit() || "-.".contains(c));
    let beside = || program.with_file_name(format!("lldb{version}"));
    (is_version && magic == *b"\x7fELF")
        .then(|| std::env::var_os("LLDB_EXE_PATH").map_or_else(beside, PathBuf::from))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn only_lldbs_own_server_gets_the_script_however_it_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name).into_os_string();
        for (name, content) in [("lldb-mcp", "\x7fELF"), ("lldb-mcp-1", "#!/bin/sh")] {
            std::fs::write(path(name), content).unwrap();
            std::fs::set_permissions(path(name), PermissionsExt::from_mode(0o755)).unwrap();
        }
        symlink(path("lldb-mcp"), path("link")).unwrap();

        let wrapped = ["env".into(), "A=1".into(), path("link")];
        let line = with_its_own_lldb(&wrapped);
        assert_eq!(line[..3], ["env", "A=1", "/bin/sh"]);
        assert_eq!(line[6..], [path("lldb"), path("link")]);
        for other in [vec![path("lldb-mcp-1")], vec!["cat".into(), path("link")]] {
            assert_eq!(with_its_own_lldb(&other), other);
        }
    }
}
