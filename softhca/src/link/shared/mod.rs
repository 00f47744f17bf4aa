//! The link between engines on one host, whether in one process or in several.
//!
//! It carries transport packets with no Ethernet, IP or ICRC, and loses none while the peer lives.
//! System calls happen when a peer comes or goes, and once every few milliseconds.

mod channel;
mod rendezvous;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::event::{Timespec, epoll};
use wire::HeaderBytes;

use self::channel::{LaneSender, Receiver, Sender};
use self::rendezvous::Name;
use super::{Lane, Link, Outlet, Peer, Sink, Unsent};
use crate::engine::order::QP_INDEX_BITS;
use crate::transport::{Fault, Nanos};

/// How often to look for peers that came unannounced, or left.
const LOOK_AROUND_EVERY: Nanos = 10_000_000;
/// How long after a connection is set up to look on every tick for the peer's channel.
const EAGER_FOR: Nanos = 1_000_000_000;
/// Long enough for a peer to notice a new channel, or to get its core back.
const STALLED_AFTER: Nanos = 5 * LOOK_AROUND_EVERY;
/// Callers that have connected and offered nothing; beyond this, the oldest is turned away.
const MAX_CALLERS: usize = 64;

pub(crate) struct SharedMemory {
    name: Name,
    listener: OwnedFd,
    /// Watches every socket, so that one call shows whether any needs a closer look.
    sockets: OwnedFd,
    callers: Vec<OwnedFd>,
    routes: Vec<Route>,
    peers: HashMap<Name, Peer>,
    inbound: Vec<Inbound>,
    now: Nanos,
    next_look: Nanos,
    eager_until: Nanos,
}

struct Route {
    name: Name,
    outbound: Option<Outbound>,
    /// When a packet may next try to reach a peer that was not there.
    next_attempt: Nanos,
    time: Nanos,
    away_for: Nanos,
}

struct Outbound {
    sender: Sender,
    last_pulse: u64,
    socket: OwnedFd,
}

struct Inbound {
    from: Peer,
    receiver: Receiver,
    socket: OwnedFd,
}

impl SharedMemory {
    pub fn new(mac: [u8; 6], shard: u8) -> io::Result<Self> {
        let name = Name { mac, shard };
        let link = Self {
            name,
            listener: rendezvous::listen(name)?,
            sockets: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            callers: Vec::new(),
            routes: Vec::new(),
            peers: HashMap::new(),
            inbound: Vec::new(),
            now: 0,
            next_look: 0,
            eager_until: 0,
        };
        link.watch(&link.listener)?;
        Ok(link)
    }

