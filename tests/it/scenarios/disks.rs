//! Power cuts, failed syncs, torn tails and full disks.

use std::thread;

use lastword::sim::{Effect, Fault, Keep, OperationKind as Kind, SimDisk};
use lastword::{
    Appended, ErrorKind, GroupOffset, Outcome, Reads, Result, Store, StoreConfig, Topic,
};

use crate::support::rig::{
    Rig, config, fill, offsets, pairs, refused, scanned, stats, table, write,
};
use crate::support::{files_ending, tamper};

const TOPICS: [&str; 2] = ["t", "u"];

/// What one writer had acknowledged.
#[derive(Default)]
struct Acknowledged {
    messages: Vec<(String, Appended)>,
    commit: Option<GroupOffset>,
}

/// Makes a topic and a group, and writes and commits until the power goes.
fn write_until_stopped(store: &Store, writer: usize, done: &mut Acknowledged) -> Result<()> {
    let (name, group) = (TOPICS[writer % 2], store.group(&format!("group-{writer}"))?);
    let made = store.create_topic(name, config("queues=2 segment.bytes=1KiB"));
    let topic = made.or_else(|_| store.topic(name))?;
    group.create()?;
    loop {
        let key = format!("{writer}-{}", done.messages.len());
        let place = topic.put(&key, [b'.'; 200])?;
        done.messages.push((key, place));
        if place.queue == 0 {
            let commit = GroupOffset::new(name, 0, place.offset + 1);
            group.commit(std::slice::from_ref(&commit))?;
            done.commit = Some(commit);
        }
    }
}

#[test]
fn all_that_several_writers_had_acknowledged_survives_a_power_cut_anywhere() {
    let (mut messages, mut commits) = (0, 0);
    for point in (0..900).step_by(11) {
        let rig = Rig::with(|options| options.config(|config| config));
        rig.disk.inject(Fault::new(Effect::PowerCut(Keep::Random)).after(point));
        let (store, mut acknowledged) = (&rig.store, <[Acknowledged; 4]>::default());
        thread::scope(|scope| {
            for (writer, done) in acknowledged.iter_mut().enumerate() {
                scope.spawn(move || write_until_stopped(store, writer, done).unwrap_err());
            }
        });
        let store = rig.options.open("store").unwrap();
        for (writer, done) in acknowledged.iter().enumerate() {
            for (key, place) in &done.messages {
                let found = store.topic(TOPICS[writer % 2]).unwrap().get(key).unwrap().unwrap();
                assert_eq!((found.queue(), found.offset()), (place.queue, place.offset));
                messages += 1;
            }
            if let Some(commit) = &done.commit {
                let found = store.group(&format!("group-{writer}")).unwrap().offsets().unwrap();
                assert!(found[0].offset >= commit.offset, "{found:?} is behind {commit:?}");
                commits += 1;
            }
        }
    }
    assert!(messages > 1000 && commits > 50, "{messages} messages and {commits} commits");
}

#[test]
fn a_failed_sync_refuses_writes_until_a_reopen_and_loses_nothing_acknowledged() {
    let mut rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let mut expected = fill(&topic, 0..10, 1);
    rig.disk.inject(Fault::new(Effect::Fail).on(Kind::Sync));
    let unsure = "?".repeat(20_000);
    assert_eq!(topic.put("unsure", &unsure).unwrap_err().outcome(), Outcome::Unknown);
    let error = refused(topic.put("refused", ""), ErrorKind::QueueFailed, "reopened");
    assert_eq!(error.outcome(), Outcome::NotWritten);
    refused(queue.flush(), ErrorKind::QueueFailed, "reopened");
    assert_eq!(table(&topic), expected);

    // The cache still shows the message, so the reopen takes it, and must then write it afresh.
    queue.reopen().unwrap();
    expected.insert("unsure".into(), unsure);
    expected.extend(fill(&topic, 10..20, 1));
    assert_eq!(table(&rig.cut_power()), expected);
}

#[test]
fn a_relaxed_append_whose_loss_recovery_could_not_notice_is_not_acknowledged() {
    let mut rig = Rig::with(|options| options.reads(Reads::Plain)).refusing_journal();
    let (topic, queue) = rig.queue("durability=buffered");
    write(&topic, "a=1");
    queue.flush().unwrap();
    rig.disk.inject(Fault::new(Effect::Fail).path("marks").always());
    rig.disk.inject(Fault::new(Effect::Fail).on(Kind::Sync));
    assert_eq!(topic.put("b", "1").unwrap_err().outcome(), Outcome::Unknown);
    assert_eq!(offsets(&queue), [0]);
    queue.flush().unwrap_err();
    rig.disk.kill();
    rig.disk.heal();
    rig.disk.evict_cache();
    assert_eq!(rig.open().put("c", "1").unwrap().offset, 1);
}

