//! Bringing the function and its port up, and down again.

use std::net::Ipv4Addr;

use mlx5::Bits;
use mlx5::capability::{cap_mode, cap_type, cmd_hca_cap, query_hca_cap_out, set_hca_cap_in};
use mlx5::command::{cmd_in, opcode};
use mlx5::event::{destroy_eq_in, eqe, event_type, pages_req_event};
use mlx5::lifecycle::*;
use mlx5::object::{alloc_pd_out, alloc_uar_out, dealloc_pd_in, dealloc_uar_in};
use mlx5::port::*;
use mlx5::register::initial_seg;
use pci::config::{COMMAND, COMMAND_BUS_MASTER, COMMAND_MEMORY};

use super::{Bus, Eq, Host, Outcome, PAGE, PAGE_SLOT, input, keep};

pub const GID: [u8; 16] = ipv4(1);

pub const fn ipv4(host: u8) -> [u8; 16] {
    Ipv4Addr::new(192, 0, 2, host).to_ipv6_mapped().octets()
}

impl<B: Bus> Host<B> {
    pub fn attach(&mut self) {
        self.bus.write_config(COMMAND, &(COMMAND_MEMORY | COMMAND_BUS_MASTER).to_le_bytes());
        self.await_firmware();
        self.write_queue_address();
        self.await_firmware();
    }

    pub fn await_firmware(&mut self) {
        self.until(|host| (host.register(initial_seg::INITIALIZING) == 0).then_some(()));
    }

    pub fn write_queue_address(&mut self) {
        self.write_word(initial_seg::CMDQ_PHY_ADDR_63_32, (self.queue >> 32) as u32);
        self.write_word(initial_seg::CMDQ_PHY_ADDR_31_12, self.queue as u32);
    }

    pub fn enable(&mut self) {
        self.short(opcode::ENABLE_HCA, &[]).unwrap();
        self.short(opcode::SET_ISSI, &[(set_issi_in::CURRENT_ISSI, 1)]).unwrap();
    }

    pub fn boot(&mut self) {
        self.enable();
        self.satisfy(query_pages::BOOT_PAGES);
    }

    pub fn init(&mut self) {
        self.satisfy(query_pages::INIT_PAGES);
        self.short(opcode::INIT_HCA, &[]).unwrap();
    }

    /// Makes what every queue needs, where UARs are `uar_len` bytes long.
    pub fn open(&mut self, uar_len: usize) {
        self.uar = self.alloc_uar();
        self.bus.adopt(self.uar as usize * uar_len);
        self.eq = self.create_eq(8, keep).unwrap();
        self.domain = self.alloc_pd();
    }

    pub fn close(&mut self) {
        let eq = std::mem::take(&mut self.eq);
        self.short(opcode::DEALLOC_PD, &[(dealloc_pd_in::PD, self.domain)]).unwrap();
        self.destroy_eq(eq).unwrap();
        self.short(opcode::DEALLOC_UAR, &[(dealloc_uar_in::UAR, self.uar)]).unwrap();
        self.short(opcode::TEARDOWN_HCA, &[]).unwrap();
        while !self.lent.is_empty() {
            assert_ne!(self.reclaim(self.lent.len()), 0);
        }
        self.short(opcode::DISABLE_HCA, &[]).unwrap();
    }

    pub fn destroy_eq(&mut self, eq: Eq) -> Outcome {
        self.short(opcode::DESTROY_EQ, &[(destroy_eq_in::EQ_NUMBER, eq.number)])
    }

    pub fn alloc_uar(&mut self) -> u32 {
        alloc_uar_out::UAR.get(&self.short(opcode::ALLOC_UAR, &[]).unwrap())
    }

    pub fn alloc_pd(&mut self) -> u32 {
        alloc_pd_out::PD.get(&self.short(opcode::ALLOC_PD, &[]).unwrap())
    }

