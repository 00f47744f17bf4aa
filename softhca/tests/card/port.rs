//! The port, its addresses and its frame size.

use std::time::Duration;

use mlx5::command::{opcode, status};
use mlx5::cqe::syndrome::TRANSPORT_RETRY_EXC_ERR;
use mlx5::event::{eqe, event_type, port_change};
use mlx5::port::modify_nic_vport_field_select as select;
use mlx5::port::*;
use mlx5::qp::{ads, qpc};
use softhca::Options;

use crate::host::{Host, Outcome, input, ipv4, keep, on_path, set};

const OTHER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 9];

fn set_port_mtu(host: &mut Host, mtu: u32) -> Outcome {
    host.access(register_id::PMTU, access_register::WRITE, &[(pmtu_reg::ADMIN_MTU, mtu)])
}

fn set_vport_mtu(host: &mut Host, mtu: u32) {
    host.modify_vport(&[select::MTU], &[(nic_vport_context::MTU, mtu)]).unwrap();
}

fn set_l2_entry(host: &mut Host) -> Outcome {
    let mut input = input(opcode::SET_L2_TABLE_ENTRY, set_l2_table_entry_in::LEN, &[]);
    set_l2_table_entry_in::MAC_ADDRESS.of_mut(&mut input)[2..].copy_from_slice(&OTHER_MAC);
    host.run(&input)
}

/// The violations that come of connecting one QP, with this edit.
fn connecting(host: &mut Host, edit: impl FnOnce(&mut [u8])) -> Vec<&'static str> {
    let qp = host.fresh_qp();
    host.init2rtr(qp, qp, 0, edit).unwrap();
    host.violations()
}

#[test]
fn missing_roce_en_lets_no_packet_through() {
    let mut host = Host::initialized(Options::default());
    host.set_gid(keep).unwrap();
    host.set_admin_status(port_status::UP).unwrap();
    host.await_link();
    let mut path = host.connect(0, keep);
    assert_eq!(host.violations(), ["a QP was made ready while RoCE is not enabled"; 2]);
    assert_eq!(host.send(&mut path, 8), TRANSPORT_RETRY_EXC_ERR);
}

#[test]
fn missing_a_selector_bit_succeeds_and_changes_nothing() {
    let mut host = Host::initialized(Options::default());
    let values = [(nic_vport_context::ROCE_EN, 1), (nic_vport_context::MTU, 9022)];
    let read_back = |host: &mut Host| values.map(|(field, _)| field.get(&host.vport()));
    host.modify_vport(&[], &values).unwrap();
    assert_eq!(read_back(&mut host), [0, 1522]);
    assert_eq!(host.violations(), ["a vport field was set without its selector"; 2]);
    host.modify_vport(&[select::ROCE_EN, select::MTU], &values).unwrap();
    assert_eq!(read_back(&mut host), [1, 9022]);
    host.assert_clean();
}

#[test]
fn missing_the_enable_bit_of_paos_succeeds_and_leaves_the_port_down() {
    let mut host = Host::initialized(Options { link_delay: Duration::ZERO, ..Options::default() });
    let paos = host.access(
        register_id::PAOS,
        access_register::WRITE,
        &[(paos_reg::ADMIN_STATUS, port_status::UP)],
    );
    assert_eq!(paos_reg::ADMIN_STATUS.get(&paos.unwrap()), port_status::DOWN);
    host.settle();
    assert!(!host.link_is_up());
    assert_eq!(host.violations(), ["PAOS was written without its enable bit"]);
}

#[test]
fn sending_before_the_link_is_up_loses_the_packets() {
    let mut host = Host::initialized(Options { link_delay: Duration::MAX, ..Options::default() });
    host.enable_roce();
    host.set_gid(keep).unwrap();
    host.set_admin_status(port_status::UP).unwrap();
    let mut path = host.connect(0, keep);
    assert!(!host.link_is_up());
    assert_eq!(host.send(&mut path, 8), TRANSPORT_RETRY_EXC_ERR);
}

#[test]
fn the_cable_takes_the_link_down_and_up_with_an_event_each_time() {
    let mut host = Host::ready(Options::default());
    let mut path = host.connect(0, keep);
    host.card().set_link(false);
    assert!(!host.link_is_up());
    host.card().set_link(true);
    host.await_link();
    let changes = host.events_of(event_type::PORT_CHANGE);
    let changes: Vec<u32> = changes.iter().map(|event| eqe::EVENT_SUB_TYPE.get(event)).collect();
    assert_eq!(changes, [port_change::ACTIVE, port_change::DOWN, port_change::ACTIVE]);
    assert_eq!(host.send(&mut path, 8), 0);
}

#[test]
fn a_virtual_function_reads_the_port_and_cannot_change_it() {
    let mut host =
        Host::initialized(Options { virtual_function: true, port_mtu: 9022, ..Options::default() });
    let paos = host.set_admin_status(port_status::UP);
    host.assert_refused(paos, status::BAD_OP_ERR, "cannot change the port");
    set_port_mtu(&mut host, 4200).unwrap();
    let l2 = set_l2_entry(&mut host);
    host.assert_refused(l2, status::BAD_OP_ERR, "no L2 table");
    let pmtu = host.access(register_id::PMTU, access_register::READ, &[]).unwrap();
    assert_eq!(pmtu_reg::OPER_MTU.get(&pmtu), 9022);
}

