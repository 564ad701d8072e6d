//! Support for the backends suite.
