//! Compacting around a queue that is in trouble, so that it stops none of its relatives.
//!
//! Any part of a family can shed what its own messages supersede. Only a part that has all its
//! ancestors with it knows that no older value is left, and so may drop more tombstones.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Family;
use super::QueueCompactor;
use super::pass::Lineage;
use crate::error::{Error, Result};
use crate::runtime::Task;

/// Gives the numbers of the queues that a queue was made from, at any remove.
pub(crate) type Ancestors<'a> = &'a dyn Fn(u32) -> BTreeSet<usize>;

/// Queues that are compacted together. The first of them keeps the outcome, under `task`.
#[derive(Clone, Copy)]
pub(super) struct CompactionInput<'a> {
    pub queues: &'a Family,
    pub lineage: Lineage,
    pub task: Task,
}

impl CompactionInput<'_> {
    fn is_stuck(&self) -> bool {
        self.queues[0].log.jobs.failure(self.task).is_some()
            || self.queues[0].log.health.has_failed()
    }
}

/// Has `compact` work on the whole family, and if that is stuck, on as large parts as are sound.
/// Returns the outcome for the whole, since the parts' outcomes show in their queues' health.
pub(super) fn isolate_failures(
    family: &Family,
    ancestors: Ancestors<'_>,
    compact: &mut dyn FnMut(CompactionInput<'_>) -> Result<()>,
) -> Result<()> {
    let whole = CompactionInput { queues: family, lineage: Lineage::Whole, task: Task::Compact };
    let done = compact(whole);
    if family.len() == 1 || !whole.is_stuck() {
        for member in family {
            member.log.jobs.clear_failure(Task::CompactHealthy);
            member.log.jobs.clear_failure(Task::CompactIsolated);
        }
        return done;
    }
    let cause = family[0].log.jobs.failure(Task::Compact);
    let damage_in =
        |member: &QueueCompactor| cause.clone().filter(|cause| is_damage_in(cause, member));
    let is_troubled = |member: &QueueCompactor| {
        member.log.health.error().is_some()
            || member.log.jobs.failure(Task::CompactIsolated).is_some()
            || damage_in(member).is_some()
    };
    let troubled = numbers(family.iter().filter(|member| is_troubled(member)));
    // Until it is known which queue is to blame, each goes alone, and that finds it out.
    let (sound, mut alone): (Vec<_>, Vec<_>) = family.iter().cloned().partition(|member| {
        let number = member.log.number;
        !troubled.is_empty()
            && !troubled.contains(&(number as usize))
            && ancestors(number).is_disjoint(&troubled)
    });
    if !sound.is_empty() {
        let input =
            CompactionInput { queues: &sound, lineage: Lineage::Whole, task: Task::CompactHealthy };
        _ = compact(input);
        if input.is_stuck() {
            alone.extend(sound);
        }
    }
    let all = numbers(family.iter());
    for member in &alone {
        let inherits = !ancestors(member.log.number).is_disjoint(&all);
        let lineage = if inherits { Lineage::Partial } else { Lineage::Whole };
        let (queues, task) = (std::slice::from_ref(member), Task::CompactIsolated);
        _ = match damage_in(member) {
            Some(damage) => member.log.attempt(task, || Err::<(), _>(damage)).map(drop),
            None => compact(CompactionInput { queues, lineage, task }),
        };
    }
    done
}

fn numbers<'a>(queues: impl Iterator<Item = &'a Arc<QueueCompactor>>) -> BTreeSet<usize> {
    queues.map(|member| member.log.number as usize).collect()
}

fn is_damage_in(error: &Error, member: &QueueCompactor) -> bool {
    error.damage().is_some_and(|damage| damage.file.parent() == Some(&member.log.dir.path))
}
