//! The command queue and its mailboxes.

use mlx5::Bits;
use mlx5::capability::{cmd_hca_cap, query_hca_cap_out, set_hca_cap_in};
use mlx5::command::{
    cmd_if_box as block, cmd_in, cmd_queue_entry as entry, delivery, opcode, status,
};
use mlx5::firmware::cmdif_checksum;
use mlx5::lifecycle::query_issi_out;
use mlx5::object::alloc_pd_out;
use mlx5::register::initial_seg;
use softhca::{CommandOrder, Failure, Options};

use crate::host::{Entry, Error, Host, input, set};

/// Delivers a command whose input and output each take several blocks, after `spoil` has had its way.
fn deliver(spoil: impl FnOnce(&Host, &mut Entry)) -> Result<(), Error> {
    let mut host = Host::booted(Options::default());
    let input = input(opcode::QUERY_HCA_CAP, set_hca_cap_in::LEN, &[]);
    let mut entry = host.prepare(0, &input, query_hca_cap_out::LEN);
    spoil(&host, &mut entry);
    host.complete(&entry).map(drop)
}

fn parity(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum ^ byte)
}

/// Signs a block as Linux does.
fn sign_block(bytes: &mut [u8]) {
    bytes[0x23e] = !parity(&bytes[0x200..0x23e]);
    bytes[0x23f] = !parity(&bytes[..0x23f]);
}

#[test]
fn packing_mailboxes_tightly_is_not_delivered() {
    assert_eq!(deliver(|_, _| {}), Ok(()));
    let pack = |host: &Host, blocks: &[u64]| {
        let next = blocks[0] + block::LEN as u64;
        host.memory.write(next, &host.memory.read(blocks[1], block::LEN));
        host.edit_block(blocks[0], |bytes| Entry::NEXT_POINTER.set(bytes, next));
    };
    let input = deliver(|host, entry| pack(host, &entry.input_blocks));
    assert_eq!(input, Err(Error::Delivery(delivery::IN_PTR_ALIGN_ERR)));
    let output = deliver(|host, entry| pack(host, &entry.output_blocks));
    assert_eq!(output, Err(Error::Delivery(delivery::OUT_PTR_ALIGN_ERR)));
}

#[test]
fn misnumbering_blocks_is_not_delivered() {
    let result = deliver(|host, entry| {
        host.edit_block(entry.input_blocks[0], set(&[(block::BLOCK_NUMBER, 1)]))
    });
    assert_eq!(result, Err(Error::Delivery(delivery::BAD_BLK_NUM_ERR)));
}

#[test]
fn leaving_the_output_chain_unprepared_is_not_delivered() {
    for (field, status) in
        [(block::TOKEN, delivery::TOK_ERR), (block::BLOCK_NUMBER, delivery::BAD_BLK_NUM_ERR)]
    {
        let result =
            deliver(|host, entry| host.edit_block(entry.output_blocks[1], set(&[(field, 0)])));
        assert_eq!(result, Err(Error::Delivery(status)));
    }
    let unlinked = deliver(|host, entry| {
        host.edit_block(entry.output_blocks[0], |bytes| Entry::NEXT_POINTER.set(bytes, 0))
    });
    assert_eq!(unlinked, Err(Error::Delivery(delivery::OUT_LENGTH_ERR)));
}

#[test]
fn each_flaw_of_an_entry_has_its_delivery_status() {
    let reserved = Bits { offset: 0, high: 0, low: 0 };
    for (field, value, status) in [
        (entry::TYPE, 0, delivery::CMD_DESCR_ERR),
        (reserved, 1, delivery::RES_FLD_NOT_CLR_ERR),
        (entry::INPUT_LENGTH, 4, delivery::IN_LENGTH_ERR),
        (entry::INPUT_LENGTH, u32::MAX, delivery::IN_LENGTH_ERR),
        (entry::OUTPUT_LENGTH, 0, delivery::OUT_LENGTH_ERR),
        (entry::INPUT_MAILBOX_POINTER_63_32, u32::MAX, delivery::FW_ERR),
    ] {
        assert_eq!(
            deliver(|_, entry| field.set(&mut entry.bytes, value)),
            Err(Error::Delivery(status))
        );
    }
}

#[test]
fn ignoring_the_delivery_status_takes_a_command_that_never_ran_for_a_success() {
    let mut host = Host::initialized(Options::default());
    let mut alloc = host.prepare(0, &input(opcode::ALLOC_PD, 16, &[]), 16);
    entry::TYPE.set(&mut alloc.bytes, 0u32);
    host.complete(&alloc).unwrap_err();
    assert_eq!(entry::COMMAND_OUTPUT_INLINE_DATA.of(&host.read_slot(0)), [0; 16]);
    assert_eq!(host.card().allocations().domains, 1);
}

#[test]
fn signatures_are_written_from_the_start_and_checked_once_enabled() {
    let mut host = Host::booted(Options::default());
    let query = input(opcode::QUERY_ISSI, 16, &[]);
    let first = host.prepare(0, &query, query_issi_out::LEN);
    host.complete(&first).unwrap();
    assert_eq!(parity(&host.read_slot(0)), 0xff);
    let written = host.memory.read(first.output_blocks[0], block::LEN);
    let mut expected = written.clone();
    sign_block(&mut expected);
    assert_eq!(written, expected);

    host.set_general_caps(set(&[(cmd_hca_cap::CMDIF_CHECKSUM, cmdif_checksum::ENABLED)])).unwrap();
    let mut signed = host.prepare(0, &query, query_issi_out::LEN);
    let signature = !parity(&signed.bytes);
    entry::SIGNATURE.set(&mut signed.bytes, signature);
    assert_eq!(host.complete(&signed), Err(Error::Delivery(delivery::SIGNAT_ERR)));
    host.edit_block(signed.output_blocks[0], sign_block);
    host.complete(&signed).unwrap();
}

