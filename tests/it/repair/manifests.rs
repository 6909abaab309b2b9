//! Damage to the manifests of queues and topics, and to the store's own file.

use lastword::sim::{Effect, Fault, Keep, OperationKind};
use lastword::{
    AppendOptions, CleanupPolicy, ErrorKind, NewMessage, ProducerSequence, ReadOptions, RepairMode,
    Routing, StoreConfig, Topic,
};

use super::{closed, end, log, repair, segments, verify};
use crate::support::rig::{DAY, Rig, fill, pairs, refused, table, write};
use crate::support::{files_ending, tamper};

/// Removes, empties or changes every file whose name ends with `suffix`.
fn spoil(rig: &Rig, suffix: &str, how: u8) {
    for path in files_ending(&rig.disk, suffix) {
        match how {
            0 => rig.disk.remove(path).unwrap(),
            1 => rig.disk.write(path, b"").unwrap(),
            _ => tamper(&rig.disk, &path, |bytes| bytes[20] ^= 1),
        }
    }
}

/// A topic that was written, compacted and written again.
fn worked(rig: &Rig) -> Topic {
    let topic = rig.topic("segment.bytes=2KiB");
    fill(&topic, 0..100, 0);
    fill(&topic, 20..70, 1);
    write(&topic, "key-00003 key-00050");
    topic.compact().unwrap();
    fill(&topic, 60..110, 2);
    topic
}

#[test]
fn a_lost_queue_manifest_is_rebuilt_from_the_segments() {
    for how in 0..3 {
        let mut rig = Rig::new();
        let topic = worked(&rig);
        let (before, mut position) = (log(&topic), topic.queue(0).unwrap().position(9).unwrap());
        rig.store.close().unwrap();
        spoil(&rig, "manifest", how);
        assert!(verify(&rig).damage[0].damage().unwrap().file.ends_with("manifest"));

        let files = segments(&rig);
        let [queue] = &repair(&rig).queues[..] else { panic!() };
        assert!(queue.manifest_rebuilt && queue.lost.is_empty() && queue.skipped.is_none());
        assert_eq!((queue.set_aside.len(), segments(&rig)), (usize::from(how != 0), files));
        let topic = rig.open();
        assert!(log(&topic) == before && end(&topic) == 202);
        let read = topic.queue(0).unwrap().read_from(&mut position, ReadOptions::default());
        refused(read, ErrorKind::PositionLost, "rebuild");
    }
}

#[test]
fn a_manifest_that_lost_edits_is_rebuilt() {
    for marks_too in [false, true] {
        let mut rig = Rig::new();
        let topic = worked(&rig);
        let path = files_ending(&rig.disk, "manifest").remove(0);
        let old = rig.disk.read(&path).unwrap();
        topic.compact().unwrap();
        let before = log(&topic);
        rig.store.close().unwrap();
        rig.disk.write(&path, &old).unwrap();
        if marks_too {
            spoil(&rig, "marks", 0);
        }
        assert!(repair(&rig).queues[0].manifest_rebuilt);
        assert!(log(&rig.open()) == before);
    }
}

#[test]
fn the_table_survives_losing_the_manifest_at_any_step_of_a_compaction() {
    let rig = Rig::new();
    let expected = table(&worked(&rig));
    rig.store.close().unwrap();
    for step in 0.. {
        let disk = rig.disk.fork(step);
        let options = rig.options.clone().disk(&disk);
        let topic = options.open("store").unwrap().topic("t").unwrap();
        disk.inject(Fault::new(Effect::PowerCut(Keep::Random)).after(step));
        if topic.compact().is_ok() {
            return assert!(step > 20);
        }
        disk.remove(&files_ending(&disk, "manifest")[0]).unwrap();
        options.repair("store", None, RepairMode::Apply).unwrap();
        let topic = options.open("store").unwrap().topic("t").unwrap();
        assert_eq!(table(&topic), expected, "step {step}");
    }
}

#[test]
fn the_end_of_an_emptied_queue_outlives_its_manifest() {
    for marks_too in [false, true] {
        let mut rig = Rig::new();
        let topic = rig.topic("");
        write(&topic, "a=1 a");
        rig.clock.advance(2 * DAY);
        topic.compact().unwrap();
        rig.store.close().unwrap();
        spoil(&rig, "manifest", 0);
        if marks_too {
            spoil(&rig, "marks", 0);
        }
        repair(&rig);
        assert_eq!(end(&rig.open()), if marks_too { 1 << 32 } else { 2 });
    }
}

#[test]
fn a_rebuilt_manifest_knows_the_producers_in_its_segments() {
    let mut rig = Rig::new();
    let options =
        AppendOptions::default().producer(ProducerSequence { id: 7, epoch: 0, sequence: 0 });
    let send = |topic: &Topic| topic.queue(0)?.submit(&[NewMessage::new("a", "1")], options);
    send(&rig.topic("")).unwrap().wait().unwrap();
    rig.store.close().unwrap();
    spoil(&rig, "manifest", 2);
    repair(&rig);
    assert_eq!(send(&rig.open()).unwrap().offsets(), 0..1);
}

