//! The memory that firmware borrows.

use mlx5::command::{cmd_in, opcode, status};
use mlx5::event::event_type;
use mlx5::lifecycle::{manage_pages, query_pages};
use mlx5::register::{health_buffer, health_syndrome};
use pci::Function;
use softhca::{Options, PageBudget};

use crate::host::{Entry, Error, Host, PAGE, PAGE_SLOT, input, keep};

/// A card that asks for five pages for every object.
fn hungry(returns_surplus: bool) -> Host {
    let pages = PageBudget {
        first_objects: 0,
        grant: 5,
        objects_per_grant: 1,
        returns_surplus,
        ..PageBudget::default()
    };
    Host::ready(Options { pages, ..Options::default() })
}

fn stall(host: &mut Host) -> Entry {
    host.serves_events = false;
    let entry = host.start(0, &host.any_key_input());
    assert!(host.is_stuck(&entry));
    entry
}

#[test]
fn not_serving_page_requests_while_a_command_waits_stalls_it() {
    let mut host = hungry(false);
    let create = stall(&mut host);
    assert_eq!(<Host>::requested(&host.next_event().unwrap()), 5);
    assert_eq!(host.next_event(), None);

    // Each answer lets firmware ask again for what is still missing.
    host.give(2);
    assert!(host.is_stuck(&create));
    assert_eq!(<Host>::requested(&host.next_event().unwrap()), 3);
    host.give(3);
    host.wait(&create).unwrap();
    host.assert_clean();
}

#[test]
fn serving_page_requests_on_the_waiting_commands_slot_serves_nothing() {
    let mut host = hungry(false);
    stall(&mut host);
    let pages: Vec<u64> = (0..5).map(|_| host.memory.allocate(PAGE)).collect();
    let gift = host.start(0, &<Host>::gift(&pages));
    assert!(host.is_stuck(&gift));
    assert_eq!(host.card().allocations().pages, host.lent.len());
    assert_eq!(host.violations(), ["a command slot was reused before it was handed back"]);
}

#[test]
fn having_no_event_queue_for_page_requests_stalls_the_command() {
    let mut host = hungry(false);
    let eq = std::mem::take(&mut host.eq);
    host.destroy_eq(eq).unwrap();
    stall(&mut host);
    assert_eq!(host.violations(), ["no event queue takes page requests"]);
}

#[test]
fn a_stalled_command_fails_once_the_driver_says_that_it_has_no_pages() {
    let mut host = hungry(false);
    let create = stall(&mut host);
    host.start(
        PAGE_SLOT,
        &input(opcode::MANAGE_PAGES, 16, &[(cmd_in::OP_MOD, manage_pages::ALLOCATION_FAIL)]),
    );
    assert_eq!(host.wait(&create), Err(Error::Status(status::NO_RES_ERR)));
    assert_eq!(host.card().allocations().keys, 0);
}

#[test]
fn budgeting_a_few_pages_does_not_start_a_card() {
    let mut host = Host::attached(Options { pages: PageBudget::CARD, ..Options::default() });
    host.enable();
    let early = host.set_general_caps(keep);
    host.assert_refused(early, status::NO_RES_ERR, "boot pages");
    host.satisfy(query_pages::BOOT_PAGES);
    host.give(256);
    let early = host.short(opcode::INIT_HCA, &[]);
    host.assert_refused(early, status::NO_RES_ERR, "init pages");
    assert_eq!(host.pages_wanted(query_pages::INIT_PAGES), 4465 - 256);
    host.init();
}

#[test]
fn ignoring_a_negative_count_means_that_no_further_request_comes() {
    let mut host = hungry(true);
    let keys: Vec<u32> =
        (0..4).map(|_| host.create_key(host.memory.iova, 8, keep).unwrap()).collect();
    let lent = host.lent.len();
    host.destroy_key(keys[0]).unwrap();
    host.destroy_key(keys[1]).unwrap();
    host.settle();
    assert_eq!(<Host>::requested(host.events_of(event_type::PAGE_REQUEST).last().unwrap()), -5);
    assert_eq!(host.lent.len(), lent - 5);

    host.serves_events = false;
    host.destroy_key(keys[2]).unwrap();
    assert_eq!(<Host>::requested(&host.next_event().unwrap()), -5);
    (0..2).for_each(|_| _ = host.create_key(host.memory.iova, 8, keep).unwrap());
    stall(&mut host);
    assert_eq!(host.next_event(), None);
}

#[test]
fn fewer_pages_come_back_than_are_asked_for() {
    let mut host = Host::ready(Options::default());
    let lent = host.lent.len();
    assert_eq!(host.reclaim(lent), 0);
    host.eq = Default::default();
    host.short(opcode::TEARDOWN_HCA, &[]).unwrap();
    assert_eq!(host.reclaim(lent), PageBudget::default().max_returned as usize);
    assert_eq!(host.card().allocations().pages, host.lent.len());
}

#[test]
fn unmapping_a_page_that_firmware_owns_kills_it() {
    let mut host = Host::ready(Options::default());
    let page = host.bus.map(PAGE);
    host.give_pages(&[page.iova]).unwrap();
    host.card().unmap_dma(page.iova).unwrap();
    assert_eq!(host.violations(), ["a page that firmware owns is not mapped"]);
    assert_eq!(host.health(health_buffer::SYND), health_syndrome::ICM_FETCH_PCI_ERR);
    let nop = host.start(0, &input(opcode::NOP, 16, &[]));
    assert!(host.is_stuck(&nop));
}

#[test]
fn pages_may_be_unmapped_after_teardown_as_rdma_core_does() {
    let mut host = Host::ready(Options::default());
    host.eq = Default::default();
    host.short(opcode::TEARDOWN_HCA, &[]).unwrap();
    host.card().unmap_dma(host.memory.iova).unwrap();
    assert_eq!(host.health(health_buffer::SYND), 0);
    host.assert_clean();
}

#[test]
fn a_page_that_is_misaligned_or_given_twice_is_refused_and_any_other_overwritten() {
    let mut host = Host::booted(Options::default());
    let page = host.memory.allocate(PAGE);
    for (pages, words) in [
        ([page, page + 512], "not aligned"),
        ([page, page], "twice"),
        ([page, host.lent[0]], "twice"),
    ] {
        let gift = host.give_pages(&pages);
        host.assert_refused(gift, status::BAD_PARAM_ERR, words);
    }
    assert_eq!(host.memory.read(page, PAGE), [0; PAGE]);
    host.give_pages(&[page]).unwrap();
    assert!(!host.memory.read(page, PAGE).contains(&0));
}
