//! MCP with no I/O and no clock: strict parsing, small edits in place, the guard's own answers,
//! and a [session](session::Session) as a state machine.
//!
//! A message is forwarded as the bytes that were checked. Nothing is decoded into a model and
//! written out again, so unknown fields, number spellings and member order all survive.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod edit;
pub mod elicitation;
mod id;
mod json;
pub mod mcp_headers;
mod message;
mod method;
mod recover_id;
mod refusal;
pub mod reply;
mod results;
mod rewrite;
mod rounds;
pub mod session;
mod shape;

pub use edit::Edits;
pub use id::Id;
pub use message::{Malformed, Message, Packet, Peer, Role};
pub use method::Method;
pub use recover_id::{IdRecovery, Recovered};
pub use refusal::Refusal;
pub use shape::Field;

/// The only revision that has batches, and the one that a request with no version implies.
pub const BATCHING_REVISION: &str = "2025-03-26";
/// The last revision that opens with `initialize`.
pub const LAST_LEGACY_REVISION: &str = "2025-11-25";
/// The first revision in which each request stands alone.
pub const FIRST_MODERN_REVISION: &str = "2026-07-28";

/// An unknown revision counts as modern, and it is for the server to say that it is unsupported.
pub fn is_modern(revision: &str) -> bool {
    ![
        "2024-11-05",
        BATCHING_REVISION,
        "2025-06-18",
        LAST_LEGACY_REVISION,
    ]
    .contains(&revision)
}
