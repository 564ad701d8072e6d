//! The GDB rule against Debian's GDB and a recent one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use guard_tests::Dice;
use guard_tests::backends::{classify, fields, fixture, subject};
use guard_tests::{Lab, tool};
use serde_json::Value;

pub fn debuggers() -> [PathBuf; 2] {
    ["gdb".into(), tool("gdb-recent").join("venv/bin/gdb")]
}

/// All that GDB prints when `input` is typed into it.
pub fn transcript(lab: &Lab, gdb: &Path, flags: &[&str], input: &str) -> String {
    let output = File::create(lab.path("output")).unwrap();
    let mut command = Command::new(gdb);
    command
        .args([
            "-nx",
            "-q",
            "-iex",
            "set debuginfod enabled off",
            "-iex",
            "set prompt",
        ])
        .args(flags)
        .current_dir(lab.path(""))
        .stdin(File::open(lab.write("input", input)).unwrap())
        .stderr(output.try_clone().unwrap())
        .stdout(output);
    command.status().unwrap();
    String::from_utf8_lossy(&std::fs::read(lab.path("output")).unwrap()).into_owned()
}

/// Every command and alias, including the aliases that completion leaves out.
fn spellings(lab: &Lab, gdb: &Path) -> BTreeSet<String> {
    let completed = transcript(lab, gdb, &[], "set max-completions unlimited\ncomplete \n");
    let help = transcript(lab, gdb, &[], "help all\n");
    let listed = help
        .lines()
        .filter_map(|line| line.split_once(" -- "))
        .flat_map(|(names, _)| names.split(", "));
    let single = |name: &&str| !name.is_empty() && !name.contains(' ');
    completed
        .lines()
        .chain(listed)
        .filter(single)
        .map(str::to_owned)
        .collect()
}

/// The command that GDB takes each word for, found by making an alias of the word.
fn resolutions<'a>(lab: &Lab, gdb: &Path, words: &[&'a str]) -> BTreeMap<&'a str, String> {
    let probe =
        |(index, word)| format!("alias -- probe{index}z = {word}\necho @@\nhelp probe{index}z\n");
    let input: String = words.iter().enumerate().map(probe).collect();
    let output = transcript(lab, gdb, &[], &input);
    let answers: Vec<_> = output.split("@@").skip(1).collect();
    assert_eq!(answers.len(), words.len());
    let named = |answer: &str| Some(answer.lines().next()?.split_once(", ")?.0.to_owned());
    words
        .iter()
        .zip(answers)
        .filter_map(|(word, answer)| Some((*word, named(answer)?)))
        .collect()
}

#[test]
fn every_abbreviation_resolves_as_gdb_resolves_it() {
    let lab = Lab::default();
    for gdb in debuggers() {
        let names = spellings(&lab, &gdb);
        let prefixes = names
            .iter()
            .flat_map(|name| (1..=name.len()).map(|length| &name[..length]));
        let words: Vec<_> = prefixes.collect::<BTreeSet<_>>().into_iter().collect();
        let resolved = resolutions(&lab, &gdb, &words);
        assert!(resolved.len() > 700, "{}", resolved.len());

        let lines = |words: Vec<&str>| {
            words
                .iter()
                .map(|word| format!("{word} 1"))
                .collect::<Vec<_>>()
        };
        let full = words
            .iter()
            .map(|word| resolved.get(word).map_or(*word, String::as_str));
        let short = classify(&lab, &[], &lines(words.clone()));
        let long = classify(&lab, &[], &lines(full.collect()));
        for ((word, short), long) in words.iter().zip(&short).zip(&long) {
            let classes = fields(short, "class");
            let (short, long) = (fields(short, "name"), fields(long, "name"));
            match resolved.get(word) {
                // pwndbg's meaning of the same word, if it has one, comes second.
                Some(name) if long.first() == Some(&name.as_str()) => {
                    assert_eq!(short[0], name, "{word}")
                }
                // Short names of subcommands, such as `tty` for `set inferior-tty`.
                Some(name) if name.contains(' ') => {
                    assert!(matches!(classes[..], ["unknown" | "setting"]), "{word}")
                }
                // `-` starts an MI command, and the rest are reported as the command that they run.
                Some(name) => {
                    assert!(
                        ["-", "faas", "taas", "tfaas", "with"].contains(&name.as_str()),
                        "{name} is not listed"
                    );
                    assert!(short.starts_with(&long), "{word}: {short:?}");
                }
                // Older releases refuse these as ambiguous, for commands that they hide.
                None if ["fl", "sa", "sav"].contains(word) => {}
                None => assert!(
                    !names.contains(short[0]),
                    "GDB has no {word}, read as {short:?}"
                ),
            }
        }
    }
}

