# perf-reports/ring-cost.md, from the results of ring.sh.
include "report";

# One contender's rounds in one case, through whichever of its APIs has the lower median.
def best($contender; $case):
  map(select(.contender == $contender and .case == $case))
  | group_by(.api) | min_by(map(.total_ns) | median) // []
  | {api: .[0].api, totals: map(.total_ns), ns: (map(.total_ns) | median),
     post_ns: (map(.post_ns) | median), poll_ns: (map(.poll_ns) | median)};

def cases($contender): map(select(.contender == $contender and .round == 1).case) | unique;

[cases("bare_loop")[] as $case | {
    $case, ours: best("spinverbs"; $case), theirs: best("rdma_core"; $case),
    unfenced: best("unfenced"; $case), floor: best("bare_loop"; $case)
  } | .speedup = .theirs.ns / .ours.ns | .over_floor = .ours.ns / .floor.ns
    | .unfenced_speedup = .unfenced.ns / .ours.ns] as $cases
| ($cases | map(.speedup) | geometric_mean) as $mean
| "# CPU cost per request", "",
  "Nanoseconds to post one request and poll its completion. Written by `benches/compare ring`. No card took part: the",
  "doorbell page is plain memory, so the PCIe write is in no figure.", "",
  "Each case must be 3x faster than rdma-core's better API, or within 1.5x of the bare loop. The geometric mean must be 4x.", "",
  table(["Case", "spinverbs", "rdma-core", "Bare loop", "Faster than rdma-core", "Cost over the bare loop", "Met"];
    ($cases[] | ["`\(.case)`", (.ours.ns, .theirs.ns, .floor.ns | fixed(2)), (.speedup | at_least),
      (.over_floor | at_most), (.speedup >= 3 or .over_floor <= 1.5 | verdict)]),
    ["Geometric mean", "", "", "", ($mean | at_least), ($cases | map(.over_floor) | geometric_mean | at_most),
      ($mean >= 4 | verdict)]),

  "## How much is rdma-core's `lfence`", "",
  "rdma-core has an `lfence` between a CQE's owner bit and its body. x86-64 needs only a compiler barrier there. This is",
  "the same program on a temporary copy of libmlx5 in which all \($lfences) `lfence` instructions are NOPs.", "",
  table(["Case", "rdma-core", "Without `lfence`", "Difference", "Share", "spinverbs is faster than that by"];
    ($cases[] | (.theirs.ns - .unfenced.ns) as $saved
      | ["`\(.case)`", (.theirs.ns, .unfenced.ns, $saved | fixed(2)), "\($saved / .theirs.ns * 100 | fixed(0))%",
        (.unfenced_speedup | at_least)]),
    ["Geometric mean", "", "", "", "", ($cases | map(.unfenced_speedup) | geometric_mean | at_least)]),

  "## spinverbs, case by case", "",
  "A case that ends in `_uncached` rings the doorbell as on a BAR without write combining, with no BlueFlame copy.", "",
  table(["Case", "Post", "Poll", "Total (range)"];
    cases("spinverbs")[] as $case | best("spinverbs"; $case)
    | ["`\($case)`", (.post_ns, .poll_ns | fixed(2)), (.totals | with_range(2))]),

  "## The peers' spread", "",
  table(["Case", "rdma-core (range)", "Its better API", "Without `lfence` (range)", "Bare loop (range)"];
    $cases[] | ["`\(.case)`", (.theirs.totals | with_range(2)), "`\(.theirs.api)`",
      (.unfenced.totals, .floor.totals | with_range(2))]),

  "## Method", "",
  "- The programs are `cargo bench --bench ring_cost`, `benches/peers/libmlx5_cost.c` (the installed library at its fastest",
  "  settings) and `benches/peers/ring_floor.c` (one queue, no error handling, no buffer ownership).",
  "- Every request gets its own CQE, written outside the timed spans. `x1` rings the doorbell for each request, `x32` for 32.",
  "- spinverbs goes through its public, safe API and keeps its ledger for recovery. The software HCA writes its CQEs.",
  "- The programs took turns on core \($core) for \($host.rounds) rounds, in reverse order every other round. A figure is the median of",
  "  the rounds, and a range is their least and greatest.", "",
  setting($host; ["Peers", "rdma-core \($rdma_core), gcc \($gcc) with `-O2`, ordinary pages"])
