//! Members of a group with stored offsets.

use std::thread;

use lastword::{AckMode, ErrorKind, GroupOffset, NewMessage, Seek};

use super::*;
use crate::support::rig::{HOUR, SECOND, fill, refused, table, write};

/// Polls each member in turn, and commits, until none is given anything.
fn work(members: &mut [&mut Consumer], sink: &mut Sink) {
    let mut idle_rounds = 0;
    while idle_rounds < 2 {
        let before = sink.count;
        for member in &mut *members {
            sink.apply(&take(member, 7));
            member.commit().unwrap();
        }
        idle_rounds = if sink.count == before { idle_rounds + 1 } else { 0 };
    }
}

#[test]
fn two_members_on_one_thread_split_the_queues_disjointly_and_both_make_progress() {
    let rig = Rig::new();
    let topic = with_group(&rig, "queues=4");
    let written = fill(&topic, 0..100, 0);
    let (mut a, mut b, mut sink) = (member(&topic, "a"), member(&topic, "b"), Sink::default());
    // The later one goes first: it needs nothing of the other.
    for (member, expected) in [(&mut b, [2, 3]), (&mut a, [0, 1])] {
        let messages = drain(member);
        assert_eq!(queues(member), expected);
        assert!(!messages.is_empty() && messages.iter().all(|it| expected.contains(&it.queue())));
        sink.apply(&messages);
    }
    assert_eq!((sink.table, sink.count), (written, 100));
}

#[test]
fn one_member_grows_to_two_and_shrinks_again_with_nothing_lost_or_repeated() {
    let rig = Rig::new();
    let (topic, mut sink) = (with_group(&rig, "queues=4"), Sink::default());
    fill(&topic, 0..100, 0);
    let mut a = member(&topic, "a");
    (0..4).for_each(|_| sink.apply(&take(&mut a, 9)));
    let mut b = member(&topic, "b");
    let waiting = b.poll(9, NOW).unwrap();
    assert!(waiting.is_empty() && !waiting.is_caught_up(), "all of a's queues are uncommitted");

    a.commit().unwrap();
    work(&mut [&mut b, &mut a], &mut sink);
    assert_eq!((queues(&a), queues(&b), sink.count), (vec![0, 1], vec![2, 3], 100));
    let written = fill(&topic, 0..100, 1);
    a.close().unwrap();
    work(&mut [&mut b], &mut sink);
    assert_eq!((sink.table, sink.count), (written, 200));
}

#[test]
fn a_join_moves_only_the_queues_that_must_move_and_nobody_else_stops() {
    let rig = Rig::new();
    let topic = with_group(&rig, "queues=6");
    fill(&topic, 0..120, 0);
    let (mut a, mut b, mut sink) = (member(&topic, "a"), member(&topic, "b"), Sink::default());
    sink.apply(&take(&mut a, 3));
    sink.apply(&take(&mut b, 3));
    let mut c = member(&topic, "c");

    // Nothing was committed, so a queue that had been taken and given back would repeat.
    [&mut c, &mut a, &mut b].into_iter().for_each(|member| sink.apply(&drain(member)));
    assert_eq!([&a, &b, &c].map(queues), [[0, 1], [3, 4], [2, 5]]);
    assert_eq!(sink.count, 120);
}

#[test]
fn a_crash_moves_only_the_crashed_members_queues_and_only_after_the_grace_period() {
    let rig = Rig::new();
    let (topic, mut sink) = (with_group(&rig, "queues=6"), Sink::default());
    fill(&topic, 0..60, 0);
    let [mut a, mut b, mut c] = ["a", "b", "c"].map(|name| member(&topic, name));
    work(&mut [&mut a, &mut b, &mut c], &mut sink);
    let written = fill(&topic, 0..60, 1);
    assert!(!drain(&mut c).is_empty());
    drop(c);

    rig.pass(GRACE - SECOND);
    work(&mut [&mut a, &mut b], &mut sink);
    assert_eq!([&a, &b].map(queues), [[0, 1], [3, 4]]);
    rig.pass(SECOND);
    work(&mut [&mut a, &mut b], &mut sink);
    assert_eq!([&a, &b].map(queues), [[0, 1, 2], [3, 4, 5]]);
    assert_eq!((sink.table, sink.count), (written, 120));
}

