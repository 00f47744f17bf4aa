//! The 40 bytes that precede the payload of a received datagram.
//!
//! An IPv6 header fills them. An IPv4 header fills the last 20, and the first 20 mean nothing.

use std::net::{Ipv4Addr, Ipv6Addr};

/// The length of the prefix.
pub const PREFIX_LEN: usize = 40;

const IPV4_START: usize = 20;
const UDP: u8 = 17;
const DONT_FRAGMENT: u8 = 0x40;

/// The network header of a RoCE v2 packet. IPv4 addresses are in their IPv6-mapped form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NetworkHeader {
    /// The sender's GID.
    pub source: Ipv6Addr,
    /// The receiver's GID.
    pub destination: Ipv6Addr,
    /// The hop limit, or time to live.
    pub hop_limit: u8,
    /// The bytes that follow the header, from UDP's on.
    pub payload_len: u16,
}

impl NetworkHeader {
    /// Writes the header, and leaves alone what it does not fill.
    pub fn write(&self, prefix: &mut [u8; PREFIX_LEN]) {
        match (self.source.to_ipv4_mapped(), self.destination.to_ipv4_mapped()) {
            (Some(source), Some(destination)) => {
                let header = &mut prefix[IPV4_START..];
                let [high, low] = self.payload_len.saturating_add(20).to_be_bytes();
                let start = [0x45, 0, high, low, 0, 0, DONT_FRAGMENT, 0, self.hop_limit, UDP, 0, 0];
                header[..12].copy_from_slice(&start);
                header[12..16].copy_from_slice(&source.octets());
                header[16..].copy_from_slice(&destination.octets());
                let checksum = checksum(header);
                header[10..12].copy_from_slice(&checksum.to_be_bytes());
            }
            _ => {
                let [high, low] = self.payload_len.to_be_bytes();
                prefix[..8].copy_from_slice(&[0x60, 0, 0, 0, high, low, UDP, self.hop_limit]);
                prefix[8..24].copy_from_slice(&self.source.octets());
                prefix[24..].copy_from_slice(&self.destination.octets());
            }
        }
    }

    /// Reads the header. The prefix cannot be trusted to show its own kind, so the caller says.
    pub fn read(prefix: &[u8; PREFIX_LEN], is_ipv4: bool) -> Self {
        fn field<const N: usize>(prefix: &[u8; PREFIX_LEN], offset: usize) -> [u8; N] {
            std::array::from_fn(|i| prefix[offset + i])
        }
        if is_ipv4 {
            let address =
                |offset| Ipv4Addr::from(field(prefix, IPV4_START + offset)).to_ipv6_mapped();
            Self {
                source: address(12),
                destination: address(16),
                hop_limit: prefix[IPV4_START + 8],
                payload_len: u16::from_be_bytes(field(prefix, IPV4_START + 2)).saturating_sub(20),
            }
        } else {
            Self {
                source: Ipv6Addr::from(field::<16>(prefix, 8)),
                destination: Ipv6Addr::from(field::<16>(prefix, 24)),
                hop_limit: prefix[7],
                payload_len: u16::from_be_bytes(field(prefix, 4)),
            }
        }
    }
}

fn checksum(header: &[u8]) -> u16 {
    let words = header.as_chunks().0.iter().map(|&pair| u32::from(u16::from_be_bytes(pair)));
    let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
    !fold(fold(words.sum())) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(source: &str, destination: &str) -> NetworkHeader {
        let (source, destination) = (source.parse().unwrap(), destination.parse().unwrap());
        NetworkHeader { source, destination, hop_limit: 64, payload_len: 95 }
    }

    #[test]
    fn ipv4_fills_the_second_half_with_a_true_checksum() {
        let header = header("::ffff:192.168.0.1", "::ffff:192.168.0.199");
        let mut prefix = [0x66; PREFIX_LEN];
        header.write(&mut prefix);
        assert_eq!(prefix[..20], [0x66; 20]);
        assert_eq!(prefix[20..32], [0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 0x11, 0xb8, 0x61]);
        assert_eq!(NetworkHeader::read(&prefix, true), header);
    }

    #[test]
    fn ipv6_fills_it_all() {
        let header = header("fe80::1", "fe80::2");
        let mut prefix = [0x66; PREFIX_LEN];
        header.write(&mut prefix);
        assert_eq!(prefix[..10], [0x60, 0, 0, 0, 0, 95, 17, 64, 0xfe, 0x80]);
        assert_eq!(NetworkHeader::read(&prefix, false), header);
    }
}
