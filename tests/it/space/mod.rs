//! Small and full disks: the compactor keeps the room that it needs, and makes room where it can.

mod full_disk;

use std::ops::{ControlFlow, Range};
use std::sync::atomic::{AtomicBool, Ordering};

use lastword::sim::{Effect, Fault, Keep, OperationKind, SimDisk};
use lastword::{
    ErrorKind, GroupOffset, NewMessage, OpenMode, Outcome, Queue, RepairMode, Result, Store, Topic,
    TopicId,
};

use crate::support::files_ending;
use crate::support::rig::{HOUR, Rig, SECOND, config, messages, refused, stats};

const MIB: u64 = 1 << 20;
/// The bytes of a value, and how many of them make about a mebibyte.
const VALUE: usize = 4000;
const PER_MIB: u32 = 260;

fn value(key: u32, round: u32) -> Vec<u8> {
    [key.to_le_bytes(), round.to_le_bytes()].concat().repeat(VALUE / 8)
}

/// Writes one batch.
fn put(topic: &Topic, keys: impl IntoIterator<Item = u32>, round: u32) -> Result<()> {
    let pairs: Vec<_> =
        keys.into_iter().map(|key| (key.to_be_bytes(), value(key, round))).collect();
    let batch: Vec<_> = pairs.iter().map(|(key, value)| NewMessage::new(key, value)).collect();
    topic.append_batch(&batch).map(drop)
}

#[track_caller]
fn load(topic: &Topic, keys: impl IntoIterator<Item = u32>, round: u32) {
    let keys: Vec<_> = keys.into_iter().collect();
    for batch in keys.chunks(8) {
        put(topic, batch.iter().copied(), round).unwrap();
    }
}

/// Writes new keys from `first` on until one is refused, and returns that one.
#[track_caller]
fn fill_up(topic: &Topic, first: u32) -> u32 {
    let refusal = |key| Some((key, put(topic, [key], 0).err()?));
    let (key, error) = (first..).find_map(refusal).unwrap();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::DiskFull, Outcome::NotWritten));
    key
}

/// The table is `keys`, each as of its round, by a scan and by lookups.
#[track_caller]
fn assert_table(topic: &Topic, keys: Range<u32>, round: impl Fn(u32) -> u32) {
    assert_eq!(topic.snapshot().unwrap().scan().map(Result::unwrap).count(), keys.len());
    for key in keys {
        let found = topic.get(key.to_be_bytes()).unwrap();
        assert!(found.is_some_and(|it| it.value() == Some(&value(key, round(key)))), "key {key}");
    }
}

fn on_disk_of(bytes: u64, rig: Rig) -> Rig {
    rig.disk.set_capacity(Some(bytes));
    rig
}

/// Something else takes all that is free. Returns what the store uses.
fn take_the_rest(disk: &SimDisk) -> u64 {
    disk.set_capacity(Some(disk.used_bytes()));
    disk.used_bytes()
}

#[track_caller]
fn assert_sound(rig: &Rig) {
    assert_eq!(rig.disk.violations(), [""; 0]);
    let found = rig.options.verify("store", None).unwrap();
    assert!(found.is_sound(), "{found:?}");
}

/// Fills 51% of a disk with tables, and writes three times the disk in updates of random keys.
fn takes_updates(rig: Rig, topics: u32, settings: &str) {
    let rig = on_disk_of(12 * MIB, rig);
    let keys = 12 * PER_MIB * 51 / 100 / topics;
    let update = |number: u32| {
        let topic = rig.store.create_topic(&format!("t{number}"), config(settings)).unwrap();
        load(&topic, 0..keys, 0);
        let (mut random, mut rounds) = (fastrand::Rng::with_seed(1), vec![0; keys as usize]);
        for round in 1..=36 * PER_MIB / topics / 8 {
            let batch = [(); 8].map(|()| random.u32(..keys));
            put(&topic, batch, round).unwrap();
            batch.iter().for_each(|key| rounds[*key as usize] = round);
        }
        (topic, rounds)
    };
    let tables: Vec<_> = std::thread::scope(|scope| {
        let writers: Vec<_> = (0..topics).map(|it| scope.spawn(move || update(it))).collect();
        writers.into_iter().map(|writer| writer.join().unwrap()).collect()
    });
    for (topic, rounds) in tables {
        assert_table(&topic, 0..keys, |key| rounds[key as usize]);
    }
    let written = rig.disk.counts().bytes_written;
    assert!(written < 5 * 42 * MIB, "{written} bytes were written");
    rig.store.close().unwrap();
    assert_sound(&rig);
}

