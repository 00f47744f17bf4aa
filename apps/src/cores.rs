//! Which cores the pollers get, and keeping every other thread off them.

use std::fs;
use std::str::FromStr;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Cores in the kernel's notation, such as `0,2-3`, in the order given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CoreList(pub Vec<usize>);

impl FromStr for CoreList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            let [first, last] = [first, last].map(|core| core.trim().parse::<u16>().ok());
            Some(usize::from(first?)..=usize::from(last?)).filter(|range| !range.is_empty())
        };
        let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
        let ranges = ranges.ok_or("give core numbers or rising ranges, such as 0,1 or 2-3")?;
        let cores: Vec<_> = ranges.into_iter().flatten().take(CpuSet::MAX_CPU + 1).collect();
        match cores.len() > CpuSet::MAX_CPU {
            true => Err(format!("that is more than {} cores", CpuSet::MAX_CPU)),
            false => Ok(Self(cores)),
        }
    }
}

/// The client's core and the server's. Two processes on one host come to the same answer, and so
/// keep out of each other's way. They are the same only if there is no other.
pub fn default_pair(allowed: &[usize], numa_node: Option<u32>) -> Option<[usize; 2]> {
    let listed = |path: String| {
        let list = fs::read_to_string(format!("/sys/devices/system/{path}")).ok();
        list.and_then(|list| list.parse().ok()).map_or_else(Vec::new, |CoreList(cores)| cores)
    };
    let near = numa_node.map_or_else(Vec::new, |node| listed(format!("node/node{node}/cpulist")));
    choose(allowed, &near, |core| listed(format!("cpu/cpu{core}/topology/thread_siblings_list")))
}

/// Prefers cores `near` the device, then separate physical cores, then any but core 0, which does
/// most of the kernel's chores. Low numbers win a tie, so the two tend to share a cache.
fn choose(
    allowed: &[usize],
    near: &[usize],
    siblings: impl Fn(usize) -> Vec<usize>,
) -> Option<[usize; 2]> {
    let best = |taken: Option<usize>| {
        let shared = taken.map_or_else(Vec::new, &siblings);
        let free = allowed.iter().copied().filter(|&core| Some(core) != taken);
        free.min_by_key(|core| (!near.contains(core), shared.contains(core), *core == 0))
    };
    let client = best(None)?;
    Some([client, best(Some(client)).unwrap_or(client)])
}

/// Takes `cores` out of the calling thread's mask, unless that would leave it none.
pub fn keep_off(cores: &[usize]) {
    if let Ok(mut mask) = sched_getaffinity(None) {
        cores.iter().filter(|&&core| core < CpuSet::MAX_CPU).for_each(|&core| mask.unset(core));
        // The kernel refuses an empty mask. The thread then shares a core, and sleeps there.
        let _ = sched_setaffinity(None, &mask);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_keeps_its_order_and_refuses_nonsense() {
        assert_eq!("5, 2-3\n".parse(), Ok(CoreList(vec![5, 2, 3])));
        for text in ["", "0,", "3-2", "-1", "a", "0-60000", "0-99999999999"] {
            assert!(text.parse::<CoreList>().is_err(), "{text}");
        }
    }

    #[test]
    fn the_default_is_two_physical_cores_near_the_device() {
        let adjacent = |core: usize| vec![core & !1, core | 1];
        let all: Vec<_> = (0..16).collect();
        assert_eq!(choose(&all, &[], adjacent), Some([1, 2]));
        assert_eq!(choose(&all, &all[8..], adjacent), Some([8, 10]));
        assert_eq!(choose(&[0, 1], &[], adjacent), Some([1, 0]));
        assert_eq!(choose(&[3], &[], adjacent), Some([3, 3]));
        assert_eq!(choose(&[], &[], adjacent), None);
    }
}
