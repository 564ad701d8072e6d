//! Small types and helpers that every other crate may use. No I/O and no clock.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

pub mod address;
pub mod duration;
pub mod outcome;
pub mod ranges;
pub mod results;
pub mod sandbox;
pub mod scope;
pub mod secrets;
pub mod size;
pub mod sync;
#[cfg(feature = "testing")]
pub mod testing;
pub mod text;
