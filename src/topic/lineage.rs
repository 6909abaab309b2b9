//! Changes to a topic's set of queues: split and merge, add and drop.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::layout::Layout;
use super::{TopicInner, open_queue, queue_dir};
use crate::compaction::Member;
use crate::config::MAX_OPEN_QUEUES;
use crate::env::{Dir, TEMPORARY};
use crate::error::{Error, ErrorKind, Result};
use crate::format::catalog::{QueueNode, TOPIC_FILE, TopicFile};
use crate::format::manifest::{self, DataLoss};
use crate::queue::Log;

/// A queue's place among the splits and merges of its topic.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueLineage {
    /// Its number.
    pub queue: u32,
    /// The queues that were split or merged to make it.
    pub parents: Vec<u32>,
    /// The queues that it was split or merged into. If there are any, it is sealed.
    pub children: Vec<u32>,
    /// The offset at which it began.
    pub first_offset: u64,
    /// The part of the hash space that it owns or owned. Empty under manual routing. The space is
    /// 2³¹ points, rounded up to a multiple of the topic's first number of queues.
    pub hash_range: Range<u64>,
}

/// The numbers of the queues' directories, in order.
pub(super) fn queue_numbers(dir: &Dir) -> Result<Vec<u32>> {
    let number =
        |name: &String| name.parse().ok().filter(|number: &u32| number.to_string() == *name);
    let mut numbers: Vec<_> = dir.list()?.iter().filter_map(number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

/// The queues that were dropped, or whose making was cut short. Any other that the manifest does
/// not list shows that it is damaged.
pub(super) fn leftovers(dir: &Dir, file: &TopicFile) -> Result<Vec<u32>> {
    let mut numbers = queue_numbers(dir)?;
    numbers.retain(|number| file.nodes.binary_search_by_key(number, |node| node.number).is_err());
    for number in &numbers {
        let used = |name: &String| !name.starts_with(manifest::FILE_NAME);
        if file.dropped.iter().all(|(dropped, _)| dropped != number)
            && queue_dir(dir, *number).list_if_there()?.iter().any(used)
        {
            let why = format_args!("it has lost an edit: it does not list queue {number}");
            return Err(dir.damaged(TOPIC_FILE, None, why));
        }
    }
    Ok(numbers)
}

pub(super) fn remove_leftovers(dir: &Dir, file: &TopicFile) -> Result<()> {
    leftovers(dir, file)?.iter().for_each(|number| _ = dir.remove_tree(&number.to_string()));
    let drafts = dir.list()?.into_iter().filter(|name| name.ends_with(TEMPORARY));
    drafts.for_each(|name| _ = dir.remove(&name));
    Ok(())
}

impl TopicInner {
    pub(crate) fn lineage(&self) -> Result<Vec<QueueLineage>> {
        let layout = self.layout()?;
        let describe = |node: &QueueNode| {
            let QueueNode { number, first_offset, key_range: keys, parents, .. } = node.clone();
            QueueLineage {
                queue: number,
                parents,
                children: Vec::new(),
                first_offset,
                hash_range: keys,
            }
        };
        let mut all: Vec<_> = layout.file.nodes.iter().map(describe).collect();
        for node in &layout.file.nodes {
            node.parents.iter().for_each(|parent| all[*parent as usize].children.push(node.number));
        }
        Ok(all)
    }

    /// The queues that a queue was made from, at any remove.
    pub(crate) fn ancestors(&self, number: u32) -> Vec<u32> {
        self.relatives(number, Layout::ancestors)
    }

    /// The queues that were made from a queue, at any remove.
    pub(crate) fn descendants(&self, number: u32) -> Vec<u32> {
        self.relatives(number, Layout::descendants)
    }

    fn relatives(&self, number: u32, find: fn(&Layout, usize) -> BTreeSet<usize>) -> Vec<u32> {
        let layout = self.layout.read();
        let found = layout.index_of(number).into_iter().flat_map(|index| find(&layout, index));
        found.map(|index| layout.file.nodes[index].number).collect()
    }

    /// The offset at which a queue began.
    pub(crate) fn first_offset(&self, number: u32) -> u64 {
        let layout = self.layout.read();
        layout.index_of(number).map_or(0, |index| layout.file.nodes[index].first_offset)
    }

    pub(crate) fn find_queue(&self, layout: &Layout, number: u32) -> Result<usize> {
        layout.index_of(number).ok_or_else(|| {
            self.dir.error(ErrorKind::NotFound, format_args!("it has no queue {number}"))
        })
    }

    pub(super) fn refuse(&self, text: impl std::fmt::Display) -> Error {
        self.dir.error(ErrorKind::InvalidInput, text)
    }

    /// The keys of a queue that can be split or merged.
    fn open_range(&self, layout: &Layout, number: u32) -> Result<Range<u64>> {
        if !layout.is_keyed() {
            return Err(self.refuse(
                "a topic with manual routing cannot be split or merged; add or drop queues instead",
            ));
        }
        let index = self.find_queue(layout, number)?;
        if layout.sealed[index] {
            return Err(self
                .refuse(format_args!("queue {number} is sealed: it was already split or merged")));
        }
        let log = &layout.members[index].log;
        if !log.leads() {
            return Err(log.dir.error(ErrorKind::Fenced, "only its leader can split or merge it"));
        }
        Ok(layout.file.nodes[index].key_range.clone())
    }

    fn check_room_for_a_queue(&self, layout: &Layout) -> Result<()> {
        if layout.open_count() >= MAX_OPEN_QUEUES as usize {
            return Err(self.refuse(format_args!(
                "it has reached the limit of {MAX_OPEN_QUEUES} open queues"
            )));
        }
        Ok(())
    }

    pub(crate) fn split(&self, number: u32) -> Result<[u32; 2]> {
        let (mut doubt, layout) = self.begin_change()?;
        let Range { start, end } = self.open_range(&layout, number)?;
        self.check_room_for_a_queue(&layout)?;
        if end - start < 2 {
            return Err(self
                .refuse(format_args!("queue {number} owns a single hash, so it cannot be split")));
        }
        let middle = start.midpoint(end);
        let first = self.succeed(&mut doubt, &layout, &[number], &[start..middle, middle..end])?;
        Ok([first, first + 1])
    }

    pub(crate) fn merge(&self, a: u32, b: u32) -> Result<u32> {
        let (mut doubt, layout) = self.begin_change()?;
        let (one, other) = (self.open_range(&layout, a)?, self.open_range(&layout, b)?);
        if one.end != other.start && other.end != one.start {
            return Err(self.refuse(format_args!(
                "queues {a} and {b} are not neighbours in the hash space, so they cannot be merged"
            )));
        }
        let keys = one.start.min(other.start)..one.end.max(other.end);
        self.succeed(&mut doubt, &layout, &[a.min(b), a.max(b)], &[keys])
    }

    /// Seals `parents`, and opens a child for each of `ranges` in the same commit. Returns the
    /// first child's number. Writers who are turned away wait for the lock that the caller holds.
    pub(super) fn succeed(
        &self,
        doubt: &mut Option<Error>,
        layout: &Layout,
        parents: &[u32],
        ranges: &[Range<u64>],
    ) -> Result<u32> {
        let logs = || parents.iter().map(|parent| &layout.members[*parent as usize].log);
        let first = layout.members.len() as u32;
        logs().for_each(|log| log.set_sealed(true));
        let ends = logs().try_fold(0, |greatest, log| Ok(log.make_final()?.max(greatest)));
        let done = ends.and_then(|first_offset| {
            let child = |(number, keys): (u32, &Range<u64>)| QueueNode {
                number,
                queue_id: self.dir.disk().random(),
                first_offset,
                key_range: keys.clone(),
                parents: parents.to_vec(),
            };
            self.add_nodes(doubt, layout, (first..).zip(ranges).map(child).collect())
        });
        // While it is in doubt whether the parents are sealed on disk, they must take nothing.
        if done.is_err() && doubt.is_none() {
            logs().for_each(|log| log.set_sealed(false));
        }
        tracing::info!(
            topic = self.name,
            ?parents,
            first_child = first,
            ok = done.is_ok(),
            "split or merged queues"
        );
        done.map(|()| first)
    }

    /// Makes the queues' directories, and then commits them.
    fn add_nodes(
        &self,
        doubt: &mut Option<Error>,
        layout: &Layout,
        nodes: Vec<QueueNode>,
    ) -> Result<()> {
        let mut file = layout.file.clone();
        for node in &nodes {
            // Positions in a dropped queue of this number must not pass for ones in the new.
            let earlier = file.dropped.iter().position(|(number, _)| *number == node.number);
            let epoch = earlier.map_or(0, |index| file.dropped.remove(index).1 + 1);
            self.dir.remove_tree(&node.number.to_string())?;
            let parents = node.parents.iter().map(|parent| &layout.members[*parent as usize].log);
            let bequests = parents.filter_map(|parent| parent.bequest(node.first_offset));
            let replica = bequests.max_by_key(|replica| replica.leader_epoch);
            let dir = queue_dir(&self.dir, node.number);
            Log::create(&dir, node.queue_id, node.first_offset, epoch, replica)?;
        }
        self.dir.sync()?;
        file.nodes.extend(nodes.iter().cloned());
        file.nodes.sort_by_key(|node| node.number);
        self.commit(doubt, file, || {
            let open = |node| open_queue(&self.dir, &self.context, node);
            let mut members: Vec<_> =
                layout.members.iter().cloned().chain(nodes.iter().map(open)).collect();
            members.sort_by_key(|member| member.log.number);
            members
        })
    }

    fn check_manual(&self, layout: &Layout) -> Result<()> {
        if layout.is_keyed() {
            return Err(self.refuse("queues are added and dropped only under manual routing; split or merge them instead"));
        }
        Ok(())
    }

    pub(crate) fn add_queue(&self, number: u32) -> Result<()> {
        let (mut doubt, layout) = self.begin_change()?;
        self.check_manual(&layout)?;
        self.check_room_for_a_queue(&layout)?;
        if layout.index_of(number).is_some() {
            return Err(self
                .dir
                .error(ErrorKind::AlreadyExists, format_args!("it already has a queue {number}")));
        }
        let node = QueueNode {
            number,
            queue_id: self.dir.disk().random(),
            first_offset: 0,
            key_range: 0..0,
            parents: Vec::new(),
        };
        self.add_nodes(&mut doubt, &layout, vec![node])
    }

    pub(crate) fn drop_queue(&self, number: u32) -> Result<()> {
        let (mut doubt, layout) = self.begin_change()?;
        self.check_manual(&layout)?;
        let index = self.find_queue(&layout, number)?;
        let (mut file, mut members) = (layout.file.clone(), layout.members.clone());
        let member: Arc<Member> = members.remove(index);
        file.nodes.remove(index);
        file.dropped.push((number, DataLoss::current_epoch(&member.log.current().losses)));
        // While it is in doubt whether the queue is dropped on disk, it must take nothing.
        member.log.set_sealed(true);
        self.commit(&mut doubt, file, || members)
            .inspect_err(|_| member.log.set_sealed(doubt.is_some()))?;
        self.dismiss(&member, member.log.dir.error(ErrorKind::NotFound, "it was dropped"));
        if let Err(error) = self.dir.remove_tree(&number.to_string()) {
            tracing::warn!(%error, "a dropped queue's files are left for the next open to remove");
        }
        Ok(())
    }
}
