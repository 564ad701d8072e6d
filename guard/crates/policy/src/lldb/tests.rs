use super::commands::{TABLE, definition};
use super::*;

/// Each case is a command, ` => ` and its classes.
#[track_caller]
fn check(cases: &str) {
    for case in cases.lines().map(str::trim).filter(|it| !it.is_empty()) {
        let (text, expected) = case.rsplit_once(" => ").unwrap();
        let found = classify(text).unwrap_or_else(|why| panic!("{text}: {why}"));
        let classes: Vec<_> = found.iter().map(|one| one.class.name()).collect();
        assert_eq!(classes.join(" "), expected, "{text}");
    }
}

#[test]
fn every_row_of_the_table_is_read() {
    let rows = TABLE.lines().filter(|row| !row.starts_with(['#', '@']));
    for row in rows.filter(|row| !row.is_empty()) {
        match row.split_once(" = ") {
            Some(("image" | "re", _)) => {}
            Some((alias, _)) => assert_ne!(
                classify(&format!("{alias} 1")).unwrap()[0].name,
                "(unknown)"
            ),
            None => assert!(definition(row).is_some(), "{row}"),
        }
    }
}

#[test]
fn everyday_commands_have_one_class() {
    check(
        r"bt all => inspect
        p (unsigned long)node.next->value + sizeof(struct node) => inspect
        p/x text[0] == 'a' => inspect
        expr -f x -- -x => inspect
        parray 3 pointer => inspect
        x/4gx `$sp + 8` => inspect
        me read -s4 -fx -c 4 &x => inspect
        v *pointer => inspect
        re read rip => inspect
        image lookup -rn ^f.*(int) => inspect
        di -n 'operator++' => inspect
        image lookup --regex --name 'foo\(int\)' => inspect
        v node.next->value => inspect
        file my\ prog => load
        thread return => register
        b -n f -c 'node->value == 1' => breakpoint
        l src/c++/a.cc:3 => inspect
        display x => inspect
        b => inspect
        b 'ns::f(int)' => breakpoint
        b -n f -c 'x == 1' => breakpoint
        w s e -- &x => breakpoint
        s => step
        run one --two=2 => run
        proc int => interrupt
        det => detach
        file ./a --core core => load
        gdb-remote 1234 => target
        platform connect connect://localhost:1 => target
        shell id => shell
        script print('a') => script
        command alias a process attach => script
        command source file => script
        nosuch => unknown",
    );
}

#[test]
fn an_effect_is_found_wherever_lldb_evaluates() {
    check(
        r"p x = 1 => write
        e --x => write
        expr/x -A -- -x => write
        p $rax = 1 => register
        p $rax = $0 => register
        p $0 = 1 => write
        p ++$12 => write
        x head->next => call
        help `head.next` => call
        w s e -- &head->value => breakpoint call
        x x\ =\ 1 => write
        call f(1) => call
        po x => call
        v -d run-target x => call
        x x++ => write
        x -c `x = 1` &x => write
        help `f(1)` => call
        di -s x=1 => write
        di -start=x=1 => write
        di -bsx=1 => write
        image lookup --addr 'f(1)' => call
        b -n f -c x=1 => breakpoint write
        j *x=1 => write register
        thread return x++ => write register
        type summary info -- x => write
        mem w -s 4 &x 1 => write
        image load -l -f a => write target
        x -o file &x => save
        run $(id) => run shell
        b -n f -C 'mem w &x 1' -C detach => breakpoint script write detach
        target stop-hook add -o 'p x++' => script write
        br com add -s python -o 'print(1)' => script unknown",
    );
}

#[test]
fn what_is_not_understood_is_unknown_and_is_charged_if_it_may_assign() {
    check(
        r#"p 1; x = 2 => write unknown
        p f/**/(1) => unknown
        p 1'0 + f(1) + 1'0 => unknown
        p table<:0:>(1) => unknown
        p delete pointer => unknown
        p Thing thing => unknown
        p struct Thing thing => unknown
        p []{ return 1; } => unknown
        p Thing<int> thing => unknown
        p Thing *one, two => unknown
        rbreak rbreak -n -C kill => unknown
        expression => unknown
        expr -l objc -- x => unknown
        x --nosuch &x => write unknown
        x "`x=1`" => write unknown
        b f' -C 'kill => breakpoint unknown
        b -n 'f -C kill ':1 => breakpoint unknown
        l f" -a "x=1 => write unknown
        display 1" -o "kill => unknown
        rbreak "f -C kill" => unknown"#,
    );
}

#[test]
fn an_attach_gives_its_pid_or_is_refused() {
    for text in [
        "attach 64",
        "at 0100",
        "attach -p 0x40",
        "proc at -cp64",
        "process attach --pi=64",
        "platform process attach -pid '64'",
        "target stop-hook add -o 'attach 64'",
        r"b -n f -C attach\ 64",
    ] {
        let pids: Vec<_> = classify(text)
            .unwrap()
            .iter()
            .filter_map(|it| it.pid)
            .collect();
        assert_eq!(pids, [64], "{text}");
    }
    for text in [
        "attach",
        "attach sshd",
        "attach 0x40",
        "attach `64`",
        "attach -p 64 -n sshd",
        "process attach",
        "process attach -w -p 64",
        "process attach -p 0b11",
        "b -n f -C 'attach sshd'",
    ] {
        assert_eq!(classify(text), Err(Unclassified::NoPid), "{text}");
    }
}

#[test]
fn a_text_that_could_hide_its_command_is_refused() {
    for (text, why) in [
        (" ", Unclassified::Repeat),
        ("!!", Unclassified::Repeat),
        ("'attach' 64", Unclassified::QuotedName),
        ("process at\"tach\" -p 64", Unclassified::QuotedName),
        (
            "ta stop-hook add -o \"'attach' 64\"",
            Unclassified::QuotedName,
        ),
        ("b -n f -C 'attach 64", Unclassified::OpenQuote),
        ("bt\nshell id", Unclassified::ControlCharacter),
        (
            &format!("b -n f{}", " -C bt".repeat(5000)),
            Unclassified::TooMany,
        ),
        (&"p".repeat(MAX_LENGTH + 1), Unclassified::TooLong),
    ] {
        assert_eq!(classify(text), Err(why), "{text:.40}");
    }
}
