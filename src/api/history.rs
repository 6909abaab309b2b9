//! The handle on a key's history.

use super::Topic;
use crate::debug::impl_debug;
use crate::error::Result;
use crate::message::Message;
use crate::topic::{HistoryReader, KeyLog};

/// An iterator over a key's stored messages, newest first, tombstones and expired values included.
/// After an error it yields nothing more.
///
/// It has those that `history.versions` and `history.ms` keep, and any older ones that compaction
/// has yet to remove, between which some may be missing. Like a [`Snapshot`](crate::Snapshot) it is
/// unchanged by what follows, and keeps its files on disk until it ends.
///
/// ```
#[doc = example_setup!(store)]
/// let prices = store.create_topic("prices", TopicConfig::default().history_versions(2))?;
/// for price in ["189.7", "190.1", "191.4"] {
///     prices.put("AAPL", price)?;
/// }
/// prices.compact()?;
/// let kept = prices.history("AAPL")?.collect::<Result<Vec<_>>>()?;
/// assert_eq!(kept.iter().map(Message::offset).collect::<Vec<_>>(), [2, 1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "a history does nothing until it is iterated"]
pub struct History {
    reader: HistoryReader,
    /// Dropped last, so that the pins are released before the store closes.
    topic: Topic,
}

impl History {
    pub(super) fn new(topic: &Topic, log: KeyLog) -> Result<Self> {
        Ok(Self { reader: HistoryReader::new(log)?, topic: topic.clone() })
    }
}

impl Iterator for History {
    type Item = Result<Message>;

    fn next(&mut self) -> Option<Self::Item> {
        self.reader.next()
    }
}

impl_debug!(History, |it| { topic: it.topic.name() });
