//! The link between engines on one host, whether in one process or in several.
//!
//! It carries transport packets with no Ethernet, IP or ICRC, and loses none while the peer lives.
//! System calls happen when a peer comes or goes, and once every few milliseconds.

mod channel;
mod rendezvous;
#[cfg(test)]
mod tests;

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::event::{Timespec, epoll};

use self::channel::{Nowhere, Receiver, Sender, Turn};
use self::rendezvous::Name;
use super::{Lane, Link, Peer, Sink};
use crate::engine::order::QP_INDEX_BITS;
use crate::transport::Nanos;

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
    /// In order of peer: those that are reached, and those just found not to be there.
    routes: Vec<Route>,
    nowhere: Nowhere,
    inbound: Vec<Inbound>,
    now: Nanos,
    next_look: Nanos,
    eager_until: Nanos,
}

struct Route {
    peer: Peer,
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
            nowhere: Nowhere::new()?,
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

    /// Where the route to `peer` is, or else where it belongs.
    #[inline(always)]
    fn find(&self, peer: Peer) -> Result<usize, usize> {
        self.routes.binary_search_by_key(&peer, |route| route.peer)
    }

    #[inline(always)]
    fn route(&self, peer: Peer) -> Option<&Route> {
        self.routes.get(self.find(peer).ok()?)
    }

    fn forget_absence(&mut self, peer: Peer) {
        if let Ok(position) = self.find(peer) {
            self.routes[position].next_attempt = 0;
        }
    }

    /// A peer that cannot be reached is a silent one, which the transport knows how to report.
    #[cold]
    fn reach(&mut self, peer: Peer) -> Option<usize> {
        let name = peer.name()?;
        let position = self.find(peer).unwrap_or_else(|position| {
            let route =
                Route { peer, outbound: None, next_attempt: 0, time: self.now, away_for: 0 };
            self.routes.insert(position, route);
            position
        });
        let route = &self.routes[position];
        if route.outbound.is_none() && self.now >= route.next_attempt {
            let offered = rendezvous::offer(self.name, name).ok();
            let watched = offered.filter(|(_, socket)| self.watch(socket).is_ok());
            let route = &mut self.routes[position];
            route.outbound =
                watched.map(|(sender, socket)| Outbound { sender, last_pulse: 0, socket });
            route.next_attempt = self.now + LOOK_AROUND_EVERY;
        }
        Some(position)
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
                    let from = Peer::from(name);
                    self.forget_absence(from);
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

impl From<Name> for Peer {
    fn from(Name { mac: [a, b, c, d, e, f], shard }: Name) -> Self {
        Self(u64::from_le_bytes([a, b, c, d, e, f, shard, 0]))
    }
}

impl Peer {
    fn name(self) -> Option<Name> {
        let [mac @ .., shard, 0] = self.0.to_le_bytes() else { return None };
        Some(Name { mac, shard })
    }
}

/// Nothing follows the offer, so anything to read means that the other end has closed, or is broken.
fn has_hung_up(socket: &OwnedFd) -> bool {
    rustix::io::read(socket, &mut [0]) != Err(rustix::io::Errno::AGAIN)
}

impl Link for SharedMemory {
    type Outlet<'a> = Turn<'a>;

    fn peer(&mut self, mac: [u8; 6], qp: u32) -> Peer {
        Name { mac, shard: (qp >> QP_INDEX_BITS) as u8 }.into()
    }

    fn expect(&mut self, peer: Peer) {
        // The name may have passed to a new engine since it was last used.
        self.look_around();
        self.forget_absence(peer);
        self.reach(peer);
        self.eager_until = self.now + EAGER_FOR;
    }

    #[inline(always)]
    fn prepare(&self, peer: Peer) {
        if let Some(outbound) = self.route(peer).and_then(|route| route.outbound.as_ref()) {
            outbound.sender.prepare();
        }
    }

    #[inline(always)]
    fn outlet(&mut self, peer: Peer, lane: Lane) -> Self::Outlet<'_> {
        let position = match self.find(peer) {
            Ok(position) if self.routes[position].outbound.is_some() => Some(position),
            _ => self.reach(peer),
        };
        match position.and_then(|position| self.routes[position].outbound.as_mut()) {
            Some(outbound) => outbound.sender.lane(lane).turn(),
            None => self.nowhere.lane().turn(),
        }
    }

    #[inline(always)]
    fn receive(&mut self, sink: &mut impl Sink) -> bool {
        let mut any = false;
        for inbound in &mut self.inbound {
            any |= inbound.receiver.receive(inbound.from, sink);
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
        self.routes.retain(|route| route.outbound.is_some() || now < route.next_attempt);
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
        self.route(peer).map_or(self.now, |route| route.time)
    }

    fn has_stalled(&self, peer: Peer) -> bool {
        self.route(peer).is_some_and(|route| route.away_for >= STALLED_AFTER)
    }
}
