//! What aborted messages and missing markers must not hide or hold back.

use std::ops::ControlFlow::{Break, Continue};

use lastword::sim::{Effect, Fault, Keep, Operation, OperationKind, SimDisk};
use lastword::{Condition, ErrorKind, GroupOffset, NewMessage, Outcome, Result, Topic};

use crate::support::rig::{MINUTE, Rig, SECOND, fill, pairs, scanned, table, write};

/// A store in which every append is a call that can fail.
fn without_mapped_tails() -> Rig {
    let disk = SimDisk::new(1).without_mapped_tails();
    Rig { disk: disk.clone(), ..Rig::with(|options| options.disk(&disk)) }
}

/// Commits a transaction of `key=value` words.
fn transact(rig: &Rig, topic: &Topic, batch: &str) -> Result<()> {
    let mut transaction = rig.store.transaction();
    pairs(batch).iter().for_each(|(key, value)| _ = transaction.put(topic, key, value));
    transaction.commit().map(drop)
}

fn is_segment(operation: &Operation) -> bool {
    operation.path().extension().is_some_and(|it| it == "seg")
}

fn open_transactions(topic: &Topic) -> Vec<usize> {
    topic.queues().unwrap().iter().map(|it| it.open_transactions().unwrap().len()).collect()
}

#[test]
fn an_aborted_message_that_compaction_has_removed_hides_no_key_from_a_range() {
    let mut rig = Rig::new();
    let (topic, queue) = rig.queue("index.ordered=true segment.bytes=1KiB");
    write(&topic, "a=1 b=1 b=2");
    let producer = rig.store.init_producer("p", MINUTE, None).unwrap();
    producer.add_queues([&queue]).unwrap();
    producer.submit(&queue, &[NewMessage::new("a", "2")], 0).unwrap().wait().unwrap();
    producer.abort().unwrap();
    for round in 0..8 {
        fill(&topic, round * 10..round * 10 + 10, 0);
        write(&topic, "garbage=1");
    }
    let range = |topic: &Topic| scanned(topic.snapshot().unwrap().sorted().before("c"));
    // A compaction that stops early has not renewed the index.
    for reports in 0.. {
        let mut left = 0..reports;
        let stop = |_| left.next().map_or(Break(()), |_| Continue(()));
        let is_done = topic.compact_with(stop).is_ok();
        assert_eq!(range(&topic), pairs("a=1 b=2"), "{reports}");
        if is_done {
            break;
        }
    }
    assert_eq!(range(&rig.reopen()), pairs("a=1 b=2"));
}

#[test]
fn a_full_disk_is_relieved_of_what_a_transaction_has_just_superseded() {
    // Erasing the journal would sync the marker by the way.
    let rig = Rig::without_journal();
    let (topic, other) = (rig.topic(""), rig.store.create_topic("u", Default::default()).unwrap());
    let mut transaction = rig.store.transaction();
    fill(&topic, 0..3000, 0).keys().for_each(|key| _ = transaction.put(&topic, key, ""));
    transaction.commit().unwrap();
    rig.disk.set_capacity(Some(rig.disk.used_bytes()));
    while other.put(rig.disk.counts().operations.to_string(), [0; 1000]).is_ok() {}
    assert_eq!(topic.stats().unwrap()[0].messages, 3000);
}

#[test]
fn a_part_whose_write_fails_once_it_is_stored_is_aborted_with_its_transaction() {
    let rig = without_mapped_tails();
    let (topic, queue) = rig.queue("durability=buffered");
    transact(&rig, &topic, "a=1").unwrap();
    rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Write).path("marks"));
    let error = transact(&rig, &topic, "b=1").unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::Io, Outcome::NotWritten));
    queue.append(NewMessage::new("b", "2").when(Condition::Absent)).unwrap();
    assert_eq!((table(&topic), open_transactions(&topic)), (pairs("a=1 b=2"), vec![0]));
}

#[test]
fn a_split_writes_the_marker_that_is_missing_instead_of_waiting_for_it() {
    let rig = without_mapped_tails();
    let topic = rig.topic("");
    transact(&rig, &topic, "a=1").unwrap();
    // The part is written, and then the marker is not.
    let to_segment = Fault::new(Effect::Fail).on(OperationKind::Write).path("topics/");
    rig.disk.inject(to_segment.when(is_segment).after(1));
    transact(&rig, &topic, "a=2").unwrap();
    assert_eq!(open_transactions(&topic), [1]);
    topic.split(0).unwrap();
    assert_eq!(table(&topic), pairs("a=2"));
}

#[test]
fn a_reopen_recovers_the_coordinators_own_queue_too() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("");
    (0..3).for_each(|round| transact(&rig, &topic, &format!("a={round}")).unwrap());
    let sync = Fault::new(Effect::Fail).on(OperationKind::Sync).path("internal/transactions");
    rig.disk.inject(sync);
    rig.clock.advance(MINUTE + SECOND);
    _ = rig.store.maintain();
    assert_eq!(rig.disk.counts().faults, 1);
    queue.reopen().unwrap();
    rig.store.close().unwrap();
}

#[test]
fn a_commit_with_offsets_shows_although_the_groups_queue_has_failed_at_the_open() {
    let mut rig = Rig::new();
    let (topic, group) = (rig.topic(""), rig.store.group("readers").unwrap());
    group.create().unwrap();
    let mut transaction = rig.store.transaction();
    transaction.put(&topic, "a", "1").offsets(&group, &[GroupOffset::new("t", 0, 0)]);
    transaction.commit().unwrap();
    rig.disk.cut_power(Keep::Nothing);
    rig.disk.inject(Fault::new(Effect::Fail).path("internal/groups").always());
    let topic = rig.open();
    assert_eq!(open_transactions(&topic), [1]);
    rig.disk.heal();
    rig.pass(SECOND);
    assert_eq!(table(&topic), pairs("a=1"));
}

#[test]
fn a_coordinator_that_dies_with_half_of_the_markers_written_writes_the_rest() {
    let mut rig = without_mapped_tails();
    let topic = rig.topic("queues=2");
    transact(&rig, &topic, "a=1 b=1 c=1 d=1").unwrap();
    let write = Fault::new(Effect::Kill).on(OperationKind::Write).path("topics/");
    // Two parts and one marker are written.
    rig.disk.inject(write.when(is_segment).after(3));
    _ = transact(&rig, &topic, "a=2 b=2 c=2 d=2");
    assert_eq!((rig.disk.counts().kills, open_transactions(&topic)), (1, vec![0, 1]));
    let topic = rig.open();
    assert_eq!(open_transactions(&topic), [0, 0]);
    assert_eq!(table(&topic), pairs("a=2 b=2 c=2 d=2"));
    assert_eq!(table(&rig.cut_power()), pairs("a=2 b=2 c=2 d=2"));
}
