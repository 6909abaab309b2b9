//! The table view.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};

use lastword::sim::{Effect, Fault, OperationKind};
use lastword::{ErrorKind, NewMessage, OpenMode, Reads, TableEvent, TableView};

use super::{apply, churn, word};
use crate::support::rig::*;

fn shown(view: &TableView) -> Table {
    let table = scanned(view.messages().unwrap().into_iter().map(Ok));
    for (key, value) in &table {
        assert_eq!(&text(view.get(key).unwrap().unwrap().value()), value);
    }
    table
}

fn refreshed(view: &TableView) -> Table {
    view.refresh().unwrap();
    shown(view)
}

fn listen(view: &TableView) -> Receiver<TableEvent> {
    let (sender, receiver) = channel();
    let forward = move |event: &TableEvent| {
        sender.send(event.clone()).map_or(ControlFlow::Break(()), ControlFlow::Continue)
    };
    view.listen(forward).unwrap();
    receiver
}

/// The events so far, sorted.
fn heard(events: &Receiver<TableEvent>) -> String {
    let mut words: Vec<_> = events.try_iter().map(|event| word(&event)).collect();
    words.sort();
    words.join(" ")
}

#[test]
fn in_a_store_with_no_threads_a_view_moves_only_when_it_is_refreshed() {
    let rig = Rig::with(|options| options.constant_key_hash());
    let topic = rig.topic("queues=3");
    write(&topic, "a=0 a=1 b=1 c=1 c");
    let view = topic.view().unwrap();
    write(&topic, "a=2 b d=");
    rig.pass(HOUR);
    assert_eq!(shown(&view), pairs("a=1 b=1"));
    assert_eq!(refreshed(&view), pairs("a=2 d="));
    assert_eq!(view.get("b").unwrap(), None);
    assert_eq!(view.get("a").unwrap(), topic.get("a").unwrap());
}

#[test]
fn in_a_store_with_threads_a_view_follows_by_itself() {
    let rig = Rig::threaded();
    let topic = rig.topic("");
    write(&topic, "a=1");
    let view = topic.view().unwrap();
    let mut events = listen(&view).into_iter().map(|event| word(&event));
    write(&topic, "a=2");
    topic.split(0).unwrap();
    write(&topic, "a never a=3");
    assert_eq!(Vec::from_iter(events.by_ref().take(5)), ["a=1", "|", "a=2", "-a", "a=3"]);
    assert_eq!(shown(&view), pairs("a=3"));

    drop((view, topic, rig.store));
    assert_eq!(events.next(), None);
    rig.options.open("store").unwrap();
}

#[test]
fn a_refresh_applies_all_earlier_writes_while_writers_never_pause() {
    let rig = Rig::threaded();
    let topic = rig.topic("queues=2 durability=buffered");
    let (view, writing) = (topic.view().unwrap(), AtomicBool::new(true));
    let check = |key: &str| {
        for n in (0..200).map(|n| n.to_string()) {
            topic.put(key, &n).unwrap();
            view.refresh().unwrap();
            assert_eq!(text(view.get(key).unwrap().unwrap().value()), n);
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while writing.load(Ordering::Relaxed) {
                write(&topic, "x=1 y=1 z=1");
            }
        });
        let checked = ["a", "b"].map(|key| scope.spawn(move || check(key))).map(|it| it.join());
        writing.store(false, Ordering::Relaxed);
        assert!(checked.iter().all(Result::is_ok));
    });
}

#[test]
fn a_view_shows_every_offset_that_its_checkpoint_claims() {
    let rig = Rig::threaded();
    let topic = rig.topic("durability=buffered");
    let view = topic.view().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| (0..2000).for_each(|n| _ = topic.put("n", n.to_string()).unwrap()));
        let mut claimed = 0;
        while claimed < 2000 {
            claimed = view.checkpoint().get(0).unwrap().offset();
            assert!(view.get("n").unwrap().map_or(0, |latest| latest.offset() + 1) >= claimed);
            std::thread::yield_now();
        }
    });
}

