//! Whether a stored message's time to live has run out.

use super::{Log, Version};
use crate::format::record::Deadline;
use crate::message::Message;
use crate::segment::LogSlice;
use crate::time::{Now, Trust};

impl Version {
    /// Whether the message at `offset` has expired for readers. Its append time is read only if the
    /// clock jumped while its segment was written, so that the deadline alone does not tell.
    pub(crate) fn has_expired(&self, offset: u64, deadline: Deadline, now: &Now) -> bool {
        let slice = LogSlice { all_segments: &self.segments, start: offset, end: offset + 1 };
        let summary = slice.segments().first().map(|segment| segment.summary());
        let times = summary.map_or(0..=u64::MAX, |it| it.first_time..=it.last_time);
        let cutoffs = now.expiry_cutoffs(times, Trust::Visible);
        if deadline.time() <= *cutoffs.start() || deadline.time() > *cutoffs.end() {
            return deadline.time() <= *cutoffs.start();
        }
        // A message whose append time cannot be read has not been shown to have expired.
        let stored = slice.first().ok().flatten();
        stored.is_some_and(|stored| now.time_left(deadline, stored.time, Trust::Visible) <= 0)
    }

    /// Whether `message`, which is from this log, is neither a tombstone nor expired at `now`.
    #[inline]
    pub(crate) fn is_live(&self, message: &Message, now: &Now) -> bool {
        message.record().is_live(|deadline| self.has_expired(message.offset(), deadline, now))
    }
}

/// Whether `message` is neither a tombstone nor expired. The clock is read only for a deadline.
#[inline]
pub(crate) fn is_live(log: &Log, message: &Message) -> bool {
    let has_expired = |it| log.current().has_expired(message.offset(), it, &log.env().now());
    message.record().is_live(has_expired)
}
