//! Debian packages: installed on the host, or only unpacked.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::shell::{Run, cache, cached, is_root, on_path};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Installs what is missing of `packages`. Without root, names the line that does.
pub fn install(packages: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    if on_path("dpkg-query").is_none() {
        let list = packages.join(" ");
        eprintln!("xtask: no dpkg here; assuming that you have the equivalents of: {list}");
        return Ok(());
    }
    let missing: Vec<_> = packages.iter().filter(|name| !is_installed(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    if !is_root()? {
        let list: Vec<_> = missing.iter().map(|name| name.to_string()).collect();
        bail!(
            "some packages are missing. Run this, then try again:\n  \
             sudo apt-get update && sudo apt-get install --no-install-recommends {}",
            list.join(" ")
        );
    }
    Command::new("apt-get").args(["update", "-qq"]).run()?;
    Command::new("apt-get")
        .args(["install", "-qqy", "--no-install-recommends"])
        .args(["-o", "DPkg::Lock::Timeout=600"])
        .args(missing)
        .env("DEBIAN_FRONTEND", "noninteractive")
        .run()
}

fn is_installed(package: &str) -> bool {
    Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status}\\n", package])
        .output()
        .is_ok_and(|output| output.stdout.starts_with(b"installed\n"))
}

/// One Debian suite, read through package lists of its own so that the host's stay as they are.
pub struct Suite(PathBuf);

impl Suite {
    pub fn open(name: &str) -> Result<Self> {
        let suite = Self(cache("apt")?.join(name));
        for folder in ["lists/partial", "cache/archives/partial", "none"] {
            std::fs::create_dir_all(suite.0.join(folder))?;
        }
        let source = format!("deb [signed-by={KEYRING}] {} {name} main\n", mirror()?);
        std::fs::write(suite.0.join("sources.list"), source)?;
        std::fs::write(suite.0.join("status"), "")?;
        suite.apt("apt-get").args(["update", "-qq"]).run()?;
        Ok(suite)
    }

    fn apt(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        for (option, path) in [
            ("Dir::Etc::SourceList", "sources.list"),
            ("Dir::Etc::SourceParts", "none"),
            ("Dir::State::Lists", "lists"),
            ("Dir::State::status", "status"),
            ("Dir::Cache", "cache"),
        ] {
            let path = self.0.join(path);
            command.arg(format!("-o{option}={}", path.display()));
        }
        command.arg("-oAPT::Sandbox::User=root");
        command
    }

    pub fn dependencies(&self, package: &str) -> Result<Vec<String>> {
        let listing = self.apt("apt-cache").args(["depends", package]).read()?;
        let names = listing
            .lines()
            .filter_map(|line| line.split_once("Depends: "));
        Ok(names.map(|(_, name)| name.to_owned()).collect())
    }

    /// Unpacks the files of `packages` under `root`, running none of their scripts.
    pub fn unpack(&self, packages: &[String], root: &Path) -> Result<()> {
        unpack_with(self.apt("apt-get"), packages, root)
    }
}

/// Unpacks what the host's own package lists offer, for packages that it cannot have installed.
pub fn unpack(packages: &[&str], root: &Path) -> Result<()> {
    let mut apt_get = Command::new("apt-get");
    apt_get.arg("-oAPT::Sandbox::User=root");
    unpack_with(apt_get, packages, root)
}

fn unpack_with(mut apt_get: Command, packages: &[impl AsRef<OsStr>], root: &Path) -> Result<()> {
    let downloads = root.join(".downloads");
    std::fs::create_dir_all(&downloads)?;
    apt_get.args(["download", "-qq"]).args(packages);
    apt_get.current_dir(&downloads).run()?;
    for archive in downloads.read_dir()? {
        let mut extract = Command::new("dpkg-deb");
        extract
            .arg("--extract")
            .arg(archive?.path())
            .arg(root)
            .run()?;
    }
    Ok(std::fs::remove_dir_all(downloads)?)
}

/// Unpacks `packages` of `suite` in the cache, once, and returns their root.
pub fn unpacked(name: &str, suite: &str, packages: &[&str]) -> Result<PathBuf> {
    let root = cache("unpacked")?.join(name);
    let packages: Vec<_> = packages.iter().map(|name| name.to_string()).collect();
    cached(&root, &format!("{suite} {packages:?}"), || {
        Suite::open(suite)?.unpack(&packages, &root)
    })?;
    Ok(root)
}

/// The Debian mirror that this host already uses.
fn mirror() -> Result<String> {
    if let Ok(chosen) = std::env::var("GUARD_DEBIAN_MIRROR") {
        return Ok(chosen);
    }
    let known = Command::new("apt-get")
        .args([
            "indextargets",
            "--no-release-info",
            "--format",
            "$(REPO_URI)",
        ])
        .read()?;
    let mirror = known.lines().find(|uri| uri.ends_with("/debian/"));
    mirror.map(str::to_owned).context(
        "this host uses no Debian mirror to fetch test kernels from; \
         set GUARD_DEBIAN_MIRROR to the address of one",
    )
}
