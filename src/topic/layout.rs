//! A topic's queues at one moment: how they descend from each other, and which keys each owns.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::routing;
use crate::compaction::QueueCompactor;
use crate::config::Routing;
use crate::error::{Error, ErrorKind, Result};
use crate::format::catalog::{QueueNode, TopicFile};
use crate::fs::Dir;
use crate::log::Log;
use crate::queue::QueueInner;

/// A queue's part in the splits and merges of its topic.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueLineage {
    /// The queue's number.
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

/// Its methods identify a queue by its index in `queues`. Under key routing that equals its number.
pub(crate) struct Layout {
    pub dir: Arc<Dir>,
    pub file: TopicFile,
    pub queues: Vec<Arc<QueueInner>>,
    /// Those of `queues`, which a batch for many of them finds with fewer cache misses here.
    pub logs: Vec<Arc<Log>>,
    pub has_children: Vec<bool>,
    /// The queues without children, with the first point that each owns, in order of those points.
    open: Vec<(u64, usize)>,
    /// The sets of queues that splits and merges connect. Sets and queues are oldest first.
    related: Vec<Vec<usize>>,
    initial_range_len: u64,
    /// Why the topic cannot be used any more.
    error: Option<Error>,
}

impl Layout {
    pub(super) fn new(dir: Arc<Dir>, file: TopicFile, queues: Vec<Arc<QueueInner>>) -> Self {
        let mut has_children = vec![false; queues.len()];
        file.nodes.iter().flat_map(parents).for_each(|parent| has_children[parent] = true);
        let open = file.nodes.iter().enumerate().filter(|(index, _)| !has_children[*index]);
        let mut open: Vec<_> = open.map(|(index, node)| (node.key_range.start, index)).collect();
        open.sort_unstable();
        let related = connect(&file.nodes, &Vec::from_iter(0..queues.len()), |_| false);
        let initial_range_len = file.initial_range_len();
        let logs = queues.iter().map(|queue| queue.log.clone()).collect();
        Self {
            dir,
            file,
            queues,
            logs,
            has_children,
            open,
            related,
            initial_range_len,
            error: None,
        }
    }

    /// The layout of this topic once it is closed or deleted.
    pub(super) fn ended(&self, why: Error) -> Self {
        let file = TopicFile { nodes: Vec::new(), ..self.file.clone() };
        let error = self.error.clone().or(Some(why));
        Self { error, ..Self::new(self.dir.clone(), file, Vec::new()) }
    }

