//! The GDB rule, the presets, and the commands that draft policies and set clients up.

#[cfg(feature = "tools")]
mod gdb_mcp;
mod learn;
#[cfg(feature = "tools")]
mod mcp_debugger;
mod pwno;
#[cfg(feature = "tools")]
mod real_gdb;
mod scan;
mod setup;
#[cfg(feature = "tools")]
mod x64dbg;
