//! Positions and checkpoints: saved offsets that can tell when resuming would miss a delete.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Log, Messages, ReadOptions, Version, View, read_in};
use crate::config::TopicId;
use crate::error::{Error, ErrorKind, Result};
use crate::format::checkpoint::{self, StoredPosition};
use crate::format::manifest::{DataLoss, Watermarks};

/// Where a reader resumes in one queue: an offset, and what is needed to tell that resuming there
/// misses no delete. It holds across restarts, compaction and replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub(crate) topic: TopicId,
    pub(crate) place: StoredPosition,
}

impl Position {
    /// The number of its queue.
    pub fn queue(&self) -> u32 {
        self.place.queue
    }

    /// The next offset to read.
    pub fn offset(&self) -> u64 {
        self.place.offset
    }

    /// The same reader's position at another offset of its last read: what to save when only the
    /// messages below `offset` were handled.
    #[must_use]
    pub fn at(self, offset: u64) -> Self {
        Self { place: StoredPosition { offset, ..self.place }, ..self }
    }
}

/// A reader's positions in the queues of one topic, to be kept as bytes.
///
/// ```
#[doc = example_setup!(store)]
/// let topic = store.create_topic("prices", TopicConfig::default())?;
/// let saved = topic.snapshot()?.checkpoint().to_bytes();
/// topic.put("AAPL", "190.1")?;
///
/// let mut position = Checkpoint::from_bytes(&saved)?.get(0).unwrap();
/// let read = topic.queue(0)?.read_from(&mut position, ReadOptions::default())?;
/// assert_eq!((read.len(), position.offset()), (1, 1));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    topic: TopicId,
    places: BTreeMap<u32, StoredPosition>,
}

impl Checkpoint {
    pub(crate) fn empty(topic: TopicId) -> Self {
        Self { topic, places: BTreeMap::new() }
    }

    /// Each of `positions` must belong to `topic`.
    pub(crate) fn of(topic: TopicId, positions: impl Iterator<Item = Position>) -> Self {
        Self { topic, places: positions.map(|it| (it.queue(), it.place)).collect() }
    }

    /// Sets its position in one queue, without checking the position's topic.
    pub(crate) fn put(&mut self, position: Position) {
        self.places.insert(position.queue(), position.place);
    }

    /// The id of the topic that it belongs to.
    pub fn topic_id(&self) -> TopicId {
        self.topic
    }

    /// Its position in one queue.
    pub fn get(&self, queue: u32) -> Option<Position> {
        self.places.get(&queue).map(|place| Position { topic: self.topic, place: *place })
    }

    /// Its positions, in order of queue.
    pub fn positions(&self) -> impl Iterator<Item = Position> {
        self.places.values().map(|place| Position { topic: self.topic, place: *place })
    }

    /// Sets its position in one queue. One from another topic is refused.
    pub fn set(&mut self, position: Position) -> Result<()> {
        if position.topic != self.topic {
            let text = "the position belongs to another topic than the checkpoint";
            return Err(Error::invalid(text));
        }
        self.put(position);
        Ok(())
    }

    /// Merges in the checkpoint of another member of the same group, and keeps the further
    /// position in each queue. One from another topic is refused.
    pub fn combine(&mut self, other: &Self) -> Result<()> {
        if other.topic != self.topic {
            return Err(Error::invalid("the checkpoints belong to different topics"));
        }
        // A position from before a loss of messages is behind any later one, whatever its offset.
        let rank = |place: &StoredPosition| {
            (place.loss_epoch, place.offset, Reverse(place.deletes_applied_to))
        };
        for (queue, theirs) in &other.places {
            let ours = self.places.entry(*queue).or_insert(*theirs);
            *ours = std::cmp::max_by_key(*ours, *theirs, rank);
        }
        Ok(())
    }

