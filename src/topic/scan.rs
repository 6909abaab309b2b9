//! A scan of a snapshot's latest values.
//!
//! The key index says which offsets are live, and the segments are then read in order. Where the
//! index also has the records' file positions, only those records are read; otherwise, every batch
//! that has one. If the index is far behind, a dedup pass finds the live messages instead. A prefix
//! of an ordered index is read as a range.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;

use super::{RangeOptions, RangeScanner, SnapshotInner};
use crate::compaction::dedup::{Budget, Cores, Dedup};
use crate::error::Result;
use crate::format::compression::block_bytes;
use crate::format::record::Record;
use crate::index::{IndexPin, KeyRange, LiveSet, is_ordered, live_sets};
use crate::log::{Messages, MessagesIter};
use crate::message::{Message, MessageRef};
use crate::segment::{BatchPos, LogSlice};

/// A scan passes over about this many bytes in the time that a range takes for a row.
const ROW_COST_BYTES: usize = 1 << 10;

pub(crate) struct TableScanner {
    snapshot: Arc<SnapshotInner>,
    pub prefix: Vec<u8>,
    /// It is chosen for the first page.
    source: Option<Source>,
    page: Messages,
    /// How many of the page's messages were returned.
    taken: usize,
}

enum Source {
    /// The families that are left. The first is being read.
    Families(VecDeque<FamilyScan>),
    /// The pages that are left of the last rows. Each has one queue's.
    Range(Box<RangeScanner>, Vec<Messages>),
}

/// One or more of a [`Scan`](crate::Scan)'s messages, from [`Scan::pages`](crate::Scan::pages).
#[derive(Clone, Debug)]
pub struct Page(Messages);

impl Page {
    /// The messages. Iterating over them allocates nothing.
    #[inline]
    pub fn iter(&self) -> MessagesIter<'_> {
        self.0.iter()
    }
}

impl<'a> IntoIterator for &'a Page {
    type Item = MessageRef<'a>;
    type IntoIter = MessagesIter<'a>;

    #[inline]
    fn into_iter(self) -> MessagesIter<'a> {
        self.iter()
    }
}

/// The progress of a scan within one family.
struct FamilyScan {
    /// The family's queues, by their indexes in the snapshot.
    queues: Vec<usize>,
    queue: usize,
    segment: usize,
    offset: u64,
    filter: LatestFilter,
}

/// Says which messages are the latest of their keys.
enum LatestFilter {
    /// Compaction has left no others.
    Compacted,
    /// The live sets of the current segment and of some that follow it.
    Index(VecDeque<LiveSet>),
    /// A dedup pass, and the current segment's part number in it.
    Dedup(Dedup, usize),
}

impl TableScanner {
    pub(crate) fn new(snapshot: Arc<SnapshotInner>) -> Self {
        Self { snapshot, prefix: Vec::new(), source: None, page: Messages::default(), taken: 0 }
    }

    pub(crate) fn next_page(&mut self) -> Option<Result<Page>> {
        Some(self.fill()?.map(|()| Page(std::mem::take(&mut self.page).skip(self.taken))))
    }

    /// Reads on until the page has a message left. `None` at the end.
    #[inline]
    fn fill(&mut self) -> Option<Result<()>> {
        while self.taken >= self.page.len() {
            let Self { snapshot, prefix, source, .. } = self;
            let chosen = source.take().map_or_else(|| Source::choose(snapshot, prefix), Ok);
            let page = chosen.and_then(|chosen| source.insert(chosen).next_page(snapshot, prefix));
            match page.transpose()? {
                Ok(page) => (self.page, self.taken) = (page, 0),
                Err(error) => {
                    *source = Some(Source::Families(VecDeque::new()));
                    return Some(Err(snapshot.root_cause(error)));
                }
            }
        }
        Some(Ok(()))
    }
}

impl Source {
    /// A prefix is read as a range, unless reading its rows one by one would cost more than a scan.
    fn choose(snapshot: &Arc<SnapshotInner>, prefix: &[u8]) -> Result<Self> {
        if !prefix.is_empty() && snapshot.pins.iter().all(|pin| is_ordered(&pin.view)) {
            let options = RangeOptions { keys: KeyRange::of_prefix(prefix), ..Default::default() };
            let range = || Box::new(RangeScanner::new(snapshot.clone(), options.clone()));
            let (mut rows, mut pages) = (range(), Vec::new());
            let is_short = !take_rows(snapshot, &mut rows, &mut pages)?;
            let segments =
                snapshot.pins.iter().flat_map(|pin| pin.view.version.log.segments.iter());
            let row_cost =
                block_bytes(snapshot.topic.config().compression).unwrap_or(0).max(ROW_COST_BYTES);
            let most =
                || segments.map(|it| it.summary().record_bytes).sum::<u64>() / row_cost as u64;
            if is_short || !range().has_more_than(most())? {
                return Ok(Self::Range(rows, pages));
            }
        }
        let has_segments = |pin: usize| !snapshot.pins[pin].view.version.log.segments.is_empty();
        let is_empty = |index| !snapshot.pin_index(index).is_some_and(has_segments);
        let start = |family: Vec<usize>| {
            let queues = family.into_iter().filter_map(|it| snapshot.pin_index(it)).collect();
            let filter = LatestFilter::Index(VecDeque::new());
            FamilyScan { queues, queue: 0, segment: 0, offset: 0, filter }
        };
        let families = snapshot.layout.group_by_ancestry(is_empty);
        Ok(Self::Families(families.into_iter().map(start).collect()))
    }

