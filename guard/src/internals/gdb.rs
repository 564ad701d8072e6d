//! No text hides an effect from the classifier: not by what precedes a command, nor by what wraps it.

use guard_policy::gdb::{Class, Command, Writes, classify, expression_is_pure};
use guard_policy::lldb;

pub fn gdb(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    as_lldb(&text);
    if expression_is_pure(&text).is_ok() {
        let reads =
            |line: String| (classify(&line).unwrap().iter()).all(|one| one.class == Class::Inspect);
        let is_location = text.matches(':').count() == 1 && !text.contains(['?', '(', ' ']);
        assert!(
            reads(format!("print 1 * {text}")) || (is_location && reads(format!("list {text}")))
        );
    }
    let Ok(commands) = classify(&text) else {
        return false;
    };
    for command in &commands {
        assert_eq!(command.class == Class::Attach, command.pid.is_some());
        assert!(command.class != Class::Write || command.writes != Writes::Nothing);
        assert!(command.pid.is_none_or(|pid| (1..1 << 31).contains(&pid)));
    }
    // Only a script's text can swallow the next line.
    if let Ok(longer) = classify(&format!("{text}\nshell id")) {
        let swallows = |class| matches!(class, Class::Script | Class::Call);
        assert!(longer.starts_with(&commands));
        assert!(
            longer.last().unwrap().class == Class::Shell
                || commands.iter().any(|command| swallows(command.class))
        );
    }
    let is_one_console_command = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && !text.starts_with("server ")
        && !text.contains(['\r', '\n']);
    if is_one_console_command {
        let quoted = text.replace('\\', r"\\").replace('"', r#"\""#);
        for wrapped in [
            format!("thread apply all {text}"),
            format!("with print pretty -- {text}"),
            format!("interpreter-exec console \"{quoted}\""),
            format!("1-interpreter-exec console \"{quoted}\""),
        ] {
            still_shows(&commands, &wrapped);
        }
    }
    true
}

/// The same for LLDB: a command keeps its effects inside an option, and an expression in backticks.
fn as_lldb(text: &str) {
    let effects = |line: &str| {
        let found = lldb::classify(line).ok()?.into_iter();
        let effects = found.filter(|one| one.class != Class::Inspect);
        Some(effects.map(|one| (one.class, one.pid)).collect::<Vec<_>>())
    };
    let quoted = text.replace('\\', r"\\").replace('"', r#"\""#);
    if let Some(own) = effects(text) {
        assert!((own.iter()).all(|(class, pid)| (*class == Class::Attach) == pid.is_some()));
        if let Some(held) = effects(&format!("target stop-hook add -o \"{quoted}\"")) {
            assert!(own.iter().all(|effect| held.contains(effect)), "{text}");
        }
    }
    if !text.contains('`') && effects(&format!("memory read `{text}`")) == Some(Vec::new()) {
        assert_eq!(effects(&format!("expression -- {text}")), Some(Vec::new()));
    }
}

fn still_shows(commands: &[Command], wrapped: &str) {
    if let Ok(found) = classify(wrapped) {
        let mut effects = commands.iter().filter(|own| own.class != Class::Inspect);
        assert!(effects.all(|own| found.contains(own)), "{wrapped}");
    }
}
