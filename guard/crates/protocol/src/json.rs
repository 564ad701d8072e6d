//! One pass over JSON text that checks all of it and tells where its parts are.
//!
//! `serde_json` cannot do this job: it reports no positions, lets the last of two equal keys
//! win, and gives one magic key a meaning that no server shares.

use std::borrow::Cow;

use serde::Deserializer;
use serde_json::{Map, Number, Value};
use smallvec::SmallVec;

/// How deeply arrays and objects may nest.
pub const MAX_DEPTH: usize = 128;
/// How many values a strictly read text may hold. This bounds the memory of judging it.
pub const MAX_VALUES: usize = 1_000_000;

/// JavaScript takes members from under the first. `serde_json` puts other values in the place of
/// the rest, so a Rust server, the log's reader or an approver would see a different call.
const MAGIC_KEYS: [&str; 3] = [
    "__proto__",
    "$serde_json::private::RawValue",
    "$serde_json::private::Number",
];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("not valid JSON at byte {0}")]
    Syntax(usize),
    #[error("the key {0:?} appears twice in one object")]
    Duplicate(String),
    #[error("the key {0:?} means different things to different parsers")]
    MagicKey(&'static str),
    #[error("nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("more than {MAX_VALUES} values")]
    TooManyValues,
    #[error("the number at byte {0} is too large")]
    Overflow(usize),
    #[error("the string at byte {0} holds half of a surrogate pair")]
    Surrogate(usize),
}

/// Where a value lies in a text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    pub fn of(self, text: &[u8]) -> &[u8] {
        text.get(self.start..self.end).unwrap_or_default()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rigor {
    /// Refuses whatever two parsers could read differently, at any depth.
    Strict,
    /// Checks only the syntax of the values that it skips.
    Lenient,
}

/// Whether a string holds any, and so differs from its text.
enum Escapes {
    None,
    Some,
}

pub struct Reader<'a> {
    text: &'a str,
    at: usize,
    rigor: Rigor,
    depth: usize,
    values: usize,
    /// The keys of the objects that are open, innermost last.
    keys: SmallVec<[Cow<'a, str>; 12]>,
    saw_line_break: bool,
}

impl<'a> Reader<'a> {
    pub fn new(text: &'a str, rigor: Rigor) -> Self {
        Self {
            text,
            at: 0,
            rigor,
            depth: 0,
            values: 0,
            keys: SmallVec::new(),
            saw_line_break: false,
        }
    }

    /// Whether CR or LF has been passed as white space.
    pub fn saw_line_break(&self) -> bool {
        self.saw_line_break
    }

    /// The first byte of what comes next.
    #[inline]
    pub fn peek(&mut self) -> Option<u8> {
        match self.byte()? {
            ..=b' ' => self.peek_past_space(),
            next => Some(next),
        }
    }

    /// Inlined, this would make every token take a jump table.
    #[inline(never)]
    fn peek_past_space(&mut self) -> Option<u8> {
        loop {
            match self.byte()? {
                b' ' | b'\t' => {}
                b'\r' | b'\n' => self.saw_line_break = true,
                other => return Some(other),
            }
            self.at += 1;
        }
    }

    /// Checks that only white space is left.
    pub fn finish(&mut self) -> Result<(), Error> {
        match self.peek() {
            None => Ok(()),
            Some(_) => Err(self.syntax()),
        }
    }

    /// Runs `read`, which consumes one value, and returns where that value lies.
    pub fn spanned(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<Span, Error> {
        self.peek();
        let start = self.at;
        read(self)?;
        Ok(Span {
            start,
            end: self.at,
        })
    }

    /// Checks the next value, and returns it as it is written.
    pub fn token(&mut self) -> Result<&'a str, Error> {
        let span = self.spanned(Self::skip)?;
        self.since(span.start)
    }

    /// Checks the next value and passes over it.
    pub fn skip(&mut self) -> Result<(), Error> {
        match self.peek() {
            Some(b'"') => self.string().map(drop),
            Some(b'[') => self.array(Self::skip),
            Some(b'{') if self.rigor == Rigor::Strict => self.object(|reader, _| reader.skip()),
            Some(b'{') => self.sequence(b'{', b'}', |reader| {
                reader.string()?;
                reader.expect(b':')?;
                reader.skip()
            }),
            Some(b't' | b'f' | b'n') => self.literal().map(drop),
            _ => self.number().map(drop),
        }
    }

