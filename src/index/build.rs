//! Builds runs of the key index from the log.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use super::IndexView;
use super::key_map::{KeyMap, Upsert};
use super::memtable::entry_of;
use super::ordered::erasure::OrderedPlan;
use super::ordered::write::OrderedEntries;
use super::run::{Run, RunTarget, RunWriter};
use super::super_version::SuperVersions;
use crate::disk::LargeList;
use crate::error::{ErrorKind, Result};
use crate::format::key_run::{KeyEntry, MAX_SPAN};
use crate::format::key_tree::Revisions;
use crate::fs::Env;
use crate::runtime::ThrottleFn;
use crate::segment::{LogSlice, VerifiedBatch};

/// An entry for the latest message of each key, from the start of a log slice to `end`.
pub(super) struct SortedEntries {
    /// Packed relative to `base`, and sorted.
    pub entries: LargeList<u128>,
    pub base: u64,
    pub end: u64,
}

impl SortedEntries {
    /// Begins a run with them, which starts at offset `from`.
    pub(super) fn write(
        self,
        target: RunTarget<'_>,
        from: u64,
        throttle: ThrottleFn<'_>,
    ) -> Result<RunWriter> {
        let Self { entries, base, end } = self;
        let mut writer = RunWriter::new(target, from..end, base, entries.len() as u64)?;
        for_each_throttled(entries.iter(), throttle, |entry| writer.push(*entry))?;
        Ok(writer)
    }
}

/// Whether a key can occur more than once in a log slice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyUniqueness {
    MayRepeat,
    /// Compaction has left one message of each. Otherwise every message gets an entry.
    Distinct,
}

/// Builds runs of committed `offsets` from the log: as many as its keys take to fit in memory.
pub(super) fn build_runs(
    versions: &SuperVersions,
    offsets: Range<u64>,
    throttle: ThrottleFn<'_>,
) -> Result<Vec<Arc<Run>>> {
    let (mut runs, mut from) = (Vec::new(), offsets.start);
    while from < offsets.end {
        let run = build_run(versions, from..offsets.end, throttle)?;
        from = run.header.offsets.end;
        runs.push(run);
    }
    Ok(runs)
}

/// Builds a run from the start of `offsets`, as far as memory allows.
pub(super) fn build_run(
    versions: &SuperVersions,
    offsets: Range<u64>,
    throttle: ThrottleFn<'_>,
) -> Result<Arc<Run>> {
    let log = &*versions.log;
    versions.with_log_only(|view| {
        let mut slice = view.slice().within(offsets.clone());
        if slice.end < offsets.end {
            return Err(log
                .dir
                .error(ErrorKind::Interrupted, "it has lost what was to be indexed"));
        }
        slice.start = slice.start.min(slice.end);
        // Reading the log would be in vain with hardly any room.
        Run::check_space(&log.dir, (slice.end - slice.start).min(log.env().space.step() >> 8))?;
        let target = RunTarget::new(log, &view.version.log);
        if let Some(revisions) = target.revisions {
            return build_ordered_run(target, view, offsets.start, slice, revisions, throttle);
        }
        let is_compacted = slice.end <= view.version.log.watermarks.fully_compacted_to;
        let keys = if is_compacted { KeyUniqueness::Distinct } else { KeyUniqueness::MayRepeat };
        let latest = latest_entries(slice, keys, throttle)?;
        if latest.end < slice.end {
            tracing::trace!("a run is full");
        }
        latest.write(target, offsets.start, throttle)?.finish(0)
    })
}

/// Builds a run that starts at offset `from` and has its keys in order, of as much of `slice` as
/// memory allows. One sort of the keys serves both of its parts.
fn build_ordered_run(
    target: RunTarget<'_>,
    view: &IndexView,
    from: u64,
    slice: LogSlice<'_>,
    revisions: Revisions,
    throttle: ThrottleFn<'_>,
) -> Result<Arc<Run>> {
    let base = slice.first()?.map_or(slice.end, |first| first.offset);
    let (slice, memory) =
        (slice.within(0..base + MAX_SPAN), target.dir.env.tuning.run_build_memory_bytes);
    let ordered = OrderedEntries::read(slice, revisions, memory as usize, throttle)?;
    let (latest, end) = (|| ordered.latest().map(|entry| entry.pack(base)), ordered.end);
    let entries = sorted(latest().count(), latest, throttle)?;
    let mut writer = SortedEntries { entries, base, end }.write(target, from, throttle)?;
    let plan = OrderedPlan::new(target, view, revisions, slice.within(0..end).count()?);
    writer.add_ordered(plan, |trees| ordered.write(trees, throttle))?;
    writer.finish(0)
}

