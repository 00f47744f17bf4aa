//! Event queues, and the events that go into them.
//!
//! An entry's owner bit is written last, and is the parity of the lap on which it was written. A
//! queue that would overwrite an unacknowledged entry stops for good.

use mlx5::Bits;
use mlx5::capability::cmd_hca_cap as hca;
use mlx5::event::{
    cq_error, cq_error_syndrome, create_eq_in, create_eq_out, destroy_eq_in, eq_doorbell, eqc, eqe,
    event_type, qp_events,
};
use mlx5::register::health_syndrome;
use mlx5::register::uar::ADAPTER_PAGE_SIZE;

use super::command::{Outcome, Reply, Request, build, returning};
use super::refusal::{Fields, Refusal, only, valid};
use super::ring::Placement;
use super::{Firmware, VECTORS};
use crate::backplane::Event;
use crate::iommu::Iommu;

/// A card's driver drains its queue while the card fills it. In process, they take turns.
const EVENTS_PER_STEP: usize = 32;

const CONTEXT: Fields =
    &[&eqc::PAGE_OFFSET, &eqc::LOG_EQ_SIZE, &eqc::UAR_PAGE, &eqc::INTR, &eqc::LOG_PAGE_SIZE];
const PLACEMENT: Placement = Placement {
    pages: create_eq_in::PAS,
    log_page_size: eqc::LOG_PAGE_SIZE,
    page_offset: eqc::PAGE_OFFSET,
};

pub(super) struct EventQueue {
    /// The CQs that name it.
    pub users: u32,
    uar: u32,
    /// A bit for each event type. No type above 63 is ever raised.
    subscribed: u64,
    pages: Vec<u64>,
    entries: u32,
    produced: u32,
    consumed: u32,
    failed: bool,
}

/// Why a queue failed: the health syndrome, the rule and the detail.
type Fault = (u32, &'static str, String);

impl EventQueue {
    fn push(&mut self, iommu: &Iommu, entry: &mut [u8]) -> Result<(), Fault> {
        if self.produced.wrapping_sub(self.consumed) >= self.entries {
            let detail = format!("none of its {} entries is acknowledged", self.entries);
            return Err((
                health_syndrome::ASYNCHRONOUS_EQ_BUF_OVERRUN,
                "an event queue overran",
                detail,
            ));
        }
        let address = entry_address(&self.pages, (self.produced % self.entries) as usize);
        eqe::OWNER.set(entry, self.produced & self.entries != 0);
        self.produced = self.produced.wrapping_add(1);
        let (body, owner) = entry.split_at(eqe::LEN - 1);
        let written = iommu
            .write(address, body)
            .and_then(|()| iommu.write(address + body.len() as u64, owner));
        written.map_err(|fault| {
            (health_syndrome::EQ_IN_ERR, "an event queue is not mapped", fault.to_string())
        })
    }

    fn acknowledge(&mut self, uar: u32, index: u32) -> Result<(), &'static str> {
        if uar != self.uar {
            return Err("an event queue was rung through another UAR than its own");
        }
        let taken = index.wrapping_sub(self.consumed) & eq_doorbell::CONSUMER_INDEX.max();
        if taken > self.produced.wrapping_sub(self.consumed) {
            return Err("events were acknowledged that had not been written");
        }
        self.consumed = self.consumed.wrapping_add(taken);
        Ok(())
    }
}

fn entry_address(pages: &[u64], index: usize) -> u64 {
    let offset = index * eqe::LEN;
    pages[offset / ADAPTER_PAGE_SIZE] + (offset % ADAPTER_PAGE_SIZE) as u64
}

