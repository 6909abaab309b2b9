//! Resuming a watch from its token.

use std::time::Duration;

use lastword::sim::Keep;
use lastword::{ErrorKind, NewMessage, Result, TableEvent, Topic, Watch, WatchOptions, WatchToken};

use super::watch::{drain, tagged, try_drain};
use super::word;
use crate::support::rig::*;

fn resume(options: WatchOptions, token: &[u8]) -> Result<Watch> {
    options.resume(WatchToken::from_bytes(token)?).open()
}

/// The next `count` events, or as many as there are, in the order in which they come.
fn take(watch: &mut Watch, count: usize) -> Vec<String> {
    let events = std::iter::from_fn(|| watch.poll(Duration::ZERO).unwrap());
    events.take(count).map(|event| word(&event)).collect()
}

fn rest(watch: &mut Watch) -> String {
    take(watch, usize::MAX).join(" ")
}

/// All that a watch gives from a token.
#[track_caller]
fn resumed(options: WatchOptions, token: &[u8]) -> String {
    rest(&mut resume(options, token).unwrap())
}

/// The token of a new watch that has given all it has.
fn caught_up(options: WatchOptions) -> Vec<u8> {
    let mut watch = options.open().unwrap();
    drain(&mut watch);
    watch.token().to_bytes()
}

#[track_caller]
fn lost(options: WatchOptions, token: &[u8], why: &str) {
    refused(resume(options, token), ErrorKind::PositionLost, why);
}

#[test]
fn it_gives_the_later_changes_then_the_marker_at_the_end_as_it_was_when_it_reopened() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=1 c=1");
    let token = caught_up(topic.watch());
    assert_eq!(resumed(topic.watch(), &token), "|");
    write(&topic, "b a=2 a=3");
    rig.disk.kill();
    let topic = rig.open();
    let mut watch = resume(topic.watch(), &token).unwrap();
    write(&topic, "c=2");
    assert_eq!(rest(&mut watch), "-b a=2 a=3 | c=2");
    topic.compact().unwrap();
    assert_eq!(resumed(topic.watch(), &token), "-b a=3 c=2 |");
}

#[test]
fn the_marker_of_a_resumed_watch_does_not_wait_for_a_message() {
    let rig = Rig::new();
    let topic = rig.topic("queues=2");
    let token = caught_up(topic.watch().prefix("db/"));
    fill(&topic, 0..3000, 0);
    topic.merge(0, 1).unwrap();
    let mut watch = resume(topic.watch().prefix("db/"), &token).unwrap();
    assert_eq!(watch.poll(HOUR).unwrap(), Some(TableEvent::CaughtUp));
}

#[test]
fn a_cut_after_any_change_repeats_and_misses_nothing_across_splits_merges_and_transactions() {
    let rig = Rig::new();
    let topic = rig.topic("queues=2");
    write(&topic, "a=0 d=0");
    let start = caught_up(topic.watch());
    for round in 1..5 {
        write(&topic, &format!("a={round} b={round} c{round}=1 c{round} d={round}"));
        let mut transaction = rig.store.transaction();
        transaction.put(&topic, "t", round.to_string()).put(&topic, format!("u{round}"), "1");
        transaction.commit().unwrap();
        super::reshape(&topic, &mut fastrand::Rng::with_seed(round));
    }
    let mut all = take(&mut resume(topic.watch(), &start).unwrap(), usize::MAX);
    assert_eq!((all.pop().as_deref(), all.len()), (Some("|"), 28));
    let of_key = |words: &[String], key: char| -> Vec<String> {
        words.iter().filter(|it| it.trim_start_matches('-').starts_with(key)).cloned().collect()
    };
    for cut in 0..=all.len() {
        let mut watch = resume(topic.watch(), &start).unwrap();
        let mut seen = take(&mut watch, cut);
        seen.extend(take(&mut resume(topic.watch(), &watch.token().to_bytes()).unwrap(), 99));
        assert_eq!(seen.pop().as_deref(), Some("|"));
        "abdt".chars().for_each(|key| assert_eq!(of_key(&seen, key), of_key(&all, key)));
        seen.sort();
        assert!(seen.len() == all.len() && all.iter().all(|it| seen.binary_search(it).is_ok()));
    }
}

