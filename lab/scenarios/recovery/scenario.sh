# shellcheck shell=bash
# Checked traffic over VFIO, on a software ConnectX that injects faults behind the guest's back.

# shellcheck source=lab/lib/connectx.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../lib/connectx.sh"

server_options=(--faults 1 --fault-rate 300)

run() {
    provide_built --bin spinverbs
    with_connectx 240 "$lab/scenarios/recovery/in-guest" "${iommu[@]}"
    jq -er 'select(.faults > 0) | "ok      the server injected \(.faults) faults"' "$work/served" ||
        die "the server injected no fault"
}

run_script() {
    provide_built --bin spinverbs
    with_connectx 600 "$1" "${iommu[@]}"
}
