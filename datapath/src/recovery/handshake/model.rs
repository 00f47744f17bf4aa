//! The handshake, model-checked: two real [`Handshake`]s, faults at any moment, and a network that
//! may deliver any notice ever sent, any number of times, in any order, or never.

use stateright::{Checker, Model, Property};

use super::*;

const FAULTS: u8 = 5;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct End {
    handshake: Handshake,
    /// Every notice that it has had, oldest first.
    sent: Vec<Notice>,
    /// What it sealed in each epoch, and what it cut with.
    sealed: Vec<Report>,
    cut_with: Vec<Report>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct World {
    ends: [End; 2],
    faults: u8,
    was_contradicted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    Fault(usize),
    Work(usize),
    Hear(usize, Notice),
}

struct Protocol {
    /// What the network does to a notice. The real one does nothing.
    distort: fn(Notice) -> Notice,
}

impl End {
    fn epoch(&self) -> u64 {
        self.handshake.notice().epoch
    }

    fn work(&mut self, side: usize) {
        match self.handshake.step() {
            Some(Step::Stop) => {
                let report =
                    Report { next_psn: 2 * self.epoch() as u32 + side as u32, ..Report::default() };
                self.sealed.push(report);
                self.handshake.seal(report);
            }
            Some(Step::Cut(report)) => {
                self.cut_with.push(report);
                self.handshake.finish_cut();
            }
            // A QP that broke while it was being built leaves the handshake where it is, and is built again.
            Some(Step::Rebuild(_)) => {
                self.handshake.finish_rebuild();
                self.handshake.note_reset();
            }
            Some(Step::Resume) => self.handshake.resume(),
            None => {}
        }
    }
}

impl Protocol {
    /// Whether anything is bound to happen: a step is due, or an end that is waiting asks, and either
    /// its question or the answer is news. A notice that nobody asks for may always be lost.
    fn is_bound_to_move(&self, world: &World) -> bool {
        let is_news = |hearer: &End, teller: &End| {
            let mut handshake = hearer.handshake.clone();
            handshake.hear((self.distort)(teller.handshake.notice())).is_ok()
                && handshake != hearer.handshake
        };
        let [a, b] = &world.ends;
        let is_asking = a.handshake.is_waiting() || b.handshake.is_waiting();
        world.ends.iter().any(|end| end.handshake.step().is_some())
            || (is_asking && (is_news(a, b) || is_news(b, a)))
    }
}

impl Model for Protocol {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        vec![World::default()]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Action>) {
        for side in [0, 1] {
            actions.push(Action::Work(side));
            actions.extend((world.faults < FAULTS).then_some(Action::Fault(side)));
            actions.extend(
                world.ends[1 - side]
                    .sent
                    .iter()
                    .map(|&notice| Action::Hear(side, (self.distort)(notice))),
            );
        }
    }

    fn next_state(&self, world: &World, action: Action) -> Option<World> {
        let mut next = world.clone();
        match action {
            Action::Work(side) => next.ends[side].work(side),
            Action::Hear(side, notice) => {
                next.was_contradicted |= next.ends[side].handshake.hear(notice).is_err()
            }
            Action::Fault(side) => {
                next.ends[side].handshake.fault();
                next.faults += 1;
            }
        }
        for end in &mut next.ends {
            let notice = end.handshake.notice();
            end.sent.extend((end.sent.last() != Some(&notice)).then_some(notice));
        }
        (next != *world).then_some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        fn both_ways(world: &World, holds: fn(&End, &End) -> bool) -> bool {
            let [a, b] = &world.ends;
            holds(a, b) && holds(b, a)
        }
        vec![
            Property::always("no honest notice is a contradiction", |_, world: &World| {
                !world.was_contradicted
            }),
            Property::always("neither end leads by more than one epoch", |_, world| {
                both_ways(world, |end, peer| end.epoch() <= peer.epoch() + 1)
            }),
            Property::always(
                "each epoch is sealed once, and cut once with the peer's report of it",
                |_, world| {
                    both_ways(world, |end, peer| {
                        let per_epoch = end.epoch() as usize..=end.epoch() as usize + 1;
                        per_epoch.contains(&end.sealed.len())
                            && per_epoch.contains(&end.cut_with.len())
                            && peer.sealed.starts_with(&end.cut_with)
                    })
                },
            ),
            Property::always(
                "an end posts only once the peer's QP has been built for its epoch",
                |_, world| {
                    both_ways(world, |end, peer| {
                        !end.handshake.is_running() || peer.epoch() == end.epoch()
                    })
                },
            ),
            Property::always(
                "it comes to rest only with both ends running",
                |protocol: &Self, world| {
                    protocol.is_bound_to_move(world)
                        || both_ways(world, |end, _| end.handshake.is_running())
                },
            ),
            Property::sometimes("every fault can cost an epoch", |_, world| {
                both_ways(world, |end, _| {
                    end.handshake.is_running() && end.epoch() == u64::from(FAULTS)
                })
            }),
        ]
    }
}

#[test]
fn the_handshake_is_safe_and_never_sticks() {
    let checker = Protocol { distort: |notice| notice }.checker().spawn_bfs().join();
    checker.assert_properties();
    println!("{} states", checker.unique_state_count());
}

#[test]
fn the_model_finds_the_fault_if_a_notice_carries_the_wrong_previous_report() {
    let distort =
        |notice: Notice| Notice { previous: notice.previous.map(|_| Report::default()), ..notice };
    let checker = Protocol { distort }.checker().target_max_depth(16).spawn_bfs().join();
    checker.assert_any_discovery(
        "each epoch is sealed once, and cut once with the peer's report of it",
    );
}

#[test]
fn a_notice_from_an_epoch_that_cannot_have_begun_is_a_contradiction() {
    let ahead = Notice { epoch: 1, previous: Some(Report::default()), ..Notice::default() };
    assert_eq!(Handshake::default().hear(ahead), Err(Contradiction));
}

#[test]
fn a_sealed_report_that_changes_is_a_contradiction() {
    let sealed = |next_psn| Notice {
        has_stopped: true,
        report: Some(Report { next_psn, ..Report::default() }),
        ..Notice::default()
    };
    let mut handshake = Handshake::default();
    assert_eq!(
        [1, 1, 2].map(|next_psn| handshake.hear(sealed(next_psn))),
        [Ok(()), Ok(()), Err(Contradiction)]
    );
}
