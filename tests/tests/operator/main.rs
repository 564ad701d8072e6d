//! What an operator sees and decides: the log, approvals, reload, status, the console, monitoring.

mod approvals;
#[cfg(feature = "tools")]
mod console;
mod control_socket;
mod formats;
mod grants;
mod hostile_text;
mod kernel;
mod log;
mod log_faults;
mod monitoring;
mod pids;
mod reload;
#[cfg(feature = "tools")]
mod report_page;
mod self_protection;
mod status;
mod webhook;
