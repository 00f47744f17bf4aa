//! The order of the WQE, the record and the doorbell, and BlueFlame.

use mlx5::cqe::syndrome::*;
use mlx5::wqe::{control, opcode::*};
use softhca::{EngineOptions, Options};

use crate::host::*;

const DIFFERS: &str = "a BlueFlame copy must equal the WQE in the ring";

fn eager() -> Host {
    let engine = EngineOptions { eager_fetch: true, ..EngineOptions::default() };
    Host::ready(Options { engine, ..Options::default() })
}

fn combining(blueflame: bool) -> Host {
    let engine = EngineOptions { blueflame, ..EngineOptions::default() };
    let mut host = Host::ready(Options { engine, write_combining: true, ..Options::default() });
    host.bus.combine(host.uar as usize * PAGE);
    host
}

/// Stages a SEND that repeats `byte`, and its receive, and answers the WQE.
fn stage(host: &Host, path: &mut Path, byte: u8) -> Vec<u8> {
    host.expect(path);
    let wqe = path.sender.wqe(SEND, SIGNALLED, &inline(&[byte; 20]));
    host.stage(&mut path.sender, &wqe);
    wqe
}

#[test]
fn advancing_the_record_before_the_wqe_is_whole_runs_what_is_there() {
    for (written, syndrome, rules) in
        [(32, 0, &[][..]), (16, LOCAL_LENGTH_ERR, &[]), (0, LOCAL_QP_OP_ERR, &[MALFORMED])]
    {
        let mut host = eager();
        let mut path = host.connect(0, keep);
        host.expect(&mut path);
        let wqe = path.sender.wqe(SEND, SIGNALLED, &path.source(8));
        host.place(&mut path.sender, &wqe[..written]);
        host.record_sends(&path.sender, 1);
        host.assert_completes(&mut path.sender, &[(0, syndrome)]);
        assert_eq!(host.violations(), rules);
    }
}

#[test]
fn advancing_the_record_before_a_receive_is_written_fails_it() {
    let mut host = Host::ready(Options::default());
    let mut path = host.connect(0, keep);
    assert_eq!(host.send(&mut path, 8), 0);
    host.post_receive(&mut path.receiver, &[]);
    assert_eq!(host.request(&mut path.sender, SEND, &inline(&[1])), REMOTE_OP_ERR);
    host.assert_completes(&mut path.receiver, &[(0, 0), (1, LOCAL_PROT_ERR)]);
}

#[test]
fn a_doorbell_may_arrive_a_whole_ring_late_but_not_twice() {
    let mut host = Host::ready(Options::default());
    let mut qp = host.connect(0, keep).sender;
    let stage = |host: &mut Host, qp: &mut Qp| {
        let wqe = qp.wqe(NOP, 0, &[]);
        host.stage(qp, &wqe);
        wqe
    };
    let wqes: Vec<_> = (0..SEND_BLOCKS).map(|_| stage(&mut host, &mut qp)).collect();
    host.ring(&qp, &wqes[0]);
    host.settle();
    for _ in 0..2 {
        stage(&mut host, &mut qp);
    }
    for violations in [&[][..], &[UNCOVERED]] {
        host.ring(&qp, &wqes[1]);
        host.settle();
        assert_eq!(host.violations(), violations);
    }
}

#[test]
fn ringing_before_the_record_strands_the_wqe() {
    let mut host = Host::ready(Options::default());
    let mut qp = host.connect(0, keep).sender;
    assert_eq!(host.request(&mut qp, NOP, &[]), 0);
    let wqe = qp.wqe(NOP, SIGNALLED, &[]);
    host.place(&mut qp, &wqe);
    host.ring(&qp, &wqe);
    host.settle();
    host.record_sends(&qp, qp.sent);
    host.assert_completes(&mut qp, &[]);
    assert_eq!(host.violations(), [UNCOVERED]);
}

#[test]
fn no_doorbell_is_lost_when_the_driver_goes_right_round_the_window() {
    let mut host = Host::ready(Options::default());
    let Path { mut sender, mut receiver, .. } = host.connect(0, keep);
    host.post_wqe(&mut sender, NOP, SIGNALLED, &[]);
    let wqe = receiver.wqe(NOP, SIGNALLED, &[]);
    host.stage(&mut receiver, &wqe);
    (0..3000).for_each(|_| host.ring(&receiver, &wqe));
    host.assert_completes(&mut sender, &[(0, 0)]);
    host.assert_completes(&mut receiver, &[(0, 0)]);
    assert_eq!(host.request(&mut sender, NOP, &[]), 0);
    host.assert_clean();
}

#[test]
fn trusting_blueflame_to_replace_the_ring_copy_sends_what_the_ring_holds() {
    let mut host = combining(true);
    let mut path = host.connect(0, keep);
    for (half, in_ring, rules) in [(0, 7, &[][..]), (1, 1, &[DIFFERS])] {
        let copy = path.sender.wqe(SEND, SIGNALLED, &inline(&[7; 20]));
        stage(&host, &mut path, in_ring);
        host.bus.copy(half, &copy);
        assert_eq!(host.completion(&mut path.sender), 0);
        assert_eq!(host.memory.read(path.target, 1), [in_ring]);
        assert_eq!(host.violations(), rules);
    }
}

#[test]
fn sharing_a_register_without_sharing_its_turn_loses_a_doorbell() {
    for (second_half, completions) in [(1, &[(0, 0)][..]), (0, &[])] {
        let mut host = combining(true);
        let [mut first, mut second] = [(); 2].map(|()| host.connect(0, keep));
        let wqes = [stage(&host, &mut first, 1), stage(&host, &mut second, 2)];
        host.bus.copy(0, &wqes[0]);
        host.bus.copy(second_half, &wqes[1]);
        host.assert_completes(&mut second.sender, &[(0, 0)]);
        host.assert_completes(&mut first.sender, completions);
    }
}

#[test]
fn two_copies_that_mix_in_one_register_are_caught() {
    let mut host = combining(true);
    let [mut first, mut second] = [(); 2].map(|()| host.connect(0, keep));
    let wqes = [stage(&host, &mut first, 1), stage(&host, &mut second, 2)];
    host.bus.copy(0, &wqes[0]);
    host.bus.copy(0, &wqes[1][..32]);
    host.settle();
    assert_eq!(host.violations(), [DIFFERS]);
}

#[test]
fn a_nop_that_is_signalled_only_in_its_copy_shows_whether_blueflame_works_and_does_so_once() {
    for (blueflame, completions) in [(true, &[(0, 0)][..]), (false, &[])] {
        let mut host = combining(blueflame);
        let mut qp = host.connect(0, keep).sender;
        for count in 0..=1 << 16 {
            let mut wqe = qp.wqe(NOP, 0, &[]);
            host.stage(&mut qp, &wqe);
            control::FM_CE_SE.set(&mut wqe, if count == 0 { SIGNALLED } else { 0 });
            host.bus.copy(count % 2, &wqe);
            host.bus.step();
        }
        host.assert_completes(&mut qp, completions);
        host.assert_clean();
    }
}
