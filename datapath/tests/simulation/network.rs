//! Packets and control messages that are lost, repeated, late or refused for want of a receive.

use std::time::Duration;

use spinverbs::softhca::{Cut, Fate, Flaw, PacketRule, QpFault, Traffic};
use spinverbs::{Opcode, Receives, Recovery, Status};

use crate::scenario::{DEADLINE, Scenario};
use crate::script::{SIDES, mixed, packets};
use crate::work::{Form, LONGEST, Work};
use crate::world::World;

const FATES: [Fate; 5] = [
    Fate::Drop,
    Fate::Duplicate,
    Fate::Reorder,
    Fate::Corrupt,
    Fate::Delay(Duration::from_micros(700)),
];

#[test]
fn a_fault_within_the_retry_budget_is_not_seen() {
    let mut world = World::new(Scenario::with(|qp| qp.retries = 7));
    for (fate, side) in FATES.into_iter().flat_map(|fate| [(fate, 0), (fate, 1)]) {
        for spared in 0..packets(&mixed()) {
            world.case = format!("{fate:?} at side {side} after {spared}");
            let rule = PacketRule::new(fate).after(spared.into()).times(1);
            let rule = world.faults[side].on_packets(rule);
            world.post_mixed(&[0, 1]);
            world.settle();
            assert_eq!(rule.hits(), 1);
        }
    }
    assert_eq!((world.tally.recoveries, world.count(Status::ResultLost)), (0, 0));
}

#[test]
fn with_only_responses_lost_nothing_is_resent_and_atomics_lose_their_results() {
    let mut world = World::new(Scenario::default());
    let works = mixed().map(|work| Work { is_fenced: false, ..work });
    world.recover_from("no responses".into(), |world| {
        let lost = world.mistreat(0, Traffic::Responses, Fate::Drop);
        world.post(0, 0, &works);
        world.until_broken();
        lost.lift();
    });
    let expected = |work: Work| if work.is_atomic() { Status::ResultLost } else { Status::Success };
    assert_eq!(world.statuses(works.len()), works.map(expected));
}

#[test]
fn a_message_that_finds_no_receive_is_delivered_once_when_there_is_one() {
    for rnr_retries in [None, Some(0), Some(2)] {
        let manual =
            Scenario::with(|qp| (qp.receives, qp.rnr_retries) = (Receives::Manual, rnr_retries));
        let mut world = World::new(manual);
        world.connections[0].ends[1].receive_depth = Some(0);
        for opcode in [Opcode::Send, Opcode::WriteWithImmediate] {
            for len in [0, 1, LONGEST] {
                world.case = format!("{opcode:?} of {len}");
                world.post(0, 0, &[mixed()[2], Work::new(opcode, len, Form::Buffer), mixed()[1]]);
                // Long enough for a request to be given up, if this counted against it.
                world.run_for(Duration::from_millis(if len == 1 { 1500 } else { 5 }));
                assert_eq!(
                    world.connections[0].checkers[0].pending().last().map(|it| it.opcode),
                    Some(Opcode::Write)
                );
                world.connections[0].ends[1].receive_depth = Some(1);
                world.until(|world| world.connections[0].ends[1].is_receiving());
                world.connections[0].ends[1].receive_depth = Some(0);
                world.settle();
            }
        }
        assert_eq!(world.tally.recoveries != 0, rnr_retries.is_some());
    }
}

#[test]
fn a_late_copy_may_find_a_receive_after_the_retries_have_run_out() {
    for flaw in [None, Some(Flaw::MovesInError)] {
        let manual =
            Scenario::with(|qp| (qp.receives, qp.rnr_retries) = (Receives::Manual, Some(0)));
        let mut world = World::new(Scenario { flaws: [flaw; 2], ..manual });
        world.connections[0].ends[1].receive_depth = Some(0);
        world.recover_from("a late copy".into(), |world| {
            let unheard = world.mistreat(1, Traffic::Datagrams, Fate::Drop);
            let held = world.mistreat(1, Traffic::Requests, Fate::Hold);
            world.post(0, 0, &[mixed()[5], mixed()[2]]);
            world.until(|_| held.hits() == 2);
            held.lift();
            world.until_broken();
            world.connections[0].ends[1].receive_depth = Some(1);
            world.until(|world| world.connections[0].ends[1].is_receiving());
            world.faults[1].release_packets();
            world.turns(8);
            unheard.lift();
        });
        let atomic = if flaw.is_some() { Status::Unknown } else { Status::ResultLost };
        assert_eq!(world.statuses(2), [Status::Success, atomic]);
    }
}

