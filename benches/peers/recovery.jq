# perf-reports/recovery.md, from the results of recovery.sh.
include "report";

def figure(value; $digits): map(value) | with_range($digits);

.[0].crowd as $crowd
| "# Recovery", "",
  "How quickly a connection heals, and what that costs its neighbours. Written by `benches/compare recovery`. The device is",
  "the software HCA: on a card, firmware's time for each command would dominate.", "",
  table(["Measure", "Median (range)", "Mark", "Met"];
    ["Error CQE to first good completion, in healthy round trips", figure(.resume_round_trips; 1), "at most 200",
      (map(.resume_round_trips) | median <= 200 | verdict)],
    ["Firmware commands per end, at the most", figure(.firmware_commands; 0), "at most 6",
      (map(.firmware_commands) | max <= 6 | verdict)],
    ["Rate that a healthy QP keeps beside a failing one, %", figure(.rate_kept * 100; 1), "at least 90",
      ((map(.rate_kept) | median >= 0.9) and (map(.recoveries_per_s) | median >= 99) | verdict)],
    ["Its p99.99, over that beside a healthy one", figure(.p9999_growth; 2), "at most 2",
      ((map(.p9999_growth) | median <= 2) and (map(.recoveries_per_s) | median >= 99) | verdict)],
    ["QPs that resume, of \($crowd) that fail at once", figure(.crowd_resumed; 0), "all",
      (map(.crowd_resumed) | min == $crowd | verdict)]),

  "## Behind those figures", "",
  table(["Figure", "Median (range)"];
    ["Healthy round trip, ns", figure(.round_trip_ns; 0)],
    ["The same on a card that takes faults, ns", figure(.round_trip_with_injection_ns; 0)],
    ["Error CQE to first good completion, µs", figure(.resume_ns / 1000; 1)],
    ["The same with both ends on one card, µs", figure(.one_card_resume_ns / 1000; 1)],
    ["That in its own healthy round trips", figure(.one_card_resume_round_trips; 1)],
    ["The failing neighbour's recoveries a second", figure(.recoveries_per_s; 1)],
    ["Round trips a second beside a healthy QP", figure(.calm_trips_per_s; 0)],
    ["Round trips a second beside the failing one", figure(.troubled_trips_per_s; 0)],
    ["p99.99 beside a healthy QP, µs", figure(.calm_p9999_ns / 1000; 1)],
    ["p99.99 beside the failing one, µs", figure(.troubled_p9999_ns / 1000; 1)],
    ["Until all \($crowd) have resumed, ms", figure(.crowd_ms; 1)]),

  "## Method", "",
  "- The program is `cargo bench --bench recovery`: a client and an echo server in one process, pinned to cores \($cores).",
  "  QPs have the default settings, buffers hold 64 bytes, and every message is an 8-byte SEND.",
  "- **Resuming.** The client's QP is forced into error 2,000 times, with and without an event in turn. The time runs from",
  "  before the poll that notices until a SEND that is posted just after it has succeeded. Batches of 100 healthy round trips",
  "  lie between the failures, and are also timed on a card that takes no faults. The quicker of the two is the unit.",
  "  Each end has a card of its own, as between two processes or hosts. The other two measurements share one card.",
  "- **The neighbour.** Two QPs share each poller, and every firmware command takes 1 ms. One QP makes round trips without",
  "  a pause, each of them timed. The other carries a message every 10 ms, and in every other phase of 250 ms is forced into",
  "  error before each. There are ten phases of each kind. The marks count only at 99 recoveries a second or more.",
  "- **The crowd.** Every QP of the client's is forced into error, and then given a message. One has resumed when it has",
  "  raised its event and its echo has come.",
  "- Each ratio is of two figures from one run. There were \($host.rounds) runs, and a range is their least and greatest.", "",
  setting($host; empty)
