//! A poller's doorbell register. Nobody else stores to it, so it needs no lock.

use std::fmt;
use std::ptr::NonNull;

use mlx5::wqe::size::BLOCK;
use pci::DoorbellWindow;

use super::barrier;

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
    mode: DoorbellMode,
    cursor: usize,
    mask: usize,
    window: DoorbellWindow,
}

impl Doorbell {
    /// The window must be write-combining if, and only if, the mode is BlueFlame.
    pub fn new(window: DoorbellWindow, mode: DoorbellMode) -> Self {
        Self { mode, cursor: 0, mask: window.slot_len() * window.slots() - 1, window }
    }

    pub fn mode(&self) -> DoorbellMode {
        self.mode
    }

    /// Whether a WQE of this many blocks can go through [`Self::copy`].
    #[inline(always)]
    pub fn takes_copy_of(&self, blocks: u32) -> bool {
        self.mode == DoorbellMode::BlueFlame && blocks as usize * BLOCK <= self.window.slot_len()
    }

    /// Rings with the first eight bytes of the last WQE, as they lie in memory.
    #[inline(always)]
    pub fn ring(&mut self, first_word: u64) {
        let combines = self.mode == DoorbellMode::BlueFlame;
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
    /// # Safety
    /// [`Self::takes_copy_of`] must allow `blocks`, and `block` must give a readable block for each.
    #[inline(always)]
    pub unsafe fn copy(&mut self, blocks: u32, block: impl Fn(u32) -> NonNull<u64>) {
        const WORDS: usize = BLOCK / 8;
        let slot = self.next_slot();
        barrier::flush_combined();
        for index in 0..blocks {
            let from = block(index);
            for word in 0..WORDS {
                // SAFETY: the caller vouches for both sides.
                unsafe {
                    slot.add(index as usize * WORDS + word).write_volatile(from.add(word).read())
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