#[test]
fn an_open_transaction_comes_after_the_marker_and_an_aborted_one_never() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let token = caught_up(topic.watch());
    let producer = rig.store.init_producer("importer", 10 * MINUTE, None).unwrap();
    let send = |key, sequence| {
        producer.add_queues([&queue]).unwrap();
        producer.submit(&queue, &[NewMessage::new(key, "1")], sequence).unwrap().wait().unwrap();
    };
    send("aborted", 0);
    producer.abort().unwrap();
    write(&topic, "a=1");
    send("open", 1);
    write(&topic, "b=1");
    let mut watch = resume(topic.watch(), &token).unwrap();
    assert_eq!(rest(&mut watch), "a=1 |");
    let token = watch.token().to_bytes();
    producer.commit().unwrap();
    assert_eq!(rest(&mut watch), "open=1 b=1");
    assert_eq!(resumed(topic.watch(), &token), "open=1 b=1 |");
}

#[test]
fn a_token_from_among_the_current_values_misses_neither_a_value_nor_a_delete() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=1 c=1 d=1 e=1");
    let mut watch = topic.watch().open().unwrap();
    assert_eq!(take(&mut watch, 3), ["a=1", "b=1", "c=1"]);
    let token = watch.token().to_bytes();
    drop(watch);
    write(&topic, "a b=2 e=2 b=3");
    let mut watch = resume(topic.watch(), &token).unwrap();
    assert_eq!(take(&mut watch, 1), ["c=1"]);
    assert_eq!(resumed(topic.watch(), &watch.token().to_bytes()), "c=1 d=1 -a b=2 e=2 b=3 |");
    assert_eq!(take(&mut watch, 3), ["d=1", "-a", "b=2"]);
    assert_eq!(resumed(topic.watch(), &watch.token().to_bytes()), "e=2 b=3 |");
}

#[test]
fn a_token_from_before_the_first_value_is_never_lost_and_one_from_after_it_can_be() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=1");
    let mut watch = topic.watch().open().unwrap();
    let before = watch.token().to_bytes();
    take(&mut watch, 1);
    let after = watch.token().to_bytes();
    drop(watch);
    write(&topic, "a");
    assert_eq!(rig.pass(DAY).tombstones_dropped, 1);
    assert_eq!(resumed(topic.watch(), &before), "b=1 |");
    lost(topic.watch(), &after, "tombstone");
}

#[test]
fn the_token_of_a_quiet_watch_moves_past_other_keys() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let options = || topic.watch().prefix("db/");
    let mut watch = options().open().unwrap();
    drain(&mut watch);
    let early = watch.token().to_bytes();
    write(&topic, "db/host=1 other=1 other");
    assert_eq!(take(&mut watch, 1), ["db/host=1"]);
    write(&topic, "more=1 more");
    assert_eq!(rest(&mut watch), "");
    assert_eq!(rig.pass(DAY).tombstones_dropped, 2);
    assert_eq!(resumed(options(), &watch.token().to_bytes()), "|");
    lost(options(), &early, "tombstone");
}

#[test]
fn it_does_not_open_after_a_tombstone_was_dropped_from_a_queue_that_is_newer_than_the_token() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1");
    let token = caught_up(topic.watch());
    topic.split(0).unwrap();
    write(&topic, "a");
    topic.compact().unwrap();
    assert_eq!(resumed(topic.watch(), &token), "-a |");
    assert_eq!(rig.pass(DAY).tombstones_dropped, 1);
    lost(topic.watch(), &token, "tombstone");
}

#[test]
fn it_does_not_open_after_a_trim_past_it_or_a_loss_of_what_it_gave() {
    let mut rig = Rig::new();
    let (topic, queue) = rig.queue("durability=buffered");
    let empty = caught_up(topic.watch());
    write(&topic, "a=1");
    queue.trim(1).unwrap();
    lost(topic.watch(), &empty, "a trim has passed it");

    let synced = caught_up(topic.watch());
    write(&topic, "b=1");
    let unsynced = caught_up(topic.watch());
    rig.disk.cut_power(Keep::Nothing);
    let topic = rig.open();
    write(&topic, "c=1 d=1");
    lost(topic.watch(), &unsynced, "were lost");
    assert_eq!(resumed(topic.watch(), &synced), "c=1 d=1 |");
}

#[test]
fn it_does_not_open_on_a_topic_that_was_made_again() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=1");
    let (token, twin) = (caught_up(topic.watch()), twin_of(&topic));
    rig.store.delete_topic("t").unwrap();
    let topic = rig.topic("");
    write(&topic, "a=1 b=1 c=1");
    lost(topic.watch(), &token, "a deleted one");
    lost(rig.store.create_topic("twin", twin).unwrap().watch(), &token, "ahead");
}

