//! Completion queues: firmware checks and numbers them, and an engine fills them.

use mlx5::capability::cmd_hca_cap as hca;
use mlx5::cqe::cqe64;
use mlx5::firmware::more_cqc;
use mlx5::object::{cqc, create_cq_in, create_cq_out, destroy_cq_in};

use super::Firmware;
use super::command::{Outcome, Reply, Request, returning};
use super::refusal::{Fields, only, valid};
use super::ring::Placement;
use crate::engine::order::{CqSpec, Order};

/// Neither 128-byte entries nor compression is among them.
const CONTEXT: Fields = &[
    &cqc::OI,
    &cqc::PAGE_OFFSET,
    &cqc::LOG_CQ_SIZE,
    &cqc::UAR_PAGE,
    &cqc::C_EQN_OR_APU_ELEMENT,
    &cqc::LOG_PAGE_SIZE,
    &cqc::DBR_ADDR,
    &more_cqc::CQ_PERIOD_MODE,
    &more_cqc::CQ_PERIOD,
    &more_cqc::CQ_MAX_COUNT,
];
const PLACEMENT: Placement = Placement {
    pages: create_cq_in::PAS,
    log_page_size: cqc::LOG_PAGE_SIZE,
    page_offset: cqc::PAGE_OFFSET,
};

pub(super) struct Cq {
    /// The send and receive queues that complete into it.
    pub users: u32,
    pub shard: u8,
    uar: u32,
    eq: u32,
    /// Its first page and its record.
    memory: [u64; 2],
}

impl Firmware {
    pub(super) fn create_cq(&mut self, request: &Request) -> Outcome {
        let context = create_cq_in::CQ_CONTEXT.of(request.input);
        only(CONTEXT, context, "the CQ context")?;
        let log_size = cqc::LOG_CQ_SIZE.get(context);
        valid(log_size <= self.capabilities.general(hca::LOG_MAX_CQ_SZ), "the CQ is too large")?;
        let (uar, eq) = (cqc::UAR_PAGE.get(context), cqc::C_EQN_OR_APU_ELEMENT.get(context));
        let shard = self.shard_serving(uar)?;
        self.objects.eqs.get(eq)?;
        let pages = PLACEMENT.locate(request.input, context, cqe64::LEN << log_size)?;
        let addresses = [pages[0], cqc::DBR_ADDR.get(context)];
        let (memory, record) = self.pin_queue(&pages, addresses[1])?;

        let cq = Cq { users: 0, shard, uar, eq, memory: addresses };
        let number = self.objects.cqs.insert(cq, self.capabilities.limit(hca::LOG_MAX_CQ))?;
        self.update_uar(uar, |uar| uar.users += 1);
        self.objects.eqs.update(eq, |eq| eq.users += 1);
        addresses.into_iter().for_each(|address| self.objects.queue_memory.add(address));
        let spec =
            CqSpec { number, log_size, ignore_overrun: cqc::OI.is_set(context), memory, record };
        let ticket = self.shards.submit(shard, Order::CreateCq(spec));
        Ok(Reply::after([ticket], move |_, _| Ok(returning(create_cq_out::CQN, number))))
    }

    pub(super) fn destroy_cq(&mut self, request: &Request) -> Outcome {
        let number = destroy_cq_in::CQN.get(request.input);
        let cq = self.objects.cqs.remove(number, |cq| cq.users > 0)?;
        let ticket = self.shards.submit(cq.shard, Order::DestroyCq { number });
        Ok(Reply::after([ticket], move |firmware, _| {
            firmware.update_uar(cq.uar, |uar| uar.users -= 1);
            firmware.objects.eqs.update(cq.eq, |eq| eq.users -= 1);
            cq.memory.into_iter().for_each(|address| firmware.objects.queue_memory.remove(address));
            Ok(Vec::new())
        }))
    }
}
