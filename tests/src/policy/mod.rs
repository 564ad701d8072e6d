//! Support for the policy suite.
