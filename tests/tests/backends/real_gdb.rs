//! The GDB rule against Debian's GDB and a recent one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use guard_tests::Dice;
use guard_tests::backends::subject;
use guard_tests::{Lab, tool};
use serde_json::Value;

fn debuggers() -> [PathBuf; 2] {
    ["gdb".into(), tool("gdb-recent").join("venv/bin/gdb")]
}

/// The guard's reading of each text.
fn classify(lab: &Lab, flags: &[&str], texts: &[String]) -> Vec<Value> {
    let read = |texts: &[String]| {
        let mut guard = lab.guard();
        let output = guard
            .args(["classify", "--json"])
            .args(flags)
            .arg("--")
            .args(texts)
            .output()
            .unwrap();
        serde_json::from_slice::<Vec<Value>>(&output.stdout).unwrap()
    };
    texts.chunks(4000).flat_map(read).collect()
}

fn fields<'a>(reading: &'a Value, field: &str) -> Vec<&'a str> {
    let commands = reading["commands"].as_array().unwrap();
    commands
        .iter()
        .map(|command| command[field].as_str().unwrap())
        .collect()
}

/// All that GDB prints when `input` is typed into it.
fn transcript(lab: &Lab, gdb: &Path, flags: &[&str], input: &str) -> String {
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
            return self.pick("x¦x¦f¦1¦*pointer¦cells¦table[0]¦node.next->value¦text¦$rbx¦*$a<b>¦$a<(>¦$a<)>¦'x'¦'f'¦'='¦\"a\"¦int").into();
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
        6000,
        "p #¦p/x#¦p -pretty -- #¦p -#¦call #¦output #¦x/2x #¦x/s #¦printf \"%d\\n\", #¦printf \"%s\\n\", #¦\
         info symbol #¦info line *#¦whatis #¦set var #¦find /1 cells, +8, #¦taas p #¦eval \"p #\"¦\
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
    let texts = source.in_commands(4000, "#¦#¦#¦-o #");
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
