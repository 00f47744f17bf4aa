//! The five-bit codes that stand for the transport's two delays.

use std::time::Duration;

/// The wait that an RNR NAK asks for. Code 0 is the longest, not the shortest.
pub const fn rnr_delay(code: u8) -> Duration {
    // From code 2 on, the delay doubles every second step.
    let micros = match (code & 0x1f) as u32 {
        0 => 655_360,
        1 => 10,
        even if even.is_multiple_of(2) => 10 << (even / 2),
        odd => 15 << (odd / 2),
    };
    Duration::from_micros(micros)
}

/// How long a requester waits for an acknowledgement. Code 0 waits for ever.
pub const fn ack_timeout(code: u8) -> Option<Duration> {
    match code & 0x1f {
        0 => None,
        code => Some(Duration::from_nanos(4096 << code)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_match_the_specified_tables() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 13, 30, 31].map(|code| rnr_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 327_680, 491_520]);
        assert_eq!(ack_timeout(0), None);
        assert_eq!(ack_timeout(14), Some(Duration::from_nanos(67_108_864)));
    }
}
