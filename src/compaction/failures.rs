//! Keeps a queue that fails from stopping the compaction of the rest of its family.
//!
//! Any subset of a family can remove what its own messages supersede. Only a subset that includes
//! all of its ancestors knows that no older value is left, and so may drop more tombstones.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::job::Ancestry;
use super::{Family, QueueCompactor};
use crate::error::Result;
use crate::runtime::Task;

/// Gives the numbers of all the ancestors of a queue.
pub(crate) type Ancestors<'a> = &'a dyn Fn(u32) -> BTreeSet<usize>;

/// Queues that are compacted together. The first of them records the outcome, under `task`.
#[derive(Clone, Copy)]
pub(super) struct CompactionInput<'a> {
    pub family: &'a Family,
    pub ancestry: Ancestry,
    pub task: Task,
}

impl CompactionInput<'_> {
    fn has_failed(&self) -> bool {
        let log = &self.family[0].log;
        log.jobs.failure(self.task).is_some() || log.health.has_failed()
    }
}

/// Runs `compact` on the whole family. If that fails, runs it on the healthy queues together, and
/// on each other queue alone. Returns the first outcome: the others show in their queues' health.
pub(super) fn isolate_failures<T>(
    family: &Family,
    ancestors: Ancestors<'_>,
    compact: &mut dyn FnMut(CompactionInput<'_>) -> Result<T>,
) -> Result<T> {
    let whole = CompactionInput { family, ancestry: Ancestry::Complete, task: Task::Compact };
    let done = compact(whole);
    if family.len() == 1 || !whole.has_failed() {
        for queue in family {
            queue.log.jobs.clear_failure(Task::CompactHealthy);
            queue.log.jobs.clear_failure(Task::CompactIsolated);
        }
        return done;
    }
    let cause = family[0].log.jobs.failure(Task::Compact);
    let damaged_dir = cause.as_ref().and_then(|cause| cause.damage()?.file.parent());
    let is_damaged = |queue: &QueueCompactor| damaged_dir == Some(&queue.log.dir.path);
    let is_failing = |queue: &&Arc<QueueCompactor>| {
        queue.log.health.error().is_some()
            || queue.log.jobs.failure(Task::CompactIsolated).is_some()
            || is_damaged(queue)
    };
    let number = |queue: &Arc<QueueCompactor>| queue.log.number as usize;
    let failing: BTreeSet<_> = family.iter().filter(is_failing).map(number).collect();
    // While it is unknown which queue fails, each is compacted alone, which reveals it.
    let (healthy, mut alone): (Vec<_>, Vec<_>) = family.iter().cloned().partition(|queue| {
        !failing.is_empty()
            && !failing.contains(&number(queue))
            && ancestors(queue.log.number).is_disjoint(&failing)
    });
    if !healthy.is_empty() {
        let input = CompactionInput { family: &healthy, task: Task::CompactHealthy, ..whole };
        _ = compact(input);
        if input.has_failed() {
            alone.extend(healthy);
        }
    }
    let (all, task) = (family.iter().map(number).collect(), Task::CompactIsolated);
    for queue in &alone {
        let is_root = ancestors(queue.log.number).is_disjoint(&all);
        let ancestry = if is_root { Ancestry::Complete } else { Ancestry::Partial };
        let family = std::slice::from_ref(queue);
        match cause.clone().filter(|_| is_damaged(queue)) {
            Some(damage) => _ = queue.log.attempt(task, || Err::<(), _>(damage)),
            None => _ = compact(CompactionInput { family, ancestry, task }),
        }
    }
    done
}
