//! Benchmarks of spinverbs, alone and beside its peers.
