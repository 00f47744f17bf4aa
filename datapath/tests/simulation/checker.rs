//! The invariants of one direction of one connection.
//!
//! 1. Each request ends once, in order, and as the responder's log says it did.
//! 2. Messages arrive once, in order and intact, and each atomic takes effect once.
//! 3. No whole WRITE is placed again, and nothing runs past a request that did not.
//! 4. Each receive ends once, in order.
//! 5. Nothing fails, or is unknown, without a cause that was injected.

use std::collections::VecDeque;

use spinverbs::softhca::Execution;
use spinverbs::{Completion, Evidence, Opcode, Outcome, Recovery, RemoteWindow, Status};

use crate::target::Target;
use crate::work::{Form, WINDOW_LEN, Work};

/// The ended requests that are remembered. An older one that runs again matches nothing.
const HISTORY: usize = 32;

#[derive(Debug)]
struct Record {
    work: Work,
    /// When it was posted, the application knew that requests before this one might not run.
    follows: u64,
    is_whole: bool,
    is_partial: bool,
    /// It was pending when the application learnt of a failure before it.
    is_behind_failure: bool,
    found: Option<u64>,
    status: Option<Status>,
}

/// What a request's completion says.
#[derive(Clone, Copy, Debug)]
pub struct Ending {
    tag: u64,
    opcode: Opcode,
    status: Status,
    original: Option<u64>,
}

impl Ending {
    pub fn of(done: &Completion) -> Self {
        Self {
            tag: done.tag(),
            opcode: done.opcode(),
            status: done.status(),
            original: done.original(),
        }
    }
}

/// What has been injected, and so what may go wrong.
#[derive(Debug, Default)]
pub struct Excuses {
    pub bad_requests: u32,
    pub bad_receives: u32,
    /// A restart, a dead device, or a partition past the deadline.
    pub disaster: bool,
    /// The QP's packets are lost for good while the pollers' get through.
    pub black_hole: bool,
}

pub struct Checker {
    pub excuses: Excuses,
    pub window: RemoteWindow,
    /// Gone while the responder's process is.
    pub target: Option<Target>,
    recovery: Recovery,
    /// The responder's.
    evidence: Evidence,
    records: VecDeque<Record>,
    posted: u64,
    ended: u64,
    follows: u64,
    /// Executed, and not yet seen by the receiving application.
    undelivered: VecDeque<Work>,
    has_poisoned_messages: bool,
}

impl Checker {
    pub fn new(recovery: Recovery, evidence: Evidence) -> Self {
        Self {
            excuses: Excuses::default(),
            window: RemoteWindow { address: 0, len: 0, key: 0 },
            target: None,
            recovery,
            evidence,
            records: VecDeque::with_capacity(2 * HISTORY),
            posted: 0,
            ended: 0,
            follows: 0,
            undelivered: VecDeque::with_capacity(2 * HISTORY),
            has_poisoned_messages: false,
        }
    }

    pub fn pending(&self) -> impl DoubleEndedIterator<Item = &Work> {
        let first = self.records.len() - (self.posted - self.ended) as usize;
        self.records.range(first..).map(|record| &record.work)
    }

    pub fn ended(&self) -> u64 {
        self.ended
    }

    pub fn is_settled(&self) -> bool {
        self.ended == self.posted && self.undelivered.is_empty()
    }

    /// The statuses of the last `count` requests.
    pub fn statuses(&self, count: usize) -> Vec<Status> {
        self.records.range(self.records.len() - count..).filter_map(|it| it.status).collect()
    }

    /// Numbers a request that is about to be posted.
    pub fn admit(&mut self, work: Work) -> Work {
        let mut work = Work { id: self.posted, ..work };
        if work.is_blank() && self.pending().any(Work::is_blank) {
            work.len = 1;
        }
        let is_swap = |work: &Work| work.opcode == Opcode::CompareSwap;
        if is_swap(&work) && !self.pending().any(is_swap) {
            self.target.iter_mut().for_each(|target| target.prime(&work));
        }
        self.has_poisoned_messages |= work.poison.is_some() && work.takes_receive();
        self.posted += 1;
        self.records.push_back(Record {
            work,
            follows: self.follows,
            is_whole: false,
            is_partial: false,
            is_behind_failure: false,
            found: None,
            status: None,
        });
        work
    }

