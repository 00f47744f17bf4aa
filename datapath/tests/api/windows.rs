//! What a peer can reach, and what it cannot.

use spinverbs::softhca::Options;
use spinverbs::{Access, Error, PollerConfig, PostError, QpConfig, Remote, Request, Status};

use crate::support::*;

/// How a READ, a WRITE and an atomic at `place` end, each on a sound connection.
fn statuses(pair: &mut Pair, place: Remote) -> [Status; 3] {
    let room = pair.a.buffer(&[0; 8]);
    [Request::read(place, room), Request::write(place, &[1; 8]), Request::fetch_add(place, 1)].map(
        |request| {
            let status = pair.attempt(request).status();
            pair.reconnect();
            status
        },
    )
}

const SHUT_OUT: [Status; 3] = [Status::RemoteAccess; 3];

#[test]
fn each_right_admits_its_own_operation_only() {
    let mut pair = pair(&manual());
    let both = Access::READ | Access::ATOMIC;
    for access in
        [Access::default(), Access::READ, Access::WRITE, Access::ATOMIC, both, Access::ALL]
    {
        let window = pair.b.expose(&[0; 8], access);
        let expected = [access.read, access.write, access.atomic]
            .map(|allowed| if allowed { Status::Success } else { Status::RemoteAccess });
        assert_eq!(statuses(&mut pair, window.remote().at(0)), expected, "{access:?}");
        assert_eq!(window.load(0).unwrap() != 0, access.write || access.atomic);
    }
}

#[test]
fn a_window_is_reached_only_through_a_qp_of_its_domain() {
    let mut pair = pair(&manual());
    let (other, buffer) = (pair.b.poller.create_domain().unwrap(), pair.b.buffer(&[0; 8]));
    let window = pair.b.poller.expose(other, buffer, Access::ALL).unwrap();
    let place = window.remote().at(0);
    assert_eq!(statuses(&mut pair, place), SHUT_OUT);
    for (domain, expected) in [(None, SHUT_OUT), (Some(other), [Status::Success; 3])] {
        assert_eq!(window.load(0).unwrap(), 0);
        pair.b.qp = pair.b.poller.create_qp(&QpConfig { domain, ..manual() }).unwrap();
        pair.reconnect();
        assert_eq!(statuses(&mut pair, place), expected);
    }
}

#[test]
fn an_access_that_leaves_its_window_changes_nothing() {
    let mut pair = pair(&QpConfig { mtu: Some(256), ..manual() });
    let window = pair.b.expose(&[0; 1004], Access::ALL);
    for offset in [8u64.wrapping_neg(), 1000, 1008, 1 << 32] {
        assert_eq!(statuses(&mut pair, window.remote().at(offset)), SHUT_OUT, "{offset}");
    }
    let long = pair.a.buffer(&[1; 1005]);
    let done = pair.attempt(Request::write(window.remote().at(0), long));
    assert_eq!((done.status(), contents(&window)), (Status::RemoteAccess, vec![0; 1004]));
}

#[test]
fn the_owners_access_is_checked_too() {
    let mut pair = pair(&manual());
    let mut window = pair.b.expose(&[0; 20], Access::ALL);
    window.write(17, b"end").unwrap();
    for refusal in [
        window.write(18, b"end"),
        window.read(usize::MAX, &mut [0; 2]),
        window.read(21, &mut []),
        window.store(4, 1),
        window.load(16).map(drop),
    ] {
        assert!(matches!(refusal, Err(Error::OutsideWindow { window_len: 20, .. })));
    }
    assert_eq!(contents(&window), [&[0; 17][..], b"end"].concat());
}

