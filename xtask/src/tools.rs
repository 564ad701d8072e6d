//! Installs the outside tools that `tests/tools/<name>/` declares.

mod released;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::apt;
use crate::shell::{Run, cache, cached, on_path, workspace};

/// A program to debug, which is compiled here because a guest would take long over it.
const DEBUGGEE: &str = "debuggee.c";

/// Installs the named tools, or all of them, and returns the folder that holds them.
pub fn install(names: &[String]) -> Result<PathBuf> {
    let declarations = workspace().join("tests/tools");
    let mut declared: Vec<_> = names.iter().map(|name| declarations.join(name)).collect();
    if declared.is_empty() {
        for entry in declarations.read_dir()? {
            declared.push(entry?.path());
        }
    }
    let mut packages = String::new();
    for tool in &declared {
        ensure!(tool.is_dir(), "{} does not exist", tool.display());
        packages += &text(tool, "apt.txt");
        for (file, program, package) in [
            ("requirements.txt", None, "\npython3-venv\n"),
            ("package.json", Some("npm"), "\nnpm\n"),
        ] {
            if tool.join(file).exists() && program.and_then(on_path).is_none() {
                packages += package;
            }
        }
    }
    let mut packages = entries(&packages);
    packages.sort_unstable();
    packages.dedup();
    apt::install(&packages)?;

    let tools = cache("tools")?;
    for tool in &declared {
        let home = tools.join(tool.file_name().context("a tool has a name")?);
        install_one(tool, &home).with_context(|| format!("installing {}", tool.display()))?;
    }
    Ok(tools)
}

fn install_one(tool: &Path, home: &Path) -> Result<()> {
    if let [commit] = entries(&text(tool, "commit.txt"))[..] {
        return released::install(commit, home);
    }
    let [python, node, lock, conda, debs] = [
        "requirements.txt",
        "package.json",
        "package-lock.json",
        "conda.txt",
        "unpack.txt",
    ]
    .map(|file| text(tool, file));
    let debuggee = text(tool, DEBUGGEE);
    cached(
        home,
        &format!("{python}{node}{lock}{conda}{debs}{debuggee}"),
        || {
            eprintln!("xtask: installing {}", home.display());
            if !debuggee.is_empty() {
                let mut compile = Command::new("gcc");
                compile.args(["-g", "-pthread", "-Wall", "-Wextra", "-Werror", "-o"]);
                compile
                    .arg(home.join("debuggee"))
                    .arg(tool.join(DEBUGGEE))
                    .run()?;
            }
            if !debs.is_empty() {
                apt::unpack(&entries(&debs), home)?;
            }
            if !conda.is_empty() {
                Command::new(conda_client()?)
                    .args(["create", "-qy", "--override-channels", "-c", "conda-forge"])
                    .arg("--prefix")
                    .arg(home.join("conda"))
                    .args(entries(&conda))
                    .run()?;
            }
            if !python.is_empty() {
                let mut venv = Command::new("python3");
                venv.args(["-m", "venv"]).arg(home.join("venv")).run()?;
                Command::new(home.join("venv/bin/pip"))
                    .args(["install", "--quiet", "--requirement"])
                    .arg(tool.join("requirements.txt"))
                    .run()?;
            }
            if !node.is_empty() {
                std::fs::write(home.join("package.json"), &node)?;
                std::fs::write(home.join("package-lock.json"), &lock)?;
                Command::new("npm")
                    .args(["ci", "--ignore-scripts", "--no-audit", "--no-fund"])
                    .arg("--loglevel=error")
                    .current_dir(home)
                    .run()?;
            }
            Ok(())
        },
    )
}

/// A program that installs from conda-forge. All three take the same arguments.
pub fn conda_client() -> Result<PathBuf> {
    let found = ["micromamba", "mamba", "conda"]
        .into_iter()
        .find_map(on_path);
    found.context(
        "some test tools come from conda-forge. Install micromamba with its makers' script, then \
         try again in a new shell:\n  bash <(curl -fsSL https://micro.mamba.pm/install.sh)",
    )
}

/// The file's text and a line end, or nothing where the tool has no such file.
fn text(tool: &Path, file: &str) -> String {
    std::fs::read_to_string(tool.join(file)).map_or(String::new(), |text| text + "\n")
}

fn entries(list: &str) -> Vec<&str> {
    let lines = list.lines().filter_map(|line| line.split('#').next());
    lines.flat_map(str::split_whitespace).collect()
}
