//! Finds exactly which messages are superseded, from the log alone and within any memory budget.
//! Kafka calls this step building the offset map.
//!
//! [`reverse_scan`] reads keys from newest to oldest. The first occurrence of a key is its latest
//! message and goes into a key map; each later occurrence is marked in a bitmap. When the map is
//! full, the rest of the pass only marks, and the next round starts where the map filled. When the
//! bitmap cannot cover every message, it covers one window of them at a time.

mod reverse_scan;

use std::ops::Range;
use std::sync::Arc;

use crate::error::Result;
use crate::index::ThrottleFn;
use crate::index::key_map::{KeyMap, Upsert};
use crate::segment::Segment;
use reverse_scan::{Backward, KeyGroup, Part, SupersededBitmap};

/// The memory, in bytes, and the cores that a dedup pass may use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    pub memory: u64,
    pub cores: Cores,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cores {
    One,
    /// A second thread reads, checks and hashes the log ahead of the map lookups.
    Two,
}

/// The superseded messages of one segment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct GarbageStats {
    /// The record bytes that can be removed now.
    pub removable_bytes: u64,
    /// The offset of the first tombstone that deletes one of the removable values.
    pub first_delete: Option<u64>,
    /// The lowest superseded offset that cannot be removed yet.
    pub first_held: Option<u64>,
}

fn lowest(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a.into_iter().chain(b).min()
}

pub(crate) struct Dedup {
    parts: Vec<Part>,
    means: Budget,
    marks: SupersededBitmap,
    /// The index of the first part in the bitmap's window. `stats` starts with that part.
    first_part: usize,
    tallies: Vec<GarbageStats>,
}

impl Dedup {
    pub(crate) fn new(means: Budget) -> Self {
        let (parts, marks, first_part, tallies) = Default::default();
        Self { parts, means, marks, first_part, tallies }
    }

    /// Adds the messages of `segment` below `end` as the newest part, and returns the part's index.
    pub(crate) fn add(
        &mut self,
        segment: &Arc<Segment>,
        end: u64,
        removable_below: u64,
    ) -> Result<usize> {
        let first = self.total();
        let places = first..first + segment.count_below(end)?;
        self.parts.push(Part { segment: segment.clone(), places, removable_below });
        Ok(self.parts.len() - 1)
    }

    fn total(&self) -> u64 {
        self.parts.last().map_or(0, |part| part.places.end)
    }

    /// The garbage in a part. This and [`Dedup::is_superseded`] are cheapest when the parts are
    /// queried in order, and never read a part that is older than the one queried.
    pub(crate) fn garbage(&mut self, part: usize, pace: ThrottleFn<'_>) -> Result<GarbageStats> {
        let (mut sum, Range { start: mut place, end }) =
            (GarbageStats::default(), self.parts[part].places.clone());
        while place < end {
            self.cover(part, place, pace)?;
            let tally = self.tallies[part - self.first_part];
            sum.removable_bytes += tally.removable_bytes;
            (sum.first_delete, sum.first_held) = (
                lowest(sum.first_delete, tally.first_delete),
                lowest(sum.first_held, tally.first_held),
            );
            place = self.marks.window.end;
        }
        Ok(sum)
    }

    /// Loads the window that starts at `part`, and returns its parts. They can be queried in any
    /// order until a later part is.
    pub(crate) fn window_from(
        &mut self,
        part: usize,
        pace: ThrottleFn<'_>,
    ) -> Result<Range<usize>> {
        let first = self.parts[part].places.start;
        self.load(part, first, pace)?;
        Ok(part..part + self.tallies.len())
    }

    /// Computes the bitmap of a whole part, even beyond the memory budget, so that the part can be
    /// queried after its file has changed.
    pub(crate) fn load_part(&mut self, part: usize, pace: ThrottleFn<'_>) -> Result<()> {
        let (tally, places) = (self.garbage(part, pace)?, self.parts[part].places.clone());
        if self.marks.window.start <= places.start || places.is_empty() {
            return Ok(());
        }
        let marks = SupersededBitmap::new(places.clone());
        for place in places {
            self.cover(part, place, pace)?;
            _ = self.marks.has(place) && marks.set(place);
        }
        (self.marks, self.first_part, self.tallies) = (marks, part, vec![tally]);
        Ok(())
    }

    /// The garbage in each part from `part` on, if the current window covers them all.
    pub(crate) fn known_garbage_from(&self, part: usize) -> Option<&[GarbageStats]> {
        let Some(Part { places, .. }) = self.parts.get(part) else { return Some(&[]) };
        let window = &self.marks.window;
        let known = window.start <= places.start && window.end == self.total();
        self.tallies.get(part.checked_sub(self.first_part)?..).filter(|_| known)
    }

