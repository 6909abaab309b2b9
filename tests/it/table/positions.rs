//! Positions and checkpoints: no delete is missed silently, and nobody is failed for nothing.

use lastword::{Checkpoint, ErrorKind, Messages, Queue, ReadOptions, Result};

use crate::support::rig::*;

fn save(queue: &Queue, offset: u64) -> Vec<u8> {
    Checkpoint::from(queue.position(offset).unwrap()).to_bytes()
}

/// Resumes from `saved`, reads one message, and saves again.
fn step(queue: &Queue, saved: &mut Vec<u8>) -> Result<Messages> {
    let mut position = Checkpoint::from_bytes(saved)?.positions().next().unwrap();
    let read = queue.read_from(&mut position, ReadOptions::default().max_messages(1))?;
    *saved = Checkpoint::from(position).to_bytes();
    Ok(read)
}

/// Thirty keys, of which every third is deleted a little after it was put.
fn with_deletes(rig: &Rig) -> (Queue, Table) {
    let (topic, queue) = rig.queue("segment.bytes=1KiB");
    for key in (0..30).step_by(3) {
        fill(&topic, key..key + 3, 0);
        write(&topic, &format!("key-{key:05}"));
    }
    (queue, table(&topic))
}

#[test]
fn a_reader_that_starts_after_the_values_went_is_never_told_to_rebuild() {
    // The tombstones go before the reader starts, or while it is partway.
    for dropped_before_start in [true, false] {
        let mut rig = Rig::new();
        let (mut queue, expected) = with_deletes(&rig);
        rig.clock.advance(if dropped_before_start { DAY } else { SECOND });
        queue.topic().compact().unwrap();
        let (mut saved, mut seen) = (save(&queue, 0), Table::new());
        loop {
            let read = step(&queue, &mut saved).unwrap();
            seen.extend(
                read.iter().filter(|one| one.value().is_some()).map(|one| pair(&one.to_message())),
            );
            if read.is_caught_up() {
                break;
            }
            rig.pass(DAY);
            queue = rig.reopen().queue(0).unwrap();
        }
        assert_eq!((seen, stats(&queue).tombstones), (expected, 0));
    }
}

#[test]
fn a_reader_that_saved_before_a_dropped_tombstone_is_always_told_to_rebuild() {
    let mut rig = Rig::new();
    let (queue, _) = with_deletes(&rig);
    write(queue.topic(), "last=1");
    let mut saved: Vec<_> = (0..=41).map(|offset| save(&queue, offset)).collect();
    assert_eq!(rig.pass(DAY).tombstones_dropped, 10);
    let queue = rig.cut_power().queue(0).unwrap();
    let (before, after) = saved.split_at_mut(40);
    for saved in before {
        refused(step(&queue, saved), ErrorKind::PositionLost, "rebuild");
    }
    assert!(after.iter_mut().all(|saved| step(&queue, saved).is_ok()));
}

#[test]
fn a_reader_that_was_spared_once_is_still_told_of_a_later_delete() {
    let rig = Rig::new();
    let (queue, _) = with_deletes(&rig);
    rig.pass(DAY);
    let mut saved = save(&queue, 0);
    let seen = text(step(&queue, &mut saved).unwrap().get(0).unwrap().key());
    write(queue.topic(), &seen);
    rig.pass(DAY);
    refused(step(&queue, &mut saved), ErrorKind::PositionLost, "tombstone");
}

#[test]
fn compaction_that_drops_no_tombstone_fails_nobody() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("delete.retention.ms=0");
    write(&topic, "k=1");
    let mut saved = save(&queue, 1);
    write(&topic, "k k=2 k=3");
    topic.compact().unwrap();
    assert_eq!(step(&queue, &mut saved).unwrap().get(0).unwrap().offset(), 3);
}

#[test]
fn a_position_from_elsewhere_is_refused() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("queues=2");
    let (mut saved, other) = (save(&queue, 0), rig.store.create_topic("u", config("")).unwrap());
    refused(step(&topic.queue(1).unwrap(), &mut saved), ErrorKind::InvalidInput, "queue 0");
    refused(step(&other.queue(0).unwrap(), &mut saved), ErrorKind::InvalidInput, "another topic");
    let mut foreign = other.snapshot().unwrap().checkpoint();
    refused(foreign.set(queue.position(0).unwrap()), ErrorKind::InvalidInput, "another topic");
    rig.store.delete_topic("t").unwrap();
    refused(step(&rig.queue("").1, &mut saved), ErrorKind::InvalidInput, "deleted one");
}

#[test]
fn a_position_in_a_dropped_queue_does_not_pass_for_one_in_its_successor() {
    let rig = Rig::new();
    let (topic, queue) = rig.queue("routing=manual");
    write(&topic, "a=1");
    let mut saved = save(&queue, 1);
    topic.drop_queue(0).unwrap();
    let queue = topic.add_queue(0).unwrap();
    write(&topic, "b=1 c=1");
    refused(step(&queue, &mut saved), ErrorKind::PositionLost, "rebuild");
}

#[test]
fn a_checkpoint_with_any_byte_changed_or_missing_is_refused() {
    let rig = Rig::new();
    let topic = rig.topic("queues=3");
    write(&topic, "a=1 b=1");
    let checkpoint = topic.snapshot().unwrap().checkpoint();
    let bytes = checkpoint.to_bytes();
    assert_eq!(Checkpoint::from_bytes(&bytes).unwrap(), checkpoint);
    for at in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[at] ^= 4;
        for bad in [&flipped[..], &bytes[..at]] {
            refused(Checkpoint::from_bytes(bad), ErrorKind::InvalidInput, "checkpoint");
        }
    }
}

#[test]
fn a_checkpoint_of_a_later_version_is_refused_by_name() {
    let rig = Rig::new();
    let mut bytes = save(&rig.queue("").1, 0);
    bytes[4] = 9;
    bytes.truncate(bytes.len() - 4);
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    refused(Checkpoint::from_bytes(&bytes), ErrorKind::Unsupported, "version 9");
}

#[test]
fn a_later_releases_required_flag_is_refused_by_name_and_what_is_ignorable_is_passed_over() {
    let rig = Rig::new();
    let plain = save(&rig.queue("").1, 0);
    let extended = |flag_at: usize| {
        let mut bytes = [&plain[..plain.len() - 4], b"more"].concat();
        (bytes[flag_at], bytes[12]) = (2, bytes[12] + 4);
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        Checkpoint::from_bytes(&bytes)
    };
    refused(extended(6), ErrorKind::Unsupported, "flags 0x0002");
    assert_eq!(extended(8).unwrap().to_bytes(), plain);
}
