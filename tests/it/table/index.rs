//! Lookups through the stored key index.

use std::path::PathBuf;

use lastword::sim::SimDisk;
use lastword::{Header, NewMessage, OpenMode, Topic};

use crate::support::rig::*;
use crate::support::{files_ending, tamper};

/// A closed store of many segments, in which a third of the keys were replaced and one deleted.
fn indexed(rig: Rig, keys: u32, settings: &str) -> (Rig, Table) {
    let topic = rig.topic(settings);
    let mut expected = fill(&topic, 0..keys, 0);
    rig.pass(SECOND);
    expected.extend(fill(&topic, 0..keys / 3, 1));
    write(&topic, "key-00002");
    expected.remove("key-00002");
    rig.pass(SECOND);
    assert_ne!(topic.stats().unwrap()[0].index_bytes, 0);
    rig.store.close().unwrap();
    (rig, expected)
}

/// The bytes that a hit and a miss read, with all that they must do first.
fn cost_of_look_ups(rig: &mut Rig, topic: impl FnOnce(&mut Rig) -> Topic) -> u64 {
    let before = rig.disk.counts().bytes_read;
    let topic = topic(rig);
    assert!(value(&topic, "key-00001").unwrap().starts_with("round-1"));
    assert_eq!((value(&topic, "key-00002"), value(&topic, "absent")), (None, None));
    rig.disk.counts().bytes_read - before
}

fn stored_bytes(rig: &Rig) -> u64 {
    let segments = files_ending(&rig.disk, ".seg");
    segments.iter().map(|file| rig.disk.read(file).unwrap().len() as u64).sum()
}

#[test]
fn get_sees_every_acknowledged_write_and_gives_the_whole_message() {
    for durability in ["sync", "interval", "buffered"] {
        let rig = Rig::new();
        let topic = rig.topic(&format!("queues=2 segment.bytes=1KiB durability={durability}"));
        let headers = [Header::new("h", "v")];
        for step in 0..200 {
            let (key, value) = ((step % 7).to_string(), step.to_string());
            let message = NewMessage::new(&key, &value).tag("t").headers(&headers).timestamp(step);
            let place = topic.append(message).unwrap();
            if step % 50 == 49 {
                rig.pass(10 * SECOND);
            }
            let got = topic.get(&key).unwrap().unwrap();
            assert_eq!((got.queue(), got.offset()), (place.queue, place.offset));
            assert_eq!((pair(&got), got.tag(), got.timestamp()), ((key, value), Some("t"), step));
            assert_eq!(got.headers().collect::<Vec<_>>(), headers);
        }
    }
}

#[test]
fn get_answers_at_once_after_a_close_or_a_kill_without_reading_the_log() {
    // What is read from a mapping can be counted only roughly.
    let plain = Rig::with(|options| options.reads(lastword::Reads::Plain));
    let (mut rig, _) = indexed(plain, 20_000, "segment.bytes=32KiB durability=buffered");
    let stored = stored_bytes(&rig);
    let after_close = cost_of_look_ups(&mut rig, Rig::open);
    fill(&rig.store.topic("t").unwrap(), 50_000..50_100, 0);
    rig.disk.kill();
    let after_kill = cost_of_look_ups(&mut rig, Rig::open);
    assert!(after_close < stored / 20, "{after_close} of {stored} bytes");
    assert!(after_kill < stored / 10, "{after_kill} of {stored} bytes");
}

#[test]
fn get_does_not_slow_down_with_the_number_of_segments() {
    let operations = |segment_bytes: &str| {
        let rig = Rig::with(|options| options.reads(lastword::Reads::Plain));
        let (topic, queue) = rig.queue(&format!("segment.bytes={segment_bytes}"));
        for lot in 0..100 {
            fill(&topic, lot * 30..lot * 30 + 30, 0);
            rig.pass(SECOND);
        }
        let look_up = || ["key-00001", "absent"].map(|key| value(&topic, key));
        look_up();
        (stats(&queue).segments.len(), rig.disk.record(look_up).1.len())
    };
    let (few, many) = (operations("64KiB"), operations("1KiB"));
    assert!(many.0 > 50 * few.0 && many.1 <= few.1 + 6, "{many:?} against {few:?}");
}