#[test]
fn a_view_that_has_missed_a_delete_rebuilds_itself_and_tells_the_difference() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=1 c=1");
    let view = topic.view().unwrap();
    let events = listen(&view);
    assert_eq!(heard(&events), "a=1 b=1 c=1 |");
    write(&topic, "b c=2 d=1");
    assert_eq!(rig.pass(DAY).tombstones_dropped, 1);
    assert_eq!((refreshed(&view), heard(&events)), (pairs("a=1 c=2 d=1"), "-b c=2 d=1".into()));
    write(&topic, "d");
    assert_eq!((refreshed(&view), heard(&events)), (pairs("a=1 c=2"), "-d".into()));
}

#[test]
fn a_view_halfway_through_its_first_scan_does_not_miss_a_delete() {
    let mut rig = Rig::new();
    let topic = rig.topic("delete.retention.ms=0 segment.bytes=1KiB");
    write(&topic, "b=1");
    let expected = fill(&topic, 0..100, 0);
    let topic = rig.reopen();
    rig.disk.inject(Fault::new(Effect::Hang).on(OperationKind::Map).path(".seg").after(3));
    std::thread::scope(|scope| {
        let opening = scope.spawn(|| topic.view().unwrap());
        rig.disk.wait_until_hanging();
        write(&topic, "b");
        topic.compact().unwrap();
        rig.disk.release();
        let view = opening.join().unwrap();
        assert!(view.get("b").unwrap().is_some());
        assert_eq!(topic.compact().unwrap().tombstones_dropped, 1);
        assert_eq!(refreshed(&view), expected);
    });
}

#[test]
fn a_view_holds_no_file() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "scanned=1");
    let view = topic.view().unwrap();
    write(&topic, "followed=1");
    view.refresh().unwrap();
    rig.store.close().unwrap();
    assert_eq!((rig.disk.counts().mappings, shown(&view)), (0, pairs("followed=1 scanned=1")));
}

#[test]
fn a_key_leaves_a_view_at_its_deadline() {
    let rig = Rig::new();
    let topic = rig.topic("");
    topic.append(NewMessage::new("k", "1").ttl(HOUR)).unwrap();
    let view = topic.view().unwrap();
    let events = listen(&view);
    rig.clock.advance(HOUR);
    assert_eq!((view.get("k").unwrap(), shown(&view)), (None, pairs("")));
    rig.pass(SECOND);
    view.refresh().unwrap();
    assert_eq!(heard(&events), "-k k=1 |");
}

#[test]
fn a_key_that_retention_drops_leaves_a_view() {
    let rig = Rig::threaded();
    let topic = rig.topic("cleanup.policy=compact,delete retention.ms=2h");
    write(&topic, "old=1");
    rig.clock.advance(HOUR);
    write(&topic, "young=1");
    let view = topic.view().unwrap();
    let events = listen(&view);
    for time in [HOUR, SECOND, SECOND] {
        rig.clock.advance(time);
        rig.clock.wait_for_sleepers(THREADS + 1);
    }
    assert_eq!((shown(&view), heard(&events)), (pairs("young=1"), "-old old=1 young=1 |".into()));
}

#[test]
fn under_manual_routing_a_view_keeps_each_queues_table_apart() {
    let rig = Rig::new();
    let topic = rig.topic("routing=manual queues=3");
    let view = topic.view().unwrap();
    let append = |queue, message| _ = topic.queue(queue).unwrap().append(message).unwrap();
    append(2, NewMessage::new("k", "two"));
    append(0, NewMessage::new("k", "zero"));
    append(1, NewMessage::tombstone("k"));
    view.refresh().unwrap();
    refused(view.get("k"), ErrorKind::InvalidInput, "queues 0 and 2");
    topic.drop_queue(0).unwrap();
    assert_eq!(refreshed(&view), pairs("k=two"));
    topic.drop_queue(2).and_then(|()| topic.add_queue(2)).unwrap();
    append(2, NewMessage::new("new", "1"));
    assert_eq!(refreshed(&view), pairs("new=1"));
}

