//! Support for the confine suite.
