//! A QP's life: created, connected, reset and connected again, destroyed.
//!
//! Each is a task, and a QP has one at a time. A reset purges nothing: the CQ is drained, so every
//! message that arrived reaches the application, and only what the device never reported is made up.

use std::time::Duration;

use super::config::{QpConfig, Service};
use super::queue_pair::{QpMemory, QueuePair};
use super::send_queue::SendQueue;
use super::task::Context;
use super::{Pending, Poller, Qp, QpState};
use crate::address::{Destination, Endpoint};
use crate::completion::Status;
use crate::driver::{self, Deadline, InitParameters, PathParameters, SendParameters, Subject};
use crate::error::{Error, check_range};

/// How long a device gets to flush a stopped QP. What it has not flushed by then is ended for it.
const FLUSH_TIME: Duration = Duration::from_secs(2);
/// Skipped at a reset, so that packets from before it look like duplicates, and old acknowledgements stale.
const PSN_GAP: u64 = 16;

impl Poller {
    /// Makes a QP. A reliable one then waits to be [connected](Self::connect); a datagram QP is ready.
    ///
    /// # Errors
    /// A setting out of range, [`Error::NoCompletionRoom`], or the device's refusal.
    pub fn create_qp(&mut self, config: &QpConfig) -> Result<Qp, Error> {
        let pending = self.begin_create_qp(config);
        self.wait(pending)
    }

    /// [`create_qp`](Self::create_qp), without blocking.
    pub fn begin_create_qp(&mut self, config: &QpConfig) -> Pending<Result<Qp, Error>> {
        let config = config.clone();
        self.try_spawn(|poller| {
            let sizes = config.ring_sizes(poller.device.attributes())?;
            let (domain, key) = poller.domain_of(config.domain)?;
            let hca = &poller.device.0.hca;
            let memory =
                QpMemory::new(sizes, SendQueue::ledger_len(&config), |len| hca.allocate(len))?;
            let most = poller.device.attributes().max_queue_pairs.min(u16::MAX.into());
            check_range("the number of QPs", poller.qps.len() as u64 + 1, 1..=most.into())?;
            poller.commit(&config)?;
            let qp = Qp(poller.qps.reserve());
            let service = if config.service == Service::Reliable {
                driver::Service::Rc
            } else {
                driver::Service::Ud
            };
            let parameters =
                memory.describe(poller.resources.qp_parameters(service, domain, qp.0.position));
            Ok(async move |context: &Context| {
                let created = context.commands().create_qp(parameters).await;
                context
                    .with(move |poller| match created {
                        Ok(number) => {
                            let setup = (config, parameters, memory);
                            poller.adopt(QueuePair::new(
                                qp,
                                number,
                                setup,
                                key,
                                &poller.pool,
                                poller.device.attributes(),
                            ));
                            Ok(())
                        }
                        Err(error) => {
                            poller.qps.release(qp.0);
                            poller.uncommit(&config);
                            Err(error)
                        }
                    })
                    .await?;
                let started = start(context, qp).await;
                if started.is_err() {
                    let _ = destroy(context, qp).await;
                }
                started.map(|()| qp)
            })
        })
    }

    /// What the peer needs in order to connect to this QP, or to send it datagrams. It changes at a reset.
    ///
    /// # Errors
    /// [`Error::WrongHandle`].
    pub fn endpoint(&self, qp: Qp) -> Result<Endpoint, Error> {
        let (qp, port) = (self.queue_pair(qp)?, self.device.attributes());
        Ok(Endpoint {
            gid: port.gid,
            mac: port.mac,
            qp_number: qp.number,
            psn: qp.setup.first_psn,
            mtu: qp.setup.config.mtu.unwrap_or(port.path_mtu),
            responder_depth: port.max_responder_depth,
            q_key: qp.setup.q_key,
        })
    }

    /// Prepares to send datagrams from `qp` to `remote`.
    ///
    /// # Errors
    /// [`Error::WrongHandle`], or an endpoint that this port cannot reach.
    pub fn destination(&self, qp: Qp, remote: &Endpoint) -> Result<Destination, Error> {
        remote.check_reachable(self.device.attributes())?;
        Ok(Destination::new(self.device.attributes(), self.queue_pair(qp)?.number, remote))
    }

    /// Where a QP stands, as of the last poll.
    ///
    /// # Errors
    /// [`Error::WrongHandle`].
    pub fn state(&self, qp: Qp) -> Result<QpState, Error> {
        Ok(self.queue_pair(qp)?.state)
    }

    /// Connects a reliable QP to its peer's endpoint. The peer must do the same before this end's
    /// retries run out on its first request.
    ///
    /// # Errors
    /// [`Error::WrongState`] unless the QP is unconnected, a bad endpoint, or the device's refusal.
    pub fn connect(&mut self, qp: Qp, remote: &Endpoint) -> Result<(), Error> {
        let pending = self.begin_connect(qp, remote);
        self.wait(pending)
    }

