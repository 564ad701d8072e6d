//! Support for the wire suite.
