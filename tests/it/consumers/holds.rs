//! Groups that commit bare offsets: tombstones wait for them, and a missed one is remembered.

use lastword::sim::{Effect, Fault, OperationKind};
use lastword::{CompactionState, ErrorKind, GroupOffset, ReadOptions, Seek};

use super::*;
use crate::support::rig::{DAY, HOUR, SECOND, messages, refused, stats, table, write};

fn commit(rig: &Rig, queue: u32, offset: i64) {
    team(rig).commit(&[GroupOffset::signed("t", queue, offset)]).unwrap();
}

/// How many tombstones are left after some time has passed.
fn tombstones_after(rig: &Rig, time: Duration) -> u64 {
    rig.clock.advance(time);
    let topic = rig.store.topic("t").unwrap();
    topic.compact().and(rig.store.maintain()).unwrap();
    topic.stats().unwrap().iter().map(|queue| queue.tombstones).sum()
}

#[track_caller]
fn is_lost(rig: &Rig) -> bool {
    let group = team(rig).describe().unwrap();
    assert_eq!(group.info.lost, group.queues.iter().any(|queue| queue.lost));
    group.info.lost
}

#[test]
fn a_tombstone_waits_across_restarts_until_the_group_has_committed_past_it() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=1 a");
    commit(&rig, 0, 3);
    write(&topic, "b");
    rig.store.group("ahead").unwrap().commit(&[GroupOffset::new("t", 0, 4)]).unwrap();
    let queue = rig.cut_power().queue(0).unwrap();
    assert_eq!(rig.pass(2 * DAY).tombstones_dropped, 1);

    assert_eq!(shown(&messages(&queue)), "b");
    let held = stats(&queue);
    assert_eq!(held.compaction, CompactionState::HeldByGroup);
    assert_eq!(held.held_by_group.as_deref(), Some("team"));
    commit(&rig, 0, 4);
    assert_eq!(rig.pass(10 * SECOND).tombstones_dropped, 1);
    assert!(!is_lost(&rig) && stats(&queue).held_by_group.is_none());
}

#[test]
fn a_group_that_read_a_value_before_it_was_compacted_away_still_gets_the_tombstone() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=1 a");
    topic.compact().unwrap();
    for offset in [1, 2, -1] {
        commit(&rig, 0, offset);
        assert_eq!(tombstones_after(&rig, DAY), 1);
    }
}

#[test]
fn the_hold_ends_a_retention_after_the_last_commit_even_if_that_changed_nothing() {
    let rig = Rig::new();
    let topic = with_group(&rig, "");
    let _member = team(&rig).hold().unwrap();
    write(&topic, "a=1 a");
    commit(&rig, 0, 1);
    rig.pass(3 * DAY);
    commit(&rig, 0, 1);
    assert_eq!((tombstones_after(&rig, 7 * DAY - SECOND), is_lost(&rig)), (1, false));
    assert_eq!((tombstones_after(&rig, SECOND), is_lost(&rig)), (0, true));
}

#[test]
fn consumers_that_can_be_told_and_groups_that_read_elsewhere_or_are_gone_hold_nothing() {
    let rig = Rig::new();
    let topic = rig.topic("queues=2");
    let key = key_in(&topic, 0);
    topic.consumer().commit_to("told").open().unwrap().commit().unwrap();
    commit(&rig, 1, 0);
    let deleted = rig.store.group("deleted").unwrap();
    deleted.commit(&[GroupOffset::new("t", 0, 0)]).and(deleted.delete()).unwrap();
    write(&topic, &format!("{key}=1 {key}"));
    assert_eq!((tombstones_after(&rig, DAY), is_lost(&rig)), (0, false));
}

#[test]
fn the_hold_passes_to_the_queues_that_splits_and_merges_make() {
    let mut rig = Rig::new();
    let topic = rig.topic("queues=2");
    write(&topic, &format!("{}=1", key_in(&topic, 1)));
    commit(&rig, 1, 1);
    let merged = topic.merge(0, 1).unwrap();
    topic.split(merged).unwrap();
    let deleted = topic.delete(key_in(&topic, 1)).unwrap();
    rig.cut_power();
    assert_eq!(tombstones_after(&rig, 6 * DAY), 1);
    commit(&rig, deleted.queue, deleted.offset as i64 + 1);
    assert_eq!((tombstones_after(&rig, NOW), is_lost(&rig)), (0, false));
}

