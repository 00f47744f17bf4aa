//! How objects depend on each other, and on the engines.

use mlx5::command::{opcode, status};
use mlx5::firmware::more_query_q_counter_in;
use mlx5::object::*;
use mlx5::qp::{ads, create_qp_out, qpc};
use pci::Function;
use softhca::Options;

use crate::host::{Bus, Host, PAGE, input, keep, on_path, set};

/// Moves the host to a new UAR, and answers the shard that serves it.
fn move_to_new_uar(host: &mut Host) -> u32 {
    host.uar = host.alloc_uar();
    host.bus.adopt(host.uar as usize * PAGE);
    let qp = host.create_qp(keep).unwrap();
    host.destroy_qp_and_cq(qp);
    qp.number >> 16
}

fn timeouts(host: &mut Host, set: u32, clear: bool) -> u32 {
    let values =
        [(query_q_counter_in::COUNTER_SET_ID, set), (more_query_q_counter_in::CLEAR, clear.into())];
    let input = input(opcode::QUERY_Q_COUNTER, query_q_counter_in::LEN, &values);
    query_q_counter_out::LOCAL_ACK_TIMEOUT_ERR
        .get(&host.query(&input, query_q_counter_out::LEN).unwrap())
}

#[test]
fn an_object_in_use_cannot_be_destroyed_nor_any_destroyed_twice() {
    let mut host = Host::ready(Options::default());
    let counters =
        alloc_q_counter_out::COUNTER_SET_ID.get(&host.short(opcode::ALLOC_Q_COUNTER, &[]).unwrap());
    let qp = host.create_qp(keep).unwrap();
    host.rst2init(qp, set(&[(qpc::COUNTER_SET_ID, counters)])).unwrap();
    let dependencies = [
        (opcode::DEALLOC_Q_COUNTER, dealloc_q_counter_in::COUNTER_SET_ID, counters),
        (opcode::DEALLOC_PD, dealloc_pd_in::PD, host.domain),
        (opcode::DESTROY_CQ, destroy_cq_in::CQN, qp.cq),
        (opcode::DESTROY_EQ, mlx5::event::destroy_eq_in::EQ_NUMBER, host.eq.number),
        (opcode::DEALLOC_UAR, dealloc_uar_in::UAR, host.uar),
    ];
    for (code, field, number) in dependencies {
        let result = host.short(code, &[(field, number)]);
        host.assert_refused(result, status::BAD_RES_STATE_ERR, "in use");
    }
    host.on_qp(opcode::DESTROY_QP, qp).unwrap();
    for (code, field, number) in dependencies {
        host.short(code, &[(field, number)]).unwrap();
        let again = host.short(code, &[(field, number)]);
        host.assert_refused(again, status::BAD_RES_ERR, "there is no");
    }
}

#[test]
fn a_key_keeps_its_pd() {
    let mut host = Host::ready(Options::default());
    host.create_key(host.memory.iova, 8, keep).unwrap();
    let result = host.short(opcode::DEALLOC_PD, &[(dealloc_pd_in::PD, host.domain)]);
    host.assert_refused(result, status::BAD_RES_STATE_ERR, "in use");
}

#[test]
fn a_field_left_at_zero_names_no_object() {
    let mut host = Host::ready(Options::default());
    for field in [qpc::PD, qpc::UAR_PAGE, qpc::CQN_SND, qpc::CQN_RCV] {
        let result = host.create_qp(set(&[(field, 0)]));
        host.assert_refused(result, status::BAD_RES_ERR, "there is no");
    }
    let result = host.create_cq(set(&[(cqc::C_EQN_OR_APU_ELEMENT, 0)]));
    host.assert_refused(result, status::BAD_RES_ERR, "no EQ");
}

#[test]
fn a_queue_needs_a_uar_that_has_been_adopted_once() {
    let mut host = Host::ready(Options::default());
    let (first_cq, _) = host.create_cq(keep).unwrap();
    host.uar = host.alloc_uar();
    let unserved = host.create_cq(keep);
    host.assert_refused(unserved, status::BAD_RES_STATE_ERR, "nobody has adopted");
    host.bus.adopt(host.uar as usize * PAGE);
    assert!(host.card().adopt(host.uar as usize * PAGE).is_err());
    let astride = host.create_qp(set(&[(qpc::CQN_SND, first_cq)]));
    host.assert_refused(astride, status::BAD_PARAM_ERR, "another poller");
}

#[test]
fn a_shard_number_is_reused_once_its_uar_and_its_engine_are_gone() {
    let mut host = Host::ready(Options::default());
    assert_eq!(move_to_new_uar(&mut host), 1);
    host.short(opcode::DEALLOC_UAR, &[(dealloc_uar_in::UAR, host.uar)]).unwrap();
    assert_eq!(move_to_new_uar(&mut host), 2);
    host.bus.engines.remove(1);
    assert_eq!(move_to_new_uar(&mut host), 1);
}

#[test]
fn the_queues_of_a_dropped_engine_can_still_be_destroyed() {
    let mut host = Host::ready(Options::default());
    let qp = host.fresh_qp();
    host.bus.engines.clear();
    let result = host.init2rtr(qp, qp, 0, keep);
    host.assert_refused(result, status::INT_ERR, "dropped");
    host.on_qp(opcode::TO_RST_QP, qp).unwrap();
    host.destroy_qp_and_cq(qp);
    host.close();
}

#[test]
fn a_counter_set_sums_its_engines_and_asks_no_other() {
    let mut host = Host::ready(Options::default());
    let counters =
        alloc_q_counter_out::COUNTER_SET_ID.get(&host.short(opcode::ALLOC_Q_COUNTER, &[]).unwrap());
    let mut totals = Vec::new();
    for _ in 0..2 {
        move_to_new_uar(&mut host);
        let mut path = host.connect(0, keep);
        host.on_qp(opcode::TO_RST_QP, path.sender).unwrap();
        host.on_qp(opcode::TO_RST_QP, path.receiver).unwrap();
        host.rst2init(path.sender, set(&[(qpc::COUNTER_SET_ID, counters)])).unwrap();
        host.init2rtr(path.sender, path.receiver, 0, keep).unwrap();
        host.rtr2rts(path.sender, on_path(&[(ads::ACK_TIMEOUT, 8)])).unwrap();
        assert_ne!(host.send(&mut path, 8), 0);
        totals.push(timeouts(&mut host, counters, false));
    }
    assert!(totals[0] > 0 && totals[1] == 2 * totals[0], "{totals:?}");

    let _idle = host.bus.engines.remove(0);
    assert_eq!(timeouts(&mut host, counters, true), totals[1]);
    assert_eq!(timeouts(&mut host, counters, false), 0);
}

#[test]
fn ten_thousand_qps_get_dense_numbers_and_few_pages() {
    let mut host = Host::ready(Options::default());
    let (input, mut qp) = host.qp_input();
    for number in 2..10_002 {
        assert_eq!(create_qp_out::QPN.get(&host.run(&input).unwrap()), number);
    }
    assert!(host.lent.len() * PAGE < 6 << 20);

    for number in [5000, 7] {
        qp.number = number;
        host.on_qp(opcode::DESTROY_QP, qp).unwrap();
    }
    assert_eq!(create_qp_out::QPN.get(&host.run(&input).unwrap()), 7);
    host.assert_clean();
}
