//! The card as a PCI function, and the ways in which it fails.

use mlx5::command::opcode;
use mlx5::register::{health_buffer, health_syndrome, initial_seg};
use pci::config::{self, COMMAND};
use pci::{Caching, Function};
use softhca::{Failure, Model, Options, SoftHca};

use crate::host::{Bus, Host, Local, PAGE, input, keep};

fn read_config(card: &SoftHca, offset: u16) -> u32 {
    let mut bytes = [0; 4];
    card.read_config(offset, &mut bytes).unwrap();
    u32::from_le_bytes(bytes)
}

/// Walks the list of capabilities, as an operating system does.
fn capability(card: &SoftHca, id: u32) -> u16 {
    let next = |offset: u16| Some(read_config(card, offset) as u16 >> 8).filter(|&next| next != 0);
    let mut offsets =
        std::iter::successors(Some(read_config(card, 0x34) as u16), |&offset| next(offset));
    offsets.find(|&offset| read_config(card, offset) & 0xff == id).unwrap()
}

fn answers_commands(host: &mut Host) -> bool {
    let enable = host.start(0, &input(opcode::ENABLE_HCA, 16, &[]));
    !host.is_stuck(&enable)
}

#[test]
fn each_model_has_its_device_id() {
    for (model, ids) in [
        (Model::ConnectX5, ["15b3:1017", "15b3:1018"]),
        (Model::ConnectX6, ["15b3:101b", "15b3:101c"]),
        (Model::ConnectX6Dx, ["15b3:101d", "15b3:101e"]),
        (Model::ConnectX7, ["15b3:1021", "15b3:101e"]),
    ] {
        let cards = [false, true].map(|virtual_function| {
            SoftHca::new(Options { model, virtual_function, ..Options::default() })
        });
        assert_eq!(cards.map(|card| config::identity(&card).unwrap().to_string()), ids);
    }
}

#[test]
fn each_card_has_its_own_locally_administered_mac() {
    let [first, second] = [(); 2].map(|()| Host::ready(Options::default()).mac);
    assert_ne!(first, second);
    assert_eq!(first[0] & 3, 2);
}

#[test]
fn bar_0_sizes_as_32_mib_of_prefetchable_64_bit_memory() {
    let card = SoftHca::new(Options::default());
    card.write_config(0x10, &[0xff; 12]).unwrap();
    assert_eq!(
        [0x10, 0x14, 0x18].map(|offset| read_config(&card, offset)),
        [0xfe00_000c, u32::MAX, 0]
    );
    assert_eq!(read_config(&card, capability(&card, 0x11)) >> 16, 15);
}

#[test]
fn a_function_level_reset_clears_the_command_register_and_the_function() {
    let host = Host::ready(Options::default());
    let express = capability(host.card(), 0x10);
    assert_eq!(read_config(host.card(), express + 4) >> 28 & 1, 1);
    host.card().write_config(express + 8, &0x8000u16.to_le_bytes()).unwrap();
    assert_eq!(read_config(host.card(), COMMAND) as u16, 0);
    assert_eq!(host.card().allocations().pages, 0);
}

#[test]
fn without_memory_decoding_the_bar_reads_as_ones_and_drops_stores() {
    let mut host = Host::attached(Options::default());
    host.bus.write_config(COMMAND, &config::COMMAND_BUS_MASTER.to_le_bytes());
    assert_eq!(host.bus.read(0), [0xff; 4]);
    assert!(!answers_commands(&mut host));
    assert_eq!(host.violations(), ["memory decoding is off"]);
}

#[test]
fn without_bus_mastering_neither_commands_nor_wqes_are_fetched() {
    let mut host = Host::ready(Options::default());
    let mut path = host.connect(0, keep);
    config::set_bus_master(host.card(), false).unwrap();
    let doorbell = host.post_send(&mut path, 8);
    host.bus.ring(host.uar as usize * PAGE, doorbell);
    assert!(!answers_commands(&mut host));
    assert_eq!(host.poll_cq(&mut path.sender), None);
    assert_eq!(host.violations(), ["a command was rung with bus mastering off"]);
}

#[test]
fn write_combining_is_offered_only_as_an_option() {
    for write_combining in [false, true] {
        let mut host = Host::initialized(Options { write_combining, ..Options::default() });
        let page = host.alloc_uar() as usize * PAGE;
        let window =
            host.card().map_doorbell(Local::register(page), Caching::WriteCombining).unwrap();
        assert_eq!(window.is_some(), write_combining);
        assert!(host.card().adopt(page).unwrap().is_some());
    }
}

#[test]
fn mappings_come_from_the_valid_ranges_until_those_are_full() {
    let region =
        || std::sync::Arc::new(hugepages::Region::allocate(1, Default::default()).unwrap());
    let (start, len) = (1 << 31, region().len() as u64);
    let card =
        SoftHca::new(Options { iova_ranges: vec![start..=start + len - 1], ..Options::default() });
    assert_eq!(card.map_dma(region()).unwrap(), start);
    assert!(matches!(card.map_dma(region()), Err(pci::Error::IovaExhausted { .. })));
    assert_eq!(card.mappings(), 1);
    card.unmap_dma(start).unwrap();
    assert!(matches!(card.unmap_dma(start), Err(pci::Error::UnknownMapping { .. })));
    assert_eq!(card.map_dma(region()).unwrap(), start);
}

#[test]
fn an_assert_shows_in_the_health_buffer_until_a_reset() {
    let mut host = Host::attached(Options::default());
    let health =
        |host: &mut Host| [health_buffer::RFR, health_buffer::SYND].map(|field| host.health(field));
    host.card().fail(Failure::Assert);
    assert_eq!(health(&mut host), [1, health_syndrome::FW_INTERNAL_ERR]);
    assert!(!answers_commands(&mut host));
    host.reset();
    host.attach();
    assert_eq!(health(&mut host), [0, 0]);
    assert!(answers_commands(&mut host));
    host.assert_clean();
}

#[test]
fn the_health_counter_runs_until_firmware_freezes_and_again_after_a_reset() {
    let mut host = Host::attached(Options::default());
    let mut witness = Host::attached(Options::default());
    let tick = |host: &mut Host| {
        let before = host.register(initial_seg::HEALTH_COUNTER);
        host.until(|host| (host.register(initial_seg::HEALTH_COUNTER) > before + 1).then_some(()));
    };
    host.card().fail(Failure::FrozenCounter);
    let frozen = host.register(initial_seg::HEALTH_COUNTER);
    tick(&mut witness);
    assert_eq!(host.register(initial_seg::HEALTH_COUNTER), frozen);
    assert_eq!(host.health(health_buffer::SYND), 0);
    assert!(!answers_commands(&mut host));
    host.reset();
    tick(&mut host);
}

#[test]
fn a_card_that_left_the_bus_reads_as_ones_for_good() {
    let mut host = Host::attached(Options::default());
    host.card().fail(Failure::OffBus);
    assert!(matches!(host.card().reset(), Err(pci::Error::NotResponding)));
    assert!(matches!(config::identity(host.card()), Err(pci::Error::NotResponding)));
    assert_eq!(host.health(health_buffer::FW_VERSION), u32::MAX);
    assert!(!answers_commands(&mut host));
}
