//! An idempotent producer's retries across splits and merges.

use lastword::{AppendOptions, ErrorKind, NewMessage, ProducerSequence, Queue, Result};

use super::Node;
use crate::support::rig::{messages, refused, write};

/// Sends a batch of `key=value` words, and says in which queue and at which offset it is.
fn send(queue: &Queue, epoch: u16, sequence: u32, batch: &str) -> Result<(u32, u64)> {
    let pairs = batch.split_whitespace().map(|word| word.split_once('=').unwrap());
    let batch: Vec<_> = pairs.map(|(key, value)| NewMessage::new(key, value)).collect();
    let producer = ProducerSequence { id: 9, epoch, sequence };
    let pending = queue.submit(&batch, AppendOptions::default().producer(producer))?;
    pending.wait().map(|()| (pending.queue(), pending.offsets().start))
}

impl Node {
    fn owner(&self, key: &str) -> Queue {
        self.topic.queue_for(key).unwrap()
    }

    fn stored(&self) -> usize {
        self.topic.queues().unwrap().iter().flat_map(messages).count()
    }

    /// A key of queue `number`.
    fn key_in(&self, number: u32) -> String {
        (0..).map(|n: u32| n.to_string()).find(|key| self.owner(key).number() == number).unwrap()
    }
}

#[test]
fn a_batch_that_is_sent_again_after_a_split_is_stored_once() {
    let mut node = Node::new("");
    let spread = "a=2 b=2 c=2 d=2 e=2 f=2 g=2 h=2";
    send(&node.queue, 0, 0, "a=1").unwrap();
    send(&node.queue, 0, 1, spread).unwrap();
    node.topic.split(0).unwrap();
    node.topic.split(node.owner("a").number()).unwrap();
    node.restart();
    for queue in [node.owner("a"), node.queue.clone()] {
        assert_eq!(send(&queue, 0, 0, "a=1").unwrap(), (0, 0));
        assert_eq!(send(&queue, 0, 1, spread).unwrap(), (0, 1));
    }
    refused(send(&node.queue, 0, 9, "a=3"), ErrorKind::InvalidInput, "sent to its child");
    let child = node.owner("a");
    assert_eq!(send(&child, 0, 9, "a=3").unwrap(), (child.number(), 9));
    assert_eq!(send(&child, 0, 1, spread).unwrap(), (0, 1));
    assert_eq!(node.stored(), 10);
}

#[test]
fn a_merges_child_tells_its_parents_batches_apart_though_they_have_the_same_numbers() {
    let node = Node::new("queues=2");
    let batches = [0, 1].map(|number| format!("{}=1", node.key_in(number)));
    let sent = |queue: &Queue, parent: usize| send(queue, 0, 0, &batches[parent]).unwrap();
    let first = [0, 1].map(|parent| sent(&node.topic.queue(parent as u32).unwrap(), parent));
    let child = node.topic.queue(node.topic.merge(0, 1).unwrap()).unwrap();
    assert_eq!(([0, 1].map(|parent| sent(&child, parent)), node.stored()), (first, 2));
}

#[test]
fn a_producer_that_begins_again_at_0_in_a_child_loses_nothing() {
    let node = Node::new("");
    (0..2).for_each(|sequence| _ = send(&node.queue, 0, sequence, "a=old").unwrap());
    node.topic.split(0).unwrap();
    let child = node.owner("a");
    for (sequence, offset) in [(0, 2), (1, 3), (0, 2)] {
        assert_eq!(send(&child, 0, sequence, "a=new").unwrap(), (child.number(), offset));
    }
}

#[test]
fn a_producer_that_begins_again_may_repeat_a_value_under_the_same_number() {
    for splits_again in [false, true] {
        let node = Node::new("");
        send(&node.queue, 0, 0, "a=starting").unwrap();
        send(&node.queue, 0, 1, "a=on").unwrap();
        node.topic.split(0).unwrap();
        send(&node.owner("a"), 0, 0, "a=off").unwrap();
        if splits_again {
            node.topic.split(node.owner("a").number()).unwrap();
        }
        let owner = node.owner("a");
        for _ in 0..2 {
            assert_eq!(send(&owner, 0, 1, "a=on").unwrap(), (owner.number(), 3));
        }
        assert_eq!(node.stored(), 4);
    }
}

#[test]
fn a_child_refuses_what_its_parent_would_have_taken_for_old() {
    let node = Node::new("");
    (0..7).for_each(|sequence| _ = send(&node.queue, 1, sequence, "a=1").unwrap());
    node.topic.split(0).unwrap();
    refused(send(&node.owner("a"), 1, 1, "a=1"), ErrorKind::OutOfSequence, "7 is due");
    refused(send(&node.owner("a"), 1, 6, "a=other"), ErrorKind::OutOfSequence, "7 is due");
    refused(send(&node.owner("a"), 0, 7, "a=1"), ErrorKind::Fenced, "has reached 1");
    assert_eq!(node.stored(), 7);
}

#[test]
fn a_retry_brings_back_no_value_that_compaction_has_removed_from_the_parent() {
    let node = Node::new("");
    (0..2).for_each(|sequence| _ = send(&node.queue, 0, sequence, "a=old").unwrap());
    node.topic.split(0).unwrap();
    write(&node.topic, "a=new");
    node.topic.compact().unwrap();
    assert_eq!(send(&node.owner("a"), 0, 1, "a=old").unwrap(), (0, 1));
    refused(send(&node.owner("a"), 0, 0, "a=old"), ErrorKind::OutOfSequence, "2 is due");
    assert_eq!(node.stored(), 1);
}
