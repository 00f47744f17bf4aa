//! The part of configuration space that a driver needs. Its registers are little-endian.

use std::fmt;

use crate::{Error, Function};

/// The offset of the vendor ID.
pub const VENDOR_ID: u16 = 0x00;
/// The offset of the device ID.
pub const DEVICE_ID: u16 = 0x02;
/// The offset of the command register.
pub const COMMAND: u16 = 0x04;
/// The offset of the subsystem ID, by which a board's maker tells its products apart.
pub const SUBSYSTEM_ID: u16 = 0x2e;
/// The command bit that lets the function answer accesses to its memory BARs.
pub const COMMAND_MEMORY: u16 = 1 << 1;
/// The command bit that lets the function start DMA.
pub const COMMAND_BUS_MASTER: u16 = 1 << 2;

/// Who made a function, and which model it is. Displayed as `lspci -n` does: `15b3:1017`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    /// The vendor ID.
    pub vendor: u16,
    /// The device ID.
    pub device: u16,
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:04x}", self.vendor, self.device)
    }
}

/// Reads the function's vendor and device IDs.
pub fn identity(function: &dyn Function) -> Result<Identity, Error> {
    Ok(Identity { vendor: read(function, VENDOR_ID)?, device: read(function, DEVICE_ID)? })
}

/// Reads the function's subsystem ID.
pub fn subsystem_id(function: &dyn Function) -> Result<u16, Error> {
    let mut bytes = [0; 2];
    function.read_config(SUBSYSTEM_ID, &mut bytes).map(|()| u16::from_le_bytes(bytes))
}

/// Allows or forbids DMA, and turns memory decoding on. Once it is forbidden, every earlier write
/// by the device has arrived: the answer to the read that checks it cannot overtake them.
pub fn set_bus_master(function: &dyn Function, on: bool) -> Result<(), Error> {
    let others = read(function, COMMAND)? & !COMMAND_BUS_MASTER;
    let written = others | COMMAND_MEMORY | if on { COMMAND_BUS_MASTER } else { 0 };
    function.write_config(COMMAND, &written.to_le_bytes())?;
    let read = read(function, COMMAND)?;
    if (read ^ written) & (COMMAND_MEMORY | COMMAND_BUS_MASTER) != 0 {
        return Err(Error::CommandIgnored { written, read });
    }
    Ok(())
}

/// Reads a register in which all ones is no valid value.
fn read(function: &dyn Function, offset: u16) -> Result<u16, Error> {
    let mut bytes = [0; 2];
    function.read_config(offset, &mut bytes)?;
    match u16::from_le_bytes(bytes) {
        u16::MAX => Err(Error::NotResponding),
        value => Ok(value),
    }
}
