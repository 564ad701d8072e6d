//! A tool whose definition changes.

use guard_tests::{Lab, wire};
use serde_json::json;

use crate::{guard, policy, successes};

#[test]
fn a_changed_tool_is_shown_and_refused_until_it_is_accepted() {
    for (pinning, passes) in [("refuse", 0), ("report", 1)] {
        let lab = Lab::default();
        let define = |description| {
            lab.write(
                "tools.json",
                json!([{"name": "t", "description": description, "inputSchema": {}}]).to_string(),
            )
        };
        let tools = define("Reads.");
        let mut command = wire::run(&lab, &format!("{}\npinning: {pinning}", policy("t: {}")));
        command
            .args(["--name", "gdb", "--"])
            .args(wire::server(&lab))
            .arg("--tools")
            .arg(tools);
        let mut client = wire::Client::spawn(&mut command);
        client.initialize();
        client.tools();
        assert_eq!(successes(&mut client, "t", 1), 1);
        assert_eq!(
            guard(&lab, &["pins", "list"]),
            (0, "gdb  t  unchanged\n".to_owned())
        );
        assert_eq!(guard(&lab, &["pins", "accept", "gdb"]).0, 2);

        define("Writes.\u{202e}");
        client.tools();
        assert_eq!(successes(&mut client, "t", 1), passes);
        let (code, report) = guard(&lab, &["pins", "list", "gdb"]);
        assert!(
            code == 1 && report.contains(r#"+  "description": "Writes.\u{202e}","#),
            "{report}"
        );

        assert_eq!(guard(&lab, &["pins", "accept", "gdb", "u"]).0, 2);
        assert_eq!(
            guard(&lab, &["pins", "accept", "gdb"]),
            (0, "accepted t\n".to_owned())
        );
        assert_eq!(successes(&mut client, "t", 1), 1);
        assert_eq!(guard(&lab, &["pins", "list"]).0, 0);
    }
}
