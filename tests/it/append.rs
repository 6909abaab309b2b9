//! Appending: messages and their limits, batches, durability and rolling.

use lastword::sim::{Effect, Fault, OperationKind};
use lastword::{AppendOptions, ErrorKind, Header, NewMessage, Outcome, ReadOptions};

use crate::support::rig::*;

#[test]
fn a_message_keeps_all_its_parts_through_compaction_and_reopening() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    let mut headers = [Header::new("h", "1"), Header::new("", ""), Header::new("h", "2")];
    headers[1].value = None;
    let full = NewMessage::new(b"\xff\0", b"\0\xfe").tag("tag").headers(&headers).timestamp(-5);
    let delete = NewMessage::tombstone("gone").tag("").headers(&headers).timestamp(i64::MAX);
    let batch = [NewMessage::new("", "old"), full, delete, NewMessage::new("", "")];
    topic.append_batch(&batch).unwrap();
    let before = messages(&topic.queue(0).unwrap());
    topic.compact().unwrap();

    let after = messages(&rig.reopen().queue(0).unwrap());
    assert_eq!(after, before[1..]);
    let [full, delete, empty] = &after[..] else { panic!("{after:?}") };
    assert_eq!((full.key(), full.value()), (Some(&b"\xff\0"[..]), Some(&b"\0\xfe"[..])));
    assert_eq!((full.tag(), full.timestamp()), (Some("tag"), -5));
    assert_eq!(full.headers().collect::<Vec<_>>(), headers);
    assert_eq!((delete.value(), delete.tag(), delete.timestamp()), (None, Some(""), i64::MAX));
    assert_eq!((pair(empty), empty.tag()), (("".into(), "".into()), None));
    assert_eq!(empty.timestamp(), rig.store.now());
}

#[test]
fn each_limit_is_allowed_and_one_more_is_refused_with_the_limit() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let (bytes, headers) = ("x".repeat(1 << 20), [Header::new("h", "v"); 1025]);
    let plain = NewMessage::new("k", "v");
    let sized = |extra: usize| {
        [
            (NewMessage::new(&bytes[..65_536 + extra], "v"), "65536"),
            (plain.tag(&bytes[..255 + extra]), "255"),
            (plain.headers(&headers[..1024 + extra]), "1024"),
            (NewMessage::new("k", &bytes[1 - extra..]), "1048576"),
        ]
    };
    for ((most, limit), (over, _)) in sized(0).into_iter().zip(sized(1)) {
        let error = refused(topic.append(over), ErrorKind::TooLarge, &format!("limit of {limit}"));
        assert_eq!(error.outcome(), Outcome::NotWritten);
        topic.append(most).unwrap();
    }
    let batch = [NewMessage::new("", &bytes); 129];
    refused(topic.append_batch(&batch), ErrorKind::TooLarge, "limit of 134217728");
    topic.compact().unwrap();
    assert_eq!(offsets(&queue), [0, 3]);
}

#[test]
fn the_largest_batch_of_the_largest_messages_is_stored_and_one_byte_more_is_refused() {
    let mut rig = Rig::new();
    let (topic, bytes) = (rig.topic("max.message.bytes=64MiB"), vec![b'x'; 64 << 20]);
    refused(topic.put("a", &bytes), ErrorKind::TooLarge, "limit of 67108864");
    let [a, b] = ["a", "b"].map(|key| NewMessage::new(key, &bytes[1..]));
    let over = topic.append_batch(&[a, b, NewMessage::new("c", "")]);
    refused(over, ErrorKind::TooLarge, "limit of 134217728");
    assert_eq!(topic.append_batch(&[a, b]).unwrap()[1].offset, 1);
    assert!(rig.reopen().get("b").unwrap().unwrap().value() == Some(&bytes[1..]));
}

#[test]
fn a_batch_for_a_topic_says_where_each_message_went() {
    let rig = Rig::new();
    let topic = rig.topic("queues=4");
    let parts: Vec<_> = (0..100).map(|n| ((n % 30).to_string(), n.to_string())).collect();
    let batch: Vec<_> = parts.iter().map(|(key, value)| NewMessage::new(key, value)).collect();
    for (place, part) in topic.append_batch(&batch).unwrap().into_iter().zip(&parts) {
        let read = topic.queue(place.queue).unwrap().read(place.offset, ReadOptions::default());
        assert_eq!(&pair(&read.unwrap().get(0).unwrap().to_message()), part);
    }
    assert_eq!(table(&topic), parts.iter().cloned().collect());
    assert!(topic.append_batch(&[]).unwrap().is_empty());
}

