//! Requests that fail: their syndromes, their order, and what is flushed behind them.

use mlx5::command::opcode::SQERR2RTS_QP;
use mlx5::cqe::syndrome::*;
use mlx5::port::{modify_nic_vport_field_select as select, nic_vport_context};
use mlx5::qp::{ads, atomic_mode, optional, qpc, state};
use mlx5::wqe::opcode::*;
use softhca::{Failure, Options};

use crate::host::*;

const FLUSHED: u8 = WR_FLUSH_ERR;

/// Posts two good requests, the bad one and two more, of which only the first is signalled.
/// Answers the receiver's state.
#[track_caller]
fn assert_fails_in_order(
    host: &mut Host,
    path: &mut Path,
    opcode: u8,
    segments: &[u8],
    syndrome: u8,
) -> u32 {
    let (read, write) = (path.transfer(3000), path.transfer(8));
    let qp = &mut path.sender;
    host.post_receive(qp, &terminator());
    host.post_wqe(qp, RDMA_READ, SIGNALLED, &read);
    host.post_wqe(qp, RDMA_WRITE, 0, &write);
    host.post_wqe(qp, opcode, 0, segments);
    host.post_wqe(qp, NOP, 0, &[]);
    host.post_wqe(qp, SEND, 0, &[]);
    host.assert_completes(qp, &[(0, 0), (2, syndrome), (3, FLUSHED), (0, FLUSHED), (4, FLUSHED)]);
    host.post_wqe(qp, RDMA_WRITE, 0, &write);
    host.assert_completes(qp, &[(5, FLUSHED)]);
    host.post_receive(qp, &terminator());
    host.assert_completes(qp, &[(1, FLUSHED)]);
    assert_eq!(host.state(*qp), state::ERR);
    host.state(path.receiver)
}

#[test]
fn a_local_fault_waits_for_earlier_requests_and_leaves_the_peer_alone() {
    type Segments = fn(&Path) -> Vec<u8>;
    fn stranger(path: &Path) -> Vec<u8> {
        segment(path.key ^ 1, path.source, 8)
    }
    let cases: [(u8, Segments, u8); 12] = [
        (SEND, stranger, LOCAL_PROT_ERR),
        (SEND_IMM, stranger, LOCAL_PROT_ERR),
        (SEND, |path| [path.source(8), stranger(path)].concat(), LOCAL_PROT_ERR),
        (SEND, |path| path.target(2000, 3000), LOCAL_PROT_ERR),
        (
            RDMA_WRITE,
            |path| [remote(path.key, path.target), stranger(path)].concat(),
            LOCAL_PROT_ERR,
        ),
        (
            RDMA_READ,
            |path| [remote(path.key, path.target), stranger(path)].concat(),
            LOCAL_PROT_ERR,
        ),
        (SEND, |path| path.source((1 << 30) + 1), LOCAL_LENGTH_ERR),
        (
            ATOMIC_FA,
            |path| [remote(path.key, path.target), vec![0; 16], path.source(4)].concat(),
            LOCAL_LENGTH_ERR,
        ),
        (0x7f, |_| Vec::new(), LOCAL_QP_OP_ERR),
        (RDMA_WRITE, |_| Vec::new(), LOCAL_QP_OP_ERR),
        (RDMA_READ, |path| [remote(path.key, path.target), inline(&[1])].concat(), LOCAL_QP_OP_ERR),
        (SEND, |_| inline(&[1; 13])[..16].to_vec(), LOCAL_QP_OP_ERR),
    ];
    let mut host = Host::ready(Options::default());
    for (opcode, segments, syndrome) in cases {
        let mut path = host.connect_open();
        (0..2).for_each(|_| host.expect(&mut path));
        let segments = segments(&path);
        assert_eq!(
            assert_fails_in_order(&mut host, &mut path, opcode, &segments, syndrome),
            state::RTS
        );
        let rules = if syndrome == LOCAL_QP_OP_ERR { &[MALFORMED][..] } else { &[] };
        assert_eq!(host.violations(), rules);
    }
}

