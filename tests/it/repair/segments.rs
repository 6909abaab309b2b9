//! Damage to segments.

#![allow(clippy::single_range_in_vec_init, reason = "a report lists ranges")]

use std::ops::Range;

use lastword::sim::{Effect, Fault, Keep, OperationKind};
use lastword::{CompactionState, ErrorKind, NewMessage, ReadOptions, RepairMode};

use super::{closed, contents, end, log, repair, segments, verify};
use crate::support::rig::{HOUR, Rig, fill, offsets, pairs, refused, stats, table, value, write};
use crate::support::{files_ending, files_holding, tamper};

fn flip(rig: &Rig, needle: &str) {
    let [file] = &files_holding(&rig.disk, needle.as_bytes())[..] else { panic!("{needle}") };
    tamper(&rig.disk, file, |bytes| {
        let at = bytes.windows(needle.len()).position(|window| window == needle.as_bytes());
        bytes[at.unwrap()] ^= 1;
    });
}

/// Checks that `verify` names the loss, and that a repair keeps all else.
#[track_caller]
fn loses(mut rig: Rig, file: usize, lost: Range<u64>) {
    let found = verify(&rig);
    let [damage] = &found.damage[..] else { panic!("{found:?}") };
    let damage = damage.damage().unwrap();
    assert!(damage.file.ends_with(format!("{file:08}.seg")), "{found:?}");
    assert_eq!(damage.offsets.as_ref().unwrap().start, lost.start);

    let damaged = rig.disk.read(&damage.file).ok();
    let [queue] = &repair(&rig).queues[..] else { panic!() };
    assert_eq!((&queue.lost[..], queue.end), (&[lost.clone()][..], 100));
    assert!(queue.older_values_may_show && !queue.manifest_rebuilt);
    let topic = rig.cut_power();
    let kept: Vec<_> = (0..100).filter(|offset| !lost.contains(offset)).collect();
    assert_eq!(offsets(&topic.queue(0).unwrap()), kept);
    assert_eq!(table(&topic).len(), kept.len());
    assert_eq!(topic.put("next", "1").unwrap().offset, 100);
    topic.compact().unwrap();
    let aside: Vec<_> = queue.set_aside.iter().map(|path| rig.disk.read(path).unwrap()).collect();
    assert_eq!(aside, Vec::from_iter(damaged));
}

#[test]
fn a_sound_store_is_counted_and_left_alone() {
    let (rig, _) = closed("");
    let found = verify(&rig);
    assert_eq!((found.queues, found.segments, found.messages), (1, 4, 100));
    let before = contents(&rig.disk);
    let report = repair(&rig);
    assert!(report.damage.is_empty() && report.queues.is_empty());
    assert!(contents(&rig.disk) == before);
}

#[test]
fn a_flipped_bit_costs_one_batch() {
    for (key, file) in [(5, 1), (45, 2), (55, 2), (95, 4)] {
        let (rig, _) = closed("");
        flip(&rig, &format!("round-0-{key:05}"));
        loses(rig, file, key - 5..key + 5);
    }
}

#[test]
fn a_missing_segment_costs_its_offsets_and_never_the_end() {
    for (index, lost) in [(1, 30..60), (3, 90..100)] {
        let (rig, _) = closed("");
        rig.disk.remove(&segments(&rig)[index]).unwrap();
        loses(rig, index + 1, lost);
    }
}

#[test]
fn a_shortened_segment_keeps_its_whole_batches() {
    for (index, lost) in [(1, 50..60), (3, 90..100)] {
        let (rig, _) = closed("");
        tamper(&rig.disk, &segments(&rig)[index], |bytes| bytes.truncate(bytes.len() - 5));
        loses(rig, index + 1, lost);
    }
}

#[test]
fn every_byte_of_a_segment_is_checked_and_costs_at_most_its_batch() {
    let rig = Rig::new();
    let topic = rig.topic("segment.bytes=1KiB");
    ["a=1", "b=2", &format!("big={:.<800}", ""), "c=3"].iter().for_each(|one| write(&topic, one));
    rig.store.close().unwrap();
    let [first, .., last] = &segments(&rig)[..] else { panic!() };
    for file in [first, last] {
        for at in 0..rig.disk.read(file).unwrap().len().min(240) {
            let disk = rig.disk.fork(0);
            tamper(&disk, file, |bytes| bytes[at] ^= 4);
            let options = rig.options.clone().disk(&disk);
            assert!(!options.verify("store", None).unwrap().is_sound(), "byte {at}");
            options.repair("store", None, RepairMode::Apply).unwrap();
            let topic = options.open("store").unwrap().topic("t").unwrap();
            let kept = if at < 92 { 4 } else { 3 };
            assert_eq!((table(&topic).len(), end(&topic)), (kept, 4), "byte {at}");
        }
    }
}

