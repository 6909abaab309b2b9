//! The key index keeps up with the writers, so no lookup scans, syncs or builds anything.

use std::ops::Range;

use lastword::sim::{Effect, Fault, Keep, OperationKind};
use lastword::{Condition, NewMessage, OpenMode, Topic};

use crate::support::events::logged;
use crate::support::rig::*;
use crate::support::{files_ending, tamper};

/// Its memtables hold about 2,000 messages.
fn small() -> Rig {
    Rig::with(|it| it.config(|config| config.compaction_threads(0).index_memory_bytes(64 << 10)))
}

/// Looks keys up and checks conditions, and sees that this neither scans nor writes.
#[track_caller]
fn assert_indexed(rig: &Rig, topic: &Topic, expected: &Table) {
    let look = || {
        for (key, latest) in expected.iter().step_by(97) {
            assert_eq!(value(topic, key).as_ref(), Some(latest));
        }
        assert_eq!(value(topic, "absent"), None);
    };
    let (events, operations) = rig.disk.record(|| logged(look));
    assert!(!events.contains("scans the log"));
    assert_eq!(operations.iter().find(|it| it.kind().changes_disk()), None);
    let taken = expected.keys().next().unwrap();
    let put = || _ = topic.append(NewMessage::new(taken, "").when(Condition::Absent)).unwrap_err();
    assert!(!logged(put).contains("scans the log"));
}

fn runs(rig: &Rig) -> usize {
    files_ending(&rig.disk, ".keys").len()
}

#[test]
fn a_writer_who_outruns_the_background_keeps_the_index_whole_through_a_kill() {
    let settings =
        ["", "durability=buffered", "queues=8", "compression.type=lz4", "cleanup.policy=delete"];
    for settings in settings {
        let (mut rig, mut expected) = (small(), Table::new());
        let topic = rig.topic(settings);
        for round in 0..3 {
            expected.extend(fill(&topic, round * 2000..round * 2000 + 3000, round));
            assert_indexed(&rig, &topic, &expected);
        }
        assert!(runs(&rig) > 2, "{settings}");
        rig.disk.kill();
        let topic = rig.open();
        assert_indexed(&rig, &topic, &expected);
        assert!(table(&topic) == expected);
    }
}

#[test]
fn a_writer_merges_runs_that_nobody_else_does() {
    let rig = small();
    let topic = rig.topic("durability=buffered");
    let keys: Vec<_> = (0..90_000u32).map(u32::to_le_bytes).collect();
    let messages: Vec<_> = keys.iter().map(|key| NewMessage::new(key, "")).collect();
    let most = messages.chunks(1000).map(|batch| topic.append_batch(batch).map(|_| runs(&rig)));
    assert_eq!(most.map(Result::unwrap).max(), Some(32));
}

#[test]
fn damage_in_the_log_keeps_no_later_message_from_being_indexed_and_merged() {
    for has_runs in [false, true] {
        let mut rig = small();
        fill(&rig.topic("durability=buffered compression.type=lz4"), 0..6000, 0);
        rig.store.close().unwrap();
        for run in files_ending(&rig.disk, ".keys").iter().filter(|_| !has_runs) {
            rig.disk.remove(run).unwrap();
        }
        let (segment, topic) = (files_ending(&rig.disk, ".seg").remove(0), rig.open());
        tamper(&rig.disk, &segment, |bytes| bytes[300] ^= 1);
        // A merge must now compare the damaged keys with these.
        fill(&topic, 0..6000, 1);
        let keys: Vec<_> = (0..90_000u32).map(u32::to_le_bytes).collect();
        let messages: Vec<_> = keys.iter().map(|key| NewMessage::new(key, "")).collect();
        messages.chunks(1000).for_each(|batch| _ = topic.append_batch(batch).unwrap());
        assert!(runs(&rig) <= 32);
        let look = || keys.iter().step_by(997).for_each(|it| _ = topic.get(it).unwrap().unwrap());
        assert!(!logged(look).contains("scans the log"));
    }
}

#[test]
fn runs_whose_messages_have_moved_are_rebuilt_instead_of_merged() {
    let rig = small();
    let topic = rig.topic("segment.bytes=32KiB min.cleanable.dirty.ratio=0.02");
    let mut expected = Table::new();
    let mut write = |keys: Range<u32>, step, round| {
        for first in keys.step_by(step) {
            expected.extend(fill(&topic, first..first + 100, round));
        }
        logged(|| (0..10).for_each(|_| _ = rig.pass(SECOND)))
    };
    // Too few of the first run's messages move for it to be rebuilt for its own sake.
    let before = write(0..20_000, 100, 0) + &write(0..3000, 200, 1);
    assert!(!before.contains("instead of merged"));
    assert!(write(20_000..28_000, 100, 2).contains("instead of merged"));
    assert_indexed(&rig, &topic, &expected);
    assert!(table(&topic) == expected);
}

