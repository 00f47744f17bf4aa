//! Requests and receives that can never succeed.

use spinverbs::softhca::{Fate, Flaw, QpFault, Traffic};
use spinverbs::{Receives, Recovery, Signalling, Status};

use crate::scenario::{Scenario, Topology};
use crate::script::mixed;
use crate::work::Work;
use crate::world::World;

fn scenarios() -> impl Iterator<Item = Scenario> {
    [false, true].into_iter().flat_map(|continue_after_failure| {
        [(Signalling::LastOfBurst, Receives::Pooled), (Signalling::Every(1), Receives::Manual)].map(
            |settings| {
                Scenario::with(|qp| {
                    (qp.signalling, qp.receives) = settings;
                    qp.recovery =
                        qp.recovery.map(|usual| Recovery { continue_after_failure, ..usual });
                })
            },
        )
    })
}

/// Posts `works`, while the responses of the first attempt arrive or do not.
fn attempt(world: &mut World, works: &[Work], loses_nak: bool) {
    world.recover_from(format!("{works:?}, loses NAK: {loses_nak}"), |world| {
        let lost = loses_nak.then(|| world.mistreat(0, Traffic::Responses, Fate::Drop));
        world.post(0, 0, works);
        world.post_mixed(&[1]);
        world.until_broken();
        lost.iter().for_each(|rule| rule.lift());
    });
}

/// The mixed sequence with each poison in each place.
fn poisoned() -> impl Iterator<Item = (usize, [Work; 9])> {
    (0..mixed().len()).flat_map(|place| {
        mixed()[place].poisons().into_iter().map(move |poisoned| {
            let mut works = mixed();
            works[place] = poisoned;
            (place, works)
        })
    })
}

fn assert_fails_at(world: &World, place: usize, count: usize, status: Status) {
    let goes_on = world.scenario.recovery().continue_after_failure;
    for (index, ended) in world.statuses(count).into_iter().enumerate() {
        match index {
            _ if index == place => assert_eq!(ended, status),
            _ if index > place && !goes_on => assert_eq!(ended, Status::NotExecuted),
            _ => assert!(matches!(ended, Status::Success | Status::ResultLost), "{ended:?}"),
        }
    }
}

#[test]
fn the_right_request_fails_once_with_or_without_its_nak() {
    for scenario in scenarios() {
        let mut world = World::new(scenario);
        for (place, works) in poisoned() {
            for loses_nak in [false, true] {
                attempt(&mut world, &works, loses_nak);
                assert_fails_at(&world, place, works.len(), works[place].poison.unwrap().status());
            }
        }
    }
}

#[test]
fn poison_is_found_although_no_nak_ever_arrives() {
    let mut world = World::new(Scenario::default());
    world.mistreat(0, Traffic::Responses, Fate::Drop);
    for poisoned in mixed().into_iter().flat_map(Work::poisons) {
        world.recover_from(format!("{poisoned:?}"), |world| {
            world.post(0, 0, &[mixed()[0], poisoned, mixed()[1]])
        });
        assert_fails_at(&world, 1, 3, poisoned.poison.unwrap().status());
    }
}

#[test]
fn poison_doubles_nothing_on_a_card_with_less_evidence() {
    for flaw in [Flaw::MovesInError, Flaw::PassesRejected, Flaw::PassesUndelivered] {
        for scenario in scenarios() {
            let mut world = World::new(Scenario { flaws: [Some(flaw); 2], ..scenario });
            for (place, works) in poisoned() {
                for loses_nak in [false, true] {
                    attempt(&mut world, &works, loses_nak);
                    assert_ne!(world.statuses(works.len())[place], Status::Success);
                }
            }
        }
    }
}

/// Each end's QP stops at the other's poison, and so may never hear an answer to its own.
#[test]
fn poison_in_both_directions_at_once_does_not_go_round_for_ever() {
    for topology in [Topology::TwoCards, Topology::OnePoller] {
        for flaw in [None, Some(Flaw::MovesInError), Some(Flaw::PassesUndelivered)] {
            let usual = Scenario { diligence: [8; 2], ..Scenario::default() };
            let mut world = World::new(Scenario { topology, flaws: [flaw; 2], ..usual });
            for poisoned in mixed().into_iter().flat_map(Work::poisons) {
                for works in [&[poisoned][..], &[mixed()[3], poisoned]] {
                    world.recover_from(format!("{works:?}"), |world| {
                        (0..2).for_each(|side| world.post(0, side, works));
                    });
                    if flaw.is_none() {
                        let status = poisoned.poison.unwrap().status();
                        assert_fails_at(&world, works.len() - 1, works.len(), status);
                    }
                }
            }
        }
    }
}

#[test]
fn a_bad_local_key_fails_its_request() {
    for scenario in scenarios() {
        let mut world = World::new(scenario);
        for place in 0..mixed().len() {
            world.fail_qp(0, 0, QpFault::BadRequest);
            attempt(&mut world, &mixed()[place..], false);
            assert_fails_at(&world, 0, mixed().len() - place, Status::LocalProtection);
        }
    }
}

#[test]
fn a_bad_receive_fails_and_its_message_is_sent_again() {
    for scenario in scenarios() {
        let mut world = World::new(scenario);
        for (place, loses_nak) in (0..mixed().len()).flat_map(|it| [(it, false), (it, true)]) {
            world.fail_qp(0, 1, QpFault::BadReceive);
            attempt(&mut world, &mixed()[place..], loses_nak);
            assert_eq!(world.connections[0].checkers[0].excuses.bad_receives, 0);
        }
    }
}
