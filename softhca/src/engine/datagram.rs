//! The unreliable-datagram service: one packet a message, and nothing acknowledged.
//!
//! A link carries no IP header, so the payload opens with the 40 bytes that a receive is owed.

use std::net::Ipv6Addr;

use mlx5::cqe::{cqe64, opcode as cqe_opcode, roce_type};
use mlx5::wqe::{address_vector, flag, marker, opcode};
use wire::network::{NetworkHeader, PREFIX_LEN};
use wire::{Bth, Deth, HeaderWriter, Headers, Opcode};

use super::completion_queue::Cqe;
use super::host::Host;
use super::order::Service;
use super::queue_pair::{QUANTUM, QueuePair};
use super::send_queue::Wqe;
use crate::link::{Lane, Link, Outlet, Payload, Unsent};
use crate::transport::Fault;

/// UDP, BTH, DETH and ICRC.
const OVERHEAD_LEN: u32 = 8 + 12 + 8 + 4;
const MIN_SOURCE_PORT: u32 = 0xc000;
/// A Q_Key with this bit stands for the sending QP's own.
const OWN_Q_KEY: u32 = 1 << 31;
/// What a card leaves before an IPv4 header means nothing. This looks like IPv6, to catch its readers.
const JUNK: [u8; 20] = [0x66; 20];

impl QueuePair {
    /// Sends some datagrams, and says whether another turn is wanted.
    #[inline(never)]
    pub fn send_datagrams(&mut self, link: &mut impl Link, host: &mut Host) -> bool {
        for _ in 0..QUANTUM {
            if self.sq.waiting() == 0 {
                return false;
            }
            match self.send_datagram(link, host) {
                Ok(()) => {}
                Err(Unsent::Full) => break,
                Err(Unsent::Fault(fault)) => {
                    self.fail_send(host, fault);
                    break;
                }
            }
        }
        true
    }

    fn send_datagram(&mut self, link: &mut impl Link, host: &mut Host) -> Result<(), Unsent> {
        let wqe = self.sq.fetch(self.sq.next(), Service::Ud).map_err(Unsent::Fault)?;
        if wqe.control.token.opcode != opcode::NOP {
            self.emit_datagram(&wqe, link, host)?;
            self.send_psn += 1;
        }
        self.sq.pass_fetched(&wqe.control);
        self.context.complete_send(host, wqe.control.token, wqe.len);
        Ok(())
    }

    fn emit_datagram(
        &mut self,
        wqe: &Wqe,
        link: &mut impl Link,
        host: &mut Host,
    ) -> Result<(), Unsent> {
        if wqe.len > host.settings.path_mtu {
            return Err(Unsent::Fault(Fault::LocalLength));
        }
        let vector = self.sq.segments::<{ address_vector::LEN }>(wqe.control.token.index, 1);
        let has_immediate = wqe.control.token.opcode == opcode::SEND_IMM;
        let payload_len =
            (OVERHEAD_LEN + 4 * u32::from(has_immediate) + wqe.len.next_multiple_of(4)) as u16;
        let network = network_header(&vector, payload_len, host)
            .ok_or(Unsent::Fault(Fault::LocalOperation))?;
        let bth = Bth {
            opcode: if has_immediate { Opcode::UD_SEND_WITH_IMMEDIATE } else { Opcode::UD_SEND },
            solicited: wqe.control.has(flag::SOLICITED),
            destination_qp: cqe64::QPN.extract(address_vector::DQP_DCT.get(&vector)),
            ack_request: false,
            psn: self.send_psn,
        };
        let q_key = Some(address_vector::QKEY.get(&vector)).filter(|q_key| q_key & OWN_Q_KEY == 0);
        let deth =
            Deth { q_key: q_key.unwrap_or(self.context.q_key), source_qp: self.context.number };
        let immediate = has_immediate.then_some(wqe.control.immediate);
        let peer = link.peer(address_vector::RMAC.get(&vector), bth.destination_qp);
        let sent = link.outlet(host.route(peer), Lane::Requests).send(
            |bytes| HeaderWriter::new(bytes, bth).deth(deth).immediate(immediate).finish(),
            PREFIX_LEN + wqe.len as usize,
            |bytes| {
                let (prefix, data) = bytes.split_first_chunk_mut().ok_or(Fault::LocalLength)?;
                prefix[0] = 0;
                network.write(prefix);
                self.sq.gather(wqe, 0, data, &mut host.memory)
            },
        );
        // A datagram is not worth holding up the QP's other destinations for a peer that has stopped.
        if sent == Err(Unsent::Full) && link.has_stalled(peer) { Ok(()) } else { sent }
    }

