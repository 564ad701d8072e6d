//! Support for the tests of policies and their stores.

mod redis;

pub use redis::Redis;
