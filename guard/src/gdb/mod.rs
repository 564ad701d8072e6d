//! The `gdb` module.