#[test]
fn a_child_stops_trusting_a_parent_whose_manifest_is_rebuilt() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=1");
    let path = segments(&rig).remove(0);
    topic.split(0).unwrap();
    let replaced = rig.disk.read(&path).unwrap();
    write(&topic, "a b");
    topic.compact().unwrap();
    rig.store.close().unwrap();
    rig.disk.write(path, &replaced).unwrap();
    spoil(&rig, "0/manifest", 0);
    assert_eq!(repair(&rig).queues.len(), 3);

    let topic = rig.open();
    rig.pass(2 * DAY);
    topic.compact().unwrap();
    assert!(log(&topic).is_empty());
}

#[test]
fn a_missing_queue_comes_back_empty_and_the_others_are_untouched() {
    let (mut rig, _) = closed("queues=2");
    rig.disk.remove(files_ending(&rig.disk, "1/manifest")[0].parent().unwrap()).unwrap();
    let [queue] = &repair(&rig).queues[..] else { panic!() };
    assert_eq!((queue.queue, queue.lost.first()), (1, Some(&(0..u64::MAX))));
    let topic = rig.cut_power();
    assert!(log(&topic).iter().all(|message| message.queue() == 0));
    assert_eq!(fill(&topic, 0..100, 1), table(&topic));
}

#[test]
fn a_lost_topic_manifest_comes_back_with_its_settings_and_lineage() {
    for how in 0..3 {
        let mut rig = Rig::new();
        let topic = worked(&rig);
        topic.split(0).unwrap();
        write(&topic, "key-00001 a=1");
        topic.alter(|config| config.set("segment.ms", "1h")).unwrap();
        let before = (table(&topic), topic.config(), topic.lineage().unwrap());
        rig.store.close().unwrap();
        spoil(&rig, "/topic", how);
        assert_eq!(verify(&rig).damage.len(), 1);
        let report = repair(&rig);
        assert!(report.queues.is_empty() && !report.manifests[0].settings_lost);
        let topic = rig.open();
        assert_eq!((table(&topic), topic.config(), topic.lineage().unwrap()), before);
    }
}

#[test]
fn with_every_manifest_lost_all_messages_can_be_read_and_none_is_removed() {
    let mut rig = Rig::new();
    let topic = worked(&rig);
    topic.split(0).unwrap();
    write(&topic, "key-00001 a=1 b=1 c=1");
    let before = log(&topic);
    rig.store.close().unwrap();
    ["/topic", "topic.copy", "manifest", "/store"].iter().for_each(|name| spoil(&rig, name, 0));
    assert!(repair(&rig).manifests.iter().all(|manifest| manifest.settings_lost));
    let topic = rig.open();
    let config = topic.config();
    assert_eq!((config.routing, config.cleanup_policy), (Routing::Manual, CleanupPolicy::Delete));
    rig.pass(400 * DAY);
    topic.compact().unwrap();
    assert!(log(&topic) == before);
}

#[test]
fn a_lost_store_file_is_made_anew() {
    for how in 0..3 {
        let mut rig = Rig::new();
        let expected = table(&worked(&rig));
        rig.store.close().unwrap();
        spoil(&rig, "/store", how);
        refused(rig.options.open("store"), ErrorKind::Damaged, "store");
        assert_eq!(verify(&rig).damage.len(), 1);
        assert_eq!(repair(&rig).manifests[0].topic, None);
        assert_eq!(table(&rig.open()), expected);
        assert_eq!(rig.store.config(), StoreConfig::default().compaction_threads(0));
    }
}

#[test]
fn two_directories_of_one_topic_are_left_to_a_person() {
    let mut rig = Rig::new();
    write(&rig.topic(""), "a=1");
    rig.store.close().unwrap();
    rig.disk.create_dir("store/topics/t.00000").unwrap();
    refused(rig.options.repair("store", None, RepairMode::Apply), ErrorKind::Damaged, "move one");
    rig.disk.remove("store/topics/t.00000").unwrap();
    assert_eq!(table(&rig.open()), pairs("a=1"));
}

#[test]
fn a_rebuilt_manifest_keeps_an_append_that_compaction_had_cut_in_two() {
    let mut rig = Rig::new();
    let (topic, value) = (rig.topic(""), [b'v'; 4000]);
    let keys: Vec<_> = (0..300).chain(0..100).map(|key| format!("key-{key}")).collect();
    let batch: Vec<_> = keys.iter().map(|key| NewMessage::new(key, &value)).collect();
    topic.append_batch(&batch).unwrap();
    let written = table(&topic);
    // A full disk has the segment rewritten in pieces, and only the first of them is made.
    rig.disk.set_capacity(Some(rig.disk.used_bytes()));
    rig.disk.inject(Fault::new(Effect::Kill).on(OperationKind::Create).path("-2.seg"));
    topic.compact().unwrap_err();
    rig.disk.set_capacity(None);
    assert_eq!(segments(&rig).len(), 2);
    spoil(&rig, "manifest", 0);
    repair(&rig);
    assert!(table(&rig.open()) == written);
}
