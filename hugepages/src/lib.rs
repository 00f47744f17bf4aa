//! DMA memory on huge pages, NUMA placement and I/O addresses.
