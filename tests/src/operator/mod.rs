//! Support for the operator suite.