    /// Versioned, checksummed bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        checkpoint::encode(self.topic, &self.places.values().copied().collect::<Vec<_>>())
    }

    /// The checkpoint that [`Checkpoint::to_bytes`] made.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (topic, places) =
            checkpoint::decode(bytes).map_err(|error| error.to_input_error("checkpoint"))?;
        Ok(Self { topic, places: places.into_iter().map(|place| (place.queue, place)).collect() })
    }
}

/// A checkpoint of one queue, which is how a single position becomes bytes.
impl From<Position> for Checkpoint {
    fn from(position: Position) -> Self {
        Self::of(position.topic, std::iter::once(position))
    }
}

/// The position of a reader who begins at `offset` of `view`.
pub(crate) fn position_in(log: &Log, view: &View, offset: u64) -> Position {
    let Watermarks { log_start, deletes_applied_to, .. } = view.version.watermarks;
    let loss_epoch = DataLoss::current_epoch(&view.version.manifest.losses);
    let (queue, offset) = (log.number, offset.max(log_start));
    let place = StoredPosition { queue, offset, deletes_applied_to, loss_epoch };
    Position { topic: log.context.id, place }
}

/// Reads at a position, and advances it.
pub(crate) fn read_from(
    log: &Log,
    position: &mut Position,
    options: &ReadOptions<'_>,
) -> Result<Messages> {
    let (read, place) = log.with_view(Log::view, |view| {
        let place = check_position(log, view, position)?;
        Ok((read_in(log, view, place.offset, options)?, place))
    })?;
    position.place = StoredPosition { offset: read.next_offset(), ..place };
    Ok(read)
}

/// Checks that a reader can resume in `view` with no delete missed, and returns its position.
pub(crate) fn check_position(
    log: &Log,
    view: &View,
    position: &Position,
) -> Result<StoredPosition> {
    let (place, watermarks) = (position.place, &view.version.watermarks);
    if position.topic != log.context.id {
        let text = "the position belongs to another topic, or to a deleted one of the same name";
        return Err(log.dir.error(ErrorKind::InvalidInput, text));
    }
    if place.queue != log.number {
        let text = format_args!("the position belongs to queue {}", place.queue);
        return Err(log.dir.error(ErrorKind::InvalidInput, text));
    }
    let loss_epoch = DataLoss::current_epoch(&view.version.manifest.losses);
    let why = if is_past_loss(&view.version, &place) {
        "messages that it may have seen were lost"
    } else if place.offset < watermarks.log_start {
        "retention or a trim has passed it"
    } else if watermarks.tombstones_dropped_to > place.offset.max(place.deletes_applied_to) {
        "a tombstone that it has not seen was dropped"
    } else {
        // A replica that is less compacted can show the reader values that others had removed.
        let deletes_applied_to = place.deletes_applied_to.min(watermarks.deletes_applied_to);
        return Ok(StoredPosition { deletes_applied_to, loss_epoch, ..place });
    };
    let text = format_args!(
        "the position at offset {} is lost, because {why}; rebuild from the beginning",
        place.offset
    );
    Err(log.dir.error(ErrorKind::PositionLost, text))
}

/// Whether messages that a reader at `place` may have seen were lost.
fn is_past_loss(version: &Version, place: &StoredPosition) -> bool {
    let losses = &version.manifest.losses;
    let invalidates = |loss: &DataLoss| loss.epoch > place.loss_epoch && place.offset > loss.from;
    place.loss_epoch > DataLoss::current_epoch(losses) || losses.iter().any(invalidates)
}

/// The offset of a position, provided that the log below `end` still leads up to it.
pub(crate) fn offset_reached(
    log: &Log,
    version: &Version,
    end: u64,
    position: &Position,
) -> Result<u64> {
    let offset = position.offset();
    if is_past_loss(version, &position.place) {
        let text = format_args!("messages before the position at offset {offset} were lost");
        return Err(log.dir.error(ErrorKind::HistoryLost, text));
    }
    super::check_within(log, offset, end).map(|()| offset)
}
