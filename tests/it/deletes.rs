//! Tombstones: when they go, and that nothing comes back when they do.

use lastword::{AppendOptions, Header, NewMessage, ProducerSequence};

use crate::support::rig::*;
use crate::support::{files_ending, files_holding, tamper};

#[test]
fn a_tombstone_stays_for_its_retention_by_the_engines_clock() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=1");
    let (ancient, future) = (NewMessage::tombstone("a"), NewMessage::tombstone("b"));
    topic.append_batch(&[ancient.timestamp(0), future.timestamp(i64::MAX)]).unwrap();
    rig.clock.advance(DAY - SECOND);
    topic.compact().unwrap();
    let queue = rig.reopen().queue(0).unwrap();
    assert_eq!((offsets(&queue), stats(&queue).tombstones), (vec![2, 3], 2));

    // The rewrite did not start the time anew.
    assert_eq!(rig.pass(SECOND).tombstones_dropped, 2);
    assert_eq!((offsets(&queue), stats(&queue).dropped_below), (vec![], 4));
}

#[test]
fn only_the_tombstones_whose_time_has_come_are_dropped() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("delete.retention.ms=2h");
    for batch in ["a=1 b=1 c=1 a", "b", "c"] {
        write(&topic, batch);
        rig.clock.advance(HOUR);
    }
    topic.compact().unwrap();
    assert_eq!(offsets(&queue), [5]);
}

#[test]
fn an_idle_topic_forgets_a_deleted_key_even_if_its_files_were_touched() {
    let mut rig = Rig::new();
    let topic = rig.topic("max.compaction.lag.ms=1h");
    let kept = fill(&topic, 0..100, 0);
    write(&topic, "secret-key=secret-value");
    write(&topic, "secret-key");
    rig.store.close().unwrap();
    rig.clock.advance(HOUR);
    rig.disk.files().iter().for_each(|file| tamper(&rig.disk, file, |_| ()));
    let topic = rig.open();
    rig.pass(SECOND);
    assert!(files_holding(&rig.disk, b"secret-value").is_empty());
    assert_eq!(files_holding(&rig.disk, b"secret-key").len(), 1);
    rig.pass(DAY);
    assert!(files_holding(&rig.disk, b"secret").is_empty());
    assert_eq!(table(&topic), kept);
}

#[test]
fn a_value_in_a_mostly_live_segment_does_not_outlast_its_tombstone() {
    for wait in [SECOND, 2 * DAY] {
        let mut rig = Rig::new();
        let topic = rig.topic("segment.bytes=4KiB");
        write(&topic, "k=value");
        let mut expected = fill(&topic, 0..100, 0);
        for round in 0..40 {
            expected.extend(fill(&topic, 100..110, round));
            if round == 20 {
                write(&topic, "k");
            }
        }
        assert_ne!(rig.pass(wait).messages_removed, 0);
        rig.disk.kill();
        for index in [".keys", ".idx"].iter().flat_map(|suffix| files_ending(&rig.disk, suffix)) {
            rig.disk.remove(index).unwrap();
        }
        let topic = rig.open();
        assert_eq!((value(&topic, "k"), table(&topic)), (None, expected));
        assert_eq!(topic.stats().unwrap()[0].tombstones, u64::from(wait < DAY));
    }
}

#[test]
fn every_write_path_deletes_and_an_empty_value_stays() {
    for compression in crate::compression::CODECS {
        let rig = Rig::new();
        let (topic, queue) =
            rig.queue(&format!("delete.retention.ms=0 compression.type={compression}"));
        write(&topic, "single=1 batch=1 queue=1 headers=1 submitted=1 empty=1");
        let (padding, tombstone) =
            ("x".repeat(500), |key: &'static str| NewMessage::tombstone(key));
        let headers = [Header::new("why", &padding)];
        topic.delete("single").unwrap();
        topic.append_batch(&[tombstone("batch"), NewMessage::new("large", &padding)]).unwrap();
        queue.append(tombstone("queue")).unwrap();
        topic.append(tombstone("headers").headers(&headers).tag("tag")).unwrap();
        let producer =
            AppendOptions::default().producer(ProducerSequence { id: 1, epoch: 0, sequence: 0 });
        queue.submit(&[tombstone("submitted")], producer).unwrap().wait().unwrap();
        write(&topic, "empty= large");
        assert_eq!(table(&topic), pairs("empty="));
        topic.compact().unwrap();
        assert_eq!((table(&topic), stats(&queue).messages), (pairs("empty="), 1));
    }
}

#[test]
fn no_key_is_lost_or_mistaken_when_all_hashes_are_equal() {
    let mut rig = Rig::with(|options| options.constant_key_hash());
    let (topic, queue) = rig.queue("segment.bytes=1KiB delete.retention.ms=1h");
    let mut expected = fill(&topic, 0..60, 0);
    rig.pass(SECOND);
    expected.extend(fill(&topic, 20..40, 1));
    for key in ["key-00003", "key-00025"] {
        write(&topic, key);
        expected.remove(key);
    }
    assert_eq!(table(&topic), expected);
    rig.pass(10 * SECOND);
    assert_eq!((table(&topic), value(&topic, "key-99999")), (expected.clone(), None));
    rig.pass(HOUR);
    topic.compact().unwrap();
    assert_eq!(stats(&queue).messages, 58);
    assert_eq!(table(&rig.reopen()), expected);
}

#[test]
fn keys_that_look_like_the_engines_own_bytes_are_only_keys() {
    let mut rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let options = |sequence| {
        let producer = ProducerSequence { id: 7, epoch: 0, sequence };
        AppendOptions::default().host_value(b"host").producer(producer)
    };
    let first = [NewMessage::new("host", "first")];
    queue.submit(&first, options(0)).unwrap().wait().unwrap();
    let files = rig.disk.files().into_iter().map(|file| rig.disk.read(file).unwrap());
    let mut keys: Vec<_> = files.map(|bytes| bytes[..bytes.len().min(400)].to_vec()).collect();
    keys.extend([b"host".to_vec(), 7u64.to_le_bytes().to_vec(), vec![0, 0, 0, 1], vec![]]);
    keys.push(topic.snapshot().unwrap().checkpoint().to_bytes());
    keys.iter().chain(&keys).for_each(|key| _ = topic.put(key, key).unwrap());
    topic.compact().unwrap();

    let topic = rig.reopen();
    for key in &keys {
        assert_eq!(topic.get(key).unwrap().unwrap().value().unwrap(), key);
    }
    assert_eq!(topic.queue(0).unwrap().submit(&first, options(0)).unwrap().offsets(), 0..1);
}

#[test]
fn a_tombstone_outlives_the_value_that_an_ancestor_holds() {
    let rig = Rig::new();
    let topic = rig.topic("delete.retention.ms=1h");
    let kept = fill(&topic, 0..100, 0);
    write(&topic, "k=ancient");
    let [low, high] = topic.split(0).unwrap();
    write(&topic, "k");
    topic.merge(low, high).unwrap();
    assert_eq!(rig.pass(HOUR).tombstones_dropped, 1);
    assert!(files_holding(&rig.disk, b"ancient").is_empty());
    assert_eq!(table(&topic), kept);
}
