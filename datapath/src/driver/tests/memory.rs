//! DMA memory.

use super::*;

#[test]
fn small_allocations_share_mappings_without_overlapping_and_come_back_zeroed() {
    on_device(Options::default(), |hca, card| {
        let before = card.mappings();
        let allocate = || -> Vec<Dma> { (0..1000).map(|_| hca.allocate(5000).unwrap()).collect() };
        let mut first = allocate();
        first.sort_by_key(Dma::iova);
        assert!(first.is_sorted_by(|a, b| a.iova() + 5000 <= b.iova()));
        for dma in &mut first {
            assert_eq!((dma.iova() % 4096, dma.as_ptr().addr().get() % 4096), (0, 0));
            dma.write(0, &[0xff; 5000]);
        }
        assert_eq!(card.mappings(), before + 4);

        drop(first);
        assert!(allocate().iter().all(|dma| dma.read(0) == [0; 5000]));
        assert_eq!(card.mappings(), before + 4);
    });
}

#[test]
fn a_large_allocation_has_one_mapping_for_as_long_as_it_lives() {
    on_device(Options::default(), |hca, card| {
        let before = card.mappings();
        let large = hca.allocate((5 << 20) + 1).unwrap();
        assert_eq!((large.len(), card.mappings()), ((5 << 20) + 1, before + 1));
        drop(large);
        assert_eq!(card.mappings(), before);
        for len in [0, usize::MAX] {
            assert!(matches!(hca.allocate(len), Err(DeviceError::Memory(_))));
        }
    });
}

#[test]
fn memory_outlives_the_device_and_does_not_disturb_its_next_driver() {
    let card = SoftHca::new(Options::default());
    let hca = open(&card, &DriverConfig::default()).unwrap();
    let mut survivors = [64, 1 << 20].map(|len| hca.allocate(len).unwrap());
    survivors.iter_mut().for_each(|dma| dma.write(60, b"kept"));
    drop(hca);
    assert_closed_cleanly(&card);

    let hca = open(&card, &DriverConfig::default()).unwrap();
    let _same_address = hca.allocate(1 << 20).unwrap();
    let mappings = card.mappings();
    assert_eq!(survivors.map(|dma| dma.read(60)), [*b"kept"; 2]);
    assert_eq!(card.mappings(), mappings);
}

#[test]
fn an_allocation_too_small_for_a_huge_page_of_its_own_shares_one() {
    on_device(Options::default(), |hca, card| {
        let before = card.mappings();
        let _four = [(); 4].map(|()| hca.allocate((1 << 20) - 1).unwrap());
        assert!(card.mappings() <= before + 2);
    });
}
