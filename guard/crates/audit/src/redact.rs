//! Keeps secrets and bulk out of the log.

use guard_types::secrets::{self, REDACTED, Variables};
use serde_json::Value;

const STRING_LIMIT: usize = 1024;
/// Strings, numbers and containers in one argument.
const MAX_PARTS: usize = 128;
/// What a part that is not text takes of the bytes that a policy allows.
const PART_BYTES: usize = 8;

/// At most `limit` bytes of `text`, and an ellipsis where more followed.
pub fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    format!("{}…", start_of(text, limit))
}

/// Whether `kept` bears no mark of [`clip`] or [`redact_text`].
pub fn is_whole_text(kept: &str) -> bool {
    !kept.ends_with('…') && !kept.contains(REDACTED)
}

fn start_of(text: &str, limit: usize) -> &str {
    text.get(..text.floor_char_boundary(limit))
        .unwrap_or_default()
}

/// `text` without what looks like a secret, clipped to `limit` bytes.
pub fn redact_text(text: &str, limit: usize) -> String {
    clip(&redact_within(text, limit, Variables::Redacted), limit)
}

fn redact_within(text: &str, limit: usize, variables: Variables) -> String {
    // Look beyond the limit, so that a secret which straddles it is still recognised.
    let start = start_of(text, limit.saturating_mul(2));
    let redacted = secrets::redact(start, variables).into_owned();
    // A mark can be longer than the secret, and that must not cost a text its end.
    if text.len() <= limit {
        return redacted;
    }
    let mut kept = clip(&redacted, limit);
    if start.len() < text.len() && !kept.ends_with('…') {
        kept.push('…');
    }
    kept
}

/// The argument `name` as the log may keep it. A string or a list of up to `bytes` is kept whole.
pub(super) fn redact_up_to(name: &str, value: &Value, bytes: usize) -> Value {
    let parts = MAX_PARTS;
    Room { parts, bytes }.keep(name, value)
}

/// What is left for one argument. A part is kept if either of the two has room for it.
struct Room {
    parts: usize,
    bytes: usize,
}

