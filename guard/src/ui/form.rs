//! What a page sends, and what an action answers.

use std::time::Duration;

use anyhow::{Context, anyhow};
use maud::Markup;
use serde::Serialize;

/// The fields of a query or of a posted form.
#[derive(Clone, Default)]
pub struct Form(Vec<(String, String)>);

impl Form {
    pub fn parse(encoded: &[u8]) -> Self {
        Self(form_urlencoded::parse(encoded).into_owned().collect())
    }

    /// Empty if the field is missing.
    pub fn get(&self, name: &str) -> &str {
        let field = self.0.iter().find(|(known, _)| known == name);
        field.map_or("", |(_, value)| value)
    }

    /// The field without blanks around it, if anything is left.
    pub fn filled(&self, name: &str) -> Option<&str> {
        Some(self.get(name).trim()).filter(|value| !value.is_empty())
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        let fields = self.0.iter().filter(move |(known, _)| known == name);
        fields.map(|(_, value)| value.as_str())
    }

    pub fn number<T: std::str::FromStr>(&self, name: &str) -> anyhow::Result<T> {
        let text = self.get(name).trim();
        (text.parse().ok()).ok_or_else(|| anyhow!("{text:?} is not a whole number that fits here"))
    }

    pub fn duration(&self, name: &str) -> anyhow::Result<Option<Duration>> {
        let duration = self
            .filled(name)
            .map(guard_types::duration::parse)
            .transpose();
        duration.context("give a time such as 90s, 10m or 30d")
    }

    /// A link to `page` with these fields, as far as `changes` does not replace them.
    pub fn link(&self, page: &str, changes: &[(&str, &str)]) -> String {
        let own = self.0.iter().map(|(name, value)| (&**name, &**value));
        let kept = own.filter(|(name, _)| changes.iter().all(|(changed, _)| changed != name));
        link(
            page,
            &kept.chain(changes.iter().copied()).collect::<Vec<_>>(),
        )
    }
}

/// A link to `page`. Empty fields are left out.
pub fn link(page: &str, fields: &[(&str, &str)]) -> String {
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(fields.iter().filter(|(_, value)| !value.is_empty()))
        .finish();
    format!("#/{page}{}{query}", if query.is_empty() { "" } else { "?" })
}

/// The answer to an action. The page is fetched again afterwards.
#[derive(Default, Serialize)]
pub struct Done {
    /// Shown for a moment.
    say: Option<String>,
    /// Put into the `output` that the form names.
    output: Option<String>,
}

impl Done {
    pub fn saying(text: impl Into<String>) -> Self {
        let say = Some(text.into());
        Self { say, output: None }
    }

    pub fn showing(markup: Markup) -> Self {
        let output = Some(markup.into_string());
        Self { say: None, output }
    }
}
