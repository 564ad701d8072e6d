//! Framing and connections: stdio, HTTP and server-sent events. Nothing here judges a message.

mod frame;
mod outlet;
pub mod pipe;

pub use frame::{Frame, Gather};
pub use outlet::{Event, Head, Inbox, Item, Outlet, Resume, lock};
