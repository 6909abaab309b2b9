//! Changes to a topic's set of queues: split and merge, add and drop.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::TopicEdit;
use crate::config::MAX_OPEN_QUEUES;
use crate::error::{ErrorKind, Result};
use crate::format::catalog::{QueueNode, TOPIC_FILE, TopicFile};
use crate::format::manifest::{self, DataLoss};
use crate::fs::{Dir, TEMPORARY};
use crate::log::Log;

impl TopicEdit<'_> {
    pub(crate) fn split(mut self, number: u32) -> Result<[u32; 2]> {
        let ranges = self.child_ranges(&[number])?;
        self.check_leads(number)?;
        let first = self.create_children(&[(number, None)], &ranges)?;
        Ok([first, first + 1])
    }

    pub(crate) fn merge(mut self, a: u32, b: u32) -> Result<u32> {
        let ranges = self.child_ranges(&[a, b])?;
        self.check_leads(a).and_then(|()| self.check_leads(b))?;
        self.create_children(&[(a.min(b), None), (a.max(b), None)], &ranges)
    }

    /// The keys of each queue that a split of one parent makes, or a merge of two.
    pub(crate) fn child_ranges(&self, parents: &[u32]) -> Result<Vec<Range<u64>>> {
        match *parents {
            [number] => {
                let Range { start, end } = self.key_range(number)?;
                self.check_queue_limit()?;
                if end - start < 2 {
                    return Err(self.layout.invalid(format_args!(
                        "queue {number} owns a single hash, so it cannot be split"
                    )));
                }
                Ok(vec![start..start.midpoint(end), start.midpoint(end)..end])
            }
            [a, b] => {
                let (one, other) = (self.key_range(a)?, self.key_range(b)?);
                if one.end != other.start && other.end != one.start {
                    return Err(self.layout.invalid(format_args!(
                        "queues {a} and {b} are not neighbours in the hash space, so they cannot be merged"
                    )));
                }
                let key_range = one.start.min(other.start)..one.end.max(other.end);
                Ok(vec![key_range])
            }
            _ => Err(self.layout.invalid("a split has one parent, and a merge has two")),
        }
    }

    pub(crate) fn add_queue(mut self, number: u32) -> Result<()> {
        self.check_manual()?;
        self.check_queue_limit()?;
        let dir = &self.topic.dir;
        if self.layout.index_of(number).is_some() {
            let text = format_args!("it already has a queue {number}");
            return Err(dir.error(ErrorKind::AlreadyExists, text));
        }
        let queue_id = dir.disk().random();
        self.add_nodes(vec![QueueNode { number, queue_id, ..QueueNode::default() }])
    }

    pub(crate) fn drop_queue(mut self, number: u32) -> Result<()> {
        self.check_manual()?;
        let index = self.layout.find(number)?;
        let (mut file, mut queues) = (self.layout.file.clone(), self.layout.queues.clone());
        let (queue, _) = (queues.remove(index), file.nodes.remove(index));
        file.dropped.push((number, DataLoss::current_epoch(&queue.log.current().manifest.losses)));
        queue.log.block_appends();
        self.commit(file, || queues).inspect_err(|_| self.unblock_unless_in_doubt(&queue.log))?;
        queue.shut_down(queue.log.dir.error(ErrorKind::NotFound, "it was dropped"));
        if let Err(error) = self.topic.dir.remove_tree(&number.to_string()) {
            tracing::warn!(%error, "a dropped queue's files are left for the next open to remove");
        }
        Ok(())
    }

    /// Ends `parents`, and opens a child for each of `ranges` in the same commit. Returns the first
    /// child's number. Writers that are blocked meanwhile wait for this edit's lock. On a follower,
    /// each parent comes with the end that it has on its leader.
    pub(super) fn create_children(
        &mut self,
        parents: &[(u32, Option<u64>)],
        ranges: &[Range<u64>],
    ) -> Result<u32> {
        let (parents, ends): (Vec<_>, Vec<_>) = parents.iter().copied().unzip();
        let (topic, layout) = (self.topic, self.layout.clone());
        let logs = || parents.iter().map(|parent| &layout.queues[*parent as usize].log);
        let first = layout.queues.len() as u32;
        logs().for_each(|log| log.lock_appender().drain_transactions());
        let end = logs().try_for_each(|log| self.await_transactions(log)).and_then(|()| {
            logs().for_each(|log| log.block_appends());
            let mut ends = logs().zip(ends).map(|(log, end)| log.finalize_end(end));
            ends.try_fold(0, |greatest, end| Ok(end?.max(greatest)))
        });
        let done = end.and_then(|first_offset| {
            let child = |(number, key_range): (u32, Range<u64>)| {
                let (queue_id, parents) = (topic.dir.disk().random(), parents.to_vec());
                QueueNode { number, queue_id, first_offset, key_range, parents }
            };
            self.add_nodes((first..).zip(ranges.iter().cloned()).map(child).collect())
        });
        let (topic, ok) = (&topic.name, done.is_ok());
        logs().filter(|_| !ok).for_each(|log| self.unblock_unless_in_doubt(log));
        tracing::info!(topic, ?parents, first_child = first, ok, "split or merged queues");
        done.map(|()| first)
    }

    /// Waits a while for the transactions that are open in a queue, since it can take no marker once
    /// it has children.
    fn await_transactions(&self, log: &Arc<Log>) -> Result<()> {
        let (env, first_open) =
            (log.env(), || log.transactions().with_states(|it| it.open.keys().next().copied()));
        log.transactions().finish_commits();
        let wait = if self.topic.has_threads() {
            env.tuning.reshape_transaction_wait
        } else {
            Duration::ZERO
        };
        env.wait_for(
            || log.ends.listen(),
            env.deadline(wait),
            || first_open().is_none().then_some(()),
        );
        first_open()
            .map_or(Ok(()), |id| Err(log.transactions().undecided_error(id, "has written to it")))
    }

    /// Creates the queues' directories, and then commits them.
    fn add_nodes(&mut self, nodes: Vec<QueueNode>) -> Result<()> {
        let (topic, mut file, mut queues) =
            (self.topic, self.layout.file.clone(), self.layout.queues.clone());
        for node in &nodes {
            // Positions in a dropped queue of this number must not be valid in the new one.
            let earlier = file.dropped.iter().position(|(number, _)| *number == node.number);
            let loss_epoch = earlier.map_or(0, |index| file.dropped.remove(index).1 + 1);
            topic.dir.remove_tree(&node.number.to_string())?;
            let parents = node.parents.iter().map(|parent| &queues[*parent as usize].replica);
            let inherited = parents.filter_map(|parent| parent.state_for_child(node.first_offset));
            let replica = inherited.max_by_key(|replica| replica.leader_epoch);
            let dir = topic.dir.of_queue(node.number);
            Log::create(&dir, node.queue_id, node.first_offset, loss_epoch, replica)?;
        }
        topic.dir.sync()?;
        file.nodes.extend(nodes.iter().cloned());
        file.nodes.sort_by_key(|node| node.number);
        self.commit(file, || {
            queues.extend(nodes.iter().map(|node| topic.open_queue(node)));
            queues.sort_by_key(|queue| queue.log.number);
            queues
        })
    }

    /// The keys of a queue that can be split or merged.
    fn key_range(&self, number: u32) -> Result<Range<u64>> {
        let layout = &self.layout;
        if !layout.is_keyed() {
            return Err(layout.invalid(
                "a topic with manual routing cannot be split or merged; add or drop queues instead",
            ));
        }
        let index = layout.find(number)?;
        if layout.has_children[index] {
            let text = format_args!("queue {number} is sealed: it was already split or merged");
            return Err(layout.invalid(text));
        }
        Ok(layout.file.nodes[index].key_range.clone())
    }

    fn check_leads(&self, number: u32) -> Result<()> {
        let log = &self.layout.logs[self.layout.find(number)?];
        let text = "only its leader can split or merge it";
        if log.leads() { Ok(()) } else { Err(log.dir.error(ErrorKind::Fenced, text)) }
    }

    fn check_queue_limit(&self) -> Result<()> {
        if self.layout.open_queues().len() >= MAX_OPEN_QUEUES as usize {
            let text = format_args!("it has reached the limit of {MAX_OPEN_QUEUES} open queues");
            return Err(self.layout.invalid(text));
        }
        Ok(())
    }

    fn check_manual(&self) -> Result<()> {
        let text =
            "queues are added and dropped only under manual routing; split or merge them instead";
        if self.layout.is_keyed() { Err(self.layout.invalid(text)) } else { Ok(()) }
    }
}