    /// Takes the next entry of the responder's log.
    pub fn executed(&mut self, execution: &Execution) {
        let is_it = |record: &Record| record.work.matches(self.window, execution);
        let index = self.records.iter().rposition(is_it);
        let index = index.unwrap_or_else(|| panic!("nobody asked for {execution:?}"));
        // A card that dies in mid-message logs the part only when it is closed.
        let is_logged_late = self.excuses.disaster && !execution.is_whole;
        if !is_logged_late {
            self.check_turn(index);
        }
        let record = &mut self.records[index];
        record.is_whole |= execution.is_whole;
        record.is_partial |= !execution.is_whole;
        let target = self.target.as_mut().expect("a restarted peer has run an old request");
        record.found = target.apply(&record.work, execution);
        if execution.is_whole && record.work.takes_receive() {
            self.undelivered.push_back(record.work);
        }
        let record = &self.records[index];
        assert!(record.status.is_none_or(|it| self.is_true(record, it)), "{record:?} was false");
    }

    /// Whether the request at `index` may run now.
    fn check_turn(&self, index: usize) {
        let record = &self.records[index];
        let may_land_late = self.excuses.disaster
            && record.status.is_none_or(|status| status.outcome() == Outcome::Unknown);
        assert!(record.status.is_none() || may_land_late, "it ran after it had ended: {record:?}");
        assert!(!record.is_behind_failure || may_land_late, "it ran behind a failure: {record:?}");
        let may_repeat = record.work.is_read() || self.may_rewrite(&record.work);
        assert!(!record.is_whole || may_repeat, "duplicated: {record:?}");
        for later in self.records.range(index + 1..).filter(|later| later.is_whole) {
            let is_fenced_off = record.work.is_read() && later.work.is_fenced;
            assert!(record.is_whole && !is_fenced_off, "reordered: {record:?} after {later:?}");
        }
        let mut earlier = self.records.range(..index).filter(|it| it.work.id >= record.follows);
        let skipped = earlier.find(|it| !it.is_whole && !self.recovery.continue_after_failure);
        assert!(skipped.is_none(), "{record:?} ran, but not {skipped:?}");
    }

    fn may_rewrite(&self, work: &Work) -> bool {
        work.opcode == Opcode::Write
            && self.recovery.repeatable_writes
            && self.evidence == Evidence::CountOnly
    }

    /// Takes a completion of the requester's, with the bytes of the buffers that it gave back.
    pub fn completed(&mut self, done: Ending, bytes: Option<&[u8]>) {
        assert!(self.ended < self.posted, "nothing was pending for {done:?}");
        let index = self.records.len() - (self.posted - self.ended) as usize;
        let (work, status) = (self.records[index].work, done.status);
        assert_eq!((done.tag, done.opcode), (work.id, work.opcode), "out of order: {done:?}");
        assert!(
            self.is_true(&self.records[index], status),
            "{status:?} is false of {:?}",
            self.records[index]
        );
        assert!(
            self.is_excused(index, status),
            "{status:?} has no cause: {:?}",
            self.records[index]
        );
        assert_eq!(bytes.is_some(), work.form != Form::Inline, "{work:?}");
        if status == Status::Success || !work.is_read() {
            assert!(bytes.is_none_or(|bytes| bytes == work.bytes(work.len)), "corrupted: {work:?}");
        }
        if status == Status::Success {
            assert_eq!(done.original, self.records[index].found, "{work:?}");
        }
        self.records[index].status = Some(status);
        self.ended += 1;
        if matches!(status.outcome(), Outcome::Failed | Outcome::Unknown) {
            self.follows = self.posted;
            let stops = !self.recovery.continue_after_failure;
            self.records.range_mut(index + 1..).for_each(|it| it.is_behind_failure = stops);
        }
        self.records.drain(..(index + 1).saturating_sub(HISTORY));
    }

