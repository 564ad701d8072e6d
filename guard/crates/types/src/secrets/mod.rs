//! Recognises passwords, keys and tokens in text, by their shape or by the name before them.

mod variables;

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

use self::variables::Assignment;
pub use self::variables::is_word;

/// What takes the place of a secret.
pub const REDACTED: &str = "[redacted]";

/// A name that holds one of these names a secret.
const SECRET_WORDS: &str = "passw(?:or)?d|passphrase|secret|token|credential|cookie|authorization|(?:api|access|private)[_-]?key";

/// What a debugger prints before a string: its address, and perhaps a symbol.
const ADDRESS: &str = r"0x[0-9a-f]+ (?:<[ !#-~]{1,200}> )?";
/// In triple quotes, escaped quotes or plain ones. Only the first kind goes on past its line.
const STRING: &str = r#""""[^"]*"{0,3}|'''[^']*'{0,3}|\\"[^"\n]*"?|\\'[^'\n]*'?|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?"#;

/// Each group is what precedes or follows a secret, and stays.
static SECRETS: LazyLock<Option<Regex>> = LazyLock::new(|| {
    // A string, perhaps with a prefix of Python's or C's, or else a bare word.
    let value = format!(r#"(?:(?:{ADDRESS})?(?i:[bflru]{{0,2}})(?:{STRING})|[^\s&"']+)"#);
    let patterns = [
        r"(?s:-----BEGIN [A-Z ]*PRIVATE KEY-----(?:.*?-----END [A-Z ]*PRIVATE KEY-----|.*))",
        r"((?i:\bbearer|\bbasic) +)[\w.~+/=-]{8,}",
        &format!(
            r#"(?<lead>(?i:{SECRET_WORDS})\w*(?:\\?["']\]?)? *(?:== *|[=:] *)|--(?i:{SECRET_WORDS}) +|\bset +env\w* +\w*(?i:{SECRET_WORDS})\w*(?: *= *| +))(?:(?i:bearer|basic) +)?{value}"#
        ),
        r"(://[^\s/:@]*:)[^\s/@]+(@)",
        r"\b(?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-|AKIA|ASIA)[\w-]{16,}",
        r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    ];
    ascii_regex(&patterns.join("|"))
});

static SECRET_NAME: LazyLock<Option<Regex>> =
    LazyLock::new(|| ascii_regex(&format!("(?i:{SECRET_WORDS})")));

/// Unicode's word classes take milliseconds to compile, and secrets are ASCII.
fn ascii_regex(pattern: &str) -> Option<Regex> {
    let pattern = pattern
        .replace(r"[\w", "[0-9A-Za-z_")
        .replace(r"\w", "[0-9A-Za-z_]")
        .replace(r"\b", r"(?-u:\b)");
    Regex::new(&pattern).ok()
}

/// What becomes of a program's variable that only has a secret's name, as in `token = 0x1337`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variables {
    Kept,
    Redacted,
}

/// Whether whatever goes by `name` is a secret.
pub fn is_secret_name(name: &str) -> bool {
    (SECRET_NAME.as_ref()).is_none_or(|words| words.is_match(name))
}

/// `text` with [`REDACTED`] for each secret. It is borrowed only if it holds none.
pub fn redact(text: &str, variables: Variables) -> Cow<'_, str> {
    let Some(secrets) = &*SECRETS else {
        return REDACTED.to_owned().into();
    };
    let (mut redacted, mut copied, mut searched) = (String::new(), 0, 0);
    while let Some(found) = secrets.captures_at(text, searched) {
        let secret = found.get_match();
        if let Some(lead) = found.name("lead") {
            let assignment = Assignment {
                before: &text[..lead.start()],
                lead: lead.as_str(),
                value: &text[lead.end()..secret.end()],
            };
            if assignment.is_a_scope()
                || variables == Variables::Kept
                    && (assignment.is_of_the_program() || assignment.ends_a_prompt())
            {
                // The value may still hold a secret of another shape.
                searched = lead.end();
                continue;
            }
        }
        redacted.push_str(&text[copied..secret.start()]);
        found.expand("${1}${2}${3}[redacted]${4}", &mut redacted);
        (copied, searched) = (secret.end(), secret.end());
    }
    match copied {
        0 => text.into(),
        _ => (redacted + &text[copied..]).into(),
    }
}
