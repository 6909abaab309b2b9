//! Transactions in one store. Its crash points, random histories and replicas have theirs too.

mod bank;
mod commits;
mod compaction;
mod consumers;
mod copies;
mod epochs;
mod producers;
mod readers;

use std::collections::HashMap;

use lastword::{
    Isolation, Message, NewMessage, Queue, ReadOptions, Result, Topic, Transaction,
    TransactionalProducer,
};

use crate::support::files_ending;
use crate::support::rig::*;

/// `key=value` is a put, and a bare `key` a delete.
fn message(word: &str) -> NewMessage<'_> {
    match word.split_once('=') {
        Some((key, value)) => NewMessage::new(key, value),
        None => NewMessage::tombstone(word),
    }
}

/// A transaction of such words.
fn collect(rig: &Rig, topic: &Topic, words: &str) -> Transaction {
    let mut transaction = rig.store.transaction();
    words.split_whitespace().for_each(|word| _ = transaction.append(topic, message(word)));
    transaction
}

fn shown(messages: impl IntoIterator<Item = Message>) -> String {
    let word = |message: Message| match message.value() {
        Some(_) => format!("{}={}", text(message.key()), text(message.value())),
        None => text(message.key()),
    };
    messages.into_iter().map(word).collect::<Vec<_>>().join(" ")
}

/// All that a reader with this isolation finds, one message at a time.
fn read(queue: &Queue, isolation: Isolation) -> String {
    let (mut all, mut offset) = (Vec::new(), 0);
    loop {
        let options = ReadOptions::default().isolation(isolation).max_messages(1);
        let read = queue.read(offset, options).unwrap();
        all.extend(read.iter().map(|message| message.to_message()));
        if read.is_caught_up() {
            return shown(all);
        }
        assert!(read.next_offset() > offset, "a read at {offset} does not advance");
        offset = read.next_offset();
    }
}

fn committed(queue: &Queue) -> String {
    read(queue, Isolation::Committed)
}

/// A key that a queue owns.
fn key_in(topic: &Topic, queue: u32) -> String {
    let queue = topic.queue(queue).unwrap();
    (0..).map(|n| format!("k{n}")).find(|key| queue.owns(key)).unwrap()
}

/// Reopens the store with none of its key indexes.
fn reopen_without_indexes(rig: &mut Rig) -> Topic {
    rig.store.close().unwrap();
    files_ending(&rig.disk, ".keys").iter().for_each(|file| rig.disk.remove(file).unwrap());
    rig.open()
}

/// A transactional producer, with the sequence numbers that a client would keep.
struct Client {
    producer: TransactionalProducer,
    sequences: HashMap<(String, u32), u32>,
}

impl Client {
    /// Its transactions may stay open for ten minutes.
    fn new(rig: &Rig, name: &str) -> Self {
        let producer = rig.store.init_producer(name, 10 * MINUTE, None).unwrap();
        Self { producer, sequences: HashMap::new() }
    }

    /// Goes on after the store was opened again.
    fn reconnect(&mut self, rig: &Rig) {
        self.producer = rig.store.producer(self.producer.name(), self.producer.epoch());
    }

    fn try_send(&mut self, topic: &Topic, message: NewMessage<'_>, key: &str) -> Result<()> {
        let queue = topic.queue_for(key)?;
        let sequence = self.sequences.entry((topic.name().into(), queue.number())).or_default();
        self.producer.add_queues([&queue])?;
        self.producer.submit(&queue, &[message], *sequence)?.wait()?;
        *sequence += 1;
        Ok(())
    }

    /// Sends each word as a batch of its own.
    #[track_caller]
    fn send(&mut self, topic: &Topic, words: &str) -> &TransactionalProducer {
        for word in words.split_whitespace() {
            self.try_send(topic, message(word), word.split('=').next().unwrap()).unwrap();
        }
        &self.producer
    }
}
