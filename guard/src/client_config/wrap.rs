//! What a guarded entry looks like, and which entries the guard can stand in front of.

use std::path::Path;

use super::Problem;
use super::clients::Variable;
use super::entry::{Launch, Layout, Member, ServerEntry};

/// Holds a URL that may be a secret, since every user can read a command line.
const URL_VARIABLE: &str = "GUARD_UPSTREAM_URL";

/// Whether `guard run` reads the variable. Some matter only if it `makes_requests` over HTTP.
pub fn is_read_by_guard(name: &str, makes_requests: bool) -> bool {
    let is_for_requests = matches!(
        &*name.to_ascii_uppercase(),
        "HTTP_PROXY" | "HTTPS_PROXY" | "ALL_PROXY" | "NO_PROXY" | "SSL_CERT_FILE" | "SSL_CERT_DIR"
    );
    let is_plain = name
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    name.starts_with("GUARD_") && is_plain
        || matches!(name, "XDG_STATE_HOME" | "XDG_CONFIG_HOME")
        || makes_requests && is_for_requests
}

/// The guard's part of a wrapped entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wrapper {
    pub program: String,
    /// What stands between `run` and the server.
    pub flags: Vec<String>,
    pub variables: Vec<Variable>,
}

impl Wrapper {
    /// The command line that runs `server` behind the guard, and the variables that it needs.
    pub(super) fn around(&self, server: &Launch) -> (Launch, Vec<Variable>) {
        let mut words = vec![self.program.clone(), "run".to_owned()];
        words.extend_from_slice(&self.flags);
        let mut variables = self.variables.clone();
        match server {
            Launch::Command(command) => {
                words.extend(["--".to_owned()].iter().chain(command).cloned())
            }
            Launch::Url(url) if is_public(url) => words.extend(["--upstream".into(), url.clone()]),
            Launch::Url(url) => {
                words.extend(["--upstream".into(), format!("env:{URL_VARIABLE}")]);
                let (name, value) = (URL_VARIABLE.to_owned(), Some(url.clone()));
                variables.push(Variable { name, value });
            }
        }
        (Launch::Command(words), variables)
    }

    /// Flags that say how to reach the server would be lost with the rest of the wrapper.
    pub(super) fn check_replaceable(&self, server: &Launch) -> Result<(), Problem> {
        let reaches = |flag: &String| {
            let name = flag.split('=').next();
            matches!(name, Some("--upstream" | "--upstream-ca" | "--header"))
        };
        match (self.flags.iter().any(reaches), server) {
            (true, _) => Err(Problem::Handwritten),
            (_, Launch::Url(url)) if url.starts_with('@') || url.starts_with("env:") => {
                Err(Problem::Handwritten)
            }
            _ => Ok(()),
        }
    }

    /// The inverse of [`Self::around`]. `None` where `entry` does not run the guard.
    pub(super) fn split(entry: &ServerEntry) -> Option<(Self, Launch)> {
        let Launch::Command(words) = entry.launch().ok()? else {
            return None;
        };
        let [program, run, rest @ ..] = words.as_slice() else {
            return None;
        };
        let is_this_program = std::env::current_exe().is_ok_and(|this| this == Path::new(program));
        if run != "run" || !(Path::new(program).ends_with("guard") || is_this_program) {
            return None;
        }
        let (flags, server) = match (rest.iter().position(|word| word == "--"), rest) {
            (Some(end), _) => (
                rest.get(..end)?,
                Launch::Command(rest.get(end + 1..)?.to_vec()),
            ),
            (None, [flags @ .., flag, url]) if flag == "--upstream" => {
                let name = url.strip_prefix("env:");
                let held = entry.variables().find(|held| Some(&*held.name) == name);
                let url = held.and_then(|held| held.value).unwrap_or(url.clone());
                (flags, Launch::Url(url))
            }
            _ => return None,
        };
        let is_own =
            |held: &Variable| is_read_by_guard(&held.name, true) && held.name != URL_VARIABLE;
        let wrapper = Self {
            program: program.clone(),
            flags: flags.to_vec(),
            variables: entry.variables().filter(is_own).collect(),
        };
        Some((wrapper, server))
    }
}

