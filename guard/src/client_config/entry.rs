//! One server's entry, in any syntax, with the place of each part in the text.

use std::ops::Range;

use super::Problem;
use super::clients::Variable;

pub(super) struct ServerEntry {
    pub name: String,
    pub dialect: &'static Dialect,
    pub layout: Layout,
    pub members: Vec<Member>,
}

/// The keys and the words of one client's entries.
pub(super) struct Dialect {
    pub command: &'static str,
    /// `None` where the command is one list, of the program and its arguments.
    pub args: Option<&'static str>,
    /// Any one of these holds a URL. The first is the usual one.
    pub urls: &'static [&'static str],
    /// Any one of these holds the variables. The first is the usual one.
    pub environments: &'static [&'static str],
    /// Each of these names the transport.
    pub types: &'static [&'static str],
    pub stdio_type: &'static str,
    pub http_type: &'static str,
    /// The transport of a URL whose entry names none.
    pub default_type: &'static str,
}

impl Dialect {
    /// The key of the list that ends with the server's arguments.
    pub fn list(&self) -> &'static str {
        self.args.unwrap_or(self.command)
    }

    /// The key that leads an entry for `launch`, the name of its transport, and its words.
    pub fn spell<'a>(&self, launch: &'a Launch, url_key: &'a str) -> (&'a str, &str, &'a [String]) {
        match launch {
            Launch::Command(words) => (self.command, self.stdio_type, words),
            Launch::Url(url) => (url_key, self.http_type, std::slice::from_ref(url)),
        }
    }

    pub fn misshapen(&self) -> Problem {
        let (url, command) = (self.urls.join("` or `"), self.command);
        Problem::Shape(match self.args {
            Some(args) => {
                format!("one `{url}`, or a `{command}` and a list of strings as `{args}`")
            }
            None => format!("one `{url}`, or a list of strings as `{command}`"),
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Layout {
    Json,
    /// TOML between braces.
    Inline,
    /// TOML with one key a line.
    Table,
    Yaml,
}

pub(super) struct Member {
    pub key: String,
    pub key_at: Range<usize>,
    pub value: Value,
    pub value_at: Range<usize>,
}

pub(super) enum Value {
    Text(String),
    Texts(Vec<(String, Range<usize>)>),
    Table(Vec<Member>),
    /// False or null.
    Off,
    Other,
}

impl Value {
    pub fn is_unset(&self) -> bool {
        match self {
            Self::Texts(items) => items.is_empty(),
            Self::Table(members) => members.is_empty(),
            other => matches!(other, Self::Off),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Edit<'a> {
    Launch {
        wanted: &'a Launch,
        /// Which of the dialect's keys a URL gets.
        url_key: &'a str,
    },
    Add(&'a Variable),
    Remove(&'a Variable),
}

/// How a client reaches a server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Launch {
    /// The program, then its arguments.
    Command(Vec<String>),
    Url(String),
}

impl ServerEntry {
    pub fn member(&self, key: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.key == key)
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        match &self.member(key)?.value {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn list(&self, key: &str) -> Result<&[(String, Range<usize>)], Problem> {
        match self.member(key).map(|member| &member.value) {
            None => Ok(&[]),
            Some(Value::Texts(arguments)) => Ok(arguments),
            Some(_) => Err(self.dialect.misshapen()),
        }
    }

    pub fn is_toml(&self) -> bool {
        matches!(self.layout, Layout::Inline | Layout::Table)
    }

    /// The members that have one of `keys`.
    pub fn among(&self, keys: &'static [&str]) -> impl Iterator<Item = &Member> {
        (self.members.iter()).filter(|member| keys.contains(&&*member.key))
    }

    pub fn url(&self) -> Option<&str> {
        self.dialect.urls.iter().find_map(|key| self.text(key))
    }

    /// The member that holds the command or the URL.
    pub fn lead(&self) -> Option<&Member> {
        (self.member(self.dialect.command)).or_else(|| self.among(self.dialect.urls).next())
    }

    /// The key that holds the entry's variables, or would.
    pub fn environment_key(&self) -> &str {
        let keys = self.dialect.environments;
        self.among(keys).next().map_or(keys[0], |held| &held.key)
    }

    pub fn environment(&self) -> &[Member] {
        match self
            .member(self.environment_key())
            .map(|member| &member.value)
        {
            Some(Value::Table(members)) => members,
            _ => &[],
        }
    }

    pub fn variables(&self) -> impl Iterator<Item = Variable> {
        let named = self.list("env_vars").unwrap_or_default().iter();
        let set = self.environment().iter().map(|member| match &member.value {
            Value::Text(value) => (&member.key, Some(value.clone())),
            _ => (&member.key, Some(String::new())),
        });
        let all = named.map(|(name, _)| (name, None)).chain(set);
        all.map(|(name, value)| Variable {
            name: name.clone(),
            value,
        })
    }

    pub fn launch(&self) -> Result<Launch, Problem> {
        // Clients differ on which of two equal keys counts.
        let count = |key: &str| {
            self.members
                .iter()
                .filter(|member| member.key == key)
                .count()
        };
        let dialect = self.dialect;
        let keys = [
            &[dialect.command, dialect.list()],
            dialect.urls,
            dialect.types,
        ];
        if keys.concat().into_iter().any(|key| count(key) > 1)
            || self.among(dialect.environments).count() > 1
        {
            return Err(Problem::Repeated);
        }
        let program = dialect.args.and_then(|_| self.text(dialect.command));
        let listed = self.list(dialect.list())?.iter().map(|(word, _)| &**word);
        let words: Vec<_> = program
            .into_iter()
            .chain(listed)
            .map(String::from)
            .collect();
        let has_program = program.is_some() || dialect.args.is_none() && !words.is_empty();
        let is_plain =
            self.member(dialect.list()).is_none() && self.among(dialect.urls).count() == 1;
        match (has_program, self.url()) {
            (true, None) => Ok(Launch::Command(words)),
            (false, Some(url)) if is_plain => Ok(Launch::Url(url.to_owned())),
            _ => Err(dialect.misshapen()),
        }
    }
}

/// How many words at the end of a list stay when it becomes `new`.
pub(super) fn common_end(old: &[(String, Range<usize>)], new: &[String]) -> usize {
    let pairs = old.iter().rev().zip(new.iter().rev());
    pairs.take_while(|((old, _), new)| old == *new).count()
}