/// Indexes as much of `slice` as memory allows, which is at least one message.
pub(super) fn latest_entries(
    slice: LogSlice<'_>,
    keys: KeyUniqueness,
    throttle: ThrottleFn<'_>,
) -> Result<SortedEntries> {
    let Some(base) = slice.first()?.map(|first| first.offset) else {
        let (base, end) = (slice.end, slice.end);
        return Ok(SortedEntries { entries: LargeList::default(), base, end });
    };
    let slice = slice.within(base..base + MAX_SPAN);
    let env = &*slice.all_segments[0].dir().env;
    let tuning = &env.tuning;
    let summaries = || slice.segments().iter().map(|segment| segment.summary());
    let mut entries = match keys {
        KeyUniqueness::MayRepeat => {
            let limit = summaries().map(|summary| summary.record_bytes * 2).sum();
            EntrySet::ByKey(KeyMap::new(env.hasher, tuning.run_build_memory_bytes, limit)?)
        }
        KeyUniqueness::Distinct => {
            let messages: u64 = summaries().map(|summary| summary.messages).sum();
            let capacity = (messages as usize).min(tuning.run_distinct_entries);
            EntrySet::Listed(LargeList::with_capacity(capacity))
        }
    };
    let (mut group, mut keys, mut bytes) = (Vec::new(), 0, 0);
    let mut full_at = slice.for_each_batch(|cursor, pos| {
        keys += u64::from(pos.header.count);
        bytes += u64::from(pos.header.payload_len);
        group.push(cursor.read_batch(pos)?);
        if keys < tuning.key_group_messages && bytes < tuning.key_group_bytes {
            return Ok(ControlFlow::Continue(()));
        }
        throttle(bytes)?;
        let full_at = entries.index_group(slice, &group)?;
        group.clear();
        (keys, bytes) = (0, 0);
        Ok(full_at.map_or(ControlFlow::Continue(()), ControlFlow::Break))
    })?;
    if full_at.is_none() {
        full_at = entries.index_group(slice, &group)?;
    }
    let entries = match entries {
        EntrySet::ByKey(map) => {
            let unpack = |value: &[u8]| u128::from_le_bytes(value.try_into().unwrap_or_default());
            sorted(map.len(), || map.values().map(unpack), throttle)
        }
        EntrySet::Listed(list) => sorted(list.len(), || list.iter().copied(), throttle),
    }?;
    Ok(SortedEntries { entries, base, end: full_at.unwrap_or(slice.end) })
}

/// Packed entries, in no order.
enum EntrySet {
    /// Each entry is the value of its key.
    ByKey(KeyMap),
    Listed(LargeList<u128>),
}

