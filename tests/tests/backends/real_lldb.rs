//! The LLDB rule against Debian's LLDB 22.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use guard_policy::gdb::Class;
use guard_policy::lldb::classify;
use guard_tests::backends::subject;
use guard_tests::{Dice, Lab, tool};
use serde_json::{Value, json};

pub fn installation() -> PathBuf {
    tool("lldb-mcp").join("usr/lib/llvm-22")
}

/// The packages are only unpacked, so LLDB must be told where its Python module is.
pub fn python_path() -> PathBuf {
    tool("lldb-mcp").join("usr/lib/python3/dist-packages")
}

/// What the function `kind` of `oracle.py` makes of `lines`.
fn ask(lab: &Lab, kind: &str, lines: &[String]) -> Value {
    lab.write("questions.json", json!([kind, lines]).to_string());
    let oracle = Path::new(env!("CARGO_MANIFEST_DIR")).join("tools/lldb-mcp/oracle.py");
    std::fs::copy(oracle, lab.path("oracle.py")).unwrap();
    let output = Command::new(installation().join("bin/lldb"))
        .args(["--no-lldbinit", "--batch"])
        .args(["-o", "script import oracle; oracle.answer()"])
        .env("PYTHONPATH", python_path())
        .env_remove("DEBUGINFOD_URLS")
        .current_dir(lab.path(""))
        .output()
        .unwrap();
    let answers = std::fs::read(lab.path("answers.json")).unwrap_or_default();
    serde_json::from_slice(&answers).unwrap_or_else(|_| panic!("{output:?}"))
}

fn helps(lab: &Lab) -> BTreeMap<String, String> {
    serde_json::from_value(ask(lab, "helps", &[])).unwrap()
}

/// A text that is refused has none.
fn classes(line: &str) -> Vec<Class> {
    let found = classify(line).unwrap_or_default();
    found.iter().map(|command| command.class).collect()
}

