//! Targets of a seek, and the positions that they resolve to.

use super::lineage::LineageNode;
use crate::api::Queue;
use crate::error::{ErrorKind, Result};
use crate::group::position::{from_ancestors, rewound};
use crate::log::Position;

/// Where to start reading a queue. A reader that is moved there counts as new, so it is not told of
/// deletes that it missed before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Seek {
    /// Its first message.
    #[default]
    Earliest,
    /// Its end, or the first message of a transaction that is undecided.
    Latest,
    /// This offset, or the next one that compaction has kept. An offset beyond the end is an error.
    Offset(u64),
    /// Its first message with at least this timestamp, in milliseconds since 1970, or else its end.
    Time(i64),
}

impl Seek {
    pub(super) fn position_in(self, queue: &Queue) -> Result<Position> {
        let end = queue.offsets()?.last_stable;
        queue.position(match self {
            Self::Earliest => 0,
            Self::Latest => end,
            Self::Offset(offset) => offset,
            Self::Time(time) => queue.offset_for_time(time)?.unwrap_or(end).min(end),
        })
    }

    /// The position for a reader whose group started at `earlier` and has committed nothing. It may
    /// know values from then, so it is not a new reader, and `Latest` is no further than `earlier`.
    pub(super) fn position_after(self, earlier: Position, queue: &Queue) -> Result<Position> {
        let Some(start) = rewound(queue.log(), earlier) else { return Ok(earlier) };
        let offset = self.position_in(queue)?.offset();
        Ok(start.at(if self == Self::Latest { offset.min(earlier.offset()) } else { offset }))
    }

    /// For a queue that waits for an ancestor, refuses a seek that would skip any message.
    pub(super) fn check_not_ahead(self, queue: &Queue) -> Result<()> {
        if self == Self::Earliest || self.position_in(queue)?.offset() <= queue.earliest()? {
            return Ok(());
        }
        let text = "it cannot move ahead while its ancestors are unfinished; move them to their \
                    ends first";
        Err(queue.log().dir.error(ErrorKind::InvalidInput, text))
    }
}

impl LineageNode {
    /// Where a reader starts in a queue that was created while it was reading the topic.
    pub(super) fn first_position(&self) -> Position {
        // A queue that will not open says so when it is read.
        let fresh = self.queue.position(0).ok().filter(|_| self.lineage.parents.is_empty());
        fresh.unwrap_or_else(|| from_ancestors(&self.queue.topic.inner, self.lineage.queue))
    }
}