#[test]
fn a_whole_header_that_names_another_segment_is_damage() {
    let (mut rig, written) = closed("");
    tamper(&rig.disk, &segments(&rig)[0], |bytes| {
        bytes[24] = 9;
        let sum = crc32fast::hash(&bytes[..88]);
        bytes[88..92].copy_from_slice(&sum.to_le_bytes());
    });
    assert_eq!(repair(&rig).damage.len(), 1);
    assert_eq!(table(&rig.open()), written);
}

#[test]
fn swapped_segments_lose_nothing_and_no_position() {
    let (mut rig, written) = closed("");
    let mut position = rig.open().queue(0).unwrap().position(70).unwrap();
    rig.store.close().unwrap();
    let [a, b, ..] = &segments(&rig)[..] else { panic!() };
    let first = rig.disk.read(a).unwrap();
    rig.disk.write(a, &rig.disk.read(b).unwrap()).unwrap();
    rig.disk.write(b, &first).unwrap();
    assert_eq!(verify(&rig).damage.len(), 2);
    assert!(!repair(&rig).queues[0].older_values_may_show);
    let topic = rig.open();
    assert_eq!(table(&topic), written);
    topic.queue(0).unwrap().read_from(&mut position, ReadOptions::default()).unwrap();
}

#[test]
fn after_a_loss_older_values_show_and_positions_on_both_sides_rebuild() {
    let mut rig = Rig::new();
    let (topic, queue) = rig.queue("segment.bytes=1KiB");
    write(&topic, "a=old b=old");
    write(&topic, "a=newer b");
    fill(&topic, 0..50, 0);
    let positions = [1, 30].map(|offset| queue.position(offset).unwrap());
    rig.store.close().unwrap();
    flip(&rig, "newer");
    repair(&rig);

    let topic = rig.open();
    assert_eq!([value(&topic, "a"), value(&topic, "b")], [0; 2].map(|_| Some("old".into())));
    let queue = topic.queue(0).unwrap();
    for mut position in positions {
        let read = queue.read_from(&mut position, ReadOptions::default());
        refused(read, ErrorKind::PositionLost, "rebuild");
    }
    queue.read_from(&mut queue.position(1).unwrap(), ReadOptions::default()).unwrap();
}

#[test]
fn a_torn_tail_is_no_damage() {
    for seed in 0..20 {
        let mut rig = Rig::new();
        let topic = rig.topic("segment.bytes=2KiB durability=buffered");
        fill(&topic, 0..50, 0);
        rig.store.flush().unwrap();
        fill(&topic, 50..150, 0);
        rig.disk = rig.disk.fork(seed);
        rig.options = rig.options.clone().disk(&rig.disk);
        rig.disk.cut_power(Keep::Random);
        let found = verify(&rig);
        assert!(found.is_sound() && found.messages >= 50, "{found:?}");
    }
}

#[test]
fn an_end_that_nothing_proves_is_skipped_past() {
    let mut rig = Rig::without_journal();
    fill(&rig.topic(""), 0..30, 0);
    rig.disk.cut_power(Keep::Everything);
    rig.disk.remove(&segments(&rig)[0]).unwrap();
    let [queue] = &repair(&rig).queues[..] else { panic!() };
    assert_eq!(queue.lost, [0..u64::MAX]);
    let skipped = queue.skipped.clone().unwrap();
    assert_eq!(skipped.start, 30);
    assert_eq!(rig.open().put("a", "1").unwrap().offset, skipped.end);
}

#[test]
fn half_of_an_append_that_was_cut_short_is_not_kept() {
    let mut rig = Rig::new();
    let (topic, queue) = rig.queue("durability=buffered");
    write(&topic, "a=1");
    rig.store.flush().unwrap();
    let values = ["former", "latter"].map(|word| word.to_owned() + &".".repeat(66_000));
    queue.append_batch(&values.each_ref().map(|value| NewMessage::new("k", value))).unwrap();
    rig.disk.cut_power(Keep::Everything);
    flip(&rig, "latter");
    rig.disk.remove(&files_ending(&rig.disk, "manifest")[0]).unwrap();
    repair(&rig);
    assert_eq!(table(&rig.open()), pairs("a=1"));
}

