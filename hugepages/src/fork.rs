//! Ownership that a forked child does not share.

#![expect(unsafe_code, reason = "the value is dropped in one process only")]

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::process;

/// A value that is dropped only in the process that made it.
///
/// A forked child has a copy of the value but not of what it stands for: a device is still the
/// parent's, and a region's addresses may by now hold something else.
#[derive(Debug)]
pub struct ForkGuard<T> {
    value: ManuallyDrop<T>,
    owner: u32,
}

impl<T> ForkGuard<T> {
    /// Ties `value` to this process.
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), owner: process::id() }
    }

    /// Whether this is a child's copy. Costs a system call.
    pub fn is_inherited(&self) -> bool {
        self.owner != process::id()
    }
}

impl<T> Deref for ForkGuard<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for ForkGuard<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: nothing uses the value after its guard is dropped.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}
