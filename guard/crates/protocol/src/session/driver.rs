//! What a session needs of whoever drives it.

use guard_types::results::ResultRules;

use super::stream::Stream;
use crate::{Message, Peer};

/// The world around a session. No method blocks or calls back into the session.
pub trait Driver {
    type Stream: Stream;
    /// What travels with a client's message and is of no concern to the session.
    type Headers: Default;
    /// A message that the gate has let through. The session can only hand it back to be sent.
    type Permit;
    /// The gate's hold on a call that is running. The session settles each exactly once.
    type Admission;

    /// Whether the policy has a say in this notification.
    fn judges(&self, from: Peer, notification: &Message) -> bool;
    fn lists_tool(&self, name: &str) -> bool;
    /// The rules for a result whose request is not known.
    fn strictest_result_rules(&self) -> ResultRules;
    /// Whether the policy may put a question of the guard's own to the person at the client.
    fn elicits(&self) -> bool;
    /// Whether the client's later requests will belong to this session.
    fn keeps_sessions(&self) -> bool;
}

/// Names one message while the session deals with it. No ticket is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub(super) u64);
