//! The responder's rules. Sequence numbers are counted from [`FIRST`].

use super::Effect::*;
use super::*;

const OPENING: Position = Position { first: true, last: false, immediate: false };
const MIDDLE: Position = Position { first: false, ..OPENING };
const CLOSING: Position = Position { last: true, ..MIDDLE };
const ONLY: Position = Position::ONLY;

#[derive(Debug, PartialEq, Eq)]
enum Reply {
    Verdict(u32, Syndrome),
    Data(u32, Opcode, Reth),
    Original(u32, u64),
}

struct Bench {
    responder: Responder,
    served: Served,
}

impl Bench {
    fn new(receives: u32) -> Self {
        Self { responder: responder(FIRST, 2), served: Served { receives, ..Served::default() } }
    }

    fn offer(&mut self, (headers, len): (Headers, u32)) -> Result<(), Nak> {
        self.responder.receive(&headers, len, &mut self.served)
    }

    #[track_caller]
    fn ask(&mut self, request: (Headers, u32)) -> Vec<Reply> {
        self.offer(request).unwrap();
        self.replies()
    }

    fn replies(&mut self) -> Vec<Reply> {
        let mut replies = Vec::new();
        while let Some(response) = self.responder.next_response() {
            assert!(self.responder.owes_response());
            self.responder.response_sent();
            replies.push(match response {
                Response::Acknowledge { psn, aeth } => {
                    Reply::Verdict(psn.since(FIRST), aeth.syndrome)
                }
                Response::Read { psn, opcode, source, .. } => {
                    Reply::Data(psn.since(FIRST), opcode, source)
                }
                Response::Atomic { psn, original, .. } => {
                    Reply::Original(psn.since(FIRST), original)
                }
            });
        }
        assert!(!self.responder.owes_response());
        replies
    }
}

fn send(psn: u32, position: Position, len: u32) -> (Headers, u32) {
    (packet(Opcode::send(position), FIRST + psn, |headers| headers), len)
}

fn write(psn: u32, position: Position, len: u32, whole: Reth) -> (Headers, u32) {
    let headers = packet(Opcode::write(position), FIRST + psn, |headers| {
        if position.first { headers.reth(whole) } else { headers }.immediate(Some(7))
    });
    (headers, len)
}

fn read(psn: u32, source: Reth) -> (Headers, u32) {
    (packet(Opcode::READ_REQUEST, FIRST + psn, |headers| headers.reth(source)), 0)
}

fn add(psn: u32) -> (Headers, u32) {
    (fetch_add(FIRST + psn, 8), 0)
}

fn ack(psn: u32) -> Reply {
    Reply::Verdict(psn, Syndrome::Ack)
}

fn nak(psn: u32, nak: Nak) -> Reply {
    Reply::Verdict(psn, Syndrome::Nak(nak))
}

fn not_ready(psn: u32) -> Reply {
    Reply::Verdict(psn, Syndrome::ReceiverNotReady(RNR_CODE))
}

/// The last request is invalid, has no effect, and is named by the NAK. Those before it are valid.
#[track_caller]
fn assert_ends_invalid(requests: &[(Headers, u32)]) {
    let mut bench = Bench::new(9);
    let (last, valid) = requests.split_last().unwrap();
    valid.iter().for_each(|&request| _ = bench.ask(request));
    bench.served.effects.clear();
    assert_eq!(bench.offer(*last), Err(Nak::InvalidRequest));
    assert_eq!(bench.replies(), [nak(valid.len() as u32, Nak::InvalidRequest)]);
    assert_eq!(bench.served.effects, []);
}

#[test]
fn a_gap_gets_one_nak_with_the_expected_number_and_then_silence_until_it_is_filled() {
    let mut bench = Bench::new(9);
    assert_eq!(bench.ask(send(1, ONLY, 1)), [nak(0, Nak::Sequence)]);
    assert_eq!(bench.ask(send(2, ONLY, 1)), []);
    assert_eq!(bench.ask(add(3)), []);
    assert_eq!(bench.served.effects, []);
    assert_eq!(bench.ask(send(0, ONLY, 1)), [ack(0)]);
    assert_eq!(bench.ask(send(2, ONLY, 1)), [nak(1, Nak::Sequence)]);
    assert_eq!(bench.served.counters.out_of_sequence, 2);
}

#[test]
fn a_nak_that_has_not_left_gives_way_when_the_gap_is_filled() {
    let mut bench = Bench::new(9);
    bench.offer(send(1, ONLY, 1)).unwrap();
    assert_eq!(bench.ask(send(0, ONLY, 1)), [ack(0)]);
}

