//! Which packets and commands are struck, and how.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// What becomes of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It is never delivered.
    Drop,
    /// It is delivered twice.
    Duplicate,
    /// It is delivered after the next packet, or a millisecond late if none follows.
    Reorder,
    /// It is discarded on arrival, as a card discards one whose ICRC is wrong. No bit is flipped:
    /// the shared-memory link has no ICRC, and damage that a CRC would miss is not modelled.
    Corrupt,
    /// It is delivered this much later, and others pass it.
    Delay(Duration),
    /// It is kept until [`release_packets`](crate::Faults::release_packets).
    Hold,
}

/// A class of packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// What an RC requester sends.
    Requests,
    /// ACKs, NAKs, and the answers to READs and atomics.
    Responses,
    /// UD packets, and so recovery's control messages.
    Datagrams,
}

/// What becomes of a firmware command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    /// It runs this much later, and others pass it.
    Slow(Duration),
    /// It is refused with an internal error, and changes nothing.
    Refuse,
    /// It never finishes.
    Hang,
}

/// An effect `E`, and what it strikes among things of the classes `C`: at first, all for ever.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Rule<E, C> {
    effect: E,
    class: Option<C>,
    qp: Option<u32>,
    chance: f64,
    spared: u64,
    times: u64,
    duration: Option<Duration>,
}

/// A rule for arriving packets.
pub type PacketRule = Rule<Fate, Traffic>;
/// A rule for commands, whose classes are the values in [`opcode`](crate::opcode).
pub type CommandRule = Rule<Mishap, u32>;

impl<E, C> Rule<E, C> {
    /// A rule that strikes everything.
    pub fn new(effect: E) -> Self {
        Self {
            effect,
            class: None,
            qp: None,
            chance: 1.0,
            spared: 0,
            times: u64::MAX,
            duration: None,
        }
    }

    /// Matches only this class.
    pub fn only(self, class: C) -> Self {
        Self { class: Some(class), ..self }
    }

    /// Matches only packets addressed to the QP with this number, or commands that name it.
    pub fn qp(self, number: u32) -> Self {
        Self { qp: Some(number), ..self }
    }

    /// Spares the first `count` that match.
    pub fn after(self, count: u64) -> Self {
        Self { spared: count, ..self }
    }

    /// Strikes each of the rest with this probability, from 0 to 1.
    pub fn chance(self, chance: f64) -> Self {
        Self { chance, ..self }
    }

    /// Ends once it has struck `count` times.
    pub fn times(self, count: u64) -> Self {
        Self { times: count, ..self }
    }

    /// Ends this long after it was applied.
    pub fn lasting(self, duration: Duration) -> Self {
        Self { duration: Some(duration), ..self }
    }
}

/// A rule that has been applied. Dropping this leaves it in force.
#[derive(Clone, Debug)]
pub struct Armed(Arc<Tally>);

/// Shared by every engine's copy of a rule.
#[derive(Debug)]
struct Tally {
    to_spare: AtomicU64,
    to_strike: AtomicU64,
    hits: AtomicU64,
}

impl Armed {
    /// How often it has struck.
    pub fn hits(&self) -> u64 {
        self.0.hits.load(Relaxed)
    }

    /// Ends it.
    pub fn lift(&self) {
        self.0.to_strike.store(0, Relaxed);
    }
}

/// The rules in force, oldest first.
#[derive(Clone)]
pub(crate) struct Rules<E, C>(Vec<InForce<E, C>>);

#[derive(Clone)]
struct InForce<E, C> {
    rule: Rule<E, C>,
    until: Option<Duration>,
    tally: Arc<Tally>,
}

impl<E, C> Default for Rules<E, C> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<E: Copy, C: Copy + PartialEq> Rules<E, C> {
    /// Also forgets those that have ended.
    pub fn add(&mut self, rule: Rule<E, C>, now: Duration) -> Armed {
        self.0.retain(|old| old.is_live(|| now));
        let tally = Arc::new(Tally {
            to_spare: rule.spared.into(),
            to_strike: rule.times.into(),
            hits: 0.into(),
        });
        let until = rule.duration.map(|duration| now.saturating_add(duration));
        self.0.push(InForce { rule, until, tally: tally.clone() });
        Armed(tally)
    }

    pub fn strike(
        &self,
        class: C,
        qp: Option<u32>,
        dice: &mut fastrand::Rng,
        now: impl Fn() -> Duration,
    ) -> Option<E> {
        let struck = self.0.iter().find(|entry| {
            let InForce { rule, tally, .. } = entry;
            rule.class.is_none_or(|only| only == class)
                && (rule.qp.is_none() || rule.qp == qp)
                && entry.is_live(&now)
                && !take_one(&tally.to_spare)
                && dice.f64() < rule.chance
                && take_one(&tally.to_strike)
        })?;
        struck.tally.hits.fetch_add(1, Relaxed);
        Some(struck.rule.effect)
    }
}

impl<E, C> InForce<E, C> {
    fn is_live(&self, now: impl Fn() -> Duration) -> bool {
        self.tally.to_strike.load(Relaxed) != 0 && self.until.is_none_or(|until| now() < until)
    }
}

fn take_one(count: &AtomicU64) -> bool {
    count.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
}
