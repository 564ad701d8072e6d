//! The real debugger servers, and a program for them to debug.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Lab;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("fixtures/backends")
        .join(name)
}

/// Builds `subject.c` in the lab, and returns the program's path.
pub fn subject(lab: &Lab) -> String {
    let program = lab.path("subject");
    let mut gcc = Command::new("gcc");
    gcc.args(["-g", "-O0", "-fno-builtin", "-o"])
        .arg(&program)
        .arg(fixture("subject.c"));
    assert!(gcc.status().unwrap().success());
    program.to_str().unwrap().to_owned()
}