#[test]
fn a_flush_of_the_index_waits_for_no_sync_and_a_power_cut_voids_it_for_good() {
    let mut rig = small();
    let topic = rig.topic("durability=buffered");
    let mut expected = fill(&topic, 0..10, 0);
    rig.store.flush().unwrap();
    let syncs = rig.disk.counts().syncs;
    fill(&topic, 0..4000, 1);
    assert_eq!((rig.disk.counts().syncs, runs(&rig) > 0), (syncs, true));

    // The run reaches the disk, and its messages do not. Every later open finds it again.
    let run = files_ending(&rig.disk, ".keys").remove(0);
    let bytes = rig.disk.read(&run).unwrap();
    rig.disk.cut_power(Keep::Nothing);
    for round in 0..2 {
        rig.disk.write(&run, &bytes).unwrap();
        let topic = rig.open();
        expected.extend(fill(&topic, 20..30, round));
        assert_eq!(table(&topic), expected);
        rig.store.close().unwrap();
    }
}

#[test]
fn small_queues_whose_keys_repeat_need_no_files() {
    let (mut rig, mut expected) = (small(), Table::new());
    let topic = rig.topic("queues=8");
    let before = fill(&topic, 0..400, 0);
    let snapshot = topic.snapshot().unwrap();
    (1..20).for_each(|round| expected = fill(&topic, 0..400, round));
    assert_eq!(runs(&rig), 0);
    assert_indexed(&rig, &topic, &expected);
    assert!(scanned(snapshot.scan()) == before);
    rig.disk.kill();
    let topic = rig.open();
    assert_indexed(&rig, &topic, &expected);
}

#[test]
fn memtables_that_cannot_be_flushed_are_dropped_and_their_messages_indexed_later() {
    let rig = small();
    let topic = rig.topic("");
    rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Create).path(".keys").always());
    let mut expected = Table::new();
    assert!(logged(|| expected = fill(&topic, 0..4000, 0)).contains("dropped unflushed"));
    assert!(logged(|| assert!(table(&topic) == expected)).contains("scans the log"));
    rig.disk.heal();
    rig.pass(SECOND);
    assert_indexed(&rig, &topic, &expected);
}

#[test]
fn the_background_flushes_before_a_writer_has_to() {
    let rig = small();
    let topic = rig.topic("");
    let write = |keys: Range<u32>| {
        let before = runs(&rig);
        fill(&topic, keys, 0);
        let by_writer = runs(&rig) - before;
        rig.store.maintain().unwrap();
        (by_writer, runs(&rig) - before)
    };
    assert_eq!([write(0..300), write(300..1200), write(1200..2400)], [(0, 0), (0, 1), (0, 1)]);
}

#[test]
fn a_follower_and_a_reader_in_another_process_look_keys_up_without_a_scan() {
    let (rig, other) = (small(), small());
    let topic = rig.topic("");
    let copy = other.store.create_topic("t", twin_of(&topic)).unwrap();
    let [leader, follower] = [&topic, &copy].map(|topic| topic.queue(0).unwrap().replica());
    leader.lead(1).and_then(|()| follower.follow(1)).unwrap();
    let mut expected = Table::new();
    for start in (0..3000).step_by(500) {
        expected.extend(fill(&topic, start..start + 500, 0));
        leader.set_high_watermark(1, u64::from(start) + 500).unwrap();
        let shipment = leader.fetch(start.into(), usize::MAX).unwrap();
        follower.append(shipment).unwrap().wait().unwrap();
    }
    write(&topic, "cut=1");
    follower.append(leader.fetch(3000, usize::MAX).unwrap()).unwrap().wait().unwrap();
    follower.truncate(1, 3000).unwrap();
    let reader = rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap();
    for topic in [copy, reader.topic("t").unwrap()] {
        assert!(!logged(|| assert!(table(&topic) == expected)).contains("scans the log"));
    }
}

