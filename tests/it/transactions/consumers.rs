//! Consuming, transforming and producing exactly once.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use lastword::sim::{Effect, Fault, Keep};
use lastword::{Checkpoint, Condition, Consumer, ErrorKind};

use super::*;

/// The topic "t" with these messages, an empty topic "out", and the group "team".
fn with_input(rig: &Rig, queues: u32, words: &str) -> (Topic, Topic) {
    let topic = rig.topic(&format!("queues={queues} cleanup.policy=delete"));
    write(&topic, words);
    rig.store.group("team").unwrap().create().unwrap();
    (topic, rig.store.create_topic("out", config("cleanup.policy=delete")).unwrap())
}

/// Polls, and returns a transaction that copies those messages.
fn copy(rig: &Rig, consumer: &mut Consumer, max: usize) -> Result<Transaction> {
    let (mut transaction, out) = (rig.store.transaction(), rig.store.topic("out")?);
    for message in &consumer.poll(max, Duration::ZERO)? {
        transaction.put(&out, message.key().unwrap(), message.value().unwrap());
    }
    Ok(transaction)
}

fn copy_and_commit(rig: &Rig, consumer: &mut Consumer, max: usize) -> Result<usize> {
    copy(rig, consumer, max).and_then(|it| consumer.commit_transaction(it)).map(|it| it.len())
}

fn output(rig: &Rig) -> String {
    committed(&rig.store.topic("out").unwrap().queue(0).unwrap())
}

/// What a future gives, unless it still waits once the store has done all that is due.
fn drive<T>(rig: &Rig, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    (0..8).find_map(|_| match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => Some(result),
        Poll::Pending => rig.store.maintain().ok().and(None),
    })
}

fn sorted(words: &str) -> Vec<&str> {
    let mut words: Vec<_> = words.split_whitespace().collect();
    words.sort_unstable();
    words
}

#[test]
fn each_message_is_copied_once_wherever_the_power_is_cut() {
    let words: String = (0..12).map(|n| format!("k{n}=v ")).collect();
    let run = |rig: &Rig, is_member: bool| -> Result<()> {
        let options = rig.store.topic("t")?.consumer();
        let options =
            if is_member { options.join("team", "one") } else { options.commit_to("team") };
        let mut consumer = options.open()?;
        while copy_and_commit(rig, &mut consumer, 5)? > 0 {}
        Ok(())
    };
    for is_member in [false, true] {
        for spared in 0.. {
            let mut rig = Rig::new();
            with_input(&rig, 2, &words);
            let changes =
                Fault::new(Effect::PowerCut(Keep::Random)).when(|it| it.kind().changes_disk());
            rig.disk.inject(changes.after(spared));
            let is_through = run(&rig, is_member).is_ok();
            rig.disk.cut_power(Keep::Random);
            rig.disk.heal();
            rig.open();
            run(&rig, is_member).unwrap();
            assert_eq!(sorted(&output(&rig)), sorted(&words), "cut after {spared} operations");
            if is_through {
                assert!(spared > 10);
                break;
            }
        }
    }
}

#[test]
fn after_a_failed_transaction_the_consumer_gets_its_messages_again() {
    let rig = Rig::new();
    let (topic, out) = with_input(&rig, 1, "a=1 b=2 c=3");
    let mut consumer = topic.consumer().commit_to("team").open().unwrap();
    copy_and_commit(&rig, &mut consumer, 1).unwrap();
    let mut failing = copy(&rig, &mut consumer, 1).unwrap();
    failing.check(&topic, "a", Condition::Absent);
    refused(consumer.commit_transaction(failing), ErrorKind::ConditionFailed, "");
    let stale = collect(&rig, &out, "b=2");
    refused(consumer.commit_transaction(stale), ErrorKind::InvalidInput, "poll");
    assert_eq!(copy_and_commit(&rig, &mut consumer, 10).unwrap(), 2);
    assert_eq!(output(&rig), "a=1 b=2 c=3");
}

