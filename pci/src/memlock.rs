//! The limit on locked memory, against which VFIO counts every page that it pins, huge or not.

use std::fs;
use std::path::Path;

use crate::Error;

const CAP_IPC_LOCK: u64 = 1 << 14;

/// A limit that binds a process, and how much of it is spent.
pub(crate) struct Memlock {
    allowed: u64,
    locked: u64,
}

impl Memlock {
    /// Reads a process's directory in `/proc`. Answers `None` if no limit is known to bind it.
    pub(crate) fn read(process: &Path) -> Option<Self> {
        let file = |name| fs::read_to_string(process.join(name)).ok();
        let status = file("status")?;
        let capabilities = u64::from_str_radix(word_after(&status, "CapEff:")?, 16).ok()?;
        // The root of a rootless container has the capability in name only.
        let initial_namespace =
            file("uid_map").is_none_or(|map| map.split_whitespace().eq(["0", "0", "4294967295"]));
        if capabilities & CAP_IPC_LOCK != 0 && initial_namespace {
            return None;
        }
        Some(Self {
            // The soft limit comes first, and is a number or "unlimited".
            allowed: word_after(&file("limits")?, "Max locked memory")?.parse().ok()?,
            locked: word_after(&status, "VmLck:")?.parse::<u64>().ok()?.saturating_mul(1024),
        })
    }

    /// Refuses `needed` bytes that would pass the limit.
    pub(crate) fn check(self, needed: u64) -> Result<(), Error> {
        let Self { allowed, locked } = self;
        if needed > allowed.saturating_sub(locked) {
            return Err(Error::Memlock { needed, locked, allowed });
        }
        Ok(())
    }
}

fn word_after<'a>(table: &'a str, label: &str) -> Option<&'a str> {
    table.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()
}
