//! Backups of a store that is in use.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use lastword::sim::{Effect, Fault, Keep, Operation, OperationKind};
use lastword::{ErrorKind, GroupOffset, OpenMode, ReadOptions, Reads, RepairMode, Topic};

use super::{end, log};
use crate::support::files_ending;
use crate::support::rig::{DAY, Rig, config, fill, pairs, refused, table, write};

fn restore(rig: &Rig) -> Topic {
    let found = rig.options.verify("backup", None).unwrap();
    assert!(found.is_sound(), "{found:?}");
    rig.options.clone().mode(OpenMode::Existing).open("backup").unwrap().topic("t").unwrap()
}

#[test]
fn a_backup_is_on_disk_and_holds_all_that_was_committed() {
    let rig = Rig::new();
    let topic = rig.topic("segment.bytes=2KiB queues=2 durability=buffered");
    fill(&topic, 0..200, 0);
    topic.split(1).unwrap();
    fill(&topic, 100..150, 1);
    topic.compact().unwrap();
    fill(&topic, 140..160, 2);
    rig.store.create_topic("empty", config("")).unwrap();
    rig.store.alter(|config| config.set("group.auto.create", "true")).unwrap();
    let before = (log(&topic), topic.config(), topic.lineage().unwrap());

    let report = rig.store.backup("backup").unwrap();
    assert_eq!((report.topics, report.messages), (2, before.0.len() as u64));
    assert!(report.bytes_linked > report.bytes_copied && report.bytes_copied != 0);
    rig.disk.cut_power(Keep::Nothing);
    let topic = restore(&rig);
    assert!((log(&topic), topic.config(), topic.lineage().unwrap()) == before);
    drop(topic);
    assert!(rig.options.open("backup").unwrap().config().group_auto_create);
}

#[test]
fn a_backup_and_its_store_go_their_own_ways() {
    let rig = Rig::new();
    let topic = rig.topic("segment.bytes=2KiB");
    let first = fill(&topic, 0..100, 0);
    rig.store.backup("backup").unwrap();
    let second = fill(&topic, 0..100, 1);
    topic.compact().unwrap();
    let restored = restore(&rig);
    assert_eq!(table(&restored), first);
    fill(&restored, 0..100, 2);
    restored.compact().unwrap();
    assert_eq!(table(&topic), second);
}

#[test]
fn after_a_restore_only_positions_past_the_backup_rebuild() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    write(&topic, "a=1 b=1");
    rig.store.backup("backup").unwrap();
    write(&topic, "c=1");
    let [mut within, mut past] = [2, 3].map(|offset| queue.position(offset).unwrap());

    let restored = restore(&rig);
    write(&restored, "d=1 e=1");
    let queue = restored.queue(0).unwrap();
    assert_eq!(queue.read_from(&mut within, ReadOptions::default()).unwrap().len(), 2);
    refused(queue.read_from(&mut past, ReadOptions::default()), ErrorKind::PositionLost, "rebuild");
}

#[test]
fn a_restored_queue_resumes_above_all_that_the_original_handed_out() {
    let mut rig = Rig::new();
    let topic = rig.topic("durability=buffered");
    write(&topic, "a=1 b=1");
    rig.store.backup("backup").unwrap();
    write(&topic, "c=1 d=1");
    let topic = rig.cut_power();
    write(&topic, "e=1");
    let bare_offsets = [4, end(&topic)];

    let restored = restore(&rig);
    write(&restored, "x=1 y=1 z=1");
    for offset in bare_offsets {
        let read = restored.queue(0).unwrap().read(offset, ReadOptions::default()).unwrap();
        assert_eq!(read.len(), 3);
    }
    assert_eq!(table(&restored), pairs("a=1 b=1 x=1 y=1 z=1"));
}

#[test]
fn a_restore_skips_no_offsets_in_a_sealed_or_a_replicated_queue() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1");
    topic.split(0).unwrap();
    topic.queue(1).unwrap().replica().lead(1).unwrap();
    rig.store.backup("backup").unwrap();
    let queues = restore(&rig).queues().unwrap();
    let ends: Vec<_> = queues.iter().map(|queue| queue.offsets().unwrap().end).collect();
    assert!(ends[..2] == [1, 1] && ends[2] > 1 << 44, "{ends:?}");
}

