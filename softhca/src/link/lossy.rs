//! A wrapper that makes any link lose, repeat and reorder what it receives.

use wire::Headers;

use super::{Lane, Link, Packet, Peer, Sink};
use crate::transport::Nanos;

/// How often arriving packets are mistreated, each as a share from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Loss {
    /// The same seed mistreats the same packets of a stream.
    pub seed: u64,
    /// Never delivered.
    pub drop: f64,
    /// Delivered twice.
    pub duplicate: f64,
    /// Delivered after the next packet, or a tick late if none follows.
    pub reorder: f64,
}

pub(crate) struct Lossy<L> {
    link: L,
    fate: Fate,
}

struct Fate {
    loss: Loss,
    random: fastrand::Rng,
    held: Option<Held>,
}

struct Held {
    from: Peer,
    headers: Headers,
    payload: Vec<u8>,
    overdue: bool,
}

struct Mistreating<'a, S> {
    fate: &'a mut Fate,
    sink: &'a mut S,
}

impl<L> Lossy<L> {
    pub fn new(link: L, loss: Loss) -> Self {
        Self { link, fate: Fate { loss, random: fastrand::Rng::with_seed(loss.seed), held: None } }
    }
}

impl Held {
    fn release(self, sink: &mut impl Sink) {
        let Self { from, headers, payload, .. } = self;
        sink.deliver(&Packet { from, headers, payload: payload[..].into() });
    }
}

impl<S: Sink> Sink for Mistreating<'_, S> {
    fn deliver(&mut self, packet: &Packet) {
        let Fate { loss, random, held } = self.fate;
        let earlier = held.take();
        let [drop, duplicate, reorder] =
            [loss.drop, loss.duplicate, loss.reorder].map(|share| random.f64() < share);
        if reorder && !drop {
            let mut payload = vec![0; packet.payload.len()];
            packet.payload.copy_into(&mut payload);
            *held =
                Some(Held { from: packet.from, headers: packet.headers, payload, overdue: false });
        } else if !drop {
            (0..=usize::from(duplicate)).for_each(|_| self.sink.deliver(packet));
        }
        if let Some(earlier) = earlier {
            earlier.release(self.sink);
        }
    }
}

impl<L: Link> Link for Lossy<L> {
    type Outlet<'a> = L::Outlet<'a>;

    fn peer(&mut self, mac: [u8; 6], qp: u32) -> Peer {
        self.link.peer(mac, qp)
    }

    fn expect(&mut self, peer: Peer) {
        self.link.expect(peer);
    }

    fn outlet(&mut self, peer: Peer, lane: Lane) -> Self::Outlet<'_> {
        self.link.outlet(peer, lane)
    }

    fn receive(&mut self, sink: &mut impl Sink) -> bool {
        let overdue = self.fate.held.take_if(|held| held.overdue);
        let released = overdue.map(|held| held.release(sink)).is_some();
        self.link.receive(&mut Mistreating { fate: &mut self.fate, sink }) || released
    }

    fn tick(&mut self, now: Nanos) {
        if let Some(held) = &mut self.fate.held {
            held.overdue = true;
        }
        self.link.tick(now);
    }

    fn peer_time(&self, peer: Peer) -> Nanos {
        self.link.peer_time(peer)
    }

    fn has_stalled(&self, peer: Peer) -> bool {
        self.link.has_stalled(peer)
    }
}
