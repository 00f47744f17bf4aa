//! Requests that can be recognised from what a responder sees of them.

use std::sync::LazyLock;

use fastrand::Rng;
use spinverbs::softhca::{Execution, Operation};
use spinverbs::{Opcode, Payload, Remote, RemoteWindow, Request, Status};

pub const MTU: usize = 256;
/// A buffer's capacity, and the longest sound message.
pub const LONGEST: usize = 5 * MTU;
pub const MAX_INLINE: usize = MTU + 1;
pub const SIZES: [usize; 6] = [0, 1, MTU - 1, MTU, MTU + 1, LONGEST];
pub const OPCODES: [Opcode; 7] = [
    Opcode::Send,
    Opcode::SendWithImmediate,
    Opcode::Write,
    Opcode::WriteWithImmediate,
    Opcode::Read,
    Opcode::FetchAdd,
    Opcode::CompareSwap,
];

/// A window holds the words for atomics, then bytes that are only read, then slots for WRITEs.
pub const READABLE: usize = 16;
pub const FIRST_SLOT: usize = READABLE + 256 + LONGEST;
/// More than can be pending, so that no two pending WRITEs share one.
const SLOTS: usize = 17;
pub const WINDOW_LEN: usize = FIRST_SLOT + SLOTS * LONGEST;

pub static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; WINDOW_LEN];
    Rng::with_seed(0).fill(&mut bytes);
    bytes
});

/// Where a request's own bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Inline,
    Buffer,
    Gather,
}

/// Why a request can never succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Poison {
    Key,
    Range,
    Alignment,
    LongerThanReceive,
}

#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// Its place in its QP's order, and its tag.
    pub id: u64,
    pub opcode: Opcode,
    pub len: usize,
    pub form: Form,
    pub is_fenced: bool,
    pub is_signalled: bool,
    pub poison: Option<Poison>,
}

impl Poison {
    pub fn status(self) -> Status {
        match self {
            Self::Key | Self::Range => Status::RemoteAccess,
            Self::Alignment | Self::LongerThanReceive => Status::RemoteInvalidRequest,
        }
    }
}

impl Work {
    /// A form that cannot carry it becomes a buffer.
    pub fn new(opcode: Opcode, len: usize, form: Form) -> Self {
        let work =
            Self { id: 0, opcode, len, form, is_fenced: false, is_signalled: false, poison: None };
        match form {
            _ if work.is_atomic() => Self { len: 8, form: Form::Inline, ..work },
            Form::Inline if len > MAX_INLINE || work.is_read() => {
                Self { form: Form::Buffer, ..work }
            }
            _ => work,
        }
    }

    pub fn random(dice: &mut Rng) -> Self {
        let len = SIZES.get(dice.usize(..8)).copied().unwrap_or_else(|| dice.usize(..=LONGEST));
        let form = dice.choice([Form::Inline, Form::Buffer, Form::Gather]).unwrap();
        let work = Self::new(dice.choice(OPCODES).unwrap(), len, form);
        Self { is_fenced: dice.u8(..8) == 0, is_signalled: dice.u8(..8) == 0, ..work }
    }

    /// Every way to spoil it.
    pub fn poisons(self) -> Vec<Self> {
        // No key is checked for an access of no bytes.
        let with = |poison| Self { poison: Some(poison), len: self.len.max(1), ..self };
        if self.is_send() {
            vec![Self { len: LONGEST + 1, form: Form::Gather, ..with(Poison::LongerThanReceive) }]
        } else if self.is_atomic() {
            [Poison::Key, Poison::Range, Poison::Alignment].map(with).into()
        } else {
            [Poison::Key, Poison::Range].map(with).into()
        }
    }

    pub fn is_send(&self) -> bool {
        matches!(self.opcode, Opcode::Send | Opcode::SendWithImmediate)
    }

    pub fn is_write(&self) -> bool {
        matches!(self.opcode, Opcode::Write | Opcode::WriteWithImmediate)
    }

    pub fn is_read(&self) -> bool {
        self.opcode == Opcode::Read
    }

