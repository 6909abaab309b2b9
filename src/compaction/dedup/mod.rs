//! Finds exactly which messages are superseded, from the log alone and within any memory budget.
//! Kafka calls this step building the offset map.
//!
//! [`reverse_scan`] reads keys from newest to oldest. The first occurrence of a key is its latest
//! message and goes into a key map; each later occurrence is marked in a bitmap. When the map is
//! full, the rest of the pass only marks, and the next round starts where the map filled. When the
//! bitmap cannot cover every message, it covers one window of them at a time.
//!
//! Undecided and aborted messages are never read, so they supersede nothing.
//!
//! Under a history policy the map counts each key's messages too. One that the policy keeps is
//! marked as superseded and as kept, so that no later round takes it for its key's latest.

mod reverse_scan;

use std::ops::Range;
use std::sync::Arc;

use super::history::{HistoryJudge, KeyState, Place};
use crate::error::Result;
use crate::index::key_map::{KeyMap, Upsert};
use crate::log::View;
use crate::runtime::ThrottleFn;
use crate::segment::Segment;
use reverse_scan::{DedupPart, KeyGroup, KeyRef, ReverseScan, SupersededBitmap};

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

/// The superseded and the aborted messages of one segment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct GarbageStats {
    /// The record bytes that can be removed now.
    pub removable_bytes: u64,
    /// The offset of the first tombstone that deletes one of the removable values.
    pub first_delete: Option<u64>,
    /// The lowest superseded offset that cannot be removed yet.
    pub first_too_young: Option<u64>,
}

impl GarbageStats {
    /// Counts a superseded message, which the tombstone at offset `deleted_by` may have deleted.
    #[inline(always)]
    fn add(&mut self, message: &KeyRef, removable_below: u64, deleted_by: Option<u64>) {
        if message.offset >= removable_below {
            self.first_too_young = lowest(self.first_too_young, Some(message.offset));
            return;
        }
        self.removable_bytes += u64::from(message.size);
        if deleted_by.is_some() {
            self.first_delete = lowest(self.first_delete, deleted_by);
        }
    }
}

fn lowest(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a.into_iter().chain(b).min()
}

pub(crate) struct Dedup {
    parts: Vec<DedupPart>,
    budget: Budget,
    bitmap: SupersededBitmap,
    /// The index of the first part in the bitmap's window. `stats` starts with that part.
    first_part: usize,
    stats: Vec<GarbageStats>,
    pub(super) history: Option<HistoryJudge>,
}

impl Dedup {
    pub(crate) fn new(budget: Budget) -> Self {
        let (parts, bitmap, first_part, stats) = Default::default();
        Self { parts, budget, bitmap, first_part, stats, history: None }
    }

    /// Adds what `view` has of `segment` as the newest part, and returns the part's index.
    pub(crate) fn add(
        &mut self,
        segment: &Arc<Segment>,
        view: &View,
        removable_below: u64,
    ) -> Result<usize> {
        let (first, segment) = (self.total(), segment.clone());
        let seqs = first..first + segment.count_below(view.end)?;
        self.parts.push(DedupPart {
            segment,
            seqs,
            hidden: view.version.hidden.clone(),
            end: view.end,
            removable_below,
            queue: 0,
            overdue_deadline: None,
        });
        Ok(self.parts.len() - 1)
    }

    /// Tells a history policy which queue a part is in, and which of its values must be erased.
    pub(super) fn describe(&mut self, part: usize, queue: u32, overdue_deadline: Option<i64>) {
        (self.parts[part].queue, self.parts[part].overdue_deadline) = (queue, overdue_deadline);
    }

    fn total(&self) -> u64 {
        self.parts.last().map_or(0, |part| part.seqs.end)
    }

    /// The garbage in a part. This and [`Dedup::is_superseded`] are cheapest when the parts are
    /// queried in order, and never read a part that is older than the one queried.
    pub(crate) fn garbage(
        &mut self,
        part: usize,
        throttle: ThrottleFn<'_>,
    ) -> Result<GarbageStats> {
        let removable_bytes = self.parts[part].hidden_bytes();
        let mut sum = GarbageStats { removable_bytes, ..GarbageStats::default() };
        let Range { start: mut seq, end } = self.parts[part].seqs;
        while seq < end {
            self.cover(part, seq, throttle)?;
            let garbage = self.stats[part - self.first_part];
            sum.removable_bytes += garbage.removable_bytes;
            sum.first_delete = lowest(sum.first_delete, garbage.first_delete);
            sum.first_too_young = lowest(sum.first_too_young, garbage.first_too_young);
            seq = self.bitmap.window.end;
        }
        Ok(sum)
    }

