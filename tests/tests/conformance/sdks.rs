//! Command lines for the scripts in `tools/mcp-sdks`.

use std::path::Path;

use guard_tests::{Lab, tool};

fn script(name: &str) -> String {
    format!("{}/tools/mcp-sdks/{name}", env!("CARGO_MANIFEST_DIR"))
}

pub fn installed(path: &str) -> String {
    tool("mcp-sdks").join(path).display().to_string()
}

pub fn python(name: &str) -> Vec<String> {
    vec![installed("venv/bin/python"), "-I".into(), script(name)]
}

/// Node finds packages beside a script, so this runs a copy in the lab.
pub fn node(lab: &Lab, name: &str, arguments: &[&str]) -> Vec<String> {
    if !Path::exists(&lab.path("node_modules")) {
        std::os::unix::fs::symlink(installed("node_modules"), lab.path("node_modules")).unwrap();
    }
    let copy = lab.write(name, std::fs::read(script(name)).unwrap());
    let line = [installed("conda/bin/node"), copy.display().to_string()];
    line.into_iter()
        .chain(arguments.iter().map(|word| word.to_string()))
        .collect()
}
