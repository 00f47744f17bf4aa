//! ConnectX register, command, WQE and CQE layouts.
