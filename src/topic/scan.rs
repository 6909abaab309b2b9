//! A scan of a snapshot's latest values.
//!
//! The key index says which offsets are live, and the segments are then read in order: those
//! messages alone where it also says where they lie, or else the batches that hold any. Where the index is far behind, a survey says it instead.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;

use super::snapshot::SnapshotInner;
use crate::compaction::dedup::{Budget, Cores, Dedup};
use crate::error::Result;
use crate::format::record::Record;
use crate::index::IndexPin;
use crate::index::{LiveSet, live_sets};
use crate::log::{Messages, MessagesIter};
use crate::message::{Message, MessageRef};
use crate::segment::{BatchPos, LogSlice};

pub(crate) struct TableScanner {
    frozen: Arc<SnapshotInner>,
    prefix: Vec<u8>,
    /// The families still to be read, and the one that is being read.
    families: VecDeque<Vec<usize>>,
    reading: Option<Reading>,
    page: Messages,
    taken: usize,
}

/// One or more of a [`Scan`](crate::Scan)'s messages, from [`Scan::pages`](crate::Scan::pages).
#[derive(Clone, Debug)]
pub struct Page(Messages);

impl Page {
    /// The messages. Going through them allocates nothing.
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

/// The place within one family.
struct Reading {
    /// The family's queues, by their places in the snapshot.
    queues: Vec<usize>,
    queue: usize,
    segment: usize,
    offset: u64,
    judge: Judge,
}

enum Judge {
    /// Compaction has left only the latest message of each key.
    Compacted,
    /// The live sets of the current segment and of some that follow it.
    Index(VecDeque<LiveSet>),
    /// With the current segment's number in it.
    Survey(Dedup, usize),
}

impl TableScanner {
    pub(crate) fn new(frozen: Arc<SnapshotInner>) -> Self {
        let families = frozen
            .layout
            .group_by_ancestry(|index| frozen.pins[index].view.version.log.segments.is_empty())
            .into();
        Self {
            frozen,
            prefix: Vec::new(),
            families,
            reading: None,
            page: Messages::default(),
            taken: 0,
        }
    }

    pub(crate) fn prefix(mut self, prefix: impl AsRef<[u8]>) -> Self {
        self.prefix = prefix.as_ref().to_vec();
        self
    }

    pub(crate) fn next_page(&mut self) -> Option<Result<Page>> {
        let filled = self.fill().transpose()?;
        Some(filled.map(|()| Page(std::mem::take(&mut self.page).skip(self.taken))))
    }

    /// Makes sure that the page has a message left. `None` at the end.
    #[inline]
    fn fill(&mut self) -> Result<Option<()>> {
        while self.taken >= self.page.len() {
            match self.turn_page() {
                Ok(true) => {}
                Ok(false) => return Ok(None),
                Err(error) => {
                    (self.families, self.reading) = (VecDeque::new(), None);
                    return self.frozen.checked(Err(error));
                }
            }
        }
        Ok(Some(()))
    }

    /// Reads the next page. False at the end.
    fn turn_page(&mut self) -> Result<bool> {
        loop {
            if let Some(reading) = &mut self.reading
                && let Some(page) = reading.next_page(&self.frozen, &self.prefix)?
            {
                (self.page, self.taken) = (page, 0);
                return Ok(true);
            }
            let begin = |queues| Reading {
                queues,
                queue: 0,
                segment: 0,
                offset: 0,
                judge: Judge::Index(VecDeque::new()),
            };
            self.reading = self.families.pop_front().map(begin);
            if self.reading.is_none() {
                return Ok(false);
            }
        }
    }
}

impl Iterator for TableScanner {
    type Item = Result<Message>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if let Err(error) = self.fill().transpose()? {
            return Some(Err(error));
        }
        self.taken += 1;
        self.page.get(self.taken - 1).map(|message| Ok(message.to_message()))
    }
}

