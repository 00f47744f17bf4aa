//! Bursts, signalling, full queues and slow peers.

use std::time::Duration;

use spinverbs::{
    Access, Buffer, Error, Opcode, PollerConfig, PostError, QpConfig, Queue, Request, Signalling,
    Status,
};

use crate::support::*;

fn sends(tags: std::ops::Range<u64>) -> impl Iterator<Item = Request<'static>> {
    tags.map(|tag| Request::send(b"message").tag(tag))
}

fn successes(tags: std::ops::Range<u64>) -> Vec<(u64, Opcode, Status)> {
    tags.map(|tag| (tag, Opcode::Send, Status::Success)).collect()
}

#[test]
fn a_burst_reaches_the_device_only_with_its_doorbell() {
    for setup in Setup::each() {
        let mut pair = setup.pair(&qp_config());
        let mut burst = pair.a.poller.burst(pair.a.qp).unwrap();
        sends(0..100).for_each(|request| burst.post(request).unwrap());
        assert_eq!(burst.room(), 28);
        std::mem::forget(burst);
        pair.assert_quiet();
        pair.a.post_together([]);
        assert_eq!(outcomes(&pair.at_a(100)), successes(0..100));
        assert!(pair.at_b(100).iter().all(|got| got.bytes() == b"message"));
    }
}

#[test]
fn three_refusals_in_a_burst_differ_and_hand_the_request_back() {
    for setup in Setup::each() {
        let config = QpConfig { send_depth: 3, max_gather: 2, max_inline: 8, ..qp_config() };
        let mut pair = setup.pair(&config);
        let chain = [b"a", b"b", b"c"].map(|part| pair.a.buffer(part));
        let chain = chain.into_iter().reduce(Buffer::chain).unwrap();
        let late = pair.a.buffer(b"late");

        let mut burst = pair.a.poller.burst(pair.a.qp).unwrap();
        burst.post(Request::send(b"0").tag(0)).unwrap();
        let inline = burst.post(Request::send(&[0; 9])).unwrap_err();
        burst.post(Request::send(b"1").tag(1)).unwrap();
        let gather = burst.post(Request::send(chain)).unwrap_err();
        burst.post(Request::send(b"2").tag(2)).unwrap();
        let full = burst.post(Request::send(late).tag(3)).unwrap_err();
        drop(burst);

        assert_eq!(inline.reason, PostError::InlineTooLong { len: 9, max: 8 });
        assert_eq!(gather.reason, PostError::GatherTooLong { buffers: 3, max: 2 });
        assert_eq!(full.reason, PostError::QueueFull);
        assert_eq!(outcomes(&pair.at_a(3)), successes(0..3));
        assert_eq!(pair.perform(full.returned).tag(), 3);
        let rest = gather.returned.into_buffer().unwrap().unchain().unwrap();
        drop(pair.perform(Request::send(rest)));
        let got: Vec<_> = pair.at_b(5).iter().map(|got| got.bytes().to_vec()).collect();
        assert_eq!(got, [&b"0"[..], b"1", b"2", b"late", b"bc"]);
    }
}

#[test]
fn unsignalled_requests_complete_with_the_next_that_is_reported() {
    for setup in Setup::each() {
        let mut pair = setup.pair(&QpConfig { signalling: Signalling::Every(8), ..qp_config() });
        sends(0..11).for_each(|request| pair.a.post(request));
        assert_eq!(pair.at_b(11).len(), 11);
        assert_eq!(outcomes(&pair.at_a(8)), successes(0..8));
        pair.assert_quiet();
        pair.a.post(Request::send(b"").tag(11).signalled());
        assert_eq!(outcomes(&pair.at_a(4)), successes(8..12));
    }
}

#[test]
fn a_queue_that_is_kept_full_never_stalls_whatever_its_signalling() {
    for (send_depth, interval) in [(1, 1), (2, 1), (5, 2), (128, 64)] {
        let signalling = Signalling::Every(interval);
        let mut pair = pair(&QpConfig { send_depth, signalling, ..qp_config() });
        let mut requests = sends(0..1024);
        pair.turn_until(|Pair { a, b, .. }| {
            let room = a.poller.burst(a.qp).unwrap().room();
            a.post_together(requests.by_ref().take(room));
            b.seen.clear();
            a.seen.len() == 1024
        });
        assert_eq!(outcomes(&pair.at_a(1024)), successes(0..1024));
    }
}

#[test]
fn more_reads_than_the_peer_can_serve_wait_their_turn() {
    let mut pair = pair(&qp_config());
    let window = pair.b.expose(&[0; 8], Access::ATOMIC);
    pair.a.post_together((0..128).map(|_| Request::fetch_add(window.remote().at(0), 1)));
    assert!(pair.at_a(128).iter().map(|done| done.original().unwrap()).eq(0..128));
}

#[test]
fn twice_as_many_sends_as_receives_all_arrive_and_show_in_the_counters() {
    let mut pair = pair(&QpConfig { send_depth: 512, ..qp_config() });
    let numbers: Vec<_> = (0..512u32).map(u32::to_le_bytes).collect();
    pair.a.post_together(numbers.iter().map(Request::send));
    until(|| {
        pair.a.turn();
        pair.b.poller.advance();
        pair.a.poller.counters().unwrap().unwrap().rnr_naks_received != 0
    });
    assert!(pair.at_b(512).iter().map(|got| got.bytes()).eq(&numbers));
    assert!(pair.at_a(512).iter().all(|done| done.status() == Status::Success));
    assert_ne!(pair.b.poller.counters().unwrap().unwrap().receive_not_ready, 0);
}

