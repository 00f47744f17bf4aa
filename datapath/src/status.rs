//! Why a request ended as it did, and what that means for the peer.

use std::fmt;

use mlx5::cqe::syndrome;

/// What became of a request. It is always true, and [`Status`] gives the reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// It took effect, once: its bytes are in memory, which is not to say that anybody has read them.
    Success,
    /// It could not succeed, and is not tried again. Part of a WRITE may have been placed.
    Failed,
    /// It had no effect, and may be posted again.
    NotExecuted,
    /// The atomic took effect, once, but the value that it found is lost.
    ResultLost,
    /// It may or may not have taken effect, and may yet. It is never sent again.
    Unknown,
}

/// The statuses that a device reports, with their syndromes.
const SYNDROMES: [(u8, Status); 11] = [
    (syndrome::WR_FLUSH_ERR, Status::Flushed),
    (syndrome::LOCAL_LENGTH_ERR, Status::LocalLength),
    (syndrome::LOCAL_QP_OP_ERR, Status::LocalOperation),
    (syndrome::LOCAL_PROT_ERR, Status::LocalProtection),
    (syndrome::LOCAL_ACCESS_ERR, Status::LocalAccess),
    (syndrome::BAD_RESP_ERR, Status::BadResponse),
    (syndrome::REMOTE_INVAL_REQ_ERR, Status::RemoteInvalidRequest),
    (syndrome::REMOTE_ACCESS_ERR, Status::RemoteAccess),
    (syndrome::REMOTE_OP_ERR, Status::RemoteOperation),
    (syndrome::TRANSPORT_RETRY_EXC_ERR, Status::RetriesExceeded),
    (syndrome::RNR_RETRY_EXC_ERR, Status::ReceiverNotReady),
];

/// Whether a request succeeded, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// It took effect.
    Success,
    /// It was not at fault: its QP failed, or was reset, first. It may or may not have taken effect.
    Flushed,
    /// It was not signalled, and the next request that the device reported had failed in a way that
    /// proves nothing about this one.
    Unconfirmed,
    /// It was held back behind a request that failed, or its QP was given up before it was sent.
    NotExecuted,
    /// As `NotExecuted`, but it is a WRITE of which a part had been placed.
    Interrupted,
    /// The atomic took effect, and its answer never came.
    ResultLost,
    /// Recovery could not learn whether it took effect.
    Unknown,
    /// It got nowhere in one recovery after another, although the peer's poller could be reached.
    Undeliverable,
    /// The message is longer than the receive's buffer, or than the device allows.
    LocalLength,
    /// The device found the request malformed.
    LocalOperation,
    /// The device could not reach the buffer.
    LocalProtection,
    /// The peer's WRITE with an immediate value had no right to the memory that it named.
    LocalAccess,
    /// The peer's answer did not fit the request.
    BadResponse,
    /// The peer refused it: too long for the receive, a misaligned atomic, or too many READs.
    RemoteInvalidRequest,
    /// The peer has no window with that key, range and right in its QP's domain.
    RemoteAccess,
    /// The peer could not reach its own receive buffer.
    RemoteOperation,
    /// The peer never answered. The request may have taken effect.
    RetriesExceeded,
    /// The peer had no receive posted, however often it was asked. A late copy may yet find one.
    ReceiverNotReady,
    /// Only a QP fails with this: its peer stayed silent, or its recovery went on, past the deadline.
    PeerLost,
    /// Only a QP fails with this: its peer has reset or destroyed its QP, given up, exited or restarted.
    PeerClosed,
    /// Only a QP fails with this: its peer's report cannot be true, so nothing is replayed.
    Contradiction,
    /// The device, or its completion queue, stopped working.
    DeviceFailed,
    /// The device gave a syndrome that none of these covers; see [`Completion::syndromes`](crate::Completion::syndromes).
    Other,
}

