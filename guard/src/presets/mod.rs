//! The `presets` module.
