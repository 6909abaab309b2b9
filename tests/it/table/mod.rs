//! The log as a table.

mod conditions;
mod erasure;
mod expiry;
mod index;
mod memtables;
mod positions;
mod snapshots;
mod view;
mod watch;

use lastword::{NewMessage, TableEvent, Topic};

use crate::support::rig::*;

/// An event as `key=value`, `-key`, or `|` for the marker.
fn word(event: &TableEvent) -> String {
    match event {
        TableEvent::Put(message) => format!("{}={}", text(message.key()), text(message.value())),
        TableEvent::Removed { key, .. } => format!("-{}", text(Some(key))),
        TableEvent::CaughtUp => "|".into(),
        other => panic!("{other:?}"),
    }
}

/// Changes a table as an event says, which must not be to remove a key that it lacks.
fn apply(table: &mut Table, event: &TableEvent) {
    match event {
        TableEvent::Put(message) => table.extend([pair(message)]),
        TableEvent::Removed { key, .. } => assert!(table.remove(&text(Some(key))).is_some()),
        TableEvent::CaughtUp => {}
        other => panic!("{other:?}"),
    }
}

/// Some random writes, expiries, compactions, splits and merges.
fn churn(rig: &Rig, topic: &Topic, random: &mut fastrand::Rng) {
    for _ in 0..random.u32(..20) {
        let (key, value) = (random.u32(5..20).to_string(), random.u16(..).to_string());
        let put = NewMessage::new(&key, &value).tag(["red", "blue"][random.usize(..2)]);
        match random.u32(..20) {
            0 => _ = topic.compact().unwrap(),
            1 | 2 => _ = rig.pass(HOUR),
            3 => reshape(topic, random),
            4..8 => _ = topic.delete(&key).unwrap(),
            8 | 9 => _ = topic.append(put.ttl(HOUR)).unwrap(),
            _ => _ = topic.append(put).unwrap(),
        }
    }
}

fn reshape(topic: &Topic, random: &mut fastrand::Rng) {
    let mut open = topic.lineage().unwrap();
    open.retain(|queue| queue.children.is_empty());
    open.sort_by_key(|queue| queue.hash_range.start);
    match &open[random.usize(..open.len())..] {
        [a, b, ..] if random.bool() => _ = topic.merge(a.queue, b.queue).unwrap(),
        rest => _ = topic.split(rest[0].queue).unwrap(),
    }
}