#[test]
fn a_table_of_half_the_disk_takes_updates_for_ever() {
    for settings in ["", "durability=buffered"] {
        takes_updates(Rig::threaded(), 1, settings);
    }
}

#[test]
fn a_store_with_no_threads_makes_room_on_the_writers_own() {
    for settings in ["", "durability=buffered"] {
        takes_updates(Rig::new(), 1, settings);
    }
}

#[test]
fn many_queues_and_writers_share_a_small_disk() {
    takes_updates(Rig::new(), 3, "queues=8");
    takes_updates(Rig::threaded(), 3, "queues=8 durability=buffered");
}

#[test]
fn compaction_starts_when_space_is_low_whatever_the_ratio_and_the_throttle() {
    let throttled = |config: lastword::StoreConfig| config.compaction_bytes_per_second(Some(1));
    let rig = on_disk_of(8 * MIB, Rig::with(|options| options.config(throttled)));
    let topic = rig.topic("min.cleanable.dirty.ratio=1");
    load(&topic, 0..4 * PER_MIB, 0);
    load(&topic, 0..9 * PER_MIB / 4, 1);
    rig.run_for(1);
    assert!(rig.disk.used_bytes() < 6 * MIB, "{} are in use", rig.disk.used_bytes());
    assert_table(&topic, 0..4 * PER_MIB, |key| (key < 9 * PER_MIB / 4).into());
}

#[test]
fn a_pass_that_waits_for_the_throttle_does_not_keep_space_from_being_reclaimed() {
    let throttled = |config: lastword::StoreConfig| config.compaction_bytes_per_second(Some(1));
    let rig = on_disk_of(8 * MIB, Rig::with(|options| options.config(throttled)));
    let other = rig.store.create_topic("other", Default::default()).unwrap();
    (0..3).for_each(|round| load(&other, 0..8, round));
    rig.run_for(2);
    assert_eq!(other.stats().unwrap()[0].compaction, lastword::CompactionState::Running);

    let topic = rig.topic("min.cleanable.dirty.ratio=1");
    load(&topic, 0..4 * PER_MIB, 0);
    load(&topic, 0..9 * PER_MIB / 4, 1);
    rig.run_for(1);
    assert!(rig.disk.used_bytes() < 6 * MIB, "{} are in use", rig.disk.used_bytes());
}

#[test]
fn room_is_made_for_a_write_and_for_the_reserve_that_it_must_refill() {
    let mut rig = Rig::new();
    // Each topic's garbage is enough for the write, and only three together refill the reserve.
    for (name, batches) in [("a", 9), ("b", 6), ("c", 5), ("t", 5)] {
        let topic = rig.store.create_topic(name, config("segment.bytes=32KiB")).unwrap();
        (0..batches).for_each(|round| load(&topic, [0; 8], round));
        load(&topic, [0, 1], 0);
    }
    rig.store.close().unwrap();
    rig.disk.remove("store/reserve").unwrap();
    rig.disk.set_capacity(Some(rig.disk.used_bytes() + (32 << 10)));
    let topic = rig.open();
    topic.delete(0u32.to_be_bytes()).unwrap();
    assert_table(&topic, 1..2, |_| 0);
}