#[test]
fn a_bad_index_is_listed_but_is_no_damage() {
    let rig = Rig::new();
    fill(&rig.topic(""), 0..1500, 0);
    rig.store.close().unwrap();
    assert_eq!(verify(&rig).rebuildable, [""; 0].map(std::path::PathBuf::from));
    let indexes = [".idx", ".keys"].map(|suffix| files_ending(&rig.disk, suffix).remove(0));
    indexes
        .iter()
        .for_each(|path| tamper(&rig.disk, path, |bytes| *bytes.last_mut().unwrap() ^= 1));
    let found = verify(&rig);
    assert!(found.is_sound() && indexes.iter().all(|path| found.rebuildable.contains(path)));

    flip(&rig, "round-0-00700");
    repair(&rig);
    assert!(indexes.iter().all(|path| rig.disk.read(path).is_err()));
}

#[test]
fn files_set_aside_make_erasure_overdue_until_they_are_removed() {
    let (mut rig, _) = closed("max.compaction.lag.ms=1h");
    flip(&rig, "round-0-00045");
    let aside = repair(&rig).queues.remove(0).set_aside;
    let topic = rig.open();
    let children = topic.split(0).unwrap().map(|number| topic.queue(number).unwrap());
    fill(&topic, 0..100, 1);
    rig.pass(2 * HOUR);
    topic.compact().unwrap();
    assert_eq!(stats(&topic.queue(0).unwrap()).set_aside.len(), 1);
    for stats in children.iter().map(stats) {
        let overdue = stats.overdue.unwrap();
        assert_eq!((overdue.cause, overdue.by), (CompactionState::SetAside, HOUR));
        assert_eq!(stats.erased_below, 0);
    }
    rig.disk.remove(&aside[0]).unwrap();
    assert!(children.iter().all(|queue| stats(queue).overdue.is_none()));
}

#[test]
fn a_repair_that_is_cut_short_anywhere_can_be_run_again() {
    for manifest_too in [false, true] {
        let (mut rig, _) = closed("");
        let mut kept = log(&rig.open());
        kept.drain(40..50);
        rig.store.close().unwrap();
        flip(&rig, "round-0-00045");
        if manifest_too {
            rig.disk.remove(&files_ending(&rig.disk, "manifest")[0]).unwrap();
        }
        let damaged = rig.disk.read(&segments(&rig)[1]).unwrap();
        let run =
            |disk: &_| rig.options.clone().disk(disk).repair("store", None, RepairMode::Apply);
        let trial = rig.disk.fork(0);
        let steps = trial.record(|| run(&trial).unwrap()).1.len() as u64;
        let effects = [Effect::FailPartway, Effect::PowerCut(Keep::Random)];
        for (step, effect) in (0..steps).flat_map(|step| effects.map(|effect| (step, effect))) {
            let disk = rig.disk.fork(step);
            disk.inject(Fault::new(effect).after(step));
            _ = run(&disk);
            disk.heal();
            run(&disk).unwrap();
            disk.cut_power(Keep::Nothing);
            let topic = rig.options.clone().disk(&disk).open("store").unwrap().topic("t").unwrap();
            assert!(log(&topic) == kept && end(&topic) >= 100, "{effect:?} at step {step}");
            let aside = files_ending(&disk, ".aside");
            assert!(aside.iter().any(|path| disk.read(path).unwrap() == damaged), "step {step}");
        }
    }
}

#[test]
fn a_read_that_fails_is_never_taken_for_damage() {
    let (rig, _) = closed("");
    let before = contents(&rig.disk);
    rig.disk.inject(Fault::new(Effect::Fail).on(OperationKind::Read).path("2.seg").after(1));
    refused(rig.options.repair("store", None, RepairMode::Apply), ErrorKind::Io, "2.seg");
    assert!(contents(&rig.disk) == before);
}

#[test]
fn a_store_in_use_is_verified_but_not_repaired() {
    let rig = Rig::new();
    let topic = rig.topic("segment.bytes=2KiB");
    (0..2).for_each(|round| _ = fill(&topic, 0..50, round));
    refused(rig.options.repair("store", None, RepairMode::Apply), ErrorKind::Locked, "locked");
    refused(rig.options.verify("store", Some("other")), ErrorKind::NotFound, "no topic");
    refused(rig.options.verify("elsewhere", None), ErrorKind::NotFound, "no store");

    rig.disk.inject(Fault::new(Effect::Hang).on(OperationKind::Open).path("2.seg").after(1));
    let found = std::thread::scope(|scope| {
        let verifying = scope.spawn(|| rig.options.verify("store", None));
        rig.disk.wait_until_hanging();
        topic.compact().unwrap();
        rig.disk.heal();
        verifying.join().unwrap().unwrap()
    });
    assert!(found.is_sound() && found.messages == 50, "{found:?}");
}
