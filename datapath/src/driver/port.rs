//! Making an Ethernet port carry RoCE v2: its addresses, its two MTUs and its link.
//!
//! A physical function owns the port. A virtual one owns only its virtual port: it may ask for a
//! larger MTU, and otherwise takes the port as the host has set it.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use mlx5::Bits;
use mlx5::capability::cmd_hca_cap;
use mlx5::command::opcode;
use mlx5::port::{
    access_register, access_register_in, access_register_out, delete_l2_table_entry_in, l3_type,
    mac_address_layout, modify_nic_vport_context_in as modify_vport_in,
    modify_nic_vport_field_select as select, nic_vport_context as vport, paos_reg, pmtu_reg,
    port_status, query_nic_vport_context_in, query_nic_vport_context_out, query_vport_state_in,
    query_vport_state_out, register_id, roce_addr_layout, roce_version, set_l2_table_entry_in,
    set_roce_address_in, vport_state,
};

use super::capabilities::Capabilities;
use super::command::{Command, set_mac};
use super::config::DriverConfig;
use super::error::{DeviceError, Result, require};
use super::firmware::Firmware;
use super::wait::{Deadline, pause};

/// Each function has one port, whichever of the card's it is.
pub(super) const PORT: u32 = 1;
/// The entry of the GID table that holds the port's address.
pub(super) const GID_INDEX: u32 = 0;
pub(super) const MIN_PATH_MTU: u32 = 256;
pub(super) const MAX_PATH_MTU: u32 = 4096;

const L2_TABLE_INDEX: u32 = 0;
/// What firmware counts in an MTU and IP does not: Ethernet header, VLAN tag and frame check.
const FRAMING_LEN: u32 = 14 + 4 + 4;
/// The room that Linux leaves round a payload, so that both ends of a link agree on the path MTU:
/// IPv6, UDP, BTH, XRCETH, AtomicETH and ICRC.
const HEADERS_LEN: u32 = 40 + 8 + 12 + 4 + 28 + 4;
const DEFAULT_LINK_MTU: u32 = 4200;
const LINK_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A port that is up.
#[derive(Clone, Copy)]
pub(super) struct Port {
    pub mac: [u8; 6],
    pub gid: Ipv6Addr,
    pub link_mtu: u32,
}

/// The largest path MTU that fits a link MTU which the port has accepted.
pub(super) fn path_mtu(link_mtu: u32) -> u32 {
    1 << (link_mtu - HEADERS_LEN).min(MAX_PATH_MTU).ilog2()
}

pub(super) fn check_address(address: IpAddr) -> Result<()> {
    let plain = address.to_canonical();
    let is_broadcast = matches!(plain, IpAddr::V4(address) if address.is_broadcast());
    if plain.is_unspecified() || plain.is_multicast() || is_broadcast {
        return Err(DeviceError::BadAddress(address));
    }
    Ok(())
}

pub(super) struct PortSetup<'a> {
    pub firmware: &'a Firmware,
    pub capabilities: &'a Capabilities,
    pub is_virtual: bool,
}

