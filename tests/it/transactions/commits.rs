//! Transactions that are collected, and then committed in one call.

use std::pin::pin;
use std::sync::Barrier;
use std::task::{Context, Poll, Waker};

use lastword::sim::{Effect, Fault, OperationKind};
use lastword::{Condition, ErrorKind, GroupOffset, Outcome};

use super::*;

#[test]
fn puts_deletes_and_offsets_in_several_topics_commit_together_and_survive_a_power_cut() {
    for durability in ["sync", "interval", "buffered"] {
        let mut rig = Rig::new();
        let topic = rig.topic(&format!("queues=4 durability={durability}"));
        let other = rig.store.create_topic("other", config("queues=2 routing=manual")).unwrap();
        let (group, offset) = (rig.store.group("team").unwrap(), GroupOffset::new("t", 1, 0));
        write(&topic, "old=1");

        let mut transaction = collect(&rig, &topic, "a=1 b=2 old c=3 a=4");
        transaction.put(&other.queue(1).unwrap(), "x", "5");
        transaction.offsets(&group, std::slice::from_ref(&offset));
        assert_eq!(table(&topic), pairs("old=1"));
        let appended = transaction.commit().unwrap();
        let place = |key| topic.latest(key).unwrap().map(|it| (it.queue(), it.offset()));
        let places: Vec<_> = appended.iter().map(|it| Some((it.queue, it.offset))).collect();
        assert_eq!(places[1..], [place("b"), place("old"), place("c"), place("a"), Some((1, 0))]);

        assert_eq!(table(&rig.cut_power()), pairs("a=4 b=2 c=3"));
        assert_eq!(committed(&rig.store.topic("other").unwrap().queue(1).unwrap()), "x=5");
        assert_eq!(rig.store.group("team").unwrap().offsets().unwrap(), [offset]);
    }
}

#[test]
fn a_transaction_of_nothing_but_offsets_or_checks_or_of_nothing_at_all_commits() {
    let mut rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1 b=2");
    assert_eq!(rig.store.transaction().commit().unwrap(), []);
    let mut checks = rig.store.transaction();
    checks.check(&topic, "a", Condition::Offset(0)).check(&topic, "c", Condition::Absent);
    assert_eq!(checks.commit().unwrap(), []);

    let (mut offsets, offset) = (rig.store.transaction(), [GroupOffset::new("t", 0, 2)]);
    offsets.offsets(&rig.store.group("team").unwrap(), &offset);
    assert_eq!(offsets.commit().unwrap(), []);
    assert_eq!(rig.cut_power().queue(0).unwrap().offsets().unwrap().end, 2);
    assert_eq!(rig.store.group("team").unwrap().offsets().unwrap(), offset);
}

#[test]
fn a_condition_that_fails_is_named_and_nothing_is_written() {
    let rig = Rig::new();
    let topic = rig.topic("queues=4");
    let (read, group) = (topic.put("read", "1").unwrap(), rig.store.group("team").unwrap());
    let changed = topic.put("read", "2").unwrap();
    let ends = || topic.stats().unwrap().iter().map(|it| it.written).collect::<Vec<_>>();
    let before = ends();
    for is_write in [false, true] {
        let mut transaction = collect(&rig, &topic, "a=1 b=1 c=1");
        match is_write {
            true => transaction.append(&topic, message("read=3").when(Condition::Absent)),
            false => transaction.check(&topic, "read", Condition::Offset(read.offset)),
        };
        transaction.offsets(&group, &[GroupOffset::new("t", 0, 0)]);
        let error = refused(transaction.commit(), ErrorKind::ConditionFailed, "");
        let conflict = error.conflict().unwrap();
        assert_eq!((conflict.index, error.outcome()), (3, Outcome::NotWritten));
        assert_eq!(conflict.offset, Some(changed.offset));
    }
    assert_eq!((ends(), rig.store.groups().unwrap()), (before, vec![]));
}

