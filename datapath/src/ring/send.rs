//! The ring of a send queue. The device never writes it, so a WQE stays whole until it is retired.

use std::ptr::NonNull;

use mlx5::wqe::size::{BLOCK, SEGMENT};
use mlx5::wqe::{address_vector, control, flag, inline, marker, opcode};

use super::{Data, Doorbell, RingMemory, barrier};

const SEGMENTS_PER_BLOCK: u32 = (BLOCK / SEGMENT) as u32;

/// The segments that `len` inline bytes take.
#[inline(always)]
pub(crate) const fn inline_segments(len: usize) -> u32 {
    if len == 0 { 0 } else { (inline::LEN + len).div_ceil(SEGMENT) as u32 }
}

/// What starts a WQE.
#[derive(Clone, Copy)]
pub(crate) struct Control {
    pub opcode: u8,
    pub flags: u8,
    pub immediate: u32,
}

/// A WQE that is whole, and that the device may not have been told of yet.
#[derive(Clone, Copy)]
pub(crate) struct Written {
    /// The count of blocks before it, as its CQE will give it.
    pub index: u16,
    pub blocks: u16,
}

pub(crate) struct SendRing {
    ring: NonNull<u8>,
    byte_mask: usize,
    record: NonNull<u32>,
    /// The QP number, in its place in the control segment.
    qp_word: u32,
    /// The blocks written.
    written: u16,
    /// The blocks that the device has been told of.
    rung: u16,
}

/// A WQE in the making.
pub(crate) struct Wqe<'a> {
    ring: &'a mut SendRing,
    index: u16,
    first_block: NonNull<u8>,
    segments: u32,
}

impl SendRing {
    /// # Safety
    /// The memory must hold `entries` blocks, and outlive the ring.
    pub unsafe fn new(memory: RingMemory, qp: u32) -> Self {
        let byte_mask = memory.entries as usize * BLOCK - 1;
        Self {
            ring: memory.ring,
            byte_mask,
            record: memory.record,
            qp_word: control::QPN.place(qp),
            written: 0,
            rung: 0,
        }
    }

    /// Starts from nothing, as the device does after a reset of the QP.
    pub fn restart(&mut self) {
        (self.written, self.rung) = (0, 0);
        self.publish();
    }

    /// Begins the next WQE. The caller sees to it that the ring has room, or the device will be
    /// given garbage; no write can leave the ring.
    #[inline(always)]
    pub fn begin(&mut self) -> Wqe<'_> {
        Wqe {
            index: self.written,
            first_block: self.block(self.written).cast(),
            segments: 1,
            ring: self,
        }
    }

    #[inline(always)]
    pub fn has_unrung(&self) -> bool {
        self.written != self.rung
    }

    /// The newest WQE, given where it starts.
    #[inline(always)]
    pub fn newest(&self, index: u16) -> Written {
        Written { index, blocks: self.written.wrapping_sub(index) }
    }

    /// Adds flags to a WQE that has not been rung for.
    #[inline(always)]
    pub fn add_flags(&mut self, index: u16, flags: u8) {
        // SAFETY: the word lies in the WQE's first block.
        unsafe {
            let word = self.block(index).add(1);
            word.write(word.read() | flags_word(flags).to_be());
        }
    }

    pub fn is_signalled(&self, index: u16) -> bool {
        // SAFETY: the word lies in the WQE's first block.
        u64::from_be(unsafe { self.block(index).add(1).read() }) & flags_word(flag::CQ_UPDATE) != 0
    }

    /// Hands the device every WQE up to and including `last`.
    #[inline(always)]
    pub fn ring(&mut self, last: Written, doorbell: &mut Doorbell) {
        let is_lone = self.rung == last.index;
        self.rung = self.written;
        self.publish();
        if is_lone && doorbell.takes_copy_of(last.blocks.into()) {
            // SAFETY: the copy fits, and each block is reduced to the ring.
            unsafe {
                doorbell.copy(last.blocks.into(), |block| {
                    self.block(last.index.wrapping_add(block as u16))
                })
            }
        } else {
            // SAFETY: the block is reduced to the ring.
            doorbell.ring(unsafe { self.block(last.index).read() });
        }
    }

    /// Posts a NOP that asks for a completion in its BlueFlame copy, and in the ring only if
    /// `signalled`. A completion for an unsignalled one proves that the copy arrived whole.
    pub fn post_probe(&mut self, signalled: bool, doorbell: &mut Doorbell) -> u16 {
        let flags = if signalled { flag::CQ_UPDATE } else { 0 };
        let nop = self.begin().finish(Control { opcode: opcode::NOP, flags, immediate: 0 });
        let mut copy = [0; BLOCK / 8];
        // SAFETY: the block is reduced to the ring.
        (copy[0], copy[1]) =
            (unsafe { self.block(nop.index).read() }, flags_word(flag::CQ_UPDATE).to_be());
        self.rung = self.written;
        self.publish();
        assert!(doorbell.takes_copy_of(1));
        // SAFETY: one block fits, and `copy` is one.
        unsafe { doorbell.copy(1, |_| NonNull::from(&copy).cast()) };
        nop.index
    }

    #[inline(always)]
    fn publish(&mut self) {
        let (record, rung) = (self.record, u32::from(self.rung));
        barrier::before_device();
        // SAFETY: the record is valid by `new`'s contract.
        unsafe { record.write_volatile(rung.to_be()) };
    }

    #[inline(always)]
    fn block(&self, index: u16) -> NonNull<u64> {
        self.byte(usize::from(index) * BLOCK).cast()
    }

    #[inline(always)]
    fn byte(&self, offset: usize) -> NonNull<u8> {
        // SAFETY: the offset is reduced to the ring.
        unsafe { self.ring.add(offset & self.byte_mask) }
    }
}