    /// The next page, which may be empty. `None` at the end.
    fn next_page(&mut self, snapshot: &SnapshotInner, prefix: &[u8]) -> Result<Option<Messages>> {
        match self {
            Self::Families(families) => {
                while let Some(family) = families.front_mut() {
                    match family.next_page(snapshot, prefix)? {
                        None => _ = families.pop_front(),
                        page => return Ok(page),
                    }
                }
                Ok(None)
            }
            Self::Range(rows, pages) => {
                if pages.is_empty() {
                    take_rows(snapshot, rows, pages)?;
                }
                Ok(pages.pop())
            }
        }
    }
}

/// Makes pages of the next rows of a range, and says whether more may follow.
fn take_rows(
    snapshot: &SnapshotInner,
    rows: &mut RangeScanner,
    pages: &mut Vec<Messages>,
) -> Result<bool> {
    let count = snapshot.topic.dir.env.tuning.scan_range_rows;
    let mut rows = rows.take(count).collect::<Result<Vec<_>>>()?;
    rows.sort_by_key(Message::queue);
    let (has_more, mut rows) = (rows.len() == count, rows.into_iter().peekable());
    while let Some(queue) = rows.peek().map(Message::queue) {
        pages.push(Messages::of(
            queue,
            std::iter::from_fn(|| rows.next_if(|it| it.queue() == queue)),
        ));
    }
    Ok(has_more)
}

impl Iterator for TableScanner {
    type Item = Result<Message>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if let Err(error) = self.fill()? {
            return Some(Err(error));
        }
        self.taken += 1;
        self.page.get(self.taken - 1).map(|message| Ok(message.to_message()))
    }
}

impl FamilyScan {
    /// The next page of the current segment, which may be empty. `None` at the family's end.
    fn next_page(&mut self, snapshot: &SnapshotInner, prefix: &[u8]) -> Result<Option<Messages>> {
        let (IndexPin { pin, view }, segment) = loop {
            let Some(pin) = self.queues.get(self.queue).map(|index| &snapshot.pins[*index]) else {
                return Ok(None);
            };
            match pin.view.version.log.segments.get(self.segment) {
                Some(segment) => break (pin, segment),
                None => (self.queue, self.segment, self.offset) = (self.queue + 1, 0, 0),
            }
        };
        if matches!(&self.filter, LatestFilter::Index(sets) if sets.is_empty()) {
            self.filter = self.new_filter(snapshot)?;
        }
        let slice = LogSlice { all_segments: std::slice::from_ref(segment), ..view.slice() };
        let (slice, tuning) = (slice.starting_at(self.offset), &pin.log.env().tuning);
        let (mut page, mut bytes) = (Messages::new(pin.log.number, 0, 0), 0);
        let failure = OnceCell::new();
        let wanted = |offset, record: &Record<'_>| {
            let has_expired = |it| view.version.log.has_expired(offset, it, &snapshot.now);
            record.key().is_some_and(|key| prefix.is_empty() || key.starts_with(prefix))
                && record.is_live(has_expired).map_err(|it| failure.set(it)).unwrap_or(false)
        };
        if let LatestFilter::Index(sets) = &mut self.filter {
            let picked = sets[0].hints(self.offset).map(|hints| {
                let has_more = hints.clone().next().is_some();
                (has_more, page.pick(segment, hints.take(tuning.scan_page_messages), wanted))
            });
            match picked {
                Some((_, Some(next))) => self.offset = next,
                Some((false, None)) => self.finish_segment(),
                // If a record is unreadable, reading its whole batch gives the full error.
                _ => sets[0].drop_hints(),
            }
            if picked.is_some() {
                return failure.into_inner().map_or(Ok(Some(page)), Err);
            }
        }
        let mut live = Vec::new();
        let paused_at = slice.for_each_batch(|cursor, pos| {
            if self.filter.may_have_latest(&pos, &mut live)? {
                let mut ordinal = 0;
                page.take(
                    cursor.read_batch(pos)?,
                    #[inline(always)]
                    |entry| {
                        let (offset, record) = (entry.offset, entry.record);
                        ordinal += 1;
                        let latest = match &self.filter {
                            LatestFilter::Compacted => true,
                            LatestFilter::Index(sets) => sets[0].contains(offset),
                            LatestFilter::Dedup(..) => live[ordinal - 1],
                        };
                        latest && slice.contains(offset) && wanted(offset, &record)
                    },
                )?;
                bytes += u64::from(pos.header.payload_len);
            }
            let (is_full, end) = (bytes >= tuning.scan_page_bytes, pos.header.end());
            Ok(if is_full { ControlFlow::Break(end) } else { ControlFlow::Continue(()) })
        })?;
        match paused_at {
            Some(offset) => self.offset = offset,
            None => self.finish_segment(),
        }
        failure.into_inner().map_or(Ok(Some(page)), Err)
    }

    fn finish_segment(&mut self) {
        self.segment += 1;
        match &mut self.filter {
            LatestFilter::Compacted => {}
            LatestFilter::Index(sets) => _ = sets.pop_front(),
            LatestFilter::Dedup(_, part) => *part += 1,
        }
    }

    /// The cheapest filter that covers the current segment.
    fn new_filter(&self, snapshot: &SnapshotInner) -> Result<LatestFilter> {
        let views = || self.queues.iter().map(|index| &snapshot.pins[*index].view);
        if views().all(|view| view.version.log.watermarks.fully_compacted_to >= view.end) {
            return Ok(LatestFilter::Compacted);
        }
        let logs: Vec<_> = views().map(|view| view.indexed()).collect();
        if let Some(sets) = live_sets(&logs, (self.queue, self.segment), &mut |_| Ok(()))? {
            return Ok(LatestFilter::Index(sets.into()));
        }
        let memory = snapshot.topic.dir.env.tuning.scan_dedup_memory_bytes;
        let mut dedup = Dedup::new(Budget { memory, cores: Cores::One });
        let views = self.queues[self.queue..].iter().map(|index| &snapshot.pins[*index].pin.view);
        let segments =
            views.flat_map(|view| view.version.segments.iter().map(move |it| (it, view)));
        for (segment, view) in segments.skip(self.segment) {
            dedup.add(segment, view, u64::MAX)?;
        }
        Ok(LatestFilter::Dedup(dedup, 0))
    }
}

