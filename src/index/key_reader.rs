//! Compares the keys of index entries, by reading their messages in the log.

use super::fetch;
use super::key_map::equal;
use crate::disk::Address;
use crate::error::Result;
use crate::format::key_run::{Hint, KeyEntry};
use crate::format::record::Record;
use crate::format::segment::SegmentSummary;
use crate::fs::ReadWindow;
use crate::segment::{LogSlice, Segment};

/// How far into its record a key usually ends.
const TYPICAL_KEY_END: usize = 40;

/// The segments of one or more logs, numbered in a row.
pub(super) struct KeyReader<'a> {
    segments: Vec<SegmentBounds<'a>>,
    /// The number of each log's first segment, and then their count.
    starts: Vec<usize>,
    /// Each serves the segment whose number it has.
    windows: Vec<(u32, ReadWindow)>,
    key: Vec<u8>,
}

/// The fields of a segment that are read for each entry, copied for locality.
#[derive(Clone, Copy)]
struct SegmentBounds<'a> {
    base: u64,
    end: u64,
    len: u64,
    rewrite: u64,
    segment: &'a Segment,
}

/// Where an entry's message is, unless that was removed from its segment.
#[derive(Clone, Copy)]
pub(super) struct Location {
    /// The number of its segment.
    pub segment: u32,
    /// It is valid, or [`Hint::NONE`].
    pub hint: Hint,
    pub offset: u64,
}

impl<'a> KeyReader<'a> {
    pub(super) fn new(logs: impl Iterator<Item = LogSlice<'a>>) -> Self {
        let (mut segments, mut starts, mut windows) = (Vec::new(), vec![0], 1);
        for log in logs {
            segments.extend(log.all_segments.iter().map(|segment| {
                let SegmentSummary { end, len, .. } = segment.summary();
                windows = segment.dir().env.tuning.merge_open_segments;
                SegmentBounds { base: segment.base, end, len, rewrite: segment.id.rewrite, segment }
            }));
            starts.push(segments.len());
        }
        let windows = windows.min(segments.len()).next_power_of_two();
        let windows = (0..windows).map(|_| (u32::MAX, ReadWindow::default())).collect();
        Self { segments, starts, windows, key: Vec::new() }
    }

    /// `None` if its segment is gone. `rewrites` is the count that the entry's hint belongs to.
    #[inline(always)]
    pub(super) fn locate(&self, log: usize, entry: &KeyEntry, rewrites: u64) -> Option<Location> {
        let (first, offset) = (self.starts[log], entry.offset);
        let segments = &self.segments[first..self.starts[log + 1]];
        let index = segments.partition_point(|it| it.base <= offset).checked_sub(1)?;
        let hint = if segments[index].rewrite > rewrites { Hint::NONE } else { entry.hint };
        let segment = (first + index) as u32;
        (offset < segments[index].end).then_some(Location { segment, hint, offset })
    }

    /// Starts to load a record that is about to be compared.
    #[inline(always)]
    pub(super) fn prefetch(&mut self, at: &Location) {
        if let Some(pos) = at.hint.record() {
            let record = self.window(at.segment).loaded_from(pos.into());
            record.inspect(|record| Address::of(*record).prefetch(TYPICAL_KEY_END));
        }
    }

    /// Whether the message at `older` is gone, or has the key of one of the `newer`.
    #[inline(always)]
    pub(super) fn is_superseded(
        &mut self,
        older: &Location,
        newer: impl Iterator<Item = Location> + Clone,
    ) -> Result<bool> {
        // Damage does not make keys equal, so only a difference needs their checksums.
        if let Some(first) = newer.clone().next()
            && let (Some(older), Some(first)) = (self.peek(older), self.peek(&first))
            && equal(older, first)
        {
            return Ok(true);
        }
        self.compare_verified(older, newer)
    }

    #[inline(never)]
    fn compare_verified(
        &mut self,
        older: &Location,
        newer: impl Iterator<Item = Location>,
    ) -> Result<bool> {
        let mut key = std::mem::take(&mut self.key);
        key.clear();
        let mut superseded = self.with_key(older, |it| key.extend_from_slice(it))?.is_none();
        for newer in newer {
            if superseded {
                break;
            }
            superseded = self.with_key(&newer, |stored| stored == key)? == Some(true);
        }
        self.key = key;
        Ok(superseded)
    }

    /// A key that is not verified, if it is loaded already.
    #[inline(always)]
    fn peek(&self, at: &Location) -> Option<&[u8]> {
        let (held, window) = &self.windows[at.segment as usize & (self.windows.len() - 1)];
        let bytes = window.loaded_from(at.hint.record()?.into()).filter(|_| *held == at.segment)?;
        Record::parse(bytes).ok()?.key()
    }

    /// Calls `f` with the key of a message, unless that is gone.
    fn with_key<T>(&mut self, at: &Location, f: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        let SegmentBounds { segment, len, .. } = self.segments[at.segment as usize];
        if let Some(pos) = at.hint.record() {
            segment.check_identity()?;
            if let Some(record) = fetch::at_hint(segment, self.window(at.segment), pos, len) {
                return Ok(record.key().map(f));
            }
        }
        let found = fetch::from_batch(segment, at.offset, at.hint)?;
        Ok(found.and_then(|found| found.record().key().map(f)))
    }

    #[inline(always)]
    fn window(&mut self, number: u32) -> &mut ReadWindow {
        let slot = number as usize & (self.windows.len() - 1);
        let (held, window) = &mut self.windows[slot];
        if *held != number {
            let SegmentBounds { segment, len, .. } = self.segments[number as usize];
            (*held, *window) = (number, ReadWindow::default());
            // A mapped window from zero covers the whole file, and serves every later hint.
            _ = segment.check_identity().map(|()| window.cover(&segment.file, 0, 1, 0, len));
        }
        window
    }
}
