//! The host memory in which firmware keeps its state.
//!
//! A page counts as lent from before it is offered until firmware refuses it or names it as
//! returned. Returned pages are lent again before any more are allocated.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use mlx5::command::opcode;
use mlx5::lifecycle::{
    manage_pages, manage_pages_in, manage_pages_out, query_pages_in, query_pages_out,
};
use mlx5::register::uar::ADAPTER_PAGE_SIZE;

use super::bus::lock;
use super::command::Command;
use super::error::{DeviceError, Result};
use super::memory::Dma;
use super::queue::CommandQueue;
use super::wait::Deadline;

/// The most pages that firmware can return in one command.
const MOST_RETURNED: u32 = 50_000;
/// The pages asked for at a time during teardown, as by Linux: twelve mailbox blocks of them.
const RECLAIM_BATCH: u32 = 768;

/// Firmware's wish for `count` more pages or, if that is negative, to be rid of some.
#[derive(Clone, Copy)]
pub(super) struct PageRequest {
    pub function_id: u32,
    pub count: i32,
}

pub(super) struct FirmwarePages {
    queue: Arc<CommandQueue>,
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    memory: Vec<Dma>,
    spare: Vec<u64>,
    /// The function for which each page was lent.
    lent: BTreeMap<u64, u32>,
}

impl FirmwarePages {
    pub fn new(queue: Arc<CommandQueue>) -> Self {
        Self { queue, stock: Mutex::default() }
    }

    /// Gives firmware what it needs for a `stage` of [`mlx5::lifecycle::query_pages`].
    pub async fn supply(&self, stage: u32) -> Result<()> {
        let query = Command::new(opcode::QUERY_PAGES, query_pages_in::LEN).modifier(stage);
        let output = self.queue.execute(query).await?;
        let function_id = query_pages_out::FUNCTION_ID.get(&output);
        match query_pages_out::NUM_PAGES.get(&output).cast_signed() {
            ..=0 => Ok(()),
            count => self.give(function_id, self.lend(function_id, count as usize)?).await,
        }
    }

    /// Answers a request that came as an event.
    pub async fn serve(&self, PageRequest { function_id, count }: PageRequest) -> Result<()> {
        let outcome = match count {
            0 => Ok(()),
            ..0 => self.take_back(function_id, count.unsigned_abs()).await.map(drop),
            1.. => match self.lend(function_id, count as usize) {
                Ok(pages) => {
                    *lock(&self.queue.starvation) = None;
                    self.give(function_id, pages).await
                }
                // Firmware then fails the command that needed them.
                Err(cause) => {
                    *lock(&self.queue.starvation) = Some(cause);
                    let none = manage(function_id, manage_pages::ALLOCATION_FAIL, &[]);
                    self.queue.execute(none).await.map(drop)
                }
            },
        };
        match outcome {
            // Firmware may have changed its mind since it asked.
            Err(DeviceError::Refused { .. }) => Ok(()),
            outcome => outcome,
        }
    }

    /// Takes back every page, which firmware may return a few at a time.
    pub async fn reclaim_all(&self) -> Result<()> {
        let limit = self.queue.bus.timeouts.reclaim_pages;
        let mut deadline = Deadline::after(limit);
        while let Some((function_id, count)) = self.outstanding() {
            if self.take_back(function_id, count.min(RECLAIM_BATCH)).await? > 0 {
                deadline = Deadline::after(limit);
            } else if deadline.has_passed(self.queue.bus.now()) {
                return Err(DeviceError::Timeout { what: "returning its pages", waited: limit });
            }
        }
        Ok(())
    }

    /// A function that has pages, and the most that it can have.
    fn outstanding(&self) -> Option<(u32, u32)> {
        let lent = &lock(&self.stock).lent;
        lent.first_key_value().map(|(_, &function_id)| (function_id, lent.len() as u32))
    }

    fn lend(&self, function_id: u32, count: usize) -> Result<Vec<u64>> {
        let mut stock = lock(&self.stock);
        if count > stock.spare.len() {
            let memory =
                self.queue.bus.allocate((count - stock.spare.len()) * ADAPTER_PAGE_SIZE)?;
            let addresses = memory.iova()..memory.iova() + memory.len() as u64;
            stock.spare.extend(addresses.step_by(ADAPTER_PAGE_SIZE));
            stock.memory.push(memory);
        }
        let kept = stock.spare.len() - count;
        let pages = stock.spare.split_off(kept);
        stock.lent.extend(pages.iter().map(|&page| (page, function_id)));
        Ok(pages)
    }

    async fn give(&self, function_id: u32, pages: Vec<u64>) -> Result<()> {
        let offer = manage(function_id, manage_pages::ALLOCATION_SUCCESS, &pages);
        let outcome = self.queue.execute(offer).await;
        if let Err(DeviceError::Refused { .. }) = outcome {
            self.restock(pages)?;
        }
        outcome.map(drop)
    }

    /// Asks for up to `count` pages, and tells how many came.
    async fn take_back(&self, function_id: u32, count: u32) -> Result<usize> {
        let count = count.min(MOST_RETURNED);
        let command = manage(function_id, manage_pages::HCA_RETURN_PAGES, &[])
            .with(manage_pages_in::INPUT_NUM_ENTRIES, count)
            .returning(manage_pages_out::PAS.len_with(count as usize));
        let output = self.queue.execute(command).await?;
        let returned = manage_pages_out::OUTPUT_NUM_ENTRIES.get(&output) as usize;
        if returned > count as usize {
            return Err(DeviceError::Misbehaved("returned more pages than it was asked for"));
        }
        self.restock((0..returned).map(|index| manage_pages_out::PAS.quad(index).get(&output)))?;
        Ok(returned)
    }

    fn restock(&self, pages: impl IntoIterator<Item = u64>) -> Result<()> {
        let mut stock = lock(&self.stock);
        for page in pages {
            if stock.lent.remove(&page).is_none() {
                return Err(DeviceError::Misbehaved("returned a page that it did not have"));
            }
            stock.spare.push(page);
        }
        Ok(())
    }
}

fn manage(function_id: u32, modifier: u32, pages: &[u64]) -> Command {
    Command::listing(opcode::MANAGE_PAGES, manage_pages_in::PAS, pages.iter().copied())
        .modifier(modifier)
        .with(manage_pages_in::FUNCTION_ID, function_id)
        .with(manage_pages_in::INPUT_NUM_ENTRIES, pages.len() as u32)
}
