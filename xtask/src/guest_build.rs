//! What the tests package builds for a guest.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{Run, cargo};
use crate::tools;
use crate::vm::quoted;

const OPTIMISED_IN_GUESTS: [&str; 7] = [
    "aya",
    "aya-obj",
    "guard",
    "guard-audit",
    "guard-daemon",
    "guard-host",
    "guard-proxy",
];

/// The programs and suites of the tests package, built for running in a guest.
pub struct GuestBuild {
    artifacts: Vec<Value>,
    tools: PathBuf,
}

impl GuestBuild {
    pub fn new() -> Result<Self> {
        let tools =
            tools::install(&["vm", "gdb-mcp", "released", "sandbox", "patches"].map(String::from))?;
        let mut build: Command = cargo();
        build.args(["test", "--locked", "--no-run", "--features", "tools,vm"]);
        build.args([
            "--test",
            "vm",
            "--test",
            "operator",
            "--message-format=json-render-diagnostics",
        ]);
        // Under emulation an unoptimised guard costs more time than optimising it does.
        for package in OPTIMISED_IN_GUESTS {
            for setting in [
                "opt-level=1",
                "debug-assertions=false",
                "overflow-checks=true",
            ] {
                build.arg(format!("--config=profile.dev.package.{package}.{setting}"));
            }
        }
        let artifacts = build
            .read()?
            .lines()
            .map(serde_json::from_str)
            .collect::<Result<_, _>>()?;
        Ok(Self { artifacts, tools })
    }

    fn executables(&self, kind: &str) -> impl Iterator<Item = (&str, &str)> {
        let of_kind = self
            .artifacts
            .iter()
            .filter(move |artifact| artifact["target"]["kind"][0] == kind);
        of_kind.filter_map(|artifact| {
            artifact["target"]["name"]
                .as_str()
                .zip(artifact["executable"].as_str())
        })
    }

    pub fn guard(&self) -> Result<PathBuf> {
        let found = self
            .executables("bin")
            .find(|(name, _)| *name == "guard-under-test");
        Ok(found.context("the guard was not built")?.1.into())
    }

    /// Shell lines that copy the programs, and `suites`, to where every user of the guest can run them.
    pub fn preamble(&self, suites: &[&str]) -> Result<String> {
        let mut script = format!(
            "mkdir -p /mnt/lab/bin/deps\ncd /mnt/lab\nexport GUARD_TEST_TOOLS={}\n",
            quoted(&self.tools)
        );
        for (name, path) in self.executables("bin") {
            script += &format!("cp {} bin/{name}\n", quoted(path));
        }
        for (name, path) in self
            .executables("test")
            .filter(|(name, _)| suites.contains(name))
        {
            script += &format!("cp {} bin/deps/{name}\n", quoted(path));
        }
        Ok(script)
    }
}
