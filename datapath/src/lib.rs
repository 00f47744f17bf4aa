//! A kernel-bypass RDMA datapath for ConnectX.