#[test]
fn a_window_that_is_revoked_or_dropped_shuts_the_peer_out() {
    let mut pair = pair(&manual());
    let [revoked, dropped] = [(); 2].map(|()| pair.b.expose(&[0; 8], Access::ALL));
    let places = [revoked.remote().at(0), dropped.remote().at(0)];
    for place in places {
        drop(pair.perform(Request::write(place, b"12345678")));
    }
    let buffer = pair.b.poller.revoke(revoked).unwrap();
    drop(dropped);
    assert_eq!(pair.b.buffers_in_use(), 2);
    pair.turn_until(|pair| pair.b.buffers_in_use() == 1);
    assert_eq!(places.map(|place| statuses(&mut pair, place)), [SHUT_OUT; 2]);
    assert_eq!(*buffer, *b"12345678");
}

#[test]
fn a_write_under_way_stops_when_its_window_is_revoked() {
    let mut pair = pair(&manual());
    let window = pair.b.expose(&vec![0; 8 << 20], Access::ALL);
    let ones = pair.a.buffer(&vec![1; 8 << 20]);
    pair.a.post(Request::write(window.remote().at(0), ones));
    pair.turn_until(|_| window.load(0).unwrap() != 0);
    let mut buffer = pair.b.poller.revoke(window).unwrap();
    buffer.fill(2);
    assert_eq!(pair.at_a(1)[0].status(), Status::RemoteAccess);
    assert!(buffer.iter().all(|&byte| byte == 2));
}

#[test]
fn a_domain_stays_while_it_has_a_qp_or_a_window() {
    let Pair { b, .. } = &mut pair(&manual());
    assert!(matches!(b.poller.destroy_domain(b.domain), Err(Error::DomainInUse)));
    let window = b.expose(&[0], Access::ALL);
    b.poller.destroy_qp(b.qp).unwrap();
    assert!(matches!(b.poller.destroy_domain(b.domain), Err(Error::DomainInUse)));
    b.poller.revoke(window).unwrap();
    b.poller.destroy_domain(b.domain).unwrap();
    assert!(matches!(b.poller.destroy_domain(b.domain), Err(Error::WrongHandle("domain"))));
}

#[test]
fn an_empty_buffer_or_a_chain_cannot_be_exposed() {
    let Pair { b, .. } = &mut pair(&manual());
    let (empty, chain) = (b.buffer(b""), b.buffer(b"a").chain(b.buffer(b"b")));
    let refused = b.poller.expose(b.domain, empty, Access::ALL).unwrap_err();
    assert!(matches!(refused.reason, Error::BadSetting { value: 0, .. }));
    let mut refused = b.poller.expose(b.domain, chain, Access::ALL).unwrap_err();
    assert!(matches!(refused.reason, Error::Post(PostError::Unsupported(_))));
    assert_eq!(*refused.returned.unchain().unwrap(), *b"b");
}

#[test]
fn an_unaligned_window_across_two_or_four_gibibytes_maps_every_byte() {
    const LEN: usize = (40 << 20) + 5;
    let bytes = pattern(5, LEN);
    for boundary in [1u64 << 31, 1 << 32] {
        let iova_ranges = vec![boundary - (32 << 20)..=boundary + (1 << 30)];
        let card = Card::new(Options { iova_ranges, ..Options::default() });
        let device = card.open();
        // A pooled buffer does not start on a page.
        let poller = PollerConfig { buffers: 1, buffer_len: LEN as u32, ..Default::default() };
        let [b, a] = [(); 2].map(|()| End::new(&device, &poller, &manual()));
        drop(device);
        let mut pair = Pair { a, b, cards: vec![card] };
        pair.connect();
        let window = pair.b.expose(&vec![0; LEN], Access::ALL);
        let start = window.remote().at(0);
        assert!((start.address..start.address + LEN as u64).contains(&boundary));
        assert_ne!(start.address % 4096, 0);

        let buffer = pair.a.buffer(&bytes);
        let mut buffer = pair.perform(Request::write(start, buffer)).into_buffer().unwrap();
        assert!(contents(&window) == bytes);
        buffer.fill(0);
        assert!(pair.perform(Request::read(start, buffer)).bytes() == bytes);
        let beyond = Request::write(window.remote().at(LEN as u64), &[0]);
        assert_eq!(pair.attempt(beyond).status(), Status::RemoteAccess);
    }
}
