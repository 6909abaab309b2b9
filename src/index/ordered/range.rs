//! The latest values of a range of keys, in order, over the logs of several queues.

use std::collections::VecDeque;

use super::cursor::spans;
use super::key_range::Query;
use super::merge::{LastKey, Merged, OrderedMerge, Step};
use super::{Direction, KeyRange};
use crate::config::Tuning;
use crate::error::Result;
use crate::format::key_run::KeyEntry;
use crate::format::key_tree::Revisions;
use crate::index::{FoundRecord, IndexView, fetch};

/// The messages of this many rows are loaded together.
const GROUP_ROWS: usize = 32;
/// A generous guess at what a row takes in memory, with the tombstones and older values near it.
const ROW_BYTES: usize = 512;

/// Whether a key's messages in different logs belong together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tables {
    /// A later log's message supersedes an earlier one's.
    One,
    OneForEachLog,
}

pub(crate) struct RangeRows {
    merge: OrderedMerge,
    tables: Tables,
    last: LastKey,
    /// The latest entries that are being loaded, with their logs and rewrite counts.
    loading: VecDeque<(usize, KeyEntry, u64)>,
    group: usize,
}

/// Whether the index has nearly all of a view in key order.
pub(crate) fn is_ordered(view: &IndexView) -> bool {
    let unindexed = spans(view, Revisions::Latest).into_iter().filter(|it| it.1.is_none());
    let bytes =
        unindexed.map(|(offsets, _)| crate::index::flush::bytes_in(view.slice().within(offsets)));
    8 * bytes.sum::<u64>() <= view.version.log.bytes()
}

impl RangeRows {
    /// `views` are oldest first. About `expected` rows will be asked for.
    pub(crate) fn new<'a>(
        views: impl Iterator<Item = &'a IndexView>,
        tables: Tables,
        (keys, direction): (KeyRange, Direction),
        expected: usize,
        tuning: &Tuning,
    ) -> Self {
        let query = Query { keys, direction, revisions: Revisions::Latest };
        let first_bytes = expected.saturating_mul(ROW_BYTES).max(tuning.range_first_scan_bytes);
        let merge = OrderedMerge::of_views(views, query, first_bytes, tuning.range_scan_bytes);
        let (last, group) = (LastKey::default(), expected.clamp(1, GROUP_ROWS));
        Self { merge, tables, last, loading: VecDeque::with_capacity(group), group }
    }

    /// The next value, after the number of its log. `view_of` gives the views that it began with.
    #[inline]
    pub(crate) fn next<'a>(
        &mut self,
        view_of: impl Fn(usize) -> &'a IndexView,
    ) -> Result<Option<(usize, FoundRecord)>> {
        loop {
            if self.loading.is_empty() {
                self.load(self.group, |it| {
                    fetch::prefetch(&view_of(it.log).slice(), &it.entry, it.rewrites)
                })?;
            }
            let Some((log, entry, rewrites)) = self.loading.pop_front() else { return Ok(None) };
            // A key's latest message goes only after all its older ones.
            if let Some(found) =
                fetch::fetch(&view_of(log).slice(), entry.offset, entry.hint, rewrites)?
            {
                return Ok(Some((log, found)));
            }
        }
    }

    /// Passes over its rows by the index alone, and says whether there were more than `rows`.
    pub(crate) fn has_more_than(mut self, rows: u64) -> Result<bool> {
        let mut count = 0;
        loop {
            self.loading.clear();
            self.load(GROUP_ROWS, |_| ())?;
            count += self.loading.len() as u64;
            if count > rows || self.loading.is_empty() {
                return Ok(count > rows);
            }
        }
    }

    /// Takes the latest entries of the next live keys, until it has `rows` of them.
    #[inline]
    fn load(&mut self, rows: usize, visit: impl Fn(&Merged<'_>)) -> Result<()> {
        while self.loading.len() < rows
            && let Some(next) = self.merge.next(&mut |_| Ok(()))?
        {
            let is_latest = match self.last.step(&next) {
                Step::NewKey => true,
                Step::EarlierLog => self.tables == Tables::OneForEachLog,
                Step::Older | Step::Repeat => false,
            };
            if is_latest && !next.entry.tombstone {
                visit(&next);
                self.loading.push_back((next.log, next.entry, next.rewrites));
            }
        }
        Ok(())
    }
}