#[test]
fn a_dropped_queue_loses_a_token_if_it_held_keys_or_its_number_is_in_use_again() {
    let rig = Rig::new();
    let topic = rig.topic("routing=manual queues=3");
    let put =
        |queue, key| _ = topic.queue(queue).unwrap().append(NewMessage::new(key, "1")).unwrap();
    (0..).zip(["a", "b", "c"]).for_each(|(queue, key)| put(queue, key));
    let (prefix, key) = (|| topic.watch().prefix("a"), || topic.watch().key("b"));
    let (all, of_a, of_b) = (caught_up(topic.watch()), caught_up(prefix()), caught_up(key()));
    topic.drop_queue(1).and(topic.add_queue(700)).unwrap();
    put(700, "aa");
    lost(topic.watch(), &all, "a dropped queue");
    assert_eq!(resumed(prefix(), &of_a), "aa=1 |");
    assert_eq!(resumed(key(), &of_b), "-b |");
    topic.add_queue(1).unwrap();
    put(1, "other");
    lost(topic.watch(), &all, "were lost");
    lost(key(), &of_b, "were lost");
}

#[test]
fn a_trim_of_keys_that_it_cannot_name_loses_it_before_or_after_it_opens() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let mut watch = topic.watch().open().unwrap();
    write(&topic, "a=0 gone=1 gone a=1 b=1");
    drain(&mut watch);
    let token = watch.token().to_bytes();
    queue.trim(3).unwrap();
    let mut watch = resume(topic.watch(), &token).unwrap();
    assert_eq!(rest(&mut watch), "|");
    queue.trim(4).unwrap();
    refused(try_drain(&mut watch), ErrorKind::PositionLost, "a trim");
    lost(topic.watch(), &token, "a trim");
    lost(topic.watch(), &watch.token().to_bytes(), "a trim");
}

#[test]
fn a_cut_among_the_removals_of_a_trim_loses_it_and_one_after_them_does_not() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    write(&topic, "a=1 b=1 c=1");
    let mut watch = topic.watch().open().unwrap();
    drain(&mut watch);
    queue.trim(2).unwrap();
    assert_eq!(take(&mut watch, 1), ["-a"]);
    lost(topic.watch(), &watch.token().to_bytes(), "a trim");
    assert_eq!(take(&mut watch, 1), ["-b"]);
    assert_eq!(resumed(topic.watch(), &watch.token().to_bytes()), "|");
}

#[test]
fn under_retention_it_names_the_keys_that_go_after_it_has_caught_up() {
    let rig = Rig::new();
    let topic = rig.topic("cleanup.policy=compact,delete retention.ms=2h");
    write(&topic, "a=1 b=1 c=1");
    let token = caught_up(topic.watch());
    rig.pass(HOUR);
    write(&topic, "b=2");
    topic.compact().unwrap();
    let mut watch = resume(topic.watch(), &token).unwrap();
    assert_eq!(rest(&mut watch), "b=2 |");
    rig.pass(HOUR);
    assert_eq!(rest(&mut watch), "-a -c");
    lost(topic.watch(), &token, "retention");
}

#[test]
fn a_watch_of_one_key_knows_whether_its_client_has_the_key() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    let options = || topic.watch().key("k");
    let absent = caught_up(options());
    write(&topic, "k k=1 k k k=2");
    let mut watch = resume(options(), &absent).unwrap();
    for (event, later) in [("k=1", "-k k=2 |"), ("-k", "k=2 |"), ("k=2", "|")] {
        assert_eq!(take(&mut watch, 1), [event]);
        assert_eq!(resumed(options(), &watch.token().to_bytes()), later);
    }
    queue.trim(5).unwrap();
    let mut watch = resume(options(), &watch.token().to_bytes()).unwrap();
    assert_eq!(take(&mut watch, 1), ["-k"]);
    assert_eq!(resumed(options(), &watch.token().to_bytes()), "|");
}

#[test]
fn a_watch_by_tag_reports_every_key_that_left_and_once_caught_up_no_other() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let options = || topic.watch().tag("red");
    ["compacted", "later", "deleted"].iter().for_each(|key| tagged(&topic, key, "1", "red"));
    topic.append(NewMessage::new("lease", "1").tag("red").ttl(HOUR)).unwrap();
    let token = caught_up(options());
    tagged(&topic, "compacted", "2", "blue");
    topic.compact().unwrap();
    rig.clock.advance(HOUR);
    let mut watch = resume(options(), &token).unwrap();
    assert_eq!(rest(&mut watch), "-compacted |");
    write(&topic, "never=1 later=2 never deleted compacted=3");
    rig.pass(SECOND);
    assert_eq!(rest(&mut watch), "-later -deleted -lease");
}