impl PortSetup<'_> {
    pub async fn bring_up(&self, config: &DriverConfig) -> Result<Port> {
        let link_mtu = self.set_mtu(config.link_mtu).await?;
        let mac = self
            .permanent_mac()
            .await?
            .unwrap_or_else(|| random_mac(&mut self.firmware.bus().random()));
        self.receive_at(mac).await?;
        self.enable_roce().await?;
        let gid = match config.address {
            Some(IpAddr::V4(address)) => address.to_ipv6_mapped(),
            Some(IpAddr::V6(address)) => address,
            None => link_local(mac),
        };
        self.set_gid(gid, mac).await?;
        self.raise_link(config.timeouts.link).await?;
        Ok(Port { mac, gid, link_mtu })
    }

    /// Sets the MTU of both the port and the virtual port, and returns it.
    async fn set_mtu(&self, requested: Option<u32>) -> Result<u32> {
        let choose = |largest_frame: u32| {
            let (min, max) =
                (MIN_PATH_MTU + HEADERS_LEN, largest_frame.saturating_sub(FRAMING_LEN));
            match requested.unwrap_or(DEFAULT_LINK_MTU.min(max)) {
                mtu if (min..=max).contains(&mtu) => Ok(mtu),
                requested => Err(DeviceError::BadMtu { requested, min, max }),
            }
        };
        let mut selector = [0; pmtu_reg::LEN];
        pmtu_reg::LOCAL_PORT.set(&mut selector, PORT);
        let limits = self.read_register(register_id::PMTU, &selector).await?;
        let mut mtu = choose(pmtu_reg::MAX_MTU.get(&limits))?;
        let current = pmtu_reg::OPER_MTU.get(&limits);
        if !self.is_virtual || current < mtu + FRAMING_LEN {
            let mut pmtu = selector;
            pmtu_reg::ADMIN_MTU.set(&mut pmtu, mtu + FRAMING_LEN);
            match self.firmware.execute(write_register(register_id::PMTU, &pmtu)).await {
                // The host may refuse, or accept and change nothing.
                Ok(_) | Err(DeviceError::Refused { .. }) if self.is_virtual => {
                    let port = self.read_register(register_id::PMTU, &selector).await?;
                    mtu = choose(pmtu_reg::OPER_MTU.get(&port))?;
                }
                outcome => drop(outcome?),
            }
        }
        self.firmware.execute(modify_vport(select::MTU, vport::MTU, mtu + FRAMING_LEN)).await?;
        Ok(mtu)
    }

    async fn permanent_mac(&self) -> Result<Option<[u8; 6]>> {
        let context = self.query_vport().await?;
        let [_, _, mac @ ..] =
            vport::PERMANENT_ADDRESS.get::<{ mac_address_layout::LEN }>(&context);
        Ok(Some(mac).filter(|mac| *mac != [0; 6]))
    }

    /// Has frames for `mac` steered to this function.
    async fn receive_at(&self, mac: [u8; 6]) -> Result<()> {
        let set = |bytes: &mut [u8]| {
            let (high, low) =
                (mac_address_layout::MAC_ADDR_47_32, mac_address_layout::MAC_ADDR_31_0);
            set_mac(bytes, high, low, mac);
        };
        let mut list = modify_vport(select::ADDRESSES_LIST, vport::ALLOWED_LIST_SIZE, 1);
        let first =
            modify_vport_in::NIC_VPORT_CONTEXT.offset + vport::CURRENT_UC_MAC_ADDRESS.offset;
        list.input.resize(first + mac_address_layout::LEN, 0);
        set(&mut list.input[first..]);
        self.firmware.execute(list).await?;

        let capabilities = self.capabilities;
        if capabilities.has(cmd_hca_cap::ESWITCH_MANAGER)
            && capabilities.has(cmd_hca_cap::LOG_MAX_L2_TABLE)
        {
            let add = Command::new(opcode::SET_L2_TABLE_ENTRY, set_l2_table_entry_in::LEN)
                .with(set_l2_table_entry_in::TABLE_INDEX, L2_TABLE_INDEX)
                .within(set_l2_table_entry_in::MAC_ADDRESS, set);
            let delete = Command::new(opcode::DELETE_L2_TABLE_ENTRY, delete_l2_table_entry_in::LEN)
                .with(delete_l2_table_entry_in::TABLE_INDEX, L2_TABLE_INDEX);
            self.firmware.execute_with_undo(add, delete).await?;
        }
        Ok(())
    }

    async fn enable_roce(&self) -> Result<()> {
        let [disable, enable] = [0, 1].map(|on| modify_vport(select::ROCE_EN, vport::ROCE_EN, on));
        self.firmware.execute_with_undo(enable, disable).await?;
        // Firmware has been seen to accept the command and leave RoCE off.
        require(vport::ROCE_EN.is_set(&self.query_vport().await?), "RoCE on its virtual port")?;

        if self.capabilities.has(cmd_hca_cap::DISABLE_LOCAL_LB_UC) {
            // Two QPs of this function can then talk to each other.
            let loop_back =
                modify_vport(select::DISABLE_UC_LOCAL_LB, vport::DISABLE_UC_LOCAL_LB, 0);
            self.firmware.execute(loop_back).await?;
        }
        Ok(())
    }

    async fn set_gid(&self, gid: Ipv6Addr, mac: [u8; 6]) -> Result<()> {
        let is_ipv4 = gid.to_ipv4_mapped().is_some();
        self.capabilities.require_ip_version(is_ipv4)?;
        let names_port = self.capabilities.has(cmd_hca_cap::NUM_VHCA_PORTS);
        // An entry with no address and no MAC is an empty one.
        let clear = Command::new(opcode::SET_ROCE_ADDRESS, set_roce_address_in::LEN)
            .with(set_roce_address_in::ROCE_ADDRESS_INDEX, GID_INDEX)
            .with(set_roce_address_in::VHCA_PORT_NUM, if names_port { PORT } else { 0 })
            .within(set_roce_address_in::ROCE_ADDRESS, |entry| {
                roce_addr_layout::ROCE_VERSION.set(entry, roce_version::V2);
                let l3_type = if is_ipv4 { l3_type::IPV4 } else { l3_type::IPV6 };
                roce_addr_layout::ROCE_L3_TYPE.set(entry, l3_type);
            });
        let set = clear.clone().within(set_roce_address_in::ROCE_ADDRESS, |entry| {
            roce_addr_layout::SOURCE_L3_ADDRESS.of_mut(entry).copy_from_slice(&gid.octets());
            let (high, low) =
                (roce_addr_layout::SOURCE_MAC_47_32, roce_addr_layout::SOURCE_MAC_31_0);
            set_mac(entry, high, low, mac);
        });
        self.firmware.execute_with_undo(set, clear).await
    }

    async fn raise_link(&self, limit: Duration) -> Result<()> {
        if !self.is_virtual {
            let mut paos = [0; paos_reg::LEN];
            paos_reg::LOCAL_PORT.set(&mut paos, PORT);
            paos_reg::ADMIN_STATUS.set(&mut paos, port_status::UP);
            paos_reg::ASE.set(&mut paos, true);
            self.firmware.execute(write_register(register_id::PAOS, &paos)).await?;
        }
        // The virtual port's state follows the physical link, and is what Linux calls carrier.
        let query = Command::new(opcode::QUERY_VPORT_STATE, query_vport_state_in::LEN);
        let mut deadline = Deadline::after(limit);
        loop {
            let output = self.firmware.execute(query.clone()).await?;
            if query_vport_state_out::STATE.get(&output) == vport_state::UP {
                return Ok(());
            }
            if deadline.has_passed(self.firmware.bus().now()) {
                return Err(DeviceError::LinkDown { waited: limit });
            }
            pause(self.firmware.bus(), LINK_POLL_INTERVAL).await;
        }
    }

    async fn query_vport(&self) -> Result<Vec<u8>> {
        let query = Command::new(opcode::QUERY_NIC_VPORT_CONTEXT, query_nic_vport_context_in::LEN)
            .returning(query_nic_vport_context_out::LEN);
        let output = self.firmware.execute(query).await?;
        Ok(query_nic_vport_context_out::NIC_VPORT_CONTEXT.of(&output).to_vec())
    }

    /// Reads the instance of a register that the index fields in `selector` name.
    async fn read_register(&self, id: u32, selector: &[u8]) -> Result<Vec<u8>> {
        let read = write_register(id, selector).modifier(access_register::READ);
        Ok(self.firmware.execute(read).await?.split_off(access_register_out::REGISTER_DATA.offset))
    }
}