#[test]
fn of_two_consumers_that_have_the_same_messages_only_one_commits_them() {
    let rig = Rig::new();
    let (topic, _) = with_input(&rig, 1, "a=1 b=2 c=3");
    let [mut old, mut new] = [(); 2].map(|()| topic.consumer().commit_to("team").open().unwrap());
    let late = copy(&rig, &mut old, 1).unwrap();
    copy_and_commit(&rig, &mut new, 2).unwrap();
    refused(old.commit_transaction(late), ErrorKind::Fenced, "another reader has committed");
    copy_and_commit(&rig, &mut old, 10).unwrap();
    assert_eq!(output(&rig), "a=1 b=2 c=3");
}

#[test]
fn members_that_come_and_go_copy_each_message_once() {
    let words: String = (0..60).map(|n| format!("k{n}=v ")).collect();
    for seed in 0..40 {
        let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let (topic, _) = with_input(&rig, 3, &words);
        let mut members: [Option<(Consumer, Option<Transaction>)>; 3] = Default::default();
        for _ in 0..80 {
            let index = random.usize(..3);
            let name = format!("member-{index}");
            members[index] = match (members[index].take(), random.u8(..10)) {
                (None, _) => topic.consumer().join("team", &name).open().ok().map(|it| (it, None)),
                (Some(_), 0) => None,
                (member, 1) => {
                    member.inspect(|_| _ = rig.store.group("team").unwrap().evict(&name))
                }
                (member, 2) => member.inspect(|_| _ = rig.pass(2 * MINUTE)),
                (member, 3) => member.inspect(|_| _ = topic.split(random.u32(..5))),
                (Some((mut consumer, None)), _) => {
                    copy(&rig, &mut consumer, 4).ok().map(|it| (consumer, Some(it)))
                }
                (Some((mut consumer, Some(transaction))), _) => {
                    _ = consumer.commit_transaction(transaction);
                    Some((consumer, None))
                }
            };
        }
        drop(members);
        rig.pass(2 * MINUTE);
        let mut last = topic.consumer().join("team", "last").open().unwrap();
        (0..10).for_each(|_| _ = copy_and_commit(&rig, &mut last, 100).unwrap());
        assert_eq!(sorted(&output(&rig)), sorted(&words), "seed {seed}");
    }
}

#[test]
fn a_checkpoint_commits_as_a_value_beside_what_was_made_of_its_messages() {
    let mut rig = Rig::new();
    let (topic, _) = with_input(&rig, 1, "a=1 b=2 c=3");
    let state = rig.store.create_topic("state", config("")).unwrap();
    let mut consumer = topic.consumer().open().unwrap();
    let none = rig.store.transaction();
    refused(consumer.commit_transaction(none), ErrorKind::InvalidInput, "checkpoint");
    let mut transaction = copy(&rig, &mut consumer, 2).unwrap();
    transaction.put(&state, "copier", consumer.checkpoint().to_bytes());
    transaction.commit().unwrap();

    let topic = rig.cut_power();
    let saved = rig.store.topic("state").unwrap().get("copier").unwrap().unwrap();
    let checkpoint = Checkpoint::from_bytes(saved.value().unwrap()).unwrap();
    let mut consumer = topic.consumer().checkpoint(checkpoint).open().unwrap();
    copy(&rig, &mut consumer, 10).unwrap().commit().unwrap();
    assert_eq!(output(&rig), "a=1 b=2 c=3");
}

