//! The ring of a completion queue with 64-byte entries.

use std::ptr::NonNull;

use mlx5::Bits;
use mlx5::cqe::{cqe64, error, opcode, record};

use super::{RingMemory, barrier};

/// The entries between two looks at the ring's end, and the fewest that a ring may have.
const STRETCH: u32 = 64;
/// The bits of an entry's last byte that are clear in the opcodes of successes.
const NOT_SUCCESS: u8 = cqe64::OPCODE.place(!(opcode::RESP_SEND_IMM as u32)) as u8;
const OWNER: u8 = cqe64::OWNER.place(1) as u8;

type Entry = [u8; cqe64::LEN];

pub(crate) struct CompletionRing {
    next: NonNull<Entry>,
    /// The owner bit of entries written on this lap.
    parity: u8,
    /// The consumer index: 24 bits.
    consumed: u32,
    record: NonNull<u32>,
    ring: NonNull<Entry>,
    entries: u32,
}

/// An entry that the device has handed over. It must not be used after [`CompletionRing::advance`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Cqe {
    entry: NonNull<Entry>,
    last_byte: u8,
}

impl CompletionRing {
    pub const MIN_ENTRIES: u32 = STRETCH;

    /// Marks every entry as not yet written.
    ///
    /// # Safety
    /// The memory must hold `entries` entries, at least [`Self::MIN_ENTRIES`], and outlive the ring.
    pub unsafe fn new(memory: RingMemory) -> Self {
        let ring = memory.ring.cast::<Entry>();
        let mut empty = [0; cqe64::LEN];
        cqe64::OPCODE.set(&mut empty, opcode::INVALID);
        cqe64::OWNER.set(&mut empty, true);
        for index in 0..memory.entries as usize {
            // SAFETY: the entry lies in the ring, which the device does not have yet.
            unsafe { ring.add(index).write(empty) };
        }
        Self {
            next: ring,
            parity: 0,
            consumed: 0,
            record: memory.record,
            ring,
            entries: memory.entries,
        }
    }

    pub fn entries(&self) -> u32 {
        self.entries
    }

    /// The next entry, if it is there and is a success. One test covers both.
    #[inline(always)]
    pub fn peek_success(&self) -> Option<Cqe> {
        self.peek_unless(NOT_SUCCESS | OWNER)
    }

    /// The next entry, if it is there.
    #[inline(always)]
    pub fn peek(&self) -> Option<Cqe> {
        self.peek_unless(OWNER).filter(|cqe| cqe.opcode() != opcode::INVALID)
    }

    #[inline(always)]
    fn peek_unless(&self, wrong: u8) -> Option<Cqe> {
        let entry = self.next;
        // SAFETY: `next` always lies in the ring.
        let last_byte = unsafe { entry.cast::<u8>().add(cqe64::LEN - 1).read_volatile() };
        ((last_byte ^ self.parity) & wrong == 0).then(|| {
            barrier::after_device();
            Cqe { entry, last_byte }
        })
    }

    /// Gives the entry's slot back to the device. True once in every stretch of entries.
    #[inline(always)]
    pub fn advance(&mut self) -> bool {
        let consumed = record::CONSUMER_INDEX.place(self.consumed + 1);
        let (record, ends_stretch) = (self.record, consumed.is_multiple_of(STRETCH));
        self.consumed = consumed;
        // SAFETY: a stretch never crosses the ring's end, and each starts from the index again.
        unsafe {
            if ends_stretch {
                self.parity = u8::from(consumed & self.entries != 0);
                self.next = self.ring.add((consumed & (self.entries - 1)) as usize);
            } else {
                self.next = self.next.add(1);
            }
            barrier::after_device();
            record.write_volatile(consumed.to_be());
        }
        ends_stretch
    }
}

impl Cqe {
    /// An `mlx5::cqe::opcode`.
    #[inline(always)]
    pub fn opcode(self) -> u8 {
        cqe64::OPCODE.extract(self.last_byte.into()) as u8
    }

    #[inline(always)]
    pub fn is_success(self) -> bool {
        self.last_byte & NOT_SUCCESS == 0
    }

    #[inline(always)]
    pub fn get(self, field: Bits) -> u32 {
        field.extract(self.word(field))
    }

    /// The whole word that holds `field`.
    #[inline(always)]
    pub fn word(self, field: Bits) -> u32 {
        assert!(field.offset < cqe64::LEN);
        // SAFETY: the word lies in the entry, which the device leaves alone until it is handed back.
        u32::from_be(unsafe { self.entry.byte_add(field.offset).cast::<u32>().read() })
    }

    /// The syndrome, and the vendor's own.
    pub fn syndromes(self) -> (u8, u8) {
        (self.get(error::SYNDROME) as u8, self.get(error::VENDOR_ERR_SYND) as u8)
    }
}
