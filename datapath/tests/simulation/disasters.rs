//! What no connection survives. Every request still ends, nothing is replayed, and all can start again.

use std::time::Duration;

use spinverbs::pci::Function;
use spinverbs::softhca::{
    CommandRule, Cut, Failure, Fate, Faults, Mishap, PacketRule, QpFault, Traffic,
};
use spinverbs::{QpState, Receives, Status};

use crate::host::Host;
use crate::interruptions::{COMMANDS, begin_recovery};
use crate::scenario::{DEADLINE, Scenario};
use crate::script::mixed;
use crate::world::{LONGEST_STRIDE, World};

/// Each strikes side 1, which must have a card of its own.
#[derive(Clone, Copy, Debug)]
pub enum Disaster {
    /// The process dies without a word, and its successor has the same QP numbers.
    Restart,
    QpReset,
    Partition,
    CqOverrun,
    CardReset,
    Firmware(Failure),
}

pub const DISASTERS: [Disaster; 7] = [
    Disaster::Restart,
    Disaster::QpReset,
    Disaster::Partition,
    Disaster::CqOverrun,
    Disaster::CardReset,
    Disaster::Firmware(Failure::Assert),
    Disaster::Firmware(Failure::FrozenCounter),
];

impl World {
    /// Lets a disaster run its course, and connects again.
    pub fn suffer(&mut self, disaster: Disaster) {
        self.excuse_disaster();
        match disaster {
            Disaster::Restart => self.restart(),
            Disaster::QpReset => self.reset_qps(1),
            Disaster::Partition => self.faults[1].cut_link(Cut::Silent, Duration::MAX),
            Disaster::CqOverrun => self.fail_qp(0, 1, QpFault::CqOverrun),
            Disaster::CardReset => self.cards[1].reset().unwrap(),
            Disaster::Firmware(failure) => self.cards[1].fail(failure),
        }
        self.start_again();
    }

    fn excuse_disaster(&mut self) {
        self.tally.closures.clear();
        self.checkers().for_each(|checker| checker.excuses.disaster = true);
    }

    fn start_again(&mut self) {
        let began = self.clock.now();
        self.until(|world| {
            world.checkers().all(|checker| checker.pending().next().is_none())
                && world.ends().all(|(index, side)| {
                    matches!(world.state(index, side), QpState::Failed(_) | QpState::Unconnected)
                })
        });
        // A poller that slows down abruptly reads its clock again only after up to 512 polls.
        let slowest = self.scenario.diligence.into_iter().min().unwrap();
        let grace = Duration::from_secs(2) + 2 * 512 * LONGEST_STRIDE * 8 / slowest.into();
        let took = self.clock.now() - began;
        assert!(took < DEADLINE + grace, "it took {took:?} to close");
        self.faults.iter().for_each(Faults::calm);
        if self.hosts[1].has_failed {
            self.until(|world| world.connections.iter().all(|it| !it.ends[1].is_receiving()));
            self.restart();
            // A driver cannot know at once that its card has been reset under it.
            let mut violations = self.cards[1].take_violations();
            violations.retain(|it| !it.rule.contains("while firmware was initializing"));
            assert_eq!(violations, []);
        }
        (0..2).for_each(|side| self.reset_qps(side));
        // Enough for the slowest host to take what the resets have given back.
        self.turns(500);
        assert!(self.checkers().all(|checker| checker.is_settled()), "a message is lost");
        self.connect();
    }

    fn reset_qps(&mut self, side: usize) {
        for index in 0..self.connections.len() {
            let qp = self.connections[index].ends[side].qp;
            // Firmware may refuse, and a reset can be tried again.
            assert!((0..40).any(|_| self.host(side).poller.reset(qp).is_ok()));
            self.read_log(side);
        }
    }

