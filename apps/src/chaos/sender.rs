//! Posts one connection's script, and checks how each request ends and what it brings back.

use spinverbs::{
    Completion, Opcode, Outcome, Payload, Poller, Qp, Remote, RemoteWindow, Request, Status,
};

use super::checker::Damage;
use super::script::{MAX_LEN, STRIDE, Script, Step};
use crate::error::{Error, Result};

pub const DEPTH: u32 = 32;
pub const MAX_INLINE: u32 = 64;
/// The tag of a request that is meant to be refused. One has a place in the queue beyond the depth.
const STRAY: u64 = u64::MAX;

pub struct Sender {
    script: Script,
    qp: Qp,
    target: RemoteWindow,
    pub posted: u64,
    pub ended: u64,
    /// For each counter, the atomics that have been posted, and those that have ended.
    atomics_posted: [u64; 2],
    atomics_ended: [u64; 2],
    pub has_stray: bool,
    /// The strays that the peer has refused.
    pub refusals: u64,
    pub results_lost: u64,
    pub damage: Damage,
    space: [u8; MAX_LEN],
}

impl Sender {
    pub fn new(script: Script, qp: Qp, target: RemoteWindow) -> Self {
        Self {
            script,
            qp,
            target,
            posted: 0,
            ended: 0,
            atomics_posted: [0; 2],
            atomics_ended: [0; 2],
            has_stray: false,
            refusals: 0,
            results_lost: 0,
            damage: Damage::default(),
            space: [0; MAX_LEN],
        }
    }

    /// Fills the queue, in bursts of which each ends with a message.
    pub fn fill(&mut self, poller: &mut Poller) -> Result<()> {
        while self.posted + STRIDE <= self.ended + u64::from(DEPTH) {
            let buffers = [(); STRIDE as usize].map(|()| poller.buffer());
            let mut burst = poller.burst(self.qp)?;
            for buffer in buffers {
                let (step, mut buffer) = (self.script.step(self.posted), buffer?);
                let (remote, number) = (self.target.at(step.offset as u64), step.number);
                let request = if step.opcode == Opcode::Read {
                    buffer.set_len(step.len)?;
                    buffer.fill(0);
                    Request::read(remote, buffer)
                } else if let Some(counter) = step.counter() {
                    let before = self.atomics_posted[counter];
                    self.atomics_posted[counter] += 1;
                    match step.opcode {
                        Opcode::FetchAdd => Request::fetch_add(remote, 1),
                        _ => Request::compare_swap(remote, before, before + 1),
                    }
                } else if step.len <= MAX_INLINE as usize {
                    push(&step, remote, step.payload(&mut self.space).into())
                } else {
                    buffer.append(step.payload(&mut self.space))?;
                    push(&step, remote, buffer.into())
                };
                burst.post(if step.is_fenced { request.fenced() } else { request }.tag(number))?;
                self.posted += 1;
            }
        }
        Ok(())
    }

    /// Posts a WRITE just past the end of the peer's window, which stops both QPs.
    pub fn post_stray(&mut self, poller: &mut Poller) -> Result<()> {
        self.has_stray = true;
        let request = Request::write(self.target.at(self.target.len), b"stray");
        Ok(poller.post(self.qp, request.tag(STRAY))?)
    }

    pub fn is_idle(&self) -> bool {
        self.ended == self.posted && !self.has_stray
    }

    pub fn end(&mut self, completion: &Completion) -> Result<()> {
        let tag = completion.tag();
        if tag == STRAY && std::mem::take(&mut self.has_stray) {
            match (completion.status(), completion.outcome()) {
                (Status::RemoteAccess, _) => self.refusals += 1,
                (_, Outcome::Unknown) => self.damage.unknown += 1,
                (_, Outcome::Success) => self.damage.corrupted += 1,
                _ => self.damage.failed += 1,
            }
            return Ok(());
        }
        if tag != self.ended {
            let fault = format!("request {tag} ended when it was the turn of {}", self.ended);
            return Err(Error::Mismatch(fault));
        }
        let step = self.script.step(tag);
        let original = step.counter().map(|counter| self.atomics_ended[counter]);
        step.counter().into_iter().for_each(|counter| self.atomics_ended[counter] += 1);
        self.ended += 1;
        match completion.outcome() {
            Outcome::Success => {
                let is_right = completion.original() == original
                    && (step.opcode != Opcode::Read
                        || completion.bytes() == step.payload(&mut self.space));
                self.damage.corrupted += u64::from(!is_right);
            }
            Outcome::ResultLost if original.is_some() => self.results_lost += 1,
            Outcome::Unknown => self.damage.unknown += 1,
            _ => self.damage.failed += 1,
        }
        Ok(())
    }
}

fn push<'a>(step: &Step, remote: Remote, payload: Payload<'a>) -> Request<'a> {
    let immediate = step.number as u32;
    match step.opcode {
        Opcode::Send => Request::send(payload),
        Opcode::SendWithImmediate => Request::send_with_immediate(payload, immediate),
        Opcode::Write => Request::write(remote, payload),
        _ => Request::write_with_immediate(remote, payload, immediate),
    }
}
