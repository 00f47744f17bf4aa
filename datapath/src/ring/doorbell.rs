//! A poller's doorbell register. Nobody else stores to it, so it needs no lock.

use std::fmt;
use std::ptr::NonNull;

use mlx5::wqe::size::BLOCK;
use pci::DoorbellWindow;

use super::barrier;

/// One block of a WQE, as it lies in memory.
pub(super) type Block = [u64; BLOCK / 8];

/// How a poller tells the device of new requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DoorbellMode {
    /// An 8-byte store, after which the device fetches the request from memory.
    Uncached,
    /// A lone request is itself written to a write-combining register, which saves that fetch.
    BlueFlame,
}

impl fmt::Display for DoorbellMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Uncached => "uncached",
            Self::BlueFlame => "BlueFlame",
        })
    }
}

pub(crate) struct Doorbell {
    /// The longest BlueFlame copy, in blocks: zero if the window is uncached.
    copy_blocks: u16,
    cursor: usize,
    mask: usize,
    window: DoorbellWindow,
}

impl Doorbell {
    /// The window must be write-combining if, and only if, the mode is BlueFlame.
    pub fn new(window: DoorbellWindow, mode: DoorbellMode) -> Self {
        let copy_blocks =
            if mode == DoorbellMode::BlueFlame { (window.slot_len() / BLOCK).max(1) } else { 0 };
        assert!(copy_blocks * BLOCK <= window.slot_len());
        Self {
            copy_blocks: copy_blocks as u16,
            cursor: 0,
            mask: window.slot_len() * window.slots() - 1,
            window,
        }
    }

    pub fn mode(&self) -> DoorbellMode {
        if self.copy_blocks == 0 { DoorbellMode::Uncached } else { DoorbellMode::BlueFlame }
    }

    /// Whether a WQE of this many blocks can go through [`Self::copy`].
    #[inline(always)]
    pub fn takes_copy_of(&self, blocks: u16) -> bool {
        blocks <= self.copy_blocks
    }

    /// Rings with the first eight bytes of the last WQE, as they lie in memory.
    #[inline(always)]
    pub fn ring(&mut self, first_word: u64) {
        let combines = self.mode() == DoorbellMode::BlueFlame;
        let slot = self.next_slot();
        if combines {
            barrier::flush_combined()
        } else {
            barrier::before_device()
        }
        // SAFETY: a slot holds eight aligned bytes, and one store keeps them together.
        unsafe { slot.write_volatile(first_word) };
        if combines {
            barrier::flush_combined();
        }
    }

    /// Rings with a whole WQE, in ascending order.
    ///
    /// # Panics
    /// Unless [`Self::takes_copy_of`] allows `blocks`.
    #[inline(always)]
    pub fn copy(&mut self, blocks: u16, block: impl Fn(u16) -> Block) {
        assert!(self.takes_copy_of(blocks));
        let slot = self.next_slot();
        barrier::flush_combined();
        for index in 0..blocks {
            for (position, word) in block(index).into_iter().enumerate() {
                // SAFETY: the copy fits the slot.
                unsafe {
                    slot.cast::<Block>()
                        .add(index.into())
                        .cast::<u64>()
                        .add(position)
                        .write_volatile(word)
                };
            }
        }
        barrier::flush_combined();
    }

    #[inline(always)]
    fn next_slot(&mut self) -> NonNull<u64> {
        let cursor = self.cursor;
        self.cursor = (cursor + self.window.slot_len()) & self.mask;
        // SAFETY: the cursor is reduced to the window.
        unsafe { self.window.base().add(cursor).cast() }
    }
}
