//! Where in a queue the next TTL deadlines are, so that expiry reads only what is new or due.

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

const NO_DEADLINE: i64 = i64::MAX;

type Visit<'a> = &'a mut dyn FnMut(BatchEntry<'_>) -> Result<()>;

/// It is only in memory, and is rebuilt after a restart.
#[derive(Default)]
pub(crate) struct ExpiryIndex {
    deadlines: Mutex<Deadlines, rank::Expiry>,
    /// The topic's count of truncations when `deadlines` was last reset. `None` while it is empty.
    /// A later truncation may have dropped tombstones that were written for them.
    truncations: AtomicCell<Option<u64>>,
}

/// All times in it are append times, so it is valid only while the timeline stays the same.
#[derive(Default)]
struct Deadlines {
    updated_at: Option<Now>,
    /// By the segment's salt, which a rewrite changes.
    segments: HashMap<u64, SegmentDeadlines>,
}

/// The chunks of one segment that still have future deadlines, and always its last chunk.
#[derive(Default)]
struct SegmentDeadlines {
    chunks: Vec<DeadlineChunk>,
    /// The first deadline in any of them.
    next: i64,
}

struct DeadlineChunk {
    offsets: Range<u64>,
    bytes: u64,
    /// Its deadlines up to this time were handled, or had not been appended by then.
    handled: i64,
    /// A lower bound on its other deadlines.
    next: i64,
}

impl ExpiryIndex {
    /// Calls `visit` with each message that has expired since the last call, and returns how long
    /// until the next one does. After an error it may visit some again.
    pub(crate) fn for_each_due(&self, log: &Log, visit: Visit<'_>) -> Result<Duration> {
        let mut deadlines = self.deadlines.lock();
        let truncations = log.context.truncations.load(SeqCst);
        let expires = log.current().segments.iter().any(|it| it.summary().min_expiry.is_some());
        if self.truncations.swap(expires.then_some(truncations)) != Some(truncations) || !expires {
            *deadlines = Deadlines::default();
        }
        if !expires {
            return Ok(Duration::MAX);
        }
        // The time is read after the view, so that its timeline covers every message.
        log.with_view(Log::view, |view| {
            deadlines.update(view.slice().within(0..view.last_stable()), &log.env().now(), visit)
        })?;
        let next =
            deadlines.segments.values().map(|segment| segment.next).fold(NO_DEADLINE, i64::min);
        let left_ms = next.saturating_sub_unsigned(log.env().time.current()).max(0) as u64;
        Ok(if next == NO_DEADLINE { Duration::MAX } else { Duration::from_millis(left_ms) })
    }

    /// Whether a truncation in the topic means that handled deadlines must be visited again.
    pub(crate) fn is_outdated(&self, log: &Log) -> bool {
        self.truncations.load().is_some_and(|seen| seen != log.context.truncations.load(SeqCst))
    }
}

impl Deadlines {
    fn update(&mut self, slice: LogSlice<'_>, now: &Now, visit: Visit<'_>) -> Result<()> {
        if !self.updated_at.replace(now.clone()).is_some_and(|it| now.has_same_timeline(&it)) {
            self.segments.clear();
        }
        let expiring = |segment: &&Arc<Segment>| segment.summary().min_expiry.is_some();
        let segments: Vec<_> = slice.segments().iter().filter(expiring).collect();
        let mut known = std::mem::take(&mut self.segments);
        self.segments = segments.iter().filter_map(|it| known.remove_entry(&it.salt)).collect();
        for segment in segments {
            let chunks = self.segments.entry(segment.salt).or_default();
            let slice = LogSlice { all_segments: std::slice::from_ref(segment), ..slice };
            chunks.visit_due(slice, now, visit)?;
            chunks.extend(slice, now, visit)?;
        }
        Ok(())
    }
}

impl SegmentDeadlines {
    /// Reads the chunks with a deadline that has passed.
    fn visit_due(&mut self, slice: LogSlice<'_>, now: &Now, visit: Visit<'_>) -> Result<()> {
        let time = now.append_time() as i64;
        if self.next > time {
            return Ok(());
        }
        for chunk in self.chunks.iter_mut().filter(|chunk| chunk.next <= time) {
            let (slice, mut next) = (slice.within(chunk.offsets.clone()), NO_DEADLINE);
            slice.for_each_batch(|cursor, pos| {
                next = next.min(visit_batch(cursor, pos, slice, chunk.handled, now, visit)?);
                Ok(ControlFlow::<()>::Continue(()))
            })?;
            (chunk.handled, chunk.next) = (time, next);
        }
        let end = self.end();
        self.chunks.retain(|chunk| chunk.next != NO_DEADLINE || chunk.offsets.end == end);
        self.next = self.chunks.iter().map(|chunk| chunk.next).min().unwrap_or(NO_DEADLINE);
        Ok(())
    }

    /// Indexes what was appended since the last call.
    fn extend(&mut self, slice: LogSlice<'_>, now: &Now, visit: Visit<'_>) -> Result<()> {
        let (slice, time) = (slice.starting_at(self.end()), now.append_time() as i64);
        let added = slice.for_each_batch(|cursor, pos| {
            let offsets = self.end()..pos.header.end().min(slice.end);
            let next = visit_batch(cursor, pos, slice, i64::MIN, now, visit)?;
            let bytes = pos.header.len();
            let max_bytes = cursor.segment.dir().env.tuning.expiry_chunk_bytes;
            match self.chunks.last_mut().filter(|last| last.bytes < max_bytes) {
                Some(last) => {
                    (last.offsets.end, last.bytes) = (offsets.end, last.bytes + bytes);
                    (last.handled, last.next) = (time, last.next.min(next));
                }
                None => self.chunks.push(DeadlineChunk { offsets, bytes, handled: time, next }),
            }
            self.next = self.next.min(next);
            Ok(ControlFlow::<()>::Continue(()))
        });
        added.map(drop)
    }

    fn end(&self) -> u64 {
        self.chunks.last().map_or(0, |last| last.offsets.end)
    }
}

/// Calls `visit` with the messages of a batch that have expired since `handled`. Returns a lower
/// bound on the deadlines of the others.
fn visit_batch(
    cursor: &mut SegmentCursor<'_>,
    pos: BatchPos,
    slice: LogSlice<'_>,
    handled: i64,
    now: &Now,
    visit: Visit<'_>,
) -> Result<i64> {
    let (header, time) = (pos.header, now.append_time() as i64);
    let Some(first) = header.min_expiry else { return Ok(NO_DEADLINE) };
    let passed = *now.expiry_cutoffs(header.time..=header.last_time(), Trust::Confirmed).end();
    if first > passed {
        return Ok(time.saturating_add(first.saturating_sub(passed)));
    }
    let (batch, mut due, mut next) = (cursor.read_batch(pos)?, Vec::new(), NO_DEADLINE);
    batch.for_each_entry(|entry| {
        let deadline = entry.record.deadline().filter(|_| slice.contains(entry.offset));
        let Some(deadline) = deadline else { return };
        match now.time_left(deadline, entry.time, Trust::Confirmed) {
            left @ 1.. => next = next.min(time.saturating_add(left)),
            left if handled == i64::MIN || time.saturating_add(left) > handled => due.push(entry),
            _ => {}
        }
    })?;
    due.into_iter().try_for_each(visit).map(|()| next)
}
