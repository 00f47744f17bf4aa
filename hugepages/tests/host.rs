//! Refusals and fallbacks on hosts that are trees of files, laid out as Linux lays out its own.

use std::fs;

use hugepages::{Error, Host, PageSize, Pages, Placement, Region};
use tempfile::TempDir;

const MIB: usize = 1 << 20;
const POOL: &str = "sys/kernel/mm/hugepages/hugepages-2048kB";
const NODE_POOL: &str = "sys/devices/system/node/node1/hugepages/hugepages-2048kB";

fn host(files: &[(&str, &str, &str)]) -> (Host, TempDir) {
    let root = TempDir::new().unwrap();
    for (directory, name, text) in files {
        let directory = root.path().join(directory);
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join(name), format!("{text}\n")).unwrap();
    }
    (Host::at(root.path()), root)
}

fn two_nodes() -> (Host, TempDir) {
    host(&[
        (POOL, "nr_hugepages", "20"),
        (POOL, "free_hugepages", "9"),
        (POOL, "resv_hugepages", "2"),
        (NODE_POOL, "nr_hugepages", "10"),
        (NODE_POOL, "free_hugepages", "1"),
    ])
}

fn huge(numa_node: Option<u32>) -> Placement {
    Placement { numa_node, pages: Pages::Exactly(PageSize::Huge2M) }
}

#[test]
fn a_shortage_names_the_pages_needed_and_free_and_the_command_that_ends_it() {
    let (host, root) = two_nodes();
    let refusal = |len, node| Region::allocate_on(&host, len, huge(node)).unwrap_err().to_string();
    let command = |pages, pool| {
        let root = root.path().display();
        format!("reserve more with `echo {pages} | sudo tee {root}/{pool}/nr_hugepages`")
    };
    assert_eq!(
        refusal(16 * MIB + 1, None),
        format!("too few 2 MiB pages: 9 needed, 7 free; {}", command(22, POOL))
    );
    assert_eq!(
        refusal(8 * MIB, Some(1)),
        format!("too few 2 MiB pages: 4 needed, 1 free; {}", command(13, NODE_POOL))
    );
}

#[test]
fn a_node_that_is_out_of_huge_pages_gives_ordinary_ones() {
    let placement = Placement { numa_node: Some(1), pages: Pages::Best };
    let (host, _root) = two_nodes();
    let region = Region::allocate_on(&host, 4 * MIB, placement).unwrap();
    assert_eq!((region.page_size(), region.len()), (PageSize::Base, 4 * MIB));
}

#[test]
fn pages_that_seemed_free_and_are_not_give_an_error() {
    let (host, _root) = host(&[(POOL, "free_hugepages", "1000000000")]);
    let result = Region::allocate_on(&host, 1 << 46, huge(None));
    assert!(matches!(result, Err(Error::Refused { size: PageSize::Huge2M, .. })));
}

#[test]
fn a_kernel_with_neither_numa_nor_huge_pages_has_ordinary_ones_on_node_0() {
    let (host, _root) = host(&[]);
    let on = |node| Placement { numa_node: Some(node), pages: Pages::Best };
    assert_eq!(Region::allocate_on(&host, 2 * MIB, on(0)).unwrap().page_size(), PageSize::Base);
    assert!(matches!(Region::allocate_on(&host, 1, on(1)), Err(Error::NoSuchNode(1))));
    let result = Region::allocate_on(&host, 1, huge(None));
    assert!(matches!(result, Err(Error::UnsupportedPageSize(PageSize::Huge2M))));
    let result = Region::allocate_on(&host, usize::MAX, on(0));
    assert!(matches!(result, Err(Error::OutOfMemory { .. })));
}

#[test]
fn more_than_the_available_memory_is_refused() {
    let (host, _root) = host(&[("proc", "meminfo", "MemFree:  10 kB\nMemAvailable:  1024 kB")]);
    Region::allocate_on(&host, MIB, Placement::default()).unwrap();
    let result = Region::allocate_on(&host, MIB + 1, Placement::default());
    assert!(matches!(result, Err(Error::OutOfMemory { available: 0x10_0000, .. })));
}

#[test]
fn the_tightest_control_group_bounds_the_memory_and_its_page_cache_does_not_count() {
    let (unified, _root) = host(&[
        ("proc", "meminfo", "MemAvailable:  1048576 kB"),
        ("proc/self", "cgroup", "0::/slice/service"),
        ("sys/fs/cgroup/slice/service", "memory.max", "max"),
        ("sys/fs/cgroup/slice", "memory.max", "9000"),
        ("sys/fs/cgroup/slice", "memory.stat", "anon_thp 5\nanon 1000\nfile 7000"),
        ("sys/fs/cgroup", "memory.max", "20000"),
    ]);
    assert_eq!(unified.available_bytes(), Some(8000));

    let (legacy, _root) = host(&[
        ("proc/self", "cgroup", "5:cpu,cpuacct:/docker/id\n4:memory:/docker/id"),
        ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "9000"),
        ("sys/fs/cgroup/memory", "memory.stat", "total_cache 5000\ntotal_rss 2000"),
    ]);
    assert_eq!(legacy.available_bytes(), Some(7000));
}
