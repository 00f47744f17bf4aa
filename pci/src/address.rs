//! Where a function sits on the bus.

use std::fmt;
use std::str::FromStr;

/// A PCI address. It is read in either case, with or without its domain, and displayed as the
/// kernel names it: `0000:3b:00.0`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    /// Wider than a PCI segment number: Linux numbers the domains behind a VMD from `10000`.
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

/// Text that is not a PCI address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a PCI address: {reason}; write it as `lspci -D` does, like 0000:3b:00.0")]
pub struct ParseAddressError {
    text: String,
    reason: String,
}

impl FromStr for Address {
    type Err = ParseAddressError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse(text.trim()).map_err(|reason| ParseAddressError { text: text.to_owned(), reason })
    }
}

fn parse(text: &str) -> Result<Address, String> {
    let shape = "it must have the form [DOMAIN:]BUS:DEVICE.FUNCTION";
    let (slot, function) = text.split_once('.').ok_or(shape)?;
    let (rest, device) = slot.rsplit_once(':').ok_or(shape)?;
    let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
    Ok(Address {
        domain: part("domain", domain, u32::MAX)?,
        bus: part("bus", bus, 0xff)? as u8,
        device: part("device", device, 0x1f)? as u8,
        function: part("function", function, 7)? as u8,
    })
}

fn part(name: &str, digits: &str, max: u32) -> Result<u32, String> {
    u32::from_str_radix(digits, 16)
        .ok()
        .filter(|&value| value <= max && !digits.starts_with('+'))
        .ok_or_else(|| format!("its {name} must be a hexadecimal number up to {max:x}"))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        f.pad(&format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}"))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_kernels_name() {
        for (text, name) in [
            ("3B:00.0", "0000:3b:00.0"),
            (" 0000:3b:00.0 \n", "0000:3b:00.0"),
            ("0:3b:0.0", "0000:3b:00.0"),
            ("FFFF:FF:1F.7", "ffff:ff:1f.7"),
            ("10000:01:00.1", "10000:01:00.1"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), name);
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, reason) in [
            ("", "the form"),
            ("mlx5_0", "the form"),
            ("3b:00", "the form"),
            ("3b.0", "the form"),
            (":3b:00.0", "its domain"),
            ("100000000:3b:00.0", "its domain"),
            ("100:00.0", "its bus"),
            ("+3b:00.0", "its bus"),
            ("0:0:3b:00.0", "its bus"),
            ("3b:20.0", "its device must be a hexadecimal number up to 1f"),
            ("3b:é.0", "its device"),
            ("3b:00.8", "its function"),
            ("3b:00.0.1", "its function"),
        ] {
            let message = text.parse::<Address>().unwrap_err().to_string();
            assert!(message.starts_with(&format!("{text:?} is not")), "{message}");
            assert!(message.contains(reason), "{message}");
        }
    }
}
