# shellcheck shell=bash
# SENDs between two pinned processes: spinverbs on its shared-memory link, and UCX on its own.

# shellcheck source=benches/peers/contest.sh
source "$(dirname "${BASH_SOURCE[0]}")/contest.sh"

port=18515
declare -A size=([latency]=8 [rate]=8 [throughput]=65536)
declare -A count=([latency]=1000000 [rate]=10000000 [throughput]=100000)

listening() {
    grep -q ":$(printf %04X $port) 00000000:0000 0A" /proc/net/tcp
}

# pair SERVER... -- CLIENT...: runs both ends, and prints the client's output.
pair() {
    local server=() job
    while [[ $1 != -- ]]; do
        server+=("$1")
        shift
    done
    shift
    "${server[@]}" &>"$work/server.log" &
    job=$!
    for _ in {1..1000}; do
        if listening || [[ ! -d /proc/$job ]]; then break; fi
        sleep 0.01
    done
    if ! { listening && "$@" >"$work/client.log" && wait $job; }; then
        cat "$work"/{server,client}.log >&2 || true
        die "this did not succeed: $*"
    fi
    cat "$work/client.log"
}

# ucx MEASURE TEST. Its last line is: iterations; median, average and overall microseconds; average
# and overall MiB/s; average and overall messages/s.
ucx() {
    local perftest=(in_tree 'UCX_TLS=sm,self' timeout 60 ucx_perftest -P 0 -p "$port")
    pair "${perftest[@]}" -c "${cores[0]}" -- \
        "${perftest[@]}" -c "${cores[1]}" -t "$2" -s "${size[$1]}" -n "${count[$1]}" -f -v 127.0.0.1 |
        tail -n 1 | jq -R --arg measure "$1" --arg test "$2" --argjson size "${size[$1]}" '
            [scan("[0-9.]+") | tonumber] | select(length == 8) | {$measure, $test,
            value: {latency: (.[1] * 1000), rate: .[7], throughput: (.[7] * $size)}[$measure]}'
}

# spinverbs MEASURE lat|bw KEY
spinverbs() {
    local command=(timeout 60 "$spinverbs" "$2")
    pair "${command[@]}" --cores "${cores[0]}" --listen 127.0.0.1:$port -- \
        "${command[@]}" --cores "${cores[1]}" --op send -s "${size[$1]}" -n "${count[$1]}" --json 127.0.0.1:$port |
        jq --arg measure "$1" --arg key "$3" '
            {$measure, test: "spinverbs", value: (.[$key] | numbers), device, link, doorbell, page_size}'
}

cache_line() { "$cache_line" "${cores[@]}" | jq '{measure: "latency", test: "cache_line", value: .}'; }
our_latency() { spinverbs latency lat p50_ns; }
our_rate() { spinverbs rate bw messages_per_s; }
our_throughput() { spinverbs throughput bw bytes_per_s; }
tag_latency() { ucx latency tag_lat; }
am_latency() { ucx latency ucp_am_lat; }
tag_rate() { ucx rate tag_bw; }
tag_throughput() { ucx throughput tag_bw; }
am_rate() { ucx rate ucp_am_bw; }
am_throughput() { ucx throughput ucp_am_bw; }

# measure SPINVERBS CACHE_LINE
measure() {
    spinverbs=$1 cache_line=$2
    in_tree busybox ip link set lo up
    take_turns cache_line {tag,our,am}_latency {tag,our,am}_rate {tag,our,am}_throughput
    write_report shm.jq shared-memory.md --arg cores "${cores[0]} and ${cores[1]}" \
        --arg ucx "$(tree_version ucx-utils)" \
        --argjson counts "[${count[latency]}, ${count[rate]}, ${count[throughput]}]"
}

run() {
    local spinverbs cache_line
    spinverbs=$(built --release -p spinverbs-cli --bin spinverbs)
    cache_line=$(built --profile bench -p spinverbs-benches --bench cache_line)
    # ucx_perftest listens on every address, so it gets a network with nothing but loopback.
    # shellcheck disable=SC2016 # the inner shell expands them
    unshare --net --ipc bash -euo pipefail -O inherit_errexit -c 'source "$0"; measure "$@"' \
        "$peers/shm.sh" "$spinverbs" "$cache_line"
}