impl Wqe<'_> {
    #[inline(always)]
    pub fn remote(&mut self, address: u64, key: u32) {
        self.push([address, u64::from(key) << 32]);
    }

    #[inline(always)]
    pub fn atomic(&mut self, swap_or_add: u64, compare: u64) {
        self.push([swap_or_add, compare]);
    }

    #[inline(always)]
    pub fn address_vector(&mut self, vector: &[u8; address_vector::LEN]) {
        for segment in vector.as_chunks::<8>().0.as_chunks().0 {
            self.push(segment.map(u64::from_be_bytes));
        }
    }

    #[inline(always)]
    pub fn data(&mut self, data: Data) {
        self.push(data.words());
    }

    /// # Safety
    /// The bytes must be no more than the ring holds.
    #[inline(always)]
    pub unsafe fn inline(&mut self, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let (segment, from) = (self.next_segment(), NonNull::from(bytes).cast::<u8>());
        let start = self.segments as usize * SEGMENT + inline::LEN;
        self.segments += inline_segments(bytes.len());
        // SAFETY: a segment holds the count. The bytes after it stay within the first block, or else
        // are split at the ring's end, and the caller vouches that the rest fits.
        unsafe {
            segment.cast::<u32>().write((marker::INLINE_SEG | bytes.len() as u32).to_be());
            let to = segment.add(inline::LEN);
            if start + bytes.len() <= BLOCK {
                return hugepages::copy(from, to, bytes.len());
            }
            let before_end =
                bytes.len().min(self.ring.byte_mask + 1 - to.offset_from_unsigned(self.ring.ring));
            from.copy_to_nonoverlapping(to, before_end);
            if before_end < bytes.len() {
                from.add(before_end)
                    .copy_to_nonoverlapping(self.ring.ring, bytes.len() - before_end);
            }
        }
    }

    #[inline(always)]
    pub fn finish(self, Control { opcode, flags, immediate }: Control) -> Written {
        let Self { ring, index, first_block, segments } = self;
        let identity = control::INDEX.place(index.into()) | control::OPCODE.place(opcode.into());
        let first =
            u64::from(identity) << 32 | u64::from(ring.qp_word | control::DS.place(segments));
        let blocks = segments.div_ceil(SEGMENTS_PER_BLOCK) as u16;
        ring.written = index.wrapping_add(blocks);
        // SAFETY: the segment lies in the first block.
        unsafe {
            first_block
                .cast()
                .write([first, flags_word(flags) | u64::from(immediate)].map(u64::to_be))
        };
        Written { index, blocks }
    }

    #[inline(always)]
    fn push(&mut self, words: [u64; 2]) {
        // SAFETY: the segment lies in the ring, and is aligned.
        unsafe { self.next_segment().cast().write(words.map(u64::to_be)) };
        self.segments += 1;
    }

    #[inline(always)]
    fn next_segment(&self) -> NonNull<u8> {
        let offset = self.segments as usize * SEGMENT;
        match offset < BLOCK {
            // SAFETY: a block never wraps.
            true => unsafe { self.first_block.add(offset) },
            false => self.ring.byte(usize::from(self.index) * BLOCK + offset),
        }
    }
}

/// The control segment's second word, with nothing in it but `flags`.
#[inline(always)]
fn flags_word(flags: u8) -> u64 {
    u64::from(control::FM_CE_SE.place(flags.into())) << 32
}