#[test]
fn the_grace_period_is_as_long_as_its_setting() {
    let rig = Rig::new();
    rig.store.alter(|config| config.set("group.grace.ms", "1h")).unwrap();
    let topic = with_group(&rig, "queues=2");
    let (mut a, b) = (member(&topic, "a"), member(&topic, "b"));
    drop(b);
    for (time, expected) in [(HOUR - SECOND, &[0][..]), (SECOND, &[0, 1])] {
        rig.pass(time);
        drain(&mut a);
        assert_eq!(queues(&a), expected);
    }
}

#[test]
fn a_vanished_member_gets_its_queues_back_under_its_name() {
    let rig = Rig::new();
    let topic = with_group(&rig, "queues=4");
    let (mut a, b) = (member(&topic, "a"), member(&topic, "b"));
    drop(b);
    let roster = rig.store.group("team").unwrap().describe().unwrap().members;
    assert_eq!((roster[1].vanished, &roster[1].queues[..]), (true, &[2, 3][..]));

    rig.pass(GRACE - SECOND);
    let mut b = member(&topic, "b");
    rig.pass(HOUR);
    assert!(drain(&mut a).is_empty() && drain(&mut b).is_empty());
    assert_eq!([&a, &b].map(queues), [[0, 1], [2, 3]]);
}

#[test]
fn a_waiting_member_wakes_by_itself_when_a_grace_period_ends() {
    let rig = Rig::new();
    let topic = with_group(&rig, "");
    write(&topic, "k=1");
    let (a, mut b) = (member(&topic, "a"), member(&topic, "b"));
    thread::scope(|scope| {
        let poll = scope.spawn(|| b.poll(9, HOUR).unwrap().len());
        rig.clock.wait_for_sleepers(1);
        drop(a);
        rig.clock.wait_for_sleepers(1);
        rig.clock.advance(GRACE);
        assert_eq!(poll.join().unwrap(), 1);
    });
}

#[test]
fn a_member_that_has_lost_a_queue_cannot_commit_for_it() {
    let rig = Rig::new();
    let topic = with_group(&rig, "queues=2");
    write(&topic, &format!("{}=1 {}=1", key_in(&topic, 0), key_in(&topic, 1)));
    let mut slow = member(&topic, "a");
    assert_eq!(drain(&mut slow).len(), 2);
    let b = member(&topic, "b");
    rig.pass(GRACE);

    refused(slow.commit(), ErrorKind::Fenced, "has lost queues [1]");
    let stored = rig.store.group("team").unwrap().offsets().unwrap();
    assert_eq!(stored, [GroupOffset::new("t", 0, 1), GroupOffset::new("t", 1, 0)]);
    slow.commit().unwrap();
    assert_eq!(drain(&mut { b }).len(), 1);
}

#[test]
fn an_evicted_or_replaced_member_is_fenced() {
    let rig = Rig::new();
    let topic = with_group(&rig, "");
    write(&topic, "k=1");
    let mut first = member(&topic, "a");
    drain(&mut first);
    let mut second = member(&topic, "a");
    refused(first.commit(), ErrorKind::Fenced, "replaced");
    // Its end must not be taken for its successor's.
    first.close().unwrap();
    assert_eq!(shown(&drain(&mut second)), "k=1");

    let (mut other, group) = (member(&topic, "b"), rig.store.group("team").unwrap());
    refused(group.evict("c"), ErrorKind::NotFound, "no member \"c\"");
    group.evict("a").unwrap();
    refused(second.poll(1, NOW), ErrorKind::Fenced, "evicted");
    refused(second.commit(), ErrorKind::Fenced, "evicted");
    assert_eq!(shown(&drain(&mut other)), "k=1");
}

#[test]
fn nobody_else_commits_for_a_topic_that_members_read() {
    let rig = Rig::new();
    let topic = with_group(&rig, "");
    let (a, group) = (member(&topic, "a"), rig.store.group("team").unwrap());
    let mut outsider = topic.consumer().commit_to("team").open().unwrap();
    refused(outsider.commit(), ErrorKind::InUse, "only its members");
    refused(group.commit(&[GroupOffset::new("t", 0, 0)]), ErrorKind::InUse, "only its members");
    a.close().unwrap();
    outsider.commit().unwrap();
}