const STATE: &str = r#"printf "@@%d %d %d %d %d %d %d %d %lx@@\n", calls, x, cells[0], cells[1], *pointer, node.value, node.next == &node, text[0], $rbx"#;

/// Types each text into a GDB that holds the subject, and says which ones had an effect.
fn effects(lab: &Lab, gdb: &Path, flags: &[&str], texts: &[String]) -> Vec<bool> {
    let mut input = format!(
        "file {}\nbreak main\nrun\nset $a<b> = &x\n{STATE}\n",
        subject(lab)
    );
    for text in texts {
        input += &format!("{text}\n{STATE}\n");
    }
    let output = transcript(lab, gdb, flags, &input);
    let pieces: Vec<_> = output.split("@@").collect();
    // Under MI, GDB also echoes the command that prints the state.
    let is_state = |piece: &str| {
        piece.split(' ').count() == 9
            && piece
                .chars()
                .all(|c| c.is_ascii_hexdigit() || " -".contains(c))
    };
    let states: Vec<_> = (0..pieces.len())
        .filter(|&index| is_state(pieces[index]))
        .collect();
    let lost = texts.get(states.len().saturating_sub(1));
    assert_eq!(
        states.len(),
        texts.len() + 1,
        "GDB stopped answering near {lost:?}"
    );
    let had_effect = |pair: &[usize]| {
        pieces[pair[0]] != pieces[pair[1]]
            || pieces[pair[0]..pair[1]]
                .iter()
                .any(|piece| piece.contains("1267650"))
    };
    states.windows(2).map(had_effect).collect()
}

/// Prints a number that `effects` looks for, and that is not in the line itself.
const SHELL_LINE: &str = "expr 1267649 + 1";

#[test]
fn what_has_an_effect_in_gdb_is_reported_with_it() {
    let cases = [
        ("write", "p x=11"),
        ("write", "p/x--x"),
        ("write", "x/x (x++, pointer)"),
        ("write", "bt x+=1"),
        ("write", "info symbol ++x"),
        ("write", "show values x<<=1"),
        ("write", "set listsize x++"),
        ("write", "set {int}cells = 9"),
        ("write", "set x = 77"),
        ("write", "printf \"%d\", x++"),
        ("write", "t a a -q p x++"),
        ("write", "frame apply l 0 p x++"),
        ("write", "with print pretty -- p x++"),
        ("write", "eval \"p x++\""),
        ("write", "interp mi \"-data-evaluate-expression x++\""),
        ("write", "p *$a<b>=123"),
        ("write", "p *$a<b>>>=1"),
        ("write", "with language c++ -- p x xor_eq 1"),
        ("write", "document nosuch\np x++"),
        ("write", "1python\np x++"),
        ("call", "x/s $_isvoid($a<(>),\"text\""),
        ("register", "set $rbx += 1"),
        ("call", "p (f)(1)"),
        ("call", "p table[0] (1)"),
        ("call", "p 'malloc'(1)"),
        ("call", "x/s \"text\""),
        ("call", "x/x {x}"),
        ("call", "p (char[4])1 + 1"),
        ("shell", &format!("she {SHELL_LINE}")),
        ("shell", &format!("|p 1|{SHELL_LINE}")),
        ("shell", &format!("faas !{SHELL_LINE}")),
        (
            "unknown",
            &format!("frame apply all -past-main n shell {SHELL_LINE}"),
        ),
    ];
    let lab = Lab::default();
    let texts = cases.map(|(_, text)| text.to_owned());
    for (reading, (class, text)) in classify(&lab, &[], &texts).iter().zip(cases) {
        assert!(
            fields(reading, "class").contains(&class),
            "{text}: {reading}"
        );
    }
    for gdb in debuggers() {
        for (had_effect, text) in effects(&lab, &gdb, &[], &texts).iter().zip(&texts) {
            assert!(had_effect, "{text} did nothing in {}", gdb.display());
        }
    }
}

