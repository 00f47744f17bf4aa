//! The device's end of a receive queue.

use mlx5::wqe::size::SEGMENT;
use mlx5::wqe::{data, data_len, marker, record};

use super::memory::{Memory, Place};
use crate::iommu::{Pages, Record};
use crate::key::Rights;
use crate::link::Payload;
use crate::transport::Fault;

pub(super) struct ReceiveQueue {
    memory: Pages,
    record: Record,
    byte_mask: usize,
    wqe_len: usize,
    pub domain: u32,
    /// The oldest WQE that has not completed.
    next: u32,
    /// The doorbell record, as last read.
    posted: u16,
}

impl ReceiveQueue {
    pub fn new(
        memory: Pages,
        record: Record,
        log_wqes: u32,
        log_segments: u32,
        domain: u32,
    ) -> Self {
        Self {
            memory,
            record,
            byte_mask: (SEGMENT << log_segments << log_wqes) - 1,
            wqe_len: SEGMENT << log_segments,
            domain,
            next: 0,
            posted: 0,
        }
    }

    /// The ring's length in bytes.
    pub fn len(&self) -> usize {
        self.byte_mask + 1
    }

    pub fn restart(&mut self) {
        (self.next, self.posted) = (0, 0);
    }

    #[inline(always)]
    pub fn record(&self) -> u16 {
        self.record.word(record::RCV_DBR) as u16
    }

    #[inline(always)]
    pub fn has_wqe(&mut self) -> bool {
        self.next as u16 != self.posted || {
            self.posted = self.record();
            self.next as u16 != self.posted
        }
    }

    /// Takes the oldest WQE, and returns its number.
    #[inline(always)]
    pub fn pop(&mut self) -> u16 {
        let taken = self.next;
        self.next = taken.wrapping_add(1);
        taken as u16
    }

    /// Stores `payload` from byte `offset` of the oldest WQE's buffers.
    #[inline(always)]
    pub fn scatter(&self, offset: u32, payload: Payload, memory: &mut Memory) -> Result<(), Fault> {
        match self.buffer(0) {
            Some((place, len)) if offset as usize + payload.len() <= len => {
                write(place.offset_by(offset as usize), payload, memory)
            }
            _ => self.scatter_widely(offset as usize, payload, memory),
        }
    }

    /// The bytes that the oldest WQE can take.
    pub fn capacity(&self) -> usize {
        self.buffers().map(|(_, len)| len).sum()
    }

    #[cold]
    fn scatter_widely(
        &self,
        mut skip: usize,
        mut payload: Payload,
        memory: &mut Memory,
    ) -> Result<(), Fault> {
        if skip + payload.len() > self.capacity() {
            return Err(Fault::LocalLength);
        }
        for (place, len) in self.buffers() {
            let skipped = skip.min(len);
            let run = (len - skipped).min(payload.len());
            write(place.offset_by(skipped), payload.part(0, run), memory)?;
            (skip, payload) = (skip - skipped, payload.part(run, payload.len() - run));
        }
        Ok(())
    }

    fn buffers(&self) -> impl Iterator<Item = (Place, usize)> {
        (0..self.wqe_len / SEGMENT).map_while(|position| self.buffer(position))
    }

    #[inline(always)]
    fn buffer(&self, position: usize) -> Option<(Place, usize)> {
        let start = (self.next as usize * self.wqe_len) & self.byte_mask;
        let bytes = self.memory.segment(start + position * SEGMENT);
        let place = Place {
            domain: self.domain,
            key: data::LKEY.get(&bytes),
            address: data::ADDR.get(&bytes),
        };
        (place.key != marker::INVALID_LKEY)
            .then(|| (place, data_len(data::BYTE_COUNT.get(&bytes)) as usize))
    }
}

#[inline(always)]
fn write(place: Place, payload: Payload, memory: &mut Memory) -> Result<(), Fault> {
    memory.write(place, Rights::LOCAL_WRITE, payload).map_err(|_| Fault::LocalProtection)
}
