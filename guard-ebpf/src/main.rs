//! The eBPF LSM programs that confine guard's domains.
//!
//! Each program is named after its hook, and returns 0 or a constant errno.

#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![allow(internal_features)]

mod actor;
mod hooks;
mod maps;
mod objects;
mod overlay;
mod request;
mod sys;
mod targets;
mod verdict;

/// Never linked in: the verifier would refuse the loop.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {
        core::hint::spin_loop();
    }
}
