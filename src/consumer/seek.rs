//! Places to begin at.

use super::tree::Node;
use crate::api::Queue;
use crate::error::{ErrorKind, Result};
use crate::group::position::{from_ancestors, rewound};
use crate::queue::Position;

/// A place in a queue. A reader that is put there begins anew, so it is not told of deletes that
/// it missed before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Seek {
    /// Its first message.
    #[default]
    Earliest,
    /// Its end.
    Latest,
    /// This offset, or the next survivor. One beyond the end is an error.
    Offset(u64),
    /// Its first message with at least this timestamp, in milliseconds since 1970, or else its end.
    Time(i64),
}

impl Seek {
    pub(super) fn position_in(self, queue: &Queue) -> Result<Position> {
        let end = queue.offsets()?.end;
        queue.position(match self {
            Self::Earliest => 0,
            Self::Latest => end,
            Self::Offset(offset) => offset,
            Self::Time(time) => queue.offset_for_time(time)?.unwrap_or(end),
        })
    }

    /// Where a reader begins whose group began at `begun` before, and has committed nothing there.
    /// It may hold values from then, so it is not a new reader, and the end is no further than it was.
    pub(super) fn position_after(self, begun: Position, queue: &Queue) -> Result<Position> {
        let Some(start) = rewound(queue.log(), begun) else { return Ok(begun) };
        let offset = self.position_in(queue)?.offset();
        Ok(start.at(if self == Self::Latest { offset.min(begun.offset()) } else { offset }))
    }

    /// Refuses to pass any message of a queue that waits for an ancestor.
    pub(super) fn check_not_ahead(self, queue: &Queue) -> Result<()> {
        if self == Self::Earliest || self.position_in(queue)?.offset() <= queue.earliest()? {
            return Ok(());
        }
        let text = "it cannot move ahead while its ancestors are unfinished; move them to their \
                    ends first";
        Err(queue.log().dir.error(ErrorKind::InvalidInput, text))
    }
}

impl Node {
    /// Where a reader begins in a queue that was made while it read the topic.
    ///
    /// It may have seen values in the ancestors that any tombstone of a child deletes, so it can
    /// do without none of them, however clean the child has become since.
    pub(super) fn unseen(&self) -> Position {
        // A queue that will not open says so when it is read.
        let fresh = self.queue.position(0).ok().filter(|_| self.lineage.parents.is_empty());
        fresh.unwrap_or_else(|| from_ancestors(&self.queue.topic.inner, self.lineage.queue))
    }
}