#[test]
fn a_missing_or_damaged_index_gives_the_same_answers_and_is_rebuilt() {
    let harms: [fn(&SimDisk, &PathBuf); 6] = [
        |disk, file| disk.remove(file).unwrap(),
        |disk, file| tamper(disk, file, |bytes| bytes.fill(0)),
        |disk, file| tamper(disk, file, |bytes| bytes.truncate(bytes.len() / 2)),
        |disk, file| tamper(disk, file, |bytes| bytes.extend([0; 16])),
        |disk, file| tamper(disk, file, |bytes| bytes[20] ^= 1),
        |disk, file| tamper(disk, file, |bytes| *bytes.iter_mut().rev().nth(99).unwrap() ^= 1),
    ];
    for harm in harms {
        let (mut rig, expected) = indexed(Rig::new(), 300, "segment.bytes=2KiB");
        let sound = rig.open().stats().unwrap()[0].index_bytes;
        rig.store.close().unwrap();
        files_ending(&rig.disk, ".keys").iter().for_each(|file| harm(&rig.disk, file));
        let harmed: Vec<_> = files_ending(&rig.disk, ".keys")
            .iter()
            .map(|file| rig.disk.read(file).unwrap())
            .collect();

        let reader = rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap();
        assert_eq!(table(&reader.topic("t").unwrap()), expected);
        let topic = rig.open();
        assert_eq!(table(&topic), expected);
        rig.pass(SECOND);
        let stats = &topic.stats().unwrap()[0];
        assert!(stats.trouble.is_none() && stats.index_bytes > sound / 2, "{stats:?}");
        let rebuilt = files_ending(&rig.disk, ".keys");
        assert!(rebuilt.iter().all(|file| !harmed.contains(&rig.disk.read(file).unwrap())));
    }
}

#[test]
fn another_queues_index_is_not_believed() {
    let (mut rig, expected) = indexed(Rig::new(), 300, "queues=2 segment.bytes=2KiB");
    let files = files_ending(&rig.disk, ".keys");
    let contents: Vec<_> = files.iter().rev().map(|file| rig.disk.read(file).unwrap()).collect();
    files.iter().zip(contents).for_each(|(file, bytes)| rig.disk.write(file, &bytes).unwrap());
    assert_eq!(table(&rig.open()), expected);
}

#[test]
fn a_stored_index_keeps_colliding_keys_apart() {
    let colliding = Rig::with(|options| options.constant_key_hash());
    let (mut rig, expected) = indexed(colliding, 120, "segment.bytes=1KiB");
    let topic = rig.open();
    assert_eq!((table(&topic), value(&topic, "absent")), (expected, None));
}

/// An indexed queue that was never compacted, in which each batch has one message that is live.
fn mostly_replaced(rig: &Rig, value: impl Fn(usize) -> String) -> Table {
    rig.store.pause_compaction();
    let (topic, mut expected) = (rig.topic("queues=1"), Table::new());
    for batch in 0..40 {
        let (key, value, filler) = (format!("key-{batch}"), value(batch), "x".repeat(2000));
        let mut messages = vec![NewMessage::new("busy", &filler); 30];
        messages.insert(batch % 30, NewMessage::new(&key, &value));
        topic.append_batch(&messages).unwrap();
        expected.extend([(key, value), ("busy".into(), filler)]);
    }
    rig.pass(SECOND);
    assert_ne!(topic.stats().unwrap()[0].index_bytes, 0);
    expected
}

#[test]
fn a_scan_checks_live_messages_alone_and_names_the_damage_in_one() {
    let mut rig = Rig::new();
    let expected = mostly_replaced(&rig, |batch| format!("value-{batch}."));
    rig.store.close().unwrap();
    let file = files_ending(&rig.disk, ".seg").remove(0);
    let flip_in = |rig: &Rig, text: &[u8]| {
        let bytes = rig.disk.read(&file).unwrap();
        let at = bytes.windows(text.len()).position(|window| window == text).unwrap();
        tamper(&rig.disk, &file, |bytes| bytes[at] ^= 1);
    };
    flip_in(&rig, b"xxxx");
    assert_eq!(scanned(rig.open().snapshot().unwrap().scan()), expected);
    rig.store.close().unwrap();
    flip_in(&rig, b"value-17.");
    let scan: Result<Vec<_>, _> = rig.open().snapshot().unwrap().scan().collect();
    let error = refused(scan, lastword::ErrorKind::Damaged, "00000001.seg");
    assert!(error.damage().unwrap().offsets.as_ref().unwrap().contains(&(17 * 31 + 17)));
}

#[test]
fn a_scan_gives_each_live_message_once_whatever_its_size_and_however_it_is_read() {
    for reads in [lastword::Reads::Mapped, lastword::Reads::Plain] {
        let rig = Rig::with(|options| options.reads(reads));
        let expected = mostly_replaced(&rig, |batch| "v".repeat(batch * batch * 200));
        assert_eq!(table(&rig.store.topic("t").unwrap()), expected);
    }
}
