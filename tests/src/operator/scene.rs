//! Guards and policies that several of the operator's tests set up.

use std::path::Path;
use std::process::Command;

use crate::Lab;
use crate::wire::{self, Client};

/// `write_memory` needs approval, `shell` is denied, and all else passes.
pub const ASKING: &str = r#"
version: "1"
default: allow
tools:
  write_memory: {action: require_approval, reason: It changes the program., log_arguments: [address]}
  shell: {action: deny}
"#;

/// Text that clears a terminal, sets its title, forges a line, turns the text round and runs a script.
pub const HOSTILE: &str = "x\x1b[2J\x1b]0;owned\x07\r\nFORGED allow\u{9b}31m\u{202e}\x7f\
                           </td></table><script>document.title='owned'</script><img src=x>";

/// Fails if `text` holds anything that a terminal acts on, or a line that [`HOSTILE`] began.
#[track_caller]
pub fn assert_inert(text: &str) {
    let active = |c: char| (c.is_control() && c != '\n') || c == '\u{202e}';
    assert!(!text.contains(active), "{text:?}");
    assert!(
        !text.lines().any(|line| line.starts_with("FORGED")),
        "{text}"
    );
}

/// An initialised session with the fixture server in the domain `lab`, on `tier`.
pub fn session_on(lab: &Lab, tier: &str, policy: &str) -> Client {
    lab.write("policy.yaml", policy);
    let mut command = lab.guard();
    command.args([
        "run",
        "-c",
        "policy.yaml",
        "--name",
        "lab",
        "--enforce",
        tier,
        "--",
    ]);
    let mut client = Client::spawn(command.args(wire::server(lab)));
    client.initialize();
    client
}

/// Where a guard that was given `--metrics` serves them.
pub fn metrics_address(client: &Client) -> String {
    let line = client.stderr_line("metrics are at");
    line.split('/').nth(2).unwrap().to_owned()
}

/// Puts the committed log of format 1, which holds every kind of event, in the lab's state folder.
/// Its manifest is dated 2100, so that retention leaves it be.
pub fn install_log_v1(lab: &Lab) {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/formats/log-v1");
    let mut copy = Command::new("cp");
    copy.args(["-rT", "--no-preserve=mode"])
        .arg(fixture)
        .arg(lab.state());
    assert!(copy.status().unwrap().success());
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    std::fs::set_permissions(lab.state(), private).unwrap();
}