#[test]
fn the_segments_with_most_garbage_go_first() {
    let rig = Rig::without_journal();
    let (topic, queue) = rig.queue("segment.bytes=128KiB min.cleanable.dirty.ratio=1");
    load(&topic, 0..4 * PER_MIB, 0);
    load(&topic, (0..2 * PER_MIB).step_by(4).chain(2 * PER_MIB..4 * PER_MIB), 1);
    take_the_rest(&rig.disk);
    let report = rig.pass(SECOND);
    assert!(report.bytes_replaced > 7 * MIB / 4 && report.bytes_written < MIB / 4, "{report:?}");
    assert_eq!(messages(&queue)[0].offset(), 0);
}

#[test]
fn most_of_a_small_disk_holds_live_data_and_its_owner_can_still_get_out() {
    for settings in ["", "queues=16 durability=buffered"] {
        let rig = on_disk_of(16 * MIB, Rig::new());
        let group = rig.store.group("billing").unwrap();
        group.create().unwrap();
        let other = rig.store.create_topic("other", config("cleanup.policy=delete")).unwrap();
        load(&other, 0..PER_MIB, 0);
        let topic = rig.topic(settings);
        let end = fill_up(&topic, 0);
        assert!(end + PER_MIB > 16 * PER_MIB * 85 / 100, "only {end} keys fitted");

        let before = rig.disk.counts();
        refused(put(&topic, [end], 0), ErrorKind::DiskFull, "delete keys");
        assert!(rig.disk.counts().bytes_read - before.bytes_read < MIB, "a refusal reads the log");

        let commit = |offset| GroupOffset::new("other", 0, offset).metadata("m".repeat(1000));
        (0..50).for_each(|offset| group.commit(&[commit(offset)]).unwrap());
        (0..PER_MIB).for_each(|key| _ = topic.delete(key.to_be_bytes()).unwrap());
        let mut ends = vec![end, fill_up(&topic, end)];
        other.queue(0).unwrap().trim(u64::from(PER_MIB / 2)).unwrap();
        ends.push(fill_up(&topic, ends[1]));
        rig.store.delete_topic("other").unwrap();
        ends.push(fill_up(&topic, ends[2]));
        assert!(ends.windows(2).all(|pair| pair[1] > pair[0] + PER_MIB / 3), "{ends:?}");
    }
}

/// A table of half a disk, whose updates are refused until `lift` has ended what `block` began.
fn is_refused_while<T>(block: impl Fn(&Rig, &Topic) -> T, words: &str, lift: impl Fn(&Rig, T)) {
    for rig in [Rig::new(), Rig::threaded()] {
        let rig = on_disk_of(6 * MIB, rig);
        let (topic, keys) = (rig.topic(""), 3 * PER_MIB);
        load(&topic, 0..keys, 0);
        let blocker = block(&rig, &topic);
        let refusal = (0..keys).map(|key| put(&topic, [key], 1)).find(Result::is_err);
        refused(refusal.unwrap(), ErrorKind::DiskFull, words);
        topic.delete(keys.to_be_bytes()).unwrap();
        lift(&rig, blocker);
        load(&topic, 0..keys, 2);
        assert_table(&topic, 0..keys, |_| 2);
    }
}

#[test]
fn writers_are_refused_and_not_kept_waiting_while_compaction_is_paused() {
    let pause = |rig: &Rig, _: &Topic| rig.store.pause_compaction();
    is_refused_while(pause, "paused", |rig, ()| rig.store.resume_compaction());
}

#[test]
fn compaction_spends_no_room_on_files_that_a_snapshot_or_a_backup_keeps() {
    is_refused_while(|_, topic| topic.snapshot().unwrap(), "no more", |_, held| drop(held));
    let back_up = |rig: &Rig, _: &Topic| _ = rig.store.backup("copy").unwrap();
    is_refused_while(back_up, "no more", |rig, ()| rig.disk.remove("copy").unwrap());
}

#[test]
fn compaction_spends_no_room_on_files_that_a_staged_backup_keeps() {
    let stage = |rig: &Rig, _: &Topic| rig.store.stage_backup(|_| ControlFlow::Continue(()));
    is_refused_while(|rig, topic| stage(rig, topic).unwrap(), "no more", |_, held| drop(held));
}

