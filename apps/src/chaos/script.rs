//! What one end asks of one connection: a function of the seed and the request's number.
//!
//! So the other end knows what is due without being told, and takes nobody's word for it.

use std::ops::Range;

use spinverbs::Opcode;

use crate::session::Role;
use crate::traffic::Pattern;

/// Five packets at an Ethernet port's usual MTU, and two at the largest.
pub const MAX_LEN: usize = 5120;
/// One request in this many always uses a receive, and so tells the receiver of those before it.
pub const STRIDE: u64 = 4;
pub const RECEIVES: u32 = 16;
/// The places to which WRITEs go in turn.
pub const SLOTS: u64 = 160;
// A receive is posted again only once it has been checked, so a sender gets less than half way round.
const _: () = assert!((RECEIVES as u64 + 2) * STRIDE < SLOTS / 2);

/// The window, which starts with the counters of FETCH_ADD and of COMPARE_SWAP.
pub const COUNTERS: [usize; 2] = [0, 8];
/// [`Pattern::WINDOW`], for READs.
pub const READABLE: Range<usize> = 64..64 + 2 * MAX_LEN;
pub const WINDOW_LEN: usize = READABLE.end + SLOTS as usize * MAX_LEN;

/// Those that use a receive come first.
const OPCODES: [Opcode; 8] = [
    Opcode::Send,
    Opcode::SendWithImmediate,
    Opcode::WriteWithImmediate,
    Opcode::Write,
    Opcode::Write,
    Opcode::Read,
    Opcode::FetchAdd,
    Opcode::CompareSwap,
];
const ANNOUNCED: usize = 3;

#[derive(Clone, Copy)]
pub struct Script {
    pub seed: u64,
    pub sender: Role,
    pub connection: u8,
}

/// One request.
#[derive(Clone, Copy)]
pub struct Step {
    pub number: u64,
    pub opcode: Opcode,
    pub len: usize,
    /// Where in the window it acts, unless it is a SEND.
    pub offset: usize,
    pub is_fenced: bool,
    pattern: Pattern,
}

impl Script {
    pub fn step(self, number: u64) -> Step {
        let place = number << 8 | u64::from(self.connection);
        let stream = fastrand::Rng::with_seed(self.seed).u64(..) ^ (2 * place + self.sender as u64);
        let mut dice = fastrand::Rng::with_seed(stream).fork();
        let choices = if (number + 1).is_multiple_of(STRIDE) { ANNOUNCED } else { OPCODES.len() };
        let opcode = OPCODES[dice.usize(..choices)];
        let len = match dice.u8(..8) {
            0 => dice.usize(..=1),
            // Either side of a packet's end.
            1 => dice.usize(1..=4) * 1024 + dice.usize(..=2) - 1,
            2 | 3 => dice.usize(..=MAX_LEN),
            _ => dice.usize(..=128),
        };
        let pushed = Pattern::pushed(self.sender, place);
        let (len, offset, pattern) = match opcode {
            Opcode::FetchAdd => (8, COUNTERS[0], pushed),
            Opcode::CompareSwap => (8, COUNTERS[1], pushed),
            Opcode::Read => {
                let shift = 8 * dice.usize(..MAX_LEN / 8);
                (len, READABLE.start + shift, Pattern::WINDOW.from(shift))
            }
            Opcode::Send => (len.max(8), 0, pushed),
            _ => (len, READABLE.end + (number % SLOTS) as usize * MAX_LEN, pushed),
        };
        Step { number, opcode, len, offset, is_fenced: dice.u8(..16) == 0, pattern }
    }
}

impl Step {
    pub fn is_announced(&self) -> bool {
        OPCODES[..ANNOUNCED].contains(&self.opcode)
    }

    pub fn is_write(&self) -> bool {
        matches!(self.opcode, Opcode::Write | Opcode::WriteWithImmediate)
    }

    /// Which of the [`COUNTERS`] it raises by one.
    pub fn counter(&self) -> Option<usize> {
        [Opcode::FetchAdd, Opcode::CompareSwap].iter().position(|&it| it == self.opcode)
    }

    /// The bytes that it moves. A SEND with no immediate value starts with its number.
    pub fn payload<'a>(&self, space: &'a mut [u8; MAX_LEN]) -> &'a [u8] {
        let bytes = &mut space[..self.len];
        self.pattern.fill(bytes);
        if self.opcode == Opcode::Send {
            bytes[..8].copy_from_slice(&self.number.to_le_bytes());
        }
        bytes
    }
}
