//! Erasure by the deadline that `max.compaction.lag.ms` sets.

use std::ops::ControlFlow::Continue;

use lastword::sim::{Effect, Fault, OperationKind};
use lastword::{CompactionState, NewMessage, OpenMode, Queue, Topic};

use crate::support::files_holding;
use crate::support::rig::*;

fn holds(rig: &Rig, words: &str) -> bool {
    !files_holding(&rig.disk, words.as_bytes()).is_empty()
}

/// A topic with a deadline of an hour, in which the message at offset 101 has replaced a secret.
fn with_a_replaced_secret(rig: &Rig) -> (Topic, Queue) {
    let (topic, queue) = rig.queue("max.compaction.lag.ms=1h");
    write(&topic, "k=secret");
    fill(&topic, 0..100, 0);
    rig.pass(HOUR);
    assert_eq!(stats(&queue).erased_below, 101);
    write(&topic, "k=public");
    (topic, queue)
}

#[track_caller]
fn assert_overdue(rig: &Rig, queue: &Queue, cause: CompactionState) {
    let stats = stats(queue);
    assert_eq!(stats.overdue.map(|overdue| (overdue.by, overdue.cause)), Some((HOUR, cause)));
    assert!(stats.erased_below <= 101 && holds(rig, "secret"), "{stats:?}");
}

#[track_caller]
fn assert_erased(rig: &Rig, queue: &Queue) {
    let stats = stats(queue);
    assert_eq!((stats.overdue, stats.erased_below), (None, stats.end));
    assert!(!holds(rig, "secret"));
}

#[test]
fn the_deadline_is_met_on_an_idle_topic_despite_the_ratio_the_throttle_and_the_mode() {
    let ends: [fn(&Topic); 4] = [
        |topic| write(topic, "k=public"),
        |topic| write(topic, "k"),
        |topic| _ = topic.append(NewMessage::new("k", "secret").ttl(SECOND / 1000)).unwrap(),
        |topic| _ = (topic.split(0).unwrap(), write(topic, "k=public")),
    ];
    for (end, durability) in ends.iter().flat_map(|end| [(end, "sync"), (end, "buffered")]) {
        let mut rig = Rig::threaded();
        rig.store.alter(|config| config.set("compaction.bytes.per.second", "1")).unwrap();
        let topic = rig.topic(&format!(
            "max.compaction.lag.ms=8s min.cleanable.dirty.ratio=1 durability={durability}"
        ));
        write(&topic, "k=secret");
        fill(&topic, 0..100, 0);
        rig.run_for(20);
        end(&topic);
        rig.run_for(8);
        topic.queues().unwrap().iter().for_each(|queue| assert_erased(&rig, queue));
        assert_ne!(value(&rig.cut_power(), "k").as_deref(), Some("secret"));
        rig.settle();
        assert!(!holds(&rig, "secret"));
    }
}

#[test]
fn the_deadline_is_met_for_every_value_of_a_busy_key_and_the_minimum_lag_too() {
    let rig = Rig::new();
    let topic = rig.topic("min.compaction.lag.ms=6s max.compaction.lag.ms=8s");
    for second in 0..40 {
        write(&topic, &format!("k=<{second}>"));
        rig.pass(SECOND);
        assert!(second < 8 || !holds(&rig, &format!("<{}>", second - 8)), "at {second}");
        assert!(second < 4 || holds(&rig, &format!("<{}>", second - 4)), "at {second}");
        assert_eq!(topic.stats().unwrap()[0].overdue, None);
    }
}

#[test]
fn an_urgent_topic_does_not_wait_behind_a_throttled_one() {
    let rig = Rig::threaded();
    rig.store.alter(|config| config.set("compaction.bytes.per.second", "1")).unwrap();
    let slow = rig.store.create_topic("slow", config("")).unwrap();
    (0..3).for_each(|round| _ = fill(&slow, 0..50, round));
    rig.run_for(2);
    write(&rig.topic("max.compaction.lag.ms=8s"), "k=secret k=public");
    rig.run_for(8);
    assert!(!holds(&rig, "secret"));
}

#[test]
fn a_pause_postpones_erasure_and_shows_as_the_cause() {
    let rig = Rig::new();
    let (_, queue) = with_a_replaced_secret(&rig);
    rig.store.pause_compaction();
    rig.pass(HOUR);
    assert_eq!(stats(&queue).overdue, None);
    rig.pass(HOUR);
    assert_overdue(&rig, &queue, CompactionState::Paused);
    rig.store.resume_compaction();
    rig.pass(SECOND);
    assert_erased(&rig, &queue);
}

#[test]
fn a_snapshot_postpones_erasure_and_shows_as_the_cause() {
    let rig = Rig::new();
    let (topic, queue) = with_a_replaced_secret(&rig);
    let snapshot = topic.snapshot().unwrap();
    rig.pass(2 * HOUR);
    assert_overdue(&rig, &queue, CompactionState::HeldBySnapshot);
    drop(snapshot);
    assert_erased(&rig, &queue);
}

#[test]
fn a_staged_backup_postpones_erasure_as_a_snapshot_does() {
    let rig = Rig::new();
    let (_topic, queue) = with_a_replaced_secret(&rig);
    let staged = rig.store.stage_backup(|_| Continue(())).unwrap();
    rig.pass(2 * HOUR);
    assert_overdue(&rig, &queue, CompactionState::HeldBySnapshot);
    drop(staged);
    assert_erased(&rig, &queue);
}

