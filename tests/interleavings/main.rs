//! The engine under a scheduler that can switch threads at each lock, atomic and call to the disk.
//!
//! Run it with `tests/interleavings/run`. A failure prints the schedule that replays it, and a lost
//! wake-up shows as a deadlock.

#![cfg(shuttle)]
#![allow(clippy::unwrap_used, reason = "a test fails by panicking, in its helpers too")]

mod transactions;

use std::time::Duration;

use lastword::sim::{Effect, Fault, Keep, OperationKind, SimClock, SimDisk};
use lastword::{
    Durability, ErrorKind, NewMessage, OpenOptions, Queue, ReadOptions, Store, Topic, TopicConfig,
};
use shuttle::future::block_on;
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, Runner, thread};

#[derive(Clone)]
struct World {
    disk: SimDisk,
    store: Store,
    topic: Topic,
    queue: Queue,
}

fn options(disk: &SimDisk) -> OpenOptions {
    let options = Store::options().disk(disk).clock(&SimClock::new());
    options.config(|config| config.compaction_threads(0))
}

impl World {
    fn open(disk: SimDisk) -> Self {
        let store = options(&disk).open("store").unwrap();
        let topic = store.topic("t").unwrap();
        Self { queue: topic.queue(0).unwrap(), disk, store, topic }
    }

    fn new(durability: Durability) -> Self {
        let disk = SimDisk::new(0);
        let config = TopicConfig::default().segment_bytes(1024).durability(durability);
        let store = options(&disk).open("store").unwrap();
        let topic = store.create_topic("t", config.delete_retention(Duration::ZERO)).unwrap();
        Self { queue: topic.queue(0).unwrap(), disk, store, topic }
    }

    /// One whose journal and memtables overflow after a few writes.
    fn small(config: TopicConfig) -> Self {
        let disk = SimDisk::new(0);
        let store = options(&disk).small_tuning().open("store").unwrap();
        let topic = store.create_topic("t", config).unwrap();
        Self { queue: topic.queue(0).unwrap(), disk, store, topic }
    }

    /// What a power cut at this very moment would leave.
    fn after_a_power_cut(&self) -> Self {
        let disk = self.disk.fork(0);
        disk.cut_power(Keep::Nothing);
        Self::open(disk)
    }

    /// Two of these fill a segment.
    fn put(&self, key: &str, version: u8) -> lastword::Result<u64> {
        Ok(self.topic.put(key, [version; 380])?.offset)
    }

    fn version(&self, key: &str) -> Option<u8> {
        self.topic.get(key).unwrap().map(|message| message.value().unwrap()[0])
    }

    fn together(&self, jobs: &[fn(&Self)]) {
        let spawn = |job: &fn(&Self)| {
            let (world, job) = (self.clone(), *job);
            thread::spawn(move || job(&world))
        };
        let threads: Vec<_> = jobs.iter().map(spawn).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    }
}

/// Half of the schedules are uniformly random. The others run by priorities that change at a few
/// random points, which finds the faults that need one thread to stall for long.
fn explore(test: fn()) {
    let schedules: usize = std::env::var("LASTWORD_SCHEDULES").map_or(100, |n| n.parse().unwrap());
    let mut config = Config::new();
    (config.stack_size, config.silence_warnings) = (1 << 20, true);
    Runner::new(RandomScheduler::new(schedules.div_ceil(2)), config.clone()).run(test);
    Runner::new(PctScheduler::new(4, (schedules / 2).max(1)), config).run(test);
}

/// For a fault that needs a thread to stall at one very step.
fn explore_narrow(test: fn()) {
    (0..5).for_each(|_| explore(test));
}

#[test]
fn each_writer_of_a_group_commit_is_on_disk_when_it_returns() {
    fn write(world: &World, key: &str) {
        let offset = world.put(key, 1).unwrap();
        let found = world.after_a_power_cut().topic.get(key).unwrap();
        assert_eq!(found.map(|message| message.offset()), Some(offset));
    }
    explore(|| {
        let world = World::new(Durability::Sync);
        world.together(&[|w| write(w, "a"), |w| write(w, "b"), |w| write(w, "c")]);
        assert_eq!(world.queue.count(0..3).unwrap(), 3);
    });
}