    /// Configures its queues and their jobs, once it has replaced the layout `earlier`.
    pub(super) fn activate(&self, earlier: Option<&Self>) {
        let (config, env) = (self.file.config, &self.dir.env);
        env.space.record_segment_bytes(config.segment_bytes);
        // Erasure starts halfway to its deadline, and jobs must run often enough to see that.
        let erasure = config.max_compaction_lag.map(|max| (max - config.min_compaction_lag) / 8);
        let (min, max) = (env.tuning.min_job_interval, env.tuning.job_interval);
        let interval = erasure.map_or(max, |erasure| erasure.clamp(min, max));
        let is_new = |index: &usize| {
            earlier.is_none_or(|earlier| earlier.index_of_log(&self.queues[*index].log).is_err())
        };
        for related in &self.related {
            let has_new = related.iter().any(is_new);
            for index in related {
                let queue = &self.queues[*index];
                queue.log.jobs.configure(self.file.nodes[related[0]].number, interval);
                if self.has_children[*index] && !queue.log.ends.has_children() {
                    queue.log.mark_has_children();
                }
                if has_new {
                    queue.report_status();
                    queue.log.jobs.start();
                }
            }
        }
    }

    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        self.error.as_ref().map_or(Ok(()), |error| Err(error.clone()))
    }

    pub(crate) fn invalid(&self, text: impl std::fmt::Display) -> Error {
        self.dir.error(ErrorKind::InvalidInput, text)
    }

    pub(crate) fn needs_a_queue(&self) -> Error {
        self.invalid("its routing is manual, so the caller must pick the queue")
    }

    #[inline]
    pub(crate) fn is_keyed(&self) -> bool {
        self.file.config.routing == Routing::Key
    }

    /// Whether any key may be appended to any of its queues.
    #[inline]
    pub(crate) fn takes_any_key(&self) -> bool {
        self.queues.len() == 1 || !self.is_keyed()
    }

    /// Whether any queue was split or merged.
    #[inline]
    pub(crate) fn has_lineage(&self) -> bool {
        self.open.len() != self.queues.len()
    }

    #[inline]
    pub(crate) fn index_of(&self, number: u32) -> Option<usize> {
        self.file.nodes.binary_search_by_key(&number, |node| node.number).ok()
    }

    pub(crate) fn find(&self, number: u32) -> Result<usize> {
        let missing = || self.dir.error(ErrorKind::NotFound, format!("it has no queue {number}"));
        self.index_of(number).ok_or_else(missing)
    }

    /// The index of a handle's queue, unless that queue was dropped.
    #[inline]
    pub(crate) fn index_of_log(&self, log: &Log) -> Result<usize> {
        let is_same = |index: &usize| self.file.nodes[*index].queue_id == log.queue_id;
        let index = self.index_of(log.number).filter(is_same);
        index.ok_or_else(|| log.dir.error(ErrorKind::NotFound, "it was dropped"))
    }

    /// The queues without children, in the order of their keys.
    pub(super) fn open_queues(&self) -> impl ExactSizeIterator<Item = &Arc<QueueInner>> {
        self.open.iter().map(|(_, index)| &self.queues[*index])
    }

    /// The `n`th queue without children, counting round robin.
    pub(super) fn nth_open(&self, n: u64) -> usize {
        self.open[(n % self.open.len() as u64) as usize].1
    }

    /// The key's point in the hash space, or 0 where the key does not decide its queue.
    #[inline]
    pub(crate) fn point(&self, key: &[u8]) -> u64 {
        let queues = self.file.config.queues;
        if self.takes_any_key() { 0 } else { routing::point(key, queues, self.initial_range_len) }
    }

    /// Whether a queue owns a point, or owned it until it was split or merged.
    #[inline]
    pub(crate) fn covers(&self, index: usize, point: u64) -> bool {
        self.file.nodes[index].key_range.contains(&point)
    }

    /// Under key routing, the queue without children that owns a point.
    #[inline]
    pub(crate) fn owner(&self, point: u64) -> usize {
        self.open[self.open.partition_point(|(start, _)| *start <= point) - 1].1
    }

    /// Under key routing, the queue without children that owns a key.
    #[inline]
    pub(crate) fn owner_of(&self, key: &[u8]) -> usize {
        match self.has_lineage() {
            true => self.owner(self.point(key)),
            false => routing::origin(key, self.file.config.queues) as usize,
        }
    }

    /// A queue, then the ancestors that owned `point` before it, newest first.
    #[inline]
    pub(super) fn owners(&self, index: usize, point: u64) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(index), move |index| {
            parents(&self.file.nodes[*index]).find(|parent| self.covers(*parent, point))
        })
    }

    /// A queue's parents, their parents, and so on.
    pub(crate) fn ancestors(&self, index: usize) -> BTreeSet<usize> {
        let (mut found, mut left) = (BTreeSet::new(), vec![index]);
        while let Some(index) = left.pop() {
            left.extend(parents(&self.file.nodes[index]).filter(|parent| found.insert(*parent)));
        }
        found
    }

    /// A queue's children, their children, and so on.
    pub(crate) fn descendants(&self, index: usize) -> BTreeSet<usize> {
        let mut found = BTreeSet::new();
        let later = if self.has_children[index] { &self.file.nodes[index..] } else { &[] };
        for node in later {
            if parents(node).any(|parent| parent == index || found.contains(&parent)) {
                found.insert(node.number as usize);
            }
        }
        found
    }

    /// The offset at which a queue's children begin, if it has any.
    pub(crate) fn sealed_at(&self, index: usize) -> Option<u64> {
        let later = if self.has_children[index] { &self.file.nodes[index..] } else { &[] };
        let child = later.iter().find(|node| parents(node).any(|parent| parent == index));
        child.map(|child| child.first_offset)
    }

    pub(crate) fn lineage(&self) -> Vec<QueueLineage> {
        let describe = |node: &QueueNode| {
            let QueueNode { number: queue, first_offset, key_range: hash_range, parents, .. } =
                node.clone();
            QueueLineage { queue, parents, children: Vec::new(), first_offset, hash_range }
        };
        let mut all: Vec<_> = self.file.nodes.iter().map(describe).collect();
        for node in &self.file.nodes {
            parents(node).for_each(|parent| all[parent].children.push(node.number));
        }
        all
    }

    /// Whether an ancestor of a queue still holds messages, which trimming the queue would uncover.
    pub(crate) fn ancestors_hold_messages(&self, index: usize) -> bool {
        self.ancestors(index).into_iter().any(|ancestor| !self.queues[ancestor].is_empty())
    }

    /// The set of related queues whose oldest is `index`, if there is one.
    pub(super) fn related_to_oldest(&self, index: usize) -> Option<&[usize]> {
        let found = self.related.binary_search_by_key(&index, |related| related[0]);
        found.ok().map(|found| &*self.related[found])
    }

    /// The families in one set of related queues: those that may hold messages of the same keys.
    pub(super) fn families_in(&self, related: &[usize]) -> Vec<Vec<Arc<QueueCompactor>>> {
        let families = self.connect_nonempty(related, |index| self.queues[index].has_no_files());
        let compactor = |index: &usize| self.queues[*index].compactor.clone();
        families.iter().map(|family| family.iter().map(compactor).collect()).collect()
    }

    /// The indexes in each family, if the parents that are `empty` are left out.
    pub(super) fn group_by_ancestry(&self, empty: impl Fn(usize) -> bool) -> Vec<Vec<usize>> {
        self.related.iter().flat_map(|related| self.connect_nonempty(related, &empty)).collect()
    }

    fn connect_nonempty(&self, among: &[usize], empty: impl Fn(usize) -> bool) -> Vec<Vec<usize>> {
        connect(&self.file.nodes, among, |index| self.has_children[index] && empty(index))
    }

    /// All of its queues, grouped as they are compacted.
    pub(crate) fn families(&self) -> Vec<Vec<Arc<QueueCompactor>>> {
        self.related.iter().flat_map(|related| self.families_in(related)).collect()
    }
}

