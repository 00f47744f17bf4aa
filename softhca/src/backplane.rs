//! What firmware and the engines share.
//!
//! Engines work from private copies of this state, so that they take no lock per message. Every
//! change that outdates a copy advances the generation, which an engine checks once a step.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crossbeam_queue::SegQueue;

use crate::iommu::{Iommu, Mapping};
use crate::key::Key;
use crate::{Faults, Options};

/// Beyond this many, further violations say nothing new.
const MAX_VIOLATIONS: usize = 256;

/// Something that the driver did, and that a card would punish, often without a word.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The rule that was broken.
    pub rule: &'static str,
    /// The values involved.
    pub detail: String,
}

/// What an engine has to tell the driver through an event queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// A QP entered the error state with no WQE to blame. The type is an `mlx5::event::event_type`.
    QpFault {
        number: u32,
        event_type: u32,
    },
    CqOverrun {
        number: u32,
    },
}

/// What firmware has set up for the whole function.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    /// Whether the device may touch host memory: bus mastering is on, and firmware is alive.
    pub running: bool,
    /// Whether RoCE packets pass: the link is up and RoCE is enabled.
    pub port_up: bool,
    /// The largest path MTU that both the port and the virtual port carry, in bytes.
    pub path_mtu: u32,
    /// The RoCE v2 addresses, by index.
    pub gids: Vec<Option<[u8; 16]>>,
}

#[derive(Default)]
pub(crate) struct Backplane {
    pub iommu: Iommu,
    pub events: SegQueue<Event>,
    pub faults: Option<Faults>,
    generation: AtomicU64,
    settings: Mutex<Settings>,
    keys: Mutex<HashMap<u32, Arc<Key>>>,
    violations: Mutex<Vec<Violation>>,
}

impl Backplane {
    pub fn new(options: &Options) -> Arc<Self> {
        let faults = options.fault_seed.map(|seed| Faults::new(seed, options.clock.clone()));
        Arc::new(Self { faults, ..Self::default() })
    }

    #[inline(always)]
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    pub fn settings(&self) -> Settings {
        lock(&self.settings).clone()
    }

    pub fn change_settings(&self, change: impl FnOnce(&mut Settings)) {
        change(&mut lock(&self.settings));
        self.outdate_copies();
    }

    /// Removes and returns the mappings that start within `len` bytes of `iova`.
    pub fn unmap(&self, iova: u64, len: u64) -> Vec<Arc<Mapping>> {
        let removed = self.iommu.remove(iova, len);
        self.outdate_copies();
        removed
    }

    pub fn key(&self, value: u32) -> Option<Arc<Key>> {
        lock(&self.keys).get(&value).cloned()
    }

    pub fn add_key(&self, key: Key) {
        lock(&self.keys).insert(key.value, Arc::new(key));
    }

    /// An engine in mid-step may go on using the key until it has answered a later order.
    pub fn remove_key(&self, value: u32) {
        lock(&self.keys).remove(&value);
        self.outdate_copies();
    }

    #[cold]
    pub fn report(&self, rule: &'static str, detail: String) {
        let mut violations = lock(&self.violations);
        if violations.len() < MAX_VIOLATIONS {
            violations.push(Violation { rule, detail });
        }
    }

    pub fn take_violations(&self) -> Vec<Violation> {
        std::mem::take(&mut lock(&self.violations))
    }

    fn outdate_copies(&self) {
        self.generation.fetch_add(1, Ordering::Release);
    }
}

/// No update here can be left half done, so a panic elsewhere poisons nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