#[test]
fn a_new_group_has_not_missed_the_tombstones_that_were_dropped_before_it() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=1 c=1 a");
    topic.split(0).unwrap();
    write(&topic, "b");
    assert_eq!(tombstones_after(&rig, DAY), 0);
    for offset in [2, 4, 0] {
        commit(&rig, 0, offset);
        assert_eq!((tombstones_after(&rig, HOUR), is_lost(&rig)), (0, false));
    }
}

#[test]
fn a_group_that_has_subscribed_holds_tombstones_before_its_first_commit() {
    let mut rig = Rig::new();
    let topic = with_group(&rig, "");
    write(&topic, "gone=1 gone a=1");
    topic.compact().unwrap();
    team(&rig).hold().and_then(|_member| team(&rig).subscribe("t")).unwrap();
    write(&topic, "a");
    let queue = rig.cut_power().queue(0).unwrap();
    let _member = team(&rig).hold().unwrap();
    tombstones_after(&rig, 6 * DAY);
    assert_eq!((shown(&messages(&queue)), committed(&rig)), ("a".into(), vec![]));
    // One that never commits holds nothing for ever, and is not taken for lost.
    assert_eq!((tombstones_after(&rig, DAY), is_lost(&rig)), (0, false));
}

#[test]
fn an_automatic_group_that_never_commits_holds_nothing_once_it_has_left() {
    let rig = Rig::new();
    let topic = rig.topic("");
    rig.store.alter(|config| config.set("group.auto.create", "true")).unwrap();
    let member = team(&rig).hold().unwrap();
    team(&rig).subscribe("t").unwrap();
    write(&topic, "a=1 a");
    assert_eq!(tombstones_after(&rig, DAY), 1);
    drop(member);
    assert_eq!((tombstones_after(&rig, NOW), rig.store.groups().unwrap()), (0, vec![]));
}

#[test]
fn a_group_that_begins_during_a_compaction_keeps_the_tombstones_that_it_was_to_drop() {
    let rig = Rig::new();
    let topic = with_group(&rig, "");
    write(&topic, "a=1 b=1 a");
    rig.clock.advance(DAY);
    rig.disk.inject(Fault::new(Effect::Hang).on(OperationKind::Sync).path("-1.seg"));
    std::thread::scope(|scope| {
        scope.spawn(|| topic.compact().unwrap());
        rig.disk.wait_until_hanging();
        team(&rig).subscribe("t").unwrap();
        rig.disk.heal();
    });
    assert_eq!((tombstones_after(&rig, NOW), is_lost(&rig)), (1, false));
}

/// A group that read `a=1`, and whose delete of it an erasure deadline has overridden.
fn with_missed_delete(split: bool) -> (Rig, u32) {
    let rig = Rig::new();
    let topic = with_group(&rig, "max.compaction.lag.ms=4d");
    write(&topic, "a=1");
    commit(&rig, 0, 1);
    if split {
        topic.split(0).unwrap();
    }
    let queue = topic.delete("a").unwrap().queue;
    assert_eq!((tombstones_after(&rig, DAY), is_lost(&rig)), (1, false));
    rig.clock.advance(DAY);
    assert_eq!(topic.compact().unwrap().tombstones_dropped, 1);
    (rig, queue)
}

#[test]
fn a_group_that_missed_a_delete_stays_lost_until_it_is_reset() {
    for (split, upkeep) in [(false, false), (false, true), (true, false), (true, true)] {
        let (mut rig, queue) = with_missed_delete(split);
        if upkeep {
            rig.pass(SECOND);
        }
        for offset in [2, -1, 2] {
            assert!(is_lost(&rig));
            commit(&rig, queue, offset);
            rig.cut_power();
        }
        team(&rig).apply(&team(&rig).export().unwrap()).unwrap();
        rig.pass(SECOND);
        rig.pass(8 * DAY);
        assert!(committed(&rig).is_empty() && is_lost(&rig));
        team(&rig).plan_reset("t", None, Seek::Earliest).unwrap().apply().unwrap();
        rig.cut_power();
        assert!(!is_lost(&rig));
    }
}

