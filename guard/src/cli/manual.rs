//! The manual's commands parse, its links lead somewhere, and it leaves no command out.

use std::path::{Path, PathBuf};

use clap::{CommandFactory, Parser};

use super::Cli;

fn pages() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let folders = ["", "docs", "docs/guides"].map(|folder| root.join(folder));
    let files = folders
        .iter()
        .flat_map(|folder| folder.read_dir().unwrap())
        .map(|entry| entry.unwrap().path());
    let pages = files.filter(|path| path.extension().is_some_and(|ending| ending == "md"));
    pages
        .map(|path| (path.clone(), std::fs::read_to_string(path).unwrap()))
        .collect()
}

/// The words of a shell line up to its first comment, pipe or redirection.
fn words(line: &str) -> Vec<String> {
    let word = regex::Regex::new(r#"(?:'[^']*'|"[^"]*"|\$\([^)]*\)|[^\s'"])+"#).unwrap();
    let words = word.find_iter(line).map(|found| found.as_str());
    let own = words.take_while(|word| !word.starts_with(['#', '|', '>', '<', '&']));
    own.map(|word| word.trim_matches(['\'', '"']).to_owned())
        .collect()
}

#[test]
fn every_command_line_parses() {
    let mut checked = 0;
    for (page, text) in pages() {
        let text = text.replace("\\\n", " ");
        let blocks = text.split("```").skip(1).step_by(2);
        for line in blocks
            .filter(|block| !block.starts_with("text"))
            .flat_map(str::lines)
        {
            let line = ["$ ", "sudo ", "ExecStart=/usr/bin/"]
                .iter()
                .fold(line.trim(), |line, start| line.trim_start_matches(start));
            if line.starts_with("guard ") {
                // A value that only the reader knows stands as a variable.
                let words = words(line).into_iter().map(|word| {
                    if word.starts_with('$') {
                        "1".into()
                    } else {
                        word.into()
                    }
                });
                if let Err(error) = Cli::try_parse_from(super::proxy::with_implied_run(words)) {
                    panic!("{}: {line}\n{error}", page.display());
                }
                checked += 1;
            }
        }
    }
    assert!(checked >= 40, "only {checked} were found");
}

#[test]
fn every_command_is_in_the_reference() {
    let reference = include_str!("../../../docs/commands.md");
    for command in Cli::command()
        .get_subcommands()
        .filter(|command| !command.is_hide_set())
    {
        assert!(
            reference.contains(&format!("`guard {}`", command.get_name())),
            "{}",
            command.get_name()
        );
    }
}

#[test]
fn every_link_leads_somewhere() {
    let link = regex::Regex::new(r"\]\(([^)#:]*)(?:#([^)]*))?\)").unwrap();
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase();
        words
            .replace(|c: char| !c.is_alphanumeric() && !" -".contains(c), "")
            .replace(' ', "-")
    };
    for (page, text) in pages() {
        for found in link.captures_iter(&text) {
            let target = if found[1].is_empty() {
                page.clone()
            } else {
                page.with_file_name(&found[1])
            };
            assert!(target.exists(), "{}: {}", page.display(), &found[0]);
            if let Some(wanted) = found.get(2) {
                let text = std::fs::read_to_string(target).unwrap();
                let mut headings = text.lines().filter(|line| line.starts_with('#'));
                assert!(
                    headings.any(|heading| anchor(heading) == wanted.as_str()),
                    "{}: {}",
                    page.display(),
                    &found[0]
                );
            }
        }
    }
}
