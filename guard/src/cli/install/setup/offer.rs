//! What `guard setup` offers where the command line leaves it open: a preset, and the sandbox.

use std::path::Path;

use anyhow::bail;

use super::Arguments;
use crate::cli::ask;
use crate::client_config::{ConfigFile, Launch};
use guard_policy::{Source, presets};

/// The policy that the command line names, or else the server's preset if the user accepts it.
///
/// `--yes` accepts no preset, and none is offered in place of the policy of a guarded entry.
pub(super) fn policy(
    arguments: &Arguments,
    server: &str,
    entries: &[&ConfigFile],
) -> anyhow::Result<Source> {
    match (&arguments.config, &arguments.preset) {
        (Some(file), _) => return Ok(Source::File(file.clone())),
        (_, Some(name)) => return Ok(Source::Preset(name.clone())),
        _ => {}
    }
    let remedy = "name a policy with --preset or -c, or pass --undo";
    let mut found = entries.iter().map(|file| file.preset(server));
    let first = found.next().flatten();
    let Some(preset) = first.filter(|_| found.all(|other| other == first)) else {
        bail!(remedy);
    };
    let twin = format!("{preset}-readonly");
    let stricter = match presets::NAMES.contains(&&*twin) {
        true => format!(" (--preset {twin} allows less)"),
        false => String::new(),
    };
    let question = format!("The preset {preset} seems to fit this server{stricter}. Use it? [Y/n]");
    if !(may_ask(arguments) && ask(&question, true)?) {
        bail!("{remedy}. This server seems to fit `--preset {preset} --sandbox`{stricter}");
    }
    Ok(Source::Preset(preset.to_owned()))
}

/// Asks, where there is someone to ask.
pub(super) fn wants_sandbox(arguments: &Arguments) -> bool {
    let question =
        "Run the server in a sandbox, which closes the home folder and the network? [Y/n]";
    let wanted = may_ask(arguments) && ask(question, true).unwrap_or(false);
    if !wanted {
        log::warn!("files and the network stay open to the server; --sandbox closes them");
    }
    wanted
}

/// A server that is fetched as it starts would fail in the client, where few see the cause.
pub(super) fn warn_of_downloads(launch: &Launch, flags: &[String]) {
    let Launch::Command(words) = launch else {
        return;
    };
    let runs = |name| {
        words
            .first()
            .is_some_and(|program| Path::new(program).ends_with(name))
    };
    let downloads =
        runs("uvx") || runs("npx") && words.iter().any(|word| word.ends_with("@latest"));
    if downloads && !flags.iter().any(|flag| flag == "--connect") {
        log::warn!(
            "this command downloads the server when it starts, which the sandbox prevents; install the server and name its program, or open its registry with --connect"
        );
    }
}

fn may_ask(arguments: &Arguments) -> bool {
    !arguments.yes && !arguments.dry_run
}
