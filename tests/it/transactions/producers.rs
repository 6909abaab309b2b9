//! Transactions that stay open under a producer's id and epoch.

use std::time::Duration;

use lastword::{
    CompactionState, ErrorKind, GroupOffset, ProducerEpoch, TransactionOutcome, TransactionState,
};

use super::*;

fn is_stable(queue: &Queue) -> bool {
    queue.offsets().is_ok_and(|offsets| offsets.last_stable == offsets.end)
}

#[test]
fn an_open_transaction_holds_readers_back_and_stats_names_it() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let mut client = Client::new(&rig, "importer");
    write(&topic, "a=1");
    let began = rig.store.now();
    client.send(&topic, "b=1");
    rig.pass(MINUTE);
    write(&topic, "c=1");
    assert_eq!(committed(&queue), "a=1");
    assert_eq!(read(&queue, Isolation::Uncommitted), "a=1 b=1 c=1");

    let held = stats(&queue);
    assert_eq!((held.compaction, held.last_stable), (CompactionState::HeldByTransaction, 1));
    let open = held.held_by_transaction.unwrap();
    assert_eq!((open.name.as_deref(), open.first_offset, open.since), (Some("importer"), 1, began));
    assert_eq!(open.producer, Some(client.producer.epoch()));

    let arrival = queue.arrival(1);
    assert_eq!(arrival.wait_timeout(Duration::ZERO).unwrap(), None);
    client.producer.commit().unwrap();
    assert!(arrival.wait_timeout(Duration::ZERO).unwrap().is_some());
    assert_eq!(
        (committed(&queue), stats(&queue).held_by_transaction),
        ("a=1 b=1 c=1".into(), None)
    );
}

#[test]
fn an_open_transaction_survives_a_power_cut_and_a_retry_is_stored_once() {
    let mut rig = Rig::new();
    let topic = rig.topic("durability=buffered");
    let (mut client, offset) = (Client::new(&rig, "importer"), [GroupOffset::new("t", 0, 0)]);
    let group = |rig: &Rig| rig.store.group("team").unwrap();
    client.send(&topic, "a=1 b=1").add_group(&group(&rig)).unwrap();
    client.producer.add_offsets(&group(&rig), &offset).unwrap();

    let topic = rig.cut_power();
    let queue = topic.queue(0).unwrap();
    client.reconnect(&rig);
    assert_eq!(table(&topic), pairs(""));
    assert_eq!(group(&rig).undecided_offsets().unwrap(), [("t".into(), 0)]);
    client.producer.submit(&queue, &[message("b=1")], 1).unwrap().wait().unwrap();
    client.send(&topic, "c=1").commit().unwrap();

    assert_eq!(committed(&rig.cut_power().queue(0).unwrap()), "a=1 b=1 c=1");
    assert_eq!(group(&rig).offsets().unwrap(), offset);
    assert_eq!(group(&rig).undecided_offsets().unwrap(), []);
    client.reconnect(&rig);
    client.producer.commit().unwrap();
    refused(client.producer.abort(), ErrorKind::NoTransaction, "has been committed");
}

#[test]
fn a_new_instance_fences_the_old_one_and_aborts_its_transaction_with_its_offsets() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let (mut old, group) = (Client::new(&rig, "importer"), rig.store.group("team").unwrap());
    group.commit(&[GroupOffset::new("t", 0, 0)]).unwrap();
    old.send(&topic, "a=old").add_group(&group).unwrap();
    old.producer.add_offsets(&group, &[GroupOffset::new("t", 0, 1)]).unwrap();

    let mut new = Client::new(&rig, "importer");
    assert_eq!(new.producer.epoch(), ProducerEpoch { epoch: 1, ..old.producer.epoch() });
    refused(old.producer.submit(&queue, &[message("b=old")], 1), ErrorKind::Fenced, "epoch 0");
    refused(old.producer.commit(), ErrorKind::Fenced, "another instance");
    let again = rig.store.init_producer("importer", MINUTE, Some(old.producer.epoch()));
    refused(again, ErrorKind::Fenced, "epoch 0");
    new.send(&topic, "c=new").commit().unwrap();
    assert_eq!((committed(&queue), group.offsets().unwrap()[0].offset), ("c=new".into(), 0));
}

#[test]
fn a_transaction_is_aborted_at_its_timeout_also_across_a_restart() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    let mut client = Client::new(&rig, "importer");
    client.send(&topic, "a=1");
    write(&topic, "b=1");
    rig.pass(6 * MINUTE);
    let queue = rig.reopen().queue(0).unwrap();
    rig.pass(3 * MINUTE);
    assert!(!is_stable(&queue));
    rig.pass(MINUTE);
    assert!(is_stable(&queue) && committed(&queue) == "b=1");
    client.reconnect(&rig);
    refused(client.producer.commit(), ErrorKind::Fenced, "open for too long");
    let described = rig.store.describe_producer("importer").unwrap().unwrap();
    assert_eq!(described.state, TransactionState::Ended(TransactionOutcome::Aborted));
}

