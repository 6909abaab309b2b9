//! A queue's counters say what its statistics do, and cost nothing that grows with its keys.

use lastword::{CompactionState, GroupOffset, Reads};

use crate::support::rig::*;

#[test]
fn counters_read_no_file_and_give_the_garbage_that_the_compactor_last_found() {
    let rig = Rig::with(|options| options.reads(Reads::Plain));
    let (topic, queue) = rig.queue("min.cleanable.dirty.ratio=0.9");
    fill(&topic, 0..5000, 0);
    fill(&topic, 0..1000, 1);
    rig.pass(HOUR);
    let garbage = topic.counters().unwrap()[0].garbage_bytes;
    assert!(garbage > 0 && garbage == stats(&queue).garbage_bytes);

    fill(&topic, 0..1000, 2);
    let before = rig.disk.counts();
    let counters = topic.counters().unwrap().remove(0);
    assert_eq!(rig.disk.counts(), before);
    assert_eq!((counters.end, counters.messages, counters.garbage_bytes), (7000, 7000, garbage));

    topic.compact().unwrap();
    queue.trim(2000).unwrap();
    let (counters, stats) = (topic.counters().unwrap().remove(0), stats(&queue));
    assert_eq!((counters.start, counters.messages, counters.garbage_bytes), (2000, 4000, 0));
    assert_eq!((counters.bytes, counters.failing), (stats.bytes, false));
}

#[test]
fn counters_show_an_erasure_that_is_overdue() {
    let rig = Rig::new();
    let topic = rig.topic("max.compaction.lag.ms=1h");
    let overdue = || topic.counters().unwrap()[0].overdue;
    topic.put("k", "old").unwrap();
    topic.put("k", "new").unwrap();
    assert_eq!(overdue(), None);
    rig.clock.advance(3 * HOUR);
    assert_eq!(overdue(), Some(2 * HOUR));
    topic.compact().unwrap();
    assert_eq!(overdue(), None);
}

#[test]
fn counters_give_the_state_of_compaction_that_the_statistics_do() {
    use CompactionState::*;
    let rig = Rig::new();
    let (topic, queue) = rig.queue("min.cleanable.dirty.ratio=0.9 delete.retention.ms=1m");
    let assert_state = |state| {
        rig.pass(HOUR);
        assert_eq!(
            (topic.counters().unwrap()[0].compaction, stats(&queue).compaction),
            (state, state)
        );
    };
    fill(&topic, 0..100, 0);
    assert_state(Clean);
    fill(&topic, 0..10, 1);
    assert_state(BelowRatio);
    rig.store.group("readers").unwrap().commit(&[GroupOffset::new("t", 0, 110)]).unwrap();
    topic.delete("key-00000").unwrap();
    rig.pass(HOUR);
    topic.compact().unwrap();
    assert_state(HeldByGroup);
    topic.alter(|config| config.set("cleanup.policy", "delete")).unwrap();
    assert_state(Off);
}

#[test]
fn a_groups_queues_are_those_of_its_description_and_need_no_read_where_there_are_no_gaps() {
    let rig = Rig::with(|options| options.reads(Reads::Plain));
    let (topic, group) = (rig.topic(""), rig.store.group("readers").unwrap());
    fill(&topic, 0..500, 0);
    fill(&topic, 200..500, 1);
    group.commit(&[GroupOffset::new("t", 0, 100)]).unwrap();
    let before = rig.disk.counts();
    assert_eq!(group.queues().unwrap()[0].lag, Some(700));
    assert_eq!(rig.disk.counts(), before);
    topic.compact().unwrap();
    assert_eq!(group.queues().unwrap()[0].lag, Some(400));
    assert_eq!(group.queues().unwrap(), group.describe().unwrap().queues);
}
