//! The `gate` module.