    /// Decodes the next value.
    pub fn tree(&mut self) -> Result<Value, Error> {
        match self.peek() {
            Some(b'"') => Ok(self.decoded_string()?.into()),
            Some(b'[') => {
                let mut elements = Vec::new();
                self.array(|reader| reader.tree().map(|element| elements.push(element)))?;
                Ok(elements.into())
            }
            Some(b'{') => {
                let mut members = Map::new();
                self.object(|reader, key| {
                    members.insert(key.to_owned(), reader.tree()?);
                    Ok(())
                })?;
                Ok(members.into())
            }
            Some(b't' | b'f' | b'n') => self.literal(),
            _ => {
                let start = self.at;
                let number = decode_number(self.number()?);
                number.map(Value::Number).ok_or(Error::Overflow(start))
            }
        }
    }

    /// Reads an object with distinct keys. `member` consumes the value of each.
    pub fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, &str) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let outer = self.keys.len();
        self.sequence(b'{', b'}', |reader| {
            let key = reader.decoded_string()?;
            if reader.rigor == Rigor::Strict
                && let Some(magic) = MAGIC_KEYS.iter().find(|magic| **magic == key)
            {
                return Err(Error::MagicKey(magic));
            }
            if reader.keys.len() >= MAX_VALUES {
                return Err(Error::TooManyValues);
            }
            reader.expect(b':')?;
            member(reader, &key)?;
            reader.keys.push(key);
            Ok(())
        })?;
        let keys = self.keys.get_mut(outer..).unwrap_or_default();
        keys.sort_unstable_by(|a, b| a.len().cmp(&b.len()).then_with(|| a.cmp(b)));
        if let Some([key, _]) = keys.array_windows().find(|[a, b]| a == b) {
            return Err(Error::Duplicate(key.chars().take(64).collect()));
        }
        self.keys.truncate(outer);
        Ok(())
    }

    /// Reads an array. `element` consumes each value.
    pub fn array(
        &mut self,
        element: impl FnMut(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.sequence(b'[', b']', element)
    }

    fn sequence(
        &mut self,
        open: u8,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.expect(open)?;
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Error::TooDeep);
        }
        let mut more = self.peek() != Some(close);
        while more {
            self.values += 1;
            if self.values > MAX_VALUES && self.rigor == Rigor::Strict {
                return Err(Error::TooManyValues);
            }
            item(self)?;
            more = self.peek() == Some(b',') && self.take(b",");
        }
        self.depth -= 1;
        self.expect(close)
    }

    fn decoded_string(&mut self) -> Result<Cow<'a, str>, Error> {
        self.peek();
        let start = self.at;
        let decoded = match self.string()? {
            Escapes::None => self.text.get(start + 1..self.at - 1).map(Cow::Borrowed),
            Escapes::Some => decode_string(self.since(start)?),
        };
        decoded.ok_or(Error::Surrogate(start))
    }

    /// Checks a string and passes over it.
    #[inline]
    fn string(&mut self) -> Result<Escapes, Error> {
        self.expect(b'"')?;
        let (mut rest, mut escapes) = (self.rest(), Escapes::None);
        loop {
            rest = match rest.get(plain_run(rest)..).unwrap_or_default() {
                [b'"', after @ ..] => {
                    self.at = self.text.len() - after.len();
                    return Ok(escapes);
                }
                [
                    b'\\',
                    b'n' | b't' | b'"' | b'\\' | b'r' | b'/' | b'b' | b'f',
                    after @ ..,
                ] => after,
                [b'\\', b'u', a, b, c, d, after @ ..]
                    if [*a, *b, *c, *d].iter().all(u8::is_ascii_hexdigit) =>
                {
                    after
                }
                fault => return Err(Error::Syntax(self.text.len() - fault.len())),
            };
            escapes = Escapes::Some;
        }
    }

    fn number(&mut self) -> Result<&'a str, Error> {
        let start = self.at;
        self.take(b"-");
        if !self.take(b"0") {
            self.digits()?;
        }
        if self.take(b".") {
            self.digits()?;
        }
        if self.take(b"eE") {
            self.take(b"+-");
            self.digits()?;
        }
        self.since(start)
    }

    fn digits(&mut self) -> Result<(), Error> {
        let digits = self.rest().iter().take_while(|byte| byte.is_ascii_digit());
        match digits.count() {
            0 => Err(self.syntax()),
            count => {
                self.at += count;
                Ok(())
            }
        }
    }

    fn literal(&mut self) -> Result<Value, Error> {
        let (length, value) = match self.rest() {
            rest if rest.starts_with(b"true") => (4, Value::Bool(true)),
            rest if rest.starts_with(b"false") => (5, Value::Bool(false)),
            rest if rest.starts_with(b"null") => (4, Value::Null),
            _ => return Err(self.syntax()),
        };
        self.at += length;
        Ok(value)
    }

    fn expect(&mut self, wanted: u8) -> Result<(), Error> {
        if self.peek() != Some(wanted) {
            return Err(self.syntax());
        }
        self.at += 1;
        Ok(())
    }

    /// Consumes the next byte if it is one of `choices`.
    fn take(&mut self, choices: &[u8]) -> bool {
        let taken = self.byte().is_some_and(|byte| choices.contains(&byte));
        self.at += usize::from(taken);
        taken
    }

    fn byte(&self) -> Option<u8> {
        self.text.as_bytes().get(self.at).copied()
    }

    fn rest(&self) -> &'a [u8] {
        self.text.as_bytes().get(self.at..).unwrap_or_default()
    }

    fn since(&self, start: usize) -> Result<&'a str, Error> {
        self.text.get(start..self.at).ok_or(Error::Syntax(start))
    }

    fn syntax(&self) -> Error {
        Error::Syntax(self.at)
    }
}

