//! Taking each failure back to its queue.
//!
//! An error CQE is trusted for its QP, its queue, its WQE counter and its syndrome. The opcode, the
//! tag and the buffer come from the ledger.

use mlx5::cqe::{cqe64, opcode as cqe_opcode};
use mlx5::event::event_type;

use super::queue_pair::QueuePair;
use super::{Poller, Qp, QpState};
use crate::completion::{Completion, Status};
use crate::driver::{AsyncEvent, DeviceError};
use crate::ring::Cqe;

/// Beyond this many unread events, the oldest gives way. [`Poller::state`] never forgets.
const MAX_EVENTS: usize = 16_384;

/// Something that happened with no request to report it, or that concerns a whole QP.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A QP has stopped. Its pending work is flushed, and it takes no more until it is reset.
    QpFailed {
        /// The QP.
        qp: Qp,
        /// The status of the request at fault or, if the fault was the peer's, [`Status::LocalAccess`]
        /// for memory that it may not reach and [`Status::RemoteInvalidRequest`] for the rest.
        cause: Status,
    },
    /// The link has gone down, or come up.
    Port {
        /// Whether it is up now.
        is_up: bool,
    },
    /// The device is dead. Every request has been ended; drop its pollers and open it again.
    DeviceFailed(DeviceError),
}

impl Poller {
    /// The oldest unread event. Events arrive while the poller is polled, and the newest 16,384 are kept.
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    fn raise(&mut self, event: Event) {
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }

    /// Moves an error CQE, and the unsignalled requests that it retires, to the backlog.
    #[cold]
    pub(super) fn take_failure(&mut self, cqe: Cqe) {
        let (syndrome, vendor_syndrome) = cqe.syndromes();
        let (status, detail) = (
            Status::from_syndrome(syndrome),
            u64::from(vendor_syndrome) << 8 | u64::from(syndrome),
        );
        let (position, opcode, counter) =
            (cqe.get(cqe64::USER_INDEX), cqe.opcode(), cqe.wqe_counter());
        self.cq.ring.pass(cqe);
        let Some(qp) = self.qps.at(position) else { return };
        let handle = qp.handle;
        match opcode {
            cqe_opcode::REQ_ERR => {
                let Some(failed) =
                    qp.sq.ledger.iter().position(|entry| entry.wqe_counter == counter)
                else {
                    return;
                };
                for index in 0..failed as u64 {
                    qp.sq
                        .ledger
                        .get_mut(index)
                        .into_iter()
                        .for_each(|entry| entry.executed |= status.is_refusal());
                }
                for index in 0..=failed {
                    let Some(entry) = qp.sq.ledger.pop() else { break };
                    let completion = match entry.executed {
                        _ if index == failed => qp.send_ended(entry, status, detail),
                        true => qp.send_succeeded(entry),
                        false => qp.send_ended(entry, Status::Unconfirmed, 0),
                    };
                    self.totals.failures += u64::from(completion.status != Status::Success);
                    self.cq.defer(completion);
                }
            }
            cqe_opcode::RESP_ERR => {
                let Some(entry) = qp.rq.ring.ledger.pop() else { return };
                self.totals.failures += 1;
                self.cq.defer(qp.receive_failed(entry, status, detail));
            }
            _ => return,
        }
        self.fail(handle, status);
    }

    /// Notes that a QP has stopped. The first cause that is not a mere flush is kept, and raised.
    pub(super) fn fail(&mut self, handle: Qp, cause: Status) {
        let Some(qp) = self.qps.get_mut(handle.0) else { return };
        match qp.state {
            QpState::Resetting => return,
            QpState::Failed(known) if known.is_cause() => return,
            _ => qp.close(QpState::Failed(cause)),
        }
        if cause.is_cause() {
            self.raise(Event::QpFailed { qp: handle, cause });
        }
    }

    /// Ends all that is left in a QP's ledgers. The device must have let go of it.
    pub(super) fn sweep(&mut self, handle: Qp, status: Status) {
        let Some(qp) = self.qps.get_mut(handle.0) else { return };
        while let Some(completion) = qp.end_oldest(status) {
            self.totals.failures += 1;
            self.cq.defer(completion);
        }
    }

    /// Acts on what the device has said outside the CQ.
    pub(super) fn notice_failures(&mut self) {
        while let Some(event) = self.device_events.pop() {
            match event {
                AsyncEvent::QpFault { number, event_type } => {
                    self.notice_qp_fault(number, event_type)
                }
                AsyncEvent::CqError { .. } => self
                    .qps
                    .handles()
                    .into_iter()
                    .for_each(|qp| self.fail(Qp(qp), Status::DeviceFailed)),
            }
        }
        let hca = &self.device.0.hca;
        let (is_up, fault) = (hca.port_is_up(), hca.fault());
        if std::mem::replace(&mut self.port_is_up, is_up) != is_up {
            self.raise(Event::Port { is_up });
        }
        if let Some(fault) = fault.filter(|_| !self.has_failed) {
            self.has_failed = true;
            self.raise(Event::DeviceFailed(fault));
            self.empty_cq();
            for qp in self.qps.handles().into_iter().map(Qp) {
                self.fail(qp, Status::DeviceFailed);
                self.sweep(qp, Status::DeviceFailed);
            }
        }
    }

    fn notice_qp_fault(&mut self, number: u32, event_type: u32) {
        let cause = match event_type {
            event_type::WQ_ACCESS_ERROR => Status::LocalAccess,
            event_type::WQ_INVAL_REQ_ERROR => Status::RemoteInvalidRequest,
            _ => Status::LocalOperation,
        };
        let Some(&qp) = self.qp_numbers.get(&number) else { return };
        // An event has no epoch: it may be older than the QP's last reset, so firmware is asked.
        drop(self.spawn(async move |context| {
            if context
                .commands()
                .query_qp(number)
                .await
                .is_ok_and(|status| status.state == mlx5::qp::state::ERR)
            {
                context.with(move |poller| poller.fail(qp, cause)).await;
            }
        }));
    }
}

impl QueuePair {
    fn end_oldest(&mut self, status: Status) -> Option<Completion> {
        match self.sq.ledger.pop() {
            Some(entry) => Some(self.send_ended(entry, status, 0)),
            None => self.rq.ring.ledger.pop().map(|entry| self.receive_failed(entry, status, 0)),
        }
    }
}