#[test]
fn no_writer_takes_another_writers_failed_sync_for_success() {
    fn write(world: &World, key: &str) {
        if world.put(key, 1).is_ok() {
            assert_eq!(world.after_a_power_cut().version(key), Some(1));
        }
    }
    fn fail(file: &str, before: usize) {
        let world = World::new(Durability::Sync);
        (0..before).for_each(|_| _ = world.put("first", 1).unwrap());
        world.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Sync).path(file));
        world.together(&[|w| write(w, "a"), |w| write(w, "b"), |w| write(w, "c")]);
        assert_eq!(world.put("last", 1).unwrap_err().kind(), ErrorKind::QueueFailed);
    }
    explore(|| fail(".journal", 0));
    // Only an append that rolls a segment is synced in place.
    explore(|| fail(".seg", 1));
}

#[test]
fn a_flush_covers_all_that_was_acknowledged_before_it() {
    fn write(world: &World, key: &str) {
        (1..=2).for_each(|version| _ = world.put(key, version).unwrap());
        world.queue.flush().unwrap();
        assert_eq!(world.after_a_power_cut().version(key), Some(2));
    }
    explore(|| World::new(Durability::Buffered).together(&[|w| write(w, "a"), |w| write(w, "b")]));
}

#[test]
fn a_reader_sees_only_what_is_on_disk() {
    fn read(world: &World) {
        let end = block_on(world.queue.arrival(0)).unwrap();
        assert!(world.after_a_power_cut().queue.offsets().unwrap().end >= end);
    }
    explore(|| {
        let world = World::new(Durability::Sync);
        world.together(&[read, |w| _ = w.put("a", 1).unwrap(), |w| _ = w.put("b", 1).unwrap()]);
    });
}

/// A topic with garbage in two segments, whose table is a=2 and b=1.
fn with_garbage() -> World {
    let world = World::new(Durability::Sync);
    for (key, version) in [("a", 1), ("gone", 1), ("b", 1), ("a", 2)] {
        world.put(key, version).unwrap();
    }
    world.topic.delete("gone").unwrap();
    world
}

fn compact(world: &World) {
    world.topic.compact().unwrap();
}

#[test]
fn readers_see_one_table_while_a_compaction_is_published() {
    fn look_up(world: &World) {
        assert_eq!(["gone", "a", "b"].map(|key| world.version(key)), [None, Some(2), Some(1)]);
    }
    fn scan(world: &World) {
        let scan = world.topic.snapshot().unwrap().scan();
        let mut offsets: Vec<_> = scan.map(|message| message.unwrap().offset()).collect();
        offsets.sort_unstable();
        assert_eq!(offsets, [2, 3]);
    }
    fn replay(world: &World) {
        let (mut position, mut live) = (world.queue.position(0).unwrap(), Vec::new());
        while position.offset() < 5 {
            match world.queue.read_from(&mut position, ReadOptions::default().max_messages(1)) {
                Err(error) => return assert_eq!(error.kind(), ErrorKind::PositionLost),
                Ok(read) => read.iter().map(|message| message.to_message()).for_each(|message| {
                    live.retain(|old: &lastword::Message| old.key() != message.key());
                    live.extend(message.value().is_some().then_some(message));
                }),
            }
        }
        assert_eq!(live.iter().map(|message| message.offset()).collect::<Vec<_>>(), [2, 3]);
    }
    explore(|| with_garbage().together(&[compact, look_up, scan, replay]));
}

#[test]
fn publishing_a_compaction_keeps_the_segments_that_appends_began() {
    fn write(world: &World) {
        for version in 2..5 {
            world.put("b", version).unwrap();
            assert_eq!(world.version("b"), Some(version));
        }
    }
    explore(|| {
        let world = with_garbage();
        world.together(&[compact, compact, write]);
        for world in [world.after_a_power_cut(), world] {
            assert_eq!(["gone", "a", "b"].map(|key| world.version(key)), [None, Some(2), Some(4)]);
            assert_eq!(world.queue.offsets().unwrap().end, 8);
        }
    });
}

