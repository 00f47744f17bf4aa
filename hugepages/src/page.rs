//! Page sizes, and which of them suit a region.

use std::fmt;

/// The size of the pages behind a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PageSize {
    /// The host's ordinary pages: 4 KiB on x86-64, and up to 64 KiB elsewhere.
    Base,
    /// Reserved 2 MiB pages.
    Huge2M,
    /// Reserved 1 GiB pages.
    Huge1G,
}

impl PageSize {
    /// The bytes in one page.
    pub fn bytes(self) -> usize {
        match self {
            Self::Base => rustix::param::page_size(),
            Self::Huge2M => 2 << 20,
            Self::Huge1G => 1 << 30,
        }
    }

    /// Whether rounding `len` up to these pages leaves little of them unused.
    pub(crate) fn suits(self, len: usize) -> bool {
        let unused = len.wrapping_neg() % self.bytes();
        match self {
            Self::Base => true,
            Self::Huge2M => unused <= len,
            // These are scarce, and an idle part of one is a lot of pinned memory.
            Self::Huge1G => unused <= len / 4,
        }
    }
}

impl fmt::Display for PageSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Base => f.pad(&format!("{} KiB", self.bytes() >> 10)),
            Self::Huge2M => f.pad("2 MiB"),
            Self::Huge1G => f.pad("1 GiB"),
        }
    }
}

/// Which pages a region asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pages {
    /// The largest reserved pages that the region nearly fills, or else ordinary ones.
    #[default]
    Best,
    /// These pages, or an error.
    Exactly(PageSize),
}

/// Where a region's memory comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// The NUMA node to take it from; by default, the kernel chooses.
    pub numa_node: Option<u32>,
    /// The pages to build it of.
    pub pages: Pages,
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_2_mib_page_suits_a_region_that_fills_half_of_it() {
        let suited = [1, MIB - 1, MIB, 2 * MIB + 1].map(|len| PageSize::Huge2M.suits(len));
        assert_eq!(suited, [false, false, true, true]);
    }

    #[test]
    fn gigabyte_pages_suit_only_a_region_that_nearly_fills_them() {
        let suited = [64, 512, 900, 1024, 1025, 2000].map(|mib| PageSize::Huge1G.suits(mib * MIB));
        assert_eq!(suited, [false, false, true, true, false, true]);
    }

    #[test]
    fn sizes_are_ordered_and_shown_in_binary_units() {
        let sizes = [PageSize::Base, PageSize::Huge2M, PageSize::Huge1G];
        assert!(sizes.is_sorted() && sizes.map(PageSize::bytes).is_sorted());
        let [base, huge @ ..] = sizes.map(|size| size.to_string());
        assert!(["4 KiB", "16 KiB", "64 KiB"].contains(&base.as_str()));
        assert_eq!(huge, ["2 MiB", "1 GiB"]);
    }
}
