//! What a WQE holds, and where it lies in its ring.

use mlx5::cqe::{cqe64, syndrome::*};
use mlx5::wqe::{control, opcode::*};
use softhca::Options;

use crate::host::*;

fn counting(len: u8) -> Vec<u8> {
    (1..=len).collect()
}

#[test]
fn an_empty_data_segment_in_a_send_means_2_gib() {
    let mut host = Host::ready(Options::default());
    let mut path = host.connect(0, keep);
    host.expect(&mut path);
    assert_eq!(host.request(&mut path.sender, SEND, &[]), 0);
    assert_eq!(cqe64::BYTE_CNT.get(&host.cqe(&mut path.receiver)), 0);
    assert_eq!(host.send(&mut path, 0), LOCAL_LENGTH_ERR);
}

#[test]
fn a_read_or_write_of_no_bytes_has_no_data_segment_and_needs_no_key() {
    let mut host = Host::ready(Options::default());
    for opcode in [RDMA_READ, RDMA_WRITE] {
        let mut path = host.connect_open();
        assert_eq!(host.request(&mut path.sender, opcode, &remote(0, 0)), 0);
        let empty = path.transfer(0);
        assert_eq!(host.request(&mut path.sender, opcode, &empty), LOCAL_LENGTH_ERR);
    }
}

#[test]
fn an_empty_data_segment_in_a_receive_swallows_the_message() {
    let mut host = Host::ready(Options::default());
    for (has_empty, landed) in [(false, [0, 1]), (true, [1, 0])] {
        let mut path = host.connect_wide();
        let empty = if has_empty { path.target(0, 0) } else { Vec::new() };
        let segments = [empty, path.target(1, 1), terminator()].concat();
        host.post_receive(&mut path.receiver, &segments);
        assert_eq!(host.request(&mut path.sender, SEND, &inline(&[1])), 0);
        assert_eq!(host.memory.read(path.target, 2), landed);
    }
}

#[test]
fn omitting_the_terminator_lets_a_long_message_into_the_last_laps_buffer() {
    let mut host = Host::ready(Options::default());
    for (end, syndrome, stale) in
        [(terminator(), LOCAL_LENGTH_ERR, [0, 0]), (Vec::new(), 0, [3, 4])]
    {
        let mut path = host.connect_wide();
        let two = [path.target(0, 2), path.target(100, 2), terminator()].concat();
        for _ in 0..PAGE / path.receiver.receive_stride {
            host.post_receive(&mut path.receiver, &two);
            assert_eq!(host.request(&mut path.sender, SEND, &[]), 0);
            assert_eq!(host.completion(&mut path.receiver), 0);
        }
        let one = [path.target(0, 2), end].concat();
        host.post_receive(&mut path.receiver, &one);
        host.post_wqe(&mut path.sender, SEND, 0, &inline(&counting(4)));
        assert_eq!(host.completion(&mut path.receiver), syndrome);
        assert_eq!(host.memory.read(path.target + 100, 2), stale);
    }
}

#[test]
fn a_message_of_many_packets_is_gathered_and_scattered_across_segments() {
    let mut host = Host::ready(Options::default());
    let mut path = host.connect_wide();
    let mut message = vec![0; 3000];
    fastrand::Rng::with_seed(1).fill(&mut message);
    host.memory.write(path.source, &message);
    let pieces = [(3000, 1), (1900, 1023), (0, 1500), (3500, 500)];
    let segments = pieces.map(|(offset, len)| path.target(offset, len)).concat();
    host.post_receive(&mut path.receiver, &segments);
    let rest = segment(path.key, path.source + 1100, 1900);
    let segments = [path.source(1000), inline(&message[1000..1100]), rest].concat();
    assert_eq!(host.request(&mut path.sender, SEND, &segments), 0);
    assert_eq!(cqe64::BYTE_CNT.get(&host.cqe(&mut path.receiver)), 3000);
    let landed = pieces.map(|(offset, len)| host.memory.read(path.target + offset, len as usize));
    message.resize(3024, 0);
    assert_eq!(landed.concat(), message);
}

#[test]
fn counting_wqes_instead_of_blocks_is_caught_after_the_first_long_one() {
    for (index, syndrome, rules) in [(2u32, 0, &[][..]), (1, LOCAL_QP_OP_ERR, &[MALFORMED])] {
        let mut host = Host::ready(Options::default());
        let mut path = host.connect(0, keep);
        host.expect(&mut path);
        assert_eq!(host.request(&mut path.sender, SEND, &inline(&counting(100))), 0);
        let mut wqe = path.sender.wqe(NOP, SIGNALLED, &[]);
        control::INDEX.set(&mut wqe, index);
        host.submit(&mut path.sender, &wqe);
        assert_eq!(host.completion(&mut path.sender), syndrome);
        assert_eq!(host.violations(), rules);
    }
}

#[test]
fn a_record_that_counts_wqes_leaves_the_last_one_uncovered() {
    let mut host = Host::ready(Options::default());
    let mut path = host.connect(0, keep);
    host.expect(&mut path);
    host.post_wqe(&mut path.sender, SEND, SIGNALLED, &inline(&counting(100)));
    host.assert_completes(&mut path.sender, &[(0, 0)]);
    host.post_wqe(&mut path.sender, NOP, SIGNALLED, &[]);
    host.record_sends(&path.sender, 2);
    host.assert_completes(&mut path.sender, &[]);
    assert_eq!(host.violations(), [UNCOVERED]);
}

#[test]
fn both_queues_wrap_at_16_bits_and_a_counter_that_carries_on_is_caught() {
    let mut host = Host::ready(Options::default());
    let mut path = host.connect(0, keep);
    for count in 0..(1 << 16) + 3 {
        assert_eq!(host.send(&mut path, 1), 0);
        assert_eq!(cqe64::WQE_COUNTER.get(&host.cqe(&mut path.receiver)), count & 0xffff);
    }
    host.assert_clean();
    let mut wqe = path.sender.wqe(NOP, SIGNALLED, &[]);
    wqe[..4].copy_from_slice(&(path.sender.sent << 8 | u32::from(NOP)).to_be_bytes());
    host.submit(&mut path.sender, &wqe);
    host.assert_completes(&mut path.sender, &[(3, LOCAL_QP_OP_ERR)]);
    assert_eq!(host.violations(), [MALFORMED]);
}

#[test]
fn copying_inline_data_past_the_rings_end_sends_what_lies_at_its_start() {
    let mut host = Host::ready(Options::default());
    for wraps in [true, false] {
        let mut path = host.connect(0, keep);
        (1..SEND_BLOCKS).for_each(|_| assert_eq!(host.request(&mut path.sender, NOP, &[]), 0));
        host.expect(&mut path);
        let wqe = path.sender.wqe(SEND, SIGNALLED, &inline(&counting(100)));
        let mut expected = counting(100);
        if wraps {
            host.place(&mut path.sender, &wqe);
        } else {
            host.memory.write(path.sender.block(), &wqe);
            expected[44..].copy_from_slice(&host.memory.read(path.sender.send_queue, 56));
        }
        host.record_sends(&path.sender, SEND_BLOCKS + 1);
        host.ring(&path.sender, &wqe);
        assert_eq!(host.completion(&mut path.receiver), 0);
        assert_eq!(host.memory.read(path.target, 100), expected);
    }
}