impl Status {
    /// Whether this is the failure that stopped a QP, and not one of its consequences.
    pub fn is_cause(self) -> bool {
        let is_consequence =
            matches!(self, Self::Flushed | Self::Unconfirmed | Self::Interrupted | Self::Unknown);
        !is_consequence && self.leaves_gap()
    }

    /// What it means for a request.
    #[inline]
    pub fn outcome(self) -> Outcome {
        match self {
            Self::Success => Outcome::Success,
            Self::NotExecuted => Outcome::NotExecuted,
            Self::ResultLost => Outcome::ResultLost,
            Self::LocalAccess | Self::Interrupted | Self::Undeliverable => Outcome::Failed,
            _ if self.is_permanent() || self.is_refusal() => Outcome::Failed,
            _ => Outcome::Unknown,
        }
    }

    pub(crate) fn from_syndrome(syndrome: u8) -> Self {
        SYNDROMES.iter().find(|known| known.0 == syndrome).map_or(Self::Other, |known| known.1)
    }

    /// The syndrome that stands for it, or 0.
    pub(crate) fn syndrome(self) -> u8 {
        SYNDROMES.iter().find(|known| known.1 == self).map_or(0, |known| known.0)
    }

    /// Whether the requests behind this one cannot count on its effect.
    #[inline]
    pub(crate) fn leaves_gap(self) -> bool {
        matches!(self.outcome(), Outcome::Failed | Outcome::Unknown)
    }

    /// Whether the request would fail in the same way however often it was sent.
    pub(crate) fn is_permanent(self) -> bool {
        matches!(
            self,
            Self::LocalLength
                | Self::LocalOperation
                | Self::LocalProtection
                | Self::RemoteInvalidRequest
                | Self::RemoteAccess
        )
    }

    /// Whether the peer has stopped at this request, so that neither it nor any behind it can run.
    /// An RNR NAK stops nothing: a copy that is still on its way may find a receive.
    pub(crate) fn is_refusal(self) -> bool {
        matches!(self, Self::RemoteInvalidRequest | Self::RemoteAccess | Self::RemoteOperation)
    }

    /// Whether it came from the peer's NAK, which acknowledges every earlier request.
    pub(crate) fn is_nak(self) -> bool {
        self.is_refusal() || self == Self::ReceiverNotReady
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Success => "success",
            Self::Flushed => "flushed, because its QP had failed or was reset",
            Self::Unconfirmed => "unconfirmed, because a later request failed before it was reported",
            Self::LocalLength => "the message is longer than the buffer or the device allows; post larger receives",
            Self::LocalOperation => "the device found the request malformed",
            Self::LocalProtection => "the device could not reach the buffer",
            Self::LocalAccess => "the peer wrote to memory that is not exposed to it",
            Self::BadResponse => "the peer's answer did not fit the request",
            Self::RemoteInvalidRequest => {
                "the peer refused the request; check the size of its receives, and an atomic's alignment"
            }
            Self::RemoteAccess => "the peer has no such window; check the key, the range, the rights and its QP's domain",
            Self::RemoteOperation => "the peer could not reach its receive buffer",
            Self::RetriesExceeded => "the peer never answered; check that it is running, connected and reachable",
            Self::ReceiverNotReady => "the peer posted no receive; post more there, or allow more RNR retries",
            Self::NotExecuted => "not executed, because a request before it failed or its QP was given up",
            Self::Interrupted => "placed in part, and then held back behind a failure",
            Self::ResultLost => "executed, but its result was lost; READ the word to learn its value",
            Self::Unknown => "the outcome is unknown, and it will not be sent again",
            Self::Undeliverable => "the peer's poller answers but its QP never does; check the path MTU and any filters",
            Self::PeerLost => "the peer stayed silent past the deadline",
            Self::PeerClosed => "the peer has closed the connection, exited or restarted",
            Self::Contradiction => "the peer's account of what executed cannot be true",
            Self::DeviceFailed => "the device has failed; open it again",
            Self::Other => "the device reported an error of an unknown kind",
        })
    }
}
