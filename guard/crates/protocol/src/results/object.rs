//! A JSON object whose values stay text.

use std::borrow::Cow;
use std::fmt;

use serde_json::json;

use crate::json::{Error, Reader, Rigor};

pub struct Object<'a> {
    pub members: Vec<(String, Cow<'a, str>)>,
}

impl<'a> Object<'a> {
    pub fn read(text: &'a str) -> Result<Self, Error> {
        let mut members = Vec::new();
        Reader::new(text, Rigor::Lenient).object(|reader, key| {
            members.push((key.to_owned(), reader.token()?.into()));
            Ok(())
        })?;
        Ok(Self { members })
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let member = self.members.iter().find(|(known, _)| known == key);
        member.map(|(_, value)| &**value)
    }

    pub fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub fn set(&mut self, key: &str, value: String) {
        match self.members.iter_mut().find(|(known, _)| known == key) {
            Some((_, known)) => *known = value.into(),
            None => self.members.push((key.to_owned(), value.into())),
        }
    }

    /// At least the length of its text.
    pub fn size(&self) -> usize {
        let members = self.members.iter();
        let sizes = members.map(|(key, value)| json!(key).to_string().len() + value.len() + 2);
        sizes.sum::<usize>() + 2
    }
}

impl fmt::Display for Object<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("{")?;
        for (position, (key, value)) in self.members.iter().enumerate() {
            let separator = if position == 0 { "" } else { "," };
            write!(formatter, "{separator}{}:{value}", json!(key))?;
        }
        formatter.write_str("}")
    }
}
