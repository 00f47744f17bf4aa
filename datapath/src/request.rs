//! What an application asks of a send queue.

use mlx5::wqe::flag;

use crate::address::{Destination, Remote};
use crate::buffer::Buffer;
use crate::completion::Opcode;

/// The bytes of a SEND or WRITE.
#[derive(Debug)]
pub enum Payload<'a> {
    /// Copied into the request as it is posted, up to [`QpConfig::max_inline`](crate::QpConfig::max_inline).
    Inline(&'a [u8]),
    /// Read by the device, and given back by the completion.
    Buffer(Buffer),
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self::Inline(bytes)
    }
}

impl<'a, const N: usize> From<&'a [u8; N]> for Payload<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8; N]) -> Self {
        Self::Inline(bytes)
    }
}

impl From<Buffer> for Payload<'_> {
    #[inline(always)]
    fn from(buffer: Buffer) -> Self {
        Self::Buffer(buffer)
    }
}

/// One operation, for [`Poller::post`](crate::Poller::post) or a [`Burst`](crate::Burst).
///
/// The requests of one QP execute in order, except that a READ or atomic may still see the effect of
/// a later request unless that one is [fenced](Self::fenced).
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<'a> {
    pub(crate) opcode: Opcode,
    pub(crate) flags: u8,
    pub(crate) immediate: u32,
    pub(crate) tag: u64,
    pub(crate) remote: Remote,
    pub(crate) swap_or_add: u64,
    pub(crate) compare: u64,
    pub(crate) payload: Payload<'a>,
    pub(crate) destination: Option<&'a Destination>,
}

impl<'a> Request<'a> {
    /// Delivers a message to the peer's next receive.
    #[inline(always)]
    pub fn send(payload: impl Into<Payload<'a>>) -> Self {
        Self::new(Opcode::Send, Remote::default(), payload.into())
    }

    /// A SEND whose receive completion also carries `immediate`.
    #[inline(always)]
    pub fn send_with_immediate(payload: impl Into<Payload<'a>>, immediate: u32) -> Self {
        Self {
            immediate,
            ..Self::new(Opcode::SendWithImmediate, Remote::default(), payload.into())
        }
    }

    /// Stores bytes in the peer's window, without telling the peer.
    #[inline(always)]
    pub fn write(remote: Remote, payload: impl Into<Payload<'a>>) -> Self {
        Self::new(Opcode::Write, remote, payload.into())
    }

    /// A WRITE that then uses up one of the peer's receives, to tell it `immediate`.
    #[inline(always)]
    pub fn write_with_immediate(
        remote: Remote,
        payload: impl Into<Payload<'a>>,
        immediate: u32,
    ) -> Self {
        Self { immediate, ..Self::new(Opcode::WriteWithImmediate, remote, payload.into()) }
    }

    /// Fetches as many bytes from the peer's window as `buffer` is long.
    #[inline(always)]
    pub fn read(remote: Remote, buffer: Buffer) -> Self {
        Self::new(Opcode::Read, remote, buffer.into()).signalled()
    }

    /// Replaces an aligned `u64` in the peer's window with `new`, if it equals `expected`.
    /// [`Completion::original`](crate::Completion::original) tells what it was.
    #[inline(always)]
    pub fn compare_swap(remote: Remote, expected: u64, new: u64) -> Self {
        let request = Self::new(Opcode::CompareSwap, remote, Payload::Inline(&[]));
        Self { swap_or_add: new, compare: expected, ..request }.signalled()
    }

    /// Adds to an aligned `u64` in the peer's window, wrapping.
    /// [`Completion::original`](crate::Completion::original) tells what it was.
    #[inline(always)]
    pub fn fetch_add(remote: Remote, addend: u64) -> Self {
        Self { swap_or_add: addend, ..Self::new(Opcode::FetchAdd, remote, Payload::Inline(&[])) }
            .signalled()
    }

    /// Sets the value that the completion gives back. The default is 0.
    #[inline(always)]
    pub fn tag(self, tag: u64) -> Self {
        Self { tag, ..self }
    }

    /// Holds the request back until every earlier READ and atomic of its QP has completed.
    #[inline(always)]
    pub fn fenced(self) -> Self {
        Self { flags: self.flags | flag::FENCE, ..self }
    }

    /// Has the device report this request, whatever the QP's [`Signalling`](crate::Signalling).
    /// READs and atomics always are.
    #[inline(always)]
    pub fn signalled(self) -> Self {
        Self { flags: self.flags | flag::CQ_UPDATE, ..self }
    }

    /// Says where a SEND on a datagram QP goes.
    #[inline(always)]
    pub fn to(self, destination: &'a Destination) -> Self {
        Self { destination: Some(destination), ..self }
    }

    /// The buffer of a request that will not be posted after all.
    pub fn into_buffer(self) -> Option<Buffer> {
        match self.payload {
            Payload::Inline(_) => None,
            Payload::Buffer(buffer) => Some(buffer),
        }
    }

    /// The same, with no payload and no destination.
    pub(crate) fn bare(&self) -> Request<'static> {
        let Self { opcode, flags, immediate, tag, remote, swap_or_add, compare, .. } = *self;
        Request {
            flags,
            immediate,
            tag,
            swap_or_add,
            compare,
            ..Request::new(opcode, remote, Payload::Inline(&[]))
        }
    }

    #[inline(always)]
    fn new(opcode: Opcode, remote: Remote, payload: Payload<'a>) -> Self {
        Self {
            opcode,
            flags: 0,
            immediate: 0,
            tag: 0,
            remote,
            swap_or_add: 0,
            compare: 0,
            payload,
            destination: None,
        }
    }
}
