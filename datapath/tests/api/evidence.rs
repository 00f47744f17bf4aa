//! The start-up check, against cards that break each of its assumptions.

use std::time::Duration;

use spinverbs::Evidence;
use spinverbs::softhca::{
    CommandRule, Cut, Damage, Fate, Flaw, Mishap, Options, PacketRule, VirtualClock, opcode,
};

use crate::support::*;

#[test]
fn every_sound_card_gives_exact_evidence() {
    for setup in Setup::each() {
        assert_eq!(Card::new(setup.card).open().evidence(), Evidence::Exact);
    }
}

#[test]
fn each_flaw_is_found() {
    for (flaw, evidence) in [
        (Flaw::MovesInError, Evidence::CountOnly),
        (Flaw::PassesRejected, Evidence::CountOnly),
        (Flaw::PassesUndelivered, Evidence::None),
    ] {
        let card = Card::new(Options { flaw: Some(flaw), ..Options::default() });
        assert_eq!(card.open().evidence(), evidence, "{flaw:?}");
    }
}

#[test]
fn a_card_whose_loopback_is_dead_opens_in_count_only_mode() {
    let clock = Some(VirtualClock::new(Duration::from_micros(10)));
    let card = Card::new(Options { clock, flaw: Some(Flaw::NoLoopback), ..Options::default() });
    assert_eq!(card.open().evidence(), Evidence::CountOnly);
}

#[test]
fn faults_rest_while_a_card_is_checked_at_each_opening() {
    let card = Card::new(Options { fault_seed: Some(1), ..Options::default() });
    let faults = card.hca.faults().unwrap();
    faults.on_packets(PacketRule::new(Fate::Drop));
    faults.on_commands(CommandRule::new(Mishap::Refuse).only(opcode::QUERY_QP));
    faults.cut_link(Cut::Silent, Duration::MAX);
    for _ in 0..2 {
        assert_eq!(card.open().evidence(), Evidence::Exact);
    }
    assert_eq!(faults.damage(), Damage::default());
}
