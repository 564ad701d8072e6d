mod errors;
mod results;
mod sandbox;
mod saved_forms;
mod schema;
mod settings;
mod warnings;

use super::{Diagnostic, Policy, parse};

const EVERY_KEY: &str = include_str!("../../../../../tests/fixtures/formats/policy-v1.yaml");
const LATER_KEYS: &str =
    include_str!("../../../../../tests/fixtures/formats/policy-v1-sessions.yaml");
const SANDBOX_KEYS: &str =
    include_str!("../../../../../tests/fixtures/formats/policy-v1-sandbox.yaml");
const APPROVAL_KEYS: &str =
    include_str!("../../../../../tests/fixtures/formats/policy-v1-approvals.yaml");
const WRITE_KEYS: &str =
    include_str!("../../../../../tests/fixtures/formats/policy-v1-writes.yaml");
const LLDB_KEYS: &str = include_str!("../../../../../tests/fixtures/formats/policy-v1-lldb.yaml");
const PATCH_KEYS: &str =
    include_str!("../../../../../tests/fixtures/formats/policy-v1-patches.yaml");
const RESULT_KEYS: &str =
    include_str!("../../../../../tests/fixtures/formats/policy-v1-results.yaml");

#[track_caller]
fn loaded(text: &str) -> Policy {
    parse("test", text.as_bytes()).unwrap_or_else(|error| panic!("{error}"))
}

#[track_caller]
fn errors(text: impl AsRef<[u8]>) -> Vec<Diagnostic> {
    match parse("test", text.as_ref()) {
        Ok(_) => panic!("it loads: {}", String::from_utf8_lossy(text.as_ref())),
        Err(error) => error.diagnostics,
    }
}

/// A default-deny policy with `rest` from its third line on.
fn with_header(rest: &str) -> String {
    format!("version: \"1\"\ndefault: deny\n{rest}")
}

fn with_tool(entry: &str) -> String {
    with_header(&format!("tools:\n  t: {entry}"))
}