impl Room {
    fn keep(&mut self, name: &str, value: &Value) -> Value {
        let limit = self.bytes.max(STRING_LIMIT);
        let size = value.as_str().map_or(PART_BYTES, |text| text.len().max(1));
        self.parts = self.parts.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(size);
        if secrets::is_secret_name(name) {
            return REDACTED.into();
        }
        match value {
            Value::String(text) => redact_within(text, limit, Variables::Kept).into(),
            Value::Array(items) if items.len() <= self.parts => {
                items.iter().map(|item| self.keep("", item)).collect()
            }
            Value::Array(items) if self.bytes > 0 => {
                let fitting =
                    (items.iter()).map_while(|it| (self.bytes > 0).then(|| self.keep("", it)));
                let mut kept: Vec<_> = fitting.collect();
                kept.extend((kept.len() < items.len()).then(|| "…".into()));
                kept.into()
            }
            Value::Object(members) if members.len() <= self.parts => members
                .iter()
                .map(|(name, member)| (clip(name, 128), self.keep(name, member)))
                .collect(),
            Value::Array(_) | Value::Object(_) => "…".into(),
            scalar => scalar.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn redact_value(name: &str, value: &Value) -> Value {
        redact_up_to(name, value, 0)
    }

    #[test]
    fn removes_secrets_and_keeps_their_context() {
        for (text, kept) in [
            ("x/8gx $rsp", "x/8gx $rsp"),
            ("break tokenize.c:12", "break tokenize.c:12"),
            ("set env API_KEY=abc def", "set env API_KEY=[redacted] def"),
            ("Authorization: Bearer abc", "Authorization: [redacted]"),
            ("-H 'bearer abcdefgh1'", "-H 'bearer [redacted]'"),
            (r#"{"password": "a b"}"#, r#"{"password": [redacted]}"#),
            ("login --token abc now", "login --token [redacted] now"),
            ("redis://:pw@db:1/0", "redis://:[redacted]@db:1/0"),
            ("see ghp_0123456789abcdefgh.", "see [redacted]."),
            ("k -----BEGIN EC PRIVATE KEY-----\nAA", "k [redacted]"),
        ] {
            assert_eq!(redact_text(text, 100), kept);
        }
    }

    #[test]
    fn a_programs_variables_are_not_secrets() {
        for text in [
            "set var token=0x1337",
            "set variable session->auth_token = other + 1",
            "set $cookie=5",
            "p/x secret=7",
            "break check if token == 42",
            "bt\nprint password_length=8",
            "7-data-evaluate-expression \"token=1\"",
            "gdb.execute('set var token=1')",
            "token=0x1337",
            "cookie = u64(io.recv(8))\nif cookie == expected:",
            "io.sendlineafter(b\"password: \", payload)\nprint(\"sent\")",
        ] {
            assert_eq!(redact_value("command", &json!(text)), text);
        }
    }

    #[test]
    fn secrets_in_commands_and_scripts_are_redacted() {
        for (text, kept) in [
            ("set env TOKEN=0x1337", "set env TOKEN=#"),
            (
                "set environment db_password hush",
                "set environment db_password #",
            ),
            ("set env api_key = hush", "set env api_key = #"),
            ("shell export token=0x1337", "shell export token=#"),
            ("p 1\nshell token=hush a", "p 1\nshell token=# a"),
            ("run --token=0x1337", "run --token=#"),
            ("set args password=hush", "set args password=#"),
            ("set var password=\"hush\"", "set var password=#"),
            (
                "call system(\"a token=hush\")",
                "call system(\"a token=#\")",
            ),
            ("call putenv (\"token=hush\")", "call putenv (\"token=#\")"),
            ("p token=ghp_0123456789abcdefgh", "p token=#"),
            ("get('http://a/?token=0x1337')", "get('http://a/?token=#')"),
            ("secret = 0x0123456789abcdef01", "secret = #"),
            ("password = b'hush'; f()", "password = #; f()"),
            ("password = \"\"\"hush\"\"\"\nf()", "password = #\nf()"),
            ("if password == 'hush':", "if password == #:"),
            ("env[\"API_KEY\"] = \"hush\"", "env[\"API_KEY\"] = #"),
            (r#"{\"token\": \"hush\"}"#, r#"{\"token\": #}"#),
            ("ask('token: ', secret=hush)", "ask('token: ', secret=#"),
            (
                "k = '-----BEGIN PRIVATE KEY-----\nAA\n-----END PRIVATE KEY-----'\nf()",
                "k = '#'\nf()",
            ),
        ] {
            assert_eq!(
                redact_value("code", &json!(text)),
                kept.replace('#', REDACTED)
            );
        }
        assert_eq!(redact_text("token=0x1337", 100), "token=[redacted]");
    }

    #[test]
    fn a_larger_size_keeps_a_script_and_a_list_whole() {
        let script = "f()\n".repeat(1024);
        assert_eq!(redact_up_to("code", &json!(script), 4096), script);
        let cut = redact_up_to("code", &json!(script + "g"), 4096);
        assert!(cut.as_str().is_some_and(|it| it.len() == 4096 + "…".len()));
        let list = json!(vec!["stepi"; 500]);
        assert_eq!(redact_up_to("commands", &list, 4096), list);
        assert_eq!(redact_value("commands", &list), "…");
        let cut = redact_up_to("commands", &list, 1024);
        assert_eq!((&cut[203], &cut[204]), (&json!("stepi"), &json!("…")));
        let full = "a".repeat(4088) + " token=b";
        let kept = redact_up_to("code", &json!(full), 4096);
        assert_eq!(kept, full.replace('b', REDACTED));
    }

    #[test]
    fn redacts_by_name_at_any_depth() {
        let value = json!({"env": [{"DB_Password": 7, "port": 1}]});
        assert_eq!(
            redact_value("options", &value),
            json!({"env": [{"DB_Password": REDACTED, "port": 1}]})
        );
        assert_eq!(redact_value("apiKey", &json!("k")), REDACTED);
    }

    #[test]
    fn bounds_what_it_keeps() {
        assert_eq!(clip("größe", 3), "gr…");
        assert_eq!(redact_value("data", &json!(vec![0; 5000])), "…");
        assert_eq!(
            redact_text("ab ghp_0123456789abcdefgh", 13),
            "ab [redacted]"
        );
    }
}