/// The numbers of the queues' directories, in order.
pub(crate) fn queue_numbers(dir: &Dir) -> Result<Vec<u32>> {
    let number =
        |name: &String| name.parse().ok().filter(|number: &u32| number.to_string() == *name);
    let mut numbers: Vec<_> = dir.list()?.iter().filter_map(number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

/// The directories of queues that were dropped, or whose creation was interrupted. Any other
/// unlisted queue means that the manifest is damaged.
pub(crate) fn leftover_queues(dir: &Dir, file: &TopicFile) -> Result<Vec<u32>> {
    let mut numbers = queue_numbers(dir)?;
    numbers.retain(|number| file.nodes.binary_search_by_key(number, |node| node.number).is_err());
    for number in &numbers {
        let used = |name: &String| !name.starts_with(manifest::FILE_NAME);
        if file.dropped.iter().all(|(dropped, _)| dropped != number)
            && dir.of_queue(*number).list_if_there()?.iter().any(used)
        {
            let why = format_args!("it has lost an edit: it does not list queue {number}");
            return Err(dir.damaged(TOPIC_FILE, None, why));
        }
    }
    Ok(numbers)
}

pub(crate) fn remove_leftovers(dir: &Dir, file: &TopicFile) -> Result<()> {
    leftover_queues(dir, file)?.iter().for_each(|it| _ = dir.remove_tree(&it.to_string()));
    let temporary = dir.list()?.into_iter().filter(|name| name.ends_with(TEMPORARY));
    temporary.for_each(|name| _ = dir.remove(&name));
    Ok(())
}
