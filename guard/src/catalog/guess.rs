//! Guesses what a tool does from its definition alone.
//!
//! The name, the description, the arguments' names and the annotations each give a sign or none,
//! and the worst sign wins. So nothing that a server says of a tool lowers what its name suggests.

use serde_json::Value;

use guard_policy::Risk;

/// Words that say what a tool does, the worst class first.
const VERBS: [(Risk, &str); 4] = [
    (
        Risk::Destructive,
        "abort clear close delete destroy drop erase kill purge remove reset revoke rm shutdown stop \
         terminate truncate uninstall wipe",
    ),
    (
        Risk::Execute,
        "attach bash call continue deploy eval evaluate exec execute hook inject install instrument \
         intercept invoke launch restart resume run shell spawn start step trace",
    ),
    (
        Risk::Write,
        "add append apply commit copy create detach edit insert interrupt load modify move patch pause post \
         push put rename replace save send set update upload write",
    ),
    (
        Risk::Read,
        "analyse analyze backtrace check count describe detect diff disassemble display enumerate examine \
         find get info inspect list lookup poll print read search show stat status view wait",
    ),
];
/// Verbs that, after one that reads, only name what is read, as in `get_call_stack`.
const ALSO_NOUNS: &str = "call hook trace";
/// After one of these, a new action starts, as in `find_and_hook`.
const CONJUNCTIONS: &str = "and or then";
/// A tool that has one of these verbs and one of [`RUNNING_THINGS`] in its name sets code running.
const MAKING_VERBS: &str =
    "add apply create enable insert load new open push put register send set upload";
const RUNNING_THINGS: &str = "agent callback dll executable interceptor library payload plugin probe process \
                              repl script session shellcode thread";
/// Words that turn the rest of a name into a place, as in `send_to_process`.
const PREPOSITIONS: &str = "at by for from in of on to";
/// The last word in the name of an argument that carries code.
const CODE_WORDS: &str = "cmd code command commands expr expression javascript js python query script shell \
                          shellcode sql statement";

type Sign = Option<(Risk, String)>;

/// The class of the tool with this definition, and the reason for it.
pub(super) fn guess<'a>(
    definition: &Value,
    arguments: impl Iterator<Item = &'a str>,
) -> (Risk, String) {
    let text = |member: &str| definition[member].as_str().unwrap_or_default();
    let name = words(text("name"));
    // Of equal signs, the last gives the reason.
    let signs = [
        by_description(text("description")),
        by_annotations(&definition["annotations"]),
        by_arguments(arguments),
        by_what_is_made(&name),
        by_verbs(&name),
    ];
    let worst = signs.into_iter().flatten().max_by_key(|(risk, _)| *risk);
    worst.unwrap_or_else(|| (Risk::Execute, "nothing says what it does".to_owned()))
}

fn by_verbs(name: &[String]) -> Sign {
    let mut is_reading = false;
    let verbs = name.iter().filter_map(|word| {
        is_reading &= !is_among(CONJUNCTIONS, word);
        let risk = class_of(word).filter(|_| !(is_reading && is_among(ALSO_NOUNS, word)))?;
        is_reading = risk == Risk::Read;
        Some((risk, word))
    });
    let (risk, word) = verbs.min_by_key(|(risk, _)| std::cmp::Reverse(*risk))?;
    Some((risk, format!("its name has \"{word}\"")))
}

fn by_what_is_made(name: &[String]) -> Sign {
    let action = name.split(|word| is_among(PREPOSITIONS, word)).next()?;
    let find = |list| action.iter().find(|word| is_among(list, word));
    let (verb, thing) = find(MAKING_VERBS).zip(find(RUNNING_THINGS))?;
    let reason = format!("its name has \"{verb}\" and \"{thing}\"");
    Some((Risk::Execute, reason))
}

/// Only the words of the first sentence that start an action count: its first, and any after a
/// conjunction. Those others never say that a tool reads, since the first may do anything.
fn by_description(description: &str) -> Sign {
    let sentence = words(description.trim_start().split(['.', '\n']).next()?);
    let actions = sentence.split(|word| is_among(CONJUNCTIONS, word));
    let verbs = actions.enumerate().filter_map(|(position, action)| {
        let word = action.first()?;
        let forms = [
            Some(&**word),
            word.strip_suffix('s'),
            word.strip_suffix("es"),
        ];
        let risk = forms.into_iter().flatten().find_map(class_of)?;
        let may_be_noun = forms.iter().flatten().any(|it| is_among(ALSO_NOUNS, it));
        (position == 0 || risk > Risk::Read && !may_be_noun).then_some((risk, word))
    });
    let (risk, word) = verbs.max_by_key(|(risk, _)| *risk)?;
    Some((risk, format!("its description says \"{word}\"")))
}

fn by_arguments<'a>(mut arguments: impl Iterator<Item = &'a str>) -> Sign {
    let is_code = |name: &&str| (words(name).last()).is_some_and(|it| is_among(CODE_WORDS, it));
    let reason = format!(
        "its argument \"{}\" may carry code",
        arguments.find(is_code)?
    );
    Some((Risk::Execute, reason))
}

fn by_annotations(annotations: &Value) -> Sign {
    let hint = |hint: &str| annotations[hint].as_bool();
    let (risk, reason) = match (hint("readOnlyHint"), hint("destructiveHint")) {
        (Some(true), _) => (Risk::Read, "the server calls it read-only"),
        (_, Some(true)) => (Risk::Destructive, "the server calls it destructive"),
        (Some(false), _) => (Risk::Write, "the server says that it is not read-only"),
        _ => return None,
    };
    Some((risk, reason.to_owned()))
}

fn class_of(verb: &str) -> Option<Risk> {
    let class = VERBS.iter().find(|(_, list)| is_among(list, verb));
    class.map(|(risk, _)| *risk)
}

fn is_among(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

/// The lower-case words of a name in snake, kebab or camel case.
pub(super) fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut after_lower = false;
    for character in name.chars() {
        if character.is_uppercase() && after_lower {
            spaced.push(' ');
        }
        after_lower = character.is_lowercase();
        spaced.push(character.to_ascii_lowercase());
    }
    let words = spaced
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty());
    words.map(str::to_owned).collect()
}