#[test]
fn a_staged_backup_leaves_the_room_that_compaction_needs() {
    // Where links are refused, the disk runs low part of the way through the copy.
    for has_links in [true, false] {
        let rig = on_disk_of(6 * MIB, Rig::new());
        let topic = rig.topic("");
        load(&topic, 0..3 * PER_MIB, 0);
        if has_links {
            fill_up(&topic, 3 * PER_MIB);
        } else {
            rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Link).always());
        }
        let (before, mut peak) = (rig.disk.used_bytes(), 0);
        let staged = rig.store.stage_backup(|_| {
            peak = peak.max(rig.disk.used_bytes());
            ControlFlow::Continue(())
        });
        refused(staged, ErrorKind::DiskFull, "kept for compaction");
        // Writers leave two 32nds of the disk, less the reserve.
        assert!(peak <= before.max(6 * MIB - 5 * MIB / 16), "{peak} after {before}");
        assert_eq!(rig.disk.used_bytes(), before);
        topic.delete(0_u32.to_be_bytes()).unwrap();
        assert_sound(&rig);
    }
}

#[test]
fn a_large_write_is_not_starved_by_small_ones_and_one_that_cannot_fit_is_refused() {
    let rig = on_disk_of(8 * MIB, Rig::new());
    let (topic, is_done) = (rig.topic("durability=buffered"), AtomicBool::new(false));
    load(&topic, 0..4 * PER_MIB, 0);
    std::thread::scope(|scope| {
        let keys = (0..4 * PER_MIB).cycle().take_while(|_| !is_done.load(Ordering::Relaxed));
        scope.spawn(|| keys.for_each(|key| put(&topic, [key], 1).unwrap()));
        let outcomes = [1, 1, 1, 1, 5].map(|size| put(&topic, 0..size * PER_MIB, 1));
        is_done.store(true, Ordering::Relaxed);
        let kinds = outcomes.map(|outcome| outcome.err().map(|error| error.kind()));
        assert_eq!(kinds, [None, None, None, None, Some(ErrorKind::DiskFull)]);
    });
}

#[test]
fn a_close_ends_a_writers_wait_for_room() {
    let rig = on_disk_of(4 * MIB, Rig::new());
    let topic = rig.topic("");
    load(&topic, 0..2 * PER_MIB, 0);
    rig.disk.inject(Fault::new(Effect::Hang).on(OperationKind::Remove).path(".seg"));
    std::thread::scope(|scope| {
        let update = || (0..).map(|key| put(&topic, [key % PER_MIB], 1)).find(Result::is_err);
        let first = scope.spawn(update);
        rig.disk.wait_until_hanging();
        let second = scope.spawn(update);
        rig.clock.wait_for_sleepers(1);
        let closing = scope.spawn(|| rig.store.close());
        refused(second.join().unwrap().unwrap(), ErrorKind::Closed, "");
        rig.disk.heal();
        refused(first.join().unwrap().unwrap(), ErrorKind::Closed, "");
        closing.join().unwrap().unwrap();
    });
}

#[test]
fn a_write_from_inside_a_compaction_does_not_wait_for_it() {
    let rig = on_disk_of(4 * MIB, Rig::new());
    let topic = rig.topic("");
    let end = fill_up(&topic, 0);
    let progress = |_| {
        refused(put(&topic, end..end + 64, 0), ErrorKind::DiskFull, "");
        ControlFlow::Continue(())
    };
    topic.compact_with(progress).unwrap();
}

#[test]
fn retention_makes_room_for_a_writer_of_a_topic_that_is_not_compacted() {
    let rig = on_disk_of(4 * MIB, Rig::new());
    let topic = rig.topic("cleanup.policy=delete retention.ms=1h");
    let end = fill_up(&topic, 0);
    rig.clock.advance(HOUR);
    assert!(fill_up(&topic, end) > end * 19 / 10);
}

