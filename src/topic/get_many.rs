//! Looking many keys up at once.
//!
//! One lookup waits for memory three times in a row: for its slot in the index, for its entry, and
//! for its message. Here a group of keys takes each of those steps together, so the waits overlap.

use super::{Layout, SnapshotInner, TopicInner};
use crate::error::Result;
use crate::index::{FoundRecord, IndexView, Probe};
use crate::log::Ends;
use crate::message::Message;

/// About as many loads as a core keeps in flight.
const GROUP_KEYS: usize = 16;
/// The keys that share one view of each queue. Compaction makes no more than these start again.
const VIEW_KEYS: usize = 1024;

pub(crate) fn get_many(topic: &TopicInner, keys: &[&[u8]]) -> Result<Vec<Option<Message>>> {
    let mut values = Vec::with_capacity(keys.len());
    for keys in keys.chunks(VIEW_KEYS) {
        let (changes, layout, before) = (topic.changes(), topic.layout()?, values.len());
        let firsts = first_queues(&layout, keys);
        let found = views_of(&layout, &firsts).and_then(|views| {
            let view_of = |index| &views[views.partition_point(|(other, _)| *other < index)].1;
            let is_live = |index, message: &Message| layout.is_live(index, message);
            let find = |index: usize, hash, key: &[u8]| layout.queues[index].index.find(hash, key);
            find_all(&layout, (keys, &firsts), view_of, is_live, find, &mut values)
        });
        // Single lookups start again if a file goes from under them, or a parent is compacted.
        let is_reshaped = || topic.last_layout().has_lineage() && topic.changes() != changes;
        if found.is_err() || is_reshaped() || topic.dir.env.decisions.has_doubts() {
            values.truncate(before);
            for key in keys {
                values.push(topic.get(key)?);
            }
        }
    }
    Ok(values)
}

pub(crate) fn get_many_in(
    snapshot: &SnapshotInner,
    keys: &[&[u8]],
) -> Result<Vec<Option<Message>>> {
    let SnapshotInner { pins, layout, now, .. } = snapshot;
    let (firsts, mut values) = (first_queues(layout, keys), Vec::with_capacity(keys.len()));
    let is_live = |index: usize, it: &Message| pins[index].view.version.log.is_live(it, now);
    let find = |index: usize, hash, key: &[u8]| pins[index].view.indexed().find(hash, key);
    let found =
        find_all(layout, (keys, &firsts), |index| &pins[index].view, is_live, find, &mut values);
    found.map(|()| values).map_err(|error| snapshot.root_cause(error))
}

/// For each key, the queue in which its search begins. Under manual routing that is only a guess.
fn first_queues(layout: &Layout, keys: &[&[u8]]) -> Vec<usize> {
    keys.iter().map(|key| if layout.takes_any_key() { 0 } else { layout.owner_of(key) }).collect()
}

/// A view of each of these queues, after its index and in that order.
fn views_of(layout: &Layout, indexes: &[usize]) -> Result<Vec<(usize, IndexView)>> {
    let mut views = Vec::<(usize, IndexView)>::new();
    for index in indexes {
        let place = views.binary_search_by_key(index, |(other, _)| *other);
        if let (Err(place), Some(queue)) = (place, layout.queues.get(*index)) {
            queue.index.prepare_secondary();
            views.insert(place, (*index, queue.index.versions.view(Ends::committed)?));
        }
    }
    Ok(views)
}

/// Appends the keys' values to `out`. `view_of` gives each key's first queue, and `find` searches
/// any other.
fn find_all<'a>(
    layout: &Layout,
    (keys, firsts): (&[&[u8]], &[usize]),
    view_of: impl Fn(usize) -> &'a IndexView,
    is_live: impl Fn(usize, &Message) -> Result<bool>,
    find: impl Fn(usize, u64, &[u8]) -> Result<Option<FoundRecord>>,
    out: &mut Vec<Option<Message>>,
) -> Result<()> {
    if layout.queues.is_empty() {
        out.extend(keys.iter().map(|_| None));
        return Ok(());
    }
    let (hasher, mut probes) = (layout.dir.env.hasher, Vec::with_capacity(GROUP_KEYS));
    for (keys, firsts) in keys.chunks(GROUP_KEYS).zip(firsts.chunks(GROUP_KEYS)) {
        let group = || keys.iter().zip(firsts);
        probes.extend(
            group().map(|(key, first)| Probe::begin(view_of(*first).indexed(), hasher.hash(key))),
        );
        probes.iter().for_each(Probe::load_entries);
        probes.iter_mut().for_each(Probe::load_message);
        for ((key, first), probe) in group().zip(probes.drain(..)) {
            let in_first = probe.finish(key)?;
            out.push(match in_first {
                Some(found) if layout.is_keyed() => {
                    let message = found.into_message(layout.file.nodes[*first].number);
                    is_live(*first, &message)?.then_some(message)
                }
                _ => layout.find_value(key, &is_live, |index| match index == *first {
                    true => Ok(in_first.clone()),
                    false => find(index, probe.hash, key),
                })?,
            });
        }
    }
    Ok(())
}
