//! Ordering between the processor and the device.
//!
//! Rust's fences order processors among themselves. On aarch64 that is the inner shareable domain,
//! and a device is in the outer one, so these are written in assembly.

#![expect(unsafe_code, reason = "barriers are assembly")]

use std::arch::asm;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("the barriers around a device are written for x86-64 and aarch64 only");

macro_rules! barrier {
    ($(#[$doc:meta])* $name:ident, x86_64: $x86_64:literal, aarch64: $aarch64:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name() {
            // SAFETY: a barrier changes no register and no memory. The compiler must assume that
            // it does both, which is the whole effect of an empty one.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86_64, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($aarch64, options(nostack, preserves_flags));
            }
        }
    };
}

barrier! {
    /// Orders earlier stores before a later one to memory or to an uncached register: a WQE before
    /// its doorbell record, and the record before the doorbell.
    before_device, x86_64: "", aarch64: "dmb oshst"
}

barrier! {
    /// Orders earlier loads before later accesses: a CQE's owner bit before its body and payload,
    /// and its body before the store that hands its slot back.
    after_device, x86_64: "", aarch64: "dmb oshld"
}

barrier! {
    /// Orders stores to a write-combining register with those around it, and sends them on their way.
    flush_combined, x86_64: "sfence", aarch64: "dsb st"
}
