//! Requests that wait in private memory while their QP recovers.
//!
//! Those that the device had are taken back from the ring, and new ones join behind them. They leave
//! in order: a request whose outcome is settled waits for any replayed READ before it.

use std::collections::VecDeque;

use mlx5::wqe::size::SEGMENT;
use mlx5::wqe::{address_vector, atomic, control, remote};

use super::{Checked, Entry, SendQueue};
use crate::address::{Destination, Remote};
use crate::buffer::Buffer;
use crate::completion::{Opcode, Status};
use crate::poller::Service;
use crate::recovery::{Fate, Posted};
use crate::request::{Payload, Request};
use crate::ring::{Doorbell, Flags};

/// A request that owns all of its description.
pub(in crate::poller) struct Held {
    /// With no payload and no destination.
    request: Request<'static>,
    inline: Vec<u8>,
    destination: Option<Destination>,
    pub buffer: Option<Buffer>,
    pub len: u32,
    pub fate: Fate,
    /// The syndromes of its own CQE.
    pub detail: u64,
}

#[derive(Default)]
pub(in crate::poller) struct Holding {
    pub is_on: bool,
    /// Nothing is replayed behind this request, by the count of those before it, until it has ended.
    pub goes_alone: Option<u64>,
    pub requests: VecDeque<Held>,
}

impl Held {
    pub(super) fn new(request: Request, len: u32) -> Self {
        let (bare, destination) = (request.bare(), request.destination.cloned());
        let (inline, buffer) = match request.payload {
            Payload::Inline(bytes) => (bytes.to_vec(), None),
            Payload::Buffer(buffer) => (Vec::new(), Some(buffer)),
        };
        Self { request: bare, inline, destination, buffer, len, fate: Fate::Replay, detail: 0 }
    }

    pub fn opcode(&self) -> Opcode {
        self.request.opcode
    }

    pub fn tag(&self) -> u64 {
        self.request.tag
    }

    /// Settles it as never to be sent, unless it is settled already.
    pub fn abandon(&mut self) {
        self.fate = match self.fate {
            Fate::Replay => Fate::Ends(Status::NotExecuted),
            Fate::Rewrite => Fate::Ends(Status::Interrupted),
            settled => settled,
        };
    }
}

impl SendQueue {
    /// Keeps new requests from the device, after handing it what a forgotten burst held back.
    pub fn hold(&mut self, doorbell: &mut Doorbell) {
        self.close_burst(doorbell);
        self.close();
        self.holding.is_on = true;
    }

    /// The ledger, as the cut needs it. `failure` gives the status of a request by its number.
    pub fn posted(&self, failure: impl Fn(u64) -> Option<Status>) -> Vec<Posted> {
        let ends = self.ledger.iter().skip(1).map(|next| next.first_psn).chain([self.next_psn()]);
        let describe = |((number, entry), end): ((u64, &Entry), u64)| Posted {
            opcode: entry.opcode,
            psns: entry.first_psn..end,
            failure: failure(number),
        };
        (self.ledger.retired()..).zip(self.ledger.iter()).zip(ends).map(describe).collect()
    }

    /// The completed requests that used up one of the peer's receives since the last reset, wrapping.
    pub fn delivered(&self) -> u32 {
        let pending = self.ledger.iter().filter(|entry| entry.opcode.uses_receive()).count();
        self.messages.wrapping_sub(pending as u64) as u32
    }

    /// Takes every request back from the ring, which the device must have let go of. `settle` is
    /// given each, with its number.
    pub fn withdraw(&mut self, mut settle: impl FnMut(u64, &mut Held)) {
        let count = self.ledger.len() as usize;
        for number in self.ledger.retired()..self.ledger.posted() {
            let Some(entry) = self.ledger.pop() else { break };
            let was_partly_placed = entry.was_partly_placed;
            let mut held = self.read_back(entry);
            settle(number, &mut held);
            if was_partly_placed && held.fate == Fate::Replay {
                held.fate = Fate::Rewrite;
            }
            self.holding.requests.push_back(held);
        }
        self.holding.requests.rotate_right(count);
        self.withdrawn += count as u64;
    }

    /// The oldest request, if its outcome is settled and nothing is pending before it.
    pub fn take_settled(&mut self) -> Option<(Held, Status)> {
        let Fate::Ends(status) = self.holding.requests.front()?.fate else { return None };
        let held = self.holding.requests.pop_front_if(|_| self.ledger.is_empty())?;
        self.settled += 1;
        Some((held, status))
    }

    /// Gives the device the requests up to the first that is settled, and stops holding if none is left.
    pub fn replay(&mut self, doorbell: &mut Doorbell) {
        let first = self.ledger.posted();
        while !self.is_out_of_psns()
            && (self.ledger.is_empty() || self.holding.goes_alone != Some(self.ended()))
            && let Some(held) =
                self.holding.requests.pop_front_if(|held| !matches!(held.fate, Fate::Ends(_)))
        {
            let Held { request, inline, destination, buffer, len, fate, .. } = held;
            let payload = buffer.map_or(Payload::Inline(&inline), Payload::Buffer);
            let checked = Checked::general(len, self);
            self.write(
                Request { payload, destination: destination.as_ref(), ..request },
                checked,
                None,
            );
            if let Some(entry) = self.ledger.get_mut(self.ledger.len() - 1) {
                entry.was_partly_placed = fate == Fate::Rewrite;
            }
        }
        if let Some(newest) = self
            .ledger
            .get(self.ledger.len().wrapping_sub(1))
            .filter(|_| self.ledger.posted() != first)
        {
            // Always reported, since what is still held waits for it.
            self.ring.ring_burst(newest.wqe_counter, Flags::SIGNALLED, false, doorbell);
        }
        if self.holding.requests.is_empty() {
            self.holding.is_on = false;
            self.open(self.mtu);
        }
    }

    fn read_back(&self, entry: Entry) -> Held {
        let Entry { tag, buffer, len, wqe_counter, opcode, .. } = entry;
        let mut reader = self.ring.reader(wqe_counter);
        let first = reader.segments::<SEGMENT>();
        let destination = (self.service == Service::Datagram)
            .then(|| Destination(reader.segments::<{ address_vector::LEN }>()));
        let target = if opcode.is_send() { [0; SEGMENT] } else { reader.segments() };
        let operands = if opcode.is_atomic() { reader.segments() } else { [0; SEGMENT] };
        let inline_len = if buffer.is_some() || opcode.is_atomic() { 0 } else { len as usize };
        let request = Request {
            opcode,
            flags: control::FM_CE_SE.get(&first) as u8,
            immediate: control::IMM.get(&first),
            tag,
            remote: Remote { address: remote::RADDR.get(&target), key: remote::RKEY.get(&target) },
            swap_or_add: atomic::SWAP_ADD.get(&operands),
            compare: atomic::COMPARE.get(&operands),
            payload: Payload::Inline(&[]),
            destination: None,
        };
        let inline = reader.inline(inline_len);
        Held { request, inline, destination, buffer, len, fate: Fate::Replay, detail: 0 }
    }
}
