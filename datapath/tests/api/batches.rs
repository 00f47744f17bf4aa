//! `Poller::poll_batch`, which must give what `Poller::poll` gives.

use std::panic::{self, AssertUnwindSafe};

use spinverbs::{
    Access, Completion, Opcode, Poller, PollerConfig, Qp, QpConfig, Queue, Request, Signalling,
    Status,
};

use crate::support::{
    Card, Setup, collect, filled, looped, manual, outcomes, pair, qp_config, until,
};

/// Lets the software HCA execute a few hundred packets, and takes none of their completions.
fn settle(poller: &mut Poller) {
    (0..64).for_each(|_| poller.advance());
}

/// The next `count` completions, in batches of up to `max`.
#[track_caller]
fn in_batches(poller: &mut Poller, count: usize, max: usize) -> Vec<Completion> {
    let mut completions = Vec::new();
    until(|| {
        let before = completions.len();
        let taken = poller.poll_batch(max, |done| completions.push(done));
        assert!(taken <= max && completions.len() == before + taken);
        completions.len() >= count
    });
    assert_eq!(completions.len(), count);
    completions
}

fn tags(completions: &[Completion], qp: Qp, queue: Queue) -> Vec<u64> {
    let is_wanted = |done: &&Completion| (done.qp(), done.queue()) == (qp, queue);
    completions.iter().filter(is_wanted).map(Completion::tag).collect()
}

/// Sends each tag's bytes from one QP to the other, to a receive with the same tag.
fn exchange(poller: &mut Poller, [from, to]: [Qp; 2], tags: impl IntoIterator<Item = u64>) {
    for tag in tags {
        let (bytes, empty) = (tag.to_le_bytes(), poller.buffer().unwrap());
        poller.post_receive(to, empty, tag).unwrap();
        let request = match tag % 5 {
            0 => Request::send_with_immediate(&bytes, tag as u32),
            1 => Request::send(filled(poller, &bytes)),
            _ => Request::send(&bytes),
        };
        poller.post(from, request.tag(tag)).unwrap();
    }
}

#[test]
fn batches_of_any_size_give_each_queue_of_several_qps_what_single_polls_give() {
    let run = |signalling, take: &dyn Fn(&mut Poller, usize) -> Vec<Completion>| {
        let card = Card::default();
        let mut poller = card.open().poller().unwrap();
        let links = [(); 3].map(|()| looped(&mut poller, &QpConfig { signalling, ..manual() }));
        let mut random = fastrand::Rng::with_seed(7);
        let mut sent = [0; 3];
        while sent != [24; 3] {
            let link = random.usize(..3);
            let end = (sent[link] + random.u64(1..6)).min(24);
            exchange(&mut poller, links[link], sent[link]..end);
            sent[link] = end;
            poller.advance();
        }
        settle(&mut poller);
        let completions = take(&mut poller, 2 * 3 * 24);
        assert_eq!(poller.poll_batch(8, |done| panic!("{done:?} is one too many")), 0);
        let of = |qp| completions.iter().filter(move |done| done.qp() == qp);
        let describe = |done: &Completion| {
            let facts = (done.tag(), done.opcode(), done.status(), done.immediate());
            (facts, done.byte_len(), done.bytes().to_vec())
        };
        for [from, to] in links {
            assert_eq!(tags(&completions, from, Queue::Send), Vec::from_iter(0..24));
            assert!(of(to).map(Completion::bytes).eq((0..24).map(u64::to_le_bytes)));
        }
        Vec::from_iter(links.into_iter().flatten().flat_map(of).map(describe))
    };
    for signalling in [Signalling::Every(1), Signalling::Every(8)] {
        let singly = run(signalling, &collect);
        for max in [1, 3, 32, usize::MAX] {
            assert_eq!(run(signalling, &|poller, count| in_batches(poller, count, max)), singly);
        }
    }
}

#[test]
fn a_batch_of_none_takes_nothing() {
    let mut pair = pair(&qp_config());
    pair.a.post(Request::send(b"kept").tag(1));
    drop(pair.received());
    settle(&mut pair.a.poller);
    assert_eq!(pair.a.poller.poll_batch(0, |done| panic!("{done:?} was not asked for")), 0);
    assert_eq!(outcomes(&pair.at_a(1)), [(1, Opcode::Send, Status::Success)]);
}

