//! Memory that the device can reach, with one owner at a time.
//!
//! A [`Buffer`] is one pointer to a descriptor in private memory. Whoever holds it owns the bytes:
//! the application, or a queue's ledger while the device works on them. So a reference to the bytes
//! never exists while the device may write them. Every buffer holds a count on its pool, so memory
//! outlives its poller for as long as anybody can name it.

#![expect(unsafe_code, reason = "buffers are memory shared with the device")]

use std::cell::{Cell, RefCell};
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::slice;

use wire::network::PREFIX_LEN;

use crate::driver::Dma;
use crate::error::Error;
use crate::ring::Swapped;

const LINE: usize = 64;
/// Before each pooled buffer, for the network header of a datagram.
const HEADROOM: usize = PREFIX_LEN.next_multiple_of(LINE);

/// Bytes that can be sent, received into or exposed, on the poller that made them.
///
/// It dereferences to its first [`len`](slice::len) bytes. Posting moves it to the device, its
/// completion gives it back, and dropping it returns it to its pool.
///
/// Several buffers make one message, without copying, when they are [chained](Self::chain).
pub struct Buffer(NonNull<Descriptor>);

#[repr(align(64))]
struct Descriptor {
    bytes: NonNull<u8>,
    iova: Swapped<u64>,
    len: u32,
    capacity: u32,
    /// The pool, unless buffers are chained to this one: one comparison tells both.
    lone_of: *const Pool,
    pool: *const Pool,
    /// The rest of a chain, or of the pool's free list.
    next: Option<NonNull<Descriptor>>,
    /// The memory of a buffer that is not one of the pool's.
    own_memory: Option<Box<Dma>>,
    /// What the CQE said of the sender of the datagram in it.
    source: u32,
}

/// A poller's buffers of one size.
#[derive(Default)]
pub(crate) struct Pool {
    /// Last in, first out, so that the buffer taken is the one most likely to be in cache.
    free: Cell<Option<NonNull<Descriptor>>>,
    slabs: RefCell<Vec<Slab>>,
}

struct Slab {
    descriptors: NonNull<[Descriptor]>,
    _memory: Dma,
}

impl Pool {
    /// The memory that `count` buffers of `capacity` bytes take.
    pub fn slab_len(count: u32, capacity: u32) -> usize {
        count as usize * Self::stride(capacity)
    }

    /// An odd number of cache lines, so that the starts of buffers spread over all cache sets.
    fn stride(capacity: u32) -> usize {
        ((HEADROOM + capacity as usize).div_ceil(LINE) | 1) * LINE
    }

    /// Cuts `memory` into `count` more buffers.
    pub fn grow(self: &Rc<Self>, memory: Dma, count: u32, capacity: u32) {
        assert!(Self::slab_len(count, capacity) <= memory.len());
        let describe = |index| {
            Descriptor::new(&memory, index * Self::stride(capacity) + HEADROOM, capacity, self)
        };
        let descriptors = NonNull::from(Box::leak((0..count as usize).map(describe).collect()));
        for index in (0..count as usize).rev() {
            // SAFETY: the index lies in the slice, and nothing else refers to the descriptor yet.
            unsafe { self.push_free(descriptors.cast::<Descriptor>().add(index)) };
        }
        self.slabs.borrow_mut().push(Slab { descriptors, _memory: memory });
    }

    /// An empty buffer, if any is free.
    #[inline(always)]
    pub fn take(self: &Rc<Self>) -> Option<Buffer> {
        let mut descriptor = self.free.get()?;
        // SAFETY: the free list owns its descriptors.
        let fields = unsafe { descriptor.as_mut() };
        self.free.set(fields.next.take());
        fields.len = 0;
        Some(self.lend(descriptor))
    }

