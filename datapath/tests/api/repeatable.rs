//! The real driver and two cards on a virtual clock.

use std::thread;
use std::time::Duration;

use spinverbs::softhca::{Execution, FaultKind, Mischief, Options, VirtualClock};
use spinverbs::{DriverConfig, QpState, Queue, Request, Status};

use crate::support::*;

fn simulated(seed: u64) -> (Pair, VirtualClock) {
    let clock = VirtualClock::new(Duration::from_micros(5));
    let card = Options { fault_seed: Some(seed), clock: Some(clock.clone()), ..Options::default() };
    let driver = DriverConfig { seed: Some(seed), ..DriverConfig::default() };
    (Setup { card, driver, has_two_cards: true, ..Setup::default() }.pair(&qp_config()), clock)
}

/// When and how each request ended, and what the responder executed.
fn history(seed: u64) -> (Vec<(Duration, Status)>, Vec<Execution>) {
    let (mut pair, clock) = simulated(seed);
    let cards = [0, 1].map(|index| pair.cards[index].hca.faults().unwrap());
    cards[1].start_log();
    let mut mischief = Mischief::new(seed, cards.clone());
    let mut endings = Vec::new();
    for round in 0..150u32 {
        mischief.strike();
        let bytes = round.to_le_bytes();
        if pair.a.poller.post(pair.a.qp, Request::send(&bytes)).is_ok() {
            pair.turn_until(|pair| {
                pair.a.seen.retain(|done| done.queue() == Queue::Send);
                !pair.a.seen.is_empty()
            });
            endings.push((clock.now(), pair.at_a(1)[0].status()));
        }
        pair.b.seen.clear();
        if [pair.a.state(), pair.b.state()] != [QpState::Ready; 2] {
            pair.reconnect();
        }
    }
    assert_eq!(mischief.counts().keys().copied().collect::<Vec<_>>(), FaultKind::TRANSIENT);
    assert!(endings.iter().any(|ending| ending.1 != Status::Success));
    (endings, cards[1].take_log())
}

#[test]
fn one_seed_gives_one_run_even_beside_its_twin() {
    let runs = [1, 1, 2].map(|seed| thread::spawn(move || history(seed)));
    let [first, twin, other] = runs.map(|run| run.join().unwrap());
    assert_eq!(first, twin);
    assert_ne!(first, other);
}

#[test]
fn an_idle_minute_is_crossed_in_a_few_hundred_strides() {
    let (mut pair, clock) = simulated(1);
    for _ in 0..600 {
        clock.advance(Duration::from_millis(100));
        pair.turn();
    }
    drop(pair.perform(Request::send(b"still here")));
    assert_eq!(clock.now().as_secs(), 60);
}
