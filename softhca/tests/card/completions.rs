//! Completion queues: who owns an entry, when they overrun, and where a payload lies.

use mlx5::command::opcode::{TO_ERR_QP, TO_RST_QP};
use mlx5::cqe::{cqe64, format, roce_type, syndrome::*};
use mlx5::event::event_type;
use mlx5::qp::{cs_res, qpc, state};
use mlx5::wqe::opcode::*;
use softhca::Options;

use crate::host::*;

#[track_caller]
fn assert_overruns(host: &mut Host, qp: Qp) {
    host.until(|host| host.events_of(event_type::WQ_CATAS_ERROR).pop());
    assert_eq!(host.events_of(event_type::CQ_ERROR).len(), 1);
    assert_eq!((host.violations(), host.state(qp)), (vec![OVERRUN], state::ERR));
}

/// Has a failed QP flush a ring of sends, which is the quickest way to fill its CQ.
fn flush_a_ring(host: &mut Host, qp: &mut Qp) {
    qp.sent += SEND_BLOCKS - 1;
    host.post_wqe(qp, NOP, 0, &[]);
    host.bus.step();
    qp.completed += SEND_BLOCKS;
}

#[test]
fn not_presetting_a_cq_shows_completions_that_never_happened() {
    let mut host = Host::ready(Options::default());
    let mut qp = host.fresh_qp();
    assert_eq!((host.poll_cq(&mut qp), host.violations()), (None, vec![]));
    let (input, entries) = host.cq_input();
    host.memory.write(entries + u64::from(CQES - 1) * cqe64::LEN as u64, &[0; cqe64::LEN]);
    host.run(&input).unwrap();
    assert_eq!(
        host.violations(),
        ["a new CQ's entries must be marked invalid, or as the device's"]
    );
    assert_eq!(host.poll_cq(&mut Qp { entries, completed: CQES - 1, ..qp }), Some(0));
}

#[test]
fn not_publishing_the_consumer_index_overruns_a_cq_that_has_been_read() {
    let mut host = Host::ready(Options::default());
    let mut qp = host.connect(0, keep).sender;
    (0..3 * CQES).for_each(|_| assert_eq!(host.request(&mut qp, NOP, &[]), 0));
    for _ in 0..CQES {
        host.post_wqe(&mut qp, NOP, SIGNALLED, &[]);
        assert_eq!(host.until(|host| host.poll_cq(&mut qp)), 0);
    }
    host.assert_clean();
    host.post_wqe(&mut qp, NOP, SIGNALLED, &[]);
    assert_overruns(&mut host, qp);
    assert_eq!(host.poll_cq(&mut qp), None);
}

#[test]
fn the_consumer_index_wraps_at_24_bits_and_one_cut_to_16_overruns() {
    let mut host = Host::ready(Options::default());
    let mut qp = host.fresh_qp();
    host.on_qp(TO_ERR_QP, qp).unwrap();
    while qp.completed < (1 << 24) + (1 << 16) {
        host.record_consumed(&qp, qp.completed);
        flush_a_ring(&mut host, &mut qp);
    }
    host.record_consumed(&qp, qp.completed);
    assert_eq!(host.request(&mut qp, NOP, &[]), WR_FLUSH_ERR);
    host.assert_clean();
    for _ in 0..3 {
        host.record_consumed(&qp, qp.completed & 0xffff);
        flush_a_ring(&mut host, &mut qp);
    }
    host.until(|host| host.events_of(event_type::CQ_ERROR).pop());
    assert_eq!(host.violations(), [OVERRUN]);
}

#[test]
fn a_cq_with_no_room_for_the_unsignalled_wqes_overruns_in_a_flush() {
    for extra in [0, 1] {
        let mut host = Host::ready(Options::default());
        let mut qp = host.connect(0, keep).sender;
        // The peer has no receives, so the sends stay in their ring.
        (0..SEND_BLOCKS).for_each(|_| host.post_wqe(&mut qp, SEND, 0, &[]));
        (0..CQES - SEND_BLOCKS + extra).for_each(|_| host.post_receive(&mut qp, &terminator()));
        host.assert_completes(&mut qp, &[]);
        host.on_qp(TO_ERR_QP, qp).unwrap();
        (0..CQES).for_each(|_| assert_eq!(host.until(|host| host.poll_cq(&mut qp)), WR_FLUSH_ERR));
        if extra == 0 {
            host.assert_completes(&mut qp, &[]);
            host.assert_clean();
        } else {
            host.until(|host| host.events_of(event_type::CQ_ERROR).pop());
            assert_eq!(host.violations(), [OVERRUN]);
        }
    }
}

