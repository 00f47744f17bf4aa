//! A QP's send queue: requests checked, written to the ring and entered in the ledger.
//!
//! A request's ledger entry and its WQE, which holds the rest of its description and any inline
//! bytes, both stay untouched until it is retired.

#![expect(unsafe_code, reason = "requests are written to memory shared with the device")]

use std::ptr::NonNull;

use mlx5::wqe::flag;
use wire::Psn;

use super::QpState;
use super::config::{QpConfig, Service, Signalling};
use crate::buffer::{Buffer, Pool};
use crate::completion::Opcode;
use crate::driver::{Attributes, random};
use crate::error::{PostError, Refused};
use crate::request::{Payload, Request};
use crate::ring::{Control, Data, Doorbell, Ledger, SendRing, Written};

/// No long request starts with more PSNs than this outstanding. It adds at most 2²², so they stay
/// within half their circle, and a 24-bit PSN from the peer has only one meaning.
const MAX_OUTSTANDING_PSNS: u64 = 1 << 21;
/// A request of this many packets is always signalled, so that a queue that waits for PSNs is sure
/// of a report: the deepest queue of shorter ones stays within the limit.
const LONG_PACKETS: u32 = 64;

/// A request that has not completed.
pub(super) struct Entry {
    pub tag: u64,
    pub buffer: Option<Buffer>,
    /// Its PSNs run from here to the next entry's.
    pub first_psn: u64,
    pub len: u32,
    pub wqe_counter: u16,
    pub opcode: Opcode,
    /// The peer is known to have executed it.
    pub executed: bool,
}

/// The kinds of request that a queue may or may not take.
#[derive(Clone, Copy)]
enum Kind {
    Connected,
    Atomic,
    Datagram,
    Impossible,
}

/// A request that has been found fit to post.
#[derive(Clone, Copy)]
struct Checked {
    len: u32,
    packets: u32,
    /// Whether a buffer is anything but one run of bytes.
    is_scattered: bool,
}

/// Where the device puts what atomics find: a word for each position in the ledger.
#[derive(Clone, Copy)]
pub(super) struct Results {
    pub words: NonNull<u64>,
    pub iova: u64,
}

pub(super) struct SendQueue {
    pub ring: SendRing,
    pub ledger: Ledger<Entry>,
    /// For each kind, the entries that the ledger may hold: zero where the answer is no, so that
    /// one comparison stands for the QP's state, its service and its room.
    limits: [u32; 4],
    pub next_psn: u64,
    signal_mask: u64,
    /// The flags of the last request before a doorbell.
    closing_flags: u8,
    key: u32,
    pool: *const Pool,
    mtu: u32,
    /// The longest inline payload that is also one packet.
    short_inline: u32,
    results: Results,
    depth: u32,
    service: Service,
    has_atomics: bool,
    max_inline: u32,
    max_gather: u32,
    max_message_len: u32,
}

impl Request<'_> {
    #[inline(always)]
    fn kind(&self) -> Kind {
        match self.destination {
            Some(_) if self.opcode.is_send() => Kind::Datagram,
            Some(_) => Kind::Impossible,
            None if self.opcode.is_atomic() => Kind::Atomic,
            None => Kind::Connected,
        }
    }
}

impl SendQueue {
    /// The queue takes nothing until it is opened.
    ///
    /// # Safety
    /// The ring must hold a full queue of the longest requests that `config` allows, and `results`
    /// a word for each of [`Self::ledger_len`] entries, for as long as the queue exists.
    pub unsafe fn new(
        ring: SendRing,
        results: Results,
        key: u32,
        pool: *const Pool,
        config: &QpConfig,
        device: &Attributes,
    ) -> Self {
        let (signal_mask, closing_flags) = match config.signalling {
            Signalling::LastOfBurst => (u64::MAX, flag::CQ_UPDATE),
            Signalling::Every(interval) => (u64::from(interval) - 1, 0),
        };
        Self {
            ring,
            ledger: Ledger::new(Self::ledger_len(config)),
            limits: [0; 4],
            next_psn: config.first_psn.unwrap_or_else(|| random::generator().u32(..1 << 24)).into(),
            signal_mask,
            closing_flags,
            key,
            pool,
            mtu: 0,
            short_inline: 0,
            results,
            depth: config.send_depth,
            service: config.service,
            has_atomics: device.atomics,
            max_inline: config.max_inline,
            max_gather: config.max_gather,
            max_message_len: device.max_message_len,
        }
    }

