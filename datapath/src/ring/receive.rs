//! The ring of a receive queue whose WQEs are one data segment each, and so need no terminator.
//!
//! The ring and its ledger are the same size and share one count, so they cannot disagree.

use std::ptr::NonNull;

use super::{Data, Ledger, RingMemory, barrier};

pub(crate) struct ReceiveRing<T> {
    pub ledger: Ledger<T>,
    ring: NonNull<[u64; 2]>,
    record: NonNull<u32>,
}

impl<T> ReceiveRing<T> {
    /// # Safety
    /// The memory must hold `entries` segments, and outlive the ring.
    pub unsafe fn new(memory: RingMemory) -> Self {
        Self {
            ledger: Ledger::new(memory.entries),
            ring: memory.ring.cast(),
            record: memory.record,
        }
    }

    /// Starts from nothing, as the device does after a reset of the QP. The ledger must be empty.
    pub fn restart(&mut self) {
        self.ledger.restart();
        self.publish();
    }

    /// Adds a receive, and publishes the ring if it is the last for now.
    ///
    /// # Safety
    /// The ledger must not be full.
    #[inline(always)]
    pub unsafe fn push(&mut self, data: Data, entry: T, is_last: bool) {
        let number = self.ledger.posted();
        // SAFETY: the position is reduced to the ring, and the caller vouches for the room.
        unsafe {
            let wqe = self.ring.add(self.ledger.position(number));
            self.ledger.push(entry);
            wqe.write(data.words());
        }
        if is_last {
            self.publish_count(number + 1);
        }
    }

    /// Hands the device what has been pushed. A receive queue has no doorbell.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.publish_count(self.ledger.posted());
    }

    #[inline(always)]
    fn publish_count(&mut self, posted: u64) {
        barrier::before_device();
        // SAFETY: the record is valid by `new`'s contract.
        unsafe { self.record.write_volatile(u32::from(posted as u16).to_be()) };
    }
}
