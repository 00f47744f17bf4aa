//! The two ends' agreement on when to stop and when to resume. It is symmetric, and has no leader.
//!
//! An *epoch* is one life of the two QPs, from ready-to-send to the next reset. Each end only ever
//! tells the other its whole state, in a [`Notice`], and keeps the newest that it has heard. So notices
//! may be lost, repeated or reordered. An end enters an epoch only with the peer's report of the one
//! before, so it leads by at most one; and it posts only once the peer is there too.

use super::{Contradiction, Report};

/// One end's state, as the other needs it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Notice {
    /// Its QP is, or has been, ready in this epoch.
    pub epoch: u64,
    /// It has given this epoch up. Said at once, so that both ends drain at the same time.
    pub has_stopped: bool,
    pub report: Option<Report>,
    /// Of the epoch before, for a peer that is still there.
    pub previous: Option<Report>,
}

/// What this end has to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Put the QP in error, drain it, query it, and call [`Handshake::seal`].
    Stop,
    /// Decide each pending request's fate, and call [`Handshake::finish_cut`].
    Cut(Report),
    /// Reset the QP, connect it as the peer's report says, and call [`Handshake::finish_rebuild`].
    Rebuild(Report),
    /// Call [`Handshake::resume`], and post.
    Resume,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum Phase {
    #[default]
    Running,
    Stopping,
    Sealed,
    Rebuilding {
        /// The new QP has failed already.
        is_broken: bool,
    },
    Ready,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Handshake {
    phase: Phase,
    own: Notice,
    heard: Notice,
}

impl Notice {
    fn progress(&self) -> (u64, bool, bool) {
        (self.epoch, self.has_stopped, self.report.is_some())
    }

    fn report_of(&self, epoch: u64) -> Option<Report> {
        match self.epoch.checked_sub(epoch)? {
            0 => self.report,
            1 => self.previous,
            _ => None,
        }
    }
}

impl Handshake {
    /// What to tell the peer: whenever it changes, when the peer asks, and again while waiting.
    pub fn notice(&self) -> Notice {
        self.own
    }

    pub fn is_running(&self) -> bool {
        self.phase == Phase::Running
    }

    /// Whether evidence is still being gathered.
    pub fn is_stopping(&self) -> bool {
        self.phase == Phase::Stopping
    }

    /// Whether nothing can happen until the peer is heard from.
    pub fn is_waiting(&self) -> bool {
        !self.is_running() && self.step().is_none()
    }

    pub fn step(&self) -> Option<Step> {
        let peers_report = self.heard.report_of(self.own.epoch);
        match self.phase {
            Phase::Running => None,
            Phase::Stopping => Some(Step::Stop),
            Phase::Sealed => peers_report.map(Step::Cut),
            Phase::Rebuilding { .. } => peers_report.map(Step::Rebuild),
            Phase::Ready => (self.heard.epoch == self.own.epoch).then_some(Step::Resume),
        }
    }

    /// The QP has failed.
    pub fn fault(&mut self) {
        match &mut self.phase {
            Phase::Running | Phase::Ready => {
                (self.phase, self.own.has_stopped) = (Phase::Stopping, true)
            }
            Phase::Rebuilding { is_broken } => *is_broken = true,
            Phase::Stopping | Phase::Sealed => {}
        }
    }

    /// The QP is in the reset state, so whatever broke before no longer counts.
    pub fn note_reset(&mut self) {
        if let Phase::Rebuilding { is_broken } = &mut self.phase {
            *is_broken = false;
        }
    }

    pub fn hear(&mut self, notice: Notice) -> Result<(), Contradiction> {
        // The peer's next epoch starts from this end's report of this one.
        let newest_possible = self.own.epoch + u64::from(self.own.report.is_some());
        let is_whole = (notice.has_stopped || notice.report.is_none())
            && notice.previous.is_some() == (notice.epoch != 0);
        let differs = |epoch| matches!((notice.report_of(epoch), self.heard.report_of(epoch)), (Some(a), Some(b)) if a != b);
        if notice.epoch > newest_possible || !is_whole || differs(self.own.epoch) {
            return Err(Contradiction);
        }
        if notice.progress() > self.heard.progress() {
            self.heard = notice;
        }
        self.follow_peer();
        Ok(())
    }

    pub fn seal(&mut self, report: Report) {
        debug_assert_eq!(self.phase, Phase::Stopping);
        (self.phase, self.own.report) = (Phase::Sealed, Some(report));
    }

    pub fn finish_cut(&mut self) {
        debug_assert_eq!(self.phase, Phase::Sealed);
        self.phase = Phase::Rebuilding { is_broken: false };
    }

    pub fn finish_rebuild(&mut self) {
        debug_assert!(matches!(self.phase, Phase::Rebuilding { .. }));
        // The peer has not been told, and so has posted nothing: a broken QP is simply built again.
        if self.phase == (Phase::Rebuilding { is_broken: false }) {
            self.own = Notice {
                epoch: self.own.epoch + 1,
                previous: self.own.report,
                ..Notice::default()
            };
            self.phase = Phase::Ready;
            self.follow_peer();
        }
    }

    pub fn resume(&mut self) {
        debug_assert_eq!(self.step(), Some(Step::Resume));
        self.phase = Phase::Running;
    }

    fn follow_peer(&mut self) {
        if matches!(self.phase, Phase::Running | Phase::Ready)
            && self.heard.epoch == self.own.epoch
            && self.heard.has_stopped
        {
            self.fault();
        }
    }
}

#[cfg(test)]
mod model;
