//! The private record of what has been posted and not yet completed, oldest first.

use std::mem::MaybeUninit;

/// A bounded queue that numbers its entries. The counts are 64 bits wide, and never wrap.
pub(crate) struct Ledger<T> {
    /// Those from `retired` up to `posted` are initialised.
    entries: Box<[MaybeUninit<T>]>,
    mask: usize,
    posted: u64,
    retired: u64,
}

/// The oldest entry's number and place, which a loop can keep in registers.
pub(crate) struct Oldest<T> {
    pub number: u64,
    place: *const MaybeUninit<T>,
}

impl<T> Ledger<T> {
    /// # Panics
    /// Unless `capacity` is a power of two.
    pub fn new(capacity: u32) -> Self {
        assert!(capacity.is_power_of_two());
        let entries = Box::new_uninit_slice(capacity as usize);
        Self { entries, mask: capacity as usize - 1, posted: 0, retired: 0 }
    }

    #[inline(always)]
    pub fn posted(&self) -> u64 {
        self.posted
    }

    #[inline(always)]
    pub fn retired(&self) -> u64 {
        self.retired
    }

    #[inline(always)]
    pub fn len(&self) -> u64 {
        self.posted - self.retired
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.posted == self.retired
    }

    /// The position of entry `number` in the ledger, and in any table that runs beside it.
    #[inline(always)]
    pub fn position(&self, number: u64) -> usize {
        number as usize & self.mask
    }

    /// Counts from zero again.
    ///
    /// # Panics
    /// Unless it is empty.
    pub fn restart(&mut self) {
        assert_eq!(self.len(), 0);
        (self.posted, self.retired) = (0, 0);
    }

    /// # Safety
    /// The ledger must not be full.
    #[inline(always)]
    pub unsafe fn push(&mut self, entry: T) -> &T {
        debug_assert!(self.len() <= self.mask as u64);
        let (number, position) = (self.posted, self.position(self.posted));
        // SAFETY: the position is reduced to the table.
        let entry = unsafe { self.entries.get_unchecked_mut(position) }.write(entry);
        self.posted = number + 1;
        entry
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        // SAFETY: a ledger that is not empty has a run of at least one.
        (!self.is_empty()).then(|| unsafe { self.pop_at(&mut self.oldest()) })
    }

    /// How many of the oldest entries lie side by side.
    #[inline(always)]
    pub fn run_len(&self) -> usize {
        (self.len() as usize).min(self.mask + 1 - self.position(self.retired))
    }

    #[inline(always)]
    pub fn oldest(&self) -> Oldest<T> {
        // SAFETY: the position is reduced to the table.
        let place = unsafe { self.entries.as_ptr().add(self.position(self.retired)) };
        Oldest { number: self.retired, place }
    }

    /// Takes the oldest entry, and moves `oldest` on to the next.
    ///
    /// # Safety
    /// Since the ledger gave `oldest`, only this may have changed it, and no more often than
    /// [`Self::run_len`] then allowed.
    #[inline(always)]
    pub unsafe fn pop_at(&mut self, oldest: &mut Oldest<T>) -> T {
        debug_assert!(oldest.number == self.retired && !self.is_empty());
        let Oldest { number, place } = *oldest;
        self.retired = number + 1;
        // SAFETY: the entry was initialised, and no longer counts as such.
        unsafe {
            *oldest = Oldest { number: number + 1, place: place.add(1) };
            place.read().assume_init()
        }
    }

    /// The entry that has `index` older ones before it.
    #[inline(always)]
    pub fn get(&self, index: u64) -> Option<&T> {
        // SAFETY: the entry lies between `retired` and `posted`.
        (index < self.len())
            .then(|| unsafe { self.entries[self.position(self.retired + index)].assume_init_ref() })
    }

    /// The entry that has `index` older ones before it.
    pub fn get_mut(&mut self, index: u64) -> Option<&mut T> {
        let position = self.position(self.retired + index);
        // SAFETY: the entry lies between `retired` and `posted`.
        (index < self.len()).then(|| unsafe { self.entries[position].assume_init_mut() })
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (0..).map_while(|index| self.get(index))
    }
}

impl<T> Drop for Ledger<T> {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    #[test]
    fn entries_keep_their_order_as_the_counts_pass_each_power_of_two() {
        for start in [1 << 16, 1 << 24, 1 << 31, 1u64 << 32].map(|edge| edge - 3) {
            let mut ledger = Ledger::new(4);
            (ledger.posted, ledger.retired) = (start, start);
            for round in 0..3 {
                // SAFETY: three entries fit.
                (0..3).for_each(|n| _ = unsafe { ledger.push(round * 3 + n) });
                assert_eq!(ledger.len(), 3);
                assert!(ledger.iter().copied().eq(round * 3..round * 3 + 3));
                assert!(std::iter::from_fn(|| ledger.pop()).eq(round * 3..round * 3 + 3));
            }
        }
    }

    #[test]
    fn each_entry_is_dropped_once() {
        let witness = Rc::new(());
        let mut ledger = Ledger::new(4);
        // SAFETY: three entries fit.
        (0..3).for_each(|_| _ = unsafe { ledger.push(witness.clone()) });
        drop(ledger.pop());
        assert_eq!(Rc::strong_count(&witness), 3);
        drop(ledger);
        assert_eq!(Rc::strong_count(&witness), 1);
    }
}
