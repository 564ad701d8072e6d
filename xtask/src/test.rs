//! The whole test run: on the host, then in the guests.

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo, is_root};
use crate::{guest_tests, tools};

pub fn everything() -> Result<()> {
    tools::conda_client()?;
    ensure!(
        is_root()?,
        "these tests switch between users and make namespaces, so they need root. Plain `cargo \
         test` does not. Run this:\n  sudo -E env \"PATH=$PATH\" cargo xtask test"
    );
    let tools = tools::install(&[])?;
    crate::gdb_suite::fetch()?;
    let mut host = cargo();
    host.args(["test", "--locked", "--no-fail-fast", "--features", "tools"]);
    host.env("GUARD_TEST_TOOLS", tools).run()?;
    crate::demo::with_binary("guard-under-test")?;
    guest_tests::in_every_guest()
}