    fn is_true(&self, record: &Record, status: Status) -> bool {
        let Record { work, is_whole, is_partial, .. } = record;
        match status.outcome() {
            Outcome::Success => *is_whole,
            Outcome::ResultLost => *is_whole && work.is_atomic(),
            Outcome::Unknown => true,
            Outcome::NotExecuted => {
                work.is_read() || !(*is_whole || *is_partial && work.is_write())
            }
            Outcome::Failed => work.is_read() || !is_whole || self.may_rewrite(work),
        }
    }

    fn is_excused(&mut self, index: usize, status: Status) -> bool {
        let Record { work, is_behind_failure, .. } = self.records[index];
        let excuses = &mut self.excuses;
        match status {
            Status::Success | Status::ResultLost => true,
            Status::NotExecuted => is_behind_failure || excuses.disaster,
            Status::Interrupted => work.is_write() && (is_behind_failure || excuses.disaster),
            Status::LocalProtection => spend(&mut excuses.bad_requests),
            // Only a connection that closes does not send the message again.
            Status::RemoteOperation => work.is_send() && excuses.disaster,
            Status::Undeliverable => {
                excuses.black_hole || (work.poison.is_some() && self.evidence != Evidence::Exact)
            }
            _ if status.outcome() == Outcome::Unknown => {
                excuses.disaster
                    || match self.evidence {
                        Evidence::Exact => false,
                        Evidence::CountOnly => work.opcode == Opcode::Write || work.is_atomic(),
                        Evidence::None => !work.is_read(),
                    }
            }
            _ => work.poison.is_some_and(|poison| poison.status() == status),
        }
    }

    /// Takes a completion of the responder's.
    pub fn received(&mut self, got: &Completion) {
        let is_excused = match got.status() {
            Status::Success => return self.delivered(got),
            Status::LocalProtection => spend(&mut self.excuses.bad_receives),
            // Each attempt may fail one, and it can take several to learn whom to blame.
            Status::LocalLength | Status::LocalAccess => self.has_poisoned_messages,
            _ => self.excuses.disaster,
        };
        assert!(is_excused, "a receive has failed without a cause: {got:?}");
    }

    fn delivered(&mut self, got: &Completion) {
        let work = self.undelivered.pop_front().unwrap_or_else(|| panic!("nobody sent {got:?}"));
        assert_eq!((got.byte_len(), got.immediate()), (work.len, work.immediate()), "{work:?}");
        assert_eq!(got.opcode() == Opcode::RemoteWrite, work.is_write(), "{work:?}");
        let len = if work.is_send() { work.len } else { 0 };
        assert!(got.bytes() == work.bytes(len), "corrupted: {work:?}");
    }

    /// Nothing may be in flight.
    pub fn check_memory(&self) {
        self.target.iter().for_each(|target| target.check(0, WINDOW_LEN));
    }

    /// The responder's process, or its CQ, is gone, and with it what had not been polled.
    pub fn forget_undelivered(&mut self) {
        self.undelivered.clear();
    }

    /// The requester's process is gone.
    pub fn forget_pending(&mut self) {
        self.records.iter_mut().for_each(|it| _ = it.status.get_or_insert(Status::Unknown));
        self.ended = self.posted;
    }

    /// The QPs have been connected afresh, so nothing from before may run.
    pub fn start_afresh(&mut self) {
        self.records.clear();
        (self.follows, self.excuses.disaster) = (self.posted, false);
    }

    pub fn describe(&self) -> String {
        let pending: Vec<_> = self.records.iter().filter(|it| it.status.is_none()).collect();
        format!("pending {pending:?}, undelivered {:?}", self.undelivered)
    }
}

fn spend(excuses: &mut u32) -> bool {
    excuses.checked_sub(1).map(|left| *excuses = left).is_some()
}
