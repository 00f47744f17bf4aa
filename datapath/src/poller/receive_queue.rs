//! A QP's receive queue: buffers written to the ring and entered in the ledger.

#![expect(unsafe_code, reason = "receives are written to memory shared with the device")]

use std::rc::Rc;

use wire::network::PREFIX_LEN;

use super::QpState;
use super::config::{QpConfig, Receives, Service};
use crate::buffer::{Buffer, Pool};
use crate::error::{PostError, Refused};
use crate::ring::{Data, Ledger, ReceiveRing};

/// A receive that has not completed.
pub(super) struct Entry {
    pub tag: u64,
    pub buffer: Buffer,
}

pub(super) struct ReceiveQueue {
    pub ring: ReceiveRing,
    pub ledger: Ledger<Entry>,
    /// The entries that the ledger may hold: zero while the queue is closed.
    limit: u32,
    /// The same for receives that need no further check, and otherwise zero.
    plain_limit: u32,
    /// The bytes that the device writes before the payload.
    pub prefix_len: u32,
    key: u32,
    pool: *const Pool,
    depth: u32,
    receives: Receives,
}

impl ReceiveQueue {
    /// The queue takes nothing until it is opened. The ring must hold `receive_depth` WQEs.
    pub fn new(ring: ReceiveRing, key: u32, pool: *const Pool, config: &QpConfig) -> Self {
        Self {
            ring,
            ledger: Ledger::new(config.receive_depth.next_power_of_two()),
            limit: 0,
            plain_limit: 0,
            prefix_len: if config.service == Service::Datagram { PREFIX_LEN as u32 } else { 0 },
            key,
            pool,
            depth: config.receive_depth,
            receives: config.receives,
        }
    }

    #[inline(always)]
    pub fn is_pooled(&self) -> bool {
        self.receives == Receives::Pooled
    }

    pub fn open(&mut self) {
        self.limit = self.depth;
        self.plain_limit =
            if self.receives == Receives::Manual && self.prefix_len == 0 { self.depth } else { 0 };
    }

    pub fn close(&mut self) {
        (self.limit, self.plain_limit) = (0, 0);
    }

    /// Writes the application's receive to the ring, without telling the device.
    #[inline(always)]
    pub fn push(
        &mut self,
        buffer: Buffer,
        tag: u64,
        state: &QpState,
    ) -> Result<(), Refused<Buffer>> {
        if self.ledger.len() < self.plain_limit.into() && buffer.is_lone_of(self.pool) {
            self.write(buffer, tag, 0);
            return Ok(());
        }
        self.push_unusual(buffer, tag, *state)
    }

    /// Fills the queue from the pool. False if that ran out first.
    #[inline(always)]
    pub fn refill(&mut self, pool: &Rc<Pool>) -> bool {
        let room = u64::from(self.limit).saturating_sub(self.ledger.len());
        let is_full = (0..room)
            .all(|_| pool.take().map(|buffer| self.write(buffer, 0, self.prefix_len)).is_some());
        self.ring.publish();
        is_full
    }

    #[inline(never)]
    fn push_unusual(
        &mut self,
        buffer: Buffer,
        tag: u64,
        state: QpState,
    ) -> Result<(), Refused<Buffer>> {
        let reason = if self.is_pooled() {
            PostError::Unsupported(
                "the poller fills this QP's receive queue; create it with `Receives::Manual`",
            )
        } else if !buffer.is_all_of(self.pool) {
            PostError::WrongBuffer
        } else if !buffer.is_lone_of(self.pool) {
            PostError::Unsupported("a receive takes one buffer, not a chain")
        } else if self.prefix_len != 0 && !buffer.has_headroom() {
            PostError::Unsupported(
                "a datagram is received into a pooled buffer; take one from `Poller::buffer`",
            )
        } else if self.limit == 0 {
            PostError::NotReady(state)
        } else if self.ledger.len() >= self.limit.into() {
            PostError::QueueFull
        } else {
            self.write(buffer, tag, self.prefix_len);
            return Ok(());
        };
        Err(Refused { reason, returned: buffer })
    }

    #[inline(always)]
    fn write(&mut self, buffer: Buffer, tag: u64, prefix_len: u32) {
        let data = Data {
            iova: buffer.iova() - u64::from(prefix_len),
            len: buffer.capacity() as u32 + prefix_len,
            key: self.key,
        };
        // SAFETY: every caller has compared the ledger with a limit, and none exceeds its capacity.
        unsafe { self.ledger.push(Entry { tag, buffer }) };
        self.ring.push(data);
    }
}