#[test]
fn a_fault_in_a_receive_fails_both_ends() {
    let mut host = Host::ready(Options::default());
    for (key_flip, len, theirs, ours) in [
        (1, 3000, LOCAL_PROT_ERR, REMOTE_OP_ERR),
        (0, 2999, LOCAL_LENGTH_ERR, REMOTE_INVAL_REQ_ERR),
    ] {
        let mut path = host.connect_open();
        host.post_receive(&mut path.receiver, &segment(path.key ^ key_flip, path.target, len));
        host.expect(&mut path);
        let data = path.source(3000);
        assert_eq!(assert_fails_in_order(&mut host, &mut path, SEND, &data, ours), state::ERR);
        host.assert_completes(&mut path.receiver, &[(0, theirs), (1, FLUSHED)]);
    }
}

#[test]
fn a_wrong_remote_key_is_blamed_on_a_receive_only_with_an_immediate() {
    let mut host = Host::ready(Options::default());
    for (opcode, theirs) in
        [(RDMA_WRITE_IMM, LOCAL_ACCESS_ERR), (RDMA_WRITE, FLUSHED), (RDMA_READ, FLUSHED)]
    {
        let mut path = host.connect_open();
        host.expect(&mut path);
        let segments = [remote(path.key ^ 1, path.target), path.source(8)].concat();
        assert_eq!(
            assert_fails_in_order(&mut host, &mut path, opcode, &segments, REMOTE_ACCESS_ERR),
            state::ERR
        );
        host.assert_completes(&mut path.receiver, &[(0, theirs)]);
    }
}

#[test]
fn a_bad_datagram_stops_only_the_send_queue_until_it_is_resumed() {
    let mut host = Host::ready(Options::default());
    for (opcode, key_flip, len, syndrome) in [
        (SEND, 1, 8, LOCAL_PROT_ERR),
        (SEND, 0, 1025, LOCAL_LENGTH_ERR),
        (RDMA_WRITE, 0, 8, LOCAL_QP_OP_ERR),
    ] {
        let mut path = host.datagram_path();
        let (page, data) = (path.target(0, PAGE as u32), path.source(1024));
        let (good, back) = (host.datagram(path.receiver, &data), host.datagram(path.sender, &data));
        let bad = host.datagram(path.receiver, &segment(path.key ^ key_flip, path.source, len));
        (0..3).for_each(|_| host.expect(&mut path));
        let Path { sender, receiver, .. } = &mut path;
        host.post_receive(sender, &page);
        [(SEND, &good), (opcode, &bad), (SEND, &good)]
            .iter()
            .for_each(|(opcode, wqe)| host.post_wqe(sender, *opcode, 0, wqe));
        host.assert_completes(sender, &[(2, syndrome), (4, FLUSHED)]);
        host.assert_completes(receiver, &[(0, 0)]);
        assert_eq!(host.state(*sender), state::SQER);

        host.post_wqe(receiver, SEND, 0, &back);
        host.assert_completes(sender, &[(0, 0)]);
        assert_eq!(host.request(sender, SEND, &good), FLUSHED);
        host.modify_qp(SQERR2RTS_QP, *sender, 0, keep).unwrap();
        assert_eq!(host.request(sender, SEND, &good), 0);
        host.assert_completes(receiver, &[(1, 0)]);
    }
}

