//! The spinverbs command.
