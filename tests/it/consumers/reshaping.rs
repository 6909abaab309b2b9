//! Splits and merges themselves.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use lastword::sim::{Effect, Fault, Keep};
use lastword::{Condition, ErrorKind, NewMessage};

use super::*;
use crate::support::rig::{
    DAY, HOUR, SECOND, Table, fill, messages, refused, stats, table, value, write,
};
use crate::support::{files_ending, files_holding};

fn segments_of(rig: &Rig, queue: u32) -> usize {
    let files = files_ending(&rig.disk, ".seg");
    files.iter().filter(|path| path.parent().unwrap().ends_with(queue.to_string())).count()
}

#[test]
fn children_take_the_next_numbers_and_begin_at_their_parents_greatest_end() {
    let rig = Rig::new();
    let topic = rig.topic("queues=3");
    write(&topic, &format!("{0}=1 {0}=2 {0}=3 {1}=1", key_in(&topic, 1), key_in(&topic, 0)));
    assert_eq!((topic.merge(1, 0).unwrap(), topic.split(3).unwrap()), (3, [4, 5]));

    let lineage = topic.lineage().unwrap();
    let [merged, low, high] = [3, 4, 5].map(|queue| &lineage[queue]);
    assert_eq!((&merged.parents[..], &merged.children[..]), (&[0, 1][..], &[4, 5][..]));
    assert_eq!([merged, low, high].map(|it| it.first_offset), [3; 3]);
    assert_eq!(
        (low.hash_range.start..high.hash_range.end, low.hash_range.end),
        (merged.hash_range.clone(), high.hash_range.start)
    );
    refused(topic.split(3), ErrorKind::InvalidInput, "sealed");
    refused(topic.merge(4, 2), ErrorKind::InvalidInput, "not neighbours");
    refused(topic.merge(4, 4), ErrorKind::InvalidInput, "not neighbours");
    refused(topic.split(9), ErrorKind::NotFound, "no queue 9");
}

#[test]
fn writers_are_rerouted_without_an_error_and_conditions_stay_exact() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let (original, stop) = (topic.queue(0).unwrap(), AtomicBool::new(false));
    let (progress, steps) = std::sync::mpsc::sync_channel(0);
    let increment = || loop {
        let current = topic.get("counter").unwrap();
        let count = current.as_ref().map_or(0, |it| text(it.value()).parse().unwrap()) + 1u32;
        let condition = current.map_or(Condition::Absent, |it| Condition::Offset(it.offset()));
        match topic.append(NewMessage::new("counter", &count.to_string()).when(condition)) {
            Ok(_) => return,
            Err(error) => assert_eq!(error.kind(), ErrorKind::ConditionFailed, "{error}"),
        }
    };
    let writer = |id: u32| {
        let mut rounds = 0;
        while !stop.load(Ordering::Relaxed) {
            original.append(NewMessage::new(&format!("own-{id}"), &rounds.to_string())).unwrap();
            fill(&topic, 10 * id..10 * id + 10, rounds);
            increment();
            rounds += 1;
            _ = progress.try_send(());
        }
        rounds
    };
    let rounds: u32 = thread::scope(|scope| {
        let writers = [0, 1, 2].map(|id| scope.spawn(move || writer(id)));
        (0..12).fold(0, |queue, _| {
            steps.recv().unwrap();
            let [low, high] = topic.split(queue).unwrap();
            steps.recv().unwrap();
            topic.merge(low, high).unwrap()
        });
        stop.store(true, Ordering::Relaxed);
        writers.into_iter().map(|writer| writer.join().unwrap()).sum()
    });
    let mut sink = Sink::default();
    sink.apply(&drain(&mut topic.consumer().open().unwrap()));
    assert_eq!((sink.count, &sink.table["counter"]), (12 * rounds as usize, &rounds.to_string()));
    assert_eq!(sink.table, table(&topic));
}

#[test]
fn only_an_atomic_batch_that_now_spans_two_queues_is_refused() {
    let rig = Rig::new();
    let (topic, parent) = rig.queue("");
    let keys = topic.split(0).unwrap().map(|child| key_in(&topic, child));
    let batch = keys.each_ref().map(|key| NewMessage::new(key, "1"));
    refused(parent.append_batch(&batch), ErrorKind::InvalidInput, "more than one queue");
    assert!(table(&topic).is_empty());
    assert_eq!(parent.append_batch(&[batch[1]; 2]).unwrap().queue, 2);
    assert_eq!(topic.append_batch(&batch).unwrap().len(), 2);
}

#[test]
fn a_childs_write_retires_the_parents_value_and_its_files_go_only_when_it_is_empty() {
    let mut rig = Rig::new();
    let (topic, parent) = rig.queue("");
    write(&topic, "a=first-a b=first-b");
    topic.split(0).unwrap();
    write(&topic, "a=2");
    topic.compact().unwrap();
    assert_eq!(shown(&messages(&parent)), "b=first-b");
    assert!(files_holding(&rig.disk, b"first-a").is_empty() && segments_of(&rig, 0) == 1);

    write(&topic, "b=2");
    topic.compact().unwrap();
    assert_eq!(segments_of(&rig, 0), 0);
    let topic = rig.reopen();
    assert_eq!(topic.lineage().unwrap()[0].children, [1, 2]);
    assert_eq!(topic.queue(0).unwrap().offsets().unwrap().end, 2);
}

