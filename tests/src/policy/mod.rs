//! Support for the tests of policies and their stores.

mod manual;
mod redis;

pub use manual::policies_in_the_manual;
pub use redis::{Authority, Redis};
