//! Follows GDB through its input: line by line, and into the commands that run other commands.

use super::arguments::{
    attached_pid, needs_shell, split, without_dump_file, without_flags, without_format,
    without_options, without_selection, without_topic,
};
use super::commands::{self, Arguments, Definition};
use super::expression::{Syntax, effects};
use super::words::{self, BLANKS, abbreviates, c_string, command_word, first_word};
use super::{
    Class, Command, MAX_COMMANDS, MAX_DEPTH, Unclassified, Writes, is_control, location, machine,
    pwndbg, writes,
};

/// Settings that change only how things are shown.
const DISPLAY_SETTINGS: [&str; 8] = [
    "backtrace",
    "disassembly-flavor",
    "height",
    "listsize",
    "output-radix",
    "pagination",
    "print",
    "width",
];

/// Settings whose values are names of files.
const PATH_SETTINGS: [&str; 9] = [
    "auto-load",
    "cwd",
    "debug-file-directory",
    "directories",
    "exec-wrapper",
    "inferior-tty",
    "solib-search-path",
    "substitute-path",
    "sysroot",
];

/// Commands that only read the program, but leave GDB showing something else than before.
const SELECTING: &str = "-gdb-set -stack-select-frame -thread-select contextnext contextprev \
                         contextsearch down down-silently select-frame set undisplay up up-silently";
/// These do so only when they are given an argument.
const SELECTING_BY_ARGUMENT: &str = "display frame inferior task thread";

const UNKNOWN: Command = Command {
    name: "(unknown)",
    class: Class::Unknown,
    pid: None,
    writes: Writes::Anywhere,
    selects: false,
};
/// A blank line, `with` or `pipe` can run the last command of an earlier text again.
const REPEAT: Command = Command {
    name: "(repeat)",
    ..UNKNOWN
};

type Reading = Result<(), Unclassified>;

#[derive(Default)]
struct Reader {
    found: Vec<Command>,
    depth: usize,
}

pub(super) fn read(text: &str) -> Result<Vec<Command>, Unclassified> {
    let mut reader = Reader::default();
    let mut previous = vec![REPEAT];
    let mut in_python = false;
    for line in text.strip_suffix('\n').unwrap_or(text).split('\n') {
        let line = line.strip_suffix('\r').unwrap_or(line);
        if line.contains(is_control) {
            return Err(Unclassified::ControlCharacter);
        }
        let line = line.trim_matches(BLANKS);
        if line.ends_with('\\') {
            return Err(Unclassified::Continuation);
        } else if in_python {
            in_python = line != "end";
        } else if line.is_empty() {
            previous
                .iter()
                .try_for_each(|&command| reader.report(command))?;
        } else {
            // Other commands that open a block can fail first, and GDB then runs the block's lines.
            in_python = matches!(line, "python" | "py");
            let start = reader.found.len();
            reader.line(line.strip_prefix("server ").unwrap_or(line))?;
            previous.clear();
            previous.extend(
                reader
                    .found
                    .iter()
                    .skip(start)
                    .filter(|command| repeats(command.class)),
            );
        }
    }
    Ok(reader.found)
}

fn repeats(class: Class) -> bool {
    !matches!(class, Class::Attach | Class::Detach)
}

/// Whether GDB's own reading of `got`, `go` or `main` does nothing with these arguments.
fn does_nothing(definition: Definition, rest: &str) -> bool {
    let bookmarks = ["start", "begin", "end"];
    match definition.name {
        "goto-bookmark" => {
            !rest.contains(['$', '\'', '"'])
                && !rest.starts_with(|c: char| c.is_ascii_digit())
                && !bookmarks.iter().any(|word| rest.starts_with(word))
        }
        "maintenance" => rest.is_empty(),
        _ => false,
    }
}

