//! Taking completions: each CQE goes back to its queue, whose ledger says what it was.

#![expect(unsafe_code, reason = "the CQ is memory shared with the device")]

use std::collections::VecDeque;
use std::hint::cold_path;

use mlx5::cqe::{cqe64, opcode as cqe_opcode};

use super::Poller;
use super::queue_pair::QueuePair;
use crate::completion::Completion;
use crate::ring::{CompletionRing, Cqe};

/// A card's CQ may never run dry, so the poller's other work is also done after this many entries:
/// often if receive queues wait for it, and otherwise seldom.
const SHORT_STRETCH: u32 = 64;
const LONG_STRETCH: u32 = 1024;

/// A poller's CQ, and the completions that come before anything in it.
pub(super) struct Completions {
    pub ring: CompletionRing,
    /// Taken from the CQ, or made up, outside a poll. While there are any, the ring has no stretch.
    backlog: VecDeque<Completion>,
    stretch: u32,
}

impl Completions {
    pub fn new(ring: CompletionRing) -> Self {
        Self { ring, backlog: VecDeque::with_capacity(1), stretch: LONG_STRETCH }
    }

    pub fn expect_pooled_receives(&mut self) {
        self.stretch = SHORT_STRETCH;
        self.ring.allow(0);
    }

    /// Keeps a completion for a later poll.
    pub fn defer(&mut self, completion: Completion) {
        self.backlog.push_back(completion);
        self.ring.allow(0);
    }
}

impl Poller {
    /// The next completion, if there is one. Call it in a loop: it also does the poller's other work.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        loop {
            if let Some(completion) = self.take_plain() {
                self.cq.ring.publish();
                return Some(completion);
            }
            cold_path();
            match self.cq.backlog.pop_front() {
                None if self.turn() => {}
                deferred => return deferred,
            }
        }
    }

    /// Hands `take` the completions that are ready, up to `max`, and counts them. It does what
    /// [`poll`](Self::poll) does, for less per completion, but `take` cannot post.
    #[inline(always)]
    pub fn poll_batch(&mut self, max: usize, mut take: impl FnMut(Completion)) -> usize {
        let mut left = max;
        while left != 0 {
            let taken = self.take_run(left, &mut take);
            left -= taken;
            if taken != 0 {
                continue;
            }
            if let Some(deferred) = self.cq.backlog.pop_front() {
                take(deferred);
                left -= 1;
            } else if (left != max && self.cq.ring.peek().is_none()) || !self.turn() {
                break;
            }
        }
        self.cq.ring.publish();
        max - left
    }

    /// Moves what the CQ holds to the backlog, so that the ledgers show what the device still has.
    pub(super) fn empty_cq(&mut self) {
        let mut entries_left = self.cq.ring.entries();
        while let Some(cqe) = self.cq.ring.peek().filter(|_| entries_left != 0) {
            self.defer_any(cqe);
            entries_left -= u32::from(self.cq.ring.peek() != Some(cqe));
        }
    }

    /// Everything rare is left, untouched, for [`Self::turn`], so that this is one straight run.
    #[inline(always)]
    fn take_plain(&mut self) -> Option<Completion> {
        let cqe = self.cq.ring.peek_success()?;
        // SAFETY: it lies in the stretch.
        unsafe { self.retire(cqe) }
    }

    /// Takes up to `max` plain completions of one queue, and finds that queue only once.
    #[inline(always)]
    fn take_run(&mut self, max: usize, take: &mut impl FnMut(Completion)) -> usize {
        let ring = &mut self.cq.ring;
        let Some(first) = ring.peek_success() else { return 0 };
        let position = first.get(cqe64::USER_INDEX);
        let Some(qp) = self.qps.at(position) else { return 0 };
        let max = max.min(ring.stretch_left());
        let (kind, mut cqe, mut left) = (first.kind(), first, max);
        macro_rules! run {
            ($retire:ident) => {
                // SAFETY: `max` keeps the run within the stretch.
                while let Some(completion) = unsafe { qp.$retire(cqe, ring) } {
                    take(completion);
                    left -= 1;
                    if left == 0 {
                        break;
                    }
                    // SAFETY: likewise.
                    let Some(next) = (unsafe { ring.peek_like(kind) }) else { break };
                    cqe = next;
                }
            };
        }
        if first.opcode() == cqe_opcode::REQ {
            run!(retire_send);
        } else {
            self.hungry.note(qp, position);
            run!(retire_receive);
        }
        max - left
    }

    /// Takes one entry off the queue that a successful CQE names.
    ///
    /// # Safety
    /// As for [`CompletionRing::step`].
    #[inline(always)]
    unsafe fn retire(&mut self, cqe: Cqe) -> Option<Completion> {
        let position = cqe.get(cqe64::USER_INDEX);
        let qp = self.qps.at(position)?;
        if cqe.opcode() == cqe_opcode::REQ {
            // SAFETY: the caller vouches for the step.
            unsafe { qp.retire_send(cqe, &mut self.cq.ring) }
        } else {
            self.hungry.note(qp, position);
            // SAFETY: the caller vouches for the step.
            unsafe { qp.retire_receive(cqe, &mut self.cq.ring) }
        }
    }

    /// Takes the next entry, whatever it is, to the backlog.
    #[inline(never)]
    fn defer_any(&mut self, cqe: Cqe) {
        if !cqe.is_success() {
            return self.take_failure(cqe);
        }
        self.cq.ring.allow(1);
        // SAFETY: it is the stretch's one entry.
        match unsafe { self.retire(cqe) } {
            Some(completion) => self.cq.defer(completion),
            // It matches nothing that was posted.
            None => self.cq.ring.pass(cqe),
        }
        self.cq.ring.publish();
    }

    /// What a poll does when the fast path has nothing, and the backlog is empty. True if it now has
    /// something to look at.
    #[inline(never)]
    fn turn(&mut self) -> bool {
        if self.cq.ring.is_stretch_over() {
            self.begin_stretch();
            return true;
        }
        match self.cq.ring.peek() {
            Some(cqe) => self.defer_any(cqe),
            None => self.advance(),
        }
        self.cq.ring.is_stretch_over() || self.cq.ring.peek().is_some()
    }

    #[inline(never)]
    fn begin_stretch(&mut self) {
        self.cq.ring.allow(self.cq.stretch);
        self.refill();
        self.count_turns(self.cq.stretch / 4);
    }
}

impl QueuePair {
    /// A send CQE also stands for the unsignalled requests before its own, and is passed only with that.
    ///
    /// # Safety
    /// As for [`CompletionRing::step`].
    #[inline(always)]
    unsafe fn retire_send(&mut self, cqe: Cqe, ring: &mut CompletionRing) -> Option<Completion> {
        if self.sq.ledger.is_empty() {
            return None;
        }
        // SAFETY: the ledger is not empty, and the caller vouches for the step.
        unsafe {
            let entry = self.sq.ledger.pop_unchecked();
            if entry.wqe_counter == cqe.wqe_counter() {
                ring.step(cqe);
            }
            Some(self.send_succeeded(entry))
        }
    }

    /// # Safety
    /// As for [`CompletionRing::step`].
    #[inline(always)]
    unsafe fn retire_receive(&mut self, cqe: Cqe, ring: &mut CompletionRing) -> Option<Completion> {
        if self.rq.ring.ledger.is_empty() {
            return None;
        }
        // SAFETY: the ledger is not empty, and the caller vouches for the step.
        unsafe {
            ring.step(cqe);
            let entry = self.rq.ring.ledger.pop_unchecked();
            Some(self.receive_succeeded(entry, cqe))
        }
    }
}
