//! Makes the store's settings, host tables, topics and queues match the metadata.

use std::collections::BTreeMap;

use lastword::{
    Bytes, EpochEnd, ErrorKind, NewMessage, Queue, Result, Role, Routing, Store, Topic,
};

use super::super::metadata::{Reshape, TopicState, Topology};

/// Keeps one write of a host table below the limit of an append.
const ROWS_PER_WRITE: usize = 1024;

pub fn apply_settings(store: &Store, topology: &Topology) -> Result<()> {
    if store.stored_config() == topology.config.value {
        return Ok(());
    }
    store.alter(|config| {
        *config = topology.config.value;
        Ok(())
    })
}

pub fn apply_table(store: &Store, name: &str, wanted: &BTreeMap<Bytes, Bytes>) -> Result<()> {
    let table = store.host_table(name)?;
    let rows = table.rows()?;
    let stored = BTreeMap::from_iter(rows.iter().filter_map(|row| row.key().zip(row.value())));
    let changed = wanted.iter().filter(|(key, value)| stored.get(&key[..]) != Some(&&value[..]));
    let removed = stored.keys().filter(|key| !wanted.contains_key(**key));
    let puts = changed.map(|(key, value)| NewMessage::new(key, value));
    let messages = Vec::from_iter(puts.chain(removed.map(|key| NewMessage::tombstone(*key))));
    messages.chunks(ROWS_PER_WRITE).try_for_each(|messages| table.write(messages))
}

pub fn delete_other_topics(store: &Store, topology: &Topology) -> Result<()> {
    let names = store.topic_names()?;
    let others = names.iter().filter(|name| !topology.topics.contains_key(*name));
    others.map(|name| store.delete_topic(name)).fold(Ok(()), Result::and)
}

/// Creates or alters a topic, and under manual routing adds and drops queues.
pub fn apply_topic(store: &Store, state: &TopicState) -> Result<Topic> {
    let create =
        || store.create_topic_with_properties(&state.name, state.config, state.properties.clone());
    let topic = match store.topic(&state.name) {
        Ok(topic) if topic.id() == state.id => topic,
        Ok(_) => store.delete_topic(&state.name).and_then(|()| create())?,
        Err(error) if error.kind() == ErrorKind::NotFound => create()?,
        Err(error) => return Err(error),
    };
    let wanted = state.config.queues(topic.config().queues);
    if topic.config() != wanted.id(None) || *topic.properties() != state.properties {
        topic.alter_with_properties(|config, properties| {
            (*config, *properties) = (wanted.id(config.id), state.properties.clone());
            Result::<()>::Ok(())
        })?;
    }
    if state.config.routing == Routing::Manual {
        let present = Vec::from_iter(topic.queues()?.iter().map(|queue| queue.number()));
        let mut dropped = present.iter().filter(|number| !state.queues.contains_key(number));
        dropped.try_for_each(|number| topic.drop_queue(*number))?;
        let mut added = state.queues.keys().filter(|number| present.binary_search(number).is_err());
        added.try_for_each(|number| topic.add_queue(*number).map(drop))?;
    }
    Ok(topic)
}

/// What [`apply_reshapes`] has done.
#[derive(PartialEq)]
pub(super) enum Reshaped {
    Nothing,
    /// There are new queues, which need roles.
    Some,
    /// A parent must catch up first.
    Waiting,
}

fn next_reshape<'a>(topic: &Topic, state: &'a TopicState) -> Option<&'a Reshape> {
    let is_applied = |it: &Reshape| it.children.iter().all(|child| topic.queue(*child).is_ok());
    state.reshapes.get(state.reshapes.partition_point(is_applied))
}

/// Whether a parent's replica has everything up to its final end.
pub(super) fn has_all(queue: &Queue, end: EpochEnd) -> bool {
    queue.offsets().is_ok_and(|it| it.end >= end.end)
        || queue.replica().end_of_epoch(u32::MAX).is_ok_and(|own| own == end)
}

/// Whether the next split or merge is of this queue, and waits for no parent's messages.
pub(super) fn can_seal(queue: &Queue, state: &TopicState) -> bool {
    let is_ready = |(number, end): &(u32, EpochEnd)| {
        let is_empty =
            |it: &Queue| it.offsets().is_ok_and(|it| it.written <= state.first_offset(*number));
        queue.topic().queue(*number).is_ok_and(|it| has_all(&it, *end) || is_empty(&it))
    };
    next_reshape(queue.topic(), state).is_some_and(|Reshape { parents, .. }| {
        parents.iter().any(|(number, _)| *number == queue.number()) && parents.iter().all(is_ready)
    })
}

/// Repeats the next split or merge that the topic lacks.
pub(super) fn apply_reshapes(topic: &Topic, state: &TopicState) -> Result<Reshaped> {
    let Some(next) = next_reshape(topic, state) else { return Ok(Reshaped::Nothing) };
    let leads =
        |it: &(u32, _)| topic.queue(it.0).is_ok_and(|it| it.replica().role() == Role::Leader);
    let is_applied =
        !next.parents.iter().any(leads) && topic.apply_reshape(&next.parents)?.is_empty();
    Ok(if is_applied { Reshaped::Some } else { Reshaped::Waiting })
}
