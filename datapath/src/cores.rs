//! Which cores a poller may be pinned to.

use std::fs;

use core_affinity::CoreId;

use crate::error::Error;

/// The cores in the calling thread's affinity mask, in order.
pub fn available_cores() -> Vec<usize> {
    core_affinity::get_core_ids().unwrap_or_default().iter().map(|core| core.id).collect()
}

/// Checks, without changing anything, that each core may have a poller of its own.
///
/// A core is allowed if the calling thread may run on it, or if the kernel has isolated it: those
/// are left out of every mask until somebody asks for them.
///
/// # Errors
/// [`Error::CoreNotAllowed`] or [`Error::CoreRepeated`].
pub fn check_cores(cores: &[usize]) -> Result<(), Error> {
    let allowed = available_cores();
    let isolated = fs::read_to_string("/sys/devices/system/cpu/isolated").unwrap_or_default();
    for (position, &core) in cores.iter().enumerate() {
        if cores[..position].contains(&core) {
            return Err(Error::CoreRepeated(core));
        }
        if !allowed.contains(&core) && !lists(&isolated, core) {
            return Err(Error::CoreNotAllowed { core, allowed });
        }
    }
    Ok(())
}

/// Pins the calling thread. Threads that it starts afterwards inherit the pin, so start them first.
///
/// # Errors
/// [`Error::CoreNotAllowed`], with the thread's mask unchanged.
pub fn pin_to_core(core: usize) -> Result<(), Error> {
    check_cores(&[core])?;
    match core_affinity::set_for_current(CoreId { id: core }) {
        true => Ok(()),
        false => Err(Error::CoreNotAllowed { core, allowed: available_cores() }),
    }
}

/// Whether a list in the kernel's form, such as `2-5,8`, has `core`.
fn lists(list: &str, core: usize) -> bool {
    list.trim().split(',').any(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        matches!((first.parse(), last.parse()), (Ok(first), Ok(last)) if (first..=last).contains(&core))
    })
}

#[cfg(test)]
mod tests {
    use super::lists;

    #[test]
    fn the_kernels_list_of_isolated_cores_is_understood() {
        assert!((0..10).filter(|&core| lists("2-4,8\n", core)).eq([2, 3, 4, 8]));
        assert!(!lists("\n", 0));
    }
}
