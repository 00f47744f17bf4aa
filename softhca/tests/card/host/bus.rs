//! How the host reaches a card, and the memory that they share.

#![expect(unsafe_code, reason = "the memory is shared with the card")]

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use hugepages::{Placement, Region};
use mlx5::register::uar;
use pci::{Caching, DoorbellRegister, DoorbellWindow, Function, Share};
use softhca::{Options, SoftHca};

use super::PAGE;

pub trait Bus {
    fn write_config(&mut self, offset: u16, bytes: &[u8]);
    fn read(&mut self, offset: usize) -> [u8; 4];
    fn write(&mut self, offset: usize, bytes: &[u8]);
    /// Prepares the UAR at this offset for queues.
    fn adopt(&mut self, page: usize);
    fn ring(&mut self, page: usize, doorbell: [u8; 8]);
    fn step(&mut self);
}

/// A card in this process.
pub struct Local {
    pub card: SoftHca,
    pub engines: Vec<Box<dyn Share>>,
    /// Each UAR's offset and window, and the doorbells that it has taken.
    windows: Vec<(usize, DoorbellWindow, usize)>,
}

impl Local {
    pub fn new(options: Options) -> (Self, Memory) {
        let len = (12 << 20) + (options.pages.init + 2 * options.pages.grant) as usize * PAGE;
        let bus = Self { card: SoftHca::new(options), engines: Vec::new(), windows: Vec::new() };
        let memory = bus.map(len);
        (bus, memory)
    }

    pub fn map(&self, len: usize) -> Memory {
        let region = Arc::new(Region::allocate(len, Placement::default()).unwrap());
        let iova = self.card.map_dma(region.clone()).unwrap();
        // SAFETY: a region is writable for as long as it lives.
        unsafe { Memory::new(region.as_ptr(), iova, len, region) }
    }

    /// Maps the UAR at this offset for write-combining, in place of its uncached window.
    pub fn combine(&mut self, page: usize) {
        let window = self.card.map_doorbell(Self::register(page), Caching::WriteCombining).unwrap();
        self.windows.push((page, window.unwrap(), 0));
        self.step();
    }

    /// Copies a WQE to one half of the register that was mapped last.
    pub fn copy(&mut self, half: usize, wqe: &[u8]) {
        let window = &self.windows.last().unwrap().1;
        assert!(half < window.slots() && wqe.len() <= window.slot_len());
        // SAFETY: the bytes were just seen to lie within the window.
        unsafe {
            window
                .base()
                .add(half * window.slot_len())
                .cast::<u8>()
                .as_ptr()
                .copy_from(wqe.as_ptr(), wqe.len())
        };
    }

    pub fn register(page: usize) -> DoorbellRegister {
        DoorbellRegister { page, offset: uar::BF_OFFSET, half_len: uar::DOORBELL_HALF_SIZE }
    }
}

impl Bus for Local {
    fn write_config(&mut self, offset: u16, bytes: &[u8]) {
        self.card.write_config(offset, bytes).unwrap();
    }

    fn read(&mut self, offset: usize) -> [u8; 4] {
        self.card.read_register(offset)
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.card.write_register(offset, bytes.try_into().unwrap());
    }

    fn adopt(&mut self, page: usize) {
        self.engines.extend(self.card.adopt(page).unwrap());
        let window = self.card.map_doorbell(Self::register(page), Caching::Uncached).unwrap();
        self.windows.push((page, window.unwrap(), 0));
    }

    fn ring(&mut self, page: usize, doorbell: [u8; 8]) {
        let (_, window, rung) = self.windows.iter_mut().rfind(|window| window.0 == page).unwrap();
        let offset = *rung % window.slots() * window.slot_len();
        *rung += 1;
        // SAFETY: the slot lies within the window, and is aligned.
        unsafe { window.base().add(offset).cast().write_volatile(u64::from_ne_bytes(doorbell)) };
    }

    fn step(&mut self) {
        self.card.step();
        self.engines.iter_mut().for_each(|engine| engine.step());
    }
}

/// Mapped memory, handed out from its start and never taken back.
pub struct Memory {
    pub iova: u64,
    host: NonNull<u8>,
    len: usize,
    next: u64,
    _owner: Arc<dyn Any>,
}

impl Memory {
    /// # Safety
    /// While `owner` lives, `len` bytes at `host` must be writable.
    pub unsafe fn new(host: NonNull<u8>, iova: u64, len: usize, owner: Arc<dyn Any>) -> Self {
        Self { iova, host, len, next: iova, _owner: owner }
    }

    /// Zeroed pages, aligned to their size rounded up to a power of two.
    pub fn allocate(&mut self, len: usize) -> u64 {
        let len = len.next_multiple_of(PAGE) as u64;
        let start = self.next.next_multiple_of(len.next_power_of_two());
        self.next = start + len;
        start
    }

    /// Reads from the end, where owner bits lie, so that the rest is at least as new.
    pub fn read(&self, iova: u64, len: usize) -> Vec<u8> {
        let start = self.locate(iova, len);
        let mut bytes = vec![0; len];
        for (index, byte) in bytes.iter_mut().enumerate().rev() {
            // SAFETY: the range was found to be mapped.
            *byte = unsafe { start.add(index).read_volatile() };
            fence(Ordering::Acquire);
        }
        bytes
    }

    pub fn write(&self, iova: u64, bytes: &[u8]) {
        // SAFETY: the range was found to be mapped.
        unsafe { self.locate(iova, bytes.len()).as_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
        fence(Ordering::Release);
    }

    fn locate(&self, iova: u64, len: usize) -> NonNull<u8> {
        let offset = (iova - self.iova) as usize;
        assert!(offset + len <= self.len, "the host is out of memory");
        // SAFETY: the offset lies within the memory.
        unsafe { self.host.add(offset) }
    }
}
