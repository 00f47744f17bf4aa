//! InfiniBand transport and RoCE packet formats.
