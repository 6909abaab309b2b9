//! Repeating a leader's splits and merges on a follower.

use std::ops::Range;

use super::{Layout, TopicEdit, TopicInner};
use crate::error::{ErrorKind, Result};
use crate::format::OFFSET_LIMIT;
use crate::format::catalog::QueueNode;
use crate::format::lineage::{self, LineageEntry};
use crate::log::Role;
use crate::replication::EpochEnd;

pub(crate) fn export_lineage(topic: &TopicInner) -> Result<Vec<u8>> {
    let layout = topic.layout()?;
    if let Some(log) = layout.logs.iter().find(|log| log.ends.is_vacant()) {
        let text = "it is vacant, so where it ends is not known here";
        return Err(log.dir.error(ErrorKind::InvalidInput, text));
    }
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
        let parents: Vec<_> = children[0].parents.iter().copied().zip(ends).collect();
        let ranges: Vec<_> = children.iter().map(|child| child.key_range.clone()).collect();
        let awaited = repeat(&mut edit, &parents, &ranges, Placeholders::Awaited)?;
        if !awaited.is_empty() {
            return Ok(awaited);
        }
    }
}

pub(crate) fn apply_reshape(topic: &TopicInner, parents: &[(u32, EpochEnd)]) -> Result<Vec<u32>> {
    let (mut edit, mut parents) = (TopicEdit::begin(topic)?, parents.to_vec());
    parents.sort_unstable();
    let ranges = edit.child_ranges(&Vec::from_iter(parents.iter().map(|(number, _)| *number)))?;
    for (number, EpochEnd { end, .. }) in &parents {
        let first = edit.layout.file.nodes[*number as usize].first_offset;
        if !(first..OFFSET_LIMIT).contains(end) {
            let text =
                format_args!("queue {number} begins at offset {first}, and cannot end at {end}");
            return Err(edit.layout.invalid(text));
        }
    }
    repeat(&mut edit, &parents, &ranges, Placeholders::Sealed)
}

/// What becomes of a parent that is empty here, or was never given a role.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Placeholders {
    /// The host copies every queue, so this one needs a role and its messages first.
    Awaited,
    Sealed,
}

/// Repeats one split or merge, or else returns the parents that do not end as they must.
fn repeat(
    edit: &mut TopicEdit<'_>,
    parents: &[(u32, EpochEnd)],
    ranges: &[Range<u64>],
    placeholders: Placeholders,
) -> Result<Vec<u32>> {
    let (layout, mut awaited) = (edit.layout.clone(), Vec::new());
    let queues = || parents.iter().map(|(parent, _)| &layout.queues[*parent as usize]);
    let seals_empty = placeholders == Placeholders::Sealed;
    let roles = if seals_empty { &[Role::Passive, Role::Alone][..] } else { &[Role::Passive] };
    let mut checked = parents.iter().zip(queues()).try_for_each(|((parent, end), queue)| {
        let first = layout.file.nodes[*parent as usize].first_offset;
        let fits = |own: EpochEnd| own == *end || (seals_empty && own.end == first);
        awaited.extend((!queue.replica.block_if_ending(roles, fits)?).then_some(*parent));
        Ok(())
    });
    if checked.is_ok() && awaited.is_empty() {
        // The children of a replicated queue begin passive.
        let mut alone = queues().filter(|queue| queue.log.fencing_token().role == Role::Alone);
        checked = alone.try_for_each(|queue| {
            let last = queue.replica.end_of_epoch(u32::MAX)?;
            queue.replica.set_role(Role::Passive, last.epoch)
        });
    }
    if checked.is_err() || !awaited.is_empty() {
        queues().for_each(|queue| queue.log.unblock_appends());
        return checked.map(|()| awaited);
    }
    let ends: Vec<_> = parents.iter().map(|(parent, last)| (*parent, Some(last.end))).collect();
    edit.create_children(&ends, ranges).map(|_| awaited)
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
) -> Option<Vec<EpochEnd>> {
    let end = |parent: &u32| {
        let has_children = *layout.has_children.get(*parent as usize)?;
        let (end, epoch) = queues[*parent as usize].sealed_at.filter(|_| !has_children)?;
        Some(EpochEnd { epoch, end })
    };
    let ends = children[0].parents.iter().map(end).collect::<Option<Vec<_>>>()?;
    let greatest = ends.iter().map(|last| last.end).max()?;
    let mut file = layout.file.clone();
    for (number, child) in (file.nodes.len() as u32..).zip(children) {
        let LineageEntry { first_offset, key_range, parents, .. } = child.clone();
        file.nodes.push(QueueNode { number, queue_id: 0, first_offset, key_range, parents });
    }
    let begins_there = children.iter().all(|child| child.first_offset == greatest);
    (begins_there && file.is_consistent()).then_some(ends)
}
