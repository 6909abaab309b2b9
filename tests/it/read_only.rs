//! A read-only store beside a writer.

use std::time::Duration;

use lastword::sim::{Effect, Fault, OperationKind};
use lastword::{CompactionState, ErrorKind, OpenMode, OpenOptions, Reads, Topic};

use crate::support::files_ending;
use crate::support::rig::{HOUR, Rig, fill, pairs, refused, scanned, stats, table, value, write};

fn read_only(options: OpenOptions) -> Topic {
    options.mode(OpenMode::ReadOnly).open("store").unwrap().topic("t").unwrap()
}

#[test]
fn a_reader_keeps_its_table_through_the_writers_compaction_until_it_refreshes() {
    for durability in ["sync", "buffered"] {
        let rig = Rig::new();
        let topic = rig.topic(&format!("queues=2 segment.bytes=2KiB durability={durability}"));
        let first = fill(&topic, 0..200, 0);
        let reader = read_only(rig.options.clone());
        let second = fill(&topic, 0..200, 1);
        topic.compact().unwrap();

        assert_eq!(table(&reader), first);
        reader.refresh().unwrap();
        assert_eq!(table(&reader), second);
        refused(reader.put("k", "v"), ErrorKind::ReadOnly, "");
    }
}

#[test]
fn each_refresh_shows_all_that_was_acknowledged_and_wakes_waiters() {
    for durability in ["sync", "interval", "buffered"] {
        let rig = Rig::new();
        let topic = rig.topic(&format!("segment.bytes=1KiB durability={durability}"));
        let reader = read_only(rig.options.clone());
        for round in 0..40 {
            let arrival = reader.queue(0).unwrap().arrival(round);
            topic.put("k", round.to_string()).unwrap();
            assert_eq!(arrival.wait_timeout(Duration::ZERO).unwrap(), None);
            reader.refresh().unwrap();
            assert_eq!(arrival.wait_timeout(Duration::ZERO).unwrap(), Some(round + 1));
            assert_eq!(table(&reader), pairs(&format!("k={round}")));
        }
    }
}

#[test]
fn a_message_that_waits_for_its_sync_is_not_shown() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "k=1");
    rig.disk.inject(Fault::new(Effect::Hang).on(OperationKind::Sync).path(".journal"));
    let (reader, seen) = std::thread::scope(|scope| {
        scope.spawn(|| write(&topic, "k=2"));
        rig.disk.wait_until_hanging();
        let reader = read_only(rig.options.clone());
        let seen = table(&reader);
        rig.disk.release();
        (reader, seen)
    });
    assert_eq!(seen, pairs("k=1"));
    reader.refresh().unwrap();
    assert_eq!(table(&reader), pairs("k=2"));
}

#[test]
fn an_open_that_the_writer_overtakes_at_any_step_shows_a_whole_table() {
    for (durability, step) in
        ["sync", "buffered"].into_iter().flat_map(|it| (0..90).map(move |n| (it, n)))
    {
        let rig = Rig::new();
        let topic =
            rig.topic(&format!("segment.bytes=1KiB delete.retention.ms=0 durability={durability}"));
        write(&topic, "gone=1");
        let before = fill(&topic, 0..20, 0);
        topic.split(0).unwrap();
        write(&topic, "gone");
        let here = std::thread::current().id();
        let by_reader = move |_: &_| std::thread::current().id() != here;
        rig.disk.inject(Fault::new(Effect::Hang).when(by_reader).after(step));
        let (reader, after) = std::thread::scope(|scope| {
            let opening = scope.spawn(|| {
                let reader = read_only(rig.options.clone());
                // If the first open is over before the step, a later one meets the fault.
                (0..3).for_each(|_| drop(read_only(rig.options.clone())));
                reader
            });
            rig.disk.wait_until_hanging();
            topic.merge(1, 2).unwrap();
            let after = fill(&topic, 0..20, 1);
            topic.compact().unwrap();
            rig.disk.release();
            (opening.join().unwrap(), after)
        });
        let seen = table(&reader);
        assert!(seen == before || seen == after, "{durability}, step {step}: {seen:?}");
    }
}

