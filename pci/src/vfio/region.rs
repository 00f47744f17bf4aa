//! Configuration space and the BARs, which VFIO offers as stretches of the device's file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use memmap2::{MmapOptions, MmapRaw};

/// One stretch of a device's file. No access strays out of it into the next.
pub(super) struct DeviceRegion {
    pub(super) file: File,
    pub(super) start: u64,
    pub(super) len: usize,
}

impl DeviceRegion {
    pub(super) fn read(&self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(bytes, self.position(offset, bytes.len())?)
    }

    pub(super) fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, self.position(offset, bytes.len())?)
    }

    pub(super) fn map(&self, area: &Range<usize>) -> io::Result<MmapRaw> {
        let position = self.position(area.start, area.len())?;
        MmapOptions::new().offset(position).len(area.len()).map_raw(&self.file)
    }

    fn position(&self, offset: usize, len: usize) -> io::Result<u64> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            let message = format!("{len} bytes at {offset:#x} pass its end at {:#x}", self.len);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        Ok(self.start + offset as u64)
    }
}