impl Reader {
    /// A line in either syntax. MI takes a number in front of both.
    fn line(&mut self, line: &str) -> Reading {
        let line = line
            .trim_start_matches(BLANKS)
            .trim_start_matches(|c: char| c.is_ascii_digit());
        if !line.starts_with('-') {
            return self.console(line);
        }
        match machine::resolve(line) {
            Some((definition, rest)) => self.command(definition, rest),
            None => self.report(UNKNOWN),
        }
    }

    fn console(&mut self, line: &str) -> Reading {
        let (word, rest) = command_word(line);
        if word.is_empty() && rest.starts_with('#') {
            return Ok(());
        }
        // Whether pwndbg is loaded is not known, so a word that both define counts as both.
        let (own, plugin) = match (commands::resolve(word), pwndbg::resolve(word)) {
            (None, None) => return self.report(UNKNOWN),
            (Some(own), Some(plugin)) if !does_nothing(own, rest) => (own, plugin),
            (_, Some(only)) | (Some(only), None) => return self.command(only, rest),
        };
        let start = self.found.len();
        self.command(own, rest)?;
        let middle = self.found.len();
        self.command(plugin, rest)?;
        // Without pwndbg, `ed 0x1000 1` names no location, so GDB starts no editor for it.
        if own.name == "edit" && writes::range(plugin, rest).is_some() {
            for command in &mut self.found[start..middle] {
                command.writes = Writes::Nothing;
            }
        }
        // Only one of the two runs, so an effect that both have counts once.
        for command in self.found.split_off(middle) {
            if !(self.found[start..middle].iter()).any(|known| known.class == command.class) {
                self.found.push(command);
            }
        }
        Ok(())
    }

    fn command(&mut self, definition: Definition, rest: &str) -> Reading {
        if self.depth == MAX_DEPTH {
            return Err(Unclassified::TooDeep);
        }
        self.depth += 1;
        let start = self.found.len();
        let pid = (definition.arguments == Arguments::Pid)
            .then(|| attached_pid(definition, rest))
            .transpose()?;
        let lists = |names: &str| names.split(' ').any(|name| name == definition.name);
        // `info frame view` makes a frame up, which can crash GDB.
        let views_frame = definition.name == "info"
            && rest.starts_with('f')
            && abbreviates(first_word(first_word(rest).1).0, "view");
        let own = Command {
            name: definition.name,
            class: definition.class,
            pid,
            writes: Writes::of(definition.class),
            selects: lists(SELECTING)
                || views_frame
                || (lists(SELECTING_BY_ARGUMENT) && !rest.is_empty()),
        };
        if own.class != Class::Inspect {
            self.report(own)?;
        }
        self.arguments(definition, rest)?;
        if self.found.len() == start {
            self.report(own)?;
        }
        self.locate_writes(start, definition, rest);
        self.depth -= 1;
        Ok(())
    }

    /// Says which bytes are written by the command whose effects begin at `start`, if it is known.
    fn locate_writes(&mut self, start: usize, definition: Definition, rest: &str) {
        let found = &mut self.found[start..];
        if found.iter().any(|command| command.class == Class::Write)
            && let Some(range) = writes::range(definition, rest)
        {
            for command in found {
                match command.class {
                    Class::Write => command.writes = Writes::Within(range),
                    // The list or the string that is assigned to an array.
                    Class::Call => command.writes = Writes::Nothing,
                    _ => {}
                }
            }
        }
    }

