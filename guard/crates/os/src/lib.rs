//! What every privileged part needs of the operating system: its state folder, handles on
//! processes, and standard error.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod file_system;
pub mod process;
pub mod state;
pub mod stderr;
