//! Debian's stock kernels, unpacked for the VM and never installed.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::apt::{self, Suite};
use crate::shell::{Run, cache, cached, on_path};

/// Builds vanish from a suite; this stays.
const META_PACKAGE: &str = "linux-image-amd64";
/// Our name for a kernel, and its suite.
const SOURCES: [(&str, &str); 3] = [
    ("6.1", "bookworm"),
    ("6.12", "trixie"),
    ("newest", "trixie-backports"),
];

/// The one guest that boots with ASLR on, which makes emulation about 2.6 times as slow.
pub const WITH_ASLR: &str = "aslr";

pub fn names() -> Vec<String> {
    SOURCES.map(|(name, ..)| name.to_owned()).into()
}

pub struct Kernel {
    /// Holds `boot/` and `lib/modules/`.
    pub root: PathBuf,
    pub release: String,
}

impl Kernel {
    pub fn fetch(name: &str) -> Result<Self> {
        let name = if name == WITH_ASLR { "6.1" } else { name };
        let (_, suite) = SOURCES
            .into_iter()
            .find(|(known, ..)| *known == name)
            .with_context(|| format!("no kernel {name:?}; choose from {:?}", names()))?;
        let root = cache("kernels")?.join(name);
        cached(&root, &format!("{suite} {META_PACKAGE}"), || {
            eprintln!("xtask: fetching the kernel of {suite}");
            apt::install(&["kmod", "debian-archive-keyring"])?;
            let suite = Suite::open(suite)?;
            suite.unpack(&kernel_packages(&suite)?, &root)?;
            if !root.join("lib").exists() {
                std::os::unix::fs::symlink("usr/lib", root.join("lib"))?;
            }
            let mut depmod = Command::new(on_path("depmod").context("depmod is missing")?);
            depmod.arg("-b").arg(&root).arg(release(&root)?).run()
        })?;
        let release = release(&root)?;
        Ok(Self { root, release })
    }

    pub fn image(&self) -> Result<PathBuf> {
        let release = &self.release;
        let places = [
            format!("boot/vmlinuz-{release}"),
            format!("lib/modules/{release}/vmlinuz"),
        ];
        let mut images = places.into_iter().map(|place| self.root.join(place));
        images
            .find(|image| image.is_file())
            .context("the kernel's packages hold no image")
    }

    /// The files of `modules` and all that they need, in loading order.
    pub fn module_files(&self, modules: &[&str]) -> Result<Vec<PathBuf>> {
        let plan = Command::new(on_path("modprobe").context("modprobe is missing")?)
            .args(["--show-depends", "--all", "--set-version", &self.release])
            .arg("--dirname")
            .arg(&self.root)
            .args(modules)
            .read()?;
        let mut files = Vec::new();
        for line in plan.lines() {
            if let Some(file) = line.strip_prefix("insmod ") {
                let file = PathBuf::from(file.trim_end());
                if !files.contains(&file) {
                    files.push(file);
                }
            }
        }
        Ok(files)
    }
}

/// The versioned packages behind the meta package: one for older kernels, three for newer ones.
fn kernel_packages(suite: &Suite) -> Result<Vec<String>> {
    let is_kernel = |name: &String| {
        name.starts_with("linux-") && name.contains('.') && name.ends_with("-amd64")
    };
    let mut packages = suite.dependencies(META_PACKAGE)?;
    packages.retain(is_kernel);
    for image in packages.clone() {
        packages.extend(suite.dependencies(&image)?.into_iter().filter(is_kernel));
    }
    packages.sort();
    packages.dedup();
    Ok(packages)
}

fn release(root: &Path) -> Result<String> {
    let only = root.join("lib/modules").read_dir()?.next();
    let only = only.context("the kernel's packages hold no modules")??;
    Ok(only.file_name().to_string_lossy().into_owned())
}
