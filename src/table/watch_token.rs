//! The token from which a watch resumes.

use crate::error::{Error, Result};
use crate::format::watch_token::StoredToken;
use crate::log::{Checkpoint, Position};

/// Where a [`Watch`](crate::Watch) [resumes](crate::WatchOptions::resume), to be kept as bytes. It
/// holds across restarts, compaction, splits and merges.
///
/// ```
/// # use std::time::Duration;
#[doc = example_setup!(topic)]
/// topic.put("AAPL", "190.1")?;
/// let mut watch = topic.watch().open()?;
/// while watch.poll(Duration::ZERO)?.is_some() {}
/// let saved = watch.token().to_bytes();
/// topic.delete("AAPL")?;
///
/// let mut watch = topic.watch().resume(WatchToken::from_bytes(&saved)?).open()?;
/// assert!(matches!(watch.poll(Duration::ZERO)?, Some(TableEvent::Removed { .. })));
/// assert!(matches!(watch.poll(Duration::ZERO)?, Some(TableEvent::CaughtUp)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct WatchToken(pub(super) StoredToken);

impl WatchToken {
    /// Versioned, checksummed bytes: about 50, and a few for each further queue.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.encode()
    }

    /// The token that [`WatchToken::to_bytes`] made.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        StoredToken::decode(bytes).map(Self).map_err(|error| error.to_input_error("watch token"))
    }

    /// Narrows it to the queues for which `keep` holds, for a watch of a
    /// [selection](crate::Selection::watch).
    pub fn retain(&mut self, keep: impl Fn(u32) -> bool) {
        self.0.positions.retain(|queue, _| keep(*queue));
        self.0.lowest_held.retain(|queue, _| keep(*queue));
    }

    /// Adds the token of the same watch of other queues. It then resumes a watch of them all.
    ///
    /// ```
    #[doc = example_setup!(store)]
    /// let topic = store.create_topic("prices", TopicConfig::default().queues(2))?;
    /// let mut token = topic.select([0]).watch().open()?.token();
    /// token.combine(&topic.select([1]).watch().open()?.token())?;
    /// assert_eq!(token.to_bytes(), topic.watch().open()?.token().to_bytes());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn combine(&mut self, other: &Self) -> Result<()> {
        let (ours, theirs) = (&mut self.0, &other.0);
        if (ours.topic, ours.filter) != (theirs.topic, theirs.filter) {
            return Err(Error::invalid("the tokens are from watches of different topics or keys"));
        }
        ours.is_partial |= theirs.is_partial;
        ours.unconfirmed_time = ours.unconfirmed_time.max(theirs.unconfirmed_time);
        ours.positions.extend(&theirs.positions);
        ours.lowest_held.extend(&theirs.lowest_held);
        Ok(())
    }

    pub(super) fn checkpoint(&self) -> Checkpoint {
        let StoredToken { topic, positions, .. } = &self.0;
        Checkpoint::of(*topic, positions.values().map(|it| Position { topic: *topic, place: *it }))
    }

    pub(super) fn set_positions(&mut self, checkpoint: &Checkpoint) {
        self.0.positions = checkpoint.positions().map(|it| (it.queue(), it.place)).collect();
    }
}
