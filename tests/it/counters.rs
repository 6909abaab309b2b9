//! A queue's counters say what its statistics do, and cost nothing that grows with its keys.

use lastword::Reads;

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