    /// [`connect`](Self::connect), without blocking.
    pub fn begin_connect(&mut self, qp: Qp, remote: &Endpoint) -> Pending<Result<(), Error>> {
        let remote = *remote;
        self.try_spawn(|poller| {
            remote.check_reachable(poller.device.attributes())?;
            let pair = poller.queue_pair_mut(qp)?;
            if pair.state != QpState::Unconnected {
                return Err(Error::WrongState { action: "connect", state: pair.state });
            }
            (pair.state, pair.setup.is_busy) = (QpState::Connecting, true);
            Ok(async move |context: &Context| {
                let connected = make_ready(context, qp, Some(remote)).await;
                settle(context, qp, connected).await
            })
        })
    }

    /// Stops a QP, in whatever state, and makes it as new: unconnected if it is reliable, and ready if
    /// not. All that was pending completes, with every buffer, through [`poll`](Self::poll). Then
    /// both ends exchange [endpoints](Self::endpoint) and connect again.
    ///
    /// # Errors
    /// [`Error::WrongState`] while it is being connected or reset, or the device's refusal, after
    /// which it can be tried again.
    pub fn reset(&mut self, qp: Qp) -> Result<(), Error> {
        let pending = self.begin_reset(qp);
        self.wait(pending)
    }

    /// [`reset`](Self::reset), without blocking.
    pub fn begin_reset(&mut self, qp: Qp) -> Pending<Result<(), Error>> {
        self.try_spawn(|poller| {
            poller.freeze(qp, "reset")?;
            Ok(async move |context: &Context| {
                let outcome = async {
                    stop(context, qp).await?;
                    start(context, qp).await
                };
                settle(context, qp, outcome.await).await
            })
        })
    }

    /// Stops a QP and frees it. All that was pending completes through [`poll`](Self::poll).
    ///
    /// # Errors
    /// As for [`reset`](Self::reset).
    pub fn destroy_qp(&mut self, qp: Qp) -> Result<(), Error> {
        let pending = self.begin_destroy_qp(qp);
        self.wait(pending)
    }

    /// [`destroy_qp`](Self::destroy_qp), without blocking.
    pub fn begin_destroy_qp(&mut self, qp: Qp) -> Pending<Result<(), Error>> {
        self.try_spawn(|poller| {
            poller.freeze(qp, "destroy")?;
            Ok(async move |context: &Context| {
                let outcome = async {
                    stop(context, qp).await?;
                    destroy(context, qp).await
                };
                settle(context, qp, outcome.await).await
            })
        })
    }

    fn adopt(&mut self, qp: QueuePair) {
        self.device.0.hca.watch(Subject::Qp(qp.number), self.device_events.clone());
        if qp.asks_for_buffers {
            self.cq.expect_pooled_receives();
        }
        self.qp_numbers.insert(qp.number, qp.handle);
        self.qps.insert(qp);
        self.hungry.reserve(self.qps.len());
    }

    /// Closes a QP to new work, and hands the device what a forgotten burst held back.
    fn freeze(&mut self, qp: Qp, action: &'static str) -> Result<(), Error> {
        let pair = self.qps.get_mut(qp.0).ok_or(Error::WrongHandle("QP"))?;
        if pair.setup.is_busy {
            return Err(Error::WrongState { action, state: pair.state });
        }
        pair.setup.is_busy = true;
        pair.close(QpState::Resetting);
        pair.sq.close_burst(&mut self.doorbell);
        pair.rq.ring.publish();
        Ok(())
    }
}

/// Takes a QP from the device's reset state to the first in which it is of use.
async fn start(context: &Context, qp: Qp) -> Result<(), Error> {
    let describe = move |poller: &mut Poller| {
        let (counter_set, pair) = (poller.resources.counter_set, poller.queue_pair(qp)?);
        let init = InitParameters {
            remote_access: pair.setup.allows_remote_access(),
            q_key: pair.setup.q_key,
            counter_set,
        };
        Ok::<_, Error>((pair.number, pair.setup.parameters, init))
    };
    let (number, parameters, init) = context.with(describe).await?;
    context.commands().reset_to_init(number, &parameters, init).await?;
    let open = move |poller: &mut Poller| {
        let pair = poller.qps.get_mut(qp.0).ok_or(Error::WrongHandle("QP"))?;
        pair.rq.open();
        let service = pair.setup.config.service;
        (pair.state, pair.setup.is_busy) = match service {
            Service::Reliable => (QpState::Unconnected, false),
            Service::Datagram => (QpState::Connecting, true),
        };
        poller.hungry.note(pair, qp.0.position);
        poller.refill();
        Ok::<_, Error>(service)
    };
    match context.with(open).await? {
        Service::Reliable => Ok(()),
        Service::Datagram => make_ready(context, qp, None).await,
    }
}