#[test]
fn a_topic_that_an_error_kept_from_opening_works_once_the_error_has_passed() {
    let rig = Rig::new();
    write(&rig.topic(""), "a=1");
    rig.disk.kill();
    rig.disk.inject(Fault::new(Effect::Fail).path("/t.").always());
    let store = rig.options.open("store").unwrap();
    refused(store.topic("t"), ErrorKind::Io, "simulated");
    rig.disk.heal();
    assert_eq!(table(&store.topic("t").unwrap()), pairs("a=1"));
}

#[test]
fn a_large_key_index_that_outlasts_a_power_cut_is_whole_and_needs_no_rebuilding() {
    let rig = Rig::new();
    let keys: Vec<_> = (0..70_000u32).map(u32::to_le_bytes).collect();
    let messages: Vec<_> = keys.iter().map(|key| lastword::NewMessage::new(key, "")).collect();
    rig.topic("").append_batch(&messages).unwrap();
    rig.store.close().unwrap();
    let run = files_ending(&rig.disk, ".keys").remove(0);
    let before = rig.disk.read(&run).unwrap();
    rig.disk.cut_power(Keep::Nothing);
    assert!(rig.disk.read(&run).unwrap() == before);
}

#[test]
fn a_snapshot_keeps_its_files_when_a_reopen_finds_that_a_failed_commit_happened() {
    let rig = Rig::with(|options| options.reads(Reads::Plain).max_open_files(4));
    let (topic, queue) = rig.queue("segment.bytes=1KiB");
    let frozen = fill(&topic, 0..100, 1);
    let snapshot = topic.snapshot().unwrap();
    rig.disk.inject(Fault::new(Effect::Fail).on(Kind::Sync).path("manifest"));
    queue.trim(90).unwrap_err();
    queue.reopen().unwrap();
    assert_eq!(queue.offsets().unwrap().start, 90);
    assert_eq!(scanned(snapshot.scan()), frozen);
    drop(snapshot);
    assert_eq!(files_ending(&rig.disk, ".seg").len(), stats(&queue).segments.len());
}

/// A killed store with two synced messages and an unsynced batch, and where that batch lies.
fn with_unsynced_batch() -> (Rig, std::path::PathBuf, std::ops::Range<usize>) {
    let rig = Rig::without_journal();
    let (topic, queue) = rig.queue("");
    write(&topic, "a=1 b=1");
    let start = stats(&queue).bytes as usize;
    rig.disk.inject(Fault::new(Effect::Kill).on(Kind::Sync));
    let lost = [lastword::NewMessage::new("a", "2"), lastword::NewMessage::new("c", "2")];
    topic.append_batch(&lost).unwrap_err();
    rig.disk.heal();
    let file = files_ending(&rig.disk, ".seg").remove(0);
    let end = rig.disk.read(&file).unwrap().iter().rposition(|byte| *byte != 0).unwrap() + 1;
    (rig, file, start..end)
}

fn open_on(rig: &Rig, disk: &SimDisk) -> Topic {
    rig.options.clone().disk(disk).open("store").unwrap().topic("t").unwrap()
}

fn check_only_the_synced_prefix_is_kept(rig: &Rig, disk: &SimDisk) {
    assert_eq!(open_on(rig, disk).put("d", "3").unwrap().offset, 2);
    disk.cut_power(Keep::Random);
    assert_eq!(table(&open_on(rig, disk)), pairs("a=1 b=1 d=3"));
}

#[test]
fn an_unsynced_batch_that_is_cut_or_zeroed_at_any_byte_goes_whole() {
    let (rig, file, batch) = with_unsynced_batch();
    assert!(batch.len() > 60);
    for (cut, len) in batch.flat_map(|cut| [(cut, cut), (cut, 5000)]) {
        let disk = rig.disk.fork(cut as u64);
        tamper(&disk, &file, |bytes| {
            bytes.truncate(cut);
            bytes.resize(len, 0);
        });
        check_only_the_synced_prefix_is_kept(&rig, &disk);
    }
}