#[test]
fn conditions_are_judged_by_the_state_before_the_transaction() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let mut transaction = collect(&rig, &topic, "a=1");
    transaction.check(&topic, "a", Condition::Absent);
    transaction.append(&topic, message("a=2").when(Condition::Absent));
    transaction.commit().unwrap();
    assert_eq!(table(&topic), pairs("a=2"));
}

/// Each of two doctors may leave only while the other is on call.
#[test]
fn of_two_that_each_write_what_the_other_has_only_read_exactly_one_commits() {
    let rig = Rig::threaded();
    let topic = rig.topic("queues=2");
    let (doctors, barrier) = ([0, 1].map(|queue| key_in(&topic, queue)), Barrier::new(2));
    for _ in 0..200 {
        let on_call = doctors.each_ref().map(|it| topic.put(it, "on call").unwrap().offset);
        let leave = |own: usize| {
            let mut transaction = collect(&rig, &topic, &doctors[own]);
            transaction.check(&topic, &doctors[1 - own], Condition::Offset(on_call[1 - own]));
            barrier.wait();
            transaction.commit().map(drop).map_err(|error| error.kind())
        };
        let (first, second) = std::thread::scope(|scope| {
            let other = scope.spawn(|| leave(1));
            (leave(0), other.join().unwrap())
        });
        assert_eq!(first.and(second), Err(ErrorKind::ConditionFailed));
        assert_eq!((first.or(second), table(&topic).len()), (Ok(()), 1));
    }
}

#[test]
fn a_power_cut_never_keeps_a_transaction_and_loses_the_message_that_it_has_checked() {
    let mut rig = Rig::new();
    let topic = rig.topic("durability=buffered");
    let other = rig.store.create_topic("other", config("")).unwrap();
    let cause = topic.put("cause", "1").unwrap();
    let mut transaction = collect(&rig, &other, "effect=1");
    transaction.check(&topic, "cause", Condition::Offset(cause.offset));
    transaction.commit().unwrap();
    assert_eq!(table(&rig.cut_power()), pairs("cause=1"));
}

#[test]
fn bad_input_is_refused_by_its_place_and_nothing_is_written() {
    let (rig, elsewhere) = (Rig::new(), Rig::new());
    let (topic, foreign) = (rig.topic("queues=2 max.message.bytes=100"), elsewhere.topic(""));
    let gone = rig.store.create_topic("gone", config("")).unwrap();
    rig.store.delete_topic("gone").unwrap();
    let commit = |add: &dyn Fn(&mut Transaction) -> &mut Transaction| {
        let mut transaction = collect(&rig, &topic, "a=1");
        add(&mut transaction);
        transaction.commit()
    };
    refused(commit(&|it| it.put(&topic, "b", [0; 101])), ErrorKind::TooLarge, "operation 1");
    refused(commit(&|it| it.put(&foreign, "b", "")), ErrorKind::InvalidInput, "another store");
    refused(commit(&|it| it.put(&gone, "b", "")), ErrorKind::NotFound, "gone");
    let (first, key) = (topic.queue(0).unwrap(), key_in(&topic, 1));
    refused(commit(&|it| it.put(&first, &key, "")), ErrorKind::InvalidInput, "queue 1");
    refused(
        commit(&|it| it.check(&topic, "b", Condition::Newer)),
        ErrorKind::InvalidInput,
        "check",
    );
    let (group, nowhere) = (rig.store.group("team").unwrap(), [GroupOffset::new("t", 9, 0)]);
    refused(commit(&|it| it.offsets(&group, &nowhere)), ErrorKind::NotFound, "queue 9");
    assert!(topic.stats().unwrap().iter().all(|queue| queue.written == 0));
}

#[test]
fn a_commit_takes_one_sync() {
    let rig = Rig::new();
    let topic = rig.topic("queues=8");
    let commit = || collect(&rig, &topic, "a=1 b=1 c=1 d=1 e=1").commit().unwrap();
    commit();
    let (_, operations) = rig.disk.record(commit);
    assert_eq!(operations.iter().filter(|it| it.kind() == OperationKind::Sync).count(), 1);
}

