//! The `console` module.