    pub fn query_caps(&mut self, modifier: u32) -> Outcome {
        let input = input(opcode::QUERY_HCA_CAP, 16, &[(cmd_in::OP_MOD, modifier)]);
        Ok(query_hca_cap_out::CAPABILITY.of(&self.query(&input, query_hca_cap_out::LEN)?).to_vec())
    }

    pub fn caps(&mut self, kind: u32) -> Vec<u8> {
        self.query_caps(kind * 2 + cap_mode::CURRENT).unwrap()
    }

    pub fn set_caps(&mut self, modifier: u32, block: &[u8]) -> Outcome {
        let mut input =
            input(opcode::SET_HCA_CAP, set_hca_cap_in::LEN, &[(cmd_in::OP_MOD, modifier)]);
        set_hca_cap_in::CAPABILITY.of_mut(&mut input).copy_from_slice(block);
        self.run(&input)
    }

    pub fn set_general_caps(&mut self, edit: impl FnOnce(&mut [u8])) -> Outcome {
        let mut block = self.caps(cap_type::GENERAL);
        cmd_hca_cap::CMDIF_CHECKSUM.set(&mut block, 0u32);
        edit(&mut block);
        self.set_caps(cap_type::GENERAL * 2, &block)
    }

    pub fn pages_wanted(&mut self, stage: u32) -> i32 {
        let output = self.short(opcode::QUERY_PAGES, &[(cmd_in::OP_MOD, stage)]).unwrap();
        query_pages_out::NUM_PAGES.get(&output) as i32
    }

    pub fn satisfy(&mut self, stage: u32) {
        let count = self.pages_wanted(stage);
        self.give(count as usize);
    }

    pub fn give(&mut self, count: usize) {
        let pages: Vec<u64> = (0..count).map(|_| self.memory.allocate(PAGE)).collect();
        self.give_pages(&pages).unwrap();
    }

    pub fn give_pages(&mut self, pages: &[u64]) -> Outcome<()> {
        let entry = self.start(PAGE_SLOT, &Self::gift(pages));
        self.wait(&entry).map(|_| self.lent.extend(pages))
    }

    /// The input that gives firmware these pages.
    pub fn gift(pages: &[u64]) -> Vec<u8> {
        let values = [
            (cmd_in::OP_MOD, manage_pages::ALLOCATION_SUCCESS),
            (manage_pages_in::INPUT_NUM_ENTRIES, pages.len() as u32),
        ];
        let mut input = input(opcode::MANAGE_PAGES, manage_pages_in::LEN, &values);
        input.extend(pages.iter().flat_map(|page| page.to_be_bytes()));
        input
    }

    /// Asks for pages back, and answers how many came.
    pub fn reclaim(&mut self, count: usize) -> usize {
        let values = [
            (cmd_in::OP_MOD, manage_pages::HCA_RETURN_PAGES),
            (manage_pages_in::INPUT_NUM_ENTRIES, count as u32),
        ];
        let input = input(opcode::MANAGE_PAGES, manage_pages_in::LEN, &values);
        let entry = self.prepare(PAGE_SLOT, &input, manage_pages_out::PAS.len_with(count));
        let output = self.complete(&entry).unwrap();
        let returned = manage_pages_out::OUTPUT_NUM_ENTRIES.get(&output) as usize;
        for page in (0..returned).map(|index| manage_pages_out::PAS.quad(index).get(&output)) {
            let lent =
                self.lent.iter().rposition(|&lent| lent == page).expect("a page that was lent");
            self.lent.swap_remove(lent);
        }
        returned
    }

    /// The signed count of a page request.
    pub fn requested(event: &[u8]) -> i32 {
        assert_eq!(eqe::EVENT_TYPE.get(event), event_type::PAGE_REQUEST);
        pages_req_event::NUM_PAGES.get(eqe::EVENT_DATA.of(event)) as i32
    }

