//! One message at a time.
//!
//! Between a message's arrival and the next one's departure an end only posts. It reads the clock,
//! records the sample and posts its receive again afterwards, while that message is in flight.

use std::time::{Duration, Instant};

use spinverbs::{Buffer, Queue};

use super::end::{End, Wait};
use super::mode::{Loop, Mode};
use super::plan::{Limit, Op};
use crate::distribution::Distribution;
use crate::error::Result;

/// Times each round trip from just after one departure to just after the next, so that no moment
/// of the run is outside a sample.
pub struct Ping<'a, 'b>(pub &'a mut End<'b>, pub Limit);

/// Answers each message, and returns how many there were.
pub struct Pong<'a, 'b>(pub &'a mut End<'b>);

pub struct RoundTrips {
    pub times: Distribution,
    pub elapsed: Duration,
    pub warm_up: u64,
}

/// An end's place in the exchange.
#[derive(Default)]
struct Rally {
    sent: u64,
    retired: u64,
    arrived: u64,
    /// The buffer of the last receive, until it is posted again.
    held: Option<Buffer>,
}

impl Loop for Ping<'_, '_> {
    type Output = Result<RoundTrips>;

    fn run<M: Mode>(self) -> Self::Output {
        let Self(end, limit) = self;
        let (mut rally, mut times) = (Rally::default(), Distribution::new());
        rally.serve::<M>(end)?;
        let mut last = Instant::now();
        let mut stretch = |limit: Limit, times: &mut Distribution| {
            let start = last;
            let deadline = start.checked_add(limit.time);
            for _ in 0..limit.messages {
                rally.await_arrival::<M>(end)?;
                rally.serve::<M>(end)?;
                let now = Instant::now();
                times.record(now - last);
                last = now;
                end.go_on()?;
                if deadline.is_some_and(|deadline| now >= deadline) {
                    break;
                }
            }
            Result::<_>::Ok(last - start)
        };
        let mut discarded = Distribution::new();
        stretch(limit.warm_up(), &mut discarded)?;
        let elapsed = stretch(limit, &mut times)?;
        rally.await_arrival::<M>(end)?;
        end.finish(rally.sent)?;
        Ok(RoundTrips { times, elapsed, warm_up: discarded.samples() })
    }
}

impl Loop for Pong<'_, '_> {
    type Output = Result<u64>;

    fn run<M: Mode>(self) -> Self::Output {
        let (end, mut rally) = (self.0, Rally::default());
        while rally.await_arrival::<M>(end)? {
            rally.serve::<M>(end)?;
            end.go_on()?;
        }
        end.confirm(Some(rally.arrived))
    }
}

impl Rally {
    /// Sends the next message on its way.
    #[inline(always)]
    fn serve<M: Mode>(&mut self, end: &mut End) -> Result<()> {
        end.poller.post(end.qp, end.source.request::<M, true>(self.sent)?)?;
        // A software HCA sends nothing until it is given a turn.
        end.poller.advance();
        self.sent += 1;
        if let Some(buffer) = self.held.take() {
            end.poller.post_receive(end.qp, buffer, 0)?;
        }
        Ok(())
    }

    /// Waits for the other end's next message, or the answer to a READ or an atomic, and for room to
    /// send again. False if the run ended instead.
    #[inline(always)]
    fn await_arrival<M: Mode>(&mut self, end: &mut End) -> Result<bool> {
        let is_watched = M::OP == Op::Write && !end.plan.is_announced();
        let most_pending = if M::OP.pushes() { u64::from(end.plan.depth) - 1 } else { 0 };
        let (mut has_arrived, mut wait) = (!M::OP.pushes(), Wait::default());
        while !has_arrived || self.sent - self.retired > most_pending {
            match end.poller.poll() {
                Some(completion) if completion.queue() == Queue::Receive => {
                    end.sink.check::<M>(self.arrived, &completion)?;
                    (self.held, has_arrived) = (completion.into_buffer(), true);
                }
                Some(completion) => {
                    end.source.retire::<M>(completion)?;
                    self.retired += 1;
                }
                None if end.idle(&mut wait)? => return Ok(false),
                None => {}
            }
            has_arrived |= is_watched && end.sink.has_landed(self.arrived)?;
        }
        self.arrived += 1;
        Ok(true)
    }
}