#[test]
fn expired_values_make_room_for_a_writer() {
    for settings in ["", "durability=buffered"] {
        let rig = on_disk_of(4 * MIB, Rig::new());
        let topic = rig.topic(settings);
        for key in 0..3 * PER_MIB {
            let (name, value) = (format!("session-{key}"), value(key, 0));
            topic.append_batch(&[NewMessage::new(&name, &value).ttl(SECOND)]).unwrap();
        }
        rig.clock.advance(HOUR);
        load(&topic, 0..2 * PER_MIB, 0);
        assert_table(&topic, 0..2 * PER_MIB, |_| 0);
    }
}

#[test]
fn retention_copies_no_segment_over_and_over_on_a_disk_that_stays_low() {
    let rig = on_disk_of(16 * MIB, Rig::new());
    let topic = rig.topic("cleanup.policy=delete segment.bytes=128KiB retention.ms=408s");
    let second = |number: u32| {
        load(&topic, 0..8, number);
        rig.pass(SECOND).bytes_written
    };
    // A second's messages are a quarter of a segment, and over 12 MiB are retained.
    (0..450).for_each(|number| _ = second(number));
    assert!(rig.disk.used_bytes() > 13 * MIB + MIB / 4, "{} are in use", rig.disk.used_bytes());
    assert_eq!((450..490).map(second).sum::<u64>(), 0);
}

#[test]
fn a_follower_on_a_small_disk_makes_room_as_it_copies() {
    let rigs = [Rig::new(), on_disk_of(4 * MIB, Rig::new())];
    let settings = config("").id(Some(TopicId(7)));
    let topics = rigs.each_ref().map(|rig| rig.store.create_topic("t", settings).unwrap());
    let [leader, follower] = topics.each_ref().map(|topic| topic.queue(0).unwrap().replica());
    leader.lead(1).unwrap();
    follower.follow(1).unwrap();
    let (queue, keys) = (topics[0].queue(0).unwrap(), 2 * PER_MIB);
    let copy = |first: u32, round| {
        let from = queue.offsets().unwrap().written;
        let pairs = (first..first + 8).map(|key| (key.to_be_bytes(), value(key, round)));
        for (key, value) in pairs {
            queue.submit(&[NewMessage::new(&key, &value)], Default::default())?.wait()?;
        }
        leader.set_high_watermark(1, from + 8)?;
        follower.append(leader.fetch(from, usize::MAX)?)?.wait()?;
        follower.set_high_watermark(1, from + 8).map(drop)
    };
    for round in 0..4 {
        (0..keys).step_by(8).for_each(|first| copy(first, round).unwrap());
    }
    assert_table(&topics[1], 0..keys, |_| 3);
    let refusal = (keys..).step_by(8).map(|first| copy(first, 0)).find(Result::is_err);
    refused(refusal.unwrap(), ErrorKind::DiskFull, "");
}

#[test]
fn a_killed_store_on_a_small_disk_has_room_to_recover() {
    let mut rig = on_disk_of(8 * MIB, Rig::new());
    let topic = rig.topic("durability=buffered");
    load(&topic, 0..5 * PER_MIB, 0);
    rig.disk.kill();
    let topic = rig.open();
    load(&topic, 0..PER_MIB, 1);
    assert_table(&topic, 0..5 * PER_MIB, |key| (key < PER_MIB).into());
}

#[test]
fn the_stores_counters_show_a_disk_that_fills_up_and_the_write_that_it_refuses() {
    assert_eq!(Rig::new().store.counters().free_bytes, None);
    let rig = on_disk_of(4 * MIB, Rig::new());
    let topic = rig.topic("");
    let empty = rig.store.counters();
    assert!(empty.writable_bytes > Some(2 * MIB) && empty.writable_bytes < empty.free_bytes);
    assert_eq!((empty.space_is_low, empty.writes_refused), (false, 0));
    fill_up(&topic, 0);
    let full = rig.store.counters();
    assert_eq!(full.free_bytes, Some(4 * MIB - rig.disk.used_bytes()));
    assert!(full.writable_bytes < Some(MIB / 16));
    assert_eq!((full.space_is_low, full.writes_waiting, full.writes_refused), (true, 0, 1));
}
