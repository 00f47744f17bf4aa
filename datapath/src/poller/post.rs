//! Posting: one at a time, or in bursts that tell the device once.

use super::queue_pair::QueuePair;
use super::{Poller, Qp};
use crate::buffer::Buffer;
use crate::error::{PostError, Refused};
use crate::request::Request;
use crate::ring::Doorbell;

/// Requests for one QP that share a doorbell, which rings when the burst is dropped.
#[must_use = "a burst does nothing until requests are posted to it"]
pub struct Burst<'a> {
    qp: &'a mut QueuePair,
    doorbell: &'a mut Doorbell,
}

/// Receives for one QP, which the device is told of together when the burst is dropped.
#[must_use = "a burst does nothing until buffers are posted to it"]
pub struct ReceiveBurst<'a> {
    qp: &'a mut QueuePair,
}

impl Poller {
    /// Posts one request, and rings the doorbell.
    ///
    /// # Errors
    /// The reason, with the request. Nothing was posted.
    #[inline(always)]
    pub fn post<'a>(&mut self, qp: Qp, request: Request<'a>) -> Result<(), Refused<Request<'a>>> {
        let Some(qp) = self.qps.get_mut(qp.0) else {
            return Err(Refused { reason: PostError::WrongQp, returned: request });
        };
        qp.sq.push(request, Some(&mut self.doorbell), &qp.state)
    }

    /// Starts a burst of requests.
    ///
    /// # Errors
    /// [`PostError::WrongQp`].
    #[inline(always)]
    pub fn burst(&mut self, qp: Qp) -> Result<Burst<'_>, PostError> {
        let qp = self.qps.get_mut(qp.0).ok_or(PostError::WrongQp)?;
        qp.sq.open_burst();
        Ok(Burst { qp, doorbell: &mut self.doorbell })
    }

    /// Offers the whole capacity of `buffer` for the peer's next message, on a QP with
    /// [`Receives::Manual`](crate::Receives::Manual). A QP takes receives before it is connected.
    ///
    /// # Errors
    /// The reason, with the buffer. Nothing was posted.
    #[inline(always)]
    pub fn post_receive(
        &mut self,
        qp: Qp,
        buffer: Buffer,
        tag: u64,
    ) -> Result<(), Refused<Buffer>> {
        let Some(qp) = self.qps.get_mut(qp.0) else {
            return Err(Refused { reason: PostError::WrongQp, returned: buffer });
        };
        qp.rq.push(buffer, tag, true, &qp.state)
    }

    /// Starts a burst of receives.
    ///
    /// # Errors
    /// [`PostError::WrongQp`].
    #[inline(always)]
    pub fn receive_burst(&mut self, qp: Qp) -> Result<ReceiveBurst<'_>, PostError> {
        Ok(ReceiveBurst { qp: self.qps.get_mut(qp.0).ok_or(PostError::WrongQp)? })
    }
}

impl Burst<'_> {
    /// Adds a request.
    ///
    /// # Errors
    /// The reason, with the request. Those added before it stay posted.
    #[inline(always)]
    pub fn post<'a>(&mut self, request: Request<'a>) -> Result<(), Refused<Request<'a>>> {
        self.qp.sq.push(request, None, &self.qp.state)
    }

    /// How many more requests the queue has room for.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.qp.sq.room()
    }
}

impl Drop for Burst<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.qp.sq.close_burst(self.doorbell);
    }
}

impl ReceiveBurst<'_> {
    /// Adds a receive, as [`Poller::post_receive`] does.
    ///
    /// # Errors
    /// The reason, with the buffer. Those added before it stay posted.
    #[inline(always)]
    pub fn post(&mut self, buffer: Buffer, tag: u64) -> Result<(), Refused<Buffer>> {
        self.qp.rq.push(buffer, tag, false, &self.qp.state)
    }
}

impl Drop for ReceiveBurst<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.qp.rq.ring.publish();
    }
}
