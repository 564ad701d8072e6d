//! The `client_config` module.
