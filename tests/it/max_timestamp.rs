//! The message with the greatest timestamp, and what it costs to find.

use std::cmp::Reverse;
use std::ops::Range;

use lastword::{ErrorKind, NewMessage, Queue, ReadOptions};

use crate::support::rig::*;

/// The offset and the timestamp of each message that a reader of committed messages gets.
fn stamps(queue: &Queue) -> Vec<(u64, i64)> {
    let read = queue.read(0, ReadOptions::default().max_bytes(usize::MAX)).unwrap();
    read.iter().map(|it| (it.offset(), it.timestamp())).collect()
}

fn max(queue: &Queue, offsets: Range<u64>) -> Option<(u64, i64)> {
    queue.max_by_timestamp(offsets).unwrap().map(|it| (it.offset(), it.timestamp()))
}

#[test]
fn it_is_what_a_scan_finds_through_aborts_trims_compaction_and_restarts() {
    for seed in 0..12 {
        let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let (mut topic, mut queue) = rig.queue("segment.bytes=50000");
        assert_eq!(max(&queue, 0..u64::MAX), None);
        // Timestamps fall, stay level or rise, with enough noise for ties and for outliers.
        let slope = seed as i64 % 3 - 1;
        for step in 0..120 {
            let keys = Vec::from_iter((0..random.usize(1..6)).map(|_| random.u8(..80).to_string()));
            let batch = Vec::from_iter(keys.iter().map(|key| {
                let noise = if random.u8(..40) == 0 { 500 } else { random.i64(0..20) };
                NewMessage::new(key, &[0; 900]).timestamp(slope * step + noise)
            }));
            match random.u8(..40) {
                0 => drop(topic.compact().unwrap()),
                1 => queue.trim(random.u64(0..=queue.offsets().unwrap().end)).unwrap(),
                2 => {
                    topic = rig.reopen();
                    queue = topic.queue(0).unwrap();
                }
                dice @ 3..12 => {
                    let producer = rig.store.init_producer("p", MINUTE, None).unwrap();
                    producer.add_queues([&queue]).unwrap();
                    producer.submit(&queue, &batch, 0).unwrap().wait().unwrap();
                    if dice < 9 { producer.abort() } else { producer.commit() }.unwrap();
                }
                _ => drop(queue.append_batch(&batch).unwrap()),
            }
            let (all, end) = (stamps(&queue), queue.offsets().unwrap().end);
            for offsets in [0..u64::MAX, random.u64(0..=end)..random.u64(0..=end)] {
                let within = all.iter().copied().filter(|(offset, _)| offsets.contains(offset));
                let expected = within.max_by_key(|&(offset, time)| (time, Reverse(offset)));
                assert_eq!(max(&queue, offsets), expected, "seed {seed}, step {step}");
            }
        }
    }
}

#[test]
fn it_reads_no_batch_but_the_one_that_it_returns() {
    let mut rig = Rig::new();
    let (_, queue) = rig.queue("segment.bytes=50000 cleanup.policy=delete");
    for offset in 0..300 {
        let (key, timestamp) = match offset {
            10 => ("read", 2000),
            170 => ("read", 1000),
            _ => ("skip", offset),
        };
        queue.append(NewMessage::new(key, &[0; 900]).timestamp(timestamp)).unwrap();
    }
    // Reading any other batch is then an error.
    rig.store.close().unwrap();
    for path in rig.disk.files().iter().filter(|it| it.extension().is_some_and(|it| it == "seg")) {
        let mut bytes = rig.disk.read(path).unwrap();
        while let Some(at) = bytes.windows(4).position(|it| it == b"skip") {
            bytes[at] ^= 1;
        }
        rig.disk.write(path, &bytes).unwrap();
    }
    let queue = rig.open().queue(0).unwrap();
    assert_eq!(max(&queue, 0..u64::MAX), Some((10, 2000)));
    assert_eq!(max(&queue, 11..290), Some((170, 1000)));
    refused(queue.max_by_timestamp(11..170), ErrorKind::Damaged, ".seg");
}
