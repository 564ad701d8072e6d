//! The transports on which clients reach the guard.

pub mod stdio;
