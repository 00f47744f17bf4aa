# shellcheck shell=bash
# Booting a guest on the tree. For an isolated job that has called mount_tree.
#
# The guest sees $work as /lab, and /lab/bin is on its PATH.

# shellcheck source=lab/lib/tree.sh
source "$(dirname "${BASH_SOURCE[0]}")/tree.sh"

# QEMU arguments for an IOMMU. They go before those of any PCI device.
# shellcheck disable=SC2034 # for the scenarios
iommu=(-device 'intel-iommu,intremap=on,caching-mode=on')

# provide FILE...: puts programs on the guest's PATH.
provide() {
    install -D -t "$work/bin" "$@"
}

# boot SECONDS SCRIPT QEMU_ARGUMENT...: runs a script as the guest's root, shows its output and
# returns its status; 124 if the guest is still up at the deadline.
boot() {
    local seconds=$1 script=$2 status=0
    shift 2
    install -t "$work" "$lab"/guest/{init,checks.sh}
    install "$script" "$work/script"
    provide "$lab"/guest/bin/*
    rm -f "$work/status" "$work/console"

    local share=security_model=none,multidevs=remap
    # The pipe keeps QEMU from changing the modes of our own output.
    in_tree timeout --foreground --signal KILL "$seconds" qemu-system-x86_64 \
        -nodefaults -display none -no-reboot \
        -machine q35,memory-backend=ram -accel tcg,thread=multi -cpu max -smp 2 -m 2G \
        -object memory-backend-memfd,id=ram,size=2G,share=on \
        -serial file:console -serial stdio \
        -kernel /boot/vmlinuz -initrd /boot/initramfs \
        -append "console=ttyS0 loglevel=5 intel_iommu=on iommu=pt panic=-1 no_timer_check" \
        "$@" \
        -virtfs "local,mount_tag=tree,path=/,readonly=on,$share" \
        -virtfs "local,mount_tag=work,path=/lab,$share" | cat || status=$?

    if [[ -s $work/status ]] && ((status == 0)); then
        return "$(<"$work/status")"
    fi
    [[ -f $work/console ]] && tail -n 40 "$work/console" >&2
    if ((status == 137)); then
        echo "error: the guest was still running after $seconds s" >&2
        return 124
    fi
    echo "error: the guest did not finish cleanly (QEMU's status was $status)" >&2
    return 125
}
