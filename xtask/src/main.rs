//! Build, test and demo tasks: `cargo xtask TASK`.

mod apt;
mod bench;
mod demo;
mod dist;
mod ebpf;
mod fuzz;
mod gdb_suite;
mod guest_build;
mod guest_tests;
mod kernels;
mod lint;
mod shell;
mod test;
mod tools;
mod ubuntu;
mod vm;

use std::process::ExitCode;

use anyhow::{Result, bail};

const USAGE: &str = "usage: cargo xtask TASK
  demo [--vm]               a real GDB server behind the guard; with --vm, on the ebpf tier
  test                      the tests, those in the guests included, but for the slowest few and `load`
  vm [KERNEL [FILTER...]]   only the guests' tests; KERNEL is 6.1, 6.12, newest, aslr or all
  vm ubuntu                 only the guest that is set up like Ubuntu, before and after the fix
  guest KERNEL SCRIPT       run shell lines in a guest, with the test programs in ./bin
  gdb-suite [--vm] [GROUP]  GDB's own testsuite, guarded and unguarded; with --vm, on the ebpf tier
  bench-kernel              what the eBPF programs cost, counted in a guest
  lint                      formatters, linters, and whether the eBPF object is current
  lint structure            only the crates' walls and import circles
  bench [PART...]           the guard beside socat and nginx
  load                      a million calls, a thousand sessions and 200 kills
  fuzz [SECONDS [NAME...]]  each fuzz target, for 600 seconds unless told otherwise
  ebpf                      rebuild the committed eBPF object
  tools [NAME...]           install what tests/tools declares
  dist                      the tarball and the Debian package";

fn run(arguments: &[String]) -> Result<()> {
    let words: Vec<_> = arguments.iter().map(String::as_str).collect();
    match words.as_slice() {
        ["demo"] => demo::on_the_host(),
        ["demo", "--vm"] => demo::in_a_guest(),
        ["test"] => test::everything(),
        ["vm"] | ["vm", "all"] => guest_tests::in_every_guest(),
        ["vm", ubuntu::NAME, _, ..] => bail!("this guest's tests build on one another; name none"),
        ["vm", "all", ..] => guest_tests::in_guests(&kernels::names(), &arguments[2..]),
        ["vm", ..] => guest_tests::in_guests(&arguments[1..2], &arguments[2..]),
        ["guest", kernel, script] => {
            let script = guest_build::GuestBuild::new()?.preamble(&[])? + script;
            vm::run(kernel, &script, &mut std::io::stdout())
        }
        ["gdb-suite", "--vm", ..] => gdb_suite::in_a_guest(&arguments[2..]),
        ["gdb-suite", ..] => gdb_suite::on_the_host(&arguments[1..]),
        ["bench-kernel"] => {
            let script = guest_build::GuestBuild::new()?.preamble(&["vm"])?;
            let script = script + "bin/deps/vm --ignored --nocapture overhead 2>/dev/null";
            vm::run_counting("6.1", &script, &mut std::io::stdout())
        }
        ["lint", "structure"] => lint::structure(),
        ["lint"] => lint::everything(),
        ["bench", ..] => bench::compare(&arguments[1..]),
        ["load"] => bench::load(),
        ["fuzz"] => fuzz::run("600", &[]),
        ["fuzz", seconds, ..] => fuzz::run(seconds, &arguments[2..]),
        ["ebpf"] => ebpf::update(),
        ["tools", ..] => tools::install(&arguments[1..]).map(drop),
        ["dist"] => dist::build(),
        _ => bail!(USAGE),
    }
}

fn main() -> ExitCode {
    match run(&std::env::args().skip(1).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
