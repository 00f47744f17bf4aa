//! Mixed operations over a link that loses, repeats and reorders, against a model of the peer.

use std::collections::VecDeque;
use std::time::Duration;

use spinverbs::softhca::{Fate, Options, PacketRule};
use spinverbs::{Access, QpConfig, RemoteWindow, Request};

use crate::support::*;

const REQUESTS: u64 = 1500;
const LONGEST: usize = 1500;
/// The window is a counter, and then bytes.
const WINDOW_LEN: usize = 8 + 2 * LONGEST;

/// What the peer must look like once all that was posted has executed once, in order.
struct Model {
    random: fastrand::Rng,
    window: RemoteWindow,
    memory: Vec<u8>,
    counter: u64,
    /// The bytes and the original value of each completion at the requester.
    results: VecDeque<(Vec<u8>, Option<u64>)>,
    /// The bytes and the immediate value of each completion at the peer.
    arrivals: VecDeque<(Vec<u8>, Option<u32>)>,
    is_reading: bool,
}

impl Model {
    fn next_request(&mut self, end: &mut End) -> Request<'static> {
        let (offset, len) = (8 + self.random.usize(..LONGEST), self.random.usize(..LONGEST));
        let (place, word) = (self.window.at(offset as u64), self.window.at(0));
        let (bytes, value) = (pattern(self.random.u64(..), len), self.random.u32(..));
        let range = &mut self.memory[offset..][..len];
        match self.random.u8(..7) {
            kind @ (0 | 1) => {
                let buffer = end.buffer(&bytes);
                self.arrivals.push_back((bytes.clone(), (kind == 1).then_some(value)));
                self.results.push_back((bytes, None));
                if kind == 1 {
                    Request::send_with_immediate(buffer, value)
                } else {
                    Request::send(buffer)
                }
            }
            kind @ (2 | 3) => {
                range.copy_from_slice(&bytes);
                let buffer = end.buffer(&bytes);
                self.results.push_back((bytes, None));
                let write = if kind == 3 {
                    self.arrivals.push_back((Vec::new(), Some(value)));
                    Request::write_with_immediate(place, buffer, value)
                } else {
                    Request::write(place, buffer)
                };
                // A READ that is sent again would otherwise see it.
                if std::mem::take(&mut self.is_reading) { write.fenced() } else { write }
            }
            4 => {
                self.is_reading = true;
                self.results.push_back((range.to_vec(), None));
                Request::read(place, end.buffer(&bytes))
            }
            kind => {
                let found = self.counter;
                self.counter += 1;
                self.results.push_back((Vec::new(), Some(found)));
                if kind == 5 {
                    Request::fetch_add(word, 1)
                } else {
                    Request::compare_swap(word, found, found + 1)
                }
            }
        }
    }
}

fn run(seed: u64, chance: f64, fates: &[Fate]) -> Pair {
    println!("seed {seed}");
    let card = Options { fault_seed: Some(seed), ..Options::default() };
    let setup = Setup { card, ..Setup::default() };
    let ack_timeout = Duration::from_millis(2);
    let first_psn = Some((1 << 24) - 1000);
    let config = QpConfig { mtu: Some(256), send_depth: 16, ack_timeout, first_psn, ..qp_config() };
    let mut pair = setup.pair(&config);
    let faults = pair.cards[0].hca.faults().unwrap();
    fates.iter().for_each(|&fate| _ = faults.on_packets(PacketRule::new(fate).chance(chance)));
    let window = pair.b.expose(&[0; WINDOW_LEN], Access::ALL);
    let mut model = Model {
        random: fastrand::Rng::with_seed(seed),
        window: window.remote(),
        memory: vec![0; WINDOW_LEN],
        counter: 0,
        results: VecDeque::new(),
        arrivals: VecDeque::new(),
        is_reading: false,
    };
    let mut tags = 0..REQUESTS;
    pair.turn_until(|Pair { a, b, .. }| {
        for done in a.seen.drain(..) {
            done.check().unwrap();
            assert_eq!(Some((done.bytes().to_vec(), done.original())), model.results.pop_front());
        }
        for got in b.seen.drain(..) {
            got.check().unwrap();
            assert_eq!(Some((got.bytes().to_vec(), got.immediate())), model.arrivals.pop_front());
        }
        for tag in tags.by_ref().take(16 - model.results.len()) {
            let request = model.next_request(a);
            a.post(request.tag(tag));
        }
        model.results.is_empty() && model.arrivals.is_empty()
    });
    pair.assert_quiet();
    assert_eq!(window.load(0).unwrap(), model.counter);
    assert_eq!(contents(&window)[8..], model.memory[8..]);
    pair
}

#[test]
fn lost_packets_are_sent_again() {
    let mut pair = run(1, 0.05, &[Fate::Drop]);
    let counters = pair.a.poller.counters().unwrap().unwrap();
    assert!(counters.ack_timeouts != 0 && counters.sequence_naks_received != 0, "{counters:?}");
}

#[test]
fn repeated_packets_execute_once() {
    let mut pair = run(2, 0.3, &[Fate::Duplicate]);
    assert_ne!(pair.b.poller.counters().unwrap().unwrap().duplicate_requests, 0);
}

#[test]
fn reordered_packets_execute_in_order() {
    let mut pair = run(3, 0.05, &[Fate::Reorder]);
    assert_ne!(pair.b.poller.counters().unwrap().unwrap().out_of_sequence, 0);
}

#[test]
fn all_fates_at_once_change_nothing() {
    let late = Fate::Delay(Duration::from_micros(300));
    for seed in 4..8 {
        run(seed, 0.02, &[Fate::Drop, Fate::Duplicate, Fate::Reorder, Fate::Corrupt, late]);
    }
}
