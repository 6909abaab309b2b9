//! Keeping the memtables of all queues within `index.memory.bytes`, by flushing the largest.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use super::StoreInner;
use crate::error::Result;
use crate::index::KeyIndex;
use crate::runtime::{JobKind, Subject};
use crate::sync::{Mutex, rank};

/// The background's flushes. It has the time before which it does not try again after a failure.
#[derive(Default)]
pub(super) struct MemtableJob(Mutex<Duration, rank::MemtableJob>);

impl MemtableJob {
    /// Flushes until well under half of the budget is used, so that each round is worth its list.
    pub(super) fn run(&self, store: &StoreInner) -> Result<()> {
        let (env, budget) = (&store.dir.env, &store.dir.env.memtables);
        let Some(mut retry_at) = self.0.try_lock() else { return Ok(()) };
        if env.read_only || budget.used() <= budget.limit() / 2 {
            return Ok(());
        }
        if env.clock.elapsed() >= *retry_at {
            let is_needed =
                || budget.used() > budget.limit() / 8 * 3 && !store.control.is_stopping();
            let mut has_failed = false;
            for index in largest_first(store).into_iter().take_while(|_| is_needed()) {
                // The queue's own job meets an error too, and shows it in the queue's health.
                has_failed |= index.flush(is_needed).is_err();
            }
            if has_failed && is_needed() {
                *retry_at = env.deadline(env.tuning.min_back_off);
            }
        }
        let delay = retry_at.saturating_sub(env.clock.elapsed());
        drop(retry_at);
        if budget.used() > budget.limit() / 2 {
            env.scheduler.schedule(JobKind::Writeback, &Subject::Memtables, delay);
        }
        Ok(())
    }
}

/// Gets the memtables under their limit, for a writer. Those that cannot be flushed are dropped:
/// the disk is full, or their messages are not committed.
pub(super) fn make_room(store: &StoreInner) {
    let is_needed = || store.dir.env.memtables.is_full();
    for index in largest_first(store).into_iter().take_while(|_| is_needed()) {
        if index.flush(is_needed).is_err() && is_needed() {
            _ = index.drop_memtables();
        }
    }
}

fn largest_first(store: &StoreInner) -> Vec<Arc<KeyIndex>> {
    let mut all = Vec::new();
    store.for_each_queue(|queue| all.push((queue.index.memory(), queue.index.clone())));
    all.retain(|(memory, _)| *memory != 0);
    all.sort_by_key(|(memory, _)| Reverse(*memory));
    all.into_iter().map(|(_, index)| index).collect()
}
