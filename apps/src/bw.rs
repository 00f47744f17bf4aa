//! `spinverbs bw`: message rate and throughput.

use serde_json::json;

use crate::arguments::TrafficArguments;
use crate::error::Result;
use crate::report::{BOLD, Report};
use crate::traffic::{self, Flow, Pace, Plan, Pour, specialised};
use crate::units::{counted, grouped, scaled, time};

pub fn run(arguments: &TrafficArguments) -> Result<Report> {
    traffic::run(
        "bw",
        Pace::Stream,
        arguments,
        |end, limit| specialised(end.plan, Pour(end, limit)),
        describe,
    )
}

fn describe(report: &mut Report, &Plan { op, size, depth, .. }: &Plan, flow: &Flow) {
    let Flow { messages, elapsed, warm_up } = *flow;
    let messages_per_s = messages as f64 / elapsed.as_secs_f64();
    let bytes_per_s = messages_per_s * size.0 as f64;
    report.keys(json!({
        "messages": messages,
        "messages_per_s": messages_per_s,
        "bytes_per_s": bytes_per_s,
        "elapsed_s": elapsed.as_secs_f64(),
        "warm_up": warm_up,
        "depth": depth,
    }));

    let rate = scaled(messages_per_s, &["messages/s", "thousand messages/s", "million messages/s"]);
    let bytes = scaled(bytes_per_s, &["B/s", "kB/s", "MB/s", "GB/s"]);
    let bits = scaled(8.0 * bytes_per_s, &["bit/s", "kbit/s", "Mbit/s", "Gbit/s"]);
    report.line(format_args!("{BOLD}{op} throughput, {size}{BOLD:#}: one way, payload only\n"));
    report.line(format_args!("  {BOLD}{bytes}{BOLD:#} ({bits})\n  {BOLD}{rate}{BOLD:#}\n"));
    let (count, elapsed) = (counted(messages, "message"), time(elapsed.as_nanos() as u64));
    report.row(
        "measured",
        format_args!("{count} in {elapsed}, after {} to warm up", grouped(warm_up)),
    );
    report.row("in flight", format_args!("up to {depth}"));
}