#[test]
fn groups_are_backed_up_verified_and_repaired_with_the_store() {
    let rig = Rig::new();
    write(&rig.topic(""), "a=1 b=1");
    rig.store.create_topic("groups", Default::default()).unwrap();
    let committed = [GroupOffset::new("t", 0, 1)];
    rig.store.group("readers").unwrap().commit(&committed).unwrap();
    assert_eq!(rig.store.backup("backup").unwrap().topics, 2);

    let mut manifests = files_ending(&rig.disk, "manifest").into_iter();
    rig.disk.remove(manifests.find(|path| path.starts_with("/backup/internal")).unwrap()).unwrap();
    assert!(!rig.options.verify("backup", None).unwrap().is_sound());
    // A user's topic of the name is another topic.
    assert!(rig.options.verify("backup", Some("groups")).unwrap().is_sound());
    let report = rig.options.repair("backup", Some("internal/groups"), RepairMode::Apply).unwrap();
    assert_eq!(report.queues[0].topic, "internal/groups");
    let offsets = rig.options.open("backup").unwrap().group("readers").unwrap().offsets().unwrap();
    assert_eq!(offsets, rig.store.group("readers").unwrap().offsets().unwrap());
    assert_eq!(offsets.len(), 1);
}

#[test]
fn where_links_are_refused_segments_are_copied() {
    let rig = Rig::new();
    let written = fill(&rig.topic("segment.bytes=2KiB"), 0..100, 0);
    rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Link).always());
    assert_eq!(rig.store.backup("backup").unwrap().bytes_linked, 0);
    rig.disk.cut_power(Keep::Nothing);
    assert_eq!(table(&restore(&rig)), written);
}

#[test]
fn writes_splits_and_compaction_during_a_backup_do_not_show_in_it() {
    let rig = Rig::new();
    let topic = rig.topic("segment.bytes=2KiB");
    fill(&topic, 0..100, 0);
    topic.split(0).unwrap();
    fill(&topic, 0..50, 1);
    let before = table(&topic);
    rig.disk.inject(Fault::new(Effect::Hang).on(OperationKind::Link));
    std::thread::scope(|scope| {
        let backup = scope.spawn(|| rig.store.backup("backup"));
        rig.disk.wait_until_hanging();
        topic.merge(1, 2).unwrap();
        fill(&topic, 0..100, 2);
        write(&topic, "key-00070");
        rig.clock.advance(2 * DAY);
        topic.compact().unwrap();
        rig.disk.heal();
        backup.join().unwrap().unwrap();
    });
    assert_eq!(table(&restore(&rig)), before);
}

#[test]
fn a_read_only_store_is_backed_up_though_its_writer_has_compacted() {
    let rig = Rig::new();
    let topic = rig.topic("segment.bytes=2KiB");
    let written = fill(&topic, 0..100, 0);
    let reader = rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap();
    fill(&topic, 0..30, 1);
    topic.compact().unwrap();
    reader.backup("backup").unwrap();
    assert_eq!(table(&restore(&rig)), written);
}

#[test]
fn a_segment_that_shrinks_before_it_is_copied_fails_the_backup() {
    let rig = Rig::new();
    fill(&rig.topic("segment.bytes=2KiB"), 0..100, 0);
    rig.store.close().unwrap();
    let options = rig.options.clone().mode(OpenMode::ReadOnly).reads(Reads::Plain);
    let reader = options.open("store").unwrap();
    let first = files_ending(&rig.disk, ".seg").remove(0);
    let bytes = rig.disk.read(&first).unwrap();
    let linked = AtomicBool::new(false);
    let after_link =
        move |it: &Operation| linked.fetch_or(it.kind() == OperationKind::Link, SeqCst);
    rig.disk.inject(Fault::new(Effect::Hang).when(after_link));
    rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Link).always());
    std::thread::scope(|scope| {
        let backup = scope.spawn(|| reader.backup("backup"));
        rig.disk.wait_until_hanging();
        rig.disk.write(&first, &bytes[..bytes.len() / 2]).unwrap();
        rig.disk.release();
        assert!(backup.join().unwrap().is_err());
    });
}

#[test]
fn a_backup_that_is_cut_short_never_passes_for_a_whole_one() {
    let rig = Rig::new();
    let written = fill(&rig.topic("segment.bytes=2KiB"), 0..50, 0);
    rig.store.close().unwrap();
    for step in 0.. {
        let disk = rig.disk.fork(step);
        let options = rig.options.clone().disk(&disk).mode(OpenMode::Existing);
        let store = options.open("store").unwrap();
        disk.inject(Fault::new(Effect::PowerCut(Keep::Random)).after(step));
        let done = store.backup("backup").is_ok();
        disk.heal();
        match options.open("backup") {
            Ok(backup) => assert_eq!(table(&backup.topic("t").unwrap()), written),
            Err(_) => assert!(!done),
        }
        if done {
            return;
        }
    }
}

#[test]
fn a_backup_refuses_a_directory_in_use_and_a_store_with_a_missing_segment() {
    let rig = Rig::new();
    fill(&rig.topic("segment.bytes=2KiB"), 0..100, 0);
    refused(rig.store.backup("store"), ErrorKind::AlreadyExists, "not empty");
    rig.disk.remove(&files_ending(&rig.disk, ".seg")[1]).unwrap();
    refused(rig.store.backup("backup"), ErrorKind::Damaged, "00000002.seg");
    assert!(rig.disk.files().iter().all(|path| !path.starts_with("/backup")));
}