    pub fn is_atomic(&self) -> bool {
        matches!(self.opcode, Opcode::FetchAdd | Opcode::CompareSwap)
    }

    pub fn takes_receive(&self) -> bool {
        self.is_send() || self.immediate().is_some()
    }

    /// Nothing tells two of these apart, so only one may be pending.
    pub fn is_blank(&self) -> bool {
        self.opcode == Opcode::Send && self.len == 0
    }

    pub fn immediate(&self) -> Option<u32> {
        matches!(self.opcode, Opcode::SendWithImmediate | Opcode::WriteWithImmediate)
            .then_some(self.id as u32)
    }

    pub fn packets(&self) -> u32 {
        if self.is_read() { 1 } else { self.len.div_ceil(MTU).max(1) as u32 }
    }

    /// Its place in the peer's window.
    pub fn offset(&self) -> usize {
        match self.opcode {
            Opcode::FetchAdd => 0,
            Opcode::CompareSwap => 8,
            Opcode::Read => READABLE + self.id as usize % 256,
            _ => FIRST_SLOT + self.id as usize % SLOTS * LONGEST,
        }
    }

    /// The first `len` bytes that it carries or, for a READ, must fetch.
    pub fn bytes(&self, len: usize) -> Vec<u8> {
        if self.is_read() {
            return NOISE[self.offset()..][..len].to_vec();
        }
        let mut bytes = NOISE[self.id as usize % 4093..][..len].to_vec();
        bytes.iter_mut().zip(self.id.to_le_bytes()).for_each(|(byte, id)| *byte = id);
        bytes
    }

    /// `payload` is ignored for an atomic, and must be a buffer for a READ.
    pub fn request<'a>(&self, window: RemoteWindow, payload: Payload<'a>) -> Request<'a> {
        let sound = window.at(self.offset() as u64);
        let remote = match self.poison {
            Some(Poison::Key) => Remote { key: !sound.key, ..sound },
            Some(Poison::Range) => window.at(window.len),
            Some(Poison::Alignment) => window.at(1),
            _ => sound,
        };
        let (id, immediate) = (self.id, self.id as u32);
        let request = match (self.opcode, payload) {
            (Opcode::Send, payload) => Request::send(payload),
            (Opcode::SendWithImmediate, payload) => {
                Request::send_with_immediate(payload, immediate)
            }
            (Opcode::Write, payload) => Request::write(remote, payload),
            (Opcode::WriteWithImmediate, payload) => {
                Request::write_with_immediate(remote, payload, immediate)
            }
            (Opcode::Read, Payload::Buffer(buffer)) => Request::read(remote, buffer),
            (Opcode::FetchAdd, _) => Request::fetch_add(remote, id + 1),
            (Opcode::CompareSwap, _) => Request::compare_swap(remote, id.saturating_sub(1), id),
            _ => unreachable!("{self:?}"),
        };
        let request = if self.is_fenced { request.fenced() } else { request };
        if self.is_signalled { request.signalled() } else { request }.tag(id)
    }

    /// Whether the responder's log describes this request.
    pub fn matches(&self, window: RemoteWindow, execution: &Execution) -> bool {
        let address = window.at(self.offset() as u64).address;
        let operation = match self.opcode {
            Opcode::Read => Operation::Read { address },
            Opcode::FetchAdd => Operation::FetchAdd { address, addend: self.id + 1 },
            Opcode::CompareSwap => Operation::CompareSwap {
                address,
                expected: self.id.saturating_sub(1),
                new: self.id,
            },
            _ if self.is_write() => Operation::Write { address },
            _ => Operation::Send,
        };
        let fits = match execution.is_whole {
            true => (execution.len as usize, execution.immediate) == (self.len, self.immediate()),
            false => (execution.len as usize) < self.len,
        };
        let head_len = if self.is_send() || self.is_write() { self.len.min(16) } else { 0 };
        operation == execution.operation
            && fits
            && execution.head.starts_with(&self.bytes(head_len))
    }
}