#[test]
fn misstating_the_hosts_byte_order_is_caught() {
    let mut host = Host::booted(Options::default());
    let big = cfg!(target_endian = "big");
    for (stated, caught) in [(big, 0), (!big, 1)] {
        let values = [(paos_reg::LOCAL_PORT, 0), (host_endianness::BIG_ENDIAN, stated.into())];
        host.access(register_id::HOST_ENDIANNESS, access_register::WRITE, &values).unwrap();
        assert_eq!(host.violations().len(), caught);
    }
}

#[test]
fn a_gid_with_version_1_for_v2_is_refused() {
    let mut host = Host::initialized(Options::default());
    let result = host.set_gid(set(&[(roce_addr_layout::ROCE_VERSION, 1)]));
    host.assert_refused(result, status::BAD_PARAM_ERR, "RoCE version");
}

#[test]
fn a_gid_with_the_wrong_l3_type_or_no_mac_carries_nothing() {
    let wrong_type = [(roce_addr_layout::ROCE_L3_TYPE, l3_type::IPV6)];
    let no_mac = [(roce_addr_layout::SOURCE_MAC_47_32, 0), (roce_addr_layout::SOURCE_MAC_31_0, 0)];
    for (values, rule) in [
        (&wrong_type[..], "a GID's L3 type is not that of its address"),
        (&no_mac, "a GID has no source MAC"),
    ] {
        let mut host = Host::ready(Options::default());
        host.set_gid(set(values)).unwrap();
        assert_eq!(host.violations(), [rule]);
        let mut path = host.connect(0, keep);
        assert_eq!(host.send(&mut path, 8), TRANSPORT_RETRY_EXC_ERR);
    }
}

#[test]
fn a_gid_that_was_cleared_cannot_be_a_source() {
    let mut host = Host::ready(Options::default());
    host.set_gid(|entry| entry.fill(0)).unwrap();
    let qp = host.fresh_qp();
    let result = host.init2rtr(qp, qp, 0, keep);
    host.assert_refused(result, status::BAD_PARAM_ERR, "source GID is not set");
}

#[test]
fn another_source_mac_needs_both_the_l2_table_and_the_vport_list() {
    let mut host = Host::ready(Options::default());
    host.set_gid(|entry| {
        roce_addr_layout::SOURCE_L3_ADDRESS.of_mut(entry).copy_from_slice(&ipv4(2));
        entry[roce_addr_layout::SOURCE_MAC_47_32.offset + 2..][..6].copy_from_slice(&OTHER_MAC);
    })
    .unwrap();
    let unheard = ["a path's source MAC is not one that the function receives"];
    set_l2_entry(&mut host).unwrap();
    assert_eq!(connecting(&mut host, keep), unheard);

    let mut list = input(opcode::MODIFY_NIC_VPORT_CONTEXT, modify_nic_vport_context_in::LEN, &[]);
    select::ADDRESSES_LIST.set(modify_nic_vport_context_in::FIELD_SELECT.of_mut(&mut list), true);
    nic_vport_context::ALLOWED_LIST_SIZE
        .set(modify_nic_vport_context_in::NIC_VPORT_CONTEXT.of_mut(&mut list), 1u32);
    list.extend([0, 0].iter().chain(&OTHER_MAC));
    host.run(&list).unwrap();
    assert!(connecting(&mut host, keep).is_empty());

    host.run(&input(opcode::DELETE_L2_TABLE_ENTRY, delete_l2_table_entry_in::LEN, &[])).unwrap();
    assert_eq!(connecting(&mut host, keep), unheard);
}

#[test]
fn leaving_the_udp_source_port_at_zero_is_refused() {
    let mut host = Host::ready(Options::default());
    let qp = host.fresh_qp();
    let result = host.init2rtr(qp, qp, 0, on_path(&[(ads::UDP_SPORT, 0)]));
    host.assert_refused(result, status::BAD_PARAM_ERR, "UDP source port");
}

#[test]
fn leaving_the_hop_limit_at_zero_loses_the_packets() {
    let mut host = Host::ready(Options::default());
    let mut path = host.connect(0, on_path(&[(ads::HOP_LIMIT, 0)]));
    assert_eq!(host.violations(), ["a path's hop limit is 0"; 2]);
    assert_eq!(host.send(&mut path, 8), TRANSPORT_RETRY_EXC_ERR);
}

/// Whether a path MTU of 4096 fits, after the two frame sizes are set.
fn fits_4096(port_mtu: u32, vport_mtu: u32) -> bool {
    let mut host = Host::ready(Options::default());
    set_port_mtu(&mut host, port_mtu).unwrap();
    set_vport_mtu(&mut host, vport_mtu);
    match connecting(&mut host, set(&[(qpc::MTU, 5)]))[..] {
        [] => true,
        ["a path MTU does not fit the port and the vport"] => false,
        ref other => panic!("{other:?}"),
    }
}

#[test]
fn raising_only_one_of_the_two_mtus_is_caught() {
    assert!(fits_4096(9022, 9022));
    assert!(!fits_4096(9022, 1522));
    assert!(!fits_4096(1522, 9022));
}

#[test]
fn forgetting_the_22_bytes_of_framing_is_caught() {
    let ip_mtu = 20 + 8 + 12 + 16 + 4 + 4096 + 4;
    assert!(fits_4096(ip_mtu + 22, ip_mtu + 22));
    assert!(!fits_4096(ip_mtu + 21, ip_mtu + 21));
}

#[test]
fn choosing_a_path_mtu_that_does_not_fit_a_fresh_card_is_caught() {
    let mut host = Host::ready(Options::default());
    assert!(connecting(&mut host, set(&[(qpc::MTU, 3)])).is_empty());
    assert_eq!(
        connecting(&mut host, set(&[(qpc::MTU, 4)])),
        ["a path MTU does not fit the port and the vport"]
    );
}