#[test]
fn a_failure_amid_a_batch_keeps_its_place_and_the_atomics_before_it_their_results() {
    for max in [2, 64] {
        let mut pair = pair(&QpConfig { signalling: Signalling::Every(1), ..manual() });
        let window = pair.b.expose(&[0; 8], Access::ALL);
        let (inside, outside) = (window.remote().at(0), window.remote().at(8));
        let add = |tag| Request::fetch_add(if tag == 3 { outside } else { inside }, 10).tag(tag);
        pair.a.post_together((0..7).map(add));
        let mut completions = Vec::new();
        until(|| {
            settle(&mut pair.b.poller);
            pair.a.poller.poll_batch(max, |done| completions.push(done));
            completions.len() >= 7
        });
        let expected = (0..7).map(|tag| match tag {
            ..3 => (tag, Status::Success, Some(10 * tag)),
            3 => (tag, Status::RemoteAccess, None),
            _ => (tag, Status::Flushed, None),
        });
        let seen = completions.iter().map(|done| (done.tag(), done.status(), done.original()));
        assert_eq!(Vec::from_iter(seen), Vec::from_iter(expected));
    }
}

#[test]
fn what_a_reset_has_set_aside_comes_before_what_the_cq_has_since_gained() {
    let card = Card::default();
    let mut poller = card.open().poller().unwrap();
    let (link, idle) = (looped(&mut poller, &manual()), poller.create_qp(&manual()).unwrap());
    for tag in 0..3 {
        let buffer = poller.buffer().unwrap();
        poller.post_receive(idle, buffer, tag).unwrap();
    }
    exchange(&mut poller, link, 0..4);
    settle(&mut poller);
    poller.reset(idle).unwrap();
    exchange(&mut poller, link, 4..8);
    settle(&mut poller);

    let completions = in_batches(&mut poller, 19, 5);
    assert_eq!(tags(&completions[..11], idle, Queue::Receive), [0, 1, 2]);
    assert_eq!(tags(&completions, link[0], Queue::Send), Vec::from_iter(0..8));
    assert_eq!(tags(&completions, link[1], Queue::Receive), Vec::from_iter(0..8));
}

/// Runs `test` on a poller whose CQ is no larger than its two QPs need.
fn with_a_small_cq(test: impl FnOnce(&mut Poller, [Qp; 2])) {
    let card = Card::default();
    let config = PollerConfig { completion_capacity: 32, ..Default::default() };
    let mut poller = card.open().poller_with(&config).unwrap();
    let signalling = Signalling::Every(1);
    let config = QpConfig { send_depth: 8, receive_depth: 8, signalling, ..manual() };
    let link = looped(&mut poller, &config);
    test(&mut poller, link);
    assert_eq!(poller.statistics().buffers_in_use, 0);
}

#[test]
fn batches_run_on_past_the_ends_of_the_cq_and_of_the_ledgers() {
    with_a_small_cq(|poller, link| {
        for round in 0..100 {
            let sent = 7 * round..7 * (round + 1);
            exchange(poller, link, sent.clone());
            settle(poller);
            let completions = in_batches(poller, 14, 32);
            assert_eq!(tags(&completions, link[0], Queue::Send), Vec::from_iter(sent.clone()));
            assert_eq!(tags(&completions, link[1], Queue::Receive), Vec::from_iter(sent));
        }
    });
}

#[test]
fn a_panic_in_the_closure_loses_no_completion_no_buffer_and_no_room_in_the_cq() {
    with_a_small_cq(|poller, link| {
        for round in 0..40 {
            let sent = 8 * round..8 * (round + 1);
            exchange(poller, link, sent.clone());
            settle(poller);
            // No batch that takes anything returns, so only unwinding can give the CQ its room back.
            let mut completions = Vec::new();
            until(|| {
                let batch = || {
                    poller.poll_batch(32, |done| {
                        completions.push(done);
                        panic::resume_unwind(Box::new(()))
                    })
                };
                assert!(matches!(panic::catch_unwind(AssertUnwindSafe(batch)), Ok(0) | Err(_)));
                completions.len() == 16
            });
            assert!(completions.iter().all(|done| done.status() == Status::Success));
            assert_eq!(tags(&completions, link[0], Queue::Send), Vec::from_iter(sent.clone()));
            assert_eq!(tags(&completions, link[1], Queue::Receive), Vec::from_iter(sent));
        }
    });
}

#[test]
fn batches_alone_keep_a_pooled_receive_queue_full() {
    let mut pair = Setup::default().pair(&QpConfig { receive_depth: 4, ..qp_config() });
    pair.a.post_together((0..40).map(|tag| Request::send(b"again").tag(tag)));
    let mut received = 0;
    until(|| {
        pair.a.turn();
        received += pair.b.poller.poll_batch(3, |done| assert_eq!(done.bytes(), b"again"));
        received == 40
    });
}