    /// A buffer that is the first `len` bytes of `memory`, and frees it when dropped.
    pub fn adopt(self: &Rc<Self>, memory: Dma, len: u32) -> Buffer {
        assert!(len as usize <= memory.len());
        let descriptor = Descriptor { len, ..Descriptor::new(&memory, 0, len, self) };
        let descriptor = Descriptor { own_memory: Some(Box::new(memory)), ..descriptor };
        self.lend(Box::leak(Box::new(descriptor)).into())
    }

    /// The buffers that exist outside the pool.
    pub fn lent(self: &Rc<Self>) -> usize {
        Rc::strong_count(self) - 1
    }

    #[inline(always)]
    fn lend(self: &Rc<Self>, descriptor: NonNull<Descriptor>) -> Buffer {
        std::mem::forget(Rc::clone(self));
        Buffer(descriptor)
    }

    /// # Safety
    /// The descriptor must be from one of this pool's slabs, and have no other owner.
    #[inline(always)]
    unsafe fn push_free(&self, mut descriptor: NonNull<Descriptor>) {
        // SAFETY: the caller hands it over.
        unsafe { descriptor.as_mut() }.next = self.free.replace(Some(descriptor));
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // SAFETY: they were leaked from a box, and the pool outlives every buffer.
        drop(unsafe { Box::from_raw(self.descriptors.as_ptr()) });
    }
}

impl Descriptor {
    fn new(memory: &Dma, offset: usize, capacity: u32, pool: &Rc<Pool>) -> Self {
        // SAFETY: both callers have checked that the buffer lies in the memory.
        let bytes = unsafe { memory.as_ptr().add(offset) };
        let (iova, pool) = (memory.iova() + offset as u64, Rc::as_ptr(pool));
        Self {
            bytes,
            iova: iova.into(),
            len: 0,
            capacity,
            lone_of: pool,
            pool,
            next: None,
            own_memory: None,
            source: 0,
        }
    }
}

