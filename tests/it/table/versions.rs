//! Versioned writes: a message is written only if its timestamp is above its key's latest.

use std::thread;

use lastword::{AppendOptions, Condition, ErrorKind, NewMessage, Outcome, Topic};

use crate::support::rig::*;

fn put<'a>(key: &'a str, value: &'a str, timestamp: i64) -> NewMessage<'a> {
    NewMessage::new(key, value).timestamp(timestamp)
}

fn written(topic: &Topic, batch: &[NewMessage<'_>]) -> Vec<bool> {
    topic.append_newer(batch).unwrap().iter().map(Option::is_some).collect()
}

#[test]
fn a_message_that_is_not_newer_than_a_value_or_a_tombstone_is_refused_with_that_message() {
    let topic = Rig::new().topic("");
    let newer = |message: NewMessage<'_>| topic.append(message.when(Condition::Newer));
    newer(put("a", "1", -5)).unwrap();
    refused(newer(put("a", "2", -5)), ErrorKind::ConditionFailed, "timestamp -5");
    topic.split(0).unwrap();
    let delete = newer(NewMessage::tombstone("a").timestamp(9)).unwrap();
    let error = refused(newer(put("a", "3", 8)), ErrorKind::ConditionFailed, "timestamp 9");
    let conflict = error.conflict().unwrap();
    assert_eq!(
        (conflict.offset, &conflict.message),
        (Some(delete.offset), &topic.latest("a").unwrap())
    );
    assert!(
        conflict.message.as_ref().is_some_and(|it| it.value().is_none())
            && table(&topic).is_empty()
    );
}

#[test]
fn a_batch_with_conditions_never_leaves_an_older_version_last() {
    let topic = Rig::new().topic("");
    let batch = |order: [i64; 2]| {
        topic.append_batch(&order.map(|it| put("a", "", it).when(Condition::Newer)))
    };
    let error = refused(batch([2, 1]), ErrorKind::ConditionFailed, "earlier message of the batch");
    assert_eq!(error.conflict().unwrap().index, 1);
    batch([1, 2]).unwrap();
}

#[test]
fn a_versioned_batch_skips_what_is_stale_in_the_log_or_in_the_batch() {
    let topic = Rig::new().topic("queues=4");
    assert_eq!(
        written(&topic, &[put("a", "5", 5), NewMessage::tombstone("b").timestamp(5)]),
        [true; 2]
    );
    let batch = [
        put("a", "4", 4),
        put("b", "5", 5),
        put("c", "2", 2),
        put("c", "1", 1),
        put("a", "6", 6),
        put("c", "3", 3),
    ];
    assert_eq!(written(&topic, &batch), [false, false, true, false, true, true]);
    assert_eq!(table(&topic), pairs("a=6 c=3"));
    assert_eq!(written(&topic, &[]), [false; 0]);
}

#[test]
fn a_versioned_batch_is_checked_whole_before_any_of_it_is_written() {
    let topic = Rig::new().topic("queues=4 cleanup.policy=delete");
    for (bad, words) in [
        (NewMessage::new("b", ""), "needs a timestamp"),
        (NewMessage::from_parts(None, Some(b"")).timestamp(1), "needs a key"),
        (put("b", "", 1).when(Condition::Absent), "no other condition"),
    ] {
        let error =
            refused(topic.append_newer(&[put("a", "1", 1), bad]), ErrorKind::InvalidInput, words);
        assert!(error.outcome() == Outcome::NotWritten && error.to_string().contains("message 1"));
    }
    assert!(table(&topic).is_empty());
}

#[test]
fn racing_writers_of_shuffled_changes_leave_the_newest_of_each_key_through_splits() {
    let topic = Rig::threaded().topic("queues=2");
    let mut changes: Vec<_> =
        (0..4000).map(|it: i64| ((it % 50).to_string(), it.to_string(), it)).collect();
    let is_delete = |version: i64| version % 3 == 0;
    let expected: Table = changes[3950..]
        .iter()
        .filter(|it| !is_delete(it.2))
        .map(|it| (it.0.clone(), it.1.clone()))
        .collect();
    fastrand::Rng::with_seed(1).shuffle(&mut changes);
    let messages = changes.iter().map(|(key, value, version)| match is_delete(*version) {
        true => NewMessage::tombstone(key).timestamp(*version),
        false => put(key, value, *version),
    });
    let messages: Vec<_> = messages.collect();
    thread::scope(|scope| {
        for share in messages.chunks(1000) {
            scope
                .spawn(|| share.chunks(7).for_each(|batch| _ = topic.append_newer(batch).unwrap()));
        }
        [0, 1, 2].into_iter().for_each(|queue| _ = topic.split(queue).unwrap());
    });
    assert_eq!(table(&topic), expected);
    for key in expected.keys() {
        assert!(
            topic
                .history(key)
                .unwrap()
                .map(|it| it.unwrap().timestamp())
                .is_sorted_by(|a, b| a > b)
        );
    }
}

#[test]
fn a_message_is_called_stale_only_once_the_newer_one_would_survive_a_power_cut() {
    let mut rig = Rig::new();
    let (topic, queue) = rig.queue("");
    drop(queue.submit(&[put("a", "2", 2)], AppendOptions::default()).unwrap());
    assert_eq!(written(&topic, &[put("a", "1", 1)]), [false]);
    assert_eq!(table(&rig.cut_power()), pairs("a=2"));
}

#[test]
fn a_tombstone_refuses_late_messages_for_delete_retention_and_no_longer() {
    let rig = Rig::new();
    let topic = rig.topic("delete.retention.ms=1h");
    written(&topic, &[NewMessage::tombstone("a").timestamp(9)]);
    rig.pass(HOUR - 2 * SECOND);
    assert_eq!(written(&topic, &[put("a", "late", 8)]), [false]);
    rig.pass(MINUTE);
    assert_eq!(written(&topic, &[put("a", "late", 8)]), [true]);
}

#[test]
fn expiry_neither_raises_a_keys_version_nor_forgets_it() {
    let mut rig = Rig::new();
    written(&rig.topic(""), &[put("a", "1", 5).ttl(SECOND)]);
    rig.pass(MINUTE);
    let topic = rig.reopen();
    topic.compact().unwrap();
    let tombstone = topic.latest("a").unwrap().unwrap();
    assert_eq!(
        (tombstone.is_expiry(), tombstone.expires(), tombstone.timestamp()),
        (true, None, rig.store.now())
    );
    assert_eq!(written(&topic, &[put("a", "1", 5), put("a", "2", 6)]), [false, true]);
}
