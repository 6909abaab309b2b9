//! Repeating a leader's splits and merges on a follower.

use std::ops::Range;

use super::TopicInner;
use super::layout::Layout;
use crate::error::{ErrorKind, Result};
use crate::format::catalog::QueueNode;
use crate::format::lineage::{self, LineageEntry};

impl TopicInner {
    pub(crate) fn export_lineage(&self) -> Result<Vec<u8>> {
        let layout = self.layout()?;
        let describe = |(index, node): (usize, &QueueNode)| {
            let QueueNode { first_offset, key_range: keys, parents, .. } = node.clone();
            let last = || layout.members[index].log.end_of_epoch(u32::MAX);
            let last = layout.sealed[index].then(last).transpose()?;
            let sealed_at = last.map(|last| (last.end, last.epoch));
            Ok(LineageEntry { first_offset, key_range: keys, parents, sealed_at })
        };
        // Under manual routing each replica holds the queues that it is assigned.
        let nodes = layout.file.nodes.iter().enumerate().filter(|_| layout.is_keyed());
        Ok(lineage::encode(self.id(), &nodes.map(describe).collect::<Result<Vec<_>>>()?))
    }

    pub(crate) fn apply_lineage(&self, bytes: &[u8]) -> Result<Vec<u32>> {
        let (id, queues) = lineage::decode(bytes)
            .map_err(|fault| fault.to_input_error("lineage").context(&self.dir.owner))?;
        if id != self.id() {
            let text = format_args!("the lineage is that of id {id}, and its id is {}", self.id());
            return Err(self.refuse(text));
        }
        loop {
            if let Some(awaited) = self.take_step(&queues)? {
                return Ok(awaited);
            }
        }
    }

    /// Makes the next split or merge of `queues`, or else returns the queues that it waits for.
    fn take_step(&self, queues: &[LineageEntry]) -> Result<Option<Vec<u32>>> {
        let (mut doubt, layout) = self.begin_change()?;
        self.check_agrees(&layout, queues)?;
        let rest = queues.get(layout.members.len()..).unwrap_or_default();
        let Some(children) = rest.chunk_by(|a, b| a.parents == b.parents).next() else {
            return Ok(Some(Vec::new()));
        };
        let parents = &children[0].parents;
        let ends = final_ends(&layout, queues, children).ok_or_else(|| {
            self.refuse(format_args!("queue {} of the lineage does not fit", layout.members.len()))
        })?;
        let log = |parent: &u32| &layout.members[*parent as usize].log;
        let mut awaited = Vec::new();
        let checked = parents.iter().zip(ends).try_for_each(|(parent, end)| {
            awaited.extend((!log(parent).seal_if_whole(end)?).then_some(*parent));
            Ok(())
        });
        if checked.is_err() || !awaited.is_empty() {
            parents.iter().for_each(|parent| log(parent).set_sealed(false));
            return checked.map(|()| Some(awaited));
        }
        let ranges: Vec<Range<u64>> =
            children.iter().map(|child| child.key_range.clone()).collect();
        self.succeed(&mut doubt, &layout, parents, &ranges).map(|_| None)
    }

    /// Checks that one of the two lineages is the beginning of the other.
    fn check_agrees(&self, layout: &Layout, queues: &[LineageEntry]) -> Result<()> {
        if layout.is_keyed() == queues.is_empty() {
            return Err(self.refuse("the lineage is that of a topic with another routing"));
        }
        let differs = |(node, queue): &(&QueueNode, &LineageEntry)| {
            (node.first_offset, &node.key_range, &node.parents)
                != (queue.first_offset, &queue.key_range, &queue.parents)
        };
        layout.file.nodes.iter().zip(queues).find(differs).map_or(Ok(()), |(node, _)| {
            let text = format_args!(
                "its queue {} is not the lineage's; delete the topic here and copy it afresh",
                node.number
            );
            Err(self.dir.error(ErrorKind::Diverged, text))
        })
    }
}

/// How each parent of `children` ends, if making them leaves the topic sound.
fn final_ends(
    layout: &Layout,
    queues: &[LineageEntry],
    children: &[LineageEntry],
) -> Option<Vec<(u64, u32)>> {
    let end = |parent: &u32| {
        let sealed = *layout.sealed.get(*parent as usize)?;
        queues[*parent as usize].sealed_at.filter(|_| !sealed)
    };
    let ends = children[0].parents.iter().map(end).collect::<Option<Vec<_>>>()?;
    let greatest = ends.iter().map(|(end, _)| *end).max()?;
    let mut file = layout.file.clone();
    for (number, child) in (file.nodes.len() as u32..).zip(children) {
        let LineageEntry { first_offset, key_range: keys, parents, .. } = child.clone();
        file.nodes.push(QueueNode { number, queue_id: 0, first_offset, key_range: keys, parents });
    }
    let begins_there = children.iter().all(|child| child.first_offset == greatest);
    (begins_there && file.is_consistent()).then_some(ends)
}