    fn watch(&self, socket: &OwnedFd) -> io::Result<()> {
        Ok(epoll::add(&self.sockets, socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
    }

    fn peer_named(&mut self, name: Name) -> Peer {
        *self.peers.entry(name).or_insert_with(|| {
            self.routes.push(Route { name, outbound: None, next_attempt: 0, time: 0, away_for: 0 });
            Peer(self.routes.len() as u32 - 1)
        })
    }

    /// A peer that cannot be reached is a silent one, which the transport knows how to report.
    #[cold]
    fn reach(&mut self, peer: Peer) {
        let Some(route) = self.routes.get(peer.0 as usize) else { return };
        if route.outbound.is_some() || self.now < route.next_attempt {
            return;
        }
        let offered = rendezvous::offer(self.name, route.name).ok();
        let watched = offered.filter(|(_, socket)| self.watch(socket).is_ok());
        let route = &mut self.routes[peer.0 as usize];
        route.outbound = watched.map(|(sender, socket)| Outbound { sender, last_pulse: 0, socket });
        route.next_attempt = self.now + LOOK_AROUND_EVERY;
    }

    /// One system call, unless a peer has come or gone.
    fn look_around(&mut self) {
        self.next_look = self.now + LOOK_AROUND_EVERY;
        let mut event = [MaybeUninit::uninit()];
        let ready = epoll::wait(&self.sockets, &mut event, Some(&Timespec::default()));
        if ready.is_ok_and(|(ready, _)| ready.is_empty()) {
            return;
        }
        for route in &mut self.routes {
            if route.outbound.take_if(|outbound| has_hung_up(&outbound.socket)).is_some() {
                route.next_attempt = 0;
            }
        }
        // What a peer sent before it left is still delivered.
        self.inbound
            .retain(|inbound| !has_hung_up(&inbound.socket) || inbound.receiver.has_packets());
        self.admit_callers();
    }

    fn admit_callers(&mut self) {
        for _ in 0..MAX_CALLERS {
            match rendezvous::accept(&self.listener) {
                Ok(socket) if self.watch(&socket).is_ok() => self.callers.push(socket),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                _ => {}
            }
        }
        for socket in std::mem::take(&mut self.callers) {
            match rendezvous::take_offer(&socket) {
                Ok((name, receiver)) => {
                    let from = self.peer_named(name);
                    self.routes[from.0 as usize].next_attempt = 0;
                    self.inbound.push(Inbound { from, receiver, socket });
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.callers.push(socket)
                }
                Err(_) => {}
            }
        }
        self.callers.drain(..self.callers.len().saturating_sub(MAX_CALLERS));
    }

    fn hears_every_route(&self) -> bool {
        self.routes.iter().filter(|route| route.outbound.is_some()).count() <= self.inbound.len()
    }
}

/// Nothing follows the offer, so anything to read means that the other end has closed, or is broken.
fn has_hung_up(socket: &OwnedFd) -> bool {
    rustix::io::read(socket, &mut [0]) != Err(rustix::io::Errno::AGAIN)
}

impl Link for SharedMemory {
    type Outlet<'a> = Option<&'a mut LaneSender>;

    fn peer(&mut self, mac: [u8; 6], qp: u32) -> Peer {
        self.peer_named(Name { mac, shard: (qp >> QP_INDEX_BITS) as u8 })
    }

    fn expect(&mut self, peer: Peer) {
        // The name may have passed to a new engine since it was last used.
        self.look_around();
        self.routes[peer.0 as usize].next_attempt = 0;
        self.reach(peer);
        self.eager_until = self.now + EAGER_FOR;
    }

    #[inline(always)]
    fn outlet(&mut self, peer: Peer, lane: Lane) -> Self::Outlet<'_> {
        if self.routes.get(peer.0 as usize)?.outbound.is_none() {
            self.reach(peer);
        }
        Some(self.routes.get_mut(peer.0 as usize)?.outbound.as_mut()?.sender.lane(lane))
    }

    #[inline(always)]
    fn receive(&mut self, sink: &mut impl Sink) -> bool {
        let mut any = false;
        for inbound in &mut self.inbound {
            if inbound.receiver.has_packets() {
                inbound.receiver.receive(inbound.from, sink);
                any = true;
            }
        }
        any
    }

    fn tick(&mut self, now: Nanos) {
        let elapsed = now - std::mem::replace(&mut self.now, now);
        if now >= self.next_look || (now < self.eager_until && !self.hears_every_route()) {
            self.look_around();
        }
        for inbound in &self.inbound {
            inbound.receiver.beat(now);
        }
        for route in &mut self.routes {
            let is_away = route.outbound.as_mut().is_some_and(|outbound| {
                let pulse = outbound.sender.receivers_pulse();
                pulse == std::mem::replace(&mut outbound.last_pulse, pulse)
            });
            route.time += if is_away { 0 } else { elapsed };
            route.away_for = if is_away { route.away_for + elapsed } else { 0 };
        }
    }

    fn peer_time(&self, peer: Peer) -> Nanos {
        self.routes.get(peer.0 as usize).map_or(self.now, |route| route.time)
    }

    fn has_stalled(&self, peer: Peer) -> bool {
        self.routes.get(peer.0 as usize).is_some_and(|route| route.away_for >= STALLED_AFTER)
    }
}

impl Outlet for Option<&mut LaneSender> {
    #[inline(always)]
    fn send(
        &mut self,
        headers: impl FnOnce(&mut HeaderBytes) -> usize,
        len: usize,
        payload: impl FnOnce(&mut [u8]) -> Result<(), Fault>,
    ) -> Result<(), Unsent> {
        match self {
            Some(lane) => lane.send(headers, len, payload),
            None => discard(len, payload),
        }
    }
}

/// A packet for nobody is still built, because a bad key is the sender's fault wherever it goes.
#[cold]
fn discard(len: usize, payload: impl FnOnce(&mut [u8]) -> Result<(), Fault>) -> Result<(), Unsent> {
    payload(&mut [0; channel::MAX_PAYLOAD_LEN][..len]).map_err(Unsent::Fault)
}
