//! Values that a snapshot left out as expired, by a clock that may yet be put back.
//!
//! They then count again, and no message says so.

use crate::api::{Snapshot, Topic};
use crate::time::Trust;

/// It holds the snapshot's wall time, until that is proven to have come.
#[derive(Default)]
pub(super) struct Hidden(Option<i64>);

impl Hidden {
    pub(super) fn by(snapshot: &Snapshot) -> Self {
        Self(snapshot.inner.unproven_time())
    }

    /// Whether the clock has gone back so far that some of them may be live.
    pub(super) fn may_be_live(&mut self, topic: &Topic) -> bool {
        let wall = |belief| topic.inner.dir.env.now().trusted_wall(belief);
        self.0.take_if(|time| *time <= wall(Trust::Confirmed));
        self.0.is_some_and(|time| wall(Trust::Visible) < time)
    }
}
