//! Waiting without a runtime. Nothing is ever woken: a pending future is simply polled again.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

/// The most that the time between two looks at a deadline counts for.
const LONGEST_GAP: Duration = Duration::from_millis(100);

/// A limit on time spent waiting. Time spent elsewhere hardly counts, since a device that runs on
/// the waiter's core makes no progress then.
pub(crate) struct Deadline {
    left: Duration,
    last_look: Instant,
}

impl Deadline {
    pub fn after(limit: Duration) -> Self {
        Self { left: limit, last_look: Instant::now() }
    }

    pub fn has_passed(&mut self) -> bool {
        self.has_passed_at(Instant::now())
    }

    fn has_passed_at(&mut self, now: Instant) -> bool {
        self.left = self.left.saturating_sub((now - self.last_look).min(LONGEST_GAP));
        self.last_look = now;
        self.left.is_zero()
    }
}

pub(crate) fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// Is pending at least once, and until `duration` has gone by.
pub(super) async fn pause(duration: Duration) {
    let mut start = None;
    poll_fn(|_| match start {
        Some(start) if Instant::now() - start >= duration => Poll::Ready(()),
        _ => {
            start.get_or_insert_with(Instant::now);
            Poll::Pending
        }
    })
    .await;
}

/// Is pending once.
pub(crate) async fn next_turn() {
    pause(Duration::ZERO).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_hour_away_does_not_use_up_a_deadline_and_steady_polling_does() {
        let mut deadline = Deadline::after(Duration::from_secs(1));
        let back = deadline.last_look + Duration::from_secs(3600);
        let passed = (0..).find(|&ms| deadline.has_passed_at(back + Duration::from_millis(ms)));
        assert_eq!(passed, Some(900));
    }
}
