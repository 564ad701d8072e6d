//! A scanned server's resources and prompts, and the entries that a draft gets for them.

use std::collections::HashSet;

use serde::Serialize;
use serde_json::Value;

use super::draft::{Draft, key};
use guard_policy::engine::plain_uri;
use guard_proxy::Offer;

/// What a server lists beside its tools, in its order and with no repeats.
#[derive(Serialize)]
pub(super) struct Offered {
    /// URIs.
    resources: Vec<String>,
    /// URI templates, as in RFC 6570.
    resource_templates: Vec<String>,
    /// Names.
    prompts: Vec<String>,
}

impl Offered {
    pub fn of(offer: &Offer) -> Self {
        let distinct = |definitions: &[Value], member: &str| {
            let mut seen = HashSet::new();
            let names = definitions.iter().filter_map(|it| it[member].as_str());
            let names = names.filter(|name| seen.insert(*name));
            names.map(str::to_owned).collect()
        };
        Self {
            resources: distinct(&offer.resources, "uri"),
            resource_templates: distinct(&offer.resource_templates, "uriTemplate"),
            prompts: distinct(&offer.prompts, "name"),
        }
    }

    /// Each name, with what it is the name of.
    pub fn names(&self) -> impl Iterator<Item = (&String, &'static str)> {
        let lists = [
            (&self.resources, "a resource"),
            (&self.resource_templates, "a template of resources"),
            (&self.prompts, "a prompt"),
        ];
        (lists.into_iter()).flat_map(|(names, kind)| names.iter().map(move |name| (name, kind)))
    }

    /// Allows each one. A template of files needs approval, since the agent chooses the file.
    pub fn draft(&self, draft: &mut Draft) {
        let templates = self.resource_templates.iter().map(|template| {
            let mut note = format!("the template {template}; * stands for any text");
            let mut settings = Vec::new();
            if template.to_ascii_lowercase().starts_with("file:") {
                note += ", so the agent chooses the file";
                settings.push("action: require_approval".to_owned());
            }
            (pattern(template).ok_or(&**template), note, settings)
        });
        let mut seen = HashSet::new();
        let resources = exactly(&self.resources).chain(templates);
        let distinct = resources.filter(|(key, ..)| seen.insert(key.clone()));
        draft.keyed_section("resources", distinct);
        draft.keyed_section("prompts", exactly(&self.prompts));
    }
}

fn exactly(names: &[String]) -> impl Iterator<Item = (Result<String, &str>, String, Vec<String>)> {
    let note = || "listed by the server".to_owned();
    (names.iter()).map(move |name| (key(name).ok_or(&**name), note(), Vec::new()))
}

/// `template` as a key, with `*` for each `{expression}`. `None` unless it spells out its scheme,
/// without which it would match the URIs of every other template too.
fn pattern(template: &str) -> Option<String> {
    key(template)?;
    let mut pieces = template.split('{');
    let mut pattern = pieces.next().filter(|it| it.contains(':'))?.to_owned();
    for piece in pieces {
        let (_expression, literal) = piece.split_once('}')?;
        if !pattern.ends_with('*') {
            pattern.push('*');
        }
        pattern.push_str(literal);
    }
    // A request is matched in its plain form. An escape must not become a wildcard or hidden text.
    let is_safe = |plain: &String| {
        plain.matches('*').count() == pattern.matches('*').count()
            && key(&plain.replace('*', "")).is_some()
    };
    let plain = plain_uri(&pattern).filter(is_safe);
    Some(Value::from(plain.unwrap_or(pattern)).to_string())
}