#[test]
fn an_async_commit_that_is_dropped_before_it_has_begun_has_its_messages_delivered_again() {
    let rig = Rig::new();
    let (topic, out) = with_input(&rig, 1, "a=1 b=2");
    let mut consumer = topic.consumer().commit_to("team").open().unwrap().into_async();
    let copy_one = |consumer: &mut lastword::AsyncConsumer| {
        let polled = drive(&rig, consumer.poll(1)).unwrap().unwrap();
        collect(&rig, &out, &shown(polled.iter().map(|message| message.to_message())))
    };
    let dropped = copy_one(&mut consumer);
    drop(consumer.commit_transaction(dropped));
    let next = copy_one(&mut consumer);
    drive(&rig, consumer.commit_transaction(next)).unwrap().unwrap();
    assert_eq!(output(&rig), "a=1");

    let dropped = copy_one(&mut consumer);
    drop(consumer.commit_transaction(dropped));
    let stale = consumer.commit_transaction(collect(&rig, &out, "c=3"));
    refused(drive(&rig, stale).unwrap(), ErrorKind::InvalidInput, "poll");
    let dropped = copy_one(&mut consumer);
    drop(consumer.commit_transaction(dropped));
    drive(&rig, consumer.commit()).unwrap().unwrap();
    assert_eq!(rig.store.group("team").unwrap().offsets().unwrap()[0].offset, 1);
}

#[test]
fn an_async_consumer_that_was_fenced_and_finds_nothing_more_commits_an_empty_transaction() {
    let rig = Rig::new();
    let (topic, out) = with_input(&rig, 1, "a=1");
    let [old, mut new] = [(); 2].map(|()| topic.consumer().commit_to("team").open().unwrap());
    let mut old = old.into_async();
    drive(&rig, old.poll(1)).unwrap().unwrap();
    copy_and_commit(&rig, &mut new, 1).unwrap();
    let late = old.commit_transaction(collect(&rig, &out, "a=1"));
    refused(drive(&rig, late).unwrap(), ErrorKind::Fenced, "");
    assert!(drive(&rig, old.poll(1)).is_none());
    drive(&rig, old.commit_transaction(rig.store.transaction())).unwrap().unwrap();
    assert_eq!(output(&rig), "a=1");
}

#[test]
fn a_plain_commit_never_undoes_another_tasks_transaction_in_a_queue_that_they_share() {
    let rig = Rig::new();
    let (topic, _) = with_input(&rig, 2, "first=1");
    let keys = [0, 1].map(|queue| key_in(&topic, queue));
    topic.merge(0, 1).unwrap();
    let open = |task| topic.consumer().task(task, 2).commit_to("team").open().unwrap();
    let [mut exact, mut plain] = [0, 1].map(open);
    (0..3).for_each(|_| _ = copy_and_commit(&rig, &mut exact, 10).unwrap());
    (0..3).for_each(|_| _ = copy_and_commit(&rig, &mut plain, 10).unwrap());
    write(&topic, &format!("{}=1 {}=1", keys[0], keys[1]));
    let transaction = copy(&rig, &mut exact, 10).unwrap();
    assert_eq!(plain.poll(10, Duration::ZERO).unwrap().len(), 1);
    rig.disk.inject(Fault::new(Effect::Hang).on(lastword::sim::OperationKind::Sync));
    std::thread::scope(|scope| {
        scope.spawn(|| exact.commit_transaction(transaction).unwrap());
        rig.disk.wait_until_hanging();
        let meanwhile = plain.commit();
        rig.disk.release();
        refused(meanwhile, ErrorKind::InUse, "another task");
    });
    plain.commit().unwrap();
    assert!([0, 1].iter().all(|task| open(*task).poll(10, Duration::ZERO).unwrap().is_empty()));
}

#[test]
fn a_commit_is_refused_while_a_message_is_not_acknowledged() {
    let rig = Rig::new();
    let (topic, out) = with_input(&rig, 1, "a=1 b=2");
    let options = topic.consumer().commit_to("team").ack_mode(lastword::AckMode::Explicit);
    let mut consumer = options.open().unwrap();
    let polled = consumer.poll(10, Duration::ZERO).unwrap();
    consumer.ack(polled.iter().nth(1).unwrap());
    let second_alone = consumer.commit_transaction(collect(&rig, &out, "b=2"));
    refused(second_alone, ErrorKind::InvalidInput, "not acknowledged");

    consumer.poll(10, Duration::ZERO).unwrap().iter().for_each(|message| consumer.ack(message));
    consumer.commit_transaction(collect(&rig, &out, "a=1 b=2")).unwrap();
    assert_eq!(output(&rig), "a=1 b=2");
}
