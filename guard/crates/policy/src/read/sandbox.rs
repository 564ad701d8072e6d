//! Reads `sandbox`, and what a preset's server and tools need of one.

use std::path::PathBuf;

use super::Reader;
use super::keys;
use super::values::Fields;
use crate::document::Node;
use guard_types::sandbox::{Destination, Limits, Opening, Sandbox, parse_cpus, parse_memory};
use guard_types::text::is_active;

impl Reader {
    pub(super) fn sandbox(&self, node: &Node) -> Option<Sandbox> {
        let fields = self.fields(node, &keys::SANDBOX)?;
        let limit = |key| fields.get(key);
        Some(Sandbox {
            workspace: self.paths(&fields, "write"),
            read: self.paths(&fields, "read").unwrap_or_default(),
            connect: self.destinations(fields.get("connect")),
            limits: Limits {
                memory_bytes: limit("memory").and_then(|node| self.setting(node, parse_memory)),
                processes: limit("processes").and_then(|node| self.count(node, 1)),
                millicpus: limit("cpus").and_then(|node| self.setting(node, parse_cpus)),
            },
            ..Sandbox::default()
        })
    }

    pub(super) fn sandbox_needs(&self, node: &Node) -> Option<Sandbox> {
        let fields = self.fields(node, &keys::SANDBOX_NEEDS)?;
        let paths = |key| self.paths(&fields, key).into_iter().flatten();
        let destinations = self.destinations(fields.get("connect")).into_iter();
        let program = |item: &Node| Some(self.name(self.text(item)?, &item.span)?.to_owned());
        let programs = fields.get("programs").and_then(|it| self.each(it, program));
        Some(Sandbox {
            needs: (paths("read").map(Opening::Read))
                .chain(paths("write").map(Opening::Write))
                .chain(destinations.map(Opening::Connect))
                .collect(),
            programs: programs.unwrap_or_default(),
            ..Sandbox::default()
        })
    }

    pub(super) fn destinations(&self, list: Option<&Node>) -> Vec<Destination> {
        list.and_then(|list| self.each(list, |item| self.setting(item, str::parse)))
            .unwrap_or_default()
    }

    fn paths(&self, fields: &Fields<'_>, key: &str) -> Option<Vec<PathBuf>> {
        self.each(fields.get(key)?, |item| {
            self.setting(item, |path| match path {
                "" => Err("write a path, or remove the item"),
                _ if path.contains(is_active) => Err("type it again, with no invisible character"),
                _ if path.contains('*') => Err("name the folder, which covers all beneath it"),
                _ if path.starts_with('$') => Err("variables are not expanded; only `~` is"),
                _ => Ok(path.into()),
            })
        })
    }
}
