//! `guard setup` without a server: lists the entries, and says which have a preset.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::ValueEnum;
use serde::Serialize;

use super::Arguments;
use crate::cli::{print, print_json};
use crate::client_config::{Client, Configuration, Protection};
use guard_types::text::printable;

#[derive(Serialize)]
struct Listed {
    client: String,
    file: PathBuf,
    server: String,
    guarded: bool,
    /// For an unguarded server that is recognised.
    #[serde(skip_serializing_if = "Option::is_none")]
    preset: Option<&'static str>,
    #[serde(skip)]
    protection: Protection,
}

/// The word for it, and how much it leaves open.
fn state(protection: Protection) -> (&'static str, u8) {
    match protection {
        Protection::Unused => ("unused", 0),
        Protection::Guarded => ("guarded", 1),
        Protection::Partly => ("partly", 2),
        Protection::Direct => ("direct", 3),
    }
}

/// A file that cannot be read fails the command, but only after the other clients are listed.
pub(super) fn list(
    arguments: &Arguments,
    folder: &Path,
    named: Option<&Path>,
) -> anyhow::Result<ExitCode> {
    let is_chosen = |client: &&Client| arguments.client.is_none_or(|chosen| chosen == **client);
    let (mut listed, mut seen) = (Vec::<Listed>::new(), HashMap::new());
    let mut unread = Vec::new();
    for &client in Client::value_variants().iter().filter(is_chosen) {
        let read = Configuration::read(client, folder, named);
        let Ok(configuration) = read.map_err(|error| unread.push(error)) else {
            continue;
        };
        for file in &configuration.files {
            let is_wanted = named.is_none_or(|named| named == file.path());
            for server in file.servers().filter(|_| is_wanted) {
                let protection = configuration.protection(file, server);
                let row = Listed {
                    client: spelling(&client),
                    file: file.path().to_owned(),
                    server: server.to_owned(),
                    guarded: protection == Protection::Guarded,
                    preset: (file.preset(server)).filter(|_| protection == Protection::Direct),
                    protection,
                };
                // Several clients read .mcp.json. It is listed for the one that leaves most open.
                let entry = (row.file.clone(), file.keys().to_vec(), row.server.clone());
                let place = *seen.entry(entry).or_insert(listed.len());
                match listed.get_mut(place) {
                    Some(known) if state(known.protection).1 < state(protection).1 => *known = row,
                    Some(_) => {}
                    None => listed.push(row),
                }
            }
        }
    }
    if arguments.json {
        print_json(&listed)?;
    } else if listed.is_empty() && unread.is_empty() {
        log::info!("found no servers in this folder's or this user's client configurations");
    } else {
        for Listed {
            client,
            file,
            server,
            protection,
            ..
        } in &listed
        {
            print(format_args!(
                "{client:<15} {:<20} {:<8} {}",
                printable(server),
                state(*protection).0,
                file.display()
            ))?;
        }
        suggest(&listed);
    }
    let first = (!unread.is_empty()).then(|| unread.remove(0));
    unread.iter().for_each(|error| log::error!("{error}"));
    first.map_or(Ok(ExitCode::SUCCESS), |error| Err(error.into()))
}

fn suggest(listed: &[Listed]) {
    let recognised = listed
        .iter()
        .filter_map(|it| Some((&it.client, &it.server, it.preset?)));
    for (client, server, preset) in recognised.collect::<BTreeSet<_>>() {
        // The name is from a file that a stranger may have written, and this line gets pasted.
        let is_plain = server.starts_with(|c: char| c.is_ascii_alphanumeric())
            && (server.chars()).all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let word = if is_plain { server } else { "NAME" };
        let server = printable(server);
        log::info!(
            "the preset {preset} fits {server}; to guard it, run: guard setup {client} {word}"
        );
    }
}

fn spelling(choice: &impl ValueEnum) -> String {
    choice
        .to_possible_value()
        .map(|value| value.get_name().to_owned())
        .unwrap_or_default()
}
