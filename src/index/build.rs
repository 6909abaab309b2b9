//! Builds a run of the key index from the log.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::ThrottleFn;
use super::key_map::{KeyMap, Upsert};
use super::run::{Run, RunTarget, RunWriter};
use crate::error::Result;
use crate::format::key_run::{HASH_BITS, KeyEntry, MAX_SPAN};
use crate::segment::{LogSlice, VerifiedBatch};

/// An entry for the latest message of each key, from the start of a log slice to `end`.
pub(super) struct Latest {
    /// Packed relative to `base`, and sorted.
    pub entries: Vec<u128>,
    pub base: u64,
    pub end: u64,
}

/// Whether a key can occur more than once in a log slice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyUniqueness {
    MayRepeat,
    /// Compaction has left one message of each.
    Distinct,
}

/// Builds a run that starts at `from`, at or below the slice's start, and goes as far as memory
/// allows.
pub(crate) fn build_run(
    target: RunTarget<'_>,
    from: u64,
    extent: LogSlice<'_>,
    keys: KeyUniqueness,
    pace: ThrottleFn<'_>,
) -> Result<Arc<Run>> {
    let Latest { entries, base, end } = latest(extent, keys, pace)?;
    let mut writer = RunWriter::new(target, from..end, base, entries.len() as u64)?;
    paced(entries.into_iter(), pace, |entry| writer.push(entry))?;
    writer.finish(0)
}

/// Indexes as much of `slice` as memory allows, which is at least one message.
pub(super) fn latest(
    extent: LogSlice<'_>,
    keys: KeyUniqueness,
    pace: ThrottleFn<'_>,
) -> Result<Latest> {
    let Some(base) = extent.first()?.map(|first| first.offset) else {
        return Ok(Latest { entries: Vec::new(), base: extent.end, end: extent.end });
    };
    let extent = extent.within(base..base + MAX_SPAN);
    let tuning = &extent.all_segments[0].dir().env.tuning;
    let summaries = || extent.segments().iter().map(|segment| segment.summary());
    let entries = match keys {
        KeyUniqueness::MayRepeat => {
            let most = summaries().map(|summary| summary.record_bytes * 2).sum();
            Entries::ByKey(KeyMap::new(
                extent.all_segments[0].dir().env.hasher,
                tuning.run_build_memory_bytes,
                most,
            )?)
        }
        KeyUniqueness::Distinct => {
            let most: u64 = summaries().map(|summary| summary.messages).sum();
            Entries::Listed(Vec::with_capacity(
                most.min(tuning.run_distinct_entries as u64) as usize
            ))
        }
    };
    let mut builder = Builder { entries, extent, group: Vec::new() };
    let (mut keys, mut bytes) = (0, 0);
    let mut full_at = extent.for_each_batch(|cursor, place| {
        (keys, bytes) = (keys + place.header.count, bytes + place.header.payload_len);
        builder.group.push(cursor.read_batch(place)?);
        if u64::from(keys) < tuning.key_group_messages && u64::from(bytes) < tuning.key_group_bytes
        {
            return Ok(ControlFlow::Continue(()));
        }
        pace(bytes.into())?;
        (keys, bytes) = (0, 0);
        builder.take_group()
    })?;
    if full_at.is_none() {
        full_at = builder.take_group()?.break_value();
    }
    let entries = match builder.entries {
        Entries::ByKey(map) => {
            let unpack = |note: &[u8]| u128::from_le_bytes(note.try_into().unwrap_or_default());
            sorted(map.len(), || map.notes().map(unpack), pace)
        }
        Entries::Listed(list) => sorted(list.len(), || list.iter().copied(), pace),
    }?;
    Ok(Latest { entries, base, end: full_at.unwrap_or(extent.end) })
}

/// Packed entries, in no order.
enum Entries {
    /// Each entry is the value of its key.
    ByKey(KeyMap),
    Listed(Vec<u128>),
}

struct Builder<'a> {
    entries: Entries,
    extent: LogSlice<'a>,
    group: Vec<VerifiedBatch<'a>>,
}