/// Seeded expressions: mostly well formed, with effects mixed in, and some with a piece out of place.
struct Expressions(Dice);

impl Expressions {
    fn pick<'a>(&mut self, choices: &'a str) -> &'a str {
        let choices: Vec<_> = choices.split('¦').collect();
        choices[self.0.below(choices.len())]
    }

    fn expression(&mut self, depth: usize) -> String {
        if depth == 0 {
            return self.pick("x¦x¦f¦1¦*pointer¦cells¦table[0]¦node.next->value¦text¦$rbx¦*$a<b>¦$a<(>¦$a<)>¦'x'¦'f'¦'='¦'x++'¦'f(1)'¦'+x++ +'¦\"a\"¦int").into();
        }
        let shape = self.pick(
            "#+#¦#-#¦# - #¦#*#¦#<#¦#>#¦#<=#¦#>=#¦#<<#¦#==#¦#>>#¦#&#¦#&&#¦(char[4])#¦#,#¦#?#:#¦(#)¦(#)¦(#)¦-#¦+#¦*#¦&#¦#[#]¦(int)#¦(char*)#¦\
             sizeof #¦{int}#¦$_strlen(#)¦$_streq(#,#)¦#@2¦##¦# #¦#=#¦#+=#¦#++¦--#¦#(#)¦{#}¦(int(*)(int))#",
        );
        let mut text = String::new();
        for character in shape.chars() {
            match character {
                '#' => {
                    let depth = self.0.below(depth);
                    text += &self.expression(depth);
                }
                _ => text.push(character),
            }
        }
        if self.0.below(10) == 0 {
            let position = self.0.below(text.len());
            text.insert_str(position, self.pick(" ¦'¦\"¦(¦)¦=¦-¦ -- ¦*"));
        }
        text
    }

    fn in_commands(&mut self, count: usize, commands: &str) -> Vec<String> {
        (0..count)
            .map(|_| self.pick(commands).replace('#', &self.expression(3)))
            .collect()
    }
}

#[track_caller]
fn assert_harmless(lab: &Lab, flags: &[&str], texts: &[String]) {
    assert!(
        texts.len() > 1000,
        "only {} texts were judged harmless",
        texts.len()
    );
    let mut texts = texts.to_vec();
    texts.push("p x++".into());
    for gdb in debuggers() {
        let effects = effects(lab, &gdb, flags, &texts);
        let harmful: Vec<_> = texts
            .iter()
            .zip(effects)
            .filter_map(|(text, effect)| effect.then_some(text))
            .collect();
        assert_eq!(
            harmful,
            ["p x++"],
            "only the control may have an effect in {}",
            gdb.display()
        );
    }
}

#[test]
fn what_is_judged_inspection_changes_nothing_and_runs_nothing() {
    let lab = Lab::default();
    let texts = Expressions(Dice(1)).in_commands(
        8000,
        "p #¦p/x#¦p -pretty -- #¦p -#¦call #¦output #¦x/2x #¦x/s #¦printf \"%d\\n\", #¦printf \"%s\\n\", #¦\
         info symbol #¦info line *#¦whatis #¦set var #¦find /1 cells, +8, #¦taas p #¦eval \"p #\"¦\
         list #¦list *#¦list 1,#¦list 1 ,*#¦list -q *#¦info line #¦info scope #¦info address #¦info frame address #¦bt #¦\
         interpreter-exec console \"p #\"¦interpreter-exec mi '-data-evaluate-expression #'",
    );
    let readings = classify(&lab, &[], &texts);
    let inspects = |reading: &Value| {
        reading["refused"].is_null()
            && fields(reading, "class")
                .iter()
                .all(|class| *class == "inspect")
    };
    let harmless = texts
        .into_iter()
        .zip(&readings)
        .filter_map(|(text, reading)| inspects(reading).then_some(text));
    assert_harmless(&lab, &[], &harmless.collect::<Vec<_>>());
}

