//! Finds the side effects of an expression that LLDB hands to Clang.
//!
//! Clang takes all of C++, statements included, where GDB takes only expressions. So the text must
//! first keep to the syntax that the two share, and the GDB rule's reading then holds for it.

use crate::gdb::Class;
use crate::gdb::expression::{self as shared, Syntax, Token};

/// Comments, digraphs, trigraphs, blocks and Objective-C's literals.
const FOREIGN_MARKS: [&str; 10] = ["/*", "//", "<:", ":>", "<%", "%>", "%:", "??", "{", "@"];
/// Words that run code with no parenthesis, or that start a statement.
const FOREIGN_WORDS: &str = "__asm __asm__ asm co_await co_return co_yield delete do for goto if \
                             new return switch throw typedef using while";
/// The words that may stand before a name without declaring it.
const PREFIXES: &str = "class const enum long short signed sizeof struct union unsigned volatile";

/// What evaluating `text` may do besides reading. A class may come more than once.
pub(super) fn effects(text: &str) -> Vec<Class> {
    let Some(tokens) = shared::tokens(text, Syntax::Whole).filter(|it| is_shared(text, it)) else {
        return unread(text);
    };
    let mut effects = shared::effects(text, Syntax::Whole);
    // GDB's convenience functions mean nothing here, and a string is placed in the program.
    let is_call = |pair: &[Token]| matches!(pair, [Token::Name(name), Token::Operator("(")] if name.starts_with('$'));
    if tokens.contains(&Token::String) || tokens.windows(2).any(is_call) {
        effects.push(Class::Call);
    }
    // A result such as `$0` still refers to the object that it came from.
    let is_result = |token: &Token| matches!(token, Token::Name(name) if starts_with_digit(name.strip_prefix('$')));
    if effects.contains(&Class::Register) && tokens.iter().take(2).any(is_result) {
        effects.retain(|class| *class != Class::Register);
        effects.push(Class::Write);
    }
    effects
}

/// The same where LLDB applies Clang's corrections whatever its settings say. If `head` is a
/// function, they turn `head->next` into `head()->next`.
pub(super) fn corrected_effects(text: &str) -> Vec<Class> {
    let tokens = shared::tokens(text, Syntax::Whole).unwrap_or_default();
    let takes_member = |pair: &[Token]| match pair {
        [Token::Name(name), Token::Operator(".")] => !starts_with_digit(Some(name)),
        [_, Token::Operator("." | "->")] => true,
        _ => false,
    };
    let call = tokens.windows(2).any(takes_member).then_some(Class::Call);
    effects(text).into_iter().chain(call).collect()
}

fn starts_with_digit(name: Option<&str>) -> bool {
    name.is_some_and(|name| name.starts_with(|c: char| c.is_ascii_digit()))
}

/// The classes of a text that may be evaluated and cannot be read. What looks like an assignment
/// is a write, so that it is charged.
pub(super) fn unread(text: &str) -> Vec<Class> {
    let marks = ["=", "++", "--", "_eq"];
    let assigns = marks.iter().any(|mark| text.contains(mark));
    let write = assigns.then_some(Class::Write);
    write.into_iter().chain([Class::Unknown]).collect()
}

fn is_shared(text: &str, tokens: &[Token]) -> bool {
    let is_among = |words: &str, name: &str| words.split(' ').any(|word| word == name);
    let is_foreign = |token: &Token| match token {
        // More than one character in quotes may be digit separators, as in `1'0 + f() + 1'0`.
        Token::Name(name) if name.starts_with('\'') => name.len() != 3 && !name.starts_with("'\\"),
        Token::Name(name) => is_among(FOREIGN_WORDS, name),
        _ => false,
    };
    let declares = |pair: &[Token]| match pair {
        [Token::Name(first), Token::Name(second)] => {
            !is_among(PREFIXES, first) && !is_among(PREFIXES, second)
        }
        _ => false,
    };
    text.is_ascii()
        && !FOREIGN_MARKS.iter().any(|mark| text.contains(mark))
        && !tokens.iter().any(is_foreign)
        && !tokens.windows(2).any(declares)
        && !may_declare(tokens)
}

/// A declaration runs a constructor: `struct T a`, `T<int> a` or `T *a, b`. What is in brackets
/// cannot be one.
fn may_declare(tokens: &[Token]) -> bool {
    let (mut depth, mut in_template) = (0_usize, false);
    tokens.windows(2).any(|pair| {
        match pair.first() {
            Some(Token::Operator("(" | "[")) => depth += 1,
            Some(Token::Operator(")" | "]")) => depth = depth.saturating_sub(1),
            Some(Token::Template | Token::Operator("<")) => in_template = true,
            _ => {}
        }
        depth == 0
            && match pair {
                [Token::Name(first), Token::Name(_)] => *first != "sizeof",
                [Token::Operator(">" | ">>"), Token::Name(_)] => in_template,
                [Token::Operator(","), _] => true,
                _ => false,
            }
    })
}
