//! `spinverbs lat`: the distribution of latency.

use std::fs;
use std::hint::black_box;
use std::time::Instant;

use serde_json::json;

use crate::arguments::TrafficArguments;
use crate::error::Result;
use crate::histogram;
use crate::report::{BOLD, Report};
use crate::traffic::{self, Pace, Ping, Plan, RoundTrips, specialised};
use crate::units::{counted, grouped, time};

pub fn run(arguments: &TrafficArguments) -> Result<Report> {
    traffic::run(
        "lat",
        Pace::PingPong,
        arguments,
        |end, limit| specialised(end.plan, Ping(end, limit)),
        describe,
    )
}

fn describe(report: &mut Report, &Plan { op, size, .. }: &Plan, trips: &RoundTrips) {
    let RoundTrips { times, elapsed, warm_up } = trips;
    // A SEND or WRITE is answered by its like. A READ or an atomic is one operation, there and back.
    let (summary, share) = match op.pushes() {
        true => (times.summary(2), "half of each round trip"),
        false => (times.summary(1), "the whole round trip, not halved"),
    };
    report.line(format_args!("{BOLD}{op} latency, {size}{BOLD:#}: {share}\n"));
    report.line(histogram::draw(&summary));
    report.keys(summary.keys());

    let (count, span) = (counted(summary.samples, "round trip"), time(elapsed.as_nanos() as u64));
    report
        .row("measured", format_args!("{count} in {span}, after {} to warm up", grouped(*warm_up)));
    let (clock, cost_ns) = (clock_name(), clock_cost_ns());
    report.row("clock", format_args!("{clock}, {} a reading, one a round trip", time(cost_ns)));
    report.keys(json!({
        "halved": op.pushes(),
        "elapsed_s": elapsed.as_secs_f64(),
        "warm_up": warm_up,
        "clock": clock,
        "clock_cost_ns": cost_ns,
    }));
}

/// The kernel has calibrated this clock already, and leaves the TSC if that proves unsteady.
fn clock_name() -> String {
    match fs::read_to_string("/sys/devices/system/clocksource/clocksource0/current_clocksource") {
        Ok(source) => format!("CLOCK_MONOTONIC ({})", source.trim()),
        Err(_) => "CLOCK_MONOTONIC".into(),
    }
}

/// The best of several batches, since any one may be interrupted.
fn clock_cost_ns() -> u64 {
    const READINGS: u32 = 100;
    let batch = |_| {
        let start = Instant::now();
        (1..READINGS).for_each(|_| _ = black_box(Instant::now()));
        start.elapsed() / READINGS
    };
    (0..10).map(batch).min().unwrap_or_default().as_nanos() as u64
}
