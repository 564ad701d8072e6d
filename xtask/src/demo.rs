//! A real GDB server behind the guard, driven by a real MCP client.

use std::process::Command;

use anyhow::Result;

use crate::guest_build::GuestBuild;
use crate::shell::{Run, cargo, workspace};
use crate::tools;
use crate::vm::{self, quoted};

const CLIENT: &str = "xtask/demo/demo.py";

pub fn on_the_host() -> Result<()> {
    cargo()
        .args(["build", "--locked", "--bin", "guard"])
        .run()?;
    with_binary("guard")
}

/// Runs the demo on the host with a binary that is built already.
pub fn with_binary(name: &str) -> Result<()> {
    let tools = tools::install(&["gdb-mcp".into()])?;
    Command::new(tools.join("gdb-mcp/venv/bin/python"))
        .arg(workspace().join(CLIENT))
        .arg(workspace().join("target/debug").join(name))
        .arg(tools.join("gdb-mcp"))
        .arg("auto")
        .run()
}

pub fn in_a_guest() -> Result<()> {
    let script = format!(
        "{}\"$GUARD_TEST_TOOLS/gdb-mcp/venv/bin/python\" {} /mnt/lab/bin/guard-under-test \
         \"$GUARD_TEST_TOOLS/gdb-mcp\" ebpf\n",
        GuestBuild::new()?.preamble(&[])?,
        quoted(workspace().join(CLIENT))
    );
    eprintln!("xtask: booting Debian's 6.12 under emulation, which takes a minute or two");
    vm::run("6.12", &script, &mut std::io::stdout())
}
