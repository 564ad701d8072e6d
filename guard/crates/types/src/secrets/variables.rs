//! Tells a program's variable from a secret, where both are spelt `token=…`.

/// How far back along its line a name's context is looked for, in bytes.
const MAX_CONTEXT: usize = 256;
const QUOTES: [char; 2] = ['"', '\''];
/// The digits of a 64-bit word. A key in hex is longer.
const MAX_WORD_DIGITS: usize = 16;

/// GDB's commands whose arguments are expressions of the program.
const EVALUATING: &str = "-break-condition -break-insert -data-evaluate-expression awatch b break \
                          call cond condition display output p print rwatch tbreak watch";

/// A name that may be a secret's, and the value after it.
pub(super) struct Assignment<'a> {
    /// All the text before the secret word.
    pub before: &'a str,
    /// From the secret word up to the value, as in `token = `.
    pub lead: &'a str,
    pub value: &'a str,
}

impl Assignment<'_> {
    /// Whether the value is code or a number of the program's. A quoted one never is.
    pub fn is_of_the_program(&self) -> bool {
        let line = self.line().trim_end_matches(is_in_name);
        let is_option = line.ends_with(['-', '?', '&']);
        if is_option
            || self.is_long()
            || !self.lead.trim_end().ends_with('=')
            || self.value.contains(QUOTES)
        {
            return false;
        }
        // A command can stand in a string, as in `gdb.execute("p token=1")`.
        let outside_quotes = line.strip_suffix(QUOTES).filter(|it| it.ends_with(' '));
        let statement = line.rsplit(QUOTES).next().unwrap_or(line);
        let sets_environment = |word| matches!(word, "env" | "environment" | "export");
        if self.lead.starts_with("set ") || statement.split(' ').any(sets_environment) {
            return false;
        }
        if evaluates(statement) || outside_quotes.is_some_and(is_machine_command) {
            return true;
        }
        let is_in_capitals = !self.lead.contains(char::is_lowercase);
        let is_spaced = self.lead.ends_with(" = ");
        let is_comparison = self.lead.ends_with(" == ");
        is_comparison
            || !is_in_capitals && (is_word(self.value) || is_spaced && is_call(self.value))
    }

    /// Whether the quote that starts the value ends a string, as in `send("password: ", data)`.
    pub fn ends_a_prompt(&self) -> bool {
        let mut value = self.value.chars();
        let Some(quote) = value.next().filter(|first| QUOTES.contains(first)) else {
            return false;
        };
        let opened = self.line().matches(quote).count() + self.lead.matches(quote).count();
        opened % 2 == 1
            && (value.next()).is_none_or(|next| next.is_whitespace() || ",)]}".contains(next))
    }

    /// Whether it is a name of C++ or Rust, as in `Tokenizer::next`.
    pub fn is_a_scope(&self) -> bool {
        self.lead.ends_with(':') && self.value.starts_with(':') && !self.is_long()
    }

    /// A value that stays is searched again, so keeping a long one would make the work quadratic.
    fn is_long(&self) -> bool {
        self.value.len() > MAX_CONTEXT
    }

    /// The line up to the secret word, or as much of it as is looked at.
    fn line(&self) -> &str {
        let start = self.before.len().saturating_sub(MAX_CONTEXT);
        let near = &self.before[self.before.ceil_char_boundary(start)..];
        near.rsplit('\n').next().unwrap_or(near)
    }
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn is_machine_command(line: &str) -> bool {
    line.trim_start_matches(|c: char| c.is_ascii_digit())
        .starts_with('-')
        && !line.contains(QUOTES)
        && evaluates(line)
}

/// Whether GDB reads what follows `start` as an expression.
fn evaluates(start: &str) -> bool {
    let start = start
        .trim_start()
        .trim_start_matches(|c: char| c.is_ascii_digit());
    match start.split_once([' ', '/']) {
        Some(("set" | "-gdb-set", rest)) => {
            rest.starts_with(['$', '*', '{'])
                || matches!(rest.split_once(' '), Some(("var" | "variable", _)))
        }
        Some((command, _)) => EVALUATING.split(' ').any(|known| known == command),
        None => false,
    }
}

/// Whether it is a machine word in hex, which punctuation may follow.
pub fn is_word(value: &str) -> bool {
    let number = value.trim_end_matches([',', ';', ':', ')']);
    number.strip_prefix("0x").is_some_and(|digits| {
        digits.len() <= MAX_WORD_DIGITS && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
    })
}

/// Whether it starts as `u64(…)`, `io.recv(…)` or `leak[…]` does.
fn is_call(value: &str) -> bool {
    let rest = value.trim_start_matches(|c| is_in_name(c) || c == '.');
    rest.len() < value.len() && rest.starts_with(['(', '['])
}