async fn make_ready(context: &Context, qp: Qp, remote: Option<Endpoint>) -> Result<(), Error> {
    let describe = move |poller: &mut Poller| {
        let (local, setup) = (poller.endpoint(qp)?, &poller.queue_pair(qp)?.setup);
        Ok::<_, Error>((
            local,
            setup.parameters,
            setup.config.clone(),
            setup.allows_remote_access(),
        ))
    };
    let (local, parameters, config, remote_access) = context.with(describe).await?;
    let peer = remote.unwrap_or(local);
    let mtu = local.mtu.min(peer.mtu);
    let path = remote.map(|remote| PathParameters {
        remote_qp: remote.qp_number,
        remote_mac: remote.mac,
        remote_gid: remote.gid,
        mtu,
        receive_psn: remote.psn,
        responder_depth: local.responder_depth,
        rnr_delay: config.rnr_delay,
    });
    let sending = SendParameters {
        send_psn: local.psn,
        initiator_depth: 1
            << peer.responder_depth.min(context.hca().attributes().max_initiator_depth).ilog2(),
        ack_timeout: config.ack_timeout,
        retries: config.retries,
        rnr_retries: config.rnr_retry_count(),
    };
    context.commands().init_to_rtr(local.qp_number, &parameters, remote_access, path).await?;
    context.commands().rtr_to_rts(local.qp_number, &parameters, sending).await?;
    let open = move |poller: &mut Poller| {
        let pair = poller.queue_pair_mut(qp)?;
        pair.setup.is_busy = false;
        // The peer may have broken it already.
        if pair.state == QpState::Connecting {
            pair.state = QpState::Ready;
            pair.sq.open(mtu);
        }
        Ok(())
    };
    context.with(open).await
}

/// Ends all of a frozen QP's work, and leaves it in the device's reset state.
async fn stop(context: &Context, qp: Qp) -> Result<(), Error> {
    let number = context.with(move |poller| poller.queue_pair(qp).map(|pair| pair.number)).await?;
    // Going straight to reset would drop the CQEs of messages that have already been acknowledged.
    context.commands().to_error(number).await?;
    let mut deadline = Deadline::after(FLUSH_TIME);
    let is_flushed = move |poller: &mut Poller| {
        poller.empty_cq();
        let is_owed = |pair: &QueuePair| pair.rq.ring.ledger.len() != 0 || pair.sq.awaits_report();
        !poller.queue_pair(qp).is_ok_and(is_owed)
            || deadline.has_passed(poller.device().0.hca.now())
    };
    context.until(is_flushed).await;
    context.commands().to_reset(number).await?;
    let restart = move |poller: &mut Poller| {
        // No CQE of this QP's can follow, and none must be left once its counters start again.
        poller.empty_cq();
        poller.sweep(qp, Status::Flushed);
        let pair = poller.queue_pair_mut(qp)?;
        pair.sq.ring.restart();
        let received = pair.rq.ring.ledger.retired();
        pair.rq.ring.restart();
        pair.sq.psn_offset += PSN_GAP;
        pair.setup.first_psn = wire::Psn::new(pair.sq.next_psn() as u32).get();
        poller.totals.receives += received;
        Ok(())
    };
    context.with(restart).await
}

/// Frees a QP that has nothing pending.
async fn destroy(context: &Context, qp: Qp) -> Result<(), Error> {
    let number = context.with(move |poller| poller.queue_pair(qp).map(|pair| pair.number)).await?;
    // Before the number can go to another poller's QP.
    context.hca().unwatch(Subject::Qp(number));
    context.commands().destroy_qp(number).await?;
    let forget = move |poller: &mut Poller| {
        poller.stop_feeding(qp.0.position);
        let Some(pair) = poller.qps.release(qp.0) else { return };
        if poller.qp_numbers.get(&number) == Some(&qp) {
            poller.qp_numbers.remove(&number);
        }
        poller.totals.sends += pair.sq.ledger.retired();
        poller.totals.receives += pair.rq.ring.ledger.retired();
        poller.uncommit(&pair.setup.config);
    };
    context.with(forget).await;
    Ok(())
}

/// Leaves a QP whose task has failed in a state from which a reset can start.
async fn settle(context: &Context, qp: Qp, outcome: Result<(), Error>) -> Result<(), Error> {
    if outcome.is_err() {
        let give_up = move |poller: &mut Poller| {
            // A sound device also refuses, if the peer has just broken the QP. Its report says why.
            let cause = if poller.has_failed { Status::DeviceFailed } else { Status::Flushed };
            if let Ok(pair) = poller.queue_pair_mut(qp) {
                pair.setup.is_busy = false;
                if !matches!(pair.state, QpState::Failed(_)) {
                    pair.close(QpState::Failed(cause));
                }
            }
        };
        context.with(give_up).await;
    }
    outcome
}