#[test]
fn half_the_circle_is_ahead_and_the_other_half_behind() {
    assert_eq!(Bench::new(1).ask(send((1 << 23) - 1, ONLY, 1)), [nak(0, Nak::Sequence)]);
    assert_eq!(Bench::new(1).ask(send(1 << 23, ONLY, 1)), [ack(0xff_ffff)]);
}

#[test]
fn a_duplicate_changes_nothing_and_is_acknowledged_with_the_newest_number() {
    let mut bench = Bench::new(9);
    let requests = [send(0, ONLY, 1), write(1, ONLY, 4, range(0, 4)), send(2, OPENING, MTU)];
    requests.iter().for_each(|&request| _ = bench.ask(request));
    bench.served.effects.clear();
    requests.iter().for_each(|&request| assert_eq!(bench.ask(request), [ack(2)]));
    assert_eq!(bench.ask(send(3, CLOSING, 1)), [ack(3)]);
    assert_eq!(
        bench.served.effects,
        [Filled { offset: MTU }, Received { len: MTU + 1, immediate: None }]
    );
    assert_eq!(bench.served.counters.duplicate_request, 3);
}

#[test]
fn only_a_packet_that_asks_is_acknowledged_and_the_msn_counts_whole_messages() {
    let mut bench = Bench::new(9);
    let mut quiet = send(0, OPENING, MTU);
    quiet.0.0[8] &= 0x7f;
    assert_eq!(bench.ask(quiet), []);
    for (request, msn) in [(send(1, MIDDLE, MTU), 0), (send(2, CLOSING, 1), 1)] {
        bench.offer(request).unwrap();
        let (psn, aeth) = (request.0.bth().psn, Aeth { syndrome: Syndrome::Ack, msn });
        assert_eq!(bench.responder.next_response(), Some(Response::Acknowledge { psn, aeth }));
    }
}

#[test]
fn a_read_takes_a_number_for_each_response_and_no_ack_overtakes_them() {
    let mut bench = Bench::new(9);
    bench.offer(read(0, range(0, 2 * MTU + 1))).unwrap();
    bench.offer(read(3, range(0, 0))).unwrap();
    let replies = [
        Reply::Data(0, Opcode::READ_RESPONSE_FIRST, range(0, MTU)),
        Reply::Data(1, Opcode::READ_RESPONSE_MIDDLE, range(256, MTU)),
        Reply::Data(2, Opcode::READ_RESPONSE_LAST, range(512, 1)),
        Reply::Data(3, Opcode::READ_RESPONSE_ONLY, range(0, 0)),
        ack(4),
    ];
    assert_eq!(bench.ask(send(4, ONLY, 0)), replies);
}

#[test]
fn a_duplicate_read_is_answered_from_its_tail_and_leaves_the_message_in_progress_alone() {
    let mut bench = Bench::new(9);
    bench.ask(read(0, range(0, 2 * MTU + 1)));
    bench.ask(send(3, OPENING, MTU));
    let tail = [
        Reply::Data(1, Opcode::READ_RESPONSE_FIRST, range(256, MTU)),
        Reply::Data(2, Opcode::READ_RESPONSE_LAST, range(512, 1)),
    ];
    assert_eq!(bench.ask(read(1, range(256, MTU + 1))), tail);
    assert_eq!(bench.ask(send(4, CLOSING, 1)), [ack(4)]);
}

#[test]
fn a_duplicate_read_of_anything_but_the_saved_range_is_dropped() {
    let mut bench = Bench::new(9);
    bench.ask(read(0, range(0, 2 * MTU)));
    for source in [range(257, MTU), range(256, MTU + 1), Reth { key: 1, ..range(256, MTU) }] {
        assert_eq!(bench.ask(read(1, source)), []);
    }
    assert_eq!(bench.ask(add(1)), []);
    assert_eq!(bench.served.effects, []);
}

#[test]
fn a_duplicate_atomic_gets_the_saved_value_or_nothing_and_never_executes() {
    let mut bench = Bench::new(0);
    (0..3).for_each(|psn| assert_eq!(bench.ask(add(psn)), [Reply::Original(psn, psn.into())]));
    assert_eq!(bench.ask(add(1)), [Reply::Original(1, 1)]);
    assert_eq!(bench.ask(add(0)), [], "only two are saved");
    assert_eq!(bench.ask(read(2, range(8, 8))), []);
    assert_eq!(bench.served.effects, [Added; 3]);
}

#[test]
fn more_reads_and_atomics_than_the_depth_are_refused_after_the_others_are_answered() {
    let mut bench = Bench::new(0);
    bench.offer(add(0)).unwrap();
    bench.offer(read(1, range(0, 1))).unwrap();
    assert_eq!(bench.offer(add(2)), Err(Nak::InvalidRequest));
    let data = Reply::Data(1, Opcode::READ_RESPONSE_ONLY, range(0, 1));
    assert_eq!(bench.replies(), [Reply::Original(0, 0), data, nak(2, Nak::InvalidRequest)]);
    assert_eq!(bench.served.word, 1);
}