impl Firmware {
    pub(super) fn create_eq(&mut self, request: &Request) -> Outcome {
        let context = create_eq_in::EQ_CONTEXT_ENTRY.of(request.input);
        only(CONTEXT, context, "the EQ context")?;
        let log_size = eqc::LOG_EQ_SIZE.get(context);
        valid(log_size <= self.capabilities.general(hca::LOG_MAX_EQ_SZ), "the EQ is too large")?;
        valid(eqc::INTR.get(context) < VECTORS, "there is no such interrupt vector")?;
        let uar = eqc::UAR_PAGE.get(context);
        self.uar(uar)?;
        let entries = 1 << log_size;
        let pages = PLACEMENT.locate(request.input, context, entries * eqe::LEN)?;
        self.check_owner_bits(&pages, entries)?;
        let queue = EventQueue {
            users: 0,
            uar,
            subscribed: mlx5::Quad { offset: create_eq_in::EVENT_BITMASK.offset }
                .get(request.input),
            pages,
            entries: entries as u32,
            produced: 0,
            consumed: 0,
            failed: false,
        };
        let number = self.objects.eqs.insert(queue, self.capabilities.limit(hca::LOG_MAX_EQ))?;
        self.update_uar(uar, |uar| uar.users += 1);
        Ok(Reply::Now(returning(create_eq_out::EQ_NUMBER, number)))
    }

    /// The driver would take an entry whose owner bit is clear for an event.
    fn check_owner_bits(&self, pages: &[u64], entries: usize) -> Result<(), Refusal> {
        let mut entry = [0; eqe::LEN];
        for index in 0..entries {
            let read = self.backplane.iommu.read(entry_address(pages, index), &mut entry);
            read.map_err(|fault| self.unreachable(fault))?;
            if !eqe::OWNER.is_set(&entry) {
                self.report("an event queue's owner bits are not preset", format!("entry {index}"));
                break;
            }
        }
        Ok(())
    }

    pub(super) fn destroy_eq(&mut self, request: &Request) -> Outcome {
        let number = destroy_eq_in::EQ_NUMBER.get(request.input);
        let queue = self.objects.eqs.remove(number, |queue| queue.users > 0)?;
        self.update_uar(queue.uar, |uar| uar.users -= 1);
        Ok(Reply::DONE)
    }

    /// Takes a store to the event doorbell of a UAR.
    pub fn acknowledge_events(&mut self, uar: u32, doorbell: [u8; 4]) {
        let number = eq_doorbell::EQ_NUMBER.get(&doorbell);
        let index = eq_doorbell::CONSUMER_INDEX.get(&doorbell);
        let queue = self
            .objects
            .eqs
            .get_mut(number)
            .map_err(|_| "an event queue was rung that does not exist");
        if let Err(rule) = queue.and_then(|queue| queue.acknowledge(uar, index)) {
            self.report(rule, format!("EQ {number}, index {index}, UAR {uar}"));
        }
    }

    /// Writes an event to every queue that takes its type, and answers whether one does.
    pub(super) fn post_event(&mut self, kind: u32, subtype: u32, data: &[(Bits, u32)]) -> bool {
        let running = self.is_running();
        let mut heard = false;
        for queue in self.objects.eqs.values_mut() {
            if !running || queue.failed || queue.subscribed & 1 << kind == 0 {
                continue;
            }
            heard = true;
            let mut entry =
                build(eqe::LEN, &[(eqe::EVENT_TYPE, kind), (eqe::EVENT_SUB_TYPE, subtype)]);
            eqe::EVENT_DATA.of_mut(&mut entry).copy_from_slice(&build(eqe::EVENT_DATA.len, data));
            if let Err((syndrome, rule, detail)) = queue.push(&self.backplane.iommu, &mut entry) {
                queue.failed = true;
                self.segment.complain(syndrome);
                self.backplane.report(rule, detail);
            }
        }
        heard
    }

    /// Passes on some of the engines' events, and answers whether more may be waiting.
    pub(super) fn forward_events(&mut self) -> bool {
        for _ in 0..EVENTS_PER_STEP {
            match self.backplane.events.pop() {
                None => return false,
                Some(Event::QpFault { number, event_type }) => {
                    self.post_event(event_type, 0, &[(qp_events::QPN_RQN_SQN, number)])
                }
                Some(Event::CqOverrun { number }) => {
                    let data = [
                        (cq_error::CQN, number),
                        (cq_error::SYNDROME, cq_error_syndrome::CQ_OVERRUN),
                    ];
                    self.post_event(event_type::CQ_ERROR, 0, &data)
                }
            };
        }
        true
    }
}
