//! Finds the side effects of an expression, in the syntax that C, C++, Rust and Go share.
//!
//! With no symbols at hand, `(name)(x)` may be a cast or a call. Every such doubt counts as an effect.

use super::Class;

/// How a text reaches GDB's expression parser.
///
/// GDB copies a string into the program by a call to `malloc`, unless the string is an argument of
/// a convenience function or an item of a list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Syntax {
    /// As it stands, so that whatever is between single quotes is a name.
    Whole,
    /// The same, for a list such as that of `printf`.
    List,
    /// Perhaps cut into words or stripped of its quotes first.
    Pasted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token<'a> {
    /// An identifier, a number, a `$variable` or anything between single quotes.
    Name(&'a str),
    String,
    /// A `<` that touches a name. GDB may read all up to a later `>` as part of that name.
    Template,
    Operator(&'a str),
}
use Token::{Name, Operator};

/// Longest first, as GDB reads them.
const OPERATORS: [&str; 14] = [
    "(*)", "<<=", ">>=", "->", "++", "--", "<<", ">>", "<=", ">=", "==", "!=", "&&", "||",
];
const ASSIGNMENTS: [&str; 5] = ["=", "<<=", ">>=", "++", "--"];
/// C++ spells `&=`, `|=` and `^=` as words too.
const ASSIGNING_WORDS: [&str; 3] = ["and_eq", "or_eq", "xor_eq"];
/// Words that a parenthesis may follow without making a call.
const KEYWORDS: [&str; 3] = ["if", "sizeof", "_Alignof"];
/// Convenience functions that work inside the debugger. Those with no `_` are pwndbg's.
const PURE_FUNCTIONS: [&str; 26] = [
    "$_any_caller_is",
    "$_any_caller_matches",
    "$_as_string",
    "$_caller_is",
    "$_caller_matches",
    "$_cimag",
    "$_creal",
    "$_gdb_setting",
    "$_gdb_setting_str",
    "$_isvoid",
    "$_memeq",
    "$_regex",
    "$_streq",
    "$_strlen",
    "$argc",
    "$argv",
    "$base",
    "$environ",
    "$envp",
    "$fsbase",
    "$gsbase",
    "$hex2ptr",
    "$p2v",
    "$percpu",
    "$rebase",
    "$v2p",
];
const TYPE_WORDS: [&str; 26] = [
    "char",
    "const",
    "double",
    "enum",
    "float",
    "int",
    "long",
    "short",
    "signed",
    "struct",
    "union",
    "unsigned",
    "void",
    "volatile",
    "size_t",
    "ssize_t",
    "intptr_t",
    "uintptr_t",
    "int8_t",
    "int16_t",
    "int32_t",
    "int64_t",
    "uint8_t",
    "uint16_t",
    "uint32_t",
    "uint64_t",
];

/// What evaluating `text` may do besides reading, each class once.
pub(crate) fn effects(text: &str, syntax: Syntax) -> Vec<Class> {
    let Some(tokens) = tokens(text, syntax) else {
        return vec![Class::Unknown];
    };
    let mut effects = Vec::new();
    // For each open bracket, whether it holds the arguments of a pure function.
    let mut brackets = Vec::new();
    let mut in_template = false;
    let mut in_name = false;
    // A name may have swallowed brackets, so `brackets` proves nothing any more.
    let mut nesting_unknown = false;
    let branches = tokens
        .iter()
        .any(|token| matches!(token, Operator("&&" | "||" | "?") | Name("and" | "or")));
    for (position, token) in tokens.iter().enumerate() {
        let (before, rest) = tokens.split_at(position);
        let after = rest.get(1..).unwrap_or_default();
        nesting_unknown |= in_name && matches!(token, Operator(">" | ">>"));
        let effect = match *token {
            Name("$_shell") => Some(Class::Shell),
            Name("operator") => Some(Class::Call),
            Name(word) if ASSIGNING_WORDS.contains(&word) => Some(assignment("=", before, after)),
            // In `$a<b>=1` the name ends between the two characters.
            Operator(">=") if in_name => Some(Class::Write),
            Operator(operator) if ASSIGNMENTS.contains(&operator) => {
                Some(assignment(operator, before, after))
            }
            Operator("(") => {
                let pure =
                    matches!(before.last(), Some(Name(name)) if PURE_FUNCTIONS.contains(name));
                brackets.push(pure);
                (!pure && is_callable(before, in_template)).then_some(Class::Call)
            }
            // With nothing to index, this is an Objective-C message or a Rust array.
            Operator("[") => {
                brackets.push(false);
                let indexes = matches!(
                    before.last(),
                    Some(Name(_) | Operator(")" | "]" | "*" | "(*)"))
                );
                (!indexes || matches!(after, [Name(_), Name(_), ..])).then_some(Class::Call)
            }
            Operator("{") => {
                brackets.push(false);
                None
            }
            // GDB allocates in the program any array that has no address there: one in braces,
            // one made by a cast, and one made by `@` in an operand whose type alone is computed.
            Operator("@") => {
                (branches || nesting_unknown || !brackets.is_empty()).then_some(Class::Call)
            }
            Operator(closer @ (")" | "]" | "}")) => {
                brackets.pop();
                let makes_array = match closer {
                    "}" => !ends_in_type(before, "{"),
                    ")" => before.last() == Some(&Operator("]")) && ends_in_type(before, "("),
                    _ => false,
                };
                makes_array.then_some(Class::Call)
            }
            Operator("<") => {
                in_template = true;
                None
            }
            Token::Template => {
                (in_template, in_name) = (true, true);
                None
            }
            Token::String => {
                let stays_inside = brackets.last().copied().unwrap_or(syntax == Syntax::List)
                    && !nesting_unknown
                    && matches!(before.last(), None | Some(Operator("(" | ",")))
                    && matches!(after.first(), None | Some(Operator(")" | ",")));
                (!stays_inside).then_some(Class::Call)
            }
            _ => None,
        };
        effects.extend(effect.filter(|effect| !effects.contains(effect)));
    }
    effects
}

/// Only an assignment that starts with a bare `$name` is known to leave memory alone.
fn assignment(operator: &str, before: &[Token], after: &[Token]) -> Class {
    let assigned = match (operator, before, after) {
        ("++" | "--", [Name(name)], []) | ("++" | "--", [], [Name(name)]) => name,
        ("=" | "<<=" | ">>=", [Name(name)], _) => name,
        (
            "=",
            [
                Name(name),
                Operator("+" | "-" | "*" | "/" | "%" | "&" | "|" | "^"),
            ],
            _,
        ) => name,
        _ => return Class::Write,
    };
    if assigned.starts_with('$') {
        Class::Register
    } else {
        Class::Write
    }
}

/// Whether a parenthesis after `before` could open the arguments of a call.
fn is_callable(before: &[Token], in_template: bool) -> bool {
    match before {
        [.., Name(name)] => !KEYWORDS.contains(name),
        [inside @ .., Operator(")")] => !ends_in_type(inside, "("),
        [.., Operator(">" | ">>")] => in_template,
        [.., Operator("]") | Token::String] => true,
        _ => false,
    }
}

/// Whether the tokens since the last `opener` can only be a type.
fn ends_in_type(tokens: &[Token], opener: &str) -> bool {
    let mut inside = tokens;
    // An array's length, as in `{char[8]}`.
    while let [rest @ .., Operator("["), Name(_), Operator("]")] = inside {
        inside = rest;
    }
    let mut pointer = false;
    while let [rest @ .., Operator("*")] = inside {
        (inside, pointer) = (rest, true);
    }
    let mut first = None;
    while let [rest @ .., Name(name)] = inside {
        (inside, first) = (rest, Some(name));
    }
    inside.last() == Some(&Operator(opener))
        && first.is_some_and(|name| pointer || TYPE_WORDS.contains(name))
}

/// `None` for text that some language may read in another way than this does.
pub(crate) fn tokens(mut text: &str, syntax: Syntax) -> Option<Vec<Token<'_>>> {
    let is_name = |c: char| c.is_alphanumeric() || matches!(c, '_' | '$');
    let mut tokens = Vec::new();
    loop {
        let touches_name =
            matches!(tokens.last(), Some(Name(_))) && !text.starts_with(super::words::BLANKS);
        text = text.trim_start_matches(super::words::BLANKS);
        let Some(first) = text.chars().next() else {
            return Some(tokens);
        };
        let length = match first {
            '"' => string_length(text)?,
            '\'' => quoted_name_length(text, syntax)?,
            _ if is_name(first) => text.find(|c| !is_name(c)).unwrap_or(text.len()),
            _ if "+-*/%&|^~!<>=?:,.@()[]{}".contains(first) => OPERATORS
                .iter()
                .find(|operator| text.starts_with(**operator))
                .map_or(1, |operator| operator.len()),
            _ => return None,
        };
        let (token, rest) = text.split_at_checked(length)?;
        tokens.push(match first {
            '"' => Token::String,
            _ if first == '\'' || is_name(first) => Name(token),
            _ if touches_name && token == "<" => Token::Template,
            _ => Operator(token),
        });
        text = rest;
    }
}