#[test]
fn a_get_decompresses_a_small_part_of_a_large_append() {
    let rig = Rig::with(|options| options.reads(lastword::Reads::Plain));
    let topic = rig.topic("compression.type=lz4");
    let mut random = fastrand::Rng::with_seed(1);
    let rows: Vec<_> =
        (0..2000).map(|key| (format!("{key}"), format!("{:.<99}", random.u128(..)))).collect();
    topic.append_batch(&Vec::from_iter(rows.iter().map(|(k, v)| NewMessage::new(k, v)))).unwrap();
    for _ in 0..2 {
        let before = rig.disk.counts().bytes_read;
        assert_eq!(value(&topic, &rows[1234].0).as_ref(), Some(&rows[1234].1));
        assert!(rig.disk.counts().bytes_read - before < 5000);
        topic.put("0", "again").unwrap();
        assert_eq!(topic.compact().unwrap().messages_removed, 1);
    }
}

#[test]
fn a_leader_whose_high_watermark_stalls_keeps_what_is_committed_indexed() {
    let many = |topic: &Topic| drop(fill(topic, 2000..4500, 1));
    let large = |topic: &Topic| (0..17).for_each(|_| _ = topic.put("large", [1; 100_000]).unwrap());
    for (settings, stall) in [("", many as fn(&Topic)), ("", large), ("durability=buffered", many)]
    {
        let rig = small();
        let topic = rig.topic(settings);
        let leader = topic.queue(0).unwrap().replica();
        leader.lead(1).unwrap();
        let expected = fill(&topic, 0..1300, 0);
        leader.set_high_watermark(1, 1300).unwrap();
        assert!(logged(|| stall(&topic)).contains("dropped unflushed"));
        assert!(!logged(|| assert!(table(&topic) == expected)).contains("scans the log"));
    }
}

#[test]
fn a_copy_that_is_too_large_for_the_memtables_is_indexed_when_its_install_returns() {
    let (rig, other) = (Rig::new(), small());
    let topic = rig.topic("");
    let expected = fill(&topic, 0..30_000, 0);
    let copy = other.store.create_topic("t", twin_of(&topic)).unwrap();
    let [leader, follower] = [&topic, &copy].map(|topic| topic.queue(0).unwrap().replica());
    leader.lead(1).and_then(|()| follower.follow(1)).unwrap();
    follower.install(leader.export(usize::MAX).unwrap()).unwrap().finish().unwrap();
    let found = || assert_eq!(value(&copy, "key-00007").as_ref(), expected.get("key-00007"));
    assert!(!logged(found).contains("scans the log"));
}

#[test]
fn a_memtable_that_fitted_only_because_it_was_shrunk_fits_again_after_a_kill() {
    let (mut rig, mut expected) = (small(), Table::new());
    let topic = rig.topic("");
    (0..100).for_each(|round| expected = fill(&topic, 0..100, round));
    rig.disk.kill();
    let topic = rig.open();
    assert_indexed(&rig, &topic, &expected);
}

#[test]
fn lookups_never_scan_however_much_is_written_behind_an_open_transaction() {
    for commits in [false, true] {
        let mut rig = small();
        let (topic, queue) = rig.queue("");
        let mut expected = fill(&topic, 0..100, 0);
        let producer = rig.store.init_producer("stalled", 10 * MINUTE, None).unwrap();
        producer.add_queues([&queue]).unwrap();
        let undecided =
            [NewMessage::new("key-00000", "late"), NewMessage::new("key-00097", "early")];
        producer.submit(&queue, &undecided, 0).unwrap().wait().unwrap();
        for round in 1..4 {
            expected.extend(fill(&topic, 50..4000, round));
            producer.submit(&queue, &undecided[..1], 1 + round).unwrap().wait().unwrap();
            assert_indexed(&rig, &topic, &expected.clone().split_off("key-00097"));
        }
        assert!((1..=5).contains(&runs(&rig)), "{}", runs(&rig));

        let topic = rig.cut_power();
        rig.pass(MINUTE);
        assert!(
            !logged(|| assert_eq!(value(&topic, "key-00000").as_ref(), expected.get("key-00000")))
                .contains("scans the log")
        );
        let producer = rig.store.producer("stalled", producer.epoch());
        if commits { producer.commit() } else { producer.abort() }.unwrap();
        expected.extend(pairs("key-00000=late").into_iter().filter(|_| commits));
        assert_indexed(&rig, &topic, &expected);
        rig.pass(MINUTE);
        rig.pass(MINUTE);
        assert_indexed(&rig, &topic, &expected);
        let files = files_ending(&rig.disk, ".keys");
        assert_eq!(files.iter().filter(|it| it.starts_with("/store/topics")).count(), 1);
        assert!(table(&topic) == expected);
    }
}
