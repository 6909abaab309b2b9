//! Repeating a leader's splits and merges on a follower.

use super::{Layout, TopicEdit, TopicInner};
use crate::error::{ErrorKind, Result};
use crate::format::catalog::QueueNode;
use crate::format::lineage::{self, LineageEntry};

pub(crate) fn export_lineage(topic: &TopicInner) -> Result<Vec<u8>> {
    let layout = topic.layout()?;
    let describe = |(index, node): (usize, &QueueNode)| {
        let QueueNode { first_offset, key_range, parents, .. } = node.clone();
        let last = || layout.queues[index].replica.end_of_epoch(u32::MAX);
        let last = layout.has_children[index].then(last).transpose()?;
        let sealed_at = last.map(|last| (last.end, last.epoch));
        Ok(LineageEntry { first_offset, key_range, parents, sealed_at })
    };
    // Under manual routing each replica holds the queues that it is assigned.
    let nodes = layout.file.nodes.iter().enumerate().filter(|_| layout.is_keyed());
    Ok(lineage::encode(topic.id(), &nodes.map(describe).collect::<Result<Vec<_>>>()?))
}

pub(crate) fn apply_lineage(topic: &TopicInner, bytes: &[u8]) -> Result<Vec<u32>> {
    let (id, queues) = lineage::decode(bytes)
        .map_err(|cause| cause.to_input_error("lineage").context(&topic.dir.owner))?;
    if id != topic.id() {
        let text = format_args!("the lineage is that of id {id}, and its id is {}", topic.id());
        return Err(topic.dir.error(ErrorKind::InvalidInput, text));
    }
    // Each round applies one split or merge, in its own edit.
    loop {
        let mut edit = TopicEdit::begin(topic)?;
        let (layout, first_child) = (edit.layout.clone(), edit.layout.queues.len());
        check_prefix(&layout, &queues)?;
        let rest = queues.get(first_child..).unwrap_or_default();
        let Some(children) = rest.chunk_by(|a, b| a.parents == b.parents).next() else {
            return Ok(Vec::new());
        };
        let ends = final_ends(&layout, &queues, children).ok_or_else(|| {
            layout.invalid(format_args!("queue {first_child} of the lineage does not fit"))
        })?;
        let queue = |parent: &u32| &layout.queues[*parent as usize];
        let (parents, mut awaited) = (&children[0].parents, Vec::new());
        let checked = parents.iter().zip(ends).try_for_each(|(parent, end)| {
            awaited.extend((!queue(parent).replica.block_if_complete(end)?).then_some(*parent));
            Ok(())
        });
        if checked.is_err() || !awaited.is_empty() {
            parents.iter().for_each(|parent| queue(parent).log.unblock_appends());
            return checked.map(|()| awaited);
        }
        let ranges: Vec<_> = children.iter().map(|child| child.key_range.clone()).collect();
        edit.create_children(parents, &ranges)?;
    }
}

/// Checks that one of the two lineages is a prefix of the other.
fn check_prefix(layout: &Layout, queues: &[LineageEntry]) -> Result<()> {
    if layout.is_keyed() == queues.is_empty() {
        return Err(layout.invalid("the lineage is that of a topic with another routing"));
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
        Err(layout.dir.error(ErrorKind::Diverged, text))
    })
}

/// The end offset and epoch of each parent of `children`. `None` if they do not fit the topic.
fn final_ends(
    layout: &Layout,
    queues: &[LineageEntry],
    children: &[LineageEntry],
) -> Option<Vec<(u64, u32)>> {
    let end = |parent: &u32| {
        let has_children = *layout.has_children.get(*parent as usize)?;
        queues[*parent as usize].sealed_at.filter(|_| !has_children)
    };
    let ends = children[0].parents.iter().map(end).collect::<Option<Vec<_>>>()?;
    let greatest = ends.iter().map(|(end, _)| *end).max()?;
    let mut file = layout.file.clone();
    for (number, child) in (file.nodes.len() as u32..).zip(children) {
        let LineageEntry { first_offset, key_range, parents, .. } = child.clone();
        file.nodes.push(QueueNode { number, queue_id: 0, first_offset, key_range, parents });
    }
    let begins_there = children.iter().all(|child| child.first_offset == greatest);
    (begins_there && file.is_consistent()).then_some(ends)
}
