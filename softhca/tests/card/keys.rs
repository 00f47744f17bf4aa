//! Memory keys.

use mlx5::command::{opcode, status};
use mlx5::cqe::syndrome::LOCAL_PROT_ERR;
use mlx5::object::{access_mode, create_mkey_in, create_mkey_out, destroy_mkey_in, mkc, mtt};
use softhca::Options;

use crate::host::{Bus, Host, PAGE, Path, input, keep, set};

const LEN: u64 = 2 * PAGE as u64;

/// Sends through a key made from an edited input, and answers the syndrome.
fn send_through(host: &mut Host, edit: impl FnOnce(&Path, &mut [u8])) -> u8 {
    let mut path = host.connect(0, keep);
    let mut input = host.key_input(path.source, LEN);
    edit(&path, &mut input);
    path.key = create_mkey_out::MKEY_INDEX.get(&host.run(&input).unwrap()) << 8 | path.key & 0xff;
    host.send(&mut path, 8)
}

fn context(input: &mut [u8]) -> &mut [u8] {
    create_mkey_in::MEMORY_KEY_MKEY_ENTRY.of_mut(input)
}

#[test]
fn a_key_with_qpn_0_is_refused() {
    let mut host = Host::ready(Options::default());
    let result = host.create_key(host.memory.iova, LEN, set(&[(mkc::QPN, 0)]));
    host.assert_refused(result, status::BAD_PARAM_ERR, "qpn");
}

#[test]
fn a_table_size_in_entries_rather_than_pairs_is_refused() {
    let mut host = Host::ready(Options::default());
    let mut input = host.key_input(host.memory.iova, 4 * PAGE as u64);
    mkc::TRANSLATIONS_OCTWORD_SIZE.set(context(&mut input), 4u32);
    create_mkey_in::TRANSLATIONS_OCTWORD_ACTUAL_SIZE.set(&mut input, 4u32);
    let result = host.run(&input);
    host.assert_refused(result, status::BAD_INP_LEN_ERR, "size in pairs");
}

#[test]
fn a_table_that_forgets_the_offset_into_the_first_page_is_refused() {
    let mut host = Host::ready(Options::default());
    let start = host.memory.iova;
    let result = host.create_key(start, LEN, |context| mkc::START_ADDR.set(context, start + 1));
    host.assert_refused(result, status::BAD_PARAM_ERR, "does not cover");
}

#[test]
fn giving_a_key_a_page_size_that_counts_from_4_kib_is_refused() {
    let mut host = Host::ready(Options::default());
    let result = host.create_key(host.memory.iova, LEN, set(&[(mkc::LOG_PAGE_SIZE, 0)]));
    host.assert_refused(result, status::BAD_PARAM_ERR, "page size is out of range");
}

#[test]
fn a_key_in_the_wrong_pd_is_refused_or_protects_nothing_of_the_qps() {
    let mut host = Host::ready(Options::default());
    let missing = host.create_key(host.memory.iova, LEN, set(&[(mkc::PD, 0)]));
    host.assert_refused(missing, status::BAD_RES_ERR, "no PD");
    let other = host.alloc_pd();
    assert_eq!(send_through(&mut host, |_, _| {}), 0);
    assert_eq!(
        send_through(&mut host, |_, input| mkc::PD.set(context(input), other)),
        LOCAL_PROT_ERR
    );
}

#[test]
fn using_the_wrong_key_byte_is_a_protection_error() {
    let mut host = Host::ready(Options::default());
    assert_eq!(
        send_through(&mut host, |_, input| mkc::MKEY_7_0.set(context(input), 0u32)),
        LOCAL_PROT_ERR
    );
}

#[test]
fn a_start_and_an_iova_out_of_step_reach_the_wrong_bytes() {
    let mut host = Host::ready(Options::default());
    let path = host.connect(0, keep);
    // The buffer starts 100 bytes into its page, but its address under the key starts one.
    let mut input = host.key_input(path.source, LEN);
    create_mkey_in::MTT.quad(0).set(&mut input, path.source + 100);
    host.memory.write(path.source, &[1; 100]);
    let key = create_mkey_out::MKEY_INDEX.get(&host.run(&input).unwrap()) << 8 | path.key & 0xff;
    assert_eq!(host.violations(), ["an MKey's page is not aligned to its page size"]);
    let mut path = Path { key, ..path };
    assert_eq!(host.send(&mut path, 8), 0);
    assert_eq!(host.memory.read(path.target, 8), [1; 8]);
}

#[test]
fn a_key_to_memory_that_is_not_mapped_is_caught() {
    let mut host = Host::ready(Options::default());
    let page = host.bus.map(PAGE);
    host.create_key(page.iova + 1, PAGE as u64 - 1, keep).unwrap();
    host.assert_clean();
    host.create_key(1 << 50, 8, keep).unwrap();
    assert_eq!(host.violations(), ["an MKey's first or last byte is not mapped"]);
}

#[test]
fn with_pg_access_each_entry_grants_its_own_rights() {
    let mut host = Host::ready(Options::default());
    let granting = |rights| {
        move |path: &Path, input: &mut [u8]| {
            create_mkey_in::PG_ACCESS.set(input, true);
            create_mkey_in::MTT.quad(0).set(input, path.source | rights);
            create_mkey_in::MTT.quad(1).set(input, path.target | mtt::READ | mtt::WRITE);
        }
    };
    assert_eq!(send_through(&mut host, granting(mtt::READ)), 0);
    assert_eq!(send_through(&mut host, granting(0)), LOCAL_PROT_ERR);
}

#[test]
fn a_physical_key_needs_no_table_and_a_free_key_reaches_nothing() {
    let mut host = Host::ready(Options::default());
    let physical = [(mkc::ACCESS_MODE_1_0, access_mode::PA), (mkc::LENGTH64, 1)];
    assert_eq!(send_through(&mut host, |_, input| set(&physical)(context(input))), 0);
    assert_eq!(
        send_through(&mut host, |_, input| mkc::FREE.set(context(input), true)),
        LOCAL_PROT_ERR
    );
}

#[test]
fn destroying_a_key_waits_only_for_the_engines_that_have_qps_in_its_pd() {
    let mut host = Host::ready(Options::default());
    let mut path = host.connect(0, keep);
    assert_eq!(host.send(&mut path, 8), 0);
    let idle = host.alloc_uar() as usize * PAGE;
    host.bus.adopt(idle);
    let mut engines = std::mem::take(&mut host.bus.engines);

    let destroy = host.start(
        0,
        &input(opcode::DESTROY_MKEY, 16, &[(destroy_mkey_in::MKEY_INDEX, path.key >> 8)]),
    );
    assert!(host.is_stuck(&destroy));
    host.bus.engines.push(engines.remove(0));
    host.wait(&destroy).unwrap();
    assert_eq!(host.send(&mut path, 8), LOCAL_PROT_ERR);
}
