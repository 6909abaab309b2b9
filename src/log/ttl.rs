//! Whether a stored message's time to live has run out.

use super::{Log, Version};
use crate::format::record::Deadline;
use crate::message::Message;
use crate::segment::LogSlice;
use crate::time::{Now, Trust};

impl Version {
    /// Whether reads must pass over the message at `offset`. Only where the clock was wrong at some
    /// time in its segment does this read the message's append time.
    pub(crate) fn has_expired(&self, offset: u64, deadline: Deadline, now: &Now) -> bool {
        let extent = LogSlice { all_segments: &self.segments, start: offset, end: offset + 1 };
        let summary = extent.segments().first().map(|segment| segment.summary());
        let stamps = summary.map_or(0..=u64::MAX, |it| it.first_time..=it.last_time);
        let passed = now.expiry_cutoffs(stamps, Trust::Visible);
        if deadline.time() <= *passed.start() || deadline.time() > *passed.end() {
            return deadline.time() <= *passed.start();
        }
        // A message whose append time cannot be read has not been shown to have expired.
        let stamp = extent.first().ok().flatten();
        stamp.is_some_and(|stamp| now.time_left(deadline, stamp.time, Trust::Visible) <= 0)
    }

    /// Whether one of its messages gives its key a value at `now`.
    #[inline]
    pub(crate) fn is_live(&self, message: &Message, now: &Now) -> bool {
        message.record().is_live(|deadline| self.has_expired(message.offset(), deadline, now))
    }
}

/// Whether one of its messages gives its key a value. The clock is read only for a deadline.
#[inline]
pub(crate) fn is_live(log: &Log, message: &Message) -> bool {
    let has_expired = |it| log.current().has_expired(message.offset(), it, &log.env().now());
    message.record().is_live(has_expired)
}