    /// Loads the window that starts at `part`, and returns its parts. They can be queried in any
    /// order until a later part is.
    pub(crate) fn window_from(
        &mut self,
        part: usize,
        throttle: ThrottleFn<'_>,
    ) -> Result<Range<usize>> {
        self.load(part, self.parts[part].seqs.start, throttle)?;
        Ok(part..part + self.stats.len())
    }

    /// Computes the bitmap of a whole part, even beyond the memory budget, so that the part can be
    /// queried after its file has changed.
    pub(crate) fn load_part(&mut self, part: usize, throttle: ThrottleFn<'_>) -> Result<()> {
        let (garbage, seqs) = (self.garbage(part, throttle)?, self.parts[part].seqs.clone());
        if self.bitmap.window.start <= seqs.start || seqs.is_empty() {
            return Ok(());
        }
        let bitmap = SupersededBitmap::new(seqs.clone(), self.history.as_ref());
        for seq in seqs {
            self.cover(part, seq, throttle)?;
            if self.bitmap.has(seq) && bitmap.set(seq) && self.bitmap.is_kept(seq) {
                bitmap.keep(seq);
            }
        }
        (self.bitmap, self.first_part, self.stats) = (bitmap, part, vec![garbage]);
        Ok(())
    }

    /// The garbage in each part from `part` on, if the current window covers them all.
    pub(crate) fn known_garbage_from(&self, part: usize) -> Option<&[GarbageStats]> {
        let Some(DedupPart { seqs, .. }) = self.parts.get(part) else { return Some(&[]) };
        let window = &self.bitmap.window;
        let known = window.start <= seqs.start && window.end == self.total();
        self.stats.get(part.checked_sub(self.first_part)?..).filter(|_| known)
    }

    /// Whether a newer message has the same key as message number `ordinal` of the part.
    #[inline]
    pub(crate) fn is_superseded(
        &mut self,
        part: usize,
        ordinal: u64,
        throttle: ThrottleFn<'_>,
    ) -> Result<bool> {
        let DedupPart { seqs, .. } = &self.parts[part];
        let seq = seqs.start + ordinal;
        if seq >= seqs.end {
            return Ok(false);
        }
        self.cover(part, seq, throttle)?;
        Ok(self.bitmap.has(seq))
    }

    /// Whether a message that has just been found to be superseded stays as history.
    #[inline]
    pub(super) fn is_kept(&self, part: usize, ordinal: u64) -> bool {
        self.bitmap.is_kept(self.parts[part].seqs.start + ordinal)
    }

    /// Whether all of `count` messages from `ordinal` on are already known to be garbage.
    pub(crate) fn all_garbage(&self, part: usize, ordinal: u64, count: u32) -> bool {
        let DedupPart { seqs, .. } = &self.parts[part];
        let all = seqs.start + ordinal..seqs.start + ordinal + u64::from(count);
        all.end <= seqs.end && self.bitmap.has_all(all.clone()) && !self.bitmap.keeps_any(all)
    }

    #[inline]
    fn cover(&mut self, part: usize, seq: u64, throttle: ThrottleFn<'_>) -> Result<()> {
        if self.bitmap.window.contains(&seq) { Ok(()) } else { self.load(part, seq, throttle) }
    }

    /// The window that holds `seq`, and how many parts it covers. A window is whole parts, or one
    /// fixed piece of a part that is too large for the bitmap.
    fn window_at(&self, part: usize, seq: u64) -> (Range<u64>, usize) {
        let bits_each = if self.history.is_some() { 2 } else { 1 };
        let (max, seqs) = (self.budget.memory / 4 * 8 / bits_each, &self.parts[part].seqs);
        if seqs.end - seqs.start > max {
            let start = seq - (seq - seqs.start) % max;
            return (start..seqs.end.min(start + max), 1);
        }
        let rest = &self.parts[part..];
        let count = rest.partition_point(|next| next.seqs.end - seqs.start <= max);
        (seqs.start..rest[count - 1].seqs.end, count)
    }

