//! Deciding how a broken connection resumes. Nothing here does I/O or reads a clock.
//!
//! After a lost acknowledgement a requester cannot know what executed, but the responder's QP context
//! can. So both ends stop, each seals a [`Report`] of what its responder did, and each [cuts](cut_warily)
//! its own pending requests with the other's. Only what provably did not run is sent again.

mod cut;
mod handshake;
mod liveness;
mod message;
mod patience;

pub(crate) use cut::{Fate, Pending, Posted, cut_warily};
pub(crate) use handshake::{Handshake, Notice, Step};
pub(crate) use liveness::Liveness;
pub(crate) use message::{Body, Message, Party};
pub(crate) use patience::{Backoff, Patience, Round};

/// What one end's responder did in one epoch. A reset destroys the evidence, so it is sealed once,
/// and never worked out again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Report {
    /// The first packet that did not execute, if the device can be trusted to say.
    pub expected_psn: Option<u32>,
    /// The receives that succeeded, wrapping, if the device can be trusted to complete them all.
    pub received: Option<u32>,
    /// Why the responder refused the expected packet. The NAK that said so may have been lost.
    pub refusal: Option<Refusal>,
    /// Only an event tells of the refusal. An event has no epoch, so it may be an old one's.
    pub is_hearsay: bool,
    /// The syndrome that stopped this end, or 0. It is for the application's eyes, and decides nothing.
    pub syndrome: u8,
    /// The first PSN that this end will send in the next epoch.
    pub next_psn: u32,
}

/// Why a request can never succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Refusal {
    Access = 1,
    InvalidRequest = 2,
}

/// The peer has said something that cannot be true together with what this end knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Contradiction;
