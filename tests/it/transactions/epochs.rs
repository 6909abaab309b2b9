//! Producers that end their epoch with each transaction, so that a delayed call cannot touch the next.

use lastword::TransactionOutcome::{self, Aborted, Committed};
use lastword::{ErrorKind, ProducerEpoch};

use super::*;

impl Client {
    /// Returns the handle on the epoch that has ended.
    #[track_caller]
    fn end_epoch(&mut self, outcome: TransactionOutcome) -> TransactionalProducer {
        let next = self.producer.end_epoch(outcome).unwrap();
        self.sequences.clear();
        std::mem::replace(&mut self.producer, next)
    }
}

#[test]
fn a_repeated_end_gives_the_same_epoch_after_a_power_cut_and_cannot_be_reversed() {
    let mut rig = Rig::new();
    let topic = rig.topic("durability=buffered");
    let mut client = Client::new(&rig, "importer");
    client.send(&topic, "a=1");
    let old = client.end_epoch(Committed).epoch();
    assert_eq!(client.producer.epoch(), ProducerEpoch { epoch: 1, ..old });

    assert_eq!(table(&rig.cut_power()), pairs("a=1"));
    let old = rig.store.producer("importer", old);
    assert_eq!(old.end_epoch(Committed).unwrap().epoch(), client.producer.epoch());
    refused(old.end_epoch(Aborted), ErrorKind::NoTransaction, "has been committed");

    Client::new(&rig, "importer");
    refused(old.end_epoch(Committed), ErrorKind::Fenced, "another instance");
}

#[test]
fn no_call_of_an_ended_epoch_touches_the_next_transaction() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let mut client = Client::new(&rig, "importer");
    client.send(&topic, "a=1");
    let old = client.end_epoch(Aborted);
    client.send(&topic, "b=1");
    refused(old.submit(&queue, &[message("c=late")], 1), ErrorKind::Fenced, "epoch 0");
    refused(old.add_queues_implicitly([&queue]), ErrorKind::Fenced, "epoch 0");
    refused(old.end_epoch(Aborted), ErrorKind::Fenced, "epoch 0");
    refused(old.commit(), ErrorKind::Fenced, "epoch 0");
    client.send(&topic, "d=1");
    client.end_epoch(Committed);
    assert_eq!(committed(&queue), "b=1 d=1");
}

#[test]
fn an_abort_ends_an_epoch_whose_first_write_has_not_arrived_and_a_commit_does_not() {
    let mut rig = Rig::new();
    rig.topic("");
    let mut client = Client::new(&rig, "importer");
    refused(client.producer.end_epoch(Committed), ErrorKind::NoTransaction, "no open transaction");
    let old = client.end_epoch(Aborted).epoch();
    let (queue, old) = (rig.cut_power().queue(0).unwrap(), rig.store.producer("importer", old));
    refused(old.add_queues_implicitly([&queue]), ErrorKind::Fenced, "epoch 0");
    assert_eq!(old.end_epoch(Aborted).unwrap().epoch(), client.producer.epoch());
}

#[test]
fn after_a_timeout_a_commit_is_fenced_and_an_abort_gives_the_next_epoch() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let mut client = Client::new(&rig, "importer");
    client.send(&topic, "a=1");
    rig.pass(11 * MINUTE);
    refused(client.producer.end_epoch(Committed), ErrorKind::Fenced, "open for too long");
    let old = client.end_epoch(Aborted);

    // The commit of a later epoch's transaction must not pass for that of the one that timed out.
    client.send(&topic, "b=1").commit().unwrap();
    refused(old.end_epoch(Committed), ErrorKind::Fenced, "epoch 0");
    assert_eq!(committed(&queue), "b=1");
}

#[test]
fn an_implicit_addition_is_refused_once_the_epoch_has_outlived_a_transaction() {
    let mut rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let mut client = Client::new(&rig, "importer");
    client.producer.add_queues_implicitly([&queue]).unwrap();
    client.end_epoch(Committed);
    client.producer.add_queues_implicitly([&queue]).unwrap();
    client.send(&topic, "a=1").abort().unwrap();

    let (queue, group) = (rig.cut_power().queue(0).unwrap(), rig.store.group("team").unwrap());
    client.reconnect(&rig);
    let producer = client.producer;
    refused(producer.add_queues_implicitly([&queue]), ErrorKind::NoTransaction, "has ended");
    producer.add_queues([&queue]).unwrap();
    producer.add_queues_implicitly([&queue]).unwrap();
    refused(producer.add_group_implicitly(&group), ErrorKind::NoTransaction, "has ended");
    producer.end_epoch(Aborted).unwrap().add_group_implicitly(&group).unwrap();
}

#[test]
fn the_last_epoch_is_followed_by_a_new_id() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    let mut client = Client::new(&rig, "importer");
    for _ in 1..i16::MAX {
        client.end_epoch(Aborted);
    }
    client.send(&topic, "a=1");
    let (old, new) = (client.end_epoch(Committed).epoch(), client.producer.epoch());
    assert!(old.epoch == 32_766 && new.epoch == 0 && new.id != old.id, "{old:?} {new:?}");

    let topic = rig.cut_power();
    let (queue, old) = (topic.queue(0).unwrap(), rig.store.producer("importer", old));
    assert_eq!(old.end_epoch(Committed).unwrap().epoch(), new);
    client.reconnect(&rig);
    client.send(&topic, "b=1");
    refused(old.submit(&queue, &[message("c=late")], 1), ErrorKind::Fenced, "epoch 32766");
    client.end_epoch(Committed);
    assert_eq!(committed(&queue), "a=1 b=1");
}
