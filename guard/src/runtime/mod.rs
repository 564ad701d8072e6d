//! Owns the tasks, the clock, reload and shutdown of a running guard.

pub mod gate;
pub mod proxy;
