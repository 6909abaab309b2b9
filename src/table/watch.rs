//! A watch: a table's current values, a marker, and then every change.

use std::task::Waker;
use std::time::Duration;

use super::read_ahead::ReadAhead;
use super::watch_reader::{Outcome, ScanAhead, WatchReader};
use super::{TableEvent, WatchToken};
use crate::debug::impl_debug;
use crate::error::Result;

/// The current values of a topic's table, then [`TableEvent::CaughtUp`], then every change, with
/// each key's in order across splits and merges. It has no thread.
///
/// A watch that falls behind compaction skips values that were replaced. Keys that go without a
/// tombstone, by retention, a trim or a dropped queue, are reported as removed.
///
/// It fails with [`PositionLost`](crate::ErrorKind::PositionLost) if it has missed a delete; if keys go without a
/// tombstone that it does not know, because they were too many for its
/// [memory](crate::WatchOptions::max_memory_bytes) or it has [resumed](crate::WatchOptions::resume);
/// or if it left out values as expired and the clock turns out to have been ahead. Then discard
/// what it gave, and open another.
///
/// ```
/// # use std::time::Duration;
#[doc = example_setup!(store)]
/// let config = store.create_topic("config", TopicConfig::default())?;
/// config.put("db/host", "alpha")?;
/// let mut watch = config.watch().prefix("db/").open()?;
/// config.delete("db/host")?;
///
/// let mut next = || watch.poll(Duration::from_secs(1));
/// assert!(matches!(next()?, Some(TableEvent::Put(_))));
/// assert!(matches!(next()?, Some(TableEvent::CaughtUp)));
/// assert!(matches!(next()?, Some(TableEvent::Removed { key, .. }) if key == "db/host"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Watch {
    pub(super) reader: WatchReader,
    pub(super) ahead: ReadAhead,
}

impl Watch {
    /// The next event. It waits at most `timeout` on the engine's clock for a change, and gives
    /// `None` if there was none or it was [woken](Self::waker).
    ///
    /// A message shares its bytes with its file: [detach](crate::Message::detach) one that is kept.
    pub fn poll(&mut self, timeout: Duration) -> Result<Option<TableEvent>> {
        if let Some(event) = self.ahead.pop() {
            return event.map(Some);
        }
        let deadline = self.reader.topic().inner.dir.env.deadline(timeout);
        loop {
            let left = deadline.saturating_sub(self.reader.topic().inner.dir.env.clock.elapsed());
            let outcome = self.reader.read(left, ScanAhead::OneValue, &mut self.ahead.steps);
            let event = self.ahead.pop();
            if event.is_some() || outcome == Outcome::Idle {
                return event.transpose();
            }
        }
    }

    /// Where to [resume](crate::WatchOptions::resume) after the last event that was returned. It
    /// also moves past the messages of other keys, so save it now and then while no event comes.
    pub fn token(&self) -> WatchToken {
        self.ahead.token.clone()
    }

    /// A waker for other threads. Waking it makes the poll that is waiting, or else the next that
    /// would wait, return `None` at once.
    pub fn waker(&self) -> Waker {
        self.reader.consumer.waker()
    }
}

impl_debug!(Watch, |it| { topic: it.reader.topic().name() });