    pub fn answer(&mut self, event: &[u8]) {
        if eqe::EVENT_TYPE.get(event) == event_type::PAGE_REQUEST {
            match Self::requested(event) {
                count @ 0.. => self.give(count as usize),
                count => _ = self.reclaim(-count as usize),
            }
        }
    }

    /// Reads or writes a register of port 1.
    pub fn access(&mut self, id: u32, direction: u32, values: &[(Bits, u32)]) -> Outcome {
        let header = [(cmd_in::OP_MOD, direction), (access_register_in::REGISTER_ID, id)];
        let mut input = input(opcode::ACCESS_REG, access_register_in::LEN + paos_reg::LEN, &header);
        for &(field, value) in [(paos_reg::LOCAL_PORT, 1)].iter().chain(values) {
            field.set(&mut input[access_register_in::LEN..], value);
        }
        Ok(self.query(&input, input.len())?.split_off(access_register_out::LEN))
    }

    pub fn modify_vport(&mut self, selectors: &[Bits], values: &[(Bits, u32)]) -> Outcome {
        use modify_nic_vport_context_in as modify;
        let mut input = input(opcode::MODIFY_NIC_VPORT_CONTEXT, modify::LEN, &[]);
        selectors.iter().for_each(|bit| bit.set(modify::FIELD_SELECT.of_mut(&mut input), true));
        values.iter().for_each(|&(field, value)| {
            field.set(modify::NIC_VPORT_CONTEXT.of_mut(&mut input), value)
        });
        self.run(&input)
    }

    pub fn vport(&mut self) -> Vec<u8> {
        let input = input(opcode::QUERY_NIC_VPORT_CONTEXT, 16, &[]);
        let output = self.query(&input, query_nic_vport_context_out::LEN).unwrap();
        query_nic_vport_context_out::NIC_VPORT_CONTEXT.of(&output).to_vec()
    }

    pub fn enable_roce(&mut self) {
        self.modify_vport(
            &[modify_nic_vport_field_select::ROCE_EN],
            &[(nic_vport_context::ROCE_EN, 1)],
        )
        .unwrap();
    }

    /// Sets GID 0.
    pub fn set_gid(&mut self, edit: impl FnOnce(&mut [u8])) -> Outcome {
        let vport = self.vport();
        self.mac.copy_from_slice(&nic_vport_context::PERMANENT_ADDRESS.of(&vport)[2..]);
        let mut input = input(opcode::SET_ROCE_ADDRESS, set_roce_address_in::LEN, &[]);
        let entry = set_roce_address_in::ROCE_ADDRESS.of_mut(&mut input);
        roce_addr_layout::SOURCE_L3_ADDRESS.of_mut(entry).copy_from_slice(&GID);
        entry[roce_addr_layout::SOURCE_MAC_47_32.offset + 2..][..6].copy_from_slice(&self.mac);
        roce_addr_layout::ROCE_VERSION.set(entry, roce_version::V2);
        roce_addr_layout::ROCE_L3_TYPE.set(entry, l3_type::IPV4);
        edit(entry);
        self.run(&input)
    }

    pub fn set_admin_status(&mut self, status: u32) -> Outcome {
        let values = [(paos_reg::ADMIN_STATUS, status), (paos_reg::ASE, 1)];
        self.access(register_id::PAOS, access_register::WRITE, &values)
    }

    pub fn link_is_up(&mut self) -> bool {
        let paos = self.access(register_id::PAOS, access_register::READ, &[]).unwrap();
        let vport = self.short(opcode::QUERY_VPORT_STATE, &[]).unwrap();
        paos_reg::OPER_STATUS.get(&paos) == port_status::UP
            && query_vport_state_out::STATE.get(&vport) == vport_state::UP
    }

    pub fn await_link(&mut self) {
        self.until(|host| host.link_is_up().then_some(()));
    }

    pub fn raise_port(&mut self) {
        self.enable_roce();
        self.set_gid(keep).unwrap();
        self.set_admin_status(port_status::UP).unwrap();
        self.await_link();
    }
}
