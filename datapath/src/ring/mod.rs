//! The hot path: WQEs in, doorbells rung, CQEs out.
//!
//! A ring is built from a plain description of memory, and does not know who made its queue. What
//! the device reads and writes lives in the ring; what the driver must be able to trust lives in a
//! private [`Ledger`] beside it.

#![expect(unsafe_code, reason = "rings and doorbells are memory shared with the device")]

mod completion;
mod doorbell;
mod ledger;
mod receive;
mod send;

pub(crate) use completion::{CompletionRing, Cqe};
pub(crate) use doorbell::Doorbell;
pub use doorbell::DoorbellMode;
pub(crate) use ledger::Ledger;
pub(crate) use receive::ReceiveRing;
pub(crate) use send::{Control, SendRing, Written, inline_segments};

use std::ptr::NonNull;

use hugepages::barrier;

/// Where a ring lies.
#[derive(Clone, Copy)]
pub(crate) struct RingMemory {
    /// Aligned to 64 bytes.
    pub ring: NonNull<u8>,
    /// A power of two.
    pub entries: u32,
    /// The word in which the driver tells the device how far it has got.
    pub record: NonNull<u32>,
}

/// Local memory, as a data segment names it. The length must not be zero, which would mean 2 GiB.
#[derive(Clone, Copy)]
pub(crate) struct Data {
    pub iova: u64,
    pub len: u32,
    pub key: u32,
}

impl Data {
    #[inline(always)]
    fn words(self) -> [u64; 2] {
        debug_assert_ne!(self.len, 0);
        [u64::from(self.len) << 32 | u64::from(self.key), self.iova]
    }
}

// The rings write whole words, in this order.
const _: () = {
    use mlx5::wqe::{atomic, control, data, remote};
    assert!(data::BYTE_COUNT.offset == 0 && data::LKEY.offset == 4 && data::ADDR.offset == 8);
    assert!(remote::RADDR.offset == 0 && remote::RKEY.offset == 8);
    assert!(atomic::SWAP_ADD.offset == 0 && atomic::COMPARE.offset == 8);
    assert!(control::INDEX.offset == 0 && control::QPN.offset == 4);
    assert!(control::FM_CE_SE.offset == 8 && control::IMM.offset == 12);
};