#[test]
fn control_messages_may_be_lost_repeated_and_reordered() {
    let mut world = World::new(Scenario::default());
    for (fate, sides) in FATES.into_iter().flat_map(|fate| SIDES.map(|sides| (fate, sides))) {
        for (spared, times) in (0..4).flat_map(|spared| [1, 2, 5].map(|times| (spared, times))) {
            for stopped in SIDES {
                let case =
                    format!("{times} {fate:?} at {sides:?} after {spared}, {stopped:?} stop");
                world.recover_from(case, |world| {
                    let rule =
                        PacketRule::new(fate).only(Traffic::Datagrams).after(spared).times(times);
                    sides.iter().for_each(|&side| _ = world.faults[side].on_packets(rule));
                    let fault = QpFault::Error { after_packets: 4, with_event: true };
                    stopped.iter().for_each(|&side| world.fail_qp(0, side, fault));
                    world.post_mixed(&[0, 1]);
                });
                world.faults.iter().for_each(|faults| faults.calm());
            }
        }
    }
}

#[test]
fn packets_from_earlier_epochs_change_nothing() {
    let mut world = World::new(Scenario::default());
    let poisoned = [&mixed()[..3], &mixed()[1].poisons()[..1]].concat();
    for traffic in [Traffic::Requests, Traffic::Responses, Traffic::Datagrams] {
        for (works, epochs, turns) in [&mixed()[..], &poisoned].into_iter().flat_map(|works| {
            (0..3).flat_map(move |epochs| (0..12).map(move |turns| (works, epochs, turns)))
        }) {
            let case =
                format!("{traffic:?} of {} held for {epochs} epochs, {turns} turns", works.len());
            world.recover_from(case.clone(), |world| {
                let holds = [0, 1].map(|side| world.mistreat(side, traffic, Fate::Hold));
                (0..2).for_each(|side| world.post(0, side, works));
                world.turns(10);
                world.fail_qp(0, 0, QpFault::ERROR);
                world.until(|_| holds.iter().any(|hold| hold.hits() != 0));
                world.until_broken();
                holds.iter().for_each(|hold| hold.lift());
            });
            for _ in 0..epochs {
                world.recover_from(case.clone(), |world| world.fail_qp(0, 1, QpFault::ERROR));
            }
            let recoveries = world.tally.recoveries;
            world.post_mixed(&[0, 1]);
            world.turns(turns / 4);
            world.faults.iter().for_each(|faults| faults.release_packets());
            world.settle();
            assert_eq!(world.tally.recoveries, recoveries);
        }
    }
}

#[test]
fn a_late_event_stops_no_qp_and_blames_no_request() {
    let mut world = World::new(Scenario::default());
    for (poisoned, turns) in
        mixed()[2].poisons().into_iter().flat_map(|it| (0..60).map(move |turns| (it, turns)))
    {
        world.faults[1].hold_events(Duration::MAX);
        world.recover_from(format!("{poisoned:?}"), |world| world.post(0, 0, &[poisoned]));
        world.recover_from(format!("{poisoned:?} is told of after {turns} turns"), |world| {
            world.fail_qp(0, 1, QpFault::Error { after_packets: 3, with_event: false });
            world.post_mixed(&[0]);
            world.turns(turns);
            world.faults[1].release_events();
        });
    }
    world.faults[1].hold_events(Duration::MAX);
    world.recover_from("an idle QP".into(), |world| world.fail_qp(0, 1, QpFault::ERROR));
    let recoveries = world.tally.recoveries;
    world.faults[1].release_events();
    world.run_for(Duration::from_millis(20));
    assert_eq!(world.tally.recoveries, recoveries);
}

#[test]
fn a_peer_that_pauses_is_suspected_and_loses_nothing() {
    let mut world = World::new(Scenario::default());
    for turns in [0, 3, 12, 24, 48] {
        world.recover_from(format!("a pause after {turns} turns"), |world| {
            let suspicions = world.tally.suspicions;
            world.fail_qp(0, 0, QpFault::Error { after_packets: 5, with_event: true });
            world.post_mixed(&[0, 1]);
            world.turns(turns);
            world.hosts[1].is_paused = true;
            world.run_for(DEADLINE / 2);
            world.hosts[1].is_paused = false;
            assert_eq!(world.tally.suspicions, suspicions + 1);
        });
    }
}

#[test]
fn with_no_deadline_a_partition_loses_nothing() {
    let patient = Some(Recovery { deadline: None, ..Recovery::default() });
    let mut world = World::new(Scenario::with(|qp| qp.recovery = patient));
    world.recover_from("longer than the default deadline".into(), |world| {
        world.post_mixed(&[0, 1]);
        world.turns(1);
        world.faults[1].cut_link(Cut::Silent, Duration::MAX);
        world.fail_qp(0, 0, QpFault::ERROR);
        (0..4).for_each(|_| world.run_for(DEADLINE));
        world.faults[1].mend_link();
    });
}

#[test]
fn a_request_that_never_gets_through_to_a_live_peer_is_given_up() {
    let mut world = World::new(Scenario::default());
    world.connections[0].checkers[0].excuses.black_hole = true;
    world.mistreat(1, Traffic::Requests, Fate::Drop);
    world.post(0, 0, &mixed()[..2]);
    world.settle();
    assert_eq!(world.statuses(2), [Status::Undeliverable, Status::NotExecuted]);
}