    fn arguments(&mut self, definition: Definition, rest: &str) -> Reading {
        let name = definition.name;
        match definition.arguments {
            Arguments::Text | Arguments::Pid => Ok(()),
            Arguments::Expression => self.expression(name, rest),
            Arguments::Whole => self.whole(name, rest),
            Arguments::Formatted => self.whole(name, without_format(without_options(name, rest))),
            Arguments::Location => self.whole(name, location::evaluated_part(rest)),
            Arguments::LocationWords => self.location_words(name, machine::words(rest)),
            Arguments::LocationAndList => {
                let (place, list) = rest.split_at(rest.find('"').unwrap_or(rest.len()));
                self.whole(name, location::evaluated_part(place))?;
                self.add(name, effects(list, Syntax::List))
            }
            Arguments::Dump => self.expression(name, without_dump_file(rest)),
            Arguments::Pwndbg(grammar) => {
                let classes =
                    words::unquoted(rest).and_then(|words| pwndbg::classes(grammar, &words));
                self.add_once(name, classes.unwrap_or(vec![Class::Unknown]))
            }
            Arguments::Type if rest.contains('@') => self.add(name, [Class::Call]),
            Arguments::Type => self.whole(name, without_format(rest)),
            Arguments::List => self.add(name, effects(without_format(rest), Syntax::List)),
            Arguments::File => match words::unquoted(rest) {
                Some(words) if words.len() < 2 => Ok(()),
                Some(words) if !words[0].starts_with('-') => {
                    self.words(name, Some(words[1..].to_vec()))
                }
                words => self.words(name, words),
            },
            Arguments::Words => self.words(name, split(definition, rest)),
            Arguments::Program => self.add(name, needs_shell(rest).then_some(Class::Shell)),
            Arguments::Connection => self.add(name, rest.contains('|').then_some(Class::Shell)),
            Arguments::Info => self.info(rest),
            Arguments::Set => self.set(name, rest),
            Arguments::With => {
                let (setting, command) = rest.split_once("--").unwrap_or((rest, ""));
                self.set(name, setting)?;
                self.console_or_repeat(command)
            }
            Arguments::Pipe => {
                let (delimiter, rest) = match first_word(rest) {
                    ("-d", rest) => first_word(rest),
                    _ => ("|", rest),
                };
                self.console_or_repeat(
                    rest.split_once(delimiter)
                        .map_or(rest, |(command, _)| command),
                )
            }
            Arguments::Eval => self.eval(rest),
            Arguments::Interpreter => match split(definition, rest) {
                Some(words) => words
                    .iter()
                    .skip(1)
                    .try_for_each(|line| self.built(line, Self::line)),
                None => self.add(name, [Class::Unknown]),
            },
            Arguments::Selection => match command_word(rest) {
                (word, rest) if abbreviates(word, "apply") => match without_selection(rest) {
                    Some(rest) => self.console(without_flags(rest)),
                    None => self.add(name, [Class::Unknown]),
                },
                _ => self.expression(name, rest),
            },
            Arguments::Applied => self.console(without_flags(rest)),
        }
    }

    fn console_or_repeat(&mut self, line: &str) -> Reading {
        if line.trim_matches(BLANKS).is_empty() {
            self.report(REPEAT)
        } else {
            self.console(line)
        }
    }

    /// A line that came out of a string, where an escape can have put a line break.
    fn built(&mut self, line: &str, read: fn(&mut Self, &str) -> Reading) -> Reading {
        let line = line.trim_end_matches('\n');
        if line.contains(is_control) {
            return Err(Unclassified::ControlCharacter);
        }
        read(self, line)
    }

    fn words(&mut self, name: &'static str, words: Option<Vec<String>>) -> Reading {
        let Some(words) = words.filter(|words| !words.iter().any(|word| word.contains('"'))) else {
            return self.add(name, [Class::Unknown]);
        };
        let words = words
            .iter()
            .map(String::as_str)
            .filter(|word| *word != "--");
        // `--name` is an option that may do anything, or a decrement.
        let (options, operands): (Vec<_>, Vec<_>) = words.partition(|word| word.starts_with("--"));
        let mut classes: Vec<_> = operands
            .iter()
            .flat_map(|word| effects(word, Syntax::Pasted))
            .collect();
        // Some commands evaluate each word, and some join them first.
        classes.extend(effects(&operands.join(" "), Syntax::Pasted));
        classes.extend(options.first().map(|_| Class::Unknown));
        self.add_once(name, classes)
    }

