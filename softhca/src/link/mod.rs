//! What carries packets between engines.
//!
//! A link may lose, repeat or reorder packets. What it delivers comes from outside, and is never
//! trusted. It does not block: a full outlet says so, and the engine tries again on a later step.

mod lossy;
mod payload;
mod shared;

pub use lossy::Loss;
pub(crate) use lossy::Lossy;
pub(crate) use payload::Payload;
pub(crate) use shared::SharedMemory;

use wire::{HeaderBytes, Headers};

use crate::transport::{Fault, Nanos};

/// Another engine, as one link knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Peer(u32);

impl Peer {
    /// Where packets go to be lost.
    pub const NOBODY: Self = Self(u32::MAX);
}

/// Responses travel apart from requests, so that neither ever waits behind the other.
#[derive(Clone, Copy)]
pub(crate) enum Lane {
    Requests,
    Responses,
}

pub(crate) struct Packet<'a> {
    pub from: Peer,
    pub headers: Headers,
    pub payload: Payload<'a>,
}

/// Why a packet did not leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unsent {
    Full,
    /// Its payload could not be read.
    Fault(Fault),
}

/// Takes the packets that a link delivers.
pub(crate) trait Sink {
    fn deliver(&mut self, packet: &Packet);
}

pub(crate) trait Link: Send + 'static {
    type Outlet<'a>: Outlet;

    /// The engine that owns QP `qp` at the port `mac`, whether or not it exists.
    fn peer(&mut self, mac: [u8; 6], qp: u32) -> Peer;

    /// Prepares for a connection: traffic with `peer` is about to flow both ways.
    fn expect(&mut self, peer: Peer);

    fn outlet(&mut self, peer: Peer, lane: Lane) -> Self::Outlet<'_>;

    /// Delivers a bounded number of packets, and says whether there were any.
    fn receive(&mut self, sink: &mut impl Sink) -> bool;

    /// Does the link's own housekeeping, about once a millisecond.
    fn tick(&mut self, now: Nanos);

    /// A clock that stands still while `peer` is alive but not running.
    fn peer_time(&self, peer: Peer) -> Nanos;

    /// Whether `peer` has not run for so long that a datagram should no longer wait for it.
    fn has_stalled(&self, peer: Peer) -> bool;
}

pub(crate) trait Outlet {
    /// Builds a packet in place. `headers` returns their length; `payload` fills `len` bytes.
    fn send(
        &mut self,
        headers: impl FnOnce(&mut HeaderBytes) -> usize,
        len: usize,
        payload: impl FnOnce(&mut [u8]) -> Result<(), Fault>,
    ) -> Result<(), Unsent>;
}
