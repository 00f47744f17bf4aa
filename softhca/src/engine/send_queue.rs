//! The device's end of a send queue: it parses WQEs, and reaches the data that they name.
//!
//! As on a card, a WQE is read from the ring each time that it is needed. Every position is reduced
//! to the ring, so no WQE, however wrong, leads outside it.

#![expect(unsafe_code, reason = "the ring is memory shared with the driver")]

use mlx5::register::uar::ADAPTER_PAGE_SIZE;
use mlx5::wqe::size::{BLOCK, SEGMENT};
use mlx5::wqe::{address_vector, control, data, data_len, flag, inline, marker, opcode, record};

use super::memory::{Memory, Place};
use super::order::Service;
use crate::iommu::{Pages, Record};
use crate::key::Rights;
use crate::link::Payload;
use crate::transport::Fault;

const SEGMENTS_PER_BLOCK: u32 = (BLOCK / SEGMENT) as u32;

/// What a completion needs to know of its WQE.
#[derive(Clone, Copy, Default)]
pub(super) struct Token {
    pub index: u16,
    pub opcode: u8,
    pub flags: u8,
}

/// A WQE's control segment, which is all that flushing it takes.
#[derive(Clone, Copy)]
pub(super) struct Control {
    pub token: Token,
    pub immediate: u32,
    pub segments: u32,
    /// Whether it names its own QP and its own place in the ring, with no carry into the modifier.
    pub is_in_place: bool,
}

/// A WQE that has been found well-formed.
#[derive(Clone, Copy)]
pub(super) struct Wqe {
    pub control: Control,
    pub len: u32,
    first_piece: Piece,
}

/// One data segment.
#[derive(Clone, Copy)]
struct Piece {
    source: Source,
    len: u32,
    /// The segment after it, counted from the WQE's start.
    end: u32,
}

#[derive(Clone, Copy)]
enum Source {
    /// At this byte of the ring.
    Inline(usize),
    Memory {
        key: u32,
        address: u64,
    },
}

pub(super) struct SendQueue {
    memory: Pages,
    record: Record,
    /// Where the ring starts in the QP's memory.
    offset: usize,
    byte_mask: usize,
    qp: u32,
    domain: u32,
    /// The first block not yet started or flushed.
    pub next: u16,
    /// The doorbell record, as of the last doorbell.
    pub posted: u16,
    /// The WQE that the last doorbell named.
    rung: u16,
    /// A NOP whose BlueFlame copy asked for a completion.
    pub signalled_by_copy: Option<u16>,
}

impl Control {
    #[inline(always)]
    pub fn blocks(&self) -> u16 {
        self.segments.div_ceil(SEGMENTS_PER_BLOCK).max(1) as u16
    }

    #[inline(always)]
    pub fn has(&self, flag: u8) -> bool {
        self.token.flags & flag != 0
    }
}

impl Token {
    #[inline(always)]
    pub fn is_signalled(self) -> bool {
        self.flags & flag::CQ_UPDATE != 0
    }
}

impl SendQueue {
    pub fn new(
        memory: Pages,
        record: Record,
        offset: usize,
        log_blocks: u32,
        qp: u32,
        domain: u32,
    ) -> Self {
        let byte_mask = (BLOCK << log_blocks) - 1;
        Self {
            memory,
            record,
            offset,
            byte_mask,
            qp,
            domain,
            next: 0,
            posted: 0,
            rung: u16::MAX,
            signalled_by_copy: None,
        }
    }

    pub fn blocks(&self) -> u32 {
        (self.byte_mask / BLOCK + 1) as u32
    }

    #[inline(always)]
    pub fn record(&self) -> u16 {
        self.record.word(record::SND_DBR) as u16
    }

    pub fn restart(&mut self) {
        (self.next, self.posted, self.rung, self.signalled_by_copy) = (0, 0, u16::MAX, None);
    }

    /// Reads the record, and says whether it covers the WQE that a doorbell names.
    ///
    /// A doorbell is a posted store, and each reading may show WQEs whose own doorbells are still on
    /// their way. So the queue can run more than a ring ahead of them, though they come in order.
    #[inline(always)]
    pub fn take_doorbell(&mut self, index: u16) -> bool {
        self.posted = self.record();
        let previous = std::mem::replace(&mut self.rung, index);
        let precedes = |earlier: u16, later: u16| later.wrapping_sub(earlier).cast_signed() > 0;
        u32::from(self.posted.wrapping_sub(index).wrapping_sub(1)) < self.blocks()
            || (precedes(previous, index)
                && precedes(index, self.next)
                && u32::from(self.waiting()) <= self.blocks())
    }