    /// The word after `-c` is a condition. Any other may be the location.
    fn location_words(&mut self, name: &'static str, words: Option<Vec<String>>) -> Reading {
        let Some(words) = words else {
            return self.add(name, [Class::Unknown]);
        };
        let mut classes = Vec::new();
        let mut is_condition = false;
        for word in &words {
            let evaluated = if is_condition {
                word
            } else {
                location::evaluated_part(word)
            };
            classes.extend(effects(evaluated, Syntax::Whole));
            is_condition = word == "-c";
        }
        self.add_once(name, classes)
    }

    fn info(&mut self, rest: &str) -> Reading {
        let (topic, after) = command_word(rest);
        let is_among = |topics: &str| {
            topic.len() >= 3 && topics.split(' ').any(|full| abbreviates(topic, full))
        };
        // These take a name or a pattern.
        if is_among("address args functions locals sharedlibrary sources types variables") {
            Ok(())
        } else if is_among("line scope") {
            self.whole("info", location::evaluated_part(after))
        } else if is_among("symbol") {
            self.whole("info", after)
        } else {
            self.expression("info", without_topic(rest))
        }
    }

    fn set(&mut self, name: &'static str, rest: &str) -> Reading {
        match command_word(rest) {
            (word, value) if word.len() >= 3 && abbreviates(word, "variable") => {
                self.whole(name, value)
            }
            ("arg" | "args", value) => {
                self.add(name, [Class::Run])?;
                self.add(name, needs_shell(value).then_some(Class::Shell))
            }
            // A number among a setting's values is an expression too.
            (word, value) if DISPLAY_SETTINGS.contains(&word) => self.expression(name, value),
            ("logging", value) if first_word(value).0 == "file" => {
                self.add(name, [Class::Setting, Class::Save])
            }
            (word, _)
                if PATH_SETTINGS.contains(&word)
                    || (word.len() >= 3 && abbreviates(word, "environment")) =>
            {
                self.add(name, [Class::Setting])
            }
            (word, _) if word.is_empty() || word.starts_with('$') => self.expression(name, rest),
            // Any other word is a setting if this GDB has one of that name, and a variable if not.
            (word, _) => {
                self.add(name, [Class::Setting])?;
                self.add(name, abbreviates(word, "logging").then_some(Class::Save))?;
                self.expression(name, rest)
            }
        }
    }

    fn eval(&mut self, rest: &str) -> Reading {
        let Some((format, values)) = c_string(rest) else {
            return self.add("eval", [Class::Unknown]);
        };
        self.add("eval", effects(values, Syntax::List))?;
        match format.split_once('%') {
            None => self.built(&format, Self::console),
            // The command is made at run time. What is written out still counts.
            Some((start, _)) => {
                self.add("eval", [Class::Script])?;
                if start.contains(BLANKS) {
                    self.built(&format, Self::console)
                } else {
                    Ok(())
                }
            }
        }
    }

    fn expression(&mut self, name: &'static str, text: &str) -> Reading {
        self.add(name, effects(text, Syntax::Pasted))
    }

    fn whole(&mut self, name: &'static str, text: &str) -> Reading {
        self.add(name, effects(text, Syntax::Whole))
    }

    fn add_once(&mut self, name: &'static str, mut classes: Vec<Class>) -> Reading {
        classes.sort_unstable();
        classes.dedup();
        self.add(name, classes)
    }

    fn add(&mut self, name: &'static str, classes: impl IntoIterator<Item = Class>) -> Reading {
        classes.into_iter().try_for_each(|class| {
            self.report(Command {
                name,
                class,
                writes: Writes::of(class),
                ..UNKNOWN
            })
        })
    }

    fn report(&mut self, command: Command) -> Reading {
        if self.found.len() == MAX_COMMANDS {
            return Err(Unclassified::TooMany);
        }
        self.found.push(command);
        Ok(())
    }
}
