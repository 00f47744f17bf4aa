//! Packet sequence numbers.

use std::fmt;
use std::ops::{Add, AddAssign};

/// A packet sequence number: 24 bits on a circle.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
// Kept in the top 24 bits, so that wrapping and signed distance are the machine's own.
pub struct Psn(u32);

impl Psn {
    /// The number in the low 24 bits of `value`.
    #[inline(always)]
    pub const fn new(value: u32) -> Self {
        Self(value << 8)
    }

    /// The number.
    #[inline(always)]
    pub const fn get(self) -> u32 {
        self.0 >> 8
    }

    /// The steps forward from `earlier` to here.
    #[inline(always)]
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) >> 8
    }

    /// Whether this lies in the half circle behind `other`.
    #[inline(always)]
    pub const fn precedes(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0).cast_signed() < 0
    }

    /// The number before this one.
    #[inline(always)]
    pub const fn previous(self) -> Self {
        Self(self.0.wrapping_sub(1 << 8))
    }

    /// How many numbers a message of `len` bytes takes at a path MTU of `1 << mtu_shift`.
    #[inline(always)]
    pub const fn count_for(len: u32, mtu_shift: u32) -> u32 {
        (len.saturating_sub(1) >> mtu_shift) + 1
    }
}

impl Add<u32> for Psn {
    type Output = Self;

    #[inline(always)]
    fn add(self, steps: u32) -> Self {
        Self(self.0.wrapping_add(Self::new(steps).0))
    }
}

impl AddAssign<u32> for Psn {
    #[inline(always)]
    fn add_assign(&mut self, steps: u32) {
        *self = *self + steps;
    }
}

impl fmt::Debug for Psn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Psn({:#08x})", self.get())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_and_distance_hold_across_the_wrap() {
        let last = Psn::new(0xff_ffff);
        assert_eq!((last + 3).get(), 2);
        assert_eq!((last + 3).since(last), 3);
        assert_eq!(Psn::new(0).previous(), last);
        assert!(last.precedes(last + 1) && last.precedes(last + 0x7f_ffff));
        assert!(!last.precedes(last) && !(last + 1).precedes(last));
    }

    #[test]
    fn even_an_empty_message_takes_a_number() {
        let counts = [0, 1, 1024, 1025, 2048, 1 << 30].map(|len| Psn::count_for(len, 10));
        assert_eq!(counts, [1, 1, 1, 2, 2, 1 << 20]);
    }
}
