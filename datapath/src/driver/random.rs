//! Values that must differ from one process to the next.

use std::hash::{BuildHasher, RandomState};

/// A generator that owes nothing to the thread's, which an application may have seeded.
pub(crate) fn generator() -> fastrand::Rng {
    fastrand::Rng::with_seed(RandomState::new().hash_one(std::process::id()))
}
