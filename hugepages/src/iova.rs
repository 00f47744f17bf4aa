//! An allocator of addresses, which owns no memory.
//!
//! The free runs are disjoint and never adjacent, and both indexes list the same runs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

/// How many runs that alignment may rule out are tried before one that is sure to fit.
const TIGHT_FITS_TRIED: usize = 16;

/// The free part of an address space. Address 0 is never part of it, so that a device which follows
/// a cleared pointer faults.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IovaSpace {
    /// The length of each free run, by its start.
    by_start: BTreeMap<u64, u64>,
    /// The same runs, as length and start.
    by_len: BTreeSet<(u64, u64)>,
}

impl IovaSpace {
    /// A space in which the `valid` addresses are free. The ranges may overlap and come in any order.
    pub fn new(valid: impl IntoIterator<Item = RangeInclusive<u64>>) -> Self {
        let mut space = Self::default();
        for range in valid {
            space.release(*range.start(), *range.end());
        }
        space
    }

    /// Takes `len` addresses that start at a multiple of `align`, from the low end of a run that
    /// fits them closely. Answers `None` if none fits, or if either argument is 0.
    ///
    /// The time is logarithmic in the number of runs, until none has `len + align` addresses.
    pub fn allocate(&mut self, len: u64, align: u64) -> Option<u64> {
        if len == 0 || align == 0 {
            return None;
        }
        let fit = |&(run_len, start): &(u64, u64)| {
            let iova = start.checked_next_multiple_of(align)?;
            (iova - start <= run_len - len).then_some((start, iova))
        };
        let at_least = |len| self.by_len.range((len, 0)..);
        let (start, iova) = at_least(len)
            .take(TIGHT_FITS_TRIED)
            .chain(at_least(len.saturating_add(align - 1)).take(1))
            .chain(at_least(len).skip(TIGHT_FITS_TRIED))
            .find_map(fit)?;

        let last = self.remove(start);
        if start < iova {
            self.insert(start, iova - 1);
        }
        if iova + (len - 1) < last {
            self.insert(iova + len, last);
        }
        Some(iova)
    }

    /// Makes `len` addresses at `iova` free, joining them to their free neighbours. They need not
    /// have come from [`allocate`](Self::allocate), so this also grows the space.
    pub fn free(&mut self, iova: u64, len: u64) {
        if len > 0 {
            self.release(iova, iova.saturating_add(len - 1));
        }
    }

    fn release(&mut self, first: u64, mut last: u64) {
        let mut first = first.max(1);
        if first > last {
            return;
        }
        while let Some((&start, &len)) = self.by_start.range(..=last.saturating_add(1)).next_back()
            && start.saturating_add(len) >= first
        {
            first = first.min(start);
            last = last.max(self.remove(start));
        }
        self.insert(first, last);
    }

    fn insert(&mut self, first: u64, last: u64) {
        // Address 0 is never free, so even the longest run's length fits.
        let len = last - first + 1;
        self.by_start.insert(first, len);
        self.by_len.insert((len, first));
    }

    /// Forgets the run at `start`, and returns its last address.
    fn remove(&mut self, start: u64) -> u64 {
        let len = self.by_start.remove(&start).expect("both indexes list the run");
        self.by_len.remove(&(len, start));
        start + (len - 1)
    }
}
