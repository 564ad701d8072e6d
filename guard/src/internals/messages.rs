//! Whatever is forwarded reads the same to another parser as it did to the guard.

use bytes::Bytes;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use guard_protocol::{
    Edits, Id, IdRecovery, Malformed, Message, Method, Packet, Peer, Recovered, Role,
};

pub fn messages(input: &[u8]) -> bool {
    let mut accepted = false;
    for from in [Peer::Client, Peer::Server] {
        let members = match Packet::parse(Bytes::copy_from_slice(input), from) {
            Ok(Packet::Batch(members)) => members,
            Ok(Packet::Single(message)) => {
                is_unchanged(&message, input);
                vec![Ok(message)]
            }
            Err(malformed) => vec![Err(malformed)],
        };
        for member in &members {
            match member {
                Ok(message) => check(message, from),
                Err(malformed) => is_answered_well(malformed),
            }
        }
        accepted |= members.iter().any(Result::is_ok);
    }
    accepted
}

fn is_unchanged(message: &Message, input: &[u8]) {
    let sent = String::from_utf8_lossy(input.trim_ascii_end()).replace(['\r', '\n'], " ");
    assert_eq!(message.bytes(), sent.as_bytes());
}

fn is_answered_well(malformed: &Malformed) {
    if let Some(answer) = malformed.answer() {
        let answer: Value = serde_json::from_slice(&answer).unwrap();
        assert_eq!(answer["error"]["code"], malformed.code);
    }
}

fn check(message: &Message, from: Peer) {
    let text = one_line_of_json(message.bytes());
    let again = Message::parse(message.bytes().clone(), from).unwrap();
    assert_eq!(again.role(), message.role());

    let method = member(text, "method").map(string);
    assert_eq!(method.unwrap_or_default(), message.method_name());
    let id = member(text, "id").filter(|id| *id != "null").map(id);
    let recovered = match message.role() {
        Role::Request(own) => Recovered::Request(own.clone()),
        Role::Response(Some(own)) => Recovered::Response(own.clone()),
        Role::Response(None) => Recovered::Unknown,
        Role::Notification => Recovered::Notification,
    };
    match &recovered {
        Recovered::Request(own) | Recovered::Response(own) => assert_eq!(id.as_ref(), Some(own)),
        Recovered::Unknown | Recovered::Notification => assert_eq!(id, None),
    }
    // IdRecovery decodes no escape in a key.
    if !text.contains('\\') {
        assert_eq!(IdRecovery::of(text.as_bytes()), recovered);
    }
    match from {
        Peer::Client => is_judged_as_it_would_run(message, text),
        Peer::Server => survives_editing(message),
    }
}

fn is_judged_as_it_would_run(message: &Message, text: &str) {
    let name = message.method_name();
    let is_call = name.trim().eq_ignore_ascii_case("tools/call");
    assert_eq!(is_call, message.method() == Method::CallTool);
    if !is_call {
        return;
    }
    assert!(message.request_id().is_some());
    let params = member(text, "params").unwrap();
    let tool = string(member(params, "name").unwrap());
    assert_eq!(tool, message.subject().unwrap());
    let arguments = member(params, "arguments").unwrap_or("null");
    assert!(says(arguments, message.arguments()), "{arguments}");
}

fn survives_editing(message: &Message) {
    let mut edits = Edits::of(message);
    edits.filter_tools(|name| name != "hidden");
    edits.advertise_list_changes();
    edits.add_note("a \"note\"\n");
    let edited = Message::parse(edits.finish(), Peer::Server).unwrap();
    assert_eq!(edited.role(), message.role());

    let exactly = |object, key| {
        let members = members(object).into_iter();
        members.filter_map(move |(name, value)| (name == key).then_some(value))
    };
    let results = exactly(one_line_of_json(edited.bytes()), "result");
    for list in results.flat_map(|result| exactly(result, "tools")) {
        for tool in serde_json::from_str::<Vec<&RawValue>>(list).unwrap_or_default() {
            assert!(exactly(tool.get(), "name").all(|name| string(name) != "hidden"));
        }
    }
}

fn one_line_of_json(bytes: &[u8]) -> &str {
    let text = str::from_utf8(bytes).unwrap();
    assert!(!text.contains(['\r', '\n']));
    serde_json::from_str::<IgnoredAny>(text).unwrap();
    text
}

/// Whether `text` has no repeated key, and means `value`.
fn says(text: &str, value: &Value) -> bool {
    match value {
        Value::Object(ours) => {
            let theirs = members(text);
            let agree = |(key, text): &(String, &str)| ours.get(key).is_some_and(|v| says(text, v));
            text.starts_with('{') && theirs.len() == ours.len() && theirs.iter().all(agree)
        }
        Value::Array(ours) => serde_json::from_str::<Vec<&RawValue>>(text).is_ok_and(|theirs| {
            theirs.len() == ours.len() && theirs.iter().zip(ours).all(|(a, b)| says(a.get(), b))
        }),
        Value::Number(ours) => match ours.as_i128() {
            Some(whole) => text.parse() == Ok(whole),
            None => text.parse().ok() == ours.as_f64(),
        },
        _ => serde_json::from_str::<Value>(text).is_ok_and(|theirs| theirs == *value),
    }
}

/// The member that every parser finds, whether it ignores case or not, and takes the first or the last.
fn member<'a>(object: &'a str, key: &str) -> Option<&'a str> {
    let mut alike = members(object);
    alike.retain(|(name, _)| name.to_uppercase().to_lowercase() == key);
    assert!(alike.len() < 2 && alike.iter().all(|(name, _)| name == key));
    alike.pop().map(|(_, value)| value)
}

/// In order, with repeats. Empty unless it is an object.
fn members(object: &str) -> Vec<(String, &str)> {
    struct Members;
    impl<'a> Visitor<'a> for Members {
        type Value = Vec<(String, &'a str)>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut members = Vec::new();
            while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
                members.push((key, value.get()));
            }
            Ok(members)
        }
    }
    let mut input = serde_json::Deserializer::from_str(object);
    input.deserialize_map(Members).unwrap_or_default()
}

fn string(token: &str) -> String {
    serde_json::from_str(token).unwrap()
}

fn id(token: &str) -> Id {
    if token.starts_with('"') {
        return Id::Text(string(token).into());
    }
    // A server's `15e3` answers 15000, as it would for a JavaScript client.
    Id::Number(token.parse().unwrap_or_else(|_| {
        let number: f64 = token.parse().unwrap();
        assert_eq!(number.fract(), 0.0);
        number as i128
    }))
}