#[test]
fn after_a_failed_sync_a_transaction_is_whole_or_absent_and_others_commit() {
    for spared in 0..4 {
        let mut rig = Rig::without_journal();
        let topic = rig.topic("queues=2");
        let [a, b] = [0, 1].map(|queue| key_in(&topic, queue));
        let both = |value: u32| format!("{a}={value} {b}={value}");
        collect(&rig, &topic, &both(1)).commit().unwrap();
        rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Sync).after(spared));
        let result = collect(&rig, &topic, &both(2)).commit().map_err(|error| error.outcome());
        rig.disk.heal();
        topic.queues().unwrap().iter().for_each(|queue| queue.reopen().unwrap());
        rig.pass(MINUTE);

        let found = table(&topic);
        let (old, new) = (found == pairs(&both(1)), found == pairs(&both(2)));
        assert!(match result {
            Ok(_) => new,
            Err(Outcome::Unknown) => old || new,
            Err(_) => old,
        });
        let topic = rig.cut_power();
        assert_eq!(table(&topic), found);
        collect(&rig, &topic, &both(3)).commit().unwrap();
        assert_eq!(table(&topic), pairs(&both(3)));
    }
}

#[test]
fn async_commits_keep_their_order_and_one_that_is_dropped_is_whole() {
    let mut rig = Rig::new();
    let topic = rig.topic("queues=4");
    let context = &mut Context::from_waker(Waker::noop());
    let mut first = pin!(collect(&rig, &topic, "a=1 b=1 c=1").commit_async());
    let mut second = pin!(collect(&rig, &topic, "a=2 b=2").commit_async());
    let mut dropped = Box::pin(collect(&rig, &topic, "x=3 y=3 z=3").commit_async());
    let (_, operations) = rig.disk.record(|| {
        assert!(first.as_mut().poll(context).is_pending());
        assert!(second.as_mut().poll(context).is_pending());
        assert!(dropped.as_mut().poll(context).is_pending());
    });
    assert!(operations.is_empty(), "a poll has touched the disk");
    rig.store.maintain().unwrap();
    drop(dropped);
    for (mut commit, writes) in [(second, 2), (first, 3)] {
        let finished = (0..4).find_map(|_| match commit.as_mut().poll(context) {
            Poll::Ready(result) => Some(result.unwrap().len()),
            Poll::Pending => rig.store.maintain().ok().and(None),
        });
        assert_eq!(finished, Some(writes));
    }
    rig.pass(MINUTE);
    assert_eq!(table(&rig.cut_power()), pairs("a=2 b=2 c=1 x=3 y=3 z=3"));
}

#[test]
fn a_transaction_that_was_collected_before_a_split_goes_to_the_children() {
    let rig = Rig::new();
    let topic = rig.topic("");
    let old = collect(&rig, &topic, "a=1").commit().unwrap()[0];
    let mut transaction = collect(&rig, &topic, "b=2 c=2 d=2");
    transaction.append(&topic, message("a=2").when(Condition::Offset(old.offset)));
    topic.split(0).unwrap();
    assert!(transaction.commit().unwrap().iter().all(|appended| appended.queue != 0));
    assert_eq!(table(&topic), pairs("a=2 b=2 c=2 d=2"));
}

#[test]
fn async_commits_do_not_pile_up_undecided() {
    let rig = Rig::with(|options| options.small_tuning());
    let (topic, queue) = rig.queue("");
    let mut commits: Vec<_> =
        (0..40).map(|_| Box::pin(collect(&rig, &topic, "a=1").commit_async())).collect();
    let context = &mut Context::from_waker(Waker::noop());
    assert!(commits.iter_mut().all(|commit| commit.as_mut().poll(context).is_pending()));
    while rig.store.run_futures() {}
    let (open, done) = (queue.open_transactions().unwrap().len(), stats(&queue).messages);
    assert!(open <= 8 && open as u64 + done == 40, "{open} are open, and {done} committed");
}
