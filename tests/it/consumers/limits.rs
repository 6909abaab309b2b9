//! Consumers that stop at the end as it was, and polls that are limited in bytes.

use lastword::NewMessage;

use super::*;
use crate::support::rig::{MINUTE, write};

/// All that a consumer is given until it says that it has caught up, a message at a time.
fn until_caught_up(consumer: &mut Consumer) -> String {
    let mut messages = Vec::new();
    for _ in 0..100 {
        let polled = consumer.poll(1, NOW).unwrap();
        messages.extend(owned(&polled));
        if polled.is_caught_up() {
            return shown(&messages);
        }
    }
    panic!("it does not catch up after {}", shown(&messages));
}

#[test]
fn a_bounded_consumer_and_its_checkpoint_stop_at_the_end_as_it_was() {
    let topic = Rig::new().topic("");
    write(&topic, "a=1 b=1");
    let mut consumer = topic.consumer().bounded().open().unwrap();
    write(&topic, "c=1");
    assert_eq!(until_caught_up(&mut consumer), "a=1 b=1");
    assert_eq!(until_caught_up(&mut consumer), "");
    let mut next = topic.consumer().checkpoint(consumer.checkpoint()).open().unwrap();
    assert_eq!(shown(&drain(&mut next)), "c=1");
}

#[test]
fn a_bounded_consumer_catches_up_when_compaction_has_removed_its_last_messages() {
    let topic = Rig::new().topic("");
    write(&topic, "a=1 b=1");
    let mut consumer = topic.consumer().bounded().open().unwrap();
    write(&topic, "b=2");
    topic.compact().unwrap();
    assert_eq!(until_caught_up(&mut consumer), "a=1");
    assert_eq!(consumer.status()[0].offset, 2);
}

#[test]
fn a_bounded_consumer_leaves_its_group_what_came_later_even_across_a_split_during_the_read() {
    for is_member in [false, true] {
        for (before_split, rest) in [("", "k=4"), ("k=3", "k=3 k=4")] {
            let rig = Rig::new();
            let topic = with_group(&rig, "");
            let options = || match is_member {
                true => topic.consumer().join("team", "a"),
                false => topic.consumer().commit_to("team"),
            };
            write(&topic, "k=0");
            topic.split(0).unwrap();
            write(&topic, "k=1 k=2");
            let mut consumer = options().bounded().open().unwrap();
            assert_eq!(shown(&take(&mut consumer, 1)), "k=0");
            consumer.commit().unwrap();
            before_split.split_whitespace().for_each(|word| write(&topic, word));
            topic.split(topic.queue_for("k").unwrap().number()).unwrap();
            write(&topic, "k=4");
            assert_eq!(until_caught_up(&mut consumer), "k=1 k=2", "member: {is_member}");
            consumer.commit().unwrap();
            assert_eq!(until_caught_up(&mut consumer), "");
            consumer.commit().and(consumer.close()).unwrap();

            let (mut next, mut later) = (options().open().unwrap(), Vec::new());
            for _ in 0..3 {
                later.extend(drain(&mut next));
                next.commit().unwrap();
            }
            assert_eq!(shown(&later), rest, "member: {is_member}");
        }
    }
}

#[test]
fn a_bounded_consumer_stops_before_a_transaction_that_was_open() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let producer = rig.store.init_producer("importer", MINUTE, None).unwrap();
    write(&topic, "a=1");
    producer.add_queues([&queue]).unwrap();
    producer.submit(&queue, &[NewMessage::new("b", "1")], 0).unwrap().wait().unwrap();
    write(&topic, "c=1");
    let mut consumer = topic.consumer().bounded().open().unwrap();
    producer.commit().unwrap();
    assert_eq!(until_caught_up(&mut consumer), "a=1");
    let mut next = topic.consumer().checkpoint(consumer.checkpoint()).bounded().open().unwrap();
    assert_eq!(until_caught_up(&mut next), "b=1 c=1");
}

#[test]
fn a_poll_passes_its_bytes_by_at_most_one_message_and_no_queue_starves() {
    let topic = Rig::new().topic("routing=manual queues=3");
    let value = ".".repeat(1000);
    for (queue, count) in [(0, 8), (1, 30), (2, 30)] {
        let queue = topic.queue(queue).unwrap();
        (0..count).for_each(|_| _ = queue.append(NewMessage::new("k", &value)).unwrap());
    }
    let mut consumer = topic.consumer().max_poll_bytes(10_000).open().unwrap();
    let polls = std::iter::repeat_with(|| take(&mut consumer, usize::MAX));
    let polls: Vec<_> = polls.take_while(|messages| !messages.is_empty()).collect();
    let sizes: Vec<_> = polls.iter().map(Vec::len).collect();
    assert!(sizes.iter().all(|size| *size <= 11) && sizes.len() <= 8, "{sizes:?}");
    assert_eq!(sizes.iter().sum::<usize>(), 68);
    assert!(polls[..3].iter().flatten().any(|message| message.queue() == 2));
}

#[test]
fn a_poll_returns_a_message_that_is_larger_than_its_bytes() {
    let topic = Rig::new().topic("queues=2");
    write(&topic, "a=1 a=2 d=1");
    for bytes in [0, 1] {
        let mut consumer = topic.consumer().max_poll_bytes(bytes).open().unwrap();
        let sizes = [(); 4].map(|()| take(&mut consumer, 100).len());
        assert_eq!(sizes, [1, 1, 1, 0]);
    }
}