#[test]
fn a_reader_with_too_few_mappings_is_told_that_it_was_overtaken_and_not_of_damage() {
    let rig = Rig::new();
    let topic = rig.topic("segment.bytes=1KiB");
    fill(&topic, 0..300, 0);
    let reader = read_only(rig.options.clone().max_mappings(8));
    let latest = fill(&topic, 0..300, 1);
    topic.compact().unwrap();

    let rows = reader.snapshot().unwrap().scan().collect::<Result<Vec<_>, _>>();
    refused(rows, ErrorKind::Stale, "read again");
    reader.refresh().unwrap();
    assert_eq!(scanned(reader.snapshot().unwrap().scan()), latest);
}

#[test]
fn a_readers_statistics_show_the_writers_failure_until_it_passes() {
    let rig = Rig::new();
    let topic = rig.topic("");
    (0..4).for_each(|round| drop(fill(&topic, 0..50, round)));
    let seen = || stats(&read_only(rig.options.clone()).queue(0).unwrap());
    rig.disk.inject(Fault::new(Effect::Full).on(OperationKind::Create).path(".seg").always());
    rig.clock.advance(HOUR);
    refused(rig.store.maintain(), ErrorKind::DiskFull, "");

    let (failing, own) = (seen(), stats(&topic.queue(0).unwrap()).trouble.unwrap());
    assert_eq!(failing.compaction, CompactionState::Failing);
    refused(failing.trouble.map_or(Ok(()), Err), ErrorKind::DiskFull, &own.to_string());
    rig.disk.heal();
    rig.clock.advance(HOUR);
    rig.store.maintain().unwrap();
    assert_eq!(seen().compaction, CompactionState::Clean);
}

#[test]
fn a_reader_sees_an_erasure_that_the_writers_snapshot_holds_back() {
    let rig = Rig::new();
    let topic = rig.topic("max.compaction.lag.ms=1h");
    write(&topic, "k=secret");
    let snapshot = topic.snapshot().unwrap();
    write(&topic, "k=2");
    let seen = || {
        rig.store.maintain().unwrap();
        let stats = stats(&read_only(rig.options.clone()).queue(0).unwrap());
        (stats.erased_below, stats.overdue.map(|overdue| (overdue.by, overdue.cause)))
    };
    rig.clock.advance(2 * HOUR);
    assert_eq!(seen(), (0, Some((HOUR, CompactionState::HeldBySnapshot))));
    drop(snapshot);
    assert_eq!(seen(), (2, None));
}

#[test]
fn a_segment_that_is_really_missing_is_damage() {
    let rig = Rig::new();
    fill(&rig.topic("segment.bytes=1KiB"), 0..100, 0);
    rig.store.close().unwrap();
    rig.disk.remove(&files_ending(&rig.disk, ".seg")[0]).unwrap();
    refused(read_only(rig.options.clone()).get("key-00000"), ErrorKind::Damaged, "missing");
}

#[test]
fn a_refresh_follows_settings_queues_and_deletion() {
    let rig = Rig::new();
    let topic = rig.topic("routing=manual");
    let reader = read_only(rig.options.clone());
    let dropped = reader.queue(0).unwrap();
    topic.alter(|config| config.set("segment.bytes", "1MiB")).unwrap();
    topic.add_queue(5).and(topic.drop_queue(0)).unwrap();
    write(&topic, "k=1");

    reader.refresh().unwrap();
    assert_eq!((value(&reader, "k"), reader.config()), (Some("1".into()), topic.config()));
    refused(dropped.offsets(), ErrorKind::NotFound, "dropped");
    rig.store.delete_topic("t").unwrap();
    refused(reader.refresh(), ErrorKind::NotFound, "deleted");
}

#[test]
fn a_failed_write_that_landed_whole_is_not_shown() {
    let rig = Rig::with(|options| options.reads(Reads::Plain));
    let topic = rig.topic("durability=buffered");
    write(&topic, "a=1");
    rig.disk.inject(Fault::new(Effect::FailPartway).on(OperationKind::Write).path(".seg"));
    topic.put("failed", [0; 3000]).unwrap_err();
    let reader = read_only(rig.options.clone());
    assert_eq!(table(&reader).into_keys().collect::<Vec<_>>(), ["a"]);

    write(&topic, "b=2");
    reader.refresh().unwrap();
    assert_eq!(table(&reader), pairs("a=1 b=2"));
}