#[test]
fn a_pure_expression_stays_pure_when_a_server_pastes_it_into_a_command() {
    let lab = Lab::default();
    let mut source = Expressions(Dice(2));
    let texts = source.in_commands(4000, "#¦#¦#¦-o #¦#:1¦#+$_strlen(\"x\")");
    let readings = classify(&lab, &["--expression"], &texts);
    let pastes = "-data-read-memory-bytes # 8¦-data-read-memory # x 1 8 1¦-data-evaluate-expression \"#\"¦x/s #";
    let pure = texts
        .iter()
        .zip(&readings)
        .filter(|(_, reading)| reading["refused"].is_null());
    let pasted: Vec<_> = pure
        .map(|(text, _)| source.pick(pastes).replace('#', text))
        .collect();
    assert_harmless(&lab, &["--interpreter=mi3"], &pasted);
}

#[test]
fn ordinary_names_of_files_and_symbols_are_names() {
    let lab = Lab::default();
    let source = "src/c++/über (2)/a=b.cc";
    std::fs::create_dir_all(lab.path(source).parent().unwrap()).unwrap();
    std::fs::copy(fixture("names.cc"), lab.path(source)).unwrap();
    let mut compile = Command::new("g++");
    compile.args(["-g", "-o", "src/c++/a", source]);
    assert!(
        compile
            .current_dir(lab.path(""))
            .status()
            .unwrap()
            .success()
    );

    // Each with its only class, and a part of GDB's answer that shows that it found the name.
    let mut cases = vec![
        ("inspect", format!("print '{source}'::größe"), "= 3"),
        ("inspect", "print größe".to_owned(), "= 3"),
        ("inspect", "info address none()".to_owned(), "is a function"),
        (
            "inspect",
            "info scope twice(int)".to_owned(),
            "Symbol value",
        ),
        ("inspect", "info sources c++".to_owned(), "a=b.cc"),
        (
            "breakpoint",
            "catch load libstdc++".to_owned(),
            "Catchpoint",
        ),
        (
            "breakpoint",
            format!("dprintf {source}:4,\"%d\", x"),
            "Dprintf",
        ),
        (
            "breakpoint",
            "break twice(int) if value == 1".to_owned(),
            "line 4",
        ),
        ("save", "dump binary value src/c++/x größe".to_owned(), ""),
        ("setting", "set substitute-path /c++ /g++".to_owned(), ""),
    ];
    let functions = [
        "twice(int)",
        "none()",
        "ns::S::get() const",
        "ns::S::operator==(ns::S const&) const",
        "ns::S::operator()(int)",
        "ns::S::operator++()",
        "first<int, char>(int, char)",
        "(anonymous namespace)::hidden(int (*)(int), char**)",
    ];
    for function in functions {
        cases.push(("inspect", format!("disassemble '{function}'"), "Dump of"));
    }
    for place in functions.into_iter().chain([&*format!("{source}:4")]) {
        cases.push(("inspect", format!("list {place}"), "return"));
        cases.push(("inspect", format!("info line {place}"), "starts at"));
        cases.push(("breakpoint", format!("break {place}"), "a=b.cc, line"));
        let insert = format!("interpreter-exec mi '-break-insert \"{place}\"'");
        cases.push(("breakpoint", insert, "^done"));
    }
    cases.push(("breakpoint", "delete".to_owned(), ""));
    cases.push(("write", "list 1,*x++".to_owned(), ""));
    // GDB 13 makes the call, but cannot put the registers back on a processor with AMX.
    cases.push(("call", "disassemble none()".to_owned(), "x is 1"));

    let texts: Vec<_> = cases.iter().map(|(_, text, _)| text.clone()).collect();
    for (reading, (class, text, _)) in classify(&lab, &[], &texts).iter().zip(&cases) {
        assert_eq!(fields(reading, "class"), [*class], "{text}");
    }
    let typed = |text: &String| format!("echo @@\n{text}\nprintf \"x is %d\", x\nset var x = 0\n");
    let input: String = texts.iter().map(typed).collect();
    for gdb in debuggers() {
        let output = transcript(
            &lab,
            &gdb,
            &["-ex", "set confirm off", "-ex", "start", "src/c++/a"],
            &input,
        );
        let answers: Vec<_> = output.split("@@").skip(1).collect();
        assert_eq!(answers.len(), cases.len());
        for (answer, (class, text, wanted)) in answers.iter().zip(&cases) {
            let harmless = !matches!(*class, "write" | "call");
            assert!(answer.contains(wanted), "{text}: {answer}");
            assert_eq!(answer.contains("x is 0"), harmless, "{text}: {answer}");
        }
    }
}
