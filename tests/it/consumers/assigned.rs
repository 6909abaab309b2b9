//! Consumers with queues of their own choosing.

use std::thread;

use lastword::{AckMode, ErrorKind, NewMessage, OpenMode, QueueState, Seek};

use super::*;
use crate::support::rig::{HOUR, SECOND, fill, refused, table, write};
use crate::support::{files_ending, tamper};

#[test]
fn batched_receive_yields_each_message_once() {
    let rig = Rig::new();
    let topic = rig.topic("queues=3");
    let written = fill(&topic, 0..100, 0);
    for max in [1, 7, 100, 1000] {
        let (mut consumer, mut sink) = (topic.consumer().open().unwrap(), Sink::default());
        while sink.count < 100 {
            let messages = take(&mut consumer, max);
            assert_eq!(messages.len(), max.min(100 - sink.count));
            sink.apply(&messages);
        }
        assert_eq!((&sink.table, take(&mut consumer, max).len()), (&written, 0));
    }
}

#[test]
fn a_long_queue_does_not_starve_the_others() {
    let rig = Rig::new();
    let topic = rig.topic("queues=3");
    fill(&topic, 0..100, 0);
    let mut consumer = topic.consumer().open().unwrap();
    let served: Vec<_> = (0..6).map(|_| take(&mut consumer, 2)[0].queue()).collect();
    assert_eq!(served, [0, 1, 2, 0, 1, 2]);
}

#[test]
fn named_queues_are_all_that_is_read_and_a_sealed_one_ends_cleanly() {
    let rig = Rig::new();
    let topic = rig.topic("queues=2");
    let (mine, other) = (key_in(&topic, 1), key_in(&topic, 0));
    write(&topic, &format!("{mine}=1 {other}=1"));
    let mut consumer = topic.consumer().queues([1]).open().unwrap();
    topic.split(1).unwrap();
    write(&topic, &format!("{mine}=2"));

    assert_eq!(shown(&drain(&mut consumer)), format!("{mine}=1"));
    assert_eq!(states(&consumer), [QueueState::Finished]);
    assert!(consumer.poll(1, NOW).unwrap().is_caught_up());
}

#[test]
fn bad_options_and_calls_are_refused_with_the_cause() {
    let rig = Rig::new();
    let topic = with_group(&rig, "queues=2");
    let options = || topic.consumer();
    refused(options().queues([2]).open(), ErrorKind::NotFound, "no queue 2");
    refused(options().task(2, 2).open(), ErrorKind::InvalidInput, "no task 2 of 2");
    refused(options().task(0, 0).open(), ErrorKind::InvalidInput, "no task 0 of 0");
    refused(options().start_at(Seek::Offset(1)).open(), ErrorKind::BeyondEnd, "beyond");
    refused(options().queues([0]).join("team", "a").open(), ErrorKind::InvalidInput, "choose");
    refused(options().join("team", "").open(), ErrorKind::InvalidInput, "member's name");

    let mut consumer = options().queues([0]).open().unwrap();
    refused(consumer.poll(0, NOW), ErrorKind::InvalidInput, "at least one");
    refused(consumer.commit(), ErrorKind::InvalidInput, "no group");
    refused(consumer.pause(1), ErrorKind::NotFound, "not one of this consumer's");
    refused(consumer.seek(1, Seek::Latest), ErrorKind::NotFound, "not one of this consumer's");
}

#[test]
fn tasks_keep_their_keys_through_a_merge_across_tasks_and_a_restart() {
    let mut rig = Rig::new();
    let mut topic = rig.topic("queues=4");
    let mut sinks = [Sink::default(), Sink::default()];
    let steps: [fn(&Topic); 4] = [
        |topic| _ = topic.merge(0, 1).unwrap(),
        |topic| _ = topic.merge(4, 2).unwrap(),
        |topic| _ = topic.split(5).unwrap(),
        |_| {},
    ];
    for (round, step) in (0..).zip(steps) {
        fill(&topic, 0..80, round);
        step(&topic);
        for (index, sink) in (0..).zip(&mut sinks) {
            let mut task = topic.consumer().task(index, 2).commit_to("team").open().unwrap();
            // The second task lags, so the two stand at different offsets of the queues they share.
            let lags = index == 1 && round != 3;
            sink.apply(&if lags { take(&mut task, 25) } else { drain(&mut task) });
            task.commit().unwrap();
        }
        topic = rig.reopen();
    }
    for (index, sink) in (0..).zip(&sinks) {
        let originals = [index, index + 2].map(|number| topic.queue(number).unwrap());
        let mut expected = table(&topic);
        expected.retain(|key, _| originals.iter().any(|queue| queue.owns(key)));
        assert_eq!((&sink.table, sink.count), (&expected, 4 * expected.len()));
    }
}

