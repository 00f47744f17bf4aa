//! The limit under any shared-memory transport: one cache line passed between two pinned cores.
//!
//! `cargo bench --bench cache_line [-- CORE CORE]` prints half the round trip in nanoseconds.

use std::error::Error;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;
use std::{env, thread};

use core_affinity::CoreId;

const BATCHES: u64 = 501;
const ROUND_TRIPS_PER_BATCH: u64 = 1000;

/// Alone in its line, and in the next, which the prefetcher pairs with it.
#[repr(align(128))]
struct Line(AtomicU64);

impl Line {
    /// Waits for `turn`, and hands the next to the other core.
    fn take(&self, turn: u64) {
        // A pause instruction here would be timed along with the line.
        while self.0.load(Ordering::Acquire) != turn {}
        self.0.store(turn + 1, Ordering::Release);
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let [near, far] = cores()?;
    let line = Line(AtomicU64::new(0));
    let mut batches_ns = thread::scope(|scope| {
        // The new thread inherits the first pin.
        pin(far);
        scope.spawn(|| {
            (0..BATCHES * ROUND_TRIPS_PER_BATCH).for_each(|trip| line.take(2 * trip + 1))
        });
        pin(near);
        (0..BATCHES).map(|batch| time_batch_ns(&line, batch)).collect::<Vec<_>>()
    });
    batches_ns.sort_unstable();
    let median_ns = batches_ns[batches_ns.len() / 2] as f64;
    println!("{:.1}", median_ns / (2 * ROUND_TRIPS_PER_BATCH) as f64);
    Ok(())
}

fn time_batch_ns(line: &Line, batch: u64) -> u128 {
    let start = Instant::now();
    for trip in 0..ROUND_TRIPS_PER_BATCH {
        line.take(2 * (batch * ROUND_TRIPS_PER_BATCH + trip));
    }
    start.elapsed().as_nanos()
}

/// The two cores named, or else the last two that this process may use.
fn cores() -> Result<[CoreId; 2], Box<dyn Error>> {
    let allowed = core_affinity::get_core_ids().unwrap_or_default();
    let named = env::args().skip(1).filter(|argument| argument != "--bench");
    let named =
        named.map(|id| id.parse().map(|id| CoreId { id })).collect::<Result<Vec<_>, _>>()?;
    match (&named[..], &allowed[..]) {
        (&[a, b], _) | (&[], &[.., a, b])
            if a != b && [a, b].iter().all(|c| allowed.contains(c)) =>
        {
            Ok([a, b])
        }
        _ => Err("name two different cores that this process may use".into()),
    }
}

fn pin(core: CoreId) {
    assert!(core_affinity::set_for_current(core), "the kernel refused core {}", core.id);
}