#[test]
fn a_child_is_not_read_by_another_member_until_its_parent_is_committed() {
    let rig = Rig::new();
    let topic = with_group(&rig, "");
    fill(&topic, 0..20, 0);
    let (mut a, mut b, mut sink) = (member(&topic, "a"), member(&topic, "b"), Sink::default());
    topic.split(0).unwrap();
    let written = fill(&topic, 0..20, 1);

    sink.apply(&drain(&mut a));
    assert_eq!((drain(&mut b).len(), states(&b)), (0, vec![QueueState::Waiting]));
    thread::scope(|scope| {
        let poll = scope.spawn(|| b.poll(99, HOUR).unwrap());
        rig.clock.wait_for_sleepers(1);
        a.commit().unwrap();
        sink.apply(&owned(&poll.join().unwrap()));
    });
    assert_eq!((sink.table, sink.count), (written, 40));
}

#[test]
fn a_seek_to_the_end_by_a_parents_holder_sends_no_child_back() {
    let rig = Rig::new();
    let topic = with_group(&rig, "");
    fill(&topic, 0..20, 0);
    topic.split(0).unwrap();
    fill(&topic, 0..20, 1);
    let (mut a, mut b) = (member(&topic, "a"), member(&topic, "b"));
    work(&mut [&mut a, &mut b], &mut Sink::default());
    a.seek_all(Seek::Latest).unwrap();
    assert_eq!(shown(&[drain(&mut a), drain(&mut b), drain(&mut a), drain(&mut b)].concat()), "");
}

#[test]
fn a_parent_that_had_nothing_to_deliver_holds_up_no_child() {
    let rig = Rig::new();
    let topic = with_group(&rig, "queues=2");
    let (mut a, mut b) = (member(&topic, "a"), member(&topic, "b"));
    topic.merge(0, 1).unwrap();
    write(&topic, "k=1");
    assert_eq!(shown(&[drain(&mut b), drain(&mut a)].concat()), "k=1");
}

#[test]
fn with_explicit_acknowledgements_a_queue_moves_once_they_are_in_and_repeats_nothing() {
    let rig = Rig::new();
    let topic = with_group(&rig, "queues=2");
    let key = key_in(&topic, 1);
    write(&topic, &format!("{key}=1"));
    let mut a = topic.consumer().join("team", "a").ack_mode(AckMode::Explicit).open().unwrap();
    let [first] = drain(&mut a).try_into().unwrap();
    let mut b = member(&topic, "b");
    write(&topic, &format!("{key}=2"));

    assert!(drain(&mut a).is_empty() && drain(&mut b).is_empty());
    assert_eq!(states(&a), [QueueState::Reading, QueueState::Leaving]);
    a.ack(first.as_ref());
    assert!(drain(&mut a).is_empty());
    assert_eq!(shown(&drain(&mut b)), format!("{key}=2"));
}

#[test]
fn a_group_that_began_at_the_end_skips_nothing_when_a_queue_moves_before_any_commit() {
    let mut rig = Rig::new();
    let topic = with_group(&rig, "queues=2");
    let key = key_in(&topic, 1);
    write(&topic, &format!("{key}=old"));
    let latest = |topic: &Topic, name| {
        topic.consumer().join("team", name).start_at(Seek::Latest).open().unwrap()
    };
    let mut a = latest(&topic, "a");
    write(&topic, &format!("{key}=new"));
    assert_eq!(shown(&drain(&mut latest(&topic, "b"))), format!("{key}=new"));
    a.commit().unwrap();
    assert_eq!(shown(&drain(&mut latest(&rig.reopen(), "c"))), format!("{key}=new"));
}

#[test]
fn a_new_group_on_a_split_topic_is_not_told_to_rebuild_for_old_tombstones() {
    let mut rig = Rig::new();
    let topic = with_group(&rig, "delete.retention.ms=0");
    fill(&topic, 0..20, 0);
    let children = topic.split(0).unwrap();
    children.iter().for_each(|child| write(&topic, &key_in(&topic, *child)));
    fill(&topic, 10..30, 1);
    topic.compact().unwrap();

    let (mut a, _b, mut sink) = (member(&topic, "a"), member(&topic, "b"), Sink::default());
    sink.apply(&take(&mut a, 3));
    a.commit().unwrap();
    let topic = rig.reopen();
    sink.apply(&drain(&mut member(&topic, "c")));
    assert_eq!(sink.table, table(&topic));
}