#[test]
fn a_view_that_cannot_follow_one_queue_says_why_until_it_can() {
    let rig = Rig::with(|options| options.reads(Reads::Plain));
    let topic = rig.topic("queues=2");
    write(&topic, "a=1 d=1");
    let view = topic.view().unwrap();
    let failing = format!("/{}/", topic.put("a", "2").unwrap().queue);
    rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Read).path(failing).always());
    for _ in 0..2 {
        write(&topic, "d=2");
        refused(view.refresh(), ErrorKind::Io, ".seg");
        refused(view.get("a"), ErrorKind::Io, ".seg");
    }
    rig.disk.heal();
    assert_eq!(refreshed(&view), pairs("a=2 d=2"));
    rig.store.delete_topic("t").unwrap();
    refused(view.refresh(), ErrorKind::NotFound, "deleted");
    refused(view.messages(), ErrorKind::NotFound, "deleted");
}

#[test]
fn a_listener_can_look_leave_or_panic_and_the_view_goes_on() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let (view, seen) = (Arc::new(topic.view().unwrap()), Arc::new(Mutex::new(Vec::new())));
    view.listen(|_| panic!("on purpose")).unwrap();
    let (inner, notes) = (view.clone(), seen.clone());
    let until_a_put = move |event: &TableEvent| {
        notes.lock().unwrap().push((shown(&inner), inner.refresh().unwrap_err().kind()));
        if let TableEvent::Put(_) = event {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };
    view.listen(until_a_put).unwrap();
    for batch in ["a=1", "a=2"] {
        write(&topic, batch);
        assert_eq!(refreshed(&view), pairs(batch));
    }
    let expected = ["", "a=1"].map(|table| (pairs(table), ErrorKind::InvalidInput));
    assert_eq!((&seen.lock().unwrap()[..], Arc::strong_count(&view)), (&expected[..], 1));
}

#[test]
fn a_view_in_a_read_only_store_is_refreshed_from_the_writers_files() {
    let rig = Rig::new();
    let topic = rig.topic("delete.retention.ms=0");
    write(&topic, "a=1 b=1");
    let reader = rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap();
    let view = reader.topic("t").unwrap().view().unwrap();
    topic.split(0).unwrap();
    write(&topic, "c=1");
    assert_eq!(refreshed(&view), pairs("a=1 b=1 c=1"));
    write(&topic, "b");
    topic.compact().unwrap();
    assert_eq!(refreshed(&view), pairs("a=1 c=1"));
}

#[test]
fn a_view_and_its_listener_equal_the_table_through_any_history() {
    for seed in 0..20 {
        let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let topic = rig.topic(
            "queues=2 segment.bytes=1KiB delete.retention.ms=2h cleanup.policy=compact,delete
            retention.ms=6h",
        );
        let view = topic.view().unwrap();
        let (events, mut built) = (listen(&view), Table::new());
        for _ in 0..15 {
            churn(&rig, &topic, &mut random);
            assert_eq!(refreshed(&view), table(&topic), "seed {seed}");
            events.try_iter().for_each(|event| apply(&mut built, &event));
            assert_eq!(built, shown(&view), "seed {seed}");
        }
    }
}

#[test]
fn a_batch_shows_all_at_once_however_large_it_is() {
    let rig = Rig::new();
    let topic = rig.topic("durability=buffered");
    let view = std::sync::Arc::new(topic.view().unwrap());
    let (seen, (sender, sizes)) = (std::sync::Arc::downgrade(&view), std::sync::mpsc::channel());
    let note_size = move |_: &TableEvent| {
        sender.send(seen.upgrade().unwrap().messages().unwrap().len()).unwrap();
        ControlFlow::Continue(())
    };
    view.listen(note_size).unwrap();
    let (keys, value) = (Vec::from_iter((0..150).map(|key| key.to_string())), [7; 30_000]);
    let messages: Vec<_> = keys.iter().map(|key| NewMessage::new(key, &value)).collect();
    messages.chunks(50).for_each(|batch| _ = topic.append_batch(batch).unwrap());
    view.refresh().unwrap();
    let mut sizes: Vec<_> = sizes.try_iter().collect();
    sizes.dedup();
    assert_eq!(sizes, [0, 50, 100, 150]);
}
