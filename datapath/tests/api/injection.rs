//! Each injected fault, as an application sees it.

use std::time::Duration;

use spinverbs::softhca::{
    CommandRule, Cut, Execution, Fate, Faults, Mishap, Operation, Options, PacketRule, QpFault,
    Traffic, VirtualClock, opcode,
};
use spinverbs::{Access, DeviceError, Error, Event, QpConfig, QpState, Request, Status};

use crate::support::*;

const MTU: usize = 256;

/// Two cards on one virtual clock, and the faults of each.
struct Bench {
    pair: Pair,
    at_a: Faults,
    at_b: Faults,
    clock: VirtualClock,
}

impl Bench {
    fn new(config: QpConfig) -> Self {
        let clock = VirtualClock::new(Duration::from_micros(1));
        let card =
            Options { fault_seed: Some(1), clock: Some(clock.clone()), ..Options::default() };
        let setup = Setup { card, has_two_cards: true, ..Setup::default() };
        let pair = setup.pair(&QpConfig { mtu: Some(MTU as u32), ..config });
        let [at_a, at_b] = [0, 1].map(|index| pair.cards[index].hca.faults().unwrap());
        at_b.start_log();
        Self { pair, at_a, at_b, clock }
    }

    fn run_for_ms(&mut self, millis: u64) {
        let end = self.clock.now() + Duration::from_millis(millis);
        self.pair.turn_until(|_| self.clock.now() >= end);
    }

    fn arrivals(&mut self) -> Vec<u8> {
        self.pair.b.seen.drain(..).flat_map(|got| got.bytes().to_vec()).collect()
    }
}

fn statuses(completions: Vec<spinverbs::Completion>) -> Vec<Status> {
    completions.iter().map(|done| done.status()).collect()
}

#[test]
fn a_one_shot_rule_strikes_exactly_the_nth_packet_of_its_qp() {
    let mut bench = Bench::new(qp_config());
    let number = bench.pair.b.qp_number();
    let stranger = bench.at_b.on_packets(PacketRule::new(Fate::Drop).qp(number + 1));
    let datagrams = bench.at_b.on_packets(PacketRule::new(Fate::Drop).only(Traffic::Datagrams));
    let third = bench.at_b.on_packets(PacketRule::new(Fate::Corrupt).qp(number).after(2).times(1));
    bench.pair.a.post_together([b"a", b"b", b"c"].map(Request::send));
    bench.run_for_ms(20);
    assert_eq!(bench.arrivals(), b"ab");
    bench.run_for_ms(100);
    assert_eq!(bench.arrivals(), b"c");
    assert_eq!([stranger, datagrams, third].map(|rule| rule.hits()), [0, 0, 1]);
    assert_eq!(bench.at_b.damage().packets, 1);
}

#[test]
fn with_only_responses_lost_an_atomic_fails_and_has_executed_once() {
    let mut bench = Bench::new(impatient());
    let window = bench.pair.b.expose(&[0; 8], Access::ALL);
    let word = window.remote().at(0);
    let lost = bench.at_a.on_packets(PacketRule::new(Fate::Drop).only(Traffic::Responses));
    assert_eq!(bench.pair.attempt(Request::fetch_add(word, 5)).status(), Status::RetriesExceeded);
    assert_eq!((lost.hits(), window.load(0).unwrap()), (2, 5));
    let log: Vec<_> = bench.at_b.take_log().iter().map(|entry| entry.operation).collect();
    assert_eq!(log, [Operation::FetchAdd { address: word.address, addend: 5 }]);
}

#[test]
fn a_delayed_packet_comes_on_time_and_a_held_one_when_released() {
    let mut bench = Bench::new(qp_config());
    bench.at_b.on_packets(PacketRule::new(Fate::Delay(Duration::from_millis(10))).times(1));
    bench.at_b.on_packets(PacketRule::new(Fate::Hold));
    bench.pair.a.post_together([b"a", b"b"].map(Request::send));
    for (millis, arrived) in [(9, &b""[..]), (2, b"a"), (20, b"")] {
        bench.run_for_ms(millis);
        assert_eq!(bench.arrivals(), arrived);
    }
    bench.at_b.release_packets();
    bench.run_for_ms(1);
    assert_eq!(bench.arrivals(), b"b");
}

