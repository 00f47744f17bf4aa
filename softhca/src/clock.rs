//! The time that a card runs on: the host's, or a simulation's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// Simulated time, for cards and their drivers. A clone is another handle on the same clock.
///
/// It moves by a set amount with each step of firmware or of a poller's engine, by as long as a
/// driver would have slept, and by [`advance`](Self::advance).
#[derive(Clone, Debug)]
pub struct VirtualClock {
    now_ns: Arc<AtomicU64>,
    step: Duration,
}

impl VirtualClock {
    /// A clock at zero, on which each step takes `step`, and at least a nanosecond.
    pub fn new(step: Duration) -> Self {
        Self { now_ns: Arc::default(), step: step.max(Duration::from_nanos(1)) }
    }

    /// The time since the clock was made.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.now_ns.load(Relaxed))
    }

    /// Skips ahead. A driver's deadlines count at most 100 ms between two polls, so cross a long
    /// time in strides, and poll after each.
    pub fn advance(&self, duration: Duration) {
        let nanos = u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
        let _ = self.now_ns.fetch_update(Relaxed, Relaxed, |now| Some(now.saturating_add(nanos)));
    }

    pub(crate) fn count_step(&self) {
        self.advance(self.step);
    }
}

/// The time on a card's clock, which is the host's unless it was given a virtual one.
pub(crate) fn now(clock: Option<&VirtualClock>) -> Duration {
    clock.map_or_else(pci::host_time, VirtualClock::now)
}
