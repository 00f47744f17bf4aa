//! What became of each pending request, by the peer's report.

use std::ops::Range;

use wire::Psn;

use super::{Contradiction, Refusal, Report};
use crate::completion::{Opcode, Status};

/// A request that the device was given in the epoch that has ended, and that has not completed.
#[derive(Clone, Debug)]
pub(crate) struct Posted {
    pub opcode: Opcode,
    pub psns: Range<u64>,
    /// What its own CQE said, unless that was a mere flush.
    pub failure: Option<Status>,
}

impl Posted {
    /// Only a READ is checked again when it is repeated, and so can be refused after it has executed.
    fn was_refused_outright(&self) -> bool {
        let is_refused =
            matches!(self.failure, Some(Status::RemoteAccess | Status::RemoteInvalidRequest));
        is_refused && self.opcode != Opcode::Read
    }
}

/// One end's side of the cut.
pub(crate) struct Pending<'a> {
    /// Oldest first, with no gap in their PSNs.
    pub requests: &'a [Posted],
    /// The first PSN that was never used.
    pub next_psn: u64,
    /// This epoch's completed requests that used up one of the peer's receives, wrapping.
    pub delivered: u32,
    /// The application allows a WRITE to be placed twice.
    pub repeatable_writes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    /// It has had no effect, or may have its effect again.
    Replay,
    /// A WRITE of which some packets may have been placed.
    Rewrite,
    Ends(Status),
}

/// How far the peer got with one request.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Executed,
    /// It holds the first packet that did not execute.
    Reached {
        is_partial: bool,
    },
    NotReached,
    Unknown,
}

/// The fate of each request, in order. A refusal that is hearsay fails a request only at the second
/// cut in a row: late events come together, so they accuse once, and what was refused is safe to send
/// again. `accused` remembers which, counting the oldest pending request as `first`.
pub(crate) fn cut_warily(
    pending: &Pending,
    report: &Report,
    first: u64,
    accused: &mut Option<u64>,
) -> Result<Vec<Fate>, Contradiction> {
    let (believed, before) = (cut(pending, report)?, accused.take());
    if !report.is_hearsay {
        return Ok(believed);
    }
    let doubted = cut(pending, &Report { refusal: None, ..*report })?;
    let index = believed.iter().zip(&doubted).position(|(one, other)| one != other);
    *accused = index.map(|index| first + index as u64);
    Ok(if *accused == before { believed } else { doubted })
}

fn cut(pending: &Pending, report: &Report) -> Result<Vec<Fate>, Contradiction> {
    let progress = match (report.expected_psn, report.received) {
        (Some(expected), Some(received)) => by_sequence(pending, expected, received)?,
        (_, Some(received)) => by_count(pending, received)?,
        (_, None) => vec![Progress::Unknown; pending.requests.len()],
    };
    // A READ whose window is revoked as it is answered is refused after its PSNs have been passed.
    // The refusal may then be its own, so nobody is blamed, and the replay shows whose it was.
    // It may also belong to any request whose progress is unknown.
    let mut refusal = report.refusal;
    let decide = |(request, progress): (&Posted, Progress)| {
        let was_answered = request.opcode == Opcode::Read && progress == Progress::Executed;
        if was_answered || progress == Progress::Unknown {
            refusal = None;
        }
        let may_repeat = report.received.is_some() && pending.repeatable_writes;
        fate(request, progress, refusal, may_repeat)
    };
    Ok(pending.requests.iter().zip(progress).map(decide).collect())
}

fn fate(
    request: &Posted,
    progress: Progress,
    refusal: Option<Refusal>,
    may_repeat_writes: bool,
) -> Fate {
    let opcode = request.opcode;
    let reported = match (progress, refusal) {
        (Progress::Reached { .. }, Some(Refusal::Access)) if !opcode.is_send() => {
            Some(Status::RemoteAccess)
        }
        (Progress::Reached { .. }, Some(Refusal::InvalidRequest)) => {
            Some(Status::RemoteInvalidRequest)
        }
        _ => None,
    };
    let poison = request.failure.filter(|failure| failure.is_permanent()).or(reported);
    match (progress, poison) {
        // Whatever its CQE says: an atomic can execute, and then find no place for its result.
        (Progress::Executed, _) if opcode.is_atomic() => Fate::Ends(Status::ResultLost),
        (Progress::Executed, _) if opcode != Opcode::Read => Fate::Ends(Status::Success),
        (Progress::Unknown, Some(status)) if opcode.is_atomic() && !status.is_refusal() => {
            Fate::Ends(Status::Unknown)
        }
        (_, Some(status)) => Fate::Ends(status),
        _ if opcode == Opcode::Read => Fate::Replay,
        (Progress::Unknown, None) if opcode == Opcode::Write && may_repeat_writes => Fate::Rewrite,
        (Progress::Unknown, None) => Fate::Ends(Status::Unknown),
        (Progress::Reached { is_partial: true }, None) if !opcode.is_send() => Fate::Rewrite,
        _ => Fate::Replay,
    }
}

/// The expected PSN places the cut, and the count of receives must agree with it.
fn by_sequence(
    pending: &Pending,
    expected: u32,
    received: u32,
) -> Result<Vec<Progress>, Contradiction> {
    let oldest = pending.requests.first().map_or(pending.next_psn, |request| request.psns.start);
    let expected = oldest + u64::from(Psn::new(expected).since(Psn::new(oldest as u32)));
    let mut executed = pending.requests.iter().filter(|request| request.psns.end <= expected);
    let delivered = executed.clone().filter(|request| request.opcode.uses_receive()).count() as u32;
    if expected > pending.next_psn
        || pending.delivered.wrapping_add(delivered) != received
        || executed.any(Posted::was_refused_outright)
    {
        return Err(Contradiction);
    }
    let progress = |Posted { psns, .. }: &Posted| match psns.contains(&expected) {
        true => Progress::Reached { is_partial: psns.start != expected },
        false if psns.end <= expected => Progress::Executed,
        false => Progress::NotReached,
    };
    Ok(pending.requests.iter().map(progress).collect())
}

/// Everything up to the last message delivered has executed, and nothing from the first that was
/// not. Of what lies between them, only a NAK can tell.
fn by_count(pending: &Pending, received: u32) -> Result<Vec<Progress>, Contradiction> {
    let requests = pending.requests;
    let mut messages = (0..requests.len()).filter(|&index| requests[index].opcode.uses_receive());
    let executed = match received.wrapping_sub(pending.delivered).checked_sub(1) {
        Some(last) => messages.nth(last as usize).ok_or(Contradiction)? + 1,
        None => 0,
    };
    let refused =
        requests.iter().position(|request| request.failure.is_some_and(Status::is_refusal));
    // A READ can be refused in mid-answer, when the requests behind it have long executed.
    let refused = refused.filter(|&index| requests[index].opcode != Opcode::Read);
    let unreached =
        [messages.next(), refused].into_iter().flatten().min().unwrap_or(requests.len());
    let progress = |index: usize| match index {
        _ if index < executed => Progress::Executed,
        _ if index < unreached => Progress::Unknown,
        _ if index == unreached => {
            let psns = &requests[index].psns;
            Progress::Reached { is_partial: psns.end - psns.start > 1 }
        }
        _ => Progress::NotReached,
    };
    Ok((0..requests.len()).map(progress).collect())
}

#[cfg(test)]
mod tests;