#[test]
fn a_packet_held_over_a_reset_arrives_as_a_duplicate() {
    let mut bench = Bench::new(qp_config());
    bench.at_b.on_packets(PacketRule::new(Fate::Hold).times(1));
    bench.pair.a.post(Request::send(b"stale"));
    bench.run_for_ms(2);
    bench.pair.reconnect();
    bench.at_b.calm();
    bench.run_for_ms(2);
    assert_eq!(bench.pair.b.poller.counters().unwrap().unwrap().duplicate_requests, 1);
    assert_eq!(bench.at_b.take_log(), []);
}

#[test]
fn a_cut_stops_both_directions_and_only_an_unplugged_port_says_so() {
    for (cut, events) in [(Cut::Silent, &[][..]), (Cut::Unplugged, &[false, true])] {
        let mut bench = Bench::new(qp_config());
        bench.at_a.cut_link(cut, Duration::MAX);
        bench.pair.a.post(Request::send(b"there"));
        bench.pair.b.post(Request::send(b"back"));
        bench.run_for_ms(100);
        assert_eq!((bench.pair.a.seen.len(), bench.pair.b.seen.len()), (0, 0));
        bench.at_a.mend_link();
        assert_eq!(statuses(bench.pair.at_a(2)), [Status::Success; 2]);
        for &expected in events {
            assert!(matches!(bench.pair.a.event(), Event::Port { is_up } if is_up == expected));
        }
        assert!(bench.pair.a.poller.next_event().is_none());
    }
}

#[test]
fn an_error_between_two_packets_leaves_a_partial_write_in_memory_and_in_the_log() {
    let mut bench = Bench::new(impatient());
    let window = bench.pair.b.expose(&[0; 4 * MTU], Access::ALL);
    let (place, bytes) = (window.remote().at(0), pattern(1, 4 * MTU));
    let (qp, psn) =
        (bench.pair.b.qp_number(), bench.pair.a.poller.endpoint(bench.pair.a.qp).unwrap().psn);
    assert!(bench.at_b.fail_qp(qp, QpFault::Error { after_packets: 3, with_event: true }));
    let buffer = bench.pair.a.buffer(&bytes);
    assert_eq!(bench.pair.attempt(Request::write(place, buffer)).status(), Status::RetriesExceeded);
    assert!(matches!(bench.pair.b.event(), Event::QpFailed { .. }));

    assert_eq!(contents(&window), [&bytes[..3 * MTU], &[0; MTU]].concat());
    let partial = Execution {
        qp,
        operation: Operation::Write { address: place.address },
        psn,
        len: 3 * MTU as u32,
        immediate: None,
        head: bytes[..16].try_into().unwrap(),
        is_whole: false,
    };
    assert_eq!(bench.at_b.take_log(), [partial]);
    assert_eq!(bench.at_b.damage().queue_pairs, 1);
}

#[test]
fn the_log_has_each_whole_request_once_however_often_its_packets_come() {
    let mut bench = Bench::new(qp_config());
    let window = bench.pair.b.expose(&[0; 600], Access::ALL);
    let place @ spinverbs::Remote { address, .. } = window.remote().at(0);
    bench.at_b.on_packets(PacketRule::new(Fate::Duplicate));
    let [message, landing] = [(); 2].map(|()| bench.pair.a.buffer(&[7; 600]));
    drop(bench.pair.perform(Request::send_with_immediate(message, 9)));
    drop(bench.pair.perform(Request::read(place, landing)));
    drop(bench.pair.perform(Request::compare_swap(place, 0, 3)));
    let log = bench.at_b.take_log();
    let summary = |entry: &Execution| (entry.operation, entry.len, entry.immediate, entry.is_whole);
    let expected = [
        (Operation::Send, 600, Some(9), true),
        (Operation::Read { address }, 600, None, true),
        (Operation::CompareSwap { address, expected: 0, new: 3 }, 8, None, true),
    ];
    assert_eq!(log.iter().map(summary).collect::<Vec<_>>(), expected);
}