/// How many bytes pass before a quote, a backslash or a control character.
fn plain_run(bytes: &[u8]) -> usize {
    let each = |byte: u8| u64::from_le_bytes([byte; 8]);
    let (words, rest) = bytes.as_chunks();
    for (index, word) in words.iter().enumerate() {
        // A special byte borrows, which sets its top bit. Only the bytes after it can be false hits.
        let word = u64::from_le_bytes(*word);
        let equal = |byte| (word ^ each(byte)).wrapping_sub(each(1));
        let borrowed = word.wrapping_sub(each(0x20)) | equal(b'"') | equal(b'\\');
        let hits = borrowed & !word & each(0x80);
        if hits != 0 {
            return index * 8 + hits.trailing_zeros() as usize / 8;
        }
    }
    let plain = |byte: &&u8| !matches!(byte, ..0x20 | b'"' | b'\\');
    words.len() * 8 + rest.iter().take_while(plain).count()
}

/// The value of a checked string token. `None` for another kind of token or a lone surrogate.
pub fn decode_string(token: &str) -> Option<Cow<'_, str>> {
    let inner = token.strip_prefix('"')?.strip_suffix('"')?;
    if inner.contains('\\') {
        serde_json::from_str(token).ok().map(Cow::Owned)
    } else {
        Some(Cow::Borrowed(inner))
    }
}

/// As [`decode_string`], with U+FFFD for a lone surrogate, which a debugger's raw bytes can give.
pub fn decode_string_lossily(token: &str) -> Option<Cow<'_, str>> {
    struct Lossy;
    impl serde::de::Visitor<'_> for Lossy {
        type Value = String;

        fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            formatter.write_str("a string")
        }

        fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
            Ok(String::from_utf8_lossy(bytes).into_owned())
        }
    }
    decode_string(token).or_else(|| {
        let text = serde_json::Deserializer::from_str(token).deserialize_bytes(Lossy);
        text.ok().map(Cow::Owned)
    })
}

