//! How often to try again, and when to stop.

use std::time::Duration;

use crate::completion::Status;

/// The rounds in a row that one request must fail on a working link before it is given up.
const STRIKES: u32 = 3;
/// And for how long. Rounds can take microseconds, and a burst of loss must not use them up.
const LEAST_STUCK_TIME: Duration = Duration::from_secs(1);

/// A delay that doubles each time.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Backoff(u32);

impl Backoff {
    const FIRST: Duration = Duration::from_micros(500);
    const LONGEST: Duration = Duration::from_millis(100);

    pub fn next(&mut self) -> Duration {
        let delay = (Self::FIRST * (1 << self.0)).min(Self::LONGEST);
        self.0 += u32::from(delay < Self::LONGEST);
        delay
    }
}

/// What one recovery found.
#[derive(Clone, Copy)]
pub(crate) struct Round {
    /// Since the round before, some request has ended, or none is pending.
    pub has_progressed: bool,
    /// What a request's own CQE said, or else that the peer refused one.
    pub failure: Option<Status>,
    /// The peer has been heard from all along.
    pub link_worked: bool,
}

/// Watches for a connection that recovers again and again without getting anywhere.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Patience {
    stuck_since: Option<Duration>,
    strikes: u32,
    backoff: Backoff,
}

impl Patience {
    /// How long to wait before the replay, or `None` to give the oldest request up.
    pub fn judge(&mut self, round: Round, now: Duration) -> Option<Duration> {
        if round.has_progressed {
            *self = Self::default();
        }
        // A receiver may be slow, and a peer away, for as long as they like.
        let is_own_fault = round.failure.is_some_and(|failure| failure != Status::ReceiverNotReady);
        self.strikes = if is_own_fault && round.link_worked { self.strikes + 1 } else { 0 };
        let Some(since) = self.stuck_since else {
            self.stuck_since = Some(now);
            return Some(Duration::ZERO);
        };
        if self.strikes >= STRIKES && now - since >= LEAST_STUCK_TIME {
            *self = Self::default();
            return None;
        }
        if self.strikes == 0 {
            self.stuck_since = Some(now);
        }
        Some(self.backoff.next())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STUCK: Round =
        Round { has_progressed: false, failure: Some(Status::RetriesExceeded), link_worked: true };

    fn verdicts(round: Round, every: Duration, count: u32) -> Vec<Option<u128>> {
        let mut patience = Patience::default();
        (0..count)
            .map(|n| patience.judge(round, every * n).map(|delay| delay.as_micros()))
            .collect()
    }

    #[test]
    fn the_third_round_on_a_working_link_gives_the_request_up() {
        assert_eq!(verdicts(STUCK, Duration::from_secs(1), 4), [Some(0), Some(500), None, Some(0)]);
    }

    #[test]
    fn quick_rounds_back_off_and_do_not() {
        let delays = [0, 500, 1000, 2000, 4000, 8000, 16_000, 32_000, 64_000, 100_000, 100_000];
        assert_eq!(verdicts(STUCK, Duration::from_millis(1), 11), delays.map(Some));
    }

    #[test]
    fn progress_a_slow_receiver_and_a_silent_peer_never_count() {
        let progress = Round { has_progressed: true, ..STUCK };
        assert_eq!(verdicts(progress, Duration::from_secs(1), 9), [Some(0); 9]);
        for round in [
            Round { failure: Some(Status::ReceiverNotReady), ..STUCK },
            Round { link_worked: false, ..STUCK },
        ] {
            assert!(verdicts(round, Duration::from_secs(60), 50).iter().all(Option::is_some));
        }
    }
}
