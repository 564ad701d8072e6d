//! Types that `guard` shares with its eBPF programs.

#![no_std]

mod rights;

pub use rights::Rights;
