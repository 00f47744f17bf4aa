//! A PCI function as a driver sees it, and VFIO to claim one.
