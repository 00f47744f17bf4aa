//! Every counter passes its limit with an error pending.

use spinverbs::{Access, Opcode, Poller, Qp, QpConfig, Queue, Remote, Request, Signalling, Status};

use crate::support::*;

/// Sends `count` empty messages to a QP of the same poller, and takes both completions of each.
fn exchange(poller: &mut Poller, qp: Qp, count: u64) {
    let (mut posted, mut sent, mut received) = (0, 0, 0);
    while posted < count {
        let mut burst = poller.burst(qp).unwrap();
        while posted < count && burst.post(Request::send(b"").tag(posted)).is_ok() {
            posted += 1;
        }
        drop(burst);
        until(|| {
            while let Some(done) = poller.poll() {
                assert_eq!(done.status(), Status::Success);
                match done.queue() {
                    Queue::Send => {
                        assert_eq!(done.tag(), std::mem::replace(&mut sent, done.tag() + 1))
                    }
                    Queue::Receive => received += 1,
                }
            }
            (sent, received) == (posted, posted)
        });
    }
}

/// Posts eight requests, of which the sixth is refused.
fn post_a_failure(poller: &mut Poller, qp: Qp) -> Vec<(u64, Opcode, Status)> {
    let mut burst = poller.burst(qp).unwrap();
    let mut post = |tag| {
        let (request, opcode, status) = match tag {
            ..5 => (Request::send(b""), Opcode::Send, Status::Success),
            5 => (Request::write(Remote::default(), b"x"), Opcode::Write, Status::RemoteAccess),
            _ => (Request::send(b""), Opcode::Send, Status::Flushed),
        };
        burst.post(request.tag(tag)).unwrap();
        (tag, opcode, status)
    };
    (0..8).map(&mut post).collect()
}

#[test]
fn the_queues_counters_pass_sixteen_bits() {
    for short_by in [3, 5, 7] {
        let card = Card::default();
        let mut poller = card.open().poller().unwrap();
        let [qp, _] = looped(&mut poller, &qp_config());
        exchange(&mut poller, qp, (1 << 16) - short_by);
        let expected = post_a_failure(&mut poller, qp);
        let mut sends = Vec::new();
        until(|| {
            sends.extend(poller.poll().filter(|done| done.queue() == Queue::Send));
            sends.len() == 8
        });
        assert_eq!(outcomes(&sends), expected);
    }
}

#[test]
fn psns_pass_twenty_four_bits_inside_each_kind_of_message() {
    let bytes = pattern(4, 1000);
    // Four packets each for the SEND, the WRITE and the READ, then the atomic and the failure.
    for short_by in 1..=15 {
        let first_psn = Some((1 << 24) - short_by);
        let mut pair = pair(&QpConfig { first_psn, mtu: Some(256), ..manual() });
        let window = pair.b.expose(&[0; 1008], Access::ALL);
        let (start, word) = (window.remote().at(0), window.remote().at(1000));
        pair.b.receive([0]);
        let [sent, written, room] = [&bytes, &bytes, &vec![0; 1000]].map(|it| pair.a.buffer(it));
        pair.a.post_together([
            Request::send(sent),
            Request::write(start, written),
            Request::read(start, room),
            Request::fetch_add(word, 1),
            Request::write(word, &[0; 9]),
        ]);
        let done = pair.at_a(5);
        assert_eq!((done[2].bytes(), done[3].original()), (&*bytes, Some(0)));
        assert_eq!(done[4].status(), Status::RemoteAccess);
        assert_eq!(pair.received().bytes(), bytes);
        pair.reconnect();
        assert_eq!(pair.perform(Request::fetch_add(word, 1)).original(), Some(1));
    }
}

#[test]
fn the_cqs_index_passes_twenty_four_bits_during_a_reset() {
    let card = Card::default();
    let mut poller = card.open().poller().unwrap();
    let config = QpConfig { signalling: Signalling::Every(1), ..qp_config() };
    let ([healthy, _], [failing, _]) = (looped(&mut poller, &config), looped(&mut poller, &config));
    exchange(&mut poller, healthy, (1 << 23) - 8);

    let expected = post_a_failure(&mut poller, failing);
    (0..4).for_each(|tag| poller.post(healthy, Request::send(b"").tag(tag)).unwrap());
    for_a_while(|| poller.advance());
    poller.reset(failing).unwrap();
    let ended = std::iter::from_fn(|| poller.poll()).filter(|done| done.queue() == Queue::Send);
    let (kept, failed): (Vec<_>, _) = ended.partition(|done| done.qp() == healthy);
    assert_eq!(outcomes(&failed), expected);
    assert_eq!(outcomes(&kept), [0, 1, 2, 3].map(|tag| (tag, Opcode::Send, Status::Success)));
    exchange(&mut poller, healthy, 10_000);
}
