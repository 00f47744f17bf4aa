//! Bytes that another process may be changing, and that are therefore only ever copied.

#![expect(unsafe_code, reason = "a payload lies in memory shared with a peer")]

use std::marker::PhantomData;
use std::ptr::NonNull;

#[derive(Clone, Copy)]
pub(crate) struct Payload<'a> {
    start: NonNull<u8>,
    len: usize,
    memory: PhantomData<&'a ()>,
}

impl<'a> Payload<'a> {
    /// # Safety
    /// `len` bytes at `start` must stay readable for `'a`.
    #[inline(always)]
    pub unsafe fn new(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// # Panics
    /// If the part does not lie inside the payload.
    #[inline(always)]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the part was just seen to lie inside.
        unsafe { Self::new(self.start.add(offset), len) }
    }

    /// # Safety
    /// `destination` must take the whole payload, and not overlap it.
    #[inline(always)]
    pub unsafe fn copy_to(self, destination: NonNull<u8>) {
        // SAFETY: the source is readable by `new`'s contract, and the destination by ours.
        unsafe { hugepages::copy(self.start, destination, self.len) }
    }

    /// # Panics
    /// If `bytes` is shorter than the payload.
    #[inline(always)]
    pub fn copy_into(self, bytes: &mut [u8]) {
        // SAFETY: the slice is long enough, and exclusive.
        unsafe { self.copy_to(NonNull::from(&mut bytes[..self.len]).cast()) }
    }
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the slice is borrowed for `'a`.
        unsafe { Self::new(NonNull::from(bytes).cast(), bytes.len()) }
    }
}
