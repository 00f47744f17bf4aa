//! Datagram QPs, which heal alone and promise at most once.

use std::collections::BTreeSet;
use std::time::Duration;

use spinverbs::softhca::{CommandRule, Faults, Mishap, QpFault};
use spinverbs::{Completion, QpState, Queue, Request, Service, Signalling, Status};

use crate::scenario::Scenario;
use crate::world::World;

const MESSAGES: u64 = 3000;

/// Streams numbered datagrams from side 0 to side 1, and strikes now and then. Returns the status
/// of each, and the numbers that arrived.
fn stream(
    signalling: Signalling,
    mut strike: impl FnMut(&mut World, [u32; 2]),
) -> (Vec<Status>, BTreeSet<u64>) {
    let usual = Scenario::with(|qp| {
        (qp.service, qp.signalling, qp.send_depth, qp.receive_depth) =
            (Service::Datagram, signalling, 4, 64)
    });
    let mut world = World::new(Scenario { connections: 0, ..usual });
    let config = world.scenario.qp.clone();
    let ends = [0, 1].map(|side| world.host(side).create_end(&config));
    let endpoint = world.host(1).poller.endpoint(ends[1].qp).unwrap();
    let destination = world.host(0).poller.destination(ends[0].qp, &endpoint).unwrap();
    let (mut posted, mut statuses, mut arrived) = (0u64, Vec::new(), BTreeSet::new());
    let mut judge = |done: Completion| {
        if done.queue() == Queue::Send {
            assert_eq!(done.tag(), statuses.len() as u64);
            statuses.push(done.status());
        } else if done.status() == Status::Success {
            let number = u64::from_le_bytes(done.bytes().try_into().unwrap());
            assert!(
                arrived.last().is_none_or(|&last| last < number),
                "{number} is doubled or late"
            );
            arrived.insert(number);
        }
    };
    world.until(|world| {
        world.strays.drain(..).for_each(&mut judge);
        // Most of what is sent to a QP that is down would only be lost.
        if world.host(1).poller.state(ends[1].qp).unwrap() != QpState::Ready
            && world.dice.u8(..32) != 0
        {
            return false;
        }
        for _ in 0..world.dice.u64(..3).min(MESSAGES - posted) {
            let bytes = posted.to_le_bytes();
            let request = Request::send(&bytes).to(&destination).tag(posted);
            let request = if posted == MESSAGES - 1 { request.signalled() } else { request };
            if world.host(0).poller.post(ends[0].qp, request).is_ok() {
                posted += 1;
                if posted == 1 {
                    // The link meets its peer, and would otherwise deliver a backlog all at once.
                    world.until(|world| world.strays.iter().any(|it| it.queue() == Queue::Receive));
                }
                if world.dice.u8(..32) == 0 {
                    strike(world, ends.each_ref().map(|end| end.number));
                }
            }
        }
        posted == MESSAGES
    });
    world.faults.iter().for_each(Faults::calm);
    world.run_for(Duration::from_secs(1));
    world.strays.drain(..).for_each(judge);
    assert_eq!(
        [0, 1].map(|side| world.host(side).poller.state(ends[side].qp).unwrap()),
        [QpState::Ready; 2]
    );
    assert_eq!(statuses.len() as u64, MESSAGES);
    (statuses, arrived)
}

#[test]
fn after_a_bad_datagram_the_rest_go_out_once() {
    for signalling in [Signalling::LastOfBurst, Signalling::Every(2)] {
        let (statuses, arrived) = stream(signalling, |world, numbers| {
            world.faults[0].fail_qp(numbers[0], QpFault::BadRequest);
        });
        for (number, &status) in (0..).zip(&statuses) {
            let expected =
                if arrived.contains(&number) { Status::Success } else { Status::LocalProtection };
            assert_eq!(status, expected, "{number}");
        }
        assert!(statuses.contains(&Status::LocalProtection));
    }
}

#[test]
fn no_fault_doubles_a_datagram() {
    for signalling in [Signalling::LastOfBurst, Signalling::Every(2)] {
        let (statuses, arrived) = stream(signalling, |world, numbers| {
            let (side, with_event) = (world.dice.usize(..2), world.dice.bool());
            let faults = [
                QpFault::BadRequest,
                QpFault::BadReceive,
                QpFault::Error { after_packets: 0, with_event },
            ];
            match faults.get(world.dice.usize(..4)) {
                Some(&fault) => _ = world.faults[side].fail_qp(numbers[side], fault),
                None => {
                    _ = world.faults[side].on_commands(
                        CommandRule::new(Mishap::Refuse).times(1).lasting(Duration::from_millis(1)),
                    )
                }
            }
        });
        assert!(arrived.iter().all(|&number| statuses[number as usize] != Status::LocalProtection));
        assert!(arrived.len() as u64 > MESSAGES / 2, "{}", arrived.len());
    }
}
