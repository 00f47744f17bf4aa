//! Mailboxes: the chains of blocks that carry whatever a queue entry has no room for.

use mlx5::Bits;
use mlx5::command::cmd_if_box;

use super::bus::Bus;
use super::error::Result;
use super::memory::Dma;

const DATA_LEN: usize = cmd_if_box::MAILBOX_DATA.len;
/// A block's address has no bits below those of the pointer to it.
const STRIDE: usize = 1 << cmd_if_box::NEXT_POINTER_31_10.low;

/// One chain, in one allocation. A chain of no bytes has none.
pub(super) struct Mailbox(Option<Dma>);

impl Mailbox {
    /// A chain with room for `len` bytes, of which the first are `data`. Firmware checks the links,
    /// numbers and tokens of an output chain too.
    pub fn new(bus: &Bus, len: usize, data: &[u8], token: u8) -> Result<Self> {
        let blocks = len.div_ceil(DATA_LEN);
        if blocks == 0 {
            return Ok(Self(None));
        }
        let mut memory = bus.allocate(blocks * STRIDE)?;
        let mut chunks = data.chunks(DATA_LEN);
        for number in 0..blocks {
            let mut block = [0; cmd_if_box::LEN];
            let chunk = chunks.next().unwrap_or_default();
            cmd_if_box::MAILBOX_DATA.of_mut(&mut block)[..chunk.len()].copy_from_slice(chunk);
            if number + 1 < blocks {
                let next = memory.iova() + ((number + 1) * STRIDE) as u64;
                let (high, low) = (cmd_if_box::NEXT_POINTER_63_32, cmd_if_box::NEXT_POINTER_31_10);
                set_pointer(&mut block, high, low, next);
            }
            cmd_if_box::BLOCK_NUMBER.set(&mut block, number as u32);
            cmd_if_box::TOKEN.set(&mut block, token);
            memory.write(number * STRIDE, &block);
        }
        Ok(Self(Some(memory)))
    }

    /// Writes the chain's address to the two fields of a queue `entry` that hold it.
    pub fn link(&self, entry: &mut [u8], high: Bits, low: Bits) {
        set_pointer(entry, high, low, self.0.as_ref().map_or(0, Dma::iova));
    }

    /// Appends the data of every block to `output`.
    pub fn append_to(&self, output: &mut Vec<u8>) {
        let Some(memory) = &self.0 else { return };
        for block in (0..memory.len()).step_by(STRIDE) {
            output.extend(memory.read::<DATA_LEN>(block + cmd_if_box::MAILBOX_DATA.offset));
        }
    }
}

fn set_pointer(bytes: &mut [u8], high: Bits, low: Bits, iova: u64) {
    high.set(bytes, (iova >> u32::BITS) as u32);
    low.set(bytes, low.extract(iova as u32));
}