pub(super) fn write_register(id: u32, contents: &[u8]) -> Command {
    let mut command = Command::new(opcode::ACCESS_REG, access_register_in::REGISTER_DATA.offset)
        .modifier(access_register::WRITE)
        .with(access_register_in::REGISTER_ID, id)
        .returning(access_register_out::REGISTER_DATA.offset + contents.len());
    command.input.extend(contents);
    command
}

fn modify_vport(selector: Bits, field: Bits, value: u32) -> Command {
    Command::new(opcode::MODIFY_NIC_VPORT_CONTEXT, modify_vport_in::LEN)
        .within(modify_vport_in::FIELD_SELECT, |selected| selector.set(selected, true))
        .within(modify_vport_in::NIC_VPORT_CONTEXT, |context| field.set(context, value))
}

/// The bit of a MAC address's first byte that says no vendor assigned it.
const LOCALLY_ADMINISTERED: u8 = 0x02;

fn random_mac(random: &mut fastrand::Rng) -> [u8; 6] {
    let mut mac = [LOCALLY_ADMINISTERED; 6];
    random.fill(&mut mac[1..]);
    mac
}

/// The address that RFC 4291, appendix A, derives from a MAC address.
fn link_local([a, b, c, d, e, f]: [u8; 6]) -> Ipv6Addr {
    let a = a ^ LOCALLY_ADMINISTERED;
    Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a, b, c, 0xff, 0xfe, d, e, f])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_link_local_address_is_that_of_rfc_2464s_example() {
        let address = link_local([0x34, 0x56, 0x78, 0x9a, 0xbc, 0xde]);
        assert_eq!(address.to_string(), "fe80::3656:78ff:fe9a:bcde");
    }

    #[test]
    fn the_path_mtu_leaves_room_for_the_headers() {
        assert_eq!([352, 1500, 4191, 4192, 9000].map(path_mtu), [256, 1024, 2048, 4096, 4096]);
    }
}
