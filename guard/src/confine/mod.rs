//! The tiers, their self-test, and launching and supervising a domain.

mod facts;

pub use facts::{Enforce, KernelDenial, KernelEvent, Member, Standing, Target, Tier};
