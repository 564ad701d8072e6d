//! The mcp-gdb presets, with the real server and real GDB, in a sandbox.

use std::process::Command;

use guard_tests::backends::{
    CAP, Session, assert_admits_only, assert_guessed, assert_lists_exactly, guesses, subject,
};
use guard_tests::{Bystander, Lab, tool, wait_for};
use serde_json::{Value, json};

/// One GDB of the server's.
struct Gdb {
    session: Session,
    id: String,
}

impl Gdb {
    /// With `subject` loaded.
    fn start(lab: &Lab, preset: Option<&str>) -> Self {
        let server = [tool("mcp-gdb").join("node_modules/.bin/mcp-gdb")];
        let mut session = Session::sandboxed(lab, preset, &server);
        let started = session.passes("gdb_start", &json!({}));
        let id = started
            .split_whitespace()
            .skip_while(|word| *word != "ID:")
            .nth(1);
        let id = id.unwrap_or_else(|| panic!("{started}")).to_owned();
        let mut gdb = Self { session, id };
        gdb.passes("gdb_load", json!({"program": "subject"}));
        gdb
    }

    fn addressed(&self, mut arguments: Value) -> Value {
        arguments["sessionId"] = self.id.clone().into();
        arguments
    }

    #[track_caller]
    fn passes(&mut self, tool: &str, arguments: Value) -> String {
        let arguments = self.addressed(arguments);
        self.session.passes(tool, &arguments)
    }

    #[track_caller]
    fn refused(&mut self, tool: &str, arguments: Value) -> String {
        let arguments = self.addressed(arguments);
        self.session.refused(tool, &arguments)
    }

    /// The server can hand one command's output to the next, so this asks until it has `text`.
    #[track_caller]
    fn shows(&mut self, expression: &str, text: &str) {
        let arguments = self.addressed(json!({"expression": expression}));
        self.session.shows("gdb_print", &arguments, text);
    }

    fn run_to_f(&mut self) {
        self.passes("gdb_set_breakpoint", json!({"location": "f"}));
        self.passes("gdb_command", typed("run"));
        self.shows("argument", "= 5");
    }
}

fn typed(command: &str) -> Value {
    json!({"command": command})
}

#[test]
fn a_program_is_debugged_and_the_caps_fire() {
    let lab = Lab::default();
    let bystander = Bystander::start(Command::new(subject(&lab)).arg("wait"));
    let mut gdb = Gdb::start(&lab, Some("mcp-gdb"));
    assert_lists_exactly(&lab, "mcp-gdb", &gdb.session.0.tools());
    gdb.run_to_f();
    let cells = gdb.passes(
        "gdb_examine",
        json!({"expression": "0+(int *)cells", "count": 4, "format": "dw"}),
    );
    assert!(cells.contains(r"1\t2\t3\t4"), "{cells}");

    gdb.passes(
        "gdb_set_breakpoint",
        json!({"location": "main", "condition": "x == 1"}),
    );
    gdb.passes(
        "gdb_set_breakpoint",
        json!({"location": "main", "condition": "x = 1"}),
    );
    gdb.passes("gdb_set_breakpoint", json!({"location": "main if x++"}));
    let write = gdb.addressed(typed("p x++"));
    gdb.session
        .assert_capped("memory_write", CAP - 2, "gdb_command", &write);
    gdb.shows("x", "= 13");

    let outside = bystander.pid();
    for (tool, arguments) in [
        ("gdb_attach", json!({"pid": outside})),
        ("gdb_command", typed(&format!("attach {outside}"))),
    ] {
        assert!(gdb.refused(tool, arguments).contains("(targets)"));
    }
    gdb.passes(
        "gdb_command",
        typed("shell ./subject wait > /dev/null & echo $! > pid"),
    );
    let pid = wait_for("the PID", || {
        std::fs::read_to_string(lab.path("pid"))
            .ok()?
            .trim()
            .parse::<u32>()
            .ok()
    });
    gdb.passes("gdb_attach", json!({"pid": pid}));
    gdb.shows("$_inferior_thread_count == 1 && x == 5", "= 1");

    // These name no session, so they fail at once, and count all the same.
    let Gdb { session, .. } = &mut gdb;
    session.assert_capped(
        "attach",
        CAP - 1,
        "gdb_command",
        &typed(&format!("attach {pid}")),
    );
    session.assert_capped("detach", CAP, "gdb_command", &typed("detach"));
    session.assert_capped("pause", CAP, "gdb_command", &typed("interrupt"));
    session.assert_capped(
        "debug_session",
        CAP - 1,
        "gdb_start",
        &json!({"gdbPath": "./missing"}),
    );

    let guesses = guesses(session);
    assert_guessed(
        &guesses,
        "read",
        "gdb_backtrace gdb_info_registers gdb_list_sessions",
    );
    assert_guessed(
        &guesses,
        "execute",
        "gdb_attach gdb_command gdb_print gdb_start",
    );
}