/// Integers stay exact up to 64 bits. Other numbers round as in Python and JavaScript.
fn decode_number(token: &str) -> Option<Number> {
    let unsigned = token.parse::<u64>().map(Number::from);
    let integer = unsigned.or_else(|_| token.parse::<i64>().map(Number::from));
    integer
        .ok()
        .or_else(|| Number::from_f64(token.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn read(text: &str, rigor: Rigor) -> Result<(), Error> {
        let mut reader = Reader::new(text, rigor);
        reader.skip()?;
        reader.finish()
    }

    fn tree(text: &str) -> Result<Value, Error> {
        Reader::new(text, Rigor::Strict).tree()
    }

    #[test]
    fn refuses_what_is_not_json() {
        let texts = [
            "",
            "NaN",
            "-",
            "01",
            "1.",
            ".5",
            "1e",
            "+1",
            "tru",
            "[1,]",
            "[,1]",
            "[1 2]",
            "{,}",
            "{\"a\"}",
            "{\"a\":1,}",
            "{a:1}",
            "'a'",
            "\"\t\"",
            "\"\\x41\"",
            "\"\\u12g4\"",
            "\"a",
            "\u{feff}1",
            "1 1",
            "[1]]",
            "/**/1",
            "\u{c}1",
        ];
        for text in texts {
            for rigor in [Rigor::Strict, Rigor::Lenient] {
                assert!(matches!(read(text, rigor), Err(Error::Syntax(_))), "{text}");
            }
        }
    }

    #[test]
    fn finds_duplicates_after_unescaping_at_any_depth() {
        let text = r#"[{"x":{"pid":1,"other":{"pid":2},"p\u0069d":3}}]"#;
        assert_eq!(
            read(text, Rigor::Strict),
            Err(Error::Duplicate("pid".into()))
        );
        assert_eq!(read(text, Rigor::Lenient), Ok(()));
        assert_eq!(read(r#"{"a":{"a":1},"b":{"a":1}}"#, Rigor::Strict), Ok(()));
    }

    #[test]
    fn a_plain_run_ends_at_the_first_special_byte_whatever_precedes_it() {
        let is_special = |byte: &u8| *byte < 0x20 || b"\"\\".contains(byte);
        for [first, second] in (0..=u16::MAX).map(u16::to_le_bytes) {
            for place in [0, 7, 16] {
                let mut bytes = [b'a'; 19];
                (bytes[place], bytes[place + 1]) = (first, second);
                let expected = bytes.iter().position(is_special).unwrap_or(bytes.len());
                assert_eq!(plain_run(&bytes), expected);
            }
        }
    }

    #[test]
    fn bounds_depth_and_count() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert_eq!(read(&nested(MAX_DEPTH), Rigor::Strict), Ok(()));
        assert_eq!(
            read(&nested(MAX_DEPTH + 1), Rigor::Lenient),
            Err(Error::TooDeep)
        );
        let wide = format!("[{}0]", "0,".repeat(MAX_VALUES));
        assert_eq!(read(&wide, Rigor::Strict), Err(Error::TooManyValues));
    }

    #[test]
    fn decodes_as_servers_do() {
        assert_eq!(tree("18446744073709551615"), Ok(json!(u64::MAX)));
        assert_eq!(tree("-9223372036854775808"), Ok(json!(i64::MIN)));
        assert_eq!(tree("1e999"), Err(Error::Overflow(0)));
        assert_eq!(tree(r#""\ud83d\ude00""#), Ok(json!("😀")));
        assert_eq!(tree(r#""\ud83d""#), Err(Error::Surrogate(0)));
        for key in MAGIC_KEYS {
            assert_eq!(
                tree(&format!(r#"{{"{key}":"5"}}"#)),
                Err(Error::MagicKey(key))
            );
        }
    }

    proptest! {
        #[test]
        fn accepts_the_same_syntax_as_serde(text in r#"([\[\]{}:,"\\ 01e.u-]|"a"|null|"b":){0,9}"#) {
            let theirs = serde_json::from_str::<serde::de::IgnoredAny>(&text);
            prop_assert_eq!(read(&text, Rigor::Lenient).is_ok(), theirs.is_ok());
        }

        #[test]
        fn strings_survive(text in "[a-z]{0,70}(?s:.){0,5}[a-z]{0,40}") {
            prop_assert_eq!(tree(&json!(text).to_string()), Ok(json!(text)));
        }
    }
}