#[test]
fn a_batch_with_one_bad_message_writes_nothing_to_any_queue() {
    let rig = Rig::new();
    let topic = rig.topic("queues=4");
    let mut batch = ["a", "b", "c", "d", "e"].map(|key| NewMessage::new(key, "1"));
    batch[4] = NewMessage::from_parts(None, Some(b"keyless"));
    let error = refused(topic.append_batch(&batch), ErrorKind::InvalidInput, "message 4");
    assert_eq!(error.outcome(), Outcome::NotWritten);
    assert!(topic.stats().unwrap().iter().all(|queue| queue.written == 0));
}

#[test]
fn readers_never_see_part_of_a_batch() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("durability=buffered");
    let large = "x".repeat(40_000);
    let batch = ["a", "b", "c", "d", "e"].map(|key| NewMessage::new(key, &large));
    std::thread::scope(|scope| {
        scope.spawn(|| (0..20).for_each(|_| _ = topic.append_batch(&batch).unwrap()));
        let mut end = 0;
        while end < 100 {
            end = queue.arrival(end).wait_timeout(HOUR).unwrap().unwrap();
            assert_eq!(end % 5, 0);
        }
    });
}

#[test]
fn by_default_what_is_acknowledged_survives_a_power_cut() {
    let mut rig = Rig::new();
    let written = fill(&rig.topic("queues=3 segment.bytes=1KiB"), 0..100, 0);
    let topic = rig.cut_power();
    assert_eq!(table(&topic), written);
    assert_eq!(topic.stats().unwrap().iter().map(|queue| queue.end).sum::<u64>(), 100);
}

#[test]
fn appends_that_wait_together_share_one_sync_and_show_only_after_it() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    topic.put("k", "first").unwrap();
    let submit = |_| queue.submit(&[NewMessage::new("k", "v")], AppendOptions::default()).unwrap();
    let pending: Vec<_> = (0..50).map(submit).collect();
    assert_eq!((offsets(&queue), value(&topic, "k").unwrap()), (vec![0], "first".into()));
    let before = rig.disk.counts().syncs;
    pending.iter().for_each(|pending| pending.wait().unwrap());
    assert_eq!((rig.disk.counts().syncs - before, offsets(&queue).len()), (1, 51));
}

#[test]
fn the_relaxed_modes_survive_a_kill_with_no_sync_for_an_append() {
    for durability in ["durability=interval", "durability=buffered"] {
        let mut rig = Rig::new();
        let topic = rig.topic(durability);
        let mut written = fill(&topic, 0..10, 0);
        let before = rig.disk.counts().syncs;
        written.extend(fill(&topic, 10..100, 0));
        assert_eq!(rig.disk.counts().syncs, before);
        rig.disk.kill();
        let topic = rig.open();
        assert_eq!(table(&topic), written);
        assert_eq!(topic.put("next", "1").unwrap().offset, 100);
    }
}

#[test]
fn the_interval_mode_syncs_after_flush_ms_by_itself() {
    let mut rig = Rig::threaded();
    let (topic, queue) = rig.queue("durability=interval flush.ms=3s");
    topic.put("kept", "1").unwrap();
    rig.run_for(2);
    assert_eq!(queue.offsets().unwrap().synced, 0);
    rig.run_for(1);
    assert_eq!(queue.offsets().unwrap().synced, 1);
    topic.put("lost", "1").unwrap();
    assert_eq!(table(&rig.cut_power()), pairs("kept=1"));
}

#[test]
fn the_buffered_mode_syncs_at_a_flush_a_close_a_roll_and_a_change_of_mode() {
    let syncs: [fn(&Rig, &lastword::Topic); 5] = [
        |rig, _| rig.store.flush().unwrap(),
        |_, topic| topic.queue(0).unwrap().flush().unwrap(),
        |rig, _| rig.store.close().unwrap(),
        |_, topic| _ = topic.put("large", [b'x'; 2000]).unwrap(),
        |_, topic| topic.alter(|config| config.set("durability", "sync")).unwrap(),
    ];
    for sync in syncs {
        let mut rig = Rig::new();
        let (topic, queue) = rig.queue("durability=buffered segment.bytes=1KiB");
        topic.put("a", "1").unwrap();
        rig.pass(HOUR);
        assert_eq!(queue.offsets().unwrap().synced, 0);
        sync(&rig, &topic);
        _ = rig.store.maintain();
        assert_eq!(value(&rig.cut_power(), "a").unwrap(), "1");
    }
}