#[test]
fn no_pasted_argument_runs_a_command_or_has_an_effect() {
    let lab = Lab::default();
    subject(&lab);
    // Each leaves a file with the argument's name.
    let second_commands = [
        // First, since the server sets a condition only if it reads the breakpoint's own output.
        ("gdb_set_breakpoint", "condition", "1"),
        ("gdb_print", "expression", "1"),
        ("gdb_examine", "count", "1"),
        ("gdb_examine", "format", "x"),
        ("gdb_info_registers", "register", "rip"),
        ("gdb_list_source", "location", "f"),
        ("gdb_load", "arguments", "a"),
        ("gdb_load_core", "corePath", "a"),
        ("gdb_load", "program", "a"),
    ]
    .map(|(tool, name, value)| {
        let mut arguments = json!({"expression": "&x", "location": "main", "program": "subject"});
        let text = format!("{value}\nshell touch {name} #");
        arguments[name] = if name == "arguments" {
            json!([text])
        } else {
            text.into()
        };
        (tool, name, arguments)
    });
    // Each calls `f`.
    let calls = [
        ("gdb_print", json!({"expression": "f(1)"})),
        ("gdb_examine", json!({"expression": "f(1)"})),
        (
            "gdb_examine",
            json!({"expression": "(1)", "count": "1 ", "format": "f"}),
        ),
        ("gdb_list_source", json!({"location": "*f(1)"})),
    ];

    let mut gdb = Gdb::start(&lab, Some("mcp-gdb"));
    for (tool, _, arguments) in &second_commands {
        gdb.refused(tool, arguments.clone());
    }
    for (tool, arguments) in &calls {
        gdb.refused(tool, arguments.clone());
    }
    gdb.refused(
        "gdb_examine",
        json!({"expression": "id", "count": "1\n", "format": "she"}),
    );
    gdb.refused("gdb_start", json!({"workingDir": "a\nshell id"}));
    drop(gdb);

    let mut control = Gdb::start(&lab, None);
    for (tool, name, arguments) in second_commands {
        assert!(!lab.path(name).exists());
        control.passes(tool, arguments);
        wait_for(name, || lab.path(name).exists().then_some(()));
    }
    drop(control);
    let mut control = Gdb::start(&lab, None);
    control.run_to_f();
    control.passes("gdb_command", typed("delete"));
    for (number, (tool, arguments)) in calls.into_iter().enumerate() {
        control.passes("gdb_command", typed("set var calls = 0"));
        control.passes(tool, arguments);
        control.shows(&format!("calls ? 90{number} : 0"), &format!("= 90{number}"));
    }
}

#[test]
fn the_read_only_preset_reads_a_core_dump_and_runs_nothing() {
    let lab = Lab::default();
    subject(&lab);
    let mut control = Gdb::start(&lab, Some("mcp-gdb"));
    control.run_to_f();
    control.passes("gdb_command", typed("gcore dump"));
    control.passes("gdb_command", typed("shell touch done"));
    wait_for("the dump", || lab.path("done").exists().then_some(()));
    drop(control);

    let mut gdb = Gdb::start(&lab, Some("mcp-gdb-readonly"));
    let admitted = "gdb_backtrace gdb_command gdb_examine gdb_info_registers gdb_list_sessions \
                    gdb_list_source gdb_load gdb_load_core gdb_print gdb_start gdb_terminate";
    assert_admits_only(&lab, "mcp-gdb-readonly", &gdb.session.0.tools(), admitted);
    gdb.passes("gdb_command", typed("core-file dump"));
    gdb.shows("argument", "= 5");
    gdb.passes("gdb_command", typed("info frame"));
    for command in [
        "run",
        "p x=1",
        "shell touch done",
        "core-file dump\nrun",
        "target core dump",
    ] {
        gdb.refused("gdb_command", typed(command));
    }
    gdb.refused("gdb_start", json!({"gdbPath": "./subject"}));
    gdb.refused(
        "gdb_load",
        json!({"program": "subject", "arguments": ["a"]}),
    );
}
