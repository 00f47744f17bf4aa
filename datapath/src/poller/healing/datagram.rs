//! A datagram QP's recovery, which needs no peer. A datagram is never sent twice.

use super::count_commands;
use crate::completion::Status;
use crate::error::Error;
use crate::poller::queue_pair::QueuePair;
use crate::poller::task::Context;
use crate::poller::transition;
use crate::poller::{Poller, Qp};
use crate::recovery::Fate;

impl Poller {
    pub(super) fn heal_datagram_qp(&mut self, qp: Qp) {
        // The control QP has nobody to give up to.
        if self.is_overdue(qp) && !self.is_control(qp) {
            return self.abandon(qp, Status::DeviceFailed);
        }
        self.spawn_step(qp, async move |context| {
            if !resume_sending(context, qp).await? {
                rebuild(context, qp).await?;
            }
            context.with(move |poller| poller.finish_incident(qp)).await;
            Ok(())
        });
    }
}

impl QueuePair {
    fn only_sends_have_stopped(&self) -> bool {
        let errors = self.healing.as_ref().map(|healing| &healing.errors);
        errors.is_some_and(|errors| {
            errors.blamed.is_some() && errors.receives_flushed + errors.receives_failed == 0
        }) && !self.rq.is_holding()
    }

    /// Those before a failed request went out, and those behind it did not. With none, nobody knows.
    fn withdraw_datagrams(&mut self) {
        let blamed = self.healing.as_mut().and_then(|healing| healing.errors.blamed.take());
        self.sq.withdraw(|number, held| match blamed {
            Some((failed, ..)) if number > failed => {}
            Some((failed, status, detail)) if number == failed => {
                (held.fate, held.detail) = (Fate::Ends(status), detail)
            }
            Some(_) => held.fate = Fate::Ends(Status::Success),
            None => held.fate = Fate::Ends(Status::Flushed),
        });
    }
}

/// Leaves the send-error state, while receives go on. False if the whole QP has stopped.
async fn resume_sending(context: &Context, qp: Qp) -> Result<bool, Error> {
    // Everything behind a failed request is flushed, signalled or not.
    let is_flushed = |pair: &QueuePair| {
        !pair.only_sends_have_stopped() || pair.first_unreported() == pair.sq.ledger.len()
    };
    let describe = move |poller: &mut Poller| {
        poller.queue_pair(qp).map(|pair| {
            pair.only_sends_have_stopped().then_some((pair.number, pair.setup.parameters))
        })
    };
    let has_flushed = transition::wait_for_cqes(context, qp, is_flushed).await;
    let Some((number, parameters)) = context.with(describe).await?.filter(|_| has_flushed) else {
        return Ok(false);
    };
    count_commands(context, qp, 1).await;
    if context.commands().send_error_to_rts(number, &parameters).await.is_err() {
        return Ok(false);
    }
    let resume = move |poller: &mut Poller| {
        let pair = poller.queue_pair_mut(qp)?;
        let has_resumed = pair.only_sends_have_stopped();
        pair.withdraw_datagrams();
        Ok(has_resumed)
    };
    context.with(resume).await
}

async fn rebuild(context: &Context, qp: Qp) -> Result<(), Error> {
    count_commands(context, qp, 5).await;
    context.with(move |poller| poller.queue_pair_mut(qp).map(|pair| pair.rq.hold())).await?;
    transition::flush(context, qp).await?;
    let withdraw = |pair: &mut QueuePair| {
        pair.withdraw_datagrams();
        pair.rq.withdraw();
    };
    transition::reset_queues(context, qp, withdraw).await?;
    transition::initialise(context, qp).await?;
    transition::make_ready(context, qp, None).await?;
    let is_sound = move |poller: &mut Poller| {
        poller.healing(qp).is_some_and(|healing| healing.errors.receives_flushed == 0)
    };
    match context.with(is_sound).await {
        true => Ok(()),
        false => Err(Error::WrongState { action: "resume", state: crate::QpState::Recovering }),
    }
}