    #[cold]
    fn load(&mut self, part: usize, seq: u64, throttle: ThrottleFn<'_>) -> Result<()> {
        let (window, parts) = self.window_at(part, seq);
        (self.bitmap, self.stats) = Default::default();
        let (bitmap, total) = (SupersededBitmap::new(window, self.history.as_ref()), self.total());
        let state_len = self.history.as_ref().map_or(0, |_| KeyState::LEN as u64);
        let summaries = self.parts[part..].iter().map(|part| part.segment.summary());
        let max = summaries.map(|it| it.record_bytes + it.messages * state_len).sum();
        let hasher = self.parts[part].segment.dir().env.hasher;
        let mut pass = WindowPass {
            parts: &self.parts[part..],
            bitmap: &bitmap,
            stats: vec![GarbageStats::default(); parts],
            map: KeyMap::new(hasher, self.budget.memory - bitmap.memory(), max)?,
            history: self.history.as_mut(),
            cores: self.budget.cores,
            throttle,
        };
        let mut rest = Some(total);
        while let Some(below) = rest {
            pass.map.clear();
            rest = pass.scan_backward::<true>(below)?;
            if let Some(full_at) = rest {
                tracing::trace!("dedup has filled its key map");
                // Messages beyond the window need no mark, but history must count them.
                let end = if pass.history.is_some() { total } else { bitmap.window.end };
                pass.scan_backward::<false>(full_at.min(end))?;
            }
        }
        (self.first_part, self.stats) = (part, pass.stats);
        self.bitmap = bitmap;
        Ok(())
    }
}

/// The state of the rounds that fill one window's bitmap.
struct WindowPass<'a> {
    /// The window's first part, and all newer ones.
    parts: &'a [DedupPart],
    bitmap: &'a SupersededBitmap,
    stats: Vec<GarbageStats>,
    /// Maps a key to the offset of its latest message if that is a tombstone, or else to nothing.
    /// Under a history policy it maps a key to its [`KeyState`].
    map: KeyMap,
    history: Option<&'a mut HistoryJudge>,
    cores: Cores,
    throttle: ThrottleFn<'a>,
}

