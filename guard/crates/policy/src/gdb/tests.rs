//! The `backends` suite checks the same rules against real GDB.

use proptest::prelude::*;

use super::{Class, Unclassified, classify, expression_is_pure};

#[track_caller]
fn assert_classes(expected: &str, texts: &[&str]) {
    for text in texts {
        let commands = classify(text).unwrap_or_else(|error| panic!("{text:?}: {error}"));
        let classes: Vec<_> = commands
            .iter()
            .map(|command| command.class.name())
            .collect();
        assert_eq!(classes.join(" "), expected, "{text:?}");
    }
}

#[test]
fn everyday_reading_is_inspection() {
    assert_classes(
        "inspect",
        &[
            "bt",
            "i r",
            "info registers rip",
            "info functions ^(main|foo)$",
            "info symbol (long)main",
            "x/16gx $rsp",
            "x/-3i $pc",
            "x/s (char*)($rsp+8)",
            "p/x *(unsigned long *)($rbp - 0x10)@4",
            "p -pretty -- *node",
            "p a == 1 && b <= 2",
            "p sizeof(struct node)",
            "p 'a.c'::counter",
            "p {int}0x1000",
            "p $_streq(name, \"x=1\")",
            "printf \"%d=%s\\n\", a, b",
            "disas /r main",
            "thread apply all -q bt",
            "frame apply level 0-2 info locals",
            "with print pretty -- p x",
            "set pagination off",
            "echo a=b(c)\\n",
            "eval \"p 1\"",
            "vmmap",
            "tele $rsp 20",
            "ctx regs",
            "7-data-read-memory-bytes $sp 8",
            "-data-disassemble -s $pc -e $pc+8 -- 0",
            "bt\r\n",
        ],
    );
}

#[test]
fn assignments_are_writes_wherever_they_are_evaluated() {
    assert_classes(
        "write",
        &[
            "p x=1",
            "p x += 1",
            "p x<<=1",
            "p x++",
            "p --x",
            "p/x--x",
            "p -x--",
            "set var x = 1",
            "set {int}0x1000 = 1",
            "set *(int*)$sp = 1",
            "set {char[4]}$sp = 1",
            "x/x (x=1)",
            "bt x=1",
            "info line *(x=1)",
            "show values x=1",
            "set listsize x=1",
            "p $sp[0] = 1",
            "p *$sp = 1",
            "tele 'x'\"=\"1",
            "-data-evaluate-expression \"x = 1\"",
            "-gdb-set var x=1",
            "eq $rsp 1",
        ],
    );
    assert_classes(
        "register",
        &["set $rax = 1", "p $i++", "set $base += 8", "jump *0x1000"],
    );
    assert_classes("register write", &["set $a = x = 1"]);
    assert_classes("breakpoint write", &["b main if x=1", "watch x++"]);
    assert_classes("setting write", &["set x = 1"]);
}

#[test]
fn what_may_be_a_call_is_one() {
    assert_classes(
        "call",
        &[
            "call f()",
            "p f (1)",
            "p (f)(1)",
            "p (*table[0])(1)",
            "p table[0](1)",
            "p (int)f(1)",
            "p ((int(*)(int))0x1000)(1)",
            "p 'f'(1)",
            "p f<int>(1)",
            "p o.operator*",
            "p $pc()",
            "x/s \"text\"",
            "x/x {1,2}",
            "x/x {x}",
            "p [object message]",
            "p $_strlen(f())",
            "p $_strlen(&\"text\")",
        ],
    );
}

#[test]
fn a_name_may_run_on_through_angle_brackets() {
    assert_classes(
        "write",
        &[
            "p *$a<b>=1",
            "p *$a<b>>>=1",
            "p *$a<b<c<d>>>=1",
            "p *$a<b >=1",
            "p limit<int>=1",
            "p o.member<1>=1",
            "-data-read-memory-bytes *$a<b>=7 1",
        ],
    );
    assert_classes(
        "call",
        &[
            "p $a<b<c>>(1)",
            "x/s $_isvoid($a<(>),\"text\"",
            "p sizeof($a<)>,x@2)",
        ],
    );
    assert_classes(
        "inspect",
        &[
            "p i < n && j >= 0",
            "p i<=n && j>=0",
            "p j>=0 && i<n",
            "p a<<2 >= b",
            "p limit<int>::value",
            "p i<n && $_streq(o->name, \"a\")",
        ],
    );
    assert_eq!(
        expression_is_pure("*$a<b>=7"),
        Err(Unclassified::Impure(Class::Write))
    );
}

