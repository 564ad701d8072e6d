//! The guard against the official MCP implementations.

mod clients;
#[cfg(feature = "tools")]
mod differential;
#[cfg(feature = "tools")]
mod elicitation;
#[cfg(feature = "tools")]
mod results;
#[cfg(feature = "tools")]
mod sdks;
#[cfg(feature = "tools")]
mod suite;
