//! Cards whose QP contexts do not tell the truth about what was executed.

use std::collections::BTreeMap;

use super::expected;
use crate::engine::queue_pair::State;
use crate::engine::queues::Queues;
use crate::link::{OwnedPacket, Packet, Peer};

/// How long a flawed card sits on a SEND that no other packet follows.
const LAG_STEPS: u32 = 64;

/// A way in which the next PSN that QUERY_QP says a responder expects can mislead. No real card is
/// known to have any of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// It goes on counting the packets that arrive in the error state.
    MovesInError,
    /// It passes a packet that was refused with a fatal NAK.
    PassesRejected,
    /// It passes a SEND some time before the receive completes. A stop in between flushes that.
    PassesUndelivered,
    /// It cannot be tested, because packets between the QPs of one poller are lost.
    NoLoopback,
}

pub(super) struct Flawed {
    flaw: Flaw,
    /// This engine, as the link names it.
    itself: Peer,
    /// By how many packets a QP's report is ahead of the truth.
    leads: BTreeMap<u32, u32>,
    /// The last packet of a SEND that has been passed, and the steps until it executes.
    lagging: BTreeMap<u32, (OwnedPacket, u32)>,
}

impl Flawed {
    pub fn new(flaw: Flaw, itself: Peer) -> Self {
        Self { flaw, itself, leads: BTreeMap::new(), lagging: BTreeMap::new() }
    }

    pub fn lead(&self, number: u32) -> u32 {
        self.leads.get(&number).unwrap_or(&0) + u32::from(self.lagging.contains_key(&number))
    }

    pub fn act(&mut self, queues: &mut Queues, mut deliver: impl FnMut(&mut Queues, &Packet)) {
        self.leads.retain(|&number, _| state(queues, number) == State::Error);
        self.lagging.retain(|&number, (packet, steps)| match state(queues, number) {
            State::Reset => false,
            State::Error => true,
            _ => {
                *steps -= 1;
                if *steps == 0 {
                    deliver(queues, &packet.borrow());
                }
                *steps != 0
            }
        });
    }

    pub fn deliver(
        &mut self,
        queues: &mut Queues,
        packet: &Packet,
        mut deliver: impl FnMut(&mut Queues, &Packet),
    ) {
        if self.flaw == Flaw::NoLoopback && packet.from == self.itself {
            return;
        }
        let bth = packet.headers.bth();
        let number = bth.destination_qp;
        if !bth.opcode.is_reliable() || bth.opcode.is_response() {
            return deliver(queues, packet);
        }
        if state(queues, number) != State::Error
            && let Some((earlier, _)) = self.lagging.remove(&number)
        {
            deliver(queues, &earlier.borrow());
        }
        let was_stopped = state(queues, number) == State::Error;
        let is_next = |queues: &mut Queues, lead| {
            expected(queues, number).is_some_and(|psn| psn + lead == bth.psn)
        };
        if self.flaw == Flaw::PassesUndelivered
            && !was_stopped
            && bth.opcode.as_send().is_some_and(|position| position.last)
            && is_next(queues, 0)
            && queues.get(number).is_some_and(|qp| qp.rq.has_wqe())
        {
            self.lagging.insert(number, (packet.into(), LAG_STEPS));
            return;
        }
        deliver(queues, packet);
        let counts = match self.flaw {
            Flaw::MovesInError => was_stopped,
            Flaw::PassesRejected => !was_stopped && state(queues, number) == State::Error,
            Flaw::PassesUndelivered | Flaw::NoLoopback => false,
        };
        if counts && is_next(queues, self.lead(number)) {
            *self.leads.entry(number).or_default() += 1;
        }
    }
}

fn state(queues: &mut Queues, number: u32) -> State {
    queues.get(number).map_or(State::Reset, |qp| qp.state)
}