#[test]
fn under_manual_routing_a_task_follows_queues_that_are_added_and_dropped() {
    let rig = Rig::new();
    let topic = rig.topic("queues=2 routing=manual");
    let mut task = topic.consumer().task(1, 2).start_at(Seek::Latest).open().unwrap();
    for number in [4, 5] {
        topic
            .add_queue(number)
            .unwrap()
            .append(NewMessage::new("k", &format!("{number}")))
            .unwrap();
    }
    topic.drop_queue(1).unwrap();
    assert_eq!((shown(&drain(&mut task)), queues(&task)), ("k=5".into(), vec![5]));

    topic.drop_queue(5).unwrap();
    topic.add_queue(5).unwrap().append_batch(&[NewMessage::new("k", "new"); 2]).unwrap();
    refused(task.poll(9, NOW), ErrorKind::PositionLost, "queue 5");
}

#[test]
fn seeking_goes_to_the_beginning_the_end_an_offset_or_a_time() {
    let rig = Rig::new();
    let topic = rig.topic("");
    for (key, time) in [("a", 10), ("b", 20), ("c", 30)] {
        topic.append(NewMessage::new(key, "1").timestamp(time)).unwrap();
    }
    let mut consumer = topic.consumer().start_at(Seek::Latest).open().unwrap();
    assert_eq!(shown(&drain(&mut consumer)), "");
    for (to, expected) in [
        (Seek::Earliest, "a=1 b=1 c=1"),
        (Seek::Offset(2), "c=1"),
        (Seek::Time(11), "b=1 c=1"),
        (Seek::Time(31), ""),
        (Seek::Latest, ""),
    ] {
        consumer.seek(0, to).unwrap();
        assert_eq!(shown(&drain(&mut consumer)), expected, "{to:?}");
    }
    assert_eq!(
        refused(consumer.seek_all(Seek::Offset(4)), ErrorKind::BeyondEnd, "").end(),
        Some(3)
    );
}

#[test]
fn reading_a_parent_again_reads_its_children_again() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "k=1");
    topic.split(0).unwrap();
    write(&topic, "k=2");
    let mut consumer = topic.consumer().open().unwrap();
    assert_eq!(shown(&drain(&mut consumer)), "k=1 k=2");
    consumer.seek(0, Seek::Earliest).unwrap();
    assert_eq!(shown(&drain(&mut consumer)), "k=1 k=2");
}

#[test]
fn a_paused_queue_keeps_its_place_while_the_others_go_on() {
    let rig = Rig::new();
    let topic = rig.topic("queues=2");
    let (first, second) = (key_in(&topic, 0), key_in(&topic, 1));
    write(&topic, &format!("{first}=1 {second}=1"));
    let mut consumer = topic.consumer().open().unwrap();
    consumer.pause(0).unwrap();
    assert_eq!(shown(&drain(&mut consumer)), format!("{second}=1"));
    assert_eq!(states(&consumer), [QueueState::Paused, QueueState::Reading]);
    consumer.resume(0).unwrap();
    assert_eq!(shown(&drain(&mut consumer)), format!("{first}=1"));
}

#[test]
fn a_tag_filter_passes_over_the_rest_and_the_checkpoint_moves_on() {
    let rig = Rig::new();
    let topic = rig.topic("");
    for (key, tag) in [("a", "red"), ("b", "green"), ("c", "blue"), ("d", "grey")] {
        topic.append(NewMessage::new(key, tag).tag(tag)).unwrap();
    }
    write(&topic, "e=untagged");
    for (tags, expected) in [(&["green"][..], "b=green"), (&["red", "blue"], "a=red c=blue")] {
        let mut consumer = topic.consumer().tags(tags.iter().copied()).open().unwrap();
        assert_eq!(shown(&drain(&mut consumer)), expected);
        assert_eq!(consumer.checkpoint().get(0).unwrap().offset(), 5);
    }
}