#[test]
fn a_torn_tail_is_reported_and_still_repaired_after_an_open_that_failed_halfway() {
    let (rig, file, batch) = with_unsynced_batch();
    tamper(&rig.disk, &file, |bytes| bytes[batch.end - 1] = 0xff);
    let whole = rig.disk.fork(0);
    let (topic, operations) = whole.record(|| open_on(&rig, &whole));
    let cut = stats(&topic.queue(0).unwrap()).recovery.unwrap().cut;
    assert!(
        file.ends_with(&cut[0].file) && cut[0].bytes == (batch.start as u64..batch.end as u64),
        "{cut:?}"
    );

    for point in 0..operations.len() as u64 {
        let disk = rig.disk.fork(point);
        disk.inject(Fault::new(Effect::Fail).after(point).always());
        drop(rig.options.clone().disk(&disk).open("store"));
        disk.heal();
        check_only_the_synced_prefix_is_kept(&rig, &disk);
    }
}

#[test]
fn a_store_on_a_full_disk_opens_reads_and_makes_room() {
    let durabilities = ["sync", "buffered"].into_iter().cycle();
    for (room, durability) in (0..12).map(|pages| pages * 4096).zip(durabilities) {
        let mut rig = Rig::new();
        let topic = rig.topic(&format!("segment.bytes=10KiB durability={durability}"));
        let spare = rig.store.create_topic("spare", config("segment.bytes=64KiB")).unwrap();
        (0..30).for_each(|key| _ = spare.put([key], [1; 30_000]).unwrap());
        fill(&topic, 0..200, 1);
        let mut expected = fill(&topic, 0..200, 2);

        // It fills during an append or a roll, and a compaction still finds room.
        rig.disk.set_capacity(Some(rig.disk.used_bytes() + room));
        let full =
            (0..).map(|key| (format!("more-{key}"), "x".repeat(900))).find_map(|(key, value)| {
                topic.put(&key, &value).map(|_| expected.insert(key, value)).err()
            });
        assert_eq!(
            full.map(|it| (it.kind(), it.outcome())),
            Some((ErrorKind::DiskFull, Outcome::NotWritten))
        );
        topic.compact().unwrap();
        rig.disk.kill();

        let topic = rig.open();
        assert_eq!(table(&topic), expected);
        topic.alter(|config| config.set("delete.retention.ms", "1h")).unwrap();
        rig.store.alter(|config| config.set("group.grace.ms", "1s")).unwrap();
        rig.store.topic("spare").unwrap().queue(0).unwrap().trim(2).unwrap();
        rig.store.delete_topic("spare").unwrap();

        expected.extend(fill(&topic, 0..50, 3));
        topic.compact().unwrap();
        assert_eq!(offsets(&topic.queue(0).unwrap()).len(), expected.len());
        assert_eq!(table(&rig.cut_power()), expected);
    }
}

#[test]
fn compaction_needs_only_a_few_segments_of_free_space() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("segment.bytes=8KiB");
    let mut expected = fill(&topic, 0..3000, 1);
    (0..3000).step_by(10).for_each(|key| expected.extend(fill(&topic, key..key + 3, 2)));
    assert!(stats(&queue).segments.len() > 30);
    rig.disk.set_capacity(Some(rig.disk.used_bytes() + 4 * 8192));
    topic.compact().unwrap();
    assert_eq!(offsets(&queue).len(), expected.len());
}

#[test]
fn a_merge_that_finds_a_recovery_undone_does_that_first() {
    let mut rig = Rig::new();
    let mut topic = rig.topic("");
    for batch in ["a=1", "b=1"] {
        write(&topic, batch);
        rig.disk.kill();
        topic = rig.open();
    }
    write(&topic, "c=1");
    rig.disk.kill();
    // Recovery fails at the open and in the first upkeep, and then the merge gets to it.
    rig.disk.inject(Fault::new(Effect::Fail).on(Kind::Sync).path("manifest.tmp").times(2));
    let topic = rig.open();
    rig.store.maintain().unwrap_err();
    assert_eq!(stats(&topic.queue(0).unwrap()).segments.len(), 1);
    write(&topic, "d=1");
    assert_eq!(table(&rig.reopen()), pairs("a=1 b=1 c=1 d=1"));
}

#[test]
fn a_reopen_that_finds_less_than_was_read_shortens_no_file_under_its_reader() {
    let rig = Rig::without_journal();
    let (topic, queue) = rig.queue("durability=buffered");
    write(&topic, "a=1");
    queue.flush().unwrap();
    topic.put("lost", "?".repeat(20_000)).unwrap();
    let held = topic.get("lost").unwrap().unwrap();
    rig.disk.inject(Fault::new(Effect::Fail).on(Kind::Sync));
    queue.flush().unwrap_err();
    rig.disk.evict_cache();

    queue.reopen().unwrap();
    assert_eq!(rig.disk.violations(), [""; 0]);
    assert_eq!((held.offset(), table(&topic)), (1, pairs("a=1")));
}

