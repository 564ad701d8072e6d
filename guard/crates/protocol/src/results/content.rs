//! What the parts of a result mean to a client, as far as that limits how they may change.

use crate::json;

/// The members that hold MCP's content blocks.
pub const BLOCKS: [&str; 3] = ["content", "contents", "messages"];
/// The members that a client must get as they were sent.
pub const OF_THE_PROTOCOL: [&str; 5] = ["_meta", "inputRequests", "requestState", "task", "taskId"];

/// Whether this member of a content block is base64, which is of no use once it is changed.
pub fn is_binary(key: &str) -> bool {
    matches!(key, "data" | "blob")
}

/// Whether `text` is a JSON object or array, as many servers' text results are.
pub fn is_json(text: &str) -> bool {
    let mut reader = json::Reader::new(text, json::Rigor::Lenient);
    matches!(reader.peek(), Some(b'{' | b'[')) && reader.skip().and(reader.finish()).is_ok()
}