#[test]
fn every_abbreviation_resolves_as_lldb_resolves_it() {
    let lab = Lab::default();
    let (names, mut lines) = (helps(&lab), BTreeSet::new());
    for name in names.keys() {
        for end in (1..=name.len()).filter(|&end| !name[..end].ends_with(' ')) {
            let later = name[end..].find(' ').map_or("", |at| &name[end + at..]);
            lines.insert(format!("{}{later} 1", &name[..end]));
        }
    }
    let lines: Vec<_> = lines.into_iter().collect();
    let expansions = ask(&lab, "expansions", &lines);
    let name = |line: &str| classify(line).map(|found| found[0].name);
    let answers = lines.iter().zip(expansions.as_array().unwrap());
    // LLDB expands a few commands to a name that cannot be typed, so go by what expands alike.
    let in_full: Vec<_> = (answers.clone())
        .filter(|(line, _)| names.contains_key(line.trim_end_matches(" 1")))
        .collect();
    let (mut resolved, mut wrong) = (0, Vec::new());
    for (line, expansion) in answers {
        let alike = in_full.iter().filter(|full| full.1 == expansion);
        let mut real: Vec<_> = alike.map(|(full, _)| name(full)).collect();
        resolved += usize::from(!real.is_empty());
        if real.is_empty() {
            real.push(expansion.as_str().map_or(Ok("(unknown)"), name));
        }
        if !real.contains(&name(line)) {
            wrong.push(format!("{line}: {:?}, not {expansion}", name(line)));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert!(resolved > 2000, "{resolved}");
    // These two are aliases of a group of commands.
    let commands = names
        .keys()
        .filter(|it| !matches!(it.as_str(), "image" | "re"));
    for line in commands.map(|full| format!("{full} 1")) {
        assert_ne!(name(&line), Ok("(unknown)"), "{line}");
    }
}

/// The spellings of the option that a line of help describes, and the type of its value.
fn option(line: &str) -> Option<(Vec<&str>, Option<&str>)> {
    let line = line
        .strip_prefix("       ")
        .filter(|it| it.starts_with('-'))?;
    let spellings = line.split([' ', '=', '[']).filter(|it| it.starts_with('-'));
    let value = line.split(['<', '>']).nth(1);
    Some((spellings.collect(), value))
}

#[test]
fn every_option_that_lldb_evaluates_or_runs_is_seen() {
    use Class::*;
    let mut checked = 0;
    for (name, help) in helps(&Lab::default()) {
        let own = classes(&format!("{name} 1"));
        let is_harmless = matches!(own[..], [Inspect | Breakpoint | Step | Run | Load]);
        if !is_harmless || help.contains("is an abbreviation") {
            continue;
        }
        let end = if help.contains("'raw' input") {
            "-- 1"
        } else {
            ""
        };
        for (spellings, value) in help.lines().filter_map(option) {
            let (given, wanted) = match value {
                Some("address-expression" | "expr") => ("x++", Write),
                Some("command" | "one-line-command") => ("detach", Detach),
                Some("python-class" | "python-function") => ("a", Script),
                // Taken for one with a value, it would hide the option after it.
                None if !matches!(&*name, "help" | "type lookup") => ("--nosuch", Unknown),
                _ => continue,
            };
            for spelling in spellings {
                let line = format!("{name} {spelling} {given} {end}");
                assert!(classes(&line).contains(&wanted), "{line}");
                checked += 1;
            }
        }
    }
    assert!(checked > 300, "{checked}");
}

/// Places where LLDB may evaluate what stands for `@`.
const PLACES: &str = "p @|p/x @|e @|expr -A -- @|expr/x -A -- @|expr -A @|dwim-print @|parray 1 @|\
    call @|x @|x '@'|x -c1 `@`|x \"`@`\"|x &x`@`|help `@`|me f -e '@' &x &x+1|me reg '@'|di -c1 -s'@'|\
    di -c1 -start '@'|im loo -a '@'|im li -a '@'|so i -a '@'|v @|ta v '@'|l @|l f\" -a \"@|bt @|f @|\
    type summary info @|type format info -- @|type lookup @|re read @|up @|di -n '@'";
const OPERANDS: [&str; 14] = [
    "head->next",
    "$0",
    "x",
    "x",
    "1",
    "f",
    "cells[1]",
    "*pointer",
    "node.value",
    "table[0]",
    "(f)",
    "$rbx",
    "'a'",
    "1'0",
];
/// Each is a whole expression once operands stand for its `@`.
const FORMS: &str = "@|@+@|@ == @|@<@|@>=@|-@|- -@|&@|(long)@|(int)(@)|sizeof(@)|@?@:@|(@)|@=@|@+=@|@++|\
    --@|@<<=@|@ or_eq @|@(@)|@/**/(@)|@;@|(@,@)|({@;})|[&]{return @;}()|cells<:@:>|if(@)@";

fn pick<'a>(dice: &mut Dice, choices: &'a str) -> &'a str {
    let choices: Vec<_> = choices.split('|').collect();
    choices[dice.below(choices.len())]
}

fn expression(dice: &mut Dice, depth: usize) -> String {
    if depth == 0 {
        return OPERANDS[dice.below(OPERANDS.len())].to_owned();
    }
    let mut pieces = pick(dice, FORMS).split('@');
    let first = pieces.next().unwrap().to_owned();
    pieces.fold(first, |text, piece| {
        let depth = dice.below(depth);
        text + &expression(dice, depth) + piece
    })
}

#[test]
fn what_is_judged_inspect_changes_nothing() {
    let lab = Lab::default();
    subject(&lab);
    let mut dice = Dice(18);
    let generate = |_| pick(&mut dice, PLACES).replace('@', &expression(&mut dice, 2));
    let generated: BTreeSet<_> = (0..2000).map(generate).collect();
    let only_reads = |line: &String| classes(line) == [Class::Inspect];
    let harmless: Vec<_> = generated.into_iter().filter(only_reads).collect();
    assert!(harmless.len() > 400, "{}", harmless.len());

    let controls = [
        "p x++",
        "p f/**/(1)",
        "p $rbx = $rbx + 1",
        "expr/x -x -- - 1",
        "type format info -- x",
        "help `x++`",
        "x head->next",
        "help `head->next`",
        "p $0 = $0 + 1",
        r"x x\ +=\ 1",
        "di -c1 -sx++",
        "l f\" -a \"x++",
        "shell touch mark",
    ];
    let lines = [harmless.clone(), controls.map(String::from).to_vec()].concat();
    let changes = ask(&lab, "changes", &lines);
    for (line, changed) in lines.iter().zip(changes.as_array().unwrap()) {
        assert_eq!(*changed, !only_reads(line), "{line}");
    }
    assert!(!controls.map(String::from).iter().any(only_reads));
}
