//! The `grants` module.