    /// Whether a newer message has the same key as message number `ordinal` of the part.
    #[inline]
    pub(crate) fn is_superseded(
        &mut self,
        part: usize,
        ordinal: u64,
        pace: ThrottleFn<'_>,
    ) -> Result<bool> {
        let Part { places, .. } = &self.parts[part];
        let place = places.start + ordinal;
        if place >= places.end {
            return Ok(false);
        }
        self.cover(part, place, pace)?;
        Ok(self.marks.has(place))
    }

    /// Whether all of `count` messages from `ordinal` on are already known to be superseded.
    pub(crate) fn all_superseded(&self, part: usize, ordinal: u64, count: u32) -> bool {
        let Part { places, .. } = &self.parts[part];
        let first = places.start + ordinal;
        first + u64::from(count) <= places.end
            && self.marks.has_all(first..first + u64::from(count))
    }

    #[inline]
    fn cover(&mut self, part: usize, place: u64, pace: ThrottleFn<'_>) -> Result<()> {
        if self.marks.window.contains(&place) { Ok(()) } else { self.load(part, place, pace) }
    }

    /// The window that holds `seq`, and how many parts it covers. A window is whole parts, or one
    /// fixed piece of a part that is too large for the bitmap.
    fn window_at(&self, part: usize, place: u64) -> (Range<u64>, usize) {
        let (most, places) = (self.means.memory / 4 * 8, &self.parts[part].places);
        if places.end - places.start > most {
            let start = place - (place - places.start) % most;
            return (start..places.end.min(start + most), 1);
        }
        let rest = &self.parts[part..];
        let count = rest.partition_point(|next| next.places.end - places.start <= most);
        (places.start..rest[count - 1].places.end, count)
    }

    #[cold]
    fn load(&mut self, part: usize, place: u64, pace: ThrottleFn<'_>) -> Result<()> {
        let (window, parts) = self.window_at(part, place);
        (self.marks, self.tallies) = Default::default();
        let marks = SupersededBitmap::new(window);
        let most = self.parts[part..].iter().map(|part| part.segment.summary().record_bytes).sum();
        let hasher = self.parts[part].segment.dir().env.hasher;
        let mut walk = Walk {
            parts: &self.parts[part..],
            marks: &marks,
            tallies: vec![GarbageStats::default(); parts],
            map: KeyMap::new(hasher, self.means.memory - marks.memory(), most)?,
            cores: self.means.cores,
            pace,
        };
        let mut rest = Some(self.total());
        while let Some(below) = rest {
            walk.map.clear();
            rest = walk.backward::<true>(below)?;
            if let Some(full_at) = rest {
                walk.backward::<false>(full_at.min(marks.window.end))?;
            }
        }
        (self.first_part, self.tallies) = (part, walk.tallies);
        self.marks = marks;
        Ok(())
    }
}

/// The state of the rounds that fill one window's bitmap.
struct Walk<'a, 'p> {
    /// The window's first part, and all newer ones.
    parts: &'a [Part],
    marks: &'a SupersededBitmap,
    tallies: Vec<GarbageStats>,
    /// Maps a key to its tombstone's offset if its latest message is one, and otherwise to no
    /// bytes.
    map: KeyMap,
    cores: Cores,
    pace: ThrottleFn<'p>,
}

impl Walk<'_, '_> {
    /// Scans from `below` back to the window's start, and marks each message whose key is in the
    /// map. With `INSERT` it also adds new keys, and when the map is full returns where to resume.
    fn backward<const LEARN: bool>(&mut self, below: u64) -> Result<Option<u64>> {
        let plan = Backward::new(self.parts, self.marks, below);
        if self.cores == Cores::One
            || below - self.marks.window.start
                < self.parts[0].segment.dir().env.tuning.dedup_thread_min_messages
        {
            return self.alone::<LEARN>(plan);
        }
        std::thread::scope(|scope| {
            let Some(lots) = plan.clone().ahead(scope) else { return self.alone::<LEARN>(plan) };
            for lot in lots {
                for group in lot? {
                    if let Some(full_at) = self.see::<LEARN>(&group)? {
                        return Ok(Some(full_at));
                    }
                }
            }
            Ok(None)
        })
    }

    fn alone<const LEARN: bool>(&mut self, plan: Backward<'_>) -> Result<Option<u64>> {
        let mut groups = plan.here();
        while let Some(group) = groups.next_group()? {
            if let Some(full_at) = self.see::<LEARN>(&group)? {
                return Ok(Some(full_at));
            }
        }
        Ok(None)
    }

