//! As many messages as fit.
//!
//! A stretch starts with nothing in flight and ends when its last message has been acknowledged, so
//! its time covers the delivery of all that it counts.

use std::time::{Duration, Instant};

use spinverbs::{Completion, Poller};

use super::end::{End, Wait};
use super::mode::{Loop, Mode};
use super::plan::{Limit, Op};
use crate::error::Result;

/// The queue holds this many bursts, so that some travel while another is written.
const BURSTS_IN_FLIGHT: u64 = 4;
/// The clock is read after this many messages or bytes, whichever is less.
const MESSAGES_PER_READING: usize = 4096;
const BYTES_PER_READING: usize = 4 << 20;

/// Keeps the send queue full.
pub struct Pour<'a, 'b>(pub &'a mut End<'b>, pub Limit);

/// Takes whatever arrives, and returns how many messages the run had.
pub struct Drain<'a, 'b>(pub &'a mut End<'b>);

pub struct Flow {
    pub messages: u64,
    pub elapsed: Duration,
    pub warm_up: u64,
}

impl Loop for Pour<'_, '_> {
    type Output = Result<Flow>;

    fn run<M: Mode>(self) -> Self::Output {
        let Self(end, limit) = self;
        let (warm_up, _) = stretch::<M>(end, 0, limit.warm_up())?;
        let (messages, elapsed) = stretch::<M>(end, warm_up, limit)?;
        end.finish(warm_up + messages)?;
        Ok(Flow { messages, elapsed, warm_up })
    }
}

/// Sends messages numbered from `first`. Returns how many, and in what time.
#[inline(never)]
fn stretch<M: Mode>(end: &mut End, first: u64, limit: Limit) -> Result<(u64, Duration)> {
    let depth = u64::from(end.plan.depth);
    let burst_len = depth.div_ceil(BURSTS_IN_FLIGHT);
    let stride = (BYTES_PER_READING / end.plan.size.0.max(1)).clamp(1, MESSAGES_PER_READING) as u64;
    let (mut posted, mut retired, mut next_reading) = (first, first, first + stride);
    let (mut goal, mut wait) = (first.saturating_add(limit.messages), Wait::default());
    let start = Instant::now();
    while retired < goal {
        while posted < goal && posted - retired + burst_len <= depth {
            let (mut burst, next) = (end.poller.burst(end.qp)?, goal.min(posted + burst_len));
            for number in posted..next {
                burst.post(end.source.request::<M, false>(number)?)?;
            }
            posted = next;
        }
        // No more than a burst's worth, so that the queue is filled again before it runs dry.
        let retire = |completion| end.source.retire::<M>(completion);
        let taken = poll_some(end.poller, burst_len, retire)?;
        if taken == 0 {
            end.idle(&mut wait)?;
            continue;
        }
        retired += taken;
        wait = Wait::default();
        if posted >= next_reading {
            end.go_on()?;
            next_reading = posted + stride;
            if start.elapsed() >= limit.time {
                goal = posted;
            }
        }
    }
    Ok((retired - first, start.elapsed()))
}

/// Hands `take` up to `most` completions, and counts them. Its first error is the result.
#[inline(always)]
fn poll_some(
    poller: &mut Poller,
    most: u64,
    mut take: impl FnMut(Completion) -> Result<()>,
) -> Result<u64> {
    let mut failure = None;
    let taken = poller.poll_batch(
        most as usize,
        #[inline(always)]
        |completion| {
            if let Err(error) = take(completion) {
                std::hint::cold_path();
                failure.get_or_insert(error);
            }
        },
    );
    failure.map_or(Ok(taken as u64), Err)
}

impl Loop for Drain<'_, '_> {
    type Output = Result<u64>;

    fn run<M: Mode>(self) -> Self::Output {
        let (end, mut arrived, mut wait) = (self.0, 0, Wait::default());
        loop {
            let before = arrived;
            // A WRITE's receive is posted again by hand, which frees its slot; see `Plan::slots`.
            let (most, mut used) = (if M::OP == Op::Write { 1 } else { u64::MAX }, None);
            poll_some(end.poller, most, |completion| {
                end.sink.check::<M>(arrived, &completion)?;
                arrived += 1;
                if M::OP == Op::Write {
                    used = completion.into_buffer();
                }
                Ok(())
            })?;
            if let Some(buffer) = used {
                end.poller.post_receive(end.qp, buffer, 0)?;
            }
            if arrived != before {
                wait = Wait::default();
            } else if end.idle(&mut wait)? {
                return end.confirm(end.plan.is_announced().then_some(arrived));
            }
        }
    }
}