#[test]
fn a_staged_backup_that_cannot_be_removed_postpones_erasure_until_the_close() {
    let mut rig = Rig::new();
    let (_topic, queue) = with_a_replaced_secret(&rig);
    let staged = rig.store.stage_backup(|_| Continue(())).unwrap();
    rig.disk.inject(Fault::new(Effect::Fail).path("backup-").always());
    drop(staged);
    rig.disk.heal();
    rig.pass(2 * HOUR);
    assert_overdue(&rig, &queue, CompactionState::HeldBySnapshot);
    let queue = rig.reopen().queue(0).unwrap();
    assert_erased(&rig, &queue);
}

#[test]
fn a_stalled_high_watermark_postpones_erasure_and_shows_as_the_cause() {
    // It stalls before the batch that replaces the secret, or inside it.
    for stalled_at in [1, 2] {
        let rig = Rig::new();
        let (topic, queue) = rig.queue("max.compaction.lag.ms=1h");
        let replica = queue.replica();
        replica.lead(1).unwrap();
        for batch in [&["secret"][..], &["interim", "public"]] {
            let batch: Vec<_> = batch.iter().map(|value| NewMessage::new("k", value)).collect();
            let pending = queue.submit(&batch, lastword::AppendOptions::default()).unwrap();
            pending.wait().unwrap();
        }
        replica.set_high_watermark(1, stalled_at).unwrap();
        rig.pass(2 * HOUR);
        assert_overdue(&rig, &queue, CompactionState::AboveHighWatermark);
        replica.set_high_watermark(1, 3).unwrap();
        rig.pass(SECOND);
        assert_erased(&rig, &queue);
        assert_eq!(table(&topic), pairs("k=public"));
    }
}

#[test]
fn a_failure_postpones_erasure_and_shows_as_the_cause() {
    // The value stays if its successor cannot be made, and if its own file cannot be removed.
    for kind in [OperationKind::Create, OperationKind::Remove] {
        let rig = Rig::new();
        let (_, queue) = with_a_replaced_secret(&rig);
        rig.disk.inject(Fault::new(Effect::Fail).on(kind).path(".seg").always());
        rig.clock.advance(2 * HOUR);
        rig.store.maintain().unwrap_err();
        assert_overdue(&rig, &queue, CompactionState::Failing);
        rig.disk.heal();
        rig.pass(10 * SECOND);
        assert_erased(&rig, &queue);
    }
}

#[test]
fn a_store_that_is_not_running_shows_as_overdue_and_catches_up_at_once() {
    for expires in [false, true] {
        let mut rig = Rig::new();
        let (topic, _) = with_a_replaced_secret(&rig);
        if expires {
            topic.append(NewMessage::new("k", "secret").ttl(HOUR)).unwrap();
            topic.compact().unwrap();
            rig.clock.advance(HOUR);
        }
        rig.store.close().unwrap();
        rig.clock.advance(2 * HOUR);
        let reader = rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap();
        let overdue = reader.topic("t").unwrap().stats().unwrap()[0].overdue.unwrap();
        assert_eq!((overdue.by, overdue.cause), (HOUR, CompactionState::NotRunning));
        let queue = rig.open().queue(0).unwrap();
        rig.pass(SECOND);
        assert_erased(&rig, &queue);
    }
}

#[test]
fn a_deadline_that_a_damaged_ancestor_holds_up_does_not_keep_the_compactor_spinning() {
    let mut rig = Rig::threaded();
    let topic = rig.topic("max.compaction.lag.ms=8s");
    write(&topic, "k=ancient");
    topic.split(0).unwrap();
    write(&topic, "k=secret k=public");
    rig.store.close().unwrap();
    let parent = &files_holding(&rig.disk, b"ancient")[0];
    crate::support::tamper(&rig.disk, parent, |bytes| *bytes.last_mut().unwrap() ^= 1);
    let child = rig.open().queue_for("k").unwrap();
    // This returns only if every thread goes to sleep each second.
    rig.run_for(10);
    assert_eq!(stats(&child).overdue.unwrap().cause, CompactionState::Failing);
    assert!(!holds(&rig, "secret"));
}

#[test]
fn a_trimmed_value_is_erased_with_the_rest() {
    let rig = Rig::new();
    let (_, queue) = with_a_replaced_secret(&rig);
    queue.trim(101).unwrap();
    rig.pass(HOUR);
    assert_erased(&rig, &queue);
}

#[test]
fn a_leftover_copy_that_cannot_be_removed_shows_as_overdue_until_it_is_gone() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("max.compaction.lag.ms=1h");
    write(&topic, "k=secret other=1 other=2");
    // A compaction copies the value, cannot commit, and cannot remove its copy either.
    let is_copy = |operation: &lastword::sim::Operation| {
        let name = operation.path().file_name().unwrap_or_default().to_string_lossy();
        name.contains('-') && name.ends_with(".seg")
    };
    rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Sync).when(is_copy));
    rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Remove).when(is_copy).always());
    topic.compact().unwrap_err();
    write(&topic, "k=public");

    rig.clock.advance(2 * HOUR);
    rig.store.maintain().unwrap_err();
    assert_overdue(&rig, &queue, CompactionState::Failing);
    rig.disk.heal();
    rig.pass(HOUR);
    assert_erased(&rig, &queue);
}
