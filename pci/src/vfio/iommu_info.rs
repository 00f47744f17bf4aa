//! The reply to `VFIO_IOMMU_GET_INFO`: a header, then a chain of capabilities.
//!
//! It is read as bytes, since older kernels do not align the capabilities.

use std::mem::offset_of;
use std::ops::RangeInclusive;

use vfio_bindings::bindings::vfio::{
    VFIO_IOMMU_INFO_CAPS, VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE, VFIO_IOMMU_TYPE1_INFO_DMA_AVAIL,
    vfio_info_cap_header as Capability, vfio_iommu_type1_info as Header,
    vfio_iommu_type1_info_cap_iova_range as IovaRanges,
    vfio_iommu_type1_info_dma_avail as DmaAvail, vfio_iova_range as IovaRange,
};

/// What an IOMMU with no mappings yet can take.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct IommuInfo {
    /// The addresses that it translates, less those reserved for interrupts and by firmware.
    pub(super) valid: Vec<RangeInclusive<u64>>,
    /// How many mappings the kernel allows, if it says.
    pub(super) mapping_limit: Option<usize>,
}

impl IommuInfo {
    /// Answers `None` if the reply does not list the valid addresses: they are never guessed.
    pub(super) fn parse(reply: &[u8]) -> Option<Self> {
        let ranges = capability(reply, VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE)?;
        let count = word(ranges, offset_of!(IovaRanges, nr_iovas))?;
        let range = |index| {
            let at = offset_of!(IovaRanges, iova_ranges) + index * size_of::<IovaRange>();
            let bound = |field| bytes(ranges, at + field).map(u64::from_ne_bytes);
            Some(bound(offset_of!(IovaRange, start))?..=bound(offset_of!(IovaRange, end))?)
        };
        Some(Self {
            valid: (0..count).map(range).collect::<Option<_>>()?,
            mapping_limit: capability(reply, VFIO_IOMMU_TYPE1_INFO_DMA_AVAIL)
                .and_then(|available| word(available, offset_of!(DmaAvail, avail))),
        })
    }
}

/// The reply from the start of capability `id` on.
fn capability(reply: &[u8], id: u32) -> Option<&[u8]> {
    if word(reply, offset_of!(Header, flags))? & VFIO_IOMMU_INFO_CAPS as usize == 0 {
        return None;
    }
    let (mut previous, mut offset) = (0, word(reply, offset_of!(Header, cap_offset))?);
    // The chain runs forwards, and ends at offset 0.
    while offset > previous {
        let capability = reply.get(offset..)?;
        if u32::from(u16::from_ne_bytes(bytes(capability, offset_of!(Capability, id))?)) == id {
            return Some(capability);
        }
        (previous, offset) = (offset, word(capability, offset_of!(Capability, next))?);
    }
    None
}

fn word(data: &[u8], offset: usize) -> Option<usize> {
    bytes(data, offset).map(|word| u32::from_ne_bytes(word) as usize)
}

fn bytes<const N: usize>(data: &[u8], offset: usize) -> Option<[u8; N]> {
    data.get(offset..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A reply for a 39-bit x86 IOMMU, laid out after `linux/vfio.h` with no padding.
    fn reply() -> Vec<u8> {
        let header = [116, 3, 0x4020_1000, 0, 24, 0];
        let migration = [2 | 1 << 16, 56, 0, 0, 0x1000, 0, 0x1000_0000, 0];
        let dma_avail = [3 | 1 << 16, 68, 65535];
        let ranges = [1 | 1 << 16, 0, 2, 0, 0, 0, 0xfedf_ffff, 0, 0xfef0_0000, 0, u32::MAX, 0x7f];
        let words = [&header[..], &migration, &dma_avail, &ranges].concat();
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }

    #[test]
    fn the_valid_ranges_and_the_mapping_limit_are_found_along_the_chain() {
        let valid = vec![0..=0xfedf_ffff, 0xfef0_0000..=(1 << 39) - 1];
        let expected = IommuInfo { valid, mapping_limit: Some(65535) };
        assert_eq!(IommuInfo::parse(&reply()), Some(expected));
    }

    #[test]
    fn the_mapping_limit_may_be_missing() {
        let mut reply = reply();
        reply[28] = 68;
        assert_eq!(IommuInfo::parse(&reply).unwrap().mapping_limit, None);
    }

    #[test]
    fn no_ranges_are_made_up_from_a_reply_that_lacks_them() {
        for len in 0..reply().len() {
            assert_eq!(IommuInfo::parse(&reply()[..len]), None, "cut to {len} bytes");
        }
        for (what, offset, byte) in [("no chain", 4, 1), ("an end", 60, 0), ("a loop", 60, 24)] {
            let mut reply = reply();
            reply[offset] = byte;
            assert_eq!(IommuInfo::parse(&reply), None, "{what}");
        }
    }
}
