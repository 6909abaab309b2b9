//! The compactor: when it works, what it touches, and what it says of itself.

use std::ops::ControlFlow;

use lastword::sim::{Effect, Fault, OperationKind};
use lastword::{CompactionReport, CompactionStart, CompactionState, ErrorKind, Queue};

use crate::support::files_ending;
use crate::support::rig::*;

/// Writes `keys` keys three times, so that two thirds are garbage, and returns the table.
fn dirty(queue: &Queue, keys: u32) -> Table {
    (0..3).flat_map(|round| fill(queue.topic(), 0..keys, round)).collect()
}

fn state(queue: &Queue) -> (u64, CompactionState) {
    let stats = stats(queue);
    (stats.messages, stats.compaction)
}

/// A store whose compactor is asleep in the throttle, partway through a pass.
fn throttled() -> (Rig, Queue, Table) {
    let rig = Rig::threaded();
    rig.store.alter(|config| config.set("compaction.bytes.per.second", "4KB")).unwrap();
    rig.store.pause_compaction();
    let (_, queue) = rig.queue("segment.bytes=4KiB");
    let table = dirty(&queue, 300);
    rig.store.resume_compaction();
    rig.run_for(2);
    assert_eq!(state(&queue), (900, CompactionState::Running));
    (rig, queue, table)
}

#[test]
fn the_compactor_starts_by_itself_and_rolls_the_active_segment() {
    let rig = Rig::threaded();
    let (topic, queue) = rig.queue("");
    for _ in 0..2 {
        let expected = dirty(&queue, 100);
        rig.run_for(10);
        assert_eq!(state(&queue), (100, CompactionState::Clean));
        assert_eq!(table(&topic), expected);
    }
}

#[test]
fn threads_come_and_go_with_the_setting() {
    let rig = Rig::threaded();
    rig.store.alter(|config| config.set("compaction.threads", "0")).unwrap();
    let (_, queue) = rig.queue("");
    dirty(&queue, 10);
    rig.clock.advance(HOUR);
    assert_eq!(state(&queue), (30, CompactionState::Due));
    rig.store.alter(|config| config.set("compaction.threads", "3")).unwrap();
    rig.clock.wait_for_sleepers(THREADS + 2);
    assert_eq!(state(&queue), (10, CompactionState::Clean));
}

#[test]
fn background_compaction_waits_for_the_ratio_of_true_garbage() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    fill(&topic, 0..100, 0);
    assert_eq!(rig.pass(HOUR), CompactionReport::default());
    assert_eq!(state(&queue), (100, CompactionState::Clean));
    fill(&topic, 0..80, 1);
    assert_eq!(rig.pass(HOUR), CompactionReport::default());
    assert_eq!(state(&queue), (180, CompactionState::BelowRatio));
    fill(&topic, 0..40, 2);
    assert_eq!(rig.pass(HOUR).messages_removed, 120);

    fill(&topic, 0..20, 3);
    assert_eq!(rig.pass(HOUR).messages_removed, 0);
    topic.alter(|config| config.set("min.cleanable.dirty.ratio", "0.1")).unwrap();
    assert_eq!(rig.store.maintain().unwrap().messages_removed, 20);
}

#[test]
fn messages_inside_the_minimum_lag_stay_even_when_asked() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("min.compaction.lag.ms=2h delete.retention.ms=0");
    write(&topic, "a=1 a=2 b=1");
    rig.clock.advance(HOUR);
    write(&topic, "a=3 a=4 b");
    assert_eq!(topic.compact().unwrap().messages_removed, 0);
    assert_eq!(state(&queue), (6, CompactionState::InsideLag));
    rig.clock.advance(HOUR);
    topic.compact().unwrap();
    assert_eq!(offsets(&queue), [3, 4, 5]);
    rig.pass(HOUR);
    assert_eq!(offsets(&queue), [4]);
}

#[test]
fn a_topic_that_only_deletes_is_never_compacted() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("cleanup.policy=delete delete.retention.ms=0");
    write(&topic, "a=1 a=2 a=3 b");
    assert_eq!((topic.compact().unwrap(), rig.pass(HOUR)), Default::default());
    assert_eq!((state(&queue), table(&topic)), ((4, CompactionState::Off), pairs("a=3")));
    topic.alter(|config| config.set("cleanup.policy", "compact")).unwrap();
    rig.pass(SECOND);
    assert_eq!(offsets(&queue), [2]);
}

