//! Transactions beside each other, and beside all that looks at their queues or changes them.

use lastword::{Condition, TransactionalProducer};

use super::*;

/// A key for each of the two queues.
const KEYS: [&str; 2] = ["a", "d"];

/// One with two queues, each of which has a key at version 1.
fn world() -> World {
    let world = World::small(TopicConfig::default().queues(2));
    assert_eq!(KEYS.map(|key| world.topic.put(key, [1]).unwrap().queue), [0, 1]);
    world
}

fn write_both(world: &World, version: u8) {
    let mut transaction = world.store.transaction();
    KEYS.iter().for_each(|key| _ = transaction.put(&world.topic, key, [version]));
    transaction.commit().unwrap();
}

/// The version that both keys have in a snapshot.
#[track_caller]
fn common_version(world: &World) -> u8 {
    let snapshot = world.topic.snapshot().unwrap();
    let [a, b] = KEYS.map(|key| snapshot.get(key).unwrap().unwrap().value().unwrap()[0]);
    assert_eq!(a, b);
    a
}

#[test]
fn no_snapshot_and_no_power_cut_has_half_of_a_transaction() {
    fn write(world: &World, version: u8) {
        write_both(world, version);
        assert!(common_version(world) > 1 && common_version(&world.after_a_power_cut()) > 1);
    }
    explore(|| {
        world().together(&[
            |w| write(w, 2),
            |w| write(w, 3),
            |w| _ = (common_version(w), common_version(&w.after_a_power_cut())),
            |w| _ = w.topic.compact().unwrap(),
        ]);
    });
}

#[test]
fn of_two_that_each_check_what_the_other_writes_exactly_one_commits() {
    fn write(world: &World, own: usize) {
        let mut transaction = world.store.transaction();
        transaction.put(&world.topic, KEYS[own], [2]);
        transaction.check(&world.topic, KEYS[1 - own], Condition::Offset(0));
        if let Err(error) = transaction.commit() {
            assert_eq!(error.kind(), ErrorKind::ConditionFailed);
        }
    }
    explore(|| {
        let world = world();
        world.together(&[|w| write(w, 0), |w| write(w, 1)]);
        assert_eq!(KEYS.iter().filter(|key| world.version(key) == Some(2)).count(), 1);
    });
}

#[test]
fn a_transaction_is_whole_beside_a_split_and_a_backup() {
    explore(|| {
        let world = world();
        world.together(&[
            |w| write_both(w, 2),
            |w| _ = w.topic.split(0).unwrap(),
            |w| _ = w.store.backup("backup").unwrap(),
        ]);
        assert_eq!(common_version(&world.after_a_power_cut()), 2);
        let store = options(&world.disk).open("backup").unwrap();
        common_version(&World { topic: store.topic("t").unwrap(), ..world });
    });
}

#[test]
fn a_producer_that_is_fenced_at_any_step_has_committed_all_or_nothing() {
    fn run(world: &World, producer: &TransactionalProducer) -> lastword::Result<()> {
        for (queue, key) in world.topic.queues()?.iter().zip(KEYS) {
            producer.add_queues([queue])?;
            producer.submit(queue, &[NewMessage::new(key, &[2])], 0).map(drop)?;
        }
        producer.commit()
    }
    fn init(world: &World) -> TransactionalProducer {
        world.store.init_producer("producer", Duration::from_secs(60), None).unwrap()
    }
    explore(|| {
        let world = world();
        let (old, other) = (init(&world), world.clone());
        let fencing = thread::spawn(move || (init(&other), common_version(&other)));
        let ended = run(&world, &old).map_err(|error| error.kind());
        fencing.join().unwrap();
        for world in [world.after_a_power_cut(), world] {
            assert!(matches!(
                (ended, common_version(&world)),
                (Ok(()), 2) | (Err(ErrorKind::Fenced), 1)
            ));
            for queue in world.topic.queues().unwrap() {
                assert!(queue.offsets().is_ok_and(|it| it.last_stable == it.end));
            }
        }
    });
}
