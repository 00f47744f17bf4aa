//! Copying to and from memory that a device shares.

#![expect(unsafe_code, reason = "the memory is shared with a device")]

use std::arch::asm;
use std::ptr::NonNull;

/// Copies `len` bytes, without calling `memcpy` for the small sizes at which the call is the cost.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub unsafe fn copy(from: NonNull<u8>, to: NonNull<u8>, len: usize) {
    /// Covers one to two `T`s with a move at each end.
    #[inline(always)]
    unsafe fn ends<T>(from: NonNull<u8>, to: NonNull<u8>, len: usize) {
        for offset in [0, len - size_of::<T>()] {
            // SAFETY: both moves lie within `len` bytes.
            unsafe {
                to.add(offset).cast().write_unaligned(from.add(offset).cast::<T>().read_unaligned())
            }
        }
    }

    // SAFETY: each arm stays within `len` bytes, which the caller vouches for.
    unsafe {
        if (8..=16).contains(&len) {
            ends::<u64>(from, to, len)
        } else if (17..=32).contains(&len) {
            ends::<u128>(from, to, len)
        } else {
            // Keeps the cost of saving registers for the call off the small sizes.
            std::hint::cold_path();
            from.copy_to_nonoverlapping(to, len)
        }
    }
}

/// Starts fetching the cache line at `address`, which need not be valid, for a load that is coming.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch is only a hint, and never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Starts fetching the cache line at `address`, which need not be valid, for a store that is coming.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    // SAFETY: a prefetch is only a hint, and never faults. x86-64 processors without it skip it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_small_length_is_copied_exactly() {
        let from: Vec<u8> = (1..=80).collect();
        for len in 0..=70 {
            let mut to = [0u8; 80];
            // SAFETY: both arrays are longer than `len + 1`.
            unsafe {
                copy(NonNull::from(&from[..]).cast(), NonNull::from(&mut to[1..]).cast(), len)
            };
            assert_eq!(to[1..=len], from[..len]);
            assert!(to[0] == 0 && to[len + 1..].iter().all(|&byte| byte == 0));
        }
    }
}