/// Languages differ on whether a backslash escapes a quote, so none may precede one.
fn string_length(text: &str) -> Option<usize> {
    let (inside, _) = text.get(1..)?.split_once('"')?;
    (!inside.ends_with('\\')).then_some(inside.len() + 2)
}

/// The length of a character or of a name in single quotes.
fn quoted_name_length(text: &str, syntax: Syntax) -> Option<usize> {
    let (inside, _) = text.get(1..)?.split_once('\'')?;
    let harmless = match inside.as_bytes() {
        [character] => !b"\"\\".contains(character),
        [b'\\', escape @ ..] => !escape.is_empty() && escape.iter().all(u8::is_ascii_alphanumeric),
        _ if syntax == Syntax::Pasted => is_inert(inside),
        // ` -- ` ends a command's options. Ada assigns with `:=`, and its `'` opens no quotation.
        _ => !inside.contains(['"', '\\']) && !inside.contains(" --") && !inside.contains(":="),
    };
    harmless.then_some(inside.len() + 2)
}

/// Whether a name would have no effect even with its quotes gone. `f(int)` is a name, not a call.
fn is_inert(name: &str) -> bool {
    let signature = (name.strip_suffix(')')).and_then(|rest| rest.split_once('('));
    let (name, parameters) = signature.unwrap_or((name, "void"));
    let mut types = parameters.split([' ', ',', '*', '&']);
    !name.contains("--")
        && (name.chars()).all(|c| c.is_alphanumeric() || "_-./:@<>,*~ ".contains(c))
        && types
            .next()
            .is_some_and(|first| TYPE_WORDS.contains(&first))
        && types.all(|word| word.is_empty() || TYPE_WORDS.contains(&word))
}

/// Whether each string is one inert word alone in parentheses, as in `$base("libc.so.6")`.
/// Pasted between a server's own quotes, such a string makes a syntax error and nothing worse.
pub(super) fn has_only_plain_strings(text: &str) -> bool {
    let pieces: Vec<_> = text.split('"').collect();
    let is_plain = |around: &[&str]| {
        let name = around[1].replace("libstdc++", "libstdc");
        around[0].ends_with('(')
            && around[2].starts_with(')')
            && !name.contains([' ', '('])
            && is_inert(&name)
    };
    pieces.len() % 2 == 1 && pieces.windows(3).step_by(2).all(is_plain)
}
