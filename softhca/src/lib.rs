//! A software ConnectX: strict firmware, a queue engine and an RC and UD transport.
