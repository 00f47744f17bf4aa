//! A PCI function as a driver sees it, and VFIO to claim one.

pub mod config;
mod error;
mod function;

pub use config::Identity;
pub use error::Error;
pub use function::{Caching, Description, DoorbellRegister, DoorbellWindow, Function, Share};
