//! The address allocator, at its edges and against a bitmap.

use hugepages::IovaSpace;

#[test]
fn address_zero_is_never_handed_out() {
    let mut space = IovaSpace::new([0..=0x1fff]);
    space.free(0, 0x1000);
    assert_eq!(space.allocate(0x1000, 0x1000), Some(0x1000));
    assert_eq!(space.allocate(0x1000, 0x1000), None);
    assert_eq!(space.allocate(1, 1), Some(1));
}

#[test]
fn the_whole_64_bit_space_can_be_taken_and_given_back() {
    let whole = IovaSpace::new([0..=u64::MAX]);
    let mut space = whole.clone();
    assert_eq!(space.allocate(u64::MAX, 2), None);
    assert_eq!(space.allocate(1 << 63, 1 << 63), Some(1 << 63));
    assert_eq!(space.allocate(1, 1 << 63), None);
    space.free(1 << 63, 1 << 63);
    assert_eq!(space, whole);
    assert_eq!(space.allocate(u64::MAX, 1), Some(1));
    assert_eq!(space.allocate(1, 1), None);
}

#[test]
fn alignment_does_not_wrap_around_the_top() {
    assert_eq!(IovaSpace::new([u64::MAX - 10..=u64::MAX]).allocate(1, 0x1000), None);
}

#[test]
fn nothing_is_handed_out_for_a_length_or_alignment_of_zero() {
    let mut space = IovaSpace::new([1..=100]);
    assert_eq!((space.allocate(0, 1), space.allocate(1, 0)), (None, None));
}

#[test]
fn ranges_that_touch_or_overlap_are_joined_and_a_gap_is_kept() {
    let mut space = IovaSpace::new([30..=39, 10..=19, 41..=60, 15..=29]);
    assert_eq!(space, IovaSpace::new([10..=39, 41..=60]));
    assert_eq!(space.allocate(31, 1), None);
    assert_eq!(space.allocate(30, 1), Some(10));
}

#[test]
fn a_second_free_hands_out_nothing_twice() {
    let mut space = IovaSpace::new([8..=15]);
    space.free(8, 8);
    assert_eq!((space.allocate(8, 8), space.allocate(1, 1)), (Some(8), None));
}

#[test]
fn the_one_aligned_run_is_found_among_many_that_are_not() {
    let misaligned = (1..1000).map(|index| index * 64 + 1..=index * 64 + 16);
    let mut space = IovaSpace::new(misaligned.chain([1 << 20..=(1 << 20) + 15]));
    assert_eq!((space.allocate(16, 16), space.allocate(16, 16)), (Some(1 << 20), None));
}

/// A search through every hole would take ten billion steps.
#[test]
fn a_hundred_thousand_useless_holes_do_not_slow_allocation() {
    let holes = (1..100_000).map(|index| index * 64 + 1..=index * 64 + 16);
    let mut space = IovaSpace::new(holes.chain([1 << 32..=u64::MAX]));
    for index in 0..100_000 {
        assert_eq!(space.allocate(16, 16), Some((1 << 32) + index * 16));
    }
}

#[test]
fn random_use_agrees_with_a_bitmap_and_ends_where_it_began() {
    let valid = [0..=300, 420..=1023];
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut space = IovaSpace::new(valid.clone());
        let mut free: Vec<_> =
            (0..1024).map(|at| at != 0 && valid.iter().any(|range| range.contains(&at))).collect();
        let mut taken: Vec<(usize, usize)> = Vec::new();
        for _ in 0..1000 {
            if !taken.is_empty() && random.u8(..5) < 2 {
                let (at, len) = taken.swap_remove(random.usize(..taken.len()));
                space.free(at as u64, len as u64);
                free[at..at + len].fill(true);
                continue;
            }
            let (len, align) = (random.usize(1..24), 1 << random.u32(..6));
            let fits = |at: usize| free.get(at..at + len).is_some_and(|run| !run.contains(&false));
            match space.allocate(len as u64, align as u64).map(|at| at as usize) {
                None => assert!(!(0..1024).step_by(align).any(fits), "seed {seed}"),
                Some(at) => {
                    assert!(at % align == 0 && fits(at), "seed {seed}");
                    free[at..at + len].fill(false);
                    taken.push((at, len));
                }
            }
        }
        taken.into_iter().for_each(|(at, len)| space.free(at as u64, len as u64));
        assert_eq!(space, IovaSpace::new(valid.clone()), "seed {seed}");
    }
}
