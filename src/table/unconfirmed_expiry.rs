//! Values that a snapshot left out as expired, by a wall clock that may still be corrected.
//!
//! If the clock goes back they are live again, and no message in the log says so.

use crate::api::{Snapshot, Topic};
use crate::time::Trust;

/// The snapshot's wall time, until that time is confirmed.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct UnconfirmedExpiry(Option<i64>);

impl UnconfirmedExpiry {
    pub(super) fn of(snapshot: &Snapshot) -> Self {
        Self(snapshot.inner.unconfirmed_time())
    }

    pub(super) fn at(time: Option<i64>) -> Self {
        Self(time)
    }

    pub(super) fn time(&self) -> Option<i64> {
        self.0
    }

    /// Whether the clock has gone back so far that some of them may be live.
    pub(super) fn may_be_live(&mut self, topic: &Topic) -> bool {
        let wall = |trust| topic.inner.dir.env.now().trusted_wall(trust);
        self.0.take_if(|time| *time <= wall(Trust::Confirmed));
        self.0.is_some_and(|time| wall(Trust::Visible) < time)
    }
}
