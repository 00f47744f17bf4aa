# shellcheck shell=bash
# Booting a guest that has a software ConnectX, which the host serves.

# shellcheck source=lab/lib/guest.sh
source "$(dirname "${BASH_SOURCE[0]}")/guest.sh"

connectx=(
    -device 'pcie-root-port,id=rp,chassis=1'
    -device '{"driver":"vfio-user-pci","bus":"rp","socket":{"type":"unix","path":"hca.sock"}}'
)
# Further arguments for `spinverbs softhca`.
server_options=()

# provide_built CARGO_BUILD_ARGUMENT...
provide_built() {
    local program
    program=$(built --release -p spinverbs-cli "$@")
    provide "$program"
}

# with_connectx SECONDS SCRIPT QEMU_ARGUMENT...: boot, with the device. Fails also if its firmware
# saw a rule broken. The server's result is left in $work/served, as JSON.
with_connectx() {
    local server status=0 verdict=0
    rm -f "$work/hca.sock"
    # From $work, as a socket's path has room for few bytes.
    env -C "$work" timeout $(($1 + 30)) bin/spinverbs softhca --socket hca.sock --json \
        "${server_options[@]}" >"$work/served" &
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