#[test]
fn lag_counts_messages_and_not_gaps_and_the_last_poll_says_caught_up() {
    let rig = Rig::new();
    let topic = rig.topic("queues=2");
    (0..5).for_each(|round| _ = fill(&topic, 0..10, round));
    let mut consumer = topic.consumer().open().unwrap();
    assert_eq!(consumer.lag().unwrap(), 50);
    topic.compact().unwrap();
    assert_eq!(consumer.lag().unwrap(), 10);

    assert!(!consumer.poll(9, NOW).unwrap().is_caught_up());
    assert_eq!(consumer.lag().unwrap(), 1);
    let last = consumer.poll(9, NOW).unwrap();
    assert!(last.len() == 1 && last.is_caught_up());
}

#[test]
fn a_poll_waits_for_a_message_a_split_its_timeout_its_waker_or_the_close() {
    let rig = Rig::new();
    let topic = rig.topic("queues=2");
    let mut consumer = topic.consumer().open().unwrap();
    let waker = consumer.waker();
    let mut poll_until = |event: &dyn Fn()| {
        thread::scope(|scope| {
            let poll = scope.spawn(|| consumer.poll(9, HOUR).map(|polled| polled.len()));
            rig.clock.wait_for_sleepers(1);
            event();
            poll.join().unwrap()
        })
    };
    assert_eq!(poll_until(&|| write(&topic, "k=1")).unwrap(), 1);
    let after_a_split = || {
        topic.split(topic.queue_for("k").unwrap().number()).unwrap();
        rig.clock.wait_for_sleepers(1);
        write(&topic, "k=2");
    };
    assert_eq!(poll_until(&after_a_split).unwrap(), 1);
    assert_eq!(poll_until(&|| rig.clock.advance(HOUR)).unwrap(), 0);
    assert_eq!(poll_until(&|| waker.wake_by_ref()).unwrap(), 0);
    refused(poll_until(&|| rig.store.close().unwrap()), ErrorKind::Closed, "closed");
}

/// STORM-2505.
#[test]
fn the_commit_waits_for_the_oldest_acknowledgement_and_then_crosses_the_gaps() {
    let rig = Rig::new();
    let topic = with_group(&rig, "delete.retention.ms=0");
    write(&topic, "a=0 b=1 c=2 d=3 e=4 x=5 x=6 x=7 x=8 x=9 y=10 y=11 y=12");
    let options = topic.consumer().commit_to("team").ack_mode(AckMode::Explicit);
    let mut consumer = options.start_at(Seek::Offset(5)).open().unwrap();
    topic.compact().unwrap();
    let [nine, twelve] = drain(&mut consumer).try_into().unwrap();
    assert_eq!((nine.offset(), twelve.offset()), (9, 12));

    consumer.ack(twelve.as_ref());
    consumer.commit().unwrap();
    assert_eq!(committed(&rig), [9]);
    consumer.ack(nine.as_ref());
    consumer.commit().unwrap();
    assert_eq!(committed(&rig), [13]);
}

#[test]
fn a_child_waits_for_the_acknowledgement_of_its_parents_last_message() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "k=1");
    topic.split(0).unwrap();
    write(&topic, "k=2");
    let mut consumer = topic.consumer().ack_mode(AckMode::Explicit).open().unwrap();
    let [first] = drain(&mut consumer).try_into().unwrap();
    assert_eq!(states(&consumer)[1..], [QueueState::Waiting; 2]);
    consumer.ack(first.as_ref());
    assert_eq!(shown(&drain(&mut consumer)), "k=2");
}

