//! What this process holds of the host, for showing that recovery leaks nothing.

use std::sync::Mutex;
use std::{fs, io};

use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub struct Footprint {
    /// Resident, in ordinary and in reserved huge pages.
    pub memory_bytes: u64,
    pub descriptors: usize,
}

impl Footprint {
    pub fn now() -> Result<Self> {
        // Otherwise one end would count the files that the other is reading.
        static READING: Mutex<()> = Mutex::new(());
        let _turn = READING.lock();
        Self::read().map_err(Error::Footprint)
    }

    fn read() -> io::Result<Self> {
        let status = fs::read_to_string("/proc/self/status")?;
        let sizes = status.lines().filter_map(|line| {
            let size = line.strip_prefix("VmRSS:").or(line.strip_prefix("HugetlbPages:"))?;
            size.trim_end_matches("kB").trim().parse::<u64>().ok()
        });
        // Less the one that lists them.
        let descriptors = fs::read_dir("/proc/self/fd")?.count() - 1;
        Ok(Self { memory_bytes: 1024 * sizes.sum::<u64>(), descriptors })
    }
}
