use Fate::{Ends, Replay, Rewrite};
use Opcode::{FetchAdd, Read, Send, Write, WriteWithImmediate};

use super::*;

/// Just below the wrap of both a PSN and a count of receives.
const FIRST_PSN: u64 = (5 << 24) - 2;
const DELIVERED: u32 = u32::MAX;
const SUCCESS: Fate = Ends(Status::Success);
const UNKNOWN: Fate = Ends(Status::Unknown);

fn posted(shapes: &[(Opcode, u64)]) -> Vec<Posted> {
    let mut next = FIRST_PSN;
    let post = |&(opcode, packets): &(Opcode, u64)| {
        next += packets;
        Posted { opcode, psns: next - packets..next, failure: None }
    };
    shapes.iter().map(post).collect()
}

fn report(packets: Option<u64>, received: u32) -> Report {
    let expected_psn = packets.map(|packets| (FIRST_PSN + packets) as u32 & 0xff_ffff);
    Report { expected_psn, received: Some(DELIVERED.wrapping_add(received)), ..Report::default() }
}

fn fates_with(
    requests: &[Posted],
    report: Report,
    repeatable_writes: bool,
) -> Result<Vec<Fate>, Contradiction> {
    let next_psn = requests.last().map_or(FIRST_PSN, |last| last.psns.end);
    cut(&Pending { requests, next_psn, delivered: DELIVERED, repeatable_writes }, &report)
}

fn fates(requests: &[Posted], report: Report) -> Vec<Fate> {
    fates_with(requests, report, false).unwrap()
}

#[test]
fn what_executed_is_never_sent_again_unless_it_is_a_read() {
    let requests = posted(&[(Send, 1), (Read, 2), (FetchAdd, 1), (Write, 3), (Send, 2)]);
    let lost = Ends(Status::ResultLost);
    assert_eq!(fates(&requests, report(Some(0), 0)), [Replay; 5]);
    assert_eq!(fates(&requests, report(Some(4), 1)), [SUCCESS, Replay, lost, Replay, Replay]);
    assert_eq!(fates(&requests, report(Some(6), 1)), [SUCCESS, Replay, lost, Rewrite, Replay]);
    assert_eq!(fates(&requests, report(Some(8), 1)), [SUCCESS, Replay, lost, SUCCESS, Replay]);
    assert_eq!(fates(&requests, report(Some(9), 2)), [SUCCESS, Replay, lost, SUCCESS, SUCCESS]);
}

#[test]
fn a_report_that_cannot_be_true_is_a_contradiction() {
    let requests = posted(&[(Send, 1), (Write, 1)]);
    let before_the_oldest = Report { expected_psn: Some(FIRST_PSN as u32 - 1), ..report(None, 0) };
    for wrong in [
        report(Some(3), 1),
        report(Some(1), 0),
        report(Some(0), 1),
        report(None, 2),
        before_the_oldest,
    ] {
        assert_eq!(fates_with(&requests, wrong, false), Err(Contradiction), "{wrong:?}");
    }
    assert_eq!(fates(&[], report(Some(0), 0)), []);
}

#[test]
fn only_a_read_can_be_both_refused_and_executed() {
    for (opcode, fate) in [
        (Write, Err(Contradiction)),
        (FetchAdd, Err(Contradiction)),
        (Read, Ok(Ends(Status::RemoteAccess))),
    ] {
        let mut requests = posted(&[(opcode, 1)]);
        requests[0].failure = Some(Status::RemoteAccess);
        assert_eq!(fates_with(&requests, report(Some(1), 0), false).map(|fates| fates[0]), fate);
    }
}

#[test]
fn poison_fails_whether_its_nak_arrived_or_not() {
    let mut requests = posted(&[(Send, 1), (Write, 2), (Send, 1)]);
    let refused = [SUCCESS, Ends(Status::RemoteAccess), Replay];
    assert_eq!(
        fates(&requests, Report { refusal: Some(Refusal::Access), ..report(Some(1), 1) }),
        refused
    );
    requests[1].failure = Some(Status::RemoteAccess);
    assert_eq!(fates(&requests, report(Some(1), 1)), refused);
    requests[1].failure = Some(Status::RetriesExceeded);
    assert_eq!(fates(&requests, report(Some(1), 1)), [SUCCESS, Replay, Replay]);
}

#[test]
fn a_refusal_that_may_be_an_earlier_reads_blames_nobody() {
    let requests = posted(&[(Read, 4), (Write, 1)]);
    assert_eq!(
        fates(&requests, Report { refusal: Some(Refusal::Access), ..report(Some(4), 0) }),
        [Replay; 2]
    );
}

#[test]
fn an_atomic_with_a_bad_buffer_may_have_executed() {
    let mut requests = posted(&[(FetchAdd, 1)]);
    requests[0].failure = Some(Status::LocalProtection);
    assert_eq!(fates(&requests, report(Some(1), 0)), [Ends(Status::ResultLost)]);
    assert_eq!(fates(&requests, report(Some(0), 0)), [Ends(Status::LocalProtection)]);
    assert_eq!(fates(&requests, report(None, 0)), [UNKNOWN]);
}

#[test]
fn a_count_alone_leaves_only_the_writes_and_atomics_between_two_messages_unknown() {
    let shapes = [
        (Write, 1),
        (Send, 1),
        (Write, 1),
        (Read, 1),
        (FetchAdd, 1),
        (WriteWithImmediate, 2),
        (Write, 1),
    ];
    let requests = posted(&shapes);
    assert_eq!(
        fates(&requests, report(None, 1)),
        [SUCCESS, SUCCESS, UNKNOWN, Replay, UNKNOWN, Rewrite, Replay]
    );
    assert_eq!(
        fates_with(&requests, report(None, 1), true).unwrap()[2..5],
        [Rewrite, Replay, UNKNOWN]
    );
}

#[test]
fn with_no_evidence_only_reads_are_sent_again() {
    let requests = posted(&[(Send, 1), (Read, 1), (Write, 1)]);
    assert_eq!(fates_with(&requests, Report::default(), true).unwrap(), [UNKNOWN, Replay, UNKNOWN]);
}
