//! Honest debugging, which must give the same results guarded as unguarded.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::{Lab, tool};

/// Built from `tools/vm/debuggee.c`.
pub fn debuggee() -> PathBuf {
    tool("vm").join("debuggee")
}

/// The lines that hold results, marked `=>`, without the PIDs and addresses around them.
pub fn results(command: &mut Command) -> Vec<String> {
    let output = command.stdin(Stdio::null()).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    eprintln!("{text}{}", String::from_utf8_lossy(&output.stderr));
    text.lines()
        .filter_map(|line| Some(line.strip_prefix("=> ")?.to_owned()))
        .collect()
}

/// GDB's arguments for running `commands`.
pub fn gdb(commands: &[&str]) -> Vec<String> {
    // Reading the C library's symbols takes most of GDB's time under emulation.
    let start = [
        "gdb",
        "-nx",
        "-batch",
        "-iex",
        "set auto-load off",
        "-iex",
        "set debug-file-directory /nonexistent",
    ];
    let commands = commands.iter().flat_map(|command| ["-ex", command]);
    start
        .into_iter()
        .chain(commands)
        .map(String::from)
        .collect()
}

/// Breaks in a thread, patches memory, and follows a fork through an exec.
fn gdb_session() -> (Vec<String>, Vec<&'static str>) {
    let mut line = gdb(&[
        "break in_thread",
        "run",
        r#"printf "=> thread %d sees %d\n", $_thread, secret"#,
        "set var secret = 42",
        "set follow-fork-mode child",
        "break after_exec",
        "continue",
        r#"printf "=> inferior %d got %d\n", $_inferior, inherited"#,
        "continue",
    ]);
    line.push(debuggee().display().to_string());
    (
        line,
        vec!["thread 2 sees 7", "inferior 2 got 42", "child 42"],
    )
}

fn gdbserver_session() -> (Vec<String>, Vec<&'static str>) {
    let target = format!("target remote | gdbserver - {}", debuggee().display());
    let show = r#"printf "=> remote %d\n", secret"#;
    let mut line = gdb(&[
        "set sysroot /",
        &target,
        "break in_thread",
        "continue",
        "set var secret += 1",
        show,
        "kill",
    ]);
    line.push(debuggee().display().to_string());
    (line, vec!["remote 8"])
}

fn strace_session() -> (Vec<String>, Vec<&'static str>) {
    let script = format!(
        "strace -f -qq -e trace=execve -e signal=none {} 2>&1 >/dev/null | grep -c 'execve(' | sed 's/^/=> /'",
        debuggee().display()
    );
    (vec!["sh".into(), "-c".into(), script], vec!["2"])
}

/// Runs GDB, gdbserver and strace unguarded, then on `tier`.
pub fn check_unchanged(tier: &str) {
    let lab = Lab::default();
    for (line, expected) in [gdb_session(), gdbserver_session(), strace_session()] {
        assert_eq!(
            results(&mut crate::command(&line)),
            expected,
            "unguarded: {line:?}"
        );
        assert_eq!(
            results(super::exec(&lab, tier, &[]).args(&line)),
            expected,
            "guarded: {line:?}"
        );
    }
}
