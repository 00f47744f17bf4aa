//! The client's memory. Behind an IOMMU it arrives a page at a time, so each file is mapped once,
//! whole, and every piece points into that mapping.

#![expect(unsafe_code, reason = "the memory is shared with the client")]

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use mlx5::register::uar::ADAPTER_PAGE_SIZE;

use crate::iommu::Mapping;

#[derive(Default)]
pub(super) struct Files {
    /// By device, inode and whether the mapping is writable.
    mapped: HashMap<(u64, u64, bool), Arc<MmapRaw>>,
}

impl Files {
    /// The `len` bytes at `offset` of `file`, to appear at `iova`.
    pub fn piece(
        &mut self,
        file: &File,
        offset: u64,
        iova: u64,
        len: u64,
        writable: bool,
    ) -> io::Result<Mapping> {
        let metadata = file.metadata()?;
        if !(offset | iova).is_multiple_of(ADAPTER_PAGE_SIZE as u64) {
            return Err(io::Error::other("it does not start on a page"));
        }
        let end = offset
            .checked_add(len)
            .filter(|&end| end <= metadata.len() && iova.checked_add(len).is_some());
        let end = end.ok_or_else(|| {
            io::Error::other("it runs past the end of its file or of the address space")
        })?;

        let identity = (metadata.dev(), metadata.ino(), writable);
        let whole = match self.mapped.get(&identity) {
            Some(whole) if whole.len() as u64 >= end => whole.clone(),
            _ => {
                let mut options = MmapOptions::new();
                options.len(metadata.len() as usize);
                let whole =
                    if writable { options.map_raw(file) } else { options.map_raw_read_only(file) };
                self.mapped.entry(identity).insert_entry(Arc::new(whole?)).get().clone()
            }
        };
        let host = NonNull::new(whole.as_mut_ptr().wrapping_add(offset as usize));
        let host = host.expect("the kernel maps nothing at address 0");
        // SAFETY: the piece lies within `whole`, which has its protection, and starts on a page.
        Ok(unsafe { Mapping::new(iova, len, writable, host, whole) })
    }
}
