//! `guard setup`: wraps a server's entry in a client's configuration, or lists the entries.

mod list;
mod offer;

use std::cell::OnceCell;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::ValueEnum;
use clap::builder::PossibleValue;
use serde::Serialize;

use crate::cli::{Globals, NEGATIVE_VERDICT, ask, print, print_json};
use crate::client_config::{Client, ConfigFile, Configuration, Launch, Wrapper, is_read_by_guard};
use guard_host::{self as confine, Enforce};
use guard_policy::{self as policy, Source};
use guard_types::sandbox::{Opening, Sandbox};
use guard_types::text::printable;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    client: Option<Client>,
    /// The server's name in the client's configuration; leave it out to list the servers
    server: Option<String>,
    /// The policy file
    #[arg(
        short,
        long,
        value_name = "FILE",
        group = "change",
        requires = "server"
    )]
    config: Option<PathBuf>,
    /// A built-in policy; without this or -c, one that fits the server is offered
    #[arg(long, value_name = "NAME", group = "change", requires = "server")]
    preset: Option<String>,
    /// Launch the server directly again
    #[arg(long, group = "change", requires = "server")]
    undo: bool,
    #[command(flatten)]
    confinement: crate::cli::host::ConfineFlags,
    /// The configuration file, if it is not in the client's usual place
    #[arg(long, value_name = "FILE", requires = "client")]
    file: Option<PathBuf>,
    /// Make the change without asking
    #[arg(short, long)]
    yes: bool,
    /// Only show the change
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sandbox: crate::cli::host::SandboxFlags,
}

impl ValueEnum for Client {
    fn value_variants<'a>() -> &'a [Self] {
        use Client::*;
        &[
            ClaudeCode,
            ClaudeDesktop,
            Cursor,
            Vscode,
            Codex,
            Gemini,
            Opencode,
            Copilot,
            Windsurf,
            Zed,
            Cline,
            Goose,
        ]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(match self {
            Self::ClaudeCode => "claude-code",
            Self::ClaudeDesktop => "claude-desktop",
            Self::Cursor => "cursor",
            Self::Vscode => "vscode",
            Self::Codex => "codex",
            Self::Gemini => "gemini",
            Self::Opencode => "opencode",
            Self::Copilot => "copilot",
            Self::Windsurf => "windsurf",
            Self::Zed => "zed",
            Self::Cline => "cline",
            Self::Goose => "goose",
        }))
    }
}

#[derive(Serialize)]
struct Change<'a> {
    file: &'a Path,
    /// A unified diff; empty if the entry is already as asked.
    diff: String,
    /// Present once the change is made.
    backup: Option<PathBuf>,
    /// In the first change, those to the other files that define the server.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    others: Vec<Change<'a>>,
}

pub(super) fn run(arguments: &Arguments, globals: &Globals) -> anyhow::Result<ExitCode> {
    let resolve = |file: &Path| {
        file.canonicalize()
            .with_context(|| format!("cannot read {}", file.display()))
    };
    let named = arguments.file.as_deref().map(resolve).transpose()?;
    let (named, folder) = (named.as_deref(), std::env::current_dir()?);
    let (Some(client), Some(server)) = (arguments.client, &arguments.server) else {
        return list::list(arguments, &folder, named);
    };
    let configuration = Configuration::read(client, &folder, named)?;
    let chosen = choose(&configuration, server, named, arguments.undo)?;
    let source = (!arguments.undo).then(|| offer::policy(arguments, server, &chosen));
    let (source, offer) = (source.transpose()?, OnceCell::new());
    let edits = configuration.change(server, &chosen, |file| match &source {
        None => Ok(file.unwrapped(server)?),
        Some(source) => {
            let (_, launch) = file.launch(server)?;
            let wrapper = wrapper(arguments, globals, client, server, &launch, source, &offer)?;
            check_confinable(&launch, arguments.confinement.enforce)?;
            Ok(file.wrapped(server, &wrapper)?)
        }
    })?;
    for file in configuration.candidates(server) {
        let is_chosen = chosen.iter().any(|chosen| std::ptr::eq(*chosen, file));
        if !(arguments.undo || is_chosen || file.is_guarded(server)) {
            let path = file.path().display();
            log::error!("the client may launch the entry in {path} instead, which is NOT guarded");
        }
    }
    let mut changes: Vec<_> = edits.iter().map(|(old, new)| compare(old, new)).collect();
    if !arguments.json {
        let mut lines = changes.iter().flat_map(|change| change.diff.lines());
        lines.try_for_each(|line| print(printable(&line.replace('\t', "    "))))?;
    }
    let mut verdict = ExitCode::SUCCESS;
    if changes.iter().all(|change| change.diff.is_empty()) {
        log::info!("nothing to change");
    } else if arguments.dry_run {
        log::info!("nothing was changed");
    } else if arguments.yes || ask("Make this change? [y/N]", false)? {
        for ((old, new), change) in edits.iter().zip(&mut changes) {
            if !change.diff.is_empty() {
                let backup = change.backup.insert(old.save(new)?).display();
                log::info!("changed; restart the client. The old file is {backup}");
            }
        }
    } else {
        log::warn!("nothing was changed; pass --yes to make the change");
        verdict = NEGATIVE_VERDICT.into();
    }
    let mut changes = changes.into_iter();
    if let Some(mut first) = changes.next().filter(|_| arguments.json) {
        first.others.extend(changes);
        print_json(&first)?;
    }
    Ok(verdict)
}

