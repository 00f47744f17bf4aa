//! Draws a distribution in 80 columns.
//!
//! Rows are even steps through the body, then 1-2-5 steps through the tail, and every sample is in
//! one. A bar is solid in proportion to its count and shaded to its logarithm, so that both the
//! body's shape and a single straggler show.

use anstyle::{AnsiColor, Style};

use crate::distribution::Summary;
use crate::report::{BOLD, DIM};
use crate::units::{grouped, time};

const BAR_WIDTH: usize = 32;
const MOST_BODY_ROWS: u64 = 12;
const BAR: Style = AnsiColor::Cyan.on_default();
const MARK: Style = AnsiColor::Yellow.on_default();

/// The samples from `from_ns` up to the next row's.
struct Row {
    from_ns: u64,
    count: u64,
    marks: Vec<&'static str>,
}

pub fn draw(summary: &Summary) -> String {
    let rows = rows(summary);
    let tallest = rows.iter().map(|row| row.count).max().unwrap_or(0);
    let legend = "█ linear  ░ logarithmic";
    let mut text = format!("{DIM}{:>10}  {legend:BAR_WIDTH$}{:>12}{DIM:#}\n", "from", "samples");
    for Row { from_ns, count, marks } in &rows {
        let (from, bar) = (time(*from_ns), bar(*count, tallest));
        let count = if *count == 0 { "·".into() } else { grouped(*count) };
        let marks = match marks.as_slice() {
            [] => String::new(),
            [first, _, .., last] => format!("  {MARK}◂ {first} to {last}{MARK:#}"),
            few => format!("  {MARK}◂ {}{MARK:#}", few.join(", ")),
        };
        text +=
            &format!("{from:>10} {DIM}│{DIM:#}{BAR}{bar:BAR_WIDTH$}{BAR:#}{count:>12}{marks}\n");
    }
    text + "\n" + &table(summary)
}

fn table(summary: &Summary) -> String {
    let mut columns = vec![("min", Some(summary.min_ns))];
    columns.extend(summary.percentiles());
    columns.push(("max", Some(summary.max_ns)));
    let (mut names, mut times) = (String::new(), String::new());
    for (name, ns) in columns {
        names += &format!("{name:>9}");
        times += &format!("{:>9}", ns.map_or("-".into(), time));
    }
    format!(" {DIM}{names}{DIM:#}\n {BOLD}{times}{BOLD:#}\n")
}

fn rows(summary: &Summary) -> Vec<Row> {
    let row = |from_ns| Row { from_ns, count: 0, marks: Vec::new() };
    let mut rows: Vec<Row> = edges(summary).into_iter().map(row).collect();
    let place = |rows: &[Row], ns| rows.partition_point(|row| row.from_ns <= ns) - 1;
    for &(ns, count) in &summary.counts {
        let at = place(&rows, ns);
        rows[at].count += count;
    }
    for (name, ns) in summary.percentiles().into_iter().chain([("max", Some(summary.max_ns))]) {
        if let Some(at) = ns.map(|ns| place(&rows, ns)) {
            rows[at].marks.push(name);
        }
    }
    // One row stands for a whole gap.
    rows.dedup_by(|next, row| next.count == 0 && row.count == 0);
    rows
}

/// Where the rows start: the first at or below the minimum, and none above the maximum.
fn edges(summary: &Summary) -> Vec<u64> {
    let round_numbers =
        || (0..19).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_u64.pow(power)));
    let median = summary.exceeded_by(2);
    let body_end = summary.exceeded_by(100).min(median.saturating_mul(3));
    // No finer than a label's three figures can tell apart.
    let finest = 10_u64.pow(body_end.max(100).ilog10() - 2);
    let least_step = ((body_end - summary.min_ns) / MOST_BODY_ROWS).max(finest);
    let step = round_numbers().find(|&step| step >= least_step).unwrap_or(least_step);
    let body = (summary.min_ns / step..=body_end / step + 1).map(|steps| steps * step);
    let tail_start = (body_end / step + 2) * step;
    let tail = round_numbers().filter(|&edge| edge >= tail_start);
    body.chain(tail).take_while(|&edge| edge <= summary.max_ns).collect()
}

fn bar(count: u64, tallest: u64) -> String {
    let cells = |share: f64| share * BAR_WIDTH as f64;
    let solid = cells(count as f64 / tallest as f64).round() as usize;
    let shaded = cells((count as f64).ln_1p() / (tallest as f64).ln_1p()).ceil() as usize;
    "█".repeat(solid) + &"░".repeat(shaded.saturating_sub(solid))
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use super::*;
    use crate::distribution::Distribution;

    fn plain(summary: &Summary) -> String {
        anstream::adapter::strip_str(&draw(summary)).to_string()
    }

    #[test]
    fn a_lone_straggler_shows_beside_the_body() {
        let times = repeat_n(100, 900).chain(repeat_n(101, 99)).chain([3_000_000]);
        let expected = "      from  █ linear  ░ logarithmic              samples
    100 ns │████████████████████████████████         900  ◂ p50, p90
    101 ns │████░░░░░░░░░░░░░░░░░░                    99  ◂ p99, p99.9
    102 ns │                                           ·
   2.00 ms │░░░░                                       1  ◂ max

       min      p50      p90      p99    p99.9   p99.99  p99.999      max
    100 ns   100 ns   100 ns   101 ns   101 ns        -        -  3.00 ms
";
        assert_eq!(plain(&times.collect::<Distribution>().summary(1)), expected);
    }

    #[test]
    fn any_distribution_keeps_every_sample_and_fits_a_terminal() {
        let shapes: [Vec<u64>; 5] = [
            vec![0],
            vec![123_456_789],
            (990..1020).collect(),
            (0..200_000).map(|n| 150 + n % 97).collect(),
            (0..36).map(|power| 1 << power).collect(),
        ];
        for times in shapes {
            let summary = times.iter().copied().collect::<Distribution>().summary(2);
            assert_eq!(rows(&summary).iter().map(|row| row.count).sum::<u64>(), times.len() as u64);
            let text = plain(&summary);
            assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
            assert!(text.lines().count() <= 40, "{text}");
        }
    }
}
