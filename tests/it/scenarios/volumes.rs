//! Volumes that are mounted again, and files that are copied.

use lastword::sim::{Effect, Fault, Keep, OperationKind, SimDisk};
use lastword::{ErrorKind, OpenMode, ReadOptions, Topic};

use crate::support::files_ending;
use crate::support::rig::{Rig, fill, pairs, refused, table, value, write};

/// Offsets 0 to 9 are on the device with the marks of that time, and 10 to 19 only in the cache.
fn half_synced(rig: &Rig) -> Topic {
    let topic = rig.topic("durability=buffered");
    fill(&topic, 0..10, 0);
    rig.store.flush().unwrap();
    write_back_the_marks(&rig.disk);
    fill(&topic, 10..20, 0);
    topic
}

/// The system writes out what was never synced whenever it likes.
fn write_back_the_marks(disk: &SimDisk) {
    let marks = &files_ending(disk, "marks")[0];
    disk.write(marks, &disk.read(marks).unwrap()).unwrap();
}

#[test]
fn the_end_skips_when_a_volume_has_lost_its_cache_in_the_same_boot() {
    let mut rig = Rig::new();
    let mut position = half_synced(&rig).queue(0).unwrap().position(20).unwrap();
    rig.disk.remount(Keep::Nothing);
    let topic = rig.open();
    assert_eq!(topic.put("next", "1").unwrap().offset, 10 + (1 << 32));
    let read = topic.queue(0).unwrap().read_from(&mut position, ReadOptions::default());
    refused(read, ErrorKind::PositionLost, "rebuild");
}

#[test]
fn the_end_does_not_skip_after_a_kill() {
    let mut rig = Rig::new();
    half_synced(&rig);
    rig.disk.kill();
    assert_eq!(rig.open().put("next", "1").unwrap().offset, 20);
}

#[test]
fn a_reader_does_not_trust_the_marks_of_a_volume_that_was_mounted_again() {
    let rig = Rig::new();
    let topic = rig.topic("");
    write(&topic, "a=1");
    write_back_the_marks(&rig.disk);
    write(&topic, "a=2");
    rig.disk.remount(Keep::Nothing);
    let reader = rig.options.clone().mode(OpenMode::ReadOnly).open("store").unwrap();
    assert_eq!(table(&reader.topic("t").unwrap()), pairs("a=2"));
}

#[test]
fn a_write_to_blocks_that_a_copy_shares_meets_a_full_disk_as_an_error() {
    let disk = SimDisk::new(1).without_mapped_tails();
    let mut rig = Rig { disk: disk.clone(), ..Rig::with(|options| options.disk(&disk)) };
    let topic = rig.topic("durability=buffered");
    write(&topic, "a=1");
    disk.share_blocks();
    disk.set_capacity(Some(disk.used_bytes()));
    refused(topic.put("a", "2"), ErrorKind::DiskFull, ".seg");
    assert_eq!(value(&topic, "a").as_deref(), Some("1"));
    disk.set_capacity(None);
    write(&topic, "b=1");
    assert_eq!(table(&rig.reopen()), pairs("a=1 b=1"));
}

#[test]
fn a_tail_that_is_written_plainly_is_still_held_by_a_mapping() {
    let disk = SimDisk::new(1).without_mapped_tails();
    let rig = Rig::with(|options| options.disk(&disk));
    write(&rig.topic("durability=buffered"), "a=1");
    assert_eq!(disk.counts().mappings, 1);
}

#[test]
fn what_shows_while_a_full_disk_puts_recovery_off_outlasts_a_power_cut() {
    let mut rig = Rig::without_journal();
    let topic = rig.topic("");
    write(&topic, "a=1");
    rig.disk.inject(Fault::new(Effect::Kill).on(OperationKind::Sync).path(".seg"));
    topic.put("b", "never acknowledged").unwrap_err();
    rig.disk.inject(Fault::new(Effect::Full).on(OperationKind::Create).path("/0/").always());
    let shown = table(&rig.open());
    rig.disk.heal();
    assert_eq!((shown.len(), table(&rig.cut_power())), (2, shown));
}
