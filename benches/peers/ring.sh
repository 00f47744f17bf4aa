# shellcheck shell=bash
# The CPU cost of a request: spinverbs' rings, rdma-core's, and a bare loop, on one core.

# shellcheck source=benches/peers/contest.sh
source "$(dirname "${BASH_SOURCE[0]}")/contest.sh"

pinned=(taskset -c "${cores[1]}")

costs() {
    jq -R 'split(",") | select(length == 5 and .[0] != "case")
        | {case: .[0], api: .[1], post_ns: (.[2] | tonumber), poll_ns: (.[3] | tonumber), total_ns: (.[4] | tonumber)}'
}

spinverbs() { "${pinned[@]}" "$ring_cost" --bench | costs; }
rdma_core() { in_tree "${pinned[@]}" ./libmlx5_cost | costs; }
unfenced() { in_tree LD_LIBRARY_PATH=/lab/unfenced "${pinned[@]}" ./libmlx5_cost | costs; }
bare_loop() { in_tree "${pinned[@]}" ./ring_floor | costs; }

# The file offsets of a library's lfence instructions.
lfence_offsets() {
    local address text_address text_offset
    read -r text_address text_offset < <(in_tree objdump -h "$1" | awk '$2 == ".text" { print $4, $6 }')
    for address in $(in_tree objdump -d -j .text "$1" | awk -F: '/\tlfence *$/ { print $1 }'); do
        echo $((16#$address - 16#$text_address + 16#$text_offset))
    done
}

# Makes a private copy of libmlx5 with a three-byte NOP for each lfence, and prints their count.
copy_libmlx5_without_lfence() {
    local copy=unfenced/libmlx5.so.1 offset count=0
    install -D "$tree/usr/lib/x86_64-linux-gnu/libmlx5.so.1" "$work/$copy"
    for offset in $(lfence_offsets $copy); do
        printf '\x0f\x1f\x00' | dd of="$work/$copy" bs=1 seek="$offset" conv=notrunc status=none
        ((++count))
    done
    [[ $count != 0 && -z $(lfence_offsets $copy) ]] || die "libmlx5's lfence instructions were not replaced"
    echo $count
}

run() {
    local lfences
    ring_cost=$(built --profile bench -p spinverbs-benches --bench ring_cost)
    cp "$peers"/*.c "$work"
    in_tree gcc -O2 -rdynamic libmlx5_cost.c -o libmlx5_cost -libverbs -lmlx5
    in_tree gcc -O2 -fno-strict-aliasing ring_floor.c -o ring_floor
    lfences=$(copy_libmlx5_without_lfence)

    take_turns spinverbs rdma_core bare_loop unfenced
    write_report ring.jq ring-cost.md --arg core "${cores[1]}" --arg lfences "$lfences" \
        --arg rdma_core "$(tree_version libibverbs-dev)" --arg gcc "$(in_tree gcc -dumpfullversion)"
}