    /// Takes a datagram or drops it, and says whether the QP has failed.
    #[inline(never)]
    pub fn receive_datagram(
        &mut self,
        headers: Headers,
        payload: Payload,
        host: &mut Host,
    ) -> bool {
        let (bth, deth) = (headers.bth(), headers.deth());
        let opcode = match bth.opcode {
            Opcode::UD_SEND => cqe_opcode::RESP_SEND,
            Opcode::UD_SEND_WITH_IMMEDIATE => cqe_opcode::RESP_SEND_IMM,
            _ => return false,
        };
        let Some(data_len) = payload.len().checked_sub(PREFIX_LEN) else { return false };
        let mut prefix = [0; PREFIX_LEN];
        payload.part(0, PREFIX_LEN).copy_into(&mut prefix);
        let is_ipv4 = prefix[0] == 0;
        let destination = Some(NetworkHeader::read(&prefix, is_ipv4).destination.octets());
        let fits = data_len <= host.settings.path_mtu as usize;
        if deth.q_key != self.context.q_key || !fits || !host.settings.gids.contains(&destination) {
            return false;
        }
        if !self.rq.has_wqe() {
            let counters = &mut host.counters[usize::from(self.context.counter_set)];
            counters.out_of_buffer = counters.out_of_buffer.wrapping_add(1);
            return false;
        }
        if is_ipv4 {
            prefix[..JUNK.len()].copy_from_slice(&JUNK);
        }
        let data = payload.part(PREFIX_LEN, data_len);
        let placed = self.rq.scatter(PREFIX_LEN as u32, data, &mut host.memory);
        if let Err(fault) =
            placed.and_then(|()| self.rq.scatter(0, prefix[..].into(), &mut host.memory))
        {
            self.fail_receive(host, fault);
            return true;
        }
        let cqe = Cqe {
            byte_count: payload.len() as u32,
            immediate: if opcode == cqe_opcode::RESP_SEND_IMM { headers.immediate() } else { 0 },
            solicited: bth.solicited,
            source: cqe64::GRH.place(1)
                | cqe64::ROCE_TYPE.place(if is_ipv4 { roce_type::IPV4 } else { roce_type::IPV6 })
                | deth.source_qp,
            ..self.context.cqe(opcode, self.rq.pop())
        };
        host.complete(self.context.receive_cq, cqe, None);
        false
    }
}

/// The header that an address vector asks for, if a card could build it.
fn network_header(vector: &[u8], payload_len: u16, host: &Host) -> Option<NetworkHeader> {
    let source = (*host.settings.gids.get(address_vector::SRC_ADDR_INDEX.get(vector) as usize)?)?;
    let header = NetworkHeader {
        source: Ipv6Addr::from(source),
        destination: Ipv6Addr::from(address_vector::RGID.get::<16>(vector)),
        hop_limit: address_vector::HOP_LIMIT.get(vector) as u8,
        payload_len,
    };
    let is_whole = address_vector::DQP_DCT.get(vector) & marker::EXTENDED_UD_AV != 0;
    let is_routable =
        header.hop_limit != 0 && address_vector::UDP_SPORT.get(vector) >= MIN_SOURCE_PORT;
    (is_whole && is_routable).then_some(header)
}
