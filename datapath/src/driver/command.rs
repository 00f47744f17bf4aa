//! A command as bytes, whichever way it then travels to firmware.

use mlx5::command::{cmd_in, cmd_out, opcode, status};
use mlx5::lifecycle::empty_out;
use mlx5::register::uar::ADAPTER_PAGE_SIZE;
use mlx5::{Bits, List, Span};

use super::error::{DeviceError, Result};

/// The largest page in a queue's page list.
const LARGEST_QUEUE_PAGE: u64 = 2 << 20;

#[derive(Clone)]
pub(super) struct Command {
    pub input: Vec<u8>,
    pub output_len: usize,
}

impl Command {
    /// A command of `len` bytes, whose output is no longer than a status and one number.
    pub fn new(opcode: u32, len: usize) -> Self {
        Self { input: vec![0; len], output_len: empty_out::LEN }.with(cmd_in::OPCODE, opcode)
    }

    /// A command that ends in a list of 64-bit `items`.
    pub fn listing(opcode: u32, list: List, items: impl IntoIterator<Item = u64>) -> Self {
        let mut command = Self::new(opcode, list.offset);
        command.input.extend(items.into_iter().flat_map(u64::to_be_bytes));
        command
    }

    pub fn modifier(self, modifier: u32) -> Self {
        self.with(cmd_in::OP_MOD, modifier)
    }

    pub fn with(mut self, field: Bits, value: impl Into<u32>) -> Self {
        field.set(&mut self.input, value);
        self
    }

    /// Has `fill` write the structure nested at `span`.
    pub fn within(mut self, span: Span, fill: impl FnOnce(&mut [u8])) -> Self {
        fill(span.of_mut(&mut self.input));
        self
    }

    pub fn returning(self, output_len: usize) -> Self {
        Self { output_len, ..self }
    }

    pub fn opcode(&self) -> u32 {
        cmd_in::OPCODE.get(&self.input)
    }

    pub fn name(&self) -> &'static str {
        opcode::name(self.opcode()).unwrap_or("a command")
    }

    /// Passes on this command's `output`, unless it is a refusal.
    pub fn accept(&self, output: Vec<u8>) -> Result<Vec<u8>> {
        match cmd_out::STATUS.get(&output) {
            status::OK => Ok(output),
            code => Err(DeviceError::Refused {
                command: self.name(),
                status: status::name(code).unwrap_or("an unknown status"),
                syndrome: cmd_out::SYNDROME.get(&output),
            }),
        }
    }
}

/// The pages of a queue's buffer, as large as its address and length allow.
#[derive(Clone, Copy)]
pub(super) struct QueuePages {
    iova: u64,
    len: u64,
    page_len: u64,
}

impl QueuePages {
    pub fn new(iova: u64, len: u64) -> Result<Self> {
        let smallest = ADAPTER_PAGE_SIZE as u64;
        if !iova.is_multiple_of(smallest) {
            let rule = format!("a multiple of {smallest}");
            return Err(DeviceError::BadParameter { what: "a ring's address", value: iova, rule });
        }
        let len = len.next_multiple_of(smallest);
        Ok(Self { iova, len, page_len: 1 << (iova | len | LARGEST_QUEUE_PAGE).trailing_zeros() })
    }

    /// The `log_page_size` of a queue's context, which counts from 4 KiB.
    pub fn log_page_size(self) -> u32 {
        self.page_len.ilog2() - ADAPTER_PAGE_SIZE.ilog2()
    }

    pub fn addresses(self) -> impl Iterator<Item = u64> {
        (self.iova..self.iova + self.len).step_by(self.page_len as usize)
    }
}

/// Writes a MAC address into the two fields that hold it.
pub(super) fn set_mac(bytes: &mut [u8], high: Bits, low: Bits, mac: [u8; 6]) {
    let [a, b, rest @ ..] = mac;
    high.set(bytes, u16::from_be_bytes([a, b]));
    low.set(bytes, u32::from_be_bytes(rest));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pages(iova: u64, len: u64) -> (u32, Vec<u64>) {
        let pages = QueuePages::new(iova, len).unwrap();
        (pages.log_page_size(), pages.addresses().collect())
    }

    #[test]
    fn a_queue_gets_the_largest_pages_that_tile_it_exactly() {
        assert_eq!(pages(0x20_0000, 64), (0, vec![0x20_0000]));
        assert_eq!(pages(0x20_1000, 0x2000), (0, vec![0x20_1000, 0x20_2000]));
        assert_eq!(pages(0x20_0000, 0x6000), (1, vec![0x20_0000, 0x20_2000, 0x20_4000]));
        assert_eq!(pages(0x40_0000, 0x40_0000), (9, vec![0x40_0000, 0x60_0000]));
        assert!(QueuePages::new(0x20_0040, 64).is_err());
    }
}
