//! The bytes of verified messages.
//!
//! There is one long sequence of words, none of which repeats, and each message is a stretch of it.
//! So bytes that are stale, misplaced or from another message do not pass.

use crate::error::{Error, Result};
use crate::session::Role;

/// The places, a word apart, from which READs start in turn. A prime above any depth, so that a
/// buffer's last message is not its next.
pub const READ_SHIFTS: u64 = 4099;

/// Where in the sequence a message starts.
#[derive(Clone, Copy)]
pub struct Pattern(u64);

impl Pattern {
    /// What a window holds for READs.
    pub const WINDOW: Self = Self(0);

    /// Of the SEND or WRITE with this number.
    #[inline(always)]
    pub fn pushed(sender: Role, number: u64) -> Self {
        // Odd, and more than the words in the longest message.
        const SPACING: u64 = (1 << 27) + 1;
        Self((2 * number + sender as u64).wrapping_mul(SPACING))
    }

    /// Of the READ with this number, and its offset in the window.
    #[inline(always)]
    pub fn read(number: u64) -> (Self, u64) {
        let shift = number % READ_SHIFTS;
        (Self(shift), 8 * shift)
    }

    /// Of the part that starts at `offset`, a multiple of 8.
    pub fn from(self, offset: usize) -> Self {
        Self(self.0.wrapping_add(offset as u64 / 8))
    }

    pub fn fill(self, bytes: &mut [u8]) {
        let (words, rest) = bytes.as_chunks_mut();
        words.iter_mut().enumerate().for_each(|(index, word)| *word = self.word(index));
        rest.copy_from_slice(&self.word(words.len())[..rest.len()]);
    }

    /// Checks the part of message `number` that starts at `offset`, a multiple of 8.
    pub fn check(self, number: u64, offset: usize, bytes: &[u8]) -> Result<()> {
        let part = self.from(offset);
        let (words, rest) = bytes.as_chunks();
        let good_words = (0..).zip(words).take_while(|&(at, word)| *word == part.word(at)).count();
        if good_words == words.len() && part.word(good_words).starts_with(rest) {
            return Ok(());
        }
        let start = 8 * good_words;
        let mut pairs = (offset + start..).zip(bytes[start..].iter().zip(part.word(good_words)));
        pairs.find(|(_, (found, due))| *found != due).map_or(Ok(()), |(at, (found, due))| {
            let fault = format!("byte {at} of message {number} is {found:#04x}, not {due:#04x}");
            Err(Error::Mismatch(fault))
        })
    }

    /// Both steps can be undone, so different positions give different words.
    #[inline(always)]
    fn word(self, index: usize) -> [u8; 8] {
        let spread = self.0.wrapping_add(index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (spread ^ (spread >> 32)).to_le_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(pattern: Pattern, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        pattern.fill(&mut bytes);
        bytes
    }

    #[test]
    fn a_change_to_any_byte_is_found_and_named() {
        let pattern = Pattern::pushed(Role::Client, 7);
        for len in 0..40 {
            let mut bytes = filled(pattern, len);
            pattern.check(7, 0, &bytes).unwrap();
            for at in 0..len {
                bytes[at] ^= 0x10;
                let error = pattern.check(7, 0, &bytes).unwrap_err().to_string();
                assert!(error.contains(&format!("byte {at} of message 7")), "{error}");
                bytes[at] ^= 0x10;
            }
        }
    }

    #[test]
    fn zeros_another_message_an_echo_and_a_misplaced_part_do_not_pass() {
        let pattern = Pattern::pushed(Role::Client, 0);
        let others = [Pattern::pushed(Role::Client, 1), Pattern::pushed(Role::Server, 0)];
        for other in others.into_iter().chain([pattern.from(4096)]) {
            assert!(pattern.check(0, 0, &filled(other, 8)).is_err());
        }
        assert!(pattern.check(0, 0, &[0]).is_err());
    }

    #[test]
    fn each_read_finds_its_own_pattern_in_the_window() {
        let window = filled(Pattern::WINDOW, 20 + 8 * READ_SHIFTS as usize);
        for number in [0, 1, READ_SHIFTS - 1, READ_SHIFTS] {
            let (pattern, offset) = Pattern::read(number);
            let bytes = &window[offset as usize..][..20];
            pattern.check(number, 0, bytes).unwrap();
            assert!(Pattern::read(number + 1).0.check(number, 0, bytes).is_err());
        }
    }
}
