//! Firmware that dies, hangs or vanishes.

use std::sync::atomic::Ordering::Relaxed;

use softhca::Failure;

use super::tap::{Action, Tap};
use super::*;

/// Firmware runs only while a test waits for it, so load on the machine does not make it late.
fn impatient() -> DriverConfig {
    with_timeouts(Timeouts {
        command: Duration::from_millis(250),
        health_interval: Duration::from_millis(5),
        ..Timeouts::default()
    })
}

/// Makes an open card fail, and returns it with the fault that servicing alone then finds.
fn fault_after(failure: Failure) -> (SoftHca, Hca, DeviceError) {
    let card = SoftHca::new(Options::default());
    let hca = open(&card, &impatient()).unwrap();
    card.fail(failure);
    service_until(&hca, || hca.fault().is_some());
    let fault = hca.fault().unwrap();
    let refusal = poll_once(std::pin::pin!(hca.commands().alloc_domain()));
    assert!(matches!(refusal, Poll::Ready(Err(error)) if error.to_string() == fault.to_string()));
    (card, hca, fault)
}

fn assert_opens_again(card: &SoftHca) {
    assert_stopped(card);
    Station::new(&open(card, &DriverConfig::default()).unwrap(), 4).close();
    assert_stopped(card);
}

#[test]
fn a_failed_assertion_is_put_in_words_and_the_card_opens_again() {
    let (card, hca, fault) = fault_after(Failure::Assert);
    assert!(fault.to_string().contains("it failed an internal check (syndrome 0x01"), "{fault}");
    assert!(!is_bus_master(&card));
    drop(hca);
    assert_opens_again(&card);
}

#[test]
fn a_frozen_health_counter_is_noticed_and_the_card_opens_again() {
    let (card, hca, fault) = fault_after(Failure::FrozenCounter);
    assert!(fault.to_string().contains("health counter has stopped"), "{fault}");
    assert!(!is_bus_master(&card));
    drop(hca);
    assert_opens_again(&card);
}

#[test]
fn a_card_that_leaves_the_bus_loses_its_mappings_before_the_fault_shows() {
    let (card, hca, fault) = fault_after(Failure::OffBus);
    assert!(matches!(fault, DeviceError::NotResponding), "{fault}");
    assert_eq!(card.mappings(), 0);
    drop(hca);
    let error = open(&card, &DriverConfig::default()).err().unwrap();
    assert!(error.to_string().contains("does not answer on the bus"), "{error}");
}

#[test]
fn a_hung_command_is_named_and_its_slot_is_never_rung_again() {
    let tap = Tap::new(Options::default());
    let hca = Hca::open(tap.clone(), &impatient()).unwrap();
    tap.card.fail(Failure::HungCommand);
    let error = hca.block_on(hca.commands().alloc_domain(), || ()).unwrap_err();
    assert!(matches!(error, DeviceError::Timeout { what: "ALLOC_PD", .. }), "{error}");
    assert!(hca.fault().is_some() && !is_bus_master(&tap.card));

    tap.take_actions();
    assert!(hca.block_on(hca.commands().alloc_uar(), || ()).is_err());
    drop(hca);
    assert!(!tap.take_actions().contains(&Action::Command));
    assert_opens_again(&tap.card);
}

#[test]
fn whichever_command_of_bring_up_or_teardown_hangs_the_card_is_reset_before_memory_is_released() {
    let options = || Options { link_delay: Duration::ZERO, ..Options::default() };
    let tap = Tap::new(options());
    drop(Hca::open(tap.clone(), &impatient()).unwrap());
    let commands = tap.take_actions().iter().filter(|&&action| action == Action::Command).count();
    assert!(commands > 30);

    let check = |position| {
        let tap = Tap::new(options());
        tap.hang_after.store(position, Relaxed);
        if let Err(error) = Hca::open(tap.clone(), &impatient()) {
            assert!(matches!(error, DeviceError::Timeout { .. }), "{position}: {error}");
        }
        let actions = tap.take_actions();
        let hung = actions.iter().rposition(|&action| action == Action::Command).unwrap();
        let is_final = |action: &&Action| matches!(action, Action::Reset | Action::Unmap { .. });
        let ending: Vec<_> = actions[hung..].iter().filter(is_final).copied().collect();
        assert_eq!(ending[0], Action::Reset, "{position}");
        assert!(ending[1..].iter().all(|&end| end == Action::Unmap { is_bus_master: false }));
        assert_stopped(&tap.card);
    };
    std::thread::scope(|scope| (0..commands).for_each(|at| drop(scope.spawn(move || check(at)))));
}

#[test]
fn firmware_that_never_starts_times_out() {
    let card = SoftHca::new(Options { start_delay: Duration::MAX, ..Options::default() });
    let config = with_timeouts(Timeouts { boot: Duration::from_millis(20), ..Timeouts::default() });
    assert!(matches!(open(&card, &config), Err(DeviceError::Timeout { what: "starting", .. })));
    assert_closed_cleanly(&card);
}

#[test]
fn firmware_that_keeps_its_pages_is_reset() {
    let pages = softhca::PageBudget { max_returned: 0, ..Default::default() };
    let card = SoftHca::new(Options { pages, ..Options::default() });
    let reclaim_pages = Duration::from_millis(20);
    drop(open(&card, &with_timeouts(Timeouts { reclaim_pages, ..Timeouts::default() })).unwrap());
    assert_eq!(card.allocations().abandoned_pages, 6 + 70);
    assert_stopped(&card);
}