fn parents(node: &QueueNode) -> impl Iterator<Item = usize> {
    node.parents.iter().map(|parent| *parent as usize)
}

/// Groups the queues `among` with their ancestors, each group oldest first. A queue that
/// `is_empty_parent` is left out, and connects its children only if it has an ancestor that is not.
fn connect(
    nodes: &[QueueNode],
    among: &[usize],
    is_empty_parent: impl Fn(usize) -> bool,
) -> Vec<Vec<usize>> {
    // A union-find by position in `among`: each points to an older one of its group, or to itself.
    let mut older: Vec<_> = (0..among.len()).collect();
    let oldest = |older: &[usize], mut at: usize| {
        while older[at] != at {
            at = older[at];
        }
        at
    };
    let (mut kept, mut connects) = (Vec::new(), Vec::<bool>::new());
    for (at, index) in among.iter().enumerate() {
        let mut inherits = false;
        for parent in parents(&nodes[*index]).filter_map(|it| among.binary_search(&it).ok()) {
            if connects[parent] {
                let (a, b) = (oldest(&older, at), oldest(&older, parent));
                (older[a.max(b)], inherits) = (a.min(b), true);
            }
        }
        kept.push(!is_empty_parent(*index));
        connects.push(inherits || kept[at]);
    }
    let mut groups = vec![Vec::new(); among.len()];
    for at in (0..among.len()).filter(|at| kept[*at]) {
        groups[oldest(&older, at)].push(among[at]);
    }
    groups.retain(|group| !group.is_empty());
    groups
}
