//! Whether a stored message's time to live has run out.

use super::{Log, Version, retry_after_removals};
use crate::error::Result;
use crate::format::record::Deadline;
use crate::message::Message;
use crate::segment::LogSlice;
use crate::time::{Now, Trust};

impl Version {
    /// Whether the message at `offset` has expired for readers. Its append time is read only if the
    /// clock jumped while its segment was written, so that the deadline alone does not tell.
    pub(crate) fn has_expired(&self, offset: u64, deadline: Deadline, now: &Now) -> Result<bool> {
        let slice = LogSlice::of(&self.segments, offset..offset + 1);
        let summary = slice.segments().first().map(|segment| segment.summary());
        let times = summary.map_or(0..=u64::MAX, |it| it.first_time..=it.last_time);
        let cutoffs = now.expiry_cutoffs(times, Trust::Visible);
        if deadline.time() <= *cutoffs.start() || deadline.time() > *cutoffs.end() {
            return Ok(deadline.time() <= *cutoffs.start());
        }
        Ok(slice.first()?.is_some_and(|it| now.time_left(deadline, it.time, Trust::Visible) <= 0))
    }

    /// Whether `message`, which is from this log, is neither a tombstone nor expired at `now`.
    #[inline]
    pub(crate) fn is_live(&self, message: &Message, now: &Now) -> Result<bool> {
        message.record().is_live(|deadline| self.has_expired(message.offset(), deadline, now))
    }
}

/// Whether `message` is neither a tombstone nor expired. The clock is read only for a deadline.
#[inline]
pub(crate) fn is_live(log: &Log, message: &Message) -> Result<bool> {
    message.record().is_live(|deadline| {
        let (offset, now, current) = (message.offset(), log.env().now(), || Ok(log.current()));
        retry_after_removals(current, |it| it.removals, |it| it.has_expired(offset, deadline, &now))
    })
}
