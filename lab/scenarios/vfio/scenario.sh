# shellcheck shell=bash
# The driver in a guest, on a software ConnectX that it claims through the real VFIO and IOMMU.

# shellcheck source=lab/lib/guest.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../lib/guest.sh"

here=$lab/scenarios/vfio
connectx=(
    -device 'pcie-root-port,id=rp,chassis=1'
    -device '{"driver":"vfio-user-pci","bus":"rp","socket":{"type":"unix","path":"hca.sock"}}'
)

# provide_built CARGO_BUILD_ARGUMENT...
provide_built() {
    local program
    program=$(built --release -p spinverbs-cli "$@")
    provide "$program"
}

# with_connectx SECONDS SCRIPT QEMU_ARGUMENT...: boot, with the device. Fails also if its firmware
# saw a rule broken.
with_connectx() {
    local server status=0 verdict=0
    rm -f "$work/hca.sock"
    # From $work, as a socket's path has room for few bytes.
    env -C "$work" timeout $(($1 + 30)) bin/spinverbs softhca --socket hca.sock >&2 &
    server=$!
    for _ in {1..200}; do
        [[ ! -S $work/hca.sock && -d /proc/$server ]] || break
        sleep 0.05
    done
    [[ -S $work/hca.sock ]] || die "spinverbs softhca did not open its socket"

    boot "$@" "${connectx[@]}" || status=$?
    # A QEMU that never connected would leave the server waiting.
    [[ -s $work/status ]] || kill $server 2>/dev/null || true
    wait $server || verdict=$?
    ((verdict == 0)) || echo "error: spinverbs softhca ended with status $verdict" >&2
    return $((status ? status : verdict))
}

run() {
    provide_built --bin spinverbs
    provide_built --example resume
    with_connectx 420 "$here/with-iommu" "${iommu[@]}"
    with_connectx 90 "$here/without-iommu"
}

run_script() {
    provide_built --bin spinverbs
    with_connectx 600 "$1" "${iommu[@]}"
}