#[test]
fn a_role_is_refused_beside_a_reopen_whose_recovery_fails() {
    explore(|| {
        let world = World::new(Durability::Sync);
        world.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Sync).path(".journal"));
        world.put("a", 1).unwrap_err();
        world.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Create).always());
        world.together(&[
            |w| _ = w.queue.reopen().unwrap_err(),
            |w| _ = w.queue.replica().lead(1).unwrap_err(),
        ]);
    });
}

#[test]
fn a_deposed_leaders_append_is_woken() {
    fn produce(world: &World) {
        let sent = world.queue.submit(&[NewMessage::new("a", "1")], Default::default());
        let committed = sent.and_then(|pending| block_on(pending.committed()));
        assert_eq!(committed.unwrap_err().kind(), ErrorKind::Fenced);
    }
    explore(|| {
        let world = World::new(Durability::Sync);
        world.queue.replica().lead(1).unwrap();
        world.together(&[produce, |w| w.queue.replica().follow(2).unwrap()]);
    });
}

#[test]
fn a_backup_is_whole_beside_a_split_and_a_compaction() {
    fn back_up(world: &World) {
        world.store.backup("backup").unwrap();
        let copy = options(&world.disk).open("backup").unwrap().topic("t").unwrap();
        let found = ["gone", "a", "b"].map(|key| copy.get(key).unwrap().is_some());
        assert_eq!(found, [false, true, true]);
    }
    fn change(world: &World) {
        world.topic.split(0).unwrap();
        world.put("b", 2).unwrap();
        compact(world);
    }
    explore(|| with_garbage().together(&[back_up, change]));
}

#[test]
fn every_waiting_reader_is_woken_by_an_append() {
    fn follow(world: &World) {
        let mut offset = 0;
        while offset < 2 {
            block_on(world.queue.arrival(offset)).unwrap();
            let read = world.queue.read(offset, ReadOptions::default()).unwrap();
            assert_eq!(read.get(0).map(|message| message.offset()), Some(offset));
            offset = read.next_offset();
        }
    }
    const JOBS: &[fn(&World)] =
        &[follow, follow, |w| _ = w.put("a", 1).unwrap(), |w| _ = w.put("b", 1).unwrap()];
    explore(|| World::new(Durability::Sync).together(JOBS));
    explore(|| World::new(Durability::Buffered).together(JOBS));
}

#[test]
fn a_waiting_reader_is_woken_by_a_split_or_a_close() {
    fn wait(world: &World) {
        match block_on(world.queue.arrival(0)) {
            Ok(end) => assert!(end == 0 && world.queue.is_sealed()),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Closed),
        }
    }
    explore(|| World::new(Durability::Sync).together(&[wait, |w| _ = w.topic.split(0).unwrap()]));
    explore(|| World::new(Durability::Sync).together(&[wait, |w| w.store.close().unwrap()]));
}

#[test]
fn a_pipelined_append_is_resolved_by_whoever_syncs() {
    fn submit(world: &World) {
        let pending = world.queue.submit(&[NewMessage::new("a", "1")], Default::default()).unwrap();
        let other = world.clone();
        let syncer = thread::spawn(move || other.store.maintain().map(drop).unwrap());
        assert!(block_on(pending.synced()).unwrap() >= pending.offsets().end);
        assert_eq!(world.after_a_power_cut().version("a"), Some(b'1'));
        syncer.join().unwrap();
    }
    explore(|| World::new(Durability::Sync).together(&[submit, |w| _ = w.put("b", 1).unwrap()]));
}

#[test]
fn a_sync_that_waited_behind_a_failed_one_and_a_reopen_is_not_retried_into_success() {
    fn flush(world: &World) {
        if world.queue.flush().is_ok() {
            assert_eq!(world.after_a_power_cut().version("b"), Some(1));
        } else {
            _ = world.queue.reopen();
        }
    }
    explore(|| {
        let world = World::new(Durability::Buffered);
        world.put("b", 1).unwrap();
        world.disk.inject(Fault::new(Effect::Fail).path(".journal").always());
        // The sync loses its pages, and no recovery can copy them.
        world.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Sync).path(".seg"));
        world.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Create).path("-").always());
        world.together(&[flush, flush, flush, flush]);
    });
}