#[test]
fn an_error_without_an_event_shows_only_in_flushes() {
    let mut bench = Bench::new(manual());
    let qp = bench.pair.b.qp_number();
    assert_eq!(bench.at_b.connections(), [qp]);
    assert!(!bench.at_b.fail_qp(qp + 1, QpFault::ERROR));
    bench.at_b.fail_qp(qp, QpFault::Error { after_packets: 0, with_event: false });
    assert!(bench.at_b.connections().is_empty());
    bench.pair.assert_quiet();
    assert_eq!(bench.pair.b.state(), QpState::Ready);
    bench.pair.b.receive([1]);
    assert_eq!(statuses(bench.pair.at_b(1)), [Status::Flushed]);
}

#[test]
fn a_held_event_comes_when_it_is_released() {
    let mut bench = Bench::new(manual());
    bench.at_b.hold_events(Duration::MAX);
    bench.at_b.fail_qp(bench.pair.b.qp_number(), QpFault::ERROR);
    bench.pair.assert_quiet();
    assert!(bench.pair.b.poller.next_event().is_none());
    bench.at_b.release_events();
    assert!(matches!(bench.pair.b.event(), Event::QpFailed { .. }));
}

#[test]
fn a_bad_request_waits_for_those_before_it_and_sends_nothing() {
    let mut bench = Bench::new(manual());
    bench.pair.b.receive(1..=3);
    bench.at_a.on_packets(PacketRule::new(Fate::Delay(Duration::from_millis(5))));
    bench.pair.a.post(Request::send(b"a"));
    bench.run_for_ms(1);
    bench.at_a.fail_qp(bench.pair.a.qp_number(), QpFault::BadRequest);
    bench.pair.a.post_together([b"b", b"c"].map(Request::send));
    let expected = [Status::Success, Status::LocalProtection, Status::Flushed];
    assert_eq!(statuses(bench.pair.at_a(3)), expected);
    assert_eq!(bench.arrivals(), b"a");
    bench.pair.reconnect();
    bench.pair.b.receive([4]);
    drop(bench.pair.perform(Request::send(b"d")));
}

#[test]
fn a_bad_receive_fails_once_at_both_ends() {
    let mut bench = Bench::new(manual());
    bench.pair.b.receive([1]);
    bench.at_b.fail_qp(bench.pair.b.qp_number(), QpFault::BadReceive);
    assert_eq!(bench.pair.attempt(Request::send(b"a")).status(), Status::RemoteOperation);
    assert_eq!(statuses(bench.pair.at_b(1)), [Status::LocalProtection]);
    assert_eq!(bench.at_b.take_log(), []);
    bench.pair.reconnect();
    bench.pair.b.receive([2]);
    drop(bench.pair.perform(Request::send(b"b")));
}

#[test]
fn an_overrun_cq_stops_its_qps_and_is_not_blamed_on_the_driver() {
    let mut bench = Bench::new(manual());
    bench.at_b.fail_qp(bench.pair.b.qp_number(), QpFault::CqOverrun);
    bench.pair.turn_until(|pair| pair.b.state() == QpState::Failed(Status::DeviceFailed));
    bench.pair.cards[1].was_killed = true;
}

#[test]
fn a_command_is_picked_by_opcode_qp_and_count_to_be_refused_slowed_or_hung() {
    let Bench { pair, at_a, clock, .. } = &mut Bench::new(manual());
    let rule = |mishap| CommandRule::new(mishap).only(opcode::TO_RST_QP).qp(pair.a.qp_number());
    let second = Duration::from_secs(1);
    at_a.on_commands(rule(Mishap::Hang).qp(pair.a.qp_number() + 1));
    at_a.on_commands(rule(Mishap::Refuse).after(1).times(1));
    at_a.on_commands(rule(Mishap::Slow(second)).times(1));
    at_a.on_commands(rule(Mishap::Hang));
    let mut reset = || {
        let start = clock.now();
        (pair.a.poller.reset(pair.a.qp), (clock.now() - start).as_secs())
    };
    assert!(matches!(reset(), (Ok(()), 1)));
    assert!(matches!(reset(), (Err(Error::Device(DeviceError::Refused { .. })), 0)));
    assert!(matches!(reset(), (Err(Error::Device(DeviceError::Timeout { .. })), 60)));
    assert_eq!(at_a.damage().commands, 3);
    pair.cards[0].was_killed = true;
}
