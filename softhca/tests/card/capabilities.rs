//! Capabilities, and the size of a UAR, which follows from them.

use mlx5::Bits;
use mlx5::capability::{
    atomic_caps, cap_mode, cap_type, cmd_hca_cap as hca, port_type, roce_cap, set_hca_cap_in,
};
use mlx5::command::{delivery, opcode, status};
use mlx5::port::{modify_nic_vport_field_select, nic_vport_context};
use pci::Function;
use softhca::{Model, Options};

use crate::host::{Bus, Error, Host, PAGE, keep, set};

const ZEROS: [u8; set_hca_cap_in::CAPABILITY.len] = [0; set_hca_cap_in::CAPABILITY.len];

/// A host with 64 KiB pages.
fn large_pages(uar_4k: bool) -> Host {
    let mut host = Host::booted(Options { uar_4k, ..Options::default() });
    host.set_general_caps(set(&[(hca::LOG_UAR_PAGE_SZ, 4), (hca::UAR_4K, uar_4k.into())])).unwrap();
    host.init();
    host
}

#[test]
fn the_edits_that_linux_makes_are_accepted_and_read_back() {
    let mut host = Host::booted(Options::default());
    let maximum = host.query_caps(cap_type::GENERAL * 2 + cap_mode::MAXIMUM).unwrap();
    host.set_general_caps(set(&[(hca::LOG_MAX_QP, hca::LOG_MAX_QP.get(&maximum))])).unwrap();
    let mut atomic = ZEROS;
    atomic_caps::REQ_8B_ENDIANNESS_MODE.set(&mut atomic, 1u32);
    host.set_caps(cap_type::ATOMIC * 2, &atomic).unwrap();
    let mut roce = host.caps(cap_type::ROCE);
    roce_cap::SW_R_ROCE_SRC_UDP_PORT.set(&mut roce, true);
    host.set_caps(cap_type::ROCE * 2, &roce).unwrap();

    host.init();
    assert_eq!(hca::LOG_MAX_QP.get(&host.caps(cap_type::GENERAL)), 17);
    assert_eq!(host.caps(cap_type::ROCE), roce);
    let atomic = host.caps(cap_type::ATOMIC);
    assert_eq!(atomic_caps::REQ_8B_ENDIANNESS_MODE.get(&atomic), 1);
    assert_eq!(atomic_caps::ATOMIC_OPERATIONS.get(&atomic), 3);
}

#[test]
fn building_capabilities_from_zeros_is_refused() {
    let mut host = Host::booted(Options::default());
    for kind in [cap_type::GENERAL, cap_type::ROCE] {
        let result = host.set_caps(kind * 2, &ZEROS);
        host.assert_refused(result, status::BAD_PARAM_ERR, "read-only");
    }
}

#[test]
fn building_capabilities_from_maxima_turns_on_signatures_that_the_host_does_not_send() {
    let mut host = Host::booted(Options::default());
    let maximum = host.query_caps(cap_type::GENERAL * 2 + cap_mode::MAXIMUM).unwrap();
    host.set_caps(cap_type::GENERAL * 2, &maximum).unwrap();
    assert_eq!(host.short(opcode::NOP, &[]), Err(Error::Delivery(delivery::SIGNAT_ERR)));
}

#[test]
fn not_doubling_the_capability_type_is_refused() {
    let mut host = Host::booted(Options::default());
    let query = host.query_caps(cap_type::ROCE);
    host.assert_refused(query, status::BAD_PARAM_ERR, "no capabilities of type 2");
    let atomic = host.caps(cap_type::ATOMIC);
    let set = host.set_caps(cap_type::ATOMIC, &atomic);
    host.assert_refused(set, status::BAD_PARAM_ERR, "not twice a type");
}

#[test]
fn setting_reserved_read_only_or_excessive_capabilities_is_refused() {
    let mut host = Host::booted(Options { uar_4k: false, ..Options::default() });
    for (field, value, words) in [
        (Bits { offset: 0x800, high: 0, low: 0 }, 1, "read-only"),
        (hca::PORT_TYPE, port_type::IB, "read-only"),
        (hca::ROCE, 0, "read-only"),
        (hca::LOG_MAX_QP, 24, "above its maximum"),
        (hca::UAR_4K, 1, "above its maximum"),
    ] {
        let result = host.set_general_caps(set(&[(field, value)]));
        host.assert_refused(result, status::BAD_PARAM_ERR, words);
    }
}

#[test]
fn a_later_card_lets_roce_be_turned_off_and_then_keeps_it_off() {
    let mut host = Host::booted(Options { model: Model::ConnectX6Dx, ..Options::default() });
    host.set_general_caps(set(&[(hca::ROCE, 0)])).unwrap();
    host.init();
    let result = host.modify_vport(
        &[modify_nic_vport_field_select::ROCE_EN],
        &[(nic_vport_context::ROCE_EN, 1)],
    );
    host.assert_refused(result, status::BAD_PARAM_ERR, "RoCE is off");
}

#[test]
fn a_limit_that_the_driver_lowers_holds() {
    let mut host = Host::booted(Options::default());
    host.set_general_caps(set(&[(hca::LOG_MAX_QP, 1)])).unwrap();
    host.init();
    host.open(PAGE);
    (0..2).for_each(|_| _ = host.create_qp(keep).unwrap());
    let third = host.create_qp(keep);
    host.assert_refused(third, status::LIM_ERR, "no QP left");
}

#[test]
fn hard_coding_4_kib_uars_on_a_64_kib_host_misses_the_uar() {
    let mut host = large_pages(false);
    let index = host.alloc_uar() as usize;
    assert!(host.card().adopt(index * 16 * PAGE).is_ok());
    host.assert_clean();
    assert!(host.card().adopt(index * PAGE).is_err());
    host.acknowledge_events(index as u32);
    assert_eq!(host.violations(), ["no UAR is allocated at that address"; 2]);
}

#[test]
fn with_uar_4k_a_64_kib_page_holds_sixteen_uars() {
    let mut host = large_pages(true);
    assert_eq!(hca::NUM_OF_UARS_PER_PAGE.get(&host.caps(cap_type::GENERAL)), 16);
    host.open(PAGE);
    assert_eq!(host.alloc_uar(), host.uar + 16);
    host.raise_port();
    let mut path = host.connect(0, keep);
    assert_eq!(host.send(&mut path, 8), 0);
    host.assert_clean();
}

#[test]
fn ringing_another_uar_than_the_one_in_the_context_sends_nothing() {
    let mut host = Host::ready(Options::default());
    let other = host.alloc_uar() as usize * PAGE;
    host.bus.adopt(other);
    let mut path = host.connect(0, keep);
    let doorbell = host.post_send(&mut path, 8);
    host.bus.ring(other, doorbell);
    host.settle();
    assert_eq!(host.poll_cq(&mut path.sender), None);
    assert_eq!(host.violations(), ["a doorbell must name a QP, on the UAR in its context"]);

    host.bus.ring(host.uar as usize * PAGE, doorbell);
    assert_eq!(host.completion(&mut path.sender), 0);
}
