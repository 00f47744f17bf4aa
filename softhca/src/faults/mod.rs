//! Faults on demand, for testing what is built on a card.
//!
//! A [`Faults`] handle only writes a plan. Firmware consults it, and each engine works from a
//! private copy that it renews when the generation moves, so no packet takes a lock unless it is
//! logged. A card that was made without faults has no plan, and its engines none of this code.

mod log;
mod mischief;
mod rule;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{fmt, mem};

pub use self::log::{Execution, Operation};
pub use self::mischief::{FaultKind, Mischief};
pub(crate) use self::rule::Rules;
pub use self::rule::{Armed, CommandRule, Fate, Mishap, PacketRule, Rule, Traffic};
use crate::backplane::lock;
use crate::engine::order::QP_INDEX_BITS;
use crate::{VirtualClock, clock};

/// What can be done to one QP. One that is still waiting outlasts the QP's resets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpFault {
    /// It enters the error state, unless it is in the reset state.
    Error {
        /// How many more request packets its responder executes first.
        after_packets: u32,
        /// Whether an asynchronous event says so. Otherwise only its flushed WQEs do.
        with_event: bool,
    },
    /// The next request that it starts fails with a local protection error, and sends nothing.
    BadRequest,
    /// The next receive whose buffer is written to fails with a local protection error.
    BadReceive,
    /// Its receive CQ overruns, which stops every QP that uses that.
    CqOverrun,
}

impl QpFault {
    /// The error state at once, with an event.
    pub const ERROR: Self = Self::Error { after_packets: 0, with_event: true };
}

/// How a link is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// Beyond the first switch: packets are lost both ways, and the port stays up.
    Silent,
    /// At the port, which reports going down and coming up.
    Unplugged,
}

/// What faults have really struck so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Damage {
    /// Packets that met a rule, or that arrived while the link was cut.
    pub packets: u64,
    /// Commands that met a rule.
    pub commands: u64,
    /// [`QpFault`]s that took effect.
    pub queue_pairs: u64,
}

/// Injects faults into one card, from any thread. A clone is another handle on the same plan.
///
/// A fault takes effect at the next step of firmware, or of the poller concerned. Durations are on
/// the card's clock. So that a driver's start-up check sees the card as it is, faults rest for the
/// life of the first CQ after each reset.
#[derive(Clone)]
pub struct Faults(Arc<Shared>);

struct Shared {
    seed: u64,
    clock: Option<VirtualClock>,
    generation: AtomicU64,
    plan: Mutex<Plan>,
    log: Mutex<Vec<Execution>>,
    struck_packets: AtomicU64,
}

/// The part of the plan that each engine copies.
#[derive(Clone, Default)]
pub(crate) struct Conditions {
    pub rules: Rules<Fate, Traffic>,
    pub cut_until: Option<Duration>,
    /// Counts the calls that release held packets.
    pub releases: u64,
    pub is_logging: bool,
}

#[derive(Default)]
struct Plan {
    conditions: Conditions,
    commands: Rules<Mishap, u32>,
    unplugged_until: Duration,
    events_held_until: Duration,
    /// What the engines have yet to collect, by QP.
    qp_faults: BTreeMap<u32, Vec<QpFault>>,
    qps: BTreeSet<u32>,
    connections: BTreeSet<u32>,
    first_cq: FirstCq,
    damage: Damage,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum FirstCq {
    #[default]
    Awaited,
    Alive,
    Gone,
}

/// What firmware tells the plan.
pub(crate) enum Change {
    Reset,
    CqCreated,
    CqDestroyed,
    QpCreated(u32),
    Connected(u32),
    Stopped(u32),
    QpDestroyed(u32),
}

impl Faults {
    /// Applies `rule` to packets as they arrive at this card, even from itself. A packet meets the
    /// fate of the oldest rule that strikes it.
    pub fn on_packets(&self, rule: PacketRule) -> Armed {
        self.change(|plan| plan.conditions.rules.add(rule, self.now()))
    }

    /// Applies `rule` to commands as firmware fetches them.
    pub fn on_commands(&self, rule: CommandRule) -> Armed {
        self.plan().commands.add(rule, self.now())
    }

    /// Delivers the packets that [`Fate::Hold`] has kept back so far, in the order they came.
    pub fn release_packets(&self) {
        self.change(|plan| plan.conditions.releases += 1);
    }

    /// Cuts the link for `duration`, in place of any earlier cut. [`Duration::MAX`] lasts until it
    /// is [mended](Self::mend_link).
    pub fn cut_link(&self, cut: Cut, duration: Duration) {
        let until = self.now().saturating_add(duration);
        self.change(|plan| {
            plan.conditions.cut_until = Some(until);
            plan.unplugged_until = if cut == Cut::Unplugged { until } else { Duration::ZERO };
        });
    }

    /// Ends a cut.
    pub fn mend_link(&self) {
        self.cut_link(Cut::Silent, Duration::ZERO);
    }

    /// Strikes the QP with that number, and says whether the card has one. A fault that has to wait
    /// replaces any of its kind that is waiting.
    pub fn fail_qp(&self, qp: u32, fault: QpFault) -> bool {
        self.change(|plan| {
            if let QpFault::Error { after_packets: 0, .. } = fault {
                plan.connections.remove(&qp);
            }
            plan.qps
                .contains(&qp)
                .then(|| plan.qp_faults.entry(qp).or_default().push(fault))
                .is_some()
        })
    }

    /// The numbers of the RC QPs that the driver has made ready to send and has not stopped, less
    /// those that have since been forced into error at once.
    pub fn connections(&self) -> Vec<u32> {
        let plan = self.plan();
        plan.connections.iter().copied().filter(|_| !plan.is_resting()).collect()
    }

