//! Regions on this host, with or without reserved pages, held against the kernel's own account.

#![expect(unsafe_code, reason = "the tests read raw memory, and fork")]

use std::{fs, slice};

use hugepages::{Error, Host, PageSize, Pages, Placement, Region};

const MIB: usize = 1 << 20;

fn exactly(size: PageSize) -> Placement {
    Placement { numa_node: None, pages: Pages::Exactly(size) }
}

/// The value of `name` in the kernel's description of the mapping that holds `region`.
fn smaps(region: &Region, name: &str) -> String {
    let holds_region = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        Some(range.contains(&region.as_ptr().addr().get()))
    };
    let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
    let mut lines = smaps.lines().skip_while(|line| holds_region(line) != Some(true));
    lines.find_map(|line| line.strip_prefix(name)).unwrap().trim().to_owned()
}

/// Checks all that a region promises, whichever pages it got.
fn assert_sound(region: &Region, asked: usize) {
    let (start, page) = (region.as_ptr().as_ptr(), region.page_size().bytes());
    assert_eq!(region.len(), asked.next_multiple_of(page));
    assert_eq!(start.addr() % page, 0);
    assert_eq!(smaps(region, "KernelPageSize:"), format!("{} kB", page >> 10));

    let mut resident = vec![0; region.len() / PageSize::Base.bytes()];
    // SAFETY: the range is mapped, and `resident` has a byte for each of its pages.
    assert_eq!(unsafe { libc::mincore(start.cast(), region.len(), resident.as_mut_ptr()) }, 0);
    assert!(resident.iter().all(|page| page & 1 == 1));

    // SAFETY: nothing else reaches the region.
    let bytes = unsafe { slice::from_raw_parts_mut(start, region.len()) };
    assert!(bytes.iter().all(|&byte| byte == 0));
    bytes.fill(0xa5);
}

#[test]
fn a_region_is_aligned_resident_zeroed_and_on_the_pages_it_reports() {
    for numa_node in [None, Some(0)] {
        for pages in [Pages::Best, Pages::Exactly(PageSize::Base)] {
            for len in [1, 4097, MIB, 2 * MIB, 5 * MIB + 1] {
                assert_sound(&Region::allocate(len, Placement { numa_node, pages }).unwrap(), len);
            }
        }
    }
}

#[test]
fn huge_pages_are_given_as_asked_or_refused_never_swapped_for_others() {
    for size in [PageSize::Huge2M, PageSize::Huge1G] {
        match Region::allocate(1, exactly(size)) {
            Ok(region) => {
                assert_eq!(region.page_size(), size);
                assert_sound(&region, 1);
            }
            Err(Error::TooFewPages { needed, free, .. }) => assert_eq!((needed, free), (1, 0)),
            Err(Error::UnsupportedPageSize(_)) => {
                assert_eq!(Host::default().free_pages(size, None), None);
            }
            // Another test took the last page, or a control group forbids it.
            Err(error) => assert!(matches!(error, Error::Refused { .. }), "{error}"),
        }
    }
}

#[test]
fn a_small_region_takes_no_huge_page() {
    let region = Region::allocate(MIB / 2, Placement::default()).unwrap();
    assert_eq!(region.page_size(), PageSize::Base);
}

#[test]
fn a_large_region_of_ordinary_pages_is_ready_for_transparent_huge_ones() {
    let region = Region::allocate(3 * MIB, exactly(PageSize::Base)).unwrap();
    assert_eq!(region.as_ptr().addr().get() % (2 * MIB), 0);
    let offered = fs::exists("/sys/kernel/mm/transparent_hugepage").unwrap();
    assert_eq!(smaps(&region, "VmFlags:").split(' ').any(|flag| flag == "hg"), offered);
}

#[test]
fn an_empty_or_absurd_request_is_an_error() {
    assert!(matches!(Region::allocate(0, Placement::default()), Err(Error::Empty)));
    for len in [1 << 50, usize::MAX - MIB, usize::MAX] {
        let result = Region::allocate(len, Placement::default());
        assert!(matches!(result, Err(Error::OutOfMemory { needed, .. }) if needed == len));
        assert!(Region::allocate(len, exactly(PageSize::Huge2M)).is_err());
    }
    let nowhere = Placement { numa_node: Some(u32::MAX), ..Placement::default() };
    assert!(matches!(Region::allocate(1, nowhere), Err(Error::NoSuchNode(u32::MAX))));
}

#[test]
fn a_forked_child_lacks_the_region_and_its_drop_spares_what_took_its_place() {
    let region = Region::allocate(1, Placement::default()).unwrap();
    let (start, len) = (region.as_ptr().as_ptr().cast(), region.len());
    let mut status = -1;
    // SAFETY: the child makes only system calls, replaces no mapping, and leaves through `_exit`.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
            let was_absent = libc::mmap(start, len, libc::PROT_READ, flags, -1, 0) == start;
            drop(region);
            let spared = libc::mincore(start, len, &mut 0) == 0;
            libc::_exit(i32::from(!was_absent) | i32::from(!spared) << 1);
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert_eq!(status, 0);
}
