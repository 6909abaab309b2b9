//! Looking many keys up at once.
//!
//! One lookup waits for memory twice: for its entry in the index, and then for its message. Here a
//! group of keys goes through each of those steps together, so that the waits overlap.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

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
        let found = owners_views(&layout, keys).and_then(|views| {
            let is_live = |index, message: &Message| layout.is_live(index, message);
            let find = |index: usize, hash, key: &[u8]| layout.queues[index].index.find(hash, key);
            find_all(&layout, keys, |index| &views[&index], is_live, find, &mut values)
        });
        // Single lookups start again if a file goes from under them, or a parent is compacted.
        let is_reshaped = || topic.last_layout().has_lineage() && topic.changes() != changes;
        if found.is_err() || is_reshaped() {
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
    let (SnapshotInner { pins, layout, now, .. }, mut values) =
        (snapshot, Vec::with_capacity(keys.len()));
    let is_live = |index: usize, it: &Message| pins[index].view.version.log.is_live(it, now);
    let find = |index: usize, hash, key: &[u8]| pins[index].view.indexed().find(hash, key);
    let found = find_all(layout, keys, |index| &pins[index].view, is_live, find, &mut values);
    found.map(|()| values).map_err(|error| snapshot.root_cause(error))
}

/// The queue in which the search for a key begins. Under manual routing that is only a guess.
#[inline]
fn first_queue(layout: &Layout, key: &[u8]) -> usize {
    if layout.takes_any_key() { 0 } else { layout.owner_of(key) }
}

fn owners_views(layout: &Layout, keys: &[&[u8]]) -> Result<HashMap<usize, IndexView>> {
    let mut views = HashMap::new();
    for index in keys.iter().map(|key| first_queue(layout, key)) {
        if let (Entry::Vacant(entry), Some(queue)) = (views.entry(index), layout.queues.get(index))
        {
            queue.index.prepare_secondary();
            entry.insert(queue.index.versions.view(Ends::committed)?);
        }
    }
    Ok(views)
}

/// Appends the keys' values to `out`. `view_of` gives each key's first queue, and `find` searches
/// any other.
fn find_all<'a>(
    layout: &Layout,
    keys: &[&[u8]],
    view_of: impl Fn(usize) -> &'a IndexView,
    is_live: impl Fn(usize, &Message) -> Result<bool>,
    find: impl Fn(usize, u64, &[u8]) -> Result<Option<FoundRecord>>,
    out: &mut Vec<Option<Message>>,
) -> Result<()> {
    if layout.queues.is_empty() {
        out.extend(keys.iter().map(|_| None));
        return Ok(());
    }
    let mut probes = Vec::with_capacity(GROUP_KEYS);
    for group in keys.chunks(GROUP_KEYS) {
        probes.extend(group.iter().map(|key| {
            let (index, hash) = (first_queue(layout, key), layout.dir.env.hasher.hash(key));
            (index, Probe::begin(view_of(index).indexed(), hash))
        }));
        probes.iter_mut().for_each(|(_, probe)| probe.locate());
        for (key, (first, probe)) in group.iter().zip(probes.drain(..)) {
            let find = |index| {
                if index == first { probe.finish(key) } else { find(index, probe.hash, key) }
            };
            out.push(layout.find_value(key, &is_live, find)?);
        }
    }
    Ok(())
}
