//! Telling whether firmware is alive, from registers alone.

use std::time::Duration;

use mlx5::Bits;
use mlx5::register::{health_buffer, health_syndrome, initial_seg, nic_interface};

use super::bus::Bus;
use super::error::{DeviceError, Result};

/// The checks in a row that must find the counter unchanged.
const MISSES_ALLOWED: u32 = 3;

/// The periodic check.
pub(super) struct Health {
    last_check: Duration,
    counter: Option<u32>,
    misses: u32,
}

impl Health {
    pub fn new(bus: &Bus) -> Self {
        Self { last_check: bus.now(), counter: None, misses: 0 }
    }

    /// Looks at the device if a check is due.
    pub fn check(&mut self, bus: &Bus) -> Result<()> {
        let now = bus.now();
        if now - self.last_check < bus.timeouts.health_interval {
            return Ok(());
        }
        self.last_check = now;
        check_sensors(bus)?;
        let counter = Some(bus.read(initial_seg::HEALTH_COUNTER));
        self.misses = if counter == self.counter { self.misses + 1 } else { 0 };
        self.counter = counter;
        if self.misses == MISSES_ALLOWED {
            return Err(dead(bus, "its health counter has stopped"));
        }
        Ok(())
    }
}

/// Fails on any sign that is fatal by itself. A syndrome alone is not: firmware also reports
/// trouble that it survives.
pub(super) fn check_sensors(bus: &Bus) -> Result<()> {
    check_health_buffer(bus)?;
    match bus.read(initial_seg::NIC_INTERFACE) {
        nic_interface::DISABLED => Err(dead(bus, "it has disabled the function")),
        nic_interface::SW_RESET => Err(dead(bus, "another function has reset the card")),
        _ => Ok(()),
    }
}

/// The signs that mean something even before firmware has a command queue.
pub(super) fn check_health_buffer(bus: &Bus) -> Result<()> {
    if read(bus, health_buffer::FW_VERSION) == u32::MAX {
        return Err(DeviceError::NotResponding);
    }
    if read(bus, health_buffer::RFR) != 0 && read(bus, health_buffer::SYND) != 0 {
        return Err(dead(bus, "it asks to be reset"));
    }
    Ok(())
}

fn read(bus: &Bus, field: Bits) -> u32 {
    bus.read(Bits { offset: initial_seg::HEALTH_BUFFER.offset + field.offset, ..field })
}

fn dead(bus: &Bus, symptom: &'static str) -> DeviceError {
    let syndrome = read(bus, health_buffer::SYND);
    let cause = match syndrome {
        health_syndrome::FW_INTERNAL_ERR => "it failed an internal check",
        health_syndrome::DEAD_IRISC => "one of its processors has stopped",
        health_syndrome::HW_FATAL_ERR => "the hardware has failed",
        health_syndrome::FW_CRC_ERR => "its image is corrupt",
        health_syndrome::ICM_FETCH_PCI_ERR => "it could not read its pages in host memory",
        health_syndrome::ICM_PAGE_ERR => "one of its pages in host memory is bad",
        health_syndrome::ASYNCHRONOUS_EQ_BUF_OVERRUN => "the event queue overflowed",
        health_syndrome::EQ_IN_ERR => "an event queue is in error",
        health_syndrome::EQ_INV => "an event queue does not exist",
        health_syndrome::FFSER_ERR => "the hardware reported an internal error",
        health_syndrome::HIGH_TEMP_ERR => "the card is too hot",
        _ => symptom,
    };
    let extended_syndrome = read(bus, health_buffer::EXT_SYND) as u16;
    DeviceError::FirmwareDead { cause, syndrome: syndrome as u8, extended_syndrome }
}
