//! What can go wrong with a function, each with its remedy.

use std::io;

/// Why a function could not be claimed or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device, or the kernel on its behalf, failed.
    #[error("cannot {action}: {source}")]
    Device {
        /// What was tried, as the words after "cannot".
        action: &'static str,
        /// Why it failed.
        source: io::Error,
    },

    /// Configuration space reads as all ones.
    #[error("the device does not answer on the bus; look for PCIe errors in `dmesg`")]
    NotResponding,

    /// A write to the command register did not take effect.
    #[error(
        "the PCI command register reads {read:#06x} after a write of {written:#06x}; reset the device"
    )]
    CommandIgnored {
        /// The value written.
        written: u16,
        /// The value read back.
        read: u16,
    },

    /// No run of I/O addresses is long enough.
    #[error(
        "the device has no {len} contiguous bytes of I/O address space left; unmap some memory"
    )]
    IovaExhausted {
        /// The bytes to be mapped.
        len: usize,
    },

    /// No mapping starts at this address.
    #[error("no DMA mapping starts at I/O address {iova:#x}")]
    UnknownMapping {
        /// The address given.
        iova: u64,
    },
}
