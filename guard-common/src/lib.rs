//! Types that `guard` shares with its eBPF programs.

#![no_std]

mod rights;

pub use rights::Rights;

/// The capabilities that no domain keeps, as a mask. Each is a way around the other checks.
pub const WITHHELD_CAPABILITIES: u64 = 1 << 2 // DAC_READ_SEARCH: opens files by handle
    | 1 << 9 // LINUX_IMMUTABLE: could stop the log
    | 1 << 16 // SYS_MODULE
    | 1 << 17 // SYS_RAWIO
    | 1 << 21 // SYS_ADMIN: overrides a refused read of another process
    | 1 << 22 // SYS_BOOT
    | 1 << 25 // SYS_TIME: could move a limit's window
    | 1 << 27 // MKNOD
    | 1 << 32 // MAC_OVERRIDE
    | 1 << 33 // MAC_ADMIN
    | 1 << 38 // PERFMON: overrides as SYS_ADMIN does
    | 1 << 39; // BPF
