//! What responders really executed, for a checker that trusts nothing a driver says.

/// One request that took effect at an RC responder. A duplicate that is answered again does not
/// count, and neither does a request whose first packet is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Execution {
    /// The responder's QP number.
    pub qp: u32,
    /// What was done.
    pub operation: Operation,
    /// The PSN of its first packet.
    pub psn: u32,
    /// The bytes that were placed, that a READ asked for, or 8 for an atomic.
    pub len: u32,
    /// The immediate value of a whole SEND or WRITE that has one.
    pub immediate: Option<u32>,
    /// The start of a SEND's or a WRITE's payload, padded with zeros.
    pub head: [u8; 16],
    /// False if the QP stopped between two of its packets. It is then logged at the stop.
    pub is_whole: bool,
}

/// A kind of request, with the responder's memory that it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "these are the verbs and their operands")]
pub enum Operation {
    Send,
    Write { address: u64 },
    Read { address: u64 },
    FetchAdd { address: u64, addend: u64 },
    CompareSwap { address: u64, expected: u64, new: u64 },
}