#[test]
fn an_empty_sealed_queue_remembers_the_tombstones_that_it_dropped() {
    let mut rig = Rig::new();
    let topic = rig.topic("delete.retention.ms=0");
    write(&topic, "k=1");
    let saved = topic.snapshot().unwrap().checkpoint();
    write(&topic, "k");
    topic.split(0).unwrap();
    topic.compact().unwrap();
    assert_eq!(segments_of(&rig, 0), 0);
    let mut consumer = rig.reopen().consumer().checkpoint(saved).open().unwrap();
    refused(consumer.poll(1, NOW), ErrorKind::PositionLost, "queue 0");
}

#[test]
fn a_childs_tombstone_outlives_every_ancestors_value() {
    let mut rig = Rig::new();
    let topic = rig.topic("delete.retention.ms=0 segment.bytes=1KiB");
    write(&topic, "k=first-value");
    fill(&topic, 0..100, 0);
    let [low, high] = topic.split(0).unwrap();
    write(&topic, "k=second-value");
    let child = topic.merge(low, high).unwrap();
    write(&topic, "k");
    rig.store.close().unwrap();

    // Compaction is cut short at every step. Wherever it stops, the key must not come back.
    for step in 0.. {
        let disk = rig.disk.fork(step);
        let options = rig.options.clone().disk(&disk);
        let topic = options.open("store").unwrap().topic("t").unwrap();
        disk.inject(
            Fault::new(Effect::Fail).when(|it| it.kind().changes_disk()).after(step).always(),
        );
        let finished = topic.compact().is_ok() && disk.counts().faults == 0;
        disk.cut_power(Keep::Random);
        disk.heal();
        let topic = options.open("store").unwrap().topic("t").unwrap();
        assert_eq!((value(&topic, "k"), table(&topic).len()), (None, 100), "step {step}");
        if finished {
            assert_eq!(stats(&topic.queue(child).unwrap()).messages, 0);
            break;
        }
    }
    rig.open();
    (0..3).for_each(|_| _ = rig.pass(HOUR));
    rig.pass(DAY);
    assert!(files_holding(&rig.disk, b"-value").is_empty());
}

#[test]
fn a_power_cut_at_any_step_of_a_split_leaves_the_old_queues_or_the_new() {
    for step in 0.. {
        let mut rig = Rig::new();
        let topic = rig.topic("durability=buffered");
        let written = fill(&topic, 0..10, 0);
        rig.disk.inject(Fault::new(Effect::Fail).after(step).always());
        let acknowledged = topic.split(0).is_ok();
        rig.disk.cut_power(Keep::Random);
        rig.disk.heal();
        let topic = rig.open();
        match topic.queues().unwrap().len() {
            // The parent is synced first, even in a relaxed mode.
            3 => assert_eq!(table(&topic), written, "step {step}"),
            queues => {
                assert!(queues == 1 && !acknowledged && topic.split(0).is_ok(), "step {step}")
            }
        }
        assert_eq!(fill(&topic, 0..10, 1), table(&topic));
        if acknowledged {
            break;
        }
    }
}

#[test]
fn after_a_hundred_splits_and_merges_a_look_up_reads_no_more_than_before() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let mut written = fill(&topic, 0..100, 0);
    let cost = || {
        value(&topic, "key-00000").unwrap();
        let before = rig.disk.counts().bytes_read;
        assert!(value(&topic, "key-00000").is_some() && value(&topic, "absent").is_none());
        rig.disk.counts().bytes_read - before
    };
    let at_first = cost();
    (1..=50).fold(0, |queue, round| {
        let [low, high] = topic.split(queue).unwrap();
        written.extend(fill(&topic, round..round + 2, round));
        topic.merge(low, high).unwrap()
    });
    assert!(cost() <= at_first.max(1) * 2, "{} after {at_first}", cost());
    let mut sink = Sink::default();
    sink.apply(&drain(&mut topic.consumer().open().unwrap()));
    assert_eq!((&sink.table, table(&topic)), (&written, written.clone()));
}

#[test]
fn look_ups_soon_pass_over_ancestors_that_lack_the_key() {
    let rig = Rig::new();
    let topic = rig.topic("segment.bytes=1KiB");
    let (mut open, mut expected) = (0, Table::new());
    for round in 0..50 {
        expected.extend(fill(&topic, round * 40..round * 40 + 20, round));
        let [low, high] = topic.split(open).unwrap();
        expected.extend(fill(&topic, round * 40 + 20..round * 40 + 40, round));
        open = topic.merge(low, high).unwrap();
    }
    rig.pass(SECOND);
    let bytes_to_miss = |keys: std::ops::Range<u32>| {
        let before = rig.disk.counts().bytes_read;
        keys.for_each(|key| assert_eq!(value(&topic, &format!("absent-{key}")), None));
        rig.disk.counts().bytes_read - before
    };
    let at_first = bytes_to_miss(0..10);
    bytes_to_miss(10..100);
    rig.store.maintain().unwrap();
    let later = bytes_to_miss(100..110);
    assert!(later * 10 < at_first, "{later} bytes against {at_first}");
    for (key, latest) in expected.iter().step_by(7) {
        assert_eq!(value(&topic, key).as_ref(), Some(latest));
    }
}