    /// Keeps the events of QPs and CQs from the driver for `duration`, or until they are
    /// [released](Self::release_events).
    pub fn hold_events(&self, duration: Duration) {
        self.plan().events_held_until = self.now().saturating_add(duration);
    }

    /// Lets events through again, the held ones first.
    pub fn release_events(&self) {
        self.hold_events(Duration::ZERO);
    }

    /// Lifts every rule, mends the link, and releases packets and events. A [`QpFault`] that is
    /// waiting goes on waiting.
    pub fn calm(&self) {
        self.change(|plan| (plan.conditions.rules, plan.commands) = Default::default());
        self.mend_link();
        self.release_packets();
        self.release_events();
    }

    /// Starts a log of what this card's RC responders execute. It grows until it is taken.
    pub fn start_log(&self) {
        self.change(|plan| plan.conditions.is_logging = true);
    }

    /// What has been executed since the last call, in order for each QP.
    pub fn take_log(&self) -> Vec<Execution> {
        mem::take(&mut lock(&self.0.log))
    }

    /// What has been struck since the card was made.
    pub fn damage(&self) -> Damage {
        Damage { packets: self.0.struck_packets.load(Ordering::Relaxed), ..self.plan().damage }
    }

    fn plan(&self) -> MutexGuard<'_, Plan> {
        lock(&self.0.plan)
    }

    /// Makes a change that engines must see.
    fn change<T>(&self, change: impl FnOnce(&mut Plan) -> T) -> T {
        let outcome = change(&mut self.plan());
        self.0.generation.fetch_add(1, Ordering::Release);
        outcome
    }
}

/// The card's side.
impl Faults {
    pub(crate) fn new(seed: u64, clock: Option<VirtualClock>) -> Self {
        let (generation, plan, log, struck_packets) = Default::default();
        Self(Arc::new(Shared { seed, clock, generation, plan, log, struck_packets }))
    }

    pub(crate) fn now(&self) -> Duration {
        clock::now(self.0.clock.as_ref())
    }

    /// The dice of one engine or, with no shard, of firmware.
    pub(crate) fn dice(&self, shard: Option<u8>) -> fastrand::Rng {
        let stream = shard.map_or(0, |shard| u64::from(shard) + 1);
        fastrand::Rng::with_seed(fastrand::Rng::with_seed(self.0.seed).u64(..) ^ stream).fork()
    }

    /// The conditions for the engine of `shard` and the new faults of its QPs, if the plan has
    /// changed since the generation `seen`.
    pub(crate) fn news(
        &self,
        shard: u8,
        seen: &mut Option<u64>,
    ) -> Option<(Conditions, Vec<(u32, QpFault)>)> {
        let generation = self.0.generation.load(Ordering::Acquire);
        if seen.replace(generation) == Some(generation) {
            return None;
        }
        let mut plan = self.plan();
        if plan.is_resting() {
            return Some(Default::default());
        }
        let first = u32::from(shard) << QP_INDEX_BITS;
        let own = plan.qp_faults.extract_if(first..first + (1 << QP_INDEX_BITS), |_, _| true);
        let faults = own.flat_map(|(qp, faults)| faults.into_iter().map(move |fault| (qp, fault)));
        let faults = faults.collect();
        Some((plan.conditions.clone(), faults))
    }

    pub(crate) fn mishap(
        &self,
        opcode: u32,
        qp: Option<u32>,
        dice: &mut fastrand::Rng,
    ) -> Option<Mishap> {
        let mut plan = Some(self.plan()).filter(|plan| !plan.is_resting())?;
        let mishap = plan.commands.strike(opcode, qp, dice, || self.now())?;
        plan.damage.commands += 1;
        Some(mishap)
    }

    pub(crate) fn is_unplugged(&self) -> bool {
        let plan = self.plan();
        !plan.is_resting() && self.now() < plan.unplugged_until
    }

    pub(crate) fn holds_events(&self) -> bool {
        let plan = self.plan();
        !plan.is_resting() && self.now() < plan.events_held_until
    }

    pub(crate) fn note(&self, change: Change) {
        self.change(|plan| plan.note(change));
    }

    pub(crate) fn record(&self, execution: Execution) {
        lock(&self.0.log).push(execution);
    }

    pub(crate) fn count_packet(&self) {
        self.0.struck_packets.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn count_queue_pair(&self) {
        self.plan().damage.queue_pairs += 1;
    }
}

impl Plan {
    fn is_resting(&self) -> bool {
        self.first_cq == FirstCq::Alive
    }

    fn note(&mut self, change: Change) {
        match change {
            Change::Reset => {
                (self.first_cq, self.qps, self.connections, self.qp_faults) = Default::default();
            }
            Change::CqCreated if self.first_cq == FirstCq::Awaited => {
                self.first_cq = FirstCq::Alive
            }
            Change::CqCreated => {}
            Change::CqDestroyed => self.first_cq = FirstCq::Gone,
            Change::QpCreated(qp) => _ = self.qps.insert(qp),
            Change::Connected(qp) => _ = self.connections.insert(qp),
            Change::Stopped(qp) => _ = self.connections.remove(&qp),
            Change::QpDestroyed(qp) => {
                self.qps.remove(&qp);
                self.connections.remove(&qp);
                self.qp_faults.remove(&qp);
            }
        }
    }
}

impl fmt::Debug for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Faults")
            .field("seed", &self.0.seed)
            .field("damage", &self.damage())
            .finish()
    }
}
