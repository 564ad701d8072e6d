//! The GDB rule, the presets, and the commands that draft policies and set clients up.

#[cfg(feature = "tools")]
mod frida_mcp;
#[cfg(feature = "tools")]
mod gdb_mcp;
#[cfg(feature = "tools")]
mod gdb_writes;
mod growth;
mod learn;
#[cfg(feature = "tools")]
mod lldb_mcp;
#[cfg(feature = "tools")]
mod mcp_debugger;
#[cfg(feature = "tools")]
mod mcp_gdb;
#[cfg(feature = "tools")]
mod patterns;
mod pwndbg;
#[cfg(feature = "tools")]
mod pwndbg_mcp;
mod pwno;
#[cfg(feature = "tools")]
mod real_gdb;
#[cfg(feature = "tools")]
mod real_lldb;
mod scan;
mod sessions;
mod setup;
mod trail;
#[cfg(feature = "tools")]
mod x64dbg;
