//! All stored messages of a key, and of every key for an estimate of garbage.

use std::ops::Range;

use super::KeyRange;
use super::cursor::{Cursor, ScanMemory, Span, spans};
use super::key_range::Query;
use super::merge::{LastKey, OrderedMerge, Step};
use crate::config::Tuning;
use crate::error::Result;
use crate::format::key_run::KeyEntry;
use crate::format::key_tree::Revisions;
use crate::index::key_reader::KeyReader;
use crate::index::{FoundRecord, IndexView, IndexedLog, LiveStats, fetch};
use crate::runtime::ThrottleFn;

/// The messages of one key in one queue, newest first.
pub(crate) struct KeyRevisions {
    view: IndexView,
    key: Vec<u8>,
    hash: u64,
    /// The message that comes first, if a lookup has found it. The rest are below `below`.
    first: Option<FoundRecord>,
    below: u64,
    /// Those that are left, oldest first.
    spans: Vec<Span>,
    /// Offsets that no index can answer for, which are read a segment at a time.
    unindexed: Range<u64>,
    merge: Option<OrderedMerge>,
    last: LastKey,
    memory: ScanMemory,
}

impl KeyRevisions {
    /// Those below offset `below`.
    pub(crate) fn new(
        view: IndexView,
        (hash, key): (u64, &[u8]),
        below: u64,
        tuning: &Tuning,
    ) -> Self {
        let memory =
            ScanMemory { first: tuning.range_first_scan_bytes, limit: tuning.range_scan_bytes };
        let (spans, last) = (spans(&view, Revisions::All), LastKey::default());
        Self {
            view,
            key: key.to_vec(),
            hash,
            first: None,
            below,
            spans,
            unindexed: 0..0,
            merge: None,
            last,
            memory,
        }
    }

    pub(crate) fn next(&mut self) -> Result<Option<FoundRecord>> {
        if self.first.is_some() {
            return Ok(self.first.take());
        }
        loop {
            if let Some(found) = self.next_of_span()? {
                return Ok(Some(found));
            }
            let unindexed = self.view.slice().within(self.unindexed.clone());
            if let Some(segment) = unindexed.segments().last() {
                let from = segment.base.max(unindexed.start);
                self.unindexed.end = from;
                self.begin((from..unindexed.end, None));
                continue;
            }
            match self.spans.pop() {
                None => return Ok(None),
                Some((offsets, _)) if offsets.start >= self.below => {}
                Some((offsets, None)) => {
                    if let Some(found) = self.look_up(offsets)? {
                        return Ok(Some(found));
                    }
                }
                Some((offsets, source)) => {
                    self.begin((offsets.start..offsets.end.min(self.below), source));
                }
            }
        }
    }

    /// Takes the newest part of the index off a span that lists only latest messages, and says what
    /// must be read of it. A lookup in all of the part can rule out what follows the key's message.
    fn look_up(&mut self, offsets: Range<u64>) -> Result<Option<FoundRecord>> {
        let starts = self.view.version.index.parts().iter().map(|part| part.offsets.start);
        let start = starts.filter(|start| offsets.contains(start)).fold(offsets.start, u64::max);
        self.spans.extend((offsets.start < start).then_some((offsets.start..start, None)));
        self.unindexed = start..offsets.end.min(self.below);
        let slice = self.view.slice().within(start..offsets.end);
        // Elsewhere compaction may have removed the message that the part lists, and left older ones.
        let is_compacted = slice.end <= self.view.version.log.watermarks.fully_compacted_to;
        if self.unindexed.is_empty() || !(is_compacted || slice.count()? == slice.end - start) {
            return Ok(None);
        }
        let found = IndexedLog { slice, ..self.view.indexed() }.find(self.hash, &self.key)?;
        let older_end = found.as_ref().filter(|_| !is_compacted).map_or(start, |it| it.offset);
        self.unindexed.end = older_end.min(self.below);
        Ok(found.filter(|found| found.offset < self.below))
    }

    /// For a queue without children, where the index always has a key's latest message: begins with
    /// a lookup of that, unless all is in key order anyway.
    pub(crate) fn begin_at_latest(&mut self) -> Result<()> {
        if self.spans.iter().any(|(_, source)| source.is_none()) {
            let latest = self.view.indexed().find(self.hash, &self.key)?;
            let end = latest.as_ref().map_or(0, |latest| latest.offset);
            self.first = latest.filter(|latest| latest.offset < self.below);
            self.below = self.below.min(end);
        }
        Ok(())
    }

    fn begin(&mut self, span: Span) {
        let cursors =
            Cursor::of_span((0, &self.view.version.log), span, Revisions::All, self.memory);
        let query = Query::forward(KeyRange::of_key(&self.key), Revisions::All);
        self.merge = Some(OrderedMerge::new(query, cursors.collect()));
    }

    fn next_of_span(&mut self) -> Result<Option<FoundRecord>> {
        while let Some(merge) = &mut self.merge
            && let Some(next) = merge.next(&mut |_| Ok(()))?
        {
            let KeyEntry { offset, hint, .. } = next.entry;
            if self.last.step(&next) != Step::Repeat
                && let Some(found) = fetch::fetch(&self.view.slice(), offset, hint, next.rewrites)?
            {
                return Ok(Some(found));
            }
        }
        self.merge = None;
        Ok(None)
    }
}

/// Like [`estimate_live`](crate::index::estimate_live), where more than the latest messages live.
/// `keeps` is shown each key's messages from the newest: whether one is the key's first, the number
/// of its log, and its entry.
pub(crate) fn estimate_kept(
    views: &[IndexView],
    below: &[u64],
    tuning: &Tuning,
    throttle: ThrottleFn<'_>,
    mut keeps: impl FnMut(bool, usize, &KeyEntry) -> bool,
) -> Result<Option<Vec<Vec<LiveStats>>>> {
    let mut unindexed = 0;
    for view in views {
        for (offsets, _) in spans(view, Revisions::All).iter().filter(|it| it.1.is_none()) {
            unindexed += view.slice().within(offsets.clone()).count()?;
        }
    }
    if unindexed > tuning.scan_unindexed_entries as u64 {
        return Ok(None);
    }
    let zeros = |view: &IndexView| vec![LiveStats::default(); view.version.log.segments.len()];
    let mut live: Vec<_> = views.iter().map(zeros).collect();
    let segments: Vec<_> =
        views.iter().map(|it| KeyReader::new([it.slice()].into_iter())).collect();
    let (query, bytes) =
        (Query::forward(KeyRange::default(), Revisions::All), tuning.range_scan_bytes);
    let (mut merge, mut last) =
        (OrderedMerge::of_views(views.iter(), query, bytes, bytes), LastKey::default());
    while let Some(next) = merge.next(throttle)? {
        let (step, log, entry) = (last.step(&next), next.log, &next.entry);
        if step != Step::Repeat
            && keeps(step == Step::NewKey, log, entry)
            && entry.offset < below[log]
            && let Some(at) = segments[log].locate(0, entry, next.rewrites)
        {
            let live = &mut live[log][at.segment as usize];
            (live.messages, live.bytes) = (live.messages + 1, live.bytes + u64::from(entry.size));
        }
    }
    Ok(Some(live))
}