    fn restart(&mut self) {
        self.faults[1].calm();
        self.faults[1].cut_link(Cut::Silent, Duration::MAX);
        self.hosts.pop();
        self.read_log(1);
        for connection in &mut self.connections {
            connection.checkers[0].forget_undelivered();
            connection.checkers[0].target = None;
            connection.checkers[1].forget_pending();
        }
        self.faults[1].mend_link();
        let device = self.open(1);
        self.hosts.push(Host::new(&device, &self.scenario));
        for index in 0..self.connections.len() {
            let end = self.hosts[1].create_end(&self.scenario.qp);
            assert_eq!(end.number, self.connections[index].ends[1].number);
            self.connections[index].ends[1] = end;
            self.furnish(index, 1);
        }
    }

    fn assert_works(&mut self) {
        self.post_mixed(&[0, 1]);
        self.settle();
        self.recover_from(format!("after {}", self.case), begin_recovery);
    }
}

fn manual() -> Scenario {
    Scenario::with(|qp| qp.receives = Receives::Manual)
}

#[test]
fn a_disaster_ends_every_request_truly_whenever_it_comes() {
    for disaster in DISASTERS {
        let mut world = World::new(Scenario { connections: 2, ..manual() });
        for turns in [0, 1, 2, 4, 8, 16, 24, 32, 48] {
            world.case = format!("{disaster:?} after {turns} turns");
            begin_recovery(&mut world);
            (0..2).for_each(|side| world.post(1, side, &mixed()));
            world.turns(turns);
            world.suffer(disaster);
            let causes = &world.tally.closures;
            match disaster {
                Disaster::Restart | Disaster::QpReset => {
                    assert_eq!(*causes, [Status::PeerClosed; 2])
                }
                Disaster::Partition => assert_eq!(*causes, [Status::PeerLost; 4]),
                _ => assert!(causes.contains(&Status::DeviceFailed), "{causes:?}"),
            }
            world.recover_from(world.case.clone(), |world| {
                world.fail_qp(0, 1, QpFault::Error { after_packets: 1, with_event: true });
                world.post_mixed(&[0, 1]);
            });
        }
        assert_ne!(world.count(Status::Unknown), 0);
    }
}

#[test]
fn an_idle_end_learns_of_a_reset_although_the_news_is_lost() {
    let mut world = World::new(manual());
    for lost_for in [20, 200, 5000].map(Duration::from_millis) {
        let lost = PacketRule::new(Fate::Drop).only(Traffic::Datagrams).lasting(lost_for);
        let lost = world.faults[0].on_packets(lost);
        world.suffer(Disaster::QpReset);
        assert_ne!(lost.hits(), 0);
        assert_eq!(world.tally.closures, [Status::PeerClosed]);
    }
}

#[test]
fn a_card_that_leaves_the_bus_gives_every_request_and_receive_back() {
    for turns in [0, 2, 8, 24] {
        let mut world = World::new(manual());
        begin_recovery(&mut world);
        world.turns(turns);
        world.excuse_disaster();
        world.cards[1].fail(Failure::OffBus);
        world.until(|world| {
            world.checkers().all(|checker| checker.is_settled())
                && world.connections[0].ends.iter().all(|end| !end.is_receiving())
        });
        assert_eq!(world.tally.closures, [Status::DeviceFailed, Status::PeerLost]);
    }
}

#[test]
fn a_command_that_hangs_kills_the_device_which_can_be_opened_again() {
    let mut world = World::new(manual());
    for command in COMMANDS {
        world.case = format!("{command:#x} hangs");
        world.excuse_disaster();
        world.faults[1].on_commands(CommandRule::new(Mishap::Hang).only(command));
        begin_recovery(&mut world);
        world.start_again();
        assert!(world.tally.closures.contains(&Status::DeviceFailed));
        world.assert_works();
    }
}

#[test]
fn a_command_that_is_always_refused_closes_the_connection_at_its_deadline() {
    let mut world = World::new(manual());
    for command in COMMANDS {
        world.case = format!("{command:#x} is refused");
        world.excuse_disaster();
        world.faults[1].on_commands(CommandRule::new(Mishap::Refuse).only(command));
        begin_recovery(&mut world);
        world.until(|world| world.tally.closures.len() == 2);
        world.faults[1].calm();
        world.start_again();
        world.assert_works();
    }
}