impl Reading {
    /// Some more of the current segment, which may have nothing live. `None` at the family's end.
    fn next_page(&mut self, frozen: &SnapshotInner, prefix: &[u8]) -> Result<Option<Messages>> {
        let (IndexPin { pin, view }, segment) = loop {
            let Some(pin) = self.queues.get(self.queue).map(|index| &frozen.pins[*index]) else {
                return Ok(None);
            };
            match pin.view.version.log.segments.get(self.segment) {
                Some(segment) => break (pin, segment),
                None => (self.queue, self.segment, self.offset) = (self.queue + 1, 0, 0),
            }
        };
        self.prepare_judge(frozen)?;
        let extent = LogSlice { all_segments: std::slice::from_ref(segment), ..view.slice() }
            .starting_at(self.offset);
        let (mut page, mut bytes) = (Messages::new(pin.log.number, 0, 0), 0);
        let wanted = |offset, record: &Record<'_>| {
            record.key().is_some_and(|key| prefix.is_empty() || key.starts_with(prefix))
                && record.is_live(|it| view.version.log.has_expired(offset, it, &frozen.now))
        };
        if let Judge::Index(sets) = &mut self.judge {
            let picked = sets[0].hints(self.offset).map(|hints| {
                (
                    hints.clone().next(),
                    page.pick(
                        segment,
                        hints.take(frozen.topic.dir.env.tuning.scan_page_messages),
                        wanted,
                    ),
                )
            });
            match picked {
                Some((_, Some(next))) => self.offset = next,
                Some((None, _)) => (_, self.segment) = (sets.pop_front(), self.segment + 1),
                // Whatever is wrong with the record is wrong with its batch, which says so in full.
                _ => sets[0].drop_hints(),
            }
            if picked.is_some() {
                return Ok(Some(page));
            }
        }
        let mut live = Vec::new();
        let paused_at = extent.for_each_batch(|cursor, place| {
            if self.judge.may_have(&place, &mut live)? {
                let mut ordinal = 0;
                page.take(
                    cursor.read_batch(place)?,
                    #[inline(always)]
                    |entry| {
                        let (offset, record) = (entry.offset, entry.record);
                        ordinal += 1;
                        let latest = match &self.judge {
                            Judge::Compacted => true,
                            Judge::Index(sets) => sets[0].contains(offset),
                            Judge::Survey(..) => live[ordinal - 1],
                        };
                        latest && extent.contains(offset) && wanted(offset, &record)
                    },
                )?;
                bytes += u64::from(place.header.payload_len);
            }
            Ok(if bytes >= frozen.topic.dir.env.tuning.scan_page_bytes {
                ControlFlow::Break(place.header.end())
            } else {
                ControlFlow::Continue(())
            })
        })?;
        match (paused_at, &mut self.judge) {
            (Some(offset), _) => self.offset = offset,
            (None, Judge::Compacted) => self.segment += 1,
            (None, Judge::Index(sets)) => (_, self.segment) = (sets.pop_front(), self.segment + 1),
            (None, Judge::Survey(_, part)) => (*part, self.segment) = (*part + 1, self.segment + 1),
        }
        Ok(Some(page))
    }

    /// Makes sure that the judge can speak of the current segment.
    fn prepare_judge(&mut self, frozen: &SnapshotInner) -> Result<()> {
        if !matches!(&self.judge, Judge::Index(sets) if sets.is_empty()) {
            return Ok(());
        }
        let views = || self.queues.iter().map(|index| &frozen.pins[*index].view);
        if views().all(|view| view.version.log.watermarks.fully_compacted_to >= view.end) {
            self.judge = Judge::Compacted;
            return Ok(());
        }
        let logs: Vec<_> = views().map(|view| view.indexed()).collect();
        if let Some(sets) = live_sets(&logs, (self.queue, self.segment), &mut |_| Ok(()))? {
            self.judge = Judge::Index(sets.into());
            return Ok(());
        }
        let mut survey = Dedup::new(Budget {
            memory: frozen.topic.dir.env.tuning.scan_dedup_memory_bytes,
            cores: Cores::One,
        });
        let segments = views()
            .skip(self.queue)
            .flat_map(|view| view.version.log.segments.iter().map(|segment| (segment, view.end)));
        for (segment, end) in segments.skip(self.segment) {
            survey.add(segment, end, u64::MAX)?;
        }
        self.judge = Judge::Survey(survey, 0);
        Ok(())
    }
}

impl Judge {
    /// Whether a batch may have a latest message. A survey also says in `live` which ones.
    fn may_have(&mut self, place: &BatchPos, live: &mut Vec<bool>) -> Result<bool> {
        match self {
            Self::Compacted => Ok(true),
            Self::Index(sets) => Ok(sets[0].may_overlap(place.header.base..place.header.end())),
            Self::Survey(survey, part) => {
                live.clear();
                for ordinal in (place.ordinal..).take(place.header.count as usize) {
                    live.push(!survey.is_superseded(*part, ordinal, &mut |_| Ok(()))?);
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

    /// The offset of each live key by a scan, and whether that needed a survey.
    fn scan(topic: &Topic) -> (BTreeMap<Vec<u8>, u64>, bool) {
        let (mut scan, mut found, mut surveyed) =
            (TableScanner::new(topic.snapshot().unwrap().inner), BTreeMap::new(), false);
        while let Some(message) = scan.next().transpose().unwrap() {
            assert_eq!(found.insert(message.key().unwrap().to_vec(), message.offset()), None);
            surveyed |= matches!(scan.reading, Some(Reading { judge: Judge::Survey(..), .. }));
        }
        (found, surveyed)
    }

    #[test]
    fn a_scan_is_the_same_by_a_survey_and_by_the_index_a_few_segments_at_a_time() {
        let (disk, clock) = (SimDisk::new(1), SimClock::new());
        // With a memtable this large, taking a snapshot builds no run.
        let tuning = Tuning { memtable_messages: 1 << 20, ..Tuning::SMALL };
        let options = Store::options().tuning(tuning).disk(&disk).clock(&clock);
        let store = options.config(|config| config.compaction_threads(0)).open("store").unwrap();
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
        assert!(scan(&topic) == (expected.clone(), true));
        clock.advance(std::time::Duration::from_secs(1));
        store.maintain().unwrap();
        assert!(scan(&topic) == (expected, false));
    }
}