    pub fn ledger_len(config: &QpConfig) -> u32 {
        config.send_depth.next_power_of_two()
    }

    /// Starts taking requests, for a path with this MTU.
    pub fn open(&mut self, mtu: u32) {
        (self.mtu, self.short_inline) = (mtu, self.max_inline.min(mtu));
        for kind in [Kind::Connected, Kind::Atomic, Kind::Datagram] {
            self.limits[kind as usize] =
                if self.unsupported(kind).is_none() { self.depth } else { 0 };
        }
    }

    pub fn close(&mut self) {
        self.limits = [0; 4];
    }

    /// The requests that can be posted now.
    #[inline(always)]
    pub fn room(&self) -> usize {
        let limit = self.limits[Kind::Connected as usize] | self.limits[Kind::Datagram as usize];
        u64::from(limit).saturating_sub(self.ledger.len()) as usize
    }

    /// Writes a request to the ring, without telling the device. `closes` says that a doorbell follows.
    #[inline(always)]
    pub fn push<'a>(
        &mut self,
        request: Request<'a>,
        closes: bool,
        state: &QpState,
    ) -> Result<Written, Refused<Request<'a>>> {
        let has_room = self.ledger.len() < self.limits[request.kind() as usize].into();
        let one_packet = |len| Checked { len, packets: 1, is_scattered: false };
        match &request.payload {
            Payload::Inline(bytes) if has_room && bytes.len() <= self.short_inline as usize => {
                let checked = one_packet(bytes.len() as u32);
                Ok(self.write(request, checked, closes))
            }
            Payload::Buffer(buffer)
                if has_room
                    && buffer.is_lone_of(self.pool)
                    && buffer.filled().wrapping_sub(1) < self.mtu =>
            {
                let checked = one_packet(buffer.filled());
                Ok(self.write(request, checked, closes))
            }
            _ => {
                // Built afresh, so that the common case need not keep the request in memory.
                self.push_unusual(Request { ..request }, closes, *state)
            }
        }
    }

    /// Tells the device of any requests that it does not know of.
    #[inline(always)]
    pub fn flush(&mut self, doorbell: &mut Doorbell) {
        if self.ring.has_unrung()
            && let Some(newest) = self.ledger.get(self.ledger.len().wrapping_sub(1))
        {
            self.ring.add_flags(newest.wqe_counter, self.closing_flags);
            self.ring.ring(self.ring.newest(newest.wqe_counter), doorbell);
        }
    }

    /// What the atomic that was retired last has found.
    #[inline(always)]
    pub fn last_result(&self) -> u64 {
        // SAFETY: there is a word for each position.
        unsafe {
            self.results.words.add(self.ledger.position(self.ledger.retired() - 1)).read_volatile()
        }
    }

    /// Whether the device owes a CQE for any request, whatever becomes of it.
    pub fn awaits_report(&self) -> bool {
        self.ledger.iter().any(|entry| self.ring.is_signalled(entry.wqe_counter))
    }

    #[inline(never)]
    fn push_unusual<'a>(
        &mut self,
        request: Request<'a>,
        closes: bool,
        state: QpState,
    ) -> Result<Written, Refused<Request<'a>>> {
        match self.check(&request, state) {
            Ok(checked) => Ok(self.write(request, checked, closes)),
            Err(reason) => Err(Refused { reason, returned: request }),
        }
    }

    /// What can never be posted is refused before what merely cannot be yet.
    fn check(&self, request: &Request, state: QpState) -> Result<Checked, PostError> {
        self.unsupported(request.kind()).map_or(Ok(()), |why| Err(PostError::Unsupported(why)))?;
        let len = match &request.payload {
            Payload::Inline(bytes) if bytes.len() > self.max_inline as usize => {
                return Err(PostError::InlineTooLong { len: bytes.len(), max: self.max_inline });
            }
            Payload::Inline(bytes) => bytes.len() as u64,
            Payload::Buffer(buffer) if !buffer.is_all_of(self.pool) => {
                return Err(PostError::WrongBuffer);
            }
            Payload::Buffer(buffer) => {
                let (buffers, len) = buffer
                    .parts()
                    .fold((0, 0), |(count, len), part| (count + 1, len + u64::from(part.1)));
                if buffers > self.max_gather as usize {
                    return Err(PostError::GatherTooLong { buffers, max: self.max_gather });
                }
                len
            }
        };
        let limit = self.limits[request.kind() as usize];
        if limit == 0 {
            return Err(PostError::NotReady(state));
        }
        let max = if self.service == Service::Datagram { self.mtu } else { self.max_message_len };
        if len > max.into() {
            return Err(PostError::MessageTooLong { len, max });
        }
        let packets = Psn::count_for(len as u32, self.mtu.ilog2());
        let oldest_psn = self.ledger.get(0).map(|oldest| oldest.first_psn);
        let too_many_psns =
            oldest_psn.is_some_and(|oldest| self.next_psn - oldest > MAX_OUTSTANDING_PSNS);
        if self.ledger.len() >= limit.into() || too_many_psns {
            return Err(PostError::QueueFull);
        }
        Ok(Checked { len: len as u32, packets, is_scattered: true })
    }

    fn unsupported(&self, kind: Kind) -> Option<&'static str> {
        match (self.service, kind) {
            (Service::Reliable, Kind::Connected) | (Service::Datagram, Kind::Datagram) => None,
            (Service::Reliable, Kind::Atomic) => {
                (!self.has_atomics).then_some("this device has no atomics")
            }
            (Service::Reliable, _) => {
                Some("a reliable QP sends only to its peer; leave out `Request::to`")
            }
            (Service::Datagram, _) => {
                Some("a datagram QP takes only SENDs, each with `Request::to`")
            }
        }
    }

    #[inline(always)]
    fn write(&mut self, request: Request, checked: Checked, closes: bool) -> Written {
        let Request { opcode, immediate, tag, remote, .. } = request;
        let (number, first_psn, key) = (self.ledger.posted(), self.next_psn, self.key);
        let is_due = (number + 1) & self.signal_mask == 0 || checked.packets >= LONG_PACKETS;
        let flags = request.flags
            | if is_due { flag::CQ_UPDATE } else { 0 }
            | if closes { self.closing_flags } else { 0 };
        self.next_psn = first_psn + u64::from(checked.packets);

        let mut wqe = self.ring.begin();
        if let Some(destination) = request.destination {
            wqe.address_vector(&destination.0);
        } else if !opcode.is_send() {
            wqe.remote(remote.address, remote.key);
        }
        if opcode.is_atomic() {
            wqe.atomic(request.swap_or_add, request.compare);
            wqe.data(Data {
                iova: self.results.iova + 8 * self.ledger.position(number) as u64,
                len: 8,
                key,
            });
        }
        let buffer = match request.payload {
            Payload::Inline(bytes) => {
                // SAFETY: they are within `max_inline`, which the ring holds.
                unsafe { wqe.inline(bytes) };
                None
            }
            Payload::Buffer(buffer) if checked.is_scattered => {
                buffer.parts().for_each(|(iova, len)| wqe.data(Data { iova, len, key }));
                Some(buffer)
            }
            Payload::Buffer(buffer) => {
                wqe.data(Data { iova: buffer.iova(), len: checked.len, key });
                Some(buffer)
            }
        };
        let written = wqe.finish(Control { opcode: opcode as u8, flags, immediate });
        let entry = Entry {
            tag,
            buffer,
            first_psn,
            len: checked.len,
            wqe_counter: written.index,
            opcode,
            executed: false,
        };
        // SAFETY: both callers have compared the ledger with a limit, and none exceeds its capacity.
        unsafe { self.ledger.push(entry) };
        written
    }
}