#[test]
fn an_operator_spelt_as_a_word_counts() {
    assert_classes("write", &["p x or_eq 1", "p x and_eq 1", "p x xor_eq 1"]);
    assert_classes("register", &["p $rax or_eq 1"]);
    assert_classes("call", &["p 0 and x@2"]);
}

#[test]
fn lines_after_a_block_that_may_not_open_are_commands() {
    for opener in ["document x", "gr", "pi", "guile", "compile", "1python"] {
        let commands = classify(&format!("{opener}\nattach 64\nend")).unwrap();
        assert_eq!(commands[1].pid, Some(64), "{opener}");
    }
    assert_eq!(
        classify("python\nen\\\nd\nattach 64"),
        Err(Unclassified::Continuation)
    );
}

#[test]
fn shells_are_found() {
    assert_classes(
        "shell",
        &[
            "shell id",
            "she id",
            "!id",
            "make",
            "thread apply 1 2 -s !id",
        ],
    );
    assert_classes("shell call", &["p $_shell(command)"]);
    assert_classes(
        "shell inspect",
        &["pipe bt | wc", "|bt|wc", "pipe -d XX p 1|2 XX wc"],
    );
    assert_classes(
        "run shell",
        &[
            "r $(id)",
            "run `id`",
            "run > f",
            "start '$(id)'",
            "set args a;id",
        ],
    );
    assert_classes(
        "run",
        &["run", "r -v 'a b' < input.txt &", "-exec-arguments a b"],
    );
    assert_classes("target shell", &["target remote | id"]);
}

#[test]
fn an_attach_is_found_in_every_wrapping() {
    for text in [
        "attach 64",
        "at 64",
        "attach 0x40",
        "attach 0100",
        "attach +64 &",
        "attachp 64",
        "bt\nattach 64",
        "12attach 64",
        "server attach 64",
        "-target-attach 64",
        "3-target-attach --thread-group i1 64",
        "thread apply all attach 64",
        "t a 1 -q -- attach 64",
        "frame apply l 0 attach 64",
        "taas attach 64",
        "with print pretty -- attach 64",
        "pipe attach 64 | cat",
        "eval \"attach 64\"",
        "interpreter-exec mi \"-target-attach 64\"",
        "-interpreter-exec console \"attach 64\"",
        "python\nx = 1\nend\nattach 64",
        "attach 64\n\n",
    ] {
        let attaches: Vec<_> = classify(text)
            .unwrap()
            .into_iter()
            .filter(|command| command.class == Class::Attach)
            .map(|command| command.pid)
            .collect();
        assert_eq!(attaches, [Some(64)], "{text:?}");
    }
}

#[test]
fn an_attach_without_a_plain_pid_gets_no_verdict() {
    for text in [
        "attach",
        "attach $pid",
        "attach -4294967232",
        "attach 4294967360",
        "attach 0x+40",
        "attachp sshd",
        "attachp 0100",
        "eval \"attach %d\", 64",
    ] {
        assert_eq!(classify(text), Err(Unclassified::NoPid), "{text:?}");
    }
}

#[test]
fn what_is_not_understood_is_unknown() {
    assert_classes(
        "unknown",
        &[
            "",
            "frobnicate",
            "envp '$_streq(a,\"),x=1,(\")'",
            "de",
            "BT",
            "maint info sections",
            "p x; y",
            "p 'x:=1'",
            "-var-create - * x",
            "frame apply all -past-main n shell id",
            "thread apply $n bt",
            "with print pretty",
            "-data-evaluate-expression \"x\\0751\"",
            "-data-evaluate-expression --x",
            "-data-evaluate-expression --language ada f",
            "eval \"\\163hell id\"",
        ],
    );
    assert_classes(
        "script",
        &[
            "eval \"%s\", text",
            "python\nattach = 1\nend",
            "source f",
            "alias a = bt",
        ],
    );
}

#[test]
fn a_blank_line_repeats_the_last_command() {
    assert_classes("write write write", &["p x++\n\n \n"]);
}

#[test]
fn a_word_of_both_gdb_and_pwndbg_counts_as_both() {
    assert_classes("shell write", &["ed $rsp 1"]);
}

#[test]
fn text_that_gdb_could_cut_differently_gets_no_verdict() {
    assert_eq!(
        classify("bt\rshell id"),
        Err(Unclassified::ControlCharacter)
    );
    assert_eq!(
        classify("eval \"bt\\nshell id\""),
        Err(Unclassified::ControlCharacter)
    );
    assert_eq!(classify("p x\\"), Err(Unclassified::Continuation));
    assert_eq!(classify(&"taas ".repeat(100)), Err(Unclassified::TooDeep));
    assert_eq!(classify(&"bt\n".repeat(5000)), Err(Unclassified::TooMany));
}

