# perf-reports/shared-memory.md, from the results of shm.sh.
include "report";

def figures($measure; $test): map(select(.measure == $measure and .test == $test).value);

def measures:
  {name: "latency", title: "8 B half round trip, ns", unit: 1, digits: 0, mark: 1, tests: ["tag_lat", "ucp_am_lat"]},
  {name: "rate", title: "8 B rate, million/s", unit: 1e6, digits: 1, mark: 2, tests: ["tag_bw", "ucp_am_bw"]},
  {name: "throughput", title: "64 KiB throughput, GB/s", unit: 1e9, digits: 1, mark: 1.3, tests: ["tag_bw", "ucp_am_bw"]};

# Above 1 where ours is better.
def advantage($ours; $theirs): if .name == "latency" then $theirs / $ours else $ours / $theirs end;

. as $results
| figures("latency"; "cache_line") as $limit
| [measures | . as $measure
    | def scaled($test): $results | figures($measure.name; $test) | map(. / $measure.unit);
    .ours = scaled("spinverbs")
    | .peers = [.tests[] | {test: ., figures: scaled(.)}]
    | .best = (.peers | if $measure.name == "latency" then min_by(.figures | median) else max_by(.figures | median) end)
    | .ratio = advantage(.ours | median; .best.figures | median)
    | .ratios = [range($host.rounds) as $round | advantage(.ours[$round]; .best.figures[$round])]
  ] as $measures
| first(.[] | select(.test == "spinverbs")) as $run
| "# Two processes on shared memory", "",
  "SENDs between two pinned processes on one host. Written by `benches/compare shm`. spinverbs runs its whole driver on the",
  "software HCA here, so these are not a card's figures.", "",
  table(["Measure", "spinverbs (range)", "UCX (range)", "UCX's test", "Better by", "Must reach", "Met"];
    $measures[] | .digits as $digits
    | [.title, (.ours, .best.figures | with_range($digits)), "`\(.best.test)`", (.ratio | at_least), "\(.mark)x",
      (.ratio >= .mark | verdict)]),
  "One cache line passed between the same two cores, which is the limit, took \($limit | with_range(0)) ns.", "",

  "## Round by round", "",
  "A virtual machine's host may move the two cores apart at any time; the cache line's figure shows when.", "",
  table(["Round", "Cache line, ns",
      ($measures[] | .title, (.peers[] | "`\(.test)`"), "Better by")];
    range($host.rounds) as $round
    | ["\($round + 1)", ($limit[$round] | fixed(0)),
      ($measures[] | .digits as $digits
        | (.ours[$round], .peers[].figures[$round] | fixed($digits)), (.ratios[$round] | at_least))]),

  "## Method", "",
  "- spinverbs: `spinverbs lat` and `bw` with `--op send`, one side with `--listen`. UCX: `ucx_perftest -P 0` with",
  "  `UCX_TLS=sm,self`, and of two tests the one with the better median. The limit: `cargo bench --bench cache_line`.",
  "- Latency is each tool's median half round trip. Rate and throughput are each tool's figure for the whole run; a GB is",
  "  10^9 bytes. The runs have \($counts[0]), \($counts[1]) and \($counts[2]) messages.",
  "- Each tool keeps its queue full through its own API. `bw` posts in bursts, a quarter of its queue to a doorbell, and polls in",
  "  batches; UCX has no burst call, and takes one call a message. Each of ours is acknowledged, and completes at both ends.",
  "- Only SENDs are compared, because UCX does one-sided operations on one host as plain loads and stores.",
  "- The contenders took turns on cores \($cores) for \($host.rounds) rounds, in reverse order every other round. A figure is the",
  "  median of the rounds, a range is their least and greatest, and the first table's ratios are those of the medians.", "",
  setting($host;
    ["Its device", "`\($run.device)`; link: \($run.link); doorbell: \($run.doorbell); page size: \($run.page_size)"],
    ["Peer", "UCX \($ucx)"])