#[test]
fn the_throttle_paces_the_compactor() {
    let (rig, queue, expected) = throttled();
    // It must read some 50 KB at least once.
    rig.run_for(8);
    assert_eq!(stats(&queue).compaction, CompactionState::Running);
    rig.run_for(30);
    assert_eq!(state(&queue), (300, CompactionState::Clean));
    assert_eq!(table(queue.topic()), expected);
}

#[test]
fn the_throttle_holds_back_the_next_pass_of_a_host_that_drives_the_work() {
    let rig = Rig::new();
    rig.store.alter(|config| config.set("compaction.bytes.per.second", "100")).unwrap();
    let (_, queue) = rig.queue("");
    dirty(&queue, 100);
    assert_eq!(rig.pass(SECOND).messages_removed, 200);
    dirty(&queue, 100);
    assert_eq!(rig.pass(60 * SECOND).messages_removed, 0);
    assert_eq!(rig.pass(HOUR).messages_removed, 300);
}

#[test]
fn a_throttled_pass_holds_up_no_call() {
    let calls: [fn(&Rig, &Queue); 6] = [
        |rig, _| rig.store.close().unwrap(),
        |rig, _| rig.store.pause_compaction(),
        |rig, _| rig.store.delete_topic("t").unwrap(),
        |rig, _| rig.store.alter(|config| config.set("compaction.threads", "0")).unwrap(),
        |_, queue| _ = queue.topic().compact().unwrap(),
        |_, queue| _ = queue.topic().split(0).unwrap(),
    ];
    for call in calls {
        let (mut rig, queue, expected) = throttled();
        // The clock stands still, so a call that waited for the throttle would never return.
        call(&rig, &queue);
        if rig.store.topic_names().is_ok_and(|names| names.is_empty()) {
            assert!(files_ending(&rig.disk, ".seg").is_empty());
        } else {
            assert_eq!(table(&rig.reopen()), expected);
        }
    }
}

#[test]
fn a_pause_holds_background_compaction_but_not_one_that_is_asked_for() {
    let rig =
        Rig::with(|options| options.config(|config| config).compaction(CompactionStart::Paused));
    let (topic, queue) = rig.queue("");
    dirty(&queue, 10);
    rig.run_for(10);
    assert_eq!(state(&queue), (30, CompactionState::Paused));
    assert_eq!(topic.compact().unwrap().messages_removed, 20);
    dirty(&queue, 10);
    rig.run_for(10);
    assert_eq!(state(&queue), (40, CompactionState::Paused));
    rig.store.resume_compaction();
    rig.settle();
    assert_eq!(state(&queue), (10, CompactionState::Clean));
}

#[test]
fn progress_rises_to_its_total_and_the_report_adds_up() {
    let rig = Rig::new();
    let topic = rig.topic("queues=3 segment.bytes=2KiB delete.retention.ms=0");
    dirty(&topic.queue(0).unwrap(), 200);
    write(&topic, "key-00001 key-00002");
    let bytes = || topic.stats().unwrap().iter().map(|queue| queue.bytes).sum::<u64>();
    let (before, mut steps) = (bytes(), Vec::new());
    let report = topic.compact_with(|progress| {
        steps.push((progress.done, progress.total));
        ControlFlow::Continue(())
    });
    let (report, (done, total)) = (report.unwrap(), steps[steps.len() - 1]);
    assert!(steps.len() > 10 && steps.is_sorted() && done == total, "{steps:?}");
    assert_eq!((report.messages_removed, report.tombstones_dropped), (404, 2));
    assert_eq!(before - report.bytes_replaced + report.bytes_written, bytes());
    let mut by_queue = CompactionReport::default();
    topic.stats().unwrap().iter().for_each(|queue| by_queue += queue.compacted);
    assert_eq!(by_queue, report);
}

