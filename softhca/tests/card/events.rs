//! Event queues.

use std::time::Duration;

use mlx5::event::{cq_error, cq_error_syndrome, eqe, event_type, qp_events};
use mlx5::object::cqc;
use mlx5::qp::qpc;
use mlx5::register::{health_buffer, health_syndrome};
use softhca::Options;

use crate::host::{Host, keep, set};

/// A host that has just made an event queue of eight entries, and drains it by hand.
fn with_empty_eq(edit: impl FnOnce(&mut [u8])) -> Host {
    let mut host = Host::ready(Options { link_delay: Duration::ZERO, ..Options::default() });
    host.serves_events = false;
    host.destroy_eq(host.eq).unwrap();
    host.eq = host.create_eq(3, edit).unwrap();
    host
}

/// Raises two events.
fn flap_link(host: &mut Host) {
    host.card().set_link(false);
    host.card().set_link(true);
    host.settle();
}

fn drain(host: &mut Host) -> usize {
    std::iter::from_fn(|| host.next_event()).count()
}

#[test]
fn owner_bits_alternate_with_each_lap_of_a_queue_that_is_acknowledged() {
    let mut host = with_empty_eq(keep);
    for _ in 0..20 {
        flap_link(&mut host);
        assert_eq!(drain(&mut host), 2);
        host.acknowledge_events(host.uar);
    }
    host.assert_clean();
}

#[test]
fn not_presetting_owner_bits_shows_events_that_never_happened() {
    assert_eq!(drain(&mut with_empty_eq(keep)), 0);
    let mut host = with_empty_eq(|entries| entries.fill(0));
    assert_eq!(host.violations(), ["an event queue's owner bits are not preset"]);
    assert_eq!(drain(&mut host), 8);
    host.acknowledge_events(host.uar);
    assert_eq!(host.violations(), ["events were acknowledged that had not been written"]);
}

#[test]
fn not_publishing_the_consumer_index_overruns_the_queue() {
    let mut host = with_empty_eq(keep);
    (0..4).for_each(|_| flap_link(&mut host));
    assert_eq!(drain(&mut host), 8);
    host.assert_clean();
    flap_link(&mut host);
    assert_eq!(drain(&mut host), 0);
    assert_eq!(host.violations(), ["an event queue overran"]);
    assert_eq!(host.health(health_buffer::SYND), health_syndrome::ASYNCHRONOUS_EQ_BUF_OVERRUN);
}

#[test]
fn acknowledging_events_through_another_uar_counts_for_nothing() {
    let mut host = with_empty_eq(keep);
    let other = host.alloc_uar();
    (0..4).for_each(|_| flap_link(&mut host));
    drain(&mut host);
    host.acknowledge_events(other);
    flap_link(&mut host);
    let rules =
        ["an event queue was rung through another UAR than its own", "an event queue overran"];
    assert_eq!(host.violations(), rules);
}

#[test]
fn a_responders_fault_becomes_an_event_that_names_the_qp() {
    let mut host = Host::ready(Options::default());
    let mut path = host.connect(mlx5::qp::optional::RWE, set(&[(qpc::RWE, 1)]));
    path.target += 1 << 20;
    assert_ne!(host.write_remote(&mut path), 0);
    let event = host.until(|host| host.events_of(event_type::WQ_ACCESS_ERROR).pop());
    assert_eq!(qp_events::QPN_RQN_SQN.get(eqe::EVENT_DATA.of(&event)), path.receiver.number);
}

#[test]
fn an_overrun_cq_becomes_an_event_that_names_it() {
    let mut host = Host::ready(Options::default());
    let (tiny, _) = host.create_cq(set(&[(cqc::LOG_CQ_SIZE, 0)])).unwrap();
    let mut path = host.connect(0, keep);
    path.receiver = host.create_qp(set(&[(qpc::CQN_RCV, tiny)])).unwrap();
    host.rst2init(path.receiver, keep).unwrap();
    // Two receives are flushed into a CQ of one entry.
    (0..2).for_each(|_| _ = host.post_send(&mut path, 8));
    host.on_qp(mlx5::command::opcode::TO_ERR_QP, path.receiver).unwrap();
    let event = host.until(|host| host.events_of(event_type::CQ_ERROR).pop());
    let data = eqe::EVENT_DATA.of(&event);
    assert_eq!(
        (cq_error::CQN.get(data), cq_error::SYNDROME.get(data)),
        (tiny, cq_error_syndrome::CQ_OVERRUN)
    );
}
