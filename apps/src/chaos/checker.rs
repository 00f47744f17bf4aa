//! The receiver's verdict, from its own memory alone: receive buffers, the window and its counters.
//!
//! Requests are settled in order, each when a message shows that it must have executed. A WRITE's
//! place is wiped once it has been checked, so one that is placed again shows.

use std::collections::BTreeSet;
use std::ops::Add;

use serde::{Deserialize, Serialize};
use spinverbs::{Opcode, Window};

use super::script::{COUNTERS, MAX_LEN, SLOTS, Script, Step};
use crate::error::Result;

const BLANK: [u8; MAX_LEN] = [0; MAX_LEN];

/// Requests that did not take effect once, in order and intact, or of which that is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Damage {
    pub lost: u64,
    pub duplicated: u64,
    pub reordered: u64,
    pub corrupted: u64,
    /// This and the next are the sender's to count.
    pub unknown: u64,
    pub failed: u64,
}

impl Add for Damage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            lost: self.lost.saturating_add(other.lost),
            duplicated: self.duplicated.saturating_add(other.duplicated),
            reordered: self.reordered.saturating_add(other.reordered),
            corrupted: self.corrupted.saturating_add(other.corrupted),
            unknown: self.unknown.saturating_add(other.unknown),
            failed: self.failed.saturating_add(other.failed),
        }
    }
}

/// What a receive has brought.
pub struct Arrival<'a> {
    pub opcode: Opcode,
    pub immediate: Option<u32>,
    pub len: usize,
    pub bytes: &'a [u8],
}

pub struct Checker {
    script: Script,
    window: Window,
    /// The requests that are settled.
    settled: u64,
    /// Messages that a later one has overtaken. They are lost unless they come.
    overtaken: BTreeSet<u64>,
    /// The settled atomics of each counter.
    atomics: [u64; 2],
    damage: Damage,
    due: [u8; MAX_LEN],
    found: [u8; MAX_LEN],
}

impl Checker {
    pub fn new(script: Script, window: Window) -> Self {
        let (settled, overtaken, atomics, damage) = Default::default();
        Self { script, window, settled, overtaken, atomics, damage, due: BLANK, found: BLANK }
    }

    pub fn settled(&self) -> u64 {
        self.settled
    }

    pub fn receive(&mut self, arrival: &Arrival) -> Result<()> {
        let Some(step) = self.identify(arrival) else {
            self.damage.corrupted += 1;
            return Ok(());
        };
        if step.number >= self.settled {
            self.settle_before(step.number + 1)?;
        } else if self.overtaken.contains(&step.number) {
            self.damage.reordered += 1;
        } else {
            self.damage.duplicated += 1;
            return self.take(&step).map(drop);
        }
        self.overtaken.remove(&step.number);
        self.take(&step)?;
        let bytes = if step.is_write() { &self.found[..step.len] } else { arrival.bytes };
        let is_intact = arrival.len == step.len && bytes == step.payload(&mut self.due);
        self.damage.corrupted += u64::from(!is_intact);
        Ok(())
    }

    /// The verdict, once the sender has seen the end of `total` requests.
    pub fn finish(&mut self, total: u64) -> Result<Damage> {
        // No sender gets further ahead than this, so the rest need no looking for.
        let reachable = total.min(self.settled + SLOTS / 2);
        self.settle_before(reachable)?;
        self.damage.lost += total - reachable + self.overtaken.len() as u64;
        for number in self.settled.saturating_sub(SLOTS / 2)..self.settled {
            self.check_still_wiped(number)?;
        }
        for (offset, due) in COUNTERS.into_iter().zip(self.atomics) {
            let found = self.window.load(offset)?;
            let (lost, duplicated) = (due.saturating_sub(found), found.saturating_sub(due));
            self.damage = self.damage + Damage { lost, duplicated, ..Damage::default() };
        }
        Ok(self.damage)
    }

    /// The request that a message says it is, if it could be that one.
    fn identify(&self, arrival: &Arrival) -> Option<Step> {
        let number = match arrival.immediate {
            Some(low) => {
                let ahead = low.wrapping_sub(self.settled as u32) as i32;
                self.settled.checked_add_signed(ahead.into())?
            }
            None => u64::from_le_bytes(*arrival.bytes.first_chunk()?),
        };
        let step = (number < self.settled + SLOTS / 2).then(|| self.script.step(number))?;
        matches!(
            (step.opcode, arrival.opcode),
            (Opcode::Send, Opcode::Receive)
                | (Opcode::SendWithImmediate, Opcode::ReceiveWithImmediate)
                | (Opcode::WriteWithImmediate, Opcode::RemoteWrite)
        )
        .then_some(step)
    }

    fn settle_before(&mut self, end: u64) -> Result<()> {
        while self.settled < end {
            let step = self.script.step(self.settled);
            if step.is_announced() {
                self.overtaken.insert(step.number);
            } else if let Some(counter) = step.counter() {
                self.atomics[counter] += 1;
            } else if step.is_write() {
                let is_blank = !self.take(&step)?;
                if self.found[..step.len] != *step.payload(&mut self.due) {
                    *if is_blank { &mut self.damage.lost } else { &mut self.damage.corrupted } += 1;
                }
            }
            if let Some(old) = step.number.checked_sub(SLOTS / 2) {
                self.check_still_wiped(old)?;
            }
            self.settled += 1;
        }
        Ok(())
    }

