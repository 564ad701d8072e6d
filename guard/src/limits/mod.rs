//! The `limits` module.
