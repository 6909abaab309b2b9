//! Keeping the memtables of all queues within `index.memory.bytes`, by flushing the largest.

use std::cmp::Reverse;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::StoreInner;
use crate::index::KeyIndex;
use crate::runtime::{JobKind, Subject};
use crate::sync::{Mutex, rank};

#[derive(Default)]
pub(super) struct MemtableFlusher {
    /// Held by the background's job. After a failure, it has the time of the next try.
    job: Mutex<Duration, rank::MemtableJob>,
    /// The indexes to flush next, from the end. Listing them visits every queue, so it is shared.
    victims: Mutex<Vec<Weak<KeyIndex>>, rank::MemtableVictims>,
}

impl MemtableFlusher {
    /// The background's job, which keeps the memtables to half of their limit.
    pub(super) fn run(&self, store: &StoreInner) {
        let (env, budget) = (&store.dir.env, &store.dir.env.memtables);
        let is_needed = || budget.used() > budget.limit() / 2 && !store.control.is_stopping();
        let Some(mut retry_at) = self.job.try_lock().filter(|_| !env.read_only) else { return };
        if env.clock.elapsed() >= *retry_at {
            // A queue's own job meets an error too, and shows it in the queue's health.
            let flushed =
                self.victims(store, &is_needed).map(|index| index.flush(is_needed).is_ok());
            if !flushed.fold(false, |any, flushed| any | flushed) && is_needed() {
                *retry_at = env.deadline(env.tuning.min_back_off);
            }
        }
        let delay = retry_at.saturating_sub(env.clock.elapsed());
        drop(retry_at);
        if is_needed() {
            env.scheduler.schedule(JobKind::Writeback, &Subject::Memtables, delay);
        }
    }

    /// Gets the memtables under their limit, for a writer. Those that cannot be flushed are dropped:
    /// the disk is full, or their messages are not committed.
    pub(super) fn make_room(&self, store: &StoreInner) {
        let is_needed = || store.dir.env.memtables.is_full();
        for index in self.victims(store, &is_needed) {
            if index.flush(is_needed).is_err() && is_needed() {
                _ = index.drop_memtables();
            }
        }
    }

    /// Takes indexes from the list for as long as that is needed, and fills it at most once.
    fn victims(
        &self,
        store: &StoreInner,
        is_needed: &dyn Fn() -> bool,
    ) -> impl Iterator<Item = Arc<KeyIndex>> {
        let mut has_filled = false;
        let next = move || {
            let mut victims = is_needed().then(|| self.victims.lock())?;
            if victims.is_empty() && !std::mem::replace(&mut has_filled, true) {
                *victims = largest(store);
            }
            victims.pop()
        };
        std::iter::from_fn(next).filter_map(|index| index.upgrade())
    }
}

/// The indexes that take half of the memory, the largest last.
fn largest(store: &StoreInner) -> Vec<Weak<KeyIndex>> {
    let mut all = Vec::new();
    store.for_each_queue(|queue| all.push((queue.index.memory(), Arc::downgrade(&queue.index))));
    all.sort_by_key(|(memory, _)| Reverse(*memory));
    let mut left = all.iter().map(|(memory, _)| memory).sum::<u64>() / 2;
    all.retain(|(memory, _)| {
        let is_wanted = left != 0;
        left = left.saturating_sub(*memory);
        is_wanted
    });
    all.into_iter().rev().map(|(_, index)| index).collect()
}
