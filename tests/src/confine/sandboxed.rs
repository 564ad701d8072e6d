//! Honest work, which must give the same results inside a sandbox as with no guard.

use std::process::Command;

use super::debugging::results;
use super::user::UserLab;

/// Copied into each workspace.
const FILES: [(&str, &str); 4] = [
    ("calls.py", include_str!("../../fixtures/confine/calls.py")),
    (
        "calls32.c",
        include_str!("../../fixtures/confine/calls32.c"),
    ),
    ("debuggee.c", include_str!("../../tools/vm/debuggee.c")),
    (
        "overflow.c",
        "#include <stdlib.h>\nint main(void) { volatile char *p = malloc(1); p[1] = 0; abort(); }\n",
    ),
];

/// A name, a shell script whose results start with `=> `, and the last of those.
pub type Work = (&'static str, &'static str, &'static str);

#[rustfmt::skip]
pub const WORK: [Work; 12] = [
    ("calls", "python3 calls.py", "sorted(os.listdir()) ['a', 'absolute', 'copy', 'dangling', 'fifo', \
        'lonely', 'loop', 'named', 'relative', 'second', 'through']"),
    ("32-bit", "gcc -m32 -O1 -fno-pie -fno-stack-protector -nostdlib -static calls32.c && ./a.out", "motrbcp"),
    ("gdbserver", r#"gcc -g -pthread debuggee.c
        gdbserver --once 127.0.0.1:0 ./a.out >/dev/null 2>said &
        until port=$(sed -n 's/^Listening on port //p' said); [ "$port" ] || ! kill -0 $!; do sleep 0.05; done
        gdb -nx -batch -iex 'set debug-file-directory /nonexistent' -ex 'set sysroot /' \
            -ex "target remote 127.0.0.1:$port" -ex 'break in_thread' -ex continue \
            -ex 'printf "=> %d\n", ++secret' -ex kill ./a.out"#, "8"),
    ("strace", r#"strace -f -qq -o trace -e trace=mkdir,mkdirat sh -c 'mkdir new; mkdir new'
        echo "=> $(grep -c 'mkdir.* = 0' trace) $(grep -c EEXIST trace)""#, "1 1"),
    ("valgrind", r#"gcc -g overflow.c; echo "=> $(valgrind ./a.out 2>&1 | grep -c 'Invalid write')""#, "1"),
    ("AddressSanitizer", r#"gcc -fsanitize=address overflow.c
        echo "=> $(./a.out 2>&1 | grep -c 'ERROR: AddressSanitizer: heap-buffer-overflow')""#, "1"),
    ("core", r#"gcc -g overflow.c; mkdir new; ulimit -c unlimited; ./a.out; (cd new; ../a.out)
        for core in core* new/core*; do
            gdb -nx -batch -iex 'set debug-file-directory /nonexistent' -ex 'printf "=> %d\n", $_siginfo.si_signo' a.out $core
        done | grep -c '=> 6' | sed 's/^/=> /'"#, "2"),
    ("pwntools", r#"PWNLIB_NOTERM=1 python3 -c '
from pwn import PTY, context, listen, process, remote
context.log_level = "error"
shell = process(["sh", "-c", "read word; echo $word >/dev/tty; read word"], stdin=PTY, stdout=PTY)
server = listen(0, "127.0.0.1")
remote("127.0.0.1", server.lport).sendline(b"relayed")
shell.send(server.recvline())
print("=>", shell.recvlineS().strip(), shell.leak(min(shell.libs().values()), 4)[1:].decode())'"#, "relayed ELF"),
    ("multiprocessing", r#"python3 -c '
import multiprocessing as m, multiprocessing.shared_memory as s
with m.Pool(2) as pool, m.Manager() as manager:
    memory = s.SharedMemory(create=True, size=8)
    other = s.SharedMemory(memory.name)
    other.buf[0] = 5
    print("=>", pool.map(abs, [-1, -2]), manager.list([3])[0], memory.buf[0])
    memory.unlink()'"#, "[1, 2] 3 5"),
    ("ptys", r#"python3 -c '
import os, pty, signal
signal.signal(signal.SIGINT, signal.SIG_DFL)
child, terminal = pty.fork()
if not child:
    os.execvp("sh", ["sh", "-c", "echo ready >$(tty); exec sleep 170"])
said = os.read(terminal, 5)
os.write(terminal, b"\x03")
print("=>", said.decode(), os.WTERMSIG(os.waitpid(child, 0)[1]))'"#, "ready 2"),
    ("socat", "echo '=> echoed' | socat - EXEC:cat", "echoed"),
    ("git", r#"git init -q origin && git -C origin -c user.name=a -c user.email=a@b commit -q --allow-empty -m first
        git clone -q origin clone && git -C clone log --format='=> %s'"#, "first"),
];

/// Runs each of [`WORK`] that `wanted` picks by name, unguarded and then in a sandbox on `tier`.
/// `wrapper` is put in front of the guard.
pub fn check_work(user: &UserLab, tier: &str, wrapper: &[String], wanted: impl Fn(&str) -> bool) {
    let mut faults = Vec::new();
    for (name, script, expected) in WORK.into_iter().filter(|(name, ..)| wanted(name)) {
        let guard = [wrapper, &user.sandboxed(tier, &[])].concat();
        let [bare, sandboxed] = [&[][..], &guard].map(|guard| {
            let mut shell = in_new_workspace(user, guard);
            results(shell.args(["sh", "-c", script]))
        });
        assert_eq!(
            bare.last().map(String::as_str),
            Some(expected),
            "{name}, unguarded"
        );
        if sandboxed != bare {
            let new: Vec<_> = sandboxed
                .iter()
                .filter(|line| !bare.contains(line))
                .collect();
            let gone: Vec<_> = bare
                .iter()
                .filter(|line| !sandboxed.contains(line))
                .collect();
            faults.push(format!("{name}: {new:#?} in place of {gone:#?}"));
        }
    }
    assert!(
        faults.is_empty(),
        "as uid {}: {}",
        user.uid,
        faults.join("\n")
    );
}

/// `guard` and whatever is added to it, run by `user` in the folder `work`, which is made afresh.
pub fn in_new_workspace(user: &UserLab, guard: &[String]) -> Command {
    let folder = user.lab.path("work");
    let _ = std::fs::remove_dir_all(&folder);
    assert!(
        user.command("mkdir")
            .arg(&folder)
            .status()
            .unwrap()
            .success()
    );
    for (name, text) in FILES {
        std::fs::write(folder.join(name), text).unwrap();
    }
    let mut command = user.command("env");
    // The system's tools, which every user can run.
    command
        .env("PATH", "/usr/bin:/bin")
        .current_dir(folder)
        .args(guard);
    command
}
