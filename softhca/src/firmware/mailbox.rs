//! How a command's bytes come from host memory, and how its output goes back.
//!
//! Both chains are checked before the command runs, so one that is not delivered has no effect.

use mlx5::command::{cmd_if_box as block, cmd_in, cmd_queue_entry as entry, delivery, interface};
use mlx5::firmware::cmdif_checksum;
use mlx5::{Bits, Span};

use super::refusal::{Field, only};
use crate::iommu::{Iommu, Unmapped};

const BLOCK_ALIGN: u64 = 1 << block::NEXT_POINTER_31_10.low;
/// What a block's control signature covers: all that lies between its data and that signature.
const CONTROL: Span =
    Span { offset: block::MAILBOX_DATA.len, len: block::LEN - block::MAILBOX_DATA.len - 2 };

/// Where one of an entry's two messages lies.
struct Message {
    len: Bits,
    inline: Span,
    pointer_high: Bits,
    bad_length: u32,
    misaligned: u32,
}

const INPUT: Message = Message {
    len: entry::INPUT_LENGTH,
    inline: entry::COMMAND_INPUT_INLINE_DATA,
    pointer_high: entry::INPUT_MAILBOX_POINTER_63_32,
    bad_length: delivery::IN_LENGTH_ERR,
    misaligned: delivery::IN_PTR_ALIGN_ERR,
};

const OUTPUT: Message = Message {
    len: entry::OUTPUT_LENGTH,
    inline: entry::COMMAND_OUTPUT_INLINE_DATA,
    pointer_high: entry::OUTPUT_MAILBOX_POINTER_63_32,
    bad_length: delivery::OUT_LENGTH_ERR,
    misaligned: delivery::OUT_PTR_ALIGN_ERR,
};

type Chain = Vec<(u64, [u8; block::LEN])>;

/// A queue entry as it was when firmware took it, and the blocks that await its output.
pub(super) struct Envelope {
    address: u64,
    entry: [u8; entry::LEN],
    output_chain: Chain,
}

impl Envelope {
    pub fn fetch(iommu: &Iommu, address: u64) -> Result<Self, Unmapped> {
        let mut entry = [0; entry::LEN];
        iommu.read(address, &mut entry)?;
        Ok(Self { address, entry, output_chain: Vec::new() })
    }

    pub fn is_firmwares(&self) -> bool {
        entry::OWNERSHIP.is_set(&self.entry)
    }

    pub fn output_len(&self) -> usize {
        OUTPUT.len.get(&self.entry) as usize
    }

    /// The command's input, or the delivery status that says why there is none.
    pub fn open(&mut self, iommu: &Iommu, checksum: u32) -> Result<Vec<u8>, u32> {
        let signed = checksum == cmdif_checksum::ENABLED;
        check(!signed || parity(&self.entry) == 0xff, delivery::SIGNAT_ERR)?;
        check(entry::TYPE.get(&self.entry) == interface::PCI_CMD_XPORT, delivery::CMD_DESCR_ERR)?;
        check(self.reserved_bits_are_clear(), delivery::RES_FLD_NOT_CLR_ERR)?;

        let mut input = INPUT.inline.of(&self.entry).to_vec();
        for (_, bytes) in self.follow(&INPUT, iommu, signed)? {
            input.extend_from_slice(block::MAILBOX_DATA.of(&bytes));
        }
        input.truncate(INPUT.len.get(&self.entry) as usize);
        self.output_chain = self.follow(&OUTPUT, iommu, signed)?;
        Ok(input)
    }

    /// Writes the output, or the delivery status, and then hands the entry back.
    pub fn deliver(
        mut self,
        iommu: &Iommu,
        checksum: u32,
        result: Result<Vec<u8>, u32>,
    ) -> Result<(), Unmapped> {
        let signed = checksum != cmdif_checksum::DISABLED;
        let status = match result {
            Ok(output) => {
                self.write_output(iommu, signed, output).map_or(delivery::FW_ERR, |()| delivery::OK)
            }
            Err(status) => status,
        };
        entry::STATUS.set(&mut self.entry, status);
        entry::OWNERSHIP.set(&mut self.entry, false);
        if signed {
            sign(&mut self.entry, entry::SIGNATURE);
        }
        let (body, owner) = self.entry.split_at(entry::LEN - 1);
        iommu.write(self.address, body)?;
        iommu.write(self.address + body.len() as u64, owner)
    }