#[test]
fn a_flush_beside_a_delete_that_fails_succeeds_only_if_it_has_synced() {
    fn flush(world: &World) {
        if world.queue.flush().is_ok() {
            assert_eq!(world.after_a_power_cut().version("a"), Some(1));
        }
    }
    fn delete(world: &World) {
        world.store.delete_topic("t").unwrap_err();
    }
    explore_narrow(|| {
        let world = World::new(Durability::Buffered);
        world.put("a", 1).unwrap();
        world.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Rename).path(".tmp"));
        world.together(&[flush, delete]);
    });
}

#[test]
fn a_first_append_that_a_split_overtakes_leaves_the_parents_end_final() {
    fn write(world: &World) {
        world.put("a", 1).unwrap();
    }
    explore_narrow(|| {
        let world = World::new(Durability::Buffered);
        world.together(&[write, write, write, |w| _ = w.topic.split(0).unwrap()]);
        let end = |world: &World| world.queue.offsets().unwrap().end;
        assert_eq!(end(&world.after_a_power_cut()), end(&world));
    });
}

#[test]
fn no_offset_of_a_first_append_beside_a_commit_is_used_again_after_a_power_cut() {
    fn write(world: &World, key: &str) {
        let offset = world.put(key, 3).unwrap();
        assert_eq!(world.version(key), Some(3));
        assert!(world.after_a_power_cut().queue.offsets().unwrap().end > offset);
    }
    explore(|| {
        let world = with_garbage();
        world.topic.alter(|config| config.set("durability", "buffered")).unwrap();
        world.store.close().unwrap();
        World::open(world.disk).together(&[compact, |w| write(w, "a"), |w| write(w, "b")]);
    });
}

#[test]
fn writers_of_several_queues_are_on_disk_while_the_journal_is_retired_and_erased() {
    fn write(world: &World, key: &str) {
        for version in 1..=5 {
            world.put(key, version).unwrap();
            assert_eq!(world.after_a_power_cut().version(key), Some(version));
        }
    }
    fn retire(world: &World) {
        world.store.maintain().unwrap();
        compact(world);
        world.store.maintain().unwrap();
    }
    explore(|| {
        let world = World::small(TopicConfig::default().queues(2));
        world.together(&[|w| write(w, "a"), |w| write(w, "b"), |w| write(w, "d"), retire]);
    });
}

#[test]
fn a_sync_beside_a_compaction_puts_no_removed_value_back_into_the_journal() {
    explore_narrow(|| {
        let world = World::new(Durability::Interval);
        ["secret", "public"].iter().for_each(|value| _ = world.topic.put("a", value).unwrap());
        world.together(&[|w| w.store.flush().unwrap(), compact]);
        for bytes in world.disk.files().iter().map(|file| world.disk.read(file).unwrap()) {
            assert!(!bytes.windows(6).any(|it| it == b"secret"));
        }
    });
}

#[test]
fn a_lookup_finds_the_latest_value_while_memtables_are_flushed_shrunk_and_reloaded() {
    fn write(world: &World, prefix: &str) {
        for version in 1..=3 {
            let (keys, value) =
                (Vec::from_iter((0..30).map(|it| format!("{prefix}{it}"))), [version]);
            let batch: Vec<_> = keys.iter().map(|key| NewMessage::new(key, &value)).collect();
            world.topic.append_batch(&batch).unwrap();
            let snapshot = world.topic.snapshot().unwrap();
            assert_eq!([0, 29].map(|it| world.version(&keys[it])), [Some(version); 2]);
            let own = snapshot.scan().prefix(prefix).map(|it| it.unwrap().value().unwrap()[0]);
            assert_eq!(own.collect::<Vec<_>>(), [version; 30]);
        }
    }
    fn maintain(world: &World) {
        (0..2).for_each(|_| _ = world.store.maintain().unwrap());
    }
    const JOBS: &[fn(&World)] = &[|w| write(w, "a"), |w| write(w, "b"), maintain, compact];
    explore(|| World::small(TopicConfig::default()).together(JOBS));
    explore(|| {
        World::small(TopicConfig::default().durability(Durability::Buffered)).together(JOBS)
    });
}
