//! An engine's time, which passes only while it is being stepped, unless it is simulated.

use std::time::Duration;

use crate::VirtualClock;
use crate::transport::Nanos;

/// A longer gap between readings means that the caller was away, and counts as this much.
const LONGEST_GAP: Nanos = 2_000_000;
/// Reading the clock costs several idle steps, so it is done about this often.
const READ_EVERY: Nanos = 10_000;
const MOST_STEPS_UNREAD: u32 = 1024;

pub(super) struct Clock {
    now: Nanos,
    simulated: Option<VirtualClock>,
    last_reading: Duration,
    stride: u32,
    steps_left: u32,
}

impl Clock {
    pub fn new(simulated: Option<VirtualClock>) -> Self {
        Self { now: 0, simulated, last_reading: pci::host_time(), stride: 1, steps_left: 1 }
    }

    /// Counts a step, and says whether to [`Self::read`] on this one.
    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        self.steps_left -= 1;
        self.steps_left == 0
    }

    /// Makes the next step due.
    pub fn hurry(&mut self) {
        (self.stride, self.steps_left) = (1, 1);
    }

    pub fn read(&mut self) -> Nanos {
        if let Some(clock) = &self.simulated {
            clock.count_step();
            self.steps_left = 1;
            return clock.now().as_nanos() as Nanos;
        }
        let reading = pci::host_time();
        let gap = (reading - self.last_reading).as_nanos().clamp(1, LONGEST_GAP.into()) as Nanos;
        self.last_reading = reading;
        self.now += gap;
        let stride = u64::from(self.stride) * READ_EVERY / gap;
        self.stride = stride.clamp(1, MOST_STEPS_UNREAD.min(2 * self.stride).into()) as u32;
        self.steps_left = self.stride;
        self.now
    }
}
