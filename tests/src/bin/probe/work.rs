//! Ordinary work, timed, for measuring what the eBPF programs cost.

use std::ffi::CString;
use std::time::Instant;

use nix::errno::Errno;

use crate::Outcome;
use crate::sys::call;

/// Does the work `kind` so many `times` on the file `path`. Answers the nanoseconds that one took.
pub fn repeat(kind: &str, times: u64, path: &str) -> Outcome {
    let path = CString::new(path).unwrap();
    let (name, mut buffer) = (path.as_ptr() as i64, [0u8; 4096]);
    let (arguments, buffer) = ([name, 0], buffer.as_mut_ptr() as i64);
    let open = || call(libc::SYS_open, &[name]);
    let file = open()?;
    let fork = |in_child: &dyn Fn() -> Result<i64, Errno>| match call(libc::SYS_fork, &[])? {
        0 => call(libc::SYS_exit_group, &[in_child().is_err().into()]),
        child => call(libc::SYS_wait4, &[child]),
    };
    let began = Instant::now();
    for _ in 0..times {
        match kind {
            "fork" => fork(&|| Ok(0)),
            "exec" => fork(&|| call(libc::SYS_execve, &[name, arguments.as_ptr() as i64])),
            "open" => call(libc::SYS_close, &[open()?]),
            "read" => call(libc::SYS_pread64, &[file, buffer, 4096]),
            _ => panic!("unknown work {kind}"),
        }?;
    }
    let each = began.elapsed().as_nanos() / u128::from(times);
    call(libc::SYS_close, &[file]).map(|_| each.to_string())
}
