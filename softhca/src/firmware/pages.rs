//! The host memory that firmware borrows.
//!
//! At most one request is outstanding, and each MANAGE_PAGES lets firmware raise the next.

use std::collections::BTreeSet;
use std::ops::Range;

use mlx5::command::status;
use mlx5::event::{event_type, pages_req_event};
use mlx5::lifecycle::{
    manage_pages, manage_pages_in, manage_pages_out, query_pages, query_pages_out,
};
use mlx5::register::health_syndrome;
use mlx5::register::uar::ADAPTER_PAGE_SIZE;

use super::Firmware;
use super::command::{Outcome, Reply, Request, build, returning};
use super::lifecycle::Phase;
use super::refusal::{Refusal, require, valid};
use crate::{Options, PageBudget};

/// Firmware fills each page that it is given, so a driver that still uses one finds out.
const FILL: [u8; ADAPTER_PAGE_SIZE] = [0xfe; ADAPTER_PAGE_SIZE];

pub(super) struct Pages {
    budget: PageBudget,
    owned: BTreeSet<u64>,
    /// An owned page that is not mapped.
    lost: Option<u64>,
    requested: bool,
    /// Whether the lack of an event queue to ask through has been reported.
    unheard: bool,
    denials: u64,
}

impl Pages {
    pub fn new(options: &Options) -> Self {
        let budget = match options.virtual_function {
            true => PageBudget { boot: 0, init: 0, grant: 0, ..options.pages },
            false => options.pages,
        };
        Self {
            budget,
            owned: BTreeSet::new(),
            lost: None,
            requested: false,
            unheard: false,
            denials: 0,
        }
    }

    pub fn owned(&self) -> usize {
        self.owned.len()
    }

    /// How often the driver has said that it has none to give.
    pub fn denials(&self) -> u64 {
        self.denials
    }

    pub fn suffice_to_boot(&self) -> bool {
        self.owned() >= self.budget.boot as usize
    }

    pub fn suffice_to_init(&self) -> bool {
        self.have_room_for(0)
    }

    pub fn have_room_for(&self, objects: usize) -> bool {
        self.shortfall(objects) <= 0
    }

    /// Notes that the addresses in `range` are no longer mapped.
    pub fn lose(&mut self, range: Range<u64>) {
        self.lost = self.lost.or(self.owned.range(range).next().copied());
    }

    /// The pages that are missing for this many objects; negative if there are some to spare.
    fn shortfall(&self, objects: usize) -> i64 {
        let PageBudget { boot, init, first_objects, grant, objects_per_grant, .. } = self.budget;
        let grants = objects
            .saturating_sub(first_objects as usize)
            .div_ceil(objects_per_grant.max(1) as usize);
        i64::from(boot) + i64::from(init) + grants as i64 * i64::from(grant) - self.owned() as i64
    }
}

impl Firmware {
    pub(super) fn query_pages(&mut self, request: &Request) -> Outcome {
        let count = match request.modifier {
            query_pages::BOOT_PAGES => {
                (i64::from(self.pages.budget.boot) - self.pages.owned() as i64).max(0)
            }
            query_pages::INIT_PAGES => self.pages.shortfall(0).max(0),
            query_pages::REGULAR_PAGES => self.pages_wanted(),
            _ => return Err(Refusal::bad_parameter("there is no such modifier")),
        };
        Ok(Reply::Now(returning(query_pages_out::NUM_PAGES, count as u32)))
    }

    pub(super) fn manage_pages(&mut self, request: &Request) -> Outcome {
        let count = manage_pages_in::INPUT_NUM_ENTRIES.get(request.input) as usize;
        let reply = match request.modifier {
            manage_pages::ALLOCATION_SUCCESS => self.take_pages(request.input, count)?,
            manage_pages::HCA_RETURN_PAGES => self.return_pages(request.output_len, count)?,
            _ => {
                self.pages.denials += 1;
                Reply::DONE
            }
        };
        self.pages.requested = false;
        Ok(reply)
    }

    /// Raises a request, if firmware has one and may.
    pub(super) fn request_pages(&mut self) {
        let count = if self.pages.requested { 0 } else { self.pages_wanted() };
        if count == 0 {
            return;
        }
        let data = [(pages_req_event::NUM_PAGES, count as u32)];
        self.pages.requested = self.post_event(event_type::PAGE_REQUEST, 0, &data);
        if count > 0 && !self.pages.requested && !std::mem::replace(&mut self.pages.unheard, true) {
            self.report(
                "no event queue takes page requests",
                format!("a command waits for {count} pages"),
            );
        }
    }

    /// Fails if firmware now needs a page that it cannot reach. After TEARDOWN_HCA it needs none,
    /// and rdma-core unmaps them without asking for them back.
    pub(super) fn check_pages(&mut self) {
        let needed = match self.lifecycle.phase {
            Phase::Disabled => false,
            Phase::Enabled => !self.lifecycle.torn_down,
            Phase::Initialized => true,
        };
        if let Some(page) = self.pages.lost.filter(|_| needed && self.is_running()) {
            self.report("a page that firmware owns is not mapped", format!("{page:#x}"));
            self.assert(health_syndrome::ICM_FETCH_PCI_ERR);
        }
    }

    /// The signed count of a request.
    fn pages_wanted(&self) -> i64 {
        let objects = self.objects.in_pages();
        if self.queue.is_stalled_for_pages() {
            self.pages.shortfall(objects + 1).max(0)
        } else if self.pages.budget.returns_surplus && self.lifecycle.phase == Phase::Initialized {
            // Room for one more is kept, or a grant would be taken back before it was used.
            self.pages.shortfall(objects + 1).min(0)
        } else {
            0
        }
    }

    fn take_pages(&mut self, input: &[u8], count: usize) -> Outcome {
        let listed = input.len() >= manage_pages_in::PAS.len_with(count);
        require(listed, status::BAD_INP_LEN_ERR, "the page list is shorter than its count")?;
        let pages: BTreeSet<u64> =
            (0..count).map(|index| manage_pages_in::PAS.quad(index).get(input)).collect();
        valid(
            pages.iter().all(|page| page.is_multiple_of(FILL.len() as u64)),
            "a page is not aligned",
        )?;
        valid(
            pages.len() == count && pages.is_disjoint(&self.pages.owned),
            "a page was given twice",
        )?;
        for page in pages {
            self.pages.owned.insert(page);
            if self.backplane.iommu.write(page, &FILL).is_err() {
                self.pages.lost = Some(page);
            }
        }
        self.check_pages();
        Ok(Reply::DONE)
    }

    fn return_pages(&mut self, output_len: usize, asked: usize) -> Outcome {
        let fits = output_len >= manage_pages_out::PAS.len_with(asked);
        require(fits, status::BAD_OUTP_LEN_ERR, "the output cannot hold the pages asked for")?;
        let spare = match self.lifecycle.phase {
            Phase::Initialized => {
                (-self.pages.shortfall(self.objects.in_pages() + 1)).max(0) as usize
            }
            _ => self.pages.owned(),
        };
        let count = asked.min(spare).min(self.pages.budget.max_returned as usize);
        let header = [(manage_pages_out::OUTPUT_NUM_ENTRIES, count as u32)];
        let mut output = build(manage_pages_out::PAS.len_with(count), &header);
        let returned = std::iter::from_fn(|| self.pages.owned.pop_last()).take(count);
        for (index, page) in returned.enumerate() {
            manage_pages_out::PAS.quad(index).set(&mut output, page);
        }
        self.pages.lost = self.pages.lost.filter(|page| self.pages.owned.contains(page));
        Ok(Reply::Now(output))
    }
}