    /// The blocks that have been posted and not started.
    #[inline(always)]
    pub fn waiting(&self) -> u16 {
        self.posted.wrapping_sub(self.next)
    }

    /// Moves past the next WQE, though never past what was posted.
    #[inline(always)]
    pub fn pass(&mut self, control: &Control) {
        self.next = self.next.wrapping_add(control.blocks().min(self.waiting()));
    }

    /// Moves past a WQE that [`Self::fetch`] gave, and forgets its BlueFlame copy.
    pub fn pass_fetched(&mut self, control: &Control) {
        self.signalled_by_copy.take_if(|index| *index == control.token.index);
        self.pass(control);
    }

    /// Segment `position` of the WQE at block `index`.
    #[inline(always)]
    pub fn segment(&self, index: u16, position: u32) -> [u8; SEGMENT] {
        self.memory.segment(self.offset + self.byte_of(index, position))
    }

    pub fn segments<const N: usize>(&self, index: u16, first: u32) -> [u8; N] {
        let mut bytes = [0; N];
        for (position, segment) in (first..).zip(bytes.as_chunks_mut().0) {
            *segment = self.segment(index, position);
        }
        bytes
    }

    #[inline(always)]
    pub fn control(&self, index: u16) -> Control {
        let bytes = self.segment(index, 0);
        let (opcode, flags) =
            (control::OPCODE.get(&bytes) as u8, control::FM_CE_SE.get(&bytes) as u8);
        Control {
            token: Token { index, opcode, flags },
            immediate: control::IMM.get(&bytes),
            segments: control::DS.get(&bytes),
            is_in_place: control::OPMOD.get(&bytes) << 16 | control::INDEX.get(&bytes)
                == u32::from(index)
                && control::QPN.get(&bytes) == self.qp,
        }
    }

    /// Reads and checks the WQE at block `index`.
    #[inline]
    pub fn fetch(&self, index: u16, service: Service) -> Result<Wqe, Fault> {
        let mut control = self.control(index);
        if control.token.opcode == opcode::NOP && self.signalled_by_copy == Some(index) {
            control.token.flags |= flag::CQ_UPDATE;
        }
        self.parse(control, control.token.opcode, service)
    }

    /// Checks the rest of a WQE. `opcode` is the control segment's, given apart so that it can be a constant.
    #[inline(always)]
    pub fn parse(&self, control: Control, opcode: u8, service: Service) -> Result<Wqe, Fault> {
        let (start, receives) = match (service, opcode) {
            (_, opcode::NOP) => (control.segments.max(1), false),
            (Service::Rc, opcode::SEND | opcode::SEND_IMM) => (1, false),
            (Service::Rc, opcode::RDMA_WRITE | opcode::RDMA_WRITE_IMM) => (2, false),
            (Service::Rc, opcode::RDMA_READ) => (2, true),
            (Service::Rc, opcode::ATOMIC_CS | opcode::ATOMIC_FA) => (3, true),
            (Service::Ud, opcode::SEND | opcode::SEND_IMM) => {
                (1 + (address_vector::LEN / SEGMENT) as u32, false)
            }
            _ => return Err(Fault::LocalOperation),
        };
        if !control.is_in_place || control.segments < start {
            return Err(Fault::LocalOperation);
        }
        let index = control.token.index;
        let first_piece = match start < control.segments {
            true => self.piece(index, start),
            false => Piece { source: Source::Inline(0), len: 0, end: start },
        };
        let len = match first_piece.end == control.segments && !receives {
            true => first_piece.len,
            false => self.total_len(index, start, control.segments, receives)?,
        };
        Ok(Wqe { control, len, first_piece })
    }

    /// Copies the message's bytes from `offset` on.
    #[inline(always)]
    pub fn gather(
        &self,
        wqe: &Wqe,
        offset: u32,
        bytes: &mut [u8],
        memory: &mut Memory,
    ) -> Result<(), Fault> {
        if wqe.first_piece.end == wqe.control.segments {
            return self.read_piece(wqe.first_piece.source, offset as usize, bytes, memory);
        }
        self.for_each_piece(*wqe, offset, bytes.len(), &mut |source, skip, done, len| {
            self.read_piece(source, skip, &mut bytes[done..][..len], memory)
        })
    }