#[test]
fn a_compaction_can_be_stopped_at_any_step_and_leaves_no_stray_file() {
    for steps in (0..).step_by(3) {
        let rig = Rig::new();
        let (topic, queue) = rig.queue("segment.bytes=1KiB");
        let (expected, mut left) = (dirty(&queue, 40), 0..steps);
        let go_on = |_| left.next().map_or(ControlFlow::Break(()), |_| ControlFlow::Continue(()));
        let Err(error) = topic.compact_with(go_on) else { return assert!(steps > 6) };
        assert_eq!((error.kind(), table(&topic)), (ErrorKind::Interrupted, expected));
        assert!(stats(&queue).trouble.is_none());
        assert_eq!(files_ending(&rig.disk, ".seg").len(), stats(&queue).segments.len());
    }
}

#[test]
fn clean_segments_are_left_alone() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("segment.bytes=4KiB");
    fill(&topic, 1000..1300, 0);
    let mut clean: Vec<_> = stats(&queue).segments.into_iter().map(|one| one.file).collect();
    clean.pop();
    dirty(&queue, 400);
    assert_ne!(rig.pass(SECOND).messages_removed, 0);
    topic.compact().unwrap();
    let after = stats(&queue);
    assert!(clean.len() > 2 && after.segments.iter().zip(&clean).all(|(a, b)| a.file == *b));
    assert_eq!(after.messages, 700);
}

#[test]
fn small_segments_are_merged_up_to_the_segment_size() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("segment.ms=1h segment.bytes=4KiB");
    for key in 0..100 {
        fill(&topic, key..key + 1, 0);
        rig.clock.advance(HOUR);
    }
    let before = messages(&queue);
    assert_eq!(stats(&queue).segments.len(), 100);
    let mut report = rig.pass(HOUR);
    report += rig.pass(HOUR);
    let after = stats(&queue);
    assert!(after.segments.len() <= 4 && after.segments.iter().all(|one| one.bytes <= 4096));
    assert_eq!((messages(&queue), after.compacted), (before, report));
}

#[test]
fn the_least_memory_gives_the_same_survivors() {
    let survivors = |memory| {
        let rig = Rig::new();
        rig.store.alter(|config| config.set("compaction.memory.bytes", memory)).unwrap();
        let (topic, queue) = rig.queue("durability=buffered");
        fill(&topic, 0..5000, 0);
        fill(&topic, 1000..6000, 1);
        topic.compact().unwrap();
        offsets(&queue)
    };
    let expected: Vec<_> = (0..1000).chain(5000..10_000).collect();
    assert_eq!((survivors("64KiB"), survivors("1GiB")), (expected.clone(), expected));
}

#[test]
fn statistics_give_true_counts_and_the_bytes_that_compaction_would_free() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("segment.bytes=4KiB");
    dirty(&queue, 200);
    write(&topic, "key-00000");
    let before = stats(&queue);
    assert_eq!((before.start, before.end, before.synced, before.written), (0, 601, 601, 601));
    assert_eq!((before.messages, before.tombstones, before.sealed), (601, 1, false));
    assert_eq!(before.segments.iter().map(|one| one.messages).sum::<u64>(), 601);
    topic.compact().unwrap();
    let after = stats(&queue);
    let freed = before.bytes - after.bytes;
    assert!(before.garbage_bytes.abs_diff(freed) < freed / 10, "{before:?} freed {freed}");
    assert_eq!((after.messages, after.garbage_bytes, after.end), (200, 0, 601));
    let on_disk = after.segments.iter().map(|one| rig.disk.read(&one.file).unwrap().len() as u64);
    assert!(on_disk.sum::<u64>() >= after.bytes);
}

#[test]
fn a_failure_shows_in_the_queues_health_and_is_retried_with_back_off() {
    let rig = Rig::new();
    let (_, queue) = rig.queue("");
    dirty(&queue, 10);
    rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Create).path(".seg").always());
    let failed = |_: &u32| {
        rig.clock.advance(SECOND);
        rig.store.maintain().is_err()
    };
    assert_eq!((0..20).filter(failed).collect::<Vec<_>>(), [0, 1, 3, 7, 15]);
    assert_eq!(state(&queue), (30, CompactionState::Failing));
    assert!(stats(&queue).trouble.unwrap().to_string().contains("cannot create"));
    rig.disk.heal();
    rig.pass(60 * SECOND);
    assert_eq!(state(&queue), (10, CompactionState::Clean));
}
