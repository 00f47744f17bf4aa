//! Keeping pooled receive queues full. The work follows the QPs that have received, not all QPs.

use std::collections::VecDeque;
use std::hint::cold_path;

use super::Poller;
use super::queue_pair::QueuePair;

/// Ends the list. No QP has this position.
const NOBODY: u32 = u32::MAX;

/// The QPs that have room for pooled receives, by position.
pub(super) struct Hungry {
    /// Those that have received since the last refill, linked through the QPs themselves, so that
    /// joining is three stores and no call.
    newest: u32,
    /// Those that found the pool empty, in the order in which they get what comes back.
    starved: VecDeque<u32>,
}

impl Default for Hungry {
    fn default() -> Self {
        Self { newest: NOBODY, starved: VecDeque::new() }
    }
}

impl Hungry {
    #[inline(always)]
    pub fn note(&mut self, qp: &mut QueuePair, position: u32) {
        if qp.asks_for_buffers {
            cold_path();
            qp.asks_for_buffers = false;
            qp.next_hungry = std::mem::replace(&mut self.newest, position);
        }
    }

    #[inline(always)]
    pub fn is_anybody(&self) -> bool {
        (self.newest != NOBODY) | !self.starved.is_empty()
    }

    /// So that starving allocates nothing.
    pub fn reserve(&mut self, qps: usize) {
        self.starved.reserve(qps);
    }
}

impl Poller {
    /// Leaves no QP on the linked list, so one may be destroyed afterwards.
    #[inline(always)]
    pub(super) fn refill(&mut self) {
        if !self.hungry.starved.is_empty() {
            self.feed_starved();
        }
        while let Some(qp) = self.qps.at(self.hungry.newest) {
            let position = std::mem::replace(&mut self.hungry.newest, qp.next_hungry);
            qp.asks_for_buffers = qp.rq.refill(&self.pool);
            if !qp.asks_for_buffers {
                self.hungry.starved.push_back(position);
            }
        }
    }

    /// Out of line, since applications take buffers in many places.
    #[inline(never)]
    pub(super) fn feed_before_lending(&mut self) {
        self.refill();
    }

    #[cold]
    fn feed_starved(&mut self) {
        while let Some(&position) = self.hungry.starved.front() {
            if let Some(qp) = self.qps.at(position) {
                if !qp.rq.refill(&self.pool) {
                    return self.hungry.starved.rotate_left(1);
                }
                qp.asks_for_buffers = true;
            }
            self.hungry.starved.pop_front();
        }
    }

    /// Takes a QP that is about to go off both lists.
    pub(super) fn stop_feeding(&mut self, position: u32) {
        self.refill();
        self.hungry.starved.retain(|&starved| starved != position);
    }
}