#[test]
fn a_commit_back_to_the_start_is_a_reset_only_while_the_group_has_no_members() {
    let (rig, _) = with_missed_delete(false);
    let member = team(&rig).hold().unwrap();
    [0, 2].into_iter().for_each(|offset| commit(&rig, 0, offset));
    drop(member);
    commit(&rig, 0, 1);
    assert!(is_lost(&rig));
    commit(&rig, 0, 0);
    assert!(!is_lost(&rig));
}

#[test]
fn a_consumer_that_takes_over_from_a_lost_group_is_told_to_rebuild() {
    let (rig, _) = with_missed_delete(false);
    commit(&rig, 0, 2);
    let mut consumer = member(&rig.store.topic("t").unwrap(), "a");
    refused(consumer.poll(9, NOW), ErrorKind::PositionLost, "tombstone");
    consumer.rebuild(0).and(consumer.poll(9, NOW)).and(consumer.commit()).unwrap();
    assert!(!is_lost(&rig));
}

#[test]
fn being_passed_by_a_trim_is_remembered_only_where_it_can_hide_a_delete() {
    for (policy, remembered) in [("compact", true), ("delete", false)] {
        let rig = Rig::new();
        let (topic, queue) = rig.queue(&format!("cleanup.policy={policy}"));
        write(&topic, "a=1 a");
        commit(&rig, 0, 1);
        queue.trim(2).unwrap();
        assert!(is_lost(&rig));
        commit(&rig, 0, 2);
        assert_eq!(is_lost(&rig), remembered);
    }
}

#[test]
fn while_the_groups_cannot_be_read_no_tombstone_goes() {
    let mut rig = Rig::new();
    write(&rig.topic(""), "a=1 a");
    commit_and_damage(&rig, 1);
    let topic = rig.open();
    rig.clock.advance(DAY);
    assert_eq!(topic.compact().unwrap().tombstones_dropped, 0);
}

/// A client that knows only offsets. It subscribes when it connects, and then resumes at its commits.
#[derive(Default)]
struct Client {
    sink: Sink,
    next: BTreeMap<u32, u64>,
}

impl Client {
    fn connect(&mut self, rig: &Rig) {
        team(rig).subscribe("t").unwrap();
        self.next = team(rig).offsets().unwrap().iter().map(|it| (it.queue, it.offset)).collect();
    }

    /// Reads the queues in order, as far as `left` messages take it.
    fn read(&mut self, topic: &Topic, mut left: usize) {
        for queue in topic.queues().unwrap() {
            let next = self.next.entry(queue.number()).or_default();
            let read = queue.read(*next, ReadOptions::default().max_messages(left)).unwrap();
            self.sink.apply_again(&Vec::from_iter(read.iter().map(|it| it.to_message())));
            (*next, left) = (read.next_offset(), left - read.len());
            if left == 0 {
                return;
            }
        }
    }

    fn commit(&self, rig: &Rig) {
        let offsets = self.next.iter().map(|(queue, next)| GroupOffset::new("t", *queue, *next));
        team(rig).commit(&Vec::from_iter(offsets)).unwrap();
    }
}

#[test]
fn a_client_with_bare_offsets_comes_to_the_table_through_any_history() {
    let mut dropped = 0;
    for seed in 0..30 {
        let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let mut topic = with_group(&rig, "queues=2 segment.bytes=1KiB delete.retention.ms=0");
        let mut client = Client::default();
        for step in 0..120 {
            let key = random.u32(..12).to_string();
            match random.u32(..if step < 20 { 12 } else { 20 }) {
                0..6 => _ = topic.put(&key, step.to_string()).unwrap(),
                6..9 => _ = topic.delete(&key).unwrap(),
                9 => dropped += topic.compact().unwrap().tombstones_dropped,
                10 => dropped += rig.pass(HOUR).tombstones_dropped,
                11 => match topic.queue_for(&key).unwrap().number() {
                    queue if random.bool() && topic.merge(queue, queue + 1).is_ok() => {}
                    queue => _ = topic.split(queue).unwrap(),
                },
                12..17 => client.read(&topic, random.usize(1..8)),
                17 | 18 => client.commit(&rig),
                _ => {
                    topic = rig.cut_power();
                    client.connect(&rig);
                }
            }
            if step == 19 {
                client.connect(&rig);
            }
        }
        client.read(&topic, usize::MAX);
        assert_eq!((client.sink.table, is_lost(&rig)), (table(&topic), false), "seed {seed}");
    }
    assert!(dropped > 100, "{dropped}");
}