#[test]
fn members_on_their_own_threads_get_each_message_once_and_in_order_while_the_topic_changes() {
    let rig = Rig::new();
    let topic = with_group(&rig, "queues=3 durability=buffered");
    let (sink, (done, finished)) =
        (parking_lot::Mutex::new(Sink::default()), std::sync::mpsc::channel());
    let run = |name: &str| {
        let mut member = member(&topic, name);
        while let Ok(polled) = member.poll(16, HOUR) {
            let mut sink = sink.lock();
            sink.apply(&owned(&polled));
            if sink.count == 600 {
                done.send(()).unwrap();
            }
            drop(sink);
            _ = member.commit();
        }
    };
    thread::scope(|scope| {
        for (round, name) in (0..).zip(["a", "b", "c"]) {
            scope.spawn(move || run(name));
            fill(&topic, 0..100, 2 * round);
            let [low, high] = topic.split(round).unwrap();
            fill(&topic, 0..100, 2 * round + 1);
            topic.merge(low, high).unwrap();
        }
        finished.recv().unwrap();
        rig.clock.wait_for_sleepers(3);
        assert_eq!(sink.lock().table, table(&topic));
        rig.store.close().unwrap();
    });
}

#[test]
fn a_commit_that_takes_a_parent_back_takes_another_members_child_back_too() {
    let mut rig = Rig::new();
    let (topic, mut sink) = (with_group(&rig, ""), Sink::default());
    fill(&topic, 0..20, 0);
    topic.split(0).unwrap();
    let written = fill(&topic, 0..20, 1);
    let (mut a, mut b) = (member(&topic, "a"), member(&topic, "b"));
    work(&mut [&mut a, &mut b], &mut sink);
    a.seek(0, Seek::Earliest).unwrap();
    a.commit().unwrap();

    sink.apply_again(&drain(&mut member(&rig.cut_power(), "c")));
    assert_eq!(sink.table, written);
}

#[test]
fn one_who_takes_over_from_tasks_at_different_places_in_a_merged_queue_reads_its_children_again() {
    for joins in [false, true] {
        let rig = Rig::new();
        let (topic, mut sink) = (with_group(&rig, "queues=2"), Sink::default());
        let merged = topic.merge(0, 1).unwrap();
        fill(&topic, 0..20, 0);
        topic.split(merged).unwrap();
        let written = fill(&topic, 0..20, 1);
        let mut task = topic.consumer().task(0, 2).commit_to("team").open().unwrap();
        sink.apply(&drain(&mut task));
        task.commit().unwrap();

        let options = topic.consumer();
        let heir = if joins { options.join("team", "a") } else { options.commit_to("team") };
        sink.apply_again(&drain(&mut heir.open().unwrap()));
        assert_eq!(sink.table, written);
    }
}

#[test]
fn a_parent_whose_rest_had_nothing_to_deliver_repeats_no_child_after_a_restart() {
    for read_of_the_parent in [0, 1] {
        let mut rig = Rig::new();
        let topic = with_group(&rig, "");
        let tagged = |key: &str, tag| topic.append(NewMessage::new(key, "1").tag(tag)).unwrap();
        let join = |topic: &Topic, name| {
            topic.consumer().join("team", name).tags(["wanted"]).open().unwrap()
        };
        let mut a = join(&topic, "a");
        (0..read_of_the_parent).for_each(|_| _ = tagged("first", "wanted"));
        assert_eq!(drain(&mut a).len(), read_of_the_parent);
        a.commit_with("a's own").unwrap();

        let mut b = join(&topic, "b");
        tagged("second", "other");
        topic.split(0).unwrap();
        tagged(&key_in(&topic, 2), "wanted");
        assert_eq!((drain(&mut a).len(), drain(&mut b).len()), (0, 1));
        b.commit().unwrap();
        drop((a, b));

        let topic = rig.reopen();
        assert_eq!(shown(&drain(&mut join(&topic, "c"))), "");
        assert_eq!(rig.store.group("team").unwrap().offsets().unwrap()[0].metadata, "a's own");
    }
}

#[test]
fn one_who_takes_over_before_any_commit_is_told_of_a_delete_that_the_group_missed() {
    for read_by_the_first in [true, false] {
        let rig = Rig::new();
        let topic = with_group(&rig, "delete.retention.ms=0");
        let mut a = member(&topic, "a");
        write(&topic, "k=1 other=1");
        if read_by_the_first {
            assert_eq!(shown(&drain(&mut a)), "k=1 other=1");
        }
        let mut b = member(&topic, "b");
        write(&topic, "k");
        topic.compact().unwrap();
        topic.compact().unwrap();
        drop(a);
        rig.clock.advance(GRACE);
        if read_by_the_first {
            refused(b.poll(9, NOW), ErrorKind::PositionLost, "tombstone");
        } else {
            assert_eq!(shown(&drain(&mut b)), "other=1");
        }
    }
}
