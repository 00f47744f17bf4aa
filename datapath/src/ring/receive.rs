//! The ring of a receive queue whose WQEs are one data segment each, and so need no terminator.

use std::ptr::NonNull;

use super::{Data, RingMemory, barrier};

pub(crate) struct ReceiveRing {
    ring: NonNull<[u64; 2]>,
    mask: u16,
    record: NonNull<u32>,
    written: u16,
}

impl ReceiveRing {
    /// # Safety
    /// The memory must hold `entries` segments, and outlive the ring.
    pub unsafe fn new(memory: RingMemory) -> Self {
        Self {
            ring: memory.ring.cast(),
            mask: (memory.entries - 1) as u16,
            record: memory.record,
            written: 0,
        }
    }

    /// Starts from nothing, as the device does after a reset of the QP.
    pub fn restart(&mut self) {
        self.written = 0;
        self.publish();
    }

    /// The caller sees to it that the ring has room.
    #[inline(always)]
    pub fn push(&mut self, data: Data) {
        let written = self.written;
        self.written = written.wrapping_add(1);
        // SAFETY: the index is reduced to the ring.
        unsafe {
            self.ring.add(usize::from(written & self.mask)).write(data.words().map(u64::to_be))
        };
    }

    /// Hands the device what has been pushed. A receive queue has no doorbell.
    #[inline(always)]
    pub fn publish(&mut self) {
        let (record, written) = (self.record, u32::from(self.written));
        barrier::before_device();
        // SAFETY: the record is valid by `new`'s contract.
        unsafe { record.write_volatile(written.to_be()) };
    }
}