    fn check_still_wiped(&mut self, number: u64) -> Result<()> {
        let has_bytes = self.take(&self.script.step(number))?;
        self.damage.duplicated += u64::from(has_bytes && !self.overtaken.contains(&number));
        Ok(())
    }

    /// Moves a WRITE's bytes from the window to `found`, and says whether there were any.
    fn take(&mut self, step: &Step) -> Result<bool> {
        if !step.is_write() {
            return Ok(false);
        }
        let (found, blank) = (&mut self.found[..step.len], &BLANK[..step.len]);
        self.window.read(step.offset, found)?;
        let has_bytes = found != blank;
        if has_bytes {
            self.window.write(step.offset, blank)?;
        }
        Ok(has_bytes)
    }
}

#[cfg(test)]
mod tests {
    use spinverbs::{Access, Device};

    use super::super::script::WINDOW_LEN;
    use super::*;
    use crate::session::Role;

    const SCRIPT: Script = Script { seed: 1, sender: Role::Client, connection: 0 };
    const TOTAL: u64 = 3 * SLOTS;
    const MESSAGES: [Opcode; 3] =
        [Opcode::Send, Opcode::SendWithImmediate, Opcode::WriteWithImmediate];
    const NONE: Damage =
        Damage { lost: 0, duplicated: 0, reordered: 0, corrupted: 0, unknown: 0, failed: 0 };

    /// The number of a request in mid-run that has such an opcode, and more bytes than its number.
    fn a(opcode: Opcode) -> usize {
        let fits =
            |step: &Step| step.opcode == opcode && (step.len > 8 || step.counter().is_some());
        (SLOTS..).map(|number| SCRIPT.step(number)).find(fits).unwrap().number as usize
    }

    /// Executes the script as a responder would, in an edited order, and with the last byte of
    /// request `spoilt` changed.
    fn verdict(edit: impl FnOnce(&mut Vec<u64>), spoilt: Option<usize>) -> Damage {
        let mut poller = Device::open("soft").unwrap().poller().unwrap();
        let (domain, memory) = (poller.create_domain().unwrap(), poller.allocate(WINDOW_LEN));
        let window = poller.expose(domain, memory.unwrap(), Access::ALL).unwrap();
        let mut checker = Checker::new(SCRIPT, window);
        let mut order = (0..TOTAL).collect();
        edit(&mut order);
        for step in order.into_iter().map(|number| SCRIPT.step(number)) {
            let mut bytes = step.payload(&mut [0; MAX_LEN]).to_vec();
            if spoilt == Some(step.number as usize) {
                bytes[step.len - 1] ^= 1;
            }
            let window = &mut checker.window;
            if step.is_write() {
                window.write(step.offset, &std::mem::take(&mut bytes)).unwrap();
            } else if step.counter().is_some() {
                window.store(step.offset, window.load(step.offset).unwrap() + 1).unwrap();
            }
            let (opcode, immediate) = match step.opcode {
                Opcode::Send => (Opcode::Receive, None),
                Opcode::SendWithImmediate => (Opcode::ReceiveWithImmediate, Some(step.number)),
                Opcode::WriteWithImmediate => (Opcode::RemoteWrite, Some(step.number)),
                _ => continue,
            };
            let immediate = immediate.map(|number| number as u32);
            checker.receive(&Arrival { opcode, immediate, len: step.len, bytes: &bytes }).unwrap();
        }
        checker.finish(TOTAL).unwrap()
    }

    fn every_effect() -> impl Iterator<Item = usize> {
        MESSAGES.into_iter().chain([Opcode::Write, Opcode::FetchAdd, Opcode::CompareSwap]).map(a)
    }

    #[test]
    fn a_faithful_responder_does_no_damage() {
        assert_eq!(verdict(|_| (), None), NONE);
    }

    #[test]
    fn a_request_that_never_executes_is_lost_even_if_it_is_the_last() {
        for at in every_effect().chain([TOTAL as usize - 1]) {
            assert_eq!(verdict(|order| _ = order.remove(at), None), Damage { lost: 1, ..NONE });
        }
    }

    #[test]
    fn a_request_that_executes_again_is_duplicated() {
        for at in every_effect() {
            let damage = verdict(|order| order.insert(at + 10, at as u64), None);
            assert_eq!(damage, Damage { duplicated: 1, ..NONE });
        }
    }

    #[test]
    fn a_message_that_is_overtaken_is_reordered_and_not_lost() {
        for at in MESSAGES.map(a) {
            let damage = verdict(|order| order[at..at + 10].rotate_left(1), None);
            assert_eq!(damage, Damage { reordered: 1, ..NONE });
        }
    }

    #[test]
    fn one_wrong_bit_is_corruption() {
        for at in MESSAGES.into_iter().chain([Opcode::Write]).map(a) {
            assert_eq!(verdict(|_| (), Some(at)), Damage { corrupted: 1, ..NONE });
        }
    }
}
