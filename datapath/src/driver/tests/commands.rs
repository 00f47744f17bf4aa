//! The command queue under load, and the pages that firmware asks for meanwhile.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

use softhca::{CommandOrder, PageBudget};

use super::tap::Tap;
use super::*;

/// Firmware that needs `grant` more pages for every fourth object, and gives back what it can.
fn hungry(grant: u32) -> Options {
    let pages = PageBudget {
        first_objects: 0,
        grant,
        objects_per_grant: 4,
        returns_surplus: true,
        max_returned: 5,
        ..PageBudget::default()
    };
    Options { pages, command_order: CommandOrder::NewestFirst, ..Options::default() }
}

#[test]
fn pages_are_served_while_every_other_slot_waits_for_them_and_are_taken_back_later() {
    on_device(hungry(8), |hca, card| {
        let commands = hca.commands();
        let before = card.allocations().pages;
        let domain = hca.block_on(commands.alloc_domain(), || ()).unwrap();
        let keys =
            hca.block_on(join_all((0..200).map(|_| commands.create_local_key(domain))), || ());
        let keys: BTreeSet<u32> = keys.into_iter().map(Result::unwrap).collect();
        assert_eq!((keys.len(), card.allocations().pages), (200, before + 50 * 8));

        let destroyed =
            hca.block_on(join_all(keys.iter().map(|&key| commands.destroy_key(key))), || ());
        assert!(destroyed.iter().all(Result::is_ok));
        service_until(hca, || card.allocations().pages == before + 8);
    });
}

#[test]
fn with_no_pages_to_give_only_the_command_that_needed_them_fails_and_says_why() {
    let tap = Tap::new(hungry(1024));
    let hca = Hca::open(tap.clone(), &DriverConfig::default()).unwrap();
    let domain = hca.block_on(hca.commands().alloc_domain(), || ()).unwrap();
    let create = || hca.block_on(hca.commands().create_local_key(domain), || ());

    tap.mappings_left.store(0, Relaxed);
    let error = create().unwrap_err();
    assert!(matches!(error, DeviceError::Pci(_)), "{error}");
    tap.mappings_left.store(1, Relaxed);
    create().unwrap();
    drop(hca);
    assert_closed_cleanly(&tap.card);
}

#[test]
fn futures_that_are_dropped_or_forgotten_in_flight_do_not_keep_their_slots() {
    on_device(Options::default(), |hca, _| {
        let commands = hca.commands();
        let set = hca.block_on(commands.alloc_counter_set(), || ()).unwrap().unwrap();
        let mut neglected = Vec::new();
        for index in 0..200 {
            let mut query = Box::pin(commands.query_counters(set));
            assert!(poll_once(query.as_mut()).is_pending());
            neglected.extend((index % 2 == 0).then_some(query));
        }
        hca.block_on(commands.alloc_domain(), || ()).unwrap();
        for query in neglected {
            assert_eq!(hca.block_on(query, || ()).unwrap(), TransportCounters::default());
        }
    });
}

#[test]
fn a_refusal_names_the_command_and_the_status() {
    on_device(Options::default(), |hca, _| {
        let error = hca.block_on(hca.commands().dealloc_domain(0x1234), || ()).unwrap_err();
        let text = error.to_string();
        assert!(text.starts_with("firmware refused DEALLOC_PD with BAD_RES_ERR"), "{text}");
    });
}

#[test]
fn a_command_that_is_spoilt_on_its_way_fails_alone_and_names_the_delivery_status() {
    let tap = Tap::new(Options::default());
    let hca = Hca::open(tap.clone(), &DriverConfig::default()).unwrap();
    let alloc = || hca.block_on(hca.commands().alloc_domain(), || ());
    tap.garbles_next.store(true, Relaxed);
    let error = alloc().unwrap_err();
    assert!(
        matches!(error, DeviceError::Delivery { command: "ALLOC_PD", status: "CMD_DESCR_ERR" }),
        "{error}"
    );
    tap.card.take_violations();
    alloc().unwrap();
    drop(hca);
    assert_closed_cleanly(&tap.card);
}

#[test]
fn many_threads_make_and_destroy_objects_at_once() {
    on_device(hungry(2), |hca, card| {
        let work = || {
            let (station, commands) = (Station::new(hca, 64), hca.commands());
            let life = || async {
                let (parameters, _memory) = station.qp_parameters(Service::Rc);
                let qp = commands.create_qp(parameters).await?;
                commands.reset_to_init(qp, &parameters, INIT).await?;
                assert_eq!(commands.query_qp(qp).await?.state, mlx5::qp::state::INIT);
                commands.destroy_qp(qp).await
            };
            for _ in 0..4 {
                station.run(join_all((0..16).map(|_| life()))).into_iter().for_each(Result::unwrap);
            }
            station.close();
        };
        std::thread::scope(|scope| (0..6).for_each(|_| drop(scope.spawn(work))));
        assert_eq!((card.allocations().qps, card.allocations().cqs), (0, 0));
    });
}
