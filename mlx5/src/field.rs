//! Where a value lies in a big-endian structure, and how it is read and written.
//!
//! Accessors panic if the bytes are shorter than the field's end. Callers check a structure's
//! length once, against its `LEN`.

/// Bits `high` down to `low` of the 32-bit word at byte `offset`: the manual's `offset[high:low]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bits {
    /// The byte offset of the word.
    pub offset: usize,
    /// The most significant bit.
    pub high: u32,
    /// The least significant bit.
    pub low: u32,
}

impl Bits {
    /// The largest value that fits.
    #[inline(always)]
    pub const fn max(self) -> u32 {
        u32::MAX >> (31 - (self.high - self.low))
    }

    /// `value`, cut to the field's width, in its place within an otherwise empty word.
    #[inline(always)]
    pub const fn place(self, value: u32) -> u32 {
        (value & self.max()) << self.low
    }

    /// The field's value within its `word`.
    #[inline(always)]
    pub const fn extract(self, word: u32) -> u32 {
        (word >> self.low) & self.max()
    }

    /// Reads the field.
    #[inline(always)]
    pub fn get(self, bytes: &[u8]) -> u32 {
        self.extract(u32::from_be_bytes(array(bytes, self.offset)))
    }

    /// Whether any bit of the field is set.
    #[inline(always)]
    pub fn is_set(self, bytes: &[u8]) -> bool {
        self.get(bytes) != 0
    }

    /// Writes the field, and leaves its neighbours alone.
    #[inline(always)]
    pub fn set(self, bytes: &mut [u8], value: impl Into<u32>) {
        let value = value.into();
        debug_assert!(value <= self.max(), "{value:#x} does not fit {self:?}");
        let others = u32::from_be_bytes(array(bytes, self.offset)) & !self.place(u32::MAX);
        bytes[self.offset..][..4].copy_from_slice(&(others | self.place(value)).to_be_bytes());
    }
}

/// A 64-bit value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quad {
    /// The byte offset.
    pub offset: usize,
}

impl Quad {
    /// Reads the value.
    #[inline(always)]
    pub fn get(self, bytes: &[u8]) -> u64 {
        u64::from_be_bytes(array(bytes, self.offset))
    }

    /// Writes the value.
    #[inline(always)]
    pub fn set(self, bytes: &mut [u8], value: u64) {
        bytes[self.offset..][..8].copy_from_slice(&value.to_be_bytes());
    }
}

/// A run of bytes: an address, or a nested structure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The byte offset.
    pub offset: usize,
    /// The length in bytes.
    pub len: usize,
}

impl Span {
    /// The span's bytes.
    #[inline(always)]
    pub fn of(self, bytes: &[u8]) -> &[u8] {
        &bytes[self.offset..][..self.len]
    }

    /// The span's bytes, for writing.
    #[inline(always)]
    pub fn of_mut(self, bytes: &mut [u8]) -> &mut [u8] {
        &mut bytes[self.offset..][..self.len]
    }

    /// A copy of the span, whose length must be `N`.
    #[inline(always)]
    pub fn get<const N: usize>(self, bytes: &[u8]) -> [u8; N] {
        debug_assert_eq!(N, self.len);
        array(bytes, self.offset)
    }
}

/// The list of any length that ends a structure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct List {
    /// The byte offset of the first item.
    pub offset: usize,
    /// The bytes in an item.
    pub stride: usize,
}

impl List {
    /// The length of the whole structure when the list has `count` items.
    pub const fn len_with(self, count: usize) -> usize {
        self.offset + count * self.stride
    }

    /// Item `index` of a list of 64-bit values.
    pub const fn quad(self, index: usize) -> Quad {
        Quad { offset: self.len_with(index) }
    }
}

pub(crate) const fn bits(offset: usize, high: u32, low: u32) -> Bits {
    assert!(offset.is_multiple_of(4) && low <= high && high < 32);
    Bits { offset, high, low }
}

pub(crate) const fn quad(offset: usize) -> Quad {
    Quad { offset }
}

pub(crate) const fn span(offset: usize, len: usize) -> Span {
    Span { offset, len }
}

pub(crate) const fn list(offset: usize, stride: usize) -> List {
    List { offset, stride }
}

#[inline(always)]
fn array<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    *bytes[offset..].first_chunk().expect("the structure is shorter than its layout")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_written_big_endian_between_its_neighbours() {
        let mut bytes = [0xff; 8];
        bits(4, 19, 8).set(&mut bytes, 0x123u32);
        assert_eq!(bytes, [0xff, 0xff, 0xff, 0xff, 0xff, 0xf1, 0x23, 0xff]);
        assert_eq!(bits(4, 19, 8).get(&bytes), 0x123);
        assert_eq!(bits(4, 31, 0).get(&bytes), 0xfff1_23ff);
    }

    #[test]
    fn list_items_follow_the_fixed_part() {
        let pages = list(8, 8);
        let mut bytes = vec![0; pages.len_with(2)];
        pages.quad(1).set(&mut bytes, 0x0102_0304_0506_0708);
        assert_eq!(bytes[16..], [1, 2, 3, 4, 5, 6, 7, 8]);
    }
}