    fn write_output(
        &mut self,
        iommu: &Iommu,
        signed: bool,
        mut output: Vec<u8>,
    ) -> Result<(), Unmapped> {
        output.truncate(self.output_len());
        output.resize(OUTPUT.inline.len + self.output_chain.len() * block::MAILBOX_DATA.len, 0);
        let (inline, rest) = output.split_at(OUTPUT.inline.len);
        OUTPUT.inline.of_mut(&mut self.entry).copy_from_slice(inline);
        for ((address, bytes), data) in
            self.output_chain.iter_mut().zip(rest.chunks(block::MAILBOX_DATA.len))
        {
            block::MAILBOX_DATA.of_mut(bytes).copy_from_slice(data);
            if signed {
                let control_signature = !parity(CONTROL.of(bytes));
                block::CTRL_SIGNATURE.set(bytes, control_signature);
                sign(bytes, block::SIGNATURE);
            }
            iommu.write(*address, bytes)?;
        }
        Ok(())
    }

    /// Reads as many blocks as the message needs. Their numbers count up, so a chain cannot loop.
    fn follow(&self, message: &Message, iommu: &Iommu, signed: bool) -> Result<Chain, u32> {
        let len = message.len.get(&self.entry) as usize;
        check(len >= cmd_in::LEN, message.bad_length)?;
        let mut address = pointer(message.pointer_high).get(&self.entry);
        let mut chain = Vec::new();
        for number in 0..len.saturating_sub(message.inline.len).div_ceil(block::MAILBOX_DATA.len) {
            check(address != 0, message.bad_length)?;
            check(address.is_multiple_of(BLOCK_ALIGN), message.misaligned)?;
            let mut bytes = [0; block::LEN];
            iommu.read(address, &mut bytes).map_err(|_| delivery::FW_ERR)?;
            check(block::BLOCK_NUMBER.get(&bytes) as usize == number, delivery::BAD_BLK_NUM_ERR)?;
            check(block::TOKEN.get(&bytes) == entry::TOKEN.get(&self.entry), delivery::TOK_ERR)?;
            check(!signed || is_signed(&bytes), delivery::SIGNAT_ERR)?;
            chain.push((address, bytes));
            address = pointer(block::NEXT_POINTER_63_32).get(&bytes);
        }
        Ok(chain)
    }

    fn reserved_bits_are_clear(&self) -> bool {
        let fields: [&dyn Field; 11] = [
            &entry::TYPE,
            &INPUT.len,
            &pointer(INPUT.pointer_high),
            &INPUT.inline,
            &OUTPUT.inline,
            &pointer(OUTPUT.pointer_high),
            &OUTPUT.len,
            &entry::TOKEN,
            &entry::SIGNATURE,
            &entry::STATUS,
            &entry::OWNERSHIP,
        ];
        only(&fields, &self.entry, "the entry").is_ok()
    }
}

fn check(holds: bool, otherwise: u32) -> Result<(), u32> {
    if holds { Ok(()) } else { Err(otherwise) }
}

/// The whole of the pointer that starts with `high`, low bits and all.
fn pointer(high: Bits) -> mlx5::Quad {
    mlx5::Quad { offset: high.offset }
}

fn parity(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum ^ byte)
}

/// Sets `signature` so that the parity of `bytes` is all ones.
fn sign(bytes: &mut [u8], signature: Bits) {
    signature.clear(bytes);
    let value = !parity(bytes);
    signature.set(bytes, value);
}

fn is_signed(bytes: &[u8; block::LEN]) -> bool {
    block::CTRL_SIGNATURE.get(bytes) == u32::from(!parity(CONTROL.of(bytes)))
        && parity(bytes) == 0xff
}