/// The entries to change: those that the client may launch, or else those that it hides.
fn choose<'a>(
    configuration: &'a Configuration,
    server: &str,
    named: Option<&Path>,
    undo: bool,
) -> anyhow::Result<Vec<&'a ConfigFile>> {
    let is_named = |file: &ConfigFile| named.is_none_or(|named| named == file.path());
    let (candidates, all) = (
        configuration.candidates(server),
        configuration.defining(server).collect(),
    );
    for (mut files, must_be_guarded) in [(candidates, undo), (Vec::clone(&all), undo), (all, false)]
    {
        files.retain(|file| is_named(file) && (!must_be_guarded || file.is_guarded(server)));
        if !files.is_empty() {
            return Ok(files);
        }
    }
    let has = |file: &ConfigFile| {
        let servers: Vec<_> = file.servers().collect();
        (!servers.is_empty()).then(|| format!("{} has {servers:?}", file.path().display()))
    };
    let others: Vec<_> = configuration
        .files
        .iter()
        .filter(|file| is_named(file))
        .filter_map(has)
        .collect();
    if others.is_empty() {
        bail!(
            "found no servers; run this in the folder where you start the client, or name its configuration with --file"
        );
    }
    bail!("found no server {server:?}: {}", others.join("; "))
}

fn compare<'a>(old: &'a ConfigFile, new: &ConfigFile) -> Change<'a> {
    let name = old.path().to_string_lossy();
    let lines = similar::TextDiff::from_lines(old.text(), new.text());
    Change {
        file: old.path(),
        diff: lines
            .unified_diff()
            .context_radius(1)
            .header(&name, &name)
            .to_string(),
        backup: None,
        others: Vec::new(),
    }
}

/// Paths are absolute, since a client has its own PATH and working folder.
fn wrapper(
    arguments: &Arguments,
    globals: &Globals,
    client: Client,
    server: &str,
    launch: &Launch,
    source: &Source,
    offer: &OnceCell<bool>,
) -> anyhow::Result<Wrapper> {
    let mut flags = match source {
        Source::File(file) => vec!["-c".to_owned(), absolute(file)?],
        Source::Preset(name) => vec!["--preset".to_owned(), name.clone()],
    };
    let policy = policy::load(source)?;
    let has_webhook = policy.approvals().webhook.is_some();
    let crate::cli::host::ConfineFlags { enforce, name } = &arguments.confinement;
    let name = name
        .clone()
        .unwrap_or_else(|| confine::default_name(&[server.trim_start_matches('-').into()]));
    confine::check_name(&name)?;
    flags.extend(["--name".to_owned(), name]);
    if *enforce != Enforce::Auto {
        flags.extend(["--enforce".to_owned(), enforce.name().to_owned()]);
    }
    let can_have_one = matches!(launch, Launch::Command(_)) && *enforce != Enforce::None;
    let has_one = arguments.sandbox.with(Some(&policy)).is_some();
    if has_one && *enforce == Enforce::None {
        bail!("`--enforce none` confines nothing, so it cannot keep a sandbox; leave either out");
    }
    match arguments.sandbox.asked() {
        Some(_) if !can_have_one => bail!("a server at a URL gets its sandbox from `guard adopt`"),
        Some(sandbox) => flags.extend(sandbox_flags(sandbox)?),
        None if can_have_one
            && !has_one
            && *offer.get_or_init(|| offer::wants_sandbox(arguments)) =>
        {
            flags.push("--sandbox".to_owned());
        }
        None => {}
    }
    if flags.iter().any(|flag| flag == "--sandbox") {
        offer::warn_of_downloads(launch, &flags);
    }
    if let Some(folder) = &globals.state_dir {
        flags.extend(["--state-dir".to_owned(), absolute(folder)?]);
    }
    // The guard would guess the transport from the URL's ending.
    if client.never_guesses_sse() && matches!(launch, Launch::Url(url) if url.contains("/sse")) {
        flags.extend(["--upstream-transport".to_owned(), "http".to_owned()]);
    }
    let makes_requests = has_webhook || matches!(launch, Launch::Url(_));
    let mut variables: Vec<_> = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| is_read_by_guard(name, makes_requests))
        .filter_map(|(name, value)| client.passing(name, value))
        .collect();
    variables.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(Wrapper {
        variables,
        program: absolute(&std::env::current_exe()?)?,
        flags,
    })
}

fn check_confinable(server: &Launch, enforce: Enforce) -> anyhow::Result<()> {
    match server {
        Launch::Url(_) => log::warn!(
            "a server at a URL gets the policy but no confinement, until `guard adopt` takes it under the same name",
        ),
        Launch::Command(_) if enforce == Enforce::None => {}
        Launch::Command(words) => confine::check_not_delegated(
            &words.iter().map(OsString::from).collect::<Vec<_>>(),
            enforce,
        )?,
    }
    Ok(())
}

fn sandbox_flags(sandbox: Sandbox) -> anyhow::Result<Vec<String>> {
    let openings = (sandbox.write.into_iter().map(Opening::Write))
        .chain(sandbox.read.into_iter().map(Opening::Read))
        .chain(sandbox.connect.into_iter().map(Opening::Connect));
    let mut flags = vec!["--sandbox".to_owned()];
    for opening in openings {
        let value = match opening.path() {
            Some(path) if !path.starts_with("~") => absolute(path)?,
            _ => opening.value(),
        };
        flags.extend([format!("--{}", opening.key()), value]);
    }
    for (key, value) in sandbox.limits.written() {
        flags.extend([format!("--{key}"), value]);
    }
    Ok(flags)
}

fn absolute(path: &Path) -> anyhow::Result<String> {
    let path = std::path::absolute(path)?;
    let text = path.to_str().with_context(|| {
        format!(
            "{} is not UTF-8, which a configuration needs",
            path.display()
        )
    })?;
    Ok(text.to_owned())
}
