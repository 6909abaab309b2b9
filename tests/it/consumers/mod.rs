//! Consumers of every kind, their groups, and the splits and merges that they follow.

mod administration;
mod ahead;
mod assigned;
mod beginnings;
mod checkpoints;
mod creation;
mod holds;
mod hosted;
mod limits;
mod listeners;
mod members;
mod offsets;
mod random;
mod reshaping;
mod sharing;

use std::collections::BTreeMap;
use std::time::Duration;

use lastword::{Consumer, Group, GroupOffset, Message, Polled, QueueState, Topic};

use crate::support::rig::{Rig, Table, pair, text};
use crate::support::{files_holding, tamper};

const NOW: Duration = Duration::ZERO;
const GRACE: Duration = Duration::from_secs(60);

/// One poll that does not wait.
fn take(consumer: &mut Consumer, max: usize) -> Vec<Message> {
    owned(&consumer.poll(max, NOW).unwrap())
}

fn owned(polled: &Polled) -> Vec<Message> {
    polled.iter().map(|message| message.to_message()).collect()
}

/// All that a consumer can be given now.
fn drain(consumer: &mut Consumer) -> Vec<Message> {
    let polls = std::iter::repeat_with(|| take(consumer, 50));
    polls.take_while(|messages| !messages.is_empty()).flatten().collect()
}

/// Messages as `write` takes them: `key=value` for a put and a bare `key` for a delete.
fn shown(messages: &[Message]) -> String {
    let word = |message: &Message| match message.value() {
        Some(_) => format!("{}={}", text(message.key()), text(message.value())),
        None => text(message.key()),
    };
    messages.iter().map(word).collect::<Vec<_>>().join(" ")
}

fn queues(consumer: &Consumer) -> Vec<u32> {
    consumer.status().iter().map(|status| status.queue).collect()
}

fn states(consumer: &Consumer) -> Vec<QueueState> {
    consumer.status().iter().map(|status| status.state).collect()
}

/// A key that a queue owns.
fn key_in(topic: &Topic, queue: u32) -> String {
    let queue = topic.queue(queue).unwrap();
    (0..).map(|n| format!("k{n}")).find(|key| queue.owns(key)).unwrap()
}

/// Makes the topic "t" and the group "team".
fn with_group(rig: &Rig, settings: &str) -> Topic {
    rig.store.group("team").unwrap().create().unwrap();
    rig.topic(settings)
}

fn team(rig: &Rig) -> Group {
    rig.store.group("team").unwrap()
}

/// Commits an offset for "team", closes the store, and flips a bit of that record.
fn commit_and_damage(rig: &Rig, offset: u64) {
    team(rig).commit(&[GroupOffset::new("t", 0, offset).metadata("marker")]).unwrap();
    rig.store.close().unwrap();
    tamper(&rig.disk, &files_holding(&rig.disk, b"marker")[0], |bytes| {
        let at = bytes.windows(6).position(|window| window == b"marker").unwrap();
        bytes[at] ^= 1;
    });
}

fn member(topic: &Topic, name: &str) -> Consumer {
    topic.consumer().join("team", name).open().unwrap()
}

/// The offsets that the group "team" has stored, in order of queue.
fn committed(rig: &Rig) -> Vec<u64> {
    rig.store.group("team").unwrap().offsets().unwrap().iter().map(|it| it.offset).collect()
}

/// What an application builds from its messages.
#[derive(Clone, Default)]
struct Sink {
    table: Table,
    latest: BTreeMap<String, u64>,
    count: usize,
}

impl Sink {
    /// Takes messages in, of which each must be newer than the last of its key.
    #[track_caller]
    fn apply(&mut self, messages: &[Message]) {
        for message in messages {
            let before = self.latest.get(&text(message.key()));
            assert!(before < Some(&message.offset()), "{message:?} came after offset {before:?}");
            self.apply_again(std::slice::from_ref(message));
        }
    }

    /// Takes messages in that may be repeats.
    fn apply_again(&mut self, messages: &[Message]) {
        for message in messages {
            self.latest.insert(text(message.key()), message.offset());
            match message.value() {
                Some(_) => self.table.extend([pair(message)]),
                None => _ = self.table.remove(&text(message.key())),
            }
            self.count += 1;
        }
    }
}
