//! From reset to traffic and back, on every kind of card.

use std::time::Duration;

use mlx5::command::{cmd_in, opcode, status};
use mlx5::lifecycle::{query_issi_out, query_pages};
use mlx5::port::nic_vport_context;
use mlx5::register::{initial_seg, nic_interface};
use softhca::{Allocations, CommandOrder, Model, Options, PageBudget};

use crate::host::{Host, PAGE, input, keep};

fn send_and_close(mut host: Host) {
    let mut path = host.connect(0, keep);
    assert_eq!(host.send(&mut path, 100), 0);
    assert_eq!(host.completion(&mut path.receiver), 0);
    assert_eq!(host.memory.read(path.target + 99, 2), [0x77, 0]);
    let pages = host.lent.len();
    let held = Allocations {
        pages,
        uars: 1,
        eqs: 1,
        domains: 1,
        keys: 1,
        cqs: 2,
        qps: 2,
        ..Default::default()
    };
    assert_eq!(host.card().allocations(), held);

    host.destroy_key(path.key).unwrap();
    host.destroy_qp_and_cq(path.sender);
    host.destroy_qp_and_cq(path.receiver);
    host.close();
    assert_eq!(host.card().allocations(), Allocations::default());
    host.assert_clean();
}

#[test]
fn a_correct_host_sends_a_message_and_leaves_nothing_behind_on_every_model() {
    for model in [Model::ConnectX5, Model::ConnectX6, Model::ConnectX6Dx, Model::ConnectX7] {
        send_and_close(Host::ready(Options { model, ..Options::default() }));
    }
}

#[test]
fn a_correct_host_copes_with_a_slow_and_greedy_card_across_4_gib() {
    send_and_close(Host::ready(Options {
        start_delay: Duration::from_millis(20),
        command_delay: Duration::from_micros(200),
        command_order: CommandOrder::NewestFirst,
        link_delay: Duration::from_millis(5),
        pages: PageBudget::CARD,
        iova_ranges: vec![0xffe0_0000..=0x2_0000_0000],
        ..Options::default()
    }));
}

#[test]
fn a_virtual_function_needs_no_pages_and_has_its_link_already() {
    let mut host = Host::initialized(Options { virtual_function: true, ..Options::default() });
    assert!(host.lent.is_empty());
    host.enable_roce();
    host.set_gid(keep).unwrap();
    host.await_link();
    send_and_close(host);
}

#[test]
fn commands_out_of_sequence_are_refused() {
    let mut host = Host::attached(Options::default());
    let query_issi = input(opcode::QUERY_ISSI, 16, &[]);
    let early = host.query(&query_issi, query_issi_out::LEN);
    host.assert_refused(early, status::BAD_SYS_STATE_ERR, "not enabled");
    host.short(opcode::ENABLE_HCA, &[]).unwrap();
    let issi = host.query(&query_issi, query_issi_out::LEN).unwrap();
    assert_eq!(query_issi_out::SUPPORTED_ISSI_DW0.get(&issi), 0b10);
    let early = host.short(opcode::INIT_HCA, &[]);
    host.assert_refused(early, status::BAD_SYS_STATE_ERR, "ISSI is not set");

    host.boot();
    let early = host.short(opcode::ALLOC_PD, &[]);
    host.assert_refused(early, status::BAD_SYS_STATE_ERR, "not initialized");
    host.init();
    let late = host.set_general_caps(keep);
    host.assert_refused(late, status::BAD_SYS_STATE_ERR, "still initialized");
    let early = host.short(opcode::DISABLE_HCA, &[]);
    host.assert_refused(early, status::BAD_SYS_STATE_ERR, "still initialized");
}

#[test]
fn assuming_instant_readiness_loses_the_command() {
    let mut host = Host::new(Options { start_delay: Duration::MAX, ..Options::default() });
    pci::config::set_bus_master(host.card(), true).unwrap();
    host.write_queue_address();
    assert_eq!(host.register(initial_seg::INITIALIZING), 1);
    let entry = host.start(0, &input(opcode::ENABLE_HCA, 16, &[]));
    assert!(host.is_stuck(&entry));
    assert_eq!(host.violations(), ["a command was rung while firmware was initializing"]);
}

#[test]
fn the_queue_address_may_be_written_before_firmware_is_ready_as_rdma_core_does() {
    let mut host =
        Host::new(Options { start_delay: Duration::from_millis(20), ..Options::default() });
    host.write_queue_address();
    pci::config::set_bus_master(host.card(), true).unwrap();
    host.await_firmware();
    host.short(opcode::ENABLE_HCA, &[]).unwrap();
    host.assert_clean();
}

#[test]
fn starting_without_a_reset_finds_the_last_drivers_function() {
    let mut host = Host::ready(Options::default());
    host.attach();
    let dirty = host.short(opcode::ENABLE_HCA, &[]);
    host.assert_refused(dirty, status::BAD_SYS_STATE_ERR, "still initialized");

    let pages = host.lent.len();
    host.reset();
    assert_eq!(host.register(initial_seg::NIC_INTERFACE), nic_interface::DISABLED);
    let abandoned =
        Allocations { abandoned_objects: 3, abandoned_pages: pages, ..Default::default() };
    assert_eq!(host.card().allocations(), abandoned);
    host.attach();
    host.boot();
    host.init();
    host.open(PAGE);
    host.raise_port();
    let mut path = host.connect(0, keep);
    assert_eq!(host.send(&mut path, 8), 0);
    host.assert_clean();
}

#[test]
fn not_reading_roce_back_misses_that_a_second_init_left_it_off() {
    let mut host = Host::booted(Options::default());
    host.init();
    host.short(opcode::TEARDOWN_HCA, &[]).unwrap();
    host.init();
    host.enable_roce();
    assert_eq!(nic_vport_context::ROCE_EN.get(&host.vport()), 0);
    assert_eq!(host.violations(), ["the function was initialized again without a reset"]);
}

#[test]
fn a_function_that_was_disabled_starts_again_without_a_reset_as_under_linux() {
    let mut host = Host::ready(Options::default());
    host.close();
    host.enable();
    let boot =
        host.short(opcode::QUERY_PAGES, &[(cmd_in::OP_MOD, query_pages::BOOT_PAGES)]).unwrap();
    assert_eq!(mlx5::lifecycle::query_pages_out::NUM_PAGES.get(&boot), PageBudget::default().boot);
    host.init();
    host.open(PAGE);
    host.raise_port();
    send_and_close(host);
}

#[test]
fn enabling_and_disabling_need_only_the_12_bytes_of_output_that_linux_gives() {
    let mut host = Host::attached(Options::default());
    for code in [opcode::ENABLE_HCA, opcode::DISABLE_HCA] {
        host.query(&input(code, 16, &[]), 12).unwrap();
    }
}
