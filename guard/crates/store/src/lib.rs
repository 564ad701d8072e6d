//! What outlives a guard process: counts, pinned tool definitions and grants.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod charger;
mod clock;
mod counter_store;
mod counters;
mod database;
mod error;
pub mod grants;
mod journal;
mod options;
mod pins;
mod redis;
mod sqlite;
mod tallies;
#[cfg(test)]
mod tests;
mod worker;

pub use counters::{Counters, Gauge, Reservation};
pub use error::Error;
pub use options::{FailMode, StoreOptions};
pub use pins::{Pin, PinnedTool, Pins};

pub use guard_policy::limits::Identity;