impl Builder<'_> {
    /// Indexes the pending batches. Breaks with the offset of the first message that does not fit.
    fn take_group(&mut self) -> Result<ControlFlow<u64>> {
        let (extent, hasher) = (self.extent, self.extent.all_segments[0].dir().env.hasher);
        let mut keyed = Vec::with_capacity(
            self.group.iter().map(|batch| batch.pos.header.count as usize).sum(),
        );
        let bytes: usize = self.group.iter().map(|batch| batch.payload.len()).sum();
        for batch in &self.group {
            batch.for_each_prefetching(
                bytes as isize,
                #[inline(always)]
                |entry| {
                    let (record, offset) = (entry.record, entry.offset);
                    if let (Some(key), true) = (record.key(), extent.contains(offset)) {
                        let (hash, tombstone) = (hasher.hash(key), record.is_tombstone());
                        let entry = KeyEntry {
                            hash: hash >> (64 - HASH_BITS),
                            offset,
                            size: record.layout.len,
                            tombstone,
                            hint: batch.hint(&entry),
                        };
                        keyed.push((hash, key, entry.pack(extent.start)));
                    }
                },
            )?;
        }
        let taken = self
            .entries
            .take(&keyed, extent.all_segments[0].dir().env.tuning.run_distinct_entries)?;
        if let Some((.., packed)) = keyed.get(taken) {
            return Ok(ControlFlow::Break(KeyEntry::unpack(*packed, extent.start).offset));
        }
        drop(keyed);
        self.group.clear();
        Ok(ControlFlow::Continue(()))
    }
}

impl Entries {
    /// Adds messages, oldest first, and returns how many it had room for.
    fn take(&mut self, keyed: &[(u64, &[u8], u128)], most_distinct: usize) -> Result<usize> {
        let map = match self {
            Self::ByKey(map) => map,
            Self::Listed(list) => {
                let taken = keyed.len().min(most_distinct - list.len());
                list.extend(keyed[..taken].iter().map(|(.., packed)| packed));
                return Ok(taken);
            }
        };
        let mut ahead = map.look_ahead(keyed.iter().map(|(hash, ..)| *hash));
        for (index, (hash, key, packed)) in keyed.iter().enumerate() {
            match map.upsert(*hash, ahead.next(map), key, &packed.to_le_bytes())? {
                Upsert::Found(note) => note.copy_from_slice(&packed.to_le_bytes()),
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
    pace: ThrottleFn<'_>,
) -> Result<Vec<u128>> {
    let bits = (len / 2).max(2).ilog2().min(18);
    let pile = |entry: u128| (entry >> (128 - bits)) as usize;
    let mut next = vec![0u32; (1 << bits) + 1];
    paced(entries(), pace, |entry| {
        next[pile(entry) + 1] += 1;
        Ok(())
    })?;
    (1..next.len()).for_each(|index| next[index] += next[index - 1]);
    let mut all = vec![0; len];
    paced(entries(), pace, |entry| {
        let place = &mut next[pile(entry)];
        all[*place as usize] = entry;
        *place += 1;
        Ok(())
    })?;
    paced(all.chunk_by_mut(|a, b| pile(*a) == pile(*b)), pace, |pile| {
        pile.sort_unstable();
        Ok(())
    })?;
    Ok(all)
}

#[inline]
fn paced<T>(
    items: impl Iterator<Item = T>,
    pace: ThrottleFn<'_>,
    mut work: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    for (index, item) in items.enumerate() {
        if index % 1024 == 1023 {
            pace(0)?;
        }
        work(item)?;
    }
    Ok(())
}

#[cfg(test)]
#[cfg(feature = "sim")]
mod tests {
    use super::*;
    use crate::sim::{SimClock, SimDisk};
    use crate::{NewMessage, Store, TopicConfig};

    #[test]
    fn a_compaction_leaves_one_run_however_many_it_took_to_list_the_keys() {
        let (disk, clock) = (SimDisk::new(1), SimClock::new());
        let options = Store::options().small_tuning().disk(&disk).clock(&clock);
        let store = options.config(|config| config.compaction_threads(0)).open("store").unwrap();
        let topic = store.create_topic("t", TopicConfig::default()).unwrap();
        let keys: Vec<_> = (0..crate::config::Tuning::small().run_distinct_entries * 23 / 2)
            .map(usize::to_le_bytes)
            .collect();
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