#[test]
fn a_reset_leaves_old_cqes_that_pass_for_those_of_new_wqes() {
    let mut host = Host::ready(Options::default());
    for (cleans, completions) in [(true, &[(0, 0)][..]), (false, &[(0, WR_FLUSH_ERR), (0, 0)])] {
        let Path { mut sender, mut receiver, .. } = host.connect(0, keep);
        host.post_wqe(&mut sender, SEND, 0, &[]);
        host.on_qp(TO_ERR_QP, sender).unwrap();
        host.settle();
        host.reset_qp(&mut sender);
        host.reset_qp(&mut receiver);
        while cleans && host.poll_cq(&mut sender).is_some() {}
        host.join(sender, receiver, 0, keep);
        host.post_wqe(&mut sender, NOP, SIGNALLED, &[]);
        host.assert_completes(&mut sender, completions);
    }
    host.assert_clean();
}

#[test]
fn keeping_the_record_across_a_reset_hands_the_card_an_old_receive() {
    let mut host = Host::ready(Options::default());
    let mut path = host.connect(0, keep);
    assert_eq!((host.send(&mut path, 8), host.completion(&mut path.receiver)), (0, 0));
    host.reset_qp(&mut path.sender);
    host.on_qp(TO_RST_QP, path.receiver).unwrap();
    host.join(path.sender, path.receiver, 0, keep);
    assert_eq!(
        host.violations(),
        ["a QP must leave the reset state with its doorbell record at zero"]
    );
    assert_eq!(host.request(&mut path.sender, SEND, &inline(&[1])), 0);
    assert_eq!(host.memory.read(path.target, 2), [1, 0x77]);
}

#[test]
fn a_payload_that_lands_in_the_cqe_leaves_the_posted_buffer_unwritten() {
    let mut host = Host::ready(Options::default());
    let mut path = host.connect_to(set(&[(qpc::CS_RES, cs_res::UP_TO_32B)]));
    assert_eq!(host.send(&mut path, 32), 0);
    let entry = host.cqe(&mut path.receiver);
    assert_eq!((cqe64::FORMAT.get(&entry), cqe64::BYTE_CNT.get(&entry)), (format::SCATTER_32, 32));
    assert_eq!(entry[..32], [0x77; 32]);
    assert_eq!(host.memory.read(path.target, 32), [0; 32]);

    assert_eq!(host.send(&mut path, 33), 0);
    assert_eq!(cqe64::FORMAT.get(&host.cqe(&mut path.receiver)), 0);
    assert_eq!(host.memory.read(path.target, 33), [0x77; 33]);

    let short = path.target(0, 7);
    host.post_receive(&mut path.receiver, &short);
    host.post_wqe(&mut path.sender, SEND, 0, &inline(&[1; 8]));
    assert_eq!(host.completion(&mut path.receiver), LOCAL_LENGTH_ERR);
}

#[test]
fn the_first_20_bytes_before_an_ipv4_datagram_pass_for_ipv6() {
    let mut host = Host::ready(Options::default());
    let mut path = host.datagram_path();
    host.expect(&mut path);
    let datagram = host.datagram(path.receiver, &inline(b"hello"));
    assert_eq!(host.request(&mut path.sender, SEND, &datagram), 0);
    let entry = host.cqe(&mut path.receiver);
    let fields =
        [cqe64::ROCE_TYPE, cqe64::BYTE_CNT, cqe64::SOURCE_QPN].map(|field| field.get(&entry));
    assert_eq!(fields, [roce_type::IPV4, 45, path.sender.number]);
    let buffer = host.memory.read(path.target, 45);
    assert_eq!((buffer[20], &buffer[32..36], &buffer[40..]), (0x45, &GID[12..], &b"hello"[..]));
    assert_eq!(buffer[0] >> 4, 6);
}
