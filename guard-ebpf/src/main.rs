//! The eBPF programs that confine guard's domains.
//!
//! Each LSM program is named after its hook, and returns 0 or a constant errno. Those whose names
//! start with `sandbox_` are attached only while there is a sandbox, four of them to the root cgroup.
//! Those whose names start with `journal_` are tracing programs, which only watch.

#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![allow(internal_features)]

mod actor;
mod hooks;
mod journal;
mod made;
mod maps;
mod objects;
mod overlay;
mod ranges;
mod request;
mod sandbox;
mod seals;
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
