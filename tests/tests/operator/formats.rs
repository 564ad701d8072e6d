//! A log of format 1 stays readable for good, and a newer one is left alone.

use guard_tests::Lab;
use guard_tests::operator::{self, assert_inert, install_log_v1};
use guard_tests::wire::{self, ALLOW_ALL, Client};
use serde_json::json;

#[test]
fn format_1_verifies_reads_and_goes_on() {
    let lab = Lab::default();
    install_log_v1(&lab);
    assert_eq!(
        operator::json(&lab, &["log", "verify"])["findings"],
        json!([])
    );
    let shown = operator::output(&lab, &["log", "--all"]);
    assert_inert(&shown);
    assert_eq!(shown, include_str!("../../fixtures/formats/log-v1.txt"));
    let totals = &operator::json(&lab, &["report"])["totals"];
    assert_eq!(totals["kernel_denials"], 5);
    assert_eq!(totals["kernel_denials_with_no_call"], 3);

    wire::session(&lab, ALLOW_ALL, &[]).close();
    assert_eq!(operator::json(&lab, &["log", "verify"])["files"], 2);
}

#[test]
fn the_manual_describes_every_event_and_field() {
    let lab = Lab::default();
    install_log_v1(&lab);
    let manual = include_str!("../../../docs/log.md");
    for record in operator::records(&lab) {
        let fields = record.as_object().unwrap().keys().map(String::as_str);
        for word in fields.chain(record["event"].as_str()) {
            assert!(
                manual.contains(&format!("`{word}`")),
                "{word} is not documented"
            );
        }
    }
}

#[test]
fn a_newer_format_is_refused_and_left_untouched() {
    let lab = Lab::default();
    install_log_v1(&lab);
    let newer = r#"{"v":2,"files":{}}"#;
    let manifest = lab.write("state/log/manifest.json", newer);
    std::fs::write(&operator::log_files(&lab)[0], "{\"v\":2}\n").unwrap();
    for command in [&["log", "verify"][..], &["log"]] {
        let ran = operator::run(&lab, command);
        assert!(
            ran.code == 2 && ran.stderr.contains("format version 2"),
            "{ran:?}"
        );
    }
    let mut client = Client::spawn(
        wire::run(&lab, ALLOW_ALL)
            .arg("--")
            .args(wire::server(&lab)),
    );
    assert_eq!(client.wait().code(), Some(2));
    client.stderr_line("upgrade guard");
    assert_eq!(std::fs::read_to_string(manifest).unwrap(), newer);
    assert_eq!(operator::log_files(&lab).len(), 1);
}
