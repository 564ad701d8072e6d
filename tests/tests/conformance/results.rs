//! A cut and redacted result from real GDB, as the official client takes it.

use guard_tests::backends::subject;
use guard_tests::{Lab, binary, tool};
use serde_json::{Value, json};

/// The results of listing the program's environment, and of a long disassembly.
fn results(settings: &str) -> [Value; 2] {
    let lab = Lab::default();
    lab.write(
        "p.yaml",
        format!("version: 1\nextends: gdb-mcp\n{settings}"),
    );
    let commands = json!([
        "set environment API_KEY hush",
        "break f",
        "run",
        "show environment API_KEY",
        "x/3000i printf"
    ]);
    let programs = tool("gdb-mcp").join("venv/bin");
    let mut client = std::process::Command::new(programs.join("python"));
    client.current_dir(lab.path("")).arg("-I");
    client.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tools/gdb-mcp/client.py"
    ));
    client.args([subject(&lab), commands.to_string()]);
    client.arg(binary("guard-under-test")).arg("--state-dir");
    client
        .arg(lab.path("state"))
        .args(["run", "-c", "p.yaml", "--"]);
    let output = client.arg(programs.join("gdb-mcp")).output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{complaints}");
    let printed = String::from_utf8(output.stdout).unwrap();
    let mut results = printed.lines().skip(3).map(|line| line.parse().unwrap());
    [(); 2].map(|()| results.next().unwrap())
}

#[test]
fn the_official_client_takes_a_cut_and_redacted_result() {
    let [environment, code] = results("");
    assert!(environment.to_string().contains("API_KEY = hush"));
    assert!(code.to_string().len() > 100_000);

    let [environment, cut] = results("all_tools: {max_result_size: 8KiB, redact_results: true}");
    assert!(!environment.to_string().contains("hush"), "{environment}");
    assert!(cut["isError"] == false && cut.to_string().len() < 8300);
    for result in [&code, &cut] {
        let text = result["content"][0]["text"].as_str().unwrap();
        assert!(text.parse::<Value>().is_ok() && text.contains("printf+"));
    }
}