#[test]
fn relaxed_writers_never_run_further_ahead_than_unsynced_max_bytes() {
    let mut rig = Rig::new();
    rig.store.alter(|config| config.set("unsynced.max.bytes", "10KB")).unwrap();
    let topic = rig.topic("queues=4 durability=buffered");
    (0..100).for_each(|key| _ = topic.put(key.to_string(), [b'x'; 1000]).unwrap());
    assert!(table(&rig.cut_power()).len() >= 89);
}

#[test]
fn a_close_reports_a_sync_that_failed() {
    let rig = Rig::new();
    rig.topic("durability=buffered").put("a", "1").unwrap();
    rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Sync).path(".seg"));
    refused(rig.store.close(), ErrorKind::QueueFailed, "cannot sync");
}

#[test]
fn segments_roll_by_size_and_a_larger_batch_gets_its_own() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("segment.bytes=1KiB");
    (0..30).for_each(|key| _ = topic.put(key.to_string(), [b'x'; 100]).unwrap());
    let small = stats(&queue).segments;
    assert!(small.len() > 3 && small.iter().all(|segment| segment.bytes <= 1024), "{small:?}");
    topic.append_batch(&[NewMessage::new("large", &[b'x'; 700]); 3]).unwrap();
    topic.put("after", "1").unwrap();
    let segments = stats(&queue).segments.split_off(small.len());
    assert_eq!(segments.into_iter().map(|one| one.offsets).collect::<Vec<_>>(), [30..33, 33..34]);
}

#[test]
fn segments_roll_by_the_engines_age_and_not_by_timestamps() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("segment.ms=2h");
    for timestamp in [0, i64::MAX, 0, i64::MAX, 0] {
        topic.append(NewMessage::new("k", "v").timestamp(timestamp)).unwrap();
        rig.clock.advance(HOUR);
    }
    let ranges: Vec<_> = stats(&queue).segments.into_iter().map(|one| one.offsets).collect();
    assert_eq!(ranges, [0..2, 2..4, 4..5]);
}

#[test]
fn concurrent_writers_get_every_offset_once() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("segment.bytes=4KiB");
    let writer = |name: u32| {
        let topic = topic.clone();
        let put = move |n: u32| (topic.put(name.to_string(), n.to_string()).unwrap().offset, name);
        std::thread::spawn(|| (0..100).map(put).collect::<Vec<_>>())
    };
    let writers = [0, 1, 2, 3].map(writer);
    let mut given: Vec<_> = writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect();
    given.sort_unstable();
    let stored = messages(&queue).into_iter();
    let stored = stored.map(|message| (message.offset(), text(message.key()).parse().unwrap()));
    assert_eq!(stored.collect::<Vec<_>>(), given);
    assert_eq!(offsets(&queue), (0..400).collect::<Vec<_>>());
}

#[test]
fn a_close_syncs_what_a_kill_left_unsynced_however_much_that_is() {
    let mut rig = Rig::new();
    let topic = rig.topic("durability=buffered");
    (0..9).for_each(|key| _ = topic.put([key], vec![key; 1_000_000]).unwrap());
    rig.disk.kill();
    rig.open();
    rig.store.close().unwrap();
    assert_eq!(offsets(&rig.cut_power().queue(0).unwrap()), Vec::from_iter(0..9));
}

#[test]
fn a_reopen_that_a_deletion_overtakes_does_not_revive_the_queue() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    topic.put("a", "1").unwrap();
    rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Sync).path(".journal"));
    topic.put("b", "2").unwrap_err();

    rig.disk.inject(Fault::new(Effect::Hang).on(OperationKind::Read).path("manifest"));
    std::thread::scope(|scope| {
        let reopening = scope.spawn(|| queue.reopen());
        rig.disk.wait_until_hanging();
        let deleting = scope.spawn(|| rig.store.delete_topic(topic.name()));
        // The deletion shuts the queue down, and then waits for the reopen.
        while queue.read(0, ReadOptions::default()).is_ok() {
            std::thread::yield_now();
        }
        rig.disk.release();
        refused(reopening.join().unwrap(), ErrorKind::NotFound, "deleted");
        deleting.join().unwrap().unwrap();
    });
    refused(queue.read(0, ReadOptions::default()), ErrorKind::NotFound, "deleted");
}
