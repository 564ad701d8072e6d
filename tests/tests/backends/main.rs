//! The GDB rule, the presets, and the commands that draft policies and set clients up.

#[cfg(feature = "tools")]
mod real_gdb;