#[test]
fn no_request_changes_a_byte_outside_its_key() {
    const KEY_LEN: u64 = 5000;
    let mut host = Host::ready(Options::default());
    let rights =
        [(qpc::RRE, 1), (qpc::RWE, 1), (qpc::RAE, 1), (qpc::ATOMIC_MODE, atomic_mode::IB_SPEC)];
    let mask = optional::RRE | optional::RWE | optional::RAE;
    let mut path = host.connect(mask, set(&rights));
    let arena = host.memory.allocate(4 * PAGE);
    let start = arena + 5004;
    let key = host.create_key(start, KEY_LEN, keep).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..400 {
        let opcode = random.choice([SEND, RDMA_WRITE, RDMA_READ, ATOMIC_FA]).unwrap();
        let len = if opcode == ATOMIC_FA { 8 } else { random.choice([1, 8, 1024, 3000]).unwrap() };
        let edge = random.choice([start, start + KEY_LEN - u64::from(len)]).unwrap();
        let address = edge + random.u64(..=8) - 4;
        let (here, there) = (segment(key, address, len), remote(key, address));
        host.post_receive(&mut path.receiver, &here);
        let segments = match opcode {
            SEND => path.source(len),
            RDMA_WRITE => [there, path.source(len)].concat(),
            RDMA_READ => [remote(path.key, path.source), here].concat(),
            _ => [there, vec![1; 16], path.target(0, 8)].concat(),
        };
        let is_inside = start <= address && address + u64::from(len) <= start + KEY_LEN;
        let is_valid = is_inside && (opcode != ATOMIC_FA || address.is_multiple_of(8));
        assert_eq!(host.request(&mut path.sender, opcode, &segments) == 0, is_valid);
        for qp in [&mut path.sender, &mut path.receiver] {
            host.reset_qp(qp);
            while host.poll_cq(qp).is_some() {}
            host.record_consumed(qp, qp.completed);
        }
        host.join(path.sender, path.receiver, mask, set(&rights));
    }
    let bytes = host.memory.read(arena, 4 * PAGE);
    let mut changed =
        (arena..).zip(bytes).filter(|&(_, byte)| byte != 0).map(|(address, _)| address);
    assert_eq!((changed.next(), changed.last()), (Some(start), Some(start + KEY_LEN - 1)));
}

/// Two cards with a QP each, connected. The paths' senders are those QPs.
fn two_cards() -> [(Host, Path); 2] {
    let mut ends = [(); 2].map(|()| {
        let mut host = Host::ready(Options::default());
        let qp = host.fresh_qp();
        let path = host.path(qp, qp);
        (host, path)
    });
    let peers = [1, 0].map(|end| (ends[end].0.mac, ends[end].1.sender));
    for ((host, path), (mac, peer)) in ends.iter_mut().zip(peers) {
        host.init2rtr(path.sender, peer, optional::RRE | optional::RWE, |context| {
            set(&[(qpc::RRE, 1), (qpc::RWE, 1)])(context);
            qpc::PRIMARY_ADDRESS_PATH.of_mut(context)[ads::RMAC_47_32.offset + 2..]
                .copy_from_slice(&mac);
        })
        .unwrap();
        host.rtr2rts(path.sender, on_path(&[(ads::ACK_TIMEOUT, 12)])).unwrap();
    }
    ends
}

/// Runs a READ or WRITE from the first card to the second, and answers its syndrome.
fn across([(near, ours), (far, theirs)]: &mut [(Host, Path); 2], opcode: u8, len: u32) -> u8 {
    let segments = [remote(theirs.key, theirs.target), ours.source(len)].concat();
    near.post_wqe(&mut ours.sender, opcode, SIGNALLED, &segments);
    near.until(|near| {
        far.bus.step();
        near.poll_cq(&mut ours.sender)
    })
}

#[test]
fn a_packet_that_is_too_long_for_either_port_is_lost() {
    for (narrow, opcode) in [(0, RDMA_WRITE), (1, RDMA_WRITE), (0, RDMA_READ), (1, RDMA_READ)] {
        let mut ends = two_cards();
        assert_eq!(across(&mut ends, opcode, 1024), 0);
        ends[narrow].0.modify_vport(&[select::MTU], &[(nic_vport_context::MTU, 1000)]).unwrap();
        assert_eq!(across(&mut ends, opcode, 512), 0);
        assert_eq!(across(&mut ends, opcode, 513), TRANSPORT_RETRY_EXC_ERR);
    }
}

#[test]
fn a_peer_whose_firmware_has_died_is_silent_though_its_poller_runs() {
    let mut ends = two_cards();
    assert_eq!(across(&mut ends, RDMA_WRITE, 8), 0);
    ends[1].0.card().fail(Failure::Assert);
    assert_eq!(across(&mut ends, RDMA_WRITE, 8), TRANSPORT_RETRY_EXC_ERR);
}