#[test]
fn opcodes_out_of_order_are_invalid() {
    let whole = range(0, 3 * MTU);
    for position in [MIDDLE, CLOSING] {
        assert_ends_invalid(&[send(0, position, MTU)]);
        assert_ends_invalid(&[write(0, position, MTU, whole)]);
        assert_ends_invalid(&[send(0, OPENING, MTU), write(1, position, MTU, whole)]);
        assert_ends_invalid(&[write(0, OPENING, MTU, whole), send(1, position, MTU)]);
    }
    let (only, opening) = (write(1, ONLY, 1, range(0, 1)), write(1, OPENING, MTU, whole));
    for intruder in [send(1, OPENING, MTU), send(1, ONLY, 1), only, opening, read(1, whole), add(1)]
    {
        assert_ends_invalid(&[send(0, OPENING, MTU), intruder]);
        assert_ends_invalid(&[write(0, OPENING, MTU, whole), intruder]);
    }
    assert_ends_invalid(&[(packet(Opcode(0x17), FIRST, |headers| headers), 0)]);
}

#[test]
fn wrong_lengths_and_misaligned_atomics_are_invalid() {
    assert_ends_invalid(&[send(0, OPENING, MTU - 1)]);
    assert_ends_invalid(&[send(0, ONLY, MTU + 1)]);
    assert_ends_invalid(&[send(0, OPENING, MTU), send(1, MIDDLE, MTU + 1)]);
    assert_ends_invalid(&[send(0, OPENING, MTU), send(1, CLOSING, 0)]);
    assert_ends_invalid(&[write(0, OPENING, MTU, range(0, MTU))]);
    for total in [MTU + 7, MTU + 9] {
        let whole = range(0, total);
        assert_ends_invalid(&[write(0, OPENING, MTU, whole), write(1, CLOSING, 8, whole)]);
    }
    assert_ends_invalid(&[read(0, range(0, 16 * MTU + 1))]);
    assert_ends_invalid(&[(read(0, range(0, 1)).0, 4)]);
    assert_ends_invalid(&[(fetch_add(FIRST, 4), 0)]);
    let endless = (0..17).map(|psn| send(psn, Position { first: psn == 0, ..MIDDLE }, MTU));
    assert_ends_invalid(&endless.collect::<Vec<_>>());
}

#[test]
fn a_wrong_key_is_refused_before_anything_is_written() {
    let whole = Reth { key: 1, ..range(0, 2 * MTU) };
    for request in [write(0, OPENING, MTU, whole), read(0, whole)] {
        let mut bench = Bench::new(0);
        assert_eq!(bench.offer(request), Err(Nak::RemoteAccess));
        assert_eq!(bench.replies(), [nak(0, Nak::RemoteAccess)]);
        assert_eq!(bench.served.effects, []);
    }
}

#[test]
fn a_send_with_no_receive_gets_an_rnr_nak_each_time_and_what_follows_it_nothing() {
    let mut bench = Bench::new(0);
    for _ in 0..2 {
        assert_eq!(bench.ask(send(0, OPENING, MTU)), [not_ready(0)]);
        assert_eq!(bench.ask(send(1, CLOSING, 1)), []);
    }
    assert_eq!(bench.served.counters.out_of_buffer, 2);
    bench.served.receives = 1;
    assert_eq!(bench.ask(send(0, OPENING, MTU)), [ack(0)]);
}

#[test]
fn a_write_with_an_immediate_needs_its_receive_only_at_its_last_packet() {
    let mut bench = Bench::new(0);
    let whole = range(0, MTU + 4);
    let last = write(1, Position { immediate: true, ..CLOSING }, 4, whole);
    assert_eq!(bench.ask(write(0, OPENING, MTU, whole)), [ack(0)]);
    assert_eq!(bench.ask(last), [not_ready(1)]);
    bench.served.receives = 1;
    assert_eq!(bench.ask(last), [ack(1)]);
    let announced = Received { len: MTU + 4, immediate: Some(7) };
    assert_eq!(bench.served.effects, [Wrote { address: 0 }, Wrote { address: 256 }, announced]);
}

#[test]
fn a_read_that_loses_its_memory_ends_with_a_nak_at_that_response() {
    let mut bench = Bench::new(0);
    bench.offer(read(0, range(0, 3 * MTU))).unwrap();
    bench.responder.response_sent();
    bench.responder.fail_read(FIRST + 1);
    assert_eq!(bench.replies(), [nak(1, Nak::RemoteAccess)]);
}
