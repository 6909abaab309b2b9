//! The log as a table.

mod conditions;
mod erasure;
mod expiry;
mod history;
mod index;
mod many;
mod memtables;
mod past;
mod positions;
mod ranges;
mod reasons;
mod resume;
mod resume_random;
mod selection;
mod snapshots;
mod versions;
mod view;
mod watch;

use lastword::sim::OperationKind;
use lastword::{Message, NewMessage, Reads, Result, TableEvent, Topic};

use crate::support::rig::*;

/// Messages as `key=value`, or `key` for a tombstone, in the order in which they come.
fn words(messages: impl Iterator<Item = Result<Message>>) -> String {
    let word = |message: Message| match message.value() {
        Some(_) => format!("{}={}", text(message.key()), text(message.value())),
        None => text(message.key()),
    };
    messages.map(|message| word(message.unwrap())).collect::<Vec<_>>().join(" ")
}

/// A store in which each read of a file is an operation that can be counted.
fn counting_reads() -> Rig {
    Rig::with(|options| options.reads(Reads::Plain))
}

/// How many times `work` reads a segment, in a store that is [`counting_reads`].
fn segment_reads(rig: &Rig, work: impl FnOnce()) -> usize {
    let (_, operations) = rig.disk.record(work);
    let reads = operations.iter().filter(|operation| operation.kind() == OperationKind::Read);
    reads.filter(|read| read.path().extension().is_some_and(|it| it == "seg")).count()
}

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