impl LatestFilter {
    /// Whether a batch may have a latest message. A dedup pass also says in `live` which ones.
    fn may_have_latest(&mut self, pos: &BatchPos, live: &mut Vec<bool>) -> Result<bool> {
        match self {
            Self::Compacted => Ok(true),
            Self::Index(sets) => Ok(sets[0].may_overlap(pos.header.base..pos.header.end())),
            Self::Dedup(dedup, part) => {
                live.clear();
                for ordinal in (pos.ordinal..).take(pos.header.count as usize) {
                    live.push(!dedup.is_superseded(*part, ordinal, &mut |_| Ok(()))?);
                }
                Ok(live.contains(&true))
            }
        }
    }
}

#[cfg(test)]
#[cfg(feature = "sim")]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::config::Tuning;
    use crate::sim::{SimClock, SimDisk};
    use crate::{Store, Topic, TopicConfig};

    /// The offset of each live key by a scan, and whether that needed a dedup pass.
    fn scan(topic: &Topic) -> (BTreeMap<Vec<u8>, u64>, bool) {
        let (mut scan, mut found, mut used_dedup) =
            (TableScanner::new(topic.snapshot().unwrap().inner), BTreeMap::new(), false);
        while let Some(message) = scan.next().transpose().unwrap() {
            assert_eq!(found.insert(message.key().unwrap().to_vec(), message.offset()), None);
            let Some(Source::Families(families)) = &scan.source else { unreachable!() };
            used_dedup |= matches!(families[0].filter, LatestFilter::Dedup(..));
        }
        (found, used_dedup)
    }

    #[test]
    fn a_scan_is_the_same_by_dedup_and_by_the_index_a_few_segments_at_a_time() {
        let (disk, clock) = (SimDisk::new(1), SimClock::new());
        let tuning = Tuning {
            scan_unindexed_entries: 1 << 10,
            scan_dedup_memory_bytes: 1 << 20,
            run_build_memory_bytes: 64 << 10,
            ..Tuning::SMALL
        };
        let options = Store::options().tuning(tuning).disk(&disk).clock(&clock);
        let options = options.config(|config| config.compaction_threads(0));
        let store = options.open("store").unwrap();
        store.pause_compaction();
        let topic =
            store.create_topic("t", TopicConfig::default().segment_bytes(16 << 10)).unwrap();
        let (mut random, mut expected) = (fastrand::Rng::with_seed(1), BTreeMap::new());
        for step in 0..3000 {
            let key = random.u32(..1500).to_string().into_bytes();
            if step == 1500 {
                topic.split(0).unwrap();
            }
            if step % 5 == 0 {
                topic.delete(&key).unwrap();
                expected.remove(&key);
            } else {
                expected.insert(key.clone(), topic.put(&key, "value").unwrap().offset);
            }
        }
        store.close().unwrap();
        let is_run = |file: &std::path::PathBuf| file.extension().is_some_and(|it| it == "keys");
        disk.files().into_iter().filter(is_run).for_each(|run| disk.remove(run).unwrap());
        let store = options.open("store").unwrap();
        let topic = store.topic("t").unwrap();
        store.pause_compaction();
        assert!(scan(&topic) == (expected.clone(), true));
        clock.advance(std::time::Duration::from_secs(1));
        store.maintain().unwrap();
        assert!(scan(&topic) == (expected, false));
    }
}