    /// If the map fills up, returns the sequence number after the message that did not fit.
    fn see<const LEARN: bool>(&mut self, group: &KeyGroup) -> Result<Option<u64>> {
        (self.pace)(group.bytes)?;
        let removable_below = self.parts[group.part].removable_below;
        let mut ahead = self.map.look_ahead(group.sights.iter().rev().map(|sight| sight.hash));
        for sight in group.sights.iter().rev() {
            let (key, guess) = (group.key(sight), ahead.next(&self.map));
            let latest: &[u8] = if LEARN {
                let offset = sight.offset.to_le_bytes();
                let note: &[u8] = if sight.tombstone { &offset } else { &[] };
                match self.map.upsert(sight.hash, guess, key, note)? {
                    Upsert::Found(note) => note,
                    Upsert::Added => continue,
                    Upsert::Full => return Ok(Some(sight.place + 1)),
                }
            } else {
                let Some(note) = self.map.get(sight.hash, guess, key) else { continue };
                note
            };
            if !self.marks.set(sight.place) {
                continue;
            }
            let tally = &mut self.tallies[group.part];
            if sight.offset >= removable_below {
                tally.first_held = lowest(tally.first_held, Some(sight.offset));
                continue;
            }
            tally.removable_bytes += u64::from(sight.size);
            if let (Ok(tombstone), false) = (latest.try_into(), sight.tombstone) {
                tally.first_delete =
                    lowest(tally.first_delete, Some(u64::from_le_bytes(tombstone)));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
#[cfg(feature = "sim")]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::error::{Error, ErrorKind};
    use crate::sim::{SimClock, SimDisk};
    use crate::{NewMessage, Queue, Store, TopicConfig};

    /// A queue of several segments, and whether each of its messages is superseded.
    fn queue(disk: &SimDisk) -> (Queue, Vec<bool>) {
        let options = Store::options().small_tuning().disk(disk).clock(&SimClock::new());
        let store = options.config(|config| config.compaction_threads(0)).open("store").unwrap();
        let config = TopicConfig::default().segment_bytes(400 << 10);
        let queue = store.create_topic("t", config).unwrap().queue(0).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let keys: Vec<_> = (0..8000).map(|_| random.u32(..700).to_string()).collect();
        for batch in keys.chunks(37) {
            let batch: Vec<_> = batch.iter().map(|key| NewMessage::new(key, &[0; 100])).collect();
            queue.append_batch(&batch).unwrap();
        }
        let mut seen = HashSet::new();
        let mut superseded: Vec<_> = keys.iter().rev().map(|key| !seen.insert(key)).collect();
        superseded.reverse();
        (queue, superseded)
    }

    fn survey(queue: &Queue, means: Budget, pace: ThrottleFn<'_>) -> Result<Vec<bool>> {
        let (view, mut survey, mut found) = (queue.log().view()?, Dedup::new(means), Vec::new());
        for segment in &view.version.segments {
            survey.add(segment, view.end, u64::MAX)?;
        }
        for (part, segment) in view.version.segments.iter().enumerate() {
            for ordinal in 0..segment.summary().messages {
                found.push(survey.is_superseded(part, ordinal, pace)?);
            }
        }
        Ok(found)
    }

    #[test]
    fn a_survey_is_right_on_one_core_and_on_two_in_any_memory() {
        let (queue, superseded) = queue(&SimDisk::new(1));
        for (memory, cores) in [3 << 10, 6 << 10, 1 << 20]
            .into_iter()
            .flat_map(|memory| [(memory, Cores::One), (memory, Cores::Two)])
        {
            let found = survey(&queue, Budget { memory, cores }, &mut |_| Ok(())).unwrap();
            assert!(found == superseded, "{memory} bytes on {cores:?}");
        }
    }

    #[test]
    fn a_survey_on_two_cores_ends_when_it_is_stopped_or_meets_damage() {
        let (disk, means) = (SimDisk::new(1), Budget { memory: 1 << 20, cores: Cores::Two });
        let (queue, _) = queue(&disk);
        let stop = &mut |_| Err(Error::new(ErrorKind::Interrupted, ""));
        assert_eq!(survey(&queue, means, stop).unwrap_err().kind(), ErrorKind::Interrupted);

        let first = queue.log().current().segments[0].file.path();
        let mut bytes = disk.read(&first).unwrap();
        bytes[1000] ^= 1;
        disk.write(&first, &bytes).unwrap();
        assert_eq!(survey(&queue, means, &mut |_| Ok(())).unwrap_err().kind(), ErrorKind::Damaged);
    }
}