#[test]
fn it_does_not_open_if_a_clock_that_hid_values_was_ahead() {
    for is_corrected in [true, false] {
        let mut rig = Rig::new();
        rig.topic("").append(NewMessage::new("lease", "1").ttl(DAY)).unwrap();
        rig.store.close().unwrap();
        let true_time = rig.clock.wall();
        rig.clock.reboot();
        rig.clock.set_wall(true_time + 2 * DAY.as_millis() as i64);
        let token = caught_up(rig.open().watch());
        let topic = rig.reopen();
        if is_corrected {
            rig.clock.set_wall(true_time);
            lost(topic.watch(), &token, "the clock was ahead");
        } else {
            assert_eq!(resumed(topic.watch(), &token), "|");
        }
    }
}

#[test]
fn a_token_is_refused_for_another_prefix_key_or_tag() {
    let rig = Rig::new();
    let all = || rig.store.topic("t").unwrap().watch();
    rig.topic("");
    let filters =
        [all(), all().prefix("a"), all().key("a"), all().key(""), all().tag("a"), all().tag("")];
    for (index, token) in filters.iter().cloned().map(caught_up).enumerate() {
        for (other, options) in filters.iter().cloned().enumerate() {
            if index == other {
                assert_eq!(resumed(options, &token), "|");
            } else {
                refused(resume(options, &token), ErrorKind::InvalidInput, "another key");
            }
        }
    }
}

#[test]
fn bytes_that_are_not_a_token_are_refused() {
    let rig = Rig::new();
    let topic = rig.topic("queues=2");
    write(&topic, "a=1 d=1");
    let token = caught_up(topic.watch());
    let flipped = (0..token.len() * 8).map(|bit| {
        let mut bytes = token.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    });
    let cut = (0..token.len()).map(|len| token[..len].to_vec());
    let others = [[&token[..], &[0]].concat(), topic.snapshot().unwrap().checkpoint().to_bytes()];
    for bytes in flipped.chain(cut).chain(others) {
        refused(WatchToken::from_bytes(&bytes), ErrorKind::InvalidInput, "watch token");
    }
}

#[test]
fn a_token_takes_a_few_dozen_bytes_and_a_few_for_each_further_queue() {
    for (queues, most) in [(1, 56), (200, 56 + 200 * 4)] {
        let rig = Rig::new();
        let topic = rig.topic(&format!("queues={queues} durability=buffered"));
        (0..2).for_each(|round| _ = fill(&topic, 0..1000, round));
        let token = caught_up(topic.watch());
        assert!(token.len() <= most, "{} bytes for {queues} queues", token.len());
        assert_eq!(WatchToken::from_bytes(&token).unwrap().to_bytes(), token);
    }
}

#[test]
fn the_bytes_of_a_token_never_change() {
    let rig = Rig::new();
    let topic = rig.store.create_topic("t", config("").id(Some(lastword::TopicId(7)))).unwrap();
    write(&topic, "other=1 db/host=1");
    let token = caught_up(topic.watch().prefix("db/"));
    let hex: String = token.iter().map(|byte| format!("{byte:02x}")).collect();
    let frame = "4c57777401000000000000001e000000";
    let content = "07000000000000000000000000000000acf37be36026f3b1000001120402";
    assert_eq!(hex, [frame, content, "87e1db73"].concat());
}

/// A topic with 100 small values, and a caught-up watch of it that cannot remember their keys.
fn crowded(rig: &Rig, options: fn(WatchOptions) -> WatchOptions) -> (Topic, Watch) {
    let topic = rig.topic("");
    (0..100).for_each(|key| tagged(&topic, &key.to_string(), "1", "red"));
    write(&topic, "untagged=1");
    let mut watch = options(topic.watch()).max_memory_bytes(8 << 10).open().unwrap();
    let current = rest(&mut watch);
    assert!(current.contains("99=1") && !current.contains('-'), "{current}");
    (topic, watch)
}

#[test]
fn past_its_memory_a_watch_is_lost_by_a_trim_of_its_keys() {
    let rig = Rig::new();
    let (topic, mut watch) = crowded(&rig, |options| options);
    topic.queue(0).unwrap().trim(1).unwrap();
    refused(try_drain(&mut watch), ErrorKind::PositionLost, "a trim");
}

#[test]
fn past_its_memory_a_watch_by_tag_reports_a_removal_for_every_message_without_the_tag() {
    let rig = Rig::new();
    let (topic, mut watch) = crowded(&rig, |options| options.tag("red"));
    write(&topic, "7=2 never=1");
    assert_eq!(rest(&mut watch), "-7 -never");
}
