//! A policy proxy and kernel confinement for MCP debugger servers.
//!
//! The product is the `guard` command. This library exists so that the
//! project's own tests can link it, and exposes nothing but its entry point.

#![cfg_attr(
    not(test),
    deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

mod audit;
mod cli;
mod client_config;
mod confine;
mod console;
mod control;
mod daemon;
mod engine;
mod gdb;
mod grants;
#[cfg(any(test, feature = "internals"))]
pub mod internals;
mod limits;
mod mcp;
mod policy;
mod presets;
mod process;
mod runtime;
mod scope;
mod state;
mod store;
mod sync;
mod sys;
#[cfg(test)]
mod testing;
mod text;
mod transport;

pub use cli::main;