    /// Stores a response's bytes from `offset` on.
    pub fn scatter(
        &self,
        wqe: &Wqe,
        offset: u32,
        payload: Payload,
        memory: &mut Memory,
    ) -> Result<(), Fault> {
        if payload.len() == 0 {
            return Ok(());
        }
        self.for_each_piece(*wqe, offset, payload.len(), &mut |source, skip, done, len| {
            let Source::Memory { key, address } = source else { return Err(Fault::LocalOperation) };
            let place = Place { domain: self.domain, key, address }.offset_by(skip);
            memory
                .write(place, Rights::LOCAL_WRITE, payload.part(done, len))
                .map_err(|_| Fault::LocalProtection)
        })
    }

    #[inline(always)]
    fn byte_of(&self, index: u16, position: u32) -> usize {
        (usize::from(index) * BLOCK + position as usize * SEGMENT) & self.byte_mask
    }

    #[inline(always)]
    fn piece(&self, index: u16, position: u32) -> Piece {
        let bytes = self.segment(index, position);
        let count = data::BYTE_COUNT.get(&bytes);
        if count & marker::INLINE_SEG == 0 {
            let source =
                Source::Memory { key: data::LKEY.get(&bytes), address: data::ADDR.get(&bytes) };
            return Piece { source, len: data_len(count), end: position + 1 };
        }
        let len = count & !marker::INLINE_SEG;
        let end = position + (inline::LEN as u32 + len).div_ceil(SEGMENT as u32);
        Piece { source: Source::Inline(self.byte_of(index, position) + inline::LEN), len, end }
    }

    #[inline(never)]
    fn total_len(
        &self,
        index: u16,
        mut position: u32,
        end: u32,
        receives: bool,
    ) -> Result<u32, Fault> {
        let mut total = 0u32;
        while position < end {
            let piece = self.piece(index, position);
            if piece.end > end || (receives && matches!(piece.source, Source::Inline(_))) {
                return Err(Fault::LocalOperation);
            }
            total = total.checked_add(piece.len).ok_or(Fault::LocalLength)?;
            position = piece.end;
        }
        Ok(total)
    }

    /// Calls `visit(source, bytes to skip in it, bytes done, bytes to take)` over a part of the message.
    #[inline(never)]
    fn for_each_piece(
        &self,
        wqe: Wqe,
        mut skip: u32,
        len: usize,
        visit: &mut impl FnMut(Source, usize, usize, usize) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let (mut piece, mut done) = (wqe.first_piece, 0);
        loop {
            let skipped = skip.min(piece.len);
            let run = ((piece.len - skipped) as usize).min(len - done);
            visit(piece.source, skipped as usize, done, run)?;
            (skip, done) = (skip - skipped, done + run);
            if done == len {
                return Ok(());
            }
            if piece.end >= wqe.control.segments {
                return Err(Fault::LocalLength);
            }
            piece = self.piece(wqe.control.token.index, piece.end);
        }
    }

    #[inline(always)]
    fn read_piece(
        &self,
        source: Source,
        skip: usize,
        bytes: &mut [u8],
        memory: &mut Memory,
    ) -> Result<(), Fault> {
        match source {
            Source::Inline(start) if start % BLOCK + skip + bytes.len() <= BLOCK => {
                self.read_run(start + skip, bytes)
            }
            Source::Inline(start) => self.read_ring(start + skip, bytes),
            Source::Memory { key, address } => {
                let place = Place { domain: self.domain, key, address }.offset_by(skip);
                memory
                    .read(place, Rights::LOCAL_READ, bytes)
                    .map_err(|_| Fault::LocalProtection)?;
            }
        }
        Ok(())
    }

    /// Copies inline bytes that may cross pages, and the ring's end.
    #[inline(never)]
    fn read_ring(&self, mut start: usize, mut bytes: &mut [u8]) {
        while !bytes.is_empty() {
            start &= self.byte_mask;
            let room = (self.byte_mask + 1 - start)
                .min(ADAPTER_PAGE_SIZE - (self.offset + start) % ADAPTER_PAGE_SIZE);
            let (run, rest) = bytes.split_at_mut(room.min(bytes.len()));
            self.read_run(start, run);
            (start, bytes) = (start + run.len(), rest);
        }
    }

    /// The bytes must lie in one page.
    #[inline(always)]
    fn read_run(&self, start: usize, bytes: &mut [u8]) {
        let from = self.memory.at(self.offset + (start & self.byte_mask));
        // SAFETY: both callers keep the run within a page, and pages are mapped whole.
        unsafe { Payload::new(from, bytes.len()) }.copy_into(bytes);
    }
}
