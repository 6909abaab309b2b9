//! How a reader's position stands against a queue's log. Groups and consumers share these rules.

use crate::error::{ErrorKind, Result};
use crate::format::checkpoint::StoredPosition;
use crate::log::{self, Log, Position};
use crate::topic::TopicInner;

/// The number of messages from `offset` to the log's end.
pub(crate) fn lag(log: &Log, offset: u64) -> Result<u64> {
    let end = log.offsets()?.end;
    log.with_view(Log::view, |view| view.slice().within(offset.min(end)..end).count())
}

pub(crate) fn check(log: &Log, position: &Position) -> Result<()> {
    log::check_position(log, &log.view()?, position).map(drop)
}

/// Whether a reader at `position` must rebuild.
pub(super) fn is_lost(log: &Log, position: &Position) -> bool {
    check(log, position).is_err_and(|error| error.kind() == ErrorKind::PositionLost)
}

/// Whether `position` is at the end of a queue that has children.
pub(crate) fn is_drained(log: &Log, position: &Position) -> bool {
    log.ends.is_final() && position.offset() == log.ends.committed() && check(log, position).is_ok()
}

/// The position at the log's start for a reader that has read up to `reached`, or `None` if that
/// is lost. Unlike a new reader it knows old values, so it can do without only those tombstones
/// that it has already seen and whose older values are gone.
pub(crate) fn rewound(log: &Log, reached: Position) -> Option<Position> {
    let watermarks = log.current().watermarks;
    let mut start = reached.at(watermarks.log_start);
    start.place.deletes_applied_to =
        reached.place.deletes_applied_to.max(reached.offset()).min(watermarks.deletes_applied_to);
    check(log, &reached).is_ok().then_some(start)
}

/// The first position in a queue for a reader that comes from its ancestors. Any of the queue's
/// tombstones may delete a value that it saw there, so it needs them all.
pub(crate) fn from_ancestors(topic: &TopicInner, queue: u32) -> Position {
    let offset = topic.first_offset(queue);
    let place = StoredPosition { queue, offset, deletes_applied_to: 0, loss_epoch: 0 };
    Position { topic: topic.id(), place }
}
