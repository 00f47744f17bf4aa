//! A responder's window, beside what it must hold if only the logged requests have touched it.

use spinverbs::Window;
use spinverbs::softhca::{Execution, Operation};

use crate::work::{LONGEST, NOISE, Work};

pub struct Target {
    window: Window,
    expected: Vec<u8>,
}

impl Target {
    /// `window` must hold the noise.
    pub fn new(window: Window) -> Self {
        Self { window, expected: NOISE.clone() }
    }

    /// Follows one entry of the log, and returns what an atomic must have found.
    pub fn apply(&mut self, work: &Work, execution: &Execution) -> Option<u64> {
        let offset = work.offset();
        let word = self.expected[offset..].first_chunk_mut().unwrap();
        let found = u64::from_ne_bytes(*word);
        *word = match execution.operation {
            Operation::FetchAdd { addend, .. } => found.wrapping_add(addend),
            Operation::CompareSwap { expected, new, .. } if expected == found => new,
            Operation::CompareSwap { .. } => found,
            Operation::Write { .. } => {
                self.consume(work, execution.len as usize);
                return None;
            }
            Operation::Send | Operation::Read { .. } => return None,
        }
        .to_ne_bytes();
        Some(found)
    }

    /// Makes the word what `work`, a compare-and-swap, expects, so that about half of them swap.
    pub fn prime(&mut self, work: &Work) {
        let (offset, value) = (work.offset(), work.id.saturating_sub(1));
        self.check(offset, 8);
        self.window.store(offset, value).unwrap();
        self.expected[offset..][..8].copy_from_slice(&value.to_ne_bytes());
    }

    /// Takes a WRITE's bytes and puts the noise back, as an application reuses its memory. If they
    /// are placed again, it shows.
    fn consume(&mut self, work: &Work, len: usize) {
        let offset = work.offset();
        assert!(self.read(offset, len) == work.bytes(len), "corrupted: {work:?}");
        self.window.write(offset, &NOISE[offset..][..len]).unwrap();
        self.check(offset, LONGEST);
    }

    /// No request may be in mid-flight to these bytes.
    pub fn check(&self, offset: usize, len: usize) {
        let is_intact = self.read(offset, len) == self.expected[offset..][..len];
        assert!(
            is_intact,
            "memory has changed with nothing in the log, in {len} bytes at {offset}"
        );
    }

    fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.window.read(offset, &mut bytes).unwrap();
        bytes
    }
}