#[test]
fn receives_resume_when_an_empty_pool_gets_its_buffers_back() {
    let poller = PollerConfig { buffers: 0, ..Default::default() };
    let config = QpConfig { receive_depth: 4, ..qp_config() };
    let mut pair = Setup { poller, ..Setup::default() }.pair(&config);
    let _hoard: Vec<_> = std::iter::from_fn(|| pair.b.poller.buffer().ok()).collect();
    pair.a.post_together(sends(0..8));
    let held = pair.at_b(4);
    assert!(matches!(pair.b.poller.buffer(), Err(Error::NoBuffers)));
    pair.assert_quiet();
    drop(held);
    assert_eq!(outcomes(&pair.at_a(8)), successes(0..8));
}

#[test]
fn an_application_that_takes_every_buffer_it_can_leaves_pooled_receives_theirs() {
    let mut pair = pair(&QpConfig { receive_depth: 4, ..qp_config() });
    pair.a.post_together(sends(0..12));
    let (mut hoard, mut received) = (Vec::new(), 0);
    until(|| {
        hoard.extend(std::iter::from_fn(|| pair.b.poller.buffer().ok()));
        pair.a.turn();
        received += pair.b.poller.poll().into_iter().count();
        received == 12
    });
    assert_eq!(hoard.len() as u32, PollerConfig::default().buffers + qp_config().send_depth);
}

#[test]
fn a_peer_that_is_not_polling_delays_requests_without_failing_them() {
    for setup in Setup::each() {
        let ack_timeout = Duration::from_millis(8);
        let mut pair = setup.pair(&QpConfig { retries: 0, ack_timeout, ..qp_config() });
        // Before the peer has ever been polled, and again afterwards.
        for tag in 0..2 {
            pair.a.post(Request::send(b"wait").tag(tag));
            (0..3).for_each(|_| for_a_while(|| pair.a.turn()));
            assert!(pair.a.seen.is_empty());
            assert_eq!(outcomes(&pair.at_a(1)), successes(tag..tag + 1));
        }
    }
}

#[test]
fn ten_thousand_qps_that_post_before_one_poll_lose_no_doorbell() {
    const QPS: u32 = 10_000;
    for card in [Card::default(), Card::new(write_combining(true))] {
        let capacity = PollerConfig {
            completion_capacity: 2 * QPS,
            buffers: 0,
            buffer_len: 8,
            ..PollerConfig::default()
        };
        let mut poller = card.open().poller_with(&capacity).unwrap();
        let config = QpConfig { send_depth: 1, receive_depth: 1, ..qp_config() };
        let pairs: Vec<_> = (0..QPS / 2).map(|_| looped(&mut poller, &config)).collect();
        let qps = pairs.as_flattened();
        for (index, &qp) in qps.iter().enumerate() {
            poller.post(qp, Request::send(&index.to_le_bytes())).unwrap();
        }
        let mut receivers = vec![None; qps.len()];
        for done in collect(&mut poller, 2 * qps.len()) {
            done.check().unwrap();
            if done.queue() == Queue::Receive {
                let sender = usize::from_le_bytes(done.bytes().try_into().unwrap());
                receivers[sender ^ 1] = Some(done.qp());
            }
        }
        assert!(receivers.iter().flatten().eq(qps));
    }
}

#[test]
fn a_qp_that_the_cq_could_not_hold_is_refused_and_a_full_cq_loses_nothing() {
    let poller = PollerConfig { completion_capacity: 128, ..Default::default() };
    let config = QpConfig { send_depth: 64, receive_depth: 64, ..manual() };
    let Pair { a, .. } = &mut Setup { poller, ..Setup::default() }.pair(&config);
    let smallest = QpConfig { send_depth: 1, receive_depth: 1, ..manual() };
    let refusal = a.poller.create_qp(&smallest).unwrap_err();
    assert!(matches!(refusal, Error::NoCompletionRoom { needed: 2, free: 0, capacity: 128 }));

    a.receive(0..64);
    a.post_together(sends(0..64));
    a.poller.destroy_qp(a.qp).unwrap();
    let flushed = collect(&mut a.poller, 128);
    for queue in [Queue::Send, Queue::Receive] {
        assert!(flushed.iter().filter(|it| it.queue() == queue).map(|it| it.tag()).eq(0..64));
    }
    a.poller.create_qp(&config).unwrap();
}

#[test]
fn ends_that_send_with_every_buffer_they_can_get_do_not_starve_their_receives() {
    let mut pair = pair(&QpConfig { send_depth: 1024, ..qp_config() });
    let mut completions = 0;
    until(|| {
        for end in [&mut pair.a, &mut pair.b] {
            completions += end.poller.poll().map_or(0, |done| done.check().map(|()| 1).unwrap());
            while let Ok(buffer) = end.poller.buffer()
                && end.poller.post(end.qp, Request::send(buffer)).is_ok()
            {}
        }
        completions >= 10_000
    });
}