impl WindowPass<'_> {
    /// Scans from `below` back to the window's start, and marks each message whose key is in the
    /// map. With `INSERT` it also adds new keys, and when the map is full returns where to resume.
    fn scan_backward<const INSERT: bool>(&mut self, below: u64) -> Result<Option<u64>> {
        let (parts, bitmap) = (self.parts, self.bitmap);
        let min_messages = parts[0].segment.dir().env.tuning.dedup_thread_min_messages;
        let use_thread = self.cores == Cores::Two && below - bitmap.window.start >= min_messages;
        let new_scan = || ReverseScan::new(parts, bitmap, below);
        std::thread::scope(|scope| {
            let Some(chunks) = use_thread.then(|| new_scan().spawn(scope)).flatten() else {
                let mut scan = new_scan();
                while let Some(group) = scan.next_group()? {
                    if let Some(full_at) = self.process_group::<INSERT>(&group)? {
                        return Ok(Some(full_at));
                    }
                }
                return Ok(None);
            };
            tracing::trace!("dedup reads ahead on a second thread");
            for chunk in chunks {
                for group in chunk? {
                    if let Some(full_at) = self.process_group::<INSERT>(&group)? {
                        return Ok(Some(full_at));
                    }
                }
            }
            Ok(None)
        })
    }

    /// If the map fills up, returns the sequence number after the message that did not fit.
    fn process_group<const INSERT: bool>(&mut self, group: &KeyGroup) -> Result<Option<u64>> {
        (self.throttle)(group.bytes)?;
        if self.history.is_some() {
            return self.judge_group::<INSERT>(group);
        }
        let removable_below = self.parts[group.part].removable_below;
        let mut ahead = self.map.look_ahead(group.refs.iter().rev().map(|key_ref| key_ref.hash));
        for key_ref in group.refs.iter().rev() {
            let (key, guess) = (group.key(key_ref), ahead.next(&self.map));
            let latest: &[u8] = if INSERT {
                let offset = key_ref.offset.to_le_bytes();
                let value: &[u8] = if key_ref.tombstone { &offset } else { &[] };
                match self.map.upsert(key_ref.hash, guess, key, value)? {
                    Upsert::Found(value) => value,
                    Upsert::Added => continue,
                    Upsert::Full => return Ok(Some(key_ref.seq + 1)),
                }
            } else {
                let Some(value) = self.map.get(key_ref.hash, guess, key) else { continue };
                value
            };
            if self.bitmap.set(key_ref.seq) {
                let tombstone = latest.try_into().ok().filter(|_| !key_ref.tombstone);
                self.stats[group.part].add(
                    key_ref,
                    removable_below,
                    tombstone.map(u64::from_le_bytes),
                );
            }
        }
        Ok(None)
    }

    /// [`Self::process_group`] under a history policy.
    #[inline(never)]
    fn judge_group<const INSERT: bool>(&mut self, group: &KeyGroup) -> Result<Option<u64>> {
        let Self { map, bitmap, stats, history: Some(history), .. } = self else { return Ok(None) };
        let DedupPart { removable_below, queue, .. } = self.parts[group.part];
        let mut ahead = map.look_ahead(group.refs.iter().rev().map(|key_ref| key_ref.hash));
        for key_ref in group.refs.iter().rev() {
            let (key, guess) = (group.key(key_ref), ahead.next(map));
            let place = Place { queue, offset: key_ref.offset };
            let state = if INSERT {
                let first = KeyState::new(place, key_ref.tombstone).to_bytes();
                match map.upsert(key_ref.hash, guess, key, &first)? {
                    Upsert::Found(state) => state,
                    Upsert::Added => continue,
                    Upsert::Full => return Ok(Some(key_ref.seq + 1)),
                }
            } else {
                let Some(state) = map.get(key_ref.hash, guess, key) else { continue };
                state
            };
            let newer = KeyState::from_bytes(state);
            state.copy_from_slice(&newer.after(place).to_bytes());
            if !bitmap.set(key_ref.seq) {
                continue;
            }
            // Older tombstones count as deleted too, or one would be left as its key's latest.
            match history.keeps(&newer, key_ref.is_overdue) {
                true => bitmap.keep(key_ref.seq),
                false => stats[group.part].add(
                    key_ref,
                    removable_below,
                    newer.tombstone.map(|it| it.offset),
                ),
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

    fn dedup(queue: &Queue, budget: Budget, throttle: ThrottleFn<'_>) -> Result<Vec<bool>> {
        let (view, mut dedup, mut found) = (queue.log().view()?, Dedup::new(budget), Vec::new());
        for segment in view.version.segments.iter() {
            dedup.add(segment, &view, u64::MAX)?;
        }
        for (part, segment) in view.version.segments.iter().enumerate() {
            for ordinal in 0..segment.summary().messages {
                found.push(dedup.is_superseded(part, ordinal, throttle)?);
            }
        }
        Ok(found)
    }

    #[test]
    fn dedup_is_right_on_one_core_and_on_two_in_any_memory() {
        let (queue, superseded) = queue(&SimDisk::new(1));
        for (memory, cores) in [3 << 10, 6 << 10, 1 << 20]
            .into_iter()
            .flat_map(|memory| [(memory, Cores::One), (memory, Cores::Two)])
        {
            let found = dedup(&queue, Budget { memory, cores }, &mut |_| Ok(())).unwrap();
            assert!(found == superseded, "{memory} bytes on {cores:?}");
        }
    }

    #[test]
    fn dedup_on_two_cores_ends_when_it_is_stopped_or_meets_damage() {
        let (disk, budget) = (SimDisk::new(1), Budget { memory: 1 << 20, cores: Cores::Two });
        let (queue, _) = queue(&disk);
        let stop = &mut |_| Err(Error::new(ErrorKind::Interrupted, ""));
        assert_eq!(dedup(&queue, budget, stop).unwrap_err().kind(), ErrorKind::Interrupted);

        let first = queue.log().current().segments[0].file.path();
        let mut bytes = disk.read(&first).unwrap();
        bytes[1000] ^= 1;
        disk.write(&first, &bytes).unwrap();
        assert_eq!(dedup(&queue, budget, &mut |_| Ok(())).unwrap_err().kind(), ErrorKind::Damaged);
    }
}
