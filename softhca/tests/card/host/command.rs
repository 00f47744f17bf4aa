//! Sending commands.

use mlx5::command::{cmd_if_box as block, cmd_in, cmd_out, cmd_queue_entry as entry, interface};
use mlx5::register::initial_seg;
use mlx5::{Bits, Quad};

use super::{Bus, Host, PAGE};

const INLINE_LEN: usize = entry::COMMAND_INPUT_INLINE_DATA.len;

#[derive(Debug, PartialEq, Eq)]
pub enum Error {
    Delivery(u32),
    Status(u32),
}

pub type Outcome<T = Vec<u8>> = Result<T, Error>;

/// An input of `len` bytes that holds these values.
pub fn input(opcode: u32, len: usize, values: &[(Bits, u32)]) -> Vec<u8> {
    let mut input = vec![0; len];
    cmd_in::OPCODE.set(&mut input, opcode);
    values.iter().for_each(|&(field, value)| field.set(&mut input, value));
    input
}

/// A command whose chains are in memory, and whose entry is not yet.
pub struct Entry {
    pub slot: u32,
    pub bytes: Vec<u8>,
    pub input_blocks: Vec<u64>,
    pub output_blocks: Vec<u64>,
}

impl Entry {
    pub const INPUT_POINTER: Quad = Quad { offset: entry::INPUT_MAILBOX_POINTER_63_32.offset };
    pub const OUTPUT_POINTER: Quad = Quad { offset: entry::OUTPUT_MAILBOX_POINTER_63_32.offset };
    pub const NEXT_POINTER: Quad = Quad { offset: block::NEXT_POINTER_63_32.offset };
}

impl<B: Bus> Host<B> {
    /// Runs a command whose output is 16 bytes long.
    pub fn run(&mut self, input: &[u8]) -> Outcome {
        self.query(input, INLINE_LEN)
    }

    /// Runs a command whose input is 16 bytes long too.
    pub fn short(&mut self, opcode: u32, values: &[(Bits, u32)]) -> Outcome {
        self.run(&input(opcode, INLINE_LEN, values))
    }

    pub fn query(&mut self, input: &[u8], output_len: usize) -> Outcome {
        let entry = self.prepare(0, input, output_len);
        self.complete(&entry)
    }

    pub fn complete(&mut self, entry: &Entry) -> Outcome {
        self.post(entry);
        self.wait(entry)
    }

    /// Prepares and posts a command with a short output.
    pub fn start(&mut self, slot: u32, input: &[u8]) -> Entry {
        let entry = self.prepare(slot, input, INLINE_LEN);
        self.post(&entry);
        entry
    }

    pub fn prepare(&mut self, slot: u32, input: &[u8], output_len: usize) -> Entry {
        self.token = self.token % 255 + 1;
        let (inline, rest) = input.split_at(input.len().min(INLINE_LEN));
        let input_blocks = self.chain(slot, 0, rest);
        let output_blocks = self.chain(slot, 1, &vec![0; output_len.saturating_sub(INLINE_LEN)]);
        let mut bytes = vec![0; entry::LEN];
        entry::TYPE.set(&mut bytes, interface::PCI_CMD_XPORT);
        entry::INPUT_LENGTH.set(&mut bytes, input.len() as u32);
        entry::OUTPUT_LENGTH.set(&mut bytes, output_len as u32);
        entry::COMMAND_INPUT_INLINE_DATA.of_mut(&mut bytes)[..inline.len()].copy_from_slice(inline);
        Entry::INPUT_POINTER.set(&mut bytes, input_blocks.first().copied().unwrap_or(0));
        Entry::OUTPUT_POINTER.set(&mut bytes, output_blocks.first().copied().unwrap_or(0));
        entry::TOKEN.set(&mut bytes, self.token);
        entry::OWNERSHIP.set(&mut bytes, true);
        Entry { slot, bytes, input_blocks, output_blocks }
    }

    pub fn edit_block(&self, address: u64, edit: impl FnOnce(&mut [u8])) {
        let mut bytes = self.memory.read(address, block::LEN);
        edit(&mut bytes);
        self.memory.write(address, &bytes);
    }

    pub fn post(&mut self, entry: &Entry) {
        self.memory.write(self.slot_address(entry.slot), &entry.bytes);
        self.write_word(initial_seg::COMMAND_DOORBELL_VECTOR, 1 << entry.slot);
    }

    #[track_caller]
    pub fn wait(&mut self, entry: &Entry) -> Outcome {
        self.until(|host| host.poll(entry))
    }

    /// Whether the command is still firmware's after many turns.
    pub fn is_stuck(&mut self, entry: &Entry) -> bool {
        self.settle();
        self.poll(entry).is_none()
    }

    pub fn read_slot(&self, slot: u32) -> Vec<u8> {
        self.memory.read(self.slot_address(slot), entry::LEN)
    }

    pub fn poll(&self, entry: &Entry) -> Option<Outcome> {
        let bytes = self.read_slot(entry.slot);
        if entry::OWNERSHIP.is_set(&bytes) {
            return None;
        }
        let mut output = entry::COMMAND_OUTPUT_INLINE_DATA.of(&bytes).to_vec();
        for &address in &entry.output_blocks {
            output.extend(self.memory.read(address, block::MAILBOX_DATA.len));
        }
        Some(match (entry::STATUS.get(&bytes), cmd_out::STATUS.get(&output)) {
            (0, 0) => Ok(output),
            (0, status) => Err(Error::Status(status)),
            (delivery, _) => Err(Error::Delivery(delivery)),
        })
    }

    fn slot_address(&self, slot: u32) -> u64 {
        self.queue + u64::from(slot) * entry::LEN as u64
    }

    fn chain(&mut self, slot: u32, side: usize, data: &[u8]) -> Vec<u64> {
        let count = data.len().div_ceil(block::MAILBOX_DATA.len);
        let blocks = &mut self.blocks[slot as usize][side];
        while blocks.len() < count {
            blocks.push(self.memory.allocate(PAGE));
        }
        let blocks = blocks[..count].to_vec();
        for (number, data) in data.chunks(block::MAILBOX_DATA.len).enumerate() {
            let mut bytes = data.to_vec();
            bytes.resize(block::LEN, 0);
            Entry::NEXT_POINTER.set(&mut bytes, blocks.get(number + 1).copied().unwrap_or(0));
            block::BLOCK_NUMBER.set(&mut bytes, number as u32);
            block::TOKEN.set(&mut bytes, self.token);
            self.memory.write(blocks[number], &bytes);
        }
        blocks
    }
}