#[test]
fn unknown_commands_modifiers_reserved_bits_and_short_messages_are_refused() {
    let mut host = Host::initialized(Options::default());
    let unknown = host.short(0xfff, &[]);
    host.assert_refused(unknown, status::BAD_OP_ERR, "no such command");
    let modified = host.short(opcode::ALLOC_PD, &[(cmd_in::OP_MOD, 1)]);
    host.assert_refused(modified, status::BAD_PARAM_ERR, "no such modifier");
    let reserved = host.short(opcode::ALLOC_PD, &[(Bits { offset: 12, high: 0, low: 0 }, 1)]);
    host.assert_refused(reserved, status::BAD_PARAM_ERR, "byte 0xf of the input");
    let cut = host.short(opcode::CREATE_QP, &[]);
    host.assert_refused(cut, status::BAD_INP_LEN_ERR, "too short");
    let cramped = host.short(opcode::QUERY_HCA_CAP, &[]);
    host.assert_refused(cramped, status::BAD_OUTP_LEN_ERR, "too short");
}

#[test]
fn no_input_makes_firmware_panic() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut host = Host::ready(Options::default());
    let seeds = [host.any_key_input(), host.cq_input().0, host.qp_input().0];
    let harmless = |code: &u32| {
        opcode::name(*code).is_some()
            && ![opcode::TEARDOWN_HCA, opcode::MANAGE_PAGES, opcode::DESTROY_EQ].contains(code)
    };
    let opcodes: Vec<u32> = (0..0x1000).filter(harmless).collect();
    let mut accepted = 0;
    for _ in 0..20_000 {
        let mut input = seeds[random.usize(..seeds.len())].clone();
        if random.bool() {
            input = crate::host::input(
                opcodes[random.usize(..opcodes.len())],
                random.usize(8..0x240),
                &[],
            );
        }
        for _ in 0..random.usize(1..4) {
            let at = random.usize(2..input.len());
            input[at] ^= if random.bool() { 1 << random.u8(..8) } else { random.u8(..) };
        }
        accepted += u32::from(host.query(&input, random.usize(8..0x240)).is_ok());
    }
    assert!(accepted > 100, "the inputs are too wild to reach the handlers");
    host.short(opcode::NOP, &[]).unwrap();
}

#[test]
fn assuming_that_commands_finish_in_order_is_wrong() {
    let mut host = Host::initialized(Options {
        command_order: CommandOrder::NewestFirst,
        ..Options::default()
    });
    let [first, second] = [0, 1].map(|slot| host.start(slot, &input(opcode::ALLOC_PD, 16, &[])));
    let [first, second] =
        [first, second].map(|entry| alloc_pd_out::PD.get(&host.wait(&entry).unwrap()));
    assert_eq!(first, second + 1);

    // Whatever the order, a command that waits for an engine is overtaken.
    let engines = std::mem::take(&mut host.bus.engines);
    let (create_cq, _) = host.cq_input();
    let slow = host.start(1, &create_cq);
    host.short(opcode::NOP, &[]).unwrap();
    assert!(host.is_stuck(&slow));
    host.bus.engines = engines;
    host.wait(&slow).unwrap();
}

#[test]
fn reusing_a_timed_out_slot_gets_the_old_commands_answer() {
    let mut host = Host::initialized(Options::default());
    let engines = std::mem::take(&mut host.bus.engines);
    let (create_cq, _) = host.cq_input();
    let slow = host.start(0, &create_cq);
    assert!(host.is_stuck(&slow));

    let next = host.start(0, &input(opcode::ALLOC_PD, 16, &[]));
    host.bus.engines = engines;
    host.wait(&next).unwrap();
    assert_eq!(host.violations(), ["a command slot was reused before it was handed back"]);
    let held = host.card().allocations();
    assert_eq!((held.cqs, held.domains), (1, 1));
}

#[test]
fn a_hung_command_keeps_its_slot_until_a_reset() {
    let mut host = Host::initialized(Options::default());
    host.card().fail(Failure::HungCommand);
    let hung = host.start(1, &input(opcode::NOP, 16, &[]));
    host.short(opcode::NOP, &[]).unwrap();
    assert!(host.is_stuck(&hung));

    host.reset();
    host.attach();
    let enable = host.start(1, &input(opcode::ENABLE_HCA, 16, &[]));
    host.wait(&enable).unwrap();
    host.assert_clean();
}

#[test]
fn writing_the_queue_address_low_word_first_points_firmware_elsewhere() {
    let mut host =
        Host::new(Options { iova_ranges: vec![1 << 32..=1 << 33], ..Options::default() });
    pci::config::set_bus_master(host.card(), true).unwrap();
    host.write_word(initial_seg::CMDQ_PHY_ADDR_31_12, host.queue as u32);
    host.write_word(initial_seg::CMDQ_PHY_ADDR_63_32, (host.queue >> 32) as u32);
    host.await_firmware();
    let enable = host.start(0, &input(opcode::ENABLE_HCA, 16, &[]));
    assert!(host.is_stuck(&enable));
    assert_eq!(host.violations(), ["the command queue is not mapped"]);
}

#[test]
fn ringing_a_slot_without_its_owner_bit_runs_nothing() {
    let mut host = Host::initialized(Options::default());
    let mut alloc = host.prepare(0, &input(opcode::ALLOC_PD, 16, &[]), 16);
    entry::OWNERSHIP.set(&mut alloc.bytes, false);
    host.post(&alloc);
    host.settle();
    assert_eq!(host.violations(), ["a command was rung without its owner bit"]);
    assert_eq!(host.card().allocations().domains, 1);
}