#[test]
fn a_lost_position_stops_only_its_own_queue_until_a_seek() {
    let rig = Rig::new();
    let topic = rig.topic("queues=2 delete.retention.ms=0");
    let (lost, sound) = (key_in(&topic, 0), key_in(&topic, 1));
    write(&topic, &format!("{lost}=1"));
    let mut consumer = topic.consumer().open().unwrap();
    drain(&mut consumer);
    write(&topic, &lost);
    topic.compact().unwrap();
    refused(consumer.poll(9, NOW), ErrorKind::PositionLost, "queue 0");

    write(&topic, &format!("{lost}=2 {sound}=2"));
    let polled = consumer.poll(9, NOW).unwrap();
    assert!(polled.iter().map(|it| it.queue()).eq([1]) && !polled.is_caught_up());
    assert_eq!(states(&consumer), [QueueState::Lost, QueueState::Reading]);
    refused(consumer.poll(9, NOW), ErrorKind::PositionLost, "rebuild");

    consumer.seek(0, Seek::Earliest).unwrap();
    assert_eq!(shown(&drain(&mut consumer)), format!("{lost}=2"));
}

#[test]
fn a_rebuild_brings_a_childs_keys_from_its_ancestors_and_no_others() {
    let rig = Rig::new();
    let topic = rig.topic("delete.retention.ms=0");
    fill(&topic, 0..40, 0);
    let [low, _] = topic.split(0).unwrap();
    let (child, doomed) = (topic.queue(low).unwrap(), key_in(&topic, low));
    fill(&topic, 0..10, 1);
    write(&topic, &format!("{doomed}=1"));
    let (mut consumer, mut sink) = (topic.consumer().open().unwrap(), Sink::default());
    sink.apply(&drain(&mut consumer));
    write(&topic, &doomed);
    topic.compact().unwrap();
    refused(consumer.poll(9, NOW), ErrorKind::PositionLost, "queue 1");

    sink.table.retain(|key, _| !child.owns(key));
    sink.latest.retain(|key, _| !child.owns(key));
    consumer.rebuild(low).unwrap();
    sink.apply(&take(&mut consumer, 6));
    let mut halfway = topic.consumer().checkpoint(consumer.checkpoint()).open().unwrap();
    refused(halfway.poll(9, NOW), ErrorKind::PositionLost, "queue 1");

    loop {
        let polled = consumer.poll(1, NOW).unwrap();
        sink.apply(&owned(&polled));
        if polled.is_caught_up() {
            break;
        }
    }
    assert_eq!(sink.table, table(&topic));
    let mut resumed = topic.consumer().checkpoint(consumer.checkpoint()).open().unwrap();
    assert_eq!(shown(&drain(&mut resumed)), "");
}

#[test]
fn damage_in_one_queue_is_an_error_that_stops_no_other_queue_or_consumer() {
    let mut rig = Rig::new();
    let topic = rig.topic("queues=2");
    let (broken, sound) = (key_in(&topic, 0), key_in(&topic, 1));
    write(&topic, &format!("{broken}=precious {sound}=1"));
    rig.store.close().unwrap();
    tamper(&rig.disk, &files_ending(&rig.disk, ".seg")[0], |bytes| {
        let at = bytes.windows(8).position(|window| window == b"precious").unwrap();
        bytes[at] ^= 1;
    });
    let topic = rig.open();
    let mut consumer = topic.consumer().open().unwrap();
    assert_eq!(shown(&take(&mut consumer, 9)), format!("{sound}=1"));
    for _ in 0..2 {
        refused(consumer.poll(9, NOW), ErrorKind::Damaged, "queue 0");
    }
    assert_eq!(states(&consumer), [QueueState::Failed, QueueState::Reading]);
    assert_eq!(drain(&mut topic.consumer().task(1, 2).open().unwrap()).len(), 1);
}

#[test]
fn a_store_that_only_reads_serves_consumers_but_takes_no_commit() {
    let rig = Rig::new();
    write(&with_group(&rig, ""), "a=1");
    rig.pass(SECOND);
    let reader = rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap();
    let topic = reader.topic("t").unwrap();
    assert_eq!(
        shown(&drain(&mut topic.consumer().join_checkpoint_group("readers", "a").open().unwrap())),
        "a=1"
    );
    let mut consumer = topic.consumer().commit_to("team").open().unwrap();
    assert_eq!(shown(&drain(&mut consumer)), "a=1");
    refused(consumer.commit(), ErrorKind::ReadOnly, "only for reading");
    refused(topic.consumer().join("team", "a").open(), ErrorKind::ReadOnly, "only for reading");
}