#[test]
fn the_stores_own_threads_abort_a_transaction_at_its_timeout() {
    let rig = Rig::threaded();
    let (topic, queue) = rig.queue("");
    Client::new(&rig, "importer").send(&topic, "a=1");
    rig.settle();
    rig.clock.advance(10 * MINUTE - 2 * SECOND);
    rig.run_for(1);
    assert!(!is_stable(&queue));
    rig.run_for(2);
    assert!(is_stable(&queue) && committed(&queue).is_empty());
}

#[test]
fn a_delayed_write_after_an_abort_is_refused_and_never_holds_the_stable_end_back() {
    let mut rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let mut client = Client::new(&rig, "importer");
    client.send(&topic, "a=1").abort().unwrap();
    let late = |client: &Client, queue: &Queue| {
        let sent = client.producer.submit(queue, &[message("b=late")], 1);
        refused(sent, ErrorKind::NoTransaction, "no open transaction");
        assert!(is_stable(queue) && read(queue, Isolation::Uncommitted) == "a=1");
    };
    late(&client, &queue);
    let queue = rig.cut_power().queue(0).unwrap();
    client.reconnect(&rig);
    late(&client, &queue);
}

#[test]
fn a_producer_whose_expiry_comes_due_while_its_transaction_is_open_is_not_forgotten() {
    let mut rig = Rig::new();
    rig.store.alter(|config| config.set("transactional.id.expiration.ms", "1m")).unwrap();
    let topic = rig.topic("producer.id.expiration.ms=1m producer.id.max=1 segment.ms=1m");
    let mut client = Client::new(&rig, "importer");
    client.send(&topic, "a=1");
    rig.pass(2 * MINUTE);
    Client::new(&rig, "other").send(&topic, "x=1").commit().unwrap();
    rig.pass(2 * MINUTE);

    let topic = rig.reopen();
    let queue = topic.queue(0).unwrap();
    client.reconnect(&rig);
    client.producer.submit(&queue, &[message("a=1")], 0).unwrap().wait().unwrap();
    client.send(&topic, "b=1").commit().unwrap();
    assert_eq!(committed(&queue), "a=1 x=1 b=1");

    rig.pass(2 * MINUTE);
    assert_eq!(rig.store.describe_producers().unwrap(), []);
    refused(client.producer.add_queues([&queue]), ErrorKind::NotFound, "importer");
}

#[test]
fn producers_are_refused_beyond_their_limits() {
    let rig = Rig::new();
    let init = |name: &str, timeout| rig.store.init_producer(name, timeout, None);
    refused(init("slow", HOUR), ErrorKind::InvalidInput, "transaction.max.timeout.ms");
    refused(init("", MINUTE), ErrorKind::InvalidInput, "name");
    rig.store.alter(|config| config.set("transactional.id.max", "1")).unwrap();
    init("first", MINUTE).unwrap();
    refused(init("second", MINUTE), ErrorKind::TooLarge, "transactional.id.max");
    assert_eq!(init("first", MINUTE).unwrap().epoch().epoch, 1);
}

#[test]
fn a_split_is_refused_while_a_transaction_is_open_and_leaves_the_queue_as_it_was() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let mut client = Client::new(&rig, "importer");
    client.send(&topic, "a=1");
    refused(topic.split(0), ErrorKind::InUse, "not decided");
    collect(&rig, &topic, "b=1").commit().unwrap();
    client.send(&topic, "c=1").commit().unwrap();
    topic.split(0).unwrap();
    assert_eq!(table(&topic), pairs("a=1 b=1 c=1"));
}

#[test]
fn a_transaction_commits_the_rest_when_one_of_its_topics_was_deleted() {
    let mut rig = Rig::new();
    let (topic, other) = (rig.topic(""), rig.store.create_topic("other", config("")).unwrap());
    let mut client = Client::new(&rig, "importer");
    client.send(&other, "x=1");
    client.send(&topic, "a=1");
    rig.store.delete_topic("other").unwrap();
    rig.store.create_topic("other", config("")).unwrap();
    client.producer.commit().unwrap();
    assert_eq!(table(&rig.cut_power()), pairs("a=1"));
    assert_eq!(rig.store.topic("other").unwrap().queue(0).unwrap().offsets().unwrap().end, 0);
}