/// A user, a query, a client's variable or an unusual path may each hold a secret.
fn is_public(url: &str) -> bool {
    let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
    let path = rest.split_once('/').map_or("", |(_, path)| path);
    !url.contains(['@', '?', '#', '$', '{'])
        && matches!(path.trim_end_matches('/'), "" | "mcp" | "sse")
}

/// Whether a key is about authenticating to a URL. Clients keep adding such keys.
fn is_credential(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    ["auth", "header", "token", "scopes", "oidc", "client_"]
        .iter()
        .any(|word| key.contains(word))
}

/// Says why the guard cannot stand in for the client on this entry.
pub(super) fn check_wrappable(entry: &ServerEntry, launch: &Launch) -> Result<(), Problem> {
    let url = match launch {
        Launch::Url(url) => url.to_ascii_lowercase(),
        Launch::Command(words) => {
            let is_line = |program: &String| {
                program.contains(' ') && !program.contains("${") && !Path::new(program).is_file()
            };
            return match words.first().is_some_and(is_line) {
                true => Err(Problem::CommandLine(entry.dialect.list())),
                false => Ok(()),
            };
        }
    };
    let dialect = entry.dialect;
    let kind = dialect.types.iter().find_map(|key| entry.text(key));
    let kind = kind.unwrap_or(dialect.default_type).to_ascii_lowercase();
    if kind == "sse" {
        return Err(Problem::Sse);
    }
    let starts = ["http://", "https://", "$", "{env:", "{file:"];
    if !(kind.ends_with("http") || kind == dialect.http_type)
        || !starts.iter().any(|start| url.starts_with(start))
        || entry.text("socket").is_some()
    {
        return Err(Problem::Transport);
    }
    // Goose fills in the variables of a URL, but not those of another variable's value.
    if entry.layout == Layout::Yaml && url.contains('$') {
        return Err(Problem::Unexpanded);
    }
    for Member { key, value, .. } in entry
        .members
        .iter()
        .filter(|member| is_credential(&member.key))
    {
        if !value.is_unset() {
            return Err(Problem::Credentials(key.clone()));
        } else if entry.is_toml() {
            return Err(Problem::Misplaced(key.clone()));
        }
    }
    Ok(())
}

/// Codex cannot load its configuration at all if a URL's entry has a command's keys.
pub(super) fn check_unwrapped(entry: &ServerEntry) -> Result<(), Problem> {
    let is_strict = entry.is_toml() && entry.member("url").is_some();
    let mut keys = ["env", "env_vars", "cwd"].into_iter();
    match keys.find(|key| is_strict && entry.member(key).is_some()) {
        Some(key) => Err(Problem::Misplaced(key.to_owned())),
        None => Ok(()),
    }
}

/// Whether, of two entries that a client merges, one supplies part of how the other is launched.
pub(super) fn depend_on_each_other(upper: &ServerEntry, lower: &ServerEntry) -> bool {
    let has = |entry: &ServerEntry, key| entry.member(key).is_some();
    let launches = |entry: &ServerEntry| entry.lead().is_some();
    let signs_in = |entry: &ServerEntry| {
        entry
            .members
            .iter()
            .any(|member| is_credential(&member.key))
    };
    let mut lists = upper.dialect.args.into_iter().chain(["env_vars"]);
    match launches(upper) {
        true => {
            let is_inherited = |key| !has(upper, key) && lower.list(key) != Ok(&[]);
            let differ = launches(lower) && upper.url().is_some() != lower.url().is_some();
            lists.any(is_inherited) || differ || signs_in(lower)
        }
        false => lists.any(|key| has(upper, key)) || signs_in(upper),
    }
}