impl Buffer {
    /// The most bytes that it can hold.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.fields().capacity as usize
    }

    /// Changes the length, without touching the bytes. Those that it gains hold whatever they held
    /// last: zeros, or part of an earlier message of this poller's.
    ///
    /// # Errors
    /// [`Error::BufferTooSmall`] beyond the capacity.
    #[inline(always)]
    pub fn set_len(&mut self, len: usize) -> Result<(), Error> {
        if len > self.capacity() {
            return Err(Error::BufferTooSmall { len, capacity: self.capacity() });
        }
        self.fields_mut().len = len as u32;
        Ok(())
    }

    /// Copies `bytes` to the end.
    ///
    /// # Errors
    /// [`Error::BufferTooSmall`] if they do not fit. The buffer is then unchanged.
    #[inline(always)]
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let start = self.len();
        self.set_len(start + bytes.len())?;
        self[start..].copy_from_slice(bytes);
        Ok(())
    }

    /// Makes a gather list: the message is this buffer's bytes, those of any already chained, then
    /// `next`'s. A READ scatters over a chain in the same order.
    #[must_use]
    pub fn chain(mut self, next: Buffer) -> Self {
        let mut last = self.fields_mut();
        while let Some(mut following) = last.next {
            // SAFETY: a buffer owns its whole chain.
            last = unsafe { following.as_mut() };
        }
        (last.next, last.lone_of) = (Some(ManuallyDrop::new(next).0), ptr::null());
        self
    }

    /// Detaches and returns the rest of the chain, if there is any.
    pub fn unchain(&mut self) -> Option<Buffer> {
        let fields = self.fields_mut();
        fields.lone_of = fields.pool;
        fields.next.take().map(Buffer)
    }

    #[inline(always)]
    pub(crate) fn iova(&self) -> Swapped<u64> {
        self.fields().iova
    }

    pub(crate) fn as_raw(&self) -> NonNull<u8> {
        self.fields().bytes
    }

    /// The length, without making a reference to the bytes.
    #[inline(always)]
    pub(crate) fn filled(&self) -> u32 {
        self.fields().len
    }

    /// Whether it is one buffer, not a chain, and `pool`'s.
    #[inline(always)]
    pub(crate) fn is_lone_of(&self, pool: *const Pool) -> bool {
        ptr::eq(self.fields().lone_of, pool)
    }

    pub(crate) fn is_all_of(&self, pool: *const Pool) -> bool {
        self.descriptors().all(|part| ptr::eq(part.pool, pool))
    }

    /// The I/O address and length of each buffer in the chain that has any bytes.
    pub(crate) fn parts(&self) -> impl Iterator<Item = (Swapped<u64>, u32)> {
        self.descriptors().map(|part| (part.iova, part.len)).filter(|part| part.1 != 0)
    }

    pub(crate) fn has_headroom(&self) -> bool {
        self.fields().own_memory.is_none()
    }

    /// Records that the device has put `len` bytes in it.
    #[inline(always)]
    pub(crate) fn set_received(&mut self, len: u32) {
        self.fields_mut().len = len;
    }

    pub(crate) fn set_source(&mut self, source: u32) {
        self.fields_mut().source = source;
    }

    /// What was recorded with the datagram in it, and the bytes before that.
    pub(crate) fn source(&self) -> Option<(u32, &[u8; PREFIX_LEN])> {
        // SAFETY: the headroom belongs to the buffer.
        let prefix = || unsafe { self.as_raw().sub(PREFIX_LEN).cast().as_ref() };
        self.has_headroom().then(|| (self.fields().source, prefix()))
    }

    /// A length comes from the device, and is not trusted with memory safety.
    #[inline(always)]
    fn readable(&self) -> usize {
        self.fields().len.min(self.fields().capacity) as usize
    }

    fn descriptors(&self) -> impl Iterator<Item = &Descriptor> {
        // SAFETY: a buffer owns its whole chain.
        let follow = |next: NonNull<Descriptor>| unsafe { next.as_ref() };
        std::iter::successors(Some(self.fields()), move |part| part.next.map(follow))
    }

    #[inline(always)]
    fn fields(&self) -> &Descriptor {
        // SAFETY: a buffer owns its descriptor.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    fn fields_mut(&mut self) -> &mut Descriptor {
        // SAFETY: a buffer owns its descriptor.
        unsafe { self.0.as_mut() }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped and initialised, and the device does not have them.
        unsafe { slice::from_raw_parts(self.fields().bytes.as_ptr(), self.readable()) }
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.fields().bytes.as_ptr(), self.readable()) }
    }
}

impl Drop for Buffer {
    #[inline(always)]
    fn drop(&mut self) {
        /// # Safety
        /// The descriptor must be that of a buffer that is going away, with its chain detached.
        #[inline(always)]
        unsafe fn release(descriptor: NonNull<Descriptor>) {
            // SAFETY: the descriptor holds a count on its pool, and came from a slab or from `adopt`.
            unsafe {
                let pool = Rc::from_raw(descriptor.as_ref().pool);
                match descriptor.as_ref().own_memory {
                    None => pool.push_free(descriptor),
                    Some(_) => drop(Box::from_raw(descriptor.as_ptr())),
                }
            }
        }

        /// A loop, since a chain may be longer than the stack is deep.
        #[cold]
        unsafe fn release_chain(first: NonNull<Descriptor>) {
            let mut rest = Some(first);
            while let Some(descriptor) = rest {
                rest = ManuallyDrop::new(Buffer(descriptor))
                    .unchain()
                    .map(|rest| ManuallyDrop::new(rest).0);
                // SAFETY: a buffer owns its whole chain.
                unsafe { release(descriptor) };
            }
        }

        let is_plain = self.fields().next.is_none() && self.has_headroom();
        // SAFETY: the buffer is going away.
        unsafe { if is_plain { release(self.0) } else { release_chain(self.0) } }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.filled())
            .field("capacity", &self.capacity())
            .field("chained", &(self.descriptors().count() - 1))
            .finish()
    }
}
