//! A topic's queues at one moment, and who owns which keys.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::routing;
use crate::compaction::Member;
use crate::config::Routing;
use crate::error::Error;
use crate::format::catalog::TopicFile;

/// Queues are named by their places in the list of nodes. Under key routing that is their number.
pub(crate) struct Layout {
    pub file: TopicFile,
    pub members: Vec<Arc<Member>>,
    pub sealed: Vec<bool>,
    /// The open queues, with the first point that each owns, in order of those points.
    open: Vec<(u64, usize)>,
    share: u64,
    /// Why the topic cannot be used any more.
    pub fault: Option<Error>,
}

impl Layout {
    pub(super) fn new(file: TopicFile, members: Vec<Arc<Member>>) -> Self {
        let mut sealed = vec![false; members.len()];
        file.nodes
            .iter()
            .flat_map(|node| &node.parents)
            .for_each(|parent| sealed[*parent as usize] = true);
        let open = file.nodes.iter().enumerate().filter(|(index, _)| !sealed[*index]);
        let mut open: Vec<_> = open.map(|(index, node)| (node.key_range.start, index)).collect();
        open.sort_unstable();
        Self { share: file.initial_range_len(), file, members, sealed, open, fault: None }
    }

    pub(super) fn ended(file: TopicFile, why: Error) -> Self {
        Self { fault: Some(why), ..Self::new(TopicFile { nodes: Vec::new(), ..file }, Vec::new()) }
    }

    /// Tells the sealed queues that they have children.
    pub(super) fn finish_parents(&self) {
        let parents = self
            .members
            .iter()
            .zip(&self.sealed)
            .filter(|(member, sealed)| **sealed && !member.log.has_children());
        parents.for_each(|(member, _)| member.log.finish());
    }

    #[inline]
    pub(crate) fn is_keyed(&self) -> bool {
        self.file.config.routing == Routing::Key
    }

    /// Whether any queue was split or merged.
    #[inline]
    pub(super) fn has_lineage(&self) -> bool {
        self.open.len() != self.members.len()
    }

    #[inline]
    pub(crate) fn index_of(&self, number: u32) -> Option<usize> {
        self.file.nodes.binary_search_by_key(&number, |node| node.number).ok()
    }

    pub(super) fn open_count(&self) -> usize {
        self.open.len()
    }

    /// The open queues, in the order of their keys.
    pub(super) fn open_members(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.open.iter().map(|(_, index)| &self.members[*index])
    }

    /// The `turn`th open queue, counting round.
    pub(super) fn nth_open(&self, turn: u64) -> usize {
        self.open[(turn % self.open.len() as u64) as usize].1
    }

    /// The key's point in the hash space, or 0 where the key does not decide its queue.
    #[inline]
    pub(crate) fn point(&self, key: &[u8]) -> u64 {
        if self.members.len() == 1 || !self.is_keyed() {
            0
        } else {
            routing::point(key, self.file.config.queues, self.share)
        }
    }

    /// Under key routing, the open queue that owns a point.
    #[inline]
    pub(crate) fn owner(&self, point: u64) -> usize {
        self.open[self.open.partition_point(|(start, _)| *start <= point) - 1].1
    }

    /// A queue, then the ancestors that owned `point` before it, newest first.
    #[inline]
    pub(super) fn line(&self, index: usize, point: u64) -> impl Iterator<Item = usize> {
        let nodes = &self.file.nodes;
        std::iter::successors(Some(index), move |index| {
            nodes[*index]
                .parents
                .iter()
                .map(|parent| *parent as usize)
                .find(|parent| nodes[*parent].key_range.contains(&point))
        })
    }

    /// The queues that a queue was made from, at any remove.
    pub(crate) fn ancestors(&self, index: usize) -> BTreeSet<usize> {
        let (mut found, mut left) = (BTreeSet::new(), vec![index]);
        while let Some(index) = left.pop() {
            let parents = self.file.nodes[index].parents.iter().map(|parent| *parent as usize);
            left.extend(parents.filter(|parent| found.insert(*parent)));
        }
        found
    }

    /// The queues that were made from a queue, at any remove.
    pub(crate) fn descendants(&self, index: usize) -> BTreeSet<usize> {
        let mut found = BTreeSet::new();
        let later = if self.sealed[index] { &self.file.nodes[index..] } else { &[] };
        for node in later {
            let mut parents = node.parents.iter().map(|parent| *parent as usize);
            if parents.any(|parent| parent == index || found.contains(&parent)) {
                found.insert(node.number as usize);
            }
        }
        found
    }

    /// For each queue, whether any ancestor of it is not `bare`.
    pub(super) fn inherits(&self, bare: impl Fn(usize) -> bool) -> Vec<bool> {
        let (mut inherits, mut carries) = (Vec::new(), Vec::new());
        for (index, node) in self.file.nodes.iter().enumerate() {
            inherits.push(node.parents.iter().any(|parent| carries[*parent as usize]));
            carries.push(self.sealed[index] && (inherits[index] || !bare(index)));
        }
        inherits
    }

    /// The groups of queues that may hold messages of the same keys, each oldest first.
    pub(super) fn families(&self, bare: impl Fn(usize) -> bool) -> Vec<Vec<usize>> {
        let bare: Vec<_> =
            (0..self.members.len()).map(|index| self.sealed[index] && bare(index)).collect();
        let inherits = self.inherits(|index| bare[index]);
        // Each queue points to a lower one of its family, or to itself if it is the lowest.
        let mut lower: Vec<_> = (0..self.members.len()).collect();
        let lowest = |lower: &[usize], mut index: usize| {
            while lower[index] != index {
                index = lower[index];
            }
            index
        };
        for (index, node) in self.file.nodes.iter().enumerate() {
            for parent in node
                .parents
                .iter()
                .map(|parent| *parent as usize)
                .filter(|parent| inherits[*parent] || !bare[*parent])
            {
                let (a, b) = (lowest(&lower, index), lowest(&lower, parent));
                lower[a.max(b)] = a.min(b);
            }
        }
        let mut families = vec![Vec::new(); lower.len()];
        (0..lower.len())
            .filter(|index| !bare[*index])
            .for_each(|index| families[lowest(&lower, index)].push(index));
        families.retain(|family| !family.is_empty());
        families
    }

    /// The families as the files now stand.
    pub(super) fn current_families(&self) -> Vec<Vec<Arc<Member>>> {
        let members = |family: Vec<usize>| {
            family.into_iter().map(|index| self.members[index].clone()).collect()
        };
        self.families(|index| self.members[index].log.is_bare()).into_iter().map(members).collect()
    }
}
