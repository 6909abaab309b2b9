//! The token from which a watch resumes.

use crate::error::Result;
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

    pub(super) fn checkpoint(&self) -> Checkpoint {
        let StoredToken { topic, positions, .. } = &self.0;
        Checkpoint::of(*topic, positions.values().map(|it| Position { topic: *topic, place: *it }))
    }

    pub(super) fn set_positions(&mut self, checkpoint: &Checkpoint) {
        self.0.positions = checkpoint.positions().map(|it| (it.queue(), it.place)).collect();
    }
}
