//! Resuming a watch: whether its token still holds, and what its client has.

use std::collections::BTreeSet;

use super::WatchToken;
use super::event_filter::{EventFilter, KeySelector};
use super::watch_reader::position_lost;
use crate::api::Topic;
use crate::config::Routing;
use crate::error::{ErrorKind, Result};
use crate::log::{self, Checkpoint, Log, ReadOptions};

const AHEAD: &str = "the watch token is ahead of the topic";

/// Checks that the token is from a watch of this topic with this filter.
pub(super) fn check_origin(topic: &Topic, token: &WatchToken, filter: &EventFilter) -> Result<()> {
    if token.0.filter != filter.hash() {
        let text = "the watch token is from a watch with another key, prefix or tag";
        return Err(topic.inner.dir.error(ErrorKind::InvalidInput, text));
    }
    if token.0.topic != topic.id() {
        let why = "the watch token belongs to another topic, or to a deleted one of the same name";
        return Err(position_lost(topic, why));
    }
    Ok(())
}

/// Checks that a reader can go on from each position, as its first read there would.
pub(super) fn check_positions(topic: &Topic, positions: &Checkpoint) -> Result<()> {
    for position in positions.positions() {
        let queue = match topic.queue(position.queue()) {
            Ok(queue) => queue,
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            // The queue was dropped, which matters only if the client holds keys from it.
            Err(_) if topic.config().routing == Routing::Manual => continue,
            Err(_) => return Err(position_lost(topic, AHEAD)),
        };
        let log = queue.log();
        let end = log.with_view(Log::view, |view| {
            log::check_position(log, view, &position).map(|_| view.end)
        })?;
        if position.offset() > end {
            return Err(position_lost(topic, AHEAD));
        }
    }
    Ok(())
}

/// Checks that a snapshot which ends at `ends` has no older values than the client may hold.
pub(super) fn check_snapshot(topic: &Topic, token: &WatchToken, ends: &Checkpoint) -> Result<()> {
    let reached = |queue| token.0.positions.get(&queue).map_or(0, |it| it.offset);
    if ends.positions().any(|end| end.offset() < reached(end.queue())) {
        return Err(position_lost(topic, AHEAD));
    }
    Ok(())
}

/// Tells the filter what the client holds. True if that took reading the log.
///
/// A watch needs the keys to name those whose tag changes and those that retention removes. Any
/// other does without, so that resuming costs only what has changed.
pub(super) fn restore_keys(
    topic: &Topic,
    token: &WatchToken,
    filter: &mut EventFilter,
) -> Result<bool> {
    let held = &token.0.lowest_held;
    if let KeySelector::One(key) = &filter.keys {
        held.iter().for_each(|(queue, offset)| filter.delivered.insert(key, (*queue, *offset)));
        return Ok(false);
    }
    let needs_keys = filter.tag.is_some() || topic.config().cleanup_policy.deletes();
    let recalls = needs_keys && !held.is_empty();
    if recalls {
        recall_keys(topic, token, filter)?;
    }
    filter.delivered.insert_unnamed(held);
    Ok(recalls)
}

/// Passes what the client was given through the filter again. A scan would not do, since it leaves
/// out values that have expired and have no tombstone yet.
fn recall_keys(topic: &Topic, token: &WatchToken, filter: &mut EventFilter) -> Result<()> {
    let children: BTreeSet<_> = topic.lineage()?.into_iter().flat_map(|it| it.children).collect();
    for queue in topic.queues()? {
        let Some(position) = token.0.positions.get(&queue.number()) else { continue };
        let lowest = token.0.lowest_held.get(&queue.number()).copied();
        // Any of a child's messages may replace a value in an ancestor.
        let is_child = children.contains(&queue.number());
        let mut offset = if is_child { 0 } else { lowest.unwrap_or(position.offset) };
        let mut options = ReadOptions::default();
        options.below = position.offset;
        while offset < position.offset && !filter.delivered.is_forgotten() {
            let read = queue.read(offset, options)?;
            read.iter().for_each(|message| _ = filter.event_for(message));
            offset = if read.is_caught_up() { position.offset } else { read.next_offset() };
        }
    }
    Ok(())
}