#[test]
fn addresses_and_locations_are_pure() {
    for text in [
        "0x7ffe0000",
        "$rsp+8",
        "&table[2]",
        "*main+4",
        "main.c:12",
        "ns::f",
        "(char*)(p+1)",
        "c == 'a'",
    ] {
        assert_eq!(expression_is_pure(text), Ok(()), "{text:?}");
    }
    for (text, reason) in [
        ("$sp\nshell id", Unclassified::ControlCharacter),
        ("(x=1)", Unclassified::Impure(Class::Write)),
        ("f(1)", Unclassified::Impure(Class::Call)),
        ("-o $_streq(a, \"x=1\" )", Unclassified::Quoting),
    ] {
        assert_eq!(expression_is_pure(text), Err(reason), "{text:?}");
    }
}

#[test]
fn only_an_address_or_a_condition_in_a_location_is_evaluated() {
    assert_classes(
        "breakpoint",
        &[
            "b src/c++/if.cc:1",
            "b f(char *, int t)",
            "b -source c++/a.cc -line 2",
            "b 'a b.c':f if x == 1",
        ],
    );
    assert_classes(
        "breakpoint write",
        &[
            "b *x++",
            "b -q *x++",
            "b 'f'if x++",
            "b f thread 1 i x++",
            "b f task 0xai x++",
            "b -line 2 i x++",
            "break-range f, *x++",
            "dprintf c++/a.cc:1,\"%d\", x++",
            "-break-insert -c x++ f",
            "-break-insert -t \"*x = 1\"",
        ],
    );
    assert_classes("load", &["add-symbol-file c++/a.so 0x1000"]);
    assert_classes("load write", &["symbol-file -o x=1 a"]);
    assert_classes(
        "save write",
        &["dump memory c++/a x++ 2", "dump binary value a x++"],
    );
    // GDB strips the quotes of these before it evaluates them.
    assert_classes("unknown", &["frame view 'x=1'", "info frame view 'f(1)'"]);
    for text in [
        "src/c++/a.cc:12",
        "'twice(int)'",
        "$base(\"libstdc++.so.6\")+8",
    ] {
        assert_eq!(expression_is_pure(text), Ok(()), "{text}");
    }
    for text in [
        "'f(1)'",
        "'f()'",
        "$base(\"x++\")",
        "$base(\" x \")",
        "f(\"a\")",
        "\"a\"",
        "a?x++:1",
    ] {
        assert!(expression_is_pure(text).is_err(), "{text}");
    }
}

#[test]
fn pwndbgs_options_are_read_as_argparse_reads_them() {
    assert_classes(
        "inspect",
        &[
            "got -r puts",
            "got -p libstdc++",
            "vmmap libstdc++",
            "hexd $sp",
            "tele --rev $sp -8",
            "tls -a",
            "search 'a=b(c)'",
            "search -t string --limit=2 x++",
            "cyclic -n 4 -l 0x6161",
            "up",
        ],
    );
    assert_classes(
        "write",
        &[
            "cyclic -lx++",
            "cyclic --look=x++",
            "tele -- --x",
            "vmmap -xA x++",
        ],
    );
    assert_classes("call", &["canary", "tls -ap", "tls --p", "ng ma 1 -if(1)"]);
    assert_classes(
        "save",
        &[
            "cyclic -n 4 64 file",
            "cyclic 64 -n4 file",
            "strings --save=f",
        ],
    );
    // GDB has a `search` too, which only reads.
    assert_classes("inspect write", &["search -8 x++"]);
    assert_classes(
        "inspect shell",
        &["search -tasm ret", "search --ty asm ret"],
    );
    assert_classes("unknown", &["tele --new", "tele -z", "context --o", "vmm"]);
    assert_classes("unknown inspect", &["got 1", "got start"]);
    assert_classes("run", &["main", "start"]);
}

#[test]
fn classes_are_found_by_name() {
    for &class in Class::ALL {
        assert_eq!(Class::named(class.name()), Some(class));
    }
    assert_eq!(Class::named("Inspect"), None);
}

proptest! {
    #[test]
    fn every_attach_has_a_pid_and_nothing_panics(
        text in "(p|x/|set|at|eval|t a|with|pipe|-d|--|tele|-target-attach|1|é|[ -~]| |\n){0,16}"
    ) {
        let _ = expression_is_pure(&text);
        for command in classify(&text).unwrap_or_default() {
            prop_assert_eq!(command.class == Class::Attach, command.pid.is_some());
        }
    }
}