#[test]
fn what_a_failed_sync_lost_is_no_damage_when_it_leaves_the_cache_after_a_restart() {
    for synced in ["", "a=1"] {
        let limit = |config: StoreConfig| config.compaction_threads(0).unsynced_max_bytes(64 << 10);
        let mut rig = Rig::with(|options| options.config(limit)).refusing_journal();
        let topic = rig.topic("durability=buffered");
        synced.split_whitespace().for_each(|batch| write(&topic, batch));
        rig.store.flush().unwrap();
        let lost = topic.put("b", [b'.'; 10_000]).unwrap();
        rig.disk.inject(Fault::new(Effect::Fail).on(Kind::Sync));
        rig.store.flush().unwrap_err();
        rig.disk.kill();

        let topic = rig.open();
        assert!(topic.get("b").unwrap().is_some());
        rig.disk.evict_cache();
        refused(topic.put("c", "1"), ErrorKind::QueueFailed, "never synced");
        topic.queue(0).unwrap().reopen().unwrap();
        assert_eq!(table(&topic), pairs(synced));
        assert!(topic.put("c", "1").unwrap().offset > lost.offset);
    }
}

/// Reserved space holds zeros, so the part that this does not write is there all the same.
fn fail_a_write_that_lands_whole(rig: &Rig, topic: &Topic) {
    rig.disk.inject(Fault::new(Effect::FailPartway).on(Kind::Write).path(".seg"));
    assert_eq!(topic.put("failed", [0; 3000]).unwrap_err().outcome(), Outcome::Unknown);
}

/// Appends unsynced, and cuts the power in many ways.
fn check_that_the_failed_write_takes_no_later_offset(rig: &Rig, topic: &Topic) {
    let later = topic.put("later", "1").unwrap();
    for disk in (0..40).map(|seed| rig.disk.fork(seed)) {
        disk.cut_power(Keep::Random);
        let store = rig.options.clone().disk(&disk).open("store").unwrap();
        let failed = store.topic("t").unwrap().get("failed").unwrap();
        assert_ne!(failed.map(|message| message.offset()), Some(later.offset));
    }
}

#[test]
fn a_failed_write_that_landed_whole_never_takes_the_offset_of_a_later_message() {
    let rig = Rig::with(|options| options.reads(Reads::Plain));
    let topic = rig.topic("durability=buffered");
    write(&topic, "a=1");
    rig.store.flush().unwrap();
    fail_a_write_that_lands_whole(&rig, &topic);
    check_that_the_failed_write_takes_no_later_offset(&rig, &topic);
    let [failed, _] = files_ending(&rig.disk, ".seg").try_into().unwrap();
    assert!(rig.disk.read(failed).unwrap().len() < 3000);
}

#[test]
fn a_failed_write_that_landed_whole_is_not_cut_off_before_its_segment_is_committed() {
    let mut rig = Rig::with(|options| options.reads(Reads::Plain));
    write(&rig.topic(""), "a=1");
    let topic = rig.reopen();
    fail_a_write_that_lands_whole(&rig, &topic);
    rig.disk.inject(Fault::new(Effect::Kill).on(Kind::Create).path("manifest"));
    topic.put("b", "1").unwrap_err();

    // The cut would not be durable, and the segment would pass for one that was closed cleanly.
    let [failed] = files_ending(&rig.disk, ".seg").try_into().unwrap();
    assert!(rig.disk.read(failed).unwrap().len() > 3000);
    let topic = rig.open();
    topic.alter(|config| config.set("durability", "buffered")).unwrap();
    check_that_the_failed_write_takes_no_later_offset(&rig, &topic);
}

#[test]
fn a_close_after_a_failed_split_is_clean() {
    let mut rig = Rig::new();
    let topic = rig.topic("durability=buffered");
    write(&topic, "a=1");
    topic.compact().unwrap();
    rig.disk.inject(Fault::new(Effect::Fail).on(Kind::Create).path("manifest").always());
    topic.split(0).unwrap_err();
    rig.disk.heal();
    topic.compact().unwrap();
    rig.store.maintain().unwrap();
    rig.store.close().unwrap();
    assert_eq!(rig.cut_power().put("b", "1").unwrap().offset, 1);
}
