//! Formatters and linters, for every language in the tree.

mod circles;
mod walls;

use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo, workspace};
use crate::{ebpf, fuzz, tools};

/// Shell scripts whose names have no ending.
const SCRIPTS: [&str; 4] = [
    ".ci/run",
    "guard/*.sh",
    "xtask/guest/init",
    "packaging/debian/p*",
];

pub fn everything() -> Result<()> {
    cargo().args(["fmt", "--all", "--check"]).run()?;
    structure()?;
    let mut clippy = cargo();
    clippy.args([
        "clippy",
        "--locked",
        "--all-targets",
        "--features",
        "tools,vm,internals",
    ]);
    clippy.args(["--", "--deny", "warnings"]).run()?;
    fuzz::lint()?;
    ebpf::clippy()?;
    ebpf::check()?;

    let tools = tools::install(&["lint".into(), "gdb-mcp".into(), "typescript".into()])?;
    let lint = tools.join("lint");
    // Advisories are left out, since their database changes while the code does not.
    in_workspace(lint.join("conda/bin/cargo-deny"))
        .args(["--locked", "check", "licenses", "bans", "sources"])
        .run()?;
    let python = files(&["*.py"])?;
    for arguments in [&["check"][..], &["format", "--check"]] {
        in_workspace(lint.join("venv/bin/ruff"))
            .args(arguments)
            .arg("--no-cache")
            .args(&python)
            .run()?;
    }
    in_workspace(lint.join("venv/bin/mypy"))
        .args(["--strict", "--cache-dir=target/mypy", "--python-executable"])
        .arg(tools.join("gdb-mcp/venv/bin/python"))
        .args(python.iter().filter(|file| !file.starts_with("tests/")))
        .run()?;
    in_workspace("shellcheck").args(files(&SCRIPTS)?).run()?;
    in_workspace(tools.join("typescript/node_modules/.bin/tsc"))
        .args(["--noEmit", "--allowJs", "--checkJs", "--strict"])
        .args(["--target", "es2022", "--moduleDetection", "force"])
        .args(files(&["guard/*.js"])?)
        .run()?;
    // The configuration has to lie beside the packages that it imports.
    let configuration = lint.join("eslint.config.mjs");
    std::fs::copy(
        workspace().join("tests/tools/lint/eslint.config.mjs"),
        &configuration,
    )?;
    in_workspace(lint.join("node_modules/.bin/eslint"))
        .arg("--config")
        .arg(configuration)
        .args(files(&["*.mjs", "*.js"])?)
        .run()
}

/// What each crate may depend on, and that no modules import one another. It compiles nothing.
pub fn structure() -> Result<()> {
    let mut faults = walls::breaches()?;
    for root in files(&[
        "guard*/src/lib.rs",
        "guard*/src/main.rs",
        "xtask/src/main.rs",
    ])? {
        let circles = circles::find(&workspace().join(root))?;
        faults.extend(circles.iter().map(|edge| format!("import circle: {edge}")));
    }
    ensure!(
        faults.is_empty(),
        "the structure is broken:\n{}",
        faults.join("\n")
    );
    Ok(())
}

fn in_workspace(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(workspace());
    command
}

fn files(patterns: &[&str]) -> Result<Vec<String>> {
    let mut git = in_workspace("git");
    git.args([
        "ls-files",
        "--cached",
        "--others",
        "--exclude-standard",
        "--",
    ])
    .args(patterns);
    Ok(git.read()?.lines().map(str::to_owned).collect())
}
