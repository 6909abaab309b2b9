//! Where in a queue the next deadlines lie, so that expiry reads only what is new or due.

use std::collections::HashMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;

use crate::error::Result;
use crate::format::batch::BatchEntry;
use crate::log::Log;
use crate::segment::{BatchPos, LogSlice, Segment, SegmentCursor};
use crate::sync::Ordering::SeqCst;
use crate::sync::{Mutex, rank};
use crate::time::{Now, Trust};

const NEVER: i64 = i64::MAX;

type Visit<'a> = &'a mut dyn FnMut(BatchEntry<'_>) -> Result<()>;

/// It is only in memory, and is rebuilt after a restart.
#[derive(Default)]
pub(crate) struct ExpiryIndex {
    deadlines: Mutex<Deadlines, rank::Expiry>,
    /// The topic's count of truncations when `deadlines` were begun, or `None` while there are none.
    /// A later truncation may have dropped tombstones that were written for them.
    truncations: AtomicCell<Option<u64>>,
}

/// Its times are append times, which hold for as long as the timeline stays the same.
#[derive(Default)]
struct Deadlines {
    made_at: Option<Now>,
    /// By the segment's salt, which a rewrite changes.
    segments: HashMap<u64, Parts>,
}

/// One segment's parts that still have deadlines to come, and its last.
#[derive(Default)]
struct Parts {
    parts: Vec<Part>,
    /// The first deadline in any of them.
    next: i64,
}

#[derive(Clone)]
struct Part {
    offsets: Range<u64>,
    bytes: u64,
    /// Its deadlines up to this time were handled, or had not been appended by then.
    handled: i64,
    /// None of the others comes before this.
    next: i64,
}

impl ExpiryIndex {
    /// Calls `visit` with each message that has expired since the last call, and returns how long
    /// until the next one does. After an error it may visit some again.
    pub(crate) fn for_each_due(&self, log: &Log, visit: Visit<'_>) -> Result<Duration> {
        let (mut deadlines, truncations) =
            (self.deadlines.lock(), log.context.truncations.load(SeqCst));
        let expires = log.current().segments.iter().any(|it| it.summary().min_expiry.is_some());
        if self.truncations.swap(expires.then_some(truncations)) != Some(truncations) || !expires {
            *deadlines = Deadlines::default();
        }
        if !expires {
            return Ok(Duration::MAX);
        }
        // The time is read after the view, so that it knows the period of every message.
        log.with_view(Log::view, |view| deadlines.update(view.slice(), &log.env().now(), visit))?;
        let next =
            deadlines.segments.values().map(|parts| parts.next).min().filter(|it| *it != NEVER);
        let left = |next: i64| next.saturating_sub_unsigned(log.env().time.current()).max(0) as u64;
        Ok(next.map_or(Duration::MAX, |next| Duration::from_millis(left(next))))
    }

    /// Whether a truncation in the topic calls for another look at deadlines that were handled.
    pub(crate) fn is_outdated(&self, log: &Log) -> bool {
        self.truncations.load().is_some_and(|seen| seen != log.context.truncations.load(SeqCst))
    }
}

impl Deadlines {
    fn update(&mut self, slice: LogSlice<'_>, now: &Now, visit: Visit<'_>) -> Result<()> {
        if !self.made_at.replace(now.clone()).is_some_and(|it| now.has_same_timeline(&it)) {
            self.segments.clear();
        }
        let expiring = |segment: &&Arc<Segment>| segment.summary().min_expiry.is_some();
        let segments: Vec<_> = slice.segments().iter().filter(expiring).collect();
        let mut known = std::mem::take(&mut self.segments);
        self.segments = segments.iter().filter_map(|it| known.remove_entry(&it.salt)).collect();
        for segment in segments {
            let parts = self.segments.entry(segment.salt).or_default();
            let slice = LogSlice { all_segments: std::slice::from_ref(segment), ..slice };
            parts.revisit(slice, now, visit)?;
            parts.extend(slice, now, visit)?;
        }
        Ok(())
    }
}

impl Parts {
    fn revisit(&mut self, extent: LogSlice<'_>, now: &Now, visit: Visit<'_>) -> Result<()> {
        let time = now.append_time() as i64;
        if self.next > time {
            return Ok(());
        }
        for part in self.parts.iter_mut().filter(|part| part.next <= time) {
            let (extent, mut next) = (extent.within(part.offsets.clone()), NEVER);
            extent.for_each_batch(|cursor, place| {
                next = next.min(visit_batch(cursor, place, extent, part.handled, now, visit)?);
                Ok(ControlFlow::<()>::Continue(()))
            })?;
            (part.handled, part.next) = (time, next);
        }
        let end = self.end();
        self.parts.retain(|part| part.next != NEVER || part.offsets.end == end);
        self.next = self.parts.iter().map(|part| part.next).min().unwrap_or(NEVER);
        Ok(())
    }

    /// Takes in what was appended since the last call.
    fn extend(&mut self, extent: LogSlice<'_>, now: &Now, visit: Visit<'_>) -> Result<()> {
        let (extent, time) = (extent.starting_at(self.end()), now.append_time() as i64);
        let added = extent.for_each_batch(|cursor, place| {
            let (start, end) = (self.end(), place.header.end().min(extent.end));
            let (bytes, next) =
                (place.header.len(), visit_batch(cursor, place, extent, i64::MIN, now, visit)?);
            match self
                .parts
                .last_mut()
                .filter(|last| last.bytes < cursor.segment.dir().env.tuning.expiry_chunk_bytes)
            {
                Some(last) => {
                    (last.offsets.end, last.bytes) = (end, last.bytes + bytes);
                    (last.handled, last.next) = (time, last.next.min(next));
                }
                None => self.parts.push(Part { offsets: start..end, bytes, handled: time, next }),
            }
            self.next = self.next.min(next);
            Ok(ControlFlow::<()>::Continue(()))
        });
        added.map(drop)
    }

    fn end(&self) -> u64 {
        self.parts.last().map_or(0, |last| last.offsets.end)
    }
}

/// Shows `visit` the messages of a batch that have expired since `handled`, and returns a time
/// before which no other does.
fn visit_batch(
    cursor: &mut SegmentCursor<'_>,
    place: BatchPos,
    extent: LogSlice<'_>,
    handled: i64,
    now: &Now,
    visit: Visit<'_>,
) -> Result<i64> {
    let (header, time) = (place.header, now.append_time() as i64);
    let Some(first) = header.min_expiry else { return Ok(NEVER) };
    let passed = *now.expiry_cutoffs(header.time..=header.last_time(), Trust::Confirmed).end();
    if first > passed {
        return Ok(time.saturating_add(first.saturating_sub(passed)));
    }
    let (batch, mut due, mut next) = (cursor.read_batch(place)?, Vec::new(), NEVER);
    batch.for_each_entry(|entry| {
        let deadline = entry.record.deadline().filter(|_| extent.contains(entry.offset));
        let Some(deadline) = deadline else { return };
        match now.time_left(deadline, entry.time, Trust::Confirmed) {
            left @ 1.. => next = next.min(time.saturating_add(left)),
            left if handled == i64::MIN || time.saturating_add(left) > handled => due.push(entry),
            _ => {}
        }
    })?;
    due.into_iter().try_for_each(visit).map(|()| next)
}
