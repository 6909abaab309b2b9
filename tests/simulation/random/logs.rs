//! The anomalies of Jepsen's Kafka workload, for queues that are never compacted.

use std::collections::BTreeMap;
use std::ops::Range;

/// A queue's messages by offset. No value is sent twice, but for an idempotent producer's retries.
pub type Log = BTreeMap<u64, u64>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    /// At this offset, by this time.
    Acknowledged(u64, i64),
    Unknown,
    /// It was refused as not written, or its transaction was aborted.
    Aborted,
}

#[derive(Debug)]
pub struct Batch {
    pub queue: u32,
    pub values: Range<u64>,
    pub sent: i64,
    pub fate: Fate,
}

/// What one read of a replica has shown.
#[derive(Debug)]
pub struct Poll {
    pub queue: u32,
    pub from: u64,
    pub messages: Log,
}

#[derive(Default)]
pub struct Logs {
    pub batches: Vec<Batch>,
    pub polls: Vec<Poll>,
}

impl Logs {
    /// Checks all that clients have seen of a queue against how it has ended.
    pub fn check(&self, queue: u32, log: &Log) {
        let mut offsets = BTreeMap::new();
        for (offset, value) in log {
            if let Some(first) = offsets.insert(*value, *offset) {
                panic!("queue {queue}: {value} is repeated, at {first} and {offset}");
            }
        }
        let mut stored = Vec::new();
        for batch in self.batches.iter().filter(|it| it.queue == queue) {
            let found = Vec::from_iter(batch.values.clone().map(|value| offsets.remove(&value)));
            let first = found[0];
            let is_whole = (0..).zip(&found).all(|(nth, it)| *it == first.map(|first| first + nth));
            assert!(is_whole, "{batch:?} is torn or reordered: {found:?}");
            match batch.fate {
                Fate::Acknowledged(offset, _) => {
                    assert!(first == Some(offset), "{batch:?} is lost: {first:?}")
                }
                Fate::Aborted => assert!(first.is_none(), "{batch:?} is stored at {first:?}"),
                Fate::Unknown => {}
            }
            stored.extend(first.map(|offset| (offset, batch)));
        }
        assert!(offsets.is_empty(), "queue {queue} has messages that nobody sent: {offsets:?}");
        check_order(stored);
        for poll in self.polls.iter().filter(|it| it.queue == queue) {
            let Some(last) = poll.messages.keys().last() else { continue };
            let is_same = log.range(poll.from..=*last).eq(&poll.messages);
            assert!(is_same, "an offset has had two messages, or a read has skipped one: {poll:?}");
        }
    }
}

/// A batch that was sent after another was acknowledged comes after it.
fn check_order(mut stored: Vec<(u64, &Batch)>) {
    stored.sort_by_key(|(offset, _)| *offset);
    let mut last_sent = i64::MIN;
    for (_, batch) in stored {
        let is_overtaken = matches!(batch.fate, Fate::Acknowledged(_, at) if at < last_sent);
        assert!(!is_overtaken, "{batch:?} is behind a batch that was sent at {last_sent}");
        last_sent = last_sent.max(batch.sent);
    }
}
