//! Putting executed packets together into a log of requests.

use std::collections::BTreeMap;

use wire::{AtomicEth, Opcode, Position};

use crate::faults::{Execution, Faults, Operation};
use crate::link::Packet;

pub(super) struct Witness {
    faults: Faults,
    /// The messages that have begun and not ended, by QP.
    open: BTreeMap<u32, Execution>,
}

impl Witness {
    pub fn new(faults: Faults) -> Self {
        Self { faults, open: BTreeMap::new() }
    }

    pub fn note_execution(&mut self, packet: &Packet) {
        let bth = packet.headers.bth();
        let position = bth.opcode.as_send().or(bth.opcode.as_write()).unwrap_or(Position::ONLY);
        let so_far = if position.first {
            Some(begin(packet))
        } else {
            self.open.remove(&bth.destination_qp)
        };
        // A message that began before the log did is left out.
        let Some(mut execution) = so_far else { return };
        execution.len += packet.payload.len() as u32;
        execution.immediate = position.immediate.then(|| packet.headers.immediate());
        execution.is_whole = position.last;
        if position.last {
            self.faults.record(execution);
        } else {
            self.open.insert(bth.destination_qp, execution);
        }
    }

    /// Logs the messages that will never end.
    pub fn note_stops(&mut self, mut is_receiving: impl FnMut(u32) -> bool) {
        let stopped = self.open.extract_if(.., |&number, _| !is_receiving(number));
        stopped.for_each(|(_, partial)| self.faults.record(partial));
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.note_stops(|_| false);
    }
}

/// A request as its first packet describes it, with no payload counted.
fn begin(&Packet { headers, payload, .. }: &Packet) -> Execution {
    let bth = headers.bth();
    let AtomicEth { address, swap_or_add, compare, .. } = headers.atomic_eth();
    let (operation, len) = match bth.opcode {
        Opcode::READ_REQUEST => (Operation::Read { address }, headers.reth().len),
        Opcode::FETCH_ADD => (Operation::FetchAdd { address, addend: swap_or_add }, 8),
        Opcode::COMPARE_SWAP => {
            (Operation::CompareSwap { address, expected: compare, new: swap_or_add }, 8)
        }
        opcode if opcode.as_write().is_some() => (Operation::Write { address }, 0),
        _ => (Operation::Send, 0),
    };
    let mut head = [0; _];
    payload.part(0, payload.len().min(head.len())).copy_into(&mut head);
    let (qp, psn) = (bth.destination_qp, bth.psn.get());
    Execution { qp, operation, psn, len, immediate: None, head, is_whole: false }
}