impl EntrySet {
    /// Indexes what `group` has in `slice`, and returns the first offset that does not fit.
    fn index_group(
        &mut self,
        slice: LogSlice<'_>,
        group: &[VerifiedBatch<'_>],
    ) -> Result<Option<u64>> {
        let Env { hasher, tuning, .. } = &*slice.all_segments[0].dir().env;
        let count = group.iter().map(|batch| batch.pos.header.count as usize).sum();
        let (mut keyed, hasher) = (Vec::with_capacity(count), *hasher);
        let bytes: usize = group.iter().map(|batch| batch.payload.len()).sum();
        for batch in group {
            let at = (&batch.pos.header, batch.pos.file_pos);
            batch.for_each_prefetching(
                bytes as isize,
                #[inline(always)]
                |entry| {
                    if let (Some(key), true) = (entry.record.key(), slice.contains(entry.offset))
                        && let Some((hash, entry)) = entry_of(hasher, at, entry)
                    {
                        keyed.push((hash, key, entry.pack(slice.start)));
                    }
                },
            )?;
        }
        let taken = self.add(&keyed, tuning.run_distinct_entries)?;
        Ok(keyed.get(taken).map(|(.., packed)| KeyEntry::unpack(*packed, slice.start).offset))
    }

    /// Adds messages, oldest first, and returns how many it had room for.
    fn add(&mut self, keyed: &[(u64, &[u8], u128)], max_distinct: usize) -> Result<usize> {
        let map = match self {
            Self::ByKey(map) => map,
            Self::Listed(list) => {
                let taken = keyed.len().min(max_distinct - list.len());
                list.extend(keyed[..taken].iter().map(|(.., packed)| packed));
                return Ok(taken);
            }
        };
        let mut ahead = map.look_ahead(keyed.iter().map(|(hash, ..)| *hash));
        for (index, (hash, key, packed)) in keyed.iter().enumerate() {
            match map.upsert(*hash, ahead.next(map), key, &packed.to_le_bytes())? {
                Upsert::Found(value) => value.copy_from_slice(&packed.to_le_bytes()),
                Upsert::Added => {}
                Upsert::Full => return Ok(index),
            }
        }
        Ok(keyed.len())
    }
}

/// A bucket sort. Hashes are spread evenly, so each bucket has little left to sort.
fn sorted<I: Iterator<Item = u128>>(
    len: usize,
    entries: impl Fn() -> I,
    throttle: ThrottleFn<'_>,
) -> Result<LargeList<u128>> {
    let bits = (len / 2).max(2).ilog2().min(18);
    let bucket = |entry: u128| (entry >> (128 - bits)) as usize;
    let mut next = vec![0u32; (1 << bits) + 1];
    for_each_throttled(entries(), throttle, |entry| {
        next[bucket(entry) + 1] += 1;
        Ok(())
    })?;
    (1..next.len()).for_each(|index| next[index] += next[index - 1]);
    let mut all = LargeList::with_capacity(len);
    all.resize(len, 0);
    for_each_throttled(entries(), throttle, |entry| {
        let pos = &mut next[bucket(entry)];
        all[*pos as usize] = entry;
        *pos += 1;
        Ok(())
    })?;
    for_each_throttled(all.chunk_by_mut(|a, b| bucket(*a) == bucket(*b)), throttle, |bucket| {
        bucket.sort_unstable();
        Ok(())
    })?;
    Ok(all)
}

#[inline]
pub(super) fn for_each_throttled<T>(
    items: impl Iterator<Item = T>,
    throttle: ThrottleFn<'_>,
    mut work: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    for (index, item) in items.enumerate() {
        if index % 1024 == 1023 {
            throttle(0)?;
        }
        work(item)?;
    }
    Ok(())
}

#[cfg(test)]
#[cfg(feature = "sim")]
mod tests {
    use super::*;
    use crate::config::Tuning;
    use crate::sim::{SimClock, SimDisk};
    use crate::{NewMessage, Store, TopicConfig};

    #[test]
    fn a_compaction_leaves_one_run_however_many_it_took_to_list_the_keys() {
        let (disk, clock) = (SimDisk::new(1), SimClock::new());
        let tuning = Tuning {
            run_distinct_entries: 512,
            max_compaction_memory_bytes: u64::MAX,
            ..Tuning::SMALL
        };
        let options = Store::options().tuning(tuning).disk(&disk).clock(&clock);
        let store = options.config(|config| config.compaction_threads(0)).open("store").unwrap();
        let topic = store.create_topic("t", TopicConfig::default()).unwrap();
        let keys: Vec<_> =
            (0..tuning.run_distinct_entries * 23 / 2).map(usize::to_le_bytes).collect();
        let messages: Vec<_> = keys.iter().map(|key| NewMessage::new(key, "value")).collect();
        (0..2).for_each(|_| _ = topic.append_batch(&messages).unwrap());
        topic.compact().unwrap();
        for (offset, key) in (keys.len() as u64..).zip(&keys) {
            assert_eq!(topic.get(key).unwrap().map(|message| message.offset()), Some(offset));
        }
        let is_run = |file: &&std::path::PathBuf| Run::is_file_name(&file.to_string_lossy());
        assert_eq!(disk.files().iter().filter(is_run).count(), 1);
    }
}
